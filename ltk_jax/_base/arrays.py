"""Operations on arrays that stay finite, and within memory, where the plain ones would not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def after(earlier: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, but not until `earlier` has been computed.

    In jaxlib 0.10 a batched LAPACK call holds a CPU thread while it waits for the others, so on two
    cores two such calls at once never return. XLA drops barriers, but keeps a product with zero.
    """
    return value + 0 * jnp.nan_to_num(jax.lax.stop_gradient(earlier).ravel()[0])


def map_rows(
    function: Callable[[jax.Array], jax.Array], rows: jax.Array, tile: int, axis: int
) -> jax.Array:
    """`function(rows)`, `tile` rows at a time. They lie along `axis` of its result.

    The last tile overlaps the one before, so one program serves all, and nothing is concatenated.
    Reverse mode recomputes each tile.
    """
    if len(rows) <= tile:
        return function(rows)
    function = jax.checkpoint(function, prevent_cse=False)
    part = jax.eval_shape(function, rows[:tile])
    shape = (*part.shape[:axis], len(rows), *part.shape[axis + 1 :])

    def fill(turn: jax.Array, whole: jax.Array) -> jax.Array:
        values = function(jax.lax.dynamic_slice_in_dim(rows, turn * tile, tile))
        return jax.lax.dynamic_update_slice_in_dim(whole, values, turn * tile, axis)

    return jax.lax.fori_loop(0, -(-len(rows) // tile), fill, jnp.zeros(shape, part.dtype))


def divide(numerator: Any, denominator: Any) -> jax.Array:
    """A quotient that is 0, with finite derivatives, where the denominator is 0."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def root(square: jax.Array) -> jax.Array:
    """A square root that is 0, with finite derivatives, at and below 0. NaN stays NaN."""
    vanishes = square <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, square)))


def listed(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices at which `mask` holds, in order and then padded, and their number."""
    return lax.top_k(mask.astype(jnp.float32), len(mask))[1], jnp.sum(mask)


def p_norm(values: jax.Array, p: Any) -> jax.Array:
    """The p-norm of non-negative values, free of overflow for any p."""
    largest = jnp.max(values)
    return largest * jnp.sum(divide(values, largest) ** p) ** (1 / p)
