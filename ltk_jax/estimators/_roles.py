"""What y means: classes and their probabilities, or responses and their intervals."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy.special import log_expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ltk_jax._base.columns import moments
from ltk_jax._base.inputs import raise_first
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.repeats import Repeats
from ltk_jax._selection.response import Response
from ltk_jax._selection.training import Rows, Training
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators._base import Estimator, widest_precision
from ltk_jax.estimators._problem import OutputUnits
from ltk_jax.losses import Hinge, Logistic, Loss, Poisson, Square, SquaredHinge

# Every fit holds at least this many arrays that are shaped like y.
_COPIES_OF_Y = 16


def _has_loss(estimator: Estimator, name: str) -> bool:
    loss = estimator.loss
    return (
        loss == name if isinstance(loss, str) else isinstance(loss, type(estimator._losses[name]))
    )


def _has_probabilities(estimator: Estimator) -> bool:
    if getattr(estimator, "_uncertainty_", None) or _has_loss(estimator, "logistic"):
        return True
    if _has_loss(estimator, "square") and not hasattr(estimator, "result_"):
        return True
    raise AttributeError('Probabilities need a fit with loss="square" or loss="logistic".')


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, Estimator):
    """Any labels. With more than two classes, each is set against the rest."""

    class_weight: Any = None

    _losses: ClassVar[dict[str, Loss]] = {
        "hinge": Hinge(),
        "squared_hinge": SquaredHinge(),
        "logistic": Logistic(),
        "square": Square(),
    }

    def decision_function(self, X: Any) -> np.ndarray:
        """f + b: (m,) in favour of `classes_[1]`, or with more than two classes (m, classes)."""
        return self._scores(X)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row, (m,): that of the largest probability, or else score."""
        positions = self._positions(X)
        return self.classes_[positions]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, (m, classes), with the square loss or the logistic.

        They are calibrated on held-out values. The logistic loss with a given alpha has its own:
        each class's probability against the rest, scaled to sum to 1.
        """
        check_is_fitted(self)
        return self._probabilities(self._read_X(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows that get their label, which is matched as in the fit."""
        found = self._positions(X)
        labels, index = _targets.read_labels(column_or_1d(y), "y")
        truth = _targets.find_labels(labels, self.classes_, "y")[index]
        return float(accuracy_score(truth, found, sample_weight=sample_weight))

    def _positions(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if self._uncertainty_:
            return self._probabilities(self._read_X(X), True).argmax(axis=1)
        scores = self._scores(X)
        return scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0) * 1

    def _responses(self, rows: Rows) -> np.ndarray:
        has_probabilities = hasattr(self, "predict_proba")
        return self._probabilities(rows, True) if has_probabilities else self._values(rows)

    def _probabilities(self, rows: Rows, order_only: bool = False) -> np.ndarray:
        if self._uncertainty_:
            with widest_precision():
                return self._uncertainty_.probabilities(self._predictor_, rows, order_only)
        scores = self._values(rows)
        scores = scores if scores.ndim == 2 else np.stack([-scores, scores], axis=1)
        return softmax(log_expit(scores), axis=1)

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        classes, index = _targets.read_classes(y)
        m, k = len(index), len(classes)
        self._require(8 * _COPIES_OF_Y * m * k, f"{m:,} rows of {k:,} classes")
        weight = _targets.read_sample_weight(sample_weight, m)
        totals = np.bincount(index, weight)
        factors = _targets.weight_of_each_class(self.class_weight, classes, totals)
        if len(counted := classes[totals * factors > 0].tolist()) < 2:
            where = "y" if len(classes) == 1 else "y, among the rows with a positive weight,"
            raise ValueError(
                f"A classifier needs two classes or more, but {where} has {len(counted)} class: "
                f"{counted}."
            )
        self.classes_, self._class_factors_ = classes, factors
        return self._signs(index), weight * factors[index]

    def _read_more_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        (labels, index), known = _targets.read_classes(y), self.classes_.tolist()
        found = _targets.find_labels(labels, self.classes_, "y")
        if new := labels[found == len(known)].tolist():
            raise ValueError(f"y holds the class {new[0]!r}, but the fit's classes are {known}.")
        index, weight = found[index], _targets.read_sample_weight(sample_weight, len(index))
        return self._signs(index), weight * self._class_factors_[index]

    def _signs(self, index: np.ndarray) -> np.ndarray:
        signs = np.where(index[:, None] == np.arange(len(self.classes_)), 1.0, -1.0)
        return signs[:, 1] if len(self.classes_) == 2 else signs

    def _calibrate(
        self, training: Training, repeats: Repeats, held_out: Callable[[Holdout], HeldOut]
    ) -> None:
        if _has_loss(self, "square") or (_has_loss(self, "logistic") and self.alpha is None):
            self._keep_uncertainty(training, repeats, held_out, None)


