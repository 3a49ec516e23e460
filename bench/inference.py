"""Generation speed on a CPU, beside llama.cpp, OpenVINO GenAI, CTranslate2 and transformers.

    python bench/inference.py [--models 5m smollm2 gpt2 granite qwen3-shaped gemma3-shaped ...] [--runs 5]

Every engine gets the same weights. A run goes through all models and rows. Within it, engines take turns for a few
rounds, and its ratio is their median. The table at the end has the median and range of the runs.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import engines
import limits
import numpy as np
import psutil

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights
from lmkiln.cpu.packing import Packing
from lmkiln.formats import open_checkpoint, open_tokenizer
from lmkiln.jit.target import current_target
from lmkiln.system.hardware import usable_cores

PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-4.0-350m",
}
SHAPES = {
    "5m": ("kiln", {"vocab_size": 8192, "context": 1024, "layers": 4, "width": 256, "heads": 4, "tied": True}),
    "qwen3-shaped": (
        "qwen3",
        {"vocab_size": 151_936, "context": 4096, "layers": 28, "width": 1024, "mlp_width": 3072}
        | {"heads": 16, "kv_heads": 8, "head_size": 128},
    ),
    "gemma3-shaped": (  # 270M
        "qwen3",
        {"vocab_size": 262_144, "context": 32_768, "layers": 18, "width": 640, "mlp_width": 2048, "mlp": "geglu_tanh"}
        | {"heads": 4, "kv_heads": 1, "head_size": 256, "output_norms": True, "embedding_scale": 640**0.5}
        | {"mixers": ["window"] * 5 + ["attention"], "window": 512, "window_rotary_base": 1e4},
    ),
    "lfm2-shaped": (  # 350M
        "qwen3",
        {"vocab_size": 65_536, "context": 128_000, "layers": 16, "width": 1024, "mlp_width": 4608, "heads": 16}
        | {"kv_heads": 8, "mixers": ["attention" if at in (2, 5, 8, 10, 12, 14) else "conv" for at in range(16)]},
    ),
    "qwen3.5-shaped": (  # 0.8B
        "qwen3",
        {"vocab_size": 248_320, "context": 262_144, "layers": 24, "width": 1024, "mlp_width": 3584, "heads": 8}
        | {"kv_heads": 2, "head_size": 256, "rotary_size": 64, "rotary_base": 1e7, "attention_gate": "value"}
        | {"mixers": ["deltanet"] * 3 + ["attention"], "deltanet_heads": 16, "deltanet_key_size": 128},
    ),
    # llama.cpp's GPT-2 has only the tanh form of GELU.
    "bark-shaped": (
        "bark",
        {"vocab_size": 12_096, "context": 1024, "layers": 12, "width": 768, "heads": 12, "mlp": "gelu_tanh"},
    ),
}
# Name -> sequences, prompt tokens, new tokens, precision.
ROWS = {
    "decode": (1, 4, 128, "int8"),
    "decode at 2,000": (1, 2000, 65, "int8"),
    "16 sequences": (16, 4, 64, "int8"),
    "prompt of 512": (1, 512, 1, "int8"),
    "decode, int4": (1, 4, 128, "int4"),
}
OWN_INT8 = "lmkiln's int8"


def random_checkpoint(name):
    preset, shape = SHAPES[name]
    spec, random = lmkiln.make_spec(preset, **shape), np.random.default_rng(0)
    if spec.vocab_size > 50_000:
        tokenizer = open_tokenizer(PRETRAINED["gpt2"])
    else:  # every pair of words, so that there are merges enough to fill the vocabulary
        words = sorted(set("".join(topics.values()).split()))
        tokenizer = Tokenizer.train(
            [first + second for first in words[::40] for second in words[::40]], spec.vocab_size
        )
    tokenizer.backend.add_tokens([f"<{token}>" for token in range(tokenizer.backend.get_vocab_size(), spec.vocab_size)])
    arrays = {
        name: random.standard_normal(shape, np.float32) * 0.02 + name.endswith("norm.weight")
        for name, shape in spec.tensors().items()
    }
    return checkpoint.Checkpoint(
        name, checkpoint.Manifest(model=spec, special_tokens=tokenizer.special_tokens), tokenizer, Weights.of(arrays)
    )


def prepare(name, work):
    files = {kind: work / name / file for kind, file in (("hf", "hf"), ("int8", "q8_0.gguf"), ("int4", "q4_0.gguf"))}
    source = PRETRAINED.get(name) or work / name / "lmkiln"
    if name in SHAPES and not source.exists():
        checkpoint.write_folder(source, random_checkpoint(name))
    for kind, path in files.items():
        if not path.exists():
            lmkiln.export(
                source, path, format="hf" if kind == "hf" else "gguf", precision=None if kind == "hf" else kind
            )
    return source, files


def start_engines(files, precision, options, wanted):
    makers = {"lmkiln": (engines.lmkiln_engine, precision)}
    makers["llama.cpp"] = (engines.llama_cpp_engine, precision, False)
    makers["llama.cpp, flash"] = (engines.llama_cpp_engine, precision, True)
    if precision == "int8":
        makers |= {"OpenVINO": (engines.openvino_engine,), "CTranslate2": (engines.ctranslate2_engine,)}
        makers["transformers"] = (engines.transformers_engine,)
    else:
        makers[OWN_INT8] = (engines.lmkiln_engine, "int8")
    started = {}
    for name, (make, *arguments) in makers.items():
        if name.startswith("lmkiln") or (wanted(name) and any(peer in name.lower() for peer in options.peers)):
            engine = engines.Engine(make, files, options.threads, *arguments)
            if engine.problem:
                print(f"  {name} does not run this model ({engine.problem})")
            else:
                started[name] = engine
    return started


def measure(started, row, spec, options):
    """Each engine's tokens a second in each round. One at less than half the best peer's speed is left out.

    Also lmkiln's share of the limit, which is measured right after each of its turns.
    """
    sequences, length, count, _ = ROWS[row]
    prompts = np.random.default_rng(0).integers(300, min(spec.vocab_size, 5000), (sequences, length)).tolist()
    speeds = {name: [] for name in started}

    def run(name):
        whole, after_first = started[name].time(prompts, count)
        speeds[name].append(
            length / whole if count == 1 else (count - 1) / after_first if length > 100 else sequences * count / whole
        )

    for name, engine in started.items():
        engine.time([prompt[:64] for prompt in prompts], min(count, 4))
        run(name)
    best_peer = max([speeds[name][0] for name in started if not name.startswith("lmkiln")], default=0)
    contenders = [name for name in started if name.startswith("lmkiln") or speeds[name][0] > best_peer / 2]
    speeds = {name: [] for name in contenders}
    shares = []
    for _ in range(options.rounds):
        for name in contenders:
            run(name)
            if name == "lmkiln":
                shares.append(share_of_limit(row, spec, speeds[name][-1], options.threads))
    return speeds, shares[0] and median(shares)


def share_of_limit(row, spec, speed, threads):
    """Of the memory's bandwidth for decoding, and of int8 arithmetic for a prompt. Attention does not count as work."""
    entries = Packing(spec, ROWS[row][3]).entries
    layers = [entry for name, entry in entries.items() if entry.bits and name not in ("head.weight", "draft.weight")]
    if row in ("decode", "decode, int4"):
        size = sum(
            int(np.prod(entry.shape)) for entry in [*layers, entries.get("draft.weight", entries["head.weight"])]
        )
        return size * speed / limits.bandwidth(size, threads)
    if row == "prompt of 512":
        return 2 * sum(len(entry.rows) * len(entry.columns) for entry in layers) * speed / limits.int8_peak(threads)
    return None


