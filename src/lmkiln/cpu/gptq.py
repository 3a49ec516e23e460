"""GPTQ (Frantar et al., 2022): each weight is rounded so as to make up for the errors of those before it.

What counts is a row's error on the inputs that it really gets: e @ moments @ e. With moments = F @ diag(d) @ F.T for a
unit upper triangular F, that is the sum of d * (e @ F) ** 2, whose term j involves only the errors up to j.
"""

import numpy as np

from lmkiln.core.weights import real_dtype
from lmkiln.cpu.instructions import GROUP, LEVELS
from lmkiln.cpu.quantise import INT4_TRIALS, hadamard, in_panels, nearest_levels, rotated, signed_peaks

_DAMPING = 0.01  # of the mean square input, added to each: a few thousand tokens do not show every direction
_VALUES = np.array(LEVELS, np.float32)


class Gptq:
    """For matrices whose padded inputs x have these second moments, the sum of the outer products of x."""

    def __init__(self, moments: np.ndarray) -> None:
        size = len(moments)
        for _ in range(2):
            moments = (moments.reshape(-1, GROUP) @ hadamard()).reshape(size, size).T
        # The groups with the largest inputs go first, while there are still others to make up for them.
        self._groups = np.argsort(-moments.diagonal().reshape(-1, GROUP).sum(axis=1), kind="stable")
        backwards = (self._groups[:, None] * GROUP + np.arange(GROUP)).ravel()[::-1]
        damped = moments[np.ix_(backwards, backwards)].astype(np.float64)
        damped /= max(damped.diagonal().mean(), 1e-30)
        damped[np.diag_indices(size)] += _DAMPING
        root = np.linalg.cholesky(damped)[::-1, ::-1]
        self._costs = np.square(root.diagonal(), dtype=np.float32)  # d
        self._feedback = np.ascontiguousarray((root / root.diagonal()).T, np.float32)  # F.T

    def panels(self, matrix: np.ndarray) -> np.ndarray:
        """As `quantised_panels` gives them for 4 bits."""
        weights = rotated(matrix).reshape(len(matrix), -1, GROUP)
        codes, scales = np.empty(weights.shape, np.uint8), np.empty(weights.shape[:2], np.float32)
        errors = np.empty(matrix.shape[::-1], np.float32)  # in the order of rounding
        for turn, group in enumerate(self._groups):
            own, exact = slice(turn * GROUP, (turn + 1) * GROUP), weights[:, group].T
            owed = self._feedback[own, : own.start] @ errors[: own.start]
            own_codes, scales[:, group] = _round_group(exact, owed, self._feedback[own, own], self._costs[own])
            codes[:, group], errors[own] = own_codes.T, exact - _VALUES[own_codes] * scales[:, group]
        return in_panels(scales.ravel().astype(real_dtype("bf16")), codes.reshape(-1, GROUP), 4, len(matrix))


def _round_group(
    exact: np.ndarray, owed: np.ndarray, feedback: np.ndarray, costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Codes (GROUP, rows) and scales (rows,). Every trial scale is carried through the group, and the best is kept."""
    rows, goals = exact.shape[1], exact + np.linalg.inv(feedback) @ owed
    trials = signed_peaks(goals.T) / np.array(INT4_TRIALS, np.float32)[:, None]
    scales = trials.astype(real_dtype("bf16")).astype(np.float32).ravel()
    goals = np.tile(goals, len(trials)) / scales
    errors, codes, loss = np.empty_like(goals), np.empty(goals.shape, np.uint8), np.zeros_like(scales)
    for index, goal in enumerate(goals):
        target = goal + feedback[index, :index] @ errors[:index]
        codes[index] = nearest_levels(target)
        levels = _VALUES.take(codes[index])
        errors[index] = goal - levels
        loss += costs[index] * np.square(target - levels)
    best = (loss * np.square(scales, dtype=np.float64)).reshape(-1, rows).argmin(axis=0) * rows + np.arange(rows)
    return codes[:, best], scales[best]
