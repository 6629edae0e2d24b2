"""From a regressor's held-out residuals to conformal intervals that follow the row."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import stats

from ltk_jax._base.columns import moments, reciprocal
from ltk_jax._selection.holdout import design_effect, effective_count
from ltk_jax._selection.noise import NoiseCurve
from ltk_jax._selection.training import Rows
from ltk_jax._tables.covariates import CovariateColumns

# Beyond this many outputs, they share one curve of the noise.
_MOST_CURVES = 8
_FREEDOM_OF_A_COLUMN = 3
_STANDARD_ERRORS = 2


def _quantile(sizes: np.ndarray, weight: np.ndarray, level: float) -> float:
    """The size that a new residual stays within with probability `level`.

    The i-th smallest of n is exceeded with probability 1 - i / (n + 1). Beyond the largest, the
    tail is taken to be Student's.
    """
    count, order = effective_count(weight), np.argsort(sizes)
    levels = np.cumsum(weight[order]) / weight.sum() * count / (count + 1)
    size = np.interp(level, np.r_[0, levels], np.r_[0, sizes[order]])
    if level <= levels[-1]:
        return float(size)
    return size * np.divide(*stats.t.ppf((1 + np.array([level, levels[-1]])) / 2, count))


def _degrees_of_freedom(residuals: np.ndarray, groups: np.ndarray | None) -> float:
    """Those of the residuals' variance, as far as their groups' effects make it uncertain."""
    if groups is None or not residuals.any():
        return np.inf
    index, counts = np.unique(groups, return_inverse=True, return_counts=True)[1:]
    pairs = np.sum(np.bincount(index, residuals) ** 2) - residuals @ residuals
    correlation = pairs / max(counts @ (counts - 1), 1) / np.mean(residuals**2)
    return max(effective_count(counts) - 1, 1) / np.clip(correlation, 1e-3, 1) ** 2


def _predicts(mean: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Whether each output's held-out values clearly rise with its y, (k,).

    If not, they vary mostly by the row that each lacks, and so betray the size of its residual.
    """
    standard = [(x - c) * reciprocal(s) for x in (mean, y) for c, s in [moments(x, weight)]]
    return weight @ (standard[0] * standard[1]) > _STANDARD_ERRORS * weight.sum() ** 0.5


@dataclasses.dataclass(frozen=True)
class Residuals:
    """Held-out residuals, each in units of the scale at its row. All have an axis over outputs.

    Attributes:
        values, weight: The residuals, (n, k), and their weights, (n,).
        is_count: Whether the variance is in proportion to the mean.
        usual_variance: The largest relative variance of the model at those rows.
        curves: The noise of each output, or of them all. None for one that is even.
        log_scales: Where the noise varies, its logarithm at those rows, (n, k) or (n, 1).
        degrees_of_freedom: What few groups leave of them.
        unexplained: The relative variance of what the covariates leave of y, in the mean over the
            outputs.
        least_variance: For a new group, the median at those rows: being near others is no help.
    """

    values: np.ndarray
    weight: np.ndarray
    is_count: bool = False
    usual_variance: float = np.inf
    curves: tuple[NoiseCurve | None, ...] = (None,)
    log_scales: np.ndarray | None = None
    degrees_of_freedom: float = np.inf
    unexplained: float = 0.0
    least_variance: float = 0.0

    @classmethod
    def fit(
        cls,
        rows: Rows,
        mean: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        variance: np.ndarray,
        groups: np.ndarray | None,
        is_count: bool,
        covariates: CovariateColumns,
    ) -> Self:
        """`mean` and y are (n, k). The weights sum to their Kish count."""
        least = 0.0 if groups is None else float(np.median(variance))
        even = cls(y, weight, is_count, float(variance.max()), least_variance=least)
        scales, log_scales = even._scales(rows, mean, variance)
        values = ((y - mean) / scales).astype(y.dtype)
        sizes = np.abs(values)
        if y.shape[1] > _MOST_CURVES:
            sizes = np.mean(sizes / np.maximum(sizes.mean(axis=0), 1e-30), axis=1, keepdims=True)
        weight = weight / design_effect(sizes[:, 0], weight, groups)
        pairs = zip((mean * _predicts(mean, y, weight)).T, sizes.T, strict=False)
        curves, logs = zip(*(NoiseCurve.fit(rows, *pair, weight) for pair in pairs), strict=True)
        # Each column of a curve has been fitted to these very residuals.
        spent = np.array([len(curve.which) if curve else 0 for curve in curves])
        values *= np.exp(_FREEDOM_OF_A_COLUMN * spent / weight.sum() - np.transpose(logs))
        varying = log_scales + np.transpose(logs) if is_count or any(curves) else None
        dof = _degrees_of_freedom(values[:, 0], groups)
        total = moments(covariates.residuals(rows.X, y, weight), weight)[1] ** 2
        total /= np.maximum(np.average(y, 0, weight), 1e-30) if is_count else 1
        noise = np.average(values**2, 0, weight)
        unexplained = float(np.mean(total * reciprocal(noise)))
        usual = even.usual_variance
        return cls(values, weight, is_count, usual, curves, varying, dof, unexplained, least)

    def stretched(self, variance: np.ndarray, prior: Callable[[], float]) -> np.ndarray:
        """So that far from all rows the model is at least as unsure as its covariates alone.

        An alpha that predicts well among the rows says little of the variance beyond them.
        """
        excess = np.maximum(variance - self.usual_variance, 0)
        if not excess.any() or (reach := prior() - self.usual_variance) <= 0:
            return variance
        return variance + np.minimum(excess / reach, 1) * max(self.unexplained - 1 - prior(), 0)

    def _scales(self, rows: Rows, mean: np.ndarray, variance: Any) -> tuple[Any, np.ndarray]:
        """What errors are in proportion to, and the logarithm of the noise's part in that."""
        pairs = zip(self.curves, mean.T, strict=False)
        logs = np.transpose([curve(rows, x) if curve else 0 * x for curve, x in pairs])
        base = np.maximum(mean, 1e-30) if self.is_count else 1
        variance = np.maximum(variance[:, None], self.least_variance)
        usual = np.minimum(variance, self.usual_variance)
        scales = np.sqrt(base * (np.exp(2 * logs) * (1 + usual) + variance - usual))
        return scales, logs + np.log(base) / 2

    def std(self, rows: Rows, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        squares = np.average(self.values**2, axis=0, weights=self.weight)
        return self._scales(rows, mean, variance)[0] * np.sqrt(squares)

    def half_width(
        self, rows: Rows, mean: np.ndarray, variance: np.ndarray, level: float
    ) -> np.ndarray:
        """Where the noise varies, the residuals of rows with a like noise count most."""
        scales, logs = self._scales(rows, mean, variance)
        sizes, tail = np.empty(mean.shape), (1 + level) / 2
        for j, own in enumerate(np.abs(self.values).T):
            if self.log_scales is None:
                sizes[:, j] = _quantile(own, self.weight, level)
                continue
            old, new = (x[:, j % x.shape[1]] for x in (self.log_scales, logs))
            grid = np.quantile(old, np.linspace(0, 1, 9))
            likeness = np.exp(-((old - grid[:, None]) ** 2) / 2) + 10 / len(old)
            local = [_quantile(own, self.weight * x, level) for x in likeness]
            sizes[:, j] = np.interp(new, grid, local)
        return scales * sizes * stats.t.ppf(tail, self.degrees_of_freedom) / stats.norm.ppf(tail)
