"""Choosing alpha: a walk along a path of fits, for as long as the held-out error falls."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ltk_jax._duality.continuation import Continuation
from ltk_jax._selection import held_out
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import AlphaRange, Posed
from ltk_jax.losses import Cox, Loss, Square

# A smaller alpha must lower the error by this share to be preferred.
_GAIN = 1e-3
# Two steps in a row that each raise the error by this share end the walk.
_LOSS = 5e-3
# To overrule a likelihood, held-out values must overshoot by so many standard errors, which no one
# row can bring about; and another alpha must gain this share of their error.
_STANDARD_ERRORS, _CLEAR_GAIN = 1.5, 0.02
# Folds beyond those that hold out this many values would add little.
_ENOUGH_VALUES = 4000


def mean_loss(loss: Loss, y: np.ndarray, scores: np.ndarray, weight: np.ndarray) -> float:
    if isinstance(loss, Cox):  # Its rows weigh in each other's risk sets.
        return float(weight @ np.asarray(loss(y, scores, weight / weight.mean())) / weight.sum())
    losses = (y - scores) ** 2 if isinstance(loss, Square) else loss(y, scores)
    return float(weight @ np.reshape(np.asarray(losses), (len(y), -1)).sum(1) / weight.sum())


def walk(trial: Callable[[float, Any], tuple[float, Any]], alphas: AlphaRange) -> tuple[float, Any]:
    """The alpha of least error, and its outcome. The walk goes down from the start, and then up.

    `trial(alpha, a neighbour's outcome or None)` gives the error and an outcome.
    """
    least, first = trial(alphas.start, None)
    best, kept = 0, first
    for direction in (-1, 1):
        place, outcome, error, last_gain, rises = 0, first, least, best, 0
        while (place - last_gain) * direction < alphas.patience and rises < 2:
            place, earlier = place + direction, error
            if not alphas.lowest <= (alpha := alphas.start * alphas.step**place) <= alphas.highest:
                break
            error, outcome = trial(alpha, outcome)
            rises = rises + 1 if error > earlier * (1 + _LOSS) else 0
            if error < least * (1 - _GAIN if direction < 0 else 1):
                best, last_gain, kept, least = place, place, outcome, error
            elif direction < 0 and np.isclose(error, earlier, rtol=1e-5, atol=0) and not best:
                last_gain = place  # The model is still zero.
    return alphas.start * alphas.step**best, kept


def choose_alpha(
    posed: Posed, holdout: Holdout, y: np.ndarray, report: Callable[[], Any]
) -> tuple[float, HeldOut | None]:
    """The alpha of least held-out loss, and the held-out values there."""
    alphas = posed.alphas()
    if not (folds := holdout.folds(held_out.enough_rows(_ENOUGH_VALUES, posed, y))):
        return alphas.start, None
    # A path goes down through every alpha that the walk can reach, from just above its start.
    below = np.arange(
        -alphas.patience, np.log(alphas.start / alphas.lowest) / np.log(alphas.step) + 1
    )
    ladder, known = alphas.start * alphas.step**-below, list[HeldOut]()
    along = held_out.along_folds(posed, holdout, folds, ladder, alphas.growth, alphas.patience + 3)

    def trial(alpha: float, neighbour: Any) -> tuple[float, Any]:
        paths = neighbour and neighbour[1]
        if along and alpha < ladder[0] * alphas.step**0.5:
            place = int(np.argmin(np.abs(np.log(ladder / alpha))))
            known.extend(itertools.islice(along, max(place + 1 - len(known), 0)))
            found = known[place]
        elif posed.is_smooth and held_out.has_closed_form(posed, holdout):
            paths = held_out.extended(paths or Continuation(), posed, alpha, holdout.weight)
            found = held_out.in_closed_form(posed, holdout, y, paths.result, alpha)
        else:
            found, paths = held_out.by_folds(posed, holdout, folds, alpha, alphas.growth, paths)
        report()
        error = mean_loss(posed.loss, y[found.rows], found.scores, holdout.importance[found.rows])
        return error, (found, paths)

    alpha, (found, _) = walk(trial, alphas)
    return float(alpha), found


def against_overfitting(
    posed: Posed, holdout: Holdout, y: np.ndarray, alpha: float, found: HeldOut
) -> float | None:
    """A clearly better and larger alpha, if the values held out at this one vary too much.

    Its kernel was chosen on those very rows, so they err in this alpha's favour.
    """
    weight, scores = holdout.importance[found.rows], found.scores.reshape(len(found.rows), -1)
    if not weight.any():
        return None
    errors = scores - y[found.rows].reshape(scores.shape)
    excesses = weight * np.sum(errors * (scores - np.average(scores, 0, weight)), axis=1)
    if excesses.sum() <= _STANDARD_ERRORS * np.linalg.norm(excesses):
        return None
    # From a stiff model down, since the error can have a hump between that and this alpha.
    alphas = posed.alphas()._replace(start=holdout.weight.sum() / 10, lowest=alpha, patience=3)
    other, values = choose_alpha(posed._replace(alphas=lambda: alphas), holdout, y, lambda: None)
    if values is None or other <= alpha:
        return None
    old, new = (
        mean_loss(posed.loss, y[x.rows], x.scores, holdout.importance[x.rows])
        for x in (found, values)
    )
    return other if new < (1 - _CLEAR_GAIN) * old else None
