"""What the eight estimators share: reading the data, choosing alpha, and naming the result."""

import abc
import contextlib
import copy
import dataclasses
import functools
import numbers
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted, validate_data

from ltk_jax._duality.bound import Status
from ltk_jax.estimators import _coding, _memory, _padding, _solving
from ltk_jax.estimators._alpha import AlphaRange, walk
from ltk_jax.estimators._training import Posed, Training
from ltk_jax.losses import Loss, Square

# Choices are made, and uncertainty is measured, on at most this many rows.
SAMPLE_ROWS = 2048
_RAISES = 4.0 ** np.arange(10)
# Folds beyond those that hold out this many values would add little.
_FOLDS, _ENOUGH_TO_CHOOSE, _ENOUGH_TO_CALIBRATE = 5, 4000, 1000
# Starting from an earlier fit compiles a second program, which iterations of less work never repay.
_WORTH_A_WARM_START = 5e7


def widest_precision() -> contextlib.AbstractContextManager[Any]:
    """Float64 for this thread and this block, if the device has it."""
    return jax.enable_x64(_memory.default_device().platform in ("cpu", "gpu"))


def _rough_tol() -> float:
    """The gap at which to stop a fit that is only scored on held-out rows."""
    return 1e-4 if jax.dtypes.canonicalize_dtype(np.float64) == np.float64 else 1e-3


def on_host(tree: Any) -> Any:
    """With NumPy arrays of their own for leaves."""
    return jax.tree.map(np.array, tree)


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with repeats numbered so that they can be a dict's keys."""
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return found


class HeldOut(NamedTuple):
    """Some training rows, and the values of models that did not see them."""

    rows: np.ndarray
    scores: np.ndarray


