"""The certificate of every fit: the lower bound with its rounding, the gap, and the status."""

import enum
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.inputs import Faults, any_fault
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.smooth import SmoothRisk


class Status(enum.IntEnum):
    """Why a fit stopped. `Status(int(result.status))` gives the name."""

    CONVERGED = 0
    MAX_ITER = 1
    MAX_KERNELS = 2
    STALLED = 3
    BAD_INPUT = 4
    NOT_PSD = 5
    INFEASIBLE = 6
    SEPARATED = 7


def lower_bound(risk: Risk, dual: jax.Array, support: Any) -> jax.Array:
    """-Q*(-a) - `support`, less an allowance for rounding, for a `feasible` dual variable a.

    `support` is the kernel set's answer: at least its largest a'Ka / (4 gamma), net of any price.
    """
    if isinstance(risk, SmoothRisk):
        return risk.dual_value(dual) - support
    t = risk.split(dual)
    linear, conjugate = t * risk.pieces.gain, risk.loss.conjugate(risk.y, t)
    rounding = 4 * jnp.finfo(dual.dtype).eps * (jnp.abs(linear) + jnp.abs(conjugate))
    bound = jnp.sum(risk.weight * (linear - conjugate - rounding)) - support
    if risk.basis is None:
        return bound
    return jnp.where(risk.is_balanced(dual), bound, jnp.minimum(bound, 0))  # No loss is negative.


def relative_gap(objective: jax.Array, bound: jax.Array, null_loss: jax.Array) -> jax.Array:
    """The gap that every fit reports; `null_loss` is the loss of predicting 0."""
    floor = jnp.finfo(objective.dtype).eps * null_loss
    return divide(objective - bound, jnp.maximum(objective, floor))


def shortfall_of(n_iter: jax.Array, max_iter: Any) -> jax.Array:
    """The status of a fit that ended above its tolerance."""
    return jnp.where(n_iter >= max_iter, Status.MAX_ITER, Status.STALLED)


def refusal_of(bad: Faults, empty: Faults | None = None, not_psd: Faults | None = None) -> Any:
    """The status that overrules the gap, or CONVERGED if there is none."""
    refusal: Any = Status.CONVERGED
    for status, faults in (
        (Status.NOT_PSD, not_psd),
        (Status.INFEASIBLE, empty),
        (Status.BAD_INPUT, bad),
    ):
        refusal = jnp.where(any_fault(faults), status, refusal) if faults else refusal
    return refusal


def verdict(
    gap: jax.Array,
    tol: jax.Array,
    shortfall: Any,
    refusal: Any,
    certified: Any = True,
    separated: jax.Array | None = None,
) -> dict[str, Any]:
    """The fields `gap`, `status`, `converged` and `certified`.

    `shortfall` is the status to give if the gap is above `tol`; `refusal` is a status that
    overrules both, or CONVERGED if the input was accepted.
    """
    refused = jnp.asarray(refusal != Status.CONVERGED)
    status = jnp.where(gap <= tol, Status.CONVERGED, shortfall)
    status = status if separated is None else jnp.where(separated, Status.SEPARATED, status)
    status = jnp.where(refused, refusal, status)
    return {
        "gap": jnp.where(refused, jnp.nan, gap),
        "status": status.astype(jnp.int32),
        "converged": status == Status.CONVERGED,
        "certified": certified & ~refused & jnp.isfinite(gap),
    }


def image_rounding(coef: jax.Array, diagonal: jax.Array) -> jax.Array:
    """An allowance for the rounding in each entry of K c, in the manner of `form_rounding`."""
    return 2 * jnp.finfo(coef.dtype).eps * root(diagonal)[:, None] * root(diagonal @ coef**2)


def form_rounding(coef: jax.Array, diagonals: jax.Array) -> jax.Array:
    """An allowance for the rounding in c'K c, for each kernel whose diagonal is given.

    With v = |c| sqrt(diag K), the terms of the form are at most v_i v_l. Their errors would come
    to eps ||v||_2^2 if independent and eps ||v||_1^2 if aligned; this is twice the geometric mean.
    """
    first, second = root(diagonals) @ jnp.abs(coef), root(diagonals @ coef**2)
    return 2 * jnp.finfo(coef.dtype).eps * jnp.sum(first * second, axis=-1)


def factored_rounding(coef: jax.Array, diagonals: jax.Array, forms: jax.Array) -> jax.Array:
    """`form_rounding` for `forms` that were computed as c'(F'(F c)), which cancel only once.

    Each product errs by at most about eps ||v||_1, and that error meets only F c.
    """
    error = 2 * jnp.finfo(coef.dtype).eps * jnp.sum(root(diagonals) @ jnp.abs(coef), axis=-1)
    return error * (root(forms) + error)
