"""The estimators that choose among kernels on the views of a table."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from ltk_jax._arguments import as_kernels
from ltk_jax._core.operator import KernelOperator
from ltk_jax._jax import compiled
from ltk_jax._mkl import fit_mkl, fit_structured_mkl
from ltk_jax.constraints import Orthant
from ltk_jax.estimators import _padding
from ltk_jax.estimators._base import (
    Classifier,
    Posed,
    Regressor,
    Training,
    distinct,
    on_host,
    widest_precision,
)
from ltk_jax.estimators._expansion import KernelEstimator
from ltk_jax.estimators._views import (
    ScaledKernels,
    ScaledViews,
    one_by_one,
    unit_variance_factors,
    weighted_gram,
)
from ltk_jax.kernels import Bank, Gaussian, Linear, make_bank
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._rows import resolve_views


def _default_kernels(n_columns: int) -> tuple[Kind, ...]:
    """With fewer columns a row has nearer neighbours, so narrower kernels are of use."""
    rates = np.geomspace(1 / 16, max(1, 16 / n_columns), 5)
    return Linear(), Gaussian([float(f"{rate:.2g}") for rate in rates])


@compiled()
def _training_values(
    kernels: KernelOperator, weights: jax.Array, coef: jax.Array, intercept: jax.Array
) -> jax.Array:
    images = kernels.apply(coef.reshape(len(coef), -1))
    return jnp.tensordot(weights, images, 1).reshape(coef.shape) + intercept


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _MKL(KernelEstimator):
    kernels: Any = None
    views: Any = "all"
    scale: bool = True
    p: float | None = 1.0
    constraint: Any = None
    squared: bool = True

    def predict_per_view(self, X: Any) -> dict[str, np.ndarray]:
        """Each view's part of f, by name. With `intercept_` the parts sum to f + b.

        That is `decision_function` for a classifier and `predict` for a regressor. Each
        precomputed kernel counts as a view.
        """
        check_is_fitted(self)
        rows = self._read_X(X, reset=False)[0]
        with widest_precision():
            parts = self._parts(rows)
        shape = (len(rows), *self.dual_coef_.shape[1:])
        return {
            name: parts[view] if view in parts else np.zeros(shape)
            for view, name in enumerate(self.view_names_)
        }

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.kernels, str) and self.kernels == "precomputed"

    def _read_X(self, X: Any, reset: bool) -> tuple[np.ndarray, None]:
        if not self._is_precomputed:
            return super()._read_X(X, reset)[0], None
        stack = check_array(X, dtype=np.float64, allow_nd=True, input_name="X", estimator=self)
        if reset and stack.ndim == 3 and stack.shape[0] == stack.shape[1] and stack.size:
            self.n_features_in_ = len(stack)
        elif reset or stack.shape[1:] != (self.n_features_in_, len(self.weights_)):
            wanted = "m, m, n" if reset else f"m_test, {self.n_features_in_}, {len(self.weights_)}"
            raise ValueError(
                f'With kernels="precomputed", X must have shape ({wanted}), not {stack.shape}: '
                "rows, then training rows, then kernels. For a stack with the kernels first, use "
                "np.moveaxis(grams, 0, -1); for a single kernel, gram[:, :, None]."
            )
        return stack, None

    def _kinds(self) -> tuple[Kind, ...]:
        kernels = _default_kernels(self.n_features_in_) if self.kernels is None else self.kernels
        kinds = tuple(kernels) if isinstance(kernels, Sequence) else (kernels,)
        if not kinds or not all(isinstance(kind, Kind) for kind in kinds):
            raise ValueError(
                'kernels must be None, "precomputed", or a list from ltk_jax.kernels such as '
                f"[Gaussian([0.1, 1]), Linear()], not {self.kernels!r}."
            )
        return kinds

    def _bank(self, training: Training) -> Bank:
        """The kernels on each view of the training rows, which are padded by `row_cycle`."""
        X, labels = training.X, getattr(self, "feature_names_in_", None)
        names, columns = resolve_views(
            self.views, X.shape[1], None if labels is None else tuple(labels)
        )
        self.view_names_ = distinct(names)
        self._views_ = ScaledViews.of(
            self.view_names_, columns, X, training.weight, self._flag("scale")
        )
        table, views = self._views_.side_by_side(X[_padding.row_cycle(len(X))])
        return make_bank(jax.device_put(table), self._kinds(), views=views)

    def _operator(self, bank: Bank) -> KernelOperator:
        """The `grams` of the fit."""
        return as_kernels(bank.grams())

    def _kernels(self, training: Training) -> KernelOperator:
        if not self._is_precomputed:
            kernels = self._operator(self._bank(training))
            self._factors_: Any = np.ones(kernels.shape[0], kernels.dtype)
            if self.scale:
                weight = _padding.with_zero_rows(training.weight)
                self._factors_ = unit_variance_factors(kernels, weight)
            return ScaledKernels(kernels, self._factors_)
        if not (isinstance(self.views, str) and self.views == "all"):
            raise ValueError('views selects columns, and kernels="precomputed" has none: drop it.')
        self.view_names_ = [f"kernel {j}" for j in range(training.X.shape[2])]
        rows = _padding.row_cycle(len(training.X))
        stack = np.moveaxis(training.X, -1, 0).take(rows, axis=1).take(rows, axis=2)
        return as_kernels(jax.device_put(stack), "X")

    def _pose(self, training: Training) -> Posed:
        options = self._options(training.weight)
        fit: Any = functools.partial(fit_mkl, p=self.p, constraint=self.constraint)
        if not self._flag("squared"):
            if self.p != 1:
                raise ValueError("squared=False has no ball for p to shape: leave p at 1.")
            constraint = Orthant() if self.constraint is None else self.constraint
            fit = functools.partial(fit_structured_mkl, constraint=constraint)
        kernels, y = self._kernels(training), training.y[_padding.row_cycle(len(training.y))]
        return Posed(
            lambda alpha, init: fit(kernels, y, alpha, init=init, **options),
            lambda result: _training_values(
                kernels, self._weight_of_each(result), result.coef, result.intercept
            ),
        )

    def _weight_of_each(self, result: Any) -> Any:
        """A weight for each kernel, even where groups share them."""
        if self.constraint is None:
            return result.weights
        return self.constraint._spread(result.weights, len(result.norms))

    def _keep(self, training: Training, result: Any) -> Any:
        self.weights_, self.norms_ = np.array(self._weight_of_each(result)), result.norms
        by_view = self.weights_.reshape(len(self.view_names_), -1).sum(axis=1)
        self.view_weights_ = dict(zip(self.view_names_, by_view.tolist(), strict=True))
        if self._is_precomputed:
            self.weight_names_ = list(self.view_names_)
        else:
            self._kinds_, self._factors_ = on_host((one_by_one(self._kinds()), self._factors_))
            labels = [label for kind in self._kinds_ for label in kind._labels()]
            self.weight_names_ = distinct(
                f"{view}: {label}" for view in self.view_names_ for label in labels
            )
        return self._keep_expansion(training, result)

    def _used_views(self) -> list[int]:
        return np.flatnonzero(list(self.view_weights_.values())).tolist()

    def _view_gram(self, view: int, X: np.ndarray, Z: np.ndarray) -> jax.Array:
        weights = (self.weights_ * self._factors_).reshape(len(self.view_names_), -1)[view]
        read = self._views_.read
        return weighted_gram(self._kinds_, weights, read(X, view), read(Z, view))

    def _gram(self, X: np.ndarray, Z: np.ndarray) -> np.ndarray:
        grams = (np.asarray(self._view_gram(view, X, Z)) for view in self._used_views())
        return sum(grams, np.zeros((len(X), len(Z))))

    def _parts(self, X: np.ndarray) -> dict[int, np.ndarray]:
        """The part of f that each view in use gives. All prediction goes through here."""
        if X.ndim == 3:
            return {
                j: self.weights_[j] * (X[:, self.support_, j] @ self.dual_coef_)
                for j in self._used_views()
            }
        return {
            view: self._expand(functools.partial(self._view_gram, view), X)
            for view in self._used_views()
        }

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        constant = np.zeros((len(X), *self.dual_coef_.shape[1:])) + self.intercept_
        return sum(self._parts(X).values(), constant)

    def _tunable(self, training: Training) -> dict[str, Any]:
        tunable = super()._tunable(training)
        if not self._is_precomputed:
            tunable["kernels"] = [kind._cast(np.float64) for kind in self._kinds()]
        return tunable

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.three_d_array = self._is_precomputed
        return tags


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLClassifier(Classifier, _MKL):
    """A classifier that learns which kernels, on which views of a table, to combine.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over the weights of the
    kernels, by `fit_mkl`. All classes share the weights.

    Args:
        loss: "square", "squared_hinge", "hinge", "logistic", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, kernels, views, scale, p, constraint, squared, fit_intercept, tol, max_iter: As in
            `MKLRegressor`, which also lists the fitted attributes.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> model = MKLClassifier(views="columns").fit(X, y.map({0: "setosa", 1: "other", 2: "other"}))
    >>> model.predict(X[:1]).tolist(), max(model.view_weights_, key=model.view_weights_.get)
    (['setosa'], 'petal length (cm)')
    """


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLRegressor(Regressor, _MKL):
    """A regressor that learns which kernels, on which views of a table, to combine.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over the weights of the
    kernels, by `fit_mkl`. Several outputs share the weights.

    Args:
        alpha: The penalty's strength, which the functions call gamma.
        kernels: The kernels to put on each view, as in `make_bank`; by default a linear one and
            five Gaussians. With "precomputed", X is a stack (m, m, n) to fit and (m_test, m, n) to
            predict, and is used as it is.
        views: "all", "columns", "all+columns", a list of views, or a dict of them by name. A view
            is a list of column names or positions.
        scale: Whether to centre each view and give it a total variance of 1, and then give each
            kernel a variance of 1 in feature space. Columns within a view keep their proportions.
        p: The norm that bounds the weights. At 1 few kernels are kept; at `inf`, all.
        constraint: A set from `ltk_jax.constraints`, with a coordinate for each kernel.
        squared: False gives the penalty of `fit_structured_mkl`, which can drop every kernel.
        loss: "square", or one of `ltk_jax.losses` such as `Huber(1.0)`.
        fit_intercept: Whether to fit an intercept, which is not penalised.
        tol, max_iter: As in `fit_mkl`; None takes its default.

    Attributes:
        weights_: The weight of each kernel, (n,), named by `weight_names_`.
        view_weights_: The total weight of each view, by name.
        norms_: The norm of each kernel's part of f, (n,).
        support_: The training rows that the model uses; `dual_coef_` holds their coefficients.
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `MKLResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 3))
    >>> model = MKLRegressor(views={"signal": [0], "noise": [1, 2]}).fit(X, np.sin(2 * X[:, 0]))
    >>> model.view_weights_, model.status_.name
    ({'signal': 1.0, 'noise': 0.0}, 'CONVERGED')
    """
