"""Text to token ids and back."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Self

import tokenizers
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from lmkiln.core.spec import LARGEST_VOCABULARY
from lmkiln.errors import UserError, reading

# Qwen 3.5's pattern, which llama.cpp knows as "qwen35". It keeps combining marks with their letters,
# as Hindi and Thai need.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
END_OF_TEXT, TURN_START, TURN_END = SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
LONGEST_PROMPT = 1 << 22  # characters; a corpus goes through `encode_all`
CHARACTERS_PER_TOKEN = 64  # at most, over any real text
SMALLEST_VOCABULARY = 256 + len(SPECIAL_TOKENS)
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class SpecialTokens(BaseModel):
    """What a tokenizer's special tokens mean to a model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    start: NonNegativeInt | None = None  # stands before a text, where a first token is needed
    ends: tuple[NonNegativeInt, ...] = ()  # any of them ends a reply; the first one ends a document
    chat_template: str | None = None
    response_template: dict[str, Any] | None = None  # transformers' description of a reply's parts
    # Spellings by transformers' names for them, such as eos_token. If None, those of `start` and the first end.
    named: dict[str, str] | None = None


class Tokenizer:
    """A special token's spelling inside a text stays text, unless the caller asks otherwise."""

    def __init__(self, backend: Any, special_tokens: SpecialTokens | None = None) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self.backend = backend
        if special_tokens is None:
            found = (backend.token_to_id(spelling) for spelling in _USUAL_END_TOKENS)
            ends = tuple(token for token in found if token is not None)[:1]
            special_tokens = SpecialTokens(start=ends[0] if ends else None, ends=ends)
        self.special_tokens = special_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        """The backend's own pickle forgets how it was told to treat special tokens."""
        return self.from_json, (self.to_json(), self.special_tokens)

    @classmethod
    def from_json(cls, text: str, special_tokens: SpecialTokens | None = None) -> Self:
        return cls(tokenizers.Tokenizer.from_str(text), special_tokens)

    @classmethod
    def from_file(cls, path: Path, special_tokens: SpecialTokens | None = None) -> Self:
        with reading(path, "a tokenizer.json file"):
            return cls.from_json(path.read_text("utf-8-sig"), special_tokens)

    @classmethod
    def from_merges(
        cls,
        vocabulary: dict[str, int],
        merges: Sequence[tuple[str, str]],
        patterns: Sequence[str],
        normalized: bool = False,
        whole_words: bool = False,
    ) -> Self:
        """Byte-level BPE over the pieces that `patterns` split off in turn, after NFC if `normalized`."""
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, list(merges), ignore_merges=whole_words))
        if normalized:
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = decoders.ByteLevel()
        return cls(backend)

    @classmethod
    def train(cls, texts: Iterable[str], size: int, uncased: bool = False) -> Self:
        """Byte-level BPE with at most `size` ids. It can spell any text, seen or not."""
        if size < SMALLEST_VOCABULARY:
            raise UserError(f"A vocabulary needs at least {SMALLEST_VOCABULARY} ids, for bytes and special tokens.")
        # No merge may join punctuation to a line break, or a prompt such as "ROMEO:" would rule the break out.
        backend = cls.from_merges({}, [], [WORD_PATTERN.replace(r"[\r\n]*|", "|")], normalized=True).backend
        if uncased:
            # The space makes a text's first word the same token as it is further in.
            backend.normalizer = normalizers.Sequence(
                [normalizers.NFC(), normalizers.Lowercase(), normalizers.Prepend(" ")]
            )
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            max_token_length=48,
            special_tokens=list(SPECIAL_TOKENS),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        backend.pre_tokenizer = cls.from_merges({}, [], [WORD_PATTERN]).backend.pre_tokenizer
        return cls(backend)

    def to_json(self) -> str:
        self.size  # noqa: B018  # a damaged id would make the library allocate a slot for each one below it
        return str(self.backend.to_str())

    @cached_property
    def description(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json()))

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        size = int(max(self.backend.get_vocab().values(), default=-1)) + 1
        if size > LARGEST_VOCABULARY:
            raise UserError(f"The tokenizer has the id {size - 1}, and the limit is {LARGEST_VOCABULARY:,}.")
        return size

    @cached_property
    def start(self) -> int:
        """What stands before a document: without such a token, a line break."""
        return [0, *self.encode("\n")][-1] if self.special_tokens.start is None else self.special_tokens.start

    def named_tokens(self) -> dict[str, str]:
        """Their spellings, under the names that chat templates and transformers use."""
        if self.special_tokens.named is not None:
            return self.special_tokens.named
        tokens = {"bos_token": self.special_tokens.start, "eos_token": next(iter(self.special_tokens.ends), None)}
        return {name: self.backend.id_to_token(token) for name, token in tokens.items() if token is not None}

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those that it puts after."""
        encoding = self.backend.encode("a")
        added = encoding.special_tokens_mask
        before = added.index(0) if 0 in added else min(1, len(added))
        return encoding.ids[:before], list(compress(encoding.ids[before:], added[before:]))

    @cached_property
    def bos(self) -> int | None:
        """The token that opens every text that the model was trained on, if it has one for that alone."""
        if opening := self.frame[0]:
            return opening[0]
        return None if self.special_tokens.start in self.special_tokens.ends else self.special_tokens.start

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    @cached_property
    def control_ids(self) -> dict[str, int]:
        """The special tokens, and added ones that look like tags, as Qwen's <think> and <tool_call> do."""
        added = self.backend.get_added_tokens_decoder().items()
        tags = {token.content: number for number, token in added if re.fullmatch(r"<.+>|\[.+]", token.content)}
        return tags | self.special_ids

    @cached_property
    def byte_level(self) -> bool:
        return isinstance(self.backend.decoder, decoders.ByteLevel)

    @cached_property
    def _special_reader(self) -> Any:
        with reading("The model's tokenizer", "a tokenizer"):
            return tokenizers.Tokenizer.from_str(self.to_json())

    def encode(self, text: str, *, framed: bool = False, special: bool = False) -> list[int]:
        """`framed` adds the special tokens that go around a text, and `special` reads those that it spells."""
        if isinstance(text, str) and len(text) > LONGEST_PROMPT:
            raise UserError(f"The text has over {LONGEST_PROMPT:,} characters, which is the limit.")
        if len(self.checked(text)) > 10_000:
            return self.encode_all([text], framed=framed, special=special)[0]  # keeps no offsets, but wakes threads
        return list((self._special_reader if special else self.backend).encode(text, add_special_tokens=framed).ids)

    def encode_all(self, texts: Sequence[str], *, framed: bool = False, special: bool = False) -> list[list[int]]:
        backend = self._special_reader if special else self.backend
        encodings = backend.encode_batch_fast(list(map(self.checked, texts)), add_special_tokens=framed)
        return [encoding.ids for encoding in encodings]

    def encode_prompt(self, text: str, special: bool = False) -> list[int]:
        """Framed, but with no second BOS if the text spells its own."""
        tokens, opening = self.encode(text, framed=True, special=special), self.frame[0]
        return tokens[len(opening) :] if opening and tokens[: 2 * len(opening)] == 2 * opening else tokens

    def checked(self, text: str) -> str:
        if self.backend.decoder is None and not self.backend.get_vocab_size():
            raise UserError("This model came without a tokenizer. Add its tokenizer.json, or give token ids.")
        if not isinstance(text, str):
            raise UserError(f"Expected text, not {type(text).__name__}.")
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise UserError(f"The text is not valid Unicode at character {error.start}.") from None
        return text

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=not special))

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be only part of a character."""
        spelling = self.backend.id_to_token(token) or ""
        if self.byte_level and spelling not in self.special_ids:
            try:
                return bytes(map(_BYTE_OF.__getitem__, spelling))
            except KeyError:  # an added token, which is spelt as plain text
                pass
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()

    def all_token_bytes(self) -> list[bytes]:
        return list(map(self.token_bytes, range(self.size)))

    def readable(self, tokens: Sequence[int]) -> list[str]:
        """A piece of text for each token of a sequence. A character goes with the token that completes it."""
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        return [
            decoder.decode(self.token_bytes(token), final=place == len(tokens)) for place, token in enumerate(tokens, 1)
        ]


class TextStream:
    """Decodes a token at a time, holding back a character until all of its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._backend = tokenizer.backend
        self._stream = decoders.DecodeStream(skip_special_tokens=True)
        # Other decoders drop the space before a text's first word, so they must see that it is not the first.
        for token in [] if tokenizer.byte_level else prompt[-4:]:
            self.add(token)

    def add(self, token: int) -> str:
        try:
            return self._stream.step(self._backend, token) or ""
        except Exception as error:  # it has no narrower type, for bytes that change how earlier ones decode
            if type(error) is not Exception:  # from a signal handler
                raise
            self._stream = decoders.DecodeStream(skip_special_tokens=True)
            return self._stream.step(self._backend, token) or ""
