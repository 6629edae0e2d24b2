"""The shared-feature problems, their gap and the peers, in NumPy alone.

Nothing here uses the library's solvers or dual, so it can judge the library's answers.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ltk_jax import datasets


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise sum_t ||y_t - X_t w_t||^2 + gamma ||W||_tr^2, for X (T, n, d) and y (T, n).

    The loss plus `penalty` ||W||_tr has the same solution, and is what some peers minimise.
    """

    X: np.ndarray
    y: np.ndarray
    gamma: float
    penalty: float = np.nan

    @functools.cached_property
    def task(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.y)), self.y.shape[1])

    @functools.cached_property
    def block_diagonal(self) -> sparse.csc_matrix:
        """X as SPAMS wants it, kept so that SPAMS is not charged for it."""
        return sparse.csc_matrix(sparse.block_diag(list(self.X)))

    def predict(self, coef: np.ndarray) -> np.ndarray:
        return (self.X @ coef[:, :, None])[:, :, 0]

    def collect(self, values: np.ndarray) -> np.ndarray:
        return (values[:, None] @ self.X)[:, 0]


class Answer(NamedTuple):
    """A model and a dual point, under the names that `fit_task_features`' result has."""

    coef: np.ndarray
    dual_coef: np.ndarray


def _largest_square(matrix: np.ndarray) -> float:
    return np.linalg.eigvalsh(matrix.T @ matrix)[-1]


def _gap_of(problem: Problem, residual: np.ndarray, norm: float, c: np.ndarray) -> float:
    """The relative gap, with the best multiple of c."""
    primal = np.vdot(residual, residual) + problem.gamma * norm**2
    form = np.vdot(c, c) + _largest_square(problem.collect(c)) / problem.gamma
    return float(1 - np.vdot(c, problem.y) ** 2 / (form * primal))


def gap(problem: Problem, answer: Answer) -> float:
    """The relative gap of anyone's answer, in float64."""
    coef, c = np.asarray(answer.coef, float), np.asarray(answer.dual_coef, float)
    residual, norm = problem.y - problem.predict(coef), np.linalg.norm(coef, "nuc")
    return _gap_of(problem, residual, norm, c.reshape(residual.shape))


def _fista_steps(problem: Problem):
    """W, its residuals and its trace norm after each step on the unsquared problem."""
    (T, n, d), y = problem.X.shape, problem.y
    coef = earlier = np.zeros((T, d))
    z = earlier_z = np.zeros((T, n))
    step, age = T * d / (2 * np.vdot(problem.X, problem.X)), 0
    while True:
        momentum = age / (age + 3)
        ahead, ahead_z = coef + momentum * (coef - earlier), z + momentum * (z - earlier_z)
        point = ahead + 2 * step * problem.collect(y - ahead_z)
        squares, basis = np.linalg.eigh(point.T @ point)  # quicker than an SVD
        kept = squares > (step * problem.penalty) ** 2
        values, basis = np.sqrt(squares[kept]), basis[:, kept]
        new = point @ basis * (1 - step * problem.penalty / values) @ basis.T
        new_z, move = problem.predict(new), new - ahead
        if 2 * step * np.sum((new_z - ahead_z) ** 2) > np.vdot(move, move):
            step /= 2
            continue
        age = 0 if np.vdot(move, new - coef) < 0 else age + 1
        yield new, y - new_z, np.sum(values - step * problem.penalty)
        coef, earlier, z, earlier_z, step = new, coef, new_z, z, 1.05 * step


def fista(problem: Problem, tol: float) -> Answer:
    """Accelerated proximal gradient, with restarts and an adaptive step."""
    for count, (coef, residual, norm) in enumerate(_fista_steps(problem), 1):
        if count % 5 == 0 and _gap_of(problem, residual, norm, residual) <= tol:
            return Answer(coef, residual)


def _run_spams(problem: Problem, curvature: float, steps: int) -> Answer:
    import spams

    T, _, d = problem.X.shape
    flat = spams.fistaFlat(
        problem.y.reshape(-1, 1),
        problem.block_diagonal,
        np.zeros((T * d, 1)),
        loss="square",
        regul="trace-norm-vec",
        size_group=d,
        lambda1=problem.penalty / 2,
        L0=curvature,
        fixed_step=True,
        max_it=steps,
        it0=10**6,
        tol=0.0,
        numThreads=1,
    )
    coef = flat.reshape(T, d)
    return Answer(coef, problem.y - problem.predict(coef))


