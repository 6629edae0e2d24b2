"""Solve a `TaskProblem`: cheap steps while they pay, and Newton's method after that.

Posing a problem, each method, and concluding are compiled apart. So an eager call never compiles
a method that it does not need, and fits that pose the same kind of problem share the methods.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, is_traced, raise_first
from ltk_jax._duality.arguments import stopping_faults
from ltk_jax._duality.result import Status, deliver, verdict
from ltk_jax._multitask.arguments import refusal_of
from ltk_jax._multitask.derivatives import differentiable
from ltk_jax._multitask.descent import descend
from ltk_jax._multitask.multipliers import refine
from ltk_jax._multitask.penalty import Frame
from ltk_jax._multitask.problem import Candidate, TaskProblem
from ltk_jax._multitask.results import TaskResult


class Start(NamedTuple):
    """V, the intercepts (T,) of the rows as they were given, and c (m,)."""

    V: jax.Array
    intercept: jax.Array
    dual_coef: jax.Array


class Posed(NamedTuple):
    """A problem that is ready to solve. `notes` is whatever else its fit needs to conclude."""

    problem: TaskProblem
    means: jax.Array
    start: Start
    tol: jax.Array
    max_iter: jax.Array
    refusal: jax.Array
    notes: Any


def pose(
    problem: TaskProblem,
    means: jax.Array,
    faults: list[dict[Status, Faults]],
    stopping: tuple[jax.Array, jax.Array],
    warm: Start | None,
    notes: Any,
) -> tuple[Posed, Faults]:
    """Check the values, and choose the start. A problem that is refused gets no steps."""
    refusal, listed = refusal_of({Status.BAD_INPUT: stopping_faults(*stopping)}, *faults)
    if warm is None:
        c = jnp.zeros_like(problem.risk.y)
        start = Start(problem.penalty.lower(0 * means), problem.risk.first_intercepts(None), c)
    else:
        V, intercept, c = (jnp.where(jnp.isfinite(x), x, 0) for x in warm)
        intercept += jnp.sum(means * problem.penalty.lift(V), axis=1)
        start = Start(V, problem.risk.first_intercepts(intercept), c)
    max_iter = jnp.where(refusal == Status.CONVERGED, stopping[1], 0)
    return Posed(problem, means, start, stopping[0], max_iter, refusal, notes), listed


def run(posed: Posed, faults: Faults, finish: Callable[[Posed, Candidate, jax.Array], Any]) -> Any:
    """Solve, and hand over the result that `finish` makes of the best candidate and its steps."""
    raise_first(faults)
    given = posed.problem, posed.start, posed.tol, posed.max_iter
    problem, start, tol, max_iter = lax.stop_gradient(given) if is_traced(given) else given
    best, n_iter, unfinished = _begin(problem, start, tol, max_iter)
    if is_traced(unfinished) or unfinished:
        best, n_iter = _go_on(problem, best, tol, n_iter, max_iter)
    return deliver(finish(posed, best, n_iter), Faults())


@compiled()
def _begin(
    problem: TaskProblem, start: Start, tol: jax.Array, max_iter: jax.Array
) -> tuple[Candidate, jax.Array, jax.Array]:
    best, n_iter = _first_candidate(problem, start), jnp.zeros_like(max_iter)
    if not problem.risk.has_kinks:
        best, n_iter = descend(problem, best, tol, max_iter)
    return best, n_iter, (best.gap > tol) & (n_iter < max_iter)


_go_on = compiled()(refine)


def _first_candidate(problem: TaskProblem, start: Start) -> Candidate:
    """An optimal (V, U) is a fixed point of the prox at any shift. A small one trusts V."""
    dtype, c = problem.gamma.dtype, start.dual_coef
    eps, U = jnp.finfo(dtype).eps, problem.collect(c)
    shift = eps**0.5 * problem.penalty.largest(dtype)
    shift *= jnp.fmin(1, jnp.linalg.norm(start.V) / (shift * jnp.linalg.norm(U)) + eps)
    V, U, frame = problem.penalty.prox(start.V + shift * U, shift)
    t = problem.risk.split(2 * problem.gamma * c)
    return problem.certify(V, start.intercept, U, frame, t)


def conclude(
    posed: Posed, best: Candidate, n_iter: jax.Array
) -> tuple[TaskResult, jax.Array, Frame]:
    """The common fields and D, with their derivatives, and D's frame."""
    solved, frame = differentiable(posed.problem, best)
    shortfall = jnp.where(n_iter >= posed.max_iter, Status.MAX_ITER, Status.STALLED)
    result = TaskResult(
        coef=solved.coef,
        intercept=solved.intercept - jnp.sum(posed.means * solved.coef, axis=1),
        objective=solved.objective,
        dual_coef=solved.dual_coef,
        lower_bound=best.lower_bound + (solved.objective - best.objective),
        n_iter=n_iter,
        **verdict(best.gap, posed.tol, shortfall, posed.refusal),
    )
    return result, solved.kernel, frame
