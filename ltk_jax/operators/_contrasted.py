"""The kernels T K T' of an operator, for the contrasts T between the rows of risk sets."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import DenseGram, Gram
from ltk_jax._duality.smooth import transposed
from ltk_jax._numerics.risk_sets import Contrasts
from ltk_jax.operators._columns import ColumnKernels
from ltk_jax.operators._low_rank import LowRankKernels
from ltk_jax.operators._pooled import PooledKernels
from ltk_jax.operators._protocol import DerivedKernels, KernelOperator
from ltk_jax.operators._standard import StandardKernels


def contrasted(kernels: KernelOperator, T: Any) -> KernelOperator:
    """Kernels that are held as features stay so. Any T but `Contrasts` is the identity."""
    if not isinstance(T, Contrasts):
        return kernels
    if isinstance(kernels, PooledKernels):
        return dataclasses.replace(kernels, members=contrasted(kernels.members, T))
    if isinstance(kernels, ColumnKernels):
        return dataclasses.replace(kernels, X=T.apply(kernels.X))
    if isinstance(kernels, StandardKernels) and isinstance(kernels.members, LowRankKernels):
        features = kernels.members.features
        columns = T.apply(jnp.where(kernels.kept, features.reshape(-1, features.shape[2]).T, 0))
        members = LowRankKernels(columns.T.reshape(features.shape))
        return dataclasses.replace(kernels, members=members)
    return ContrastedKernels(kernels, T)


@pytree
class ContrastedKernels(DerivedKernels):
    """The `KernelOperator` for `members` of any kind."""

    members: KernelOperator
    T: Contrasts

    def diagonals(self) -> jax.Array:
        """The members' own, which decide the rounding."""
        return self.members.diagonals()

    def combine(self, weights: jax.Array) -> Gram:
        gram, identity = self.members.combine(weights), jnp.eye(self.shape[1], dtype=self.dtype)
        matrix = gram.matrix if isinstance(gram, DenseGram) else gram.apply(identity)
        return DenseGram(self.T.apply(self.T.apply(matrix).T))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return jax.vmap(self.T.apply)(self.members.apply(transposed(self.T.apply, coef), live))
