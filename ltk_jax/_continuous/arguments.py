"""From the arguments of a continuous fit to the problem that they describe."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.inputs import as_shifted, screened
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.units import Standard, central_entry, standard_form, without_fill
from ltk_jax.kernels._families import KernelFamily, RateFamily, cast_family
from ltk_jax.kernels._rows import column_names, is_narrowed
from ltk_jax.losses import Loss


def shifted_rows(
    family: KernelFamily, rows: jax.Array, X: Any, counted: Any = True
) -> tuple[jax.Array, jax.Array | None]:
    """The `rows` of X; less an origin, and with it, if narrowing has lost their distances."""
    if isinstance(family, RateFamily) and is_narrowed(X, rows.dtype):
        return as_shifted(X, "X", rows.dtype, counted=counted)
    return rows, None


@pytree
class ContinuousArguments:
    """A call's arguments, with y in standard units. Any `origin` has been taken from X."""

    family: KernelFamily
    X: jax.Array
    origin: jax.Array | None
    standard: Standard
    outputs: tuple[int, ...] = static()
    columns: tuple[str, ...] | None = static()

    def rows(self) -> jax.Array:
        """X, with a central entry in place of each fill value. NaN and infinity stay."""
        weight = self.standard.risk.weight
        centre = central_entry(self.X, weight)
        offsets = self.X - centre
        is_fill = (without_fill(offsets, weight) != offsets) & jnp.isfinite(self.X)
        return jnp.where(is_fill, centre, self.X)


def continuous_arguments(
    family: Any,
    X: Any,
    y: Any,
    gamma: Any,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
    covariates: Any,
) -> ContinuousArguments:
    family, rows = cast_family(family, X)
    standard, outputs = standard_form(
        y, len(rows), rows.dtype, gamma, loss, sample_weight, fit_intercept, covariates=covariates
    )
    rows, origin = shifted_rows(family, rows, X, standard.risk.weight > 0)
    standard = standard._replace(faults=screened(standard.faults))
    return ContinuousArguments(family, rows, origin, standard, outputs, column_names(X))
