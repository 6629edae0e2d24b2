"""A rank-one kernel for each column of a table."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import CholeskyWhitener, Gram, Whitener
from ltk_jax._numerics import linalg


@pytree
class LowRankWhitener:
    """For K = R R' with R tall: F v is the least-squares residual of [sqrt(h) v; 0].

    `decomposition` is an orthonormal basis of [sqrt(h) R; I] for each column of h.
    """

    scale: jax.Array
    decomposition: jax.Array

    @classmethod
    def of(cls, root: jax.Array, h: jax.Array) -> "LowRankWhitener":
        scale, rank = jnp.sqrt(h), root.shape[1]
        identity = jnp.broadcast_to(jnp.eye(rank, dtype=h.dtype), (h.shape[1], rank, rank))
        stacked = jnp.concatenate([scale.T[:, :, None] * root, identity], axis=1)
        return cls(scale, linalg.qr(stacked)[0])

    def _residual(self, vectors: jax.Array) -> jax.Array:
        q, length, k = vectors.shape
        rows = vectors.transpose(2, 0, 1).reshape(len(self.decomposition), -1, length)
        rows -= (rows @ self.decomposition) @ self.decomposition.mT
        return rows.reshape(k, q, length).transpose(1, 2, 0)

    def whiten(self, vectors: jax.Array) -> jax.Array:
        rank = self.decomposition.shape[2]
        return self._residual(jnp.pad(self.scale * vectors, ((0, 0), (0, rank), (0, 0))))

    def unwhiten(self, vectors: jax.Array) -> jax.Array:
        return self.scale * self._residual(vectors)[:, : len(self.scale)]


@pytree
class FactoredGram:
    """The `Gram` R R', held as R."""

    root: jax.Array

    def apply(self, coef: jax.Array) -> jax.Array:
        return self.root @ (coef.T @ self.root).T

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        if self.root.shape[1] < len(self.root):
            return LowRankWhitener.of(self.root, h)
        return CholeskyWhitener.of(self.root @ self.root.T, h, jitter)


@pytree
class ColumnKernels:
    """The `KernelOperator` with K_j = x_j x_j' for each column of X, (m, d).

    A model on it has the linear coefficients beta_j = lambda_j x_j'c.
    """

    X: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[1], self.X.shape[0]

    @property
    def dtype(self) -> Any:
        return self.X.dtype

    def diagonals(self) -> jax.Array:
        return self.X.T**2

    def combine(self, weights: jax.Array) -> Gram:
        return FactoredGram(self.X * jnp.sqrt(weights))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        products = (coef.T @ self.X).T
        products = products if live is None else jnp.where(live[:, None], products, 0)
        return self.X.T[:, :, None] * products[:, None, :]
