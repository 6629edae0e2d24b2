"""A few of an operator's kernels, read where they lie."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import Gram
from ltk_jax.operators._protocol import KernelOperator


@pytree
class KernelSubset:
    """The `KernelOperator` of the `members` at distinct places `index`; zero where not `filled`."""

    members: KernelOperator
    index: jax.Array
    filled: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.members.shape[1]

    @property
    def dtype(self) -> Any:
        return self.members.dtype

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
        return self.members.apply(coef, self.spread(self.filled if live is None else live))[
            self.index
        ]
