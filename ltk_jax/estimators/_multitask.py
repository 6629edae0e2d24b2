"""The estimators with a linear model for each task, and a learned relation between the tasks."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base.columns import moments
from ltk_jax._base.inputs import is_traced, warn
from ltk_jax._multitask.fit import fit_task_clusters, fit_task_features, fit_task_mixture
from ltk_jax._multitask.mixture import common_part
from ltk_jax._multitask.solve import MAX_ITER
from ltk_jax._multitask.transfer import fit_new_tasks
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _padding, _solving
from ltk_jax.estimators._alpha import AlphaRange
from ltk_jax.estimators._base import Estimator, distinct, widest_precision
from ltk_jax.estimators._roles import Classifier, Regressor
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._training import WORTH_A_WARM_START, Posed, Training
from ltk_jax.tasks import CommonAndIndependent, EigenvalueBounds, Schatten


def _together(fits: list[Any]) -> Any:
    """One result, with a first axis over the fits if there are several."""
    stack = jnp.stack if is_traced(fits) else np.stack
    return fits[0] if len(fits) == 1 else jax.tree.map(lambda *x: stack(x), *fits)


def _apart(result: Any) -> list[Any]:
    if result.objective.ndim == 0:
        return [result]
    return [jax.tree.map(lambda x, j=j: x[j], result) for j in range(len(result.objective))]


def _linear_values(X: np.ndarray, task: np.ndarray | None, coef: Any, intercept: Any) -> Any:
    """For `coef` (..., T, d): each row's value in its task, or with no `task` in every task."""
    if task is None:
        values = X @ coef.reshape(-1, X.shape[1]).T + intercept.ravel()
        return values[:, 0] if values.shape[1] == 1 else values
    return ((coef[..., task, :] * X).sum(axis=-1) + intercept[..., task]).T


