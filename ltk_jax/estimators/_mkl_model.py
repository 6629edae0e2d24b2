"""What the two MKL estimators share: kernels on the views of a table, and their fit."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base import padding
from ltk_jax._base.columns import moments
from ltk_jax._base.compiling import compiled
from ltk_jax._evidence.search import MAX_ITER
from ltk_jax._mkl.fit import fit_mkl, fit_structured_mkl
from ltk_jax._selection import alpha_range
from ltk_jax._selection.held_out import SAMPLE_ROWS, HeldOut, by_folds
from ltk_jax._selection.holdout import Fold, Holdout
from ltk_jax._selection.training import AlphaRange, AsRidge, Rows, Training
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax.constraints import Orthant
from ltk_jax.estimators import _chosen, _given, _precomputed, _solving
from ltk_jax.estimators._base import distinct, widest_precision
from ltk_jax.estimators._kernel_model import KernelEstimator
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.estimators._problem import (
    FittedModel,
    Kernels,
    OutputUnits,
    PendingFit,
    Prepared,
    level,
)
from ltk_jax.estimators._roles import Classifier
from ltk_jax.estimators._views import ScaledViews, count_kernels, kernel_and_parts
from ltk_jax.kernels import Gaussian, Linear
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._rows import Views, resolve_views
from ltk_jax.operators import LowRankKernels
from ltk_jax.operators._protocol import KernelOperator

# With this many columns for each row, the kernel is chosen again in each fold of a calibration.
_WIDE = 0.9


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

    _default_max_iter: ClassVar[int] = 300

    def predict_per_view(self, X: Any) -> dict[str, np.ndarray]:
        """Each view's part of f, by name. With `intercept_` the parts sum to f + b.

        That is `decision_function` for a classifier and `predict` for a regressor, or its logarithm
        under the Poisson loss. Each precomputed kernel counts as a view, and so does the part of
        any covariates, as "unpenalized".
        """
        check_is_fitted(self)
        rows = self._read_X(X).X
        names = distinct([*self.view_names_, "unpenalized"])
        parts = {name: np.zeros((len(rows), *self.dual_coef_.shape[1:])) for name in names[:-1]}
        with widest_precision():
            for view, part in self._predictor_.f.parts(rows):
                parts[names[view]] += part
        if len(self._covariates_.positions):
            parts[names[-1]] = self._predictor_.level(rows) - self.intercept_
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
        self._covariates_ = CovariateColumns(has_intercept=self._flag("fit_intercept"))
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

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        if self._is_precomputed:
            m, _, n = training.X.shape
            self._require(self._needs(training, n, 0).exact(2 * n), f"{n:,} kernels of {m:,} rows")
            self._check_stack(training)
            return Prepared(lambda rows: self._pose(rows, _precomputed.kernels(rows)), SAMPLE_ROWS)
        self.storage_ = self._storage(training, columns := self._coded_views())
        approximation = None
        if self.n_components is not None:
            approximation = _given.Approximation(
                self.n_components, self.approximation, self._seed()
            )
        if self._chooses_kernels:
            return self._choose_kernels(training, holdout, columns, approximation)
        views, options = self._scaled_views(training, columns), (self.storage_, approximation)

        def pose(rows: Training, kernels: Any = self._kinds()) -> PendingFit:  # noqa: B008
            return self._pose(rows, _given.kernels(rows, views, kernels, *options, self.scale))

        tunable = {"kernels": [kind._cast(np.float64) for kind in self._kinds()]}
        return Prepared(pose, SAMPLE_ROWS, tunable)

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

    def _scaled_views(self, training: Training, columns: Views) -> ScaledViews:
        X, weight, names, coding = training.X, training.weight, self.view_names_, self._coding_
        if not self._flag("scale"):
            return ScaledViews(tuple(names), columns, np.zeros(X.shape[1]), np.ones(len(columns)))
        scaling = coding.standardising if self.kernels is None else coding.rescaling_times
        return ScaledViews.of(names, columns, X, weight, scaling(X, weight))

    def _choose_kernels(
        self, training: Training, holdout: Holdout, columns: Views, approximation: Any
    ) -> Prepared:
        """With the square loss, alpha is the noise that was chosen and what landmarks miss."""
        sample = training.take(rows := holdout.sample(SAMPLE_ROWS))
        if self._loss().log_link:
            sample = sample._replace(y=np.log1p(2 * alpha_range.relative_to_mean(sample)))
        has_alpha = self._has_square_loss() and not (
            approximation and self.approximation == "fourier"
        )

        def choose(fitted: Any) -> tuple[_chosen.ChosenKernels, float]:
            weights = {x: getattr(holdout, x) * fitted for x in ("weight", "importance")}
            part = dataclasses.replace(holdout, **weights).take(rows)
            given = self._coding_, columns, isinstance(self, Classifier), self._covariates_
            with _solving.fit_bar(MAX_ITER, "Choosing kernels", "step", self.progress) as bar:
                data = sample._replace(weight=part.weight)
                chosen = _chosen.ChosenKernels.of(data, part, *given, bar.update)
            if approximation is None:
                return chosen, float(chosen.kernel.gamma)
            wider = approximation._replace(rank=_chosen.RANK_FACTOR * approximation.rank)
            landmarks = training.X[wider.landmarks(training.weight * fitted)]
            chosen = chosen.approximated(landmarks, wider.rank, **wider.options)
            lost = part.weight[part.weight > 0].mean() * chosen.lost_variance(sample.X)
            return chosen, float(chosen.kernel.gamma) + lost

        def held_out(holdout: Holdout, alpha: float) -> HeldOut:
            def values(fold: Fold) -> np.ndarray:
                again, own = choose(fold.fitted)
                posed = self._solver().posed(self._pose(training, again.kernels(training)))
                own = own if has_alpha and self.alpha is None and self.cv is None else alpha
                return by_folds(posed, holdout, [fold], own)[0].scores

            # On few rows, a fit that lacks a fifth of them is much worse than the whole.
            folds = dataclasses.replace(
                holdout, cv=holdout.cv or (10 if len(rows) <= 128 else 5)
            ).folds()
            return HeldOut(*map(np.concatenate, ([x.rows for x in folds], [*map(values, folds)])))

        chosen, alpha = choose(1)
        is_wide = self.n_features_in_ > _WIDE * np.count_nonzero(holdout.weight) and holdout.folds()
        return Prepared(
            lambda rows: self._pose(rows, chosen.kernels(rows)),
            SAMPLE_ROWS,
            alpha=alpha if has_alpha else None,
            rates=np.asarray(chosen.kernel.rates)[: training.X.shape[1]],
            held_out=held_out if is_wide else None,
        )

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

    def _pose(self, training: Training, given: Kernels) -> PendingFit:
        solve: Any = functools.partial(fit_mkl, p=self.p, constraint=self.constraint)
        if not self._flag("squared"):
            if self.p != 1:
                raise ValueError("squared=False has no ball for p to shape: leave p at 1.")
            constraint = Orthant() if self.constraint is None else self.constraint
            solve = functools.partial(fit_structured_mkl, constraint=constraint)
        options, kernels = self._options(), given.operator
        (n, m), rows = kernels.shape, padding.row_cycle(len(training.y))
        y, Z = training.y[rows], self._covariates_(training.X)
        options["covariates"] = Z = Z if Z is None else Z[rows]

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = padding.with_zero_rows(weight)
            return solve(kernels, y, alpha, sample_weight=weight, **options | stopping)

        def scores(result: Any, _: Any) -> jax.Array:
            return _training_values(kernels, result._kernel_weights, result.coef, level(result, Z))

        def as_ridge(result: Any, alpha: float, weight: np.ndarray) -> AsRidge:
            kernel, parts = kernel_and_parts(kernels, result)
            basis = self._covariates_.basis(training.X, weight)
            return AsRidge(kernel, alpha / (2 - self.squared), basis[rows], parts)

        def finish(result: Any, units: OutputUnits) -> FittedModel:
            named = given.named(result := units.of_result(result))
            names, weights = self.view_names_, named._kernel_weights
            by_view = weights.reshape(len(names), -1).sum(axis=1).tolist()
            attributes: dict[str, Any] = {"view_weights_": dict(zip(names, by_view, strict=True))}
            if given.labels:
                names = distinct(f"{view}: {label}" for view in names for label in given.labels())
            attributes |= {"weights_": weights, "weight_names_": list(names), "norms_": named.norms}
            return self._fitted(
                training, named, functools.partial(given.expansion, result), attributes
            )

        side, read = m, m
        if isinstance(kernels, LowRankKernels):
            read = kernels.features.shape[1]
            side = min(m, n * read)
        factoring = side**3 / 3 if self._has_square_loss() else y[0].size * m * side**2
        work = factoring + n * m * read * (400 if self.storage_ == "tiled" else 20)
        alphas = functools.partial(self._alphas, training, given.size)
        return PendingFit(
            fit, scores, alphas, finish, work, as_ridge if self._has_square_loss() else None
        )

    def _alphas(self, training: Training, size: float) -> AlphaRange:
        given = training, self._loss(), self._covariates_
        alphas = alpha_range.for_squared_norm(*given, size)
        if self.squared:
            return alphas
        # A norm that is not squared has the units of y.
        spread = np.hypot.reduce(moments(alpha_range.unexplained(*given), training.weight)[1])
        unit = (spread or 1.0) / np.sqrt(size or 1.0)
        return AlphaRange(*(unit * alpha for alpha in alphas[:3]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.three_d_array = self._is_precomputed
        tags.input_tags.allow_nan = tags.input_tags.sparse = not self._is_precomputed
        return tags
