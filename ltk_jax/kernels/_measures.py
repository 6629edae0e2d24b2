"""What kernels are functions of: inner products and distances between two sets of rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

_COLUMNS_AT_ONCE = 16  # for each pass over the totals


class Measure(NamedTuple):
    """A number for each pair of rows that is a sum over their columns.

    Attributes:
        pairs: (X, Z) to (len(X), len(Z)); exactly symmetric when X is Z.
        diagonal: X to the diagonal of `pairs(X, X)`.
        column_means: For a distance, X to each column's part of the mean of `pairs(X, X)`.
        rough_pairs: A quicker `pairs`, for approximations, which may lose digits on close rows.
    """

    pairs: Callable[[jax.Array, jax.Array], jax.Array]
    diagonal: Callable[[jax.Array], jax.Array]
    column_means: Callable[[jax.Array], jax.Array] | None = None
    rough_pairs: Callable[[jax.Array, jax.Array], jax.Array] | None = None


def _sum_over_columns(
    term: Callable[[jax.Array], jax.Array], X: jax.Array, Z: jax.Array
) -> jax.Array:
    """Subtract before squaring: |x|^2 + |z|^2 - 2 x'z cancels for rows that are close together."""
    turns = max(1, -(-X.shape[1] // _COLUMNS_AT_ONCE))

    def in_turns(rows: jax.Array) -> jax.Array:
        columns = jnp.pad(rows.T, ((0, -rows.shape[1] % turns), (0, 0)))
        return columns.reshape(turns, len(columns) // turns, len(rows))

    def add(total: jax.Array, columns: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + sum(term(x[:, None] - z) for x, z in zip(*columns, strict=True)), None

    # Without the checkpoint, reverse mode would keep a matrix of differences for every column.
    step = jax.checkpoint(add, prevent_cse=False)
    return jax.lax.scan(step, jnp.zeros((len(X), len(Z)), X.dtype), (in_turns(X), in_turns(Z)))[0]


def squared_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    return _sum_over_columns(jnp.square, X, Z)


def _rough_squared_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    if X.shape[1] <= 16:
        return squared_distances(X, Z)
    X, Z = X - X.mean(axis=0), Z - X.mean(axis=0)
    return jnp.maximum(jnp.sum(X**2, axis=1)[:, None] + jnp.sum(Z**2, axis=1) - 2 * X @ Z.T, 0)


def manhattan_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    # Unlike `abs`, this has slope 0 at a tie, whichever row comes first.
    return _sum_over_columns(lambda difference: difference * jnp.sign(difference), X, Z)


def inner_products(X: jax.Array, Z: jax.Array) -> jax.Array:
    products = X @ Z.T
    return (products + products.T) / 2 if X is Z else products


def _zeros(X: jax.Array) -> jax.Array:
    return jnp.zeros(len(X), X.dtype)


def _mean_absolute_differences(X: jax.Array) -> jax.Array:
    m = len(X)
    rows_below_less_rows_above = 2 * jnp.arange(m, dtype=X.dtype) - (m - 1)
    return rows_below_less_rows_above @ jnp.sort(X - X[0], axis=0) * (2 / m**2)


SQUARED_DISTANCE = Measure(
    squared_distances, _zeros, lambda X: 2 * jnp.var(X - X[0], axis=0), _rough_squared_distances
)
MANHATTAN_DISTANCE = Measure(manhattan_distances, _zeros, _mean_absolute_differences)
INNER_PRODUCT = Measure(inner_products, lambda X: jnp.sum(X * X, axis=1))
