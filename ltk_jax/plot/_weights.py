"""The weights of kernels, and the coefficients of a sparse model."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ltk_jax._sparse.results import SparseResult
from ltk_jax.plot._common import (
    Axes,
    as_names,
    axes,
    largest_as_bars,
    name_ticks,
    named_weights,
    result_of,
)


def weights(
    model: Any, names: Iterable[Any] | None = None, *, top: int = 20, ax: Axes | None = None
) -> Axes:
    """A bar for each weight that is not zero, by name, with the heaviest on top.

    Args:
        model: Any fit that learns weights. For shared features they are the diagonal of D.
        names: One for each weight, such as `bank.names`. An estimator has its own.
        top: The most bars to draw.
    """
    values, labels = named_weights(model, names)
    ax, kept = largest_as_bars(values, labels, top, ax), np.count_nonzero(values)
    hidden = f", the {top} heaviest shown" if kept > top else ""
    ax.set(xlabel="weight λ", title=f"{kept} of {len(values)} kept{hidden}")
    return ax


def weight_image(model: Any, shape: Sequence[int] | None = None, *, ax: Axes | None = None) -> Axes:
    """The weights as an image, in which an exact zero is white.

    Args:
        model: Any fit that learns weights.
        shape: (rows, columns), for pixels or patches in row-major order. If there are more weights
            than cells, each cell sums its run of them: a view's kernels, say. By default an MKL
            estimator shows its views against its kernels.
    """
    values, labels = named_weights(model, None)
    views = getattr(model, "view_names_", None) if shape is None else None
    if views is not None:
        shape = len(views), len(values) // len(views)
        if not all(
            x.startswith(views[j * len(views) // len(labels)]) for j, x in enumerate(labels)
        ):
            raise ValueError("These views have unequal numbers of kernels: use plot.weights.")
    if shape is None or len(shape) != 2 or min(shape) < 1 or len(values) % math.prod(shape):
        raise ValueError(
            f"shape must be (rows, columns), with a product that divides the {len(values)} "
            f"weights, not {shape}."
        )
    cells = values.reshape(*shape, -1).sum(axis=2)
    ax = axes(ax)
    image = ax.imshow(
        np.ma.masked_equal(cells, 0), vmin=0, vmax=cells.max() or 1, aspect="auto" if views else 1
    )
    ax.figure.colorbar(image, ax=ax, label="weight λ")
    kernels = views and [label.removeprefix(f"{views[0]}: ") for label in labels[: shape[1]]]
    name_ticks(ax.yaxis, views)
    name_ticks(ax.xaxis, kernels, rotation=30, ha="right")
    return ax


def coefficients(model: Any, names: Iterable[Any] | None = None, *, ax: Axes | None = None) -> Axes:
    """A sparse model's coefficients, inside the band from -lambda to lambda.

    A coefficient touches the band wherever the set leaves it free. With `squared=True` the weights
    sum to 1, so the band is scaled to the coefficients. Several outputs show as their norm.
    Columns that are not penalised are left out. For a bar for each group, use `weights`.

    Args:
        model: A result of `fit_sparse`, or a structured sparse estimator. Under `Groups(norm=2)`,
            only an estimator knows each column's group.
        names: One for each column. An estimator has its own.
    """
    result, (band, _) = result_of(model, "weights", "a sparse fit"), named_weights(model, None)
    coef, factors = np.asarray(result.coef), np.asarray(getattr(model, "_column_factors_", 1))
    kept = slice(None)
    if hasattr(model, "coef_names_") and hasattr(model, "constraint"):  # over coded columns
        kept = model._covariates_.others(len(model.coef_names_))
        groups = getattr(model, "_groups_", None)
        weights = result.weights if groups is None else result.weights / groups.factors
        band = np.asarray(model._constraint()._spread(weights, len(coef)))
        factors = factors[kept] if factors.ndim else factors
    if not isinstance(result, SparseResult) or len(band) != len(coef):
        raise ValueError(
            "This plot needs a sparse fit with a weight for each coefficient. For a result with "
            "one for each group, use plot.weights."
        )
    if names is None and hasattr(model, "feature_names_in_"):
        names = np.array(getattr(model, "coef_names_", model.feature_names_in_))[kept]
    label, coef = "β" if coef.ndim == 1 else "‖β‖ across outputs", (coef.T / factors).T
    label += "" if np.all(factors == 1) else ", of standardised columns"
    coef = coef if coef.ndim == 1 else np.linalg.norm(coef, axis=1)
    # At the optimum Omega is both the sum of lambda and the sum of beta^2 / lambda.
    used = band > 0
    if np.isclose(np.sum(result.weights), 1):
        band = band * np.sum(coef[used] ** 2 / band[used]) ** 0.5

    ax, places = axes(ax, (7, 4)), np.arange(len(coef))
    edges = np.arange(len(coef) + 1) - 0.5
    ax.stairs(band, edges, baseline=-band, fill=True, color="C1", alpha=0.35, label="±λ")
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.vlines(places, 0, coef, color="C0", linewidth=1)
    ax.plot(places[coef != 0], coef[coef != 0], "o", color="C0", markersize=4, label=label)
    ax.use_sticky_edges = False
    ax.set(xlabel="column", title=f"{np.count_nonzero(coef)} of {len(coef)} not zero")
    name_ticks(ax.xaxis, None if names is None else as_names(names, len(coef)), rotation=90)
    ax.legend()
    return ax
