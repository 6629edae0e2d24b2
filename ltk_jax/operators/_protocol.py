"""How solvers reach kernels: combine them with weights, and apply them to a vector.

Vectors have a column per output, (m, k), and a batch of them is (q, m, k).
"""

from typing import Any, Protocol, runtime_checkable

import jax

from ltk_jax._duality.gram import Gram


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


class DerivedKernels:
    """For an operator that is made from the kernels of its `members`; by default as many."""

    members: KernelOperator

    @property
    def shape(self) -> tuple[int, int]:
        return self.members.shape

    @property
    def dtype(self) -> Any:
        return self.members.dtype
