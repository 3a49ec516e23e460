"""Replies to real prompts, one at a time: tokens a second over the whole request, with each engine at its best.

python bench/chat.py DOLLY.jsonl --llama-server PATH [--models smollm2 gpt2 granite] [--runs 5]

Both servers are asked over loopback, and OpenVINO in this process. All get the same tokens and 8-bit weights. The
peers' settings are tried first, and the fastest is then timed beside lmkiln, on new prompts in each run.
"""

import argparse
import json
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
from engines import TOP_K
from inference import prepare, spread
from serving import started

import lmkiln
from lmkiln.system.hardware import usable_cores

PROMPTS, MOST_TOKENS = 12, 200
LLAMA_GUESSES = {
    "no guesses": "",
    "ngram-simple of 2": "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4",
    "ngram-simple of 4": "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8",
    "ngram-cache": "--spec-type ngram-cache",
    "its default guesses": "--spec-default",
}


def over_http(port, prompt, temperature):
    body = {"prompt": prompt, "max_tokens": MOST_TOKENS, "temperature": temperature, "top_k": TOP_K, "seed": 0}
    data, headers = json.dumps(body | {"top_p": 1.0, "min_p": 0.0}).encode(), {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", data, headers)
    ) as reply:
        return json.load(reply)["usage"]["completion_tokens"]


def openvino_peer(path, lookup):
    import openvino
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(str(path), "CPU", INFERENCE_NUM_THREADS=usable_cores(), prompt_lookup=lookup)

    def ask(prompt, temperature):
        settings = pipeline.get_generation_config()
        settings.update_generation_config(
            max_new_tokens=MOST_TOKENS,
            **{"do_sample": True, "temperature": temperature, "top_k": TOP_K} if temperature else {},
            **{"num_assistant_tokens": 5, "max_ngram_size": 3} if lookup else {},
        )
        ids = np.array([prompt], np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        return len(pipeline.generate(inputs, settings).tokens[0])

    return ask


def speeds(engines, prompts, temperature):
    """They take turns at each prompt."""
    tokens, seconds = np.zeros((2, len(engines)))
    for prompt in prompts:
        for number, ask in enumerate(engines):
            time.sleep(0.05)
            start = time.perf_counter()
            tokens[number] += ask(prompt, temperature)
            seconds[number] += time.perf_counter() - start
    return tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dolly", type=Path)
    parser.add_argument("--llama-server", required=True, help="a natively built llama-server")
    parser.add_argument("--models", nargs="+", default=["smollm2", "gpt2"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    rows = map(json.loads, options.dolly.read_bytes().splitlines()[::-1])
    texts = [text for row in rows if len(text := f"{row['instruction']}\n\n{row['context']}".strip()) < 2500]
    print("| Model | Temperature | lmkiln | Fastest peer | Ratio |\n|---|---|---|---|---|")
    for name in options.models:
        source, files = prepare(name, options.work)
        model = lmkiln.load(source)
        chats = model.tokenizer.special_tokens.chat_template
        prompts = (
            model.maker.chat_prompt(text, {}).tokens if chats else model.tokenizer.encode(text) for text in texts
        )
        with ExitStack() as stack:
            ours = partial(over_http, stack.enter_context(started(sys.executable, "-m", "lmkiln", "serve", source)))
            command = (options.llama_server, "-m", files["int8"], "-np", 1, "-c", 1024, "-t", usable_cores())
            settings = {f"llama.cpp, {words}": f"-fa on {flags}" for words, flags in LLAMA_GUESSES.items()}
            peers = {
                peer: partial(over_http, stack.enter_context(started(*command, *flags.split())))
                for peer, flags in (settings | {"llama.cpp, no flash attention": "-fa off"}).items()
            }
            with suppress(RuntimeError, IndexError):  # it does not read every family's GGUF
                peers |= {"OpenVINO": openvino_peer(files["int8"], False)}
                peers |= {"OpenVINO, prompt lookup": openvino_peer(files["int8"], True)}
            speeds([ours, *peers.values()], [[300]], 0)
            for temperature in (0, 0.8):
                batches = [[next(prompts) for _ in range(PROMPTS)] for _ in range(options.runs + 1)]
                trial = dict(
                    zip(peers, speeds(peers.values(), batches.pop()[::2], temperature).round().tolist(), strict=True)
                )
                print(trial, file=sys.stderr)
                best = max(trial, key=trial.get)
                own, theirs = np.transpose([speeds([ours, peers[best]], batch, temperature) for batch in batches])
                figures = f"{np.median(own):.0f} | {best} {np.median(theirs):.0f} | {spread(own / theirs)}"
                print(f"| {name} | {temperature} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
