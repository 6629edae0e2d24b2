"""The lower bound that certifies every fit, and its allowances for rounding."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import root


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
