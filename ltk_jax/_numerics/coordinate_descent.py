"""The least of a quadratic plus gamma times a sum of norms, by cyclic coordinate descent.

A group takes one proximal gradient step in its turn. Every few sweeps, Anderson's extrapolation is
tried, and the gradient says which zeros the next sweeps can pass over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree, select, static
from ltk_jax._numerics.scalar_loops import at, put, tabulated

_SWEEPS, _MEMORY = 5, 10  # the sweeps between extrapolations, and those that each draws on
_FIRST = np.int32(0)


class Position(NamedTuple):
    """A point, and the quadratic's gradient there."""

    x: jax.Array
    gradient: jax.Array


@pytree
class Norms:
    """The sum of the norms of runs of coordinates, which may have to be `positive`.

    Attributes:
        runs: Each coordinate's run, counting up from 0. With None, each is its own.
        edges: Where each run starts, and then where the last one ends.
    """

    runs: jax.Array | None
    edges: jax.Array | None
    positive: bool = static()

    @classmethod
    def of(cls, labels: jax.Array | None, positive: bool) -> "Norms":
        """Neighbours with one label form a run."""
        if labels is None:
            return cls(None, None, positive)
        runs = jnp.cumsum(jnp.diff(labels, prepend=labels[:1]) != 0, dtype="int32")
        ends = jnp.arange(1, len(runs) + 1, dtype="int32")
        return cls(runs, jnp.zeros(len(runs) + 1, "int32").at[runs + 1].max(ends), positive)

    def ends(self, run: jax.Array) -> tuple[jax.Array, jax.Array]:
        assert self.edges is not None
        return at(self.edges, run), at(self.edges, run + 1)

    def bounds(
        self, entry: Callable[..., jax.Array], size: jax.Array, zeros: jax.Array
    ) -> jax.Array:
        """Gershgorin's, on each run's block of a matrix with that `entry`(i, j)."""
        if (runs := self.runs) is None:
            return tabulated(lambda j: entry(j, j), size, zeros)

        def row_sum(j: jax.Array) -> jax.Array:
            ends = self.ends(at(runs, j))
            return lax.fori_loop(*ends, lambda i, total: total + lax.abs(entry(i, j)), zeros[0])

        return jax.ops.segment_max(tabulated(row_sum, size, zeros), runs, len(runs))[runs]

    def each(self, x: jax.Array) -> jax.Array:
        if self.runs is None:
            return jnp.abs(x)
        return root(jax.ops.segment_sum(x**2, self.runs, len(x), mode="promise_in_bounds"))

    def change(self, old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.sum(self.each(new) - self.each(old))

    def violation(self, point: Position, gamma: jax.Array) -> jax.Array:
        """How far any run is from its condition for a minimum, as a share of gamma."""
        return jnp.max(self.violations(point, gamma))

    def violations(self, point: Position, gamma: jax.Array) -> jax.Array:
        """Each run's. It is negative only for one that may stay at zero."""
        x, pull, sizes = point.x, -point.gradient / gamma, self.each(point.x)
        if self.positive:
            pull = jnp.where(x > 0, pull, jnp.maximum(pull, 0) + (x < 0))
        excess = self.each(pull - divide(x, sizes if self.runs is None else sizes[self.runs]))
        return jnp.where(sizes > 0, excess, excess - 1)


class Hessian(Protocol):
    """H, on the first `size` coordinates. An image is whatever it keeps of a sum of moves."""

    @property
    def size(self) -> jax.Array: ...

    def curvatures(self, norms: Norms) -> jax.Array:
        """For each coordinate, at least the largest eigenvalue of its run's block."""

    def blank(self) -> Any:
        """The image of no move."""

    def moved(self, image: Any, j: jax.Array, move: jax.Array) -> Any: ...

    def slope(self, image: Any, j: jax.Array) -> jax.Array:
        """Entry j of H times the moves."""

    def slopes(self, image: Any) -> jax.Array: ...


class TiledHessian(NamedTuple):
    """`rows`[c, j] is the c-th part of row j. Only moves are summed, so float32 will do for it."""

    rows: jax.Array
    n_tiles: jax.Array

    @property
    def size(self) -> jax.Array:
        return self.n_tiles * self.rows.shape[2]

    def curvatures(self, norms: Norms) -> jax.Array:
        rows, width = self.rows, np.int32(self.rows.shape[2])
        zeros = jnp.zeros(rows.shape[1], rows.dtype)
        return norms.bounds(lambda i, j: at(rows, i // width, j, i % width), self.size, zeros)

    def blank(self) -> jax.Array:
        return jnp.zeros_like(self.rows[:, 0])

    def moved(self, image: jax.Array, j: jax.Array, move: jax.Array) -> jax.Array:
        def add(c: jax.Array, image: jax.Array) -> jax.Array:
            return put(image, at(image, c) + move.astype(image.dtype) * at(self.rows, c, j), c)

        return lax.fori_loop(_FIRST, lax.select(move == 0, _FIRST, self.n_tiles), add, image)

    def slope(self, image: jax.Array, j: jax.Array) -> jax.Array:
        width = np.int32(image.shape[1])
        return at(image, lax.div(j, width), lax.rem(j, width))

    def slopes(self, image: jax.Array) -> jax.Array:
        return image.ravel()


class FactoredHessian(NamedTuple):
    """F F' + diag(`ridges`). An image is F' times the moves, and those.

    Each row of the `factor` F is folded, so that its lanes are summed side by side.
    """

    factor: jax.Array
    size: jax.Array
    ridges: jax.Array
    known_curvatures: jax.Array | None = None

    def curvatures(self, norms: Norms) -> jax.Array:
        if self.known_curvatures is not None:
            return self.known_curvatures
        F = self.factor

        def entry(i: jax.Array, j: jax.Array) -> jax.Array:
            return self._times(i, lambda c: at(F, j, c)) + (i == j) * at(self.ridges, j)

        return norms.bounds(entry, self.size, jnp.zeros_like(self.ridges))

    def _times(self, j: jax.Array, part: Callable[[jax.Array], jax.Array]) -> jax.Array:
        F, count = self.factor, jnp.full_like(j, self.factor.shape[1])
        zeros = jnp.zeros(F.shape[2], F.dtype)
        return jnp.sum(lax.fori_loop(_FIRST, count, lambda c, x: x + at(F, j, c) * part(c), zeros))

    def blank(self) -> Any:
        return jnp.zeros_like(self.factor[0]), jnp.zeros_like(self.ridges)

    def moved(self, image: Any, j: jax.Array, move: jax.Array) -> Any:
        (total, moves), move = image, move.astype(self.factor.dtype)
        turns = lax.select(move == 0, _FIRST, _FIRST + 1)
        total = lax.fori_loop(_FIRST, turns, lambda _, x: x + move * at(self.factor, j), total)
        return total, put(moves, at(moves, j) + move, j)

    def slope(self, image: Any, j: jax.Array) -> jax.Array:
        return self._times(j, lambda c: at(image[0], c)) + at(self.ridges, j) * at(image[1], j)

    def slopes(self, image: Any) -> jax.Array:
        return tabulated(lambda j: self.slope(image, j), self.size, jnp.zeros_like(self.ridges))


class Quadratic(NamedTuple):
    """`lengths` holds each coordinate's step length, or 0 where it has no curvature."""

    hessian: Hessian
    norms: Norms
    lengths: jax.Array

    @classmethod
    def of(cls, hessian: Hessian, norms: Norms, dtype: np.dtype) -> "Quadratic":
        curvatures = hessian.curvatures(norms).astype(dtype)
        return cls(hessian, norms, jnp.where(curvatures > 0, divide(1, curvatures), 0))

    def times(self, x: jax.Array) -> jax.Array:
        H = self.hessian
        image = lax.fori_loop(_FIRST, H.size, lambda j, y: H.moved(y, j, at(x, j)), H.blank())
        return H.slopes(image).astype(x.dtype)

    def live_runs(self, point: Position, gamma: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A list of those that are not at rest at zero, and its length."""
        size, runs = self.hessian.size, self.norms.runs
        is_live = (self.norms.violations(point, gamma) >= 0).astype("int32")

        def add(run: jax.Array, state: Any) -> Any:
            return put(state[0], run, state[1]), state[1] + at(is_live, run)

        count = size if runs is None else at(runs, size - 1) + 1
        return lax.fori_loop(_FIRST, count, add, (jnp.zeros_like(is_live), _FIRST))

    def sweep(
        self, old: jax.Array, image: Any, gradient: jax.Array, gamma: jax.Array, live: Any
    ) -> Any:
        """x and the image after a step for each `live` run. The image's moves follow `gradient`.

        The old x is only read and the new one only written, so that XLA copies neither.
        """
        (H, norms, lengths), zero = self, jnp.zeros_like(gamma)

        def target(j: jax.Array, image: Any) -> jax.Array:
            slope = at(gradient, j) + H.slope(image, j).astype(old.dtype)
            value = at(old, j) - at(lengths, j) * slope
            return lax.max(value, zero) if norms.positive else value

        def moved(j: jax.Array, value: jax.Array, state: Any) -> Any:
            x = put(state[0], value, j)
            return x, H.moved(state[1], j, at(x, j) - at(old, j))

        def of_coordinate(j: jax.Array, state: Any) -> Any:
            value, shift = target(j, state[1]), gamma * at(lengths, j)
            return moved(j, value - lax.clamp(-shift, value, shift), state)

        def of_run(run: jax.Array, state: Any) -> Any:
            ends, image = norms.ends(run), state[1]
            x = lax.fori_loop(*ends, lambda j, x: put(x, target(j, image), j), state[0])
            size = lax.sqrt(lax.fori_loop(*ends, lambda j, total: total + at(x, j) ** 2, zero))
            shift = gamma * at(lengths, ends[0])

            def shrink(j: jax.Array, state: Any) -> Any:
                kept = at(state[0], j) * (1 - shift / size)
                return moved(j, lax.select(size > shift, kept, zero), state)

            return lax.fori_loop(*ends, shrink, (x, image))

        step = of_coordinate if norms.runs is None else of_run
        return lax.fori_loop(_FIRST, live[1], lambda i, x: step(at(live[0], i), x), (old, image))


class _History(NamedTuple):
    """The ends of the last sweeps, in a ring; their steps, and the inner products of those."""

    ends: jax.Array
    steps: jax.Array
    gram: jax.Array

    def after(self, start: jax.Array, end: jax.Array, place: jax.Array) -> "_History":
        steps = put(self.steps, step := end - start, place)
        row = product(steps, step)
        gram = lax.dynamic_update_index_in_dim(put(self.gram, row, place), row, place, 1)
        return _History(put(self.ends, end, place), steps, gram)

    def shares(self) -> jax.Array:
        """Those of the mean whose step is least. A call to LAPACK would break the nest of loops."""
        identity = np.eye(len(self.gram), dtype=self.gram.dtype)
        sizes, eps = jnp.sum(self.gram * identity, axis=1), jnp.finfo(self.gram.dtype).eps
        gram = self.gram + jnp.where(sizes > 0, 1000 * eps * sizes, 1) * identity

        def eliminate(i: jax.Array, system: jax.Array) -> jax.Array:
            row = at(system, i) / at(system, i, i)
            return put(system - lax.dynamic_index_in_dim(system, i, 1) * row, row, i)

        system = jnp.column_stack([gram, (sizes > 0).astype(gram.dtype)])
        shares = lax.fori_loop(_FIRST, np.int32(len(gram)), eliminate, system)[:, -1]
        return shares / jnp.sum(shares)

    def extrapolated(self, last: Position, model: Quadratic, gamma: jax.Array) -> Position:
        """That mean, if it is lower than the `last` point."""
        move, norms = product(self.shares(), self.ends - last.x), model.norms
        new = Position(last.x + move, last.gradient + model.times(move))
        change = product(move, last.gradient + new.gradient) / 2
        is_lower = change + gamma * norms.change(last.x, new.x) < 0
        return select(is_lower & ~jnp.any(new.x < 0) if norms.positive else is_lower, new, last)


def minimise(
    model: Quadratic, start: Position, gamma: jax.Array, goal: jax.Array, budget: jax.Array
) -> tuple[Position, jax.Array]:
    """Go on until the `violation` is at most `goal`. Also gives what is left of so many sweeps."""
    State = tuple[Position, _History, jax.Array, jax.Array]
    eps = jnp.finfo(gamma.dtype).eps

    def advance(state: State) -> State:
        start, history, _, count = state
        live = model.live_runs(start, gamma)

        def sweep(turn: jax.Array, state: Any) -> Any:
            x, image = model.sweep(state[0], state[1], start.gradient, gamma, live)
            return x, image, state[2].after(state[0], x, lax.rem(turn, np.int32(_MEMORY)))

        first = start.x, model.hessian.blank(), history
        x, image, history = lax.fori_loop(count, count + _SWEEPS, sweep, first)
        last = Position(x, start.gradient + model.hessian.slopes(image).astype(x.dtype))
        is_moving = jnp.any(jnp.abs(last.x - start.x) > 8 * eps * jnp.abs(last.x))
        goes_on = is_moving & (model.norms.violation(last, gamma) > goal)
        goes_on &= count + _SWEEPS < budget
        # Only a sweep leaves exact zeros.
        last = lax.fori_loop(
            0, goes_on.astype(int), lambda _, x: history.extrapolated(x, model, gamma), last
        )
        return last, history, goes_on, count + _SWEEPS

    blank = jnp.zeros((_MEMORY, len(start.x)), gamma.dtype)
    history = _History(blank, blank, jnp.zeros((_MEMORY, _MEMORY), gamma.dtype))
    first: Any = start, history, (model.norms.violation(start, gamma) > goal) & (budget > 0), _FIRST
    last, _, _, count = lax.while_loop(lambda state: state[2], advance, first)
    return last, budget - count
