"""Limits on which token may come next."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.system.processes import on_large_stack

_KEPT_GRAMMARS = 32
_SPECIAL = b"\xff"  # llguidance's mark on a token that no text can spell


class Constraint(Protocol):
    """Each request has its own. It sees only tokens that were drawn, so a wrong guess needs no undoing."""

    loose: bool  # it allows nearly every token, so it is cheaper to check the one that is drawn than to mask

    def mask(self) -> np.ndarray:
        """The tokens that may come next: token t is bit t % 32 of int32 word t // 32."""

    def accept(self, token: int) -> bool:
        """Go on past this token, unless it is not allowed."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""

    def exhausted(self) -> bool:
        """Whether nothing more can follow."""


class GrammarError(UserError):
    """A grammar that cannot be enforced. The message is llguidance's."""


class GrammarConstraint:
    def __init__(self, matcher: Any, loose: bool, forces: bool) -> None:
        self._matcher, self.loose, self._forces = matcher, loose, forces

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UserError(f"The reply cannot be held to its format: {_reason(self._matcher.get_error())}.")

    def mask(self) -> np.ndarray:
        bits = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.int32)

    def accept(self, token: int) -> bool:
        return bool(self._matcher.try_consume_tokens([token]))

    def forced(self) -> Sequence[int]:
        tokens: list[int] = self._matcher.compute_ff_tokens() if self._forces else []
        return tokens

    def exhausted(self) -> bool:
        if stopped := bool(self._matcher.is_stopped()):
            self._check()
        return stopped


class GrammarCompiler:
    """For one model's vocabulary, of which it can write the first `size` ids."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        import llguidance

        tokenizer.checked("")
        self._tokenizer, self._bytes = tokenizer, tokenizer.all_token_bytes()[:size]
        for spelling, token in tokenizer.control_ids.items():
            if token < size:
                self._bytes[token] = _SPECIAL + spelling.encode()
        self._single = {spelt[0]: token for token, spelt in enumerate(self._bytes) if len(spelt) == 1}
        if not self._single.keys() >= set(range(32, 127)):
            raise UserError(
                "This model's tokenizer cannot spell every character, so its replies cannot be constrained."
            )
        # One id more stands for the end of a reply, in a model that has no token for that.
        ends = [token for token in tokenizer.special_tokens.ends if token < size] or [size]
        tokens = [*self._bytes, *[b""] * (size - len(self._bytes)), _SPECIAL + b"<end>"]
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokens, ends[0], lru_cache(4096)(self._spell)))
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=ends)
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._kept = lru_cache(_KEPT_GRAMMARS)(lambda grammar: on_large_stack(lambda: self._compile(grammar)))

    def _spell(self, text: bytes) -> list[int]:
        """Ids for exactly these bytes. A tokenizer may normalise a text, or put a space before it."""
        encode, string = self._tokenizer.encode, text.decode()
        for before in ("", "\n"):
            tokens = encode(before + string)[len(encode(before)) :]
            if max(tokens, default=0) < len(self._bytes) and b"".join(map(self._bytes.__getitem__, tokens)) == text:
                return tokens
        return [self._single[byte] for byte in text]

    def _compile(self, grammar: str) -> Any:
        import llguidance

        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=self._limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(_reason(matcher.get_error()))
        return matcher

    def check(self, grammar: str) -> None:
        on_large_stack(lambda: self._compile(grammar))

    def constraint(
        self, grammar: str, loose: bool = False, reused: bool = True, forces: bool = True
    ) -> GrammarConstraint:
        """A grammar that is `reused` is compiled only once. Any other must be shallow.

        Unless it `forces`, a model may spell fixed text in any tokens, and writes each of them itself.
        """
        return GrammarConstraint(self._kept(grammar).deep_copy() if reused else self._compile(grammar), loose, forces)


class _Vocabulary(NamedTuple):
    """A tokenizer as llguidance takes one. From tokenizer.json, it would read special tokens in forced text."""

    tokens: list[bytes]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


def _reason(error: str) -> str:
    """Without the place in our own grammar, or its excerpt."""
    if error.startswith("NoExtension"):
        return "no text fits it"
    lines = [line.strip() for line in re.sub(r"^at \d+\(\d+\): ", "", error).splitlines()]
    cause = next((f" {line.removeprefix('error: ')}" for line in lines[1:] if line.startswith("error: ")), "")
    return (lines[0].removeprefix("failed to compile JSON schema: ").partition(". Enable")[0][:300] + cause).rstrip(".")
