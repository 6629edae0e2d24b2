"""What y means: classes and their probabilities, or responses and their intervals."""

import dataclasses
import numbers
from typing import Any, ClassVar

import numpy as np
from scipy.special import log_expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.columns import reciprocal
from ltk_jax._base.inputs import raise_first
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _calibration
from ltk_jax.estimators._base import Estimator, widest_precision
from ltk_jax.estimators._training import Training
from ltk_jax.losses import Hinge, Logistic, Loss, Poisson, Square, SquaredHinge

# Every fit holds at least this many arrays that are shaped like y.
_COPIES_OF_Y = 16


def _has_loss(estimator: Estimator, name: str) -> bool:
    loss = estimator.loss
    return (
        loss == name if isinstance(loss, str) else isinstance(loss, type(estimator._losses[name]))
    )


def _has_probabilities(estimator: Estimator) -> bool:
    if hasattr(estimator, "_link_") or _has_loss(estimator, "logistic"):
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
        """The label of each row, (m,): that of the largest score, and the largest probability."""
        scores = self._scores(X)
        if hasattr(self, "_link_"):  # Scores that differ by rounding may tie as probabilities.
            scores = _calibration.probabilities(scores, self._link_)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0) * 1]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, (m, classes), with the square loss or the logistic.

        They are calibrated on held-out values. The logistic loss with a given alpha has its own:
        each class's probability against the rest, scaled to sum to 1.
        """
        return self._probabilities(self._scores(X))

    def _responses(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        scores = super()._responses(X, task)
        return self._probabilities(scores) if hasattr(self, "predict_proba") else scores

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if hasattr(self, "_link_"):
            return _calibration.probabilities(scores, self._link_)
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
        index = found[index]
        factors = np.broadcast_to(self._class_factors_, len(known))[index]
        return self._signs(index), factors * _targets.read_sample_weight(sample_weight, len(index))

    def _signs(self, index: np.ndarray) -> np.ndarray:
        signs = np.where(index[:, None] == np.arange(len(self.classes_)), 1.0, -1.0)
        return signs[:, 1] if len(self.classes_) == 2 else signs

    def _strata(self, training: Training) -> np.ndarray:
        index = training.y.argmax(axis=1) if training.y.ndim == 2 else (training.y > 0) * 1
        return super()._strata(training) * len(self.classes_) + index

    def _needs_calibration(self) -> bool:
        return _has_loss(self, "square") or (_has_loss(self, "logistic") and self.alpha is None)

    def _calibrate(self, held_out: Training, scores: np.ndarray) -> None:
        self._link_ = _calibration.fit_link(scores, held_out.y, held_out.weight)


class Regressor(RegressorMixin, Estimator):
    """One output, or several."""

    _losses: ClassVar[dict[str, Loss]] = {"square": Square(), "poisson": Poisson()}

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """f + b at each row: (m,), or (m, k) for several outputs. The Poisson loss gives exp of it.

        With `return_std`, also the deviation of a new observation from it, in the same shape.
        """
        if not return_std:
            return self._mean(self._scores(X))
        mean, spread, residuals = self._with_spread(X)
        variance = np.average(residuals**2, axis=0, weights=self._residual_weights_)
        return mean, spread * np.sqrt(variance)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper), between which a new observation falls with probability `level`.

        The widths come from held-out residuals, and hold on average over rows like those of the
        fit. Each bound is shaped like `predict`.
        """
        if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
        mean, spread, residuals = self._with_spread(X)
        reach = spread * _calibration.half_width(residuals, self._residual_weights_, float(level))
        return np.maximum(mean - reach, 0 if self._loss().log_link else -np.inf), mean + reach

    def _mean(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(scores) if self._loss().log_link else scores

    def _responses(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        return self._mean(super()._responses(X, task))

    def _with_spread(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The predictions, their relative spread, and held-out residuals in units of their own."""
        check_is_fitted(self)
        if not hasattr(self, "_residuals_"):
            raise ValueError("This model, saved by an earlier release, has no residuals. Refit it.")
        with widest_precision():
            rows, task, _ = self._read_X(X)
            mean, (new, old) = self._responses(rows, task), self._spreads(rows, task)
        if self._loss().log_link:
            return mean, np.sqrt(mean), self._residuals_
        return mean, (new * np.ones(mean.shape).T).T, (self._residuals_.T / old).T

    def _spreads(self, X: np.ndarray, task: np.ndarray | None) -> tuple[Any, Any]:
        """What errors are proportional to: at the rows X, and at those of the residuals."""
        return 1.0, 1.0

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        y = _targets.read_responses(y)
        if self._loss().log_link:
            raise_first(self._loss().faults(y))
        return y, _targets.read_sample_weight(sample_weight, len(y))

    def _read_more_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        return self._read_y(y, sample_weight)

    def _needs_calibration(self) -> bool:
        return True

    def _calibrate(self, held_out: Training, scores: np.ndarray) -> None:
        mean, self._residual_weights_ = self._mean(scores), held_out.weight
        factors = reciprocal(np.sqrt(mean)) if self._loss().log_link else 1  # Pearson's
        self._residuals_ = (held_out.y - mean) * factors

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = _has_loss(self, "poisson")
        return tags
