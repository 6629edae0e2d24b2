"""Fits with one kernel, and with the best combination of finitely many."""

from typing import Any

import jax.numpy as jnp

from ltk_jax._duality.result import Result
from ltk_jax._mkl.arguments import as_kernels, as_single_kernel, kernel_arguments
from ltk_jax._mkl.program import run
from ltk_jax._mkl.results import KernelResult, MKLResult
from ltk_jax.constraints import Constraint
from ltk_jax.losses import Loss, Square


def fit_kernel(
    gram: Any,
    y: Any,
    gamma: Any,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
    tol: Any = None,
    max_iter: int = 200,
    init: Result | None = None,
) -> KernelResult:
    """E(K) = min over c, b of sum_i w_i L(y_i, (K c)_i + b) + gamma c'K c.

    The square loss gives kernel ridge regression, and the hinge an SVM with C = 1 / (2 gamma).

    Args:
        gram: K, symmetric and positive semidefinite, (m, m); or for many rows,
            `ltk_jax.operators.blocked(kernel, X)`.
        y, gamma, loss, sample_weight, fit_intercept, covariates: As in `fit_mkl`.
        tol, max_iter, init: Likewise.

    >>> import ltk_jax as ltk
    >>> result = ltk.fit_kernel([[1, 0], [0, 3]], [2, 4], gamma=1.0)
    >>> result.coef.round(6).tolist(), bool(result.converged)
    ([1.0, 1.0], True)
    """
    given = kernel_arguments(
        as_single_kernel(gram),
        y,
        gamma,
        jnp.inf,
        None,
        loss,
        sample_weight,
        fit_intercept,
        covariates,
    )
    return run(given, tol, max_iter, init, "gram")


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
    covariates: Any = None,
    tol: Any = None,
    max_iter: int = 300,
    init: Result | None = None,
) -> MKLResult:
    """Minimise E(sum_j lambda_j K_j) over lambda in Lambda with ||lambda||_p <= 1.

    With no constraint and q = 2p / (p + 1), this is the same as minimising
    sum_i w_i L(y_i, sum_j f_j(x_i) + b) + gamma (sum_j ||f_j||^q)^(2/q).

    Args:
        grams: The kernels, each symmetric and positive semidefinite, (n, m, m), or one of
            `ltk_jax.operators`. Their dtype is the computation's.
        y: The targets, (m,), or (m, k) for outputs that share the weights. For `Cox`, (m, 2).
        gamma: The penalty's strength, positive.
        p: At least 1. At 1 few kernels are kept; at `inf` every weight is as near 1 as
            Lambda allows. None drops the ball, and needs a bounded Lambda.
        constraint: Lambda, one of `ltk_jax.constraints`, with a coordinate for each kernel. By
            default it is all of lambda >= 0.
        loss: One of `ltk_jax.losses`.
        sample_weight: w, (m,), zero or more. By default all ones.
        fit_intercept: Whether to fit b, which is not penalised.
        covariates: Z, (m, q). The prediction gains Z a, and a is not penalised. If columns are
            collinear, with each other or with the intercept, a is one of the best.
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
    given = kernel_arguments(
        as_kernels(grams), y, gamma, p, constraint, loss, sample_weight, fit_intercept, covariates
    )
    return run(given, tol, max_iter, init, "grams")


def fit_structured_mkl(
    grams: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
    tol: Any = None,
    max_iter: int = 300,
    init: Result | None = None,
) -> MKLResult:
    """Minimise sum_i w_i L(y_i, sum_j f_j(x_i) + b) + gamma Omega(||f_1||, ..., ||f_n|| | Lambda).

    The weights are not normalised: they are the lambda in Lambda that attains Omega, in the units
    of the norms. A large enough gamma makes every f_j zero.

    Args:
        grams: The kernels, each symmetric and positive semidefinite, (n, m, m).
        constraint: Lambda, one of `ltk_jax.constraints`, with a coordinate for each kernel.
        y, gamma, loss, sample_weight, fit_intercept, covariates: As in `fit_mkl`.
        tol, max_iter, init: Likewise.

    >>> import ltk_jax as ltk
    >>> grams = [[[1, 0], [0, 0]], [[0, 0], [0, 1]]]
    >>> result = ltk.fit_structured_mkl(grams, [1, 7], 5.0, ltk.constraints.Wedge())
    >>> result.weights.round(3).tolist(), result.norms.round(3).tolist()
    ([2.5, 2.5], [0.5, 3.5])
    """
    given = kernel_arguments(
        as_kernels(grams),
        y,
        gamma,
        1,
        constraint,
        loss,
        sample_weight,
        fit_intercept,
        covariates,
        priced=True,
    )
    return run(given, tol, max_iter, init, "grams")
