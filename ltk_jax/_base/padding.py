"""Few shapes, and so few compilations: tables grow to round sizes in ways that change no answer."""

from collections.abc import Callable
from typing import Any

import numpy as np

ROW_STEP = 64
COLUMN_STEP = 8
# Prediction holds this many rows' kernels at a time, and the results of this many such batches.
_BATCH_ROWS, _BATCHES_AT_ONCE = 128, 16


def _rounded(size: int, least_step: int) -> int:
    """A fixed number of sizes in each doubling: more where extra work could outlast compiling."""
    per_doubling = 2 if size <= 512 else 4 if size <= 2048 else 16
    step = max(least_step, 2 ** (int(size).bit_length() - 1) // per_doubling)
    return size + -size % step


def round_size(n_rows: int) -> int:
    return _rounded(n_rows, ROW_STEP)


def round_width(n_columns: int) -> int:
    return _rounded(n_columns, COLUMN_STEP)


def power_of_two(count: int) -> int:
    """For small counts that change from fit to fit."""
    return max(4, 1 << (count - 1).bit_length())


def row_cycle(n_rows: int) -> np.ndarray:
    """Every row's index, and then the first ones again, up to a round number."""
    return np.arange(round_size(n_rows)) % n_rows


def with_zero_rows(array: np.ndarray) -> np.ndarray:
    """Weights or coefficients under which the extra rows of `row_cycle` count for nothing."""
    return np.pad(array, [(0, round_size(len(array)) - len(array))] + [(0, 0)] * (array.ndim - 1))


def with_zero_columns(X: np.ndarray) -> np.ndarray:
    """X with the same distances and inner products, and a round number of columns."""
    padded = np.zeros((len(X), round_width(X.shape[1])), X.dtype)
    padded[:, : X.shape[1]] = X
    return padded


def one_batch(X: np.ndarray, start: int = 0) -> np.ndarray:
    return X[(start + np.arange(_BATCH_ROWS)) % len(X)]


def in_batches(function: Callable[[np.ndarray], Any], X: np.ndarray) -> np.ndarray:
    """A function of each row by itself, called on one row or on batches of one size.

    Several calls are under way at once, so that a device need not wait for the host.
    """
    if len(X) == 1:
        return np.array(function(X))
    for first in range(0, len(X), _BATCH_ROWS * _BATCHES_AT_ONCE):
        starts = range(first, len(X), _BATCH_ROWS)[:_BATCHES_AT_ONCE]
        results = [function(one_batch(X, start)) for start in starts]
        if not first:
            whole = np.empty((len(X), *results[0].shape[1:]), results[0].dtype)
        for start, values in zip(starts, results, strict=True):
            whole[start : start + _BATCH_ROWS] = np.asarray(values)[: len(X) - start]
    return whole
