"""LoRA on SmolLM2-135M: the loss on held-out answers after a budget, and how long peft takes to match it.

python bench/lora.py TRAIN HELD_OUT [--time 60s] [--peft-lr 0.001] [--peft-times 2.5 5]
"""

import argparse
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import lmkiln
from lmkiln.evaluation.likelihood import likelihood, scored_answers
from lmkiln.nn.devices import fast_precision
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.sources import Source
from lmkiln.training.settings import parse_time

MODEL, RANK, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 4


def held_out_loss(folder, data):
    model = lmkiln.load(folder)
    return math.log(likelihood(model, scored_answers(model, read_conversations(Source.find(data))))["perplexity"])


def tune_with_peft(data, out, seconds, rate):
    """The budget is all for steps. A batch has rows of like length, and the rate falls as ours does."""
    chat, bfloat16 = lmkiln.load(MODEL).chat_format, fast_precision(torch.device("cpu")) == "bf16"
    examples = sorted(
        (each for row in chat.examples(read_conversations(Source.find(data))) for each in row),
        key=lambda each: len(each.tokens),
    )
    examples = [each for each in examples if len(each.tokens) <= 1024]  # trl's default limit
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, settings).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], weight_decay=0)
    start = time.perf_counter()
    for step, first in enumerate(np.random.default_rng(0).permutation(len(examples) // ROWS) * ROWS):
        if (progress := (time.perf_counter() - start) / seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 5) * min(1, (1 - progress) / 0.7)
        tokens, learnt = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[side]) for row in examples[first : first + ROWS]], True)
            for side in (0, 1)
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            model(tokens, labels=tokens.masked_fill(~learnt, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("held_out")
    parser.add_argument("--time", default="60s")
    parser.add_argument("--peft-lr", type=float, default=1e-3)
    parser.add_argument("--peft-times", type=float, nargs="*", default=[2.5, 5], help="multiples of our budget")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--out", ours := Path(folder, "ours"), "--from", MODEL, "--lora", str(RANK), "--time", options.time]
        command = [sys.executable, "-m", "lmkiln", "train", options.train, *flags]
        subprocess.run(command, check=True, capture_output=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6 * 1.024
        print(f"untuned {held_out_loss(MODEL, options.held_out):.4f}")
        print(f"lmkiln in {options.time}: {held_out_loss(ours, options.held_out):.4f}, peak {peak:.2f} GB", flush=True)
        for times in options.peft_times:
            tune_with_peft(
                options.train, theirs := Path(folder, str(times)), times * parse_time(options.time), options.peft_lr
            )
            print(f"peft in {times:g} times as long: {held_out_loss(theirs, options.held_out):.4f}", flush=True)


if __name__ == "__main__":
    main()
