"""LAMBADA on GPT-2 through lm-evaluation-harness: lmkiln beside the harness's transformers back end.

    python bench/lambada.py lambada_test.jsonl [--timed 400]

Accuracy is over the whole file. Speed is over its first passages, for all three in turn.
"""

import argparse
import time

import datasets
import lm_eval
from lm_eval.api.registry import get_model

import lmkiln.harness

MODEL = "openai-community/gpt2"


def evaluated(model, path, limit=None):
    task = {
        "task": "lambada",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_dict({"text": lmkiln.read_texts(path)})},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": lambda row: row["text"].rpartition(" ")[0],
        "doc_to_target": lambda row: " " + row["text"].rpartition(" ")[2],
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    }
    start = time.perf_counter()
    results = lm_eval.evaluate(
        model, {"lambada": lm_eval.api.task.ConfigurableTask(config=task)}, limit=limit, bootstrap_iters=0
    )
    return results["results"]["lambada"], time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--timed", type=int, default=400)
    options = parser.parse_args()
    ours = {precision: get_model("lmkiln")(MODEL, precision=precision) for precision in ("int8", "f32")}
    theirs = evaluated(get_model("hf")(pretrained=MODEL, device="cpu", batch_size=8), options.file, options.timed)[1]
    for precision, model in ours.items():
        seconds, whole = evaluated(model, options.file, options.timed)[1], evaluated(model, options.file)[0]
        print(
            f"{precision}: accuracy {whole['acc,none']:.2%}, perplexity {whole['perplexity,none']:.2f}, "
            f"{theirs / seconds:.1f}x the speed"
        )


if __name__ == "__main__":
    main()
