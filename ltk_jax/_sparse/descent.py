"""Accelerated proximal gradient on some of the columns, with all other coefficients at zero.

Columns count as scaled if the set is separable, so that their units do not slow the method. With an
intercept they come centred, which makes it a direction of its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.pytrees import select
from ltk_jax._numerics.momentum import Motion, Point, accelerate
from ltk_jax._sparse.problem import SparseProblem
from ltk_jax.constraints import Orthant

_MOST_RIDGE_STEPS = 10_000


class Descent(NamedTuple):
    """Where a run ended. `slack` estimates how far the objective could still fall."""

    point: Point
    length: jax.Array
    slack: jax.Array
    n_steps: jax.Array


class _DescentState(NamedTuple):
    motion: Motion
    residual: jax.Array  # the size of the last step taken, over its length
    goal: jax.Array
    n_steps: jax.Array


class _Subproblem:
    """The problem on some columns, and the metric in which steps are measured."""

    def __init__(self, problem: SparseProblem, columns: jax.Array | None) -> None:
        self.problem, risk, constraint = problem, problem.risk, problem.constraint
        d = problem.n_columns
        self.columns = problem.columns if columns is None else problem.columns.take(columns)
        self.n_weights = constraint._n_weights(d)
        owners = constraint._spread(jnp.arange(self.n_weights, dtype=jnp.int32), d)
        self.owners = owners if columns is None else owners[columns]
        if columns is not None and isinstance(constraint, Orthant):  # No other weight matters.
            self.n_weights, self.owners = len(columns), jnp.arange(len(columns))

        self.total_weight = jnp.sum(risk.weight)
        spreads = (
            divide(self.total_weight, jnp.sum(risk.weight > 0, dtype=risk.y.dtype))
            * problem.column_squares
        )
        spreads = spreads if columns is None else spreads[columns]
        self.curvature = jnp.where(jnp.any(spreads > 0), jnp.mean(spreads), 1)
        if constraint._is_separable:
            own = divide(self.pool(spreads), self.pool(jnp.ones_like(spreads)))
            self.curvature = jnp.where(own > 0, own, self.curvature)
        self.metric = self.spread(self.curvature)
        if problem.ridge is not None:
            self.parts = problem.parts if columns is None else problem.parts.take(columns)
            # Gershgorin's bound on the ridge's curvature.
            each = self.ridge_slope(jnp.ones_like(self.parts.factors))[:, 0]
            own = jnp.zeros(self.n_weights, each.dtype).at[self.owners].max(each)
            self.ridge_curvature = own if constraint._is_separable else jnp.max(each)

    def spread(self, per_weight: jax.Array) -> jax.Array:
        return jnp.broadcast_to(per_weight, self.n_weights)[self.owners, None]

    def ridge_slope(self, coef: jax.Array) -> jax.Array:
        assert self.problem.ridge is not None
        return 2 * self.problem.ridge * self.parts.transposed(self.parts.joined(coef))

    def pool(self, terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, self.owners, self.n_weights)

    def size(self, coef: jax.Array) -> jax.Array:
        return root(jnp.sum(self.metric * coef**2))

    def inner(self, a: Point, b: Point) -> jax.Array:
        of_coef = jnp.sum(self.metric * a.coef * b.coef)
        if not self.problem.risk.has_unpenalised:
            return of_coef
        return of_coef + self.total_weight * jnp.sum(a.intercept * b.intercept)

    def shrink(self, coef: jax.Array, gradient: jax.Array, curvature: jax.Array) -> jax.Array:
        """The least of the penalty plus a quadratic about `coef`, to which a ridge is added."""
        if self.problem.ridge is not None:
            gradient = gradient + self.ridge_slope(coef)
            curvature = curvature + self.ridge_curvature
        v = self.problem.admissible(coef - gradient / self.spread(curvature))
        constraint, squares = self.problem.constraint, self.pool(jnp.sum(v**2, axis=1))
        shift = self.problem.gamma / curvature
        if self.problem.squared:
            levels = constraint._step(squares, None).weights
            shift *= _twice_omega(levels, shift)
            weights = jnp.maximum(levels - shift, 0)
        else:
            weights = constraint._step(squares, shift, self.problem.unit).weights
        kept = divide(weights, weights + shift)[self.owners, None]
        return jnp.where(kept == 0, 0, kept * v)

    def step(self, start: Point, slope: jax.Array, length: jax.Array) -> tuple[Point, None]:
        """One proximal gradient step, given Q's slope at the start."""
        risk, intercept = self.problem.risk, start.intercept
        coef = self.shrink(start.coef, self.columns.correlate(slope), self.curvature / length)
        if risk.has_unpenalised:
            intercept -= length * divide(risk.totals(slope), self.total_weight)
        return Point(coef, intercept, self.columns.apply(coef) + risk.unpenalised(intercept)), None


def best_coef(problem: SparseProblem, dual: jax.Array) -> jax.Array:
    """The beta whose ridge does most for the bound of a dual variable. One step usually does."""
    view, gradient = _Subproblem(problem, None), -problem.columns.correlate(dual)
    eps = jnp.finfo(dual.dtype).eps
    State = tuple[jax.Array, jax.Array, jax.Array]

    def advance(state: State) -> State:
        coef = view.shrink(state[0], gradient, eps * view.curvature)
        is_moving = jnp.max(jnp.abs(coef - state[0])) > eps**0.7 * jnp.max(jnp.abs(coef))
        return coef, is_moving & (state[2] < _MOST_RIDGE_STEPS), state[2] + 1

    start = jnp.zeros_like(gradient), jnp.asarray(problem.ridge) > 0, jnp.int32(0)
    return lax.while_loop(lambda state: state[1], advance, start)[0]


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
    slack: jax.Array | None = None,
) -> Descent:
    """Go on until the residual falls by the factor `reduction`, to `slack`, or to rounding.

    `columns` must hold the support of the start; None stands for all of them.
    """
    view = _Subproblem(problem, columns)

    def advance(state: _DescentState) -> _DescentState:
        trial = accelerate(state.motion, jax.grad(problem.risk.value), view.step, view.inner)
        residual = root(trial.distance) / state.motion.length
        goal = jnp.where(state.goal < 0, jnp.maximum(reduction * residual, least), state.goal)
        reached = residual, jnp.where(trial.settled, jnp.inf, goal)
        reached = select(trial.taken, reached, (state.residual, state.goal))
        return _DescentState(trial.motion, *reached, state.n_steps + 1)

    coef, zero = start.point.coef, jnp.zeros_like(reduction)
    first = start.point._replace(coef=coef if columns is None else coef[columns])
    least = 0 if slack is None else divide(slack, view.size(first.coef))
    last = lax.while_loop(
        lambda state: (state.residual > state.goal) & (state.n_steps < max_steps),
        advance,
        _DescentState(Motion.at_rest(first, start.length), zero, zero - 1, jnp.int32(0)),
    )
    point = last.motion.point
    slack = last.residual * view.size(point.coef)
    if columns is not None:
        point = point._replace(coef=jnp.zeros_like(coef).at[columns].set(point.coef))
    return Descent(point, last.motion.length, slack, last.n_steps)
