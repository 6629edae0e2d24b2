"""What the eight estimators share: their options, the steps of a fit, and naming the result."""

import abc
import contextlib
import copy
import dataclasses
import functools
import numbers
from collections import Counter
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.columns import moments
from ltk_jax._duality.bound import Status
from ltk_jax.estimators import _memory, _solving, _validation
from ltk_jax.estimators._alpha import AlphaRange
from ltk_jax.estimators._reading import TableReader
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._training import Posed, Training
from ltk_jax.estimators._validation import HeldOut
from ltk_jax.losses import Loss, Square

# The factors by which a chosen alpha may be raised, to bring a certificate within reach.
_RAISES = 4.0 ** np.arange(10)


def widest_precision() -> contextlib.AbstractContextManager[Any]:
    """Float64 for this thread and this block, if the device has it."""
    return jax.enable_x64(_memory.default_device().platform in ("cpu", "gpu"))


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with repeats numbered so that they can be a dict's keys."""
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return found


@dataclasses.dataclass(eq=False, repr=False)
class Estimator(TableReader):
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
    # Whether alpha is chosen by `Posed.left_out`, where there is one, rather than by folds.
    _validates_in_closed_form: ClassVar[bool] = True
    _default_max_iter: ClassVar[int]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to the rows X and their y. A row of weight w counts as w rows.

        If it fails or is interrupted, the estimator stays as it was.
        """
        model = self._unfitted()
        with widest_precision():
            alpha = model._given_alpha()
            model._fit_training(model._read_training(X, y, sample_weight), alpha)
        self.__dict__ = dict(vars(model))
        return self

    @property
    def named_weights_(self) -> dict[str, float]:
        """Each of `weights_` that is not zero, by name, with the heaviest first.

        Where each target has its own, they are the means over the targets.
        """
        check_is_fitted(self)
        weights = np.atleast_2d(self.weights_).mean(axis=0)
        order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        return {self.weight_names_[j]: float(weights[j]) for j in order}

    @property
    def feature_importances_(self) -> np.ndarray:
        """How far shuffling each column of X moves the model's values, in mean square, (d,).

        They sum to 1. A constant model gives every column the same.
        """
        check_is_fitted(self)
        changes = self._importances()
        return changes / changes.sum() if changes.any() else np.full(len(changes), 1 / len(changes))

    # What each family and each role supplies.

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

    def _strata(self, training: Training) -> np.ndarray:
        """A whole number for each row. Every sample and fold has its share of each."""
        return np.zeros(len(training.y), int) if training.task is None else training.task

    def _for_folds(self, training: Training, posed: Posed) -> Posed:
        """A fit with the same values, for when nothing else of it is wanted."""
        return posed

    def _sample_size(self, training: Training, posed: Posed) -> float:
        """The most rows to choose alpha on."""
        return np.inf

    def _unfitted(self) -> Self:
        other = copy.copy(self)
        other.__dict__ = {name: x for name, x in vars(self).items() if not name.endswith("_")}
        return other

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
        mean, sizes = moments(training.X, training.weight)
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

    def _fit_training(self, training: Training, alpha: float | None) -> None:
        self._prepare(training)
        posed, held_out = self._pose(training), None
        if alpha is None:
            alpha, held_out = self._choose_alpha(training, posed)
            alpha, result = self._solve_within_precision(posed, alpha, training.weight)
        else:
            result = self._solve(posed, alpha, training.weight)
        self._finish(training, posed, result, alpha, held_out)

    def _solve(self, posed: Posed, alpha: Any, weight: np.ndarray, init: Any = None) -> Any:
        result = self._solve_quietly(posed, alpha, weight, self.tol, init)
        _solving.warn_if_short(result, type(self).__name__)
        return result

    def _solve_quietly(
        self, posed: Posed, alpha: Any, weight: np.ndarray, tol: Any, init: Any = None
    ) -> Any:
        """A fit that is only a step in a choice may stop short without a warning."""
        fit = functools.partial(posed.fit, alpha, weight, tol=tol)
        init = init if posed.starts_warm else None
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

    def _relative_to_mean(self, training: Training) -> np.ndarray:
        """Counts in units of their mean."""
        return training.y / (np.average(training.y, 0, training.weight).mean() or 1)

    def _unexplained(self, training: Training) -> np.ndarray:
        """y in the units of f, less what least squares on any covariates explains: (m, k)."""
        y = self._relative_to_mean(training) if self._loss().log_link else training.y
        given = training.X, y.reshape(len(y), -1), training.weight
        return self._covariates_.residuals(*given, self._flag("fit_intercept"))

    def _steepness(self, training: Training) -> float:
        """The loss of a constant, over the square loss's. It carries a regression loss's units."""
        if self._has_square_loss() or self._loss().classifies:
            return 1.0
        if self._loss().log_link:
            return np.average(training.y, 0, training.weight).mean() / 2 or 1.0
        y, weight = self._unexplained(training), training.weight
        mean, deviations = moments(y, weight)
        null = _validation.mean_loss(self, y, mean + 0 * y, weight)
        return null / np.sum(deviations**2) if null > 0 and deviations.any() else 1.0

    def _alpha_range(self, training: Training, posed: Posed) -> AlphaRange:
        """For a squared norm. At `highest` a model is nearly constant."""
        highest = 10 * self._steepness(training) * training.weight.sum() * (float(posed.size) or 1)
        return AlphaRange(highest * 3e-4, highest * 1e-10, highest)

    def _choose_alpha(self, training: Training, posed: Posed) -> tuple[float, HeldOut | None]:
        return _validation.choose_alpha(self, training, posed)

    def _finish(
        self,
        training: Training,
        posed: Posed,
        result: Any,
        alpha: float,
        held_out: HeldOut | None = None,
    ) -> Self:
        self.alpha_ = alpha
        if self._needs_calibration():
            _validation.measure_uncertainty(self, training, posed, result, alpha, held_out)
        self.__dict__.update(on_host(posed.attributes(result)))
        return self._report(self._keep(training, on_host(result)))

    def _report(self, result: Any) -> Self:
        self.intercept_ = result.intercept[()]
        if result.covariate_coef is not None:
            self.covariate_coef_ = result.covariate_coef.T
            self.covariate_names_ = distinct(
                self._coding_.names[j] for j in self._covariates_.positions
            )
        self.gap_ = float(result.gap.max())
        self.status_ = Status(int(result.status.max()))
        self.certified_ = bool(result.certified.all())
        self.n_iter_ = max(1, int(result.n_iter.max()))  # A closed form counts as one.
        self.result_ = result
        return self

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        with widest_precision():
            return self._values(*self._read_X(X)[:2])

    def _responses(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        """What a plot of an effect shows at the rows that `_read_X` gave."""
        with widest_precision():
            return self._values(X, task)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
