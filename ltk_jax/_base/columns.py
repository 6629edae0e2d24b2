"""Statistics of the columns of a matrix on the host, dense or sparse."""

from typing import Any

import numpy as np
import scipy.sparse

from ltk_jax._base.inputs import constant_columns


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
    deviations, full = (
        np.sqrt(squares + (1 - stored).clip(0) * mean**2),
        _full_columns(X, weight > 0),
    )
    mean[full], deviations[full] = moments(X[:, full].toarray(), weight)
    return mean, deviations


def moments(X: Any, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean and deviation. A constant column's is exactly zero."""
    if scipy.sparse.issparse(X):
        return _sparse_moments(X.tocsc(), weight)
    counted = weight > 0
    share, anchor = weight[counted] / weight.sum(), X[weight.argmax()]
    centred = X[counted]
    centred -= anchor
    reach = np.maximum(centred.max(axis=0), -centred.min(axis=0))
    centred /= np.where(reach > 0, reach, 1)  # Squares of any units then stay within range.
    mean = share @ centred
    centred -= mean
    return anchor + reach * mean, reach * np.sqrt(share @ np.square(centred, out=centred))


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
    rows = counted[:, None]
    low, high = X.min(0, where=rows, initial=np.inf), X.max(0, where=rows, initial=-np.inf)
    narrow = np.flatnonzero((low < high) & (high - low < 1e-4 * abs(high)))  # The rule sorts.
    flat = narrow[constant_columns(X[:, narrow][counted])]
    X[np.ix_(counted, flat)] = low[flat]
