"""The small problem of a Newton step on the weights, which reads no kernel."""

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._mkl import working_set
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax._mkl.weight_system import WeightSystem

_MOST_STEPS = 40  # enough to gain sixteen digits


def secular_scores(scores: jax.Array, level: jax.Array) -> jax.Array:
    """The scores for which a step on the simplex is Newton's on 1 / sqrt(score).

    A score falls like 1 / (a + its weight)^2, as in a trust region's secular equation. Newton's
    method on the score itself would raise a small weight by only a half in each step.
    """
    ratio = jnp.sqrt(jnp.maximum(divide(scores, level), 1))
    return level + (scores - level) * 2 * ratio**2 / (1 + ratio)


def minimise(
    weight_set: WeightSet,
    system: WeightSystem,
    weights: jax.Array,
    scores: jax.Array,
    gap: jax.Array,
    wanted: jax.Array,
    needed: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Minimise d'H d / 2 - scores'd over x = weights + d on the ball, to a gap of about `wanted`.

    Returns x, and the multipliers z of x >= 0. It follows the central path x z = mu.
    """
    free, level = system.free, weights @ scores
    count = jnp.sum(free, dtype=gap.dtype)
    # Each weight starts where it would be on the path if the others stayed still.
    mu, nu = jnp.maximum(working_set.ENTRY * gap, 10 * wanted) / count, level + gap
    curvature = system.diagonal + level
    pull = curvature * weights + scores - nu * weight_set.normal(weights)
    larger = (jnp.sqrt(pull**2 + 4 * curvature * mu) + jnp.abs(pull)) / 2
    x = weight_set.normalised(free * jnp.where(pull > 0, larger / curvature, mu / larger))
    Point = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]

    def step(point: Point) -> Point:
        x, z, nu, length, residual, turn = point
        mu = jnp.maximum(jnp.clip(1 - length, 0.02, 0.5) * (x @ z), wanted) / count
        normal, barrier = weight_set.normal(x), divide(mu, x)
        gradient = scores - system.apply(x - weights) + barrier
        diagonal = divide(z + weight_set.bend(x, nu, gradient), x)
        sides = jnp.stack([gradient - nu * normal, normal], axis=1)
        direct, border = system.inverse(diagonal, x[:0])(sides).T
        dnu = (normal @ direct - weight_set.room(x)) / (normal @ border)
        dx = direct - dnu * border
        dz = barrier - z - divide(z * dx, x)
        fall = jnp.max(jnp.maximum(divide(-dx, x), divide(-dz, z)))
        length = 1 / jnp.maximum(fall / 0.99, 1)
        moved = x + length * dx, z + length * dz, nu + length * dnu
        return *moved, length, residual * (1 - length), turn + 1

    def goes_on(point: Point) -> jax.Array:
        x, z, _, _, residual, turn = point
        return ((x @ z > 2 * wanted) | (residual > 0.03)) & (turn < _MOST_STEPS) & needed

    start = x, divide(mu, x), nu, jnp.full_like(nu, 0.9), jnp.ones_like(nu), jnp.int32(0)
    x, z, *_ = lax.while_loop(goes_on, step, start)
    # With every score at zero, any weights will do.
    return jnp.where(jnp.isfinite(x @ z), x, weights), z
