"""GPTQ (Frantar et al., 2022): each weight is rounded so as to make up for the errors of those before it.

What counts is a row's error on the inputs that it really gets: e @ moments @ e. With moments = F @ diag(d) @ F.T for a
unit upper triangular F, that is the sum of d * (e @ F) ** 2, whose term j involves only the errors up to j.

Before that, a matrix is moved by least squares towards undoing the errors of the matrices that run before it.
"""

import numpy as np

from lmkiln.core.weights import real_dtype
from lmkiln.cpu.calibration import Reading
from lmkiln.cpu.instructions import GROUP, LEVELS
from lmkiln.cpu.quantise import hadamard, in_panels, nearest_levels, quantised_panels, rotated, signed_peaks

# Added to each mean square input, as a share of the median one: some thousands of tokens do not show every direction.
_DAMPING = 0.07
_FLOAT_ERROR = 1e-4  # and this share of itself, so that float32's rounding leaves the moments positive definite
_CORRECTED = 0.5  # of the earlier matrices' errors, as far as this one can undo them; the rest is partly chance
_ROWS = 1024  # rounded at a time
# Values that a group's largest weight may be scaled to, of which the one with the least error is kept.
_TRIALS = np.r_[-53:-35:1.25, 35:48:1.25].astype(np.float32)
_VALUES = np.array(LEVELS, np.float32)


def fitted_panels(matrix: np.ndarray, bits: int, own: Reading, wanted: Reading) -> np.ndarray:
    """Panels that give, from this model's `own` inputs, what the matrix gives in the model that is `wanted`."""
    moments = own.inputs.T @ own.inputs
    squares = moments.diagonal()
    usual = np.median(squares[squares > 0]) if squares.any() else 1.0
    moments[np.diag_indices_from(moments)] += _DAMPING * usual + _FLOAT_ERROR * squares
    if own.onto is None or wanted.onto is None:
        missing = (own.inputs.T @ (wanted.inputs - own.inputs)) @ matrix.T
    else:
        missing = own.inputs.T @ ((wanted.inputs - own.inputs) @ matrix.T + (wanted.onto - own.onto))
    matrix = matrix + _CORRECTED * np.linalg.solve(moments, missing).T
    if bits == 8:
        return quantised_panels(matrix, bits)
    rounding = _Rounding(moments)
    return np.concatenate([rounding.panels(matrix[start : start + _ROWS]) for start in range(0, len(matrix), _ROWS)])


class _Rounding:
    """For inputs x with these second moments, the sum of the outer products of x."""

    def __init__(self, moments: np.ndarray) -> None:
        size, moments = len(moments), moments.astype(np.float64) / moments.diagonal().mean()
        for _ in range(2):
            moments = (moments.reshape(-1, GROUP) @ hadamard()).reshape(size, size).T
        # The groups with the largest inputs go first, while there are still others to make up for them.
        self._groups = np.argsort(-moments.diagonal().reshape(-1, GROUP).sum(axis=1), kind="stable")
        backwards = (self._groups[:, None] * GROUP + np.arange(GROUP)).ravel()[::-1]
        root = np.linalg.cholesky(moments[np.ix_(backwards, backwards)])[::-1, ::-1]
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
    trials = signed_peaks(goals.T) / _TRIALS[:, None]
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
