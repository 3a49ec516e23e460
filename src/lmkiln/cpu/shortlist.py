"""When to run the head through its 4-bit draft, which gives the same largest logits for fewer bytes.

The draft is half of the head's size. The tokens that must then be scored in earnest are few for some models, and most
of the head for others, so the choice follows what the last steps needed.
"""

from collections.abc import Sequence

import numpy as np

from lmkiln.core.executor import Chunk
from lmkiln.cpu.instructions import PANEL

MOST_ROWS, _MOST_LOGITS = 6, 384  # in one step
_PAYING_SHARE = 0.2  # of the head's tokens, which are slower to read here and there than in a row
_RETRY_STEPS = 64
_LEARNING_RATE = 0.1


class Shortlist:
    def __init__(self, tokens: int) -> None:
        self.words = np.zeros(2, np.int64)  # see `Rescore.top`
        self._tokens, self._steps = tokens, 0
        self._shares: dict[int, float] = {}  # of the tokens, for one row that wants so many logits
        self._last: tuple[int, int] | None = None  # those logits and rows, in a step that is yet to be counted

    def suits(self, chunks: Sequence[Chunk], outputs: int) -> bool:
        if self._last:
            (top, rows), self._last = self._last, None
            share = int(self.words[1]) / self._tokens / rows
            self._shares[top] = (known := self._shares.get(top, share)) + _LEARNING_RATE * (share - known)
        if not 0 < outputs <= MOST_ROWS:
            return False
        tops, self._steps = [chunk.top for chunk in chunks if chunk.outputs], self._steps + 1
        if not min(tops) or (top := max(tops)) * outputs > _MOST_LOGITS or 2 * top * PANEL > self._tokens:
            return False
        if self._shares.get(top, 0) * outputs > _PAYING_SHARE and self._steps % _RETRY_STEPS:
            return False
        self.words[0], self._last = top, (top, outputs)
        return True
