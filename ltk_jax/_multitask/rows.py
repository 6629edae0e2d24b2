"""Rows that belong to tasks, in any order and any number per task."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._jax import divide, pytree, static
from ltk_jax._risk import Risk

# Up to this many columns every task is factored alike, so one program serves any task sizes.
_NARROW = 64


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


@pytree
class TaskRows:
    """The features X (m, d), and each row's task (m,). `tiers` runs from large tasks to small."""

    X: jax.Array
    task: jax.Array
    n_tasks: int = static()
    tiers: tuple[Tier, ...] = static()

    def holding(self, X: jax.Array) -> "TaskRows":
        return dataclasses.replace(self, X=X)

    def totals(self, values: jax.Array) -> jax.Array:
        """The sum over each task's rows."""
        return jax.ops.segment_sum(values, self.task, self.n_tasks)

    def spread(self, values: jax.Array) -> jax.Array:
        """Each task's entry, repeated for its rows."""
        return values.at[self.task].get(mode="clip", wrap_negative_indices=False)

    def centred(self, weight: jax.Array) -> tuple["TaskRows", jax.Array]:
        """The rows less their task's weighted mean, and those means: 0 where there is no weight."""
        means = divide(self.totals(weight[:, None] * self.X), self.totals(weight)[:, None])
        return self.holding(self.X - self.spread(means)), means

    def predict(self, coef: jax.Array) -> jax.Array:
        """<w_t, x_i> for each row i and its task t."""
        return jnp.sum(self.X * self.spread(coef), axis=1)

    def collect(self, values: jax.Array) -> jax.Array:
        """The transpose of `predict`: (m,) to (T, d)."""
        return self.totals(values[:, None] * self.X)

    def sizes(self) -> jax.Array:
        return self.totals(jnp.ones_like(self.task))

    def tiles(self, tasks: jax.Array, skip: jax.Array | int, height: int) -> jax.Array:
        """For each of `tasks`, `height` of its rows after the first `skip`, padded with zeros."""
        sizes = self.sizes()
        place = jnp.reshape(skip, (-1, 1)) + jnp.arange(height)
        first = (jnp.cumsum(sizes) - sizes)[tasks, None]
        slots = jnp.argsort(self.task).at[first + place].get(mode="clip")
        return jnp.where((place < sizes[tasks, None])[..., None], self.X[slots], 0)

    def grams(self, tasks: jax.Array) -> jax.Array:
        """X_t'X_t for each of `tasks`. A large task spans many tiles, which bounds the padding."""
        m, count = len(self.task), len(tasks)
        height = -(-m // count)
        needed = -(-self.sizes()[tasks] // height)
        ends, index = jnp.cumsum(needed), jnp.arange(count + m // height)
        owner = jnp.minimum(jnp.searchsorted(ends, index, side="right"), count - 1)
        tiled = self.tiles(tasks[owner], (index - (ends - needed)[owner]) * height, height)
        return jax.ops.segment_sum(tiled.mT @ tiled, owner, count)


@pytree
class TaskRisk(Risk):
    """A `Risk` of one output, with an intercept for each task if it has any."""

    task: jax.Array
    n_tasks: int = static()

    def totals(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, self.task, self.n_tasks)

    def feasible(self, dual: jax.Array) -> jax.Array:
        """As for one intercept, but the sum is zero within every task."""
        dual = self.join(self.split(dual))
        if not self.fit_intercept:
            return dual
        parts = jnp.maximum(jnp.hstack([dual, -dual]), 0)
        totals = self.totals(parts)
        kept = parts * divide(jnp.min(totals, axis=1, keepdims=True), totals)[self.task]
        return kept[:, :1] - kept[:, 1:]

    def first_intercepts(self, earlier: jax.Array | None) -> jax.Array:
        """Where a solve starts, (T,). A task with one class starts where its loss has vanished."""
        weight, y = self.weight[:, 0], self.y[:, 0]
        mass = self.totals(weight) * self.fit_intercept
        guess = divide(self.totals(weight * y), mass)
        if earlier is not None:
            guess = jnp.where(mass > 0, earlier, 0)
        if self.loss._curvature is not None:
            return guess
        positive, negative = (self.totals(weight * (y == label)) > 0 for label in (1, -1))
        far = -2 * np.log(float(jnp.finfo(y.dtype).eps)).item() * self.fit_intercept
        return jnp.where(positive == negative, guess, jnp.where(positive, far, -far))
