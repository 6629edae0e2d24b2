"""The method of multipliers with Newton steps: the way through kinks and bad conditioning.

The penalty is smoothed by adding a shift to D, and a kink by a quadratic zone. Both are centred
on the latest multipliers, U and t, so the answer is exact without the smoothing going to zero.
Between updates of the centres, Newton's method minimises a smooth convex function of (V, b).
One rule guards it, Levenberg and Marquardt's: short steps raise the damping, full ones lower it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import compiled
from ltk_jax._base.pytrees import pytree, select
from ltk_jax._multitask.penalty import Eigenbasis
from ltk_jax._multitask.problem import TaskCandidate, TaskProblem
from ltk_jax._multitask.system import NewtonSides, factor_system

_PATIENCE = 40  # steps without progress that count as a stall
_MOST_TRIALS = 30  # in one line search
_STEP_ACCURACY = 0.03  # of the conjugate gradients inside a Newton step
_SETTLED = 0.1  # the centres move once a step promises less than this share of their change
_FAST = 0.01  # unless that change then falls by this factor, the smoothing is hardened
_HARDENING = 4
_SOFTEST = 0.1, 1.0  # the first shift and zone, as shares of a typical eigenvalue and residual
_DAMPING_FACTORS = 0.2, 3  # after a full step, and after less than half of one
_GAP_PROGRESS = 0.9  # a gap that falls by this factor counts as progress


class _Multipliers(NamedTuple):
    U: jax.Array
    t: jax.Array
    shift: jax.Array
    zone: jax.Array
    clearance: jax.Array  # moves each kink, so that rounding leaves a prediction on its cheap side


class _Smoothed(NamedTuple):
    """The smoothed problem at (V, b). `exact` is the nearby V of exact rank.

    Where a piece's t is at a bound, `beyond` says how far past it t would go.
    """

    V: jax.Array
    intercept: jax.Array
    z: jax.Array
    exact: jax.Array
    U: jax.Array
    eigen: Eigenbasis
    t: jax.Array
    beyond: jax.Array
    value: jax.Array


@pytree
class _MultiplierState:
    V: jax.Array
    intercept: jax.Array
    centre: _Multipliers
    softness: jax.Array  # the relative sizes of the shift and the zone
    hardest: jax.Array  # their least values
    last_changes: jax.Array
    damping: jax.Array
    best: TaskCandidate
    idle: jax.Array
    n_iter: jax.Array


def _smoothed(problem: TaskProblem, centre: _Multipliers, V: jax.Array, b: jax.Array) -> _Smoothed:
    risk, z = problem.risk, problem.predict(V, b)
    point = V + centre.shift * centre.U
    exact, U, eigen = problem.penalty.prox(point, centre.shift)
    if not risk.has_kinks:
        t = unclipped = risk.split(-jax.grad(risk.value)(z))
        value = risk.value(z)
    else:
        sign, gain, lower, upper = risk.pieces
        force = gain + centre.clearance - sign * z
        unclipped = centre.t + force / centre.zone
        t = jnp.clip(unclipped, lower, upper)
        each = t * force - centre.zone * (t - centre.t) ** 2 / 2
        value = jnp.sum(risk.weight * each)
    value += problem.gamma * jnp.vdot(U, point)
    return _Smoothed(V, b, z, exact, U, eigen, t, jnp.abs(unclipped - t), value)


def _largest_t(problem: TaskProblem, t: jax.Array) -> jax.Array:
    largest = jnp.max(jnp.abs(t) * (problem.risk.weight > 0))
    return jnp.where(largest > 0, largest, 1)


def _curvatures(problem: TaskProblem, state: _MultiplierState, view: _Smoothed) -> jax.Array:
    """Each row's curvature. A flat row gets some, so that a step seldom carries it past a kink."""
    risk = problem.risk
    if not risk.has_kinks:
        slope, curvature = risk.derivatives(view.z)
        # That of the parabola with the same value and slope, and a least value of zero.
        secant = divide(slope**2, 2 * risk.each(view.z))
        return curvature + state.damping * jnp.maximum(secant - curvature, 0)
    flat = state.damping / (1 + view.beyond / _largest_t(problem, view.t))
    shares = jnp.sum(jnp.where(view.beyond > 0, flat, 1), axis=0)
    return risk.weight * shares / state.centre.zone


def _line_search(
    problem: TaskProblem, centre: _Multipliers, start: _Smoothed, move: NewtonSides
) -> tuple[_Smoothed, jax.Array, jax.Array]:
    """A point near the minimum along `move`, its step length, and the decrease first promised.

    It goes by slopes, which stay accurate after differences of values have drowned in rounding.
    """
    dz, eps = problem.predict(move.V, move.intercept), jnp.finfo(start.value.dtype).eps

    def slope_at(view: _Smoothed) -> jax.Array:
        pull = jnp.vdot(problem.risk.join(view.t), dz)
        return 2 * problem.gamma * jnp.vdot(view.U, move.V) - pull

    promise = -slope_at(start)

    def trial(state: tuple) -> tuple:
        _, _, length, (low, low_slope), high, _, count = state
        V, b = start.V + length * move.V, start.intercept + length * move.intercept
        view = _smoothed(problem, centre, V, b)
        slope = slope_at(view)
        no_worse = view.value <= start.value + 8 * eps * jnp.abs(start.value)
        good = (slope <= 0) | (no_worse & (slope <= promise / 2))
        good &= (count == 0) | (slope >= -promise / 2)
        (low, low_slope), high = select(
            slope < 0, ((length, slope), high), ((low, low_slope), (length, slope))
        )
        share = jnp.clip(jnp.nan_to_num(low_slope / (low_slope - high[1])), 0.2, 0.8)
        return view, length, low + share * (high[0] - low), (low, low_slope), high, good, count + 1

    one = jnp.ones_like(promise)
    view, length, *_ = lax.while_loop(
        lambda state: ~state[5] & (state[6] < _MOST_TRIALS),
        trial,
        (start, 0 * one, one, (0 * one, -promise), (one, one), ~(promise > 0), 0),
    )
    return select(jnp.isfinite(view.value), view, start), length, promise


@compiled()
def refine(
    problem: TaskProblem,
    start: TaskCandidate,
    tol: jax.Array,
    n_iter: jax.Array,
    max_iter: jax.Array,
) -> tuple[TaskCandidate, jax.Array]:
    """The best candidate, and the count of steps, which goes on from `n_iter`."""
    rows, risk, penalty, gamma = problem.rows, problem.risk, problem.penalty, problem.gamma
    one, eps = jnp.ones_like(tol), float(jnp.finfo(tol.dtype).eps)
    typical_value = penalty.largest(tol.dtype)
    typical_gain = divide(jnp.sum(risk.weight * jnp.abs(risk.y)), jnp.sum(risk.weight))
    typical_gain = jnp.where(typical_gain > 0, typical_gain, 1)
    # A multiplier's rounding error is eps over its softness, and that of t enters the bound.
    hardest = jnp.stack([one * eps**0.6, jnp.clip(3 * eps / tol, eps**0.6, 1e-3)])
    softest = jnp.array(_SOFTEST, tol.dtype)

    def centred(at: _Smoothed | TaskCandidate, softness: jax.Array) -> _Multipliers:
        t, (lower, upper), clearance = at.t, risk.pieces[2:], 0 * one
        if risk.has_kinks:
            clearance = 2 * problem.rounding(at.V) * divide(lower + upper - 2 * t, upper - lower)
        zone = softness[1] * typical_gain / _largest_t(problem, t) * risk.has_kinks
        return _Multipliers(at.U, t, softness[0] * typical_value, zone, clearance)

    def iterate(state: _MultiplierState) -> _MultiplierState:
        centre = state.centre
        view = _smoothed(problem, centre, state.V, state.intercept)
        eigen = view.eigen.completed(penalty.spectrum.lower)
        h = _curvatures(problem, state, view)
        solve = factor_system(problem, h, view.U, eigen, centre.shift, state.damping * _SOFTEST[0])
        c = risk.join(view.t) / (2 * gamma)
        totals = rows.layout.totals(c) * risk.fit_intercept
        sides = NewtonSides(problem.collect(c) - view.U, totals, 0 * view.U, 0 * one, 0 * one)
        move = solve(sides, _STEP_ACCURACY)
        view, length, promise = _line_search(problem, centre, view, move)
        found = problem.certify(view.exact, view.intercept, view.U, view.eigen, view.t)

        changes = jnp.stack(
            [
                2 * gamma * centre.shift * jnp.sum((view.U - centre.U) ** 2),
                centre.zone * jnp.sum(risk.weight * (view.t - centre.t) ** 2),
            ]
        )
        settled = promise <= _SETTLED * jnp.sum(changes)
        slow = (changes > _FAST * state.last_changes) & (changes > _FAST * jnp.sum(changes))
        # A step that points uphill shows that the factor has no digits left at this smoothing.
        uphill = -promise > _SETTLED * jnp.sum(changes)
        hardest = jnp.where(
            uphill, jnp.minimum(_HARDENING * state.softness, softest), state.hardest
        )
        softness = jnp.maximum(state.softness / jnp.where(settled & slow, _HARDENING, 1), hardest)
        progress = (found.gap < _GAP_PROGRESS * state.best.gap) | jnp.any(softness < state.softness)
        progress |= length * promise > eps**0.5 * found.objective
        damping = state.damping * jnp.select([length == 1, length < 0.5], _DAMPING_FACTORS, 1)
        return _MultiplierState(
            V=view.V,
            intercept=view.intercept,
            centre=select(settled, centred(view, softness), centre),
            softness=softness,
            hardest=hardest,
            last_changes=jnp.where(settled, changes, state.last_changes),
            damping=jnp.clip(damping, eps**0.75, 1),
            best=state.best.or_better(found, tol),
            idle=jnp.where(progress, 0, state.idle + 1),
            n_iter=state.n_iter + 1,
        )

    def unfinished(state: _MultiplierState) -> jax.Array:
        return (state.best.gap > tol) & (state.n_iter < max_iter) & (state.idle < _PATIENCE)

    # A start that is nearly optimal needs less smoothing.
    softness = jnp.clip(jnp.sqrt(jnp.abs(start.gap)), _FAST, 1) * softest
    smoothing = centred(start, softness), softness, hardest, 0 * softness, softness[0]
    first = _MultiplierState(start.V, start.intercept, *smoothing, start, 0 * n_iter, n_iter)
    last = lax.while_loop(unfinished, iterate, first)
    return last.best, last.n_iter
