"""Leave-one-out predictions of kernel ridge regression, with no refitting."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, is_traced, not_finite, raise_first
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax._mkl.arguments import as_single_kernel
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.holdout import read_groups
from ltk_jax.losses import Square
from ltk_jax.operators._psd import is_psd


def leave_one_out(
    gram: Any,
    y: Any,
    gamma: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """Each row's prediction by `fit_kernel`, with the square loss, on all the other rows.

    It takes one factorisation for each gamma, and can be compiled, batched and differentiated.

    Args:
        gram: The kernel, (m, m). A fitted estimator gives its own as `learned_kernel(X)`.
        gamma: One strength, or a list of g.
        y, sample_weight, fit_intercept: As in `fit_kernel`.
        groups: A label for each row. A row is then predicted without any of its group.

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
    groups = groups if is_traced(groups) else read_groups(groups, len(gram))
    predictions, faults = _checked(gram, risk, gamma.reshape(-1), groups)
    raise_first(faults)
    return predictions.reshape(*gamma.shape, len(gram), *outputs)


def _predictions(gram: jax.Array, risk: Risk, gamma: jax.Array, groups: Any) -> jax.Array:
    """A row of no weight is already left out, and takes its fitted value."""
    basis = jnp.ones((len(gram), int(risk.fit_intercept)), gram.dtype)
    ridge = Ridge.of(gram, risk.weight, gamma, basis)
    fitted = gram @ ridge.coef(risk.y) + basis @ ridge.basis_coef(risk.y)
    left_out = risk.y - ridge.held_out(ridge.residuals(risk.y), groups)[0]
    return jnp.where(risk.weight > 0, left_out, fitted)


@compiled()
def _checked(gram: jax.Array, risk: Risk, gammas: jax.Array, groups: Any) -> tuple[Any, Faults]:
    predictions = jax.lax.map(lambda gamma: _predictions(gram, risk, gamma, groups), gammas)
    labels, counted = jnp.arange(len(gram)) if groups is None else groups, risk.weight[:, 0] > 0
    faults = risk.faults() | Faults(
        {
            **{message: jnp.any(applies) for message, applies in gamma_faults(gammas).items()},
            "gram contains NaN or infinity. Look for missing values.": not_finite(gram),
            "gram must be symmetric and positive semidefinite.": ~is_psd(gram),
            "With an intercept, at least two rows, of two groups, need a positive weight.": (
                risk.fit_intercept & ~jnp.any(counted & (labels != labels[jnp.argmax(counted)]))
            ),
            "Precision ran out: raise gamma, or use float64.": not_finite(predictions),
        }
    )
    return nan_if(any_fault(faults), predictions, (gram, risk, gammas)), faults
