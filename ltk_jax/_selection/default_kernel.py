"""The kernel that an estimator chooses for itself. It depends on no column's units or origin.

On each view it is the sum of

    a `MaternMixture` on the arcsinh of each column, which keeps outliers and long tails near, and
        on their whitened principal components, so that a small direction can matter, as in spectra
    a linear kernel, for trends that go on beyond the data
    a linear kernel on ramps between each column's quantiles, for a curve in that column alone
    with a column of dates, the linear kernels of `changes`.

Those transforms hold no parameter, so the search runs on a table of their columns.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import linalg

from ltk_jax._base import padding
from ltk_jax._base.columns import moments, reciprocal
from ltk_jax._base.inputs import warn
from ltk_jax._selection import changes, kernel_parameters
from ltk_jax._selection.holdout import Holdout, effective_count
from ltk_jax._selection.kernel_parameters import ColumnSet, ViewColumns
from ltk_jax._selection.kernel_search import MAX_ITER, Blocks, KernelSearch, block_size
from ltk_jax._selection.training import Training
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax._tables.seasons import Seasons
from ltk_jax.kernels import (
    ArcsinhWarp,
    Kernel,
    Linear,
    Projected,
    Ramps,
    Scaled,
    Standardized,
    Sum,
    _pieces,
)
from ltk_jax.kernels._rows import Header
from ltk_jax.kernels._views import Views

TERMS = "matern(nu=1.5)", "matern(nu=0.5)", "linear", "additive"
# The prior deviation of each column's log rate. Labels are far from normal, and so overstate it.
_DEVIATION, _DEVIATION_FOR_CLASSES = 1.0, 0.4
# Weights are even while the rows are worth this share of their number.
_EVEN = 0.8
# A held-out error on this many rows is in full doubt. One on groups costs more to evaluate.
_FEW_ROWS, _STEPS_WITH_GROUPS = 120, 18
_MOST_COMPONENTS = 20
# A component with less than this share of a view's variance may be only rounding.
_LEAST_VARIANCE = 1e-9
# A column has up to this many ramps, and fewer if the table would have more than the total.
RAMPS, TOTAL_RAMPS = 8, 1024
# A column is scaled to a range of at most this, so that a rare value is not blown up.
_WIDEST_RANGE = 5.0


class DefaultKernel(NamedTuple):
    """What was chosen. The sum of the `kernels` has a variance of 1 in feature space.

    Attributes:
        kernels: One for each view, on the coded columns, whose `_terms` are the first of `terms`.
        weights: Each term's share of the variance, (views, terms).
        rates: Gives the factor on each warped column's squared differences, (D,), if it is known.
        header: That of the coded columns.
        is_constant: Whether there are several views, and even the best is not worth keeping.
        optimism: The share by which held-out residuals fall short, since the choice saw their rows.
        unit: The sample weight that gamma counts as 1.
    """

    kernels: list[Kernel]
    weights: np.ndarray
    gamma: float
    rates: Callable[[], np.ndarray] | None
    header: Header
    is_constant: bool
    terms: tuple[str, ...] = TERMS
    optimism: float = 0.0
    unit: float = 1.0

    @property
    def is_from_search(self) -> bool:
        """Whether `choose_default` made it, which tests the views, and joins the two Materns."""
        return self.terms[: len(TERMS)] == TERMS

    @property
    def owners(self) -> np.ndarray:
        """The view that each of the flattened `weights` belongs to."""
        return np.indices(self.weights.shape)[0].ravel()

    def labels(self) -> list[str]:
        """The term that each belongs to."""
        return [*self.terms] * len(self.kernels)

    def reported_weights(self) -> np.ndarray:
        if self.is_constant:
            warn("No view predicts y better than a constant does, so each has the weight 0.")
        return self.weights.ravel() * (not self.is_constant)


def search_rows(
    sample: Training, holdout: Holdout, covariates: CovariateColumns, classifies: bool
) -> tuple[Blocks, float]:
    """The rows as a search takes them, and the weight that it counts as 1."""
    X, weight, has_intercept = sample.X, sample.weight, covariates.has_intercept
    y = covariates.residuals(X, sample.y.reshape(len(X), -1), weight)
    mean, sizes = moments(y, weight)
    sizes = sizes if has_intercept else np.hypot(mean, sizes)
    y = (y - mean * has_intercept) * (1 if classifies else reciprocal(sizes))
    typical, importance = weight[weight > 0].mean(), None
    if holdout.groups is not None or effective_count(weight) <= _EVEN * np.count_nonzero(weight):
        importance = holdout.importance * holdout.count(y[:, 0]) / holdout.importance.sum()
    data = Blocks(None, y, weight / typical, covariates.basis(X, weight), importance)
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    data = jax.tree.map(lambda x: x.astype(dtype, copy=False), data)
    return data._replace(X=X, groups=holdout.groups), float(typical)


def _whitening_axes(X: np.ndarray) -> np.ndarray:
    """For centred X (m, d): the map to its leading components of variance 1, (d, q)."""
    if X.shape[1] < 2:
        return np.zeros((X.shape[1], 0))
    is_wide = len(X) < X.shape[1]
    products = X @ X.T if is_wide else X.T @ X
    leading = max(0, len(products) - _MOST_COMPONENTS), len(products) - 1
    values, vectors = linalg.eigh(products, subset_by_index=leading)
    kept = values > _LEAST_VARIANCE * np.trace(products)
    values, vectors = values[kept], vectors[:, kept]
    return (X.T @ vectors / values if is_wide else vectors / values**0.5) * len(X) ** 0.5


def _are_apart(low: np.ndarray, high: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Whether by more than rounding. A span may be vast only for a code such as 999999999."""
    return high - low > 1e-6 * np.clip(np.maximum(abs(low), abs(high)), 1e-8 * span, span)


