"""The kernels that an MKL estimator was given, on each view: stored, tiled or at a low rank."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._selection.training import Training
from ltk_jax.estimators._kernel_predictor import RowFunction
from ltk_jax.estimators._problem import Kernels
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._views import (
    ScaledViews,
    one_by_one,
    stack_and_factors,
    times,
    unit_variance_factors,
    weighted_gram,
)
from ltk_jax.kernels import make_bank
from ltk_jax.operators import FeatureMap, make_feature_map, tiled


class Approximation(NamedTuple):
    """An estimator's `n_components`, `approximation` and seed."""

    rank: int
    method: str
    seed: int

    def landmarks(self, weight: np.ndarray) -> np.ndarray:
        """Rows of some weight, so neither padding nor held out."""
        return np.random.default_rng(self.seed).permutation(np.flatnonzero(weight))[: self.rank]

    @property
    def options(self) -> dict[str, Any]:
        return {"method": self.method, "key": jax.random.key(self.seed)}


@dataclasses.dataclass(frozen=True)
class ViewExpansion:
    """The expansion in the `kinds` on each of the `views`, times `weights` (views, kinds)."""

    views: ScaledViews
    kinds: tuple[Any, ...]
    weights: np.ndarray
    support_vectors: np.ndarray
    coef: np.ndarray

    @property
    def size(self) -> int:
        return len(self.coef)

    def _views_to(self, Z: np.ndarray) -> Iterator[tuple[int, RowFunction]]:
        for view in np.flatnonzero(self.weights.any(axis=1)).tolist():
            yield view, functools.partial(self._gram, view, self.views.read(Z, view))

    def _gram(self, view: int, Z: np.ndarray, X: np.ndarray) -> np.ndarray:
        return np.asarray(
            weighted_gram(self.kinds, self.weights[view], self.views.read(X, view), Z)
        )

    def to(self, Z: np.ndarray) -> RowFunction:
        each = [kernel for _, kernel in self._views_to(Z)]
        return lambda X: sum((np.asarray(x(X)) for x in each), np.zeros((len(X), len(Z))))

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return np.diagonal(self.to(X)(X))

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        coef = padding.with_zero_rows(self.coef)
        for view, kernel in self._views_to(self.support_vectors[padding.row_cycle(self.size)]):
            yield view, padding.in_batches(lambda batch: kernel(batch) @ coef, X)  # noqa: B023


@dataclasses.dataclass(frozen=True)
class FeatureExpansion:
    """The expansion in approximate kernels times `weights` (n,), by its features' `coef`."""

    views: ScaledViews
    feature_map: FeatureMap
    weights: np.ndarray
    coef: np.ndarray
    size: int

    def _features(self, X: np.ndarray) -> np.ndarray:
        features = np.asarray(self.feature_map.kernels(self.views.side_by_side(X)[0]).features)
        return (np.sqrt(self.weights)[:, None, None] * features).reshape(-1, len(X))

    def to(self, Z: np.ndarray) -> RowFunction:
        right = self._features(Z)
        return lambda X: self._features(X).T @ right

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return np.sum(self._features(X) ** 2, axis=0)

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        def of_batch(rows: np.ndarray) -> np.ndarray:
            table = self.views.side_by_side(rows)[0]
            parts = np.asarray(self.feature_map.predict_per_kernel(self.coef, table))
            return parts.reshape(len(self.views.names), -1, *parts.shape[1:]).sum(1).swapaxes(0, 1)

        return enumerate(padding.in_batches(of_batch, X).swapaxes(0, 1))


def kernels(
    training: Training,
    views: ScaledViews,
    kinds: Any,
    storage: str,
    approximation: Approximation | None,
    is_scaled: bool,
) -> Kernels:
    rows, weight = padding.row_cycle(len(training.X)), padding.with_zero_rows(training.weight)
    table, columns = views.side_by_side(training.X[rows])
    operator: Any
    if approximation:
        given = jax.device_put(table[approximation.landmarks(weight)]), kinds, approximation.rank
        feature_map = make_feature_map(*given, views=columns, **approximation.options)
        operator = feature_map.kernels(table)
    else:
        operator = make_bank(jax.device_put(table), kinds, views=columns)
        operator = tiled(operator) if storage == "tiled" else operator
    if storage == "stored":
        operator, factors = stack_and_factors(operator, weight)
    else:
        factors = unit_variance_factors(operator, weight)
    factors = factors if is_scaled else np.ones(factors.shape, factors.dtype)
    operator = times(operator, factors)

    def expansion(result: Any, support: np.ndarray, coef: np.ndarray) -> Any:
        weights = result._kernel_weights * np.asarray(factors)
        if approximation:
            linear_coef = (
                np.sqrt(np.asarray(factors)) * np.asarray(operator.linear_coef(result)).T
            ).T
            return FeatureExpansion(views, on_host(feature_map), weights, linear_coef, len(support))
        singles, weights = on_host(one_by_one(kinds)), weights.reshape(len(views.names), -1)
        return ViewExpansion(views, singles, weights, training.X[support], coef)

    return Kernels(operator, lambda: [x._labels()[0] for x in one_by_one(kinds)], expansion)
