"""A stack's problem with compensated products, for a float32 fit that has stalled without them.

At a small gamma c is large, and K c cancels. Its rounding then misleads the solver, and the
allowance for it fills the gap. With exact residuals the same factors refine c to its last digit.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.bound import factored_rounding, form_rounding
from ltk_jax._duality.gram import Gram, MixedGram
from ltk_jax._mkl.problem import MKLProblem, Model
from ltk_jax._numerics.compensated import compensated_product, remaining_error
from ltk_jax.operators._stored import StoredKernels

# The share of a plain product's allowance by which K c moves when c itself is rounded.
_GRAIN = 1 / 16


@pytree
class CompensatedKernels(StoredKernels):
    """A stack whose every K_j c is a `compensated_product`."""

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        def image(gram: jax.Array, is_live: jax.Array) -> jax.Array:
            return lax.cond(is_live, compensated_product, lambda _, c: 0 * c, gram, coef)

        live = jnp.ones(self.shape[0], bool) if live is None else live
        return lax.map(lambda pair: image(*pair), (self.grams, live))


@pytree
class CompensatedProblem(MKLProblem):
    """For `kernels` that are made from `CompensatedKernels`."""

    def combine(self, weights: jax.Array) -> Gram:
        def apply(coef: jax.Array) -> jax.Array:
            return jnp.tensordot(weights, self.kernels.apply(coef, weights != 0), 1)

        return MixedGram(apply, super().combine(weights).whitener)

    def rounded_up(self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array) -> jax.Array:
        rounding = remaining_error(coef) * form_rounding(coef, diagonals)
        rounding += factored_rounding(coef, diagonals, scores / self.gamma)
        return scores + self.gamma * rounding

    def image_rounding(self, model: Model, fitted: jax.Array, diagonals: jax.Array) -> jax.Array:
        own = jnp.finfo(fitted.dtype).eps * jnp.abs(fitted)
        return own + _GRAIN * super().image_rounding(model, fitted, diagonals)
