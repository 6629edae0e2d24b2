"""Unpenalised covariates, as an orthonormal basis that takes the intercept's place in a `Risk`.

The basis has a first column of ones, or of zeros if there is no intercept, and then one for each
covariate. Those that collinearity leaves over are zero. How it is made from the covariates is a
constant to JAX, since any fixed basis gives the same problem, and so the same derivatives.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, namespace, power_of_two, shares_of
from ltk_jax._base.inputs import _as_real, as_shifted, cast, private_copy
from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg

BAD_COVARIATES = "covariates contains NaN or infinity. Drop those rows, or fill them."
# A direction counts if it is this many roundings long: of the centred, and of the given numbers.
_CENTRED_ROUNDINGS, _GIVEN_ROUNDINGS = 16, 2


class Covariates(NamedTuple):
    """Z less `origin`, (m, q) and (q,), and the relative rounding of the numbers as given."""

    values: jax.Array
    origin: Any
    rounding: Any


@pytree
class BasisChange:
    """Between the basis' coefficients and the caller's: the level at `origin`, then each slope."""

    origin: jax.Array
    to_caller: jax.Array
    to_basis: jax.Array


def as_table(covariates: Any, n_rows: int, width: int | None = None) -> Any:
    """The argument `covariates`, with its shape checked. One covariate may be a vector."""
    table = _as_real(covariates, "covariates")
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or len(table) != n_rows or width not in (None, table.shape[1]):
        raise ValueError(
            f"covariates must have shape ({n_rows}, {'q' if width is None else width}), with a row "
            f"for each row of the data, but has shape {table.shape}."
        )
    return table


def as_covariates(covariates: Any, weight: Any, dtype: Any, centred: bool) -> Covariates | None:
    """For the rows of these weights, (m, 1). None if there are none."""
    if covariates is None or not (table := as_table(covariates, len(weight))).size:
        return None
    is_exact = not jnp.issubdtype(table.dtype, jnp.floating)
    rounding = np.asarray(0 if is_exact else jnp.finfo(table.dtype).eps, dtype)
    if centred:
        values, origin = as_shifted(table, "covariates", dtype, counted=weight > 0)
        return Covariates(values, private_copy(origin), rounding)
    return Covariates(cast(table, "covariates", dtype), np.zeros(table.shape[1], dtype), rounding)


def without_level(basis: jax.Array, change: BasisChange) -> tuple[jax.Array, BasisChange]:
    """From a basis with a constant, for a loss that ignores one: the intercept is always 0."""
    others = jnp.arange(basis.shape[1]) > 0
    to_caller, to_basis = (
        others[:, None] * x * others for x in (change.to_caller, change.to_basis)
    )
    return basis * others, BasisChange(0 * change.origin, to_caller, to_basis)


def orthonormal_basis(
    given: Covariates, weight: jax.Array, fit_intercept: bool, fill_ratio: float
) -> tuple[jax.Array, BasisChange]:
    """Columns (m, 1 + q) whose weighted mean products are those of the identity, or else zero."""
    xp, (Z, origin, rounding), weight = namespace(given, weight), given, constant(weight)
    share = shares_of(weight)
    unit = power_of_two(xp.max(xp.where(weight > 0, xp.abs(Z), 0), axis=0))
    Z = xp.where(xp.abs(Z) / fill_ratio < unit, Z, 0) / unit
    mean = constant(xp.sum(share * Z, axis=0)) * fit_intercept
    noise = _GIVEN_ROUNDINGS * rounding * (xp.abs(origin) / unit + 1)
    noise = constant(noise + _CENTRED_ROUNDINGS * np.finfo(Z.dtype).eps)
    # In units of each column's rounding, a direction that is shorter than 1 is no direction.
    measured = xp.nan_to_num(xp.sqrt(share) * constant(Z - mean) / noise)
    measured = xp.pad(measured, ((0, max(0, Z.shape[1] - len(Z))), (0, 0)))
    _, lengths, axes = (linalg if xp is jnp else np.linalg).svd(measured, full_matrices=False)
    slopes = (axes.T * xp.where(lengths > 1, 1 / xp.maximum(lengths, 1), 0)) / noise[:, None]

    ones = xp.ones_like(weight) * fit_intercept
    basis = xp.concatenate([ones, (Z - mean) @ slopes], axis=1)
    level = xp.concatenate([ones[0], -mean @ slopes])
    to_caller = xp.concatenate([level[None], xp.pad(slopes / unit[:, None], ((0, 0), (1, 0)))])
    to_basis = constant((share * basis).T @ xp.concatenate([ones, Z * unit], axis=1))
    return basis, BasisChange(origin, to_caller, to_basis)
