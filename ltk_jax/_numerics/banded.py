"""The triangle R with R'R = D + A'A, when each row of A covers a few neighbouring columns.

Plane rotations do it in one scan of a few operations a column. Nothing calls LAPACK, so a batch of
small problems runs as vector arithmetic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import pytree

_WIDEST, _TALLEST = 5, 2  # The rotations are unrolled, so their number must stay small.


class Band(NamedTuple):
    """A's entries, as `height` rows of `width` numbers that start at each column."""

    height: int
    width: int
    slots: tuple[np.ndarray, ...]  # each entry's first column, row and offset


def find_band(rows: np.ndarray, columns: np.ndarray, n_rows: int, size: int) -> Band | None:
    """The layout of a matrix with entries at these places, unless its band is too large."""
    first = np.full(n_rows, size)
    np.minimum.at(first, rows, columns)
    order, rank = np.argsort(first, kind="stable"), np.empty(n_rows, int)
    rank[order] = np.arange(n_rows) - np.searchsorted(first[order], first[order])
    slots = first[rows], rank[rows], columns - first[rows]
    height, width = (int(part.max(initial=0)) + 1 for part in slots[1:])
    if width > _WIDEST or height > _TALLEST:
        return None
    return Band(height, width, tuple(part.astype(np.int32) for part in slots))


@pytree
class BandedTriangle:
    """An upper triangle whose row j holds `bands[j]`, from its diagonal onward."""

    bands: jax.Array

    @classmethod
    def of(cls, band: Band, values: jax.Array, diagonal: jax.Array) -> "BandedTriangle":
        height, width, slots = band
        blocks = jnp.zeros((len(diagonal), height, width), values.dtype).at[slots].add(values)
        if width == 1:
            return cls(jnp.sqrt(diagonal[:, None] + jnp.sum(blocks**2, axis=1)))
        zero = jnp.zeros((), values.dtype)

        # Single numbers in lists, which XLA fuses better than it does tiny arrays.
        def eliminate(left: list, step: tuple[jax.Array, jax.Array]) -> tuple[list, jax.Array]:
            triangle = [*([*row, zero] for row in left), [zero]]
            for new in ([step[0], *[zero] * (width - 1)], *map(list, step[1])):
                for i in range(width):
                    triangle[i], new = _rotate(triangle[i], new)
            return triangle[1:], jnp.stack(triangle[0])

        nothing = [[zero] * length for length in range(width - 1, 0, -1)]
        return cls(jax.lax.scan(eliminate, nothing, (jnp.sqrt(diagonal), blocks))[1])

    def substitute(self, rhs: jax.Array, forward: bool) -> jax.Array:
        """Solve with R' (forward) or with R, for a right-hand side of shape (size, q)."""
        (size, width), pivots = self.bands.shape, self.bands[:, :1]
        if width == 1:
            return rhs / pivots
        links = [self.bands[:, i : i + 1] for i in range(1, width)]
        if forward:
            links = [jnp.pad(link, ((i + 1, 0), (0, 0)))[:size] for i, link in enumerate(links)]

        def step(recent: list, row: tuple[jax.Array, list]) -> tuple[list, jax.Array]:
            solved = row[0] - sum(link * known for link, known in zip(row[1], recent, strict=True))
            return [solved, *recent[:-1]], solved

        start = [jnp.zeros_like(rhs[0])] * (width - 1)
        scaled = rhs / pivots, [link / pivots for link in links]
        return jax.lax.scan(step, start, scaled, reverse=not forward)[1]


def _rotate(kept: list, new: list) -> tuple[list, list]:
    """Two rows, turned until the second has lost its first entry."""
    length = jnp.sqrt(kept[0] ** 2 + new[0] ** 2)
    cos, sin = divide(kept[0], length) + (length == 0), divide(new[0], length)
    pairs = list(zip(kept[1:], new[1:], strict=True))
    return [length, *(cos * a + sin * b for a, b in pairs)], [cos * b - sin * a for a, b in pairs]
