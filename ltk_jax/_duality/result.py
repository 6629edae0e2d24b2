"""What every fit returns, and how it reports a failure."""

from typing import Any, TypeVar

import jax
import numpy as np

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.inputs import Faults, is_traced, raise_first, warn
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.bound import Status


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
            epsilon times the loss of predicting 0, once y has been centred for an intercept.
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


def blank_if_refused(result: R, inputs: Any) -> R:
    """NaN for every number of a refused fit, and every derivative in its `inputs`."""
    return nan_if(result.status >= Status.BAD_INPUT, result, inputs)
