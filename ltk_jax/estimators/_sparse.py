"""The linear estimators with a structured sparsity penalty."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from ltk_jax._base.inputs import is_traced
from ltk_jax._sparse.fit import fit_sparse
from ltk_jax.constraints import Constraint, Groups, Orthant
from ltk_jax.constraints._base import as_constraint
from ltk_jax.estimators import _coding, _left_out, _padding
from ltk_jax.estimators._alpha import AlphaRange
from ltk_jax.estimators._base import Estimator, distinct
from ltk_jax.estimators._roles import Classifier, Regressor
from ltk_jax.estimators._training import Posed, Training

# A fit holds about this many copies of X, and of the products of its shorter side.
_COPIES = 6
# Beyond this many columns in use, holding rows out is quicker than the closed form.
_MOST_FREE_COLUMNS = 2048


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Sparse(Estimator):
    constraint: Any = None
    squared: bool = False
    scale: bool | None = None

    _default_max_iter: ClassVar[int] = 200
    # The closed form jumps whenever a column enters, and its least value would be such a jump.
    _validates_in_closed_form: ClassVar[bool] = False
    # By this, scikit-learn's `SelectFromModel` knows to keep every coefficient that is not zero.
    penalty: ClassVar[str] = "l1"

    def _constraint(self) -> Constraint:
        """The set over the coded columns, in which those of a column of words form a group."""
        if self.constraint is None:
            return Orthant()
        constraint, source = as_constraint(self.constraint, np.float64), self._coding_.source
        constraint._check_size(self.n_features_in_)
        if len(source) == self.n_features_in_:
            return self.constraint
        if isinstance(constraint, Groups):
            return Groups(constraint.labels[source], self.constraint.inner, constraint.norm)
        return Groups(source, self.constraint)

    def _prepare(self, training: Training) -> None:
        (m, d), k = training.X.shape, training.y[0].size
        sides = min(m, d) * (1 if self._has_square_loss() else k)
        self._require(8 * _COPIES * (m * d + sides * min(m, d)), f"{m:,} rows of {d:,} columns")
        # A set that is no cone has bounds in the coefficients' own units.
        is_scaled = self._is_scaled(self.scale, self._constraint()._is_cone(d))
        self._column_factors_ = self._linear_factors(training, is_scaled)

    def _pose(self, training: Training) -> Posed:
        options, constraint = self._options(), self._constraint()
        options["squared"] = self._flag("squared")
        (m, d), rows = training.X.shape, _padding.row_cycle(len(training.X))
        X, y = training.X[rows], training.y[rows]
        X *= self._column_factors_
        X = _padding.with_zero_columns(X) if self.constraint is None else X
        table = jax.device_put(X)

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = _padding.with_zero_rows(weight)
            return fit_sparse(
                table, y, alpha, constraint, sample_weight=weight, **options | stopping
            )

        def scores(result: Any) -> Any:
            if is_traced(result):
                return result.predict(table)
            return X @ np.asarray(result.coef) + np.asarray(result.intercept)

        def left_out(result: Any, alpha: float, weight: np.ndarray) -> np.ndarray:
            weights = np.asarray(constraint._spread(result.weights, X.shape[1]))
            used, shift = np.flatnonzero(weights), X[weight.argmax()] * options["fit_intercept"]
            columns, coef = X[:m, used] - shift[used], result.coef[used]
            features = (columns * np.sqrt(weights[used])).T.copy()
            ridge = _left_out.feature_ridge(features, weight, alpha / (2 - options["squared"]))
            groups = _left_out.tied(weights[used]).astype(bool)
            parts = np.reshape([columns[:, g] @ coef[g] for g in groups], (-1, *y[:m].shape))
            level = result.intercept + shift @ result.coef
            return _left_out.left_out(ridge, y[:m], parts, level, weight, options["fit_intercept"])

        is_closed = self._has_square_loss() and min(m, d) * y[0].size <= _MOST_FREE_COLUMNS
        variance = np.sum(
            (_coding.moments(training.X, training.weight)[1] * self._column_factors_) ** 2
        )
        work = m * d * y[0].size * (100 if self._has_square_loss() else min(m, d))
        return Posed(
            fit, scores, left_out=left_out if is_closed else None, size=variance / d, work=work
        )

    def _alpha_range(self, training: Training, posed: Posed) -> AlphaRange:
        """From about where the Lasso's coefficients vanish."""
        if self.squared:
            return super()._alpha_range(training, posed)
        X, y, weight, _ = training
        y, intercept = y.reshape(len(y), -1), self._flag("fit_intercept")
        mean = _coding.moments(y, weight)[0] * intercept
        slopes = weight[:, None] * (y - mean) * 2 * self._steepness(training)
        products = (X - X[weight.argmax()] * intercept).T @ slopes
        top = np.max(np.linalg.norm(products, axis=1) * self._column_factors_) or 1.0
        return AlphaRange(top / 8, top * 1e-5, top * 20, step=1.7, patience=3, growth=0.5)

    def _keep(self, training: Training, result: Any) -> Any:
        (m, d), factors, source = training.X.shape, self._column_factors_, self._coding_.source
        coef, weights = (result.coef[:d].T * factors).T, result.weights[:d]
        plain = {"_centred": None} if hasattr(result, "_centred") else {}
        result = dataclasses.replace(
            result, coef=coef, weights=weights, dual_coef=result.dual_coef[:m], **plain
        )
        self.coef_, self.coef_names_ = coef.T, distinct(self._coding_.names)
        weights = np.array(self._constraint()._spread(weights, d))
        self.weights_ = np.bincount(source, weights, self.n_features_in_)
        self.weight_names_ = distinct(self._column_names())
        self._importances_ = np.zeros(self.n_features_in_)
        for j in np.unique(source[weights > 0]):
            part = training.X[:, source == j] @ coef.reshape(d, -1)[source == j]
            self._importances_[j] = np.sum(_coding.moments(part, training.weight)[1] ** 2)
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
        alpha, constraint, squared, scale, fit_intercept, tol, max_iter, memory_budget, progress: As
            in `StructuredSparseRegressor`, which also lists the fitted attributes.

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

    It minimises the summed loss plus alpha Omega(beta | Lambda), by `fit_sparse`.

    Args:
        alpha: The penalty's strength, which the functions call gamma. None chooses it, by
            five-fold cross-validation along a path.
        constraint: A set from `ltk_jax.constraints`, with a coordinate for each column. None gives
            the Lasso.
        squared: Whether the penalty is alpha Omega^2, which needs a cone.
        scale: Whether the penalty is on the coefficients of standardised columns. None means so if
            alpha is being chosen and the set is a cone.
        loss: "square", or one of `ltk_jax.losses` such as `Huber(1.0)`.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        tol, max_iter: As in `fit_sparse`; None takes its default.
        memory_budget, progress: As in `MKLRegressor`.

    Attributes:
        coef_: beta, in the columns' own units: (d,), or (k, d) for several outputs or more than two
            classes. A column of words has one for each word, and `coef_names_` names them all.
        weights_: Each column's lambda, (d,), named by `weight_names_`.
        alpha_: The alpha that was used.
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `SparseResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 4))
    >>> StructuredSparseRegressor().fit(X, X @ [3, -2, 0, 0]).coef_.round().tolist()
    [3.0, -2.0, 0.0, 0.0]
    """
