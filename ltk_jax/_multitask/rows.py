"""The features and the summed loss of rows that belong to tasks, both held in tiles."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.risk import Risk
from ltk_jax._multitask.layout import TaskLayout, take
from ltk_jax.losses import Pieces


@pytree
class TaskRows:
    """X is (tiles, height, d); or (1, m, d) if every task has the same rows, which broadcasts."""

    X: jax.Array
    layout: TaskLayout

    @property
    def _is_large(self) -> bool:
        """A CPU gives a batch of products one thread, and shares a sum among all, at a cost."""
        return len(self.X) > 1 and self.X.size > 2**22

    def holding(self, X: jax.Array) -> "TaskRows":
        return TaskRows(X, self.layout)

    def predict(self, coef: jax.Array) -> jax.Array:
        """<w_t, x_i> for each row i and its task t."""
        if self._is_large:
            return jnp.sum(self.X * self.layout.spread(coef), axis=2)
        return jnp.einsum("tnd,td->tn", self.X, self.layout.spread(coef)[:, 0])

    def collect(self, values: jax.Array) -> jax.Array:
        """The transpose of `predict`, (T, d)."""
        if self._is_large:
            return self.layout.by_task(jnp.sum(values[..., None] * self.X, axis=1))
        return self.layout.by_task(jnp.einsum("tn,tnd->td", values, self.X))

    def centred(self, weight: jax.Array) -> tuple["TaskRows", jax.Array]:
        """The rows less their task's weighted mean, and those means: 0 where there is no weight."""
        means = divide(self.collect(weight), self.layout.totals(weight)[:, None])
        return self.holding(self.X - self.layout.spread(means)), means

    def blocks(self, tasks: jax.Array, skip: jax.Array | int, height: int) -> jax.Array:
        """For each of `tasks`, `height` of its rows after the first `skip`, padded with zeros."""
        rank = jnp.reshape(skip, (-1, 1)) + jnp.arange(height)
        flat, layout = self.X.reshape(-1, self.X.shape[2]), self.layout
        real = rank < layout.sizes[tasks, None]
        return jnp.where(real[..., None], take(flat, layout.first[tasks, None] + rank), 0)

    def grams(self, tasks: jax.Array | None = None) -> jax.Array:
        """X_t'X_t for every task, or for a few, whose rows are tiled anew to save memory."""
        if tasks is None:
            return self.layout.by_task(self.X.mT @ self.X)
        m, count = len(self.layout.place), len(tasks)
        height = -(-m // count)
        needed = -(-self.layout.sizes[tasks] // height)
        ends, index = jnp.cumsum(needed), jnp.arange(count + m // height)
        owner = jnp.minimum(jnp.searchsorted(ends, index, side="right"), count - 1)
        tiled = self.blocks(tasks[owner], (index - (ends - needed)[owner]) * height, height)
        return jax.ops.segment_sum(tiled.mT @ tiled, owner, count)


@pytree
class TaskRisk(Risk):
    """Q(offset + z), with an intercept for each task or for none. `y` and `weight` are tiles."""

    layout: TaskLayout
    offset: jax.Array | None

    @property
    def pieces(self) -> Pieces:
        pieces = self.loss.pieces(self.y)
        if self.offset is None:
            return pieces
        return pieces._replace(gain=pieces.gain - pieces.sign * self.offset)

    def each(self, z: jax.Array) -> jax.Array:
        """Every row's weighted loss."""
        return self.weight * self.loss(self.y, z if self.offset is None else z + self.offset)

    def value(self, z: jax.Array) -> jax.Array:
        return jnp.sum(self.each(z))

    def means(self, values: jax.Array | int) -> jax.Array:
        """Each task's weighted mean, or 0 if it has no weight."""
        return divide(self.layout.totals(self.weight * values), self.layout.totals(self.weight))

    def feasible(self, dual: jax.Array) -> jax.Array:
        """As for one intercept, but the sum is zero within every task."""
        dual, layout = self.join(self.split(dual)), self.layout
        if not self.fit_intercept:
            return dual
        above, below = (layout.totals(jnp.maximum(x, 0)) for x in (dual, -dual))
        up, down = (layout.spread(divide(jnp.minimum(above, below), x)) for x in (above, below))
        return dual * jnp.where(dual > 0, up, down)

    def first_intercepts(self, earlier: jax.Array | None) -> jax.Array:
        """Where a solve starts, (T,). A task of one class, or no counts, has no loss there."""
        loss, y = self.loss, self.y
        guess = (
            self.means(y) * (loss.of_residual or loss.classifies) if earlier is None else earlier
        )
        if loss.log_link:
            means, least = self.means(y), jnp.finfo(y.dtype).eps ** 2
            afresh = (earlier is None) | (means == 0)
            guess = jnp.where(afresh, jnp.log(jnp.maximum(means, least)), guess)
            guess *= self.means(1) > 0
        if loss.classifies:
            positive, negative = (self.means(y == label) > 0 for label in (1, -1))
            one, eps = jnp.ones((), y.dtype), jnp.finfo(y.dtype).eps
            far = jnp.where(loss(one, one) > 0, -2 * jnp.log(eps), 1)
            guess = jnp.where(positive == negative, guess, jnp.where(positive, far, -far))
        return guess * self.fit_intercept
