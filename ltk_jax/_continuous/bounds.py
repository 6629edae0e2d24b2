"""The lower bound on a continuous fit's optimum that any c proves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, cast_scalar, not_finite, raise_first
from ltk_jax._continuous import checks
from ltk_jax._continuous.domain import make_domain
from ltk_jax._continuous.rounds import dual_bound
from ltk_jax._continuous.single import BAD_COEF, normalised, whole_family
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax.kernels._families import KernelFamily, cast_family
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
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_continuous` with the same arguments.

    Args:
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        family, X, y, gamma, loss, sample_weight, fit_intercept: As in `fit_continuous`.

    Returns:
        A scalar, which is -inf for a family on which `search_kernel` has no `upper_bound`.
        Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> family = ltk.kernels.GaussianFamily(0, 9)
    >>> round(float(ltk.dual.continuous_lower_bound(family, [[0], [1]], [3, 3], 1.0, [1, 1])), 6)
    6.0
    """
    family, X = cast_family(family, X)
    risk, outputs = make_risk(y, len(X), X.dtype, loss, sample_weight, fit_intercept)
    c, shape = cast(c, "c", X.dtype), (len(X), *outputs)
    if c.shape != shape:
        raise ValueError(f"c must have the shape of y, {shape}, but has {c.shape}.")
    gamma = cast_scalar(gamma, "gamma", X.dtype)
    bound, faults = _checked_bound(family, X, risk, gamma, c.reshape(risk.y.shape))
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(
    family: KernelFamily, X: jax.Array, risk: Risk, gamma: jax.Array, c: jax.Array
) -> tuple[jax.Array, Faults]:
    moving, coef = make_domain(family, X), risk.feasible(2 * gamma * c) / (2 * gamma)
    family, X, domain, fixed = lax.stop_gradient((family, X, moving, coef))
    faults = checks.family_faults(family, X, domain) | risk.faults()
    faults |= gamma_faults(gamma) | Faults({BAD_COEF: not_finite(c)})
    fixed, unit = normalised(fixed)
    bound = jnp.full_like(gamma, -jnp.inf)
    if (whole := whole_family(domain, fixed, X.shape[1])) is not None:
        peaks, ceiling = whole
        faults[checks.NOT_FINITE] = jnp.any(jnp.isnan(peaks.values))
        value = moving.form(peaks.positions[jnp.argmax(peaks.values)], coef)
        top = ceiling * unit**2 + (value - lax.stop_gradient(value))
        bound = dual_bound(risk, gamma, coef, top)
    return jnp.where(any_fault(faults), jnp.nan, bound), faults
