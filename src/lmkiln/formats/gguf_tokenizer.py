"""A tokenizer as GGUF metadata, in and out."""

from typing import TYPE_CHECKING, Any

import tokenizers

from lmkiln.core.tokenizer import GPT2_PATTERN, SpecialTokens, Tokenizer
from lmkiln.errors import UserError
from lmkiln.formats.huggingface_tokenizer import sentencepiece_decoder, set_frame
from lmkiln.formats.pre_tokenizers import PRE_TOKENIZERS
from lmkiln.formats.settings import Settings

if TYPE_CHECKING:
    from gguf import GGUFWriter

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_PREFIX = "tokenizer.ggml."
_END_KEYS = ("eos", "eot", "eom")
_ALL_ENDS_KEY = "lmkiln.end_token_ids"  # in their order; the keys above hold only three
_NAMED_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
# llama.cpp ends a reply at these whatever the keys say, and so converters leave them out.
_USUAL_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>"),
)
_FIXED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("add_sep_token", "remove_extra_whitespaces"), (False,)),
    **dict.fromkeys(("normalizer.lowercase", "normalizer.strip_accents"), (False,)),
    "suppress_tokens": ([],),
}
# These serve code completion, other kinds of tokenizer, other templates, or the tidying of decoded text.
HARMLESS = r"""
    tokenizer\.ggml\.(fim_...|prefix|suffix|middle|cls)_token_id tokenizer\.ggml\.(token_type_count|clean_spaces)
    tokenizer\.ggml\.(pre|scores|merges) tokenizer\.chat_template(s|\..+) tokenizer\.huggingface\.json
"""


def read_tokenizer(fields: Settings) -> Tokenizer:
    fields.require({_PREFIX + key: allowed for key, allowed in _FIXED.items()})
    spellings = fields[f"{_PREFIX}tokens"]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    if fields.choice(f"{_PREFIX}model", ("gpt2", "llama")) == "gpt2":
        backend, adds_bos = _byte_level(fields, vocabulary)
    else:
        space_first = fields.get(f"{_PREFIX}add_space_prefix", True)
        backend, adds_bos = _sentencepiece(vocabulary, fields[f"{_PREFIX}scores"], space_first), True

    def token_id(key: str) -> int | None:
        token: int | None = fields.get(f"{_PREFIX}{key}_token_id")
        return token if token is not None and 0 <= token < len(spellings) else None

    listed = fields.get(_ALL_ENDS_KEY)
    found = [*(listed or ()), *map(token_id, _END_KEYS), *(() if listed else map(vocabulary.get, _USUAL_ENDS))]
    ends = tuple(token for token in dict.fromkeys(found) if token is not None)
    kinds = list(zip(spellings, fields.get(f"{_PREFIX}token_type") or [_NORMAL] * len(spellings), strict=True))
    backend.add_special_tokens([spelling for spelling, kind in kinds if kind in (_UNKNOWN, _CONTROL)])
    backend.add_tokens([spelling for spelling, kind in kinds if kind == _USER_DEFINED])
    ids = {f"{name}_token": token_id(key) for name, key in _NAMED_KEYS.items()}
    named = {name: spellings[token] for name, token in ids.items() if token is not None}
    wanted = {
        "bos_token": fields.get(f"{_PREFIX}add_bos_token", adds_bos),
        "eos_token": fields.get(f"{_PREFIX}add_eos_token", False),
    }
    set_frame(backend, *([named[name]] if added and name in named else [] for name, added in wanted.items()))
    start = next((token for token in (ids["bos_token"], *ends) if token is not None), None)
    template = fields.get("tokenizer.chat_template")
    return Tokenizer(backend, SpecialTokens(start=start, ends=ends, chat_template=template, named=named))


