"""Kernels that share a weight, as one kernel."""

import jax

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.gram import Gram
from ltk_jax.operators._protocol import DerivedKernels, KernelOperator


@pytree
class PooledKernels(DerivedKernels):
    """The `KernelOperator` whose kernels are sums of the `members` that share a weight.

    `index` holds one NumPy array, with each member's weight.
    """

    members: KernelOperator
    index: Frozen = static()

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.index.values[0].max()) + 1, self.members.shape[1]

    def spread(self, per_weight: jax.Array) -> jax.Array:
        """One value for each member."""
        return per_weight[self.index.values[0]]

    def _pool(self, per_member: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(per_member, self.index.values[0], self.shape[0])

    def diagonals(self) -> jax.Array:
        return self._pool(self.members.diagonals())

    def combine(self, weights: jax.Array) -> Gram:
        return self.members.combine(self.spread(weights))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return self._pool(self.members.apply(coef, None if live is None else self.spread(live)))
