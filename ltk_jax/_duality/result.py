"""What every fit returns, and how it reports a failure."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_shifted, is_traced, not_finite, raise_first, warn
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.bound import Status
from ltk_jax._duality.covariates import BAD_COVARIATES, as_table


class ConvergenceWarning(UserWarning):
    """A fit stopped before its gap reached `tol`."""


@pytree
class Result:
    """The fields that every fit returns, as an immutable pytree.

    Attributes:
        coef: The model's coefficients; each fit says what they multiply.
        intercept: Zero unless `fit_intercept` was set.
        covariate_coef: a, (q,) or (q, k), if the fit had `covariates`; otherwise None.
        objective: The primal value of these very arrays.
        dual_coef: A feasible dual point c, shaped like y.
        lower_bound: The bound on the optimum that `dual_coef` proves, less a rounding allowance.
        gap: (objective - lower_bound) / max(objective, floor), where the floor is machine
            epsilon times the loss of predicting 0, once y has been centred for an intercept.
            Under `Cox` and `Smooth`, the loss's least value is first taken from the objective.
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
    covariate_coef: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    # A point among the covariates, and Z a + b there. Far from 0, those two would cancel.
    _covariate_centre: tuple[jax.Array, jax.Array] | None = dataclasses.field(
        default=None, kw_only=True, repr=False
    )
    # Whether the fields keep their meaning from one gamma to the next, and so can be predicted.
    _follows_gamma = True

    @property
    def _level(self) -> jax.Array:
        """Z a + b at the covariates' centre; without any, b."""
        return self.intercept if self._covariate_centre is None else self._covariate_centre[1]

    def _with_covariates(self, values: jax.Array, covariates: Any) -> jax.Array:
        """Predictions at the new rows' covariates, from their `values` at the centre."""
        if self._covariate_centre is None:
            if covariates is not None and np.size(covariates):
                raise ValueError("This fit had no covariates, so predict takes none.")
            return values
        origin, n_rows = self._covariate_centre[0], len(values)
        if covariates is None:
            raise ValueError(
                f"This fit had {len(origin)} covariate(s), so predict needs covariates= for the "
                f"new rows, of shape ({n_rows}, {len(origin)})."
            )
        table = as_table(covariates, n_rows, len(origin))
        table = as_shifted(table, "covariates", origin.dtype, origin)[0]
        values, broken = _linear(table, self.covariate_coef, values)
        raise_first(Faults({BAD_COVARIATES: broken}))
        return values


@compiled()
def _linear(Z: jax.Array, coef: Any, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    return Z @ coef + values, not_finite(Z)


R = TypeVar("R", bound=Result)

SEPARATED = (
    "The covariates alone separate the classes, or order the events, so nothing is left to learn "
    "and their coefficients have no best size. Drop the one that gives y away, or penalise it."
)
_ADVICE = {
    Status.SEPARATED: SEPARATED,
    Status.MAX_ITER: "Raise max_iter, or pass this result as init to go on.",
    Status.MAX_KERNELS: "Raise max_kernels.",
    Status.STALLED: "Precision ran out: raise tol or gamma, or rescale the kernels or columns.",
}


def lacks_digits(result: Result) -> bool:
    """Whether an eager float32 fit stalled at a gap that compensated products may lower."""
    if result.gap.dtype != np.float32 or int(result.status) != Status.STALLED:
        return False
    return float(result.gap) > 100 * float(np.finfo(np.float32).eps)


def better(earlier: R, later: R) -> R:
    """Of an eager fit's two results. The later one's `n_iter` counts both."""
    if later.converged or np.isnan(gap := float(earlier.gap)) or float(later.gap) <= gap:
        return later
    status = earlier.status if earlier.converged else later.status
    return dataclasses.replace(earlier, n_iter=later.n_iter, status=status)


def require_one_fit(result: Result) -> None:
    if np.ndim(result.n_iter):
        raise ValueError("This result is a batch of fits. Use it inside jax.vmap.")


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
    refused = (result.status >= Status.BAD_INPUT) & (result.status != Status.SEPARATED)
    return nan_if(refused, result, inputs)
