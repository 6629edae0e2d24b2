"""What the estimators share: their options, and the steps of a fit."""

import abc
import contextlib
import copy
import dataclasses
import numbers
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.columns import moments
from ltk_jax._duality.bound import Status
from ltk_jax._selection import alpha_range
from ltk_jax._selection.alpha import against_overfitting, choose_alpha
from ltk_jax._selection.calibration import calibrate
from ltk_jax._selection.held_out import HeldOut, held_out_values
from ltk_jax._selection.holdout import Holdout, read_groups
from ltk_jax._selection.repeats import Repeats, find_repeats, look_again
from ltk_jax._selection.response import Response
from ltk_jax._selection.training import Rows, Training
from ltk_jax._selection.uncertainty import Uncertainty
from ltk_jax.estimators import _memory, _solving
from ltk_jax.estimators._problem import FittedModel, OutputUnits, PendingFit, Prepared
from ltk_jax.estimators._reading import TableReader
from ltk_jax.losses import Cox, Loss, Square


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


class Setup(NamedTuple):
    """What a fit settles before its alpha. `training` is `given`, with y in the fit's `units`."""

    given: Training
    training: Training
    units: OutputUnits
    repeats: Repeats
    prepared: Prepared


@dataclasses.dataclass(eq=False, repr=False)
class Estimator(TableReader):
    """A family plans and prepares; `Classifier`, `Regressor` or `Survival` gives y a meaning."""

    alpha: Any = None
    _: dataclasses.KW_ONLY
    loss: Any = "square"
    fit_intercept: bool = True
    cv: Any = None
    tol: float | None = None
    max_iter: int | None = None
    memory_budget: Any = None
    progress: bool = True

    weights_: np.ndarray = dataclasses.field(init=False)
    weight_names_: list[str] = dataclasses.field(init=False)
    _uncertainty_: Uncertainty | None = dataclasses.field(init=False)
    _losses: ClassVar[dict[str, Loss]]
    _default_max_iter: ClassVar[int]
    # As for a splitter, groups that are routed to a search reach the fit without being asked for.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to the rows X and their y. A row of weight w counts as w rows.

        Rows with one label in `groups` belong together, as a patient's do. Nothing is then chosen
        or calibrated on a row whose group was in the fit, so uncertainty is that for a new group.

        If it fails or is interrupted, the estimator stays as it was.
        """
        model = self._unfitted()
        with widest_precision():
            alpha = model._given_alpha()
            model._fit(model._read_training(X, y, sample_weight), groups, alpha)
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
        with widest_precision():
            changes = self._predictor_.importances(self._coding_)
        if changes is None:
            raise AttributeError("feature_importances_ needs a fit on a table, by this release.")
        return changes / changes.sum() if changes.any() else np.full(len(changes), 1 / len(changes))

    # The steps of a fit.

    def _plan(self, training: Training) -> None:
        """Settle how the fit is to be held, or refuse it as too large, before any long work."""

    @abc.abstractmethod
    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        """The family's part, which may set attributes that hold for every alpha."""

    @abc.abstractmethod
    def _calibrate(
        self, training: Training, repeats: Repeats, held_out: Callable[[Holdout], HeldOut]
    ) -> None:
        """Keep what turns f + b into an answer, and says how sure it is."""

    def _fit(self, given: Training, groups: Any, alpha: float | None) -> None:
        _, training, _, repeats, prepared = setup = self._set_up(given, groups)
        problem, found = prepared.pose(training), None
        if alpha:
            result = self._solver()(problem, alpha, training.weight)
        else:
            alpha, found = self._select(training, repeats.holdout, prepared, problem)
            alpha, result = self._solver().within_precision(problem, alpha, training.weight)
            if prepared.checks_alpha:
                alpha, result, found = self._checked(setup, problem, alpha, result)
        self._finish(setup, problem, result, alpha, found)

    def _checked(
        self, setup: Setup, problem: PendingFit, alpha: float, result: Any
    ) -> tuple[float, Any, HeldOut]:
        """Or a larger alpha, where uneven noise or long tails have led a likelihood to overfit."""
        posed, holdout, y = self._solver().posed(problem), setup.repeats.holdout, setup.training.y
        found = held_out_values(posed, holdout, y, result, alpha)
        if not (larger := against_overfitting(posed, holdout, y, alpha, found)):
            return alpha, result, found
        result = self._solver()(problem, larger, setup.training.weight)
        return larger, result, held_out_values(posed, holdout, y, result, larger)

    def _set_up(self, given: Training, groups: Any) -> Setup:
        self._plan(given)
        training, units = self._in_fit_units(given)
        repeats = self._repeats(training, groups)
        return Setup(given, training, units, repeats, self._prepare(training, repeats.holdout))

    def _in_fit_units(self, training: Training) -> tuple[Training, OutputUnits]:
        return training, OutputUnits()

    def _repeats(self, training: Training, groups: Any) -> Repeats:
        """Each fold has its share of the classes, or of the events."""
        labels = read_groups(groups, len(training.y))
        has_effects = bool(self._coding_ and self._coding_.numbered)
        return find_repeats(training, not is_regressor(self), labels, self.cv, has_effects)

    def _select(
        self, training: Training, holdout: Holdout, prepared: Prepared, problem: PendingFit
    ) -> tuple[float, HeldOut | None]:
        """Alpha; and the held-out values there, if choosing it has given them for all the rows."""
        if prepared.alpha and self.cv is None:
            return prepared.alpha, None
        part, rows = training, np.sort(holdout.sample(prepared.sample_rows))
        if len(rows) < np.count_nonzero(holdout.weight) and not holdout.has_own_folds:
            holdout = holdout.take(rows)
            problem = prepared.pose(part := training.take(rows)._replace(weight=holdout.weight))
        with _solving.fit_bar(None, "Choosing alpha", "alpha", self._flag("progress")) as bar:
            alpha, found = choose_alpha(self._solver().posed(problem), holdout, part.y, bar.update)
        return alpha, found if part is training else None

    def _finish(
        self, setup: Setup, problem: PendingFit, result: Any, alpha: float, found: HeldOut | None
    ) -> Self:
        given, training, units, repeats, prepared = setup
        self._keep(problem.finish(_solving.on_host(result), units), alpha)

        def held_out(holdout: Holdout) -> HeldOut:
            if prepared.held_out:
                values = prepared.held_out(holdout, alpha)
            elif found and holdout is repeats.holdout:
                values = found
            else:
                posed = self._solver().posed(problem)
                values = held_out_values(posed, holdout, training.y, result, alpha)
            return values._replace(scores=units(values.scores), optimism=prepared.optimism)

        self._calibrate(given, look_again(repeats, training, prepared.rates), held_out)
        return self

    def _keep(self, fitted: FittedModel, alpha: Any) -> None:
        self._predictor_, result, attributes = fitted
        self.__dict__.update(attributes)
        self.alpha_, self.result_, self._uncertainty_ = alpha, result, None
        self.intercept_ = self._predictor_.intercept
        if result.covariate_coef is not None:
            names = [self._coding_.names[j] for j in self._covariates_.positions]
            seasons = self._covariates_.seasons
            self.covariate_names_ = distinct([*names, *(seasons.names if seasons else ())])
            self.covariate_coef_ = result.covariate_coef[: len(self.covariate_names_)].T
        self.gap_ = float(result.gap.max())
        self.status_ = Status(int(result.status.max()))
        self.certified_ = bool(result.certified.all())
        self.n_iter_ = max(1, int(result.n_iter.max()))  # A closed form counts as one.

    def _keep_uncertainty(
        self,
        training: Training,
        repeats: Repeats,
        held_out: Callable[[Holdout], HeldOut],
        response: Response | None,
    ) -> None:
        """With a regressor's `response`. The predictor gets its variance too."""
        # Targets with an alpha each share the variance of their mean kernel, at the typical one.
        gamma = float(np.median(self.alpha_))
        gamma /= alpha_range.steepness(training, self._loss(), self._covariates_)
        gamma /= 1 if getattr(self, "squared", True) else 2
        found = held_out(holdout := repeats.for_new_rows)
        model, variance = self._predictor_.with_variance(training, holdout, gamma, found.variance)
        given = training, repeats, lambda x: found if x is holdout else held_out(x), variance
        self._predictor_ = model
        options = self._has_square_loss(), self._covariates_, self._dates()
        self._uncertainty_ = calibrate(model, response, *given, *options)

    def _dates(self) -> list[int]:
        """The coded columns along which the model looks for cycles, and its forecasts drift."""
        return []

    def _unfitted(self) -> Self:
        other = copy.copy(self)
        other.__dict__ = {name: x for name, x in vars(self).items() if not name.endswith("_")}
        return other

    def _with(self, **parameters: Any) -> Self:
        """A copy that shares its arrays, with other parameters."""
        other = copy.copy(self)
        other.__dict__.update(parameters)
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
        if isinstance(self.loss, Cox):
            raise ValueError("For the Cox loss, use MKLSurvival or StructuredSparseSurvival.")
        if isinstance(self.loss, Loss) and (is_classifier(self) or not self.loss.classifies):
            return self.loss
        raise ValueError(
            f"{type(self).__name__}'s loss must be one of {list(self._losses)}, or a suitable "
            f"instance from ltk_jax.losses such as Huber(1.0), not {self.loss!r}."
        )

    def _has_square_loss(self) -> bool:
        return isinstance(self._loss(), Square)

    def _is_scaled(self, by_default: bool = True) -> bool:
        """The option `scale`, where None means: only while alpha is being chosen."""
        if getattr(self, "scale", None) is None:
            return by_default and self.alpha is None
        return self._flag("scale")

    def _linear_factors(self, training: Training, is_scaled: bool) -> np.ndarray:
        """What standardises each coded column of a linear model, or else ones."""
        if not is_scaled:
            return np.ones(training.X.shape[1])
        mean, sizes = moments(training.X, training.weight)
        sizes = sizes if self._flag("fit_intercept") else np.hypot(mean, sizes)
        return 1 / np.where(sizes > 0, sizes, 1)

    def _options(self) -> dict[str, Any]:
        """The keywords that every call of a fit takes."""
        return {"loss": self._loss(), "fit_intercept": self._flag("fit_intercept")}

    def _solver(self) -> _solving.Solver:
        most = self._default_max_iter if self.max_iter is None else self.max_iter
        given = self._loss(), self.tol, most, self._flag("progress")
        return _solving.Solver(type(self).__name__, *given)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._values(self._read_X(X))

    def _values(self, rows: Rows) -> np.ndarray:
        """f + b."""
        with widest_precision():
            return self._predictor_(rows)

    def _responses(self, rows: Rows) -> np.ndarray:
        """What a plot of an effect shows."""
        return self._values(rows)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags
