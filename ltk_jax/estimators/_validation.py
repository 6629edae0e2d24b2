"""An estimator's values on rows that it did not see: to choose alpha, and to say how sure it is."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._duality.continuation import Continuation
from ltk_jax.estimators import _solving
from ltk_jax.estimators._alpha import walk
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._training import Posed, Training

# Choices are made, and uncertainty is measured, on at most this many rows.
SAMPLE_ROWS = 2048
# Folds beyond those that hold out this many values would add little.
_FOLDS, _ENOUGH_TO_CHOOSE, _ENOUGH_TO_CALIBRATE = 5, 4000, 1000


def _rough_tol() -> float:
    """The gap at which to stop a fit that is only scored on held-out rows."""
    return 1e-4 if jax.dtypes.canonicalize_dtype(np.float64) == np.float64 else 1e-3


class HeldOut(NamedTuple):
    """Some training rows, and the values of models that did not see them."""

    rows: np.ndarray
    scores: np.ndarray


def mean_loss(model: Any, y: np.ndarray, scores: np.ndarray, weight: np.ndarray) -> float:
    losses = (y - scores) ** 2 if model._has_square_loss() else model._loss()(y, scores)
    return float(weight @ np.reshape(np.asarray(losses), (len(y), -1)).sum(1) / weight.sum())


def _folds(model: Any, training: Training, enough: int) -> list[np.ndarray]:
    """Five, or as few of them as hold out `enough` values. A row's classes count as one."""
    folds, outputs = training.folds(model._strata(training), _FOLDS), training.y[0].size
    outputs = 1 if hasattr(model, "classes_") else outputs
    return folds and folds[: -(-enough // (len(folds[0]) * outputs))]


def _held_out(
    model: Any,
    training: Training,
    posed: Posed,
    alpha: float,
    folds: list[np.ndarray],
    growth: float = 0.0,
    paths: list[Continuation] | None = None,
) -> tuple[HeldOut, list[Continuation]]:
    """The values of fits that lack each fold, and each fold's path with that fit added."""
    longer, scores = [], []
    for rows, path in zip(folds, paths or [Continuation()] * len(folds), strict=True):
        weight = training.weight.copy()
        weight[rows] = 0
        share = weight.sum() / training.weight.sum()
        longer.append(_extended(path, model, posed, alpha * share**growth, weight))
        scores.append(np.asarray(posed.scores(longer[-1].result))[rows])
    return HeldOut(np.concatenate(folds), np.concatenate(scores)), longer


def _extended(
    path: Continuation, model: Any, posed: Posed, alpha: float, weight: np.ndarray
) -> Continuation:
    return path.to(
        alpha, functools.partial(model._solve_quietly, posed, alpha, weight, _rough_tol())
    )


def choose_alpha(model: Any, training: Training, posed: Posed) -> tuple[float, HeldOut | None]:
    """The alpha of least held-out loss; and the held-out values, unless they are a sample's."""
    part = training.pooled()
    rows = part.sample(model._strata(part), model._sample_size(training, posed))
    if is_sample := len(rows) < np.count_nonzero(part.weight):
        part = part.take(rows)
        rows, posed = np.arange(len(rows)), model._with()._pose(part)
    alphas, folds = model._alpha_range(part, posed), _folds(model, part, _ENOUGH_TO_CHOOSE)
    if not folds:
        return alphas.start, None
    posed = model._for_folds(part, posed)

    def trial(alpha: float, neighbour: Any) -> tuple[float, Any]:
        paths = neighbour and neighbour[1]
        if model._validates_in_closed_form and posed.left_out:
            paths = _extended(paths or Continuation(), model, posed, alpha, part.weight)
            found = HeldOut(rows, posed.left_out(on_host(paths.result), alpha, part.weight)[rows])
        else:
            found, paths = _held_out(model, part, posed, alpha, folds, alphas.growth, paths)
        bar.update()
        error = mean_loss(model, part.y[found.rows], found.scores, part.weight[found.rows])
        return error, (found, paths)

    with _solving.fit_bar(None, "Choosing alpha", "alpha", model._flag("progress")) as bar:
        alpha, (found, _) = walk(trial, alphas)
    alpha *= (training.weight.sum() / part.weight.sum()) ** alphas.growth
    return float(alpha), None if is_sample else found


def measure_uncertainty(
    model: Any, training: Training, posed: Posed, result: Any, alpha: float, found: HeldOut | None
) -> None:
    pooled, strata = training.pooled(), model._strata(training)
    if found is None:
        rows, folds = np.flatnonzero(pooled.weight), _folds(model, pooled, _ENOUGH_TO_CALIBRATE)
        if not folds:
            found = HeldOut(rows, np.asarray(posed.scores(result))[rows])
        elif posed.left_out:
            found = HeldOut(rows, posed.left_out(on_host(result), alpha, pooled.weight)[rows])
        else:
            found = _held_out(model, pooled, model._for_folds(pooled, posed), alpha, folds)[0]
    scores, weight = np.zeros(training.y.shape), np.zeros(len(training.y))
    scores[found.rows], weight[found.rows] = found.scores, pooled.weight[found.rows]
    rows = training._replace(weight=weight).sample(strata, SAMPLE_ROWS)
    model._calibrate(pooled.take(rows), scores[rows])
