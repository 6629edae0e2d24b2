"""Accelerated proximal gradient on some of the columns, with all other coefficients at zero.

The step length follows the curvature that the steps meet, and momentum restarts when it points
uphill. Columns count as centred if there is an intercept, and as scaled if the set is separable,
so that neither their offsets nor their units slow the method.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._jax import divide, root, select
from ltk_jax._sparse.problem import SparseProblem, correlate

_GROWTH, _RETREAT = 1.05, 1.5  # of the step length, after a step is taken or refused


class Point(NamedTuple):
    """Coefficients, an intercept, and their predictions z."""

    coef: jax.Array
    intercept: jax.Array
    z: jax.Array


class Descent(NamedTuple):
    """Where a run ended. `slack` estimates how far the objective could still fall."""

    point: Point
    length: jax.Array
    slack: jax.Array
    n_steps: jax.Array


class _State(NamedTuple):
    point: Point
    previous: Point
    age: jax.Array  # steps since momentum restarted
    length: jax.Array
    residual: jax.Array  # the size of the last step taken, over its length
    goal: jax.Array
    n_steps: jax.Array


class _Columns:
    """The problem on some columns, and the metric in which steps are measured."""

    def __init__(self, problem: SparseProblem, columns: jax.Array | None) -> None:
        self.problem, risk, constraint = problem, problem.risk, problem.constraint
        d = problem.n_columns
        self.X = problem.X if columns is None else problem.X[:, columns]
        self.n_weights = constraint._n_weights(d)
        owners = constraint._spread(jnp.arange(self.n_weights, dtype=jnp.int32), d)
        self.owners = owners if columns is None else owners[columns]

        self.total_weight = jnp.sum(risk.weight)
        self.means = jnp.zeros_like(self.X[:1])
        if risk.fit_intercept:
            self.means = divide(risk.weight.T @ self.X, self.total_weight)
        spreads = jnp.sum(risk.weight * (self.X - self.means) ** 2, axis=0)
        spreads += jnp.finfo(spreads.dtype).eps * self.total_weight * self.means[0] ** 2
        self.stiffness = jnp.where(jnp.any(spreads > 0), jnp.mean(spreads), 1)
        if constraint._is_separable:
            own = divide(self.pool(spreads), self.pool(jnp.ones_like(spreads)))
            self.stiffness = jnp.where(own > 0, own, self.stiffness)
        self.metric = jnp.broadcast_to(self.stiffness, self.n_weights)[self.owners, None]

    def pool(self, terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, self.owners, self.n_weights)

    def inner(self, a: Point, b: Point) -> jax.Array:
        product = jnp.sum(self.metric * a.coef * b.coef)
        if not self.problem.risk.fit_intercept:
            return product
        mean_a, mean_b = (p.intercept + self.means @ p.coef for p in (a, b))
        return product + self.total_weight * jnp.sum(mean_a * mean_b)

    def shrink(self, v: jax.Array, length: jax.Array) -> jax.Array:
        """The prox of the penalty, in the metric."""
        constraint, squares = self.problem.constraint, self.pool(jnp.sum(v**2, axis=1))
        shift = length * self.problem.gamma / self.stiffness
        if self.problem.squared:
            levels = constraint._step(squares, None).weights
            shift *= _twice_omega(levels, shift)
            weights = jnp.maximum(levels - shift, 0)
        else:
            weights = constraint._step(squares, shift).weights
        kept = divide(weights, weights + shift)[self.owners, None]
        return jnp.where(kept == 0, 0, kept * v)

    def step(self, start: Point, slope: jax.Array, length: jax.Array) -> Point:
        """One proximal gradient step, given Q's slope at the start."""
        gradient, intercept = correlate(self.X, slope), start.intercept
        total = jnp.sum(slope, axis=0)
        if self.problem.risk.fit_intercept:
            gradient -= self.means.T * total
        coef = self.shrink(start.coef - length * gradient / self.metric, length)
        if self.problem.risk.fit_intercept:
            intercept -= length * divide(total, self.total_weight)
            intercept -= self.means[0] @ (coef - start.coef)
        return Point(coef, intercept, self.X @ coef + intercept)


def _twice_omega(levels: jax.Array, shift: jax.Array) -> jax.Array:
    """The root of p = 2 sum (levels - shift p)+, by Newton's method, which ends exactly."""

    def improve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        active = levels > shift * state[0]
        return jnp.sum(active * levels) / (0.5 + jnp.sum(active * shift)), state[0]

    zero = jnp.zeros((), levels.dtype)
    return jnp.maximum(
        *lax.while_loop(lambda state: state[0] > state[1], improve, (zero, zero - 1))
    )


def _minus(a: Point, b: Point) -> Point:
    return jax.tree.map(jnp.subtract, a, b)


def descend(
    problem: SparseProblem,
    columns: jax.Array | None,
    start: Descent,
    reduction: jax.Array,
    max_steps: jax.Array,
) -> Descent:
    """Go on until the residual falls by the factor `reduction`, or to the level of rounding.

    `columns` must hold the support of the start; None stands for all of them.
    """
    view, slope_at = _Columns(problem, columns), jax.grad(problem.risk.value)
    eps = jnp.finfo(reduction.dtype).eps

    def advance(state: _State) -> _State:
        point, previous, age, length, residual, goal, n_steps = state
        momentum = age / (age + 3)
        ahead = jax.tree.map(lambda new, old: new + momentum * (new - old), point, previous)
        slope = slope_at(ahead.z)
        new = view.step(ahead, slope, length)
        move = _minus(new, ahead)
        distance = view.inner(move, move)
        curvature = divide(jnp.vdot(slope_at(new.z) - slope, move.z), distance)
        settled = ~(distance > (4 * eps) ** 2 * view.inner(new, new))
        residual = root(distance) / length
        taken = _State(
            new,
            point,
            jnp.where(view.inner(move, _minus(new, point)) < 0, 0, age + 1),
            length * _GROWTH,
            residual,
            jnp.where(settled, jnp.inf, jnp.where(goal < 0, reduction * residual, goal)),
            n_steps + 1,
        )
        shorter = jnp.minimum(length / _RETREAT, 1 / curvature)
        refused = state._replace(length=shorter, n_steps=n_steps + 1)
        return select((curvature * length <= 1) | settled, taken, refused)

    coef, zero = start.point.coef, jnp.zeros_like(reduction)
    first = start.point._replace(coef=coef if columns is None else coef[columns])
    last = lax.while_loop(
        lambda state: (state.residual > state.goal) & (state.n_steps < max_steps),
        advance,
        _State(first, first, zero, start.length, zero, zero - 1, jnp.int32(0)),
    )
    point = last.point
    slack = last.residual * root(jnp.sum(view.metric * point.coef**2))
    if columns is not None:
        point = point._replace(coef=jnp.zeros_like(coef).at[columns].set(point.coef))
    return Descent(point, last.length, slack, last.n_steps)
