"""Generation speed on a CPU, beside llama.cpp, OpenVINO GenAI, CTranslate2 and transformers.

    python bench/inference.py [--models 5m smollm2 gpt2 granite qwen3-shaped gemma3-shaped ...] [--threads 2]

Every engine gets the same weights. Engines take turns, and each figure is the median of the rounds,
with the range of their ratios.
"""

import argparse
import subprocess
import sys
import time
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


def start_engines(files, precision, options):
    makers = {"lmkiln": (engines.lmkiln_engine, precision)}
    makers["llama.cpp"] = (engines.llama_cpp_engine, precision, False)
    makers["llama.cpp, flash"] = (engines.llama_cpp_engine, precision, True)
    if precision == "int8":
        makers |= {"OpenVINO": (engines.openvino_engine,), "CTranslate2": (engines.ctranslate2_engine,)}
        makers["transformers"] = (engines.transformers_engine,)
    started = {}
    for name, (make, *arguments) in makers.items():
        if name == "lmkiln" or any(peer.lower() in name.lower() for peer in options.peers):
            engine = engines.Engine(make, files, options.threads, *arguments)
            if engine.problem:
                print(f"  {name} does not run this model ({engine.problem})")
            else:
                started[name] = engine
    return started


def measure(started, row, spec, rounds):
    """Each engine's tokens a second in each round. One at less than half the best peer's speed is timed only once."""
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
    best_peer = max([speeds[name][0] for name in started if name != "lmkiln"], default=0)
    contenders = [name for name in started if name == "lmkiln" or speeds[name][0] > best_peer / 2]
    for name in contenders:
        speeds[name].clear()
    for _ in range(rounds):
        for name in contenders:
            run(name)
    return speeds


def share_of_limit(row, spec, speed, threads):
    precision = ROWS[row][3]
    entries = Packing(spec, precision).entries  # a model that gains by a draft of its head can pass the limit
    matrices = {name: entry for name, entry in entries.items() if entry.bits and name != "draft.weight"}
    if row in ("decode", "decode, int4"):
        size = sum(int(np.prod(entry.shape)) for entry in matrices.values())
        limit = limits.bandwidth(size, threads)
        return f"{size * speed / limit:.0%} of {limit / 1e9:.0f} GB/s"
    if row == "prompt of 512":
        weights = sum(len(entry.rows) * len(entry.columns) for name, entry in matrices.items() if name != "head.weight")
        limit = limits.int8_peak(threads)
        return f"{2 * weights * speed / limit:.0%} of {limit / 1e12:.2f} TOP/s"
    return ""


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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="where the models' files are kept")
    options = parser.parse_args()
    print(f"{options.threads} threads, {current_target().name}; tokens a second")
    for name in options.models:
        source, files = prepare(name, options.work)
        spec = open_checkpoint(source).spec
        print(f"\n{name}: {spec.num_parameters() / 1e6:.1f}M parameters", flush=True)
        for precision in ("int8", "int4"):
            rows = [row for row in options.rows if ROWS[row][3] == precision and sum(ROWS[row][1:3]) <= spec.context]
            started = start_engines(files, precision, options) if rows else {}
            for row in rows:
                speeds = measure(started, row, spec, options.rounds)
                rounds, peers = speeds.pop("lmkiln"), sorted(speeds.items(), key=lambda pair: -median(pair[1]))
                ours, ratios = median(rounds), np.divide(rounds, peers[0][1]) if peers else []
                ratio = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if peers else ""
                others = ", ".join(f"{peer} {median(each):,.0f}" for peer, each in peers)
                print(
                    f"  {row:16}{ours:9,.0f} {ratio:>7}  "
                    f"{share_of_limit(row, spec, ours, options.threads):20} {others}",
                    flush=True,
                )
            for engine in started.values():
                engine.close()
        wait, peak = whole_command(source, options.threads)
        print(f"  whole command: first token after {wait:.2f} s, peak memory {peak / 1e6:.0f} MB")
        print(
            f"  two processes at once: the slower keeps {side_by_side(files, options.threads):.0%} of its speed",
            flush=True,
        )


if __name__ == "__main__":
    main()
