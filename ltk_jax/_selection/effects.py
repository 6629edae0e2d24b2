"""Target encoding: a column with very many categories, read as each one's mean y and count."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ltk_jax._selection.holdout import Holdout
from ltk_jax._tables.coding import Numbered

_FOLDS, _FIRST_LATE = 10, 0.6
_BINS = 24


def _shrinkage(index: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
    """The count that empirical Bayes adds to each category's, for a centred y."""
    counts, totals = (np.bincount(index, x) for x in (weight, weight * y))
    squares = np.sum(totals[counts > 0] ** 2 / counts[counts > 0])
    seen, m = np.count_nonzero(counts), counts.sum()
    within = max(weight @ y**2 - squares, 0) / max(m - seen, 1)
    between = (squares - seen * within) / m
    return float(np.clip(within / max(between, 1e-12), 0.1, 1000))


def _shrunken_means(index: np.ndarray, y: np.ndarray, weight: np.ndarray, prior: float) -> Any:
    """Those of each category, and last a 0 for any beyond them."""
    counts, totals = (np.bincount(index, x, index.max() + 2) for x in (weight, weight * y))
    return totals / (counts + prior)


def _less_trend(index: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Less the line through the means of some bins, which the number itself accounts for."""
    bins = index * _BINS // (index.max() + 1)
    counts, places, totals = (np.bincount(bins, weight * x) for x in (1, index, y))
    centres, means = (x[counts > 0] / counts[counts > 0] for x in (places, totals))
    return y - np.interp(index, centres, means)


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
        cls, X: np.ndarray, y: np.ndarray, holdout: Holdout, numbered: Sequence[Numbered]
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """With the rows to fit, and which of them know nearly as much as a new row will.

        A category's effects are its means of the leading principal components of y, (m, k). A row
        to fit takes them from earlier folds only. From all the others, a kernel would learn to read
        a row's own y from what its mean lacks. The codes are random, so that a kernel can tell the
        categories apart.
        """
        if not numbered:
            return cls(), X, np.ones(len(X), bool)
        weight = holdout.weight / holdout.weight[holdout.weight > 0].mean()
        y = y - np.average(y, axis=0, weights=weight)
        y = y @ np.linalg.eigh(y.T * weight @ y)[1][:, ::-1][:, : len(numbered[0].effects)]
        parts, turn = dataclasses.replace(holdout, cv=_FOLDS).folds(), np.zeros(len(X), int)
        for i, part in enumerate(parts):
            turn[part.rows] = i
        folds = [(turn < i, (turn == i) & (weight > 0)) for i in range(turn.max() + 1)]
        folds += holdout.cv if holdout.has_own_folds else []
        found, crossed, rng = {}, X.copy(), np.random.default_rng(0)
        for own in numbered:
            n = (index := X[:, own.size].astype(int) + 1).max() + 2
            counts = np.bincount(index, weight, n)
            found[own.size] = np.log(np.maximum(counts, counts[counts > 0].min()))
            found |= {j: rng.normal(size=n) / len(own.codes) ** 0.5 for j in own.codes}
            for j in (*own.codes, own.size):
                crossed[:, j] = found[j][index]
            for j, target in zip(own.effects, y.T, strict=True):
                target = _less_trend(index, target, weight) if own.is_ordered else target
                prior = _shrinkage(index, target, weight)
                found[j] = _shrunken_means(index, target, weight, prior)
                crossed[:, j] = found[j][index]
                for fitted, rows in folds:
                    means = _shrunken_means(index, target, weight * fitted, prior)
                    crossed[rows, j] = means[index[rows]]
        is_late = turn >= int(_FIRST_LATE * len(parts))
        return cls(tuple(found), tuple(found.values())), crossed, is_late
