"""Which weights move. Time goes into reading kernels, so those on their way out are left unread."""

import dataclasses

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.pairs import Pairs, Point

_NEGLIGIBLE = 0.01  # the share of the mass below which a weight may leave
_NEAR = 0.1  # how far below the level a score may be, as a share of it, for its weight to join
_ENTRY = 0.3  # the newcomers' products, as a share of the gap
_REGION_BOOST = 10  # a region's rows need more room, since they may start violated


def admit(
    pairs: Pairs, point: Point, free: jax.Array, scores: jax.Array, gap: jax.Array
) -> tuple[Point, jax.Array]:
    """Free the weights that are positive or ought to be, given every kernel's score.

    Returns the point, with a well-centred pair for each newcomer, and the new mask.
    """
    weight_set, x, begun = pairs.problem.weight_set, point.slack[pairs.x], jnp.any(free)
    gains = weight_set.padded(scores - weight_set.price)
    value = jnp.abs(x @ gains)
    now_free = jnp.ones_like(free)
    if weight_set.is_sparse:
        level = jnp.where(begun, point.multiplier[-1], value)
        level = level if weight_set.has_ball else weight_set.price
        mass = 1 if weight_set.has_ball else jnp.maximum(jnp.sum(x), gap / level)
        joins = (x == 0) & (scores > level - jnp.minimum(gap / mass, _NEAR * level))
        now_free = (x > 0) | joins
    elif weight_set.region is not None:
        gap = _REGION_BOOST * jnp.maximum(gap, value + jnp.abs(weight_set.cost(x)))

    count = jnp.sum(now_free, dtype=x.dtype) + weight_set.n_inequalities
    mu = _ENTRY * gap / count
    if weight_set.is_sparse:
        seed = mass * jnp.minimum(jnp.sqrt(mu / level / mass / count), 1 / count)
        x = jnp.where(jnp.any(joins), weight_set.normalised(jnp.where(joins, seed, x)), x)

    nu, slacks = value + gap, weight_set.slacks(x)
    if weight_set.region is not None:
        sizes = weight_set.region.absolute().apply(x)
        slacks = jnp.maximum(slacks, 0.5 * jnp.where(sizes > 0, sizes, jnp.mean(x)))
    wanted = nu * weight_set.normal(x) * weight_set.has_ball - gains
    fresh = pairs.join(0, now_free & ~free, ~begun, ~begun) > 0
    slack = pairs.join(0, x, slacks, mu / nu)
    multiplier = pairs.join(0, jnp.maximum(divide(mu, x), wanted), mu / slacks, nu)
    point = dataclasses.replace(
        point,
        slack=jnp.where(fresh, slack, point.slack),
        multiplier=jnp.where(fresh, multiplier, point.multiplier),
    )
    return pairs.with_x(point, x), now_free


def dismiss(
    pairs: Pairs, point: Point, trend: jax.Array, eligible: jax.Array
) -> tuple[Point, jax.Array]:
    """Zero the `eligible` weights that are tiny, falling and unwanted. Also returns their mask."""
    weight_set, x = pairs.problem.weight_set, point.slack[pairs.x]
    level = point.multiplier[-1] if weight_set.has_ball else weight_set.price
    unwanted = point.multiplier[pairs.x] / level
    leaves = eligible & (trend[pairs.x] < 0) & (x < jnp.max(x))
    leaves &= x < _NEGLIGIBLE * jnp.minimum(unwanted, 1) * jnp.sum(x)
    kept = jnp.where(leaves, 0, x)
    return pairs.with_x(point, kept * (jnp.sum(x) / jnp.sum(kept))), leaves