def _typical_task(fit: Any) -> np.ndarray:
    """The coefficients and then the intercept that `fit_new_tasks` gives a task with no rows."""
    factors = 1.0 if fit._column_factors is None else fit._column_factors
    if typical := fit._typical:
        return np.append(typical.coef * factors, typical.level - typical.coef @ typical.mean_row)
    is_pair = getattr(fit, "_scale", None) is not None
    coef = common_part(fit.coef, fit.weights, fit._scale) if is_pair else fit.coef.mean(axis=0)
    return np.append(coef, fit.intercept.mean())


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _MultiTask(Estimator):
    task_column: Any = None
    structure: Any = "full"
    n_clusters: int = 2
    scale: bool | None = None

    tasks_: np.ndarray = dataclasses.field(init=False)
    coef_: np.ndarray = dataclasses.field(init=False)
    _default_max_iter: ClassVar[int] = MAX_ITER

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
        rows, fits = _padding.row_cycle(len(weight)), _apart(self.result_)
        columns = targets[rows].reshape(len(rows), -1).T
        if len(columns) != len(fits):
            raise ValueError(f"y must have {len(fits)} output(s), as in fit, not {len(columns)}.")
        coded = self._coding_(table, self._column_names())[0][rows]
        options: Any = self._options() | {"sample_weight": _padding.with_zero_rows(weight)}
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
        self.coef_ = np.concatenate([self.coef_[..., kept, :], new.coef], axis=-2)
        self.intercept_ = np.concatenate([self.intercept_[..., kept], new.intercept], axis=-1)
        return self

    def _task_position(self) -> int | None:
        if self.task_column is None:
            return None
        column, names = self._by_name("task_column"), self._given_names()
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

    def _outputs_are_tasks(self, training: Training) -> bool:
        return training.task is None and isinstance(self, Regressor) and training.y.ndim == 2

    def _prepare(self, training: Training) -> None:
        (m, d), k, is_shared = (
            training.X.shape,
            training.y[0].size,
            self._outputs_are_tasks(training),
        )
        if training.task is None:
            self.tasks_ = np.arange(k if is_shared else 1)
        T, fits = len(self.tasks_), 1 if is_shared else k
        copies = T if is_shared and not self._has_square_loss() else 1
        entries = 10 * m * d * copies + 30 * (m * k + T * d) + (4 + 4 * fits) * d**2
        if np.ndim(self.structure) == 3:
            entries += 4 * min(m * (T if is_shared else 1), T * d) ** 2
        self._require(8 * entries, f"{m:,} rows of {d:,} columns in {T:,} tasks")
        self._column_factors_ = self._linear_factors(training, self._is_scaled(self.scale, True))

    def _pose(self, training: Training) -> Posed:
        return self._pose_on(training._replace(X=training.X * self._column_factors_))

    def _for_folds(self, training: Training, posed: Posed) -> Posed:
        """With more columns than rows, their span gives the same values and no d by d result."""
        is_diagonal = isinstance(self.structure, str) and self.structure == "diagonal"
        if (
            len(training.X) >= training.X.shape[1]
            or is_diagonal
            or isinstance(self.structure, EigenvalueBounds)
        ):
            return posed
        X = training.X * self._column_factors_
        X -= X[training.weight.argmax()] * self.fit_intercept
        return self._pose_on(training._replace(X=np.transpose(np.linalg.qr(X.T, mode="r"))))

    def _pose_on(self, training: Training) -> Posed:
        (m, d), T, rows = training.X.shape, len(self.tasks_), _padding.row_cycle(len(training.X))
        X, y, is_shared = training.X[rows], training.y[rows], self._outputs_are_tasks(training)
        task = np.zeros(len(rows), int) if training.task is None else training.task[rows]
        columns = [y] if is_shared else y.reshape(len(y), -1).T
        options = self._options() | {"task": None if is_shared else task, "n_tasks": T}
        solve = functools.partial(self._fit_function(), jax.device_put(X), **options)

        def fit(alpha: Any, weight: np.ndarray, init: Any, **stopping: Any) -> Any:
            starts = zip(
                columns, [None] * len(columns) if init is None else _apart(init), strict=True
            )
            given = {"gamma": alpha, "sample_weight": _padding.with_zero_rows(weight), **stopping}
            return _together([solve(column, init=start, **given) for column, start in starts])

        def scores(result: Any) -> Any:
            models = result.coef, result.intercept
            models = models if is_traced(result) else on_host(models)
            return _linear_values(X, None if is_shared else task, *models)

        variances = moments(training.X, training.weight)[1] ** 2
        shares_features = getattr(solve, "func", None) is fit_task_features
        work = 20 * m * d * y[0].size + 20 * T * d * min(T, d)
        size = variances.mean() if shares_features else variances.sum()
        return Posed(fit, scores, size=size, work=work, starts_warm=work > WORTH_A_WARM_START)

    def _alpha_range(self, training: Training, posed: Posed) -> AlphaRange:
        """From where noise and signal are alike, however many rows there are."""
        alphas = super()._alpha_range(training, posed)
        return alphas._replace(
            start=alphas.highest / np.count_nonzero(training.weight) / 10, step=3.0
        )

    def _keep(self, training: Training, result: Any) -> Any:
        (m, d), source, fits = training.X.shape, self._coding_.source, _apart(result)
        if hasattr(result, "clusters"):
            self.clusters_ = np.reshape([fit.clusters() for fit in fits], result.intercept.shape)
        factors = np.broadcast_to(self._column_factors_, d).copy()
        changes = {"_column_factors": factors if self._is_scaled(self.scale, True) else None}
        result = _together(
            [
                dataclasses.replace(x, coef=x.coef * factors, dual_coef=x.dual_coef[:m], **changes)
                for x in fits
            ]
        )
        self.coef_, self.coef_names_ = result.coef, distinct(self._coding_.names)
        positions, is_stack = self._feature_positions(), np.ndim(self.structure) == 3
        if hasattr(result, "feature_kernel"):
            self.feature_kernel_ = result.feature_kernel
            diagonal = np.diagonal(result.feature_kernel, 0, -2, -1).reshape(-1, d).mean(axis=0)
            self.weights_ = np.bincount(source, diagonal, self.n_features_in_)[positions]
            self.weight_names_ = distinct(np.array(self._column_names())[positions].tolist())
        else:
            self.weights_ = np.atleast_2d(result.weights).mean(axis=0)
            names = [f"task kernel {j}" for j in range(len(self.weights_))]
            self.weight_names_ = names if is_stack else ["common", "independent"]

        mean = moments(training.X, training.weight)[0]
        self._importances_ = np.zeros(self.n_features_in_)
        for j, own in self._coding_.by_column().items():
            rows, coef = training.X[:, own] - mean[own], self.coef_[..., own]
            part = _linear_values(rows, training.task, coef, 0 * result.intercept)
            self._importances_[j] = np.sum(training.weight @ part**2)
        return result

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        coef, intercept = self.coef_, self.intercept_
        if task is not None and task.max() == len(self.tasks_):
            typical = np.reshape(
                list(map(_typical_task, _apart(self.result_))), (*coef.shape[:-2], 1, -1)
            )
            coef = np.concatenate([coef, typical[..., :-1]], axis=-2)
            intercept = np.concatenate([intercept, typical[..., -1]], axis=-1)
        return _linear_values(X, task, coef, intercept)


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
        memory_budget, progress: Likewise.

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
        fit_intercept: Whether each task has an intercept, which is not penalised.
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
        result_: The fit's result, in NumPy arrays.

    >>> X = [["east", -1], ["east", 1], ["west", -1], ["west", 1]]
    >>> model = MultiTaskRegressor(alpha=1e-6, task_column=0).fit(X, [-2, 2, 8, 2])
    >>> model.tasks_.tolist(), model.predict([["west", 0]]).round(2).tolist()
    (['east', 'west'], [5.0])
    >>> model.adapt([["north", -1], ["north", 1]], [-1, 3]).predict([["north", 2]]).round().tolist()
    [5.0]
    """
