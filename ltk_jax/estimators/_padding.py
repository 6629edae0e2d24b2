"""Few shapes, and so few compilations: tables grow to round sizes in ways that change no answer."""

from collections.abc import Callable
from typing import Any

import numpy as np

ROW_STEP = 64
COLUMN_STEP = 8
# Prediction holds this many rows' kernels at a time.
_BATCH_ROWS = 512


def round_size(n_rows: int) -> int:
    return n_rows + -n_rows % ROW_STEP


def row_cycle(n_rows: int) -> np.ndarray:
    """Every row's index, and then the first ones again, up to a round number."""
    return np.arange(round_size(n_rows)) % n_rows


def with_zero_rows(array: np.ndarray) -> np.ndarray:
    """Weights or coefficients under which the extra rows of `row_cycle` count for nothing."""
    return np.pad(array, [(0, -len(array) % ROW_STEP)] + [(0, 0)] * (array.ndim - 1))


def with_zero_columns(X: np.ndarray) -> np.ndarray:
    """X with the same distances and inner products, and a round number of columns."""
    return np.pad(X, [(0, 0), (0, -X.shape[1] % COLUMN_STEP)])


def in_batches(function: Callable[[np.ndarray], Any], X: np.ndarray) -> np.ndarray:
    """A function of each row by itself, called on batches of one round size."""
    size = min(round_size(len(X)), _BATCH_ROWS)
    batches = (np.arange(start, start + size) % len(X) for start in range(0, len(X), size))
    return np.concatenate([np.asarray(function(X[rows])) for rows in batches])[: len(X)]
