"""Solve a task fit: cheap steps while they pay, and Newton's method after that.

Posing the problem, each method, and concluding are compiled apart. So an eager call never compiles
a method that it does not need, and fits that pose the same kind of problem share the methods.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, finite
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, cast, is_traced, raise_first
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.bound import Status, verdict
from ltk_jax._duality.result import blank_if_refused, deliver
from ltk_jax._duality.units import Units
from ltk_jax._multitask import results
from ltk_jax._multitask.arguments import TaskArguments, refusal_of
from ltk_jax._multitask.derivatives import differentiable
from ltk_jax._multitask.descent import descend
from ltk_jax._multitask.feature_kernel import DiagonalKernel
from ltk_jax._multitask.mixture import PairPenalty, StackPenalty
from ltk_jax._multitask.multipliers import refine
from ltk_jax._multitask.penalty import ClusterPenalty, ColumnPenalty
from ltk_jax._multitask.problem import TaskCandidate, TaskProblem
from ltk_jax._multitask.typical import typical_task
from ltk_jax._numerics import linalg

MAX_ITER = 2000


class _PosedTasks(NamedTuple):
    """A problem, with what leads back to the caller's units and origins.

    With more columns than rows, W lies in the `span` of the rows, (d, m), and the methods are given
    the `narrow` problem in its coordinates.
    """

    problem: TaskProblem
    narrow: TaskProblem | None
    span: jax.Array | None
    units: Units
    centres: jax.Array
    levels: jax.Array
    max_iter: jax.Array
    refusal: jax.Array


def warm_fields(init: Any, dtype: Any, **shapes: tuple[int, ...]) -> dict[str, Any] | None:
    """The fields of an earlier result that a fit starts from, if there is one."""
    if init is None:
        return None
    if any(np.shape(getattr(init, name, ())) != shape for name, shape in shapes.items()):
        wanted = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"init must be the result of a fit of the same size, with {wanted}. "
            "Leave it as None to start afresh."
        )
    return {name: cast(getattr(init, name), "init", dtype) for name in shapes}


def solve(given: TaskArguments, tol: Any, max_iter: Any, warm: Any, plain: bool = False) -> Any:
    """The result that suits the relatedness, or if `plain` one without it."""
    tol, max_iter = stopping_rule(tol, max_iter, given.X.dtype)
    posed, start, faults = _pose(given, tol, max_iter, warm)
    best, n_iter = _minimise(posed, start, tol, faults)
    return deliver(_conclude(posed, best, tol, n_iter, shape=given.shape, plain=plain), Faults())


def fits_along(given: TaskArguments, factors: Any, tol: Any, max_iter: Any) -> Iterator[Any]:
    """Eager fits at gamma times each factor. The problem is posed once, and none warns."""
    tol, max_iter = stopping_rule(tol, max_iter, given.X.dtype)
    posed, best, faults = _pose(given, tol, max_iter, None)
    gamma, unknown = np.asarray(posed.problem.gamma), best.gap
    for own in np.asarray(gamma * factors, gamma.dtype):
        problem, narrow = (x and dataclasses.replace(x, gamma=own) for x in posed[:2])
        posed = posed._replace(problem=problem, narrow=narrow)
        best, n_iter = _minimise(posed, dataclasses.replace(best, gap=unknown), tol, faults)
        yield _conclude(posed, best, tol, n_iter, shape=given.shape, plain=False)


def _minimise(
    posed: _PosedTasks, start: TaskCandidate, tol: Any, faults: Faults
) -> tuple[TaskCandidate, jax.Array]:
    problem, start, goal = constant((posed.narrow or posed.problem, start, tol))
    best, n_iter = descend(problem, start, goal, posed.max_iter)
    raise_first(faults)  # Only now, so that the descent is dispatched while the problem is posed.
    if is_traced(best.gap) or not np.asarray(best.gap) <= np.asarray(goal):
        best, n_iter = refine(problem, best, goal, n_iter, posed.max_iter)
    return best, n_iter


@compiled()
def _pose(given: TaskArguments, tol: jax.Array, max_iter: jax.Array, warm: dict | None) -> tuple:
    """The problem, a start that has no gap yet, and the faults. A refused one gets no steps."""
    problem, units, centres, refusals = given.problem()
    refusal, faults = refusal_of({Status.BAD_INPUT: stopping_faults(tol, max_iter)}, *refusals)
    rows, risk, penalty, narrow, span = problem.rows, problem.risk, problem.penalty, None, None
    if len(given.X) < given.X.shape[1] and not isinstance(penalty, ColumnPenalty):
        X = rows.X[0] if len(rows.X) == 1 else rows.layout.untile(rows.X)
        span = linalg.qr(constant(X).T)[0]
        narrow = dataclasses.replace(problem, rows=rows.holding(rows.X @ span))

    c, intercept = jnp.zeros_like(risk.y), None
    V = U = jnp.zeros_like((narrow or problem).collect(c))
    eigen = penalty.at_zero(V)
    if warm is not None:
        warm = finite(warm)
        c = (risk.weight > 0) * rows.layout.tile(warm["dual_coef"].ravel()) / units.coef
        V = U = (narrow or problem).collect(c)  # which is optimal if D is the identity
        if "coef" in warm:
            coef = warm["coef"] if span is None else warm["coef"] @ span
            V = penalty.parts(coef / units.norm, warm.get("weights"))
            intercept = warm["intercept"] + jnp.sum(centres * warm["coef"], axis=1)
            intercept = (intercept - given.levels) / units.y * (risk.means(1) > 0)
        # An optimal (V, U) is a fixed point of the prox at any shift. A small one trusts V.
        eps = jnp.finfo(c.dtype).eps
        shift = eps**0.5 * penalty.largest(c.dtype)
        shift *= jnp.fmin(1, jnp.linalg.norm(V) / (shift * jnp.linalg.norm(U)) + eps)
        V, U, eigen = penalty.prox(V + shift * U, shift)
    t, unknown = risk.split(2 * problem.gamma * c), [jnp.full_like(tol, jnp.inf)] * 3
    start = TaskCandidate(V, risk.first_intercepts(intercept), U, eigen, t, c, *unknown)
    max_iter = jnp.where(refusal == Status.CONVERGED, max_iter, 0)
    posed = _PosedTasks(problem, narrow, span, units, centres, given.levels, max_iter, refusal)
    return posed, start, faults


@compiled("shape", "plain")
def _conclude(
    posed: _PosedTasks, best: TaskCandidate, tol: Any, n_iter: Any, shape: tuple, plain: bool
) -> results.TaskResult:
    problem, _, span, units, centres, levels, max_iter, refusal = posed
    if span is not None:
        basis = None if best.eigen.basis is None else span @ best.eigen.basis
        eigen = dataclasses.replace(best.eigen, basis=basis)
        best = dataclasses.replace(best, V=best.V @ span.T, U=best.U @ span.T, eigen=eigen)
    solution, penalty = differentiable(problem, best), problem.penalty
    coef, intercept, typical = solution.coef * units.norm, solution.intercept * units.y, None
    if problem.risk.fit_intercept:
        typical = typical_task(problem, solution, units, centres, levels)
        has_rows = problem.risk.means(1) > 0
        centres = jnp.where(has_rows[:, None], centres, typical.mean_row)
        intercept = jnp.where(has_rows, intercept + levels, typical.level)
        intercept -= jnp.sum(centres * coef, 1)
    shortfall = jnp.where(n_iter >= max_iter, Status.MAX_ITER, Status.STALLED)
    fields: dict[str, Any] = dict(
        coef=coef,
        intercept=intercept,
        objective=units.objective(solution.objective),
        dual_coef=problem.rows.layout.untile(solution.dual_coef).reshape(shape) * units.coef,
        lower_bound=units.objective(best.lower_bound + (solution.objective - best.objective)),
        n_iter=n_iter,
        _typical=typical,
        **verdict(best.gap, tol, shortfall, refusal),
    )
    if plain:
        result = results.TaskResult(**fields)
    elif isinstance(penalty, PairPenalty | StackPenalty):
        scale = getattr(penalty, "scale", None)
        result = results.TaskMixtureResult(**fields, weights=solution.kernel, _scale=scale)
    elif isinstance(penalty, ClusterPenalty):
        fields |= {"_kernel": solution.kernel, "_mean": penalty.mean}
        result = results.TaskClustersResult(**fields, n_clusters=penalty.n_clusters)
    else:
        kernel, d = solution.kernel, coef.shape[1]
        if penalty.diagonal:
            kernel = DiagonalKernel(*(jnp.broadcast_to(x, d) for x in (kernel, best.eigen.scores)))
        result = results.TaskFeaturesResult(**fields, _kernel=kernel, importances=kernel.values())
    return blank_if_refused(result, problem)
