"""The problem's columns: X at unit size, without its fill values, and with no copy made."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import power_of_two
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.units import FILL_RATIO
from ltk_jax._sparse.matrices import Matrix
from ltk_jax._sparse.parts import Parts


@pytree
class Columns:
    """X * `scale`, with zeros outside the rows `kept`, (m, 1), and a column for each of `parts`.

    A coefficient outside any `mask`, which is shaped like beta, has a column of zeros.
    """

    X: Matrix
    scale: jax.Array
    kept: jax.Array
    parts: Parts | None
    mask: jax.Array | None = None

    @classmethod
    def of(
        cls, X: Matrix, sizes: jax.Array, row_weights: jax.Array, parts: Parts | None
    ) -> tuple["Columns", jax.Array]:
        """With the unit that X is divided by. `sizes` holds each row's largest entry."""
        largest = jnp.max(sizes, where=row_weights > 0, initial=0)
        unit = power_of_two(largest)
        return cls(X, 1 / unit, ~(sizes / FILL_RATIO > largest), parts), unit

    def joined(self, coef: jax.Array) -> jax.Array:
        """From these columns' coefficients to those of X."""
        return coef if self.parts is None else self.parts.joined(coef)

    def transposed(self, per_column: jax.Array) -> jax.Array:
        return per_column if self.parts is None else self.parts.transposed(per_column)

    def totals(self, coef: jax.Array) -> jax.Array:
        """For each part, a positive multiple of the coefficient that it is a term of."""
        return self.transposed(self.joined(coef))

    def dense(self) -> jax.Array:
        """Without the mask, which may differ between outputs."""
        return self.transposed(jnp.where(self.kept, self.X.dense() * self.scale, 0).T).T

    def take(self, chosen: jax.Array) -> "Columns":
        if (parts := self.parts) is None:
            return Columns(self.X.take(chosen), self.scale, self.kept, None)
        X = self.X.take(
            chosen if parts.source is None else parts.source[chosen], parts.most_per_column
        )
        return Columns(X, self.scale, self.kept, Parts(parts.factors[chosen]))

    def apply(self, coef: jax.Array) -> jax.Array:
        """X beta."""
        return jnp.where(self.kept, self.X.apply(self.joined(coef)) * self.scale, 0)

    def correlate(self, c: jax.Array) -> jax.Array:
        """X'c."""
        products = self.transposed(self._products(jnp.where(self.kept, c, 0)))
        return products if self.mask is None else jnp.where(self.mask, products, 0)

    def _products(self, c: jax.Array) -> jax.Array:
        return self.X.correlate(c) * self.scale

    def squares(self, row_weights: jax.Array) -> jax.Array:
        """Each column's squared norm over the rows of some weight."""
        squares, parts = self.X.squares(row_weights, self.scale), self.parts
        return squares if parts is None else parts.of_columns(squares) / parts.factors[:, 0] ** 2
