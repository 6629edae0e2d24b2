"""Where the interior-point method starts, and how kernels enter its working set."""

import dataclasses

import jax
import jax.numpy as jnp

from ltk_jax._core.newton import Pairs, Point
from ltk_jax._core.operator import Gram
from ltk_jax._core.problem import Problem
from ltk_jax._jax import divide, pytree

import os


def K(name, default):
    return float(os.environ.get(name, default))


# The share of a cold start that is mixed into a warm one, to take it off the boundary.
_RETREAT = K("RETREAT", 0.01)


@pytree
class Model:
    """f = sum_j weights_j K_j coef + intercept, with shapes (n,), (m, k) and (k,)."""

    weights: jax.Array
    coef: jax.Array
    intercept: jax.Array


def starting_weights(problem: Problem, warm: Model | None) -> jax.Array:
    weight_set = problem.weight_set
    centre = weight_set.feasible(jnp.ones(weight_set.n, problem.gamma.dtype))
    if warm is None:
        return centre
    weights = weight_set.feasible(warm.weights)
    return (
        weights
        if weight_set.is_simplex
        else weight_set.feasible(jnp.maximum(weights, 1e-3 * _RETREAT * centre))
    )


def starting_point(pairs: Pairs, weights: jax.Array, gram: Gram, warm: Model | None) -> Point:
    """A point inside the pieces' bounds. The weights' pairs get their values from `admit`."""
    risk, gamma = pairs.problem.risk, pairs.problem.gamma
    sign, gain, lower, upper = risk.pieces
    counted = jnp.broadcast_to(risk.weight, gain.shape)

    def mean(values: jax.Array) -> jax.Array:
        return divide(jnp.sum(counted * values), jnp.sum(counted))

    intercept = jnp.zeros_like(risk.y[0])
    if risk.fit_intercept and not risk.loss._classifies:
        intercept = divide(jnp.sum(risk.weight * risk.y, axis=0), jnp.sum(risk.weight))

    t = jnp.zeros_like(gain)
    if lower is not None:
        t += 1.0 if upper is None else (lower + upper) / 2
    if risk.loss._classifies:
        t = jnp.maximum(risk.split(risk.feasible(risk.join(t))), _RETREAT * t)
    if warm is not None:
        old = risk.split(2 * gamma * warm.coef)
        size = divide(mean(jnp.abs(old)), mean(t))
        t *= jnp.where(size > 0, jnp.minimum(size, 1), 1)
        t, intercept = old + _RETREAT * (t - old), warm.intercept * risk.fit_intercept

    slack = pairs.sides * (t - pairs.bounds)
    slope, _ = risk.loss._psi_derivatives(t, slack[-1] if len(slack) else t)
    force = gain - slope - sign * (gram.apply(risk.join(t) / (2 * gamma)) + intercept)
    typical = mean(jnp.abs(force)) + risk.loss._classifies
    typical = jnp.where(typical > 0, typical, 1) * (1 if warm is None else _RETREAT)
    multiplier = jnp.maximum(-pairs.sides * force, 0) + typical
    one = jnp.ones_like(gamma)
    return Point(
        t, intercept, pairs.join(slack, weights, one), pairs.join(multiplier, 0 * weights + 1, one)
    )


def admit(
    pairs: Pairs, point: Point, free: jax.Array, scores: jax.Array, row_mu: jax.Array
) -> tuple[Point, jax.Array]:
    """Free the weights that are positive or ought to be, given every kernel's score.

    Returns the point, with a well-centred pair for each newcomer, and the new mask.
    """
    weight_set = pairs.problem.weight_set
    weights = point.slack[pairs.weights]
    value = weights @ scores
    gap = jnp.maximum(weight_set.support(scores) - value, 0)
    level = jnp.where(jnp.any(free), point.multiplier[-1], value)
    joins = (weights == 0) & (
        scores > level * (1 - jnp.minimum(K("NEAR", 1) * gap / value, K("NEARCAP", 0.1)))
    )
    now_free = (weights > 0) | joins
    count = jnp.sum(now_free, dtype=weights.dtype)
    mu = jnp.maximum(K("MU0", 1) * gap / count, row_mu)

    weights = jnp.where(
        joins, jnp.minimum(K("JOIN", 1) * jnp.sqrt(mu / level / count), 1 / count), weights
    )
    weights = jnp.where(jnp.any(joins), weight_set.feasible(weights), weights)
    nu = value + count * mu
    fresh = pairs.join(False, now_free & ~free, ~jnp.any(free))
    slack = jnp.where(fresh, pairs.join(0.0, weights, mu / nu), point.slack)
    multipliers = jnp.maximum(divide(mu, weights), nu * weight_set.normal(weights) - scores)
    multiplier = jnp.where(fresh, pairs.join(0.0, multipliers, nu), point.multiplier)
    slack = slack.at[pairs.weights].set(weights)
    return dataclasses.replace(point, slack=slack, multiplier=multiplier), now_free
