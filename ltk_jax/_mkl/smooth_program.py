"""The program of a kernel fit whose loss has no conjugate."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, screened
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.bound import refusal_of, shortfall_of, verdict
from ltk_jax._duality.result import Result, blank_if_refused, deliver
from ltk_jax._duality.smooth import SmoothRisk
from ltk_jax._mkl import program, smooth_loss
from ltk_jax._mkl.arguments import EarlierModel, KernelArguments
from ltk_jax._mkl.constrained import MISSES_BALL
from ltk_jax._mkl.problem import MKLProblem, Model
from ltk_jax._mkl.results import KernelResult, MKLResult
from ltk_jax._mkl.smooth_derivatives import differentiable
from ltk_jax._mkl.solve import solve
from ltk_jax.operators._pooled import PooledKernels


def run(given: KernelArguments, tol: Any, max_iter: Any, init: Any, name: str) -> Any:
    """`program.run`, for every loss."""
    if not isinstance(given.standard.risk, SmoothRisk):
        return program.run(given, tol, max_iter, init, name)
    tol, max_iter = stopping_rule(tol, max_iter, given.kernels.dtype)
    faults = screened(stopping_faults(tol, max_iter))
    return deliver(*_solved(given, tol, max_iter, faults, given.warm_start(init), name=name))


@compiled("name")
def _solved(
    given: KernelArguments,
    tol: jax.Array,
    max_iter: jax.Array,
    faults: Faults,
    earlier: EarlierModel,
    name: str,
) -> tuple[Result, Faults]:
    problem, units, bad, empty = given.problem()
    fixed, bad = lax.stop_gradient(problem), bad | faults
    coef = earlier[1].reshape(problem.risk.y.shape) / units.coef
    warm = Model(earlier[0] / units.weights, coef, units.standard_intercept(earlier[2]))
    allowed = jnp.where(any_fault(bad | empty), 0, max_iter)
    solution, n_iter = smooth_loss.solve(solve, fixed, tol, allowed, warm)
    gap, null_loss = fixed.gap(solution), fixed.risk.null_value()
    if given.constraint is not None:
        empty[MISSES_BALL] = problem.weight_set.misses_ball(solution.bound.value, null_loss)
    broken, not_psd = program._kernel_faults(given, fixed, solution, gap, name)
    bad[f"{name} contains NaN or infinity. Look for missing features."] = broken

    solution = differentiable(problem, solution)
    (weights, coef, intercept), scores = solution.model, solution.scores
    each, groups = weights, None
    if isinstance(pooled := problem.kernels, PooledKernels):
        members = MKLProblem(pooled.members, problem.risk, problem.gamma, given.weight_set)
        each, scores, groups = pooled.spread(weights), members.scores_at(coef), pooled.index
    norms = each * root(scores / problem.gamma) * units.norm
    fields = units.fields(
        given.outputs, intercept, solution.bound.coef, solution.objective, solution.lower_bound
    )
    fields |= verdict(gap, tol, shortfall_of(n_iter, max_iter), refusal_of(bad, empty, not_psd))
    fields |= {"coef": (coef * units.coef).reshape(-1, *given.outputs), "n_iter": n_iter}
    result: Result = KernelResult(**fields, norm=norms[0])
    if name != "gram":
        result = MKLResult(**fields, weights=weights * units.weights, norms=norms, _groups=groups)
    return blank_if_refused(result, given), bad | empty | not_psd
