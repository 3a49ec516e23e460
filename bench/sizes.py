"""Every command through each of its interfaces, at a usual size and at ten times that, with peak memory.

python bench/sizes.py TEXT... [--only train,match]

TEXT is 20 MB or more of English prose, from which all inputs are cut. Each row runs in a new process. Kernels and
packed weights are cached, and nothing of its data is. Python and command-line times cover the whole process, and
HTTP times only the requests.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import lmkiln
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.records import END
from lmkiln.readers.sources import Source

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from saved_files import delimited, workbook, written

CHAT, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BOOKINGS = Path(__file__).resolve().parents[1] / "examples" / "bookings.jsonl"
SCHEMA = {"type": "object", "properties": {"mood": {"enum": ["glad", "sad"]}}, "required": ["mood"]}
MEASURED = (
    "import atexit, lmkiln, lmkiln.system.hardware as h; atexit.register(lambda: print('\\n', h.peak_memory()))\n"
)
COMMAND = "from lmkiln.cli import launch; launch()"
LONG = {"max_tokens": 16, "ignore_eos": True, "seed": 0}  # one seed, since some texts are quicker to write


class Case(NamedTuple):
    """`make(n)` writes the input. The command reads the file `in.txt` on stdin; `http(n, post)` talks to `served`."""

    name: str
    size: int
    make: object
    python: str
    command: str = ""
    served: str = ""
    http: object = None


def cases(text):
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][^.?!\n]{25,110}[.?!]", text)))

    def prose(size):
        return written(Path("in.txt"), text[:size])

    def lines(count):
        return written(Path("in.txt"), "\n".join(sentences[-count:]))

    def rows(count, classes=10**9):
        return [["question", "answer"], *([sentences[n], sentences[n % classes + 1]] for n in range(count))]

    def sheet(count, classes=10**9):
        return written(Path("in.csv"), delimited(rows(count, classes)))

    def files(count):
        for number in range(count):
            written(Path("in", str(number % 100), f"{number}.md"), text[number * 1000 : (number + 1) * 1000])

    def records(made):
        return written(Path("in.jsonl"), "\n".join(map(json.dumps, made)))

    def quizzes(count):
        return records(
            {"context": sentences[5 * n], "endings": sentences[5 * n + 1 : 5 * n + 5], "label": 0} for n in range(count)
        )

    def preferences(count):
        return records(
            dict(zip(("prompt", "chosen", "rejected"), sentences[n : n + 3], strict=True)) for n in range(count)
        )

    def labelled(count):
        return written(Path("in.csv"), delimited([["text", "label"], *([each, each[0]] for each in sentences[:count])]))

    def ask_all(count, post, clients=16, **options):
        with ThreadPoolExecutor(clients) as pool:
            chats = ({"messages": [{"role": "user", "content": line}], **options} for line in sentences[-count:])
            list(pool.map(lambda body: post("chat/completions", body), chats))

    def in_batches(post, path, key, count):
        return [post(path, {key: sentences[-count:][at : at + 2000]}) for at in range(0, count, 2000)]

    def chat(count, post):
        history = []
        for line in sentences[-count:]:
            history.append({"role": "user", "content": line})
            history.append(post("chat/completions", {"messages": history, "max_tokens": 16})["choices"][0]["message"])

    def complete_all(count, post):
        with ThreadPoolExecutor(count) as pool:
            list(
                pool.map(lambda line: post("completions", LONG | {"prompt": line, "max_tokens": 64}), sentences[:count])
            )

    def training(name, size, make, data, **options):
        flags = " ".join(f"--{key.replace('base', 'from')} {value}" for key, value in options.items())
        return Case(name, size, make, f"lmkiln.train({data!r}, 'out', **{options})", f"train {data} --out out {flags}")

    def scoring(name, size, make, model, data):
        return Case(
            name, size, make, f"lmkiln.load({model!r}, precision='f32').evaluate({data!r})", f"eval {model} {data}"
        )

    def exporting(kind):
        return Case(
            f"export as {kind}, layers of width 512",
            4,
            lambda n: prepared(
                f"weights({n})", "lmkiln.import_model('in.pt', 'in', preset='gpt2', tokenizer='../own', model=TANH)"
            ),
            f"lmkiln.export('in', 'out', format={kind!r})",
            f"export in --format {kind} --out out",
        )

    read, chatting = "open('in.txt', encoding='utf-8').read()", f"m = lmkiln.load({CHAT!r})\n"
    return [
        training("train 100 steps, bytes of text", 10**6, prose, "in.txt", steps=100),
        training("train 100 steps, files", 1000, files, "in", steps=100),
        training("train 100 steps, rows", 10_000, sheet, "in.csv", steps=100),
        training("train for 15 s, rows", 10_000, sheet, "in.csv", time=15),
        training(
            "train an embedder 100 steps, rows", 10_000, lambda n: sheet(n, 77), "in.csv", steps=100, task="embed"
        ),
        training("train LoRA 3 steps, rows", 10_000, sheet, "in.csv", steps=3, base=CHAT, lora=16),
        Case(
            "compare 2 variants at 20 steps, seeds",
            2,
            lambda n: prose(10**6),
            "lmkiln.compare('in.txt', 'out', ['a', 'b:model.residual=gated'], seeds={n}, steps=20)",
            "compare in.txt --out out --variant a --variant b:model.residual=gated --seeds {n} --steps 20",
        ),
        Case(
            "compare a classifier's rates at 10 steps, rows",
            1000,
            labelled,
            "lmkiln.compare('in.csv', 'out', ['a', 'b:train.lr=1e-3'], seeds=1, steps=10)",
            "compare in.csv --out out --variant a --variant b:train.lr=1e-3 --seeds 1 --steps 10",
        ),
        training("train a classifier 20 steps, rows", 2000, labelled, "in.csv", steps=20),
        training("train by DPO 2 steps, pairs", 1000, preferences, "in.jsonl", steps=2, base="../bot"),
        Case("data, rows", 10_000, sheet, "lmkiln.describe_data('in.csv')", "data in.csv"),
        scoring("eval our model, multiple-choice rows", 1000, quizzes, "../own", "in.jsonl"),
        Case(
            "eval our model, last words",
            2000,
            lines,
            "lmkiln.load('../own', precision='f32').evaluate('in.txt', task='last-word')",
            "eval ../own in.txt --task last-word",
        ),
        Case(
            "reply under a schema, rows",
            20,
            lambda n: (lines(n), written(Path("schema.json"), json.dumps(SCHEMA))),
            f"{chatting}m.chat({read}.splitlines(), schema={SCHEMA}, temperature=0)",
            f"predict {CHAT} in.txt --schema schema.json --out out.csv",
            CHAT,
            lambda n, post: ask_all(n, post, schema=SCHEMA, temperature=0),
        ),
        Case(
            "extract, rows",
            1000,
            lines,
            f"lmkiln.load('../extractor').chat({read}.splitlines())",
            "predict ../extractor in.txt --out out.csv",
            "../extractor",
            ask_all,
        ),
        Case(
            "classify, rows",
            2000,
            lines,
            "lmkiln.load('../router').classify(lmkiln.read_texts('in.txt'))",
            "predict ../router in.txt --out out.csv",
            "../router",
            lambda n, post: in_batches(post, "classify", "input", n),
        ),
        Case(
            "rerank, texts",
            200,
            lines,
            f"lmkiln.load({RANKER!r}).rerank('where', lmkiln.read_texts('in.txt'))",
            f"rerank {RANKER} where in.txt",
            RANKER,
            lambda n, post: post("rerank", {"query": "where", "documents": sentences[-n:]}),
        ),
        Case(
            "match once, new documents",
            20,
            files,
            "lmkiln.load_faq('in').match('where')",
            "match in where",
        ),
        scoring("eval our model, bytes", 10**6, prose, "../own", "in.txt"),
        scoring("eval our model, rows", 2000, sheet, "../bot", "in.csv"),
        scoring("eval SmolLM2, bytes", 5000, prose, CHAT, "in.txt"),
        Case(
            "generate, bytes of prompt",
            3000,
            prose,
            f"{chatting}m.generate({read}, **{LONG})",
            f"generate {CHAT} - --max-tokens 16 --ignore-eos",
            CHAT,
            lambda n, post: post("completions", LONG | {"prompt": text[:n]}),
        ),
        Case(
            "generate, new tokens",
            256,
            prose,
            chatting + "m.generate('Once', max_tokens={n}, ignore_eos=True, seed=0)",
            f"generate {CHAT} Once --ignore-eos --seed 0 --max-tokens {{n}}",
            CHAT,
            lambda n, post: post("completions", LONG | {"prompt": "Once", "max_tokens": n}),
        ),
        Case(
            "generate 64 tokens, prompts at once",
            16,
            lines,
            f"{chatting}m.generate({read}.splitlines(), max_tokens=64, ignore_eos=True)",
            served=CHAT,
            http=complete_all,
        ),
        Case(
            "chat, turns",
            10,
            lines,
            f"{chatting}history = []\nfor line in {read}.splitlines():\n"
            " history.append(dict(role='user', content=line))\n"
            " history.append(dict(role='assistant', content=m.chat(history, max_tokens=16).text))",
            f"chat {CHAT} --max-tokens 16",
            CHAT,
            chat,
        ),
        Case(
            "embed, lines",
            2000,
            lines,
            f"lmkiln.load({ENCODER!r}).embed(lmkiln.read_texts('in.txt'))",
            f"embed {ENCODER} in.txt --out out.npy",
            ENCODER,
            lambda n, post: in_batches(post, "embeddings", "input", n),
        ),
        Case(
            "match once, rows of a new workbook",
            2000,
            lambda n: written(Path("in.xlsx"), workbook(faq=rows(n))),
            "lmkiln.load_faq('in.xlsx').match('where')",
            "match in.xlsx where",
        ),
        Case(
            "match against 2,000 rows, queries",
            1000,
            lambda n: (sheet(2000), lines(n)),
            "lmkiln.load_faq('in.csv').match(lmkiln.read_texts('in.txt'))",
            "match in.csv --queries in.txt --json",
            "--faq in.csv",
            lambda n, post: in_batches(post, "match", "query", n),
        ),
        Case(
            "inspect GPT-2, bytes",
            200,
            prose,
            f"lmkiln.load({GPT2!r}).inspect({read}).save('out.html')",
            f"inspect {GPT2} - --out out.html",
            GPT2,
            lambda n, post: post("attention", {"text": text[:n]}),
        ),
        Case(
            "import, layers of width 512",
            4,
            lambda n: prepared(f"weights({n})"),
            "lmkiln.import_model('in.pt', 'out', preset='gpt2', tokenizer='../own')",
            "import in.pt --preset gpt2 --tokenizer ../own --out out",
        ),
        exporting("hf"),
        exporting("gguf"),
        Case(
            "speak with a tiny random Bark, bytes",
            150,
            lambda n: (prose(n), prepared("import bark", "bark.save_as_transformers(bark.random_bark(), Path('in'))")),
            f"lmkiln.speak({read}, 'out.wav', model='in', seed=0)",
            "speak - --model in --out out.wav --seed 0",
        ),
    ]


_PREPARING = """import lmkiln, torch
from pathlib import Path
from lmkiln.formats.preset_layouts import NANOGPT
TANH = {"mlp": "gelu_tanh"}  # the only kind that GGUF has
def weights(layers):
    spec = lmkiln.make_spec("gpt2", vocab_size=4096, context=256, layers=layers, width=512, heads=8)
    ours = {name: each.numpy() for name, each in lmkiln.nn.Transformer(spec).state_dict().items()}
    theirs = {name: torch.tensor(each) for name, each in NANOGPT.to_theirs(spec, ours)}
    torch.save({"model": theirs, "model_args": {"n_head": 8}}, "in.pt")
