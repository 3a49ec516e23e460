"""LoRA on SmolLM2-135M beside transformers with peft: tokens a second, padding not counted.

python bench/lora.py SHEET [--time 90s]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import lmkiln
from lmkiln.core.chat import ChatFormat
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.sources import Source
from lmkiln.training.data.packing import Example, pack

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16


def peft_speed(examples, bfloat16, seconds):
    """Batches of four rows of like length, so that little is padding."""
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    ordered, spans = sorted(examples, key=lambda example: len(example[0])), []
    for first in np.random.default_rng(0).integers(len(ordered) - 4, size=1000):
        start, rows = time.perf_counter(), ordered[first : first + 4]
        tokens, learnt = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[side]) for row in rows], True) for side in (0, 1)
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            model(tokens, labels=tokens.masked_fill(~learnt, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        spans.append((sum(len(row[0]) for row in rows), time.perf_counter() - start))
        tokens_read, spent = np.sum(spans[1:] or [(0, 0)], axis=0)
        if spent > seconds:
            break
    return tokens_read / spent


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sheet")
    parser.add_argument("--time", default="90s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = lmkiln.train(options.sheet, Path(folder, "model"), base=MODEL, lora=RANK, time=options.time)
        records = [json.loads(line) for line in Path(folder, "model", "metrics.jsonl").read_text("utf-8").splitlines()]
    training, chat = model.checkpoint.manifest.training, ChatFormat(model.tokenizer)
    length, result = training["settings"]["sequence_length"], training["result"]
    examples = [each for row in chat.examples(read_conversations(Source.find(options.sheet))) for each in row]
    examples = [(ids[:length], learnt[:length]) for ids, learnt in examples if any(learnt[:length])]
    packed = pack([Example(np.array(ids), np.full(len(ids), True), {}) for ids, _ in examples], length)
    ours = (
        np.median([record["tokens_per_second"] for record in records if "loss" in record])
        * packed.terms
        / packed.tokens.size
    )
    print(
        f"held-out answer loss {result['first_val_loss']:.3f} -> {result['val_loss']:.3f} in {result['seconds']:.0f} s"
    )
    for name, bfloat16 in (("float32", False), ("bfloat16", True)):
        theirs = peft_speed(examples, bfloat16, 15)
        print(f"lmkiln {ours:,.0f} tokens/s; peft in {name} {theirs:,.0f}: {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
