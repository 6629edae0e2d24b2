"""A tree that sorts rows into leaves of neighbours, as a kernel sees them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax._base.compiling import compiled
from ltk_jax._base.pytrees import pytree
from ltk_jax._leaves.rows import ahead, take, tiles
from ltk_jax.kernels import Gaussian, Kernel, Linear, Scaled
from ltk_jax.kernels._measures import RowPairs, rounded
from ltk_jax.kernels._transforms import Transform

_TILE = 2048  # rows that are placed at once, and that a direction is found from
_FEW = 64  # rows, which NumPy places sooner than a program could a tile
_MOST_AXES, _WIDE = 32, 256
_FILL = 0.97  # Leaves have room to spare, so that a cut can move to a gap.


def _seen(kernel: Kernel, pairs: RowPairs) -> list[jax.Array]:
    if isinstance(kernel, Transform):
        return _seen(kernel.kernel, kernel._pairs(pairs))
    if isinstance(kernel, Scaled):
        return [kernel.variance**0.5 * x for x in _seen(kernel.kernel, pairs)]
    if kernel._children() or isinstance(kernel, Linear):
        return [x for child in kernel._children() for x in _seen(child, pairs)]
    rate: Any = getattr(kernel, "omega", 1)
    return [rounded(pairs.scaled(pairs.X)) * (rate**0.5 if type(kernel) is Gaussian else rate)]


def coordinates(kernel: Kernel, rows: Any) -> Any:
    """The rows as each term that is not linear sees them, side by side: close rows are alike."""
    return namespace(kernel, rows).hstack(_seen(kernel, RowPairs(rows, None)) or [rounded(rows)])


_on_device = compiled()(coordinates)


def principal_axes(points: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of them, as columns."""
    if not np.isfinite(points).all():
        raise ValueError("X holds NaN or infinity: drop or fill those entries.")
    centred = points - points.mean(axis=0, dtype=float)
    if centred.shape[1] > _WIDE:  # A randomised range finder, whose cost is linear in the width.
        span = centred.T @ np.random.default_rng(0).normal(size=(len(centred), 2 * count))
        for _ in range(2):
            span = np.linalg.qr(centred.T @ (centred @ span))[0]
        return span @ principal_axes(centred @ span, count)
    return np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count]


@pytree
class Chart:
    """A kernel's `coordinates`, less an `origin`, along their first few principal `axes`."""

    kernel: Kernel
    origin: Any
    axes: Any

    @classmethod
    def of(cls, kernel: Kernel, X: Any, rows: np.ndarray, dtype: Any) -> Self:
        """From the first of the `rows`."""
        points = np.asarray(_on_device(kernel, take(X, np.resize(rows, _TILE), dtype)))
        return cls(kernel, points.mean(axis=0), principal_axes(points, _MOST_AXES).astype(dtype))

    def place(self, coordinates: Any) -> Any:
        return (coordinates - self.origin) @ self.axes

    def of_table(self, X: Any, rows: np.ndarray) -> np.ndarray:
        if len(rows) <= _FEW:
            points = coordinates(self.kernel, take(X, rows, self.axes.dtype))
            return np.asarray(self.place(points), np.float32)
        found = np.empty((len(rows), self.axes.shape[1]), np.float32)
        placed = (
            (own, _on_device(self.kernel, take(X, rows[tile], self.axes.dtype)))
            for own, tile in tiles(np.arange(len(rows)), _TILE)
        )
        for own, points in ahead(placed):
            found[own] = self.place(points)[: len(own)]
        return found


