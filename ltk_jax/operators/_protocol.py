"""How solvers reach kernels: combine them with weights, and apply them to a vector.

Vectors have a column per output, (m, k), and a batch of them is (q, m, k).
"""

from typing import Any, Protocol, runtime_checkable

import jax


class Whitener(Protocol):
    """A factor F with F'F = (diag(1 / h) + K)^-1, for each output's column of h."""

    def whiten(self, vectors: jax.Array) -> jax.Array:
        """F applied to a batch: (q, m, k) to (q, any length, k)."""

    def unwhiten(self, vectors: jax.Array) -> jax.Array:
        """F' applied to a batch."""


class Gram(Protocol):
    """One combination K of an operator's kernels."""

    def apply(self, coef: jax.Array) -> jax.Array:
        """K c."""

    def dense(self) -> jax.Array:
        """K as a matrix. Only the checks on a stored stack ask for it."""

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        """The factor for h >= 0, of shape (m, k) or (m, 1). It is NaN if K is indefinite.

        `jitter` is a relative increase of the diagonal, which covers rounding.
        """


@runtime_checkable
class KernelOperator(Protocol):
    """n positive semidefinite kernels on m rows, as a pytree."""

    @property
    def shape(self) -> tuple[int, int]:
        """(n, m)."""

    @property
    def dtype(self) -> Any:
        """The dtype to compute in."""

    def diagonals(self) -> jax.Array:
        """Every kernel's diagonal, (n, m)."""

    def combine(self, weights: jax.Array) -> Gram:
        """sum_j weights_j K_j, which need read only the nonzero weights. Not differentiable."""

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """Every K_j c, (n, m, k); zero outside the mask `live`. Differentiable without a mask."""
