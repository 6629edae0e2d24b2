"""A problem with compensated products, for a float32 fit that has stalled without them.

At a small gamma c is large, and K c cancels. Its rounding then misleads the solver, and the
allowance for it fills the gap. With exact residuals the same factors refine c to its last digit.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.bound import factored_rounding, form_rounding
from ltk_jax._duality.gram import Gram, MixedGram
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.problem import MKLProblem, Model
from ltk_jax._numerics.compensated import compensated_product, remaining_error
from ltk_jax.operators._low_rank import LowRankKernels
from ltk_jax.operators._protocol import DerivedKernels, KernelOperator
from ltk_jax.operators._stored import StoredKernels
from ltk_jax.operators._tiled import TiledKernels

# The share of a plain product's allowance by which K c moves when c itself is rounded; and when
# K's entries are too, as they are if they are computed.
_GRAIN, _COMPUTED_GRAIN = 1 / 16, 1 / 8


def suits(kernels: KernelOperator, risk: Risk) -> bool:
    """Without a stack, only a kink makes the rounding of K c the larger part of the gap."""
    is_known = isinstance(kernels, LowRankKernels | TiledKernels)
    return isinstance(kernels, StoredKernels) or (is_known and risk.has_kinks)


@pytree
class CompensatedKernels(DerivedKernels):
    """An operator's kernels, with every K_j c made of `compensated_product`s."""

    members: KernelOperator

    def diagonals(self) -> jax.Array:
        return self.members.diagonals()

    def combine(self, weights: jax.Array) -> Gram:
        return self.members.combine(weights)

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        members: Any = self.members
        each = jnp.arange(self.shape[0])

        def image(j: jax.Array) -> jax.Array:
            if isinstance(members, LowRankKernels):
                features = members.features[j]
                return compensated_product(features.T, compensated_product(features, coef))
            if isinstance(members, StoredKernels):
                return compensated_product(members.grams[j], coef)
            return compensated_product(members.combine((each == j).astype(self.dtype)).matrix, coef)

        live = each >= 0 if live is None else live
        return lax.map(lambda j: lax.cond(live[j], image, lambda _: 0 * coef, j), each)


@pytree
class CompensatedProblem(MKLProblem):
    """For `kernels` that are made from `CompensatedKernels`, whose entries may be `computed`."""

    computed: bool = static()

    def combine(self, weights: jax.Array) -> Gram:
        def apply(coef: jax.Array) -> jax.Array:
            return jnp.tensordot(weights, self.kernels.apply(coef, weights != 0), 1)

        return MixedGram(apply, super().combine(weights).whitener)

    def rounded_up(self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array) -> jax.Array:
        if self.computed:
            return super().rounded_up(coef, scores, diagonals)
        rounding = remaining_error(coef) * form_rounding(coef, diagonals)
        rounding += factored_rounding(coef, diagonals, scores / self.gamma)
        return scores + self.gamma * rounding

    def image_rounding(self, model: Model, fitted: jax.Array, diagonals: jax.Array) -> jax.Array:
        own = jnp.finfo(fitted.dtype).eps * jnp.abs(fitted)
        grain = _COMPUTED_GRAIN if self.computed else _GRAIN
        return own + grain * super().image_rounding(model, fitted, diagonals)
