"""The GPU parity tests, then each GPU figure beside its baseline. It downloads nothing.

    python bench/gpu.py SHAKESPEARE NOVELS... [--compile] [--rehearse]

--compile turns on the compiled, graph-captured steps. --rehearse runs every row at a tiny size on
whatever device there is, to check this script; its figures mean nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from training import split

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights
from lmkiln.nn.devices import fast_precision, resolve_device
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.sources import Source
from lmkiln.readers.token_stream import ScoredText
from lmkiln.training import machine
from lmkiln.training.data.batches import Batch, TextBatches
from lmkiln.training.distributed import World
from lmkiln.training.objective import NextToken
from lmkiln.training.planner import Planner
from lmkiln.training.step import StepRunner

DEVICE = resolve_device("auto")


def timed(work):
    """Seconds, with the device's queue empty before and after."""
    torch.zeros((), device=DEVICE).item()
    start = time.perf_counter()
    work()
    torch.zeros((), device=DEVICE).item()
    return time.perf_counter() - start


def train_and_score(folder, name, seconds, *flags):
    command = [
        sys.executable,
        "-m",
        "lmkiln",
        "train",
        folder / "train.txt",
        "--out",
        folder / name,
        "--time",
        seconds,
        "--json",
        *flags,
    ]
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    spent = time.perf_counter() - start
    model = lmkiln.load(folder / name, precision="f32", device=str(DEVICE))
    return spent, model.evaluate(folder / "test.txt")["bits_per_byte"], model


def shakespeare(folder, options):
    split(options.shakespeare, folder, 200_000 if options.rehearse else None)
    spent, bits, _ = train_and_score(folder, "shakespeare", 5 if options.rehearse else 15, "--val", folder / "test.txt")
    print(f"Tiny Shakespeare: {bits:.3f} bits per byte in {spent:.1f} s (target: 2.120 in 15 s)")


