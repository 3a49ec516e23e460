"""The commands that bring models in and take them out."""

import sys
from pathlib import Path
from typing import Literal

import lmkiln
from lmkiln.cli.common import ModelName, ModelSettings, Name


def import_model(file: Path, /, *, preset: str, tokenizer: Name, out: Path, model: ModelSettings = None) -> None:
    """Turn a PyTorch state dict into a model folder.

    What its shapes cannot reveal must be given.

    ```
    lmkiln import weights.pt --preset rotary --tokenizer tokenizer.json --model.heads 8 --out my-model
    ```

    Parameters
    ----------
    file
        A .pt or .safetensors file.
    preset
        Its layout: rotary, gated, bark, or gpt2 for nanoGPT.
    tokenizer
        A tokenizer.json file, or a model whose tokenizer it was trained with.
    out
        A new folder for the model.
    """
    lmkiln.import_model(file, out, preset=preset, tokenizer=tokenizer, model=model)
    print(f"Saved in {out}", file=sys.stderr)


def export(model: ModelName, /, *, format: Literal["hf", "gguf", "peft"], out: Path, precision: str = "f32") -> None:
    """Write a model for transformers, or for llama.cpp and Ollama.

    ```
    lmkiln export my-model --format gguf --precision int8 --out my-model.gguf
    ```

    Parameters
    ----------
    format
        hf for a Hugging Face folder, gguf for a single file, peft for only the adapters that --lora trained.
    out
        A new folder or file.
    precision
        f32, f16 or bf16; for GGUF also int8 (Q8_0) or int4 (Q4_0).
    """
    lmkiln.export(model, out, format=format, precision=precision)
    print(f"Saved {out}", file=sys.stderr)
