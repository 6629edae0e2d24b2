"""Earlier releases held an estimator's kernels in classes of their own. These make expressions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax.estimators._expansions import FeatureExpansion, Features, RowExpansion
from ltk_jax.estimators._views import TableView
from ltk_jax.kernels import (
    ArcsinhWarp,
    Kernel,
    Linear,
    MaternMixture,
    Projected,
    Ramps,
    Standardized,
    Sum,
    _pieces,
)
from ltk_jax.kernels._rows import Header

Saved = Mapping[str, Any]


class ViewKernels(NamedTuple):
    """For some views: the columns and scales of a distance and of each linear kernel."""

    view: Any
    columns: Any
    scales: Any
    materns: Any


class ScaledViews(NamedTuple):
    """Each view's columns, less `origin`, times `column_factors` and the view's `factors`."""

    names: Any
    columns: Any
    origin: Any
    factors: Any
    column_factors: Any = 1.0

    def view(self, v: int, kernels: Any = ()) -> TableView:
        own, width = list(self.columns[v]), len(self.origin)
        factors = np.broadcast_to(self.column_factors, width)[own] * self.factors[v]
        table = Header(width, tuple(f"x{j}" for j in range(width)))
        return TableView(table, tuple(own), self.origin[own], factors, tuple(kernels))


class TargetKernels(NamedTuple):
    """Kernel j is `factors`[j] times `kinds`[j], on the view `owners`[j]."""

    views: Any
    kinds: Any
    owners: Any
    factors: Any


class DerivedColumns(NamedTuple):
    """From D coded columns to their arcsinh, themselves, R ramps and some components."""

    centre: Any
    width: Any
    ramp_source: Any
    ramp_ends: Any
    mean: Any
    factors: Any
    axes: Any

    def on_coded(self, view: Any) -> list[Kernel]:
        """The three terms of a view's kernel on these columns, as kernels on the coded ones."""
        D, start, (distance, trend, curves) = len(self.centre), len(self.mean), view.kernels

        def reading(term: Any, first: int, count: int) -> Kernel:
            """Padding has a scale of zero, so it may read any column."""
            columns = np.array(term.columns)
            inner = term.kernel.on(
                np.where(columns < start, columns - first, columns - start + D).clip(0), term.scale
            )
            inner = Projected(inner, self.axes, append=True) if term is distance else inner
            own = slice(first, first + count)
            return Standardized(inner.on(slice(None), self.factors[own]), self.mean[own])

        terms: list[Kernel] = [
            ArcsinhWarp(reading(distance, 0, D), self.centre, self.width),
            Standardized(reading(trend, D, D), self.centre, self.width),
            Linear().on([0] * len(curves.columns), 0.0),
        ]
        if count := len(self.ramp_source):
            terms[2] = Ramps(reading(curves, 2 * D, count), self.ramp_ends.T).on(self.ramp_source)
        return [term._cast(np.float64)._resolve(Header(D)) for term in terms]


class ChosenKernels(NamedTuple):
    """A `ChosenKernel` on `DerivedColumns`, and any feature map of its Matern kernels."""

    columns: Any
    kernel: Any
    feature_map: Any = None


def chosen_kernel(saved: Saved) -> Kernel:
    """From the fields of a `ChosenKernel`."""
    views, dtype = {}, saved["factors"].dtype
    for stack in jax.tree.map(np.asarray, saved["views"]):
        for row, view in enumerate(stack.view.tolist()):
            kinds = MaternMixture(1.0, *stack.materns[row]), Linear(), Linear()
            each = zip(kinds, stack.columns, stack.scales, strict=False)
            views[view] = Sum(tuple(kind.on(at[row], scale[row]) for kind, at, scale in each))
    origin, mean, factors = (np.asarray(saved[x], float) for x in ("origin", "mean", "factors"))
    kernel = Sum(tuple(views[v] for v in sorted(views))).on(slice(None), factors)
    return Standardized(kernel, origin + mean)._cast(dtype)._resolve(Header(len(mean)))


def _chosen(chosen: ChosenKernels, rows: Any, coef: Any, saved: Saved) -> Any:
    views = chosen.kernel.kernel.kernel.kernel.kernels
    used = np.flatnonzero(chosen.kernel.weights.any(axis=1)).tolist()
    terms = [chosen.columns.on_coded(views[v]) for v in used]
    if chosen.feature_map is None:
        return RowExpansion(tuple(Sum(tuple(x)) for x in terms), tuple(used), rows, coef)
    mixtures = [views[v].kernels[0].kernel for v in used]
    weights = np.ravel([(x.smooth, x.rough) for x in mixtures])
    inputs = Sum(tuple(_pieces.as_linear(own[0]) for own in terms))
    linear = tuple(term for own in terms for term in own[1:])
    features = Features(
        inputs, chosen.feature_map, weights, linear, (*np.repeat(used, 2).tolist(),) * 2
    )
    # Each view had its four blocks together.
    rank = chosen.feature_map._means.shape[1]
    sizes = [(rank, rank, *(len(x.columns) for x in views[v].kernels[1:])) for v in used]
    blocks = np.split(saved["feature_coef_"][0], np.cumsum(sizes)[:-1])
    order = np.argsort(np.arange(len(blocks)) % 4 // 2, kind="stable")
    return FeatureExpansion(features, tuple(blocks[j] for j in order), len(coef))


def expansion(saved: Saved) -> Any:
    """From the fields of a fitted MKL estimator on a table."""
    rows: Any = saved.get("support_vectors_")
    coef, weights = saved["dual_coef_"], saved["weights_"]
    if "chosen_kernels_" in saved:
        return _chosen(saved["chosen_kernels_"], rows, coef, saved)
    if given := saved.get("target_kernels_"):
        each = zip(given.owners, given.kinds, given.factors[:, None], strict=True)
        kernels = tuple(given.views.view(v, [kind]).weighted(factor) for v, kind, factor in each)
        return RowExpansion(kernels, tuple(given.owners.tolist()), rows, coef, weights)
    scaling, weights = saved["view_scaling_"], weights * saved["kernel_factors_"]
    views = [scaling.view(v, saved["kernels_"]) for v in range(len(scaling.names))]
    if "feature_map_" not in saved:
        by_view = weights.reshape(len(views), -1)
        used = np.flatnonzero(by_view.any(axis=1)).tolist()
        return RowExpansion(
            tuple(views[v].weighted(by_view[v]) for v in used), tuple(used), rows, coef
        )
    inputs = Sum(tuple(view.selecting(view.scaling(Linear())) for view in views))
    owners = np.repeat(range(len(views)), len(weights) // len(views)).tolist()
    features = Features(inputs, saved["feature_map_"], weights, (), tuple(owners))
    own = (
        x / (weight or 1) ** 0.5 for x, weight in zip(saved["feature_coef_"], weights, strict=True)
    )
    return FeatureExpansion(features, tuple(own), len(coef))
