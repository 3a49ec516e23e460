"""Weights to panels, in the layout that `instructions` describes."""

from functools import cache

import numpy as np

from lmkiln.core.weights import real_dtype
from lmkiln.cpu.instructions import GROUP, LEVELS, PANEL

# Values that a group's largest weight may be scaled to, of which the best fit is kept.
_INT4_TRIALS = (-110, -119, -127, -136, -145, 104, 112, 120, 128)


@cache
def _inverse_hadamard() -> np.ndarray:
    index = np.arange(GROUP)
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index) / GROUP, np.float32)


@cache
def _nearest_level() -> np.ndarray:
    """For x in [-256, 256), at index floor(x + 256)."""
    distances = np.abs(np.arange(-256, 256)[:, None] + 0.5 - np.array(LEVELS))
    return np.asarray(distances.argmin(axis=1), np.uint8)


def _to_int8(groups: np.ndarray, offset: int) -> tuple[np.ndarray, np.ndarray]:
    peaks = np.maximum(groups.max(axis=1), -groups.min(axis=1)).clip(min=1e-30)
    scales = (peaks * np.float32(1.004 / 127)).astype(real_dtype("bf16"))  # rounding must not make it too small
    groups /= scales.astype(np.float32)[:, None]
    return scales, np.rint(groups, out=groups).astype(np.int8).view(np.uint8) + np.uint8(offset)


def _to_int4(groups: np.ndarray, tried: tuple[int, ...] = _INT4_TRIALS) -> tuple[np.ndarray, np.ndarray]:
    highest, lowest = groups.max(axis=1), groups.min(axis=1)
    peaks = np.where(highest > -lowest, highest, lowest)
    units = groups / np.where(np.abs(peaks) > 1e-30, peaks, 1)[:, None]
    values = np.array(LEVELS, np.float32)[_nearest_level()]

    def places(factor: np.ndarray) -> np.ndarray:
        return np.asarray(units * factor + 256, np.int32)

    trials = np.array(tried, np.float32)
    products, squares = np.empty((2, len(trials), len(groups)), np.float32)
    for number, factor in enumerate(trials):
        levels = values.take(places(factor))
        products[number], squares[number] = (
            np.einsum("ij,ij->i", levels, units),
            np.einsum("ij,ij->i", levels, levels),
        )
    best = (products**2 / squares).argmax(axis=0)
    scales = (products / squares)[best, np.arange(len(groups))] * peaks
    return scales.astype(real_dtype("bf16")), _nearest_level().take(places(trials[best, None]))


def quantised_panels(matrix: np.ndarray, bits: int, offset: int) -> np.ndarray:
    """Bytes for a matrix of whole panels and groups. `offset` is added to int8 values."""
    rotated = matrix.reshape(-1, GROUP) @ _inverse_hadamard()
    return _in_panels(*(_to_int8(rotated, offset) if bits == 8 else _to_int4(rotated)), bits, len(matrix))


def draft_panels(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quickly rounded to 4 bits, with the largest mean square of a row's errors for each panel and group."""
    rotated = matrix.reshape(-1, GROUP) @ _inverse_hadamard()
    scales, codes = _to_int4(rotated, (LEVELS[0],))
    rotated -= np.array(LEVELS, np.float32).take(codes) * scales.astype(np.float32)[:, None]
    errors = np.einsum("ij,ij->i", rotated, rotated).reshape(len(matrix) // PANEL, PANEL, -1) / GROUP
    return _in_panels(scales, codes, 4, len(matrix)), errors.max(axis=1)


def _in_panels(scales: np.ndarray, codes: np.ndarray, bits: int, rows: int) -> np.ndarray:
    panels, groups = rows // PANEL, len(scales) // rows
    runs: np.ndarray = codes.view(np.uint32).reshape(panels, PANEL, groups, GROUP // 4).transpose(0, 2, 3, 1)
    if bits == 4:
        runs = runs[..., : PANEL // 2] | runs[..., PANEL // 2 :] << 4
    parts = (scales.reshape(panels, PANEL, groups).transpose(0, 2, 1), runs)
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8).reshape(panels, groups, -1) for part in parts], 2)
