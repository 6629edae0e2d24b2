"""The third meaning of y, beside classes and responses: the time to an event, or to censoring."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ltk_jax._base.inputs import _as_real, raise_first
from ltk_jax._selection.alpha import mean_loss, walk
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.repeats import Repeats
from ltk_jax._selection.survival import SignedCox, concordance, log_hazards, martingale_residuals
from ltk_jax._selection.training import AlphaRange, Training
from ltk_jax._tables.targets import read_responses, read_sample_weight
from ltk_jax.estimators._base import Estimator
from ltk_jax.estimators._mkl_model import MKLModel
from ltk_jax.estimators._problem import PendingFit, Prepared
from ltk_jax.estimators._sparse import _Sparse
from ltk_jax.losses import Cox, Loss, Square

# The first, least and greatest ridge to try on standard columns. At 8, a coefficient's prior
# deviation is 1/4, which is a hazard ratio of 1.3.
_RIDGES = 8, 0.1, 1e4
# With fewer events than this for each column, a kernel that has seen a row flatters its fit.
_FEW_EVENTS = 10


def _read_times(y: Any) -> np.ndarray:
    """(m, 2), from such an array, a table or a dict of `time` and `event`, or records."""
    fields = getattr(getattr(y, "dtype", None), "names", None)
    names = list(fields or getattr(y, "column_names", None) or getattr(y, "columns", ()))
    if {"time", "event"} <= set(y if isinstance(y, dict) else names):
        names = ["time", "event"]
    elif fields and len(fields) == 2:  # scikit-survival's, in which the event is the boolean
        names.sort(key=lambda name: y.dtype[name].kind == "b")
    elif np.ndim(y) != 2 or np.shape(y)[1] != 2:
        raise ValueError(
            "y must have two columns, the time and then 1 for an event or 0 if censored; or be a "
            f"table with the columns 'time' and 'event'. It has shape {np.shape(y)}."
        )
    columns = [y[name] for name in names] if names else np.asarray(y).T
    return np.column_stack([read_responses(column) for column in columns])


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Survival(Estimator):
    """Cox's model. A `Training` holds each time as one number, which is negative if censored."""

    loss: ClassVar[str] = "cox"  # type: ignore[misc]
    # The baseline hazard takes an intercept's place, so columns are centred as for one.
    fit_intercept: ClassVar[bool] = True  # type: ignore[misc]
    _losses: ClassVar[dict[str, Loss]] = {"cox": SignedCox()}

    def predict(self, X: Any) -> np.ndarray:
        """The log risk z of each row, (m,), up to a constant. A higher one has its event sooner."""
        return self._scores(X)

    def predict_survival(self, X: Any, times: Any) -> np.ndarray:
        """The probability that each row outlasts each time, (m, len(times)).

        It is exp(-H(t) exp(z)), with Breslow's estimate of H, which is flat after the last event.
        """
        times = _as_real(times, "times")
        if times.ndim != 1 or np.isnan(times).any():
            raise ValueError("times must be a flat list of numbers, with none missing.")
        z, steps = self.predict(X), np.searchsorted(self.event_times_, times, side="right")
        with np.errstate(over="ignore"):
            return np.exp(-np.exp(z[:, None] + np.append(-np.inf, self._log_hazards_)[steps]))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Harrell's concordance: the share of comparable pairs that `predict` puts in order."""
        z, (y, weight) = self.predict(X), self._read_y(y, sample_weight)
        self._check_rows(len(z), len(y))
        return concordance(y, z, weight)

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        weight = read_sample_weight(sample_weight, len(y := _read_times(y)))
        raise_first(Cox._target_faults(y, weight > 0))
        return np.copysign(y[:, 0], y[:, 1] - 0.5), weight

    def _calibrate(
        self, training: Training, repeats: Repeats, held_out: Callable[[Holdout], HeldOut]
    ) -> None:
        z = self._predictor_(training.rows)
        self.event_times_, self._log_hazards_ = log_hazards(training.y, z, training.weight)

    # A family's own steps, which take Cox's loss near z = 0 for a square loss on its residuals.

    def _as_regression(self, training: Training) -> tuple[Any, Training]:
        """The family's part of this estimator, and its rows."""
        residuals = martingale_residuals(training.y, training.weight)
        return super(Survival, self._with(loss=Square())), training._replace(y=residuals / 2)

    def _alphas(self, training: Training, *more: Any) -> AlphaRange:
        family, training = self._as_regression(training)
        return family._alphas(training, *more)

    def _pose(self, training: Training, *more: Any) -> PendingFit:
        """Its scores are centred, so that those of different folds can share a risk set."""
        problem = super()._pose(training, *more)  # type: ignore[misc]

        def scores(result: Any, weight: np.ndarray) -> Any:
            values = problem.scores(result, weight)
            return values - values[: len(weight)] @ (weight / weight.sum())

        return problem._replace(scores=scores)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class StructuredSparseSurvival(Survival, _Sparse):
    """Cox's linear model, with coefficients that are sparse in a pattern that a set prescribes.

    It minimises `losses.Cox` plus alpha Omega(beta | Lambda) + ridge ||beta||^2, by `fit_sparse`.
    y is (m, 2), the time and then 1 for an event or 0 if censored; or a table with the columns
    `time` and `event`; or scikit-survival's records.

    Args:
        alpha: None chooses it, by the partial likelihood of held-out rows.
        ridge: None chooses it along with alpha, and is 0 if alpha is given.
        constraint, squared, scale, groups, unpenalized, positive: As in
            `StructuredSparseRegressor`, which also lists the other fitted attributes.
        cv, tol, max_iter, memory_budget, progress: Likewise.

    Attributes:
        coef_: The log hazard ratios, in the columns' own units, (d,).
        ridge_: The ridge that was used.
        event_times_: The distinct times of the training rows' events.

    >>> import numpy as np
    >>> X = (rng := np.random.default_rng(0)).normal(size=(60, 3))
    >>> y = {"time": rng.exponential(np.exp(-2 * X[:, 1])), "event": rng.random(60) < 0.8}
    >>> model = StructuredSparseSurvival(alpha=15).fit(X, y)
    >>> list(model.named_weights_), model.predict_survival(X, [0.5, 1, 2]).shape
    (['x1'], (60, 3))
    """

    ridge: Any = None

    def _ridge(self) -> Any:
        return self.ridge_

    def _alphas(self, training: Training, *more: Any) -> AlphaRange:
        """A model of zeros ranks nobody, so a ridge that is chosen does that last shrinking."""
        alphas = super()._alphas(training)
        is_capped = self.ridge is None and not self.squared
        return alphas._replace(highest=4 * alphas.start) if is_capped else alphas

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        prepared = super()._prepare(training, holdout)
        self.ridge_ = 0.0 if self.ridge is None else self.ridge
        if self.ridge is not None or self.alpha is not None or not holdout.folds():
            return prepared

        def trial(ridge: float, _: Any) -> tuple[float, float]:
            problem = self._with(ridge_=ridge)._pose(training)
            alpha, found = self._select(training, holdout, prepared, problem)
            assert found is not None
            given = training.y[found.rows], found.scores, holdout.importance[found.rows]
            return mean_loss(self._loss(), *given), alpha

        unit = self._column_variance(training) or 1.0
        start, lowest, highest = (unit * ridge for ridge in _RIDGES)
        self.ridge_, alpha = walk(trial, AlphaRange(start, lowest, highest, step=4, patience=1))
        return prepared._replace(alpha=alpha)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLSurvival(Survival, MKLModel):
    """Cox's model with a log risk f that learns which kernels, on which views, to combine.

    It minimises `losses.Cox` plus alpha ||f||^2 over f and the kernels' weights, by `fit_mkl`. With
    no `kernels`, the marginal likelihood of the martingale residuals chooses the kernel, and the
    certified fit is that of f. y is as for `StructuredSparseSurvival`.

    Args:
        alpha: None chooses it, by the partial likelihood of held-out rows.
        kernels, views, unpenalized, scale, tune_kernels, p, constraint, squared: As in
            `MKLRegressor`, which also lists the other fitted attributes.
        n_components, approximation, random_state, cv, tol, max_iter: Likewise.
        memory_budget, progress: Likewise.

    Attributes:
        event_times_: The distinct times of the training rows' events.

    >>> import numpy as np
    >>> X = (rng := np.random.default_rng(0)).normal(size=(60, 3))
    >>> y = {"time": rng.exponential(np.exp(-2 * X[:, 0])), "event": rng.random(60) < 0.8}
    >>> model = MKLSurvival(views={"signal": [0], "noise": [1, 2]}).fit(X, y)
    >>> max(model.view_weights_, key=model.view_weights_.get), model.score(X, y) > 0.75
    ('signal', True)
    """

    def _select(
        self, training: Training, holdout: Holdout, prepared: Prepared, problem: PendingFit
    ) -> tuple[float, HeldOut | None]:
        """Where events are few, each fold chooses its kernel again."""
        is_chosen, events = self.kernels is None or self.tune_kernels, np.sum(training.y > 0)
        if not is_chosen or events >= _FEW_EVENTS * self.n_features_in_:
            return super()._select(training, holdout, prepared, problem)
        problems: dict[bytes, PendingFit] = {}

        def of_fold(weight: np.ndarray) -> PendingFit:
            if (key := weight.tobytes()) not in problems:
                importance = holdout.importance * (weight > 0)
                part = dataclasses.replace(holdout, weight=weight, importance=importance, cv=None)
                problems[key] = self._with()._prepare(training, part).pose(training)
            return problems[key]

        by_fold = problem._replace(
            fit=lambda alpha, weight, **stopping: of_fold(weight).fit(alpha, weight, **stopping),
            scores=lambda result, weight: of_fold(weight).scores(result, weight),
        )
        return super()._select(training, holdout, prepared, by_fold)

    def _for_least_squares(self, training: Training) -> Training:
        return self._as_regression(training)[1]
