"""What the whole `lmkiln train` command reaches in a budget, on the last tenth of a text that it never sees.

    python bench/training.py CORPUS... [--time 30s ...] [--seeds 3] [--val] [--bytes N] [--cold]

A corpus is a text file or JSON Lines with a `text` field, gzipped or not. The data cache starts empty.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import lmkiln
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.records import END
from lmkiln.readers.sources import Source


def split(corpus, folder, most_bytes):
    text = b"".join(stream_documents(Source.find(corpus.split(",")))).removesuffix(END).replace(END, b"\n\n")
    text = text[:most_bytes].decode(errors="ignore")
    cut = int(0.9 * len(text))
    for name, part in (("train.txt", text[:cut]), ("test.txt", text[cut:])):
        (folder / name).write_text(part, encoding="utf-8", newline="\n")


def run(folder, budget, seed, options):
    for stale in ("model", "cache" if options.cold else "cache/data"):
        shutil.rmtree(folder / stale, ignore_errors=True)
    command = [sys.executable, "-m", "lmkiln", "train", "train.txt", "--out", "model", "--time", budget]
    command += ["--seed", str(seed), *["--val", "test.txt"] * options.val, *options.flags.split()]
    environment = os.environ | {"LMKILN_CACHE": str(folder / "cache")}
    start = time.perf_counter()
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert finished.returncode == 0, finished.stderr
    bits = lmkiln.load(folder / "model", precision="f32").evaluate(folder / "test.txt")["bits_per_byte"]
    return bits, seconds, json.loads((folder / "model" / "lmkiln.json").read_text("utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", help="join several files with commas")
    parser.add_argument("--time", nargs="+", default=["30s"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--val", action="store_true", help="let train validate on the last tenth")
    parser.add_argument("--bytes", type=int, help="use only the start of each corpus")
    parser.add_argument("--cold", action="store_true", help="compile the kernels within each run")
    parser.add_argument("--flags", default="", help="more flags for train")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        warm_up = [sys.executable, "-m", "lmkiln", "train", __file__, "--out", folder / "model", "--steps", "2"]
        subprocess.run(
            warm_up, env=os.environ | {"LMKILN_CACHE": str(folder / "cache")}, capture_output=True, check=True
        )
        for corpus in options.corpora:
            split(corpus, folder, options.bytes)
            for budget in options.time:
                bits, seconds, manifests = zip(
                    *(run(folder, budget, seed, options) for seed in range(options.seeds)), strict=True
                )
                spec, record = manifests[0]["model"], manifests[0]["training"]
                print(
                    f"{Path(corpus).name:32} {budget:>5}  {median(bits):.3f} bits per byte "
                    f"({' '.join(f'{each:.3f}' for each in bits)}), in {min(seconds):.1f} to {max(seconds):.1f} s; "
                    f"{spec['layers']} x {spec['width']}, {spec['vocab_size']} ids, "
                    f"{record['result']['tokens'] / 1e6:.2f}M tokens of {record['planned_tokens'] / 1e6:.2f}M planned"
                    + ", ended early"
                    * record["result"]["ended_early"],
                    flush=True,
                )


if __name__ == "__main__":
    main()
