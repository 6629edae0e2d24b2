"""The estimators with a linear model for each task, and a learned relation between the tasks."""

import dataclasses
import numbers
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ltk_jax._base import padding
from ltk_jax._base.inputs import warn
from ltk_jax._multitask.transfer import fit_new_tasks
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _solving
from ltk_jax.estimators._base import widest_precision
from ltk_jax.estimators._multitask_fit import MultiTaskFit, in_units, stacked, unstacked
from ltk_jax.estimators._roles import Classifier, Regressor
from ltk_jax.estimators._solving import on_host


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _MultiTask(MultiTaskFit):
    task_column: Any = None

    coef_: np.ndarray = dataclasses.field(init=False)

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
        rows, fits = padding.row_cycle(len(weight)), unstacked(self.result_)
        columns = targets[rows].reshape(len(rows), -1).T
        if len(columns) != len(fits):
            raise ValueError(f"y must have {len(fits)} output(s), as in fit, not {len(columns)}.")
        columns = (columns.T / (self._units_.factor * np.exp(self._units_.shift))).T
        coded = self._coding_(table, self._column_names())[0][rows]
        options: Any = self._options() | {"sample_weight": padding.with_zero_rows(weight)}
        with widest_precision(), _solving.quietly():
            given = task[rows], self.alpha_, len(labels)
            pairs = zip(fits, columns, strict=True)
            new = stacked([fit_new_tasks(x, coded, y, *given, **options) for x, y in pairs])
        _solving.warn_if_short(new := on_host(new), type(self).__name__)
        kept = ~np.isin(np.arange(len(self.tasks_)), found)
        is_alike = self.tasks_.dtype.kind == labels.dtype.kind
        self.tasks_ = np.concatenate(
            [self.tasks_[kept], labels], dtype=None if is_alike else object
        )
        coef, intercept = in_units(self._units_, new.coef, new.intercept)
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
