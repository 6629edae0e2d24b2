"""The arguments that every fit shares: the penalty's strength, and when to stop."""

import operator
from typing import Any

import jax
import numpy as np

from ltk_jax._base.compiling import on_host_if_known
from ltk_jax._base.inputs import Faults, cast, cast_scalar, is_traced


def gamma_faults(gamma: jax.Array) -> Faults:
    message = (
        "gamma must be positive and finite. For almost no penalty, use a small one, like 1e-8."
    )
    return Faults({message: ~((gamma > 0) & (gamma < np.inf))})


def stopping_rule(tol: Any, max_iter: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """`tol`, with its default for the dtype, and `max_iter`, as arrays."""
    if tol is None:
        tol = 1e-6 if dtype == np.float64 else 1e-3
    if not is_traced(max_iter):
        try:
            max_iter = min(operator.index(max_iter), np.iinfo(np.int32).max)
        except TypeError:
            raise ValueError(f"max_iter must be an integer, not {max_iter!r}.") from None
    return cast_scalar(tol, "tol", dtype), cast_scalar(max_iter, "max_iter", np.int32)


@on_host_if_known()
def stopping_faults(tol: jax.Array, max_iter: jax.Array) -> Faults:
    return Faults(
        {
            "tol must be zero or more. Leave it as None for the default.": ~(tol >= 0),
            "max_iter must be zero or more.": max_iter < 0,
        }
    )


def as_dual_coef(c: Any, n_rows: int, outputs: tuple[int, ...], dtype: Any) -> jax.Array:
    """The argument c of a lower bound, as (m, k)."""
    c, shape = cast(c, "c", dtype), (n_rows, *outputs)
    if c.shape != shape:
        raise ValueError(f"c must have the shape of y, {shape}, but has {c.shape}.")
    return c.reshape(n_rows, -1)
