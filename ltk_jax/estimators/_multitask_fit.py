"""The fit of the multi-task estimators, once their rows and tasks are read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.columns import moments
from ltk_jax._base.inputs import is_traced
from ltk_jax._multitask.arguments import TaskArguments
from ltk_jax._multitask.fit import fit_task_clusters, fit_task_features, fit_task_mixture
from ltk_jax._multitask.mixture import common_part
from ltk_jax._multitask.pooled import PooledModel, constant_for, with_constant, with_intercepts
from ltk_jax._multitask.solve import MAX_ITER, fits_along
from ltk_jax._multitask.structures import SharedFeatures
from ltk_jax._selection import alpha_range
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import AlphaRange, Training
from ltk_jax.estimators._base import Estimator, distinct
from ltk_jax.estimators._linear_predictors import TaskPredictor, task_values
from ltk_jax.estimators._problem import (
    WORTH_A_WARM_START,
    FittedModel,
    OutputUnits,
    PendingFit,
    Prepared,
)
from ltk_jax.estimators._roles import Regressor
from ltk_jax.estimators._solving import on_host
from ltk_jax.tasks import CommonAndIndependent, EigenvalueBounds, Schatten


def stacked(fits: Sequence[Any]) -> Any:
    """One result, with a first axis over the fits if there are several."""
    stack = jnp.stack if is_traced(fits) else np.stack
    return fits[0] if len(fits) == 1 else jax.tree.map(lambda *x: stack(x), *fits)


def unstacked(result: Any) -> list[Any]:
    if result.objective.ndim == 0:
        return [result]
    return [jax.tree.map(lambda x, j=j: x[j], result) for j in range(len(result.objective))]


def _typical_task(fit: Any) -> np.ndarray:
    """The coefficients and then the intercept that `fit_new_tasks` gives a task with no rows."""
    factors = 1.0 if fit._column_factors is None else fit._column_factors
    if typical := fit._typical:
        return np.append(typical.coef * factors, typical.level - typical.coef @ typical.mean_row)
    is_pair = getattr(fit, "_scale", None) is not None
    coef = common_part(fit.coef, fit.weights, fit._scale) if is_pair else fit.coef.mean(axis=0)
    return np.append(coef, fit.intercept.mean())


def typical_tasks(result: Any) -> tuple[np.ndarray, np.ndarray]:
    """`coef` and `intercept` of one more task, in each of the fits."""
    typical = np.reshape(
        list(map(_typical_task, unstacked(result))), (*result.objective.shape, 1, -1)
    )
    return typical[..., :-1], typical[..., -1]


def in_units(units: OutputUnits, coef: np.ndarray, intercept: np.ndarray) -> tuple[Any, Any]:
    """Outputs lie on the first axis: as the tasks, or as a fit each."""
    return (coef.T * units.factor).T, units(intercept.T).T


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MultiTaskFit(Estimator):
    """The options that relate the tasks."""

    structure: Any = "full"
    n_clusters: int = 2
    scale: bool | None = None

    tasks_: np.ndarray = dataclasses.field(init=False)
    _default_max_iter: ClassVar[int] = MAX_ITER

    def _fit_function(self) -> Callable[..., Any]:
        structure = self.structure
        name = structure if isinstance(structure, str) else None
        if name in ("full", "diagonal") or isinstance(structure, Schatten | EigenvalueBounds):
            return functools.partial(fit_task_features, structure=structure)
        if name == "clusters":
            return functools.partial(fit_task_clusters, n_clusters=self.n_clusters)
        if name == "common":
            return functools.partial(fit_task_mixture, task_kernels=CommonAndIndependent())
        if isinstance(structure, CommonAndIndependent) or np.ndim(structure) == 3:
            return functools.partial(fit_task_mixture, task_kernels=structure)
        raise ValueError(
            'structure must be "full", "diagonal", "common", "clusters", a set from ltk_jax.tasks, '
            f"or a stack of task kernels (n, T, T), not {structure!r}."
        )

    def _shares_features(self) -> bool:
        return getattr(self._fit_function(), "func", None) is fit_task_features

    def _outputs_are_tasks(self, training: Training) -> bool:
        return training.task is None and isinstance(self, Regressor) and training.y.ndim == 2

    def _plan(self, training: Training) -> None:
        (m, d), k = training.X.shape, training.y[0].size
        is_shared = self._outputs_are_tasks(training)
        if training.task is None:
            self.tasks_ = np.arange(k if is_shared else 1)
        T, fits = len(self.tasks_), 1 if is_shared else k
        copies = T if is_shared and not self._has_square_loss() else 1
        entries = 10 * m * d * copies + 30 * (m * k + T * d) + (4 + 4 * fits) * min(m, d) * d
        if np.ndim(self.structure) == 3:
            entries += 4 * min(m * (T if is_shared else 1), T * d) ** 2
        self._require(8 * entries, f"{m:,} rows of {d:,} columns in {T:,} tasks")

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        self._column_factors_ = self._linear_factors(training, self._is_scaled())
        return Prepared(functools.partial(self._pose, holdout.sample(np.inf)))

    def _pose(self, distinct_rows: np.ndarray, training: Training) -> PendingFit:
        X = training.X * self._column_factors_

        def alphas() -> AlphaRange:
            """From where noise and signal are alike, however many rows there are."""
            variances = moments(X, training.weight)[1] ** 2
            size = variances.mean() if self._shares_features() else variances.sum()
            found = alpha_range.for_squared_norm(training, self._loss(), self._covariates_, size)
            return found._replace(start=found.highest / len(distinct_rows) / 10, step=3.0)

        given = alphas, functools.partial(self._fitted, training)
        pose_on: Any = self._pose_on
        if self._shrinks_intercepts(training):
            pose_on = functools.partial(self._pose_around_pooled, distinct_rows)
        problem = pose_on(training._replace(X=X), *given)
        is_diagonal = isinstance(self.structure, str) and self.structure == "diagonal"
        if len(X) >= X.shape[1] or is_diagonal or isinstance(self.structure, EigenvalueBounds):
            return problem

        def on_span() -> PendingFit:
            """With more columns than rows, their span gives the same values in less memory."""
            span = np.linalg.qr((X - X[training.weight.argmax()] * self.fit_intercept).T, mode="r")
            return pose_on(training._replace(X=np.transpose(span)), *given)

        return problem._replace(for_folds=functools.cache(on_span))

    def _pose_on(self, training: Training, alphas: Any, finish: Any) -> PendingFit:
        m, T, rows = len(training.X), len(self.tasks_), padding.row_cycle(len(training.X))
        X, y, is_shared = training.X[rows], training.y[rows], self._outputs_are_tasks(training)
        task = np.zeros(len(rows), int) if training.task is None else training.task[rows]
        columns = [y] if is_shared else y.reshape(len(y), -1).T

        def scores(result: Any, weight: np.ndarray) -> Any:
            models = result.coef, result.intercept
            if not is_traced(result):
                models = on_host(models)
                if (absent := np.bincount(task[:m], weight, T) == 0).any() and not is_shared:
                    coef, intercept = typical_tasks(on_host(result))
                    models[0][..., absent, :], models[1][..., absent] = coef, intercept
            return task_values(X, None if is_shared else task, *models)

        data = X, lambda _: columns, None if is_shared else task, self._flag("fit_intercept")
        return self._pending(training, *data, scores, alphas, finish)

    def _shrinks_intercepts(self, training: Training) -> bool:
        is_named = isinstance(self.structure, str) and self.structure != "clusters"
        is_plain = isinstance(self, Regressor) and self._has_square_loss() and self.fit_intercept
        return is_named and is_plain and self.alpha is None and training.task is not None

    def _pose_around_pooled(
        self, distinct_rows: np.ndarray, training: Training, alphas: Any, finish: Any
    ) -> PendingFit:
        """Under "diagonal" the pooled model has no slopes, so that columns can still be dropped."""
        m, T, rows = len(training.X), len(self.tasks_), padding.row_cycle(len(training.X))
        center, level = (np.average(x, 0, training.weight) for x in training[:2])
        some = training.take(distinct_rows)
        constant = constant_for(
            some.X - center, (some.y - level).reshape(len(some.y), -1), some.task
        )
        X, task = with_constant(training.X[rows], center, constant), training.task[rows]  # type: ignore[index]
        columns, known = training.y[rows].reshape(len(rows), -1).T, dict[bytes, Any]()
        gammas: list[Any] = []  # The last is that of the fit that is kept.

        def pooled(weight: np.ndarray) -> list[PooledModel]:
            if (key := weight.tobytes()) not in known:
                own = padding.with_zero_rows(weight), self.structure != "diagonal"
                known[key] = [PooledModel.of(X, y, *own) for y in columns]
            return known[key]

        def residuals(weight: np.ndarray) -> list[np.ndarray]:
            return [y - model(X) for y, model in zip(columns, pooled(weight), strict=True)]

        def scores(result: Any, weight: np.ndarray) -> Any:
            coef, absent = np.array(result.coef), np.bincount(task[:m], weight, T) == 0
            coef[..., absent, :] = coef[..., ~absent, :].mean(axis=-2, keepdims=True)
            values = task_values(X, task, coef, 0 * coef[..., 0])
            return values + np.transpose([x(X) for x in pooled(weight)]).reshape(values.shape)

        def whole(result: Any, units: OutputUnits) -> FittedModel:
            given = center, constant, (gammas[-1], int(np.count_nonzero(training.weight)))
            pairs = zip(unstacked(result), pooled(training.weight), strict=True)
            return finish(stacked([with_intercepts(x, own, *given) for x, own in pairs]), units)

        problem = self._pending(training, X, residuals, task, False, scores, alphas, whole)

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            gammas.append(alpha)
            return problem.fit(alpha, weight, **stopping)

        return problem._replace(fit=fit)

    def _pending(
        self,
        training: Training,
        X: np.ndarray,
        targets: Any,
        task: Any,
        has_intercept: bool,
        scores: Any,
        alphas: Any,
        finish: Any,
    ) -> PendingFit:
        """On the padded rows X, with a fit for each y that `targets(weight)` lists."""
        (m, d), T, table, loss = training.X.shape, len(self.tasks_), jax.device_put(X), self._loss()
        work = 20 * m * d * training.y[0].size + 20 * T * d * min(T, d)
        options = {"task": task, "n_tasks": T, "loss": loss, "fit_intercept": has_intercept}
        solve = functools.partial(self._fit_function(), table, **options)

        def fit(alpha: Any, weight: Any, init: Any, **stopping: Any) -> Any:
            columns = targets(weight)
            starts = [None] * len(columns) if init is None else unstacked(init)
            given = {"gamma": alpha, "sample_weight": padding.with_zero_rows(weight), **stopping}
            return stacked(
                [solve(y, init=x, **given) for y, x in zip(columns, starts, strict=True)]
            )

        def along(alphas: Any, weight: Any, tol: float, needed: int, max_iter: Any) -> Any:
            relate = functools.partial(SharedFeatures.of, self.structure)
            rest = relate, loss, padding.with_zero_rows(weight), has_intercept
            each = (
                TaskArguments.of((table, y, task, alphas[0], T), *rest) for y in targets(weight)
            )
            paths = [fits_along(given, alphas / alphas[0], tol, max_iter) for given in each]
            return map(stacked, zip(*paths, strict=True))

        # A path saves the cost of posing each fit, but Ctrl-C cannot stop one of its fits.
        is_long = work > WORTH_A_WARM_START
        path = along if self._shares_features() and not is_long else None
        return PendingFit(fit, scores, alphas, finish, work, starts_warm=is_long, along=path)

    def _fitted(self, training: Training, result: Any, units: OutputUnits) -> FittedModel:
        (m, d), source, fits = training.X.shape, self._coding_.source, unstacked(result)
        found: dict[str, Any] = {"coef_names_": distinct(self._coding_.names), "_units_": units}
        if hasattr(result, "clusters"):
            found["clusters_"] = np.reshape([x.clusters() for x in fits], result.intercept.shape)
        factors = self._column_factors_
        changes = {"_column_factors": factors if self._is_scaled() else None}
        for j, x in enumerate(fits):
            changes |= {"coef": x.coef * factors, "dual_coef": x.dual_coef[:m]}
            fits[j] = dataclasses.replace(x, **changes)
        result = stacked(fits)
        if hasattr(result, "_kernel"):
            positions = self._feature_positions()
            diagonal = result._kernel.diagonal().reshape(-1, d).mean(axis=0)
            weights = np.bincount(source, diagonal, self.n_features_in_)[positions]
            names = distinct(np.array(self._column_names())[positions].tolist())
        else:
            weights = np.atleast_2d(result.weights).mean(axis=0)
            names = [f"task kernel {j}" for j in range(len(weights))]
            names = names if np.ndim(self.structure) == 3 else ["common", "independent"]

        coef, intercept = in_units(units, result.coef, result.intercept)
        mean, variances = moments(training.X, training.weight)[0], np.zeros(self.n_features_in_)
        for j, own in self._coding_.by_column().items():
            rows = training.X[:, own] - mean[own]
            part = task_values(rows, training.task, coef[..., own], 0 * intercept)
            variances[j] = np.sum(training.weight @ part**2)
        typical = in_units(
            OutputUnits() if training.task is None else units, *typical_tasks(result)
        )
        novelty = np.r_[np.zeros(len(self.tasks_)), 1]
        found |= {"coef_": coef, "weights_": weights, "weight_names_": names}
        return FittedModel(
            TaskPredictor(coef, intercept, variances, typical, novelty), result, found
        )
