"""Where the interior-point method starts."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.pairs import Pairs, Point
from ltk_jax._mkl.problem import Model, Problem
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax.operators._protocol import Gram

# The share of a cold start that is mixed into a warm one, to take it off the boundary.
_RETREAT = 0.01


def roughly_inside(weight_set: WeightSet, x: jax.Array) -> jax.Array:
    """A positive x, brought to the sizes that the region's rows ask for and allow."""
    region = weight_set.region
    if region is None or weight_set.is_cone:
        return x
    if not weight_set.has_ball:
        x = jnp.maximum(x, jnp.max(region.rhs, initial=0))
    return jnp.where(region.upper > 0, jnp.minimum(x, region.upper), x)


def starting_weights(problem: Problem, warm: Model | None) -> jax.Array:
    """x: even, or near the warm start's weights. Only a sparse set keeps their zeros."""
    weight_set, n = problem.weight_set, problem.weight_set.n
    x = jnp.ones(weight_set.size, problem.gamma.dtype)
    if weight_set.ball is Ball.NONE:
        # No optimum spends more on its weights than the loss of predicting 0.
        size = divide(problem.risk.null_value(), n * weight_set.price)
        # And this is about the norm of a function that interpolates its share of y.
        energy = n * jnp.mean(problem.kernels.diagonals())
        norm = jnp.sqrt(jnp.sum(problem.risk.y**2) / energy)
        size = jnp.where(energy > 0, jnp.minimum(size, norm), size)
        if weight_set.region is not None:
            size = jnp.where(weight_set.price > 0, size, jnp.max(weight_set.region.upper))
        x *= jnp.where(size > 0, size, 1)
    elif not weight_set.is_fixed:
        x /= weight_set.norm(x)
    if warm is not None:
        old = weight_set.padded(jnp.maximum(warm.weights, 0))
        if not weight_set.is_sparse:
            old += jnp.mean(old) * _RETREAT * (1e-3 if weight_set.region is None else 10)
        x = jnp.where(jnp.any(old > 0), weight_set.normalised(old), x)
    return roughly_inside(weight_set, x)


def starting_point(pairs: Pairs, x: jax.Array, gram: Gram, warm: Model | None) -> Point:
    """A point inside the pieces' bounds. The weights' pairs get their values on admission."""
    risk, gamma = pairs.problem.risk, pairs.problem.gamma
    sign, gain, lower, upper = risk.pieces
    counted = jnp.broadcast_to(risk.weight, gain.shape)
    t, intercept = jnp.zeros_like(gain), jnp.zeros_like(risk.y[0])
    if risk.fit_intercept and not risk.loss.classifies:
        # Measured from one of the targets, the mean of equal targets is exact.
        origin = risk.y[jnp.argmax(risk.weight[:, 0])]
        intercept = origin + divide(jnp.sum(risk.weight * (risk.y - origin), 0), risk.weight.sum())
    if not pairs.n_rows:
        return Point(t, intercept, pairs.join(0, x, 1, 1), pairs.join(0, 1, 1, 1))

    def mean(values: jax.Array) -> jax.Array:
        return divide(jnp.sum(counted * values), jnp.sum(counted))

    t += 1.0 if upper is None else (lower + upper) / 2
    if risk.loss.classifies:
        t = jnp.maximum(risk.split(risk.feasible(risk.join(t))), _RETREAT * t)
    if warm is not None:
        old = risk.split(2 * gamma * warm.coef)
        size = divide(mean(jnp.abs(old)), mean(t))
        t *= jnp.where(size > 0, jnp.minimum(size, 1), 1)
        t, intercept = old + _RETREAT * (t - old), warm.intercept * risk.fit_intercept

    slack = pairs.sides * (t - pairs.bounds)
    slope, _ = risk.loss._conjugate_derivatives(t, slack[-1])
    force = gain - slope - sign * (gram.apply(risk.join(t) / (2 * gamma)) + intercept)
    typical = mean(jnp.abs(force)) + risk.loss.classifies
    typical = jnp.where(typical > 0, typical, 1) * (1 if warm is None else _RETREAT)
    multiplier = jnp.maximum(-pairs.sides * force, 0) + typical
    return Point(t, intercept, pairs.join(slack, x, 1, 1), pairs.join(multiplier, 1, 1, 1))
