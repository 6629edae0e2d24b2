"""The problem itself, with its objective and the lower bound that certifies it."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._core.operator import KernelOperator
from ltk_jax._core.weight_set import WeightSet
from ltk_jax._jax import pytree, root
from ltk_jax._risk import Risk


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


def psd_tolerance(dtype: Any) -> float:
    """How far below zero an eigenvalue may be, as a share of the trace.

    It is wide enough for a kernel that was computed in float32 and then widened.
    """
    return max(1e-7, 100 * float(jnp.finfo(dtype).eps))


def is_indefinite(gram: jax.Array) -> jax.Array:
    """Whether a symmetric matrix has an eigenvalue below what `psd_tolerance` allows."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    shifted = gram / jnp.abs(jnp.trace(gram)) + psd_tolerance(gram.dtype) * identity
    last = jax.lax.linalg.cholesky(shifted.T, symmetrize_input=False)[-1, -1]
    return jnp.isnan(last) & jnp.any(gram != 0)


def image_rounding(coef: jax.Array, diagonal: jax.Array) -> jax.Array:
    """An allowance for the rounding in each entry of K c, in the manner of `form_rounding`."""
    return 2 * jnp.finfo(coef.dtype).eps * root(diagonal)[:, None] * root(diagonal @ coef**2)


def form_rounding(coef: jax.Array, diagonals: jax.Array) -> jax.Array:
    """An allowance for the rounding in c'K c, for each kernel whose diagonal is given.

    With v = |c| sqrt(diag K), the terms of the form are at most v_i v_l. Their errors would come
    to eps ||v||_2^2 if independent and eps ||v||_1^2 if aligned; this is twice the geometric mean.
    """
    first, second = root(diagonals) @ jnp.abs(coef), root(diagonals @ coef**2)
    return 2 * jnp.finfo(coef.dtype).eps * jnp.sum(first * second, axis=-1)
