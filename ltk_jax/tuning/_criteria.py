"""Two criteria for a kernel and a gamma that need no refitting, under the square loss."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, is_traced, not_finite, raise_first
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax._duality.units import Standard, standard_form
from ltk_jax._mkl.arguments import as_gram
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.holdout import read_groups
from ltk_jax.losses import Square
from ltk_jax.operators._psd import is_psd


def _gram_faults(gram: jax.Array, counted: jax.Array, answer: jax.Array) -> dict[str, Any]:
    """`counted`, (m, 1), marks the rows of some weight."""
    return {
        "gram contains NaN or infinity. Look for missing values.": not_finite(gram),
        "gram must be symmetric and positive semidefinite.": ~is_psd(gram * counted * counted.T),
        "Precision ran out: raise gamma, or use float64.": not_finite(answer),
    }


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
    gram = as_gram(gram)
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
    faults = risk.faults() | {x: jnp.any(applies) for x, applies in gamma_faults(gammas).items()}
    message = "With an intercept, at least two rows, of two groups, need a positive weight."
    others = counted & (labels != labels[jnp.argmax(counted)])
    faults[message] = risk.fit_intercept & ~jnp.any(others)
    faults |= _gram_faults(gram, counted[:, None], predictions)
    return nan_if(any_fault(faults), predictions, (gram, risk, gammas)), faults


def log_marginal_likelihood(
    gram: Any, y: Any, gamma: Any, *, sample_weight: Any = None, fit_intercept: bool = False
) -> jax.Array:
    """The log density of y under N(b, s^2 (K / gamma + diag(1 / w))), at the s that suits it best.

    Up to a constant that is -(m log E(K) + log det(K + gamma I)) / 2 + m log(gamma) / 2. The
    determinant charges a kernel for its freedom, so unlike E this can compare kernels and gammas.
    Outputs share s, and an intercept b has a flat prior.

    Args:
        gram: K, (m, m).
        y, gamma, sample_weight, fit_intercept: As in `fit_kernel`.

    Returns:
        One number. Under a trace, bad values give NaN.

    >>> alike, apart = [[1, 1], [1, 1]], [[1, 0], [0, 1]]
    >>> [round(float(log_marginal_likelihood(K, [2, 2], 1.0)), 2) for K in (alike, apart)]
    [-3.67, -4.22]
    """
    gram = as_gram(gram)
    given = y, len(gram), gram.dtype, gamma, Square(), sample_weight, fit_intercept
    value, faults = _checked_evidence(gram, standard_form(*given)[0])
    raise_first(faults)
    return value


@compiled()
def _checked_evidence(gram: jax.Array, standard: Standard) -> tuple[jax.Array, Faults]:
    (risk, gamma, units, faults), counted = standard, standard.risk.weight > 0
    kept = jnp.where(counted & counted.T, gram, 0)
    basis = jnp.ones((len(gram), int(risk.fit_intercept)), gram.dtype)
    value = Ridge.of(kept, risk.weight, gamma, basis).log_evidence(risk.y)
    value -= (jnp.sum(counted) - risk.fit_intercept) * risk.y.shape[1] * jnp.log(units.y)
    faults = faults | _gram_faults(gram, counted, value)
    return nan_if(any_fault(faults), value, (gram, standard)), faults
