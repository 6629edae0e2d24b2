"""The fitted model on many rows. A new row meets one leaf and the landmarks."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ltk_jax._base import padding
from ltk_jax._leaves.predictor import LeafFunction, LeafVariance
from ltk_jax._selection.effects import CategoryEffects
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import Rows, Training
from ltk_jax.estimators._kernel_predictor import KernelPredictor, RowFunction
from ltk_jax.kernels import Scaled, Sum, _pieces


@dataclasses.dataclass(frozen=True)
class LeafExpansion:
    """`function`, whose kernel has a term for each view, times `unit`, which is shaped like a y."""

    function: LeafFunction
    unit: np.ndarray
    effects: CategoryEffects = dataclasses.field(default_factory=CategoryEffects)

    @property
    def size(self) -> int:
        return self.function.partition.slots.shape[1] + len(self.function.split.half)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.function(self.effects(X)).reshape(len(X), *self.unit.shape) * self.unit

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        split, replace = self.function.split, dataclasses.replace
        views = split.kernel._children()
        for v, mask in enumerate(np.eye(len(views), dtype=split.row_dtype)):
            own = replace(split, kernel=Sum(tuple(map(Scaled, views, mask))))
            yield v, replace(self, function=replace(self.function, split=own))(X)

    def to(self, Z: np.ndarray) -> RowFunction:
        against = _pieces.against(self.function.split.kernel, self.effects(Z))
        return lambda X: against(self.effects(X))

    def diagonal(self, X: np.ndarray) -> Any:
        return _pieces.diagonal(self.function.split.kernel, self.effects(X))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeafPredictor(KernelPredictor):
    """Its variance is that of `leaves`, given all the rows, whose mean weight is `weight`."""

    leaves: LeafVariance
    weight: float

    def __call__(self, rows: Rows) -> np.ndarray:
        return self.level(rows.X) + self.f(rows.X)

    def variance(self, rows: Rows) -> np.ndarray:
        return self.weight * self.leaves(self.f.effects(rows.X), self.covariates.design(rows.X))

    def covariance(self, rows: Rows) -> np.ndarray:
        basis = self.covariates.design(rows.X)
        return self.weight * self.leaves.covariance(self.f.effects(rows.X), basis)

    def prior_variance(self) -> float:
        diagonal = self.f.diagonal(padding.one_batch(self.typical_rows))  # type: ignore[arg-type]
        return float(self.weight * np.asarray(diagonal).mean() / self.leaves.gamma)

    def with_variance(
        self, training: Training, holdout: Holdout, gamma: float, known: Any = None
    ) -> tuple[Self, Any]:
        return self, known
