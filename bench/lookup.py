"""What prompt lookup gains, one reply at a time. Replies are checked to be the same with and without it.

python bench/lookup.py DOLLY.jsonl [--precision int8]
"""

import argparse
import json
import time
from pathlib import Path

import lmkiln


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dolly", type=Path)
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    rows = list(map(json.loads, arguments.dolly.read_bytes().splitlines()))[-300:]
    chat, gpt2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
    print("| Work | Temperature | Tokens a second without | With | Gain |\n|---|---|---|---|---|")
    for work, name, prompts in [
        (
            "SmolLM2 answers from a passage",
            chat,
            [f"{row['instruction']}\n\n{row['context']}" for row in rows if row["context"]],
        ),
        ("SmolLM2 answers an open question", chat, [row["instruction"] for row in rows if not row["context"]]),
        ("GPT-2 continues a sentence", gpt2, [row["response"][:60] for row in rows]),
    ]:
        options = {"precision": arguments.precision, "prefix_cache": False}
        models = [lmkiln.load(name, prompt_lookup=lookup, **options) for lookup in (False, True)]
        for temperature in (0, 0.8):
            seconds, count = [0.0, 0.0], 0
            for seed, prompt in enumerate(prompts[:16]):
                tokens, replies = models[0].maker.chat_prompt(prompt, {}) if name == chat else prompt, []
                for side, model in enumerate(models):
                    next(stream := model.stream(tokens, max_tokens=200, temperature=temperature, seed=seed), None)
                    start = time.perf_counter()  # after the prompt is read
                    replies.append(stream.result().tokens)
                    seconds[side] += time.perf_counter() - start
                assert replies[0] == replies[1]
                count += len(replies[0]) - 1
            without, using, gain = count / seconds[0], count / seconds[1], seconds[0] / seconds[1]
            print(
                f"| {work * (not temperature)} | {temperature} | {without:.0f} | {using:.0f} | {gain:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
