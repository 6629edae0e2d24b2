"""Accelerated proximal gradient on some of the columns, with all other coefficients at zero.

Columns count as centred if there is an intercept, and as scaled if the set is separable, so that
neither their offsets nor their units slow the method.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import select
from ltk_jax._numerics.momentum import Motion, Point, accelerate
from ltk_jax._sparse.problem import SparseProblem, correlate


class Descent(NamedTuple):
    """Where a run ended. `slack` estimates how far the objective could still fall."""

    point: Point
    length: jax.Array
    slack: jax.Array
    n_steps: jax.Array


class _State(NamedTuple):
    motion: Motion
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
        of_coef = jnp.sum(self.metric * a.coef * b.coef)
        if not self.problem.risk.fit_intercept:
            return of_coef
        mean_a, mean_b = (p.intercept + self.means @ p.coef for p in (a, b))
        return of_coef + self.total_weight * jnp.sum(mean_a * mean_b)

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

    def step(self, start: Point, slope: jax.Array, length: jax.Array) -> tuple[Point, None]:
        """One proximal gradient step, given Q's slope at the start."""
        gradient, intercept = correlate(self.X, slope), start.intercept
        total = jnp.sum(slope, axis=0)
        if self.problem.risk.fit_intercept:
            gradient -= self.means.T * total
        coef = self.shrink(start.coef - length * gradient / self.metric, length)
        if self.problem.risk.fit_intercept:
            intercept -= length * divide(total, self.total_weight)
            intercept -= self.means[0] @ (coef - start.coef)
        return Point(coef, intercept, product(self.X, coef) + intercept), None


def _twice_omega(levels: jax.Array, shift: jax.Array) -> jax.Array:
    """The root of p = 2 sum (levels - shift p)+, by Newton's method, which ends exactly."""

    def improve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        active = levels > shift * state[0]
        return jnp.sum(active * levels) / (0.5 + jnp.sum(active * shift)), state[0]

    zero = jnp.zeros((), levels.dtype)
    return jnp.maximum(
        *lax.while_loop(lambda state: state[0] > state[1], improve, (zero, zero - 1))
    )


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
    view = _Columns(problem, columns)

    def advance(state: _State) -> _State:
        trial = accelerate(state.motion, problem.risk.value, view.step, view.inner)
        residual = root(trial.distance) / state.motion.length
        goal = jnp.where(state.goal < 0, reduction * residual, state.goal)
        reached = residual, jnp.where(trial.settled, jnp.inf, goal)
        reached = select(trial.taken, reached, (state.residual, state.goal))
        return _State(trial.motion, *reached, state.n_steps + 1)

    coef, zero = start.point.coef, jnp.zeros_like(reduction)
    first = start.point._replace(coef=coef if columns is None else coef[columns])
    last = lax.while_loop(
        lambda state: (state.residual > state.goal) & (state.n_steps < max_steps),
        advance,
        _State(Motion.at_rest(first, start.length), zero, zero - 1, jnp.int32(0)),
    )
    point = last.motion.point
    slack = last.residual * root(jnp.sum(view.metric * point.coef**2))
    if columns is not None:
        point = point._replace(coef=jnp.zeros_like(coef).at[columns].set(point.coef))
    return Descent(point, last.motion.length, slack, last.n_steps)
