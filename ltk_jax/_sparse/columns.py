"""X at unit size and without its fill values, with no copy made."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import power_of_two
from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.units import FILL_RATIO

# XLA stores all the terms of a long reduction, so this many bands of them are first folded in one.
_BANDS = 8


def _bands(X: jax.Array, axis: int) -> list[jax.Array]:
    padding = [(0, -size % _BANDS * (i == axis)) for i, size in enumerate(X.shape)]
    return jnp.split(jnp.pad(X, padding), _BANDS, axis)


def _larger(a: jax.Array, b: jax.Array) -> jax.Array:
    """`jnp.maximum` would join the reduction that follows, which copies each of its inputs."""
    return jnp.where((a > b) | jnp.isnan(a), a, b)


@pytree
class Columns:
    """X * `scale`, (m, d), with zeros outside the rows `kept`, (m, 1)."""

    X: jax.Array
    scale: jax.Array
    kept: jax.Array

    @classmethod
    def of(cls, X: jax.Array, row_weights: jax.Array) -> tuple["Columns", jax.Array, jax.Array]:
        """With the unit that X is divided by, and each row's largest entry."""
        folded = functools.reduce(_larger, map(jnp.abs, _bands(lax.stop_gradient(X), 1)))
        sizes = jnp.max(folded, axis=1, keepdims=True)
        largest = jnp.max(sizes, where=row_weights > 0, initial=0)
        unit = power_of_two(largest)
        return cls(X, 1 / unit, ~(sizes / FILL_RATIO > largest)), unit, sizes

    def dense(self) -> jax.Array:
        return jnp.where(self.kept, self.X * self.scale, 0)

    def take(self, columns: jax.Array) -> "Columns":
        return dataclasses.replace(self, X=self.X[:, columns])

    def apply(self, coef: jax.Array) -> jax.Array:
        """X beta."""
        return jnp.where(self.kept, product(self.X, coef) * self.scale, 0)

    def correlate(self, c: jax.Array) -> jax.Array:
        """X'c, in the order that reads X along its rows."""
        return product(jnp.where(self.kept, c, 0).T, self.X).T * self.scale

    def squares(self, row_weights: jax.Array) -> jax.Array:
        """Each column's squared norm over the rows of some weight."""
        parts = zip(_bands(self.X, 0), _bands(row_weights, 0), strict=True)
        return jnp.sum(sum(jnp.where(w > 0, X * self.scale, 0) ** 2 for X, w in parts), axis=0)
