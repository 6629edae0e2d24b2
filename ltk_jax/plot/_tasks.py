"""What a multi-task fit learned about its features and its tasks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.cluster import hierarchy

from ltk_jax._multitask.results import KernelTaskFeaturesResult, TaskResult
from ltk_jax.plot._common import Axes, as_names, axes, legend, name_ticks, result_of


def spectrum(model: Any, *, ax: Axes | None = None) -> Axes:
    """The eigenvalues of D, from the largest down: the importance of each shared feature.

    Args:
        model: A result of `fit_task_features`, or a multi-task estimator that shares features. With
            a fit for each class or output, each has its own bars.
    """
    result = result_of(model, "importances", "a multi-task fit that shares features")
    rows = np.atleast_2d(result.importances)
    ax, width = axes(ax), 0.8 / len(rows)
    places = np.arange(rows.shape[1]) + 0.6 + width / 2
    bars = [ax.bar(places + j * width, row, width) for j, row in enumerate(rows)]
    ax.set(xlabel="shared feature", ylabel="eigenvalue of D", xlim=(0.4, rows.shape[1] + 0.6))
    name_ticks(ax.xaxis, None)
    if len(rows) > 1:
        legend(ax, bars, as_names(getattr(model, "classes_", None), len(rows)))
    return ax


def relatedness(
    model: Any, names: Iterable[Any] | None = None, *, reorder: bool = True, ax: Axes | None = None
) -> Axes:
    """The cosine between each two tasks' coefficients. A task whose model is zero has 0 with all.

    Args:
        model: A result of a linear task fit, or a multi-task estimator.
        names: One for each task. An estimator has its own.
        reorder: Whether to put similar tasks side by side.
    """
    result = result_of(model, "coef", "a multi-task fit")
    if not isinstance(result, TaskResult) or isinstance(result, KernelTaskFeaturesResult):
        raise ValueError(f"This plot needs a linear multi-task fit, not a {type(model).__name__}.")
    coef = np.asarray(result.coef, float)
    coef = np.moveaxis(coef, -2, 0).reshape(coef.shape[-2], -1)
    if names is None and hasattr(model, "tasks_"):
        names = model.tasks_[: len(coef)]  # Those of `adapt` follow.
    labels = as_names(names, len(coef))
    lengths = np.linalg.norm(coef, axis=1, keepdims=True)
    units, order = coef / np.where(lengths > 0, lengths, 1), np.arange(len(coef))
    if reorder and len(coef) > 2:
        order = hierarchy.leaves_list(hierarchy.linkage(units, "average"))

    ax = axes(ax)
    image = ax.imshow(units[order] @ units[order].T, cmap="RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="cosine of the coefficients")
    name_ticks(ax.yaxis, [labels[t] for t in order])
    name_ticks(ax.xaxis, [labels[t] for t in order], rotation=90)
    ax.set_xlabel("task, by similarity" if reorder else "task")
    return ax
