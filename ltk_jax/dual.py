"""Lower bounds on each fit's optimum, with which anyone can check any solver's answer.

With Q the summed loss, every feasible c gives

    min over K of E(K) >= -Q*(-2 gamma c) - gamma max over K of c'K c.

Each function here first makes c feasible, and subtracts an allowance for rounding.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax import _arguments
from ltk_jax._continuous.bound import continuous_lower_bound
from ltk_jax._core.problem import Problem
from ltk_jax._inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._jax import compiled
from ltk_jax._multitask.bounds import (
    kernel_task_features_lower_bound,
    task_clusters_lower_bound,
    task_features_lower_bound,
    task_mixture_lower_bound,
)
from ltk_jax.losses import Loss, Square

__all__ = [
    "continuous_lower_bound",
    "kernel_task_features_lower_bound",
    "lower_bound",
    "task_clusters_lower_bound",
    "task_features_lower_bound",
    "task_mixture_lower_bound",
]


def lower_bound(
    grams: Any,
    y: Any,
    gamma: Any,
    c: Any,
    *,
    p: Any = 1.0,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_mkl` with the same arguments.

    Args:
        grams: Positive semidefinite kernels, (n, m, m). For `fit_kernel`, pass `gram[None]`.
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        y, gamma, p, loss, sample_weight, fit_intercept: As in `fit_mkl`.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> grams, y = [[[1, 0], [0, 3]]], [2, 4]
    >>> [round(float(ltk.dual.lower_bound(grams, y, 1.0, c)), 6) for c in ([1, 0], [1, 1])]
    [2.0, 6.0]
    """
    problem, outputs = _arguments.make_problem(
        _arguments.as_kernels(grams), y, gamma, p, loss, sample_weight, fit_intercept
    )
    return _bound(problem, outputs, c)


def _bound(problem: Problem, outputs: tuple[int, ...], c: Any) -> jax.Array:
    c, shape = cast(c, "c", problem.kernels.dtype), (len(problem.risk.y), *outputs)
    if c.shape != shape:
        raise ValueError(f"c must have the shape of y, {shape}, but has {c.shape}.")
    bound, faults = _checked_bound(problem, c.reshape(problem.risk.y.shape))
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(problem: Problem, c: jax.Array) -> tuple[jax.Array, Faults]:
    coef = problem.risk.feasible(2 * problem.gamma * c) / (2 * problem.gamma)
    scores = problem.scores(coef, problem.kernels.apply(coef))
    diagonals = problem.kernels.diagonals()
    faults = _arguments.problem_faults(problem)
    faults["c contains NaN or infinity. Any finite c gives a bound."] = not_finite(c)
    faults["The kernels contain NaN or infinity. Look for missing values."] = not_finite(scores)
    faults["A kernel is not positive semidefinite. Find it with ltk_jax.is_psd."] = (
        problem.reveals_indefinite(coef, scores, diagonals)
    )
    bound = problem.lower_bound(coef, scores, diagonals)
    return jnp.where(any_fault(faults), jnp.nan, bound), faults
