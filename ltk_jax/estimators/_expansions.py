"""The f of a fitted MKL estimator: a sum over training rows, or at a low rank over features."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.pytrees import FieldsOnly
from ltk_jax.estimators._kernel_predictor import RowFunction
from ltk_jax.kernels import Kernel, Scaled, Sum, _pieces
from ltk_jax.operators import FeatureMap


@dataclasses.dataclass(frozen=True)
class RowExpansion(FieldsOnly):
    """The expansion in the sum of `kernels`, which read the coded columns.

    Attributes:
        views: The one that each kernel belongs to.
        weights: Where each of k targets has its own for the kernels, (k, n).
    """

    kernels: tuple[Kernel, ...]
    views: tuple[int, ...]
    support_vectors: np.ndarray
    coef: np.ndarray
    weights: np.ndarray | None = None

    @property
    def size(self) -> int:
        return len(self.coef)

    @property
    def _whole(self) -> Kernel:
        """The mean kernel of the targets."""
        if self.weights is None:
            return Sum(self.kernels)
        return Sum(tuple(map(Scaled, self.kernels, self.weights.mean(axis=0))))

    def to(self, Z: np.ndarray) -> RowFunction:
        return _pieces.against(self._whole, Z)

    def diagonal(self, X: np.ndarray) -> Any:
        return _pieces.diagonal(self._whole, X)

    def _each(self) -> Iterator[RowFunction]:
        rows = self.support_vectors[padding.row_cycle(self.size)]
        coef = padding.with_zero_rows(self.coef)
        for j, kernel in enumerate(self.kernels):
            own = coef if self.weights is None else coef * self.weights[:, j]
            yield _pieces.against(kernel, rows, own)

    @functools.cached_property
    def _kept(self) -> list[RowFunction]:
        """They hold the transformed support vectors on the device."""
        return list(self._each())

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        # Coefficients for each kernel and each of many targets would outweigh the model.
        each = self._kept if self.weights is None else self._each()
        return ((view, padding.in_batches(x, X)) for view, x in zip(self.views, each, strict=True))


@dataclasses.dataclass(frozen=True)
class Features:
    """Those of n approximate kernels, and then those of some linear kernels, which are exact.

    Attributes:
        inputs: A sum of linear kernels, whose features are the table that `feature_map` reads.
        weights: The factor of each of its kernels, (n,).
        views: The one that each kernel belongs to, of both kinds.
    """

    inputs: Kernel
    feature_map: FeatureMap
    weights: np.ndarray
    linear: tuple[Kernel, ...]
    views: tuple[int, ...]

    def table(self, X: np.ndarray) -> np.ndarray:
        table = _pieces.features(self.inputs, X)
        return np.pad(table, [(0, 0), (0, self.feature_map._exact.X.shape[1] - table.shape[1])])

    def blocks(self, X: np.ndarray) -> list[np.ndarray]:
        """Each kernel's, (m, r)."""
        found = np.asarray(self.feature_map.kernels(self.table(X)).features).mT
        exact = (_pieces.features(kernel, X) for kernel in self.linear)
        return [*(np.sqrt(self.weights)[:, None, None] * found), *exact]

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return padding.in_batches(lambda rows: np.hstack(self.blocks(rows)), X)


@dataclasses.dataclass(frozen=True)
class FeatureExpansion:
    """`coef` has an array for each of the `features`' blocks."""

    features: Features
    coef: tuple[np.ndarray, ...]
    size: int

    def to(self, Z: np.ndarray) -> RowFunction:
        right = self.features(Z).T
        return lambda X: self.features(X) @ right

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return np.sum(self.features(X) ** 2, axis=1)

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        features, n = self.features, len(self.features.weights)
        coef = (np.sqrt(features.weights) * np.stack(self.coef[:n]).T).T

        def of_batch(rows: np.ndarray) -> np.ndarray:
            found = features.feature_map.predict_per_kernel(coef, features.table(rows))
            exact = zip(features.linear, self.coef[n:], strict=True)
            return np.stack(
                [*np.asarray(found), *(_pieces.features(k, rows) @ c for k, c in exact)], 1
            )

        return zip(features.views, padding.in_batches(of_batch, X).swapaxes(0, 1), strict=True)