def novels(folder, options):
    """The gated preset at its medium size, against the same in a plain AdamW loop for three times as long."""
    split(",".join(options.novels), folder, 200_000 if options.rehearse else None)
    shape = (
        {"layers": 2, "width": 64, "heads": 2, "context": 64, "vocab_size": 512}
        if options.rehearse
        else {"context": 512, "vocab_size": 16_384}
    )
    flags = [word for name, value in shape.items() for word in (f"--model.{name}", value)]
    budget = 5 if options.rehearse else 60
    spent, bits, ours = train_and_score(
        folder, "novels", budget, "--preset", "gated", "--size", "medium", *flags, "--train.compile", options.compile
    )
    tokens = ScoredText.of(ours.tokenizer, stream_documents(Source.find(folder / "train.txt"))).tokens
    batches = TextBatches(tokens, ours.tokenizer, ours.spec.context, 32, seed=0)
    plain = lmkiln.nn.Transformer(ours.spec.replace(dropout=0.1)).to(DEVICE)
    optimizer, start, step = (
        torch.optim.AdamW(plain.parameters(), 6e-4, (0.9, 0.95), weight_decay=0.1),
        time.perf_counter(),
        0,
    )
    while (done := (time.perf_counter() - start) / (budget if options.rehearse else 3 * budget)) < 1:
        step += 1
        batch = batches.at(step, done)
        inputs, targets = (torch.tensor(part, device=DEVICE) for part in (batch.tokens, batch.fields["targets"]))
        optimizer.param_groups[0]["lr"] = 6e-4 * min(step / 100, 0.55 + 0.45 * np.cos(np.pi * done))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(plain(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    weights = Weights.of({name: tensor.cpu().numpy() for name, tensor in plain.state_dict().items()})
    theirs = lmkiln.Model(replace(ours.checkpoint, weights=weights), ours.runtime).evaluate(folder / "test.txt")[
        "bits_per_byte"
    ]
    print(
        f"Novels: {bits:.3f} bits per byte in {spent:.0f} s; plain AdamW {theirs:.3f} in 3 minutes (target: no higher)"
    )


def gpt2_shape(options):
    sizes = (512, 256, 2, 64, 2) if options.rehearse else (50_257, 1024, 12, 768, 12)
    return lmkiln.make_spec(
        "gpt2", **dict(zip(("vocab_size", "context", "layers", "width", "heads"), sizes, strict=True))
    )


def utilisation(folder, options):
    spec, sequences = gpt2_shape(options), 2 if options.rehearse else 64
    described = machine.describe(DEVICE, fast_precision(DEVICE), torch.get_num_threads(), World(), timed=False)
    planner = Planner(described, None, "gpt2", {}, {"steps": 1000, "batch_size": sequences, "compile": options.compile})
    batch = Batch.predicting(*np.random.default_rng(0).integers(spec.vocab_size, size=(2, sequences, spec.context)))
    objective = NextToken(lmkiln.nn.Transformer(spec))
    with StepRunner(objective, planner.settings(spec, 10**10), DEVICE, described.threads, World()) as runner:

        def steps():
            for step in range(10):
                runner.find_gradients(batch, step)
                runner.update(step + 1, 0.01)

        seconds = min(timed(steps), timed(steps)) / 10
    side = 256 if options.rehearse else 8192
    matrix = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16)
    peak = 10 * 2 * side**3 / min(timed(lambda: [matrix @ matrix for _ in range(10)]) for _ in range(3))
    flops = batch.tokens.size * (
        6 * (spec.num_parameters() - spec.context * spec.width) + 6 * spec.layers * spec.width * spec.context
    )
    print(
        f"Training at GPT-2's size: {flops / seconds / peak:.0%} of {peak / 1e12:.0f} TFLOP/s, "
        f"causal attention counted (target: 45%)"
    )


def decoding(folder, options):
    spec, tokenizer, count = gpt2_shape(options), Tokenizer.train(["abc"], 300), 128
    weights = Weights.of({name: tensor.numpy() for name, tensor in lmkiln.nn.Transformer(spec).state_dict().items()})
    checkpoint.write_folder(
        folder / "gpt2", checkpoint.Checkpoint("gpt2", checkpoint.Manifest(model=spec), tokenizer, weights)
    )
    lmkiln.export(folder / "gpt2", folder / "hf", format="hf")
    ours = lmkiln.load(folder / "gpt2", precision="bf16", device=str(DEVICE), backend="torch", prefix_cache=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.bfloat16).to(DEVICE)
    prompt, limits = torch.tensor([[5, 6, 7, 8]], device=DEVICE), {"min_new_tokens": count, "max_new_tokens": count}
    contenders = {
        "lmkiln": lambda: ours.generate([5, 6, 7, 8], max_tokens=count, ignore_eos=True),
        "generate (target: 5x)": lambda: theirs.generate(prompt, **limits),
        # transformers compiles the decode step by itself when the cache is static.
        "its static cache (target: 1.5x)": lambda: theirs.generate(prompt, cache_implementation="static", **limits),
    }
    seconds = {name: min(timed(work) for _ in range(4)) for name, work in contenders.items()}
    others = ", ".join(f"{spent / seconds['lmkiln']:.2f}x {name}" for name, spent in list(seconds.items())[1:])
    print(f"Decoding GPT-2's shape: {count / seconds['lmkiln']:.0f} tokens/s, {others}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shakespeare")
    parser.add_argument("novels", nargs="+")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse:
        if DEVICE.type != "cuda":
            sys.exit("There is no CUDA device here.")
        print(torch.cuda.get_device_name(), flush=True)
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/nn/test_devices.py"],
            cwd=Path(__file__).parents[1],
        )
    os.environ["LMKILN_COMPILE"] = str(int(options.compile))
    with tempfile.TemporaryDirectory() as folder:
        for row in (shakespeare, utilisation, decoding, novels):
            row(Path(folder), options)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
