"""Sources of guesses at a reply's next tokens, for speculative decoding.

A step that is bound by memory checks several guesses for little more than the cost of one token. A guess is kept
only if the sampler then draws that very token, so a reply is the same with and without them.
"""

from collections.abc import Sequence
from typing import Protocol

from lmkiln.core.executor import MOST_UNSURE

# How often a guess is right after a match of 1 to 8 tokens, as seen with SmolLM2 and GPT-2. Each reply adjusts it.
_CHANCES = (0.0, 0.17, 0.42, 0.5, 0.6, 0.68, 0.75, 0.82, 0.9)
_LONGEST_MATCH = len(_CHANCES) - 1
_LEARNING_RATE = 0.1  # a chance then follows about the last ten guesses
_MOST_GUESSES = MOST_UNSURE - 1  # with the token itself, 12 rows: whole tiles of the matrix kernels
_REMEMBERED = 1 << 14  # tokens; bounds what a search costs at each step
_CODES = 0x110000  # the characters that Unicode has


class Proposer(Protocol):
    """Each request has its own."""

    def propose(self, reply: Sequence[int], least_chance: float, most: int) -> list[int]:
        """What may follow the `reply` so far, for as long as all of it has `least_chance` of being right."""


class PromptLookup:
    """Proposes the tokens that followed, the last time that the latest ones occurred.

    Tokens are held as the characters of a string, which Python searches fast.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._unread, self._text, self._written = prompt[-_REMEMBERED:], "", 0
        self._chances = list(_CHANCES)
        self._last_guess: tuple[int, int] | None = None  # the token, and the length of its match

    def propose(self, reply: Sequence[int], least_chance: float, most: int) -> list[int]:
        if self._last_guess and len(reply) > self._written:
            token, length = self._last_guess
            self._chances[length] += _LEARNING_RATE * ((reply[self._written] == token) - self._chances[length])
        new = "".join([chr(token % _CODES) for token in (*self._unread, *reply[self._written :])])
        text = self._text = self._text[-_REMEMBERED:] + new
        self._unread, self._written, self._last_guess = (), len(reply), None
        length, end = 0, len(text) - 1
        while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length  # a longer match cannot end later
        if not length:
            return []
        self._last_guess, guesses, chance = (ord(text[end]), length), list[int](), 1.0
        while len(guesses) < min(most, _MOST_GUESSES):
            chance *= self._chances[min(length + len(guesses), _LONGEST_MATCH)]
            if chance < least_chance:
                break
            guesses.append(ord(text[end + len(guesses) % (len(text) - end)]))  # past the end, it repeats
        return guesses
