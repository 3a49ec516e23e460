"""Training tokens a second at fixed shapes, beside the same preset in a plain float32 AdamW loop.

    python bench/throughput.py [--residuals]

With --residuals, it times each residual against the standard one instead.
"""

import argparse
import time
from statistics import median
from timeit import timeit

import numpy as np
import torch

import lmkiln
from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights
from lmkiln.engine.runtime import Runtime
from lmkiln.nn.devices import fast_precision
from lmkiln.system.hardware import usable_cores
from lmkiln.training import machine
from lmkiln.training.data.batches import Batch
from lmkiln.training.distributed import World
from lmkiln.training.objective import NextToken
from lmkiln.training.planner import Planner
from lmkiln.training.step import StepRunner

SEQUENCES, LENGTH = 8, 256
SPECS = {
    "rotary": lmkiln.make_spec("rotary", vocab_size=8192, context=512, layers=4, width=256, heads=8, dropout=0.1),
    "gated": lmkiln.make_spec("gated", "small", vocab_size=16_384, context=512, dropout=0.1),
}


def with_residual(kind):
    return lmkiln.make_spec("gated", "small", vocab_size=16_384, context=512, dropout=0.1, residual=kind)


def random_batch(spec):
    return Batch.predicting(*np.random.default_rng(0).integers(spec.vocab_size, size=(2, SEQUENCES, LENGTH)))


def plain_step(model, batch, smoothing):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    tokens, targets = torch.tensor(batch.tokens), torch.tensor(batch.fields["targets"]).flatten()

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets, label_smoothing=smoothing).backward()
        optimizer.step()

    return step


def our_step(preset, spec):
    """With the settings that `train` would choose, Muon included."""
    device, threads, batch = torch.device("cpu"), usable_cores(), random_batch(spec)
    described = machine.describe(device, fast_precision(device), threads, World(), timed=False)
    planner = Planner(described, None, preset, {}, {"steps": 1000, "batch_size": SEQUENCES, "sequence_length": LENGTH})
    settings = planner.settings(spec, 10**9)
    runner = StepRunner(
        NextToken(lmkiln.nn.Transformer(spec), settings.label_smoothing), settings, device, threads, World()
    )

    def timed(count):
        with runner:
            times = []
            for step in range(1 + count):
                start = time.perf_counter()
                runner.find_gradients(batch, step)
                runner.update(step + 1, 0.01)
                times.append(time.perf_counter() - start)
        return times[1:]

    return timed


def timing(step):
    def timed(count):
        step()
        start = time.perf_counter()
        for _ in range(count):
            step()
        return [(time.perf_counter() - start) / count]

    return timed


def decoding(spec):
    weights = Weights.of({name: tensor.numpy() for name, tensor in lmkiln.nn.Transformer(spec).state_dict().items()})
    checkpoint = Checkpoint("random", Manifest(model=spec), Tokenizer.train(["abc"], 300), weights)
    model = lmkiln.Model(checkpoint, Runtime.choose(spec, "int8", "cpu", None))
    return lambda: timeit(lambda: model.generate([5], max_tokens=256, ignore_eos=True), number=1)


def interleaved(contenders, rounds=3):
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, timed in contenders.items():
            times[name] += timed(2)
    return {name: SEQUENCES * LENGTH / median(values) for name, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--residuals", action="store_true")
    if parser.parse_args().residuals:
        kinds = [kind for kind in lmkiln.Spec.model_fields["residual"].annotation.__args__ if kind != "post_norm"]
        speeds = interleaved({kind: our_step("gated", with_residual(kind)) for kind in kinds}, 5)
        decoders = {kind: decoding(with_residual(kind)) for kind in kinds}
        rounds = [{kind: timed() for kind, timed in decoders.items()} for _ in range(15)]
        for kind, speed in speeds.items():
            longer = median(each[kind] / each["standard"] for each in rounds) - 1
            print(f"{kind:9} {speeds['standard'] / speed - 1:+.0%} time a training step, {longer:+.0%} a decoded token")
        return
    for name, spec in SPECS.items():
        plain = plain_step(lmkiln.nn.Transformer(spec), random_batch(spec), 0.1 * (name == "rotary"))
        speeds = interleaved({"lmkiln": our_step(name, spec), "plain": timing(plain)})
        print(
            f"{name:7} {speeds['lmkiln']:7,.0f} tokens/s against {speeds['plain']:6,.0f}: "
            f"{speeds['lmkiln'] / speeds['plain']:.2f}x"
        )


if __name__ == "__main__":
    main()
