"""The columns of a table that are not penalised."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy import linalg

from ltk_jax._base.columns import dense, moments, reciprocal


@dataclasses.dataclass(frozen=True)
class CovariateColumns:
    """Their `positions` among the coded columns, (q,), and what standardises them."""

    positions: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    origin: Any = 0.0
    factors: Any = 1.0
    has_intercept: bool = True

    @classmethod
    def of(cls, positions: np.ndarray, X: Any, weight: np.ndarray, fit_intercept: bool) -> Self:
        if not len(positions):
            return cls(has_intercept=fit_intercept)
        mean, sizes = moments(dense(X[:, positions]), weight)
        sizes = sizes if fit_intercept else np.hypot(mean, sizes)
        return cls(positions, mean * fit_intercept, reciprocal(sizes), fit_intercept)

    def __call__(self, X: Any) -> np.ndarray | None:
        """Z, as the fits take it."""
        return dense(X[:, self.positions]) if len(self.positions) else None

    def others(self, width: int) -> Any:
        """What selects the penalised columns."""
        return np.delete(np.arange(width), self.positions) if len(self.positions) else slice(None)

    def design(self, X: Any) -> np.ndarray:
        """Columns of about unit size that span all that is not penalised. They may be collinear."""
        ones, Z = np.ones((X.shape[0], int(self.has_intercept))), self(X)
        return ones if Z is None else np.hstack([ones, (Z - self.origin) * self.factors])

    def basis(self, X: Any, weight: np.ndarray) -> np.ndarray:
        """That span, in columns whose weighted mean products are those of the identity."""
        design = self.design(X)
        if not len(self.positions):
            return design
        _, lengths, axes = linalg.svd(np.sqrt(weight / weight.sum())[:, None] * design, False)
        return design @ (axes[lengths > 1e-7].T / lengths[lengths > 1e-7])

    def residuals(self, X: Any, y: np.ndarray, weight: np.ndarray) -> Any:
        """What least squares on the covariates leaves of y (m, k). With none, y."""
        if not len(self.positions):
            return y
        basis = self.basis(X, weight)
        return y - basis @ ((weight / weight.sum() * basis.T) @ y)
