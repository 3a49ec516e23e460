"""Ends a text at a stop string, holding back whatever may turn out to be the start of one."""

from collections.abc import Mapping, Sequence

from lmkiln.errors import UserError

MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
# A special token adds no text to a reply. One that a stop string spells is followed here as a lone surrogate,
# which no decoded text can hold.
_SURROGATES = range(0xD800, 0xE000)
_WITHOUT_SURROGATES = dict.fromkeys(_SURROGATES)


class StopFilter:
    """`special_tokens` gives the id of each one's spelling. An empty stop string stops nothing."""

    def __init__(self, stops: str | Sequence[str] | None, special_tokens: Mapping[str, int] | None = None) -> None:
        given = [stops] if isinstance(stops, str) else list(stops or ())
        if len(given) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in given):
            raise UserError(f"Give at most {MAX_STOPS} stop strings, each of up to {MAX_STOP_LENGTH} characters.")
        self._stops = [stop for stop in given if stop]
        self.active = bool(self._stops)
        self.stand_ins: dict[int, str] = {}  # what to `add` for these special tokens
        if self._stops and special_tokens:
            self._follow(special_tokens)
        self._held = ""
        self.stopped = False

    def _follow(self, special_tokens: Mapping[str, int]) -> None:
        """Also stop where the model writes a spelling as the token itself."""
        together, with_tokens = "\0".join(self._stops), self._stops
        spelt = sorted((spelling for spelling in special_tokens if spelling in together), key=len, reverse=True)
        for spelling, code in zip(spelt, _SURROGATES, strict=False):
            self.stand_ins[special_tokens[spelling]] = chr(code)
            with_tokens = [stop.replace(spelling, chr(code)) for stop in with_tokens]
        self._stops = list(dict.fromkeys(self._stops + with_tokens))

    @property
    def held(self) -> str:
        return self._held.translate(_WITHOUT_SURROGATES)

    def add(self, piece: str) -> str:
        """The text that is now certain."""
        text = self._held + piece
        # The stop that is complete first wins, so the result does not depend on how the text is cut up.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            certain, self._held, self.stopped = min(found)[1], "", True
        else:
            starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            certain = next(starts, len(text))
            self._held = text[certain:]
        return text[:certain].translate(_WITHOUT_SURROGATES)
