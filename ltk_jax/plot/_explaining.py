"""What an estimator makes of each column, and how far its probabilities can be trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.calibration import CalibrationDisplay
from sklearn.inspection import PartialDependenceDisplay
from sklearn.utils import Bunch

from ltk_jax._base.columns import dense
from ltk_jax._selection.training import Rows
from ltk_jax._tables.categories import Categories
from ltk_jax._tables.identifiers import Identifiers
from ltk_jax._tables.values import DURATION
from ltk_jax.plot._common import (
    LITERAL,
    Axes,
    axes,
    largest_as_bars,
    legend,
    name_ticks,
    named_bars,
    result_of,
)

# An effect is averaged over this many rows, at this many values of the column.
_ROWS, _GRID = 200, 40


def _check_fitted(model: Any) -> None:
    if result_of(model, "coef", "a fitted estimator") is model:
        raise ValueError(f"This plot needs a fitted estimator, not a {type(model).__name__}.")


def importances(model: Any, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """A bar for each of an estimator's `feature_importances_`, with the largest on top.

    Args:
        model: A fitted estimator.
        top: The most bars to draw.
    """
    _check_fitted(model)
    ax = largest_as_bars(model.feature_importances_, model._column_names(), top, ax)
    ax.set(xlabel="importance")
    return ax


def view_gains(gains: Mapping[str, tuple[float, float]], *, ax: Axes | None = None) -> Axes:
    """A bar for each view's gain, with two standard errors either way, and the largest on top.

    Args:
        gains: What `tuning.view_gains` returns.
    """
    if not isinstance(gains, Mapping) or not gains:
        raise ValueError("This plot needs the dict that ltk_jax.tuning.view_gains returns.")
    names = sorted(gains, key=lambda name: -gains[name][0])
    values, errors = np.transpose([gains[name] for name in names])
    ax = named_bars(values, names, ax, xerr=2 * errors, capsize=3)
    ax.axvline(0, color="0.6", linewidth=0.8)
    ax.set(xlabel="rise in the held-out loss without the view")
    return ax


def seasons(model: Any, X: Any, *, ax: Axes | None = None) -> Axes:
    """The cycles that an MKL estimator found in a column of dates, and the rest of its values.

    Args:
        model: A fitted estimator of one output or two classes.
        X: Rows like those of the fit. The cycles are drawn about the mean of the rest.
    """
    _check_fitted(model)
    if not (found := model._covariates_.seasons) or np.ndim(model.intercept_):
        raise ValueError("This plot needs a model of one output that has found cycles in a date.")
    cycles, column = model.predict_per_view(X)["seasons"], found.columns[0]
    trend, seconds = model._scores(X) - cycles, model._read_X(X).X[:, column]
    order, ax = np.argsort(seconds), axes(ax, (8, 4))
    dates = seconds[order].astype("datetime64[s]")
    ax.plot(dates, trend.mean() + cycles[order], linewidth=0.8, label="seasons")
    ax.plot(dates, trend[order], label="trend and other columns")
    ax.set_xlabel(model._coding_.names[column], **LITERAL)
    ax.legend()
    return ax


def _class_position(model: Any, target: Any) -> int:
    classes = model.classes_.tolist()
    if target is None and len(classes) == 2:
        return 1
    if target not in classes:
        raise ValueError(f"target must be one of the classes {classes}, not {target!r}.")
    return classes.index(target)


def effect(model: Any, X: Any, column: Any, *, target: Any = None, ax: Axes | None = None) -> Axes:
    """The mean prediction as one column is varied and the others stay: its partial dependence.

    Args:
        model: A fitted estimator. A classifier shows a probability, or if it has none its score.
        X: Rows like those of the fit.
        column: A name or a position. Categories get bars, and numbers and dates a curve.
        target: The class to show, if there are more than two; or the position of an output.
    """
    _check_fitted(model)
    (rows, task, filled), names, coding = model._read_X(X), model._column_names(), model._coding_
    features = [names[j] for j in model._feature_positions()]
    is_position = isinstance(column, int | np.integer) and -len(names) <= column < len(names)
    name = names[column] if is_position else str(column)
    if name not in features or rows.ndim != 2:
        raise ValueError(f"column must be one of {features}, or its position, not {column!r}.")
    own = coding.source == (position := names.index(name))
    sample = np.random.default_rng(0).permutation(rows.shape[0])[:_ROWS]
    place = _class_position(model, target) if is_classifier(model) else target or 0

    def mean_at(value: Any) -> float:
        changed = dense(rows[sample])
        changed[:, own] = value
        values = model._responses(Rows(changed, None if task is None else task[sample]))
        if is_classifier(model) and values.ndim == 1:
            values = np.stack([-values, values], axis=1)
        means = values.reshape(len(values), -1).mean(axis=0)
        if place not in range(-len(means), len(means)):
            raise ValueError(f"target must be a position below {len(means)}, not {target!r}.")
        return float(means[place])

    ax, kind = axes(ax), coding.kinds.get(position)
    if isinstance(kind, Categories):
        labels: dict[int, str] = {}
        for text, j in kind.lookup.texts.items():
            labels[kind.places[j]] = "other" if kind.places[j] in labels else text or "missing"
        labels = dict([*labels.items()][:: len(labels) // 256 + 1])  # Each takes a prediction.
        ax.bar(range(len(labels)), [mean_at(kind.codes[j]) for j in labels])
        name_ticks(ax.xaxis, list(labels.values()), rotation=30, ha="right")
    else:
        numbers = dense(rows[:, own])[:, 0]
        if filled is not None and not (is_filled := dense(filled[:, own])[:, 0]).all():
            numbers = numbers[~is_filled]
        grid = np.unique(np.quantile(numbers, np.linspace(0.02, 0.98, _GRID), method="nearest"))
        coded = np.c_[grid, np.zeros((len(grid), own.sum() - 1))]
        if isinstance(kind, Identifiers):
            coded[:, -kind.n_numbers :] = kind.code_rows(grid)[:, None]
        means = [*map(mean_at, coded)]
        curve = {"grid_values": [grid], "average": np.array([means])}
        deciles = {0: np.quantile(numbers, np.arange(1, 10) / 10)}
        options = {"features": [(0,)], "feature_names": ["x"], "target_idx": 0, "deciles": deciles}
        PartialDependenceDisplay([Bunch(**curve)], **options).plot(ax=[ax])
        if kind and kind.is_time and kind.units != (DURATION,):
            ax.xaxis.set_major_formatter(lambda x, _: str(np.datetime64(int(x), "s"))[:10])
            ax.tick_params(axis="x", rotation=30)
    ax.set_xlabel(name, **LITERAL)
    shown = "prediction"
    if is_classifier(model):
        shown = "probability" if hasattr(model, "predict_proba") else "score"
        shown += f" of {model.classes_[place]}"
    ax.set_ylabel(f"mean {shown}", **LITERAL)
    return ax


def calibration(model: Any, X: Any, y: Any, *, n_bins: int = 10, ax: Axes | None = None) -> Axes:
    """How often a class occurs, against the probability that it was given.

    Args:
        model: A fitted classifier with `predict_proba`. With over two classes each has a curve.
        X, y: Rows that the fit has not seen, and their labels.
        n_bins: The number of groups of rows, which are of equal size.
    """
    _check_fitted(model)
    if not hasattr(model, "predict_proba"):
        raise ValueError(f"This plot needs predict_proba, which this {type(model).__name__} lacks.")
    probabilities, is_class = model.predict_proba(X), model._read_more_y(y, None)[0] > 0
    shown, ax = range(len(model.classes_) == 2, len(model.classes_)), axes(ax)
    options = {"n_bins": n_bins, "strategy": "quantile", "ax": ax}
    lines = [
        CalibrationDisplay.from_predictions(truth, probabilities[:, j], **options).line_
        for j, truth in zip(shown, is_class.reshape(len(is_class), -1).T, strict=True)
    ]
    legend(ax, lines, [str(model.classes_[j]) for j in shown])
    ax.set(xlabel="predicted probability", ylabel="share of rows in the class")
    return ax
