"""Leave-one-out residuals of a square-loss fit, from one factorisation.

At a fixed kernel a row's residual grows by 1 / (1 - its leverage) when it is left out. The kernel
was learned from the same rows, though. To first order, a weight that is free to move lets the fit
follow its part of f with no penalty, so those parts add to the leverage as the intercept does. For
the Lasso this gives the leverage of least squares on the columns in use.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg

# A leverage is taken to be at most 1 less this, where rounding would decide.
_SLACK = 1e-12
# The first order fails where the free weights would take nearly all that a row has left.
_LEAST_SHARE = 0.1
# From whitened targets (m, q) to their residuals, and that map's diagonal.
_Ridge = tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]


def inverse_factor(matrix: np.ndarray) -> np.ndarray:
    """The inverse of the Cholesky factor of I + matrix, which is used up."""
    rounding = 100 * np.finfo(matrix.dtype).eps * np.trace(matrix)
    matrix = matrix.astype(float, copy=False)
    matrix.flat[:: len(matrix) + 1] += 1 + rounding
    try:
        lower = linalg.cholesky(matrix, lower=True, check_finite=False)
    except linalg.LinAlgError:  # A kernel that was computed in float32 may be slightly indefinite.
        matrix.flat[:: len(matrix) + 1] += 1e-7 * np.trace(matrix)
        lower = linalg.cholesky(matrix, lower=True, check_finite=False)
    return linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]


def kernel_ridge(gram: np.ndarray, weight: np.ndarray, alpha: float) -> _Ridge:
    """For the kernel (m, m), which is used up."""
    roots = np.sqrt(weight / alpha)
    gram *= roots
    gram *= roots[:, None]
    inverse = inverse_factor(gram)
    return lambda y: inverse.T @ (inverse @ y), np.einsum("ij,ij->j", inverse, inverse)


def feature_ridge(features: np.ndarray, weight: np.ndarray, alpha: float) -> _Ridge:
    """For the kernel F'F, with the features F (r, m), which are used up."""
    if not len(features):
        return np.copy, np.ones(len(weight))
    if len(features) >= len(weight):
        return kernel_ridge(features.T @ features, weight, alpha)
    features *= np.sqrt(weight / alpha)
    inverse = inverse_factor(features @ features.T)
    half = linalg.blas.dtrmm(1, inverse, features.T, side=1, lower=1, trans_a=1, overwrite_b=1)
    return lambda y: y - half @ (half.T @ y), 1 - np.einsum("ij,ij->i", half, half)


def tied(weights: np.ndarray) -> np.ndarray:
    """Which weights move together, as indicators (groups, n): those that are equal, and not 0."""
    keys = np.round(np.log(np.where(weights > 0, weights, np.nan)), 7)
    return (np.unique(keys[weights > 0])[:, None] == keys).astype(float)


def left_out(
    ridge: _Ridge,
    y: np.ndarray,
    parts: np.ndarray,
    level: np.ndarray,
    weight: np.ndarray,
    basis: np.ndarray,
) -> np.ndarray:
    """Each row's value without it, shaped like y. `parts` (q, *y.shape) add up to f.

    `level` is Z a + b, and the columns of `basis` span all that it could be.
    """
    (m, *_), (to_residuals, slack), roots = y.shape, ridge, np.sqrt(weight)[:, None]
    k = y[0].size
    free = roots * parts.reshape(len(parts), m, k).transpose(1, 2, 0).reshape(m, -1)
    moved = to_residuals(free)
    if basis.size:
        columns = roots * basis
        images = to_residuals(columns)
        shares = images @ linalg.pinvh(columns.T @ images, check_finite=False)
        moved -= shares @ (images.T @ free)
        slack = slack - np.sum(shares * images, axis=1)
        # A row that has a covariate to itself says nothing of errors.
        slack[np.sum(columns**2, axis=1) > (1 - 1e-9) * weight.sum()] = 1
    if len(parts):
        free, moved = (array.reshape(m * k, -1) for array in (free, moved))
        inner = free.T @ moved
        sizes = np.sqrt(np.maximum(np.diag(inner), np.finfo(float).tiny))
        inverse = linalg.pinvh(inner / sizes / sizes[:, None], rtol=1e-9, check_finite=False)
        moved = moved / sizes
        taken = np.sum(moved @ inverse * moved, axis=1).reshape(m, k).mean(axis=1)
        slack = np.maximum(slack - taken, _LEAST_SHARE * slack)
    residuals = y - parts.sum(axis=0) - level
    return y - (residuals.T / np.maximum(slack, _SLACK)).T
