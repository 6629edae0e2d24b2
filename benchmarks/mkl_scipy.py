"""The peer for multiple kernel learning: SciPy's SLSQP on the weights, around an exact inner fit.

It has analytic gradients, reads half of each symmetric kernel through BLAS, skips zero weights,
scales the objective for SLSQP's unit starting Hessian, and stops as soon as the best model and the
best bound seen so far are within the tolerance. `solve` gives SLSQP every kernel;
`solve_on_working_sets` gives it a few at a time, which spares its cubic cost in their number.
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


def _forms(grams: np.ndarray, chosen: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """K_j c and c'K_j c for the chosen kernels."""
    images = np.array([blas.dsymv(1.0, grams[j].T, c) for j in chosen])
    return images, images @ c


def _fit(problem: Problem, weights: np.ndarray, tol: float) -> tuple[np.ndarray, float]:
    gram = _combine(problem.grams, weights)
    return _fit_svm(problem, gram, tol / 10) if problem.hinge else _fit_ridge(problem, gram)


def _slsqp(
    problem: Problem, chosen: np.ndarray, start: np.ndarray, tol: float, start_value: float
) -> tuple[Answer, float]:
    """The best answer over the chosen kernels, and its objective."""
    n = len(chosen)
    upper, lower, unit, model, dual_coef = np.inf, -np.inf, None, None, None

    def value_and_gradient(point):
        nonlocal upper, lower, unit, model, dual_coef
        weights = np.zeros(len(problem.grams))
        weights[chosen] = np.where(point > 1e-12, point, 0)  # SLSQP leaves rounding for a 0
        weights /= weights.sum()
        c, b = _fit(problem, weights, tol)
        images, forms = _forms(problem.grams, chosen, c)
        if (primal := objective(problem, c, weights[chosen] @ images, b)) < upper:
            upper, model = primal, (weights, c, b)
        if (bound := dual_value(problem, c, forms.max())) > lower:
            lower, dual_coef = bound, c
        if upper - lower <= tol * upper:
            raise _GapReached
        value = dual_value(problem, c, weights[chosen] @ forms)
        unit = unit or value / start_value
        return value / unit, -problem.gamma * forms / unit

    with contextlib.suppress(_GapReached):
        minimize(
            value_and_gradient,
            start,
            jac=True,
            method="SLSQP",
            bounds=[(0, None)] * n,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1, "jac": lambda w: np.ones(n)},
            options={"ftol": 1e-16, "maxiter": 1000},
        )
    return Answer(*model, dual_coef), upper


def solve(problem: Problem, tol: float, start_value: float) -> Answer:
    """The best answer found. The objective is scaled to `start_value` at uniform weights."""
    n = len(problem.grams)
    return _slsqp(problem, np.arange(n), np.full(n, 1 / n), tol, start_value)[0]


def solve_on_working_sets(problem: Problem, tol: float, start_value: float, size: int) -> Answer:
    """As `solve`, in rounds over the kernels in use and the `size` others with the largest form."""
    every = np.arange(len(problem.grams))
    c, _ = _fit(problem, np.full(len(every), 1 / len(every)), tol=0.01)
    weights, gap = np.zeros(len(every)), 1.0
    _, forms = _forms(problem.grams, every, c)
    for _ in range(100):
        ranked = np.argsort(np.where(weights > 0, -np.inf, -forms))
        chosen = ranked[: np.count_nonzero(weights) + size]
        start = weights[chosen] if weights.any() else np.full(len(chosen), 1 / len(chosen))
        answer, upper = _slsqp(problem, chosen, start, max(tol, gap / 100), start_value)
        weights, (_, forms) = answer.weights, _forms(problem.grams, every, answer.dual_coef)
        gap = 1 - dual_value(problem, answer.dual_coef, forms.max()) / upper
        if gap <= tol:
            break
        if forms[chosen].max() == forms.max():  # nothing is left to add, so finish in one round
            gap = 0
    return answer
