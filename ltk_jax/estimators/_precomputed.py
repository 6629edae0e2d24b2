"""Stacks of precomputed kernels, which have the kernels on their last axis: (rows, m, n)."""

from typing import Any

import jax
import numpy as np
from sklearn.utils import check_array

from ltk_jax._mkl.arguments import as_kernels
from ltk_jax.estimators import _padding
from ltk_jax.estimators._views import times
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._psd import is_psd


def read_stack(X: Any, fitted: tuple[int, int] | None, owner: Any) -> np.ndarray:
    """A training stack; or with the m and n that were `fitted`, one for new rows."""
    stack = check_array(X, dtype=np.float64, allow_nd=True, input_name="X", estimator=owner)
    is_square = stack.ndim == 3 and stack.shape[0] == stack.shape[1] and stack.size
    if not (is_square if fitted is None else stack.shape[1:] == fitted):
        wanted = "m, m, n" if fitted is None else f"m_test, {fitted[0]}, {fitted[1]}"
        raise ValueError(
            f'With kernels="precomputed", X must have shape ({wanted}), not {stack.shape}: '
            "rows, then training rows, then kernels. For a stack with the kernels first, use "
            "np.moveaxis(grams, 0, -1); for a single kernel, gram[:, :, None]."
        )
    return stack


def require_kernels(stack: np.ndarray, weight: np.ndarray) -> None:
    """Check each matrix in full, on the rows of some weight."""
    rows = np.resize(np.flatnonzero(weight), _padding.round_size(len(stack)))
    for j in range(stack.shape[2]):
        if not is_psd(stack[:, :, j][np.ix_(rows, rows)]):
            raise ValueError(
                f"X[:, :, {j}] is not symmetric and positive semidefinite, so it is no kernel. "
                "Turn squared distances D into one with exp(-omega * D); otherwise drop it, or "
                "clip its negative eigenvalues to zero."
            )


def on_rows(stack: np.ndarray, rows: np.ndarray) -> jax.Array:
    """The kernels on those rows, as the functions take them: (n, m, m)."""
    grams = np.empty((stack.shape[2], len(rows), len(rows)))
    for j, gram in enumerate(grams):
        gram[:] = stack[:, :, j][np.ix_(rows, rows)]
    return jax.device_put(grams)


def operator(stack: np.ndarray, rows: np.ndarray) -> KernelOperator:
    """The `grams` of a fit on those rows, which does not check them again."""
    return times(as_kernels(on_rows(stack, rows)), np.ones(stack.shape[2]))


def mean_variance(stack: np.ndarray, weight: np.ndarray) -> float:
    """In feature space, over the kernels."""
    share = weight / weight.sum()
    return float(np.mean(stack.diagonal() @ share - share @ np.tensordot(share, stack, 1)))
