"""What kernels are functions of: inner products and distances between two sets of rows.

Both sets are (m, d), or both are (m, 2, d), from `with_remainders`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import namespace
from ltk_jax._base.compiling import compiled, on_host_if_known
from ltk_jax._base.inputs import Faults, not_finite
from ltk_jax.kernels._rows import Views, sum_by_view

# The fewest in a pass. With fewer, XLA fuses their slice into the pass, which takes thrice as long.
_COLUMNS_AT_ONCE = 16


compiled_for_pairs: Callable[[Callable[..., Any]], Callable[..., Any]] = compiled(
    measures_pairs=True
)


class Measure(NamedTuple):
    """A number for each pair of rows that is a sum over their columns.

    Attributes:
        pairs: (X, Z) to (len(X), len(Z)); exactly symmetric when X is Z.
        diagonal: X to the diagonal of `pairs(X, X)`.
        column_means: For a distance, X (m, d) to each column's part of the mean of `pairs(X, X)`.
        rough_pairs: A quicker `pairs`, for approximations, which may lose digits on close rows.
    """

    pairs: Callable[[jax.Array, jax.Array], jax.Array]
    diagonal: Callable[[jax.Array], jax.Array]
    column_means: Callable[[jax.Array], jax.Array] | None = None
    rough_pairs: Callable[[jax.Array, jax.Array], jax.Array] | None = None


def rounded(rows: Any) -> Any:
    """(m, d), from either form."""
    return rows if rows.ndim == 2 else rows[:, 0] + rows[:, 1]


def _sum_over_columns(
    term: Callable[[jax.Array], jax.Array], X: jax.Array, Z: jax.Array
) -> jax.Array:
    """Subtract before squaring: |x|^2 + |z|^2 - 2 x'z cancels for rows that are close together."""
    shape, passes = (len(X), len(Z)), max(1, X.shape[-1] // _COLUMNS_AT_ONCE)

    def by_pass(rows: jax.Array) -> jax.Array:
        columns = jnp.pad(rows.T, [(0, -rows.shape[-1] % passes)] + [(0, 0)] * (rows.ndim - 1))
        return columns.reshape(passes, len(columns) // passes * (rows.ndim - 1), len(rows))

    def add(total: jax.Array, columns: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        differences = [
            lax.sub(lax.broadcast_in_dim(x, shape, (0,)), lax.broadcast_in_dim(z, shape, (1,)))
            for x, z in zip(*map(jnp.unstack, columns), strict=True)
        ]
        if X.ndim == 3:
            differences = list(map(lax.add, differences[::2], differences[1::2]))
        return lax.add(total, functools.reduce(lax.add, map(term, differences))), None

    # Without the checkpoint, reverse mode would keep a matrix of differences for every column.
    step = jax.checkpoint(add, prevent_cse=False)
    return lax.scan(step, jnp.zeros(shape, X.dtype), (by_pass(X), by_pass(Z)))[0]


def squared_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    return _sum_over_columns(lax.square, X, Z)


def _rough_squared_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    if X.shape[-1] <= _COLUMNS_AT_ONCE:
        return squared_distances(X, Z)
    X, Z = rounded(X - X[0]), rounded(Z - X[0])
    X, Z = X - X.mean(axis=0), Z - X.mean(axis=0)
    return jnp.maximum(jnp.sum(X**2, axis=1)[:, None] + jnp.sum(Z**2, axis=1) - 2 * X @ Z.T, 0)


def manhattan_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    # Unlike `abs`, this has slope 0 at a tie, whichever row comes first.
    return _sum_over_columns(lambda difference: lax.mul(difference, lax.sign(difference)), X, Z)


def inner_products(X: jax.Array, Z: jax.Array) -> jax.Array:
    products = rounded(X) @ rounded(Z).T
    return (products + products.T) / 2 if X is Z else products


def _zeros(X: jax.Array) -> jax.Array:
    return jnp.zeros(len(X), X.dtype)


def _mean_absolute_differences(X: Any) -> Any:
    xp, m = namespace(X), len(X)
    rows_below_less_rows_above = 2 * xp.arange(m, dtype=X.dtype) - (m - 1)
    return rows_below_less_rows_above @ xp.sort(X, axis=0) * (2 / m**2)


SQUARED_DISTANCE = Measure(
    squared_distances, _zeros, lambda X: 2 * X.var(axis=0), _rough_squared_distances
)
MANHATTAN_DISTANCE = Measure(manhattan_distances, _zeros, _mean_absolute_differences)
INNER_PRODUCT = Measure(inner_products, lambda X: jnp.sum(rounded(X) ** 2, axis=1))


@on_host_if_known("measure", "views")
def inverse_mean_distances(rows: Any, *, measure: Measure, views: Views) -> Any:
    """For each view, over all pairs of rows: 0 if it is constant, and NaN if out of range."""
    assert measure.column_means is not None
    xp, limits = namespace(rows), np.finfo(rows.dtype)
    # NumPy adds rows one by one, for which float32 is too short.
    means = sum_by_view(measure.column_means(rounded(rows - rows[0]).astype(float)), views)
    # There must be room for distances far below the mean, and for some above it.
    in_range = (limits.tiny / limits.eps < means) & (means < limits.max / 256)
    inverses = xp.where(in_range, 1 / xp.where(in_range, means, 1), np.nan)
    return xp.where(means == 0, 0, inverses).astype(rows.dtype)


def range_faults(inverse_means: Any) -> Faults:
    message = (
        f"The distances between rows of X are too large or too small for {inverse_means.dtype}: "
        "rescale its columns."
    )
    return Faults({message: not_finite(inverse_means)})
