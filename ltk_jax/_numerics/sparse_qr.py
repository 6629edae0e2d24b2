"""Solve (D + A'A) u = b, for a diagonal D and a sparse A, without ever forming A'A.

A QR factorisation of [sqrt(D); A] loses half as many digits as a Cholesky factorisation of the
sum. It is multifrontal: while tracing, a minimum-degree order is cut into steps that each touch a
few columns (a front), so that the compiled program is one scan over small dense factorisations.
Trees, stars and grids all have small fronts, and a narrow band has a quicker method of its own. A
few long rows would spoil either, so they are left out and enter as a low-rank correction.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg
from ltk_jax._numerics.banded import Band, BandedTriangle, find_band

_SMALLEST_FRONT = 24  # Below this, a call to LAPACK costs more than its arithmetic.
_INPUTS = 2  # How many earlier steps' leftovers one step can absorb.


class _Fronts(NamedTuple):
    """Index arrays for the scan. An index one past the end stands for padding."""

    columns: np.ndarray  # (steps, width): each front, its pivots first
    is_pivot: np.ndarray  # (steps, width)
    inputs: np.ndarray  # (steps, _INPUTS): the steps whose leftovers are absorbed
    input_columns: np.ndarray  # (steps, _INPUTS, width): where each column lies in that input
    height: int  # rows of A in one step, at most
    slots: tuple[np.ndarray, ...]  # each entry's step, row and column


class _Plan(NamedTuple):
    layout: _Fronts | Band  # of the short rows
    short: np.ndarray  # the entries in those rows
    long_rows: np.ndarray  # each entry's place among the long rows; out of range if short
    n_long: int


@dataclasses.dataclass
class _Elimination:
    """Work that waits to be done, on the columns `pivots` + `boundary`."""

    boundary: list[int]
    pivots: list[int] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)


def _group_into_steps(matrix: scipy.sparse.csr_array) -> list[_Elimination]:
    """Walk up the elimination tree, pooling work until a front is full."""
    size = matrix.shape[1]
    whole = [_Elimination([], list(range(size)), np.flatnonzero(np.diff(matrix.indptr)).tolist())]
    if size <= 2 * _SMALLEST_FRONT or np.diff(matrix.indptr).max(initial=0) > size // 2:
        return whole
    normal = (matrix.T @ matrix + scipy.sparse.eye_array(size)).tocsc()
    rank = scipy.sparse.linalg.splu(
        normal, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    ).perm_c
    order, position = np.argsort(rank).tolist(), rank.tolist().__getitem__

    own_rows: list[list[int]] = [[] for _ in range(size)]
    reach = [{column} for column in range(size)]
    indices, starts = matrix.indices.tolist(), matrix.indptr.tolist()
    for row in whole[0].rows:
        entries = indices[starts[row] : starts[row + 1]]
        first = min(entries, key=position)
        own_rows[first].append(row)
        reach[first].update(entries)
    fronts: list[list[int]] = [[] for _ in range(size)]
    for column in order:
        front = fronts[column] = sorted(reach[column], key=position)
        reach[column].clear()
        if len(front) > 1:
            reach[front[1]].update(front[1:])
    width = max(_SMALLEST_FRONT, 3 * max(map(len, fronts)) // 2)
    if 2 * width > size:
        return whole

    steps: list[_Elimination] = []

    def load(boundary: list[int], *parts: _Elimination) -> float:
        return max(
            sum(len(part.pivots) for part in parts) / (width - len(boundary)),
            sum(len(part.rows) for part in parts) / (2 * width),
            sum(len(part.inputs) for part in parts) / _INPUTS,
        )

    def pool(first: _Elimination, second: _Elimination) -> _Elimination:
        boundary, parts = first.boundary, [first, second]
        while load(boundary, *parts) > 1:
            # A part that is only a leftover gains nothing by being done again.
            parts.sort(key=lambda p: (len(p.pivots + p.rows + p.inputs[1:]) > 0, load(boundary, p)))
            steps.append(parts.pop())
            parts.append(_Elimination(boundary, inputs=[len(steps) - 1]))
        a, b = parts
        return _Elimination(boundary, a.pivots + b.pivots, a.rows + b.rows, a.inputs + b.inputs)

    waiting: list[list[_Elimination]] = [[] for _ in range(size)]
    finished = _Elimination([])
    for column in order:
        front, rows = fronts[column], own_rows[column]
        batches = [
            _Elimination(front, rows=rows[i : i + width]) for i in range(0, len(rows), width)
        ]
        step = functools.reduce(pool, waiting[column] + batches, _Elimination(front))
        step.pivots.append(column)
        step.boundary = front[1:]
        if step.boundary:
            waiting[front[1]].append(step)
        else:
            finished = pool(finished, step)
    return [*steps, finished] if steps else whole


@functools.lru_cache(maxsize=16)
def _plan(pattern: Frozen) -> _Plan:
    rows, columns, (n_rows, size) = pattern.values
    lengths = np.bincount(rows, minlength=n_rows)
    # k rows cost k^2 per column as a correction, and their length squared in a front.
    as_long_or_longer = n_rows - np.searchsorted(np.sort(lengths), lengths)
    cheaper = (lengths > 2 * _SMALLEST_FRONT) & (2 * as_long_or_longer <= lengths)
    is_long = lengths >= lengths[cheaper].min(initial=len(rows) + 1)
    short = ~is_long[rows]
    places = rows[short], columns[short], n_rows, size
    band = find_band(*places) if size > 2 * _SMALLEST_FRONT else None
    plan = _Plan(
        layout=band or _find_fronts(*places),
        short=np.flatnonzero(short),
        long_rows=np.where(is_long, np.cumsum(is_long) - 1, n_rows)[rows],
        n_long=int(is_long.sum()),
    )
    # JAX remembers how it converted an array, so one that is kept must suit 32-bit mode too.
    return jax.tree.map(lambda a: a.astype(np.int32) if np.ndim(a) and a.dtype != bool else a, plan)


def _find_fronts(rows: np.ndarray, columns: np.ndarray, n_rows: int, size: int) -> _Fronts:
    entries = (np.ones(len(rows)), (rows, columns))
    steps = _group_into_steps(scipy.sparse.csr_array(entries, shape=(n_rows, size)))

    count, width = len(steps), max(len(step.pivots + step.boundary) for step in steps)
    fronts, inputs = np.full((count + 1, width), size), np.full((count, _INPUTS), count)
    row_step, row_slot = np.full(n_rows, count), np.zeros(n_rows, int)
    for index, step in enumerate(steps):
        fronts[index, : len(step.pivots + step.boundary)] = step.pivots + step.boundary
        inputs[index, : len(step.inputs)] = step.inputs
        row_step[step.rows], row_slot[step.rows] = index, np.arange(len(step.rows))

    keys = (np.arange(count + 1)[:, None] * (size + 1) + fronts).ravel()
    sorter = np.argsort(keys)

    def place(step: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Where a column lies in a step's front, or `width` if it is not there."""
        wanted = step * (size + 1) + column
        found = sorter[np.searchsorted(keys, wanted, sorter=sorter)]
        return np.where((keys[found] == wanted) & (column < size), found % width, width)

    return _Fronts(
        columns=fronts[:-1],
        is_pivot=np.arange(width) < np.array([len(step.pivots) for step in steps])[:, None],
        inputs=inputs,
        input_columns=place(inputs[:, :, None], fronts[:-1, None, :]),
        height=max(1, *(len(step.rows) for step in steps)),
        slots=(row_step[rows], row_slot[rows], place(row_step[rows], columns)),
    )


