"""Reading a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from lmkiln.checkpoint import Checkpoint, Manifest, Pooling, read_json
from lmkiln.errors import UserError, reading
from lmkiln.formats import names
from lmkiln.formats.families import Config, refuse_settings, spec_from_config
from lmkiln.sampling import Sampling
from lmkiln.spec import LARGEST_VOCABULARY, Spec
from lmkiln.tokenizer import END_OF_TEXT, GPT2_PATTERN, Markers, Tokenizer
from lmkiln.weights import Weights, open_safetensors

# Ways of generating that we implement only at these values.
_FIXED_GENERATION: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "penalty_alpha": (0,),
    "min_new_tokens": (0,),
    "bad_words_ids": ([],),
    "suppress_tokens": ([],),
    "begin_suppress_tokens": ([],),
    "sequence_bias": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
}
_POOLING_MODES = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "first",
    "cls_token": "first",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}


def read_folder(folder: Path, name: str) -> Checkpoint:
    with reading(name, "a Hugging Face model"):
        config = read_json(folder / "config.json")
        spec = spec_from_config(config, f"{name}/config.json")
        generation = optional_json(folder / "generation_config.json")
        tokenizer = read_tokenizer(folder, config | generation)
        manifest = Manifest(
            model=spec,
            markers=tokenizer.markers,
            sampling=_sampling(generation, f"{name}/generation_config.json"),
            pooling=_pooling(folder, name),
        )
        return Checkpoint(
            name, manifest, tokenizer, _our_weights(config["model_type"], spec, read_weights(folder), name)
        )


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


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


def _our_weights(family: str, spec: Spec, theirs: Weights, source: str) -> Weights:
    if family == "bert":
        return _bert_weights(spec, theirs, source)
    # A model that was saved without its head has no prefix.
    prefix = "transformer." if family == "gpt2" else "model."
    theirs = theirs.renamed(lambda name: name if name.startswith((prefix, "lm_head.")) else prefix + name)
    return (names.GPT2 if family == "gpt2" else names.LLAMA).to_ours(spec, theirs, source)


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


def read_tokenizer(folder: Path, config: Config) -> Tokenizer:
    """A folder with no tokenizer gets an empty one: its model still takes token ids."""
    if (folder / "tokenizer.json").exists():
        backend = Tokenizer.from_file(folder / "tokenizer.json").backend
    elif (folder / "merges.txt").exists():
        vocabulary, merges = tokenizers.models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        special = {END_OF_TEXT} & vocabulary.keys()
        refuse_settings(config, {"model_type": ("gpt2",)}, f"{folder} has no tokenizer.json, and")
        backend = Tokenizer.from_merges(vocabulary, merges, [GPT2_PATTERN], special=special).backend
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    settings = optional_json(folder / "tokenizer_config.json")

    def marker(kind: str) -> list[int]:
        given, spelling = config.get(f"{kind}_token_id"), settings.get(f"{kind}_token")
        if given is None and spelling:
            given = backend.token_to_id(spelling["content"] if isinstance(spelling, dict) else spelling)
        tokens = given if isinstance(given, list) else [] if given is None else [given]
        return [token for token in tokens if 0 <= token < config.get("vocab_size", LARGEST_VOCABULARY)]

    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    ends = marker("eos")
    start = next(iter(marker("bos") + ends), None)
    return Tokenizer(backend, Markers(start=start, ends=tuple(ends), chat_template=template))


def _sampling(generation: Config, source: str) -> Sampling:
    refuse_settings(generation, _FIXED_GENERATION, source)
    given = {name: generation.get(name) for name in Sampling.model_fields}
    return Sampling().replace(**given | ({"temperature": 0} if generation.get("do_sample") is False else {}))


def _pooling(folder: Path, name: str) -> Pooling:
    """What the files of sentence-transformers say, if the folder has them."""
    if not (folder / "modules.json").exists():
        return Pooling()
    stages = {stage["type"].rsplit(".", 1)[-1]: stage for stage in json.loads((folder / "modules.json").read_bytes())}
    for stage in stages:
        refuse_settings({"module": stage}, {"module": ("Transformer", "Pooling", "Normalize")}, f"{name}/modules.json")
    settings = read_json(folder / Path(stages["Pooling"]["path"]).name / "config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    mode = settings.get("pooling_mode") or "+".join(modes)
    refuse_settings({"pooling_mode": mode}, {"pooling_mode": tuple(_POOLING_MODES)}, name)
    reader = optional_json(folder / "sentence_bert_config.json")
    refuse_settings(reader, {"do_lower_case": (False,)}, f"{name}/sentence_bert_config.json")
    length = reader.get("max_seq_length") or optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return Pooling(mode=_POOLING_MODES[mode], normalize="Normalize" in stages, max_tokens=length)  # type: ignore[arg-type]
