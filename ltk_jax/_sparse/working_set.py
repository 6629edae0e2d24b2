"""A working set of columns and their Hessian, in tiles, so that only the part in use costs time.

The set grows a tile at a time within a fixed capacity, and a new tile adds its own rows to the
Hessian. The intercept and any covariates are eliminated from that.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import product
from ltk_jax._duality.smooth import SmoothRisk, transposed
from ltk_jax._numerics import linalg
from ltk_jax._numerics.coordinate_descent import FactoredHessian, Norms, Quadratic, TiledHessian
from ltk_jax._numerics.scalar_loops import at, put
from ltk_jax._sparse.matrices import DenseMatrix, SparseMatrix
from ltk_jax._sparse.problem import SparseProblem
from ltk_jax._sparse.tiles import DenseTile, SparseHessian, SparseTile

WIDTH = 64  # of a tile. Up to twice as many columns in all make a single one.
_LANES = 32
_LEAST_CURVATURE = 1e-6  # of a row's loss, in standard units


class Slots(NamedTuple):
    """Its first `n_tiles` are in use, and the Hessian is known for the first `n_known`.

    Attributes:
        places: Each slot's column, (tiles, width); or for an empty slot, the number of columns.
        values: The columns of a dense X, (tiles, m, width), unless X is itself the only tile.
        rows: The Hessian, as in `TiledHessian`; or what stands for it.
        levels: Each column's regression on what is not penalised, (tiles, width, q).
        inverse: The inverse of the Hessian in what is not penalised, (q, q).
        z: The predictions at which the Hessian was taken.
    """

    places: jax.Array
    values: jax.Array | None
    rows: Any
    levels: jax.Array
    inverse: jax.Array
    z: jax.Array
    n_tiles: jax.Array
    n_known: jax.Array


class Tiles:
    """What is done with the working sets of one problem. The Hessian is held in `dtype`."""

    def __init__(self, problem: SparseProblem, capacity: int, dtype: Any) -> None:
        self.problem, self.X, self.dtype = problem, problem.columns.X, dtype
        risk, d, parts = problem.risk, problem.n_columns, problem.columns.parts
        self.width = d if d <= 2 * WIDTH else self._width(capacity)
        self.count = -(-capacity // self.width)
        self.groups = problem.constraint._weight_index(d)
        # In this order, the members of a group are neighbours.
        self.order = np.arange(d) if self.groups is None else np.argsort(self.groups, kind="stable")
        self.source = None if parts is None else parts.source
        is_plain = self.source is None and np.all(np.diff(self.order) > 0)
        self.is_whole = self.width == d and is_plain
        self.basis = risk.design

    def _width(self, capacity: int) -> int:
        return WIDTH

    def _blank_rows(self) -> Any:
        return jnp.zeros((self.count, self.count * self.width, self.width), self.dtype)

    def _curvature(self, z: jax.Array) -> tuple[jax.Array, Any]:
        """h and T, as in `LocalQuadratic`. Any other loss has `SmoothRisk`'s diagonal Hessian."""
        risk = self.problem.risk
        kind: Any = type(risk) if isinstance(risk, SmoothRisk) else SmoothRisk
        _, h, T = kind.expansion(risk, z)
        return jnp.maximum(h, _LEAST_CURVATURE * risk.weight), T

    def empty(self) -> Slots:
        (m, d), y, q = self.problem.shape, self.problem.risk.y, self.basis.shape[1]
        shape, zero = (self.count, self.width), jnp.int32(0)
        places, values = jnp.full(shape, d, "int32"), None
        if self.is_whole:
            places = jnp.arange(d, dtype="int32")[None]
        elif isinstance(self.X, DenseMatrix):
            values = jnp.zeros((self.count, m, self.width), y.dtype)
        rows = self._blank_rows()
        levels, inverse = jnp.zeros((*shape, q), y.dtype), jnp.zeros((q, q), y.dtype)
        return Slots(places, values, rows, levels, inverse, 0 * y, zero + self.is_whole, zero)

    def to_slots(self, tiles: Slots, per_column: jax.Array) -> jax.Array:
        return per_column.at[tiles.places.ravel()].get(mode="fill", fill_value=0)

    def to_columns(self, tiles: Slots, per_slot: jax.Array) -> jax.Array:
        zeros = jnp.zeros((self.problem.n_columns, *per_slot.shape[1:]), per_slot.dtype)
        return zeros.at[tiles.places.ravel()].set(per_slot, mode="drop")

    def norms(self, tiles: Slots) -> Norms:
        labels = None if self.groups is None else self.to_slots(tiles, jnp.asarray(self.groups + 1))
        if labels is not None:  # An empty slot is a group by itself.
            labels = jnp.where(labels > 0, labels, -jnp.arange(len(labels), dtype=labels.dtype))
        return Norms.of(labels, self.problem.positive)

    def factors(self, tiles: Slots) -> jax.Array:
        """From each slot's column of X, at unit size, to that of the problem."""
        return self.to_slots(tiles, 1 / self.problem.parts.factors[:, 0])

    def ridges(self, tiles: Slots) -> jax.Array:
        """The ridge's curvature in each slot."""
        ridge = 0 if self.problem.ridge is None else self.problem.ridge
        return 2 * ridge * self.factors(tiles) ** 2

    def filled(self, tiles: Slots, rank: jax.Array, first: Any, last: Any) -> Slots:
        """With the columns of highest `rank` in the tiles from `first` up to `last`, and no more.

        A group's members must have one rank. A rank of minus infinity is never taken.
        """
        State = tuple[jax.Array, Any, jax.Array]

        def fill(tile: jax.Array, state: State) -> State:
            places, values, rank = state
            ranks, best = lax.top_k(rank, self.width)
            chosen = jnp.where(ranks > -jnp.inf, jnp.asarray(self.order, "int32")[best], len(rank))
            if values is not None:
                values = put(values, self.X.take(self._sources(chosen)).dense(), tile)
            return put(places, chosen, tile), values, rank.at[best].set(-jnp.inf)

        places = jnp.where(jnp.arange(self.count)[:, None] < first, tiles.places, len(rank))
        start = places, tiles.values, rank.astype("float32")[self.order]
        places, values, _ = lax.fori_loop(first, last, fill, start)
        known = jnp.minimum(tiles.n_known, first)
        return tiles._replace(places=places, values=values, n_tiles=last, n_known=known)

    def _sources(self, places: jax.Array) -> jax.Array:
        places = jnp.minimum(places, self.problem.n_columns - 1)
        return places if self.source is None else self.source[places].astype("int32")

    def _tile(self, tiles: Slots, tile: jax.Array) -> DenseTile | SparseTile:
        units = self.problem.columns.scale, self.problem.columns.kept
        if isinstance(self.X, SparseMatrix):
            return SparseTile(self.X, self._sources(at(tiles.places, tile)), *units)
        return DenseTile(self.X.values if tiles.values is None else at(tiles.values, tile), *units)

    def apply(self, tiles: Slots, coef: jax.Array) -> jax.Array:
        """X beta, (n, m), for each row of `coef`, which has an entry for each slot."""
        coef = (self.factors(tiles) * coef).T.reshape(self.count, self.width, -1)
        total = jnp.zeros((self.X.shape[0], coef.shape[2]), coef.dtype)
        total = self._for_each(
            0, tiles, lambda i, total: self._tile(tiles, i).added_to(total, at(coef, i)), total
        )
        return jnp.where(self.problem.columns.kept, total, 0).T

    def correlate(self, tiles: Slots, slope: jax.Array) -> jax.Array:
        """X' slope, for a slope that is zero in the rows of no weight."""

        def fill(i: jax.Array, whole: jax.Array) -> jax.Array:
            return put(whole, self._tile(tiles, i).correlate(slope)[:, 0], i)

        whole = self._for_each(0, tiles, fill, jnp.zeros(tiles.places.shape, slope.dtype))
        return whole.ravel() * self.factors(tiles)

    def _for_each(self, first: Any, tiles: Slots, body: Any, state: Any) -> Any:
        if self.count == 1:
            return body(np.int32(0), state)
        return lax.fori_loop(jnp.int32(first), tiles.n_tiles, body, state)

    def measured(self, tiles: Slots, z: jax.Array) -> Slots:
        """With the Hessian for the tiles that lack it: at z, unless some already have theirs."""

        def measure(known: Slots) -> Slots:
            at_z = jnp.where(known.n_known > 0, known.z, z)
            known = self._measured(known._replace(values=tiles.values, z=at_z))
            return known._replace(values=None, n_known=known.n_tiles)

        found = lax.while_loop(
            lambda x: x.n_known < x.n_tiles, measure, tiles._replace(values=None)
        )
        return found._replace(values=tiles.values)

    def _whitener(self, tiles: Slots) -> tuple[jax.Array, Any, Any]:
        """`inverse`; what gives a tile's F and `levels`, where F'F is its Hessian; and what takes
        an F to the c whose X'c is the Hessian's block for that tile. Both lack the `factors`.
        """
        (h, T), dtype, factors = self._curvature(z := tiles.z), self.dtype, self.factors(tiles)
        basis, roots = root(h) * T.apply(self.basis), root(h).astype(dtype)
        inverse = _inverse(basis.T @ basis)

        def whitened(i: jax.Array, levels: jax.Array) -> tuple[jax.Array, jax.Array]:
            white = roots * T.apply(self._tile(tiles, i).dense(dtype).astype(z.dtype)).astype(dtype)
            if not basis.size:
                return white, levels
            level = inverse @ product(basis.T.astype(dtype), white).astype(z.dtype)
            levels = put(levels, (level * at(factors.reshape(self.count, -1), i)).T, i)
            return white - product(basis.astype(dtype), level.astype(dtype)), levels

        def curved(white: jax.Array) -> jax.Array:
            return transposed(T.apply, (roots * white).astype(z.dtype)).astype(dtype)

        return inverse, whitened, curved

    def _measured(self, tiles: Slots) -> Slots:
        (inverse, whitened, curve), dtype = self._whitener(tiles), self.dtype
        factors, ridges = (x(tiles).reshape(self.count, -1) for x in (self.factors, self.ridges))
        State = tuple[jax.Array, jax.Array]

        def fill_column(i: jax.Array, state: State) -> State:
            rows, (white, levels) = state[0], whitened(i, state[1])
            curved = curve(white)

            def fill(j: jax.Array, rows: jax.Array) -> jax.Array:
                if isinstance(tile := self._tile(tiles, j), DenseTile) and self.count == 1:
                    block = product(white.T, white)
                else:
                    block = tile.correlate(curved)
                block = at(factors, j)[:, None] * block.astype(factors.dtype) * at(factors, i)
                block = (block + jnp.diag(jnp.where(i == j, at(ridges, i), 0))).astype(dtype)
                for part, (c, r) in (block.T, (j, i)), (block, (i, j)):
                    rows = lax.dynamic_update_slice(rows, part[None], (c, r * self.width, 0 * c))
                return rows

            return self._for_each(0, tiles._replace(n_tiles=i + 1), fill, rows), levels

        rows, levels = self._for_each(tiles.n_known, tiles, fill_column, (tiles.rows, tiles.levels))
        return tiles._replace(rows=rows, levels=levels, inverse=inverse)

    def quadratic(self, tiles: Slots, norms: Norms) -> Quadratic:
        return Quadratic.of(
            TiledHessian(tiles.rows, tiles.n_tiles), norms, self.problem.gamma.dtype
        )