@pytree
class _FrontalTriangle:
    """A triangle R, as a product of small ones that each act on a front's columns."""

    triangles: jax.Array
    columns: jax.Array

    @classmethod
    def of(cls, plan: _Fronts, values: jax.Array, diagonal: jax.Array) -> "_FrontalTriangle":
        (count, width), dtype, roots = plan.columns.shape, diagonal.dtype, jnp.sqrt(diagonal)
        blocks = jnp.zeros((count, plan.height, width), dtype).at[plan.slots].add(values)

        def eliminate(leftovers: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
            index, block, pivots, is_pivot, inputs, input_columns = step
            absorbed = jnp.take_along_axis(
                leftovers[inputs], input_columns[:, None, :], axis=2, mode="fill", fill_value=0
            )
            stack = jnp.concatenate([jnp.diag(pivots), block, absorbed.reshape(-1, width)])
            triangle = linalg.qr(stack, mode="r")
            leftovers = leftovers.at[index].set(jnp.where(is_pivot[:, None], 0, triangle))
            return leftovers, jnp.where(is_pivot[:, None], triangle, jnp.eye(width, dtype=dtype))

        if count == 1:
            stack = jnp.concatenate([jnp.diag(roots), blocks[0]])
            return cls(linalg.qr(stack, mode="r")[None], jnp.asarray(plan.columns))
        pivots = jnp.where(plan.is_pivot, jnp.append(roots, 0)[plan.columns], 0)
        steps = (np.arange(count), blocks, pivots, plan.is_pivot, plan.inputs, plan.input_columns)
        _, triangles = jax.lax.scan(eliminate, jnp.zeros((count + 1, width, width), dtype), steps)
        return cls(triangles, jnp.asarray(plan.columns))

    def substitute(self, rhs: jax.Array, forward: bool) -> jax.Array:
        """Solve with R' (forward) or with R, for a right-hand side of shape (size, q)."""
        if len(self.triangles) == 1:  # A single front holds the columns in their own order.
            return linalg.solve_triangular(self.triangles[0], rhs, int(forward), lower=False)

        def step(padded: jax.Array, front: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            triangle, where = front
            solved = linalg.solve_triangular(triangle, padded[where], int(forward), lower=False)
            return padded.at[where].set(solved), None

        padded, fronts = jnp.pad(rhs, ((0, 1), (0, 0))), (self.triangles, self.columns)
        return jax.lax.scan(step, padded, fronts, reverse=not forward)[0][:-1]


@pytree
class Factor:
    """R' (I + V V') R, with R a sparse triangle and V = basis * singular values.

    Every method takes an array of shape (size,) or (size, q). The inverse is F'F, and comes in two
    halves, of which the second damps what the first loses to cancellation.
    """

    triangle: _FrontalTriangle | BandedTriangle
    basis: jax.Array
    shrinkage: jax.Array

    def _shrink(self, half: jax.Array) -> jax.Array:
        if not self.shrinkage.size:
            return half
        return half - self.basis @ (self.shrinkage[:, None] * (self.basis.T @ half))

    def whiten(self, rhs: jax.Array) -> jax.Array:
        """F rhs."""
        half = self.triangle.substitute(rhs.reshape(len(rhs), -1), forward=True)
        return self._shrink(half).reshape(rhs.shape)

    def unwhiten(self, half: jax.Array) -> jax.Array:
        """F' half."""
        shrunk = self._shrink(half.reshape(len(half), -1))
        return self.triangle.substitute(shrunk, forward=False).reshape(half.shape)

    def solve(self, rhs: jax.Array) -> jax.Array:
        """The solution for this right-hand side."""
        return self.unwhiten(self.whiten(rhs))


def factorise(pattern: Frozen, values: jax.Array, diagonal: jax.Array) -> Factor:
    """Factorise diag(`diagonal`) + A'A, for A with `values` at `pattern` (rows, columns, shape)."""
    plan, dtype = _plan(pattern), diagonal.dtype
    short = values[plan.short] if plan.n_long else values
    triangle: _FrontalTriangle | BandedTriangle
    if isinstance(plan.layout, Band):
        triangle = BandedTriangle.of(plan.layout, short, diagonal)
    else:
        triangle = _FrontalTriangle.of(plan.layout, short, diagonal)
    long_rows = jnp.zeros((len(diagonal), plan.n_long), dtype)
    if not plan.n_long:
        return Factor(triangle, long_rows, jnp.zeros(0, dtype))
    long_rows = long_rows.at[pattern.values[1], plan.long_rows].add(values, mode="drop")
    whitened = triangle.substitute(long_rows, forward=True)
    basis, singular_values, _ = linalg.svd(whitened, full_matrices=False)
    return Factor(triangle, basis, 1 - 1 / jnp.hypot(1, singular_values))
