"""Pretrained encoders and their heads, beside transformers and sentence-transformers.

python bench/encoders.py rerank PASSAGES.jsonl    rows with "question" and "context", as in XQuAD
python bench/encoders.py agreement TEXTS
"""

import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder

import lmkiln
from lmkiln.core import encoders

ENCODERS = ["answerdotai/ModernBERT-base", "FacebookAI/roberta-base"]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def rerank(path):
    rows = [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]
    passages = list(dict.fromkeys(row["context"] for row in rows))
    queries = [row["question"] for row in rows[:200:50]]
    for name in (encoders.ENGLISH_RANKER, encoders.MULTILINGUAL_RANKER):
        ours, exact, peer = lmkiln.load(name), lmkiln.load(name, precision="f32"), CrossEncoder(name, device="cpu")
        for kind, texts in (("passages", passages[:50]), ("sentences", [each.split(". ")[0] for each in passages])):
            engines = {
                "ours": lambda query, texts=texts, model=ours: model.rerank(query, texts, truncate=True),
                "peer": lambda query, texts=texts, model=peer: model.predict([(query, text) for text in texts]),
            }
            seconds, scores = {engine: [] for engine in engines}, {engine: [] for engine in engines}
            for query in queries[:1] + queries:
                for engine, score in engines.items():
                    time.sleep(0.3)  # for the last one's threads to stop spinning
                    start = time.perf_counter()
                    scores[engine].append(score(query))
                    seconds[engine].append(time.perf_counter() - start)
            ratios = np.divide(seconds["peer"][1:], seconds["ours"][1:])
            print(
                f"{name}, {len(texts)} {kind}: {len(texts) / median(seconds['ours'][1:]):,.0f} a second, "
                f"{median(ratios):.1f}x ({ratios.min():.1f} to {ratios.max():.1f}); largest difference in int8 "
                f"{np.abs(np.subtract(*scores.values())).max():.3f}, in f32 "
                f"{np.abs(exact.rerank(queries[0], texts, truncate=True) - scores['peer'][0]).max():.6f}"
            )


@torch.no_grad()
def agreement(path):
    texts = [text for text in lmkiln.read_texts(path) if len(text) > 40][:100]
    for name in [*ENCODERS, CLASSIFIER]:
        kind = transformers.AutoModelForSequenceClassification if name == CLASSIFIER else transformers.AutoModel
        peer, tokenizer = kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
        outputs = [peer(tokenizer(text[:1500], return_tensors="pt")["input_ids"]) for text in texts]
        for precision in ("f32", "int8"):
            model = lmkiln.load(name, precision=precision)
            if name == CLASSIFIER:
                found = [each.probabilities["POSITIVE"] for each in model.classify(text[:1500] for text in texts)]
                gaps = np.abs(np.array([each.logits.softmax(-1)[0, 1] for each in outputs]) - found)
                print(f"{name}, {precision}: probabilities differ by {gaps.mean():.6f}, and at most {gaps.max():.6f}")
                continue
            theirs = torch.nn.functional.normalize(torch.cat([each.last_hidden_state.mean(1) for each in outputs]))
            cosines = (model.embed([text[:1500] for text in texts], normalize=True) * theirs.numpy()).sum(1)
            print(f"{name}, {precision}: mean cosine {cosines.mean():.6f}, lowest {cosines.min():.6f}")


if __name__ == "__main__":
    {"rerank": rerank, "agreement": agreement}[sys.argv[1]](sys.argv[2])
