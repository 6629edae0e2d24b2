"""Fits with one kernel, and with the best combination of finitely many."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, not_finite
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.result import Result, Status, blank_if_refused, deliver, verdict
from ltk_jax._mkl import arguments
from ltk_jax._mkl.constrained import MISSES_BALL, constrained, priced, set_faults
from ltk_jax._mkl.derivatives import scores_of
from ltk_jax._mkl.problem import Model, Problem
from ltk_jax._mkl.results import KernelResult, MKLResult
from ltk_jax._mkl.solution import fit
from ltk_jax.constraints import Constraint
from ltk_jax.losses import Loss, Square
from ltk_jax.operators import LowRankKernels
from ltk_jax.operators._pooled import PooledKernels
from ltk_jax.operators._psd import stack_faults
from ltk_jax.operators._stored import StoredKernels


def fit_kernel(
    gram: Any,
    y: Any,
    gamma: Any,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = 200,
    init: Result | None = None,
) -> KernelResult:
    """E(K) = min over c, b of sum_i w_i L(y_i, (K c)_i + b) + gamma c'K c.

    The square loss gives kernel ridge regression, and the hinge an SVM with C = 1 / (2 gamma).

    Args:
        gram: K, symmetric and positive semidefinite, (m, m).
        y, gamma, loss, sample_weight, fit_intercept, tol, max_iter, init: As in `fit_mkl`.

    >>> import ltk_jax as ltk
    >>> result = ltk.fit_kernel([[1, 0], [0, 3]], [2, 4], gamma=1.0)
    >>> result.coef.round(6).tolist(), bool(result.converged)
    ([1.0, 1.0], True)
    """
    kernels = arguments.as_single_kernel(gram)
    problem, outputs = arguments.make_problem(
        kernels, y, gamma, jnp.inf, loss, sample_weight, fit_intercept
    )
    result = _fit(problem, None, tol, max_iter, init, _Form(outputs, "gram"))
    shared = {name: getattr(result, name) for name in Result.__annotations__}
    return KernelResult(**shared, norm=result.norms[0])


def fit_mkl(
    grams: Any,
    y: Any,
    gamma: Any,
    *,
    p: Any = 1.0,
    constraint: Constraint | None = None,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = 200,
    init: Result | None = None,
) -> MKLResult:
    """Minimise E(sum_j lambda_j K_j) over lambda in Lambda with ||lambda||_p <= 1.

    With no constraint and q = 2p / (p + 1), this is the same as minimising
    sum_i w_i L(y_i, sum_j f_j(x_i) + b) + gamma (sum_j ||f_j||^q)^(2/q).

    Args:
        grams: The kernels, each symmetric and positive semidefinite, (n, m, m), or one of
            `ltk_jax.operators`. Their dtype is the computation's.
        y: The targets, (m,), or (m, k) for outputs that share the weights.
        gamma: The penalty's strength, positive.
        p: At least 1. At 1 few kernels are kept; at `inf` every weight is as near 1 as
            Lambda allows. None drops the ball, and needs a bounded Lambda.
        constraint: Lambda, one of `ltk_jax.constraints`, with a coordinate for each kernel. By
            default it is all of lambda >= 0.
        loss: One of `ltk_jax.losses`.
        sample_weight: w, (m,), zero or more. By default all ones.
        fit_intercept: Whether to fit b, which is not penalised.
        tol: The relative gap to reach: by default 1e-6 in float64 and 1e-3 in float32.
        max_iter: The most Newton steps to take.
        init: An earlier result of the same size, to start from.

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give a `status` instead.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X = np.random.default_rng(0).normal(size=(30, 3))
    >>> grams = np.stack([np.outer(column, column) for column in X.T])
    >>> result = ltk.fit_mkl(grams, 3 * X[:, 0] - X[:, 2], gamma=0.01)
    >>> np.round(result.weights.tolist(), 2).tolist(), bool(result.gap <= 1e-6)
    ([0.75, 0.0, 0.25], True)
    """
    problem, outputs = arguments.make_problem(
        arguments.as_kernels(grams), y, gamma, p, loss, sample_weight, fit_intercept
    )
    constraint = arguments.checked_constraint(constraint, problem, is_priced=False)
    return _fit(problem, constraint, tol, max_iter, init, _Form(outputs))


def fit_structured_mkl(
    grams: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = 200,
    init: Result | None = None,
) -> MKLResult:
    """Minimise sum_i w_i L(y_i, sum_j f_j(x_i) + b) + gamma Omega(||f_1||, ..., ||f_n|| | Lambda).

    The weights are not normalised: they are the lambda in Lambda that attains Omega, in the units
    of the norms. A large enough gamma makes every f_j zero.

    Args:
        grams: The kernels, each symmetric and positive semidefinite, (n, m, m).
        constraint: Lambda, one of `ltk_jax.constraints`, with a coordinate for each kernel.
        y, gamma, loss, sample_weight, fit_intercept, tol, max_iter, init: As in `fit_mkl`.

    >>> import ltk_jax as ltk
    >>> grams = [[[1, 0], [0, 0]], [[0, 0], [0, 1]]]
    >>> result = ltk.fit_structured_mkl(grams, [1, 7], 5.0, ltk.constraints.Wedge())
    >>> result.weights.round(3).tolist(), result.norms.round(3).tolist()
    ([2.5, 2.5], [0.5, 3.5])
    """
    problem, outputs = arguments.make_problem(
        arguments.as_kernels(grams), y, gamma, 1, loss, sample_weight, fit_intercept
    )
    checked = arguments.checked_constraint(constraint, problem, is_priced=True)
    return _fit(problem, checked, tol, max_iter, init, _Form(outputs, is_priced=True))


class _Form(NamedTuple):
    """The shape of y's outputs, the kernels' name in messages, and whether the penalty is Omega."""

    outputs: tuple[int, ...]
    name: str = "grams"
    is_priced: bool = False


def _fit(
    problem: Problem, constraint: Constraint | None, tol: Any, max_iter: Any, init: Any, form: _Form
) -> MKLResult:
    tol, max_iter = stopping_rule(tol, max_iter, problem.kernels.dtype)
    warm = arguments.warm_model(init, problem, form.outputs, constraint)
    return deliver(*_checked_fit(problem, constraint, tol, max_iter, warm, form=form))


@compiled("form")
def _checked_fit(
    stated: Problem,
    constraint: Constraint | None,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None,
    form: _Form,
) -> tuple[MKLResult, Faults]:
    if isinstance(stated.kernels, LowRankKernels) and isinstance(stated.risk.loss, Square):
        kernels = stated.kernels._for_row_weights(stated.risk.weight[:, 0])
        stated = dataclasses.replace(stated, kernels=kernels)
    bad = Faults({**arguments.problem_faults(stated), **stopping_faults(tol, max_iter)})
    problem, empty, not_psd = priced(stated) if form.is_priced else stated, Faults(), Faults()
    if constraint is not None:
        problem = constrained(problem, constraint, form.is_priced)
        bad_set, empty = set_faults(problem, constraint, stated.weight_set.n)
        bad.update(bad_set)
    fitted = fit(problem, tol, jnp.where(any_fault(bad) | any_fault(empty), 0, max_iter), warm)
    if constraint is not None:
        empty[MISSES_BALL] = fitted.shortfall == Status.INFEASIBLE

    not_finite_message = f"{form.name} contains NaN or infinity. Look for missing features."
    if isinstance(stated.kernels, StoredKernels) and fitted.first:
        # The barrier keeps XLA from checking a constant stack while it compiles.
        grams = lax.optimization_barrier(lax.stop_gradient(stated.kernels.grams))
        # A bad entry always reaches the gap, so only then is the stack read again to look for one.
        bad[not_finite_message] = lax.cond(
            jnp.isfinite(fitted.gap), lambda: jnp.asarray(False), lambda: not_finite(grams)
        )
        revealed = fitted.shortfall == Status.NOT_PSD
        not_psd = stack_faults(form.name, grams, fitted.first.matrix, revealed)
    else:
        bad[not_finite_message] = not_finite(stated.kernels.diagonals())
    refusal = jnp.select(
        [any_fault(bad), any_fault(empty), any_fault(not_psd)],
        [Status.BAD_INPUT, Status.INFEASIBLE, Status.NOT_PSD],
        Status.CONVERGED,
    )

    weights, norms, groups = fitted.model.weights, fitted.norms, None
    if isinstance(problem.kernels, PooledKernels):
        forms = scores_of(stated, fitted.model.coef) / stated.gamma
        norms, groups = problem.kernels.spread(weights) * root(forms), problem.kernels.index
    result = MKLResult(
        **fitted.fields(form.outputs),
        **verdict(fitted.gap, tol, fitted.shortfall, refusal),
        weights=weights,
        norms=norms,
        _groups=groups,
    )
    return blank_if_refused(result), Faults({**bad, **empty, **not_psd})
