"""A learned D, held by its leading eigenvectors: with many columns, all of it is a large matrix."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, divide, namespace
from ltk_jax._base.compiling import compiled
from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg


def _in_own_namespace(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An estimator's result is NumPy's, and keeps its precision."""
    traceable = compiled()(method)
    return functools.wraps(method)(lambda x: (traceable if namespace(x) is jnp else method)(x))


def oriented(rows: Any) -> Any:
    """The signs that make each row's largest entry positive, (..., k, 1)."""
    xp, rows = namespace(rows), constant(rows)
    return xp.sign(xp.take_along_axis(rows, xp.abs(rows).argmax(axis=-1)[..., None], axis=-1))


@pytree
class FeatureKernel:
    """D = floor I + axes' (core - floor I) axes. Leading axes are a batch.

    Attributes:
        axes: Eigenvectors as rows, (k, d), from the largest eigenvalue down.
        core: (k, k). It is diagonal, but where eigenvalues tie its derivatives are not.
    """

    axes: jax.Array
    core: jax.Array
    floor: jax.Array

    @classmethod
    def of(cls, values: Any, axes: Any, floor: Any) -> Self:
        return cls(axes, values[..., None] * np.eye(values.shape[-1], dtype=values.dtype), floor)

    @property
    def excess(self) -> jax.Array:
        """core - floor I."""
        identity = np.eye(self.core.shape[-1], dtype=self.core.dtype)
        return self.core - self.floor[..., None, None] * identity

    @_in_own_namespace
    def matrix(self) -> jax.Array:
        xp, part = namespace(self), self.axes.mT @ self.excess @ self.axes
        identity = xp.eye(part.shape[-1], dtype=part.dtype)
        return (part + part.mT) / 2 + self.floor[..., None, None] * identity

    def diagonal(self) -> jax.Array:
        return (self.excess @ self.axes * self.axes).sum(axis=-2) + self.floor[..., None]

    def _eigenpairs(self) -> tuple[jax.Array, jax.Array]:
        values = self.core.diagonal(0, -2, -1)
        if namespace(self) is np:
            return values, self.axes
        # Under `vmap`, JAX needs a value to be batched if its derivative is.
        identity = jnp.eye(values.shape[-1], dtype=values.dtype) + 0 * constant(self.core)
        values, turn = _known_eigenpairs(self.core, values, identity)
        return values, turn.mT @ self.axes

    def values(self) -> jax.Array:
        """Every eigenvalue, (d,)."""
        xp, values, d = namespace(self), self._eigenpairs()[0], self.axes.shape[-1]
        others = xp.broadcast_to(self.floor[..., None], (*values.shape[:-1], d - values.shape[-1]))
        return xp.concatenate([values, others], axis=-1)

    @_in_own_namespace
    def vectors(self) -> jax.Array:
        """Every eigenvector, as rows (d, d)."""
        xp, axes, (k, d) = namespace(self), self._eigenpairs()[1], self.axes.shape[-2:]
        if k == d:
            return axes
        whole = (linalg if xp is jnp else np.linalg).qr(constant(axes).mT, mode="complete")[0]
        others = whole.mT[..., k:, :]
        others -= others @ axes.mT @ axes  # so that they turn with the axes
        return xp.concatenate([axes, oriented(others) * others], axis=-2)

    def without_last_column(self) -> Self:
        """On the host, for a floor of zero; with a trace of 1 again."""
        roots = np.sqrt(np.diagonal(self.core))[:, None] * self.axes[:, :-1]
        _, lengths, axes = np.linalg.svd(roots, full_matrices=False)
        floor = np.asarray(0 if lengths.any() else 1 / axes.shape[1], lengths.dtype)
        values = lengths**2 / (lengths @ lengths or 1)
        return self.of(np.where(values > 1e-12, values, floor), oriented(axes) * axes, floor)


@pytree
class DiagonalKernel:
    """The same for D = diag(`weights`). Among equal weights, higher `scores` come first."""

    weights: jax.Array
    scores: jax.Array

    @_in_own_namespace
    def matrix(self) -> jax.Array:
        d, dtype = self.weights.shape[-1], self.weights.dtype
        return self.weights[..., None] * namespace(self).eye(d, dtype=dtype)

    def diagonal(self) -> jax.Array:
        return self.weights

    def _order(self) -> jax.Array:
        return namespace(self).lexsort(constant([-self.scores, -self.weights]))

    def values(self) -> jax.Array:
        return namespace(self).take_along_axis(self.weights, self._order(), axis=-1)

    @_in_own_namespace
    def vectors(self) -> jax.Array:
        columns = np.arange(self.weights.shape[-1], dtype=np.int32)
        return (self._order()[..., None] == columns).astype(self.weights.dtype)

    def without_last_column(self) -> Self:
        weights = self.weights[:-1] + (not self.weights[:-1].any())
        return type(self)(weights / weights.sum(), self.scores[:-1])


@jax.custom_jvp
def _known_eigenpairs(
    matrix: jax.Array, values: jax.Array, vectors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The known `values` and `vectors` of a symmetric matrix, with derivatives finite at ties."""
    return values, vectors


@_known_eigenpairs.defjvp
def _move_eigenpairs(primals: tuple, tangents: tuple) -> tuple:
    values, vectors = _known_eigenpairs(*primals)
    change = jnp.matmul(vectors.mT, tangents[0], precision="highest")
    change = jnp.matmul(change, vectors, precision="highest")
    row, column = values[..., None, :], values[..., None]
    distinct = jnp.abs(row - column) > jnp.finfo(values.dtype).eps ** 0.5 * (row + column)
    turn = divide(change, jnp.where(distinct, row - column, 0))
    moved = change.diagonal(0, -2, -1), jnp.matmul(vectors, turn, precision="highest")
    return (values, vectors), moved
