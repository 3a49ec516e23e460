"""How well and how fast `match` and `embed` work.

python bench/matching.py answers FOLDER...              each NAME-sheet.csv, asked its NAME-asked.csv
python bench/matching.py passages FOLDER...             likewise for sheets of `text`, beside BM25 and the embedder
python bench/matching.py documents TEXT                 indexing 5,000 short files that are cut from a text
python bench/matching.py speed SENTENCES                beside sentence-transformers and ONNX Runtime
python bench/matching.py scale SENTENCES                one query against 1,000 and 100,000 stored questions
"""

import csv
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import lmkiln
from lmkiln.core.encoders import is_english
from lmkiln.system.hardware import usable_cores

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def sets(folders):
    for sheet in sorted(path for folder in folders for path in Path(folder).glob("*-sheet.csv")):
        name = sheet.name.removesuffix("-sheet.csv")
        yield name, sheet, sheet.with_name(f"{name}-asked.csv")


def answers(*folders):
    for name, sheet, asked in sets(folders):
        for embedder in (None, "none"):
            found = lmkiln.load_faq(sheet, embedder=embedder).accuracy(asked)
            figures = (
                f"{key} {found[key] or 0:.1%}" for key in ("accuracy", "precision", "recall", "given_or_offered")
            )
            print(f"{name}, embedder {embedder or 'default'}, {found['queries']} questions: {', '.join(figures)}")


def passages(*folders):
    """The expected answer is the passage itself. BM25 is bm25s's, with its defaults, over words in lower case."""
    import bm25s

    for name, sheet, asked in sets(folders):
        texts = lmkiln.read_texts(sheet)
        questions, right = (lmkiln.read_texts(asked, column=column) for column in ("question", "answer"))
        faq, index = lmkiln.load_faq(sheet), bm25s.BM25()
        stop_words = "en" if is_english(texts) else []
        index.index(bm25s.tokenize(texts, stopwords=stop_words, show_progress=False), show_progress=False)
        terms = bm25s.tokenize(questions, stopwords=stop_words, show_progress=False)
        cosines = faq.embedder.embed(questions, True) @ faq.embedder.embed(texts, True).T
        rankings = {
            "lmkiln": [[each.answer for each in found.matches] for found in faq.match(questions, top=10)],
            "BM25": np.array(texts)[index.retrieve(terms, k=10, show_progress=False).documents],
            "the embedder": np.array(texts)[np.argsort(-cosines)[:, :10]],
        }
        for method, ranked in rankings.items():
            ranks = np.array(
                [
                    next((at for at, text in enumerate(some) if text in wanted), np.inf)
                    for some, wanted in zip(ranked, right, strict=True)
                ]
            )
            print(f"{name}, {method}: top-1 {np.mean(ranks == 0):.1%}, nDCG@10 {np.mean(1 / np.log2(ranks + 2)):.3f}")


def documents(text):
    words = " ".join(lmkiln.read_texts(text)).split()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(5000):
            Path(folder, f"{number}.md").write_text(
                f"# Note {number}\n\n{' '.join(words[100 * number :][:100])}\n", "utf-8"
            )
        for stage in ("indexing 5,000 documents of 100 words", "opening them again"):
            start = time.perf_counter()
            faq = lmkiln.load_faq(folder, embedder=MINILM)
            print(f"{stage}: {time.perf_counter() - start:.1f} s")
        print(f"a query: {waits(faq, [' '.join(words[at : at + 9]) for at in range(0, 200_000, 1000)])}")
        Path(folder, "7.md").write_text("The spare key is under the mat.\n", "utf-8")
        time.sleep(3)
        start = time.perf_counter()
        found = faq.match("Where is the spare key?").matches[0]
        print(f"the first query after an edit: {time.perf_counter() - start:.1f} s, answered from {found.source}")


def waits(faq, questions):
    times = []
    for text in questions:
        start = time.perf_counter()
        faq.match(text)
        times.append(1000 * (time.perf_counter() - start))
    return f"median {median(times):.1f} ms, 95th percentile {np.quantile(times, 0.95):.1f} ms"


def onnx_encoder(threads):
    """Dynamic int8, in batches sorted by length, at the better of two batch sizes."""
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic

    path = Path("build/bench/minilm-int8.onnx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        quantize_dynamic(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def encode(texts, size):
        ids, vectors = (
            [each.ids for each in tokenizer.encode_batch_fast(texts)],
            np.empty((len(texts), 384), np.float32),
        )
        order = np.argsort([len(each) for each in ids])
        for rows in np.array_split(order, len(order) // size):
            tokens = np.array([ids[row] + [0] * (len(ids[rows[-1]]) - len(ids[row])) for row in rows])
            mask = (tokens > 0).astype(np.int64)
            states = session.run(None, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask})[0]
            vectors[rows] = np.einsum("btw,bt->bw", states, mask.astype(np.float32))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def speed(sentences):
    from sentence_transformers import SentenceTransformer

    texts, onnx = lmkiln.read_texts(sentences), onnx_encoder(usable_cores())
    encoders = {
        "lmkiln int8": lmkiln.load(MINILM).embed,
        "lmkiln f32": lmkiln.load(MINILM, precision="f32").embed,
        "ONNX Runtime int8, by 8": lambda texts: onnx(texts, 8),
        "ONNX Runtime int8, by 32": lambda texts: onnx(texts, 32),
        "sentence-transformers": SentenceTransformer(MINILM, device="cpu").encode,
    }
    seconds, vectors = {name: [] for name in encoders}, {}
    for _ in range(3):
        for name, encode in encoders.items():
            time.sleep(0.3)  # for the last one's threads to stop spinning
            start = time.perf_counter()
            vectors[name] = encode(texts)
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        cosine, ratio = (
            (vectors[name] * vectors["sentence-transformers"]).sum(1).min(),
            median(times) / median(seconds["lmkiln int8"]),
        )
        print(
            f"{name:26}{len(texts) / median(times):7,.0f} a second, {ratio:.2f}x our time, lowest cosine {cosine:.6f}"
        )


def scale(sentences):
    texts, random = lmkiln.read_texts(sentences), np.random.default_rng(0)
    halves = [(text[: len(text) // 2], text[len(text) // 2 :]) for text in texts]
    pairs = random.integers(len(texts), size=(100_000, 2))
    rows = [[halves[a][0] + halves[b][1], f"{texts[b]} See page {row}."] for row, (a, b) in enumerate(pairs)]
    for count in (1000, len(rows)):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "faq.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([["question", "answer"], *rows[:count]])
            for stage in ("indexing", *["cached"] * 3):
                start = time.perf_counter()
                command = subprocess.Popen(
                    [sys.executable, "-m", "lmkiln", "match", folder, texts[0]],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                peak = os.wait4(command.pid, 0)[2].ru_maxrss / 1000
                print(f"`lmkiln match` on {count:,} rows, {stage}: {time.perf_counter() - start:.2f} s, {peak:,.0f} MB")
            print(
                f"a query against {count:,}: {waits(lmkiln.load_faq(folder), random.choice(texts, 200).tolist())}",
                flush=True,
            )


if __name__ == "__main__":
    commands = {each.__name__: each for each in (answers, passages, documents, speed, scale)}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    logging.disable(logging.WARNING)
    commands[sys.argv[1]](*sys.argv[2:])
