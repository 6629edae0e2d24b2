"""Statistics of the columns of a matrix on the host, dense or sparse."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ltk_jax._base.inputs import constant_columns

# Entries that are worked on at a time, so that they stay in the cache.
BLOCK, _FEWEST_ROWS = 2**16, 16


def dense(X: Any) -> np.ndarray:
    return X.toarray() if scipy.sparse.issparse(X) else X


def entry_columns(X: Any) -> np.ndarray:
    """The column of each stored entry of a CSC matrix."""
    return np.repeat(np.arange(X.shape[1]), np.diff(X.indptr))


def columns_with(test: Any, X: Any) -> np.ndarray:
    if not scipy.sparse.issparse(X):
        return test(X).any(axis=0)
    return np.bincount(entry_columns(X)[test(X.data)], minlength=X.shape[1]) > 0


def _full_columns(X: Any, counted: np.ndarray) -> np.ndarray:
    """Those columns of a CSC matrix that store an entry for every counted row."""
    return np.flatnonzero(np.bincount(entry_columns(X), counted[X.indices]) == counted.sum())


def _sparse_moments(X: Any, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share, columns, d = (weight / weight.sum())[X.indices], entry_columns(X), X.shape[1]
    mean, stored = (np.bincount(columns, x, d).astype(float) for x in (share * X.data, share))
    squares = np.bincount(columns, share * (X.data - mean[columns]) ** 2, d)
    deviations = np.sqrt(squares + (1 - stored).clip(0) * mean**2)
    full = _full_columns(X, weight > 0)
    mean[full], deviations[full] = moments(X[:, full].toarray(), weight)
    return mean, deviations


def moments(X: Any, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean and deviation. A constant column's is exactly zero."""
    if scipy.sparse.issparse(X):
        return _sparse_moments(X.tocsc(), weight)
    rows, anchor = np.flatnonzero(weight), X[weight.argmax()]
    share, step = weight[rows] / weight.sum(), max(_FEWEST_ROWS, BLOCK // max(anchor.size, 1))

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for own in (slice(start, start + step) for start in range(0, len(rows), step)):
            yield share[own], X[own if len(rows) == len(X) else rows[own]] - anchor

    mean, reach = np.sum([(w @ x, w @ np.abs(x, out=x)) for w, x in blocks()], axis=0)
    unit = np.where(reach > 0, reach, 1)  # Squares of any units then stay within range.
    squares = sum(w @ np.square((x - mean) / unit) for w, x in blocks())
    return anchor + mean, reach * np.sqrt(squares)


def mean_ranks(X: np.ndarray) -> np.ndarray:
    """SciPy's `rankdata` of each column, which takes five times as long over its stable sort."""
    order = (columns := np.ascontiguousarray(X.T)).argsort()
    order += len(X) * np.arange(len(columns))[:, None]
    ordered = columns.take(order)
    is_first = np.c_[np.ones(len(columns), bool), ordered[:, 1:] != ordered[:, :-1]]
    counts = np.diff(starts := np.flatnonzero(is_first), append=X.size)
    ranks = np.empty(X.size)
    ranks[order.ravel()] = np.repeat(starts % len(X) + (counts + 1) / 2, counts)
    return ranks.reshape(columns.shape).T


def reciprocal(sizes: np.ndarray) -> np.ndarray:
    """1 / sizes, or 0 for what has none."""
    return np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)


def flatten_constant_columns(X: Any, counted: np.ndarray) -> None:
    """Make exactly constant, in place, each column whose counted rows differ only by rounding."""
    if scipy.sparse.issparse(X):
        full = _full_columns(X, counted)
        block, is_full = X[:, full].toarray(), np.isin(columns := entry_columns(X), full)
        flatten_constant_columns(block, counted)
        X.data[is_full] = block[X.indices[is_full], np.searchsorted(full, columns[is_full])]
        return
    rows = np.flatnonzero(counted)
    some = X[rows[:: len(rows) // _FEWEST_ROWS + 1]]
    narrow = np.flatnonzero(np.ptp(some, axis=0) <= 1e-4 * abs(some[0]))
    block = X[np.ix_(rows, narrow)]
    low, high = block.min(axis=0), block.max(axis=0)
    varying = np.flatnonzero((low < high) & (high - low < 1e-4 * abs(high)))  # The rule sorts.
    flat = varying[constant_columns(block[:, varying])]
    X[np.ix_(rows, narrow[flat])] = low[flat]
