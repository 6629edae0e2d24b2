"""The multiple kernel learning problems, and their gap, in NumPy alone.

Nothing here uses the library's kernels or dual, so it can judge the library's answers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ltk_jax import datasets, losses

SIMPLEMKL_GAMMA = 1 / 200  # C = 100
SIMPLEMKL_WIDTHS = np.array([0.5, 1, 2, 5, 7, 10, 12, 15, 17, 20])
SIMPLEMKL_DEGREES = (1, 2, 3)


@dataclass(frozen=True)
class Problem:
    """Minimise E over the hull of `grams`: the hinge with an intercept, or the square without."""

    grams: np.ndarray
    y: np.ndarray
    gamma: float
    hinge: bool


class Answer(NamedTuple):
    """A model and a dual point, under the names that `fit_mkl`'s result has."""

    weights: np.ndarray
    coef: np.ndarray
    intercept: float
    dual_coef: np.ndarray


def options_of(problem: Problem) -> dict:
    """The keywords that give `fit_mkl` this problem."""
    loss = losses.Hinge() if problem.hinge else losses.Square()
    return {"loss": loss, "fit_intercept": problem.hinge}


def problem_a(scale: int = 1) -> Problem:
    """MNIST odd against even: 1,000 images, 16 patches, 8 * `scale` Gaussians on each."""
    images, digits = datasets.load_mnist()
    m, widths = 1000, np.geomspace(0.1, 10, 8 * scale)
    patches = (images[:m] / 255).reshape(m, 4, 7, 4, 7).transpose(1, 3, 0, 2, 4).reshape(16, m, 49)
    grams = np.empty((16, len(widths), m, m))
    for patch, stack in zip(patches, grams, strict=True):
        distances = cdist(patch, patch, "sqeuclidean")
        for width, gram in zip(widths, stack, strict=True):
            np.exp(distances / (-width * distances.mean()), out=gram)
    return Problem(grams.reshape(-1, m, m), np.where(digits[:m] % 2, 1.0, -1.0), 0.1, hinge=False)


def problem_b(scale: int = 1) -> Problem:
    """One Sonar split of the SimpleMKL protocol: 793 * `scale` kernels on 146 rows."""
    return simplemkl_problem(*datasets.load_sonar(), scale)


def problem_c(scale: int = 1) -> Problem:
    """One Pima split of the SimpleMKL protocol: 117 * `scale` kernels on 538 rows."""
    return simplemkl_problem(*datasets.load_pima(), scale)


def split(X: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, ...]:
    """X_train, y_train, X_test, y_test: a random 70/30 split, standardised on its training rows."""
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [round(0.7 * len(y))])
    X = (X - X[train].mean(axis=0)) / X[train].std(axis=0)
    return X[train], y[train], X[test], y[test]


def simplemkl_problem(X: np.ndarray, y: np.ndarray, scale: int = 1) -> Problem:
    """Above scale 1, the added kernels are Gaussians with log-spaced widths in the same range."""
    X, y, _, _ = split(X, y, seed=0)
    m, views = len(y), [X, *X.T[:, :, None]]
    widths = [*SIMPLEMKL_WIDTHS, *np.geomspace(0.5, 20, 13 * (scale - 1) + 2)[1:-1]]
    grams = np.empty((len(views), 13 * scale, m, m))
    for view, stack in zip(views, grams, strict=True):
        distances = cdist(view, view, "sqeuclidean")
        for j, width in enumerate(widths):
            stack[j] = np.exp(distances / (-2 * width**2))
        stack[len(widths) :] = [(view @ view.T + 1) ** degree for degree in SIMPLEMKL_DEGREES]
        stack /= np.trace(stack, axis1=1, axis2=2)[:, None, None]
    return Problem(grams.reshape(-1, m, m), y, SIMPLEMKL_GAMMA, hinge=True)


def feasible(problem: Problem, c: np.ndarray) -> np.ndarray:
    """A dual point near c. The hinge needs 2 gamma y c in [0, 1] and a sum of zero."""
    if not problem.hinge:
        return c
    y = problem.y
    sizes = np.clip(y * c, 0, 1 / (2 * problem.gamma))
    positive, negative = sizes[y > 0].sum(), sizes[y < 0].sum()
    if positive != negative:
        heavier = y > 0 if positive > negative else y < 0
        sizes[heavier] *= min(positive, negative) / max(positive, negative)
    return y * sizes


def objective(problem: Problem, c: np.ndarray, fitted: np.ndarray, intercept: float) -> float:
    """The primal value, given `fitted` = K c."""
    y = problem.y
    losses = np.maximum(1 - y * (fitted + intercept), 0) if problem.hinge else (y - fitted) ** 2
    return losses.sum() + problem.gamma * c @ fitted


def dual_value(problem: Problem, c: np.ndarray, form: float) -> float:
    """-Q*(-2 gamma c) - gamma * form, for a feasible c. With form = max c'K_j c it is a bound."""
    gamma = problem.gamma
    return 2 * gamma * c @ problem.y - (0 if problem.hinge else gamma**2 * c @ c) - gamma * form


def gap(problem: Problem, answer: Answer) -> float:
    """The relative gap of anyone's answer, in float64, after making both sides feasible."""
    weights = np.maximum(np.asarray(answer.weights, float), 0)
    weights /= max(weights.sum(), 1)
    coef = np.asarray(answer.coef, float)
    primal = objective(problem, coef, weights @ (problem.grams @ coef), float(answer.intercept))
    c = feasible(problem, np.asarray(answer.dual_coef, float))
    return float((primal - dual_value(problem, c, np.max(problem.grams @ c @ c))) / primal)
