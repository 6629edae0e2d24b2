"""From a model's held-out values to its `Uncertainty`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ltk_jax._base.inputs import warn
from ltk_jax._selection.drift import Drift
from ltk_jax._selection.held_out import SAMPLE_ROWS, HeldOut
from ltk_jax._selection.holdout import Holdout, design_effect, effective_count
from ltk_jax._selection.intervals import Residuals
from ltk_jax._selection.missing import Imputations
from ltk_jax._selection.probabilities import Link
from ltk_jax._selection.repeats import Repeats
from ltk_jax._selection.response import Response
from ltk_jax._selection.training import Rows, Training
from ltk_jax._selection.uncertainty import Predictor, Uncertainty
from ltk_jax._tables.covariates import CovariateColumns

# A link is fitted on this many rows at most, since a rare class needs many.
_LINK_ROWS = 32768
# Residuals are kept for as many rows as hold this many values, within limits.
_RESIDUALS, _FEWEST_ROWS = 2**18, 512
_MOST_WATCHED_OUTPUTS = 16


def _judged(holdout: Holdout, found: HeldOut, size: float) -> tuple[np.ndarray, np.ndarray, Any]:
    """A sample of the held-out rows, their scores, and weights that sum to their Kish count."""
    places, weight = np.zeros(len(holdout.weight), int), np.zeros(len(holdout.weight))
    places[found.rows] = np.arange(len(found.rows))
    weight[found.rows] = holdout.importance[found.rows]
    if not weight.any():
        holdout = dataclasses.replace(holdout, importance=holdout.weight)
        weight[found.rows] = holdout.weight[found.rows]
    rows = dataclasses.replace(holdout, weight=weight).sample(size)
    return (
        rows,
        found.scores[places[rows]],
        weight[rows] / weight[rows].sum() * effective_count(weight[rows]),
    )


def _calibration(
    training: Training,
    response: Response | None,
    is_square_loss: bool,
    covariates: CovariateColumns,
    holdout: Holdout,
    found: HeldOut,
    variance: np.ndarray,
    has_offsets: bool = False,
) -> Link | Residuals:
    """`variance` is the model's at the held-out rows, and NaN where it is not known."""
    if response is None:
        rows, scores, weight = _judged(holdout, found, _LINK_ROWS)
        errors = (training.y[rows] - np.clip(scores, -1, 1)).reshape(len(rows), -1)[:, -1]
        weight /= design_effect(
            errors, weight, None if holdout.groups is None else holdout.groups[rows]
        )
        options = 2 * np.nanmax(variance), has_offsets, is_square_loss
        return Link.fit(scores, training.y[rows], weight, *options)
    known = ~np.isnan(variance[found.rows])
    size = np.clip(_RESIDUALS // training.y[0].size, _FEWEST_ROWS, SAMPLE_ROWS)
    rows, scores, weight = _judged(holdout, HeldOut(found.rows[known], found.scores[known]), size)
    mean, y = (x.reshape(len(rows), -1) for x in (response(scores), training.y[rows]))
    groups = None if holdout.groups is None else holdout.groups[rows]
    given = mean, y, weight, variance[rows], groups, response.log_link, covariates
    residuals = Residuals.fit(training.rows.take(rows), *given)
    return dataclasses.replace(residuals, values=residuals.values * (1 + found.optimism))


def _as_if_new_tasks(predictor: Predictor, training: Training, rows: np.ndarray) -> HeldOut:
    """The typical task's values, less the pull of each row's own task on it."""
    own, T = training.rows.take(rows), len(np.unique(training.task[rows]))  # type: ignore[index]
    typical = predictor(Rows(own.X, np.full(len(rows), -1)))
    return HeldOut(rows, typical + (typical - predictor(own)) / max(T - 1, 1))


def calibrate(
    predictor: Predictor,
    response: Response | None,
    training: Training,
    repeats: Repeats,
    held_out: Callable[[Holdout], HeldOut],
    variance: np.ndarray,
    is_square_loss: bool,
    covariates: CovariateColumns,
    dates: Sequence[int],
) -> Uncertainty:
    """For a regressor with that `response`, or with none for a classifier.

    `variance` is the model's at each row when it is held out, as for a new row. Forecasts are
    judged along one of the coded columns `dates`.
    """
    holdout, found = repeats.for_new_rows, dict[str, Any]()
    given = training, response, is_square_loss, covariates
    usual = _calibration(
        *given, holdout, values := held_out(holdout), variance, bool(repeats.clusters)
    )
    if response and is_square_loss and training.y[0].size <= _MOST_WATCHED_OUTPUTS:
        _warn_of_wild_targets(training, predictor, values, variance)
    if within := repeats.within:
        found["within"] = _calibration(*given, within, held_out(within), np.zeros(len(variance)))
    rows = dataclasses.replace(holdout, groups=None).sample(_LINK_ROWS)
    if training.task is not None:
        by_task = dataclasses.replace(holdout, groups=training.task)
        typical = _as_if_new_tasks(predictor, training, rows)
        found["new_task"] = _calibration(
            training._replace(task=None), *given[1:], by_task, typical, variance
        )
    if training.X.ndim == 2:
        rows = rows[np.argsort(holdout.ranks[rows])[:SAMPLE_ROWS]]
        columns = predictor.columns(training.X.shape[1])
        found["imputations"] = Imputations.of(training.rows.take(rows), columns)
    if response and dates:
        found["drift"] = Drift.fit(training, dates, repeats.holdout, held_out, response)
    return Uncertainty(usual, clusters=repeats.clusters, **found)


def _warn_of_wild_targets(
    training: Training, predictor: Predictor, found: HeldOut, variance: np.ndarray
) -> None:
    """If a few rows, far from all others, hold much of the square loss."""
    if len(counted := np.flatnonzero(training.weight)) < 30:
        return
    y, scores = (x.reshape(len(x), -1) for x in (training.y, found.scores))
    for j, values in enumerate(y.T):
        distances = np.abs(values - (median := np.median(values[counted])))
        order = counted[np.argsort(-distances[counted])]
        wild, rest = np.split(order, [max(3, len(counted) // 100)])
        wild = wild[distances[wild] > 2 * distances[rest[0]]]
        if not (len(wild) and distances[rest[0]] and np.isin(found.rows, rest).any()):
            continue
        fitted = np.full(len(y), np.nan)
        fitted[wild] = predictor(training.rows.take(wild)).reshape(len(wild), -1)[:, j]
        fitted[found.rows] = scores[:, j]
        errors = np.abs(values - fitted)
        usual = np.nanmean(errors[rest] ** 2)
        is_missed = errors[wild] > np.maximum(8 * usual**0.5, distances[wild] / 4)
        # The end of a trend is not wild: the model ranks it among the furthest without seeing it,
        # or has no row near it.
        low, high = np.nanquantile(fitted[rest], [0.03, 0.97])
        is_end = variance > np.fmax.reduce(variance[rest])
        is_end[found.rows] |= np.where(values > median, fitted > high, fitted < low)[found.rows]
        wild = wild[is_missed & ~is_end[wild]]
        if training.weight[wild] @ errors[wild] ** 2 > usual * training.weight.sum() / 2:
            others = f" and {len(wild) - 1} more" if len(wild) > 1 else ""
            return warn(
                f"y is wild in row {wild[0]} (counting from 0){others}: {values[wild[0]]:g}, where "
                f"nearly all lie between {values[rest].min():g} and {values[rest].max():g}. That "
                "spoils a least-squares fit. Correct or drop it, or use the Huber loss, which "
                f"copes: loss=ltk_jax.losses.Huber({np.nanmedian(errors):.2g})."
            )
