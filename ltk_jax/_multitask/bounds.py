"""The functions of `ltk_jax.dual` for the task fits."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._multitask.arguments import Arguments, as_clusters, as_table, refusal_of
from ltk_jax._multitask.nonlinear import kernel_arguments, rooted
from ltk_jax._multitask.structures import Features, Mixture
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
    """The bound that any c, (m,), proves on the optimum of `fit_task_mixture`.

    For another solver's predictions z, take c = -Q'(z) / (2 gamma): with the square loss,
    (y - z) / gamma. Under a trace, bad values give NaN.

    >>> round(float(task_mixture_lower_bound([[1], [1]], [3, -3], [0, 1], 1.0, [1, -1])), 6)
    6.0
    """
    X = as_table(X)
    model = Mixture.of(task_kernels, X.dtype)
    return _bound(
        Arguments.of(X, y, task, gamma, n_tasks, model, loss, sample_weight, fit_intercept), c
    )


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
    """The bound that any c, (m,), proves on the optimum of `fit_task_features`.

    >>> round(float(task_features_lower_bound([[1], [1]], [2, -4], [0, 1], 1.0, [1, -2])), 6)
    10.0
    """
    X = as_table(X)
    model = Features.of(structure, X.dtype)
    return _bound(
        Arguments.of(X, y, task, gamma, n_tasks, model, loss, sample_weight, fit_intercept), c
    )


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
    """The bound that any c, (m,), proves on the optimum of `fit_task_clusters`.

    >>> round(float(task_clusters_lower_bound([[1], [1]], [2, -4], [0, 1], 1.0, [1, -2], 2)), 6)
    10.0
    """
    X = as_table(X)
    model = as_clusters(n_clusters, within, between, mean, X.dtype)
    return _bound(
        Arguments.of(X, y, task, gamma, n_tasks, model, loss, sample_weight, fit_intercept), c
    )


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
    """The bound that any c, (m,), proves on the optimum of `fit_kernel_task_features`.

    >>> gram = [[1, 1], [1, 1]]
    >>> round(float(kernel_task_features_lower_bound(gram, [2, -4], [0, 1], 1.0, [1, -2])), 6)
    10.0
    """
    options = loss, sample_weight, fit_intercept
    return _bound(kernel_arguments(gram, y, task, gamma, n_tasks, structure, *options), c, True)


def _bound(given: Arguments, c: Any, holds_gram: bool = False) -> jax.Array:
    c, shape = cast(c, "c", given.gamma.dtype), given.risk.task.shape
    if c.shape != shape:
        raise ValueError(f"c must have the shape of y, {shape}, but has {c.shape}.")
    bound, faults = _checked_bound(given, c, holds_gram=holds_gram)
    raise_first(faults)
    return bound


@compiled("holds_gram")
def _checked_bound(given: Arguments, c: jax.Array, holds_gram: bool) -> tuple[jax.Array, Faults]:
    problem, _, groups = rooted(given)[:3] if holds_gram else given.problem()
    faults = refusal_of(*groups)[1]
    faults["c contains NaN or infinity. Any finite c gives a bound."] = not_finite(c)
    bound = problem.lower_bound(problem.risk.feasible(2 * problem.gamma * c))
    return jnp.where(any_fault(faults), jnp.nan, bound), faults
