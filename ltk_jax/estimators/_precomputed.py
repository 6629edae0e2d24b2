"""Stacks of precomputed kernels, which have the kernels on their last axis: (rows, m, n)."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.utils import check_array

from ltk_jax._base import padding
from ltk_jax._mkl.arguments import as_kernels
from ltk_jax._selection.training import Training
from ltk_jax.estimators._problem import Kernels
from ltk_jax.operators._psd import is_psd
from ltk_jax.operators._scaled import times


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


def names(views: Any, count: int) -> list[str]:
    """Those of the kernels, which the option `views` may list."""
    if isinstance(views, str) and views == "all":
        return [f"kernel {j}" for j in range(count)]
    listed = list(views) if isinstance(views, list | tuple | np.ndarray) else []
    if not all(isinstance(x, str) for x in listed) or not len(listed) == len(set(listed)) == count:
        raise ValueError(
            f"With precomputed kernels, views must be a list of {count} different names, one for "
            f"each kernel, not {views!r}. To use a table too, see ltk_jax.kernels.Precomputed."
        )
    return list(map(str, listed))


def require_kernels(stack: np.ndarray, weight: np.ndarray) -> None:
    """Check each matrix in full, on the rows of some weight."""
    rows = np.resize(np.flatnonzero(weight), padding.round_size(len(stack)))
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


@dataclasses.dataclass(frozen=True)
class StackExpansion:
    """`weights` are (n,), or (k, n) where each target has its own. Each kernel is a view."""

    weights: np.ndarray
    support: np.ndarray
    coef: np.ndarray

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for j in np.flatnonzero(np.atleast_2d(self.weights).any(axis=0)).tolist():
            yield j, self.weights[..., j] * (X[:, self.support, j] @ self.coef)


def kernels(training: Training) -> Kernels:
    """The fit does not check them again."""
    stack, share = training.X, training.weight / training.weight.sum()
    grams = as_kernels(on_rows(stack, padding.row_cycle(len(stack))))
    return Kernels(
        times(grams, np.ones(stack.shape[2])),
        np.arange(stack.shape[2]),
        lambda: None,
        lambda result, support, coef: StackExpansion(result._kernel_weights, support, coef),
        size=float(np.mean(stack.diagonal() @ share - share @ np.tensordot(share, stack, 1))),
    )
