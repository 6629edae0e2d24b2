"""The models of relatedness that a user names. Each builds its penalty, and lists its faults."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.inputs import Faults, as_count, cast_scalar, is_traced
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.bound import Status
from ltk_jax._multitask.mixture import PairPenalty, StackPenalty
from ltk_jax._multitask.penalty import ClusterPenalty, ColumnPenalty, RidgePenalty, TaskPenalty
from ltk_jax._multitask.spectra import BoundedSpectrum, PowerSpectrum, SimplexSpectrum
from ltk_jax.tasks._sets import (
    CommonAndIndependent,
    EigenvalueBounds,
    Schatten,
    as_task_kernels,
    stack_faults,
)

# What is wrong with a fit's arguments, by the status that it leads to.
Refusals = dict[Status, Faults]
# A traced p of 1 or infinity stands off by this power of epsilon: below tol, above rounding.
_P_MARGIN = 0.6


@pytree
class TaskMixture:
    """A stack of task kernels, or a pair."""

    kernels: jax.Array | CommonAndIndependent

    @classmethod
    def of(cls, task_kernels: Any, dtype: Any) -> "TaskMixture":
        return cls(as_task_kernels(task_kernels, dtype))

    def build(self, n_tasks: int, d: int, dtype: Any) -> tuple[TaskPenalty, Refusals]:
        if isinstance(self.kernels, CommonAndIndependent):
            pair = self.kernels._for_tasks(n_tasks, dtype)
            penalty = PairPenalty(SimplexSpectrum.of(dtype), pair.scale, n_tasks)
            return penalty, {Status.BAD_INPUT: pair._faults()}
        bad, indefinite = stack_faults(self.kernels)
        return StackPenalty.of(self.kernels), {Status.BAD_INPUT: bad, Status.NOT_PSD: indefinite}


@pytree
class SharedFeatures:
    """A set of D. `limits` is None for tr D <= 1."""

    limits: Schatten | EigenvalueBounds | None = None
    penalty: type[TaskPenalty] = static(default=TaskPenalty)

    @classmethod
    def of(cls, structure: Any, dtype: Any) -> "SharedFeatures":
        if isinstance(structure, str) and structure in ("full", "diagonal"):
            return cls(penalty=TaskPenalty if structure == "full" else ColumnPenalty)
        if isinstance(structure, EigenvalueBounds):
            bounds = (cast_scalar(x, name, dtype) for name, x in vars(structure).items())
            return cls(EigenvalueBounds(*bounds))
        if not isinstance(structure, Schatten):
            raise ValueError(
                'structure must be "full", "diagonal", ltk_jax.tasks.Schatten(p) or '
                f"ltk_jax.tasks.EigenvalueBounds(lower, upper), not {structure!r}."
            )
        p = cast_scalar(structure.p, "Schatten's p", dtype)
        if is_traced(p) or float(p) not in (1, math.inf):
            return cls(Schatten(p))
        return cls(penalty=TaskPenalty if p == 1 else RidgePenalty)

    def build(self, n_tasks: int, d: int, dtype: Any) -> tuple[TaskPenalty, Refusals]:
        eps = float(jnp.finfo(dtype).eps)
        if self.limits is None:
            # With one eigenvalue that is held at 1, D stays the identity even if W is zero.
            simplex = SimplexSpectrum.of(dtype)
            identity = BoundedSpectrum(simplex.upper, simplex.upper, simplex.lower)
            return self.penalty(identity if self.penalty is RidgePenalty else simplex), {}
        if isinstance(self.limits, Schatten):
            message = "Schatten's p must be at least 1, since below that the problem is not convex."
            p = jnp.clip(self.limits.p, 1 + eps**_P_MARGIN, eps**-_P_MARGIN)
            faults = Faults({message: ~(self.limits.p >= 1)})
            return TaskPenalty(PowerSpectrum(p)), {Status.BAD_INPUT: faults}
        lower, upper = self.limits.lower, self.limits.upper
        senseless = {
            "EigenvalueBounds' lower must be zero or more, since D is positive semidefinite.": ~(
                lower >= 0
            ),
            "EigenvalueBounds' upper must be positive, or D would be zero.": ~(upper > 0),
        }
        empty = {
            "No D meets the eigenvalue bounds: lower is above upper.": lower > upper,
            f"No D meets the eigenvalue bounds: {d} eigenvalues of at least lower would exceed "
            f"tr D <= 1. Take lower <= 1 / {d}.": d * lower > 1 + 4 * eps,
        }
        upper, spare = jnp.where(upper > 1, 1, upper), jnp.where(d * lower > 1, 0, 1 - d * lower)
        refusals = {Status.BAD_INPUT: Faults(senseless), Status.INFEASIBLE: Faults(empty)}
        return TaskPenalty(BoundedSpectrum(lower, upper, spare)), refusals


@pytree
class TaskClusters:
    """The arguments of `fit_task_clusters` that define its set of task kernels."""

    within: jax.Array
    between: jax.Array
    mean: jax.Array
    n_clusters: int = static()

    @classmethod
    def of(
        cls, n_clusters: Any, within: Any, between: Any, mean: Any, dtype: Any
    ) -> "TaskClusters":
        limits = {"within": within, "between": between, "mean": between if mean is None else mean}
        cast = {name: cast_scalar(value, name, dtype) for name, value in limits.items()}
        return cls(**cast, n_clusters=as_count(n_clusters, "n_clusters"))

    def build(self, n_tasks: int, d: int, dtype: Any) -> tuple[TaskPenalty, Refusals]:
        within, between, mean, n = self.within, self.between, self.mean, self.n_clusters
        if n > n_tasks:
            raise ValueError(f"n_clusters is {n}, but there are only {n_tasks} tasks.")
        message = (
            "No task kernel meets these eigenvalue bounds. They must be finite, with "
            "0 <= within <= between <= mean and between > 0."
        )
        ordered = (within >= 0) & (within <= between) & (between > 0) & (between <= mean)
        faults = {Status.INFEASIBLE: Faults({message: ~(ordered & jnp.isfinite(mean))})}
        spectrum = BoundedSpectrum(within, between, (n - 1) * (between - within))
        return ClusterPenalty(spectrum, mean, n), faults
