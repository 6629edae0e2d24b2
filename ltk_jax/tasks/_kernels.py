"""Task kernels from labels, graphs and descriptors, and their products with input kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax import kernels
from ltk_jax._base.arrays import divide, nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import (
    Faults,
    any_fault,
    as_float,
    cast_scalar,
    is_traced,
    not_finite,
    raise_first,
)
from ltk_jax._numerics import linalg
from ltk_jax.tasks._indices import as_task, count_tasks, missing
from ltk_jax.tasks._sets import CommonAndIndependent, as_task_kernels, stack_faults


def cluster_kernel(labels: Any) -> jax.Array:
    """1 between two tasks with the same label and 0 otherwise, (T, T). Labels may be strings.

    >>> cluster_kernel(["north", "south", "north"]).tolist()
    [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """
    traced = is_traced(labels)
    values = (jnp if traced else np).asarray(labels)
    if values.ndim != 1 or values.size == 0:
        raise ValueError(f"labels must have shape (T,), one for each task, not {values.shape}.")
    if not traced and missing(labels).any():
        raise ValueError("labels has missing entries. Give such a task a label of its own.")
    return jnp.asarray(values[:, None] == values, float)


def graph_kernel(adjacency: Any, strength: Any = 1.0) -> jax.Array:
    """(I + strength L)^-1, scaled to a mean diagonal of 1, where L is the graph's Laplacian.

    Its penalty is a multiple of sum_t ||w_t||^2 + strength sum_{s < t} A_st ||w_s - w_t||^2.

    Args:
        adjacency: A, the edges' weights, (T, T), symmetric and zero or more.
        strength: Zero or more. At 0 the tasks are independent; as it grows, connected tasks merge.

    >>> print(graph_kernel([[0, 1], [1, 0]]).round(3))
    [[1.  0.5]
     [0.5 1. ]]
    """
    adjacency = as_float(adjacency, "adjacency")
    if adjacency.ndim != 2 or adjacency.shape[0] != adjacency.shape[1] or adjacency.size == 0:
        raise ValueError(
            f"adjacency must have shape (T, T), not {adjacency.shape}. From a list of edges, set "
            "A[s, t] = A[t, s] = 1 in a matrix of zeros."
        )
    kernel, faults = _graph_kernel(adjacency, cast_scalar(strength, "strength", adjacency.dtype))
    raise_first(faults)
    return kernel


@compiled()
def _graph_kernel(adjacency: jax.Array, strength: jax.Array) -> tuple[jax.Array, Faults]:
    edges, eps = strength * (adjacency + adjacency.T) / 2, jnp.finfo(adjacency.dtype).eps
    inverse = linalg.solve(
        jnp.diag(1 + jnp.sum(edges, axis=1)) - edges, jnp.eye(len(edges), dtype=edges.dtype)
    )
    kernel = (inverse + inverse.T) / (2 * jnp.mean(jnp.diagonal(inverse)))
    faults = Faults(
        {
            "adjacency contains NaN or infinity. Use 0 for no edge.": not_finite(adjacency),
            "adjacency has negative entries. If it is a Laplacian L, pass "
            "np.diag(np.diag(L)) - L.": jnp.any(adjacency < 0),
            "adjacency is not symmetric. For a directed graph, pass A + A.T.": jnp.any(
                jnp.abs(adjacency - adjacency.T) > jnp.sqrt(eps) * jnp.max(adjacency)
            ),
            "strength must be zero or more.": ~(strength >= 0),
            "strength times the degrees is too large for this precision. For tasks that merge, "
            "use cluster_kernel on the connected components.": ~(
                100 * eps * jnp.max(jnp.sum(edges, axis=1)) < 1
            ),
        }
    )
    return nan_if(any_fault(faults), kernel, (adjacency, strength)), faults


def descriptor_kernel(descriptors: Any, omega: Any = None) -> jax.Array:
    """exp(-omega ||z_s - z_t||^2), (T, T), for tasks described by the rows z of (T, k) or (T,).

    By default `omega` is 1 over the mean squared distance, over all T^2 pairs. Standardise
    columns that are in different units.

    >>> print(descriptor_kernel([0, 10], omega=0.01).round(3))
    [[1.    0.368]
     [0.368 1.   ]]
    """
    rows = as_float(descriptors, "descriptors")
    if rows.ndim not in (1, 2) or rows.size == 0:
        raise ValueError(f"descriptors must have shape (T, k) or (T,), not {rows.shape}.")
    message = "descriptors contains NaN or infinity. Fill the missing values."
    raise_first(Faults({message: not_finite(rows)}))
    rows = rows.reshape(len(rows), -1)
    if omega is None:
        omega = divide(0.5, jnp.sum(jnp.var(rows, axis=0)))
    return kernels.gaussian(rows, rows, omega)


def product_kernels(
    grams: Any,
    task: Any,
    task_kernels: Any = None,
    *,
    test_task: Any = None,
    n_tasks: int | None = None,
) -> jax.Array:
    """Every product K_v(x, x') A_j[t, t'], as a stack for `fit_mkl` or for its `predict`.

    Args:
        grams: The input kernels K, (n_views, m, m), or with `test_task` (n_views, m_test, m).
        task: Each training row's task, (m,).
        task_kernels: A, as in `fit_task_mixture`.
        test_task: Each test row's task, (m_test,).
        n_tasks: T. Needed if the last tasks have no training rows, or a pair's `task` is traced.

    Returns:
        (n_views * n, m or m_test, m). `weights.reshape(n_views, n)` sorts a fit's weights.

    >>> product_kernels([[[2, 1], [1, 2]]], task=[0, 1]).tolist()
    [[[2.0, 1.0], [1.0, 2.0]], [[2.0, 0.0], [0.0, 2.0]]]
    """
    grams = as_float(grams, "grams")
    if grams.ndim != 3 or (test_task is None and grams.shape[1] != grams.shape[2]):
        raise ValueError(
            f"grams must have shape (n, m, m), or (n, m_test, m) with test_task, not {grams.shape}."
            " For a single kernel, pass gram[None]."
        )
    task_kernels = as_task_kernels(task_kernels, grams.dtype)
    task, n_tasks = count_tasks(task, grams.shape[2], n_tasks, task_kernels)
    if test_task is not None:
        hint = "For a task with no training rows, pass n_tasks."
        test_task = as_task(test_task, grams.shape[1], n_tasks, hint, "test_task")[0]
    stack, faults = _products(
        grams, task if test_task is None else test_task, task, task_kernels, n_tasks=n_tasks
    )
    raise_first(faults)
    return stack


@compiled("n_tasks")
def _products(
    grams: jax.Array, rows: jax.Array, columns: jax.Array, task_kernels: Any, n_tasks: int
) -> tuple[jax.Array, Faults]:
    if isinstance(task_kernels, CommonAndIndependent):
        pair = task_kernels._for_tasks(n_tasks, grams.dtype)
        same, faults = pair.scale * (rows[:, None] == columns), pair._faults()
        factors = jnp.stack([jnp.ones_like(same), same])
    else:
        bad, indefinite = stack_faults(task_kernels)
        factors, faults = task_kernels[:, rows[:, None], columns], bad | indefinite
    spoiled = any_fault(faults) | (rows[:, None] < 0) | (columns < 0)
    stack = grams[:, None] * (factors * jnp.where(spoiled, jnp.nan, 1))
    return stack.reshape(-1, *grams.shape[1:]), faults
