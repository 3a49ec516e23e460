"""A Hugging Face folder's tokenizer: tokenizer.json, with what the files beside it say."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from lmkiln.core.checkpoint import optional_json
from lmkiln.core.spec import LARGEST_VOCABULARY
from lmkiln.core.tokenizer import END_OF_TEXT, GPT2_PATTERN, SpecialTokens, Tokenizer
from lmkiln.errors import UserError
from lmkiln.formats.settings import Settings

# What transformers' classes take for a special token that the files leave out.
_DEFAULT_TOKENS = {
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Bert": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
}
_DEFAULT_TOKENS["DistilBert"] = _DEFAULT_TOKENS["Bert"]
_FIXED: dict[str, tuple[Any, ...]] = {
    "split_special_tokens": (False,),
    "fix_mistral_regex": (False,),
    "auto_map": (),
    "init_inputs": ([],),
}
# Padding and cutting are the caller's; the rest is for tokenizers that are not fast ones.
_HARMLESS = r"""
    model_max_length max_len(gth)? model_input_names (padding|truncation)(_side|_strategy)? stride pad_to_multiple_of
    pad_token_type_id return_token_type_ids clean_up_tokenization_spaces spaces_between_special_tokens errors
    response_schema chat_control_tokens use_default_system_prompt processor_class vocab_size backend
    is_local local_files_only from_slow use_fast trust_remote_code verbose sp_model_kwargs do_basic_tokenize
    never_split trim_offsets keep_accents full_tokenizer_file fast pretokenize_regex
"""
_ADDED_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path, configs: Sequence[Settings], usual_class: str) -> Tokenizer:
    """`configs` may give the ids of special tokens, and the last is the model's config.json.

    A folder with no tokenizer gets an empty one: its model still takes token ids.
    """
    model, values = configs[-1], optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in values:  # the older layout
        values |= optional_json(folder / "special_tokens_map.json")
    settings = Settings(values, Path(str(model.source)).with_name("tokenizer_config.json"))
    settings.require(_FIXED)
    kind = settings.get("tokenizer_class", model.get("tokenizer_class", "")).removesuffix("Fast")
    kind = kind.removesuffix("Tokenizer") or usual_class
    backend = _backend(folder, usual_class)
    _follow_class(backend, kind, settings)
    named = _add_tokens(backend, folder, kind, settings)
    # Where there is a tokenizer.json, transformers takes a text's frame from that alone.
    opens, closes = settings.get("add_bos_token"), settings.get("add_eos_token")
    if not (folder / "tokenizer.json").exists() and isinstance(backend.model, tokenizers.models.WordPiece):
        set_frame(backend, [named["cls_token"]], [named["sep_token"]], [named["sep_token"]])
    elif not (folder / "tokenizer.json").exists():
        frame = (
            [named[name]] if on and name in named else [] for name, on in (("bos_token", opens), ("eos_token", closes))
        )
        set_frame(backend, *frame)

    def token_ids(role: str) -> list[int]:
        """Files disagree, and a reply that runs past any of their end tokens is nonsense."""
        given = [config.get(f"{role}_token_id", []) for config in configs]
        found = [token for each in given for token in (each if isinstance(each, list) else [each])]
        found += [backend.token_to_id(named[f"{role}_token"])] if f"{role}_token" in named else []
        return [token for token in dict.fromkeys(found) if 0 <= token < model.get("vocab_size", LARGEST_VOCABULARY)]

    ends, template = token_ids("eos"), _chat_template(folder, settings)
    response = settings.get("response_template")
    settings.finish(_HARMLESS)
    start = next(iter(token_ids("bos") + ends), None)
    special_tokens = SpecialTokens(
        start=start, ends=tuple(ends), chat_template=template, response_template=response, named=named or None
    )
    return Tokenizer(backend, special_tokens)


def set_frame(backend: Any, opening: Sequence[str], closing: Sequence[str], middle: Sequence[str] = ()) -> None:
    """Have these special tokens put before and after each text, and between the two of a pair."""
    parts = {"opening": opening, "middle": middle, "closing": closing}
    pair = [part for part in ("opening", "$A", "middle", "$B:1", "closing:1") if parts.get(part.split(":")[0], True)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[part for part in ("opening", "$A", "closing") if parts.get(part, True)],
        pair=pair,
        special_tokens=[
            {"id": part, "ids": list(map(backend.token_to_id, spellings)), "tokens": list(spellings)}
            for part, spellings in parts.items()
            if spellings
        ],
    )


def wordpiece_backend(vocabulary: dict[str, int], unknown: str) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _backend(folder: Path, usual_class: str) -> Any:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(folder / "tokenizer.json").backend
    if usual_class == "Bert" and (folder / "vocab.txt").exists():
        return wordpiece_backend(tokenizers.models.WordPiece.read_file(str(folder / "vocab.txt")), "[UNK]")
    if not (folder / "merges.txt").exists():
        return tokenizers.Tokenizer(tokenizers.models.BPE())
    if usual_class != "GPT2":
        raise UserError(f"{folder} has no tokenizer.json. Save its tokenizer again with transformers.")
    vocabulary, merges = tokenizers.models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return Tokenizer.from_merges(vocabulary, merges, [GPT2_PATTERN]).backend


def _follow_class(backend: Any, kind: str, settings: Settings) -> None:
    """Some of transformers' classes let these settings win over tokenizer.json. The others take no notice."""
    legacy, prefix_space = settings.get("legacy"), settings.get("add_prefix_space")
    bert = {
        "lowercase": settings.get("do_lower_case"),
        "strip_accents": settings.get("strip_accents"),
        "handle_chinese_chars": settings.get("tokenize_chinese_chars"),
    }
    if kind.endswith(("Bert", "MPNet")) and isinstance(backend.normalizer, normalizers.BertNormalizer):
        for name, value in bert.items():
            if value is not None:
                setattr(backend.normalizer, name, value)
    elif kind.endswith("Llama") and getattr(backend.model, "byte_fallback", False):
        # With `legacy`, a space also goes before the text that follows each special token.
        scheme = "never" if prefix_space is False else "always" if legacy else "first"
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = sentencepiece_decoder(scheme != "never")
    elif kind in ("GPT2", "Qwen2", "Roberta") and prefix_space is not None and backend.pre_tokenizer is not None:
        splitter = backend.pre_tokenizer
        if isinstance(splitter, pre_tokenizers.Sequence):
            splitter = splitter[len(json.loads(splitter.__getstate__())["pretokenizers"]) - 1]
        if isinstance(splitter, pre_tokenizers.ByteLevel):
            splitter.add_prefix_space = prefix_space


