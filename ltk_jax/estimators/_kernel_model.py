"""What the MKL and the continuous estimators share: a model that is a sum over training rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base import padding
from ltk_jax._selection.holdout import random_ranks
from ltk_jax._selection.training import Training
from ltk_jax.estimators._base import Estimator, distinct, widest_precision
from ltk_jax.estimators._kernel_predictor import MOST_SHUFFLED, KernelExpansion, KernelPredictor
from ltk_jax.estimators._memory import Needs
from ltk_jax.estimators._problem import FittedModel


def by_view(views: list[str], owners: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    """Each view's total of the `values` of its kernels, which are (n,), or (k, n) for k targets."""
    np.add.at(totals := np.zeros((len(views), *values.shape[:-1])), owners, values.T)
    return dict(zip(views, totals.tolist() if values.ndim == 1 else totals, strict=True))


def weight_attributes(
    views: list[str], owners: np.ndarray, labels: Sequence[str] | None, weights: np.ndarray
) -> dict[str, Any]:
    """From each kernel's view, label and weight. With no `labels`, each view is one kernel."""
    names = list(views)
    if labels is not None:
        names = distinct(f"{views[v]}: {label}" for v, label in zip(owners, labels, strict=True))
    totals = by_view(views, owners, weights)
    return {"weights_": weights, "weight_names_": names, "view_weights_": totals}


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
        if self.weights_.ndim == 2:
            raise ValueError("With per_target=True each target has its own kernel: see weights_.")
        rows = self._read_X(X).X
        if rows.ndim == 3:
            if Z is not None:
                raise ValueError("A stack of precomputed kernels holds both sets of rows: drop Z.")
            return rows @ self.weights_
        others = rows if Z is None else self._read_X(Z).X
        with widest_precision():
            kernel = self._predictor_.f.to(others[padding.row_cycle(len(others))])
            return padding.in_batches(lambda x: np.asarray(kernel(x))[:, : len(others)], rows)

    def _needs(self, training: Training, n_kernels: int, n_columns: int) -> Needs:
        m, outputs = padding.round_size(len(training.y)), training.y[0].size
        return Needs(n_kernels, m, outputs, n_columns, self._has_square_loss())

    def _seed(self) -> int:
        """None is a fixed seed, so that a fit is always the same."""
        state = self.random_state
        return 0 if state is None else int(check_random_state(state).randint(2**31))

    def _fitted(
        self,
        training: Training,
        result: Any,
        expansion: Callable[[np.ndarray, np.ndarray], KernelExpansion],
        attributes: dict[str, Any],
    ) -> FittedModel:
        """`expansion` takes the positions of the rows that the model uses, and their c."""
        m, outputs, typical = len(training.y), training.y.shape[1:], None
        result = dataclasses.replace(result, coef=result.coef[:m], dual_coef=result.dual_coef[:m])
        # A model with c = 0 keeps one row, so that it predicts like any other.
        used = result.coef.reshape(m, -1).any(axis=1)
        support = np.flatnonzero(used) if used.any() else np.zeros(1, int)
        coef = (result.coef if used.all() else result.coef[support]).reshape(-1, *outputs)
        if training.X.ndim == 2:
            order = np.argsort(random_ranks(training.X, training.y, training.weight))
            typical = training.X[order[: min(MOST_SHUFFLED, np.count_nonzero(training.weight))]]
        level = self._covariates_, result.covariate_coef, result.intercept.reshape(outputs)[()]
        predictor = KernelPredictor(expansion(support, coef), *level, typical)
        if (rows := getattr(predictor.f, "support_vectors", None)) is not None:
            attributes = attributes | {"support_vectors_": rows}
        return FittedModel(
            predictor, result, attributes | {"support_": support, "dual_coef_": coef}
        )
