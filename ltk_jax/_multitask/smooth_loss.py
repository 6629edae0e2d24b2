"""The summed loss as a gradient step needs it: by rows, or through each task's Gram matrix."""

import jax
import jax.numpy as jnp

from ltk_jax._multitask.problem import TaskProblem
from ltk_jax._numerics.momentum import Point

_STEPS = 50  # about as many as a descent takes


class RowLoss:
    """Any smooth loss. A point's z holds its predictions, so a step reads the rows twice."""

    def __init__(self, problem: TaskProblem) -> None:
        self.problem = problem

    def point(self, V: jax.Array, intercept: jax.Array) -> Point:
        return Point(V, intercept, self.problem.predict(V, intercept))

    def variable(self, point: Point) -> jax.Array:
        return point.z

    def slope_at(self, z: jax.Array) -> jax.Array:
        return jax.grad(self.problem.risk.value)(z)

    def gradients(self, slope: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In V, and in the intercepts."""
        return self.problem.collect(slope), self.problem.rows.layout.totals(slope)


class GramLoss(RowLoss):
    """The square loss. z holds each task's curvature times (w, b), so a step reads no row.

    With intercepts the rows come centred, so w and b do not interact.
    """

    def __init__(self, problem: TaskProblem) -> None:
        super().__init__(problem)
        rows, weight = problem.rows, 2 * problem.risk.weight
        self.grams = rows.holding(jnp.sqrt(weight[: len(rows.X), :, None]) * rows.X).grams()
        self.masses = rows.layout.totals(weight)
        slope = super().slope_at(jnp.zeros_like(weight))
        self.at_zero = jnp.column_stack([rows.collect(slope), rows.layout.totals(slope)])

    def point(self, V: jax.Array, intercept: jax.Array) -> Point:
        products = jnp.einsum("tde,te->td", self.grams, self.problem.penalty.lift(V))
        return Point(V, intercept, jnp.column_stack([products, self.masses * intercept]))

    def variable(self, point: Point) -> jax.Array:
        return jnp.column_stack([self.problem.penalty.lift(point.coef), point.intercept])

    def slope_at(self, z: jax.Array) -> jax.Array:
        return self.at_zero + z

    def gradients(self, slope: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.problem.penalty.lower(slope[:, :-1]), slope[:, -1]


def smooth_loss(problem: TaskProblem) -> RowLoss:
    """Gram matrices, where the tiles' are no larger than their rows, and repay their cost."""
    tiles, height, d = problem.rows.X.shape
    is_tall = height >= d and (tiles > 1 or d <= _STEPS * problem.rows.layout.n_tasks)
    return (GramLoss if problem.risk.is_square and is_tall else RowLoss)(problem)