def sentencepiece_decoder(space_first: bool) -> Any:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if space_first else steps)


def _add_tokens(backend: Any, folder: Path, kind: str, settings: Settings) -> dict[str, str]:
    """Add the tokens that only the settings list. Return the special ones that have names, such as eos_token."""

    def token(entry: Any, **habits: bool) -> Any:
        fields = entry if isinstance(entry, dict) else {"content": entry}
        return AddedToken(
            fields["content"], **{key: fields[key] for key in _ADDED_TOKEN_FIELDS if key in fields} | habits
        )

    named: dict[str, Any] = {
        name: spelling
        for name, spelling in _DEFAULT_TOKENS.get(kind, {}).items()
        if backend.token_to_id(spelling) is not None
    }
    named |= {
        name: each for name, each in settings.matching(r"(?!add_)\w+_token").items() if not isinstance(each, bool)
    }
    others = []
    for group in settings.matching("(additional|extra|model_specific)_special_tokens").values():
        named |= group if isinstance(group, dict) else {}
        others += group if isinstance(group, list) else []
    listed = {int(number): token(entry) for number, entry in settings.get("added_tokens_decoder", {}).items()}
    if not backend.get_vocab_size():
        return {}
    known = {each.content for each in backend.get_added_tokens_decoder().values()}
    special = {name: token(entry, special=True) for name, entry in named.items() if entry}
    unnamed = [token(entry, special=True) for entry in others]
    if not listed:
        older = optional_json(folder / "added_tokens.json")
        spelt = {each.content: each for each in (*special.values(), *unnamed)}
        listed = {number: spelt.get(text) or token(text) for text, number in older.items() if text not in known}
    backend.add_tokens([listed[number] for number in sorted(listed)])
    known |= {each.content for each in listed.values()}
    backend.add_tokens([each for each in (*special.values(), *unnamed) if each.content not in known])
    return {name: each.content for name, each in special.items()}


def _chat_template(folder: Path, settings: Settings) -> str | None:
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
