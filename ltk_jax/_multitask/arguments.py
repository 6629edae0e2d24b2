"""From the arguments of a task fit to its `TaskProblem`, centred and in standard units."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, namespace, power_of_two
from ltk_jax._base.compiling import on_host_if_known
from ltk_jax._base.inputs import (
    Faults,
    any_fault,
    as_float,
    as_shifted,
    cast,
    cast_scalar,
    not_finite,
)
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.bound import Status
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax._duality.units import Standard, Units, standardise, without_fill
from ltk_jax._multitask.layout import TaskLayout, task_sums
from ltk_jax._multitask.problem import TaskProblem
from ltk_jax._multitask.rows import TaskRisk, TaskRows
from ltk_jax._multitask.structures import Refusals
from ltk_jax.losses import Loss
from ltk_jax.tasks._indices import count_tasks

BAD_X = "X contains NaN or infinity. Drop those rows, or fill them."


def as_table(X: Any, dtype: Any = None) -> jax.Array:
    """The features, in `dtype` if that is already settled."""
    X = as_float(X, "X") if dtype is None else cast(X, "X", dtype)
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(
            f"X must have shape (m, d), with the rows of all tasks stacked, not {X.shape}. "
            "For a single column, use X[:, None]."
        )
    return X


def refusal_of(*groups: Refusals) -> tuple[jax.Array, Faults]:
    """The status of the first group of faults that applies, and all the faults together."""
    pairs = [pair for group in groups for pair in group.items()]
    status = jnp.select([any_fault(f) for _, f in pairs], [s for s, _ in pairs], Status.CONVERGED)
    return status, Faults(fault for _, faults in pairs for fault in faults.items())


@on_host_if_known("n_tasks")
def _standardise(risk: Risk, task: Any, origin: Any, gamma: Any, n_tasks: int) -> tuple:
    """The risk as one column, with each task's y centred if it may be; and what y has lost."""
    xp, dtype = namespace(risk, task), risk.y.dtype
    y, weight = (x.ravel() for x in xp.broadcast_arrays(risk.y, risk.weight))
    means = xp.zeros(n_tasks, dtype)
    if risk.absorbs_offsets:
        counts = xp.maximum(task_sums(task, (weight > 0).astype(dtype), n_tasks), 1)
        shares = xp.where(weight > 0, constant(y), 0) / counts[task]
        means = task_sums(task, shares, n_tasks).astype(dtype)
    scales = risk.fit_intercept and risk.loss.log_link
    column = Risk(risk.loss, (y - means[task])[:, None], weight[:, None], scales)
    standard = standardise(column, np.zeros((), dtype), gamma, None, priced=False)
    means, units = means + standard.units.origin, standard.units
    standard = standard._replace(units=dataclasses.replace(units, origin=0 * units.origin))
    standard.faults[f"task must hold whole numbers from 0 to {n_tasks - 1}."] = xp.any(task < 0)
    return standard, origin + means


