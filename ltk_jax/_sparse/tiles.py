"""A few columns of X, dense or sparse, behind the products that a working set needs.

`scale` brings them to unit size, and rows that are not `kept` may hold any finite numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.units import FILL_RATIO
from ltk_jax._numerics.coordinate_descent import Norms
from ltk_jax._numerics.scalar_loops import at, put, tabulated
from ltk_jax._sparse.columns import Columns
from ltk_jax._sparse.matrices import SparseMatrix


class DenseTile(NamedTuple):
    values: jax.Array
    scale: jax.Array
    kept: jax.Array

    def dense(self, dtype: Any) -> jax.Array:
        return jnp.where(self.kept, self.values * self.scale, 0).astype(dtype)

    def added_to(self, total: jax.Array, coef: jax.Array) -> jax.Array:
        """`total` plus X beta, in the rows that are kept."""
        return total + product(self.values, coef) * self.scale

    def correlate(self, c: jax.Array) -> jax.Array:
        """X'c in the dtype of c, which is zero in the rows that are not kept."""
        if c.dtype != self.values.dtype:
            return product(c.T, self.dense(c.dtype)).T
        return product(c.T, self.values).T * self.scale


class SparseTile(NamedTuple):
    """The same for some `columns` of X, whose entries stay where they are."""

    X: SparseMatrix
    columns: jax.Array
    scale: jax.Array
    kept: jax.Array

    @property
    def origin(self) -> jax.Array:
        return self.X.origin[self.columns] * self.scale

    def dense(self, dtype: Any) -> jax.Array:
        stored = _scattered(self, jnp.zeros((len(self.kept), len(self.columns)), dtype))
        return jnp.where(self.kept, stored + self.origin.astype(dtype), 0)

    def added_to(self, total: jax.Array, coef: jax.Array) -> jax.Array:
        total += jnp.sum(self.origin[:, None] * coef, axis=0)
        return _added(self, total, coef, jnp.any(coef != 0, axis=1))

    def correlate(self, c: jax.Array) -> jax.Array:
        return _products(self, c) + self.origin.astype(c.dtype)[:, None] * jnp.sum(c, axis=0)

    def over_entries(
        self, j: jax.Array, body: Callable[..., Any], state: Any, go: Any = True
    ) -> Any:
        """`body(row, value, state)` for each entry of column j, or for none."""
        X, column = self.X, at(self.columns, j)
        first, limit = at(X.starts, column), jnp.asarray(4 * FILL_RATIO, self.scale.dtype)

        def visit(place: jax.Array, state: Any) -> Any:
            value = lax.clamp(-limit, at(X.values, place) * self.scale, limit)
            return body(at(X.rows, place), value, state)

        return lax.fori_loop(first, lax.select(go, at(X.starts, column + 1), first), visit, state)

    def over_columns(self, body: Callable[..., Any], state: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), jnp.int32(len(self.columns)), body, state)


@pytree
class ScannedColumns(Columns):
    """Those of a sparse X, whose X'c is a loop over columns. A scatter would store every term."""

    def _products(self, c: jax.Array) -> jax.Array:
        X: Any = self.X
        every = jnp.arange(X.shape[1], dtype="int32")
        return SparseTile(X, every, self.scale, self.kept).correlate(c)


class SparseHessian(NamedTuple):
    """S' diag(h) S - C' L + diag(`ridges`), which is never formed. S has the stored entries of a
    tile plus `offsets`, times `factors`. C is `crosses` and L `levels`, both as (n, q).

    The image of some moves is h times S's product with them, C's product, and the moves.
    """

    tile: SparseTile
    size: jax.Array
    offsets: jax.Array
    factors: jax.Array
    h: jax.Array
    ridges: jax.Array
    crosses: jax.Array
    levels: jax.Array

    def _over_entries(self, j: jax.Array, body: Callable[..., Any], state: Any, go: Any) -> Any:
        offset = at(self.offsets, j)
        return self.tile.over_entries(j, lambda i, x, y: body(i, x + offset, y), state, go)

    def _sum(self, j: jax.Array, term: Callable[..., jax.Array], zero: jax.Array) -> jax.Array:
        is_used = at(self.factors, j) != 0
        return self._over_entries(j, lambda i, x, total: total + term(i, x), zero, is_used)

    def _each(self, value: Callable[[jax.Array], jax.Array], zeros: jax.Array) -> jax.Array:
        return tabulated(value, self.size, zeros)

    def products(self, c: jax.Array) -> jax.Array:
        """S'c."""
        zeros = jnp.zeros((len(self.factors), c.shape[1]), c.dtype)
        sums = self._each(lambda j: self._sum(j, lambda i, x: x * at(c, i), zeros[0]), zeros)
        return self.factors[:, None] * sums

    def curvatures(self, norms: Norms) -> jax.Array:
        assert norms.runs is None
        zeros = jnp.zeros_like(self.factors)
        sums = self._each(
            lambda j: self._sum(j, lambda i, x: x * x * at(self.h, i), zeros[0]), zeros
        )
        sums *= self.factors**2 * (1 + 100 * jnp.finfo(sums.dtype).eps)
        return sums - jnp.sum(self.crosses * self.levels, axis=1) + self.ridges

    def blank(self) -> Any:
        return jax.tree.map(jnp.zeros_like, (self.h, self.crosses[0], self.ridges))

    def moved(self, image: Any, j: jax.Array, move: jax.Array) -> Any:
        def add(i: jax.Array, x: jax.Array, rows: jax.Array) -> jax.Array:
            return put(rows, at(rows, i) + step * x * at(self.h, i), i)

        (rows, totals, moves), step = image, move * at(self.factors, j)
        rows = self._over_entries(j, add, rows, move != 0)
        return rows, totals + move * at(self.crosses, j), put(moves, at(moves, j) + move, j)

    def slope(self, image: Any, j: jax.Array) -> jax.Array:
        rows, totals, moves = image
        total = self._sum(j, lambda i, x: x * at(rows, i), jnp.zeros((), rows.dtype))
        total = at(self.factors, j) * total + at(self.ridges, j) * at(moves, j)
        return total - jnp.sum(at(self.levels, j) * totals)

    def slopes(self, image: Any) -> jax.Array:
        return self._each(lambda j: self.slope(image, j), jnp.zeros_like(self.factors))


def _scattered(tile: SparseTile, zeros: jax.Array) -> jax.Array:
    def fill(j: jax.Array, whole: jax.Array) -> jax.Array:
        return tile.over_entries(
            j, lambda i, x, whole: put(whole, x.astype(whole.dtype), i, j), whole
        )

    return tile.over_columns(fill, zeros)


def _added(tile: SparseTile, total: jax.Array, coef: jax.Array, used: jax.Array) -> jax.Array:
    def add(j: jax.Array, total: jax.Array) -> jax.Array:
        each = at(coef, j)
        return tile.over_entries(
            j, lambda i, x, total: put(total, at(total, i) + x * each, i), total, at(used, j)
        )

    return tile.over_columns(add, total)


def _products(tile: SparseTile, c: jax.Array) -> jax.Array:
    def of_column(j: jax.Array) -> jax.Array:
        return tile.over_entries(
            j, lambda i, x, total: total + x.astype(c.dtype) * at(c, i), zeros[0]
        )

    zeros = jnp.zeros((len(tile.columns), c.shape[1]), c.dtype)
    return tabulated(of_column, np.int32(len(zeros)), zeros)
