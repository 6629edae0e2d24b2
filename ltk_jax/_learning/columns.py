"""What the learned kernel takes from a view's columns before it sees a target."""

import dataclasses
from typing import Any, Self

import numpy as np

from ltk_jax._base.pytrees import pytree, static

_RAMPS = 24  # in a column's warp, at most
_ALL_RAMPS = 768  # in a view, at most, though each column has one
# Of a first warp between two knots. Else a code such as 9999 would squash the rest of its column.
_LEAST_RISE = 0.02


@pytree
class ViewLayout:
    """A view's d columns of numbers, and its indicators. Those that are constant are left out.

    Attributes:
        numbers, indicators: Their positions in the table.
        knots: Quantiles of each number, (d, q + 1). The last is repeated where they are few.
        rises: The first warp between them, (d, q): the arcsinh of the standardised column.
        means: Those of the ramps, (d, q).
        owners: For each indicator, the number of its source among the view's.
        ramps: Which of the d q ramps lie between distinct knots.
    """

    numbers: tuple[int, ...] = static()
    indicators: tuple[int, ...] = static()
    owners: tuple[int, ...] = static()
    ramps: tuple[int, ...] = static()
    knots: Any
    rises: Any
    means: Any

    @classmethod
    def of(cls, sample: np.ndarray, view: Any, is_indicator: Any, source: Any) -> Self:
        view = np.asarray(view)[np.ptp(sample, axis=0)[view] > 0]
        numbers, indicators = view[~is_indicator[view]], view[is_indicator[view]]
        most = int(np.clip(_ALL_RAMPS // max(len(numbers), 1), 1, _RAMPS))
        listed = [_knots(column, most) for column in sample.T[numbers]]
        count = max(map(len, listed), default=2)
        knots = np.reshape([np.pad(x, (0, count - len(x)), "edge") for x in listed], (-1, count))
        values = sample[:, numbers]
        rises = np.diff(np.arcsinh((knots.T - np.median(values, axis=0)) / values.std(axis=0)).T)
        rises = np.maximum(rises, _LEAST_RISE * (np.diff(knots) > 0))
        means = [_ramp_means(*pair) for pair in zip(values.T, knots, strict=True)]
        owners = np.unique(source[indicators], return_inverse=True)[1]
        places: Any = (
            tuple(x.tolist()) for x in (numbers, indicators, owners, np.flatnonzero(rises))
        )
        return cls(*places, knots=knots, rises=rises, means=np.reshape(means, rises.shape))  # type: ignore[misc]

    def standardised(self, center: np.ndarray, width: np.ndarray) -> Self:
        """In float32, for the table (X - center) / width."""
        own = list(self.numbers)
        parts = (self.knots - center[own, None]) / width[own, None], self.rises, self.means
        knots, rises, means = (x.astype(np.float32) for x in parts)
        return dataclasses.replace(self, knots=knots, rises=rises, means=means)

    @property
    def n_sources(self) -> int:
        return len(self.numbers) + len(set(self.owners))


def _knots(column: np.ndarray, most: int) -> np.ndarray:
    if len(distinct := np.unique(column)) <= most + 1:
        return distinct
    return np.unique(np.quantile(column, np.linspace(0, 1, most + 1)))


def _ramp_means(column: np.ndarray, knots: np.ndarray) -> np.ndarray:
    widths = np.diff(knots)
    risen = (column[:, None] - knots[:-1]).clip(0, widths).mean(axis=0)
    return risen / np.where(widths > 0, widths, 1)
