"""The estimators with a linear model for each task, and a learned relation between the tasks."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base import padding
from ltk_jax._base.columns import moments
from ltk_jax._base.inputs import is_traced, warn
from ltk_jax._multitask.arguments import TaskArguments
from ltk_jax._multitask.fit import fit_task_clusters, fit_task_features, fit_task_mixture
from ltk_jax._multitask.mixture import common_part
from ltk_jax._multitask.pooled import PooledModel, constant_for, with_constant, with_intercepts
from ltk_jax._multitask.solve import MAX_ITER, fits_along
from ltk_jax._multitask.structures import SharedFeatures
from ltk_jax._multitask.transfer import fit_new_tasks
from ltk_jax._selection import alpha_range
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import AlphaRange, Training
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _solving
from ltk_jax.estimators._base import Estimator, distinct, widest_precision
from ltk_jax.estimators._linear_predictors import TaskPredictor, task_values
from ltk_jax.estimators._problem import (
    WORTH_A_WARM_START,
    FittedModel,
    OutputUnits,
    PendingFit,
    Prepared,
)
from ltk_jax.estimators._roles import Classifier, Regressor
from ltk_jax.estimators._solving import on_host
from ltk_jax.tasks import CommonAndIndependent, EigenvalueBounds, Schatten


def _together(fits: Sequence[Any]) -> Any:
    """One result, with a first axis over the fits if there are several."""
    stack = jnp.stack if is_traced(fits) else np.stack
    return fits[0] if len(fits) == 1 else jax.tree.map(lambda *x: stack(x), *fits)


def _apart(result: Any) -> list[Any]:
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
    typical = np.reshape(list(map(_typical_task, _apart(result))), (*result.objective.shape, 1, -1))
    return typical[..., :-1], typical[..., -1]


def _in_units(units: OutputUnits, coef: np.ndarray, intercept: np.ndarray) -> tuple[Any, Any]:
    """Outputs lie on the first axis: as the tasks, or as a fit each."""
    return (coef.T * units.factor).T, units(intercept.T).T


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _MultiTask(Estimator):
    task_column: Any = None
    structure: Any = "full"
    n_clusters: int = 2
    scale: bool | None = None

    tasks_: np.ndarray = dataclasses.field(init=False)
    coef_: np.ndarray = dataclasses.field(init=False)
    _default_max_iter: ClassVar[int] = MAX_ITER

    @property
    def feature_kernel_(self) -> np.ndarray:
        """D, (d, d), where the structure has one. It is built when it is read."""
        return self.result_.feature_kernel

    def adapt(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit new tasks to their rows, with all that was learned held fixed, by `fit_new_tasks`.

        They join the end of `tasks_`, `coef_` and `intercept_`, and the other tasks stay as they
        are. A task that was adapted before starts again from these rows.
        """
        check_is_fitted(self)
        if self.task_column is None or np.ndim(self.structure) == 3:
            raise ValueError(
                "adapt needs a task_column, and a structure that covers new tasks. With a stack of "
                "task kernels, pass the grown stack to ltk_jax.fit_new_tasks, with `result_`."
            )
        table, T = self._checked_table(X, reset=False), self.result_.coef.shape[-2]
        column = table.column(self._task_position() or 0).data
        labels, task = _targets.read_labels(column, "The task column")
        found = _targets.find_labels(labels, self.tasks_, "The task column")
        if old := labels[found < T].tolist():
            raise ValueError(
                f"The task {old[0]!r} was in the fit, and adapt is for new ones. Drop its rows, "
                "or fit again on them all."
            )
        targets, weight = self._read_more_y(y, sample_weight)
        self._check_rows(len(table), len(weight))
        rows, fits = padding.row_cycle(len(weight)), _apart(self.result_)
        columns = targets[rows].reshape(len(rows), -1).T
        if len(columns) != len(fits):
            raise ValueError(f"y must have {len(fits)} output(s), as in fit, not {len(columns)}.")
        columns = (columns.T / (self._units_.factor * np.exp(self._units_.shift))).T
        coded = self._coding_(table, self._column_names())[0][rows]
        options: Any = self._options() | {"sample_weight": padding.with_zero_rows(weight)}
        with widest_precision(), _solving.quietly():
            given = task[rows], self.alpha_, len(labels)
            pairs = zip(fits, columns, strict=True)
            new = _together([fit_new_tasks(x, coded, y, *given, **options) for x, y in pairs])
        _solving.warn_if_short(new := on_host(new), type(self).__name__)
        kept = ~np.isin(np.arange(len(self.tasks_)), found)
        is_alike = self.tasks_.dtype.kind == labels.dtype.kind
        self.tasks_ = np.concatenate(
            [self.tasks_[kept], labels], dtype=None if is_alike else object
        )
        coef, intercept = _in_units(self._units_, new.coef, new.intercept)
        self.coef_ = np.concatenate([self.coef_[..., kept, :], coef], axis=-2)
        self.intercept_ = np.concatenate([self.intercept_[..., kept], intercept], axis=-1)
        # A task is known once it has rows to spare.
        known = np.bincount(task, weight > 0) / (1.5 * (coded.shape[1] + 1))
        novelty = np.r_[self._predictor_.novelty[:-1][kept], np.maximum(1 - known, 0), 1]
        changes = {"coef": self.coef_, "intercept": self.intercept_, "novelty": novelty}
        self._predictor_ = dataclasses.replace(self._predictor_, **changes)
        return self

    def _task_position(self) -> int | None:
        if self.task_column is None:
            return None
        column, names = self._by_name("task_column"), self._own_names_
        if isinstance(column, str):
            if names is None or column not in names:
                found = "X has no column names" if names is None else f"X has {list(names)}"
                raise ValueError(f"task_column names the column {column!r}, but {found}.")
            return names.index(column)
        width = self.n_features_in_
        if not isinstance(column, numbers.Integral) or not -width <= int(column) < width:
            raise ValueError(
                f"task_column must be a column's name, or a position below {width}, not {column!r}."
            )
        return int(column) % width

    def _read_tasks(self, column: Any, reset: bool) -> np.ndarray:
        labels, index = _targets.read_labels(column, "The task column")
        if reset:
            self.tasks_ = labels
        found = _targets.find_labels(labels, self.tasks_, "The task column")
        if unseen := labels[found == len(self.tasks_)].tolist():
            warn(
                f"The task {unseen[0]!r} was not seen in fit ({len(unseen)} such in all), so it is "
                "predicted as the typical task. To fit it to a few of its rows, call adapt."
            )
        return found[index]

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
            pairs = zip(_apart(result), pooled(training.weight), strict=True)
            return finish(_together([with_intercepts(x, own, *given) for x, own in pairs]), units)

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
            starts = [None] * len(columns) if init is None else _apart(init)
            given = {"gamma": alpha, "sample_weight": padding.with_zero_rows(weight), **stopping}
            return _together(
                [solve(y, init=x, **given) for y, x in zip(columns, starts, strict=True)]
            )

        def along(alphas: Any, weight: Any, tol: float, needed: int, max_iter: Any) -> Any:
            relate = functools.partial(SharedFeatures.of, self.structure)
            rest = relate, loss, padding.with_zero_rows(weight), has_intercept
            each = (
                TaskArguments.of((table, y, task, alphas[0], T), *rest) for y in targets(weight)
            )
            paths = [fits_along(given, alphas / alphas[0], tol, max_iter) for given in each]
            return map(_together, zip(*paths, strict=True))

        # A path saves the cost of posing each fit, but Ctrl-C cannot stop one of its fits.
        is_long = work > WORTH_A_WARM_START
        path = along if self._shares_features() and not is_long else None
        return PendingFit(fit, scores, alphas, finish, work, starts_warm=is_long, along=path)

    def _fitted(self, training: Training, result: Any, units: OutputUnits) -> FittedModel:
        (m, d), source, fits = training.X.shape, self._coding_.source, _apart(result)
        found: dict[str, Any] = {"coef_names_": distinct(self._coding_.names), "_units_": units}
        if hasattr(result, "clusters"):
            found["clusters_"] = np.reshape([x.clusters() for x in fits], result.intercept.shape)
        factors = self._column_factors_
        changes = {"_column_factors": factors if self._is_scaled() else None}
        for j, x in enumerate(fits):
            changes |= {"coef": x.coef * factors, "dual_coef": x.dual_coef[:m]}
            fits[j] = dataclasses.replace(x, **changes)
        result = _together(fits)
        if hasattr(result, "_kernel"):
            positions = self._feature_positions()
            diagonal = result._kernel.diagonal().reshape(-1, d).mean(axis=0)
            weights = np.bincount(source, diagonal, self.n_features_in_)[positions]
            names = distinct(np.array(self._column_names())[positions].tolist())
        else:
            weights = np.atleast_2d(result.weights).mean(axis=0)
            names = [f"task kernel {j}" for j in range(len(weights))]
            names = names if np.ndim(self.structure) == 3 else ["common", "independent"]

        coef, intercept = _in_units(units, result.coef, result.intercept)
        mean, variances = moments(training.X, training.weight)[0], np.zeros(self.n_features_in_)
        for j, own in self._coding_.by_column().items():
            rows = training.X[:, own] - mean[own]
            part = task_values(rows, training.task, coef[..., own], 0 * intercept)
            variances[j] = np.sum(training.weight @ part**2)
        typical = _in_units(
            OutputUnits() if training.task is None else units, *typical_tasks(result)
        )
        novelty = np.r_[np.zeros(len(self.tasks_)), 1]
        found |= {"coef_": coef, "weights_": weights, "weight_names_": names}
        return FittedModel(
            TaskPredictor(coef, intercept, variances, typical, novelty), result, found
        )


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MultiTaskClassifier(_MultiTask, Classifier):
    """A linear classifier for each task, all fitted together with what relates them.

    With more than two classes there is one such fit for each class against the rest. The fitted
    arrays then have a first axis over classes, and `weights_` is their mean.

    Args:
        loss: "logistic", "hinge", "squared_hinge", "square", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, task_column, structure, n_clusters, scale, fit_intercept, tol, max_iter: As in
            `MultiTaskRegressor`, which also lists the fitted attributes.
        cv, memory_budget, progress: Likewise.

    >>> X = [["east", -1], ["east", 1], ["west", -1], ["west", 1]]
    >>> model = MultiTaskClassifier(task_column=0).fit(X, ["no", "yes", "yes", "no"])
    >>> model.predict([["east", 2], ["west", 2]]).tolist()
    ['yes', 'no']
    """

    loss: Any = "logistic"


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MultiTaskRegressor(_MultiTask, Regressor):
    """A linear regressor for each task, all fitted together with what relates them.

    It minimises the summed loss plus alpha ||f||^2 over the models and over a set of multi-task
    kernels. A task that the fit has not seen is predicted as the typical one, with a warning.

    Args:
        alpha: The penalty's strength, which the functions call gamma. None chooses it, by
            five-fold cross-validation along a path.
        task_column: The name or position of the column of X that holds each row's task, as numbers
            or strings; each output then has a fit of its own. With None, each output is a task.
        structure: How the tasks are related. "full", "diagonal", `tasks.Schatten` and
            `tasks.EigenvalueBounds` share features, by `fit_task_features`. "common",
            `tasks.CommonAndIndependent` and a stack of task kernels (n, T, T), in the order of
            `tasks_`, go to `fit_task_mixture`. "clusters" goes to `fit_task_clusters`.
        n_clusters: For "clusters" only.
        scale: Whether the penalty is on the coefficients of standardised columns, to which
            `feature_kernel_` then refers. None means so if alpha is being chosen.
        loss: "square", "poisson", or one of `ltk_jax.losses` such as `Quantile(0.9)`.
        fit_intercept: Whether each task has an intercept, which is not penalised. But while alpha
            is being chosen for the square loss, with a `task_column` and "full", "diagonal" or
            "common", what is fitted and penalised is each task's departure from a pooled model,
            intercept included.
        cv: A number of folds or a splitter, for alpha and uncertainty.
        tol, max_iter: As in the fits; None takes their default.
        memory_budget, progress: As in `MKLRegressor`.

    Attributes:
        tasks_: The tasks' labels, sorted, (T,).
        coef_: Each task's coefficients, in the columns' own units, (T, d), named by `coef_names_`;
            `intercept_` is (T,).
        alpha_: The alpha that was used.
        weights_: The diagonal of `feature_kernel_`, which is D (d, d); or the weights of the task
            kernels. `weight_names_` names them.
        clusters_: For "clusters", each task's cluster, (T,).
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The fit's result, in NumPy arrays. If alpha was chosen for several outputs, it is
            for outputs that have been brought to one spread.

    >>> X = [["east", -1], ["east", 1], ["west", -1], ["west", 1]]
    >>> model = MultiTaskRegressor(alpha=1e-6, task_column=0).fit(X, [-2, 2, 8, 2])
    >>> model.tasks_.tolist(), model.predict([["west", 0]]).round(2).tolist()
    (['east', 'west'], [5.0])
    >>> model.adapt([["north", -1], ["north", 1]], [-1, 3]).predict([["north", 2]]).round().tolist()
    [5.0]
    """