@dataclasses.dataclass(frozen=True)
class _Transforms:
    """What the transforms take from D coded columns.

    Attributes:
        center, width: Each column's median, and the half-width of its bulk, (D,).
        knots, is_ramp: Its quantiles, (D, q + 1), and between which there is a ramp, (D, q).
        warps_trend: Whether the linear kernel reads the warped columns too.
        mean, factors: What standardises the D warped columns, D linear ones and the ramps.
        axes: For each view, from its standardised warped columns to its components.
    """

    center: np.ndarray
    width: np.ndarray
    knots: np.ndarray
    is_ramp: np.ndarray
    warps_trend: bool
    mean: np.ndarray
    factors: np.ndarray
    axes: list[np.ndarray]

    @classmethod
    def learn(
        cls, X: np.ndarray, coding: Coding, views: Sequence[np.ndarray], warps_trend: bool
    ) -> tuple[Self, np.ndarray, list[ViewColumns]]:
        """With the table of transformed columns, and those that each view's kernels read."""
        D, is_number, span = X.shape[1], ~coding.is_indicator, np.ptp(X, axis=0)
        low, center, high = np.quantile(X, [1 / 8, 1 / 2, 7 / 8], axis=0)
        width = np.where(_are_apart(low, high, span), (high - low) / 2, np.where(span > 0, span, 1))
        warped = np.arcsinh(plain := (X - center) / width)

        count = min(RAMPS, 2 ** int(np.log2(TOTAL_RAMPS / max(1, is_number.sum()) + 1)))
        knots = np.quantile(X, np.linspace(0, 1, count + 1), axis=0).T
        is_ramp = _are_apart(knots[:, :-1], knots[:, 1:], span[:, None]) & is_number[:, None]
        is_ramp &= is_ramp.sum(axis=1, keepdims=True) > 1
        source = np.nonzero(is_ramp)[0]
        ramps = ((X[:, source] - knots[:, :-1][is_ramp]) / np.diff(knots)[is_ramp]).clip(0, 1)

        table = np.hstack([warped, warped if warps_trend else plain, ramps])
        mean, deviations = moments(table, np.ones(len(X)))
        ranges = np.ptp(table, axis=0)
        sizes = np.maximum(deviations, ranges / _WIDEST_RANGE)
        sizes[: 2 * D] = np.where(np.tile(is_number, 2), sizes[: 2 * D], ranges[: 2 * D] / 2)
        sizes[2 * D :] = np.bincount(source, deviations[2 * D :] ** 2, D)[source] ** 0.5
        table = (table - mean) * (factors := reciprocal(sizes))
        labels = coding.source[np.r_[:D, :D, source]]

        def some(columns: np.ndarray) -> ColumnSet:
            variance = np.sum((deviations[columns] * factors[columns]) ** 2)
            return ColumnSet(columns.tolist(), labels[columns].tolist(), variance)

        axes, sets, blocks, start = [], [], [table], len(mean)
        for view in views:
            varies = is_number[view] & (span[view] > 0)
            found = _whitening_axes(table[:, view[varies]])
            axes.append(np.zeros((len(view), count := found.shape[1])))
            axes[-1][varies] = found
            blocks.append(table[:, view] @ axes[-1])
            components = ColumnSet(range(start, start := start + count), range(-count, 0), count)
            own = 2 * D + np.flatnonzero(np.isin(source, view))
            sets.append(ViewColumns([some(view), components], [some(D + view), some(own)]))
        learned = cls(center, width, knots, is_ramp, warps_trend, mean, factors, axes)
        return learned, padding.with_zero_columns(np.hstack(blocks)), sets

    def terms(self, v: int, view: np.ndarray, mixture: Kernel, scales: Any) -> list[Kernel]:
        """View v's, on its own columns, from the scales of the table's, which are padded."""
        D, d, every, axes = len(self.center), len(view), slice(None), self.axes[v]
        center, width, factors = self.center[view], self.width[view], self.factors[view]
        smooth = mixture.on(every, np.r_[scales[0][:d] * factors, scales[0][d : d + axes.shape[1]]])
        if axes.size:
            smooth = Projected(smooth, factors[:, None] * axes, append=True)
        trend, mean = (
            Linear().on(every, scales[1][:d] * self.factors[D + view]),
            self.mean[D + view],
        )
        terms: list[Kernel] = [ArcsinhWarp(smooth, center, width)]
        if self.warps_trend:
            terms.append(ArcsinhWarp(Standardized(trend, mean), center, width))
        else:
            terms.append(Standardized(trend, center + mean * width, width))
        if len(curved := np.flatnonzero(self.is_ramp[view].any(axis=1))):
            is_ramp = self.is_ramp[view[curved]]
            own = 2 * D + np.flatnonzero(np.isin(np.nonzero(self.is_ramp)[0], view))
            heights, means = np.zeros((2, *is_ramp.shape))
            heights[is_ramp] = scales[2][: len(own)] * self.factors[own]
            means[is_ramp] = self.mean[own]
            terms.append(Ramps(Linear(), self.knots[view[curved]], heights, means).on(curved))
        return terms


