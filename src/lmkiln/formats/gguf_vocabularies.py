"""llama.cpp's kinds of vocabulary, in and out. Each is a pair of functions between its keys and a tokenizer."""

import base64
from collections.abc import Callable
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from lmkiln.core.tokenizer import GPT2_PATTERN, Tokenizer
from lmkiln.formats.huggingface_tokenizer import sentencepiece_decoder, wordpiece_backend
from lmkiln.formats.pre_tokenizers import PRE_TOKENIZERS
from lmkiln.formats.settings import Settings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_SPACE, _INNER = "▁", "##"  # one marks a word's start, and WordPiece's the rest of it
_LONGEST_PIECE = 64


def _numbered(spellings: list[str]) -> dict[str, int]:
    return {spelling: token for token, spelling in enumerate(spellings)}


def _read_byte_level(fields: Settings, kinds: list[int], architecture: str) -> tuple[Any, bool]:
    fields.require({"add_space_prefix": (False,)})
    name = fields.choice("pre", PRE_TOKENIZERS, "gpt-2" if architecture == "gpt2" else "default")
    (patterns, whole_words, adds_bos), vocabulary = PRE_TOKENIZERS[name], _numbered(fields["tokens"])
    pairs = [tuple(merge.split(" ", 1)) for merge in fields["merges"]]
    merges = [pair for pair in pairs if "".join(pair) in vocabulary]
    # These tokenizers compose characters, which llama.cpp leaves to its caller.
    normalized = fields.get("normalizer.nfc", "qwen" in name or name == "modern-bert")
    built = Tokenizer.from_merges(vocabulary, merges, patterns, normalized=normalized, whole_words=whole_words)
    return built.backend, adds_bos


def _read_sentencepiece(fields: Settings, kinds: list[int], architecture: str) -> tuple[Any, bool]:
    """Llama 2's and Gemma's kind: of the neighbours that make a known piece, those with the best score merge first."""
    spellings, scores, space_first = fields["tokens"], fields["scores"], fields.get("add_space_prefix", True)
    vocabulary = _numbered(spellings)
    pieces = [spellings[token] for token in sorted(range(len(spellings)), key=lambda token: -scores[token])]
    merges = [
        (piece[:at], piece[at:])
        for piece in pieces
        for at in range(1, min(len(piece), _LONGEST_PIECE))
        if piece[:at] in vocabulary and piece[at:] in vocabulary
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    spaces = normalizers.Replace(" ", _SPACE)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces] if space_first else [spaces])
    backend.decoder = sentencepiece_decoder(space_first)
    return backend, True


def _read_unigram(fields: Settings, kinds: list[int], architecture: str) -> tuple[Any, bool]:
    """XLM-RoBERTa's kind."""
    pieces = list(zip(fields["tokens"], fields["scores"], strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(pieces, fields.get("unknown_token_id", 2)))
    table, scheme = fields.get("precompiled_charsmap"), "always" if fields.get("add_space_prefix") else "never"
    steps: list[Any] = [normalizers.Precompiled(bytes(byte % 256 for byte in table))] if table else []
    if fields.get("remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend, False


def _read_wordpiece(fields: Settings, kinds: list[int], architecture: str) -> tuple[Any, bool]:
    spellings = [
        spelling[1:] if spelling.startswith(_SPACE) else _INNER + spelling if kind == NORMAL else spelling
        for spelling, kind in zip(fields["tokens"], kinds, strict=True)
    ]
    lowercase = fields.get("normalizer.lowercase", True)
    backend = wordpiece_backend(_numbered(spellings), spellings[fields.get("unknown_token_id", 100)])
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=fields.get("normalizer.strip_accents", lowercase)
    )
    return backend, True


# Each gives the tokenizer, and whether it adds a BOS unless told otherwise.
READERS: dict[str, Callable[[Settings, list[int], str], tuple[Any, bool]]] = {
    "gpt2": _read_byte_level,
    "llama": _read_sentencepiece,
    "t5": _read_unigram,
    "bert": _read_wordpiece,
}


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return [each for step in part[key] for each in _steps(step, key)] if part["type"] == "Sequence" else [part]


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """What a pre-tokenizer splits by, with None for a step that llama.cpp has no equal of."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, **rest}:
            return [GPT2_PATTERN] if rest.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]  # the same, as these patterns match every character
    return [None]


def describe(tokenizer: Tokenizer, spellings: list[str], kinds: list[int]) -> dict[str, Any] | None:
    """The keys for a tokenizer's vocabulary, or None if llama.cpp has no such kind."""
    description = tokenizer.description
    model, cleaning = description["model"], _steps(description["normalizer"], "normalizers")
    space_first = "".join(tokenizer.backend.encode("a", add_special_tokens=False).tokens).startswith(_SPACE)
    if model["type"] == "BPE" and tokenizer.byte_level:
        patterns = (each for step in _steps(description["pre_tokenizer"], "pretokenizers") for each in _patterns(step))
        ours = (tuple(patterns), bool(model.get("ignore_merges")))
        pre = next((name for name, known in PRE_TOKENIZERS.items() if known[:2] == ours), None)
        # llama.cpp insists on a merge; that of two special tokens can never apply.
        merges = [" ".join(pair) for pair in model["merges"]] or [f"{spellings[0]} {spellings[0]}"]
        keys: dict[str, Any] = {"model": "gpt2", "pre": pre, "merges": merges, "normalizer.nfc": bool(cleaning)}
        return keys if pre and cleaning in ([], [{"type": "NFC"}]) else None
    if model["type"] == "BPE" and model.get("byte_fallback"):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(spelling, len(model["merges"]))) for spelling in spellings]
        bytes_ = {f"<0x{byte:02X}>" for byte in range(256)}
        kinds = [BYTE if spelling in bytes_ else kind for spelling, kind in zip(spellings, kinds, strict=True)]
        return {"model": "llama", "scores": scores, "add_space_prefix": space_first, "token_type": kinds}
    if model["type"] == "Unigram":
        scores = [float(score) for _, score in model["vocab"]]
        keys = {
            "model": "t5",
            "scores": scores + [-1e4] * (len(spellings) - len(scores)),
            "add_space_prefix": space_first,
        }
        keys["remove_extra_whitespaces"] = tokenizer.encode("a  a") == tokenizer.encode("a a")
        tables = [step["precompiled_charsmap"] for step in cleaning if step["type"] == "Precompiled"]
        return keys | ({"precompiled_charsmap": base64.b64decode(tables[0])} if tables else {})
    if model["type"] == "WordPiece" and [step["type"] for step in cleaning] == ["BertNormalizer"]:
        marked = [
            spelling if kind != NORMAL else spelling[2:] if spelling.startswith(_INNER) else _SPACE + spelling
            for spelling, kind in zip(spellings, kinds, strict=True)
        ]
        lowercase, strips = cleaning[0]["lowercase"], cleaning[0]["strip_accents"]
        keys = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": lowercase if strips is None else strips}
        return keys | {"model": "bert", "tokens": marked}
    return None
