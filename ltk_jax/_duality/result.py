"""What every fit returns, and how it reports a failure."""

import enum
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide
from ltk_jax._base.inputs import Faults, is_traced, raise_first, warn
from ltk_jax._base.pytrees import pytree


class Status(enum.IntEnum):
    """Why a fit stopped. `Status(int(result.status))` gives the name."""

    CONVERGED = 0
    MAX_ITER = 1
    MAX_KERNELS = 2
    STALLED = 3
    BAD_INPUT = 4
    NOT_PSD = 5
    INFEASIBLE = 6


class ConvergenceWarning(UserWarning):
    """A fit stopped before its gap reached `tol`."""


@pytree
class Result:
    """The fields that every fit returns, as an immutable pytree.

    Attributes:
        coef: The model's coefficients; each fit says what they multiply.
        intercept: Zero unless `fit_intercept` was set.
        objective: The primal value of these very arrays.
        dual_coef: A feasible dual point c, shaped like y.
        lower_bound: The bound on the optimum that `dual_coef` proves, less a rounding allowance.
        gap: (objective - lower_bound) / max(objective, floor), where the floor is machine
            epsilon times the loss of predicting 0.
        certified: Whether the bound holds over the whole kernel set.
        converged: Whether `gap` reached `tol`.
        status: A `Status`, as an integer array.
        n_iter: The number of iterations taken.
    """

    coef: jax.Array
    intercept: jax.Array
    objective: jax.Array
    dual_coef: jax.Array
    lower_bound: jax.Array
    gap: jax.Array
    certified: jax.Array
    converged: jax.Array
    status: jax.Array
    n_iter: jax.Array


R = TypeVar("R", bound=Result)

_ADVICE = {
    Status.MAX_ITER: "Raise max_iter, or pass this result as init to go on.",
    Status.MAX_KERNELS: "Raise max_kernels.",
    Status.STALLED: "Precision ran out: raise tol or gamma, or rescale the kernels or columns.",
}


def relative_gap(objective: jax.Array, bound: jax.Array, null_loss: jax.Array) -> jax.Array:
    """The gap that every fit reports; `null_loss` is the loss of predicting 0."""
    floor = jnp.finfo(objective.dtype).eps * null_loss
    return divide(objective - bound, jnp.maximum(objective, floor))


def verdict(
    gap: jax.Array, tol: jax.Array, shortfall: Any, refusal: Any, certified: Any = True
) -> dict[str, jax.Array]:
    """The fields `gap`, `status`, `converged` and `certified`.

    `shortfall` is the status to give if the gap is above `tol`; `refusal` is a status that
    overrules both, or CONVERGED if the input was accepted.
    """
    refused = refusal != Status.CONVERGED
    status = jnp.where(refused, refusal, jnp.where(gap <= tol, Status.CONVERGED, shortfall))
    return {
        "gap": jnp.where(refused, jnp.nan, gap),
        "status": status.astype(jnp.int32),
        "converged": status == Status.CONVERGED,
        "certified": certified & ~refused & jnp.isfinite(gap),
    }


def deliver(result: R, faults: Faults) -> R:
    """Hand a result over: an eager caller gets bad input as an error, a shortfall as a warning."""
    raise_first(faults)
    if not is_traced(result.status) and (status := Status(int(result.status))):
        advice = _ADVICE.get(status, "")
        if status == Status.STALLED and result.objective.dtype == np.float32:
            advice += ' Or use float64 input, with jax.config.update("jax_enable_x64", True).'
        warn(
            f"The fit stopped with status {status.name} at a relative gap of "
            f"{float(result.gap):.2g}, after {int(result.n_iter)} iterations. {advice}",
            ConvergenceWarning,
        )
    return result


def blank_if_refused(result: R) -> R:
    """NaN for every number of a fit whose input was refused, so that none is used by mistake."""
    refused = result.status >= Status.BAD_INPUT
    return jax.tree.map(
        lambda x: jnp.where(refused, jnp.nan, x) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        result,
    )
