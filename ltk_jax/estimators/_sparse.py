"""The linear estimators with a structured sparsity penalty."""

import dataclasses
import functools
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import diags_array, issparse

from ltk_jax._base import padding
from ltk_jax._base.columns import dense, moments
from ltk_jax._base.inputs import as_float, is_traced
from ltk_jax._selection import alpha_range
from ltk_jax._selection.held_out import tied
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import AlphaRange, AsRidge, Training
from ltk_jax._sparse import quick
from ltk_jax._sparse.arguments import sparse_arguments
from ltk_jax._sparse.fit import fit_sparse
from ltk_jax._sparse.matrices import as_sparse
from ltk_jax._sparse.path import fits_along
from ltk_jax.constraints import Constraint, Groups, Orthant, OverlappingGroups
from ltk_jax.constraints._base import as_constraint
from ltk_jax.estimators._base import Estimator, distinct
from ltk_jax.estimators._groups import NamedGroups, over_coded
from ltk_jax.estimators._linear_predictors import LinearPredictor
from ltk_jax.estimators._problem import FittedModel, OutputUnits, PendingFit, Prepared, level
from ltk_jax.estimators._roles import Classifier, Regressor

# A fit holds about this many copies of X, and of the products of its shorter side.
_COPIES = 6
# Beyond this many columns in use, holding rows out is quicker than the closed form.
_MOST_FREE_COLUMNS = 2048


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Sparse(Estimator):
    constraint: Any = None
    squared: bool = False
    scale: bool | None = None
    groups: Any = None
    unpenalized: Any = None
    ridge: float = 0.0
    positive: bool = False

    _keeps_sparse: ClassVar[bool] = True
    _default_max_iter: ClassVar[int] = 200
    # By this, scikit-learn's `SelectFromModel` knows to keep every coefficient that is not zero.
    penalty: ClassVar[str] = "l1"

    def _penalised_source(self) -> np.ndarray:
        source = self._coding_.source
        return source[self._covariates_.others(len(source))]

    def _constraint(self) -> Constraint:
        """The set over the penalised coded columns. Those of one column form a group."""
        if hasattr(self, "_groups_"):
            return self._groups_.constraint
        if self.constraint is None:
            return Orthant()
        constraint = as_constraint(self.constraint, np.float64)
        columns, source = np.unique(self._penalised_source(), return_inverse=True)
        constraint._check_size(len(columns))
        if len(source) == len(columns):
            return self.constraint
        if isinstance(constraint, OverlappingGroups):
            return over_coded(constraint.groups, source)
        if isinstance(constraint, Groups):
            return Groups(constraint.labels[source], self.constraint.inner, constraint.norm)
        return Groups(source, self.constraint)

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        (m, d), k, X = training.X.shape, training.y[0].size, training.X
        sides = min(m, d) * (1 if self._has_square_loss() else k)
        entries = 2 * X.nnz + 8 * (m + d) * k if issparse(X) else m * d + sides * min(m, d)
        self._require(8 * _COPIES * entries, f"{m:,} rows of {d:,} columns")
        if self.groups is not None:
            if self.constraint is not None:
                raise ValueError("groups and constraint each give the penalty: drop one of them.")
            given = self._column_names(), self._own_names_, self._penalised_source()
            self._groups_ = NamedGroups.of(self._by_name("groups"), *given)
        # A set that is no cone has bounds in the coefficients' own units.
        is_cone = self._constraint()._is_cone(len(self._penalised_source()))
        self._column_factors_ = self._linear_factors(training, self._is_scaled(is_cone))
        return Prepared(self._pose)

    def _ridge(self) -> Any:
        return self.ridge

    def _pose(self, training: Training) -> PendingFit:
        options, constraint = self._options(), self._constraint()
        (m, d), rows = training.X.shape, padding.row_cycle(len(training.y))
        X, y, kept = training.X[rows], training.y[rows], self._covariates_.others(d)
        Z, factors = self._covariates_(X), self._column_factors_[kept]
        options |= {name: self._flag(name) for name in ("squared", "positive")}
        options |= {"covariates": Z, "ridge": self._ridge()}
        options["penalty_factors"] = None if self.groups is None else self._groups_.factors
        if is_sparse := issparse(X):
            X = X[:, kept] @ diags_array(factors)
        else:
            X = X[:, kept]
            X *= factors
            X = padding.with_zero_columns(X) if isinstance(constraint, Orthant) else X
        table = as_sparse(X) if is_sparse else as_float(X, "X")

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = padding.with_zero_rows(weight)
            return fit_sparse(
                table, y, alpha, constraint, sample_weight=weight, **options | stopping
            )

        def along(alphas: Any, weight: Any, tol: float, needed: int, max_iter: Any) -> Any:
            rest: Any = {"constraint": constraint, "sample_weight": padding.with_zero_rows(weight)}
            given = sparse_arguments(table, y, 1.0, **options | rest)
            is_quick = quick.methods(given, len(alphas))
            return fits_along(given, alphas, tol, max_iter, needed) if is_quick else None

        def scores(result: Any, _: Any) -> Any:
            if is_traced(result):
                return result.predict(table, covariates=Z)
            return X @ np.asarray(result.coef) + level(result, Z)

        def as_ridge(result: Any, alpha: float, weight: np.ndarray) -> AsRidge:
            weights = np.asarray(constraint._spread(result.weights, X.shape[1]))
            if options["positive"]:  # A weight may be positive where its column is held at zero.
                weights = weights * np.reshape(result.coef, (len(weights), -1)).any(axis=1)
            used, intercept = np.flatnonzero(weights), options["fit_intercept"]
            columns, coef = dense(X[:, used]), result.coef[used]
            columns = columns - columns[weight.argmax()] * intercept
            features = np.zeros((padding.power_of_two(len(used)), len(y)))
            features[: len(used)] = (columns * np.sqrt(weights[used])).T
            kernel = features if len(features) < len(y) else features.T @ features
            parts = np.array([columns[:, g] @ coef[g] for g in tied(weights[used]).astype(bool)])
            basis = self._covariates_.basis(training.X, weight)[rows]
            return AsRidge(kernel, alpha / (2 - options["squared"]), basis, parts)

        is_closed = self._has_square_loss() and min(m, d) * y[0].size <= _MOST_FREE_COLUMNS
        is_closed &= self.groups is None and not isinstance(constraint, OverlappingGroups)
        is_closed &= np.all(self.ridge == 0) and (not is_sparse or m <= _MOST_FREE_COLUMNS)
        is_closed &= y.ndim == 1 or not options["positive"]
        steps = 100 if self._has_square_loss() else 300 if is_sparse else min(m, d)
        return PendingFit(
            fit,
            scores,
            functools.partial(self._alphas, training),
            functools.partial(self._fitted, training),
            X.size * y[0].size * steps,
            as_ridge if is_closed else None,
            is_smooth=False,  # It jumps whenever a column enters.
            along=along,
        )

    def _column_variance(self, training: Training) -> float:
        """The mean over the penalised columns, as the fit sees them."""
        sizes = moments(training.X, training.weight)[1] * self._column_factors_
        return np.mean(sizes[self._covariates_.others(len(sizes))] ** 2)

    def _alphas(self, training: Training) -> AlphaRange:
        """From about where the Lasso's coefficients vanish."""
        X, weight, given = training.X, training.weight, (training, self._loss(), self._covariates_)
        kept = self._covariates_.others(X.shape[1])
        if self.squared:
            return alpha_range.for_squared_norm(*given, self._column_variance(training))
        y = alpha_range.unexplained(*given)
        intercept = self._flag("fit_intercept")
        mean = moments(y, weight)[0] * intercept
        slopes = weight[:, None] * (y - mean) * 2 * alpha_range.steepness(*given)
        products = (X if issparse(X) else X - X[weight.argmax()] * intercept).T @ slopes
        sizes = np.linalg.norm(products, axis=1) * self._column_factors_
        top = np.max(sizes[kept]) or 1.0
        return AlphaRange(top / 8, top * 1e-5, top * 20, step=1.7, patience=3, growth=0.5)

    def _fitted(self, training: Training, result: Any, units: OutputUnits) -> FittedModel:
        result = units.of_result(result)
        (m, width), source = training.X.shape, self._penalised_source()
        kept, d = self._covariates_.others(width), len(source)
        coef, weights = (result.coef[:d].T * self._column_factors_[kept]).T, result.weights
        weights = weights[:d] if isinstance(self._constraint(), Orthant) else weights
        changes: Any = {"coef": coef, "weights": weights, "dual_coef": result.dual_coef[:m]}
        whole = np.zeros((width, *coef.shape[1:]))
        if result.covariate_coef is not None:
            whole[self._covariates_.positions] = result.covariate_coef
            changes["_covariate_centre"] = np.zeros(width - d), result.intercept
        whole[kept], names = coef, self._column_names()
        if self.groups is None:
            each = np.array(self._constraint()._spread(weights, d))
            weights = np.bincount(source, each, self.n_features_in_)
        else:
            names = self._groups_.names
        attributes = {"coef_": whole.T, "coef_names_": distinct(self._coding_.names)}
        attributes |= {"weights_": weights, "weight_names_": distinct(names)}
        variances = self._variances(training, whole.reshape(width, -1))
        predictor = LinearPredictor(whole.T, result.intercept[()], variances)
        return FittedModel(
            predictor, dataclasses.replace(result, _centred=None, **changes), attributes
        )

    def _variances(self, training: Training, coef: np.ndarray) -> np.ndarray:
        """That of each column's part of the model's values."""
        used = np.flatnonzero(coef.any(axis=1))
        X, coef, source = training.X[:, used], coef[used], self._coding_.source[used]
        each = np.sum((moments(X, training.weight)[1] * coef.T) ** 2, axis=0)
        variances = np.bincount(source, each, self.n_features_in_).astype(float)
        for j in np.flatnonzero(np.bincount(source) > 1):
            part = X[:, source == j] @ coef[source == j]
            variances[j] = np.sum(moments(part, training.weight)[1] ** 2)
        return variances


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class StructuredSparseClassifier(_Sparse, Classifier):
    """A linear classifier whose coefficients are sparse in a pattern that a set prescribes.

    It minimises the summed loss plus alpha Omega(beta | Lambda), by `fit_sparse`. All classes share
    the weights, and so use the same columns.

    Args:
        loss: "logistic", "hinge", "squared_hinge", "square", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, constraint, squared, scale, groups, unpenalized, ridge, positive: As in
            `StructuredSparseRegressor`, which also lists the fitted attributes.
        fit_intercept, cv, tol, max_iter, memory_budget, progress: Likewise.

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

    It minimises the summed loss plus alpha Omega(beta | Lambda), by `fit_sparse`. X may be a SciPy
    sparse matrix, which stays sparse.

    Args:
        alpha: The penalty's strength, which the functions call gamma. None chooses it, by
            five-fold cross-validation along a path.
        constraint: A set from `ltk_jax.constraints`, with a coordinate for each penalised column.
            None gives the Lasso.
        groups: In place of a constraint, a dict from names to columns, for the Group Lasso. Groups
            may overlap, and each has the factor sqrt(size). Any other column is a group by itself.
        unpenalized: Columns, by name or position, that are always in the model, with no penalty.
        ridge: Adds this times ||beta||^2, which gives the elastic net. It follows `scale`.
        positive: Whether the penalised coefficients must be zero or more.
        squared: Whether the penalty is alpha Omega^2, which needs a cone.
        scale: Whether the penalty is on the coefficients of standardised columns. None means so if
            alpha is being chosen and the set is a cone.
        loss: "square", "poisson", or one of `ltk_jax.losses` such as `Quantile(0.9)`.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        cv: A number of folds or a splitter, for alpha and uncertainty.
        tol, max_iter: As in `fit_sparse`; None takes its default.
        memory_budget, progress: As in `MKLRegressor`.

    Attributes:
        coef_: beta, in the columns' own units: (d,), or (k, d) for several outputs or more than two
            classes. There is one for each one-hot column, and `coef_names_` names them all.
        weights_: Each column's lambda, (d,), or each of `groups`', named by `weight_names_`.
        alpha_: The alpha that was used.
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `SparseResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 4))
    >>> StructuredSparseRegressor().fit(X, X @ [3, -2, 0, 0]).coef_.round().tolist()
    [3.0, -2.0, 0.0, 0.0]
    """
