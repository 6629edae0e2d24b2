"""An expression on any number of rows in NumPy, by few and small programs.

Its transforms take a row at a time, so they run on the host, and once for rows that are kept. What
is left are the kernels inside them, whose programs know neither the table's columns nor its width.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.compiling import compiled
from ltk_jax.kernels._algebra import Scaled, Sum
from ltk_jax.kernels._kernel import Kernel
from ltk_jax.kernels._kinds import Linear
from ltk_jax.kernels._measures import RowPairs
from ltk_jax.kernels._transforms import Transform, with_positions_as_leaves


class Piece(NamedTuple):
    """A term: `factor` times `core`, on the transformed rows `pairs`."""

    factor: Any
    core: Kernel
    pairs: RowPairs

    @property
    def is_linear(self) -> bool:
        return isinstance(self.core, Linear)

    @property
    def columns(self) -> np.ndarray:
        return self.pairs.scaled(self.pairs.X)  # type: ignore[return-value]

    def rows(self) -> tuple[Any, Any]:
        """As a program takes them, with any scale that is yet to be applied."""
        if self.core._measure is None:
            return self.pairs.X, self.pairs.scale
        return padding.with_zero_columns(self.columns), None


def _split(kernel: Kernel, pairs: RowPairs, factor: Any) -> Iterator[Piece]:
    if isinstance(kernel, Sum):
        for term in kernel.kernels:
            yield from _split(term, pairs, factor)
    elif isinstance(kernel, Scaled):
        yield from _split(kernel.kernel, pairs, factor * float(kernel.variance))
    elif isinstance(kernel, Transform):
        yield from _split(kernel.kernel, kernel._pairs(pairs), factor)
    else:
        yield Piece(factor, kernel, pairs)


def pieces(kernel: Kernel, X: Any) -> list[Piece]:
    """The terms of a kernel that is cast and resolved, on the rows X."""
    return list(_split(kernel, RowPairs(X, None), 1.0))


def features(kernel: Kernel, X: np.ndarray) -> np.ndarray:
    """For a sum of linear kernels: F, (m, r), such that its Gram matrix is F F'."""
    return np.hstack([piece.factor**0.5 * piece.columns for piece in pieces(kernel, X)])


def as_linear(term: Kernel) -> Kernel:
    """The linear kernel on the columns that a term's innermost kernel reads, with no factor."""
    if isinstance(term, Scaled):
        return as_linear(term.kernel)
    return term._map_children(as_linear) if term._children() else Linear()


@compiled(measures_pairs=True)
def _evaluate(core: Kernel, X: Any, scale: Any, Z: Any, coef: Any, total: Any) -> jax.Array:
    """`total` plus: the Gram matrix, or with no Z its diagonal, times `coef`."""
    return total + jnp.dot(core._gram(RowPairs(X, Z, scale, roughly=True)), coef)


def against(kernel: Kernel, Z: np.ndarray, coef: Any = None) -> Callable[[np.ndarray], Any]:
    """From a batch of rows to their Gram matrix with Z, or to its product with `coef`.

    The result may still be on its way from the device.
    """
    linear, others, sent = {}, {}, dict[Any, Any]()
    shape = (len(Z),) if coef is None else coef.shape[1:]
    for j, piece in enumerate(pieces(kernel, Z)):
        if piece.is_linear:
            linear[j] = piece.factor * (piece.columns.T if coef is None else piece.columns.T @ coef)
            continue
        # Terms on the same rows share them.
        if (key := (id(piece.pairs), piece.core._measure is None)) not in sent:
            sent[key] = piece.pairs, jax.device_put(piece.rows()[0])
        own = np.float64(piece.factor) if coef is None else piece.factor * coef
        core, own = jax.device_put((with_positions_as_leaves(piece.core), own))
        others[j] = core, sent[key][1], own

    def of_batch(X: np.ndarray) -> Any:
        found = pieces(kernel, X)
        total: Any = np.zeros((len(X), *shape))
        for j, right in linear.items():
            total += found[j].columns @ right
        for j, (core, rows, own) in others.items():
            total = _evaluate(core, *found[j].rows(), rows, own, total)
        return total

    return of_batch


def diagonal(kernel: Kernel, X: np.ndarray) -> Any:
    """For a batch of rows."""

    def add(total: Any, piece: Piece) -> Any:
        if piece.is_linear:
            return np.asarray(total) + piece.factor * np.sum(piece.columns**2, axis=1)
        core = with_positions_as_leaves(piece.core)
        return _evaluate(core, *piece.rows(), None, np.float64(piece.factor), total)

    return functools.reduce(add, pieces(kernel, X), np.zeros(len(X)))


def gram(kernel: Kernel, X: np.ndarray) -> np.ndarray:
    """(m, m)."""
    return padding.in_batches(against(kernel, X), X)