class FactoredTiles(Tiles):
    """For dense columns, where the sweeps are too few to repay forming their Hessian."""

    def _blank_rows(self) -> Any:
        shape = self.count * self.width, -(-self.X.shape[0] // _LANES), _LANES
        return jnp.zeros(shape, self.dtype), jnp.zeros(shape[0], self.dtype)

    def _hessian(self, tiles: Slots, *rows: jax.Array) -> FactoredHessian:
        ridges = self.ridges(tiles).astype(self.dtype)
        return FactoredHessian(rows[0], tiles.n_tiles * self.width, ridges, *rows[1:])

    def _measured(self, tiles: Slots) -> Slots:
        inverse, whitened, _ = self._whitener(tiles)
        factors = self.factors(tiles).astype(self.dtype).reshape(self.count, -1)

        def fill(i: jax.Array, state: Any) -> Any:
            white, levels = whitened(i, state[1])
            white = jnp.pad((white * at(factors, i)).T, ((0, 0), (0, -len(white) % _LANES)))
            white = white.reshape(self.width, -1, _LANES)
            return lax.dynamic_update_slice_in_dim(state[0], white, i * self.width, 0), levels

        factor, levels = self._for_each(tiles.n_known, tiles, fill, (tiles.rows[0], tiles.levels))
        rows = factor, self._hessian(tiles, factor).curvatures(self.norms(tiles))
        return tiles._replace(rows=rows, levels=levels, inverse=inverse)

    def quadratic(self, tiles: Slots, norms: Norms) -> Quadratic:
        return Quadratic.of(self._hessian(tiles, *tiles.rows), norms, self.problem.gamma.dtype)


class SparseTiles(Tiles):
    """For the Lasso on many sparse columns, whose entries are fewer than their Hessian's."""

    def _width(self, capacity: int) -> int:
        return WIDTH * max(1, capacity // (24 * WIDTH))

    def _blank_rows(self) -> Any:
        y = self.problem.risk.y
        return 0 * y[:, 0], jnp.zeros((self.count * self.width, self.basis.shape[1]), y.dtype)

    def _hessian(self, tiles: Slots) -> SparseHessian:
        columns, (h, crosses) = self.problem.columns, tiles.rows
        X: Any = self.X
        tile = SparseTile(X, self._sources(tiles.places.ravel()), columns.scale, columns.kept)
        # An intercept absorbs the origin. Otherwise only a column with no gap has one.
        offsets = tile.origin * (not self.problem.risk.fit_intercept)
        given = tiles.n_tiles * self.width, offsets, self.factors(tiles), h, self.ridges(tiles)
        return SparseHessian(tile, *given, crosses, crosses @ tiles.inverse)

    def _measured(self, tiles: Slots) -> Slots:
        h, hessian = self._curvature(tiles.z)[0], self._hessian(tiles)
        crosses, inverse = hessian.crosses, _inverse(self.basis.T @ (pulls := h * self.basis))
        if self.basis.size:
            crosses = hessian.products(pulls)
        origin = (hessian.tile.origin - hessian.offsets) * hessian.factors
        levels = ((crosses + origin[:, None] * jnp.sum(pulls, 0)) @ inverse).reshape(
            tiles.levels.shape
        )
        return tiles._replace(rows=(h[:, 0], crosses), levels=levels, inverse=inverse)

    def quadratic(self, tiles: Slots, norms: Norms) -> Quadratic:
        return Quadratic.of(self._hessian(tiles), norms, self.problem.gamma.dtype)


def _inverse(matrix: jax.Array) -> jax.Array:
    """Of a positive semidefinite matrix, in which a row of zeros stays so."""
    if len(matrix) <= 1:
        return divide(1, matrix)
    identity = np.eye(len(matrix), dtype=matrix.dtype)
    jitter = 4 * jnp.finfo(matrix.dtype).eps * jnp.trace(matrix)
    return linalg.cho_solve(linalg.cholesky(matrix + jitter * identity), jnp.asarray(identity))