def _with_changes(
    table: np.ndarray,
    sets: list[ViewColumns],
    changing: list[list[Kernel]],
    X: np.ndarray,
    views: Sequence[np.ndarray],
    source: np.ndarray,
) -> tuple[np.ndarray, list[ViewColumns]]:
    """With the features of each view's `changing` terms, as linear kernels of their own."""
    blocks, longer, start = [table], [], table.shape[1]
    for view, own, terms in zip(views, sets, changing, strict=True):
        more = [ColumnSet([], [], 0)] * len(changes.TERMS)
        for place, term in enumerate(terms):
            features = _pieces.features(term, X[:, view])
            missing = -features.shape[1] % changes.ROUND_WIDTHS[place]
            blocks.append(features := np.pad(features, [(0, 0), (0, missing)]))
            (date,), count = term._reads(len(view)), features.shape[1]
            positions = range(start, start := start + count)
            more[place] = ColumnSet(positions, [source[view[date]]] * count, features.var(0).sum())
        longer.append(own._replace(linear=[*own.linear, *more]))
    return padding.with_zero_columns(np.hstack(blocks)), longer


def _doubt(data: Blocks, classifies: bool) -> float:
    """How far the criterion favours flexible kernels, from 0 to 1.

    A normal likelihood takes two rows of a rare class that lie together by chance for strong
    evidence. A held-out error on few rows or groups can be followed into its noise.
    """
    doubt = 0.0 if data.importance is None else min(1, _FEW_ROWS / data.importance.sum())
    if classifies:
        y = data.y[data.weight > 0]
        labels = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0] > np.ptp(y) / 2 + y.min()
        doubt = max(doubt, max(0, 2 * np.bincount(labels).max() / len(y) - 1) ** 2)
    return float(doubt)


def choose_default(
    data: Blocks,
    coding: Coding,
    header: Header,
    columns: Views,
    classifies: bool,
    warps_trend: bool,
    dates: Sequence[int],
    seasons: Seasons | None,
    report: Callable[[], Any],
) -> DefaultKernel:
    """For the coded rows `data.X`, whose views have these `columns`. Some are `dates`."""
    views, dtype = list(map(np.unique, columns)), data.y.dtype
    transforms, table, sets = _Transforms.learn(data.X, coding, views, warps_trend)
    curved = np.intersect1d(dates, np.flatnonzero(transforms.is_ramp.any(axis=1))).astype(int)
    changing = [changes.terms(data.X, view, curved, seasons, warps_trend) for view in views]
    if any(changing):
        table, sets = _with_changes(table, sets, changing, data.X, views, coding.source)
    deviation = _DEVIATION_FOR_CLASSES if classifies else _DEVIATION
    with_doubt = functools.partial(
        kernel_parameters.relevances, sets, deviation, dtype, padding.round_width
    )
    parameters = with_doubt(_doubt(data, classifies))
    # From a linear kernel the search could not find a curve, so it starts at one. Labels, which
    # need less precision, start half way.
    start = (with_doubt(0).mean - parameters.mean) / parameters.stride / (1 + classifies)
    blocks = data._replace(X=table.astype(dtype)).split(block_size(len(views)), padding.round_size)
    steps = MAX_ITER if data.groups is None else _STEPS_WITH_GROUPS
    search = KernelSearch(blocks, parameters)
    choice = jax.tree.map(np.array, search.run(start, max_iter=steps, report=report))
    found = kernel_parameters.by_view(choice.stacks, [stack.view for stack in choice.stacks])
    kernels, rates = [], np.zeros(header.width)
    for v, (view, own, factor) in enumerate(zip(views, found, choice.factors, strict=True)):
        mixture, scales = kernel_parameters.mixture_and_scales(own, factor)
        rates[view] += (factor > 0) * scales[0][: len(view)] ** 2
        more = (Scaled(term, x[0] ** 2) for term, x in zip(changing[v], scales[3:], strict=False))
        kernel = Sum((*transforms.terms(v, view, mixture, scales), *more)).on(view)
        kernels.append(kernel._cast(np.float64)._resolve(header))
    return DefaultKernel(
        kernels,
        choice.weights,
        float(choice.gamma),
        lambda: rates,
        header,
        bool(choice.is_constant),
        TERMS + changes.TERMS * any(changing),
    )
