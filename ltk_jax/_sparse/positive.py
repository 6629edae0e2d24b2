"""beta >= 0 for the methods that know no signs: an active-set method around any of them.

Each round solves with some coefficients held at zero. It then goes from the last feasible point
towards that answer, holds those that reach zero on the way, and frees those that would gain.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._mkl.problem import Solution
from ltk_jax._mkl.smooth_loss import bound_at
from ltk_jax._sparse.problem import Attempt, SparseProblem, Warm

_LENGTHS = 0.5 ** np.arange(8)
_MOST_STEPS = 200  # of the method, in one round
_PATIENCE = 25  # rounds without progress that count as a stall


class _Feasible(NamedTuple):
    """beta >= 0 and an intercept, with a bound on their penalty."""

    coef: jax.Array
    intercept: jax.Array
    penalty: jax.Array


class _Search(NamedTuple):
    free: jax.Array
    point: _Feasible
    least: jax.Array  # of the objectives so far
    best: Attempt
    idle: jax.Array


def attempt(
    method: Callable[..., Attempt],
    problem: SparseProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Warm | None,
) -> Attempt:
    """A round counts as one iteration."""
    risk, columns, totals = problem.risk, problem.columns, problem.columns.totals
    steps = jnp.where(max_iter > 0, _MOST_STEPS, 0).astype(max_iter.dtype)

    def clipped(point: _Feasible) -> tuple[_Feasible, jax.Array]:
        """With no negative coefficient, which cannot raise the penalty; and its objective."""
        coef = jnp.where(totals(point.coef) > 0, point.coef, 0)
        loss = risk.value(columns.apply(coef) + risk.unpenalised(point.intercept))
        return point._replace(coef=coef), loss + point.penalty

    def advance(state: _Search) -> _Search:
        found = method(problem.masked(state.free), tol / 4, steps, warm)
        solution, is_first = found.solution, state.best.n_iter == 0
        loss = risk.value(solution.fitted + risk.unpenalised(solution.model.intercept))
        end = _Feasible(found.coef, solution.model.intercept, solution.objective - loss)
        start = select(is_first, end, state.point)
        here, there = totals(start.coef), totals(end.coef)
        reach = jnp.where(there < 0, jnp.maximum(divide(here, here - there), 0), 2)
        lengths = jnp.maximum(jnp.append(_LENGTHS.astype(tol.dtype), 0), jnp.min(reach, initial=1))
        points, values = jax.vmap(
            lambda t: clipped(jax.tree.map(lambda a, b: (1 - t) * a + t * b, start, end))
        )(lengths)
        chosen, is_feasible = jnp.argmin(values), jnp.all(there >= 0)
        fell = values[chosen] < state.least * (1 - tol / 4)
        gains = columns.correlate(solution.bound.coef) > 0
        free = (state.free & (reach > lengths[chosen])) | (gains & (fell | is_feasible))

        coef, objective = points.coef[0], jnp.where(is_feasible, solution.objective, values[0])
        solution = _certified(problem, solution, state.free)._replace(objective=objective)
        old = state.best.solution
        # A clipped answer is no stationary point, and so has no derivatives of its own.
        cost = (objective + solution.rounding) * jnp.where(is_feasible, 1 - tol / 2, 1)
        kept = select(
            is_first | (cost <= old.objective + old.rounding),
            (coef, solution),
            (state.best.coef, old),
        )
        higher = is_first | (solution.bound.value > old.bound.value)
        solution = kept[1]._replace(bound=select(higher, solution.bound, old.bound))
        n_iter, idle = state.best.n_iter + 1, jnp.where(fell, 0, state.idle + 1)
        done = (problem.gap(solution) <= tol) & (is_feasible | (idle > 2))
        done |= jnp.all(free == state.free) | (idle > _PATIENCE) | (n_iter >= max_iter)
        best = Attempt(kept[0], solution, n_iter, done | jnp.isnan(objective))
        point = jax.tree.map(lambda x: x[chosen], points)
        return _Search(free, point, jnp.fmin(values[chosen], state.least), best, idle)

    (coef, constant, z), count = problem.start(None), jnp.zeros_like(max_iter)
    free = columns.correlate(jax.grad(risk.value)(z)) < 0
    if warm is not None:
        gains = (totals(warm[0]) > 0) | (columns.correlate(warm[1].coef) > 0)
        free = jnp.where(jnp.any(warm[0] > 0), gains, free)
    best = Attempt(coef, problem.unsolved(), count, jnp.asarray(False))
    first = _Search(free, _Feasible(coef, constant, 0 * tol), 0 * tol + jnp.inf, best, count)
    best = lax.while_loop(lambda state: ~state.best.settled, advance, first).best
    is_settled = problem.gap(best.solution) <= tol
    return best._replace(n_iter=jnp.minimum(best.n_iter, max_iter), settled=is_settled)


def _certified(problem: SparseProblem, solution: Solution, free: jax.Array) -> Solution:
    """With a bound that also holds where the coefficients outside `free` are positive."""
    (weights, _, intercept), bound = solution.model, solution.bound
    covers = jnp.all(free | (problem.columns.correlate(bound.coef) <= 0))
    about = problem.about(solution.fitted + problem.risk.unpenalised(intercept))
    c = about.risk.feasible(problem.dual_scale * bound.coef) / problem.dual_scale
    kernels = about.masked(problem.columns.correlate(c) > 0).over_kernels()
    whole = bound_at(kernels, weights, c, bound.multipliers)
    return solution._replace(bound=select(covers & (bound.value > whole.value), bound, whole))
