"""How well and how fast `match` and `embed` work.

python bench/matching.py quality FAQ ASKED OFF_TOPIC    paraphrases with answers; unrelated questions
python bench/matching.py speed SENTENCES                beside sentence-transformers and ONNX Runtime
python bench/matching.py scale SENTENCES                one query against 100,000 stored questions
"""

import csv
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import lmkiln
from lmkiln.readers.spelling import without_diacritics
from lmkiln.system.hardware import usable_cores

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def quality(sheet, asked, off_topic):
    from sklearn.feature_extraction.text import TfidfVectorizer

    stored, answers = (lmkiln.read_texts(sheet, column=column) for column in ("question", "answer"))
    questions, right = (lmkiln.read_texts(asked, column=column) for column in ("question", "answer"))
    tf_idf = TfidfVectorizer(
        analyzer="char", ngram_range=(2, 5), preprocessor=lambda text: without_diacritics(text.lower())
    )
    stored_vectors = tf_idf.fit_transform(stored)
    best = (tf_idf.transform(questions) @ stored_vectors.T).toarray().argmax(axis=1)
    print(f"TF-IDF, diacritics stripped: top-1 {np.mean(np.array(answers)[best] == right):.1%}")
    for embedder in (None, "none"):
        faq = lmkiln.load_faq(sheet, embedder=embedder)
        for form, typed in (("as written", str), ("without diacritics", without_diacritics)):
            near, far = (
                faq.match(list(map(typed, texts)), top=1) for texts in (questions, lmkiln.read_texts(off_topic))
            )
            correct = np.array([result.matches[0].answer for result in near]) == right
            matched = [np.mean([result.matched for result in results]) for results in (near, far)]
            print(
                f"{embedder or 'default'}, {form}: top-1 {correct.mean():.1%}, "
                f"matched {matched[0]:.1%}, off topic matched {matched[1]:.1%}"
            )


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
    rows = [
        [halves[a][0] + halves[b][1], row] for row, (a, b) in enumerate(random.integers(len(texts), size=(100_000, 2)))
    ]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "faq.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["question", "answer"], *rows])
        for stage in ("indexing", "opening the cached index"):
            start = time.perf_counter()
            faq = lmkiln.load_faq(folder)
            print(f"{stage}: {time.perf_counter() - start:.1f} s")
        waits = []
        for text in random.choice(texts, 200).tolist():
            start = time.perf_counter()
            faq.match(text)
            waits.append(1000 * (time.perf_counter() - start))
    print(
        f"a query against {len(rows):,}: median {median(waits):.1f} ms, "
        f"95th percentile {np.quantile(waits, 0.95):.1f} ms"
    )


if __name__ == "__main__":
    commands = {"quality": quality, "speed": speed, "scale": scale}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
