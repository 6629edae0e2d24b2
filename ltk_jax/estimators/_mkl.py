"""The estimators that choose among kernels on the views of a table."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.compiling import compiled
from ltk_jax._mkl.arguments import as_kernels
from ltk_jax._mkl.fit import fit_mkl, fit_structured_mkl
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
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.estimators._views import (
    ScaledViews,
    count_kernels,
    one_by_one,
    times,
    unit_variance_factors,
    weighted_gram,
)
from ltk_jax.kernels import Gaussian, Linear, make_bank
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._rows import Views, resolve_views
from ltk_jax.operators import FeatureMap, LowRankKernels, make_feature_map, tiled
from ltk_jax.operators._protocol import KernelOperator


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
    n_components: int | None = None
    approximation: str = "nystroem"

    _linear_coef_: np.ndarray = dataclasses.field(init=False)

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

    def _stack(self, training: Training) -> KernelOperator:
        """The operator for precomputed kernels."""
        if self.n_components is not None or not (
            isinstance(self.views, str) and self.views == "all"
        ):
            raise ValueError(
                "views and n_components need columns, and precomputed kernels have none: drop them."
            )
        n, rows = training.X.shape[2], _padding.row_cycle(len(training.X))
        needs = self._needs(training, n, 0)
        needs.require(needs.exact(2 * n), budget_in_bytes(self.memory_budget))
        self.view_names_, self.storage_ = [f"kernel {j}" for j in range(n)], "stored"
        stack = np.empty((n, len(rows), len(rows)))
        for j, gram in enumerate(stack):
            gram[:] = training.X[:, :, j][np.ix_(rows, rows)]
        return as_kernels(jax.device_put(stack), "X")

    def _storage(self, training: Training, columns: Views) -> str:
        """How to hold the kernels within the budget. Nothing large has been allocated yet."""
        n, rank = len(columns) * count_kernels(self._kinds()), self.n_components
        needs = self._needs(training, n, sum(map(len, columns)))
        budget = budget_in_bytes(self.memory_budget)
        fitting = needs.rank_within(budget)
        cure = f"With n_components={fitting}, approximate kernels would fit. " if fitting else ""
        if rank is None:
            needs.require(needs.exact(0), budget, cure)
            return "stored" if needs.exact(2 * n) <= budget else "tiled"
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or int(rank) < 1:
            raise ValueError(f"n_components must be None or a positive integer, not {rank!r}.")
        if self.approximation not in ("nystroem", "fourier"):
            raise ValueError(
                f'approximation must be "nystroem" or "fourier", not {self.approximation!r}.'
            )
        rank = int(rank) if self.approximation == "fourier" else min(int(rank), needs.m)
        needs.require(needs.low_rank(rank), budget, cure)
        return "low-rank"

    def _operator(self, training: Training) -> KernelOperator:
        """The `grams` of the fit: the kernels on each view of the rows, padded by `row_cycle`."""
        X, weight, labels = training.X, training.weight, getattr(self, "feature_names_in_", None)
        names, columns = resolve_views(
            self.views, X.shape[1], None if labels is None else tuple(labels)
        )
        self.view_names_, self.storage_ = distinct(names), self._storage(training, columns)
        self._views_ = ScaledViews.of(self.view_names_, columns, X, weight, self._flag("scale"))
        table, views = self._views_.side_by_side(X[_padding.row_cycle(len(X))])

        kernels: Any
        if self.storage_ == "low-rank":
            self._feature_map_ = self._feature_map(table, views, weight)
            kernels = self._feature_map_.kernels(table)
        else:
            bank = make_bank(jax.device_put(table), self._kinds(), views=views)
            kernels = as_kernels(bank.grams()) if self.storage_ == "stored" else tiled(bank)
        self._factors_: Any = np.ones(kernels.shape[0], kernels.dtype)
        if self.scale:
            self._factors_ = unit_variance_factors(kernels, _padding.with_zero_rows(weight))
        return times(kernels, self._factors_)

    def _feature_map(self, table: np.ndarray, views: Any, weight: np.ndarray) -> FeatureMap:
        """Its landmarks are rows of some weight: neither padding nor held out."""
        seed, rank = self._seed(), self.n_components or 0
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(weight))[:rank]
        options = {"method": self.approximation, "key": jax.random.key(seed), "views": views}
        return make_feature_map(jax.device_put(table[rows]), self._kinds(), rank, **options)

    def _pose(self, training: Training) -> Posed:
        options = self._options(training.weight)
        fit: Any = functools.partial(fit_mkl, p=self.p, constraint=self.constraint)
        if not self._flag("squared"):
            if self.p != 1:
                raise ValueError("squared=False has no ball for p to shape: leave p at 1.")
            constraint = Orthant() if self.constraint is None else self.constraint
            fit = functools.partial(fit_structured_mkl, constraint=constraint)
        kernels = self._stack(training) if self._is_precomputed else self._operator(training)
        y = training.y[_padding.row_cycle(len(training.y))]

        def attributes(result: Any) -> dict[str, Any]:
            if not isinstance(kernels, LowRankKernels):
                return {}
            linear_coef = (np.sqrt(self._factors_) * np.asarray(kernels.linear_coef(result)).T).T
            return {"_linear_coef_": linear_coef, "_feature_map_": self._feature_map_}

        return Posed(
            lambda alpha, init: fit(kernels, y, alpha, init=init, **options),
            lambda result: _training_values(
                kernels, result._kernel_weights, result.coef, result.intercept
            ),
            attributes,
        )

    def _keep(self, training: Training, result: Any) -> Any:
        self.weights_, self.norms_ = result._kernel_weights, result.norms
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
        keep_rows = not self._is_precomputed and self.storage_ != "low-rank"
        return self._keep_expansion(training, result, keep_rows)

    def _used_views(self) -> list[int]:
        return np.flatnonzero(list(self.view_weights_.values())).tolist()

    def _view_gram(self, view: int, X: np.ndarray, Z: np.ndarray) -> jax.Array:
        weights = (self.weights_ * self._factors_).reshape(len(self.view_names_), -1)[view]
        read = self._views_.read
        return weighted_gram(self._kinds_, weights, read(X, view), read(Z, view))

    def _gram(self, X: np.ndarray, Z: np.ndarray) -> np.ndarray:
        if self.storage_ == "low-rank":
            left, right = (
                np.asarray(self._feature_map_.kernels(self._views_.side_by_side(rows)[0]).features)
                for rows in (X, Z)
            )
            weights = (self.weights_ * self._factors_)[:, None, None]
            return np.tensordot(weights * left, right, ([0, 1], [0, 1]))
        grams = (np.asarray(self._view_gram(view, X, Z)) for view in self._used_views())
        return sum(grams, np.zeros((len(X), len(Z))))

    def _parts(self, X: np.ndarray) -> dict[int, np.ndarray]:
        """The part of f that each view in use gives. All prediction goes through here."""
        if X.ndim == 3:
            return {
                j: self.weights_[j] * (X[:, self.support_, j] @ self.dual_coef_)
                for j in self._used_views()
            }
        if self.storage_ == "low-rank":
            parts = _padding.in_batches(self._low_rank_parts, X)
            return {view: parts[:, view] for view in self._used_views()}
        return {
            view: self._expand(functools.partial(self._view_gram, view), X)
            for view in self._used_views()
        }

    def _low_rank_parts(self, X: np.ndarray) -> np.ndarray:
        table = self._views_.side_by_side(X)[0]
        parts = np.asarray(self._feature_map_.predict_per_kernel(self._linear_coef_, table))
        return parts.reshape(len(self.view_names_), -1, *parts.shape[1:]).sum(axis=1).swapaxes(0, 1)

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
class MKLClassifier(_MKL, Classifier):
    """A classifier that learns which kernels, on which views of a table, to combine.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over the weights of the
    kernels, by `fit_mkl`. All classes share the weights.

    Args:
        loss: "square", "squared_hinge", "hinge", "logistic", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, kernels, views, scale, p, constraint, squared, fit_intercept, tol, max_iter: As in
            `MKLRegressor`, which also lists the fitted attributes.
        n_components, approximation, random_state, memory_budget: Likewise.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> model = MKLClassifier(views="columns").fit(X, y.map({0: "setosa", 1: "other", 2: "other"}))
    >>> model.predict(X[:1]).tolist(), max(model.view_weights_, key=model.view_weights_.get)
    (['setosa'], 'petal length (cm)')
    """


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLRegressor(_MKL, Regressor):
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
        n_components: The rank at which to approximate each kernel, in time and memory that are
            linear in the rows. The gap then refers to the approximate kernels. None is exact.
        approximation: "nystroem" or "fourier", as in `make_feature_map`.
        random_state: The seed of the approximation. None is a fixed seed.
        memory_budget: Bytes, or a size such as "4GB"; by default 80% of the device's memory. Exact
            kernels are stored if they fit in it, and otherwise recomputed in tiles. A fit that
            still needs more raises `MemoryError` before it starts.

    Attributes:
        weights_: The weight of each kernel, (n,), named by `weight_names_`.
        view_weights_: The total weight of each view, by name.
        norms_: The norm of each kernel's part of f, (n,).
        support_: The training rows that the model uses; `dual_coef_` holds their coefficients.
        storage_: How the kernels were held: "stored", "tiled" or "low-rank".
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `MKLResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(60, 3))
    >>> model = MKLRegressor(views={"signal": [0], "noise": [1, 2]}).fit(X, np.sin(2 * X[:, 0]))
    >>> model.view_weights_, model.status_.name
    ({'signal': 1.0, 'noise': 0.0}, 'CONVERGED')
    """
