"""Which task each row belongs to."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ltk_jax._base.inputs import as_count, cast, is_traced

_RENUMBER = "Number the tasks 0 to T - 1 with np.unique(ids, return_inverse=True)[1]."
# More tasks than this for each row are taken for identifiers, unless n_tasks vouches for them.
_MOST_TASKS_PER_ROW = 100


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
    """`as_task` for training rows. A stack of task kernels sets the number of tasks."""
    n_tasks = None if n_tasks is None else as_count(n_tasks, "n_tasks")
    if not hasattr(task_kernels, "shape"):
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


def missing(values: Any) -> np.ndarray:
    """Where an array is masked, or holds NaN, None or pandas' NA."""
    if hasattr(values, "isna"):
        return np.asarray(values.isna())
    array: Any = np.ma.asarray(values, None if hasattr(values, "dtype") else object)
    if array.dtype != object:
        return np.ma.getmaskarray(array) | (array.data != array.data)
    return np.ma.getmaskarray(array) | np.vectorize(_is_missing, [bool])(array.data)


def _is_missing(value: Any) -> bool:
    # NaN differs from itself, and pandas' NA answers with NA.
    differs = value != value
    return value is None or not isinstance(differs, bool | np.bool_) or bool(differs)


def from_outputs(X: Any, Y: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The X, y and task of a task fit, with a row for each entry of Y that is present.

    Args:
        X: The inputs that the tasks share, (m, d).
        Y: A column for each task, (m, T). NaN, None, pandas' NA and masked entries are missing.
            If the last column may be wholly missing, give the fit `n_tasks=T`.

    >>> X, y, task = from_outputs([[1], [2]], [[10, None], [20, 30]])
    >>> X.tolist(), y.tolist(), task.tolist()
    ([[1], [2], [2]], [10.0, 20.0, 30.0], [0, 0, 1])
    """
    if is_traced(X, Y):
        raise ValueError("from_outputs cannot be traced, since Y sets the number of rows.")
    if np.ndim(X) != 2 or np.ndim(Y) != 2 or np.shape(X)[0] != np.shape(Y)[0]:
        raise ValueError(
            f"X must have shape (m, d) and Y (m, T), but they have {np.shape(X)} and {np.shape(Y)}."
        )
    task, row = np.nonzero(~missing(Y).T)
    if len(row) == 0:
        raise ValueError("Every entry of Y is missing, so there is nothing to fit.")
    return np.asarray(X)[row], cast(np.asarray(Y)[row, task], "Y", np.float64), task
