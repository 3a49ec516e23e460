"""A classifier from a few examples of each class, beside SetFit on the same encoder.

python bench/classifying.py TRAIN TEST [--examples 10]

SetFit has its paper's recipe: 20 pairs of each kind for an example, one epoch, batches of 16, and a logistic head.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import lmkiln
from lmkiln.core.encoders import FAST_ENGLISH
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.sources import Source


def setfit(rows, test, folder):
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    start, model = time.perf_counter(), SetFitModel.from_pretrained(FAST_ENGLISH)
    data = Dataset.from_list([{"text": text, "label": label} for text, label in rows])
    settings = TrainingArguments(folder, num_iterations=20, batch_size=16, save_strategy="no", report_to="none")
    Trainer(model, settings, data).train()
    seconds = time.perf_counter() - start
    return np.mean(np.array(model.predict([row.question for row in test])) == [row.answer for row in test]), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--examples", type=int, default=10)
    options, by_label = parser.parse_args(), defaultdict(list)
    for row in read_answered(Source.find(options.train)):
        by_label[row.answer].append(row[:2])
    rows = [row for some in by_label.values() for row in random.Random(0).sample(some, options.examples)]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "few.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["text", "label"], *rows])
        for seed in range(3):
            start, out = time.perf_counter(), f"{folder}/model-{seed}"
            command = ["train", f"{folder}/few.csv", "--out", out, "--seed", str(seed)]
            subprocess.run([sys.executable, "-m", "lmkiln", *command], check=True, capture_output=True)
            seconds, found = time.perf_counter() - start, lmkiln.load(out).evaluate(options.test)
            print(
                f"lmkiln: {found['accuracy']:.1%} in {seconds:.0f} s, calibration error "
                f"{found['calibration_error']:.1%}",
                flush=True,
            )
        accuracy, seconds = setfit(rows, read_answered(Source.find(options.test)), f"{folder}/setfit")
        print(f"SetFit: {accuracy:.1%} in {seconds:.0f} s")


if __name__ == "__main__":
    main()
