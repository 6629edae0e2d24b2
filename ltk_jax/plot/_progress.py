"""Fits along a path, their validation error, and the fall of the gap."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ltk_jax._duality.result import ConvergenceWarning
from ltk_jax.plot._common import (
    Axes,
    as_names,
    axes,
    is_estimator,
    legend,
    name_ticks,
    named_weights,
    result_of,
)
from ltk_jax.tuning import CrossValidation, Path


def _strength(fit: Any) -> str:
    return "alpha" if is_estimator(fit) else "gamma"


def path(found: Path, names: Iterable[Any] | None = None, *, ax: Axes | None = None) -> Axes:
    """Each weight against the penalty's strength. The ten that peak highest are named.

    Args:
        found: What `ltk_jax.tuning.path` returned. The kernels of a continuous fit move, so its
            lines are the heaviest kernel, the next, and so on.
        names: One for each weight. An estimator has its own.
    """
    if not isinstance(found, Path):
        raise ValueError(f"This plot needs what tuning.path returns, not a {type(found).__name__}.")
    first = result_of(found.fits[0], "objective", "a path of fits")
    if hasattr(first, "params"):
        rows = [np.asarray(result_of(fit, "weights", "a fit").weights) for fit in found.fits]
        ranks = [f"kernel {j + 1}" for j in range(len(rows[0]))]
        labels = as_names(ranks if names is None else names, len(ranks))
    else:
        rows = [named_weights(fit, None)[0] for fit in found.fits]
        labels = named_weights(found.fits[0], names)[1]
    order = np.argsort(found.gammas)
    gammas, table = found.gammas[order], np.array(rows)[order]
    ranked = np.argsort(-table.max(axis=0), kind="stable")[: np.count_nonzero(table.any(axis=0))]

    ax = axes(ax)
    ax.plot(gammas, table[:, ranked[10:]], color="0.8", linewidth=0.8)
    lines = ax.plot(gammas, table[:, ranked[:10]], marker=".")
    ax.set(xscale="log", xlabel=_strength(found.fits[0]), ylabel="weight λ")
    if lines:
        legend(ax, lines, [labels[j] for j in ranked[:10]])
    return ax


def cross_validation(found: CrossValidation, *, ax: Axes | None = None) -> Axes:
    """The mean held-out error, with a band of one standard error, and the chosen strength.

    Args:
        found: What `ltk_jax.tuning.cross_validate` returned.
    """
    if not isinstance(found, CrossValidation):
        raise ValueError(
            f"This plot needs what tuning.cross_validate returns, not a {type(found).__name__}."
        )
    order, name = np.argsort(found.gammas), _strength(found.best)
    gammas, errors = found.gammas[order], found.errors[:, order]
    mean, spread = errors.mean(axis=0), errors.std(axis=0) / np.sqrt(max(len(errors) - 1, 1))
    ax = axes(ax)
    ax.fill_between(gammas, mean - spread, mean + spread, alpha=0.25)
    ax.plot(gammas, mean, marker=".")
    ax.axvline(found.best_gamma, color="C1", ls="--", label=f"{name} = {found.best_gamma:.3g}")
    ax.set(xscale="log", xlabel=name, ylabel="held-out error")
    ax.legend()
    return ax


def convergence(fit: Any, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The relative gap against the iterations.

    Args:
        fit: A continuous fit, which records its gaps. For any other, a function that fits with a
            given `max_iter`, such as `functools.partial(ltk.fit_mkl, grams, y, gamma)`. It is
            called with up to 30 limits, which compile nothing new.
        label: The line's name in the legend.
    """
    if callable(fit):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            last = fit()
            limits = np.unique(np.linspace(0, int(last.n_iter), 30).astype(int))[:-1]
            results = [*(fit(max_iter=int(limit)) for limit in limits), last]
        steps, gaps = np.array([(result.n_iter, result.gap) for result in results]).T
    else:
        wanted = "a continuous fit, or a function that takes max_iter"
        result = result_of(fit, "gap_history", wanted)
        steps = np.arange(int(result.n_iter) + 1)
        gaps = np.asarray(result.gap_history)[steps]
    ax = axes(ax)
    # A logarithmic axis has no place for a gap that has reached rounding.
    ax.semilogy(steps, np.maximum(gaps, np.finfo(float).eps), marker=".", label=label)
    ax.set(xlabel="iteration", ylabel="relative gap")
    name_ticks(ax.xaxis, None)
    if label is not None:
        lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
        legend(ax, lines, [str(line.get_label()) for line in lines])
    return ax
