"""One kernel matrix as the rows' equations need it: a product, and a factor.

Vectors have a column per output, (m, k), and a batch of them is (q, m, k).
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg
from ltk_jax._ridge.forms import shifted


class Whitener(Protocol):
    """A factor F with F'F = (diag(1 / h) + K)^-1, for each output's column of h."""

    @property
    def decomposition(self) -> jax.Array:
        """The one field that takes a factorisation."""

    def whiten(self, vectors: jax.Array) -> jax.Array:
        """F applied to a batch: (q, m, k) to (q, any length, k)."""

    def unwhiten(self, vectors: jax.Array) -> jax.Array:
        """F' applied to a batch."""


class Gram(Protocol):
    """One combination K of an operator's kernels."""

    def apply(self, coef: jax.Array) -> jax.Array:
        """K c."""

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        """The factor for h >= 0, of shape (m, k) or (m, 1). It is NaN if K is indefinite.

        `jitter` is a relative increase of the diagonal, which covers rounding.
        """


class MixedGram(NamedTuple):
    """A `Gram` whose products are more exact than the matrix that it factors."""

    apply: Callable[..., jax.Array]
    whitener: Callable[..., Whitener]


@pytree
class CholeskyWhitener:
    """F = L^-1 diag(sqrt h), where L L' = I + diag(sqrt h) K diag(sqrt h).

    This form allows h = 0. Outputs share one factor when h has a single column. That one has
    no leading axis, with which XLA would copy it for every solve.
    """

    scale: jax.Array
    decomposition: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array, h: jax.Array, jitter: jax.Array) -> "CholeskyWhitener":
        scale = jnp.sqrt(h)
        each = scale.T if h.shape[1] > 1 else scale[:, 0]
        # LAPACK reads by columns, so the transpose is the one that needs no copy.
        return cls(scale, linalg.cholesky(shifted(matrix, each, jitter).mT))

    def _solve(self, vectors: jax.Array, trans: int) -> jax.Array:
        q, m, k = vectors.shape
        columns = vectors.transpose(2, 0, 1).reshape(*self.decomposition.shape[:-2], -1, m).mT
        solved = linalg.solve_triangular(self.decomposition, columns, trans=trans)
        return solved.mT.reshape(k, q, m).transpose(1, 2, 0)

    def whiten(self, vectors: jax.Array) -> jax.Array:
        return self._solve(self.scale * vectors, 0)

    def unwhiten(self, vectors: jax.Array) -> jax.Array:
        return self.scale * self._solve(vectors, 1)


@pytree
class DenseGram:
    """A `Gram` held as its matrix."""

    matrix: jax.Array

    def apply(self, coef: jax.Array) -> jax.Array:
        return product(self.matrix, coef)

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        return CholeskyWhitener.of(self.matrix, h, jitter)
