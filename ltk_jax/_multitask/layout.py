"""Where each task's rows lie: in tiles of equal height, each of which belongs to one task.

The solvers hold every row's numbers in that shape, since products with tiles are many times
quicker than gathering and scattering rows. A large task spans many tiles, so padding, which has no
weight, at most doubles the rows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import inverse_permutation, namespace
from ltk_jax._base.inputs import is_traced
from ltk_jax._base.pytrees import pytree, static

# Up to this many columns every task is factored alike, so one program serves any task sizes.
_NARROW = 64
# Looking up a tile's task costs as much as this many rows.
_TILE_COST = 14


class Tier(NamedTuple):
    """Tasks that are factored together, none with more than `height` rows."""

    n_tasks: int
    height: int


def plan_tiers(sizes: np.ndarray | None, n_tasks: int, m: int, d: int) -> tuple[Tier, ...]:
    """The cheapest split into large and small tasks, in powers of two so that programs are reused.

    `sizes` is the number of rows in each task, or None if that is being traced.
    """
    if sizes is None or d <= _NARROW:
        return (Tier(n_tasks, m),)
    heights = np.minimum(2 ** np.ceil(np.log2(np.sort(sizes)[::-1].clip(1))).astype(int), m)
    plans: list[tuple[Tier, ...]] = [(Tier(n_tasks, int(heights[0])),)]
    for large in 2 ** np.arange((n_tasks - 1).bit_length()):
        small = Tier(int(n_tasks - large), int(heights[large]))
        plans.append((Tier(int(large), int(heights[0])), small))
    return min(plans, key=lambda plan: len(plan) * sum(n * min(h, d) for n, h in plan))


def take(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(values).at[index].get(mode="clip", wrap_negative_indices=False)


def task_sums(task: Any, values: Any, n_tasks: int) -> Any:
    """The sum of `values` over each task's rows, or with None their number, in either namespace."""
    xp = namespace(task, values)
    return xp.bincount(task, values, **{"length" if xp is jnp else "minlength": n_tasks})


def _narrowed(task: Any, n_tasks: int) -> Any:
    """NumPy sorts integers of 16 bits in linear time."""
    return task.astype(np.int16) if n_tasks < 2**15 else task


@pytree
class TaskLayout:
    """The shapes depend on m, T and whether all tasks have one size, but not on the sizes.

    Attributes:
        sizes: Each task's number of rows, (T,).
        first: Each task's first place in the flattened tiles, (T,). Its other rows follow.
        place: Each row's place there, (m,).
        source: The row in each place, (tiles, height), or m for padding.
        owner: Each tile's task, or None if tile t is the whole of task t.
        tiers: From large tasks to small.
    """

    sizes: jax.Array
    first: jax.Array
    place: jax.Array
    source: jax.Array
    owner: jax.Array | None
    tiers: tuple[Tier, ...] = static()

    @classmethod
    def of(cls, task: Any, n_tasks: int, d: int) -> "TaskLayout":
        """`task` is a NumPy array, which sorts much faster, or else is being traced."""
        m, traced = len(task), is_traced(task)
        xp: Any = jnp if traced else np
        task = xp.maximum(task, 0)
        sizes = task_sums(task, None, n_tasks)
        even = not traced and sizes.min() == sizes.max()
        tiers: tuple[Tier, ...]
        if even:
            height, count, tiers = m // n_tasks, n_tasks, (Tier(n_tasks, m // n_tasks),)
        else:
            height = math.ceil(min(m / n_tasks, math.sqrt(_TILE_COST * m / n_tasks)))
            count = min(n_tasks, m) + max(m - n_tasks, 0) // height
            tiers = plan_tiers(None if traced else np.asarray(sizes), n_tasks, m, d)

        needed = -(-sizes // height)
        ends, starts = xp.cumsum(needed), xp.cumsum(sizes) - sizes
        first, order = (ends - needed) * height, xp.argsort(_narrowed(task, n_tasks), stable=True)
        owner = xp.minimum(xp.searchsorted(ends, xp.arange(count), side="right"), n_tasks - 1)
        rank = xp.arange(count * height).reshape(count, height) - first[owner, None]
        source = order[xp.minimum(starts[owner, None] + rank, m - 1)]
        source = xp.where(rank < sizes[owner, None], source, m)
        place = inverse_permutation(order) + (first - starts)[task]
        layout = cls(sizes, first, place, source, None if even else owner, tiers)
        return jax.tree.map(lambda index: index.astype(np.int32), layout)

    @property
    def n_tasks(self) -> int:
        return len(self.sizes)

    def tile(self, values: jax.Array) -> jax.Array:
        """From (m, ...) to (tiles, height, ...). The padding repeats the last row."""
        return take(values, self.source)

    def untile(self, values: jax.Array) -> jax.Array:
        values = jnp.broadcast_to(values, self.source.shape + values.shape[2:])
        return take(values.reshape(-1, *values.shape[2:]), self.place)

    def spread(self, values: jax.Array) -> jax.Array:
        """From an entry for each task, (T, ...), to one for each row, (tiles, 1, ...)."""
        return (values if self.owner is None else take(values, self.owner))[:, None]

    def by_task(self, sums: jax.Array) -> jax.Array:
        """From a sum over each tile to a sum over each task."""
        return sums if self.owner is None else jax.ops.segment_sum(sums, self.owner, self.n_tasks)

    def totals(self, values: jax.Array) -> jax.Array:
        """The transpose of `spread`."""
        return self.by_task(jnp.sum(values, axis=1))
