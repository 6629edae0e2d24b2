"""Any operator's kernels at unit size, and without the fill values in rows of no weight."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import power_of_two
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import DenseGram, Gram
from ltk_jax._duality.units import FILL_RATIO
from ltk_jax.operators._low_rank import LowRankKernels
from ltk_jax.operators._protocol import DerivedKernels, KernelOperator


@pytree
class StandardKernels(DerivedKernels):
    """The `KernelOperator` of `members` / `unit`^2, with zeros outside the rows `kept`, (m, 1)."""

    members: KernelOperator
    unit: jax.Array
    kept: jax.Array
    counted_diagonals: jax.Array

    @classmethod
    def of(cls, kernels: KernelOperator, row_weights: jax.Array, idle: Any) -> "StandardKernels":
        """Kernels that are all zero have no size, and take the unit `idle`."""
        diagonals, counted = lax.stop_gradient(kernels.diagonals()), row_weights[:, 0] > 0
        sizes = jnp.sqrt(jnp.max(jnp.abs(diagonals), axis=0))
        largest = jnp.max(sizes, where=counted, initial=0)
        unit = power_of_two(jnp.where(largest > 0, largest, idle))
        kept = ~(sizes / FILL_RATIO > largest)
        return cls(kernels, unit, kept[:, None], jnp.where(counted, diagonals, 0) / unit / unit)

    @property
    def is_factored(self) -> bool:
        """Whether every product with a kernel goes through its features."""
        members = self.members
        return isinstance(members, LowRankKernels) and members._has_few_features

    def diagonals(self) -> jax.Array:
        return self.counted_diagonals

    def combine(self, weights: jax.Array) -> Gram:
        gram = self.members.combine(weights / self.unit / self.unit)
        if isinstance(gram, DenseGram):
            return DenseGram(jnp.where(self.kept & self.kept.T, gram.matrix, 0))
        return gram.on_rows(self.kept)  # type: ignore[attr-defined]

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        images = self.members.apply(jnp.where(self.kept, coef / self.unit, 0), live)
        return jnp.where(self.kept, images / self.unit, 0)
