"""How errors grow beyond the last date, from fits that stop at earlier dates.

A row that is held out has neighbours on both sides in time, so its error says little of a forecast.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy import optimize, stats

from ltk_jax._selection.changes import richest
from ltk_jax._selection.held_out import SAMPLE_ROWS, HeldOut
from ltk_jax._selection.holdout import Fold, Holdout
from ltk_jax._selection.response import Response
from ltk_jax._selection.training import Rows, Training

# Each fit has one of these shares of the rows, and forecasts the next share.
_ORIGINS, _AHEAD = (0.5, 0.6, 0.7, 0.8, 0.9), 0.2
# A long table has every other fit, on a sample of this size.
_LONG_SAMPLE = 1200


def _powers(horizons: np.ndarray) -> np.ndarray:
    """The variance of a random walk grows as the first, and that of a wrong slope as the second."""
    return horizons[:, None] ** np.array([1, 2])


def _growth(horizons: Any, weight: Any, mean: Any, y: Any) -> tuple[np.ndarray, bool]:
    """a and b for one output, and whether errors are likelier in proportion to the forecast."""
    design, roots = np.c_[np.ones(len(y)), _powers(horizons)], np.sqrt(weight / weight.mean())
    found = []
    for unit in [1] + [mean] * bool(min(mean.min(), y.min()) > 0):
        squares = ((y - mean) / unit) ** 2
        coef = optimize.nnls(roots[:, None] * design, roots * squares)[0]
        variance = np.maximum(design @ coef, 1e-300)
        found.append((weight @ (np.log(variance * unit**2) + squares / variance), coef[1:]))
    best = int(np.argmin([deviance for deviance, _ in found]))
    return found[best][1], bool(best)


@dataclasses.dataclass(frozen=True)
class Drift:
    """The variance a h + b h^2 that a forecast gains at the horizon h, in `span`s beyond `last`.

    `coef` holds a and b for each output, (2, k). Where an output `is_relative`, they are shares of
    its forecast's square. Dates are in the coded `column`. Each fit gives a degree of freedom.
    """

    column: int
    last: float
    span: float
    coef: np.ndarray
    is_relative: np.ndarray
    n_fits: int

    @classmethod
    def fit(
        cls,
        training: Training,
        dates: Sequence[int],
        holdout: Holdout,
        held_out: Callable[[Holdout], HeldOut],
        response: Response,
    ) -> Self | None:
        """On the one of the columns `dates` that has the most values, if it has enough."""
        is_long = np.count_nonzero(holdout.weight) > SAMPLE_ROWS
        size, origins = (_LONG_SAMPLE, _ORIGINS[1::2]) if is_long else (SAMPLE_ROWS, _ORIGINS)
        sample = dataclasses.replace(holdout, groups=None).sample(size)
        if (column := richest(training.X[sample], dates)) is None:
            return None
        times = training.X[:, column]
        last, span = times[holdout.weight > 0].max(), np.ptp(times[sample])
        is_sampled, found = np.isin(np.arange(len(times)), sample), []
        for turn, share in enumerate(origins, 1):  # Recent errors count most.
            origin, end = np.quantile(times[sample], [share, min(share + _AHEAD, 1)])
            later = np.flatnonzero(is_sampled & (origin < times) & (times <= end))
            if len(later):
                fold = Fold(is_sampled & (times <= origin), later)
                rows, scores, *_ = held_out(dataclasses.replace(holdout, cv=[fold]))
                mean, y = (x.reshape(len(rows), -1) for x in (response(scores), training.y[rows]))
                found.append(((times[rows] - origin) / span, turn * holdout.weight[rows], mean, y))
        if not found:
            return None
        horizons, weight, mean, y = map(np.concatenate, zip(*found, strict=True))
        each = [_growth(horizons, weight, *own) for own in zip(mean.T, y.T, strict=True)]
        coef, is_relative = map(np.transpose, zip(*each, strict=True))
        return cls(column, float(last), float(span), coef, is_relative, len(found))

    def squares(self, rows: Rows, mean: np.ndarray, level: float | None) -> np.ndarray:
        """That variance, (m, k); or the square of half the interval at `level` that it asks for."""
        horizons = np.maximum(rows.X[:, self.column] - self.last, 0) / self.span
        deviations = 1 if level is None else stats.t.ppf((1 + level) / 2, self.n_fits)
        units = np.where(self.is_relative, mean, 1)
        return (deviations * units) ** 2 * (_powers(horizons) @ self.coef)
