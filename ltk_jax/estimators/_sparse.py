"""The linear estimators with a structured sparsity penalty."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ltk_jax._sparse.bounds import max_gamma
from ltk_jax._sparse.fit import fit_sparse
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.constraints._base import as_constraint
from ltk_jax.estimators import _padding
from ltk_jax.estimators._base import Classifier, Estimator, Posed, Regressor, Training, distinct

# The default alpha, as a share of the one from which every coefficient is zero.
_DEFAULT_SHARE = 0.02


@dataclasses.dataclass(eq=False, repr=False)
class _Sparse(Estimator):
    alpha: Any = None
    _: dataclasses.KW_ONLY
    constraint: Any = None
    squared: bool = False

    def _constraint(self) -> Constraint:
        return Orthant() if self.constraint is None else self.constraint

    def _padded(self, training: Training) -> tuple[jax.Array, np.ndarray]:
        rows = _padding.row_cycle(len(training.X))
        X = training.X[rows]
        if self.constraint is None:
            X = _padding.with_zero_columns(X)
        return jax.device_put(X), training.y[rows]

    def _alpha(self, training: Training) -> Any:
        if self.alpha is not None:
            return super()._alpha(training)
        if self.squared:
            return 1.0
        (X, y), options = self._padded(training), self._options(training.weight)
        constraint = as_constraint(self._constraint(), X.dtype)
        constraint._check_size(X.shape[1])
        cone = constraint if constraint._is_cone(X.shape[1]) else Orthant()
        shared = {name: options[name] for name in ("loss", "sample_weight", "fit_intercept")}
        return _DEFAULT_SHARE * float(max_gamma(X, y, cone, **shared)) or 1.0

    def _pose(self, training: Training) -> Posed:
        options = self._options(training.weight)
        options["squared"] = self._flag("squared")
        (X, y), constraint = self._padded(training), self._constraint()
        return Posed(
            lambda alpha, init: fit_sparse(X, y, alpha, constraint, init=init, **options),
            lambda result: result.predict(X),
        )

    def _keep(self, training: Training, result: Any) -> Any:
        m, d = training.X.shape
        result = dataclasses.replace(
            result, coef=result.coef[:d], weights=result.weights[:d], dual_coef=result.dual_coef[:m]
        )
        self.coef_ = result.coef.T
        self.weights_ = np.array(self._constraint()._spread(result.weights, d))
        self.weight_names_ = distinct(self._column_names())
        return result

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        return X @ self.coef_.T + self.intercept_


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class StructuredSparseClassifier(_Sparse, Classifier):
    """A linear classifier whose coefficients are sparse in a pattern that a set prescribes.

    It minimises the summed loss plus alpha Omega(beta | Lambda), by `fit_sparse`. All classes share
    the weights, and so use the same columns.

    Args:
        loss: "logistic", "hinge", "squared_hinge", "square", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, constraint, squared, fit_intercept, tol, max_iter: As in `StructuredSparseRegressor`,
            which also lists the fitted attributes.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 3))
    >>> model = StructuredSparseClassifier(alpha=5).fit(X, np.where(X[:, 1] > 0, "up", "down"))
    >>> list(model.named_weights_), model.predict([[0, 2, 0]]).tolist()
    (['x1'], ['up'])
    """

    loss: Any = "logistic"


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class StructuredSparseRegressor(_Sparse, Regressor):
    """A linear regressor whose coefficients are sparse in a pattern that a set prescribes.

    It minimises the summed loss plus alpha Omega(beta | Lambda), by `fit_sparse`. Columns are used
    as they are, so standardise those whose units differ.

    Args:
        alpha: The penalty's strength, which the functions call gamma. None takes a fiftieth of
            `max_gamma` (the Lasso's, for a set that is no cone), or 1 if `squared`.
        constraint: A set from `ltk_jax.constraints`, with a coordinate for each column. None gives
            the Lasso.
        squared: Whether the penalty is alpha Omega^2, which needs a cone.
        loss: "square", or one of `ltk_jax.losses` such as `Huber(1.0)`.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        tol, max_iter: As in `fit_sparse`; None takes its default.

    Attributes:
        coef_: beta: (d,), or (k, d) for several outputs or more than two classes.
        weights_: Each column's lambda, (d,), named by `weight_names_`.
        alpha_: The alpha that was used.
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `SparseResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 4))
    >>> StructuredSparseRegressor().fit(X, X @ [3, -2, 0, 0]).coef_.round().tolist()
    [3.0, -2.0, 0.0, 0.0]
    """
