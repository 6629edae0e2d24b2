"""A product that keeps its digits when its terms cancel, with no wider dtype."""

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import power_of_two


def remaining_error(like: jax.Array) -> float:
    """The share of a plain product's rounding that `compensated_product` still has."""
    return float(jnp.finfo(like.dtype).eps) ** 0.5


def compensated_product(matrix: jax.Array, vectors: jax.Array) -> jax.Array:
    """`matrix @ vectors`, but for the result's own rounding and the `remaining_error`.

    The leading halves of two numbers multiply exactly, and multiples of one power of two add
    exactly. So no step depends on the order of a sum, or on whether the compiler fuses it.
    """
    precision = jnp.finfo(matrix.dtype)

    def leading(x: jax.Array) -> jax.Array:
        return lax.reduce_precision(x, precision.nexp, (precision.nmant - 1) // 2)

    def column(vector: jax.Array) -> jax.Array:
        left, right = leading(matrix), leading(vector)
        exact, rest = left * right, left * (vector - right) + (matrix - left) * vector
        size = power_of_two(jnp.sum(jnp.abs(exact), axis=1, keepdims=True))
        grid = jnp.maximum(2 * precision.eps * size, precision.tiny)
        whole = jnp.round(exact / grid) * grid
        return jnp.sum(whole, axis=1) + jnp.sum((exact - whole) + rest, axis=1)

    return lax.map(column, vectors.T).T
