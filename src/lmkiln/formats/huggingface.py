"""Reading a Hugging Face model folder."""

from pathlib import Path

import numpy as np

from lmkiln import storage
from lmkiln.checkpoint import Checkpoint, Manifest, optional_json, read_json
from lmkiln.errors import UserError, reading
from lmkiln.formats import model_card, names
from lmkiln.formats.families import spec_from_config
from lmkiln.formats.generation_config import pass_over_generation, read_generation
from lmkiln.formats.huggingface_tokenizer import read_tokenizer
from lmkiln.formats.sentence_transformers import read_pooling
from lmkiln.formats.settings import Settings
from lmkiln.spec import Spec
from lmkiln.weights import Weights, open_safetensors


def read_folder(folder: Path, name: str) -> Checkpoint:
    with reading(name, "a Hugging Face model"):
        config = generation = Settings(read_json(folder / "config.json"), f"{name}/config.json")
        if (folder / "generation_config.json").exists():
            generation = Settings(read_json(folder / "generation_config.json"), f"{name}/generation_config.json")
        sampling, stopping = read_generation(generation)
        pass_over_generation(config)
        config.matching("[be]os_token_id")  # the tokenizer's
        spec, family = spec_from_config(config), config["model_type"]
        tokenizer = read_tokenizer(folder, [generation, config])
        if generation is not config:
            generation.finish()
        theirs = read_weights(folder)
        pooling = read_pooling(folder, name, tokenizer)
        if family == "bert":
            weights = _bert_weights(spec, theirs, name)
        else:
            spec, weights = _decoder_weights(family, spec, theirs, name)
        manifest = Manifest(
            model=spec,
            markers=tokenizer.markers,
            sampling=sampling,
            stopping=stopping,
            pooling=pooling,
            encoder_logits=family != "bert" and not spec.causal,
            provenance=model_card.read_provenance(folder),
        )
        return Checkpoint(name, manifest, tokenizer, weights)


def read_weights(folder: Path) -> Weights:
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = optional_json(folder / f"{single}.index.json")
        shards = sorted({Path(shard).name for shard in index.get("weight_map", {}).values()})
        files = [folder / single] if (folder / single).exists() else [folder / shard for shard in shards]
        if files and single.endswith(".safetensors"):
            return open_safetensors(files)
        if files:
            from lmkiln.formats.torch_files import open_torch_files

            return open_torch_files(files)[0]
    raise UserError(f"{folder} has no model.safetensors or pytorch_model.bin.")


def _decoder_weights(family: str, spec: Spec, theirs: Weights, source: str) -> tuple[Spec, Weights]:
    # A model that was saved without its head has no prefix.
    prefix, layout = ("transformer.", names.GPT2) if family == "gpt2" else ("model.", names.LLAMA)
    theirs = theirs.renamed(lambda name: name if name.startswith((prefix, "lm_head.")) else prefix + name)
    head, embed = "lm_head.weight", f"{layout.modules['embed']}.weight"
    if spec.tied and head in theirs and embed in theirs and not _equal(theirs, head, embed):
        spec = spec.replace(tied=False)  # as in transformers, a stored head that differs wins over the setting
    return spec, layout.to_ours(spec, theirs, source)


def _equal(weights: Weights, first: str, second: str) -> bool:
    """The answer is cached, since reading both can take longer than all the rest of loading."""
    path = storage.cache_path("weights", f"{storage.digest(weights.identity, first, second)}.equal")
    if not storage.is_cached(path):
        storage.write_cached(path, bytes([np.array_equal(weights.read(first), weights.read(second))]))
    return bool(storage.read_cached(path)[0])


def _bert_weights(spec: Spec, theirs: Weights, source: str) -> Weights:
    def modern(name: str) -> str:
        return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    theirs = theirs.renamed(modern)
    token_types = "embeddings.token_type_embeddings.weight"
    theirs.require(token_types, None, source)
    ours = names.bert_layout(spec).to_ours(spec, theirs, source)

    def read(name: str) -> np.ndarray:
        # A single text is all of type 0, so that row folds into the positions.
        return ours[name] + theirs[token_types][0] if name == "positions.weight" else ours.read(name)

    return Weights(ours.shapes, read, ours.identity)
