"""From a kernel fit's arguments to its result: which program runs, and what it reports."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._base.compiling import compiled, is_eager
from ltk_jax._base.inputs import Faults, any_fault, not_finite, screened
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.bound import refusal_of, shortfall_of, verdict
from ltk_jax._duality.continuation import answered, asked_ratio
from ltk_jax._duality.gram import DenseGram
from ltk_jax._duality.result import Result, better, blank_if_refused, deliver, lacks_digits
from ltk_jax._duality.smooth import SmoothRisk
from ltk_jax._mkl import column_generation, compensated, ridge, smo, smooth_derivatives, smooth_loss
from ltk_jax._mkl.arguments import EarlierModel, KernelArguments
from ltk_jax._mkl.constrained import MISSES_BALL
from ltk_jax._mkl.derivatives import differentiable
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.results import KernelResult, MKLResult
from ltk_jax._mkl.solve import solve
from ltk_jax._mkl.weight_set import Ball
from ltk_jax._numerics import scalar_loops
from ltk_jax.constraints import Orthant
from ltk_jax.operators._pooled import PooledKernels
from ltk_jax.operators._psd import stack_faults
from ltk_jax.operators._stored import StoredKernels
from ltk_jax.operators._tiled import TiledKernels


class _Outcome(NamedTuple):
    result: Result
    faults: Faults
    gives_up: jax.Array | None  # whether the rounds did
    outlook: jax.Array | None


def run(given: KernelArguments, tol: Any, max_iter: Any, init: Any, name: str) -> Any:
    """`name` is the kernels' in messages: "gram" for one, which gives a `KernelResult`."""
    tol, max_iter = stopping_rule(tol, max_iter, given.kernels.dtype)
    faults, eager = screened(stopping_faults(tol, max_iter)), is_eager()
    # With zeros for no start, a cold fit and the warm ones after it share a program.
    is_closed_form = name == "gram" and given.standard.risk.is_square
    warm = given.warm_start(init) if init is not None or (eager and not is_closed_form) else None
    warm = None if is_closed_form else warm
    ratio = np.asarray(asked_ratio(init), tol.dtype) if eager else None
    program = _tiled_program if isinstance(given.kernels, TiledKernels) else _program
    program = functools.partial(
        program, tol=tol, max_iter=max_iter, faults=faults, earlier=warm, ratio=ratio, name=name
    )
    in_rounds = eager and _may_use_rounds(given, warm)
    found = program(given, n_spent=np.int32(0), eager=eager, in_rounds=in_rounds)
    again = functools.partial(program, eager=eager, in_rounds=False)
    if in_rounds and np.asarray(found.gives_up):
        found = again(given, n_spent=found.result.n_iter)
    if (
        eager
        and compensated.suits(given.kernels, given.standard.risk)
        and lacks_digits(found.result)
    ):
        later = again(dataclasses.replace(given, compensated=True), n_spent=found.result.n_iter)
        found = later._replace(result=better(found.result, later.result))
    return answered(init, deliver(found.result, found.faults), found.outlook)


def _may_use_rounds(given: KernelArguments, warm: EarlierModel | None) -> bool:
    """Only the host can see that rounds have given up, so no traced fit asks this."""
    if given.constraint is None and given.weight_set.is_fixed:
        kernels, risk = given.kernels, given.standard.risk
        return smo.suits(kernels, risk) and scalar_loops.suit(jax.tree.leaves(kernels)[0])
    if warm is None or not getattr(given.kernels, "reads_singly", False):
        return False
    if isinstance(given.standard.risk, SmoothRisk):
        return False
    if given.constraint is not None and not isinstance(given.constraint, Orthant):
        return False
    weight_set = given.weight_set
    if given.standard.units.priced:
        weight_set = dataclasses.replace(weight_set, ball=Ball.NONE)
    has_room = int(np.count_nonzero(warm[0])) <= column_generation.MOST_KEPT
    return has_room and column_generation.suits(weight_set, given.standard.risk)


