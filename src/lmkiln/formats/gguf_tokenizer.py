"""A tokenizer as GGUF metadata, in and out."""

from typing import TYPE_CHECKING, Any

from lmkiln.core.tokenizer import SpecialTokens, Tokenizer
from lmkiln.errors import UserError
from lmkiln.formats.gguf_common import add_field
from lmkiln.formats.gguf_vocabularies import CONTROL, NORMAL, READERS, UNKNOWN, UNUSED, USER_DEFINED, describe
from lmkiln.formats.huggingface_tokenizer import set_frame
from lmkiln.formats.settings import Settings

if TYPE_CHECKING:
    from gguf import GGUFWriter

_PREFIX = "tokenizer.ggml."
_END_KEYS = ("eos", "eot", "eom")
_ALL_ENDS_KEY = "lmkiln.end_token_ids"  # in their order; the keys above hold only three
_NAMED_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
# llama.cpp ends a reply at these whatever the keys say, and so converters leave them out.
_USUAL_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>"),
)
# Switches that only one kind of vocabulary has.
_OWN_SWITCHES = {"remove_extra_whitespaces": "t5", "normalizer.lowercase": "bert", "normalizer.strip_accents": "bert"}
_PROBE = "The 12 Cafés, naïvely: don't stop!\nПривет 你好 (x_1 + 2.50)"
# These serve code completion, other kinds of tokenizer, other templates, or the tidying of decoded text.
HARMLESS = r"""
    tokenizer\.ggml\.(fim_...|prefix|suffix|middle|cls)_token_id tokenizer\.ggml\.(token_type_count|clean_spaces)
    tokenizer\.ggml\.(pre|scores|merges) tokenizer\.chat_template(s|\..+) tokenizer\.huggingface\.json
"""


def read_tokenizer(fields: Settings) -> Tokenizer:
    own, architecture = fields.within(_PREFIX), fields["general.architecture"]
    model, count = own.choice("model", READERS, own["model"]), len(own["tokens"])
    own.require({key: (False,) for key, kind in _OWN_SWITCHES.items() if kind != model} | {"suppress_tokens": ([],)})
    kinds = own.get("token_type") or [NORMAL] * count
    backend, adds_bos = READERS[model](own, kinds, architecture)
    spellings = list(map(backend.id_to_token, range(count))) if model == "bert" else own["tokens"]

    def token_id(key: str) -> int | None:
        token: int | None = own.get(f"{key}_token_id")
        return token if token is not None and 0 <= token < count else None

    listed = fields.get(_ALL_ENDS_KEY)
    found = [*(listed or ()), *map(token_id, _END_KEYS), *(() if listed else map(backend.token_to_id, _USUAL_ENDS))]
    ends = tuple(token for token in dict.fromkeys(found) if token is not None)
    pieces = list(zip(spellings, kinds, strict=True))
    backend.add_special_tokens([spelling for spelling, kind in pieces if kind in (UNKNOWN, CONTROL)])
    backend.add_tokens([spelling for spelling, kind in pieces if kind == USER_DEFINED])
    ids = {f"{name}_token": token_id(key) for name, key in _NAMED_KEYS.items()}
    named = {name: spellings[token] for name, token in ids.items() if token is not None}
    opening = [named["bos_token"]] if own.get("add_bos_token", adds_bos) and "bos_token" in named else []
    closing = [named["eos_token"]] if own.get("add_eos_token") and "eos_token" in named else []
    own.get("add_sep_token")  # for pairs, which are framed here as their models were trained
    if model == "bert":
        opening = opening or [spellings[own.get("cls_token_id", 101)]]
        closing = [named.get("sep_token") or spellings[102]]
    set_frame(backend, opening, closing, closing * (2 if architecture == "bert" and model != "bert" else 1))
    start = next((token for token in (ids["bos_token"], *ends) if token is not None), None)
    template = fields.get("tokenizer.chat_template")
    return Tokenizer(backend, SpecialTokens(start=start, ends=ends, chat_template=template, named=named))


def _special_keys(tokenizer: Tokenizer) -> dict[str, Any]:
    named, ends, (opening, closing) = tokenizer.named_tokens(), tokenizer.special_tokens.ends, tokenizer.frame
    ids = {"bos": tokenizer.start, "eos": [*ends, tokenizer.start][0]}
    for name, key in _NAMED_KEYS.items():
        if f"{name}_token" in named:
            ids[key] = tokenizer.backend.token_to_id(named[f"{name}_token"])
    ids |= {key: frame[0] for key, frame in (("bos", opening), ("eos", closing)) if frame}  # it can add only these
    ids |= zip(_END_KEYS[1:], [token for token in ends if token != ids["eos"]], strict=False)
    keys: dict[str, Any] = {f"{key}_token_id": token for key, token in ids.items()}
    return keys | {"add_bos_token": bool(opening), "add_eos_token": bool(closing)}


def _agrees(tokenizer: Tokenizer, keys: dict[str, Any], architecture: str) -> bool:
    """Whether these keys, read as llama.cpp reads them, split a sample of the vocabulary's own pieces alike."""
    fields = {_PREFIX + key: value for key, value in keys.items()} | {"general.architecture": architecture}
    theirs = read_tokenizer(Settings(fields, "The export"))
    plain = [token for token, kind in enumerate(keys["token_type"]) if kind == NORMAL]
    sample = " ".join(tokenizer.decode(plain[:: 1 + len(plain) // 2000]).split())
    return all(theirs.encode(text, framed=True) == tokenizer.encode(text, framed=True) for text in (_PROBE, sample))


def write_tokenizer(writer: "GGUFWriter", tokenizer: Tokenizer, size: int, architecture: str) -> None:
    if tokenizer.size > size:
        raise UserError(f"This model cannot be exported: it has {size} ids, and its tokenizer {tokenizer.size}.")
    known = [tokenizer.backend.id_to_token(token) for token in range(size)]
    spellings = [f"[PAD{token}]" if spelling is None else spelling for token, spelling in enumerate(known)]
    kinds = [UNUSED if spelling is None else NORMAL for spelling in known]
    for token in tokenizer.description["added_tokens"]:
        kinds[token["id"]] = CONTROL if token["special"] else USER_DEFINED
    own = describe(tokenizer, spellings, kinds) if tokenizer.size and max(map(len, tokenizer.frame)) < 2 else None
    keys = own and {"tokens": spellings, "token_type": kinds} | _special_keys(tokenizer) | own
    if not keys or not (keys["model"] == "gpt2" or _agrees(tokenizer, keys, architecture)):
        raise UserError(
            "This model cannot be exported as GGUF: its tokenizer does not split text in one of llama.cpp's ways, "
            "so llama.cpp would give other ids."
        )
    if architecture == "bert":
        keys["token_type_count"] = 1
    for key, value in keys.items():
        add_field(writer, _PREFIX + key, value)
    if tokenizer.special_tokens.ends:
        writer.add_array(_ALL_ENDS_KEY, list(tokenizer.special_tokens.ends))
    if tokenizer.special_tokens.chat_template:
        writer.add_chat_template(tokenizer.special_tokens.chat_template)
