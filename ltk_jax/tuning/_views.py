"""Whether each view helps: the held-out loss of a model that lacks it."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ltk_jax._base.progress import progress_bar
from ltk_jax.kernels._views import resolve_views
from ltk_jax.tuning._jobs import losses


def _without_each_view(model: Any, X: Any, training: Any) -> dict[str, tuple[dict[str, Any], Any]]:
    """By the name of each view: the parameters and the X that leave it out."""
    from ltk_jax._selection.alpha_range import CONSTANT
    from ltk_jax.estimators._precomputed import names

    found: dict[str, tuple[dict[str, Any], Any]]
    if training.X.ndim == 3:
        listed = names(model.views, training.X.shape[2])
        found = {
            name: ({"views": listed[:j] + listed[j + 1 :]}, np.delete(training.X, j, 2))
            for j, name in enumerate(listed)
        }
    else:
        given = model._by_name("views"), model.n_features_in_, model._own_names_
        apart = model._unpenalised_columns()
        views = {x: sorted(set(own) - apart) for x, own in zip(*resolve_views(*given), strict=True)}
        options = {"views": {name: own for name, own in views.items() if own}}
        if isinstance(model.kernels, Mapping):
            options["kernels"] = {str(name): own for name, own in model.kernels.items()}
        found = {
            name: ({key: {x: own[x] for x in own if x != name} for key, own in options.items()}, X)
            for name in options["views"]
        }
    constant = {"alpha": CONSTANT * training.weight.sum()}, X
    return found if len(found) > 1 else dict.fromkeys(found, constant)


def view_gains(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    cv: Any = 5,
    progress: bool = True,
) -> dict[str, tuple[float, float]]:
    """How far the held-out loss rises when each view alone is left out, with a standard error.

    In each fold the estimator is fitted with every view and then without each, and makes all its
    choices again. A gain is the mean rise of its loss on the held-out rows. The error is that of a
    mean over rows, or over groups if there are any, widened since folds overlap. Two views that
    repeat each other both have little gain, however much they predict.

    Args:
        estimator: An MKL estimator, with `views` or with precomputed kernels.
        X, y, sample_weight, groups: As in its `fit`.
        cv, progress: As in `cross_validate`.

    Returns:
        `{view: (gain, standard_error)}`. A view helps if its gain is over two errors.

    >>> from ltk_jax.estimators import MKLRegressor
    >>> X = np.random.default_rng(0).normal(size=(60, 3))
    >>> model = MKLRegressor(views={"signal": [0], "noise": [1, 2]})
    >>> gains = view_gains(model, X, np.sin(2 * X[:, 0]), cv=2)
    >>> {view: gain > 2 * error for view, (gain, error) in gains.items()}
    {'signal': True, 'noise': False}
    """
    from sklearn.base import clone

    if not hasattr(estimator, "predict_per_view") or isinstance(estimator, type):
        raise ValueError(f"view_gains needs an MKL estimator, which has views, not {estimator!r}.")
    reader = clone(estimator).set_params(cv=cv)._with(class_weight=None)
    training = reader._read_training(X, y, sample_weight)
    holdout = reader._repeats(training, groups).for_new_rows
    reduced, folds = _without_each_view(reader, X, training), holdout.folds()
    errors = np.zeros((1 + len(reduced), len(training.y)))
    with (
        progress_bar(len(errors) * len(folds), "View gains", progress) as bar,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "No view predicts")
        for own, (options, table) in zip(errors, [({}, X), *reduced.values()], strict=True):
            for fitted, rows in folds:
                model = clone(estimator).set_params(**options, progress=False)
                scores = model.fit(table, y, holdout.weight * fitted, groups)._scores(table)[rows]
                each = losses(model._loss(), training.y[rows], scores, holdout.importance[rows])
                own[rows] = np.reshape(each, (len(rows), -1)).sum(axis=1)
                bar.update()

    rows = np.unique(np.concatenate([fold.rows for fold in folds]))
    share = holdout.importance[rows] / holdout.importance[rows].sum()
    labels = rows if holdout.groups is None else holdout.groups[rows]
    units, rises = np.unique(labels, return_inverse=True)[1], errors[1:, rows] - errors[0, rows]
    # Folds share their training rows, for which Nadeau and Bengio widen the variance.
    factor = (2 + 1 / max(len(folds) - 1, 1)) * (units.max() + 1) / max(units.max(), 1)
    found = {}
    for name, rise in zip(reduced, rises, strict=True):
        totals = np.bincount(units, share * (rise - share @ rise))
        found[name] = float(share @ rise), float(np.sqrt(factor * totals @ totals))
    return found
