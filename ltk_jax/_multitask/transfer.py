"""New tasks: a fit with the kernel held at what an earlier fit learned."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_shifted, cast, cast_leaves, cast_scalar, not_finite
from ltk_jax._duality.bound import Status
from ltk_jax._duality.result import require_one_fit
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax._duality.units import without_fill
from ltk_jax._multitask.arguments import BAD_X, TaskArguments, as_table
from ltk_jax._multitask.layout import task_sums
from ltk_jax._multitask.mixture import common_part
from ltk_jax._multitask.results import TaskResult
from ltk_jax._multitask.solve import MAX_ITER, solve, warm_fields
from ltk_jax._multitask.structures import SharedFeatures, TaskMixture
from ltk_jax._numerics import linalg
from ltk_jax.losses import Loss, Square
from ltk_jax.tasks._indices import count_tasks
from ltk_jax.tasks._sets import Schatten, as_task_kernels, stack_faults

# What a new task needs of a result, so that one program serves fits on any number of rows.
_LEARNED = "weights", "_scale", "features", "importances", "_kernel", "_typical"


def fit_new_tasks(
    fitted: TaskResult,
    X: Any,
    y: Any,
    task: Any,
    gamma: Any,
    n_tasks: int | None = None,
    task_kernels: Any = None,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool | None = None,
    tol: Any = None,
    max_iter: int = MAX_ITER,
    init: TaskResult | None = None,
) -> TaskResult:
    """Fit tasks that `fitted` has not seen, with the relatedness that it learned held fixed.

    Each starts from the typical task mu and is drawn towards it: this minimises the loss plus
    gamma sum_t (w_t - mu)' C^-1 (w_t - mu). A task with no rows is the typical task.

    - After shared features or clusters, mu is the mean task and C is `feature_kernel`.
    - After a common and an independent kernel, mu = w_0 and C = lambda_1 s I.
    - After a stack of task kernels, mu and C are the mean and the covariance over the new tasks,
      given the old ones, under the learned task kernel.

    If `fitted` has intercepts, mu comes from a pooled ridge regression on its rows, C is scaled to
    the spread of its tasks, and a new intercept is drawn towards the typical one in the same way.

    Args:
        fitted: The result of a task fit.
        X: The new rows, (m, d). After `fit_kernel_task_features`, their kernel with its training
            rows.
        task: Each row's new task, (m,), numbered from 0.
        gamma: The penalty's strength: usually the earlier fit's.
        task_kernels: Only after a fit on a stack: that stack, grown to (n, T + T', T + T') with
            the T' new tasks last.
        fit_intercept: Whether a new intercept may differ from the typical one. By default, whether
            `fitted` has intercepts.
        y, n_tasks, loss, sample_weight, tol, max_iter, init: As in `fit_task_mixture`.

    Returns:
        A `TaskResult` for the new tasks alone.

    >>> import ltk_jax as ltk
    >>> fitted = ltk.fit_task_features([[1, 0], [1, 0]], [3, 1.8], [0, 1], gamma=1.0)
    >>> new = ltk.fit_new_tasks(fitted, [[1, 1]], [4], [0], gamma=1.0, n_tasks=2)
    >>> [round(w, 1) for w in new.coef.ravel().tolist()]
    [2.6, 0.0, 1.2, 0.0]
    """
    if not isinstance(fitted, TaskResult) or type(fitted) is TaskResult:
        raise ValueError(
            "fitted must be the result of a fit that learned how tasks are related, such as "
            f"fit_task_features, not a {type(fitted).__name__}."
        )
    require_one_fit(fitted)
    (m, d), dtype = (table := fitted._rows(as_table(X))).shape, table.dtype
    if m == 0 and np.size(y) == 0:
        X, y, task, sample_weight = np.zeros((1, d)), [1], [0], [0]
    learned = {name: value for name, value in vars(fitted).items() if name in _LEARNED}
    factors = np.ones(d) if fitted._column_factors is None else fitted._column_factors
    learned |= {"coef": fitted._scaled_coef, "factors": factors}
    learned, stack = cast_leaves(learned, "fitted", dtype), _grown(fitted, task_kernels, dtype)
    typical, T = learned["_typical"], len(fitted.coef)
    risk, outputs = make_risk(y, max(m, 1), dtype, loss, sample_weight, fit_intercept is not False)
    if outputs:
        raise ValueError(
            "y must have shape (m,). Use X, y, task = ltk_jax.tasks.from_outputs(X, Y)."
        )
    new_kernels = None if stack is None else np.empty((0, *[stack.shape[1] - T] * 2))
    task, n_tasks = count_tasks(task, max(m, 1), n_tasks, new_kernels)

    # Origins come off before the data are narrowed to float32.
    level = typical.level if typical else cast(fitted.intercept, "fitted", dtype).mean()
    origin = typical.mean_row / learned["factors"] if typical else np.zeros((), dtype)
    X = as_shifted(X, "X", dtype, origin)[0]
    y = as_shifted(y, "y", dtype, level)[0] if loss.of_residual else risk.y[:, 0]
    risk, gamma = dataclasses.replace(risk, y=y), cast_scalar(gamma, "gamma", dtype)
    Z, kernel, more, back = _whitened(learned, stack, X, risk, task, level, gamma, n_tasks=n_tasks)
    relate: Any = partial(SharedFeatures.of, Schatten(np.inf))
    relate = relate if stack is None else partial(TaskMixture.of, kernel)
    free = bool(fit_intercept) and not typical
    given = TaskArguments.of(
        (Z, y, task, gamma, n_tasks), relate, loss, sample_weight, free, **more
    )
    warm = warm_fields(init, dtype, dual_coef=(m,)) if m else None
    return _unwhitened(solve(given, tol, max_iter, warm, plain=True), *back, m=m)


def _grown(fitted: TaskResult, task_kernels: Any, dtype: Any) -> Any:
    """The stack over the old tasks and then the new; None unless `fitted` was on a stack."""
    if getattr(fitted, "_scale", 0) is not None:
        if task_kernels is not None:
            raise ValueError("task_kernels is only for a fit on a stack of them. Leave it as None.")
        return None
    n, T = len(vars(fitted)["weights"]), len(fitted.coef)
    stack = as_task_kernels(task_kernels, dtype)
    if (shape := getattr(stack, "shape", None)) is None or shape[0] != n or shape[1] <= T:
        raise ValueError(
            f"task_kernels must be the fit's {n} task kernels, each with rows and columns for the "
            f"new tasks after the {T} old ones, but is {shape}."
        )
    return stack


def _prior(learned: dict[str, Any], stack: Any) -> tuple[jax.Array, jax.Array, Any, jax.Array]:
    """mu; a root of C over columns, or a number; C over tasks, or None; and an old task's tr C."""
    coef, weights, (T, d) = learned["coef"], learned.get("weights"), learned["coef"].shape
    if stack is not None:
        kernel = jnp.tensordot(learned["weights"], (stack + stack.mT) / 2, 1)
        gain = kernel[T:, :T] @ linalg.pinv(kernel[:T, :T], hermitian=True)
        trace = d * (jnp.mean(jnp.diagonal(kernel)) - jnp.mean(kernel))
        # The margin outweighs rounding, which could leave the difference indefinite.
        margin = jnp.finfo(coef.dtype).eps ** 0.5 * jnp.diag(jnp.diagonal(kernel[T:, T:]))
        covariance = kernel[T:, T:] - gain @ kernel[:T, T:] + margin
        return gain @ coef, jnp.ones_like(trace), (covariance + covariance.T)[None] / 2, trace
    if weights is not None:
        variance = weights[1] * learned["_scale"]
        return common_part(coef, weights, learned["_scale"]), root(variance), None, d * variance
    if "features" in learned:
        values, vectors = learned["importances"], learned["features"].T
    else:
        values, vectors = learned["_kernel"].values(), learned["_kernel"].vectors().T
    return jnp.mean(coef, axis=0), vectors * root(values), None, jnp.sum(values)


