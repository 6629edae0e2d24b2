"""The method for every set, loss and gamma: the interior point of the kernel fits."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import select
from ltk_jax._duality.smooth import SmoothRisk
from ltk_jax._mkl import interior_point, smooth_loss
from ltk_jax._mkl.problem import Model, Solution
from ltk_jax._sparse import blocks, positive
from ltk_jax._sparse.problem import Attempt, SparseProblem, Warm, best_constant

_PATIENCE = 3  # blocks without progress that count as a stall


def attempt(
    problem: SparseProblem, tol: jax.Array, max_iter: jax.Array, warm: Warm | None = None
) -> Attempt:
    if problem.block_size < problem.n_columns:
        return _by_blocks(problem, tol, max_iter, warm)
    if problem.positive:
        return positive.attempt(attempt, problem, tol, max_iter, warm)
    solve: Callable[..., tuple[Solution, jax.Array]] = interior_point.solve
    if isinstance(problem.risk, SmoothRisk):
        solve = functools.partial(smooth_loss.solve, solve)
    found, n_iter = solve(problem.over_kernels(), tol, max_iter, warm and warm[1])
    coef = problem.coefficients(found.model) if found.linear_coef is None else found.linear_coef
    found = found._replace(linear_coef=None, bound=found.bound._replace(weights=None))
    if not problem.squared and problem.constraint._is_cone(problem.n_columns):
        # Just above `max_gamma`, an interior point can narrowly miss beta = 0.
        risk, (weights, c, intercept), active = problem.risk, found.model, found.active
        intercept = best_constant(risk) if risk.basis is None else intercept
        zero = found._replace(
            model=Model(jnp.zeros_like(weights), c, intercept),
            active=active._replace(x=jnp.zeros_like(active.x), free=jnp.zeros_like(active.free)),
            fitted=jnp.zeros_like(found.fitted),
            objective=risk.value(risk.unpenalised(intercept)),
            rounding=jnp.zeros_like(found.rounding),
        )
        coef, found = select(
            zero.objective <= found.objective, (jnp.zeros_like(coef), zero), (coef, found)
        )
    return Attempt(coef, found, n_iter, problem.gap(found) <= tol)


def compensated_attempt(
    problem: SparseProblem, tol: jax.Array, max_iter: jax.Array, warm: Warm | None
) -> Attempt:
    problem = dataclasses.replace(problem, risk=problem.risk.compensated(), compensated=True)
    return attempt(problem, tol, max_iter, warm)


def _by_blocks(
    problem: SparseProblem, tol: jax.Array, max_iter: jax.Array, warm: Warm | None
) -> Attempt:
    """Solve on the columns in use and the most promising others, and certify over all of them."""
    risk, d = problem.risk, problem.n_columns
    State = tuple[Attempt, jax.Array, jax.Array]  # with each column's rank, and the idle rounds

    def advance(state: State) -> State:
        best, rank, idle = state
        chosen = blocks.best_columns(rank, problem.block_size)
        found = attempt(blocks.narrowed(problem, chosen), tol / 2, max_iter - best.n_iter)
        found = blocks.widened(found, chosen, d)
        solution = found.solution
        about = problem.about(solution.fitted + risk.unpenalised(solution.model.intercept))
        whole = about.bound(problem.dual_scale * solution.bound.coef, found.coef)
        bound = solution.bound._replace(value=whole.value, coef=whole.dual_coef)
        solution, n_iter = solution._replace(bound=bound), best.n_iter + found.n_iter
        advanced = solution.objective < best.solution.objective * (1 - tol)
        idle = jnp.where(advanced | (bound.value > best.solution.bound.value), 0, idle + 1)
        settled = (problem.gap(solution) <= tol) | (n_iter >= max_iter) | (idle >= _PATIENCE)
        settled |= ~jnp.isfinite(solution.objective) | (found.n_iter == 0)
        rank = jnp.where(solution.model.weights > 0, jnp.inf, whole.forms)
        return Attempt(found.coef, solution, n_iter, settled), rank, idle

    (coef, _, z), count = problem.start(None), jnp.zeros_like(max_iter)
    rank = problem.squares(problem.admissible(-problem.columns.correlate(jax.grad(risk.value)(z))))
    rank = rank if warm is None else jnp.where(warm[1].weights > 0, jnp.inf, rank)
    first = Attempt(coef, problem.unsolved(), count, jnp.asarray(False)), rank, count
    return lax.while_loop(lambda state: ~state[0].settled, advance, first)[0]
