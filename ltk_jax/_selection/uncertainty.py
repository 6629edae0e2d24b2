"""How sure a model is of each row: the calibration that applies to it, and what it lacks."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from scipy import special, stats

from ltk_jax._selection.drift import Drift
from ltk_jax._selection.missing import Imputations
from ltk_jax._selection.repeats import Clusters
from ltk_jax._selection.response import Response
from ltk_jax._selection.training import Rows


class Predictor(Protocol):
    """A fitted model on coded rows. The task -1 is one that it has not seen."""

    def __call__(self, rows: Rows) -> np.ndarray:
        """f + b, (m,) or (m, k)."""

    def variance(self, rows: Rows) -> np.ndarray:
        """That of f + b, over the noise's, (m,)."""

    def prior_variance(self) -> float:
        """What that would be with no training row near."""

    def columns(self, width: int) -> np.ndarray:
        """The positions of the coded columns that it reads."""


def _reach(residuals: Any, rows: Rows, mean: Any, level: float | None, variance: Any) -> Any:
    given = rows, mean, variance
    return residuals.std(*given) if level is None else residuals.half_width(*given, level)


@dataclasses.dataclass(frozen=True)
class Uncertainty:
    """Each calibration is a `Link` or `Residuals`.

    Attributes:
        usual: For a new row, from a new group if there are groups.
        within: For a row within one of the `clusters` that were found among the training rows.
        new_task: For a task that the fit did not see, in the share of the model's `novelty`.
        drift: What a regressor's errors gain beyond the last date.
    """

    usual: Any
    imputations: Imputations | None = None
    clusters: Clusters | None = None
    within: Any = None
    new_task: Any = None
    drift: Drift | None = None

    def _calibrations(
        self, model: Any, rows: Rows, with_variance: bool
    ) -> Iterator[tuple[Any, np.ndarray, np.ndarray, np.ndarray]]:
        """Each that applies, the rows that it applies to, its share in them, and their variance."""
        m = rows.X.shape[0]
        novelty = np.zeros(m) if self.new_task is None else model.novelty[rows.task]
        is_within = np.zeros(m, bool) if self.clusters is None else self.clusters.contain(rows.X)
        shares = (1 - novelty) * ~is_within, (1 - novelty) * is_within, novelty
        each = self.usual, self.within, self.new_task
        for calibration, share in zip(each, shares, strict=True):
            if len(at := np.flatnonzero(share)):
                is_needed = with_variance and calibration is not self.within
                variance = model.variance(rows.take(at)) if is_needed else np.zeros(len(at))
                yield calibration, at, share[at, None], variance

    def _draws(self, model: Predictor, rows: Rows) -> tuple[np.ndarray, list[np.ndarray]]:
        """The rows that lack a value, and the model's values there for each draw of it."""
        if self.imputations is None or not len(at := self.imputations.lacking(rows)):
            return np.zeros(0, int), []
        batches = self.imputations.completed(rows.take(at))
        values = np.concatenate([*map(model, batches)])
        return at, np.split(values, len(self.imputations.draws))

    def probabilities(self, model: Predictor, rows: Rows, order_only: bool) -> np.ndarray:
        """(m, classes). With `order_only`, only each row's likeliest class need be right."""
        scores, (lacking, draws) = model(rows), self._draws(model, rows)
        found = np.zeros((len(scores), 2 if scores.ndim == 1 else scores.shape[1]))
        for link, at, share, variance in self._calibrations(model, rows, not order_only):
            own = link.log_probabilities(scores[at])
            if (some := np.isin(at, lacking)).any():
                drawn = np.isin(lacking, at)
                own[some] = special.logsumexp([link.log_probabilities(x[drawn]) for x in draws], 0)
            found[at] += share * link.moderated(own, variance)
        return found

    def spread(
        self, model: Predictor, response: Response, rows: Rows, level: float | None
    ) -> tuple[Any, np.ndarray]:
        """The predictions; and half the interval at that level, or with none the deviation."""
        mean, (lacking, draws) = response(model(rows)), self._draws(model, rows)
        flat = mean.reshape(len(mean), -1)
        squares = np.zeros(flat.shape)
        for residuals, at, share, variance in self._calibrations(model, rows, True):
            given = rows.take(at), flat[at], level
            own = _reach(residuals, *given, residuals.stretched(variance, model.prior_variance))
            # Either alone falls short on real series: the kernel has seen the rows of both.
            squares[at] += share * (own**2 + (self.drift.squares(*given) if self.drift else 0))
        if draws:
            changes = [response(x).reshape(len(x), -1) - flat[lacking] for x in draws]
            deviations = 1 if level is None else stats.norm.ppf((1 + level) / 2)
            squares[lacking] += deviations**2 * np.mean(np.square(changes), axis=0)
        return mean, np.sqrt(squares).reshape(mean.shape)
