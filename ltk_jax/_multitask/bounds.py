"""The functions of `ltk_jax.dual` for the task fits."""

from functools import partial
from typing import Any

import jax

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._multitask.arguments import TaskArguments, refusal_of
from ltk_jax._multitask.nonlinear import kernel_arguments
from ltk_jax._multitask.structures import SharedFeatures, TaskClusters, TaskMixture
from ltk_jax.losses import Loss, Square


def task_mixture_lower_bound(
    X: Any,
    y: Any,
    task: Any,
    gamma: Any,
    c: Any,
    n_tasks: int | None = None,
    task_kernels: Any = None,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that any c, shaped like y, proves on the optimum of `fit_task_mixture`.

    For another solver's predictions z, take c = -Q'(z) / (2 gamma): with the square loss,
    (y - z) / gamma. Under a trace, bad values give NaN.

    >>> round(float(task_mixture_lower_bound([[1], [1]], [3, -3], [0, 1], 1.0, [1, -1])), 6)
    8.0
    """
    data, relate = (X, y, task, gamma, n_tasks), partial(TaskMixture.of, task_kernels)
    return _bound(TaskArguments.of(data, relate, loss, sample_weight, fit_intercept), c)


def task_features_lower_bound(
    X: Any,
    y: Any,
    task: Any,
    gamma: Any,
    c: Any,
    n_tasks: int | None = None,
    structure: Any = "full",
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that any c, shaped like y, proves on the optimum of `fit_task_features`.

    >>> round(float(task_features_lower_bound([[1], [1]], [2, -4], [0, 1], 1.0, [1, -2])), 6)
    10.0
    """
    data, relate = (X, y, task, gamma, n_tasks), partial(SharedFeatures.of, structure)
    return _bound(TaskArguments.of(data, relate, loss, sample_weight, fit_intercept), c)


def task_clusters_lower_bound(
    X: Any,
    y: Any,
    task: Any,
    gamma: Any,
    c: Any,
    n_clusters: int,
    n_tasks: int | None = None,
    *,
    within: Any = 0.01,
    between: Any = 1.0,
    mean: Any = None,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that any c, shaped like y, proves on the optimum of `fit_task_clusters`.

    >>> round(float(task_clusters_lower_bound([[1], [1]], [2, -4], [0, 1], 1.0, [1, -2], 2)), 6)
    10.0
    """
    data = X, y, task, gamma, n_tasks
    relate = partial(TaskClusters.of, n_clusters, within, between, mean)
    return _bound(TaskArguments.of(data, relate, loss, sample_weight, fit_intercept), c)


def kernel_task_features_lower_bound(
    gram: Any,
    y: Any,
    task: Any,
    gamma: Any,
    c: Any,
    n_tasks: int | None = None,
    structure: Any = "full",
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that any c, shaped like y, proves on the optimum of `fit_kernel_task_features`.

    >>> gram = [[1, 1], [1, 1]]
    >>> round(float(kernel_task_features_lower_bound(gram, [2, -4], [0, 1], 1.0, [1, -2])), 6)
    10.0
    """
    data = gram, y, task, gamma, n_tasks
    return _bound(kernel_arguments(data, structure, loss, sample_weight, fit_intercept)[0], c)


def _bound(given: TaskArguments, c: Any) -> jax.Array:
    c = cast(c, "c", given.X.dtype)
    if c.shape != given.shape:
        raise ValueError(f"c must have the shape of y, {given.shape}, but has {c.shape}.")
    bound, faults = _checked_bound(given, c)
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(given: TaskArguments, c: jax.Array) -> tuple[jax.Array, Faults]:
    problem, units, _, refusals = given.problem()
    faults = refusal_of(*refusals)[1]
    faults["c contains NaN or infinity. Any finite c gives a bound."] = not_finite(c)
    dual = 2 * problem.gamma * (given.layout.tile(c.ravel()) / units.coef)
    bound = units.objective(problem.lower_bound(problem.risk.feasible(dual)))
    return nan_if(any_fault(faults), bound, (problem, c)), faults
