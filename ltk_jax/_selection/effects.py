"""Target encoding: a column with very many categories, read as each one's mean y and count."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from ltk_jax._selection.holdout import Holdout

_FOLDS = 10


def _shrunken_means(index: np.ndarray, y: np.ndarray, weight: np.ndarray, n: int) -> np.ndarray:
    """For a centred y, by empirical Bayes. The mean weight of the rows that count is 1."""
    counts, totals = (np.bincount(index, x, n) for x in (weight, weight * y))
    squares = np.sum(totals[counts > 0] ** 2 / counts[counts > 0])
    seen, m = np.count_nonzero(counts), counts.sum()
    within = max(weight @ y**2 - squares, 0) / max(m - seen, 1)
    between = (squares - seen * within) / m
    return totals / (counts + np.clip(within / max(between, 1e-12), 0.1, 1000))


@dataclasses.dataclass(frozen=True)
class CategoryEffects:
    """For coded `columns` that number a category: the `values` for each. -1 is a new one."""

    columns: tuple[int, ...] = ()
    values: tuple[np.ndarray, ...] = ()

    def __call__(self, X: np.ndarray) -> np.ndarray:
        X = X.copy() if self.columns else X
        for j, values in zip(self.columns, self.values, strict=True):
            X[:, j] = values.take(X[:, j].astype(int) + 1, mode="clip")
        return X

    @classmethod
    def learn(
        cls, X: np.ndarray, y: np.ndarray, holdout: Holdout, numbered: Sequence[range]
    ) -> tuple[Self, np.ndarray]:
        """With the rows to fit, whose means come from other folds, as a new row's would.

        The columns in each of `numbered` take the leading principal components of y, (m, k). The
        last takes the logarithm of the category's count, which is the same in every fold.
        """
        if not numbered:
            return cls(), X
        weight = holdout.weight / holdout.weight[holdout.weight > 0].mean()
        y = y - np.average(y, axis=0, weights=weight)
        y = y @ np.linalg.eigh(y.T * weight @ y)[1][:, ::-1][:, : len(numbered[0]) - 1]
        folds = dataclasses.replace(holdout, cv=_FOLDS).folds()
        folds += holdout.cv if holdout.has_own_folds else []
        found, crossed = {}, X.copy()
        for own in numbered:
            n = (index := X[:, own[0]].astype(int) + 1).max() + 2
            counts = np.bincount(index, weight, n)
            found[own[-1]] = np.log(np.maximum(counts, counts[counts > 0].min()))
            crossed[:, own[-1]] = found[own[-1]][index]
            for j, target in zip(own[:-1], y.T, strict=True):
                found[j] = _shrunken_means(index, target, weight, n)
                crossed[:, j] = found[j][index]
                for fitted, rows in folds:
                    means = _shrunken_means(index, target, weight * fitted, n)
                    crossed[rows, j] = means[index[rows]]
        return cls(tuple(found), tuple(found.values())), crossed
