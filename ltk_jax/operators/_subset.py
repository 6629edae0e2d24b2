"""A few of an operator's kernels, read where they lie."""

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import Gram
from ltk_jax.operators._protocol import DerivedKernels, KernelOperator


@pytree
class KernelSubset(DerivedKernels):
    """The `KernelOperator` of the `members` at distinct places `index`; zero where not `filled`."""

    members: KernelOperator
    index: jax.Array
    filled: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.members.shape[1]

    def spread(self, values: jax.Array, others: jax.Array | None = None) -> jax.Array:
        """One value for each member: `others`, or zero, for those that were not chosen."""
        others = jnp.zeros(self.members.shape[0], values.dtype) if others is None else others
        places = jnp.where(self.filled, self.index, len(others))
        return others.at[places].set(values, mode="drop")

    def diagonals(self) -> jax.Array:
        return jnp.where(self.filled[:, None], self.members.diagonals()[self.index], 0)

    def combine(self, weights: jax.Array) -> Gram:
        return self.members.combine(self.spread(weights))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        wanted = self.spread(self.filled if live is None else live)
        return self.members.apply(coef, wanted)[self.index]