def spread(values, form="{:.2f}", unit="x"):
    return f"{form.format(median(values))}{unit} ({form.format(min(values))} to {form.format(max(values))})"


def run_model(name, options, results):
    """Add to `results`, by model, row and peer: our speed, the peer's, their ratio, and our share of the limit."""
    source, files = prepare(name, options.work)
    spec = open_checkpoint(source).spec
    for precision in ("int8", "int4"):
        rows = [row for row in options.rows if ROWS[row][3] == precision and sum(ROWS[row][1:3]) <= spec.context]
        # A peer that was far behind on a row is not run there again.
        known = {row: set(results[name, row]) for row in rows}

        def wanted(peer, rows=rows, known=known):
            return any(peer in known[row] or not known[row] for row in rows)

        started = start_engines(files, precision, options, wanted) if rows else {}
        for row in rows:
            running = {peer: engine for peer, engine in started.items() if peer == "lmkiln" or wanted(peer, [row])}
            speeds, share = measure(running, row, spec, options)
            ours = speeds.pop("lmkiln")
            for peer, theirs in speeds.items():
                results[name, row][peer].append((median(ours), median(theirs), median(np.divide(ours, theirs)), share))
            others = ", ".join(f"{peer} {median(each):,.0f}" for peer, each in speeds.items())
            limit = f", at {share:.0%} of the limit" if share else ""
            print(f"{name}, {row}: {median(ours):,.0f}{limit}; {others}", flush=True)
        for engine in started.values():
            engine.close()


