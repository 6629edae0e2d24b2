"""What the two MKL estimators share: kernels on the views of a table, and their fit."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.columns import moments
from ltk_jax._base.compiling import compiled
from ltk_jax._evidence.search import MAX_ITER
from ltk_jax._mkl.fit import fit_mkl, fit_structured_mkl
from ltk_jax.constraints import Orthant
from ltk_jax.estimators import _chosen, _left_out, _padding, _precomputed, _solving
from ltk_jax.estimators._alpha import AlphaRange
from ltk_jax.estimators._base import distinct, widest_precision
from ltk_jax.estimators._covariates import level
from ltk_jax.estimators._expansion import KernelEstimator, RowFunction
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.estimators._roles import Classifier
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._training import Posed, Rows, Training
from ltk_jax.estimators._validation import SAMPLE_ROWS, HeldOut
from ltk_jax.estimators._views import (
    ScaledViews,
    count_kernels,
    one_by_one,
    ridge_and_parts,
    stack_and_factors,
    times,
    unit_variance_factors,
    weighted_gram,
)
from ltk_jax.kernels import Gaussian, Linear, make_bank
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._rows import Views, resolve_views
from ltk_jax.operators import LowRankKernels, make_feature_map, tiled
from ltk_jax.operators._protocol import KernelOperator


def _fixed_kernels(n_columns: int) -> tuple[Kind, ...]:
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
class MKLModel(KernelEstimator):
    kernels: Any = None
    views: Any = "all"
    scale: bool = True
    p: float | None = 1.0
    constraint: Any = None
    squared: bool = True
    n_components: int | None = None
    approximation: str = "nystroem"

    _linear_coef_: np.ndarray = dataclasses.field(init=False)
    _default_max_iter: ClassVar[int] = 300

    def predict_per_view(self, X: Any) -> dict[str, np.ndarray]:
        """Each view's part of f, by name. With `intercept_` the parts sum to f + b.

        That is `decision_function` for a classifier and `predict` for a regressor, or its logarithm
        under the Poisson loss. Each precomputed kernel counts as a view, and so does the part of
        any covariates, as "unpenalized".
        """
        check_is_fitted(self)
        rows = self._read_X(X)[0]
        names = distinct([*self.view_names_, "unpenalized"])
        parts = {name: np.zeros((len(rows), *self.dual_coef_.shape[1:])) for name in names[:-1]}
        with widest_precision():
            for view, part in self._parts(rows):
                parts[names[view]] += part
        if len(self._covariates_.positions):
            parts[names[-1]] = self._level(rows) - self.intercept_
        return parts

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.kernels, str) and self.kernels == "precomputed"

    @property
    def _chooses_kernels(self) -> bool:
        """The other options each speak of a list of kernels, which is then `_fixed_kernels`."""
        is_plain = self.p == 1 and self.constraint is None and self._flag("squared")
        return self.kernels is None and is_plain and self._flag("scale")

    def _read_X(self, X: Any) -> Rows:
        return Rows(self._read_stack(X, False)) if self._is_precomputed else super()._read_X(X)

    def _read_training_X(self, X: Any, weight: np.ndarray) -> Rows:
        if not self._is_precomputed:
            return super()._read_training_X(X, weight)
        if self.unpenalized is not None and np.size(self.unpenalized):
            raise ValueError(
                "unpenalized needs columns, and precomputed kernels have none. The functions, such "
                "as ltk_jax.fit_mkl, take covariates= beside the kernels."
            )
        stack = self._read_stack(X, True)
        self._check_rows(len(stack), len(weight))
        return Rows(stack)

    def _read_stack(self, X: Any, reset: bool) -> np.ndarray:
        fitted = None if reset else (self.n_features_in_, self.weights_.shape[-1])
        stack = _precomputed.read_stack(X, fitted, self)
        self.n_features_in_ = stack.shape[1]
        return stack

    def _kinds(self) -> tuple[Kind, ...]:
        kernels = _fixed_kernels(self.n_features_in_) if self.kernels is None else self.kernels
        kinds = tuple(kernels) if isinstance(kernels, Sequence) else (kernels,)
        if not kinds or not all(isinstance(kind, Kind) for kind in kinds):
            raise ValueError(
                'kernels must be None, "precomputed", or a list from ltk_jax.kernels such as '
                f"[Gaussian([0.1, 1]), Linear()], not {self.kernels!r}."
            )
        return kinds

    def _prepare(self, training: Training) -> None:
        if self._is_precomputed:
            m, _, n = training.X.shape
            self._require(self._needs(training, n, 0).exact(2 * n), f"{n:,} kernels of {m:,} rows")
            return self._check_stack(training)
        columns = self._coded_views()
        self.storage_ = self._storage(training, columns)
        if self._chooses_kernels:
            return self._choose_kernels(training, columns)
        self._scale_views(training, columns)

    def _coded_views(self) -> Views:
        """Each view's coded columns. It also names the views."""
        names, views = resolve_views(
            self._by_name("views"), self.n_features_in_, self._given_names()
        )
        coded, apart = self._coding_.by_column(), self._unpenalised_columns()
        for name, view in () if isinstance(self.views, str) else zip(names, views, strict=True):
            if both := sorted(apart.intersection(view)):
                raise ValueError(
                    f"Column {self._column_names()[both[0]]!r} is both in the view {name!r} and "
                    "unpenalized. Drop it from one of them."
                )
        columns = [tuple(i for j in view if j not in apart for i in coded[j]) for view in views]
        self.view_names_ = distinct(name for name, x in zip(names, columns, strict=True) if x)
        return tuple(filter(None, columns))

    def _scale_views(self, training: Training, columns: Views) -> None:
        X, weight, names = training.X, training.weight, tuple(self.view_names_)
        self._views_ = ScaledViews(names, columns, np.zeros(X.shape[1]), np.ones(len(columns)))
        if self._flag("scale"):
            scaling = (
                self._coding_.standardising
                if self.kernels is None
                else self._coding_.rescaling_times
            )
            self._views_ = ScaledViews.of(names, columns, X, weight, scaling(X, weight))

    def _choose_kernels(self, training: Training, columns: Views) -> None:
        pooled = training.pooled()
        sample = pooled.take(pooled.sample(self._strata(pooled), SAMPLE_ROWS))
        sample = sample.take(sample.shuffled(self._strata(sample)))
        if self._loss().log_link:
            sample = sample._replace(y=np.log1p(2 * self._relative_to_mean(sample)))
        options = isinstance(self, Classifier), self._flag("fit_intercept"), self._covariates_
        with _solving.fit_bar(MAX_ITER, "Choosing kernels", "step", self._flag("progress")) as bar:
            chosen = _chosen.ChosenKernels.of(sample, self._coding_, columns, *options, bar.update)
        if self.storage_ == "low-rank":
            rank = _chosen.RANK_FACTOR * (self.n_components or 0)
            rows, approximation = self._landmarks(training.weight, rank)
            chosen = chosen.approximated(training.X[rows], rank, **approximation)
        self._chosen_ = chosen

    def _choose_alpha(self, training: Training, posed: Posed) -> tuple[float, HeldOut | None]:
        """For the square loss, the noise that was chosen, and whatever the landmarks miss."""
        is_random = self.storage_ == "low-rank" and self.approximation == "fourier"
        if not self._chooses_kernels or not self._has_square_loss() or is_random:
            return super()._choose_alpha(training, posed)
        alpha, pooled = float(self._chosen_.kernel.gamma), training.pooled()
        if self.storage_ == "low-rank":
            sample = pooled.take(pooled.sample(self._strata(pooled), SAMPLE_ROWS))
            alpha += sample.weight.mean() * self._chosen_.lost_variance(sample.X)
        return alpha, None

    def _check_stack(self, training: Training) -> None:
        is_whole = isinstance(self.views, str) and self.views == "all"
        if self.n_components is not None or not is_whole:
            raise ValueError(
                "views and n_components need columns, and precomputed kernels have none: drop them."
            )
        self.view_names_ = [f"kernel {j}" for j in range(training.X.shape[2])]
        self.storage_ = "stored"
        _precomputed.require_kernels(training.X, training.weight)

    def _storage(self, training: Training, columns: Views) -> str:
        """How to hold the kernels within the budget. Nothing large has been allocated yet."""
        n, rank = len(columns) * count_kernels(self._kinds()), self.n_components
        needs = self._needs(training, n, sum(map(len, columns)))
        if self._chooses_kernels:
            needs = _chosen.needs(needs, len(columns))
        budget, what = budget_in_bytes(self.memory_budget), f"{len(training.y):,} rows"
        fitting = needs.rank_within(budget)
        cure = f"With n_components={fitting}, approximate kernels would fit. " if fitting else ""
        if rank is None:
            self._require(needs.exact(0), what, cure)
            return "stored" if self._chooses_kernels or needs.exact(2 * n) <= budget else "tiled"
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or int(rank) < 1:
            raise ValueError(f"n_components must be None or a positive integer, not {rank!r}.")
        if self.approximation not in ("nystroem", "fourier"):
            raise ValueError(
                f'approximation must be "nystroem" or "fourier", not {self.approximation!r}.'
            )
        rank = int(rank) if self.approximation == "fourier" else min(int(rank), needs.m)
        self._require(needs.low_rank(rank), what, cure)
        return "low-rank"

    def _operator(self, training: Training) -> KernelOperator:
        """The `grams` of the fit, on rows that are padded by `row_cycle`."""
        rows, weight = _padding.row_cycle(len(training.X)), _padding.with_zero_rows(training.weight)
        if self._is_precomputed:
            return _precomputed.operator(training.X, rows)
        if self._chooses_kernels:
            self._factors_: Any = np.ones(1)
            return self._chosen_.operator(training.X[rows])
        table, views = self._views_.side_by_side(training.X[rows])
        kernels: Any
        if self.storage_ == "low-rank":
            landmarks, options = self._landmarks(weight, self.n_components)
            given = jax.device_put(table[landmarks]), self._kinds(), self.n_components or 0
            self._feature_map_ = make_feature_map(*given, views=views, **options)
            kernels = self._feature_map_.kernels(table)
        else:
            kernels = make_bank(jax.device_put(table), self._kinds(), views=views)
            kernels = tiled(kernels) if self.storage_ == "tiled" else kernels
        if self.storage_ == "stored":
            kernels, factors = stack_and_factors(kernels, weight)
        else:
            factors = unit_variance_factors(kernels, weight)
        self._factors_ = factors if self.scale else np.ones(factors.shape, factors.dtype)
        return times(kernels, self._factors_)

    def _landmarks(self, weight: np.ndarray, count: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """Rows of some weight, so neither padding nor held out; and a feature map's options."""
        seed = self._seed()
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(weight))[:count]
        return rows, {"method": self.approximation, "key": jax.random.key(seed)}

    def _pose(self, training: Training) -> Posed:
        solve: Any = functools.partial(fit_mkl, p=self.p, constraint=self.constraint)
        if not self._flag("squared"):
            if self.p != 1:
                raise ValueError("squared=False has no ball for p to shape: leave p at 1.")
            constraint = Orthant() if self.constraint is None else self.constraint
            solve = functools.partial(fit_structured_mkl, constraint=constraint)
        options, kernels = self._options(), self._operator(training)
        (n, m), rows = kernels.shape, _padding.row_cycle(len(training.y))
        y, Z = training.y[rows], self._covariates_(training.X)
        options["covariates"] = Z = Z if Z is None else Z[rows]

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = _padding.with_zero_rows(weight)
            return solve(kernels, y, alpha, sample_weight=weight, **options | stopping)

        def scores(result: Any) -> jax.Array:
            return _training_values(kernels, result._kernel_weights, result.coef, level(result, Z))

        def attributes(result: Any) -> dict[str, Any]:
            if not isinstance(kernels, LowRankKernels):
                return {}
            linear_coef = (np.sqrt(self._factors_) * np.asarray(kernels.linear_coef(result)).T).T
            held = {} if self._chooses_kernels else {"_feature_map_": self._feature_map_}
            return {"_linear_coef_": linear_coef, **held}

        def left_out(result: Any, alpha: float, weight: np.ndarray) -> np.ndarray:
            weight, noise = _padding.with_zero_rows(weight), alpha / (2 - self.squared)
            ridge, parts = ridge_and_parts(kernels, result, weight, noise)
            basis = self._covariates_.basis(
                training.X, weight[: len(training.y)], self.fit_intercept
            )
            found = _left_out.left_out(ridge, y, parts, level(result, Z), weight, basis[rows])
            return found[: len(training.y)]

        size, side, read = 1.0, m, m
        if self._is_precomputed:
            size = _precomputed.mean_variance(training.X, training.weight)
        if isinstance(kernels, LowRankKernels):
            read = kernels.features.shape[1]
            side = min(m, n * read)
        factoring = side**3 / 3 if self._has_square_loss() else y[0].size * m * side**2
        work = factoring + n * m * read * (400 if self.storage_ == "tiled" else 20)
        return Posed(
            fit, scores, attributes, left_out if self._has_square_loss() else None, size, work
        )

    def _alpha_range(self, training: Training, posed: Posed) -> AlphaRange:
        alphas = super()._alpha_range(training, posed)
        if self.squared:
            return alphas
        # A norm that is not squared has the units of y.
        spread = np.hypot.reduce(moments(self._unexplained(training), training.weight)[1])
        unit = (spread or 1.0) / np.sqrt(posed.size or 1.0)
        return AlphaRange(*(unit * alpha for alpha in alphas[:3]))

    def _keep(self, training: Training, result: Any) -> Any:
        if self._chooses_kernels:
            result = self._chosen_.by_kernel(result, training.X, vars(self).get("_linear_coef_"))
        self.weights_, self.norms_ = result._kernel_weights, result.norms
        by_view = self.weights_.reshape(len(self.view_names_), -1).sum(axis=1)
        self.view_weights_ = dict(zip(self.view_names_, by_view.tolist(), strict=True))
        if self._is_precomputed:
            self.weight_names_ = list(self.view_names_)
        else:
            labels = list(_chosen.LABELS)
            if not self._chooses_kernels:
                self._kinds_, self._factors_ = on_host((one_by_one(self._kinds()), self._factors_))
                labels = [label for kind in self._kinds_ for label in kind._labels()]
            self.weight_names_ = distinct(
                f"{view}: {label}" for view in self.view_names_ for label in labels
            )
        keep_rows = not self._is_precomputed and self.storage_ != "low-rank"
        return self._keep_expansion(training, result, keep_rows)

    def _used_views(self) -> list[int]:
        return np.flatnonzero(list(self.view_weights_.values())).tolist()

    def _view_kernel_to(self, view: int, Z: np.ndarray) -> RowFunction:
        weights = (self.weights_ * self._factors_).reshape(len(self.view_names_), -1)[view]
        read, Z = self._views_.read, self._views_.read(Z, view)
        return lambda X: weighted_gram(self._kinds_, weights, read(X, view), Z)

    def _kernel_to(self, Z: np.ndarray) -> RowFunction:
        if hasattr(self, "_chosen_"):
            return self._chosen_.kernel_to(Z)
        if self.storage_ == "low-rank":

            def features(rows: np.ndarray) -> np.ndarray:
                return np.asarray(
                    self._feature_map_.kernels(self._views_.side_by_side(rows)[0]).features
                )

            right = (self.weights_ * self._factors_)[:, None, None] * features(Z)
            return lambda X: np.tensordot(features(X), right, ([0, 1], [0, 1]))
        kernels = [self._view_kernel_to(view, Z) for view in self._used_views()]
        return lambda X: sum((np.asarray(x(X)) for x in kernels), np.zeros((len(X), len(Z))))

    def _parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Parts of f, each after its view. All prediction goes through here."""
        views = self._used_views()
        if X.ndim == 3:
            return (
                (j, self.weights_[j] * (X[:, self.support_, j] @ self.dual_coef_)) for j in views
            )
        if hasattr(self, "_chosen_"):
            if self.storage_ == "low-rank":
                parts = self._chosen_.linear_parts(X, self._linear_coef_[0])
            else:
                parts = self._chosen_.images(X, self.support_vectors_, self.dual_coef_)
            return ((view, parts[:, view].sum(axis=1)) for view in views)
        if self.storage_ == "low-rank":
            parts = _padding.in_batches(self._low_rank_parts, X)
            return ((view, parts[:, view]) for view in views)
        return ((v, self._expand(functools.partial(self._view_kernel_to, v), X)) for v in views)

    def _low_rank_parts(self, X: np.ndarray) -> np.ndarray:
        table = self._views_.side_by_side(X)[0]
        parts = np.asarray(self._feature_map_.predict_per_kernel(self._linear_coef_, table))
        return parts.reshape(len(self.view_names_), -1, *parts.shape[1:]).sum(axis=1).swapaxes(0, 1)

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        values = np.zeros((len(X), *self.dual_coef_.shape[1:])) + self._level(X)
        for _, part in self._parts(X):
            values += part
        return values

    def _tunable(self) -> dict[str, Any]:
        if self._is_precomputed or self._chooses_kernels:
            return {}
        return {"kernels": [kind._cast(np.float64) for kind in self._kinds()]}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.three_d_array = self._is_precomputed
        tags.input_tags.allow_nan = tags.input_tags.sparse = not self._is_precomputed
        return tags
