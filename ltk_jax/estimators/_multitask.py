"""The estimators with a linear model for each task, and a learned relation between the tasks."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import validate_data

from ltk_jax._multitask.fit import fit_task_clusters, fit_task_features, fit_task_mixture
from ltk_jax.estimators import _padding, _tables
from ltk_jax.estimators._base import Classifier, Estimator, Posed, Regressor, Training, distinct
from ltk_jax.tasks import CommonAndIndependent, EigenvalueBounds, Schatten


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _MultiTask(Estimator):
    task_column: Any = None
    structure: Any = "full"
    n_clusters: int = 2

    def _task_position(self) -> int:
        column, names = self.task_column, getattr(self, "feature_names_in_", None)
        if isinstance(column, str):
            if names is None or column not in names:
                found = "X has no column names" if names is None else f"X has {names.tolist()}"
                raise ValueError(f"task_column names the column {column!r}, but {found}.")
            return names.tolist().index(column)
        width = self.n_features_in_
        if not isinstance(column, numbers.Integral) or not -width <= int(column) < width:
            raise ValueError(
                f"task_column must be a column's name, or a position below {width}, not {column!r}."
            )
        return int(column) % width

    def _read_X(self, X: Any, reset: bool) -> tuple[np.ndarray, np.ndarray | None]:
        if self.task_column is None:
            return super()._read_X(X, reset)
        X = X if hasattr(X, "shape") else np.asarray(X, dtype=object)
        if hasattr(X, "toarray") or len(X.shape) != 2 or X.shape[1] < 2:
            raise ValueError(
                "X must be a dense table, not a sparse one, with the task column and at least one "
                f"feature. Got a {type(X).__name__} of shape {X.shape}."
            )
        validate_data(self, X, reset=reset, skip_check_array=True)
        position = self._task_position()
        others = [j for j in range(X.shape[1]) if j != position]
        rows = _tables.read_numbers(_safe_indexing(X, others, axis=1), self)
        labels, index = _tables.read_labels(_safe_indexing(X, position, axis=1), "The task column")
        if reset:
            self.tasks_ = labels
        known = {label: t for t, label in enumerate(self.tasks_.tolist())}
        if unseen := [label for label in labels.tolist() if label not in known]:
            raise ValueError(
                f"The task {unseen[0]!r} was not seen in fit ({len(unseen)} such in all), so it "
                "has no model. Give each task training rows: in cross-validation, stratify by "
                "task. ltk_jax.fit_new_tasks fits a new task from `result_`."
            )
        return rows, np.array([known[label] for label in labels.tolist()])[index]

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

    def _pose(self, training: Training) -> Posed:
        X, y, weight, task = training
        outputs_are_tasks = task is None and isinstance(self, Regressor) and y.ndim == 2
        if task is None:
            self.tasks_ = np.arange(y.shape[1] if outputs_are_tasks else 1)
            task = np.tile(self.tasks_, len(X))
            X, weight = (np.repeat(array, len(self.tasks_), axis=0) for array in (X, weight))
            y = y.ravel() if outputs_are_tasks else y
        rows = _padding.row_cycle(len(X))
        table, y, task = jax.device_put(X[rows]), y[rows], task[rows]
        fit = functools.partial(
            self._fit_function(),
            table,
            task=task,
            n_tasks=len(self.tasks_),
            **self._options(weight),
        )
        columns = y.reshape(len(y), -1).T

        def solve(alpha: Any, init: Any) -> list[Any]:
            starts = zip(columns, init or [None] * len(columns), strict=True)
            return [fit(column, gamma=alpha, init=start) for column, start in starts]

        def scores(results: list[Any]) -> jax.Array:
            values = jnp.stack([result.predict(table, task) for result in results], axis=1)
            return values[: len(X)].reshape(training.y.shape)

        return Posed(solve, scores)

    def _keep(self, training: Training, result: Any) -> Any:
        m = len(training.y) * (len(self.tasks_) if training.task is None else 1)
        fits = [dataclasses.replace(fit, dual_coef=fit.dual_coef[:m]) for fit in result]
        result = fits[0] if len(fits) == 1 else jax.tree.map(lambda *x: np.stack(x), *fits)
        self.coef_ = result.coef
        if hasattr(result, "feature_kernel"):
            self.feature_kernel_ = result.feature_kernel
            weights, names = np.diagonal(result.feature_kernel, 0, -2, -1), self._column_names()
            if self.task_column is not None:
                del names[self._task_position()]
        else:
            weights, names = result.weights, ["common", "independent"]
            if np.ndim(self.structure) == 3:
                names = [f"task kernel {j}" for j in range(weights.shape[-1])]
        self.weights_, self.weight_names_ = np.atleast_2d(weights).mean(axis=0), distinct(names)
        if hasattr(result, "clusters"):
            self.clusters_ = np.reshape([fit.clusters() for fit in fits], result.intercept.shape)
        return result

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        if task is None:
            values = X @ self.coef_.reshape(-1, X.shape[1]).T + self.intercept_.ravel()
            return values[:, 0] if values.shape[1] == 1 else values
        products = np.einsum("md,...md->m...", X, self.coef_[..., task, :])
        return products + self.intercept_[..., task].T


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MultiTaskClassifier(_MultiTask, Classifier):
    """A linear classifier for each task, all fitted together with what relates them.

    With more than two classes there is one such fit for each class against the rest. The fitted
    arrays then have a first axis over classes, and `weights_` is their mean.

    Args:
        loss: "logistic", "hinge", "squared_hinge", "square", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, task_column, structure, n_clusters, fit_intercept, tol, max_iter: As in
            `MultiTaskRegressor`, which also lists the fitted attributes.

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
    kernels. Columns are used as they are, so standardise those whose units differ.

    Args:
        alpha: The penalty's strength, which the functions call gamma.
        task_column: The name or position of the column of X that holds each row's task, as numbers
            or strings; each output then has a fit of its own. With None, each output is a task.
        structure: How the tasks are related. "full", "diagonal", `tasks.Schatten` and
            `tasks.EigenvalueBounds` share features, by `fit_task_features`. "common",
            `tasks.CommonAndIndependent` and a stack of task kernels (n, T, T), in the order of
            `tasks_`, go to `fit_task_mixture`. "clusters" goes to `fit_task_clusters`.
        n_clusters: For "clusters" only.
        loss: "square", or one of `ltk_jax.losses` such as `Huber(1.0)`.
        fit_intercept: Whether each task has an intercept, which is not penalised.
        tol, max_iter: As in the fits; None takes their default.

    Attributes:
        tasks_: The tasks' labels, sorted, (T,).
        coef_: Each task's coefficients, (T, d); `intercept_` is (T,).
        weights_: The diagonal of `feature_kernel_`, which is D (d, d); or the weights of the task
            kernels. `weight_names_` names them.
        clusters_: For "clusters", each task's cluster, (T,).
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The fit's result, in NumPy arrays.

    >>> X = [["east", -1], ["east", 1], ["west", -1], ["west", 1]]
    >>> model = MultiTaskRegressor(alpha=1e-6, task_column=0).fit(X, [-2, 2, 8, 2])
    >>> model.tasks_.tolist(), model.predict([["west", 0]]).round(2).tolist()
    (['east', 'west'], [5.0])
    """
