"""The lower bound on a continuous fit's optimum that any c proves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, not_finite, raise_first
from ltk_jax._continuous import checks
from ltk_jax._continuous.arguments import ContinuousArguments, continuous_arguments
from ltk_jax._continuous.problem import make_domain
from ltk_jax._continuous.single import BAD_COEF, normalised, whole_family
from ltk_jax._duality.arguments import as_dual_coef
from ltk_jax._duality.bound import lower_bound
from ltk_jax.kernels._families import KernelFamily
from ltk_jax.losses import Loss, Square


def continuous_lower_bound(
    family: KernelFamily,
    X: Any,
    y: Any,
    gamma: Any,
    c: Any,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_continuous` with the same arguments.

    Args:
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        family, X, y, gamma, loss, sample_weight, fit_intercept, covariates: As in `fit_continuous`.

    Returns:
        A scalar, which is -inf for a family on which `search_kernel` has no `upper_bound`.
        Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> family = ltk.kernels.GaussianFamily(0, 9)
    >>> round(float(ltk.dual.continuous_lower_bound(family, [[0], [1]], [3, 3], 1.0, [1, 1])), 6)
    6.0
    """
    given = continuous_arguments(
        family, X, y, gamma, loss, sample_weight, fit_intercept, covariates
    )
    bound, faults = _checked_bound(
        given, as_dual_coef(c, len(given.X), given.outputs, given.X.dtype)
    )
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(given: ContinuousArguments, c: jax.Array) -> tuple[jax.Array, Faults]:
    (risk, gamma, units, faults), X = given.standard, given.rows()
    moving = make_domain(given.family, X)
    coef = risk.feasible(2 * gamma * c / units.coef) / (2 * gamma)
    family, X, domain, fixed = lax.stop_gradient((given.family, X, moving, coef))
    faults = checks.family_faults(family, X, domain) | faults | {BAD_COEF: not_finite(c)}
    fixed, unit = normalised(fixed)
    bound = jnp.full_like(gamma, -jnp.inf)
    if (whole := whole_family(domain, fixed, X.shape[1])) is not None:
        peaks, ceiling = whole
        faults[checks.NOT_FINITE] = jnp.any(jnp.isnan(peaks.values))
        value = moving.form(peaks.positions[jnp.argmax(peaks.values)], coef)
        top = ceiling * unit**2 + (value - lax.stop_gradient(value))
        bound = lower_bound(risk, 2 * gamma * coef, gamma * top)
    return nan_if(any_fault(faults), units.objective(bound), (given, c)), faults
