"""What the MKL and the continuous estimators share: a model that is a sum over training rows."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.compiling import compiled
from ltk_jax.estimators import _padding
from ltk_jax.estimators._base import Estimator, Training, widest_precision
from ltk_jax.estimators._memory import Needs
from ltk_jax.losses import Square

GramFunction = Callable[[np.ndarray, np.ndarray], Any]


@compiled()
def _product(gram: Any, coef: Any) -> jax.Array:
    return gram @ coef


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class KernelEstimator(Estimator):
    """f(x) = sum_i c_i K(x, x_i), over the rows whose c is not zero."""

    memory_budget: Any = None
    random_state: Any = None

    def learned_kernel(self, X: Any, Z: Any = None) -> np.ndarray:
        """The kernel that the fit chose, between the rows X and Z, (len(X), len(Z)).

        By default Z is X. With precomputed kernels, X is a stack as in `predict` and there is no Z.
        """
        check_is_fitted(self)
        rows = self._read_X(X, reset=False)[0]
        if rows.ndim == 3:
            if Z is not None:
                raise ValueError("A stack of precomputed kernels holds both sets of rows: drop Z.")
            return rows @ self.weights_
        others = rows if Z is None else self._read_X(Z, reset=False)[0]
        padded = others[_padding.row_cycle(len(others))]
        with widest_precision():
            gram = _padding.in_batches(lambda batch: self._gram(batch, padded), rows)
        return gram[:, : len(others)]

    @abc.abstractmethod
    def _gram(self, X: np.ndarray, Z: np.ndarray) -> Any:
        """The learned kernel, for round numbers of rows."""

    def _needs(self, training: Training, n_kernels: int, n_columns: int) -> Needs:
        m, outputs = _padding.round_size(len(training.y)), training.y[0].size
        return Needs(n_kernels, m, outputs, n_columns, isinstance(self._loss(), Square))

    def _seed(self) -> int:
        """None is a fixed seed, so that a fit is always the same."""
        state = self.random_state
        return 0 if state is None else int(check_random_state(state).randint(2**31))

    def _keep_expansion(self, training: Training, result: Any, keep_rows: bool = True) -> Any:
        m = len(training.y)
        # A model with c = 0 keeps one row, so that it predicts like any other.
        used = result.coef[:m].reshape(m, -1).any(axis=1)
        self.support_ = np.flatnonzero(used) if used.any() else np.zeros(1, int)
        self.dual_coef_ = result.coef[self.support_]
        if keep_rows:
            self.support_vectors_ = training.X[self.support_]
        return dataclasses.replace(result, coef=result.coef[:m], dual_coef=result.dual_coef[:m])

    def _expand(self, gram: GramFunction, X: np.ndarray) -> np.ndarray:
        """gram(X, the support vectors) c, in batches."""
        support = self.support_vectors_[_padding.row_cycle(len(self.support_))]
        coef = _padding.with_zero_rows(self.dual_coef_)
        return _padding.in_batches(lambda batch: _product(gram(batch, support), coef), X)
