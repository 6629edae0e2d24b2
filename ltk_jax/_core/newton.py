"""One primal-dual interior-point step on the dual variable and the kernel weights together.

Every inequality is a pair: a slack and its multiplier, whose product is driven to zero. The pairs
lie in one flat vector: the bounds of the loss's pieces, then lambda >= 0, then the ball.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ltk_jax._core.operator import Gram
from ltk_jax._core.problem import Problem
from ltk_jax._core.saddle import Sides, WeightBlock, factor_saddle
from ltk_jax._core.weight_set import Ball
from ltk_jax._jax import divide, pytree


@pytree
class Point:
    """An iterate, or a direction. `t` holds the variables of the loss's pieces, (pieces, m, k)."""

    t: jax.Array
    intercept: jax.Array
    slack: jax.Array
    multiplier: jax.Array

    def moved(self, direction: "Point", length: jax.Array) -> "Point":
        return jax.tree.map(lambda x, dx: x + length * dx, self, direction)


class Pairs:
    """Where each of a problem's inequalities lies in the flat vector."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        sign, _, lower, upper = problem.risk.pieces
        present = [(bound, side) for bound, side in ((lower, 1), (upper, -1)) if bound is not None]
        self.row_shape = (len(present), *sign.shape)
        self.bounds, self.sides = (
            jnp.array([pair[i] for pair in present], sign.dtype).reshape(-1, 1, 1, 1)
            for i in (0, 1)
        )
        self.n_rows = math.prod(self.row_shape)
        self.weights = slice(self.n_rows, self.n_rows + problem.weight_set.n)

    def rows(self, flat: jax.Array) -> jax.Array:
        """The entries for the pieces' bounds, as (sides, pieces, m, k)."""
        return flat[: self.n_rows].reshape(self.row_shape)

    def join(self, rows: jax.Array | float, weights: jax.Array, ball: jax.Array) -> jax.Array:
        rows = jnp.broadcast_to(jnp.asarray(rows, weights.dtype), self.row_shape)
        return jnp.concatenate([rows.ravel(), weights, jnp.reshape(ball, 1).astype(weights.dtype)])

    def shares(self, free: jax.Array) -> jax.Array:
        """Each pair's product counts in the gap with this factor: zero takes it out of play."""
        weight = self.problem.risk.weight
        return self.join(weight, free.astype(weight.dtype), jnp.any(free))

    def barriers(self, free: jax.Array) -> jax.Array:
        """Each pair's product on the central path, per unit of mu."""
        weight = self.problem.risk.weight
        typical = divide(jnp.sum(weight), jnp.sum(weight > 0, dtype=weight.dtype))
        return self.join(divide(weight > 0, typical), free.astype(weight.dtype), jnp.any(free))


def linearise(
    pairs: Pairs,
    point: Point,
    gram: Gram,
    images: jax.Array,
    z: jax.Array,
    free: jax.Array,
    jitter: jax.Array,
) -> Callable[[jax.Array], Point]:
    """Factor Newton's equations, and return the direction for a given change in each product."""
    problem = pairs.problem
    risk, weight_set = problem.risk, problem.weight_set
    sign, gain, _, _ = risk.pieces
    dual = risk.join(point.t)
    in_play = pairs.shares(free) > 0
    slack = jnp.where(in_play, point.slack, 1)
    stiffness = point.multiplier / slack

    headroom = pairs.rows(point.slack)[-1] if len(pairs.sides) else point.t
    slope, curvature = risk.loss._psi_derivatives(point.t, headroom)
    row_force = gain - slope - sign * z + jnp.sum(pairs.sides * pairs.rows(point.multiplier), 0)
    give = 1 / (curvature + jnp.sum(pairs.rows(stiffness), axis=0))
    total_give = jnp.sum(give, axis=0)
    h = risk.weight * (total_give if pairs.n_rows else total_give[:, :1])

    weights, nu = point.slack[pairs.weights], point.multiplier[-1]
    normal = weight_set.normal(weights)
    pull = problem.scores(dual / (2 * problem.gamma), images) + point.multiplier[pairs.weights]
    weight_curvature = stiffness[pairs.weights]
    if weight_set.ball is Ball.POWER:
        # The two are equal at the optimum. The larger keeps lambda^p from overshooting at large p.
        weight_curvature += (weight_set.p - 1) * jnp.maximum(nu * normal, pull) / weights
    block = WeightBlock(images, free, weight_curvature, normal, slack[-1] / nu)
    solve = factor_saddle(
        gram,
        problem.gamma,
        h,
        None if weight_set.is_fixed else block,
        z.shape[1],
        risk.fit_intercept,
        jitter,
    )
    ball_residual = weight_set.room(weights) - point.slack[-1]

    def direction(change: jax.Array) -> Point:
        push = change / slack
        force = sign * (row_force + jnp.sum(pairs.sides * pairs.rows(push), axis=0))
        step = solve(
            Sides(
                jnp.sum(give * force, axis=0) / total_give,
                pull - nu * normal + push[pairs.weights],
                -jnp.sum(dual, axis=0),
                ball_residual - change[-1] / nu,
            )
        )
        # Share out the row's step; written with differences, a lone piece suffers no cancellation.
        contrast = jnp.sum(give * (force[:, None] - force), axis=1)
        dt = sign * give * (contrast + divide(step.rows, risk.weight)) / total_give
        dt = jnp.where(risk.weight > 0, dt, 0)
        dslack = pairs.join(
            pairs.sides * dt, step.weights, (change[-1] - slack[-1] * step.ball) / nu
        )
        dmultiplier = (push - stiffness * dslack).at[-1].set(step.ball)
        return Point(dt, step.total, *(jnp.where(in_play, d, 0) for d in (dslack, dmultiplier)))

    return direction


def reach(point: Point, direction: Point) -> jax.Array:
    """How far along `direction` every slack and multiplier stays positive; may be infinite."""
    falls = jnp.maximum(
        divide(-direction.slack, point.slack), divide(-direction.multiplier, point.multiplier)
    )
    return 1 / jnp.maximum(jnp.max(falls), 0)
