"""Opens damaged copies of files that we make, until one gives anything but a result or a clear error.

python loaders.py LOADER COUNT FOLDER

It is a process of its own, so that a crash, a hang or a huge allocation ends only it.
"""

import faulthandler
import gzip
import json
import logging
import random
import shutil
import sys
import traceback
from pathlib import Path

import numpy as np
import psutil
from mutations import mutated
from saved_files import as_parquet, delimited, workbook, written

import lmkiln
from lmkiln.system.hardware import peak_memory

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [["id", "question", "answer"], [1, "Mã số là gì?", 7], [2, 'Two "lines"?', "one,\ntwo"], [3, "Why?", 0.5]]
SECONDS, BYTES = 60, 1 << 30  # for one case


def use(model):
    if model.spec.causal:
        model.generate(["", "a é"], max_tokens=3)
    if model.tokenizer.special_tokens.chat_template:
        model.chat("a", max_tokens=1)
    model.embed(["a é", ""])


def model_folder(folder):
    from lmkiln.server.service import Service

    shutil.copytree(FIXTURES / "format-1" / "model", folder)

    def open_it(copy):
        use(model := lmkiln.load(copy))
        json.dumps(Service(None, None, model).about(), allow_nan=False)
        lmkiln.export(model, copy / "out.gguf", format="gguf")
        lmkiln.export(model, copy / "out", format="hf")

    return open_it


def hugging_face(folder):
    lmkiln.export(FIXTURES / "format-1" / "model", folder, format="hf")
    (folder / "README.md").unlink()
    config = json.loads((folder / "config.json").read_bytes())
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    stages = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in paths.items()]
    for name, content in {
        "config.json": config,
        "model.safetensors.index.json": {"weight_map": {"lm_head.weight": "part.safetensors"}},
        "modules.json": stages,
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 16},
    }.items():
        written(folder / name, json.dumps(content))
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    return lambda copy: use(lmkiln.load(copy))


def gguf(folder):
    lmkiln.export(FIXTURES / "format-1" / "model", folder / "a.gguf", format="gguf", precision="int8")
    return lambda copy: use(lmkiln.load(copy / "a.gguf"))


def state_dict(folder):
    import torch
    from helpers import random_weights, tiny_spec
    from safetensors.numpy import save_file

    from lmkiln.formats.preset_layouts import NANOGPT

    spec = tiny_spec("gpt2", layers=1, width=16, vocab_size=400)
    tensors = dict(NANOGPT.to_theirs(spec, random_weights(spec)))
    folder.mkdir()
    save_file(tensors, folder / "a.safetensors")
    saved = {"model": {name: torch.tensor(each) for name, each in tensors.items()}, "model_args": {"n_head": 2}}
    torch.save(saved, folder / "a.pt")
    torch.save(saved, folder / "old.pt", _use_new_zipfile_serialization=False)

    def open_it(copy):
        for file in list(copy.iterdir()):
            options = {"preset": "gpt2", "tokenizer": FIXTURES / "format-1" / "model", "model": {"heads": 2}}
            lmkiln.import_model(file, copy / f"{file.name}-out", **options)
            use(lmkiln.load(copy / f"{file.name}-out"))

    return open_it


def unfinished_run(folder):
    shutil.copytree(FIXTURES / "format-1" / "unfinished", folder)
    return lambda copy: lmkiln.train(FIXTURES / "format-1" / "text.txt", copy, resume=True, quiet=True)