def _solved(
    given: KernelArguments,
    tol: jax.Array,
    max_iter: jax.Array,
    faults: Faults,
    earlier: EarlierModel | None,
    ratio: Any,
    n_spent: Any,
    name: str,
    eager: bool,
    in_rounds: bool,
) -> _Outcome:
    """`n_spent` steps have been taken already. The `outlook` is at gamma times `ratio`.

    An `eager` call needs no derivatives, and raises where a traced one needs NaN.
    """
    problem, units, bad, empty = given.problem()
    bad |= faults
    warm = None
    if earlier is not None:
        weights, coef = earlier[0] / units.weights, earlier[1].reshape(problem.risk.y.shape)
        warm = Model(weights, coef / units.coef, units.standard_intercept(earlier[2]))
    allowed = jnp.where(any_fault(bad | empty), 0, max_iter - n_spent)
    gives_up, is_smooth = None, isinstance(problem.risk, SmoothRisk)
    if is_smooth:
        solution, n_iter = smooth_loss.solve(solve, problem, tol, allowed, warm)
    elif in_rounds and warm is not None and problem.weight_set.is_fixed:
        solution, n_iter = smo.solve(problem, tol, allowed, warm)
        gives_up = ~(problem.gap(solution) <= tol) & (n_iter < allowed)
    elif in_rounds and warm is not None:
        solution, n_iter, gives_up = column_generation.solve_in_rounds(problem, tol, allowed, warm)
    else:
        solution, n_iter = solve(problem, tol, allowed, warm, ratio=ratio)
    n_iter += n_spent
    fixed = lax.stop_gradient(problem)
    gap = fixed.gap(solution)
    if given.constraint is not None:
        null_loss = fixed.risk.null_value()
        empty[MISSES_BALL] = problem.weight_set.misses_ball(solution.bound.value, null_loss)
    broken, not_psd = _kernel_faults(given, fixed, solution, gap, name)
    bad[f"{name} contains NaN or infinity. Look for missing features."] = broken

    linear_coef = None
    if solution.decomposition is not None and problem.is_factored:
        solution, linear_coef = ridge.in_features(problem, solution, tol, eager)
        gap = fixed.gap(lax.stop_gradient(solution))
        linear_coef = (linear_coef * units.norm).reshape(*linear_coef.shape[:2], *given.outputs)
    elif not eager:
        attach = smooth_derivatives.differentiable if is_smooth else differentiable
        solution = attach(problem, solution)
    (weights, coef, intercept), scores = solution.model, solution.scores
    each, groups = weights, None
    if isinstance(pooled := problem.kernels, PooledKernels):
        members = MKLProblem(pooled.members, problem.risk, problem.gamma, given.weight_set)
        each, scores, groups = pooled.spread(weights), members.scores_at(coef), pooled.index
    norms = each * root(scores / problem.gamma) * units.norm
    fields = units.fields(
        given.outputs, intercept, solution.bound.coef, solution.objective, solution.lower_bound
    )
    statuses = shortfall_of(n_iter, max_iter), refusal_of(bad, empty, not_psd)
    fields |= verdict(gap, tol, *statuses, separated=fixed.risk.is_separated(intercept))
    fields |= {"coef": (coef * units.coef).reshape(-1, *given.outputs), "n_iter": n_iter}
    result: Result = MKLResult(
        **fields,
        weights=weights * units.weights,
        norms=norms,
        _groups=groups,
        _linear_coef=linear_coef,
    )
    if name == "gram":
        result = KernelResult(**fields, norm=norms[0])
    result = result if eager else blank_if_refused(result, given)
    return _Outcome(result, bad | empty | not_psd, gives_up, solution.outlook)


_program = compiled("name", "eager", "in_rounds")(_solved)
_tiled_program = compiled("name", "eager", "in_rounds", measures_pairs=True)(_solved)


def _kernel_faults(
    given: KernelArguments, problem: MKLProblem, solution: Solution, gap: jax.Array, name: str
) -> tuple[jax.Array, Faults]:
    """Whether the kernels are not finite; and for a stack, what shows that they are no kernels."""
    kernels = lax.stop_gradient(given.kernels)
    if not isinstance(kernels, StoredKernels):
        missing = jnp.any(jnp.isnan(kernels.diagonals()))
        return missing | not_finite(problem.kernels.diagonals()), Faults()
    # The barrier keeps XLA from checking a constant stack while it compiles.
    grams, diagonals = lax.optimization_barrier((kernels.grams, kernels.diagonals()))
    weights, coef, _ = solution.model
    # A bad entry always reaches the gap, so only then is the stack read again to look for one.
    broken = lax.cond(jnp.isfinite(gap), lambda: jnp.asarray(False), lambda: not_finite(grams))
    # One kernel is checked as it is, which need not wait for the solve.
    learned: Any = DenseGram(grams[0]) if len(grams) == 1 else problem.kernels.combine(weights)
    revealed = len(grams) > 1 and problem.reveals_indefinite(coef, solution.scores)
    counted = problem.risk.weight[:, 0] > 0
    return broken, stack_faults(name, grams, diagonals, learned.matrix, counted, revealed)
