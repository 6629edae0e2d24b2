"""The models of relatedness that a user names, and the penalty that each one becomes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.inputs import Faults, cast, cast_scalar, is_traced, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.result import Status
from ltk_jax._multitask.mixture import PairPenalty, StackPenalty
from ltk_jax._multitask.penalty import ClusterPenalty, Penalty
from ltk_jax._multitask.spectra import Bounded, Power
from ltk_jax.operators._psd import is_psd


@pytree
class Schatten:
    """The D whose eigenvalues have a p-norm of at most 1, for p from 1 to infinity.

    The penalty is the squared Schatten norm of W with exponent 2p / (p + 1). At p = 1 that is the
    trace norm, and at infinity the tasks are independent.

    >>> import ltk_jax as ltk
    >>> fit = ltk.fit_task_features([[1, 0], [0, 1]], [3, 3], [0, 1], 1.0, structure=Schatten(2))
    >>> [round(value, 3) for value in fit.importances.tolist()]
    [0.707, 0.707]
    """

    p: Any


@pytree
class EigenvalueBounds:
    """The D with tr D <= 1 and every eigenvalue from `lower` to `upper`.

    A positive `lower`, at most 1 / d, leaves each task some freedom outside the shared features.
    An `upper` of 1 / k spreads D over at least k features.

    >>> import ltk_jax as ltk
    >>> bounds = EigenvalueBounds(lower=0.25)
    >>> fit = ltk.fit_task_features([[1, 0], [1, 0]], [3, 2], [0, 1], 1.0, structure=bounds)
    >>> fit.importances.tolist()
    [0.75, 0.25]
    """

    lower: Any = 0.0
    upper: Any = 1.0


@pytree
class CommonAndIndependent:
    """The task kernels [all ones, scale * identity], never formed, so the cost is linear in T.

    At `scale` = 1 both have the same trace, and the data decide between them. From `scale` = T
    up, the second is at least the first in every direction, so it takes all the weight.

    >>> import ltk_jax as ltk
    >>> ltk.tasks.product_kernels([[[1, 1], [1, 1]]], [0, 1], CommonAndIndependent(3)).tolist()
    [[[1.0, 1.0], [1.0, 1.0]], [[3.0, 0.0], [0.0, 3.0]]]
    """

    scale: Any = 1.0

    def _faults(self) -> Faults:
        message = "CommonAndIndependent's scale must be positive and finite."
        return Faults({message: ~((self.scale > 0) & jnp.isfinite(self.scale))})


class Built(NamedTuple):
    """A penalty, and what is wrong with the arguments behind it, by the status to give."""

    penalty: Penalty
    faults: dict[Status, Faults]


def simplex(one: jax.Array) -> Bounded:
    return Bounded(0 * one, one, one)


@pytree
class Mixture:
    """A stack of task kernels, or else a pair. With neither, it is the pair of scale T."""

    kernels: jax.Array | None = None
    pair: CommonAndIndependent | None = None

    @classmethod
    def of(cls, task_kernels: Any, dtype: Any) -> "Mixture":
        if isinstance(task_kernels, CommonAndIndependent):
            return cls(pair=CommonAndIndependent(cast_scalar(task_kernels.scale, "scale", dtype)))
        return cls(None if task_kernels is None else as_task_kernels(task_kernels, dtype))

    def build(self, n_tasks: int, d: int, one: jax.Array) -> Built:
        if self.kernels is None:
            pair = self.pair or CommonAndIndependent(n_tasks * one)
            penalty = PairPenalty(simplex(one), True, pair.scale, n_tasks)
            return Built(penalty, {Status.BAD_INPUT: pair._faults()})
        return Built(StackPenalty.of(simplex(one), self.kernels), kernel_faults(self.kernels))


def as_task_kernels(task_kernels: Any, dtype: Any) -> jax.Array:
    kernels = cast(task_kernels, "task_kernels", dtype)
    if kernels.ndim != 3 or kernels.shape[1] != kernels.shape[2] or kernels.size == 0:
        raise ValueError(
            "task_kernels must be a stack (n, T, T), with a row and a column for each task, not "
            f"{kernels.shape}. For a single kernel, pass [kernel]."
        )
    return kernels


def kernel_faults(kernels: jax.Array) -> dict[Status, Faults]:
    message = (
        "task_kernels holds a matrix that is not symmetric and positive semidefinite. Find it "
        "with ltk_jax.is_psd. For the adjacency matrix of a graph, use ltk_jax.tasks.graph_kernel."
    )
    return {
        Status.BAD_INPUT: Faults({"task_kernels contains NaN or infinity.": not_finite(kernels)}),
        Status.NOT_PSD: Faults({message: ~jnp.all(is_psd(jax.lax.stop_gradient(kernels)))}),
    }


@pytree
class Features:
    """A set of D. `limits` is None for tr D <= 1; `free` drops that bound, leaving D = I."""

    limits: Schatten | EigenvalueBounds | None = None
    diagonal: bool = static(default=False)
    free: bool = static(default=False)

    @classmethod
    def of(cls, structure: Any, dtype: Any) -> "Features":
        if isinstance(structure, str) and structure in ("full", "diagonal"):
            return cls(diagonal=structure == "diagonal")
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
        return cls() if p == 1 else cls(diagonal=True, free=True)

    def build(self, n_tasks: int, d: int, one: jax.Array) -> Built:
        eps = float(jnp.finfo(one.dtype).eps)
        if self.limits is None:
            spectrum = Bounded(one, one, 0 * one) if self.free else simplex(one)
            return Built(Penalty(spectrum, self.diagonal), {})
        if isinstance(self.limits, Schatten):
            message = "Schatten's p must be at least 1, since below that the problem is not convex."
            faults = {Status.BAD_INPUT: Faults({message: ~(self.limits.p >= 1)})}
            # A traced p may be 1 or infinity, which these stand in for.
            p = jnp.clip(self.limits.p, 1 + eps**0.6, eps**-0.6)
            return Built(Penalty(Power(p), False), faults)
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
        spare = 1 - d * lower
        spectrum = Bounded(lower, jnp.where(upper > 1, 1, upper), jnp.where(spare < 0, 0, spare))
        faults = {Status.BAD_INPUT: Faults(senseless), Status.INFEASIBLE: Faults(empty)}
        return Built(Penalty(spectrum, False), faults)


@pytree
class Clusters:
    """The arguments of `fit_task_clusters` that define its set of task kernels."""

    within: jax.Array
    between: jax.Array
    mean: jax.Array
    n_clusters: int = static()

    def build(self, n_tasks: int, d: int, one: jax.Array) -> Built:
        within, between, mean = self.within, self.between, self.mean
        message = (
            "No task kernel meets these eigenvalue bounds. They must be finite, with "
            "0 <= within <= between <= mean and between > 0."
        )
        ordered = (within >= 0) & (within <= between) & (between > 0) & (between <= mean)
        faults = {Status.INFEASIBLE: Faults({message: ~(ordered & jnp.isfinite(mean))})}
        spectrum = Bounded(within, between, (self.n_clusters - 1) * (between - within))
        return Built(ClusterPenalty(spectrum, False, mean), faults)
