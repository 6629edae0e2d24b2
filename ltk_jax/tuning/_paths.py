"""Fits along a list of gammas, and their cross-validation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.inputs import cast
from ltk_jax._base.progress import progress_bar
from ltk_jax.tuning._jobs import Error, make_job


@dataclasses.dataclass(frozen=True)
class Path:
    """What `path` returns.

    Attributes:
        gammas: The strengths, in the order given, (g,).
        fits: A result, or a fitted estimator, for each. A result's arrays may be NumPy's.
    """

    gammas: np.ndarray
    fits: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class CrossValidation:
    """What `cross_validate` returns.

    Attributes:
        gammas: The strengths, in the order given, (g,).
        errors: The weighted mean error on each fold's held-out rows, (folds, g).
        best_gamma: The gamma with the least mean over the folds; the largest, if several tie.
        best: The result, or the fitted estimator, on all the rows at `best_gamma`.
    """

    gammas: np.ndarray
    errors: np.ndarray
    best_gamma: float
    best: Any


def misclassified(y: Any, z: Any) -> jax.Array:
    """Whether each row gets the wrong class, as an `error` for `cross_validate`.

    y holds -1 and +1, (m,), or has one such column for each class, (m, k). z is shaped like it.

    >>> misclassified([1, -1, -1], [0.3, 0.2, -2.0]).tolist()
    [False, True, False]
    """
    y, z = jnp.asarray(y), jnp.asarray(z)
    if y.ndim == 2 and y.shape[1] > 1:
        return jnp.argmax(y, axis=1) != jnp.argmax(z, axis=1)
    return (y > 0) != (z > 0)


def _strongest_first(gammas: Any) -> tuple[np.ndarray, np.ndarray]:
    """The gammas, and the order to fit them in."""
    values = np.array(cast(gammas, "gammas", np.float64))
    if values.ndim != 1 or not values.size or not np.all((values > 0) & np.isfinite(values)):
        raise ValueError(
            "gammas, the second argument, must be a flat list of positive, finite numbers, such as "
            f"np.geomspace(10, 0.01, 10). Got {np.array2string(values, threshold=10)}."
        )
    return values, np.argsort(-values, kind="stable")


def path(model: Any, gammas: Any, *data: Any, progress: bool = True, **options: Any) -> Path:
    """Fit at each gamma, from the largest down, starting each fit from the one before.

    Args:
        model: A fit function, such as `fit_mkl`; or an estimator, which is left as it is.
        gammas: The penalty's strengths, (g,), in any order. For an estimator they are its alphas.
        *data: The function's arguments before gamma, such as grams and y; or an estimator's X, y.
        progress: Whether to show a progress bar once the work has taken two seconds.
        **options: The function's other arguments; for an estimator, only `sample_weight` and
            `groups`.

    >>> import ltk_jax as ltk
    >>> found = ltk.tuning.path(ltk.fit_sparse, [8, 4, 1], [[1, 0], [0, 1]], [3, 1])
    >>> [fit.coef.round(3).tolist() for fit in found.fits]
    [[0.0, 0.0], [1.0, 0.0], [2.5, 0.5]]
    """
    (gammas, order), job, fits = _strongest_first(gammas), make_job(model, data, options), {}
    with job.precision(), progress_bar(len(gammas), "Path", progress) as bar:
        for position, fit in zip(order, job.fits(gammas[order].tolist()), strict=True):
            fits[position] = fit
            bar.update()
    return Path(gammas, tuple(fits[position] for position in range(len(gammas))))


def cross_validate(
    model: Any,
    gammas: Any,
    *data: Any,
    groups: Any = None,
    cv: Any = 5,
    error: Error | None = None,
    progress: bool = True,
    **options: Any,
) -> CrossValidation:
    """Choose among the gammas by K-fold cross-validation, and refit on all the rows.

    Each fold is a `path` on all the rows, in which the held-out ones have a weight of zero. So
    every fold, and the refit, runs the programs that the first fold compiled.

    Args:
        model, gammas, data, progress, options: As in `path`.
        groups: A label for each row. No row is judged by a fit that held any of its group.
        cv: A number of folds, which are shuffled with a fixed seed and stratified by task, or else
            by class. Or a scikit-learn splitter, or a list of (training rows, held-out rows).
        error: `error(y, z)` gives each row's error, (m,) or (m, k), from the fit's targets and its
            values. By default it is the fit's loss; see also `misclassified`.

    >>> import ltk_jax as ltk
    >>> X, y = [[1, 0], [0, 1], [2, 0], [0, 2]], [3, 0, 6, 0]
    >>> halves = [([0, 1], [2, 3]), ([2, 3], [0, 1])]
    >>> ltk.tuning.cross_validate(ltk.fit_sparse, [0.01, 1], X, y, cv=halves).best_gamma
    0.01
    """
    gammas, order = _strongest_first(gammas)
    job = make_job(model, data, options | {"groups": groups})
    folds = job.folds(cv)
    errors = np.empty((len(folds), len(gammas)))
    with job.precision(), progress_bar(errors.size + 1, "Cross-validation", progress) as bar:
        for row, (fitted, held_out) in zip(errors, folds, strict=True):
            values = job.scores(gammas[order].tolist(), (fitted, held_out))
            for position, scores in zip(order, values, strict=True):
                row[position] = job.mean_error(scores, held_out, error)
                bar.update()
        if not np.isfinite(errors).all():
            raise ValueError("error(y, z) gave NaN or infinity, so no gamma can be called best.")
        best_gamma = float(gammas[order[np.argmin(errors.mean(axis=0)[order])]])
        (best,) = job.fits([best_gamma])
        bar.update()
    return CrossValidation(gammas, errors, best_gamma, best)