@compiled("n_tasks")
def _whitened(
    learned: dict, stack: Any, X: Any, risk: Risk, task: Any, level: Any, gamma: Any, n_tasks: int
) -> tuple:
    """Features Z under which C is the identity over columns. The last one moves the intercept."""
    (mean, factor, kernel, trace), typical = _prior(learned, stack), learned["_typical"]
    (T, d), weight = learned["coef"].shape, risk.weight[:, 0]
    rows = without_fill(X, risk.weight) * learned["factors"]
    column, mean_row = jnp.zeros(n_tasks, X.dtype), jnp.zeros(d, X.dtype)
    if typical:
        # The pooled model replaces the mean task. Under a stack, a task keeps its own difference.
        mean = typical.coef + (0 if stack is None else mean - jnp.mean(learned["coef"], axis=0))
        ratio = divide((typical.coef_spread / typical.unit_spread) ** 2, trace)
        factor, mean_row = factor * jnp.sqrt((T * ratio + 1) / (T + 1)), typical.mean_row
    mean = jnp.broadcast_to(mean, (n_tasks, d))
    offset = jnp.sum(rows * mean[task], axis=1) + (0 if risk.loss.of_residual else level)
    if typical and risk.fit_intercept:
        # A task's own mean residual counts towards the spread, so that a distant one can get there.
        residuals = jnp.where(weight > 0, risk.y - offset, 0) * risk.loss.of_residual
        stray = divide(*(task_sums(task, x, n_tasks) for x in (weight * residuals, weight)))
        spread = typical.level_spread / typical.unit_spread
        column = spread * jnp.sqrt((T + (stray / typical.level_spread) ** 2) / (T + 1))
        # This large, it is as good as free. Any larger would only cost precision.
        column = jnp.minimum(
            column, jnp.sqrt(divide(gamma, jnp.max(weight)) / jnp.finfo(X.dtype).eps ** 0.5)
        )
        column = column if kernel is None else divide(column, root(jnp.diagonal(kernel[0])))
    message = "fitted holds NaN, because that fit refused its input. Look at its status."
    bad = Faults({message: not_finite(learned["coef"]), BAD_X: not_finite(X)})
    spoiled, indefinite = (Faults(), Faults()) if stack is None else stack_faults(stack)
    refusals = {Status.BAD_INPUT: bad | spoiled, Status.NOT_PSD: indefinite}
    Z = jnp.column_stack([jnp.dot(rows, factor), column[task]])
    back = mean, factor, column, mean_row, level, learned["factors"]
    return Z, kernel, {"offset": offset, "refusals": refusals}, back


@compiled("m")
def _unwhitened(fit: TaskResult, *back: jax.Array, m: int) -> TaskResult:
    mean, factor, column, mean_row, level, factors = back
    coef = mean + jnp.dot(fit.coef[:, :-1], factor.T)
    intercept = fit.intercept + level + column * fit.coef[:, -1] - coef @ mean_row
    changes: Any = {"coef": coef * factors, "intercept": intercept, "dual_coef": fit.dual_coef[:m]}
    return dataclasses.replace(fit, **changes, _typical=None)
