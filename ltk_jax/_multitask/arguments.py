"""From the arguments of the task fits to the `TaskProblem` that they describe."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.inputs import (
    Faults,
    any_fault,
    as_float,
    cast,
    cast_scalar,
    is_traced,
    not_finite,
)
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.result import Status
from ltk_jax._duality.risk import make_risk
from ltk_jax._multitask.layout import Layout
from ltk_jax._multitask.problem import TaskProblem
from ltk_jax._multitask.rows import TaskRisk, TaskRows
from ltk_jax._multitask.structures import Clusters

_RENUMBER = "Number the tasks 0 to T - 1 with np.unique(ids, return_inverse=True)[1]."
# More tasks than this for each row are taken for identifiers, unless n_tasks vouches for them.
_MOST_TASKS_PER_ROW = 100


def as_count(value: Any, name: str) -> int:
    """A positive integer that is known while tracing."""
    try:
        if operator.index(value) >= 1:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a positive integer, and static under jit, not {value!r}.")


def as_task(
    task: Any, n_rows: int, n_tasks: int | None, hint: str, name: str = "task"
) -> tuple[Any, int]:
    """Task indices as int32, and their number. A traced index that is no task becomes -1."""
    if is_traced(task):
        values: Any = jnp.asarray(task)
    else:
        try:
            values = cast(np.asarray(task), name, np.float64)
        except ValueError as error:
            raise ValueError(f"{error} {_RENUMBER}") from None
    if values.shape != (n_rows,):
        raise ValueError(
            f"{name} must have shape ({n_rows},), an index for each row, but has {values.shape}."
        )
    if is_traced(values):
        if n_tasks is None:
            raise ValueError("task is being traced, so pass the number of tasks as n_tasks.")
        valid = (values >= 0) & (values <= n_tasks - 1) & (values == jnp.floor(values))
        return jnp.where(valid, values.astype(jnp.int32), -1), n_tasks

    whole = np.isfinite(values) & (values == np.floor(values))
    for cause, wrong in (("is not a whole number", ~whole), ("is negative", values < 0)):
        if wrong.any():
            raise ValueError(f"{name} holds {values[wrong][0]:g}, which {cause}. {_RENUMBER}")
    largest = int(values.max(initial=0))
    if n_tasks is None and largest >= _MOST_TASKS_PER_ROW * n_rows:
        raise ValueError(
            f"task holds {largest} but there are only {n_rows} rows, so it looks like identifiers. "
            f"{_RENUMBER} If so many tasks are meant, pass n_tasks."
        )
    if n_tasks is not None and largest >= n_tasks:
        raise ValueError(f"{name} holds {largest}, but the tasks are 0 to {n_tasks - 1}. {hint}")
    return values.astype(np.int32), n_tasks or largest + 1


def count_tasks(task: Any, n_rows: int, n_tasks: Any, task_kernels: Any) -> tuple[Any, int]:
    """`as_task` for training rows. Task kernels, if there are any, set the number of tasks."""
    n_tasks = None if n_tasks is None else as_count(n_tasks, "n_tasks")
    if task_kernels is None:
        return as_task(task, n_rows, n_tasks, "Raise n_tasks.")
    size = task_kernels.shape[1]
    hint = f"task_kernels covers {size} tasks: it needs a row and a column for each."
    if n_tasks not in (None, size):
        raise ValueError(f"n_tasks is {n_tasks}, but {hint}")
    task = as_task(task, n_rows, size, hint)[0]
    if n_tasks is None and not is_traced(task) and task.max() + 1 < size:
        raise ValueError(
            f"task names {task.max() + 1} tasks, but task_kernels covers {size}. "
            f"If the last tasks have no rows, pass n_tasks={size}."
        )
    return task, size


def as_table(X: Any, dtype: Any = None) -> jax.Array:
    """The features, in `dtype` if that is already settled."""
    X = as_float(X, "X") if dtype is None else cast(X, "X", dtype)
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(
            f"X must have shape (m, d), with the rows of all tasks stacked, not {X.shape}. "
            "For a single column, use X[:, None]."
        )
    return X


def risk_faults(risk: TaskRisk, gamma: jax.Array) -> Faults:
    message = f"task must hold whole numbers from 0 to {risk.n_tasks - 1}."
    return Faults({**risk.faults(), **gamma_faults(gamma), message: jnp.any(risk.task < 0)})


def refusal_of(*groups: dict[Status, Faults]) -> tuple[jax.Array, Faults]:
    """The status of the first group of faults that applies, and all the faults together."""
    pairs = [pair for group in groups for pair in group.items()]
    status = jnp.select(
        [any_fault(faults) for _, faults in pairs], [code for code, _ in pairs], Status.CONVERGED
    )
    return status, functools.reduce(operator.or_, (faults for _, faults in pairs))


@pytree
class Arguments:
    """What defines a task fit, with shapes checked and values not yet."""

    X: jax.Array
    layout: Layout
    risk: TaskRisk
    gamma: jax.Array
    relatedness: Any  # anything with a `build`, as in `structures`

    @classmethod
    def of(
        cls,
        X: jax.Array,
        y: Any,
        task: Any,
        gamma: Any,
        n_tasks: Any,
        relatedness: Any,
        *risk_options: Any,
    ) -> "Arguments":
        """`risk_options` are the loss, the sample weights and whether there are intercepts."""
        plain, outputs = make_risk(y, len(X), X.dtype, *risk_options)
        if outputs:
            raise ValueError(
                f"y must have shape ({len(X)},), one target for each row, not {(len(X), *outputs)}."
                " For a column per task, use X, y, task = ltk_jax.tasks.from_outputs(X, Y)."
            )
        task, n_tasks = count_tasks(task, len(X), n_tasks, getattr(relatedness, "kernels", None))
        y, weight = plain.y.ravel(), plain.weight.ravel()
        risk = TaskRisk(plain.loss, y, weight, plain.fit_intercept, task, n_tasks)
        if isinstance(relatedness, Clusters) and relatedness.n_clusters > risk.n_tasks:
            raise ValueError(
                f"n_clusters is {relatedness.n_clusters}, but there are only {risk.n_tasks} tasks."
            )
        layout = Layout.of(task, n_tasks, X.shape[1])
        return cls(X, layout, risk, cast_scalar(gamma, "gamma", X.dtype), relatedness)

    def problem(self) -> tuple[TaskProblem, jax.Array, list[dict[Status, Faults]]]:
        """The problem, the task means (T, d) that were taken out of X, and the faults.

        Intercepts absorb each task's mean row, and the problem is better conditioned without it.
        """
        rows, d = TaskRows.of(self.X, self.layout), self.X.shape[1]
        penalty, faults = self.relatedness.build(rows.n_tasks, d, jnp.ones_like(self.gamma))
        own = risk_faults(self.risk, self.gamma)
        own["X contains NaN or infinity. Drop those rows, or fill them."] = not_finite(rows.X)
        means = jnp.zeros((rows.n_tasks, d), rows.X.dtype)
        if self.risk.fit_intercept:
            rows, means = rows.centred(self.risk.weight)
        problem = TaskProblem(rows, self.risk, self.gamma, penalty)
        return problem, means, [{Status.BAD_INPUT: own}, faults]


def as_clusters(n_clusters: Any, within: Any, between: Any, mean: Any, dtype: Any) -> Clusters:
    return Clusters(
        cast_scalar(within, "within", dtype),
        cast_scalar(between, "between", dtype),
        cast_scalar(between if mean is None else mean, "mean", dtype),
        as_count(n_clusters, "n_clusters"),
    )
