"""Terms for a trend whose slope, and seasons whose shape, wander with the date.

They are those of a structural time series, with the changes at a few knots. So a forecast goes on
from the latest slope and the latest seasons, and not from their means over all time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ltk_jax._tables.seasons import Seasons
from ltk_jax.kernels import Kernel, Linear, ModulatedRamps, Projected, Ramps, Sum
from ltk_jax.kernels._rows import Header

TERMS = "changing trend", "changing seasons"
_FEWEST_DATES, _CHANGES, _MOST_PERIODS = 20, 16, 12
# Each term's features are padded to a multiple of these, so that series share compiled programs.
ROUND_WIDTHS = 1, _CHANGES * _MOST_PERIODS
_REACH = 100  # spans of the dates, for which a trend goes on beyond them


def richest(X: np.ndarray, dates: Sequence[int]) -> int | None:
    """The one of those columns that has the most values, if it has enough."""
    counts = [len(np.unique(X[:, j])) for j in dates]
    return dates[int(np.argmax(counts))] if max(counts, default=0) >= _FEWEST_DATES else None


def terms(
    X: np.ndarray, view: np.ndarray, dates: Any, seasons: Seasons | None, ends: bool
) -> list[Kernel]:
    """Linear kernels on the view's `richest` date. A trend that `ends` is flat beyond the last."""
    if (column := richest(X, np.intersect1d(view, dates).tolist())) is None:
        return []
    times = X[:, column]
    knots = np.quantile(np.unique(times), np.linspace(0, 1, _CHANGES + 1))
    span, starts = knots[-1] - knots[0], knots[1:-1]
    lengths = knots[-1] + (not ends) * _REACH * span - starts
    means = np.maximum(times[:, None] - starts, 0).mean(axis=0) / lengths
    hinges = Ramps(
        Linear(), np.c_[starts, starts + lengths], *np.c_[lengths / span, means].T[..., None]
    )
    found: list[Kernel] = [Projected(hinges, np.ones((1, len(starts))))]
    if len(periods := seasons.periods(column)[:_MOST_PERIODS] if seasons else ()):
        means = ((times[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1).mean(axis=0)
        found.append(ModulatedRamps(Linear(), knots[None], 1.0, means[None], periods))
    on_date = (term.on(view.tolist().index(column)) for term in found)
    return [term._cast(np.float64)._resolve(Header(len(view))) for term in on_date]


def with_seasons_apart(kernel: Any) -> list[Kernel]:
    """A view's kernel; or if it has changing seasons, its other terms and then that one."""
    if not any(isinstance(node, ModulatedRamps) for node in kernel._nodes()):
        return [kernel]
    *others, last = kernel.kernel.kernels
    return [kernel._replace(kernel=x) for x in (Sum(tuple(others)), last)]
