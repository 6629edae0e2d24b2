"""Whether a stack holds kernels: the full check, and the cheap one that every fit makes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_float
from ltk_jax._numerics import linalg

# A fit factors as many leading rows of every kernel as this many multiplications pay for, which is
# all of a small stack, and at least so many that it costs less than a pass over a large one.
_SAMPLE_COST, _LEAST_SAMPLE = 2**22, 16

ASYMMETRIC = (
    "holds a matrix that is not symmetric. If it holds features, make kernels from them with "
    "ltk_jax.kernels; if kernels lie on the last axis, use np.moveaxis(grams, -1, 0); otherwise "
    "use (K + K.T) / 2."
)
INDEFINITE = (
    "holds a matrix that is not positive semidefinite. Find it with ltk_jax.is_psd, then drop it "
    "or clip its negative eigenvalues to zero."
)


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
        return jnp.all(jnp.isfinite(gram)) & ~is_asymmetric(gram) & ~_is_indefinite(gram)

    return passes(grams) if grams.ndim == 2 else lax.map(passes, grams)


def psd_tolerance(dtype: Any) -> float:
    """How far below zero an eigenvalue may be, as a share of the trace.

    It is wide enough for a kernel that was computed in float32 and then widened.
    """
    return max(1e-7, 100 * float(jnp.finfo(dtype).eps))


def is_asymmetric(grams: jax.Array) -> jax.Array:
    """For one matrix, or any of a stack. A kernel's largest entry is on its diagonal."""
    largest = jnp.max(jnp.abs(jnp.diagonal(grams, axis1=-2, axis2=-1)), axis=-1)
    apart = jnp.max(jnp.abs(grams - grams.mT), axis=(-2, -1))
    return jnp.any(apart > 10 * psd_tolerance(grams.dtype) * largest)


def _is_indefinite(grams: jax.Array, traces: jax.Array | None = None) -> jax.Array:
    """Whether a symmetric matrix, or any of a stack, has an eigenvalue below the tolerance."""
    traces = jnp.sum(jnp.diagonal(grams, 0, -2, -1), axis=-1) if traces is None else traces
    shift = psd_tolerance(grams.dtype) * jnp.eye(grams.shape[-1], dtype=grams.dtype)
    # With a zero trace, only a matrix of zeros stays finite.
    scaled = jnp.where(grams == 0, 0, grams / jnp.abs(traces)[..., None, None])
    return ~jnp.all(linalg.cholesky((scaled + shift).mT)[..., -1, -1] < jnp.inf)


def stack_faults(
    name: str,
    grams: jax.Array,
    diagonals: jax.Array,
    learned: jax.Array,
    counted: jax.Array,
    revealed: Any,
) -> Faults:
    """What the `learned` combination and a sample of each kernel show is wrong in `counted` rows.

    `revealed` says that the solve met a negative quadratic form.
    """
    (n, m, _), pairs = grams.shape, counted[:, None] & counted
    learned, traces = jnp.where(pairs, learned, 0), jnp.sum(diagonals, axis=1, where=counted)
    hollow = jnp.any((traces == 0)[:, None] & pairs[0] & (grams[:, 0] != 0))
    asymmetric, indefinite = is_asymmetric(learned), revealed | _is_indefinite(learned)
    if n > 1:
        cost = _SAMPLE_COST * (jax.device_count() == 1)  # Factoring gathers a sharded sample.
        rows = slice(max(_LEAST_SAMPLE, int((cost / n) ** (1 / 3))))
        corners = jnp.where(pairs[rows, rows], grams[:, rows, rows], 0)
        asymmetric |= is_asymmetric(corners)
        indefinite |= _is_indefinite(corners, traces)
    if n > 1 and rows.stop < m:
        indefinite |= jnp.any(counted & (diagonals < -psd_tolerance(grams.dtype) * traces[:, None]))
    return Faults(
        {
            f"{name} holds a matrix with a zero diagonal, so it looks like distances rather than a "
            "kernel. Turn squared distances D into a kernel with exp(-omega * D).": hollow,
            f"{name} {ASYMMETRIC}": asymmetric,
            f"{name} {INDEFINITE}": indefinite,
        }
    )