@dataclasses.dataclass(eq=False, repr=False)
class Estimator(BaseEstimator, abc.ABC):
    """A family of fits, for `Classifier` or `Regressor` to give a meaning to y."""

    alpha: Any = None
    _: dataclasses.KW_ONLY
    loss: Any = "square"
    fit_intercept: bool = True
    tol: float | None = None
    max_iter: int | None = None
    memory_budget: Any = None
    progress: bool = True

    weights_: np.ndarray = dataclasses.field(init=False)
    weight_names_: list[str] = dataclasses.field(init=False)
    _importances_: np.ndarray = dataclasses.field(init=False)
    _losses: ClassVar[dict[str, Loss]]
    # Whether a column with gaps gets a second coded column that says where they are.
    _marks_gaps: ClassVar[bool] = False
    # Whether alpha is chosen by `Posed.left_out`, where there is one, rather than by folds.
    _validates_in_closed_form: ClassVar[bool] = True
    _default_max_iter: ClassVar[int]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to the rows X and their y. A row of weight w counts as w rows.

        If it fails or is interrupted, the estimator stays as it was.
        """
        model = self._unfitted()
        with widest_precision():
            alpha, held_out = model._given_alpha(), None
            training = model._read_training(X, y, sample_weight)
            model._prepare(training)
            posed = model._pose(training)
            if alpha is None:
                alpha, held_out = model._choose_alpha(training, posed)
                alpha, result = model._solve_within_precision(posed, alpha, training.weight)
            else:
                result = model._solve(posed, alpha, training.weight)
            model._finish(training, posed, result, alpha, held_out)
        self.__dict__ = dict(vars(model))
        return self

    @property
    def named_weights_(self) -> dict[str, float]:
        """Each of `weights_` that is not zero, by name, with the heaviest first."""
        check_is_fitted(self)
        order = np.argsort(-self.weights_, kind="stable")
        return {self.weight_names_[j]: float(self.weights_[j]) for j in order if self.weights_[j]}

    @property
    def feature_importances_(self) -> np.ndarray:
        """How far shuffling each column of X moves the model's values, in mean square, (d,).

        They sum to 1. A constant model gives every column the same.
        """
        check_is_fitted(self)
        changes = self._importances()
        return changes / changes.sum() if changes.any() else np.full(len(changes), 1 / len(changes))

    # What each family and each role supplies.

    @abc.abstractmethod
    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `y` and `weight` of a `Training`."""

    @abc.abstractmethod
    def _read_more_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The same for further rows of a fitted model."""

    def _prepare(self, training: Training) -> None:
        """Make any choices that hold for every sample of the rows, and for every alpha."""

    @abc.abstractmethod
    def _pose(self, training: Training) -> Posed:
        """Do whatever does not depend on alpha, and set the attributes that follow from it."""

    @abc.abstractmethod
    def _keep(self, training: Training, result: Any) -> Any:
        """Set the model's attributes, `weights_` and `weight_names_` among them.

        Returns the result without its padding.
        """

    @abc.abstractmethod
    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """f + b at the rows that `_read_X` gave."""

    @abc.abstractmethod
    def _needs_calibration(self) -> bool:
        """Whether the model says how sure it is from held-out values."""

    @abc.abstractmethod
    def _calibrate(self, held_out: Training, scores: np.ndarray) -> None:
        """Keep what is needed of these rows, and of their values in models that lacked them."""

    def _importances(self) -> np.ndarray:
        """`feature_importances_`, in any unit."""
        if not hasattr(self, "_importances_"):
            raise AttributeError("This model holds no feature_importances_. Fit it again.")
        return self._importances_

    def _task_position(self) -> int | None:
        """The column of X that holds each row's task, and is no feature."""
        return None

    def _read_tasks(self, column: Any, reset: bool) -> np.ndarray:
        raise NotImplementedError

    def _strata(self, training: Training) -> np.ndarray:
        """A whole number for each row. Every sample and fold has its share of each."""
        return np.zeros(len(training.y), int) if training.task is None else training.task

    def _for_folds(self, training: Training, posed: Posed) -> Posed:
        """A fit with the same values, for when nothing else of it is wanted."""
        return posed

    def _sample_size(self, training: Training, posed: Posed) -> float:
        """The most rows to choose alpha on."""
        return np.inf

    # Reading.

    def _unfitted(self) -> Self:
        other = copy.copy(self)
        other.__dict__ = {name: x for name, x in vars(self).items() if not name.endswith("_")}
        return other

    def _checked_table(self, X: Any, reset: bool) -> Any:
        """X with its columns checked, and in the order of the fit."""
        table, names = _coding.as_table(X, self), list(getattr(self, "feature_names_in_", ()))
        given = list(getattr(table, "columns", ()))
        if not reset and given != names and Counter(given) == Counter(set(names)):
            table = table[names]
        validate_data(self, table, reset=reset, skip_check_array=True)
        return table

    def _read_table(self, X: Any, reset: bool) -> tuple[Any, np.ndarray | None]:
        """That table, and each row's task."""
        table, position = self._checked_table(X, reset), self._task_position()
        if position is None:
            return table, None
        return table, self._read_tasks(_safe_indexing(table, position, axis=1), reset)

    def _feature_positions(self) -> list[int]:
        task = self._task_position()
        return [j for j in range(self.n_features_in_) if j != task]

    @property
    def _table_coding(self) -> _coding.Coding:
        """Files of the first release hold none, since it took only numbers."""
        if hasattr(self, "_coding_"):
            return self._coding_
        return _coding.Coding.of_numbers(self._column_names(), self._feature_positions())

    def _read_X(self, X: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """New rows, coded, and each one's task if there are tasks."""
        table, task = self._read_table(X, reset=False)
        return self._table_coding(table, self._column_names()), task

    def _read_training_X(self, X: Any, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        table, task = self._read_table(X, reset=True)
        self._check_rows(len(table), len(weight))
        names, positions = self._column_names(), self._feature_positions()
        if not positions:
            raise ValueError("X must hold at least one feature besides the task column.")
        self._coding_ = _coding.Coding.learn(table, names, positions, weight, self._marks_gaps)
        m, width = len(weight), len(self._coding_.source)
        self._require(4 * 8 * m * width, f"{m:,} rows and {width:,} coded columns")
        coded = self._coding_(table, names)
        _coding.flatten_constant_columns(coded, weight > 0)
        return coded, task

    def _check_rows(self, of_X: int, of_y: int) -> None:
        if of_X != of_y:
            raise ValueError(f"X has {of_X} rows but y has {of_y}: they must match.")

    def _read_training(self, X: Any, y: Any, sample_weight: Any, scored: Any = False) -> Training:
        """Rows of no weight become copies of one that counts, unless they are to be `scored`."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        targets, weight = self._read_y(y, sample_weight)
        rows, task = self._read_training_X(X, weight)
        training = Training(rows, targets, weight, task)
        if (absent := (weight == 0) & ~np.asarray(scored)).any():
            stand_in = np.where(absent, weight.argmax(), np.arange(len(weight)))
            training = training.take(stand_in)._replace(weight=weight, task=task)
        _padding.release_programs_if_many()
        return training

    def _require(self, needed: float, what: str, cure: str = "") -> None:
        """Refuse a fit on `what` that needs more bytes than `memory_budget`."""
        _memory.require(needed, self.memory_budget, what, cure)

    def _column_names(self) -> list[str]:
        default = (f"x{j}" for j in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default))

    # Options.

    def _given_alpha(self) -> float | None:
        alpha = self.alpha.item() if getattr(self.alpha, "shape", None) == () else self.alpha
        if alpha is None:
            return None
        if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < np.inf:
            raise ValueError(
                f"alpha must be one positive, finite number, or None to have it chosen, not "
                f"{alpha!r}. To choose among several, use ltk_jax.tuning.cross_validate."
            )
        return float(alpha)

    def _loss(self) -> Loss:
        if isinstance(self.loss, str) and self.loss in self._losses:
            return self._losses[self.loss]
        classifies = any(loss.classifies for loss in self._losses.values())
        if isinstance(self.loss, Loss) and (classifies or not self.loss.classifies):
            return self.loss
        raise ValueError(
            f"{type(self).__name__}'s loss must be one of {list(self._losses)}, or a suitable "
            f"instance from ltk_jax.losses such as Huber(1.0), not {self.loss!r}."
        )

    def _has_square_loss(self) -> bool:
        return isinstance(self._loss(), Square)

    def _is_scaled(self, scale: Any, by_default: bool) -> bool:
        """The option `scale`, where None means: only while alpha is being chosen."""
        return by_default and self.alpha is None if scale is None else self._flag("scale")

    def _linear_factors(self, training: Training, is_scaled: bool) -> np.ndarray:
        """What standardises each coded column of a linear model, or else ones."""
        if not is_scaled:
            return np.ones(training.X.shape[1])
        mean, sizes = _coding.moments(training.X, training.weight)
        sizes = sizes if self._flag("fit_intercept") else np.hypot(mean, sizes)
        return 1 / np.where(sizes > 0, sizes, 1)

    def _flag(self, name: str) -> bool:
        if not isinstance(value := getattr(self, name), bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
        return bool(value)

    def _options(self) -> dict[str, Any]:
        """The keywords that every call of a fit takes."""
        return {"loss": self._loss(), "fit_intercept": self._flag("fit_intercept")}

    def _with(self, **parameters: Any) -> Self:
        """A copy that shares its arrays, with other parameters."""
        other = copy.copy(self)
        other.__dict__.update(parameters)
        return other

    def _tunable(self) -> dict[str, Any]:
        """The parameters besides alpha in which `_pose` and its `fit` can be differentiated."""
        return {}

    # Fitting.

    def _solve(self, posed: Posed, alpha: Any, weight: np.ndarray, init: Any = None) -> Any:
        result = self._solve_quietly(posed, alpha, weight, self.tol, init)
        _solving.warn_if_short(result, type(self).__name__)
        return result

    def _solve_quietly(
        self, posed: Posed, alpha: Any, weight: np.ndarray, tol: Any, init: Any = None
    ) -> Any:
        """A fit that is only a step in a choice may stop short without a warning."""
        fit = functools.partial(posed.fit, alpha, weight, tol=tol)
        init = init if posed.work > _WORTH_A_WARM_START else None
        most = self._default_max_iter if self.max_iter is None else self.max_iter
        return _solving.in_steps(fit, init, posed.work, most, self._flag("progress"))

    def _solve_within_precision(self, posed: Posed, alpha: float, weight: np.ndarray) -> Any:
        """Data with no noise ask for an alpha so small that rounding leaves no certificate.

        So a chosen alpha is raised until the default `tol` is within reach. Returns it and the fit.
        """
        for raised in alpha * _RAISES[: None if self.tol is None else 1]:
            result = self._solve_quietly(posed, raised, weight, self.tol)
            if not np.any(np.asarray(result.status) == Status.STALLED):
                _solving.warn_if_short(result, type(self).__name__)
                return float(raised), result
        return alpha, self._solve(posed, alpha, weight)

    def _mean_loss(self, y: np.ndarray, scores: np.ndarray, weight: np.ndarray) -> float:
        losses = (y - scores) ** 2 if self._has_square_loss() else self._loss()(y, scores)
        return float(weight @ np.reshape(np.asarray(losses), (len(y), -1)).sum(1) / weight.sum())

    def _steepness(self, training: Training) -> float:
        """The loss of a constant, over the square loss's. It carries a regression loss's units."""
        y, weight = training.y, training.weight
        if self._has_square_loss() or self._loss().classifies:
            return 1.0
        mean, deviations = _coding.moments(y.reshape(len(y), -1), weight)
        null = self._mean_loss(y, mean.reshape(y.shape[1:]) + 0 * y, weight)
        return null / np.sum(deviations**2) if null > 0 and deviations.any() else 1.0

    def _alpha_range(self, training: Training, posed: Posed) -> AlphaRange:
        """For a squared norm. At `highest` a model is nearly constant."""
        highest = 10 * self._steepness(training) * training.weight.sum() * (float(posed.size) or 1)
        return AlphaRange(highest * 3e-4, highest * 1e-10, highest)

    def _folds(self, training: Training, enough: int) -> list[np.ndarray]:
        """Five, or as few of them as hold out `enough` values. A row's classes count as one."""
        folds, outputs = training.folds(self._strata(training), _FOLDS), training.y[0].size
        outputs = 1 if hasattr(self, "classes_") else outputs
        return folds and folds[: -(-enough // (len(folds[0]) * outputs))]

    def _held_out(
        self,
        training: Training,
        posed: Posed,
        alpha: float,
        folds: list[np.ndarray],
        growth: float = 0.0,
        starts: Any = None,
    ) -> tuple[HeldOut, list[Any]]:
        """The values of fits that lack each fold, and those fits, which can start others."""
        results, scores = [], []
        for rows, start in zip(folds, starts or [None] * len(folds), strict=True):
            weight = training.weight.copy()
            weight[rows] = 0
            share = weight.sum() / training.weight.sum()
            results.append(
                self._solve_quietly(posed, alpha * share**growth, weight, _rough_tol(), start)
            )
            scores.append(np.asarray(posed.scores(results[-1]))[rows])
        return HeldOut(np.concatenate(folds), np.concatenate(scores)), results

    def _choose_alpha(self, training: Training, posed: Posed) -> tuple[float, HeldOut | None]:
        """The alpha of least held-out loss; and the held-out values, unless they are a sample's."""
        part = training.pooled()
        rows = part.sample(self._strata(part), self._sample_size(training, posed))
        if is_sample := len(rows) < np.count_nonzero(part.weight):
            part = part.take(rows)
            rows, posed = np.arange(len(rows)), self._with()._pose(part)
        alphas, folds = self._alpha_range(part, posed), self._folds(part, _ENOUGH_TO_CHOOSE)
        if not folds:
            return alphas.start, None
        posed = self._for_folds(part, posed)

        def trial(alpha: float, neighbour: Any) -> tuple[float, Any]:
            starts = neighbour and neighbour[1]
            if self._validates_in_closed_form and posed.left_out:
                fits = self._solve_quietly(posed, alpha, part.weight, _rough_tol(), starts)
                found = HeldOut(rows, posed.left_out(on_host(fits), alpha, part.weight)[rows])
            else:
                found, fits = self._held_out(part, posed, alpha, folds, alphas.growth, starts)
            bar.update()
            error = self._mean_loss(part.y[found.rows], found.scores, part.weight[found.rows])
            return error, (found, fits)

        with _solving.fit_bar(None, "Choosing alpha", "alpha", self._flag("progress")) as bar:
            alpha, (found, _) = walk(trial, alphas)
        alpha *= (training.weight.sum() / part.weight.sum()) ** alphas.growth
        return float(alpha), None if is_sample else found

    def _measure_uncertainty(
        self, training: Training, posed: Posed, result: Any, alpha: float, found: HeldOut | None
    ) -> None:
        pooled, strata = training.pooled(), self._strata(training)
        if found is None:
            rows, folds = np.flatnonzero(pooled.weight), self._folds(pooled, _ENOUGH_TO_CALIBRATE)
            if not folds:
                found = HeldOut(rows, np.asarray(posed.scores(result))[rows])
            elif posed.left_out:
                found = HeldOut(rows, posed.left_out(on_host(result), alpha, pooled.weight)[rows])
            else:
                found = self._held_out(pooled, self._for_folds(pooled, posed), alpha, folds)[0]
        scores, weight = np.zeros(training.y.shape), np.zeros(len(training.y))
        scores[found.rows], weight[found.rows] = found.scores, pooled.weight[found.rows]
        rows = training._replace(weight=weight).sample(strata, SAMPLE_ROWS)
        self._calibrate(pooled.take(rows), scores[rows])

    def _finish(
        self,
        training: Training,
        posed: Posed,
        result: Any,
        alpha: float,
        held_out: HeldOut | None = None,
    ) -> Self:
        shapes = (
            *map(np.shape, jax.tree.leaves(result)),
            _padding.round_width(training.X.shape[-1]),
        )
        _padding.note_programs((type(self), type(self._loss()), *shapes))
        self.alpha_ = alpha
        if self._needs_calibration():
            self._measure_uncertainty(training, posed, result, alpha, held_out)
        self.__dict__.update(on_host(posed.attributes(result)))
        result = self._keep(training, on_host(result))
        self.intercept_ = result.intercept[()]
        self.gap_ = float(result.gap.max())
        self.status_ = Status(int(result.status.max()))
        self.certified_ = bool(result.certified.all())
        self.n_iter_ = max(1, int(result.n_iter.max()))  # A closed form counts as one.
        self.result_ = result
        return self

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        with widest_precision():
            return self._values(*self._read_X(X))

    def _responses(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """What a plot of an effect shows at the rows that `_read_X` gave."""
        with widest_precision():
            return self._values(X, task)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
