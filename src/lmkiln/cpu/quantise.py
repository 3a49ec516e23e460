"""Weights to panels, in the layout that `instructions` describes."""

from functools import cache

import numpy as np

from lmkiln.core.weights import real_dtype
from lmkiln.cpu.instructions import GROUP, LEVELS, PANEL, SHORT_LENGTH
from lmkiln.jit.target import current_target

# Values that a group's largest weight may be scaled to, of which the best fit is kept.
_INT4_TRIALS = (-39, -42, -45, -48, -51.5, 38, 41, 44, 47)
_REACH = 64  # past every level


@cache
def hadamard() -> np.ndarray:
    """What the kernels multiply each group of inputs by."""
    index = np.arange(GROUP)
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index), np.float32)


def rotated(matrix: np.ndarray) -> np.ndarray:
    """(groups, GROUP): the weights for inputs that went through `hadamard`."""
    return np.asarray(matrix.reshape(-1, GROUP) @ (hadamard() / GROUP))


@cache
def _nearest_by_halves() -> np.ndarray:
    """The choice between two levels turns at a multiple of a half."""
    middles = np.arange(-_REACH, _REACH, 0.5) + 0.25
    return np.asarray(np.abs(middles[:, None] - np.array(LEVELS)).argmin(axis=1), np.uint8)


def nearest_levels(values: np.ndarray) -> np.ndarray:
    """Their indices in LEVELS."""
    return _nearest_by_halves().take(np.asarray(2 * values + 2 * _REACH, np.intp), mode="clip")


def signed_peaks(groups: np.ndarray) -> np.ndarray:
    """Each group's value of the largest size, which is never 0."""
    highest, lowest = groups.max(axis=1).clip(min=1e-30), groups.min(axis=1)
    return np.asarray(np.where(highest > -lowest, highest, lowest))


def _to_int8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    peaks = np.abs(signed_peaks(groups))
    if (target := current_target()).short_sums:
        parts = (groups / peaks[:, None]).reshape(-1, 2, GROUP // 8, 2, 2)
        lengths = np.sqrt(np.einsum("ghrpv,ghrpv->ghp", parts, parts).max(axis=(1, 2)))
        peaks *= np.maximum(1, lengths * (127 / SHORT_LENGTH))
    scales = (peaks * np.float32(1.004 / 127)).astype(real_dtype("bf16"))  # rounding must not make it too small
    groups /= scales.astype(np.float32)[:, None]
    return scales, np.rint(groups, out=groups).astype(np.int8).view(np.uint8) + np.uint8(target.weight_offset)


def _to_int4(groups: np.ndarray, tried: tuple[float, ...] = _INT4_TRIALS) -> tuple[np.ndarray, np.ndarray]:
    peaks, trials = signed_peaks(groups), np.array(tried, np.float32)
    units, values = groups / peaks[:, None], np.array(LEVELS, np.float32)
    products, squares = np.empty((2, len(trials), len(groups)), np.float32)
    for number, factor in enumerate(trials):
        levels = values.take(nearest_levels(units * factor))
        products[number], squares[number] = np.vecdot(levels, units), np.vecdot(levels, levels)
    best = (products**2 / squares).argmax(axis=0)
    scales = (products / squares)[best, np.arange(len(groups))] * peaks
    return scales.astype(real_dtype("bf16")), nearest_levels(units * trials[best, None])


def quantised_panels(matrix: np.ndarray, bits: int) -> np.ndarray:
    """Bytes for a matrix of whole panels and groups."""
    return in_panels(*(_to_int8 if bits == 8 else _to_int4)(rotated(matrix)), bits, len(matrix))


def quantised_rows(matrix: np.ndarray) -> np.ndarray:
    """The values of int8 panels, but with each row's together, followed by its scales."""
    scales, codes = _to_int8(rotated(matrix))
    return np.hstack([part.view(np.uint8).reshape(len(matrix), -1) for part in (codes, scales)])


def draft_panels(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quickly rounded to 4 bits, with the largest mean square of a row's errors for each panel and group."""
    groups = rotated(matrix)
    scales, codes = _to_int4(groups, (LEVELS[0],))
    groups -= np.array(LEVELS, np.float32).take(codes) * scales.astype(np.float32)[:, None]
    errors = np.vecdot(groups, groups).reshape(len(matrix) // PANEL, PANEL, -1) / GROUP
    return in_panels(scales, codes, 4, len(matrix)), errors.max(axis=1)


def in_panels(scales: np.ndarray, codes: np.ndarray, bits: int, rows: int) -> np.ndarray:
    panels, groups = rows // PANEL, len(scales) // rows
    runs: np.ndarray = codes.view(np.uint32).reshape(panels, PANEL, groups, GROUP // 4).transpose(0, 2, 3, 1)
    if bits == 4:
        runs = runs[..., : PANEL // 2] | runs[..., PANEL // 2 :] << 4
    parts = (scales.reshape(panels, PANEL, groups).transpose(0, 2, 1), runs)
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8).reshape(panels, groups, -1) for part in parts], 2)
