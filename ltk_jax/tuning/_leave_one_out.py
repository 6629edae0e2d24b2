"""Leave-one-out predictions of kernel ridge regression, with no refitting."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax._mkl.arguments import as_single_kernel
from ltk_jax._numerics import linalg
from ltk_jax.losses import Square
from ltk_jax.operators._psd import is_psd


def leave_one_out(
    gram: Any, y: Any, gamma: Any, *, sample_weight: Any = None, fit_intercept: bool = False
) -> jax.Array:
    """Each row's prediction by `fit_kernel`, with the square loss, on all the other rows.

    It takes one factorisation for each gamma, and can be compiled, batched and differentiated.

    Args:
        gram: The kernel, (m, m). A fitted estimator gives its own as `learned_kernel(X)`.
        gamma: One strength, or a list of g.
        y, sample_weight, fit_intercept: As in `fit_kernel`.

    Returns:
        An array shaped like y, with a first axis of length g if gamma is a list. Under a trace,
        bad values give NaN.

    >>> leave_one_out([[1, 1], [1, 1]], [2, 4], gamma=1.0).round(6).tolist()
    [2.0, 1.0]
    """
    kernel: Any = as_single_kernel(gram)
    gram = kernel.grams[0]
    risk, outputs = make_risk(y, len(gram), gram.dtype, Square(), sample_weight, fit_intercept)
    gamma = cast(gamma, "gamma", gram.dtype)
    if gamma.ndim > 1 or not gamma.size:
        raise ValueError(f"gamma must be one number or a flat list, not shape {gamma.shape}.")
    predictions, faults = _checked(gram, risk, gamma.reshape(-1))
    raise_first(faults)
    return predictions.reshape(*gamma.shape, len(gram), *outputs)


def _predictions(gram: jax.Array, risk: Risk, gamma: jax.Array) -> jax.Array:
    """With z = H y the fitted values, a row's own y drops out of (z - H_ii y_i) / (1 - H_ii).

    With S the roots of the weights and P = (S K S / gamma + I)^-1, less its part along S 1 if there
    is an intercept, the residuals are S^-1 P S y and 1 - H_ii is P_ii. Neither cancels at a small
    gamma. A row of no weight is already left out, and takes its fitted value.
    """
    counted, identity = risk.weight > 0, jnp.eye(len(gram), dtype=gram.dtype)
    safe = jnp.sqrt(jnp.where(counted, risk.weight, 1))
    scale = counted * safe
    lower = linalg.cholesky(scale * gram * scale.T / gamma + identity)
    inverse, intercept = linalg.solve_triangular(lower, identity), jnp.zeros_like(risk.y[0])
    if risk.fit_intercept:
        ones = inverse @ scale
        along = ones.T @ inverse / jnp.sum(ones**2)
        inverse, intercept = inverse - ones @ along, along @ (scale * risk.y)
    scaled = inverse.T @ (inverse @ (scale * risk.y))
    left_out = risk.y - scaled / (safe * jnp.sum(inverse**2, axis=0)[:, None])
    return jnp.where(counted, left_out, gram @ (scale * scaled) / gamma + intercept)


@compiled()
def _checked(gram: jax.Array, risk: Risk, gammas: jax.Array) -> tuple[jax.Array, Faults]:
    predictions = jax.lax.map(lambda gamma: _predictions(gram, risk, gamma), gammas)
    faults = risk.faults() | Faults(
        {
            **{message: jnp.any(applies) for message, applies in gamma_faults(gammas).items()},
            "gram contains NaN or infinity. Look for missing values.": not_finite(gram),
            "gram must be symmetric and positive semidefinite.": ~is_psd(gram),
            "With an intercept, at least two rows need a positive weight.": (
                jnp.sum(risk.weight > 0) < 2 * risk.fit_intercept
            ),
            "Precision ran out: raise gamma, or use float64.": not_finite(predictions),
        }
    )
    return nan_if(any_fault(faults), predictions, (gram, risk, gammas)), faults