@pytree
class TaskArguments:
    """What defines a task fit, with shapes checked and values not yet.

    Attributes:
        origin, levels: What has been taken from the rows of X, and from each task's y.
        relatedness: One of `structures`.
        shape: That of y.
        refusals: What is known to be wrong with whatever X was made from.
        offset, blur: As in `TaskRisk` and `TaskProblem`, but in the caller's units.
    """

    X: jax.Array
    origin: Any
    standard: Standard
    levels: jax.Array
    layout: TaskLayout
    relatedness: Any
    shape: tuple[int, ...] = static()
    fit_intercept: bool = static()
    refusals: Refusals = dataclasses.field(default_factory=dict)
    offset: jax.Array | None = None
    blur: jax.Array | None = None

    @classmethod
    def of(
        cls,
        data: tuple[Any, ...],
        relate: Callable[[Any], Any],
        loss: Loss,
        sample_weight: Any,
        fit_intercept: bool,
        **more: Any,
    ) -> "TaskArguments":
        """`data` is X, y, task, gamma and n_tasks; `relate` gives the relatedness in a dtype."""
        given_X, y, task, gamma, n_tasks = data
        X = as_table(given_X)
        (m, d), dtype, relatedness = X.shape, X.dtype, relate(X.dtype)
        risk, outputs = make_risk(y, m, dtype, loss, sample_weight, fit_intercept)
        if (task is None) != bool(outputs):
            raise ValueError(
                f"y must have shape ({m},), with a task for each row; or ({m}, T), with task=None. "
                "If entries are missing, use X, y, task = ltk_jax.tasks.from_outputs(X, Y)."
            )
        task = np.tile(np.arange(outputs[0]), m) if outputs else task
        kernels = getattr(relatedness, "kernels", None)
        task, n_tasks = count_tasks(task, risk.y.size, n_tasks, kernels)
        if outputs not in ((), (n_tasks,)):
            raise ValueError(f"n_tasks is {n_tasks}, but y has {outputs[0]} columns.")
        origin, level = np.zeros(d, dtype), np.zeros((), dtype)
        if risk.fit_intercept and getattr(given_X, "dtype", None) != dtype:
            X, origin = as_shifted(given_X, "X", dtype, counted=risk.weight > 0)
        if risk.absorbs_offsets:
            counted = risk.weight > 0 if outputs else risk.weight[:, 0] > 0
            y, level = as_shifted(y, "y", dtype, counted=counted)
            risk = dataclasses.replace(risk, y=y.reshape(m, -1))
        gamma, layout = cast_scalar(gamma, "gamma", dtype), TaskLayout.of(task, n_tasks, d)
        standard, levels = _standardise(risk, task, level, gamma, n_tasks=n_tasks)
        described = layout, relatedness, (m, *outputs), risk.fit_intercept
        return cls(X, origin, standard, levels, *described, **more)

    def problem(self) -> tuple[TaskProblem, Units, jax.Array, list[Refusals]]:
        """The problem, its units, the mean rows that intercepts have absorbed, and the faults."""
        layout, column, (_, d) = self.layout, self.standard.risk, self.X.shape
        weight = jnp.where(layout.source < len(column.y), layout.tile(column.weight[:, 0]), 0)
        rows = TaskRows(self.X[None] if len(self.shape) == 2 else layout.tile(self.X), layout)
        own, centres = weight[: len(rows.X)], self.origin[None]
        for _ in range(2 * self.fit_intercept):  # The second pass removes the first's rounding.
            means = constant(rows.centred(own)[1])
            rows, centres = rows.holding(rows.X - layout.spread(means)), centres + means
        X = without_fill(rows.X.reshape(-1, d), own.reshape(-1, 1)).reshape(rows.X.shape)
        eps = jnp.finfo(X.dtype).eps
        # Features too small to matter beside gamma stay small, so that gamma cannot overflow.
        size = jnp.max(jnp.where(own[..., None] > 0, jnp.abs(X), 0))
        unit = power_of_two(jnp.maximum(size, eps * jnp.sqrt(self.standard.gamma)))
        _, gamma, units, faults = self.standard.with_features(unit)

        offset = None if self.offset is None else layout.tile(self.offset) / units.y
        y, X = layout.tile(column.y[:, 0]), X / unit
        risk = TaskRisk(column.loss, y, weight, self.fit_intercept, layout, offset)
        penalty, refusals = self.relatedness.build(layout.n_tasks, d, X.dtype)
        blur = None if self.blur is None else self.blur / unit / unit
        problem = TaskProblem(rows.holding(X), jnp.sum(X**2, axis=2), risk, gamma, penalty, blur)
        bad_X = {Status.BAD_INPUT: Faults({BAD_X: not_finite(self.X)})}
        return problem, units, centres, [{Status.BAD_INPUT: faults}, self.refusals, bad_X, refusals]
