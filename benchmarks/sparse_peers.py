"""Other solvers of the sparse problems. Each gives a model and the best dual point that it has.

A package's own stopping rule is not the relative gap, so each takes `looseness`, the ratio of its
tolerance to ours. The workloads set it as high as still reaches the gap.
"""

import functools

import numpy as np

from benchmarks.sparse import Answer, Problem, levels, trial_gap


def with_residual(problem: Problem, beta: np.ndarray) -> Answer:
    return Answer(beta, 2 * (problem.y - problem.X @ beta) / problem.gamma)


def fista(problem: Problem, tol: float) -> Answer:
    """Accelerated proximal gradient with restarts and an adaptive step, on SciPy's isotonic fit."""
    X, y, gamma = problem.X, problem.y, problem.gamma
    beta = earlier = np.zeros(X.shape[1])
    z = earlier_z = np.zeros(len(y))
    step, age = X.shape[1] / (2 * np.vdot(X, X)), 0
    for count in range(1, 100_000):
        momentum = age / (age + 3)
        ahead, ahead_z = beta + momentum * (beta - earlier), z + momentum * (z - earlier_z)
        v = ahead + 2 * step * (y - ahead_z) @ X
        kept = 1 - step * gamma / np.maximum(levels(problem, v), step * gamma)
        new = v * np.repeat(kept, problem.group_size)
        new_z, move = X @ new, new - ahead
        if 2 * step * np.sum((new_z - ahead_z) ** 2) > move @ move:
            step /= 2
            continue
        age = 0 if move @ (new - beta) < 0 else age + 1
        beta, earlier, z, earlier_z, step = new, beta, new_z, z, 1.05 * step
        answer = Answer(beta, 2 * (y - z) / gamma)
        if count % 5 == 0 and trial_gap(problem, X, y, answer) <= tol:
            break
    return answer


def celer(problem: Problem, tol: float, looseness: float) -> Answer:
    return celer_along(problem, np.array([problem.gamma]), looseness * tol)[0]


def celer_along(problem: Problem, gammas: np.ndarray, tol: float) -> list[Answer]:
    """celer's solver without its estimator, which would hide the extrapolated dual point."""
    from celer import celer_path

    grouped = problem.group_size > 1
    _, coefs, _, thetas = celer_path(
        problem.by_columns,
        problem.y,
        "grouplasso" if grouped else "lasso",
        alphas=gammas / (2 * len(problem.y)),
        groups=problem.group_size if grouped else None,
        tol=tol,
        prune=True,
        return_thetas=True,
    )
    sizes = [levels(problem, products).max() for products in thetas @ problem.by_columns]
    return list(map(Answer, coefs.T, thetas / np.array(sizes)[:, None]))


def skglm(problem: Problem, tol: float, looseness: float) -> Answer:
    """skglm's Lasso or Group Lasso."""
    import sklearn
    from skglm import GroupLasso, Lasso

    alpha = problem.gamma / (2 * len(problem.y))
    kind = Lasso if problem.group_size == 1 else functools.partial(GroupLasso, problem.group_size)
    model = kind(alpha=alpha, tol=looseness * tol * alpha, fit_intercept=False)
    with sklearn.config_context(assume_finite=True):
        return with_residual(problem, model.fit(problem.by_columns, problem.y).coef_)


def _wedge_programme(X, y, gamma: float):
    """The objective over gamma, whose scale suits the solver however small gamma is."""
    import cvxpy as cp

    m, n = X.shape
    beta, weights, ratios, residual = (cp.Variable(size) for size in (n, n, n, m))
    fits = X @ beta + gamma**0.5 * residual == y
    rules = [
        fits,
        cp.SOC(weights + ratios, cp.vstack([2 * beta, weights - ratios])),
        cp.diff(weights) <= 0,
    ]
    programme = cp.Problem(
        cp.Minimize(cp.sum_squares(residual) + cp.sum(weights + ratios) / 2), rules
    )

    def solve(accuracy: float) -> Answer:
        programme.solve(cp.CLARABEL, tol_gap_abs=0, tol_gap_rel=accuracy, tol_feas=accuracy)
        return Answer(beta.value, -fits.dual_value)

    return solve


def cvxpy(problem: Problem, tol: float, looseness: float) -> Answer:
    """The wedge as a cone programme for Clarabel. Trials share one parametrised programme."""
    import cvxpy as cp

    if problem.X.ndim == 2:
        return _wedge_programme(problem.X, problem.y, problem.gamma)(looseness * tol)
    X, y = cp.Parameter(problem.X.shape[1:]), cp.Parameter(problem.y.shape[1:])
    solve, answers = _wedge_programme(X, y, problem.gamma), []
    for X.value, y.value in zip(problem.X, problem.y, strict=True):
        answers.append(solve(looseness * tol))
    return Answer(*map(np.stack, zip(*answers, strict=True)))