def study(folder):
    from lmkiln.study import figures, run, runner

    def train_nothing(groups, *_):  # reading is all that is tried here
        if not all(runner.read_score(each.place) for group in groups for each in group):
            raise lmkiln.UserError("A run would be trained again.")

    shutil.copytree(FIXTURES / "format-1" / "study", folder)
    figures.draw = lambda _: ([], {})
    lmkiln.compare(FIXTURES / "format-1" / "text.txt", folder, quiet=True)  # adds the control
    for unread in (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json"):
        unread.unlink()
    run.carry_out = train_nothing
    return lambda copy: lmkiln.compare(FIXTURES / "format-1" / "text.txt", copy, quiet=True)


def config(folder):
    lines = (
        'preset = "llama"\nseed = 1\nthreads = 1\ndevice = "cpu"\nencoding = "utf-8"\ncolumn = "text"\ntask = "lm"\n'
    )
    lines += f"val = {json.dumps(str(FIXTURES / 'format-1' / 'text.txt'))}\nresume = false\n"
    lines += "[model]\nlayers = 1\nwidth = 32\nheads = 1\ncontext = 8\nvocab_size = 280\nmlp_width = 32\nbias = true\n"
    written(
        folder / "a.toml", lines + "[train]\nlr = 0.01\nbatch_size = 2\nworkers = 1\nsequence_length = 8\nclip = 1\n"
    )
    text = FIXTURES / "format-1" / "text.txt"
    return lambda copy: lmkiln.train(text, copy / "out", config=copy / "a.toml", steps=1, quiet=True)


def tables(folder):
    records = [dict(zip(ROWS[0], map(str, row), strict=True)) for row in ROWS[1:]]
    turns = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}] * 2
    for name, content in {
        "a.csv": delimited([["Title"], *ROWS], delimiter=";"),
        "a.tsv": delimited(ROWS, delimiter="\t").encode("utf-16"),
        "a.json": json.dumps({"data": records}),
        "columns.json": json.dumps({name: [record[name] for record in records] for name in ROWS[0]}),
        "a.jsonl.gz": gzip.compress("\n".join(map(json.dumps, records)).encode()),
        "turns.jsonl": "\n".join(map(json.dumps, turns)),
        "pairs.csv": "sentence1,sentence2,score\na,b,1\nc,d,0.5\n",
        "tools.jsonl": (FIXTURES / "files/tool_null.jsonl").read_bytes(),
        "intents.json": (FIXTURES / "files/intents.json").read_bytes(),
        "formats.xlsx": (FIXTURES / "files/number_formats.xlsx").read_bytes(),
        "nlu.yml": "nlu:\n- intent: a\n  examples: |\n    - Why?\nresponses:\n  utter_a:\n  - text: So.\n",
        "a.md": "---\ntitle: A\n---\n## Why?\n\nSo.\n\n**Q: How?**\nA: <b>Thus</b>\n",
        "a.html": "<title>A</title><dl><dt>Why?<dd><ol start=2><li>So</ol></dl><table><tr><td>a<td>b</table>",
        "a.parquet": as_parquet(records),
        "a.xlsx": workbook(first=ROWS, second=ROWS),
    }.items():
        written(folder / name, content)
    model = lmkiln.load(FIXTURES / "format-1" / "model")

    def open_it(copy):
        for file in (file for file in copy.iterdir() if file.read_bytes() != (folder / file.name).read_bytes()):
            attempt(lmkiln.read_texts, file)
            attempt(lambda file: lmkiln.load_faq(file, embedder=model).match("a"), file)
            model.evaluate(file)

    return open_it


def voice(folder):
    from lmkiln.speech.voices import open_voice

    folder.mkdir()
    codes = np.arange(80).reshape(8, 10)
    np.savez(folder / "a.npz", semantic_prompt=codes[0], coarse_prompt=codes[:2], fine_prompt=codes)
    return lambda copy: open_voice(str(copy / "a.npz"), copy)


LOADERS = {
    each.__name__: each
    for each in (model_folder, hugging_face, gguf, state_dict, unfinished_run, study, config, tables, voice)
}


def attempt(read, path):
    try:
        read(path)
    except lmkiln.UserError as error:
        assert "\n" not in str(error)
        # numpy and pickle reserve what a header claims, and touch none of it. Our own code may not even do that.
        if isinstance(error.__cause__, MemoryError):
            assert "lmkiln" not in Path(traceback.extract_tb(error.__cause__.__traceback__)[-1].filename).parts[-3:]
        return False
    return True


def main(loader, count, folder, first=0):
    logging.disable()
    Path(folder).mkdir(exist_ok=True)
    original, copy = Path(folder, "original"), Path(folder, "copy")
    open_it, refused = LOADERS[loader](original), 0
    files = sorted(path.relative_to(original) for path in original.rglob("*") if path.is_file())
    open_it(shutil.copytree(original, Path(folder, "whole")))
    peak = peak_memory()
    if sys.platform == "linux":  # so that a huge allocation fails before it can take the machine's memory
        psutil.Process().rlimit(psutil.RLIMIT_AS, (psutil.Process().memory_info().vms + 4 * BYTES, -1))
    for case in range(int(first), int(count)):
        choose = random.Random(case)
        file = choose.choice(files)
        print(f"case {case}: {file}", flush=True)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(original, copy)
        written(copy / file, mutated(file.name, (original / file).read_bytes(), choose))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        refused += not attempt(open_it, copy)
        assert peak_memory() < peak + BYTES
    faulthandler.cancel_dump_traceback_later()
    print(f"{refused} of {count} refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
