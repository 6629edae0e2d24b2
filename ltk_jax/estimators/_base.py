"""What the eight estimators share: reading the data, calling a fit, and naming its result."""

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
from scipy.special import log_expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from ltk_jax._duality.bound import Status
from ltk_jax.estimators import _padding, _tables
from ltk_jax.losses import Hinge, Logistic, Loss, Square, SquaredHinge


def widest_precision() -> contextlib.AbstractContextManager[Any]:
    """Float64 for this thread and this block, if the device has it."""
    return jax.enable_x64(jax.default_backend() in ("cpu", "gpu"))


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


class Training(NamedTuple):
    """The data of a fit. Classes are -1 and +1 in `y`, with a column each if there are over two."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    task: np.ndarray | None = None


class Posed(NamedTuple):
    """A fit that waits for its alpha. Its functions can be differentiated.

    Attributes:
        solve: From alpha and an earlier result, or None, to a result.
        scores: From a result to its values at the training rows, and then at any padding.
        attributes: From a result to any fitted attributes that need the fit's large arrays.
    """

    solve: Callable[[Any, Any], Any]
    scores: Callable[[Any], jax.Array]
    attributes: Callable[[Any], dict[str, Any]] = lambda result: {}


@dataclasses.dataclass(eq=False, repr=False)
class Estimator(BaseEstimator, abc.ABC):
    """A family of fits, for `Classifier` or `Regressor` to give a meaning to y."""

    alpha: Any = 1.0
    _: dataclasses.KW_ONLY
    loss: Any = "square"
    fit_intercept: bool = True
    tol: float | None = None
    max_iter: int | None = None

    weights_: np.ndarray = dataclasses.field(init=False)
    weight_names_: list[str] = dataclasses.field(init=False)
    _losses: ClassVar[dict[str, Loss]]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to the rows X and their y. A row of weight w counts as w rows."""
        training = self._read_training(X, y, sample_weight)
        with widest_precision():
            posed, alpha = self._pose(training), self._alpha(training)
            return self._finish(training, posed, posed.solve(alpha, None), alpha)

    @property
    def named_weights_(self) -> dict[str, float]:
        """Each of `weights_` that is not zero, by name, with the heaviest first."""
        check_is_fitted(self)
        order = np.argsort(-self.weights_, kind="stable")
        return {self.weight_names_[j]: float(self.weights_[j]) for j in order if self.weights_[j]}

    @abc.abstractmethod
    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `y` and `weight` of a `Training`."""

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

    def _read_X(self, X: Any, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """The features, and each row's task if there are tasks."""
        # A table's wrong columns explain more than its values do; an array's wrong rank, likewise.
        X = X if hasattr(X, "columns") else _tables.read_numbers(X, self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return _tables.read_numbers(X, self) if hasattr(X, "columns") else X, None

    def _read_training(self, X: Any, y: Any, sample_weight: Any) -> Training:
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)  # A fit that fails must not leave half of each model.
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        rows, task = self._read_X(X, reset=True)
        targets, weight = self._read_y(y, sample_weight)
        if len(rows) != len(targets):
            raise ValueError(f"X has {len(rows)} rows but y has {len(targets)}: they must match.")
        return Training(rows, targets, weight, task)

    def _alpha(self, training: Training) -> Any:
        alpha = self.alpha
        alpha = alpha.item() if getattr(alpha, "shape", None) == () else alpha
        if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < np.inf:
            raise ValueError(
                f"alpha must be one positive, finite number, not {alpha!r}. To choose among "
                "several, use ltk_jax.tuning.cross_validate."
            )
        return float(alpha)

    def _loss(self) -> Loss:
        if isinstance(self.loss, str) and self.loss in self._losses:
            return self._losses[self.loss]
        if isinstance(self.loss, Loss) and (
            isinstance(self, Classifier) or not self.loss.classifies
        ):
            return self.loss
        raise ValueError(
            f"{type(self).__name__}'s loss must be one of {list(self._losses)}, or a suitable "
            f"instance from ltk_jax.losses such as Huber(1.0), not {self.loss!r}."
        )

    def _flag(self, name: str) -> bool:
        if not isinstance(value := getattr(self, name), bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
        return bool(value)

    def _options(self, weight: np.ndarray) -> dict[str, Any]:
        """The keywords that every fit takes, for rows that are padded by `row_cycle`."""
        return {
            "loss": self._loss(),
            "sample_weight": _padding.with_zero_rows(weight),
            "fit_intercept": self._flag("fit_intercept"),
            "tol": self.tol,
        } | ({} if self.max_iter is None else {"max_iter": self.max_iter})

    def _column_names(self) -> list[str]:
        default = (f"x{j}" for j in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default))

    def _finish(self, training: Training, posed: Posed, result: Any, alpha: float) -> Self:
        self.__dict__.update(on_host(posed.attributes(result)))
        result = self._keep(training, on_host(result))
        self.alpha_ = alpha
        self.intercept_ = result.intercept[()]
        self.gap_ = float(result.gap.max())
        self.status_ = Status(int(result.status.max()))
        self.certified_ = bool(result.certified.all())
        self.n_iter_ = int(result.n_iter.max())
        self.result_ = result
        return self

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows, task = self._read_X(X, reset=False)
        with widest_precision():
            return self._values(rows, task)

    def _with(self, **parameters: Any) -> Self:
        """A copy that shares its arrays, with other parameters."""
        other = copy.copy(self)
        other.__dict__.update(parameters)
        return other

    def _tunable(self, training: Training) -> dict[str, Any]:
        """The parameters in which `_pose` and its `solve` can be differentiated."""
        return {"alpha": self._alpha(training)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")


def _is_logistic(estimator: Estimator) -> bool:
    if isinstance(estimator.loss, Logistic) or str(estimator.loss) == "logistic":
        return True
    raise AttributeError('Probabilities need loss="logistic".')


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
        """The label of each row, (m,)."""
        scores = self._scores(X)
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0) * 1]

    @available_if(_is_logistic)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability against the rest, scaled to sum to 1, (m, classes).

        Only the logistic loss has this method.
        """
        scores = self._scores(X)
        scores = scores if scores.ndim == 2 else np.stack([-scores, scores], axis=1)
        return softmax(log_expit(scores), axis=1)

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        classes, index = _tables.read_classes(y)
        weight = _tables.read_sample_weight(sample_weight, len(index))
        totals = np.bincount(index, weight)
        factors = _tables.weight_of_each_class(self.class_weight, classes, totals)
        if len(counted := classes[totals * factors > 0].tolist()) < 2:
            where = "y" if len(classes) == 1 else "y, among the rows with a positive weight,"
            raise ValueError(
                f"A classifier needs two classes or more, but {where} has {len(counted)} class: "
                f"{counted}."
            )
        self.classes_ = classes
        signs = np.where(index[:, None] == np.arange(len(classes)), 1.0, -1.0)
        return signs[:, 1] if len(classes) == 2 else signs, weight * factors[index]


class Regressor(RegressorMixin, Estimator):
    """One output, or several."""

    _losses: ClassVar[dict[str, Loss]] = {"square": Square()}

    def predict(self, X: Any) -> np.ndarray:
        """f + b at each row: (m,), or (m, k) for several outputs."""
        return self._scores(X)

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        y = _tables.read_responses(y)
        return y, _tables.read_sample_weight(sample_weight, len(y))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
