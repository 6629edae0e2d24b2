"""A polyhedron {x >= 0 : G x >= h}, in the form that interior-point methods need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._numerics.sparse_qr import Factor, factorise


def _per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return vector.reshape(-1, *[1] * (like.ndim - 1))


@pytree
class Inequalities:
    """{x >= 0 : G x >= h}, where x is the weights followed by any auxiliary variables.

    G may have no rows, and rows of zeros (an infinite bound becomes 0 >= a negative number).

    Attributes:
        values: G's entries, (nnz,). Entries in the same place add up.
        rhs: h, (n_rows,).
        upper: A bound that each entry of x is known to obey, or inf, (size,).
        pattern: The entries' rows and columns, and G's shape.
        n_auxiliary: How many of the last entries of x are not weights.
    """

    values: jax.Array
    rhs: jax.Array
    upper: jax.Array
    pattern: Frozen = static()
    n_auxiliary: int = static(default=0)

    @classmethod
    def from_entries(
        cls,
        values: Any,
        rows: Any,
        columns: Any,
        rhs: jax.Array,
        upper: jax.Array,
        n_auxiliary: int = 0,
    ) -> "Inequalities":
        """From G's entries at static places. `rhs` and `upper` give its shape and dtype."""
        places = np.asarray(rows, np.int32), np.asarray(columns, np.int32)
        pattern = Frozen(*places, (len(rhs), len(upper)))
        return cls(jnp.asarray(values, rhs.dtype), rhs, upper, pattern, n_auxiliary)

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return self.pattern.values[0]

    @property
    def columns(self) -> np.ndarray:
        """The column of each entry."""
        return self.pattern.values[1]

    @property
    def n_rows(self) -> int:
        """The length of h."""
        return self.pattern.values[2][0]

    @property
    def size(self) -> int:
        """The length of x."""
        return self.pattern.values[2][1]

    @property
    def n_weights(self) -> int:
        """How many of the first entries of x are weights."""
        return self.size - self.n_auxiliary

    def apply(self, x: jax.Array) -> jax.Array:
        """G x, for x of shape (size,) or (size, q)."""
        terms = _per_row(self.values, x) * x[self.columns]
        return jax.ops.segment_sum(terms, self.rows, self.n_rows)

    def apply_transposed(self, y: jax.Array) -> jax.Array:
        """G' y, for y of shape (n_rows,) or (n_rows, q)."""
        terms = _per_row(self.values, y) * y[self.rows]
        return jax.ops.segment_sum(terms, self.columns, self.size)

    def dense(self) -> jax.Array:
        """G as an array, for small problems."""
        zeros = jnp.zeros((self.n_rows, self.size), self.values.dtype)
        return zeros.at[self.rows, self.columns].add(self.values)

    def absolute(self) -> "Inequalities":
        """With |G| in place of G, to measure the rounding in a product."""
        return dataclasses.replace(self, values=jnp.abs(self.values))

    def equilibrated(self) -> tuple["Inequalities", jax.Array]:
        """The same set with each row divided by its largest entry, and those divisors.

        A row of zeros is divided by |h|. Multipliers of the new rows, over the divisors, are
        multipliers of the old ones.
        """
        largest = jax.ops.segment_max(jnp.abs(self.values), self.rows, self.n_rows)
        largest = jnp.where(largest > 0, largest, jnp.abs(self.rhs))
        divisors = jax.lax.stop_gradient(jnp.where(largest > 0, largest, 1))
        values, rhs = self.values / divisors[self.rows], self.rhs / divisors
        return dataclasses.replace(self, values=values, rhs=rhs), divisors

    def in_units_of(self, unit: jax.Array | float) -> "Inequalities":
        """The set of x / unit."""
        return dataclasses.replace(self, rhs=self.rhs / unit, upper=self.upper / unit)

    def normalised(self) -> "Inequalities":
        """With one more row, the last: the weights sum to at most 1."""
        n = self.n_weights
        return self.from_entries(
            jnp.append(self.values, -jnp.ones(n, self.values.dtype)),
            np.append(self.rows, np.full(n, self.n_rows)),
            np.append(self.columns, np.arange(n)),
            jnp.append(self.rhs, -1),
            self.upper.at[:n].min(1),
            self.n_auxiliary,
        )

    def factor(self, diagonal: jax.Array, row_weights: jax.Array) -> Factor:
        """Factorise diag(diagonal) + G' diag(row_weights) G; the result has `.solve(rhs)`.

        `diagonal` is positive, and `row_weights` is not negative. The error grows with the square
        root of the condition number. Do not differentiate through this.
        """
        return factorise(self.pattern, self.values * jnp.sqrt(row_weights)[self.rows], diagonal)

    def relax(self, scores: jax.Array, multipliers: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Prices p and a constant k such that scores'lambda <= p'lambda + k all over the set.

        This is weak duality, so it holds for any multipliers (negative ones count as 0), and both
        parts are rounded upward. It is tight for the multipliers of the linear programme.
        """
        y, n, eps = jnp.maximum(multipliers, 0), self.n_weights, jnp.finfo(scores.dtype).eps
        scores = jnp.pad(scores, (0, self.n_auxiliary))
        terms = np.bincount(self.columns, minlength=self.size).astype(scores.dtype)
        rounding = eps * terms * (jnp.abs(scores) + self.absolute().apply_transposed(y))
        prices = scores + self.apply_transposed(y) + rounding
        auxiliary = best_in_box(prices[n:], self.upper[n:])
        return prices[:n], sum_upward(jnp.append(-self.rhs * y, auxiliary))

    def bound(self, scores: jax.Array, multipliers: jax.Array, normalised: bool) -> jax.Array:
        """A rigorous upper bound on scores'lambda over the set, from any multipliers.

        If `normalised`, the weights also sum to at most 1 (that row needs no multiplier).
        Otherwise the bound is inf when a weight with no known upper bound has a positive price.
        """
        prices, constant = self.relax(scores, multipliers)
        if normalised:
            return sum_upward(jnp.stack([jnp.max(prices, initial=0), constant]))
        return sum_upward(jnp.append(best_in_box(prices, self.upper[: len(prices)]), constant))


def best_in_box(prices: jax.Array, upper: jax.Array) -> jax.Array:
    """The largest price * x over 0 <= x <= upper, for each entry."""
    return prices * jnp.where(prices > 0, upper, 0)


def sum_upward(terms: jax.Array) -> jax.Array:
    """A sum of rounded products, plus the error of adding them pairwise."""
    depth = 2 + len(terms).bit_length()
    return jnp.sum(terms) + depth * jnp.finfo(terms.dtype).eps * jnp.sum(jnp.abs(terms))
