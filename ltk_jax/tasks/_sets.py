"""The sets of kernels that a task fit can range over, and the checks of task kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.inputs import Faults, cast, cast_scalar, not_finite
from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg
from ltk_jax.operators._psd import psd_tolerance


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

    def _for_tasks(self, n_tasks: int, dtype: Any) -> "CommonAndIndependent":
        return CommonAndIndependent(jnp.asarray(n_tasks, dtype)) if self.scale is None else self

    def _faults(self) -> Faults:
        message = "CommonAndIndependent's scale must be positive and finite."
        return Faults({message: ~((self.scale > 0) & jnp.isfinite(self.scale))})


def as_task_kernels(task_kernels: Any, dtype: Any) -> Any:
    """A stack (n, T, T) or a pair. The talk's pair has a scale of None until T is known."""
    if isinstance(task_kernels, str):
        if task_kernels != "talk":
            raise ValueError(f'The only task_kernels with a name are "talk", not {task_kernels!r}.')
        return CommonAndIndependent(None)
    if task_kernels is None or isinstance(task_kernels, CommonAndIndependent):
        return CommonAndIndependent(cast_scalar(getattr(task_kernels, "scale", 1), "scale", dtype))
    kernels = cast(task_kernels, "task_kernels", dtype)
    if kernels.ndim != 3 or kernels.shape[1] != kernels.shape[2] or kernels.size == 0:
        raise ValueError(
            "task_kernels must be a stack (n, T, T), with a row and a column for each task, not "
            f"{kernels.shape}. For a single kernel, pass [kernel]."
        )
    return kernels


def spectra(matrices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Eigenvalues and eigenvectors, with no derivatives; and whether any matrix is no kernel."""
    held, tolerance = jax.lax.stop_gradient(matrices), psd_tolerance(matrices.dtype)
    values, vectors = linalg.eigh(held)
    asymmetry, size = (jnp.max(jnp.abs(x), axis=(-2, -1)) for x in (held - held.mT, held))
    indefinite = ~(values[..., 0] >= -tolerance * jnp.sum(values, axis=-1))
    return values, vectors, jnp.any(indefinite | (asymmetry > 10 * tolerance * size))


def stack_faults(kernels: jax.Array) -> tuple[Faults, Faults]:
    """Whether a stack of task kernels holds bad numbers, and whether it holds no kernels."""
    message = (
        "task_kernels holds a matrix that is not symmetric and positive semidefinite. Find it "
        "with ltk_jax.is_psd. For the adjacency matrix of a graph, use ltk_jax.tasks.graph_kernel."
    )
    bad = Faults({"task_kernels contains NaN or infinity.": not_finite(kernels)})
    return bad, Faults({message: spectra(kernels)[2]})
