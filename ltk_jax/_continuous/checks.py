"""What can be wrong with a family on given rows, and with the options of a search."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.inputs import Faults, is_traced, not_finite, warn
from ltk_jax._continuous.problem import Domain
from ltk_jax.kernels._families import BoxFamily, KernelFamily, RateFamily
from ltk_jax.kernels._rows import row_faults

MOST_COUNT = 100_000  # of iterations or of starts, for each of which a program has room
NOT_FINITE = (
    "The family's kernel is NaN or infinite for some omega and pair of rows. Check fn(omega, x, t) "
    "at the bounds and at x = t, or narrow the bounds."
)
NOT_PSD = (
    "The family holds a kernel that is not symmetric and positive semidefinite. Check "
    "fn(omega, x, t) with ltk_jax.is_psd on its Gram matrices, or narrow the bounds."
)


def as_key(key: Any) -> Any:
    """The data of a random key, so that old and new keys share one program."""
    if key is None:
        return np.zeros(2, np.uint32)
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.ndim != 1 or len(key) < 2:
        raise ValueError(
            "key must be None or one random key, such as jax.random.key(0). "
            "For several, use jax.vmap."
        )
    return key[-2:]


def family_faults(family: KernelFamily, X: jax.Array, domain: Domain) -> Faults:
    faults = row_faults(X, "X") | family._faults()
    if isinstance(family, BoxFamily):
        corners = jnp.asarray([[0.5], [0], [1]], X.dtype) * jnp.ones_like(family.lower)
        form = jax.value_and_grad(lambda at: jnp.sum(domain.gram(at)))
        values, slopes = jax.lax.map(form, corners)
        faults[NOT_FINITE] = not_finite(values)
        message = (
            "The derivative of fn(omega, x, t) in omega is NaN or infinite, and the search needs "
            "it. A root or a norm does that at x = t: keep omega outside it."
        )
        faults[message] = not_finite(jnp.where(domain.chart.movable, slopes[0], 0))
    return faults


def range_warnings(family: KernelFamily, domain: Domain) -> Faults:
    """Rates so high or so low that the family has nothing to choose between."""
    if not isinstance(family, RateFamily):
        return Faults()
    widest, narrowest = domain.grams(family.lower), domain.grams(family.upper)
    name, distinct = type(family).__name__, narrowest < 1 - 100 * jnp.finfo(widest.dtype).eps
    cure = (
        f"on X. The bounds are rates, not widths: use {name}.from_widths to convert widths, or "
        f"{name}.from_data to choose bounds."
    )
    constant = (jnp.min(narrowest) > 0.99) & (len(widest) > 1)
    identity = jnp.any(distinct) & (jnp.sum(widest * distinct) < 0.01 * len(widest))
    return Faults(
        {
            f"Every kernel in the range is nearly constant {cure}": constant,
            f"Every kernel in the range is nearly the identity {cure}": identity & ~constant,
        }
    )


def warn_of(warnings: Faults) -> None:
    """Give the warnings that apply, unless their flags are being traced."""
    if not is_traced(warnings):
        for message, applies in warnings.items():
            if applies:
                warn(message)
