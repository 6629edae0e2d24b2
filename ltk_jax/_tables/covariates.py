"""The columns of a table that are not penalised."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy import linalg

from ltk_jax._base.columns import dense, moments, reciprocal
from ltk_jax._tables.seasons import Seasons


@dataclasses.dataclass(frozen=True)
class CovariateColumns:
    """Their `positions` among the coded columns, any `seasons` after them, and what standardises
    both."""

    positions: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    origin: Any = 0.0
    factors: Any = 1.0
    has_intercept: bool = True
    seasons: Seasons | None = None

    @property
    def count(self) -> int:
        return len(self.positions) + (len(self.seasons.columns) if self.seasons else 0)

    def standardised(self, X: Any, weight: np.ndarray) -> Self:
        if (Z := self(X)) is None:
            return self
        mean, sizes = moments(Z, weight)
        sizes = sizes if self.has_intercept else np.hypot(mean, sizes)
        return dataclasses.replace(
            self, origin=mean * self.has_intercept, factors=reciprocal(sizes)
        )

    def __call__(self, X: Any) -> np.ndarray | None:
        """Z, as the fits take it."""
        if not self.count:
            return None
        Z = dense(X[:, self.positions])
        return np.hstack([Z, self.seasons(X)]) if self.seasons else Z

    def others(self, width: int) -> Any:
        """What selects the penalised columns."""
        return np.delete(np.arange(width), self.positions) if len(self.positions) else slice(None)

    def design(self, X: Any) -> np.ndarray:
        """Columns of about unit size that span all that is not penalised. They may be collinear."""
        ones, Z = np.ones((X.shape[0], int(self.has_intercept))), self(X)
        return ones if Z is None else np.hstack([ones, (Z - self.origin) * self.factors])

    def basis(self, X: Any, weight: np.ndarray) -> np.ndarray:
        """That span, in columns whose weighted mean products are those of the identity, or 0."""
        design = self.design(X)
        if not self.count:
            return design
        _, lengths, axes = linalg.svd(np.sqrt(weight / weight.sum())[:, None] * design, False)
        return design @ (axes.T * reciprocal(lengths * (lengths > 1e-7)))

    def residuals(self, X: Any, y: np.ndarray, weight: np.ndarray) -> Any:
        """What least squares on the covariates leaves of y (m, k). With none, y."""
        if not self.count:
            return y
        basis = self.basis(X, weight)
        return y - basis @ ((weight / weight.sum() * basis.T) @ y)
