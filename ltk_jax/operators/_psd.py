"""Whether a stack holds kernels: the full check, and the cheap one that every fit makes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_float
from ltk_jax._numerics import linalg

# A fit factors this many leading rows of every kernel, which costs less than a pass over them all.
_SAMPLED_ROWS = 16


def is_psd(grams: Any) -> jax.Array:
    """Whether each matrix is finite, symmetric and positive semidefinite, up to rounding.

    An eigenvalue may fall below zero by 1e-7 of the trace (1.2e-5 in float32). The check factors
    every matrix, which usually costs more than a fit.

    Args:
        grams: A stack (n, m, m), or one matrix (m, m).

    Returns:
        Booleans, (n,) or ().

    >>> import ltk_jax as ltk
    >>> ltk.is_psd([[[2, 1], [1, 2]], [[1, 2], [2, 1]]]).tolist()
    [True, False]
    """
    grams = as_float(grams, "grams")
    if grams.ndim not in (2, 3) or grams.shape[-1] != grams.shape[-2] or grams.size == 0:
        raise ValueError(f"grams must have shape (n, m, m) or (m, m), but has {grams.shape}.")
    return _is_psd(grams)


@compiled()
def _is_psd(grams: jax.Array) -> jax.Array:
    def passes(gram: jax.Array) -> jax.Array:
        return jnp.all(jnp.isfinite(gram)) & ~_asymmetric(gram) & ~is_indefinite(gram)

    return passes(grams) if grams.ndim == 2 else lax.map(passes, grams)


def _asymmetric(gram: jax.Array) -> jax.Array:
    allowed = 10 * psd_tolerance(gram.dtype) * jnp.max(jnp.abs(gram))
    return jnp.any(jnp.abs(gram - gram.T) > allowed)


def _any_indefinite(corners: jax.Array, traces: jax.Array) -> jax.Array:
    """By elimination in all at once. A batched LAPACK call could meet the solve's: see `after`."""
    size, tolerance = corners.shape[1], psd_tolerance(corners.dtype)
    identity = jnp.eye(size, dtype=corners.dtype)
    shifted = divide(corners, jnp.abs(traces)[:, None, None]) + tolerance * identity

    def eliminate(left: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        column, pivot = left[:, row], left[:, row, row]
        return left - column[:, :, None] * (column / pivot[:, None])[:, None, :], pivot

    return jnp.any(lax.scan(eliminate, shifted, jnp.arange(size))[1] <= 0)


def stack_faults(name: str, grams: jax.Array, first: jax.Array, revealed: jax.Array) -> Faults:
    """What a sample of each kernel, and the `first` combination of a solve, show is wrong.

    `revealed` says that the solve met a negative quadratic form, or ended on an indefinite kernel.
    """
    diagonals = jnp.diagonal(grams, axis1=1, axis2=2)
    traces, corners = jnp.sum(diagonals, axis=1), grams[:, :_SAMPLED_ROWS, :_SAMPLED_ROWS]
    hollow = (traces == 0) & jnp.any(grams[:, 0] != 0, axis=1)
    asymmetric = jnp.any(jax.vmap(_asymmetric)(corners)) | _asymmetric(first)
    indefinite = (
        revealed
        | jnp.any(diagonals < -psd_tolerance(grams.dtype) * traces[:, None])
        | _any_indefinite(corners, traces)
    )
    return Faults(
        {
            f"{name} holds a matrix with a zero diagonal, so it looks like distances rather than a "
            "kernel. Turn squared distances D into a kernel with exp(-omega * D).": jnp.any(hollow),
            f"{name} holds a matrix that is not symmetric. If it holds features, make kernels from "
            "them with ltk_jax.kernels; if kernels lie on the last axis, use "
            "np.moveaxis(grams, -1, 0); otherwise use (K + K.T) / 2.": asymmetric,
            f"{name} holds a matrix that is not positive semidefinite. Find it with "
            "ltk_jax.is_psd, then drop it or clip its negative eigenvalues to zero.": indefinite,
        }
    )


def psd_tolerance(dtype: Any) -> float:
    """How far below zero an eigenvalue may be, as a share of the trace.

    It is wide enough for a kernel that was computed in float32 and then widened.
    """
    return max(1e-7, 100 * float(jnp.finfo(dtype).eps))


def is_indefinite(gram: jax.Array) -> jax.Array:
    """Whether a symmetric matrix has an eigenvalue below what `psd_tolerance` allows."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    shifted = gram / jnp.abs(jnp.trace(gram)) + psd_tolerance(gram.dtype) * identity
    last = linalg.cholesky(shifted.T)[-1, -1]
    return jnp.isnan(last) & jnp.any(gram != 0)
