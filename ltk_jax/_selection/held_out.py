"""A fit's values on rows that it did not see: in closed form, or from a fit for each fold."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.compiling import compiled
from ltk_jax._duality.continuation import Continuation
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.holdout import Fold, Holdout
from ltk_jax._selection.training import AsRidge, Posed

# Choices are made, and uncertainty is measured, on at most this many rows.
SAMPLE_ROWS = 2048


class HeldOut(NamedTuple):
    """Some training rows, and the values of models that did not see them.

    A closed form also gives `Ridge.held_out`'s variance at every training row. Residuals fall
    short by the share `optimism`, where the models' kernel did see them.
    """

    rows: np.ndarray
    scores: np.ndarray
    variance: np.ndarray | None = None
    optimism: float = 0.0


def jitter(dtype: Any) -> float:
    """A kernel that came in float32 may be indefinite by about this share of its diagonal."""
    return max(1e-9, 10 * float(np.finfo(dtype).eps))


def tied(weights: np.ndarray) -> np.ndarray:
    """Which weights move together, as indicators (groups, n): those that are equal, and not 0."""
    keys = np.round(np.log(np.where(weights > 0, weights, np.nan)), 7)
    return (np.unique(keys[weights > 0])[:, None] == keys).astype(float)


@compiled()
def _by_leverages(ridge: AsRidge, weight: Any, residuals: Any, groups: Any) -> Any:
    system = Ridge.of(ridge.kernel, weight, ridge.gamma, ridge.basis, jitter(weight.dtype))
    return system.held_out(residuals, groups, ridge.parts)


def by_leverages(
    ridge: AsRidge, holdout: Holdout, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Ridge.held_out`, in few shapes."""
    m, weight = len(residuals), padding.with_zero_rows(holdout.weight)
    groups = None if holdout.groups is None else padding.with_zero_rows(holdout.groups)
    flat = padding.with_zero_rows(residuals.reshape(m, -1))
    parts = np.zeros((padding.power_of_two(len(ridge.parts)), *flat.shape))
    parts[: len(ridge.parts)] = np.reshape(ridge.parts, (-1, *flat.shape))
    ridge = ridge._replace(parts=parts, gamma=float(ridge.gamma))
    found, variances = map(np.asarray, _by_leverages(ridge, weight, flat, groups))
    return found[:m].reshape(residuals.shape), variances[:m]


def has_closed_form(posed: Posed, holdout: Holdout) -> bool:
    is_small = holdout.groups is None or len(holdout.weight) <= SAMPLE_ROWS
    return posed.as_ridge is not None and holdout.cv is None and is_small


def in_closed_form(
    posed: Posed, holdout: Holdout, y: np.ndarray, result: Any, alpha: float
) -> HeldOut:
    assert posed.as_ridge is not None
    rows, result = np.flatnonzero(holdout.weight), jax.tree.map(np.asarray, result)
    residuals = y - np.asarray(posed.scores(result, holdout.weight))[: len(y)]
    found, variance = by_leverages(
        posed.as_ridge(result, alpha, holdout.weight), holdout, residuals
    )
    return HeldOut(rows, (y - found)[rows], variance)


def _rough_tol() -> float:
    """For fits that are only scored on held-out rows."""
    return 1e-4 if jax.dtypes.canonicalize_dtype(np.float64) == np.float64 else 1e-3


def extended(path: Continuation, posed: Posed, alpha: float, weight: np.ndarray) -> Continuation:
    """With one more fit, which is rough."""
    fit = functools.partial(posed.fit, alpha, weight, tol=_rough_tol())
    return path.to(alpha, lambda init: fit(init=init))


def by_folds(
    posed: Posed,
    holdout: Holdout,
    folds: Sequence[Fold],
    alpha: float,
    growth: float = 0.0,
    paths: list[Continuation] | None = None,
) -> tuple[HeldOut, list[Continuation]]:
    """The values of fits that lack each fold, and each fold's path with that fit added."""
    paths, weights = paths or [Continuation()] * len(folds), _weights(holdout, folds, growth)
    longer = [extended(x, posed, alpha * a, w) for x, (w, a) in zip(paths, weights, strict=True)]
    return _scored(posed, folds, weights, [path.result for path in longer]), longer


def along_folds(
    posed: Posed, holdout: Holdout, folds: Sequence[Fold], alphas: Any, growth: float, needed: int
) -> Iterator[HeldOut] | None:
    """The same values at each of some falling alphas in turn, if `posed` has a quick path."""
    if posed.along is None:
        return None
    weights = _weights(holdout, folds, growth)
    paths: Any = [posed.along(alphas * a, w, _rough_tol(), needed) for w, a in weights]
    if None in paths:
        return None
    return (_scored(posed, folds, weights, results) for results in zip(*paths, strict=True))


def _weights(holdout: Holdout, folds: Sequence[Fold], growth: float) -> list[tuple[Any, float]]:
    """Each fold's weights, and its factor on alpha."""
    weights = (holdout.weight * fold.fitted for fold in folds)
    return [(weight, (weight.sum() / holdout.weight.sum()) ** growth) for weight in weights]


def _scored(posed: Posed, folds: Sequence[Fold], weights: Any, results: Sequence[Any]) -> HeldOut:
    each = zip(folds, weights, results, strict=True)
    scores = [np.asarray(posed.scores(result, w))[fold.rows] for fold, (w, _), result in each]
    return HeldOut(np.concatenate([x.rows for x in folds]), np.concatenate(scores))


def enough_rows(values: int, posed: Posed, y: np.ndarray) -> float:
    """The rows that hold that many values. A row's classes count as one."""
    return values / (1 if posed.loss.classifies or np.all(np.abs(y[0]) == 1) else y[0].size)


def held_out_values(
    posed: Posed, holdout: Holdout, y: np.ndarray, result: Any, alpha: float
) -> HeldOut:
    """For the `result` of a fit on all the rows. If none can be held out, its own values."""
    # Folds beyond those that hold out a thousand values would add little.
    if not (folds := holdout.folds(enough_rows(1000, posed, y))):
        rows = np.flatnonzero(holdout.weight)
        return HeldOut(rows, np.asarray(posed.scores(result, holdout.weight))[rows])
    if has_closed_form(posed, holdout):
        return in_closed_form(posed, holdout, y, result, alpha)
    return by_folds(posed, holdout, folds, alpha)[0]
