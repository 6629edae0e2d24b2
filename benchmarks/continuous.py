"""The problems for `fit_continuous`, and a check of any answer in NumPy alone."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from ltk_jax import datasets
from ltk_jax.kernels import GaussianFamily

GAMMA = 1e-7
# The digits labelled +1 and those labelled -1.
TASKS = {
    "odd-even": ((1, 3, 5, 7, 9), (0, 2, 4, 6, 8)),
    "3 vs. 8": ((3,), (8,)),
    "4 vs. 7": ((4,), (7,)),
}
# Ranges of the width sigma, on pixels from 0 to 255. The rate is 1 / sigma^2.
RANGES = ((75, 25_000), (100, 10_000), (500, 5_000))


@dataclass(frozen=True)
class Problem:
    """The square loss with no intercept, over Gaussians with one width in `widths` per block."""

    X: np.ndarray
    y: np.ndarray
    blocks: tuple[int, ...]
    widths: tuple[float, float]
    gamma: float = GAMMA

    def family(self) -> GaussianFamily:
        return GaussianFamily.from_widths(*self.widths, self.blocks)


def images(task: str, split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` images of a task, with their labels."""
    pixels, digits = datasets.load_mnist(split)
    positive, negative = TASKS[task]
    chosen = np.flatnonzero(np.isin(digits, positive + negative))[:count]
    return pixels[chosen].astype(float), np.where(np.isin(digits[chosen], positive), 1.0, -1.0)


def patches(count: int) -> tuple[int, ...]:
    """Each pixel's block: the left and right halves for 2, and otherwise equal squares."""
    down, across = (1, 2) if count == 2 else (round(count**0.5),) * 2
    row, column = np.divmod(np.arange(784), 28)
    return tuple((row * down // 28 * across + column * across // 28).tolist())


def mnist(task="odd-even", widths=RANGES[0], rows=500, parameters=2) -> Problem:
    """By default, the talk's first task on its widest range."""
    return Problem(*images(task, "train", rows), patches(parameters), widths)


def distances(problem: Problem, X: np.ndarray) -> np.ndarray:
    """Each block's squared distances from X to the training rows."""
    masks = np.equal.outer(np.unique(problem.blocks), problem.blocks)
    return np.stack([cdist(X[:, mask], problem.X[:, mask], "sqeuclidean") for mask in masks])


def grid(widths: np.ndarray) -> np.ndarray:
    """The rates of every pair of widths, (n^2, 2)."""
    return np.stack(np.meshgrid(widths, widths), axis=-1).reshape(-1, 2) ** -2.0


def scanned_forms(apart: np.ndarray, c: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """c'G c at every pair of `rates`, with the first block's along the rows."""
    i, j = np.triu_indices(len(c), 1)
    values = np.full((len(rates), len(rates)), c @ c)
    for part in np.array_split(np.stack([i, j]), len(i) // 4096 + 1, axis=1):
        left, right = np.exp(-rates[:, None] * apart[:, None, *part])
        values += left @ (right * 2 * c[part].prod(axis=0)).T
    return values


def highest_form(apart: np.ndarray, c: np.ndarray, widths: tuple[float, float], count=200) -> float:
    """The largest c'G c over two widths: a dense scan, with its highest peaks then polished."""
    logs = -2 * np.log(np.geomspace(widths[1], widths[0], count))
    values = scanned_forms(apart, c, np.exp(logs))
    products, apart = np.outer(c, c).ravel(), apart.reshape(2, -1)

    def descent(log_rates: np.ndarray) -> tuple[float, np.ndarray]:
        terms = products * np.exp(-np.exp(log_rates) @ apart)
        return -terms.sum(), np.exp(log_rates) * (apart @ terms)

    around = np.lib.stride_tricks.sliding_window_view(np.pad(values, 1, "edge"), (3, 3))
    peaks = np.argwhere(values >= around.max(axis=(2, 3)))
    peaks = peaks[np.argsort(-values[tuple(peaks.T)])[:8]]
    box = [(logs[0], logs[-1])] * 2
    polished = [minimize(descent, logs[peak], jac=True, bounds=box, tol=1e-14) for peak in peaks]
    return float(max(values.max(), *(-found.fun for found in polished)))


def combined(apart: np.ndarray, params: np.ndarray, weights: np.ndarray, c: np.ndarray):
    """The predictions of a mixture, at the rows whose distances are `apart`."""
    params, weights, c = (np.asarray(array) for array in (params, weights, c))
    images = [np.exp(-np.tensordot(omega, apart, 1)) @ c for omega in params[weights > 0]]
    return weights[weights > 0] @ np.array(images)


def error_percent(predictions: np.ndarray, labels: np.ndarray) -> float:
    return 100 * int(np.sum(np.sign(predictions) != labels)) / len(labels)


def objective(problem: Problem, params: np.ndarray, weights: np.ndarray, c: np.ndarray) -> float:
    """The primal value of a mixture and its coefficients."""
    fitted = combined(distances(problem, problem.X), params, weights, c)
    return float(np.sum((problem.y - fitted) ** 2) + problem.gamma * c @ fitted)


def gap(problem: Problem, params: np.ndarray, weights: np.ndarray, c: np.ndarray) -> float:
    """The relative gap over the whole box of two widths."""
    params, weights, c = (np.asarray(array, float) for array in (params, weights, c))
    primal, gamma = objective(problem, params, weights / weights.sum(), c), problem.gamma
    top = highest_form(distances(problem, problem.X), c, problem.widths)
    return float(1 - gamma * (2 * c @ problem.y - gamma * c @ c - top) / primal)
