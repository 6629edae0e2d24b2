"""A model's variance at a row, over the noise's: small among the training rows, large far away."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.columns import dense, moments, reciprocal
from ltk_jax._base.compiling import compiled
from ltk_jax._base.pytrees import FieldsOnly
from ltk_jax._ridge.forms import Cholesky
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.held_out import by_leverages, jitter
from ltk_jax._selection.holdout import Holdout, effective_count
from ltk_jax._selection.training import AsRidge


@dataclasses.dataclass(frozen=True)
class LinearVariance:
    """A linear model's leverage, as if its `columns` were uncorrelated."""

    columns: np.ndarray
    mean: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, X: Any, weight: np.ndarray, columns: np.ndarray) -> Self:
        mean, deviations = moments(X[:, columns], weight)
        count = max(effective_count(weight), len(columns))
        return cls(columns, mean, reciprocal(deviations) ** 2 / count)

    def __call__(self, X: Any) -> np.ndarray:
        X = X[:, self.columns]
        if isinstance(X, np.ndarray):
            return (X - self.mean) ** 2 @ self.factors
        shift = self.mean * self.factors
        return np.maximum(X.power(2) @ self.factors - 2 * X @ shift + self.mean @ shift, 0)

    def covariance(self, X: Any) -> np.ndarray:
        centred = dense(X[:, self.columns]) - self.mean
        return centred * self.factors @ centred.T


@compiled()
def _factored(gram: Any, weight: Any, gamma: Any, basis: Any) -> Ridge:
    return Ridge.of(gram, weight, gamma, basis, jitter(gram.dtype))


_covariance: Any = compiled()(Ridge.covariance)


@dataclasses.dataclass(frozen=True)
class ProcessVariance(FieldsOnly):
    """That of a Gaussian process with a learned `kernel`, given a sample of the training rows.

    `kernel.to(Z)` gives a function from a batch of rows to their kernel with Z, and
    `kernel.diagonal` that of each with itself. `design` gives the rows' unpenalised columns.
    """

    rows: np.ndarray
    weight: np.ndarray
    gamma: float

    def _system(self, kernel: Any, design: Callable[[Any], Any]) -> AsRidge:
        rows = self.rows[padding.row_cycle(len(self.rows))]
        gram = padding.in_batches(kernel.to(rows), rows)
        return AsRidge(gram, float(self.gamma), design(rows), np.zeros((0, 0)))

    def held_out(self, kernel: Any, design: Any, holdout: Holdout) -> np.ndarray:
        """At its own rows, each left out as `holdout` says."""
        gram, gamma, basis, _ = system = self._system(kernel, design)
        found = np.array(by_leverages(system, holdout, np.zeros(len(self.rows)))[1])
        for fold in holdout.cv if holdout.has_own_folds else ():
            ridge = _factored(gram, padding.with_zero_rows(self.weight * fold.fitted), gamma, basis)
            every = _covariance(ridge, gram, gram.diagonal(), basis)
            found[fold.rows] = np.asarray(every)[fold.rows]
        return self.relative(found)

    def relative(self, variance: np.ndarray) -> np.ndarray:
        """From a variance over s^2 to one over a typical row's noise."""
        return np.maximum(variance, 0) * self.weight.mean()

    def prior(self, kernel: Any) -> float:
        """That at a typical row, were there no training rows near it."""
        diagonal = np.asarray(kernel.diagonal(padding.one_batch(self.rows)))
        return float(self.relative(diagonal.mean() / self.gamma))

    def _factor(self, kernel: Any, design: Any) -> tuple[Ridge, Any]:
        """The system, which is kept; and what gives a batch's kernel with its rows."""
        if "_ridge" not in vars(self):
            gram, gamma, basis, _ = self._system(kernel, design)
            weight = padding.with_zero_rows(self.weight)
            vars(self)["_ridge"] = _factored(gram, weight, gamma, basis)
        return vars(self)["_ridge"], kernel.to(self.rows[padding.row_cycle(len(self.rows))])

    def __call__(self, kernel: Any, design: Any, X: np.ndarray) -> np.ndarray:
        ridge, cross = self._factor(kernel, design)

        def of_batch(rows: np.ndarray) -> Any:
            return _covariance(ridge, cross(rows), kernel.diagonal(rows), design(rows))

        return self.relative(padding.in_batches(of_batch, X))

    def covariance(self, kernel: Any, design: Any, X: np.ndarray) -> np.ndarray:
        (ridge, cross), rows = self._factor(kernel, design), X[padding.row_cycle(len(X))]
        grams = (padding.in_batches(x, rows) for x in (cross, kernel.to(rows)))
        found = np.asarray(_covariance(ridge, *grams, design(rows)))[: len(X), : len(X)]
        return (found + found.T) / 2 * self.weight.mean()


@compiled()
def _inverse(matrix: Any) -> Any:
    return Cholesky.of(matrix).inverse()


@dataclasses.dataclass(frozen=True)
class StackSample:
    """The learned kernel of a precomputed stack, for a `ProcessVariance` on some training rows.

    A row is its values with those rows, and then with itself. A new row's stack lacks that last
    one, so it is taken cautiously. A kernel with a constant diagonal has that constant. The others
    have what the sample explains of the row, plus the most that it left of any of its own.

    Attributes:
        positions, weights: Those of the sample's rows, and of the kernels.
        constant, varying: The sum of the constant diagonals, and the other kernels' weights.
        inverse, unexplained, least: For their sum: its inverse, that most, and its least diagonal.
    """

    positions: np.ndarray
    weights: np.ndarray
    constant: float
    varying: np.ndarray
    inverse: np.ndarray
    unexplained: float
    least: float

    @classmethod
    def of(cls, stack: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> tuple[Self, Any]:
        """With the sample's own rows."""
        block, diagonals = np.ix_(positions, positions), stack.diagonal()[:, positions]
        is_constant = np.ptp(diagonals, axis=1) <= 1e-5 * diagonals.max(axis=1)
        varying, inverse, unexplained = weights * ~is_constant, np.zeros((0, 0)), 0.0
        if varying.any():
            ridge = 1e-7 * np.trace(gram := (stack @ varying)[block])
            inverse = np.array(_inverse(gram + ridge * np.eye(len(gram))))
            unexplained = max(0, 1 / inverse.diagonal().min() - ridge)
        constant, least = (weights - varying) @ diagonals.max(axis=1), (varying @ diagonals).min()
        found = cls(positions, weights, constant, varying, inverse, unexplained, least)
        return found, np.column_stack([(stack @ weights)[block], weights @ diagonals])

    def read(self, stack: np.ndarray) -> np.ndarray:
        prior = np.full(len(stack), self.constant)
        if self.varying.any():
            cross = (stack @ self.varying)[:, self.positions]
            explained = np.sum(cross @ self.inverse * cross, axis=1)
            prior += np.maximum(explained + self.unexplained, self.least)
        return np.column_stack([(stack @ self.weights)[:, self.positions], prior])

    def to(self, Z: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return lambda X: X[:, padding.row_cycle(len(self.positions))]

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return X[:, -1]
