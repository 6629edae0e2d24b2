"""The peer for multiple kernel learning: SciPy's SLSQP on the weights, around an exact inner fit.

It has analytic gradients, reads half of each symmetric kernel through BLAS, skips zero weights,
scales the objective for SLSQP's unit starting Hessian, and stops as soon as the best model and the
best bound seen so far are within the tolerance.
"""

import contextlib

import numpy as np
import sklearn
from scipy.linalg import blas, cho_factor, cho_solve
from scipy.optimize import minimize
from sklearn.svm import SVC

from benchmarks.mkl import Answer, Problem, dual_value, feasible, objective


class _GapReached(Exception):
    pass


def _combine(grams: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows, active = grams.reshape(len(grams), -1), np.flatnonzero(weights)
    if 2 * len(active) > len(grams):
        return (weights @ rows).reshape(grams.shape[1:])
    total = np.zeros(rows.shape[1])
    for j in active:
        blas.daxpy(rows[j], total, a=weights[j])
    return total.reshape(grams.shape[1:])


def _fit_ridge(problem: Problem, gram: np.ndarray) -> tuple[np.ndarray, float]:
    gram.flat[:: len(gram) + 1] += problem.gamma
    factor = cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False)
    return cho_solve(factor, problem.y, check_finite=False), 0.0


def _fit_svm(problem: Problem, gram: np.ndarray, tol: float) -> tuple[np.ndarray, float]:
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        svm = SVC(C=1 / (2 * problem.gamma), kernel="precomputed", tol=tol).fit(gram, problem.y)
    c = np.zeros(len(gram))
    c[svm.support_] = svm.dual_coef_[0]
    return feasible(problem, c), svm.intercept_[0]


def solve(problem: Problem, tol: float, start_value: float) -> Answer:
    """The best answer found. The objective is scaled to `start_value` at uniform weights."""
    grams, n = problem.grams, len(problem.grams)
    upper, lower, unit, model, dual_coef = np.inf, -np.inf, None, None, None

    def value_and_gradient(weights):
        nonlocal upper, lower, unit, model, dual_coef
        weights = np.where(weights > 1e-12, weights, 0)  # SLSQP leaves rounding where it means 0
        weights /= weights.sum()
        gram = _combine(grams, weights)
        c, b = _fit_svm(problem, gram, tol / 10) if problem.hinge else _fit_ridge(problem, gram)
        images = np.array([blas.dsymv(1.0, kernel.T, c) for kernel in grams])
        forms = images @ c
        if (primal := objective(problem, c, weights @ images, b)) < upper:
            upper, model = primal, (weights, c, b)
        if (bound := dual_value(problem, c, forms.max())) > lower:
            lower, dual_coef = bound, c
        if upper - lower <= tol * upper:
            raise _GapReached
        value = dual_value(problem, c, weights @ forms)
        unit = unit or value / start_value
        return value / unit, -problem.gamma * forms / unit

    with contextlib.suppress(_GapReached):
        minimize(
            value_and_gradient,
            np.full(n, 1 / n),
            jac=True,
            method="SLSQP",
            bounds=[(0, None)] * n,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": lambda w: np.ones(n)},
            options={"ftol": 1e-16, "maxiter": 1000},
        )
    return Answer(*model, dual_coef)