def _cut(heights: np.ndarray, size: int) -> int:
    """How many of these sorted heights lie below a cut that wastes no leaf and parts no copies."""
    n, gaps = len(heights), np.diff(heights)
    gaps[gaps < 1e-5 * (heights[-1] - heights[0])] = 0  # Rounding must not carry a row across.
    leaves = -(-n // size)
    low = leaves // 2
    even, slack = n * low // leaves, int((1 - _FILL) * size / 2)
    first, last = max(n - (leaves - low) * size, even - slack, 1), min(low * size, even + slack)
    if (window := gaps[first - 1 : last]).any():
        return first + int(window.argmax())
    cuts = np.flatnonzero(gaps) + 1
    nearest = cuts[np.abs(cuts - even).argmin()] if len(cuts) else even
    return int(nearest) if abs(nearest - even) < size else even


@pytree
class Partition:
    """The leaves and the landmarks of a table's rows, from `operators.make_partition`.

    Attributes:
        slots: The rows of each leaf, and then -1, (leaves, leaf size).
        landmarks: The rows that carry the low-rank part, (r,).
        chart, directions, thresholds, children: The tree. A node sends a row to its second child
            if the row's place on the chart is above its threshold. Leaf j is the child -1 - j.
    """

    slots: Any
    landmarks: Any
    chart: Chart
    directions: Any
    thresholds: Any
    children: Any

    @classmethod
    def of(cls, kernel: Kernel, X: Any, rows: np.ndarray, size: int, rank: int, dtype: Any) -> Self:
        """Of the `rows`, which are in random order. Each cut is across a principal axis."""
        chart = Chart.of(kernel, X, rows, dtype)
        points = chart.of_table(X, rows)
        nodes: list[Any] = [(0 * points[0], 0.0, [-1, -1])]  # It leads to the first cut, if any.
        leaves: list[np.ndarray] = []
        waiting = [(np.arange(len(rows)), nodes[0][2], slice(2))]
        while waiting:
            own, parent, side = waiting.pop()
            if len(own) <= size:
                leaves.append(rows[own])
                parent[side] = [-len(leaves)] * len(parent[side])
                continue
            direction = principal_axes(points[own[:_TILE]], 1)[:, 0].astype(np.float32)
            parts = np.array_split(own, len(own) // 2**16 + 1)
            heights = np.concatenate([points[part] @ direction for part in parts])
            order = heights.argsort()
            cut = _cut(heights[order], size)
            parent[side] = [len(nodes)] * len(parent[side])
            nodes.append((direction, heights[order[cut - 1 : cut + 1]].mean(), [0, 0]))
            for j, half in enumerate(np.split(order, [cut])):
                waiting.append((own[np.sort(half)], nodes[-1][2], slice(j, j + 1)))
        slots = np.full((len(leaves), size), -1, np.int32)
        for slot, leaf in zip(slots, leaves, strict=True):
            slot[: len(leaf)] = leaf
        # Every leaf has its share of the landmarks.
        landmarks = slots[slots >= 0][np.arange(rank) * len(rows) // rank]
        directions, thresholds, children = map(np.array, zip(*nodes, strict=True))
        tree = directions, thresholds.astype(np.float32), children.astype(np.int32)
        return cls(slots, landmarks, chart, *tree)

    def leaves_of(self, rows: jax.Array) -> jax.Array:
        """The leaf of each row, on the device."""
        return self._leaves_at(self.chart.place(_on_device(self.chart.kernel, rows)))

    def _leaves_at(self, points: Any) -> Any:
        xp = namespace(points, self)

        def descend(nodes: Any) -> Any:
            at = xp.maximum(nodes, 0)
            above = xp.sum(points * self.directions[at], axis=1) > self.thresholds[at]
            return xp.where(nodes < 0, nodes, self.children[at, above.astype(np.int32)])

        nodes = xp.zeros(len(points), np.int32)
        if xp is jnp:
            return -1 - jax.lax.while_loop(lambda nodes: jnp.any(nodes >= 0), descend, nodes)
        while np.any(nodes >= 0):
            nodes = descend(nodes)
        return -1 - nodes

    def sorted(self, X: Any) -> list[tuple[int, np.ndarray]]:
        """Each leaf that some rows of X fall in, with those rows."""
        parts = np.array_split(np.arange(X.shape[0]), X.shape[0] // 2**16 + 1)
        leaves = np.concatenate([self._leaves_at(self.chart.of_table(X, part)) for part in parts])
        order = leaves.argsort(kind="stable")
        found, starts = np.unique(leaves[order], return_index=True)
        return list(zip(found.tolist(), np.split(order, starts[1:]), strict=False))
