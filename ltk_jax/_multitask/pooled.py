"""Least-squares tasks as departures from one pooled model, with their intercepts penalised too.

A task of a few rows then falls back on the pooled model, as in a mixed model, where a free
intercept would follow its noise. The departures are a task fit with no intercept, on the pooled
model's residuals and on one more column, which is constant.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._multitask.results import TypicalTask
from ltk_jax._multitask.typical import pooled_ridge

_pooled_ridge: Any = compiled()(pooled_ridge)


class PooledModel(NamedTuple):
    """level + coef'(x - center), for rows that `with_constant` has centred."""

    coef: np.ndarray
    level: float

    @classmethod
    def of(cls, X: np.ndarray, y: np.ndarray, weight: np.ndarray, with_slopes: bool) -> Self:
        """By ridge regression, or else the mean. X ends with the constant column."""
        share, coef = weight / weight.sum(), np.zeros(X.shape[1])
        if with_slopes:
            roots, count = np.sqrt(share), float(np.count_nonzero(weight))
            centred = roots[:, None] * (X - share @ X), roots * (y - share @ y)
            coef[:-1] = np.asarray(_pooled_ridge(*centred, count))[:-1]
        return cls(coef, share @ (y - X @ coef))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef + self.level


def constant_for(X: np.ndarray, y: np.ndarray, task: Any) -> float:
    """The constant under which intercepts and slopes differ alike, for centred X and y (m, k).

    The residuals of one task share its intercept. A quarter of the rest is put down to its slopes.
    """
    size, order = np.sqrt(np.mean(np.sum(X**2, axis=1))) or 1.0, np.argsort(task, kind="stable")
    pairs = np.flatnonzero(np.diff(task[order]) == 0)
    first, second = order[pairs], order[pairs + 1]
    residuals = y - X @ np.linalg.lstsq(X, y)[0] if len(X) > 2 * X.shape[1] else y
    shared, rest = (
        np.sum(residuals[first] * x)
        for x in (residuals[second], residuals[first] - residuals[second])
    )
    ratio = 4 * max(shared, 0) / rest if rest > 0 else 100
    return size * float(np.clip(np.sqrt(ratio), 0.3, 10))


def with_constant(X: np.ndarray, center: np.ndarray, constant: float) -> np.ndarray:
    return np.column_stack([X - center, np.full(len(X), constant)])


def with_intercepts(
    fit: Any, pooled: PooledModel, center: np.ndarray, constant: float, noise: tuple[float, int]
) -> Any:
    """The result for whole tasks on the d columns. `noise` is the fit's gamma and its rows."""
    departures, (gamma, n_rows) = fit.coef[:, :-1], noise
    coef, levels = pooled.coef[:-1] + departures, pooled.level + constant * fit.coef[:, -1]
    variance = max(fit.objective / n_rows, np.finfo(float).tiny)
    spreads = np.sum(coef.var(axis=0)), levels.var() + variance / len(coef), variance / gamma
    common = coef.mean(axis=0)
    typical = TypicalTask(center, common, levels.mean(), *np.sqrt(spreads))  # type: ignore[arg-type]
    changes = {"coef": coef, "intercept": levels - coef @ center, "_typical": typical}
    if hasattr(fit, "_kernel"):
        kernel = fit._kernel.without_last_column()
        changes |= {"_kernel": kernel, "importances": kernel.values()}
    else:  # Each kernel's weight is in proportion to the norm of its part.
        own = np.hypot(np.linalg.norm(coef - common), np.linalg.norm(fit.coef[:, -1]))
        norms = np.array([np.linalg.norm(common), own / np.sqrt(fit._scale)])
        changes["weights"] = norms / norms.sum() if norms.any() else fit.weights
    return dataclasses.replace(fit, **changes)
