"""The sparse regression problems, and their gap, in NumPy and SciPy alone.

Nothing here uses the library's penalty or dual, so it can judge the library's answers.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.signal import lfilter

from ltk_jax import constraints


@dataclass(frozen=True)
class Problem:
    """Minimise ||y - X beta||^2 + gamma Omega(beta), for each trial if X and y are stacks.

    Omega is the wedge's if `ordered`, and otherwise the sum of the norms of consecutive groups.
    """

    X: np.ndarray
    y: np.ndarray
    gamma: float
    ordered: bool = False
    group_size: int = 1

    @functools.cached_property
    def by_columns(self) -> np.ndarray:
        """X in the layout that coordinate descent wants, so that no peer is charged for a copy."""
        return np.asfortranarray(self.X)


class Answer(NamedTuple):
    """A model and a dual point, under the names that `fit_sparse`'s result has."""

    coef: np.ndarray
    dual_coef: np.ndarray


def constraint_of(problem: Problem) -> constraints.Constraint:
    """The problem's set, as the library takes it."""
    return _constraint(problem.ordered, problem.group_size, problem.X.shape[-1])


@functools.cache
def _constraint(ordered: bool, group_size: int, n_columns: int) -> constraints.Constraint:
    if group_size > 1:
        return constraints.Groups(np.arange(n_columns) // group_size)
    return constraints.Wedge() if ordered else constraints.Orthant()


def levels(problem: Problem, v: np.ndarray) -> np.ndarray:
    """The weights that attain Omega(v). Their sum is Omega, and their largest the dual norm."""
    squares = np.sum(v.reshape(-1, problem.group_size) ** 2, axis=1)
    return np.sqrt(isotonic_regression(squares, increasing=False).x if problem.ordered else squares)


def _at_a_twentieth(X: np.ndarray, y: np.ndarray, **structure) -> Problem:
    """The problem at a twentieth of the largest useful gamma."""
    largest = levels(Problem(X, y, 0, **structure), 2 * y @ X).max()
    return Problem(X, y, largest / 20, **structure)


def problem_d(scale: int = 1) -> Problem:
    """A Gaussian design, 200 x 1,000, with 50 coefficients that fall from 5 to 0.1.

    `scale` multiplies all three sizes, here and in `correlated_problem`.
    """
    rng, (m, d, used) = np.random.default_rng(0), scale * np.array([200, 1000, 50])
    X = rng.normal(size=(m, d))
    beta = np.linspace(5, 0.1, used) * rng.choice([-1, 1], used)
    return _at_a_twentieth(X, X[:, :used] @ beta + rng.normal(size=m), ordered=True)


def correlated_problem(scale: int = 1, group_size: int = 1, run: int = 1) -> Problem:
    """An AR(0.5) design, 500 x 5,000, with 50 Gaussian coefficients in runs of length `run`."""
    rng, (m, d, used) = np.random.default_rng(0), scale * np.array([500, 5000, 50])
    X = np.ascontiguousarray(lfilter([0.75**0.5], [1, -0.5], rng.normal(size=(m, d + 50)))[:, 50:])
    beta = np.zeros((d // run, run))
    beta[rng.choice(len(beta), used // run, replace=False)] = rng.normal(size=(used // run, run))
    return _at_a_twentieth(X, X @ beta.ravel() + rng.normal(size=m), group_size=group_size)


def unit_designs(trials: int, m: int, n: int, seed: int = 0) -> np.ndarray:
    """Gaussian matrices with unit columns, (trials, m, n)."""
    X = np.random.default_rng(seed).normal(size=(trials, m, n))
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def problem_g(scale: int = 1) -> Problem:
    """200 * scale trials of recovering 10, 9, ..., 1 and 90 zeros from 25 noiseless rows."""
    X = unit_designs(200 * scale, 25, 100)
    return Problem(X, X[:, :, :10] @ np.arange(10.0, 0, -1), 1e-8, ordered=True)


def trial_gap(problem: Problem, X: np.ndarray, y: np.ndarray, answer: Answer) -> float:
    """The relative gap on one trial, after shrinking the dual point until it is feasible."""
    beta, c = (np.asarray(part, float) for part in (answer.coef, answer.dual_coef))
    primal = np.sum((y - X @ beta) ** 2) + problem.gamma * levels(problem, beta).sum()
    a = problem.gamma * c / max(1, levels(problem, c @ X).max())
    return float((primal - (a @ y - a @ a / 4)) / primal)


def gap(problem: Problem, answer: Answer) -> float:
    """The relative gap of anyone's answer, in float64: the largest over the trials."""
    if problem.X.ndim == 2:
        return trial_gap(problem, problem.X, problem.y, answer)
    trials = zip(problem.X, problem.y, map(Answer, answer.coef, answer.dual_coef), strict=True)
    return max(trial_gap(problem, *trial) for trial in trials)
