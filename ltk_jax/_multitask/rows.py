"""Rows that belong to tasks, in any order and any number per task."""

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.risk import Risk
from ltk_jax._multitask.layout import Layout


def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


@pytree
class TaskRows:
    """The features X (m, d), the same rows in tiles padded with zeros, and their squared norms."""

    X: jax.Array
    tiled: jax.Array
    squares: jax.Array
    layout: Layout

    @classmethod
    def of(cls, X: jax.Array, layout: Layout) -> "TaskRows":
        tiled = jnp.where(layout.source[..., None] < len(X), _take(X, layout.source), 0)
        return cls(X, tiled, jnp.einsum("md,md->m", X, X), layout)

    @property
    def n_tasks(self) -> int:
        return len(self.layout.sizes)

    def holding(self, X: jax.Array) -> "TaskRows":
        return self.of(X, self.layout)

    def totals(self, values: jax.Array) -> jax.Array:
        """The sum over each task's rows."""
        return jax.ops.segment_sum(values, self.layout.task, self.n_tasks)

    def spread(self, values: jax.Array) -> jax.Array:
        """Each task's entry, repeated for its rows."""
        return _take(values, self.layout.task)

    def centred(self, weight: jax.Array) -> tuple["TaskRows", jax.Array]:
        """The rows less their task's weighted mean, and those means: 0 where there is no weight."""
        means = divide(self.collect(weight), self.totals(weight)[:, None])
        return self.holding(self.X - self.spread(means)), means

    def predict(self, coef: jax.Array) -> jax.Array:
        """<w_t, x_i> for each row i and its task t."""
        owner = self.layout.owner
        values = jnp.einsum("tnd,td->tn", self.tiled, coef if owner is None else _take(coef, owner))
        return _take(values.ravel(), self.layout.place)

    def collect(self, values: jax.Array) -> jax.Array:
        """The transpose of `predict`: (m,) to (T, d)."""
        sums = jnp.einsum("tn,tnd->td", _take(values, self.layout.source), self.tiled)
        owner = self.layout.owner
        return sums if owner is None else jax.ops.segment_sum(sums, owner, self.n_tasks)

    def blocks(self, tasks: jax.Array, skip: jax.Array | int, height: int) -> jax.Array:
        """For each of `tasks`, `height` of its rows after the first `skip`, padded with zeros."""
        rank = jnp.reshape(skip, (-1, 1)) + jnp.arange(height)
        flat, layout = self.tiled.reshape(-1, self.X.shape[1]), self.layout
        real = rank < layout.sizes[tasks, None]
        return jnp.where(real[..., None], _take(flat, layout.first[tasks, None] + rank), 0)

    def grams(self, tasks: jax.Array | None = None) -> jax.Array:
        """X_t'X_t for every task, or for a few, whose rows are tiled anew to save memory."""
        tiled, owner, count = self.tiled, self.layout.owner, self.n_tasks
        if tasks is not None:
            m, count = len(self.X), len(tasks)
            height = -(-m // count)
            needed = -(-self.layout.sizes[tasks] // height)
            ends, index = jnp.cumsum(needed), jnp.arange(count + m // height)
            owner = jnp.minimum(jnp.searchsorted(ends, index, side="right"), count - 1)
            tiled = self.blocks(tasks[owner], (index - (ends - needed)[owner]) * height, height)
        products = tiled.mT @ tiled
        return products if owner is None else jax.ops.segment_sum(products, owner, count)


@pytree
class TaskRisk(Risk):
    """A `Risk` of one output, with an intercept for each task if it has any.

    `y` and `weight` are (m,): on a CPU, XLA sums over (m, 1) one entry at a time.
    """

    task: jax.Array
    n_tasks: int = static()

    def totals(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, self.task, self.n_tasks)

    def feasible(self, dual: jax.Array) -> jax.Array:
        """As for one intercept, but the sum is zero within every task."""
        dual = self.join(self.split(dual))
        if not self.fit_intercept:
            return dual
        parts = jnp.maximum(jnp.stack([dual, -dual], axis=1), 0)
        totals = self.totals(parts)
        kept = parts * divide(jnp.min(totals, axis=1, keepdims=True), totals)[self.task]
        return kept[:, 0] - kept[:, 1]

    def first_intercepts(self, earlier: jax.Array | None) -> jax.Array:
        """Where a solve starts, (T,). A task with one class starts where its loss has vanished."""
        weight, y = self.weight, self.y
        mass = self.totals(weight) * self.fit_intercept
        guess = divide(self.totals(weight * y), mass)
        if earlier is not None:
            guess = jnp.where(mass > 0, earlier, 0)
        if self.loss._curvature is not None:
            return guess
        positive, negative = (self.totals(weight * (y == label)) > 0 for label in (1, -1))
        far = -2 * np.log(float(jnp.finfo(y.dtype).eps)).item() * self.fit_intercept
        return jnp.where(positive == negative, guess, jnp.where(positive, far, -far))