class Regressor(RegressorMixin, Estimator):
    """One output, or several."""

    _losses: ClassVar[dict[str, Loss]] = {"square": Square(), "poisson": Poisson()}

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """f + b at each row: (m,), or (m, k) for several outputs. The Poisson loss gives exp of it.

        With `return_std`, also the deviation of a new observation from it, in the same shape. With
        `return_cov`, also the covariance of new observations, (m, m) or (m, m, k). Its diagonal is
        the square of that deviation, and its correlations are a Gaussian process's.
        """
        check_is_fitted(self)
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        rows = self._read_X(X)
        if not return_cov:
            return self._spread(rows, None) if return_std else self._responses(rows)
        mean, std = self._spread(rows, None)
        m = len(mean)
        self._require(8 * (6 + mean[0].size) * m**2, f"the covariance of {m:,} rows")
        with widest_precision():
            relative = self._predictor_.covariance(rows) + np.eye(m)
        sizes = std.reshape(m, -1) / np.sqrt(relative.diagonal())[:, None]
        covariance = relative[..., None] * sizes * sizes[:, None]
        return mean, covariance.reshape(m, *mean.shape)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Normal draws of new observations, as by `return_cov`: (m, n_samples) or (m, k, n)."""
        mean, covariance = self.predict(X, return_cov=True)
        draw, m = check_random_state(random_state).multivariate_normal, len(mean)
        pairs = zip(mean.reshape(m, -1).T, covariance.reshape(m, m, -1).T, strict=True)
        draws = np.stack([draw(*pair, n_samples, check_valid="ignore").T for pair in pairs], axis=1)
        return draws.reshape(*mean.shape, n_samples).clip(0 if self._loss().log_link else -np.inf)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper), between which a new observation falls with probability `level`.

        The widths come from held-out residuals. They follow the noise, and grow far from the
        training rows, with a missing value and on a new task. Each bound is shaped like `predict`.
        """
        if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
        check_is_fitted(self)
        mean, reach = self._spread(self._read_X(X), float(level))
        return np.maximum(mean - reach, 0 if self._loss().log_link else -np.inf), mean + reach

    def _responses(self, rows: Rows) -> np.ndarray:
        return self._response_(self._values(rows))

    def _spread(self, rows: Rows, level: float | None) -> tuple[np.ndarray, np.ndarray]:
        if self._uncertainty_ is None:
            raise ValueError("This model holds no held-out residuals. Fit it again.")
        with widest_precision():
            return self._uncertainty_.spread(self._predictor_, self._response_, rows, level)

    def _in_fit_units(self, training: Training) -> tuple[Training, OutputUnits]:
        """To choose alpha, each output is stretched to the widest's spread, or for counts mean."""
        is_count, has_intercept = self._loss().log_link, self._flag("fit_intercept")
        if self.alpha is not None or training.y.ndim == 1 or (is_count and not has_intercept):
            return training, OutputUnits()
        mean, sizes = moments(training.y, training.weight)
        sizes = mean if is_count else sizes if has_intercept else np.hypot(mean, sizes)
        unit = np.where(sizes > 0, sizes / (sizes.max() or 1), 1)
        units = OutputUnits(shift=np.log(unit)) if is_count else OutputUnits(unit)
        return training._replace(y=training.y / unit), units

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        y = _targets.read_responses(y)
        if self._loss().log_link:
            raise_first(self._loss().faults(y))
        return y, _targets.read_sample_weight(sample_weight, len(y))

    def _calibrate(
        self, training: Training, repeats: Repeats, held_out: Callable[[Holdout], HeldOut]
    ) -> None:
        loss = self._loss()
        scores = self._predictor_(training.rows) if loss.log_link and self.alpha is None else None
        self._response_ = Response.of(loss, training.y, training.weight, scores)
        self._keep_uncertainty(training, repeats, held_out, self._response_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = _has_loss(self, "poisson")
        return tags
