"""Minimise sum_j cost_j x_j + squares_j / (2 (x_j + shift)) over a polyhedron.

With no squares this is a linear programme. The method is Mehrotra's predictor-corrector, from an
infeasible start. The ratios g = sqrt(squares) / (x + shift) are unknowns of their own, so the
optimality conditions are quadratic, and Newton's method stays fast next to the pole.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._numerics.implicit import optimal_value, stationary_point
from ltk_jax._numerics.inequalities import Inequalities

_MAX_ITER = 150
_PATIENCE = 4  # Steps without progress, once the answer is good enough, before giving up.


class Minimum(NamedTuple):
    """`x` and `value` are differentiable, and `x` has exact zeros."""

    x: jax.Array
    value: jax.Array
    multipliers: jax.Array
    converged: jax.Array


class _Problem(NamedTuple):
    region: Inequalities
    cost: jax.Array
    squares: jax.Array
    shift: jax.Array


class _InteriorIterate(NamedTuple):
    primal: jax.Array  # x, then the rows' slacks
    dual: jax.Array  # the multipliers of x >= 0, then those of the rows
    ratios: jax.Array


def _residuals(
    problem: _Problem, point: _InteriorIterate
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The errors in the rows, in stationarity and in the ratios; and the largest, relatively."""
    region, cost, squares, shift = problem
    (x, slack), (z, y) = (jnp.split(part, [region.size]) for part in point[:2])
    pull, magnitudes = point.ratios**2 / 2, jnp.sqrt(squares)
    rows = region.apply(x) - region.rhs - slack
    stationarity = cost - pull - z - region.apply_transposed(y)
    ratios = point.ratios * (x + shift) - magnitudes
    force = 1 + jnp.max(pull + z + region.absolute().apply_transposed(y))
    reach = jnp.max(x) + slack + 1 / (1 + jnp.max(point.ratios))
    relative = [rows / reach, stationarity / force, ratios]
    return (rows, stationarity, ratios), jnp.max(jnp.abs(jnp.concatenate(relative)))


