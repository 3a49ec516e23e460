"""Ends a text at a stop string, holding back whatever may turn out to be the start of one."""

from collections.abc import Sequence

from lmkiln.errors import UserError

MAX_STOPS, MAX_STOP_LENGTH = 64, 1000


class StopFilter:
    def __init__(self, stops: str | Sequence[str] | None) -> None:
        self._stops = [stops] if isinstance(stops, str) else list(stops or ())
        if len(self._stops) > MAX_STOPS or not all(
            isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self._stops
        ):
            raise UserError(f"Give at most {MAX_STOPS} stop strings, each of 1 to {MAX_STOP_LENGTH} characters.")
        self.held = ""
        self.stopped = False

    def add(self, piece: str) -> str:
        """The text that is now certain."""
        if not self._stops:
            return piece
        text = self.held + piece
        # The stop that is complete first wins, so the result does not depend on how the text is cut up.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self.held = text[certain:]
        return text[:certain]
