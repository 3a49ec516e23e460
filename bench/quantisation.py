"""What int8 and int4 cost in quality, beside llama.cpp's Q4_0 on the same weights.

python bench/quantisation.py MODEL TEXT [--tokens 4096]
"""

import argparse
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
import torch

import lmkiln


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    readers = {precision: lmkiln.load(options.model, precision=precision) for precision in ("f32", "int8", "int4")}
    exact = readers["f32"]
    length = min(512, exact.spec.context)
    ids = exact.tokenizer.encode(options.text.read_text("utf-8")[: 20 * options.tokens])[: options.tokens]
    with tempfile.TemporaryDirectory() as folder:
        lmkiln.export(exact, Path(folder, "q4.gguf"), format="gguf", precision="int4")
        peer = llama_cpp.Llama(
            str(Path(folder, "q4.gguf")), n_ctx=length, logits_all=True, verbose=False, use_mmap=False
        )

    def q4_0(tokens):
        peer.reset()
        peer.eval(tokens)
        return peer.scores[: len(tokens)]

    logits = {name: model.logits for name, model in readers.items()} | {"llama.cpp Q4_0": q4_0}
    losses, divergences = ({name: [] for name in logits} for _ in range(2))
    for tokens in np.reshape(ids[: len(ids) // length * length], (-1, length)).tolist():
        logs = {name: torch.tensor(read(tokens)).log_softmax(-1) for name, read in logits.items()}
        for name, own in logs.items():
            losses[name].append(-own[range(length - 1), tokens[1:]].mean())
            divergences[name].append((logs["f32"].exp() * (logs["f32"] - own)).sum(-1).mean())
    for name in logits:
        change = np.exp(np.mean(losses[name]) - np.mean(losses["f32"])) - 1
        print(
            f"{name:15} perplexity {np.exp(np.mean(losses[name])):7.2f} ({change:+.2%}), "
            f"KL {np.mean(divergences[name]):.4f}"
        )


if __name__ == "__main__":
    main()
