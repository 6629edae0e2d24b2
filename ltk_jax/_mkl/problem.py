"""The problem itself, with its objective and the lower bound that certifies it."""

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.bound import form_rounding
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._psd import psd_tolerance


@pytree
class Model:
    """f = sum_j weights_j K_j coef + intercept, with shapes (n,), (m, k) and (k,)."""

    weights: jax.Array
    coef: jax.Array
    intercept: jax.Array


@pytree
class Bound:
    """A lower bound, with the c and the multipliers of the region's rows that prove it."""

    value: jax.Array
    coef: jax.Array
    multipliers: jax.Array


@pytree
class Problem:
    """Minimise Q(K c + b) + gamma c'K c + the weights' cost, with K = sum_j lambda_j K_j.

    `images` always means every K_j c, (n, m, k), and kernel j's score is gamma c'K_j c.
    """

    kernels: KernelOperator
    risk: Risk
    gamma: jax.Array
    weight_set: WeightSet

    def scores(self, coef: jax.Array, images: jax.Array) -> jax.Array:
        return self.gamma * jnp.sum(images * coef, axis=(1, 2))

    def reveals_indefinite(
        self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array
    ) -> jax.Array:
        """Whether some score is more negative than rounding in its kernel can explain."""
        largest = self.gamma * jnp.sum(diagonals, axis=1) * jnp.sum(coef**2)
        return jnp.any(scores < -psd_tolerance(coef.dtype) * largest)

    def bound(
        self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array, multipliers: jax.Array
    ) -> Bound:
        """What a c that suits the loss proves, shrunk if need be, allowing for rounding."""
        scores += self.gamma * form_rounding(coef, diagonals)
        worst, share = self.weight_set.support(scores, multipliers, self.risk.null_value())
        coef = coef if share is None else jnp.sqrt(share) * coef
        dual = 2 * self.gamma * coef
        value = self.risk.dual_value(dual) - self.risk.dual_rounding(dual) - worst
        return Bound(value, coef, multipliers)