"""


def prepared(*statements):
    whole_process(_PREPARING + "\n".join(statements))


def started(code, *arguments):
    with Path("in.txt").open("ab+") as source:
        source.seek(0)
        command = [sys.executable, "-c", MEASURED + code, *arguments]
        return subprocess.Popen(command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def peak_at_end(process):
    output, messages = process.communicate()
    assert process.returncode == 0, messages.decode()
    return int(output.split()[-1])


def whole_process(code, *arguments):
    start = time.perf_counter()
    peak = peak_at_end(started(code, *arguments))
    return time.perf_counter() - start, peak


def over_http(case, size):
    def post(path, body):
        with urllib.request.urlopen(f"{address}/v1/{path}", json.dumps(body).encode()) as response:
            return json.load(response)

    server = started(COMMAND, "serve", *case.served.split(), "--port", "0")
    try:
        address = server.stdout.readline().decode().strip()
        urllib.request.urlopen(f"{address}/health").close()
        start = time.perf_counter()
        case.http(size, post)
        seconds = time.perf_counter() - start
    finally:
        server.terminate()
    return seconds, peak_at_end(server)


def measure(case, size, cache):
    """Seconds and peak bytes through Python, the command line and HTTP."""
    case.make(size)
    ways = [
        lambda: whole_process(case.python.replace("{n}", str(size))),
        case.command and (lambda: whole_process(COMMAND, *case.command.replace("{n}", str(size)).split())),
        case.http and (lambda: over_http(case, size)),
    ]
    for way in ways:
        for path in [*Path().glob("out*"), cache / "data", cache / "matching"]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        yield way() if way else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="+")
    parser.add_argument("--only", default="", help="the starts of the rows' names")
    arguments, cache = parser.parse_args(), Path(__file__).resolve().parents[1] / "build" / "bench" / "sizes"
    text = b"".join(stream_documents(Source.find(arguments.text))).replace(END, b"\n").decode()
    os.environ |= {"LMKILN_CACHE": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    every = cases(text)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        written(Path("own.txt"), text[-(10**6) :]), every[2].make(2000)
        prepared("lmkiln.train('own.txt', 'own', steps=300)", "lmkiln.train('in.csv', 'bot', steps=100)")
        prepared(f"lmkiln.train({str(BOOKINGS)!r}, 'extractor', steps=100)")
        prepared(f"lmkiln.train({str(BOOKINGS)!r}, 'router', steps=5, task='classify', question_column='input')")
        lmkiln.load(RANKER).rerank("a", ["b"])
        for model, precision in [(CHAT, "f32"), *((name, "int8") for name in (CHAT, GPT2, ENCODER))]:
            lmkiln.load(model, precision=precision).embed("a")
        lmkiln.load_faq("in.csv")
        print("| Work, and what is counted | Size | Python | Command line | HTTP |\n|---|---|---|---|---|")
        for case in (case for case in every if case.name.startswith(tuple(arguments.only.split(",")))):
            for size in (case.size, 10 * case.size):
                with tempfile.TemporaryDirectory(dir=folder) as own:
                    os.chdir(own)
                    cells = [
                        f"{each[0]:.1f} s, {each[1] / 1e6:,.0f} MB" if each else ""
                        for each in measure(case, size, cache)
                    ]
                    os.chdir(folder)
                print(f"| {case.name * (size == case.size)} | {size:,} | {' | '.join(cells)} |", flush=True)
        os.chdir(cache)


if __name__ == "__main__":
    main()
