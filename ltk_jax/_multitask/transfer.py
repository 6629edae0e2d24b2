"""New tasks: a fit with the kernel held at what an earlier fit learned."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, cast_leaves, not_finite
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.arguments import stopping_rule
from ltk_jax._duality.result import Status, blank_if_refused
from ltk_jax._multitask.arguments import Arguments, as_table
from ltk_jax._multitask.derivatives import eigenpairs
from ltk_jax._multitask.fit import MAX_ITER, warm_fields
from ltk_jax._multitask.mixture import StackPenalty, common_part
from ltk_jax._multitask.problem import Candidate
from ltk_jax._multitask.results import (
    TaskClustersResult,
    TaskMixtureResult,
    TaskResult,
    require_single,
)
from ltk_jax._multitask.rows import TaskRows
from ltk_jax._multitask.solve import Posed, Start, conclude, pose, run
from ltk_jax._multitask.structures import (
    Built,
    Features,
    as_task_kernels,
    kernel_faults,
    simplex,
)
from ltk_jax._numerics import linalg
from ltk_jax.losses import Loss, Square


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
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = MAX_ITER,
    init: TaskResult | None = None,
) -> TaskResult:
    """Fit tasks that `fitted` has not seen, with the relatedness that it learned held fixed.

    This minimises the loss plus gamma sum_t (w_t - mu)' C^-1 (w_t - mu), where:

    - after shared features, mu = 0 and C = D;
    - after clusters, mu is the mean task and C is `feature_kernel`;
    - after a common and an independent kernel, mu = w_0 and C = lambda_1 s I;
    - after a stack of task kernels, mu and C are the mean and the covariance over the new tasks,
      given the old ones, under the learned task kernel.

    Args:
        fitted: The result of a task fit.
        X: The new rows, (m, d). After `fit_kernel_task_features`, their kernel with its training
            rows.
        task: Each row's new task, (m,), numbered from 0.
        gamma: The penalty's strength: usually the earlier fit's.
        task_kernels: Only after a fit on a stack: that stack, grown to (n, T + T', T + T') with
            the T' new tasks last.
        y, n_tasks, loss, sample_weight, fit_intercept, tol, max_iter, init: As in
            `fit_task_mixture`.

    Returns:
        A `TaskResult` for the new tasks alone.

    >>> import ltk_jax as ltk
    >>> fitted = ltk.fit_task_features([[1, 0], [1, 0]], [3, 2], [0, 1], gamma=1.0)
    >>> new = ltk.fit_new_tasks(fitted, [[1, 1]], [4], [0], gamma=1.0)
    >>> [round(w, 2) for w in new.coef[0].tolist()]
    [2.0, 0.0]
    """
    if not isinstance(fitted, TaskResult) or type(fitted) is TaskResult:
        raise ValueError(
            "fitted must be the result of a fit that learned how tasks are related, such as "
            f"fit_task_features, not a {type(fitted).__name__}."
        )
    require_single(fitted)
    X = fitted._rows(as_table(X))
    model = _learned(fitted, task_kernels, X.dtype)
    given = Arguments.of(X, y, task, gamma, n_tasks, model, loss, sample_weight, fit_intercept)
    stopping, warm = stopping_rule(tol, max_iter, X.dtype), warm_fields(init, given)
    return run(*_pose(given, _prior_fields(fitted, X.dtype), stopping, warm), _finish)


@pytree
class _GrownStack:
    """Task kernels over the old tasks and then the new, with the weights learned for them."""

    stack: jax.Array
    weights: jax.Array
    old_coef: jax.Array

    @property
    def kernels(self) -> jax.ShapeDtypeStruct:
        """What sets the number of new tasks."""
        n_new = self.stack.shape[1] - len(self.old_coef)
        return jax.ShapeDtypeStruct((1, n_new, n_new), self.stack.dtype)

    def conditioned(self) -> tuple[jax.Array, jax.Array]:
        """The new tasks' mean (T', d) and covariance (T', T'), given the old ones."""
        kernel, T = jnp.tensordot(self.weights, self.stack, 1), len(self.old_coef)
        gain = kernel[T:, :T] @ linalg.pinv(kernel[:T, :T], hermitian=True)
        return gain @ self.old_coef, kernel[T:, T:] - gain @ kernel[:T, T:]

    def build(self, n_tasks: int, d: int, one: jax.Array) -> Built:
        penalty = StackPenalty.of(simplex(one), self.conditioned()[1][None])
        return Built(penalty, kernel_faults(self.stack))


def _learned(fitted: TaskResult, task_kernels: Any, dtype: Any) -> Any:
    """The relatedness among the new tasks: none, unless a stack of task kernels gives some."""
    if not isinstance(fitted, TaskMixtureResult) or fitted._scale is not None:
        if task_kernels is not None:
            raise ValueError("task_kernels is only for a fit on a stack of them. Leave it as None.")
        return Features(diagonal=True, free=True)
    n, T = len(fitted.weights), len(fitted.coef)
    stack = None if task_kernels is None else as_task_kernels(task_kernels, dtype)
    if stack is None or len(stack) != n or stack.shape[1] <= T:
        raise ValueError(
            f"task_kernels must be the fit's {n} task kernels, each with rows and columns for the "
            f"new tasks after the {T} old ones, but is {None if stack is None else stack.shape}."
        )
    return _GrownStack(stack, *cast_leaves((fitted.weights, fitted.coef), "fitted", dtype))


def _prior_fields(fitted: TaskResult, dtype: Any) -> dict[str, Any]:
    """Only what the prior needs, so that one program serves fits on any number of rows."""
    names = {
        TaskMixtureResult: ("coef", "weights", "_scale"),
        TaskClustersResult: ("coef", "feature_kernel"),
    }.get(type(fitted), ("importances", "features"))
    return cast_leaves({name: getattr(fitted, name) for name in names}, "fitted", dtype)


def _prior(fields: dict[str, Any], model: Any) -> tuple[jax.Array, jax.Array]:
    """mu, (d,) or (T', d), and a root R of C = R R': a matrix, or a number for a multiple of I."""
    if isinstance(model, _GrownStack):
        return model.conditioned()[0], jnp.ones((), model.stack.dtype)
    if "weights" in fields:
        coef, weights, scale = fields["coef"], fields["weights"], fields["_scale"]
        return common_part(coef, weights, scale), root(weights[1] * scale)
    if "features" in fields:
        factor = fields["features"].T * root(fields["importances"])
        return jnp.zeros_like(factor[:, 0]), factor
    values, vectors = linalg.eigh(lax.stop_gradient(fields["feature_kernel"]))
    used = values > 4 * len(values) * jnp.finfo(values.dtype).eps * values[-1]
    values, vectors = eigenpairs(fields["feature_kernel"], values * used, vectors)
    return jnp.mean(fields["coef"], axis=0), vectors * root(values)


@compiled()
def _pose(
    given: Arguments, fields: dict[str, Any], stopping: tuple, warm: dict | None
) -> tuple[Posed, Faults]:
    (centre, factor), rows = _prior(fields, given.relatedness), TaskRows.of(given.X, given.layout)
    centre = jnp.broadcast_to(centre, (rows.n_tasks, rows.X.shape[1]))
    whitened = dataclasses.replace(given, X=jnp.dot(rows.X, factor))
    (problem, means, faults), start = whitened.problem(), None
    problem = dataclasses.replace(problem, offset=rows.predict(centre))
    if warm is not None:
        # With the kernel fixed at the identity, V = U at the optimum.
        c = warm["dual_coef"]
        start = Start(problem.collect(c), warm["intercept"], c)
    message = "fitted holds NaN, because that fit refused its input. Look at its status."
    spoiled = not_finite(fields["coef" if "coef" in fields else "importances"])
    faults.insert(0, {Status.BAD_INPUT: Faults({message: spoiled})})
    return pose(problem, means, faults, stopping, start, (centre, factor))


@compiled()
def _finish(posed: Posed, best: Candidate, n_iter: jax.Array) -> TaskResult:
    result, (centre, factor) = conclude(posed, best, n_iter)[0], posed.notes
    coef = centre + jnp.dot(result.coef, factor.T)
    return blank_if_refused(dataclasses.replace(result, coef=coef))