@functools.cache
def _spams_settings(problem: Problem, tol: float) -> tuple[float, int]:
    """The curvature and the number of steps, from two grids, with which SPAMS is quickest."""
    largest = np.linalg.norm(problem.X, 2, axis=(1, 2)).max() ** 2
    curvatures = list(largest * 0.8 ** np.arange(7))
    for steps in np.unique(np.geomspace(10, 2000, 75).astype(int)).tolist():
        gaps = [gap(problem, _run_spams(problem, curvature, steps)) for curvature in curvatures]
        if min(gaps) <= tol:
            return curvatures[np.argmin(gaps)], steps
        curvatures = [c for c, g in zip(curvatures, gaps, strict=True) if g < 0.999 or steps < 20]
    return largest, steps


def spams(problem: Problem, tol: float) -> Answer:
    """SPAMS' FISTA, which checks no gap. Only the first call pays for finding its settings."""
    return _run_spams(problem, *_spams_settings(problem, tol))


def alternating(problem: Problem, tol: float) -> Answer:
    """Argyriou, Evgeniou and Pontil: ridge regressions given D, then D = (W'W)^(1/2) / its trace.

    The regressions are one batched solve, by rows. There is no perturbation, which would only
    slow it down, so it suits problems whose solution has full rank.
    """
    X, y, (_, n, d) = problem.X, problem.y, problem.X.shape
    kernel, ridge, flat = np.eye(d) / d, problem.gamma * np.eye(n), X.reshape(-1, d)
    columns = np.ascontiguousarray(X.mT)
    for count in range(1, 100_000):
        grams = (flat @ kernel).reshape(X.shape) @ columns + ridge
        c = np.linalg.solve(grams, y[:, :, None])[:, :, 0]
        coef = problem.collect(c) @ kernel
        squares, basis = np.linalg.eigh(coef.T @ coef)
        values = np.sqrt(squares.clip(0))
        if count % 5 == 0 and _gap_of(problem, problem.gamma * c, values.sum(), c) <= tol:
            break
        kernel = basis * (values / values.sum()) @ basis.T
    return Answer(coef, c)


def with_penalty(problem: Problem) -> Problem:
    """The problem with its unsquared penalty filled in, if its solution has full rank."""
    norm = np.linalg.norm(alternating(problem, 1e-10).coef, "nuc")
    return Problem(problem.X, problem.y, problem.gamma, 2 * problem.gamma * norm)


def problem_h(scale: int = 1) -> Problem:
    """Gaussian tasks of 20 x 30, W of rank 3, unit noise, a tenth of the largest useful penalty."""
    rng, n_tasks = np.random.default_rng(0), 100 * scale
    X = rng.normal(size=(n_tasks, 20, 30))
    coef = rng.normal(size=(n_tasks, 3)) @ rng.normal(size=(3, 30))
    y = np.einsum("tnd,td->tn", X, coef) + rng.normal(size=(n_tasks, 20))
    penalty = 2 * _largest_square(np.einsum("tnd,tn->td", X, y)) ** 0.5 / 10
    last = np.inf
    for _, _, norm in _fista_steps(Problem(X, y, np.nan, penalty)):
        # Twice in a row, since the norm also stands still where it turns.
        if np.all(np.abs(last - norm) <= 1e-12 * norm):
            return Problem(X, y, penalty / (2 * norm), penalty)
        last = np.append(last, norm)[-2:]


def survey_rows() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, y and task for each person's first 8 training rows."""
    X, y, task = datasets.load_survey()
    first = np.arange(len(y)) % 16 < 8
    return X[first], y[first], task[first]


def survey_problem() -> Problem:
    """The survey, at the gamma that cross-validation picks."""
    X, y, _ = survey_rows()
    return with_penalty(Problem(X.reshape(180, 8, -1), y.reshape(180, 8), 0.3))
