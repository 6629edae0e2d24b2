"""Noise that depends on the row: the held-out residuals' size as a curve in a few columns."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy import optimize

from ltk_jax._base.columns import dense, mean_ranks, moments, reciprocal
from ltk_jax._selection.training import Rows

_LEVELS = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
_MOST_TRIED, _MOST_USED, _FEWEST_ROWS = 256, 8, 10
# The prior deviations in the log size: across a column's range, and of each piece's departure.
_TREND, _BEND = 3.0, 0.5
# The shape of the gamma distribution that has the moments of a normal residual's size.
_SHAPE = 1.75
# A task's mean size is drawn towards the others' as if by this many rows.
_ROWS_OF_THE_PRIOR = 5


def _candidates(rows: Rows, scores: np.ndarray, tasks: np.ndarray, which: np.ndarray) -> Any:
    """Of the scores, the tasks' sizes, the coded columns and where they were filled in."""
    width = rows.X.shape[1] if rows.X.ndim == 2 else 0
    found = np.zeros((len(scores), len(which)))
    found[:, which < 2] = np.column_stack([scores, tasks])[:, which[which < 2]]
    for start, table in (2, rows.X), (2 + width, rows.filled):
        if table is not None and (some := (start <= which) & (which < start + width)).any():
            found[:, some] = dense(table[:, which[some] - start])
    return found


def _features(table: np.ndarray, knots: tuple[np.ndarray, ...]) -> np.ndarray:
    """Ramps between each column's knots, and their mean, at the scales of their priors."""
    found = [np.zeros((len(table), 0))]
    for column, ends in zip(table.T, knots, strict=True):
        ramps = np.clip((column[:, None] - ends[:-1]) / np.diff(ends), 0, 1) - 0.5
        found += [_TREND * ramps.mean(axis=1, keepdims=True), _BEND * ramps]
    return np.hstack(found)


def _knots(column: np.ndarray) -> np.ndarray:
    found = np.unique(np.quantile(column, _LEVELS, method="nearest"))
    return found if len(found) > 1 else np.array([column.min(), column.max()])


def _gamma_regression(features: np.ndarray, sizes: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The coefficients, with standard normal priors. The best intercept has a closed form."""

    def objective(coef: np.ndarray) -> tuple[float, np.ndarray]:
        logs = features @ coef
        ratios = weight * sizes * np.exp(-logs)
        value = weight.sum() * np.log(ratios.sum()) + weight @ logs
        slope = (weight - weight.sum() * ratios / ratios.sum()) @ features
        return _SHAPE * value + coef @ coef / 2, _SHAPE * slope + coef

    start = np.zeros(features.shape[1])
    return optimize.minimize(objective, start, jac=True, bounds=[(-8, 8)] * len(start), tol=1e-12).x


def _screened(rows: Rows, sizes: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, int]:
    """The candidates that are worth a test, and how many there were."""
    if rows.X.ndim == 3:
        return np.arange(2), 2
    columns = np.arange(width := rows.X.shape[1])
    if width > _MOST_TRIED:
        pulls = weight * (sizes - np.average(sizes, weights=weight)) @ rows.X
        columns = np.argsort(-np.abs(pulls) * reciprocal(moments(rows.X, weight)[1]))[:_MOST_TRIED]
    filled: Any = (
        [] if rows.filled is None else np.flatnonzero(rows.filled.sum(axis=0))[:_MOST_TRIED]
    )
    return np.r_[0, 1, 2 + columns, 2 + width + np.array(filled, int)], 2 + width + len(filled)


@dataclasses.dataclass(frozen=True)
class NoiseCurve:
    """The logarithm of the residuals' size, which is 0 in the mean.

    Attributes:
        which, knots, coef, level: The candidates in use, and the curve in each.
        task_sizes: The size of each task's residuals, as a share of all; the last is for others.
    """

    which: np.ndarray
    knots: tuple[np.ndarray, ...]
    coef: np.ndarray
    level: float
    task_sizes: np.ndarray

    def __call__(self, rows: Rows, scores: np.ndarray) -> np.ndarray:
        task = np.zeros(len(scores), int) if rows.task is None else rows.task
        table = _candidates(rows, scores, self.task_sizes.take(task, mode="clip"), self.which)
        return _features(table, self.knots) @ self.coef - self.level

    @classmethod
    def fit(
        cls, rows: Rows, scores: np.ndarray, sizes: np.ndarray, weight: np.ndarray
    ) -> tuple[Self | None, np.ndarray]:
        """None unless the sizes clearly vary; and the curve at these rows.

        Columns join one at a time, by a score test on their ranks. The weights sum to the number
        of rows that they are worth.
        """
        logs, share = np.zeros(len(sizes)), weight / weight.sum()
        if weight.sum() < 3 * _FEWEST_ROWS or not sizes.any():
            return None, logs
        sizes = np.maximum(sizes / (share @ sizes), 1e-4)
        task = np.zeros(len(sizes), int) if rows.task is None else rows.task
        totals, counts = (np.bincount(task, x) + _ROWS_OF_THE_PRIOR for x in (sizes, 0 * sizes + 1))
        others = (totals[task] - sizes) / (counts[task] - 1) if task.any() else 0 * sizes
        which, n_candidates = _screened(rows, sizes, weight)
        table = _candidates(rows, scores, others, which)
        ranks = mean_ranks(table) / len(table) - 0.5
        middle = np.sort(ranks.T)[:, len(table) // 2]
        is_common = np.sum(ranks != middle, axis=0) >= _FEWEST_ROWS
        which, table, ranks = which[is_common], table[:, is_common], ranks[:, is_common]
        tests = np.hstack([ranks, ranks**2])
        mean, deviations = moments(tests, weight)
        tests = (tests - mean) * reciprocal(np.where(deviations > 0.005, deviations, 0))

        used: list[int] = []
        curve = None
        while len(used) < min(_MOST_USED, len(which)):
            ratios = sizes * np.exp(-logs)
            ratios = np.minimum(ratios, 4 * (share @ ratios))
            ratios -= share @ ratios
            z = (share * ratios) @ tests * np.sqrt(weight.sum() / (share @ ratios**2 or np.inf))
            z = np.abs(z).reshape(2, -1).max(axis=0) * ~np.isin(range(len(which)), used)
            if z.max() ** 2 < 2 * np.log(2 * n_candidates) + (2 if used else 5):
                break
            used.append(int(z.argmax()))
            knots = tuple(map(_knots, table[:, used].T))
            coef = _gamma_regression(features := _features(table[:, used], knots), sizes, weight)
            level = float(share @ features @ coef)
            logs = features @ coef - level
            curve = cls(which[used], knots, coef, level, np.r_[totals / counts, 1])
        return curve, logs
