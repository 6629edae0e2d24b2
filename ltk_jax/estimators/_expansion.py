"""What the MKL and the continuous estimators share: a model that is a sum over training rows."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ltk_jax.estimators import _left_out, _padding
from ltk_jax.estimators._base import Estimator, widest_precision
from ltk_jax.estimators._memory import Needs
from ltk_jax.estimators._roles import Regressor
from ltk_jax.estimators._training import Posed, Training
from ltk_jax.estimators._validation import SAMPLE_ROWS

RowFunction = Callable[[np.ndarray], Any]
# Importances are measured on between these many rows: as many as this many operations pay for.
_FEWEST_SHUFFLED, _MOST_SHUFFLED, _SHUFFLING_WORK = 16, 256, 2e10
_MOST_COLUMNS, _GROUPS = 1024, 256


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class KernelEstimator(Estimator):
    """f(x) = sum_i c_i K(x, x_i), over the rows whose c is not zero."""

    random_state: Any = None
    unpenalized: Any = None

    _marks_missing: ClassVar[bool] = True

    def learned_kernel(self, X: Any, Z: Any = None) -> np.ndarray:
        """The kernel that the fit chose, between the rows X and Z, (len(X), len(Z)).

        By default Z is X. With precomputed kernels, X is a stack as in `predict` and there is no Z.
        """
        check_is_fitted(self)
        rows = self._read_X(X)[0]
        if rows.ndim == 3:
            if Z is not None:
                raise ValueError("A stack of precomputed kernels holds both sets of rows: drop Z.")
            return rows @ self.weights_
        others = rows if Z is None else self._read_X(Z)[0]
        with widest_precision():
            return _padding.in_batches(self._kernel_to_any(others), rows)

    def _kernel_to_any(self, Z: np.ndarray) -> RowFunction:
        kernel = self._kernel_to(Z[_padding.row_cycle(len(Z))])
        return lambda batch: np.asarray(kernel(batch))[:, : len(Z)]

    @abc.abstractmethod
    def _kernel_to(self, Z: np.ndarray) -> RowFunction:
        """From a batch of rows to their learned kernel with Z, of which there is a round number."""

    def _level(self, X: np.ndarray) -> Any:
        """Z a + b, at the rows X."""
        if (Z := self._covariates_(X)) is None:
            return self.intercept_
        return (Z @ self.covariate_coef_.T).reshape(
            -1, *np.shape(self.intercept_)
        ) + self.intercept_

    def _needs(self, training: Training, n_kernels: int, n_columns: int) -> Needs:
        m, outputs = _padding.round_size(len(training.y)), training.y[0].size
        return Needs(n_kernels, m, outputs, n_columns, self._has_square_loss())

    def _sample_size(self, training: Training, posed: Posed) -> float:
        return SAMPLE_ROWS

    def _seed(self) -> int:
        """None is a fixed seed, so that a fit is always the same."""
        state = self.random_state
        return 0 if state is None else int(check_random_state(state).randint(2**31))

    def _keep_expansion(self, training: Training, result: Any, keep_rows: bool = True) -> Any:
        m = len(training.y)
        # A model with c = 0 keeps one row, so that it predicts like any other.
        used = result.coef[:m].reshape(m, -1).any(axis=1)
        self.support_ = np.flatnonzero(used) if used.any() else np.zeros(1, int)
        self.dual_coef_ = result.coef[:m] if used.all() else result.coef[self.support_]
        if keep_rows:
            self.support_vectors_ = training.X[self.support_]
        if training.X.ndim == 2:
            rows = training.pooled().shuffled(np.zeros(m, int))[:_MOST_SHUFFLED]
            self._typical_rows_ = training.X[rows]
        return dataclasses.replace(result, coef=result.coef[:m], dual_coef=result.dual_coef[:m])

    def _expand(self, kernel_to: Callable[[np.ndarray], RowFunction], X: np.ndarray) -> np.ndarray:
        """A kernel between X and the support vectors, times c, in batches."""
        kernel = kernel_to(self.support_vectors_[_padding.row_cycle(len(self.support_))])
        coef = _padding.with_zero_rows(self.dual_coef_)
        return _padding.in_batches(lambda batch: np.asarray(kernel(batch)) @ coef, X)

    def _importances(self) -> np.ndarray:
        """It takes a prediction for each column, so it waits until it is asked for."""
        if not hasattr(self, "_typical_rows_"):
            raise AttributeError("feature_importances_ needs a fit on a table, by this release.")
        source, d = self._coding_.source, self.n_features_in_
        count = _SHUFFLING_WORK / (d * len(source) * min(len(self.support_), 2048))
        rows = self._typical_rows_[: max(_FEWEST_SHUFFLED, int(count))]
        others, step = np.roll(rows, 1, axis=0), max(1, _MOST_SHUFFLED // len(rows))
        before, changes = self._values_at(rows), np.zeros(d)

        def measure(groups: list[np.ndarray]) -> None:
            for some in (groups[start : start + step] for start in range(0, len(groups), step)):
                shuffled = np.vstack([np.where(np.isin(source, x), others, rows) for x in some])
                after = self._values_at(shuffled).reshape(len(some), *before.shape)
                for group, values in zip(some, after, strict=True):
                    changes[group] = np.sum((values - before) ** 2) / len(group)

        # A very wide table is shuffled in groups, of which the heaviest are split again and again.
        measure(groups := np.array_split(np.arange(d), d if d <= _MOST_COLUMNS else _GROUPS))
        for _ in range(int(np.ceil(np.log2(len(groups[0])) / 2))):
            groups = sorted((x for x in groups if len(x) > 1), key=lambda x: -changes[x].sum())
            heaviest, groups = groups[: _GROUPS // 8], groups[_GROUPS // 8 :]
            measure(
                parts := [
                    x for group in heaviest for x in np.array_split(group, min(4, len(group)))
                ]
            )
            groups += parts
        return np.where(changes > 1e-20 * np.sum((before - self.intercept_) ** 2), changes, 0)

    def _values_at(self, rows: np.ndarray) -> np.ndarray:
        with widest_precision():
            return self._values(rows, None)


class KernelRegressor(KernelEstimator, Regressor):
    """With the square loss, its intervals widen away from the training rows."""

    def _calibrate(self, held_out: Training, scores: np.ndarray) -> None:
        super()._calibrate(held_out, scores)
        if self._has_square_loss() and held_out.X.ndim == 2:
            self._residual_rows_ = held_out.X

    def _spreads(self, X: np.ndarray, task: np.ndarray | None) -> tuple[Any, Any]:
        """The deviations of a Gaussian process with the learned kernel, given the other rows."""
        if not hasattr(self, "_residual_rows_"):
            return super()._spreads(X, task)
        rows, weight = self._residual_rows_, self._residual_weights_
        noise = self.alpha_ / (1 if getattr(self, "squared", True) else 2)
        roots, kernel = np.sqrt(weight / noise), self._kernel_to_any(rows)
        gram = _padding.in_batches(kernel, rows)
        inverse = _left_out.inverse_factor(roots[:, None] * gram * roots)
        level = inverse @ (roots[:, None] * self._covariates_.design(rows, self.fit_intercept))
        covariance = np.linalg.pinv(level.T @ level, 1e-12, hermitian=True)
        pulls = inverse.T @ level
        slack = np.sum(inverse**2, axis=0) - np.sum(pulls @ covariance * pulls, axis=1)
        old = (1 / np.maximum(slack, 1e-12) - 1) / roots**2

        def variances(batch: np.ndarray) -> np.ndarray:
            known = inverse @ (kernel(batch) * roots).T
            prior = np.diagonal(self._kernel_to(batch)(batch))
            open_part = self._covariates_.design(batch, self.fit_intercept) - known.T @ level
            return (
                prior
                - np.sum(known**2, axis=0)
                + np.sum(open_part @ covariance * open_part, axis=1)
            )

        both = _padding.in_batches(variances, X), old
        new, old = (np.sqrt(np.maximum(x, 0) + noise / weight.mean()) for x in both)
        return new, old
