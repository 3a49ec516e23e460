"""Text to JSON: exact match on a test file, and rows a second through `chat`, the command line and HTTP.

python bench/extracting.py TRAIN TEST [--time 60s] [--seeds 3] [--from MODEL] [--lora RANK] [--task lm]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from serving import started

import lmkiln
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.sources import Source


def rate(count, work):
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def over_http(port, texts):
    def ask(some):
        connection = HTTPConnection("127.0.0.1", port)
        for text in some:
            connection.request(
                "POST", "/v1/chat/completions", json.dumps({"messages": [{"role": "user", "content": text}]})
            )
            assert b"choices" in connection.getresponse().read()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, [texts[first::16] for first in range(16)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--time", default="60s")
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    texts = [row.messages[-2]["content"] for row in read_conversations(Source.find(options.test))]
    command = [sys.executable, "-m", "lmkiln"]
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seeds):
            out = Path(folder, str(seed))
            arguments = ["train", options.train, "--out", out, "--time", options.time, "--seed", str(seed), *flags]
            subprocess.run([*command, *arguments], check=True, capture_output=True)
            model = lmkiln.load(out)
            scores = model.evaluate(options.test)
            speed = median(rate(len(texts), partial(model.chat, texts)) for _ in range(3))
            print(
                f"seed {seed}: exact {scores['exact_match']:.1%}, F1 {scores['f1']:.1%}, {speed:,.0f} rows/s",
                flush=True,
            )
        Path(folder, "texts.txt").write_text("\n".join(texts * 10), "utf-8")
        predict = [*command, "predict", out, Path(folder, "texts.txt"), "--out", Path(folder, "out.csv")]
        speed = rate(10 * len(texts), partial(subprocess.run, predict, check=True))
        print(f"predict, on ten times the rows: {speed:,.0f} rows/s")
        with started(*command, "serve", out) as port:
            print(f"HTTP, 16 clients: {rate(len(texts), partial(over_http, port, texts)):,.0f} rows/s")


if __name__ == "__main__":
    main()
