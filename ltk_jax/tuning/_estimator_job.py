"""An estimator with its data, for tuning. Only this part of it needs scikit-learn."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from sklearn.base import clone, is_classifier

from ltk_jax._duality.continuation import Continuation
from ltk_jax._tables.targets import read_sample_weight
from ltk_jax.estimators._base import Estimator, Setup, widest_precision
from ltk_jax.estimators._problem import PendingFit
from ltk_jax.tuning._jobs import Job, Weights, strata_of


class EstimatorJob(Job):
    """One of the library's estimators, which is cloned."""

    def __init__(self, estimator: Any, data: tuple[Any, ...], options: dict[str, Any]) -> None:
        if len(data) != 2 or not set(options) <= {"sample_weight", "groups"}:
            raise ValueError(
                "An estimator takes X, y and at most sample_weight and groups. Set its other "
                "options on it."
            )
        # With a number for alpha, it reads the data as it will in each of the fits.
        self.estimator, self.data = clone(estimator).set_params(alpha=1.0, progress=False), data
        self.progress, self.groups = estimator.progress, options.get("groups")
        self.training = self.estimator._read_training(*data, options.get("sample_weight"))
        # Errors are weighted by these alone: `class_weight` belongs to the fit.
        self.weight = read_sample_weight(options.get("sample_weight"), len(self.training.y))
        self.y, self.loss = self.training.y, estimator._loss()
        self.strata = strata_of(self.y, is_classifier(estimator), self.training.task)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return widest_precision()

    def fits(self, gammas: Sequence[float]) -> Iterator[Any]:
        setup = (model := self.estimator._with())._set_up(self.training, self.groups)
        problem = setup.prepared.pose(setup.training)
        for alpha, result in zip(gammas, _along(model, setup, problem, gammas), strict=True):
            fitted = model._with(alpha=alpha)._finish(setup, problem, result, alpha, None)
            yield fitted._with(progress=self.progress)

    def on_fold(self, fold: Weights) -> tuple[Estimator, Setup]:
        """An estimator that has read, and made its choices from, the fold's own rows."""
        model = self.estimator._unfitted()._with(cv=None)
        training = model._read_training(*self.data, fold[0], scored=fold[1] > 0)
        return model, model._set_up(training, self.groups)

    def scores(self, gammas: Sequence[float], fold: Weights) -> Iterator[Any]:
        return self.scores_along(*self.on_fold(fold), gammas)

    def scores_along(self, model: Estimator, setup: Setup, alphas: Any, **tuned: Any) -> Any:
        """The values at every row for each alpha, with some parameters `tuned`."""
        problem, weight = setup.prepared.pose(setup.training, **tuned), setup.training.weight
        fits = _along(model, setup, problem, alphas)
        return (problem.scores(fit, weight)[: len(weight)] for fit in fits)


def _along(model: Estimator, setup: Setup, problem: PendingFit, alphas: Any) -> Iterator[Any]:
    solve, weight = model._solver(), setup.training.weight
    return Continuation().along(alphas, lambda alpha, init: solve(problem, alpha, weight, init))
