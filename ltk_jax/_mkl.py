"""Fits with one kernel, and with the best combination of finitely many."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax import _arguments
from ltk_jax._core.fit import fit
from ltk_jax._core.operator import StoredKernels
from ltk_jax._core.problem import Problem
from ltk_jax._core.start import Model
from ltk_jax._inputs import Faults, any_fault, not_finite
from ltk_jax._jax import compiled
from ltk_jax._kernel_results import KernelResult, MKLResult
from ltk_jax._psd import stack_faults
from ltk_jax._result import Result, Status, blank_if_refused, deliver, verdict
from ltk_jax.losses import Loss, Square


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
    kernels = _arguments.as_single_kernel(gram)
    problem, outputs = _arguments.make_problem(
        kernels, y, gamma, jnp.inf, loss, sample_weight, fit_intercept
    )
    result = _fit(problem, outputs, tol, max_iter, init, "gram")
    shared = {name: getattr(result, name) for name in Result.__annotations__}
    return KernelResult(**shared, norm=result.norms[0])


def fit_mkl(
    grams: Any,
    y: Any,
    gamma: Any,
    *,
    p: Any = 1.0,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = 200,
    init: Result | None = None,
) -> MKLResult:
    """Minimise E(sum_j lambda_j K_j) over lambda >= 0 with ||lambda||_p <= 1.

    With q = 2p / (p + 1), this is the same as minimising
    sum_i w_i L(y_i, sum_j f_j(x_i) + b) + gamma (sum_j ||f_j||^q)^(2/q).

    Args:
        grams: The kernels, each symmetric and positive semidefinite, (n, m, m). Their dtype is
            the computation's.
        y: The targets, (m,), or (m, k) for outputs that share the weights.
        gamma: The penalty's strength, positive.
        p: At least 1. At 1 few kernels are kept; at `inf` every weight is 1.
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
    problem, outputs = _arguments.make_problem(
        _arguments.as_kernels(grams), y, gamma, p, loss, sample_weight, fit_intercept
    )
    return _fit(problem, outputs, tol, max_iter, init, "grams")


def _fit(
    problem: Problem, outputs: tuple[int, ...], tol: Any, max_iter: Any, init: Any, name: str
) -> MKLResult:
    tol, max_iter = _arguments.stopping_rule(tol, max_iter, problem.kernels.dtype)
    warm = _arguments.warm_model(init, problem, outputs)
    return deliver(*_checked_fit(problem, tol, max_iter, warm, outputs=outputs, name=name))


@compiled("outputs", "name")
def _checked_fit(
    problem: Problem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None,
    outputs: tuple[int, ...],
    name: str,
) -> tuple[MKLResult, Faults]:
    faults = Faults(
        {**_arguments.problem_faults(problem), **_arguments.stopping_faults(tol, max_iter)}
    )
    fitted = fit(problem, tol, jnp.where(any_fault(faults), 0, max_iter), warm)

    not_psd = Faults()
    if isinstance(problem.kernels, StoredKernels):
        grams = lax.stop_gradient(problem.kernels.grams)
        # A bad entry always reaches the gap, so only then is the stack read again to look for one.
        faults[f"{name} contains NaN or infinity. Look for missing values in the features."] = (
            lax.cond(
                jnp.isfinite(fitted.gap), lambda: jnp.asarray(False), lambda: not_finite(grams)
            )
        )
        revealed = fitted.shortfall == Status.NOT_PSD
        not_psd = stack_faults(name, grams, fitted.first.dense(), fitted.last.dense(), revealed)
    refusal = jnp.select(
        [any_fault(faults), any_fault(not_psd)],
        [Status.BAD_INPUT, Status.NOT_PSD],
        Status.CONVERGED,
    )
    result = MKLResult(
        **fitted.fields(outputs),
        **verdict(fitted.gap, tol, fitted.shortfall, refusal),
        weights=fitted.model.weights,
        norms=fitted.norms,
    )
    return blank_if_refused(result), Faults({**faults, **not_psd})
