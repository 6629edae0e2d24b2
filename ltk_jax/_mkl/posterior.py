"""Kernel ridge regression as a Gaussian process: its mean and covariance at new rows."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, cast_scalar, not_finite, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.units import Standard, standard_form
from ltk_jax._mkl.arguments import as_gram
from ltk_jax._ridge.system import Ridge
from ltk_jax.losses import Square
from ltk_jax.operators._psd import is_psd


@pytree
class GaussianPosterior:
    """What `posterior` returns, as an immutable pytree.

    Attributes:
        mean: That of f + b at the new rows, (m',) or (m', k). It is `fit_kernel`'s prediction.
        variance, covariance: Those of f + b, (m',) and (m', m'), which the outputs share. With
            only a diagonal as `test_gram`, the covariance is None.
        noise: s^2. A new observation of weight w has this over w as a further variance.
    """

    mean: jax.Array
    variance: jax.Array
    covariance: jax.Array | None
    noise: jax.Array


def posterior(
    gram: Any,
    y: Any,
    gamma: Any,
    cross: Any,
    test_gram: Any,
    *,
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> GaussianPosterior:
    """The distribution of f + b at new rows, if y is N(b, s^2 (K / gamma + diag(1 / w))).

    That is the model of `tuning.log_marginal_likelihood`: s is the one that suits y best, and an
    intercept b has a flat prior.

    Args:
        gram, y, gamma, sample_weight, fit_intercept: As in `fit_kernel`, with `gram` (m, m).
        cross: The kernel between the new rows and the training rows, (m', m).
        test_gram: That between the new rows, (m', m'), or only its diagonal, (m',).

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give NaN.

    >>> found = posterior([[1.0]], [2.0], 1.0, cross=[[1.0], [0.0]], test_gram=[1.0, 1.0])
    >>> [x.round(4).tolist() for x in (found.mean, found.variance, found.noise)]
    [[1.0, 0.0], [1.0, 2.0], 2.0]
    """
    gram = as_gram(gram)
    m, dtype = len(gram), gram.dtype
    cross, prior = cast(cross, "cross", dtype), cast(test_gram, "test_gram", dtype)
    if cross.ndim != 2 or cross.shape[1] != m:
        raise ValueError(f"cross must have shape (m', {m}), new rows first, not {cross.shape}.")
    if prior.shape not in ((n := len(cross),), (n, n)):
        raise ValueError(f"test_gram must have shape ({n}, {n}) or ({n},), not {prior.shape}.")
    standard, outputs = standard_form(y, m, dtype, gamma, Square(), sample_weight, fit_intercept)
    given = gram, cross, prior, standard, cast_scalar(gamma, "gamma", dtype)
    found, faults = _checked(*given, outputs=outputs)
    raise_first(faults)
    return found


@compiled("outputs")
def _checked(
    gram: Any, cross: Any, prior: Any, standard: Standard, gamma: Any, outputs: tuple[int, ...]
) -> tuple[GaussianPosterior, Faults]:
    (risk, _, units, faults), counted = standard, standard.risk.weight > 0
    given = gram, cross, prior, standard
    gram, cross = jnp.where(counted & counted.T, gram, 0), jnp.where(counted.T, cross, 0)
    basis, new = (jnp.ones((len(x), int(risk.fit_intercept)), gram.dtype) for x in (gram, cross))
    ridge = Ridge.of(gram, risk.weight, standard.gamma, basis)
    mean = units.intercept(cross @ ridge.coef(risk.y) + new @ ridge.basis_coef(risk.y))
    noise = ridge.noise(risk.y) * units.y**2
    spread = noise * ridge.covariance(cross, prior, new)
    variance = jnp.maximum(spread if prior.ndim == 1 else jnp.diagonal(spread), 0)
    covariance = None if prior.ndim == 1 else (spread + spread.T) / 2
    found = GaussianPosterior(
        mean.reshape(-1, *outputs), variance, covariance, noise * gamma / ridge.gamma
    )
    faults = faults | {
        "gram, cross and test_gram must hold no NaN or infinity. Look for missing values.": (
            not_finite(given[0]) | not_finite(given[1]) | not_finite(prior)
        ),
        "gram must be symmetric and positive semidefinite.": ~is_psd(gram),
        "Precision ran out: raise gamma, or use float64.": not_finite(mean),
    }
    return nan_if(any_fault(faults), found, given), faults