def _advance(
    problem: _Problem, point: _InteriorIterate, residuals: tuple[jax.Array, ...]
) -> _InteriorIterate:
    """One predictor-corrector step."""
    region, size = problem.region, problem.region.size
    primal, dual, g = point
    rows, stationarity, ratios = residuals
    (x, slack), (z, y) = (jnp.split(part, [size]) for part in (primal, dual))
    eps, mu, shifted = jnp.finfo(g.dtype).eps, jnp.mean(primal * dual), x + problem.shift
    # Two proximal terms, which leave the answer alone. One lets rows give way by their rounding,
    # for redundant rows. The other holds x still along a face where every point is optimal.
    proximal = 100 * eps / (1 + jnp.max(g)) / jnp.max(y, initial=1)
    relaxed, diagonal = slack + proximal * y, z / x + g**2 / shifted + eps**0.45
    factor = region.factor(diagonal, y / relaxed)
    # Complementarity must not outrun the ratios, or x jams against the boundary.
    floor = jnp.minimum(mu / 2, jnp.max(jnp.abs(stationarity) * shifted * jnp.minimum(g, 1)) / 10)

    def longest(step: _InteriorIterate) -> jax.Array:
        shrinking = jnp.concatenate([-divide(*pair) for pair in zip(step, point, strict=True)])
        return 1 / jnp.max(shrinking, initial=1e-3)

    def direction(corrects: jax.Array, earlier: _InteriorIterate) -> _InteriorIterate:
        length = jnp.minimum(1, longest(earlier))
        reached = jnp.mean((primal + length * earlier.primal) * (dual + length * earlier.dual))
        target = corrects * jnp.maximum(floor, mu * jnp.clip((reached / mu) ** 3, 1e-3, 1))
        centring = target - length * earlier.primal * earlier.dual - primal * dual
        ratio_error = ratios + length * earlier.ratios * earlier.primal[:size]
        rhs = centring[:size] / x - stationarity - g * ratio_error / shifted

        # The rows' multipliers are corrected, never recomputed from dx, whose rounding the stiff
        # rows would magnify.
        def refine(_: int, step: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            dx, d_slack, dy = step
            more = factor.solve(rhs - diagonal * dx + region.apply_transposed(dy))
            more_slack = region.apply(more)
            return dx + more, d_slack + more_slack, dy - y / relaxed * more_slack

        start = (jnp.zeros_like(g), rows, (centring[size:] - y * rows) / relaxed)
        dx, d_slack, dy = jax.lax.fori_loop(0, 1 + 2 * corrects, refine, start)
        return _InteriorIterate(
            jnp.concatenate([dx, d_slack + proximal * dy]),
            jnp.concatenate([(centring[:size] - z * dx) / x, dy]),
            -(ratio_error + g * dx) / shifted,
        )

    step = jax.lax.fori_loop(0, 2, direction, jax.tree.map(jnp.zeros_like, point))
    length = jnp.minimum(1, 0.99 * longest(step))
    return jax.tree.map(lambda value, change: value + length * change, point, step)


def _iterate(problem: _Problem) -> tuple[_InteriorIterate, jax.Array]:
    """The best iterate on a problem of unit scale, and whether it is good enough."""
    region, eps = problem.region, jnp.finfo(problem.cost.dtype).eps
    x, magnitudes = jnp.ones_like(problem.cost), jnp.sqrt(problem.squares)
    primal = jnp.concatenate([x, jnp.maximum(0.1, region.apply(x) - region.rhs)])
    # Multipliers grow slowly and shrink fast, and high-order differences need large ones.
    start = _InteriorIterate(primal, 30 / primal, magnitudes / (x + problem.shift))
    # Exact zeros need complementarity below the rounding level, which residuals cannot reach.
    goal, enough = eps / 16, eps**0.45

    def turn(state: tuple) -> tuple:
        point, best, least, idle, count = state
        residuals, infeasibility = _residuals(problem, point)
        size = 1 + jnp.sum(
            jnp.abs(problem.cost) * point.primal[: len(x)] + point.ratios * magnitudes
        )
        gap = jnp.sum(point.primal * point.dual) / size
        # What the rows' errors are worth: with large multipliers, far more than their size.
        worth = jnp.abs(jnp.sum(point.dual[len(x) :] * residuals[0])) / size
        residual = jnp.maximum(gap + worth, infeasibility)
        error = jnp.where(residual <= enough, jnp.maximum(gap, infeasibility * eps**0.2), residual)
        idle = jnp.where((error < least / 2) | (least > enough), 0, idle + 1)
        idle = jnp.where(jnp.isfinite(error), idle, _PATIENCE)
        best, least = select(error < least, (point, error), (best, least))
        return _advance(problem, point, residuals), best, least, idle, count + 1

    def goes_on(state: tuple) -> jax.Array:
        *_, least, idle, count = state
        return (least > goal) & (idle < _PATIENCE) & (count < _MAX_ITER)

    state = (start, start, jnp.full((), jnp.inf, x.dtype), jnp.int32(0), jnp.int32(0))
    _, best, least, *_ = jax.lax.while_loop(goes_on, turn, state)
    return best, least <= enough


_Point = tuple[jax.Array, jax.Array]  # x and the rows' multipliers
_Frozen = tuple[_Problem, jax.Array, jax.Array]  # with which x are free, and which rows bind


def _lagrangian(point: _Point, frozen: _Frozen) -> jax.Array:
    (region, cost, squares, shift), free, binding = frozen
    x, y = jnp.where(free, point[0], 0), jnp.where(binding, point[1], 0)
    objective = jnp.sum(cost * x + divide(squares, x + shift) / 2)
    return objective - jnp.sum(y * (region.apply(x) - region.rhs))


def _inverse_hessian(point: _Point, frozen: _Frozen) -> Callable[[_Point], _Point]:
    """The inverse with the binding rows as stiff penalties, which tolerates redundant ones."""
    (region, _, squares, shift), free, binding = frozen
    region = dataclasses.replace(region, values=region.values * free[region.columns])
    shifted, eps = point[0] + shift, jnp.finfo(squares.dtype).eps
    curvature = jnp.where(free, divide(divide(squares, shifted), shifted**2), 0)
    penalties = binding * eps**-0.75 * (1 + region.absolute().apply(curvature))
    factor = region.factor(jnp.where(free, curvature + eps**0.6, 1), penalties)

    def solve(rhs: _Point) -> _Point:
        dx = free * factor.solve(free * rhs[0] - region.apply_transposed(penalties * rhs[1]))
        return dx, -penalties * (rhs[1] + region.apply(dx))

    return solve


def minimise(
    region: Inequalities, cost: jax.Array, squares: jax.Array, shift: jax.Array | float
) -> Minimum:
    """Solve the problem. `cost` is of order 1; it and `squares` may leave out the auxiliaries."""
    cost, squares = (jnp.pad(part, (0, region.size - len(part))) for part in (cost, squares))
    region, divisors = region.equilibrated()
    unit = jnp.maximum(jnp.sqrt(jnp.max(squares)), jnp.max(region.rhs, initial=0))
    unit = jax.lax.stop_gradient(jnp.where(unit > 0, unit, 1))
    problem = _Problem(region.in_units_of(unit), cost, squares / unit / unit, shift / unit)

    found, converged = _iterate(jax.lax.stop_gradient(problem))
    (x, slack), (z, y) = (jnp.split(part, [region.size]) for part in found[:2])
    free, binding = (x > z) | ((squares > 0) & (problem.shift == 0)), slack < y
    frozen = (problem, free, binding)
    point = (jnp.where(free, x, 0), jnp.where(binding, y, 0))
    value = _lagrangian(point, jax.lax.stop_gradient(frozen))
    point = stationary_point(_lagrangian, _inverse_hessian, point, frozen)
    value = optimal_value(_lagrangian, value, point, frozen)
    return Minimum(unit * point[0], unit * value, y / divisors, converged)


def maximise_linear(region: Inequalities, scores: jax.Array) -> Minimum:
    """The largest scores'lambda over the region, with multipliers for `Inequalities.bound`."""
    size = jax.lax.stop_gradient(jnp.max(jnp.abs(scores)))
    size = jnp.where(size > 0, size, 1)
    n, zeros = len(scores), jnp.zeros_like(scores)  # Weights that sum to 1 are each about 1 / n.
    x, value, y, converged = minimise(region.in_units_of(1 / n), -scores / size, zeros, 0.0)
    return Minimum(x / n, -size * value / n, size * y, converged)


def is_empty(region: Inequalities) -> jax.Array:
    """Whether every point misses some row by more than the solver's accuracy.

    It minimises the amount by which all rows must give way, unless 0 is in the region.
    """
    region, _ = jax.lax.stop_gradient(region).equilibrated()
    demand, dtype = jnp.max(region.rhs, initial=0), region.rhs.dtype

    def must_give_way() -> jax.Array:
        rows = list(range(region.n_rows))
        elastic = Inequalities.from_entries(
            jnp.append(region.values, jnp.ones(len(rows), dtype)),
            [*region.rows, *rows],
            [*region.columns, *[region.size] * len(rows)],
            region.rhs / demand,
            jnp.append(region.upper, jnp.inf),
        )
        zeros = jnp.zeros(elastic.size, dtype)
        found = minimise(elastic, zeros.at[-1].set(1), zeros, 0.0)
        return found.converged & (found.value > jnp.finfo(dtype).eps ** 0.6)

    return jax.lax.cond(demand > 0, must_give_way, lambda: jnp.asarray(False))
