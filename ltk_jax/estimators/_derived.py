"""The columns that a chosen kernel reads. None depends on a column's units or origin.

tamed       arcsinh of a column over its bulk, so that outliers and long tails stay near
components  each view's leading principal components of those, whitened, so that a small
            direction can matter, as in spectra
plain       the column itself, for trends that go on beyond the data
ramps       steps between a column's quantiles, for a curve in that column alone
"""

import dataclasses
from typing import Self

import numpy as np
from scipy import linalg

from ltk_jax._base import padding
from ltk_jax._base.columns import moments, reciprocal
from ltk_jax._evidence.parameters import ColumnSet, ViewColumns
from ltk_jax._tables.coding import Coding
from ltk_jax.kernels._rows import Views

_MOST_COMPONENTS = 20
# A component with less than this share of a view's variance may be only rounding.
_LEAST_VARIANCE = 1e-9
# A column has up to this many ramps, and fewer if the table would have more than the total.
RAMPS, TOTAL_RAMPS = 8, 1024
# A column is scaled to a range of at most this, so that a rare value is not blown up.
_WIDEST_RANGE = 5.0


def _whitening_axes(X: np.ndarray) -> np.ndarray:
    """For centred X (m, d): the map to its leading components of variance 1, (d, q)."""
    is_wide = len(X) < X.shape[1]
    products = X @ X.T if is_wide else X.T @ X
    leading = max(0, len(products) - _MOST_COMPONENTS), len(products) - 1
    values, vectors = linalg.eigh(products, subset_by_index=leading)
    kept = values > _LEAST_VARIANCE * np.trace(products)
    values, vectors = values[kept], vectors[:, kept]
    return (X.T @ vectors / values if is_wide else vectors / values**0.5) * len(X) ** 0.5


@dataclasses.dataclass(frozen=True)
class DerivedColumns:
    """From D coded columns to the tamed and the plain ones, the ramps, and the components.

    Attributes:
        centre, width: Each coded column's median, and the half-width of its bulk, (D,).
        ramp_source, ramp_ends: Each ramp's column, (R,), and where it starts and ends, (2, R).
        mean, factors: What standardises the first three kinds, (2 D + R,).
        axes: From the tamed columns to the components, (D, C).
    """

    centre: np.ndarray
    width: np.ndarray
    ramp_source: np.ndarray
    ramp_ends: np.ndarray
    mean: np.ndarray
    factors: np.ndarray
    axes: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        table = (self._unscaled(X) - self.mean) * self.factors
        return padding.with_zero_columns(np.hstack([table, table[:, : X.shape[1]] @ self.axes]))

    def _unscaled(self, X: np.ndarray) -> np.ndarray:
        plain, (low, high) = (X - self.centre) / self.width, self.ramp_ends
        ramps = np.clip((X[:, self.ramp_source] - low) / (high - low), 0, 1)
        return np.hstack([np.arcsinh(plain), plain, ramps])

    @classmethod
    def learn(cls, X: np.ndarray, coding: Coding, views: Views) -> tuple[Self, list[ViewColumns]]:
        """From the rows X (m, D); and which columns each view's kernels then read."""
        D, is_number, span = X.shape[1], ~coding.is_indicator, np.ptp(X, axis=0)
        low, centre, high = np.quantile(X, [1 / 8, 1 / 2, 7 / 8], axis=0)
        width = np.where(high - low > 1e-6 * span, (high - low) / 2, np.where(span > 0, span, 1))

        count = min(RAMPS, 2 ** int(np.log2(TOTAL_RAMPS / max(1, is_number.sum()) + 1)))
        knots = np.quantile(X, np.linspace(0, 1, count + 1), axis=0).T
        is_step = (np.diff(knots) > 1e-6 * span[:, None]) & is_number[:, None]
        is_step &= is_step.sum(axis=1, keepdims=True) > 1
        source, ends = (
            np.nonzero(is_step)[0],
            np.stack([knots[:, :-1][is_step], knots[:, 1:][is_step]]),
        )

        self = cls(centre, width, source, ends, *np.zeros((3, 0)))
        table = self._unscaled(X)
        mean, deviations = moments(table, np.ones(len(X)))
        ranges, is_word = np.ptp(table, axis=0), np.tile(~is_number, 2)
        sizes = np.maximum(deviations, ranges / _WIDEST_RANGE)
        sizes[: 2 * D] = np.where(is_word, ranges[: 2 * D] / 2, sizes[: 2 * D])
        sizes[2 * D :] = np.bincount(source, deviations[2 * D :] ** 2, D)[source] ** 0.5
        factors = reciprocal(sizes)
        tamed, variances = ((table - mean) * factors)[:, :D], (deviations * factors) ** 2
        labels = coding.source[np.r_[np.arange(D), np.arange(D), source]]

        def some(columns: np.ndarray) -> ColumnSet:
            return ColumnSet(columns.tolist(), labels[columns].tolist(), variances[columns].sum())

        axes, sets, start = [np.zeros((D, 0))], [], len(mean)
        for view in map(np.unique, views):
            numbers = view[is_number[view] & (span[view] > 0)]
            found = (
                _whitening_axes(tamed[:, numbers])
                if len(numbers) > 1
                else np.zeros((len(numbers), 0))
            )
            axes.append(np.zeros((D, count := found.shape[1])))
            axes[-1][numbers] = found
            components = ColumnSet(range(start, start + count), range(-count, 0), count)
            ramps, start = 2 * D + np.flatnonzero(np.isin(source, view)), start + count
            sets.append(ViewColumns([some(view), components], [some(D + view), some(ramps)]))
        return dataclasses.replace(self, mean=mean, factors=factors, axes=np.hstack(axes)), sets