def _byte_level(fields: Settings, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it adds a BOS unless told otherwise."""
    fields.require({f"{_PREFIX}add_space_prefix": (False,)})
    usual = "gpt-2" if fields["general.architecture"] == "gpt2" else "default"
    name = fields.choice(f"{_PREFIX}pre", PRE_TOKENIZERS, usual)
    patterns, whole_words, adds_bos = PRE_TOKENIZERS[name]
    pairs = [tuple(merge.split(" ", 1)) for merge in fields[f"{_PREFIX}merges"]]
    merges = [pair for pair in pairs if "".join(pair) in vocabulary]
    # Qwen's tokenizers compose characters, which llama.cpp leaves to its caller.
    normalized = fields.get(f"{_PREFIX}normalizer.nfc", "qwen" in name)
    built = Tokenizer.from_merges(vocabulary, merges, patterns, normalized=normalized, whole_words=whole_words)
    return built.backend, adds_bos


def _sentencepiece(vocabulary: dict[str, int], scores: list[float], space_first: bool) -> Any:
    """Llama 2's kind: of the neighbours that make a known piece, those with the best score merge first."""
    from tokenizers import models, normalizers

    pairs = [(piece[:at], piece[at:]) for piece in vocabulary for at in range(1, min(len(piece), 64))]
    merges = [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary]
    merges.sort(key=lambda pair: -scores[vocabulary["".join(pair)]])
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces] if space_first else [spaces])
    backend.decoder = sentencepiece_decoder(space_first)
    return backend


def _patterns(splitter: dict[str, Any] | None) -> list[str | None]:
    """What a pre-tokenizer splits by, with None for a step that llama.cpp has no equal of."""
    match splitter:
        case {"type": "Sequence", "pretokenizers": steps}:
            return [pattern for step in steps for pattern in _patterns(step)]
        case {"type": "ByteLevel", "add_prefix_space": False, **rest}:
            return [GPT2_PATTERN] if rest.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    return [None]


def write_tokenizer(writer: "GGUFWriter", tokenizer: Tokenizer, size: int) -> None:
    description, special_tokens = tokenizer.description, tokenizer.special_tokens
    model = description["model"]
    ours = (tuple(_patterns(description["pre_tokenizer"])), bool(model.get("ignore_merges")))
    pre = next((name for name, known in PRE_TOKENIZERS.items() if known[:2] == ours), None)
    plain = description["normalizer"] in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
    opening, closing = tokenizer.frame
    if (
        pre is None
        or model["type"] != "BPE"
        or not tokenizer.byte_level
        or not plain
        or max(map(len, tokenizer.frame)) > 1
    ):
        raise UserError(
            "This model cannot be exported as GGUF: its tokenizer is not a byte-level BPE that splits text in one of "
            "llama.cpp's ways, so llama.cpp would give other ids."
        )
    if tokenizer.size > size:
        raise UserError(f"This model cannot be exported: it has {size} ids, and its tokenizer {tokenizer.size}.")
    spellings = [tokenizer.backend.id_to_token(token) for token in range(size)]
    kinds = [_UNUSED if spelling is None else _NORMAL for spelling in spellings]
    for token in description["added_tokens"]:
        kinds[token["id"]] = _CONTROL if token["special"] else _USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(
        [f"[PAD{token}]" if spelling is None else spelling for token, spelling in enumerate(spellings)]
    )
    writer.add_token_types(kinds)
    # llama.cpp insists on a merge; that of two special tokens can never apply.
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [f"{spellings[0]} {spellings[0]}"])

    named = tokenizer.named_tokens()
    ids = {"bos": tokenizer.start, "eos": [*special_tokens.ends, tokenizer.start][0]}
    for name, key in _NAMED_KEYS.items():
        if f"{name}_token" in named:
            ids[key] = tokenizer.backend.token_to_id(named[f"{name}_token"])
    ids |= {key: frame[0] for key, frame in (("bos", opening), ("eos", closing)) if frame}  # it can add only these
    ids |= zip(_END_KEYS[1:], [token for token in special_tokens.ends if token != ids["eos"]], strict=False)
    for key, token in ids.items():
        writer.add_uint32(f"{_PREFIX}{key}_token_id", token)
    writer.add_array(_ALL_ENDS_KEY, list(special_tokens.ends))
    writer.add_add_bos_token(bool(opening))
    writer.add_add_eos_token(bool(closing))
    if special_tokens.chat_template:
        writer.add_chat_template(special_tokens.chat_template)