def print_table(results):
    print("\n| Model | Work | lmkiln | Fastest peer | Ratio | Share of the limit, % |\n|---|---|---|---|---|---|")
    for (name, row), peers in results.items():
        own = peers.pop(OWN_INT8, None)
        fastest = sorted(peers.items(), key=lambda pair: -median(run[1] for run in pair[1]))[:1]
        for peer, runs in fastest + [(OWN_INT8, own)] * bool(own):
            ours, theirs, ratios, shares = zip(*runs, strict=True)
            share = spread([100 * each for each in shares], "{:.0f}", "") if shares[0] else ""
            print(
                f"| {name} | {row} | {median(ours):,.0f} | {peer} {median(theirs):,.0f} | {spread(ratios)} | {share} |"
            )


def whole_command(source, threads):
    """Seconds to the first output, and peak memory, after the first use."""
    command = [
        sys.executable,
        "-m",
        "lmkiln",
        "generate",
        str(source),
        "The",
        "--ignore-eos",
        "--threads",
        str(threads),
    ]
    waits, peak = [], 0
    for _ in range(4):
        start = time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.read(1)
            waits.append(time.perf_counter() - start)
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss if len(waits) > 1 else 0)
                time.sleep(0.005)
    return median(waits[1:]), peak


def side_by_side(files, threads):
    """The share of its speed alone that the slower of two processes keeps, on the same cores."""
    from concurrent.futures import ThreadPoolExecutor

    pair = [engines.Engine(engines.lmkiln_engine, files, threads, "int8") for _ in range(2)]
    count = int(min(20_000, 64 / pair[0].time([[300]], 64)[0]))
    alone = pair[0].time([[300]], count)[0]
    with ThreadPoolExecutor(2) as pool:
        together = max(pool.map(lambda engine: engine.time([[300]], count)[0], pair))
    for engine in pair:
        engine.close()
    return alone / together


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["5m", "smollm2", "gpt2"], choices=[*PRETRAINED, *SHAPES])
    parser.add_argument("--peers", nargs="*", default=["llama.cpp", "openvino", "ctranslate2", "transformers"])
    parser.add_argument("--rows", nargs="*", default=list(ROWS), choices=list(ROWS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="where the models' files are kept")
    options = parser.parse_args()
    print(f"{options.threads} threads, {current_target().name}; tokens a second")
    results, start = defaultdict(lambda: defaultdict(list)), time.monotonic()
    for run in range(options.runs):
        print(f"\nRun {run + 1}, after {(time.monotonic() - start) / 60:.0f} minutes")
        for name in options.models:
            run_model(name, options, results)
    print_table(results)
    for name in options.models:
        source, files = prepare(name, options.work)
        (wait, peak), kept = whole_command(source, options.threads), side_by_side(files, options.threads)
        print(f"{name}: first token after {wait:.2f} s, peak memory {peak / 1e6:.0f} MB; ", end="")
        print(f"the slower of two processes keeps {kept:.0%} of its speed", flush=True)


if __name__ == "__main__":
    main()
