"""Reading a Hugging Face model folder."""

from pathlib import Path

from lmkiln.core.answers import Answers
from lmkiln.core.checkpoint import Checkpoint, Labels, Manifest, Pooling, optional_json, read_json
from lmkiln.core.weights import Weights, open_safetensors
from lmkiln.errors import UserError, reading, validated
from lmkiln.formats import model_card
from lmkiln.formats.families import read_config
from lmkiln.formats.generation_config import pass_over_generation, read_generation
from lmkiln.formats.huggingface_tokenizer import read_tokenizer
from lmkiln.formats.sentence_transformers import read_pooling, read_scoring
from lmkiln.formats.settings import Settings
from lmkiln.formats.vision_towers import is_wrapped, text_part

ANSWERS = "lmkiln_answers.json"  # the schema that a model of ours has learnt, which other runtimes pass over


def read_folder(folder: Path, name: str) -> Checkpoint:
    with reading(name, "a Hugging Face model"):
        values, theirs = read_json(folder / "config.json"), None
        if is_wrapped(values):
            values, theirs = text_part(values, read_weights(folder), name)
        config = generation = Settings(values, f"{name}/config.json")
        if (folder / "generation_config.json").exists():
            generation = Settings(read_json(folder / "generation_config.json"), f"{name}/generation_config.json")
        sampling, stopping = read_generation(generation)
        pass_over_generation(config)
        config.matching("[be]os_token_id")  # the tokenizer's
        family, spec = read_config(config)
        tokenizer = read_tokenizer(folder, [generation, config], family.tokenizer_class)
        if generation is not config:
            generation.finish()
        pooling, labels, stages = Pooling(), Labels(), None
        if spec.scorer:
            pooling, labels = read_scoring(folder, name, tokenizer, config, family.scorer_pooling(config))
        else:
            pooling, stages = read_pooling(folder, name, tokenizer, spec.width, read_weights)
        theirs = read_weights(folder) if theirs is None else theirs
        bare = not spec.tied and not any(each.startswith((family.prefix, "lm_head.")) for each in theirs)
        spec, weights = family.read_weights(spec.replace(tied=True) if bare else spec, theirs, name)
        if stages:
            spec, weights = spec.replace(dense=stages.layers), weights.joined(stages.weights)
        manifest = Manifest(
            model=spec,
            special_tokens=tokenizer.special_tokens,
            sampling=sampling,
            stopping=stopping,
            pooling=pooling,
            labels=labels,
            answers=read_answers(folder),
            encoder_logits=family.has_head and not (spec.causal or bare or spec.scorer),
            headless=spec.causal and bool(bare or spec.scorer),
            provenance=model_card.read_provenance(folder).model_copy(update={"architecture": family.name}),
        )
        return Checkpoint(name, manifest, tokenizer, weights)


def read_answers(folder: Path) -> Answers | None:
    return validated(Answers, read_json(folder / ANSWERS), ANSWERS) if (folder / ANSWERS).exists() else None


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
