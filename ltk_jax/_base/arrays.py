"""Operations on arrays that stay finite, and within memory, where the plain ones would not."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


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


def finite(tree: T) -> T:
    """With zeros for NaN and infinity."""
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), tree)


def listed(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices at which `mask` holds, in order and then padded, and their number."""
    return lax.top_k(mask.astype(jnp.float32), len(mask))[1], jnp.sum(mask)


def inverse_permutation(order: Any) -> Any:
    """Each index's place in `order`, in either namespace."""
    if isinstance(order, jax.Array):
        return order.at[order].set(jnp.arange(len(order), dtype=order.dtype))
    (place := np.empty_like(order))[order] = np.arange(len(order))
    return place


def p_norm(values: jax.Array, p: Any) -> jax.Array:
    """The p-norm of non-negative values, free of overflow for any p."""
    largest = jnp.max(values)
    return largest * jnp.sum(divide(values, largest) ** p) ** (1 / p)


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is JAX's, and otherwise NumPy, which compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def constant(tree: T) -> T:
    """`stop_gradient`, which leaves NumPy's arrays as they are."""
    return jax.tree.map(
        lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree
    )


def shares_of(weight: Any) -> Any:
    """Weights over their sum, or zeros if all are zero. A constant."""
    xp, weight = namespace(weight), constant(weight)
    return weight / xp.where(xp.any(weight > 0), xp.sum(weight), 1)


def power_of_two(size: Any) -> jax.Array:
    """The largest at or below `size`, or 1 if that is 0, negative or not finite. A constant."""
    xp, size, precision = namespace(size), constant(size), np.finfo(size.dtype)
    size = xp.where((size >= precision.tiny) & (size <= precision.max), size, 1)
    bits = size.view(f"int{precision.bits}")
    return ((bits >> precision.nmant) << precision.nmant).astype(bits.dtype).view(size.dtype)


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


@jax.custom_jvp
def nan_if(refused: jax.Array, outputs: T, inputs: Any) -> T:
    """`outputs`; or if `refused`, NaN for every float in them and every derivative in `inputs`."""
    return jax.tree.map(lambda x: jnp.where(refused, jnp.nan, x) if _is_float(x) else x, outputs)


def _nan_if_jvp(primals: Any, tangents: Any) -> Any:
    moving = [t for t in jax.tree.leaves(tangents[2]) if not isinstance(t, SymbolicZero)]
    spoiled = sum(jnp.sum(t * jnp.where(primals[0], jnp.nan, 0)) for t in moving if _is_float(t))

    def spoil(output: jax.Array, tangent: Any) -> Any:
        if not _is_float(output):
            return np.zeros(output.shape, jax.dtypes.float0)
        tangent = jnp.zeros_like(output) if isinstance(tangent, SymbolicZero) else tangent
        return tangent + jnp.asarray(spoiled, output.dtype)

    return nan_if(*primals), jax.tree.map(spoil, primals[1], tangents[1])


nan_if.defjvp(_nan_if_jvp, symbolic_zeros=True)
