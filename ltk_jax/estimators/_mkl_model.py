"""What the two MKL estimators share: which kernels they put on the views of a table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._selection import alpha_range, default_kernel
from ltk_jax._selection.alpha_range import CONSTANT
from ltk_jax._selection.default_kernel import RAMPS, TERMS, TOTAL_RAMPS, DefaultKernel
from ltk_jax._selection.held_out import SAMPLE_ROWS, HeldOut, by_folds
from ltk_jax._selection.holdout import Fold, Holdout
from ltk_jax._selection.learned_kernel import learn_default
from ltk_jax._selection.training import Rows, Training
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax._tables.seasons import Seasons
from ltk_jax.constraints._base import as_constraint
from ltk_jax.estimators import _blocked, _chosen, _given, _many_rows, _precomputed, _solving, _views
from ltk_jax.estimators._base import distinct, widest_precision
from ltk_jax.estimators._mkl_fit import MKLFit
from ltk_jax.estimators._problem import PendingFit, Prepared
from ltk_jax.estimators._roles import Classifier
from ltk_jax.estimators._views import (
    TableView,
    count_kernels,
    read_kernels,
    scaled_views,
    with_terms,
)
from ltk_jax.kernels import Kernel
from ltk_jax.kernels._rows import Header
from ltk_jax.kernels._views import Views, resolve_views

# With this many columns for each row, the kernel is chosen again in each fold of a calibration.
_WIDE = 0.9
# One view of up to this many numbers gets warps and mixings beyond this many rows. Any table does
# beyond those of an exact fit.
_MIXED_COLUMNS, _MIXING_ROWS = 64, 1024


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLModel(MKLFit):
    kernels: Any = None
    views: Any = "all"
    scale: bool = True
    tune_kernels: bool = False

    def predict_per_view(self, X: Any) -> dict[str, np.ndarray]:
        """Each view's part of f, by name. With `intercept_` the parts sum to f + b.

        That is `decision_function` for a classifier and `predict` for a regressor, or its logarithm
        under the Poisson loss. Each precomputed kernel counts as a view, and so does the part of
        any covariates, as "unpenalized", and that of any cycles in dates, as "seasons".
        """
        check_is_fitted(self)
        rows = self._read_X(X).X
        names = distinct([*self.view_names_, "seasons", "unpenalized"])
        parts = {name: np.zeros((len(rows), *self.dual_coef_.shape[1:])) for name in names[:-2]}
        rest, q = self._predictor_.level(rows) - self.intercept_, len(self._covariates_.positions)
        if seasons := self._covariates_.seasons:
            parts[names[-2]] = seasons(rows) @ self._predictor_.covariate_coef[q:]
        if q:
            parts[names[-1]] = rest - parts.get(names[-2], 0)
        with widest_precision():
            for view, part in self._predictor_.f.parts(rows):
                parts[names[view]] += part
        return parts

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.kernels, str) and self.kernels == "precomputed"

    def _chooses_kernel(self) -> bool:
        return self.kernels is None and not getattr(self, "per_target", False)

    def _has_default_kernel(self) -> bool:
        """As one kernel, whose terms the fit does not weigh again."""
        return self._chooses_kernel() and self._has_plain_penalty() and self.n_components is None

    def _is_blocked(self, weight: np.ndarray) -> bool:
        """Whether this is the default model, on too many rows for an exact fit."""
        is_default = self._has_default_kernel() and self._has_square_loss()
        return is_default and _many_rows.has_many_rows(weight)

    def _category_effects(self, weight: np.ndarray) -> int:
        if not self._is_blocked(weight) or self._unpenalised_columns():
            return 0
        return min(len(getattr(self, "classes_", range(2))) - 1, _many_rows.MOST_EFFECTS)

    def _read_X(self, X: Any) -> Rows:
        return Rows(self._read_stack(X, False)) if self._is_precomputed else super()._read_X(X)

    def _read_training_X(self, X: Any, weight: np.ndarray, y: np.ndarray) -> Rows:
        if not self._is_precomputed:
            return super()._read_training_X(X, weight, y)
        if self.unpenalized is not None and np.size(self.unpenalized):
            raise ValueError(
                "unpenalized needs columns, and precomputed kernels have none. The functions, such "
                "as ltk_jax.fit_mkl, take covariates= beside the kernels."
            )
        self._covariates_ = CovariateColumns(has_intercept=self._flag("fit_intercept"))
        self.__dict__.update(_coding_=None, _own_names_=None)
        stack = self._read_stack(X, True)
        self._check_rows(len(stack), len(weight))
        return Rows(stack)

    def _read_stack(self, X: Any, reset: bool) -> np.ndarray:
        fitted = None if reset else (self.n_features_in_, self.weights_.shape[-1])
        stack = _precomputed.read_stack(X, fitted, self)
        self.n_features_in_ = stack.shape[1]
        return stack

    def _plan(self, training: Training) -> None:
        if self._is_precomputed:
            m, _, n = training.X.shape
            self._require(self._needs(training, n, 0).exact(2 * n), f"{n:,} kernels of {m:,} rows")
            return self._check_stack(training)
        width = sum(map(len, self._coded_views()))
        if self.kernels is not None:
            needs = self._needs(training, n := count_kernels(self.kernels, self.view_names_), width)
            may_block = n == 1 and needs.is_slow and self.memory_budget is None
            self.storage_ = self._storage(training, needs, 2 * n, may_block)
        elif self._is_blocked(training.weight):
            self._require(_many_rows.needed_bytes(training), f"{len(training.y):,} rows")
            self.storage_ = "blocked"
        else:
            n, linear = len(TERMS) * len(self.view_names_), width + min(TOTAL_RAMPS, RAMPS * width)
            needs = self._needs(training, n, width + linear)
            needs = dataclasses.replace(needs, exact_features=linear)
            stored = 0 if self._has_plain_penalty() else 2 * n
            self.storage_ = self._storage(training, needs, stored, len(training.y) > _blocked.ROWS)

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        if self._is_precomputed:
            return Prepared(lambda rows: self._pose(rows, _precomputed.kernels(rows)), SAMPLE_ROWS)
        columns = self._coded_views()
        if self.kernels is not None:
            return self._prepare_given(training, holdout, columns)
        self._add_seasons(training, holdout)
        if self._is_blocked(training.weight):
            return self._prepare_blocked(training, holdout, columns)
        if self._has_plain_penalty():
            return self._prepare_default(training, holdout, columns)
        return self._prepare_terms(training, holdout, columns)

    def _prepare_given(self, training: Training, holdout: Holdout, columns: Views) -> Prepared:
        views = self._with_kernels(bare := self._views(training, columns), self.kernels)
        pose = self._poser()
        if self._flag("tune_kernels"):
            data = self._search_rows(training, holdout)[0]
            with _solving.fit_bar(None, "Tuning kernels", "step", self.progress) as bar:
                views = _given.tuned(views, data, bar.update)
            return Prepared(lambda rows: pose(rows, views), SAMPLE_ROWS)

        def pose_with(rows: Training, kernels: Any = None) -> PendingFit:
            return pose(rows, views if kernels is None else self._with_kernels(bare, kernels))

        kernels = read_kernels(self.kernels)
        listed = jax.tree.leaves(kernels, lambda x: isinstance(x, Kernel))
        numbers = [number for kernel in listed for number in kernel._numbers()]
        can_tune = all(x.role == "positive" and np.all(x.value > 0) for x in numbers)
        return Prepared(pose_with, SAMPLE_ROWS, {"kernels": kernels} if can_tune else None)

    def _dates(self) -> list[int]:
        return np.flatnonzero(self._coding_.is_time).tolist() if self._chooses_kernel() else []

    def _for_least_squares(self, training: Training) -> Training:
        """With a y on which the square loss can choose a kernel for this estimator's loss."""
        if not self._loss().log_link:
            return training
        return training._replace(y=np.log1p(2 * alpha_range.relative_to_mean(training)))

    def _add_seasons(self, training: Training, holdout: Holdout) -> None:
        """Any cycles join the covariates, so the kernel is left with the trend and the rest."""
        if not (dates := self._dates()):
            return
        sample = training.take(dataclasses.replace(holdout, groups=None).sample(4 * SAMPLE_ROWS))
        y = self._for_least_squares(sample).y
        if seasons := Seasons.find(sample.X, y, dates, self._coding_.names):
            columns = dataclasses.replace(self._covariates_, seasons=seasons)
            self._covariates_ = columns.standardised(training.X, training.weight)

    def _poser(self, labels: Any = None) -> Callable[[Training, list[TableView]], PendingFit]:
        """What poses a fit that weighs the kernels of some views."""
        is_scaled = self._scales_kernels()
        options = is_scaled, self.storage_ == "tiled", self._approximation(), labels

        def pose(rows: Training, views: list[TableView]) -> PendingFit:
            if self.storage_ == "blocked" and len(rows.y) > _blocked.ROWS:
                return self._pose(rows, _given.blocked(rows, views, is_scaled, self._seed()))
            return self._pose(rows, _given.kernels(rows, views, *options))

        return pose

    def _coded_views(self) -> Views:
        """Each view's coded columns. It also names the views."""
        names, views = resolve_views(self._by_name("views"), self.n_features_in_, self._own_names_)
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

    def _header(self) -> Header:
        names, is_time = distinct(self._coding_.names), self._coding_.is_time.tolist()
        return Header(len(names), tuple(names), tuple(is_time))

    def _scales_kernels(self) -> bool:
        """The default kernel learns each column's scale, so the option has nothing to keep."""
        return self._flag("scale") or self._chooses_kernel()

    def _views(self, training: Training, columns: Views) -> list[TableView]:
        X, weight, coding = training.X, training.weight, self._coding_
        if not self._scales_kernels():
            return [TableView(self._header(), own) for own in columns]
        scaling = coding.standardising if self.kernels is None else coding.rescaling_times
        return scaled_views(self._header(), columns, X, weight, scaling(X, weight))

    def _with_kernels(self, views: list[TableView], kernels: Any) -> list[TableView]:
        sources = np.array(distinct(self._column_names()), object)[self._coding_.source]
        return _views.with_kernels(views, self.view_names_, kernels, sources)

    def _search_rows(
        self, training: Training, holdout: Holdout, fitted: Any = 1
    ) -> tuple[Any, float]:
        """A sample for choosing a kernel, less the rows that are not `fitted`."""
        classifies = isinstance(self, Classifier)
        holdout, odds_ratio = holdout.with_fewer_controls() if classifies else (holdout, 1)
        sample = self._for_least_squares(training).take(rows := holdout.sample(SAMPLE_ROWS))
        part = holdout.among(fitted).take(rows)
        given = sample._replace(weight=part.weight), part, self._covariates_
        data, unit = default_kernel.search_rows(*given, classifies)
        return data, unit * odds_ratio

    def _learns_mixing(self, holdout: Holdout, columns: Views) -> bool:
        """The other search is better on few rows, and tests the views as only a blocked fit can."""
        coding, m = self._coding_, np.count_nonzero(holdout.weight)
        is_square, is_single = self._has_square_loss(), len(columns) == 1
        if not self._has_default_kernel():
            return False
        if coding.numbered or m > _many_rows.EXACT_ROWS:
            return is_square or is_single
        is_narrow = np.sum(~coding.is_indicator) <= _MIXED_COLUMNS
        return bool(m > _MIXING_ROWS and is_square and is_single and is_narrow)

    def _choose(
        self, training: Training, holdout: Holdout, columns: Views, fitted: Any = 1
    ) -> DefaultKernel:
        """From the rows that are `fitted`."""
        classifies = isinstance(self, Classifier)
        about = self._coding_, self._header(), columns, classifies
        fewer, unit = holdout.with_fewer_controls() if classifies else (holdout, 1)
        if self._learns_mixing(fewer := fewer.among(fitted), columns):
            with _solving.reporting("Learning the kernel", self._flag("progress")) as report:
                given = self._for_least_squares(training), fewer, self._covariates_, *about
                chosen = learn_default(*given, self._seed(), report)
            return chosen._replace(unit=unit)
        data, unit = self._search_rows(training, holdout, fitted)
        is_exact = self._has_default_kernel() and self.storage_ != "blocked"
        trend = self._loss().log_link, self._dates() * is_exact, self._covariates_.seasons
        with _solving.fit_bar(None, "Choosing kernels", "step", self.progress) as bar:
            chosen = default_kernel.choose_default(data, *about, *trend, bar.update)
        return chosen._replace(unit=unit)

    def _prepare_terms(self, training: Training, holdout: Holdout, columns: Views) -> Prepared:
        """The default kernel's terms, whose weights the fit learns anew under its options."""
        try:
            if self.constraint is not None:
                as_constraint(self.constraint, np.float64)._check_size(len(TERMS) * len(columns))
        except ValueError as error:
            raise ValueError(
                f"{error} The default kernel has {len(TERMS)} terms on each view: "
                f"{', '.join(TERMS)}. To constrain other kernels, pass them as kernels."
            ) from None
        chosen = self._choose(training, holdout, columns)
        pose, views = self._poser(TERMS), with_terms(chosen, columns)
        return Prepared(lambda rows: pose(rows, views), SAMPLE_ROWS, rates=chosen.rates)

    def _prepare_blocked(self, training: Training, holdout: Holdout, columns: Views) -> Prepared:
        about = self._covariates_, self.view_names_, isinstance(self, Classifier)
        model = _many_rows.BlockedModel(*about, self.tol, self._seed(), self._flag("progress"))
        choose = functools.partial(self._choose, holdout=holdout, columns=columns)
        is_alpha_free = self.alpha is None and self.cv is None
        return model.prepare(training, holdout, self._coding_, choose, is_alpha_free)

    def _prepare_default(self, training: Training, holdout: Holdout, columns: Views) -> Prepared:
        """With the square loss, alpha is the noise that was chosen and what landmarks miss."""
        is_alpha_free, approximation = self.alpha is None and self.cv is None, self._approximation()
        is_fourier = approximation is not None and approximation.method == "fourier"
        has_alpha = self._has_square_loss() and not is_fourier
        sets_alpha = has_alpha and is_alpha_free
        nugget = _chosen.Nugget.of(training, holdout, columns) if sets_alpha else _chosen.Nugget()
        m = np.count_nonzero(holdout.weight)
        is_wide = self.n_features_in_ > _WIDE * m and holdout.folds()
        may_check = sets_alpha and not (nugget.share or is_wide or isinstance(self, Classifier))

        def choose(fitted: Any) -> Prepared:
            chosen = self._choose(training, holdout, columns, fitted)
            kernels: Any = functools.partial(_chosen.exact, nugget=nugget)
            if self.storage_ == "blocked":
                kernels = functools.partial(_chosen.blocked, seed=self._seed())
            noise = (1 - nugget.share) * chosen.gamma
            if approximation:
                given = chosen, training, training.weight * fitted, approximation
                features = _chosen.approximated(*given)
                kernels = functools.partial(_chosen.low_rank, features=features)
                sample = training.X[holdout.sample(SAMPLE_ROWS)]
                noise = chosen.gamma + _chosen.lost_variance(features, sample)
            alpha = chosen.unit * noise if has_alpha else None
            if chosen.is_constant and is_alpha_free:
                alpha = CONSTANT * training.weight.sum()
            else:
                chosen = chosen._replace(is_constant=False)
            return Prepared(
                lambda rows: self._pose(rows, kernels(rows, chosen)),
                SAMPLE_ROWS,
                alpha=alpha,
                rates=chosen.rates,
                optimism=chosen.optimism,
                checks_alpha=may_check and not chosen.is_constant,
            )

        def held_out(holdout: Holdout, alpha: float) -> HeldOut:
            def values(fold: Fold) -> np.ndarray:
                posed = self._solver().posed((again := choose(fold.fitted)).pose(training))
                own: Any = again.alpha if sets_alpha else alpha
                return by_folds(posed, holdout, [fold], own)[0].scores

            # On few rows, a fit that lacks a fifth of them is much worse than the whole.
            folds = dataclasses.replace(holdout, cv=holdout.cv or (10 if m <= 128 else 5)).folds()
            rows = np.concatenate([x.rows for x in folds])
            return HeldOut(rows, np.concatenate([*map(values, folds)]))

        prepared = choose(1)
        return prepared._replace(held_out=held_out, optimism=0) if is_wide else prepared

    def _check_stack(self, training: Training) -> None:
        if self.n_components is not None or self._flag("tune_kernels"):
            raise ValueError(
                "n_components and tune_kernels need columns, and precomputed kernels have none: "
                "drop them."
            )
        self.view_names_ = _precomputed.names(self.views, training.X.shape[2])
        self.storage_ = "stored"
        _precomputed.require_kernels(training.X, training.weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.three_d_array = self._is_precomputed
        tags.input_tags.allow_nan = tags.input_tags.sparse = not self._is_precomputed
        return tags
