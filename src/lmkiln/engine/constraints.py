"""Limits on which token may come next."""

from typing import Protocol

import numpy as np


class Constraint(Protocol):
    """Each request has its own. It sees only tokens that were drawn, so a wrong guess needs no undoing."""

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next, or None for all: token t is bit t % 32 of int32 word t // 32."""

    def accept(self, token: int) -> None:
        """Go on past the token that was drawn."""
