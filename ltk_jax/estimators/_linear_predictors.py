"""The fitted models of the sparse and the multi-task estimators."""

import dataclasses
from typing import Any, Self

import numpy as np

from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import Rows, Training
from ltk_jax._selection.variance import LinearVariance


def task_values(X: np.ndarray, task: np.ndarray | None, coef: Any, intercept: Any) -> Any:
    """For `coef` (..., T, d): each row's value in its task, or with no `task` in every task."""
    if task is None:
        values = X @ coef.reshape(-1, X.shape[1]).T + intercept.ravel()
        return values[:, 0] if values.shape[1] == 1 else values
    return ((coef[..., task, :] * X).sum(axis=-1) + intercept[..., task]).T


@dataclasses.dataclass(frozen=True)
class LinearPredictor:
    """X coef' + intercept. `changes` are the variances of the parts of the user's columns."""

    coef: np.ndarray
    intercept: Any
    changes: np.ndarray | None
    leverage: LinearVariance | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, rows: Rows) -> np.ndarray:
        return rows.X @ self.coef.T + self.intercept

    def columns(self, width: int) -> np.ndarray:
        return np.flatnonzero(self.coef.reshape(-1, width).any(axis=0))

    def importances(self, coding: Any) -> np.ndarray | None:
        return self.changes

    def variance(self, rows: Rows) -> np.ndarray:
        return self.leverage(rows.X) if self.leverage else np.zeros(rows.X.shape[0])

    def covariance(self, rows: Rows) -> np.ndarray:
        if self.leverage is None:
            return np.zeros((rows.X.shape[0],) * 2)
        together = True if rows.task is None else rows.task == rows.task[:, None]
        return self.leverage.covariance(rows.X) * together

    def prior_variance(self) -> float:
        return np.inf

    def with_variance(self, training: Training, holdout: Holdout, *_: Any) -> tuple[Self, Any]:
        leverage = LinearVariance.of(training.X, holdout.weight, self.columns(training.X.shape[1]))
        return dataclasses.replace(self, leverage=leverage), leverage(training.X)


@dataclasses.dataclass(frozen=True)
class TaskPredictor(LinearPredictor):
    """One such model for each task.

    Attributes:
        typical: The `coef` and `intercept` of one more task, which stands for any that is new.
        novelty: From 0 for a task that is well known, to 1 for that last one, (T + 1,).
    """

    typical: tuple[np.ndarray, np.ndarray]
    novelty: np.ndarray

    def __call__(self, rows: Rows) -> np.ndarray:
        if rows.task is None:
            return task_values(rows.X, None, self.coef, self.intercept)
        coef = np.concatenate([self.coef, self.typical[0]], axis=-2)
        intercept = np.concatenate([self.intercept, self.typical[1]], axis=-1)
        return task_values(rows.X, rows.task, coef, intercept)
