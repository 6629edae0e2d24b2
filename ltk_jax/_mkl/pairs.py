"""The interior-point method's unknowns.

Every inequality is a pair: a slack and its multiplier, whose product is driven to zero. The pairs
lie in one flat vector: the bounds of the loss's pieces, x >= 0, the region's rows, and the ball.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import pytree
from ltk_jax._mkl.problem import Problem


@pytree
class Point:
    """An iterate, or a direction. `t` holds the variables of the loss's pieces, (pieces, m, k)."""

    t: jax.Array
    intercept: jax.Array
    slack: jax.Array
    multiplier: jax.Array

    def moved(self, direction: "Point", length: Any) -> "Point":
        return jax.tree.map(lambda x, dx: x + length * dx, self, direction)

    def reach(self, direction: "Point") -> jax.Array:
        """How far along `direction` every slack and multiplier stays positive; may be infinite."""
        falls = jnp.maximum(
            divide(-direction.slack, self.slack), divide(-direction.multiplier, self.multiplier)
        )
        return 1 / jnp.abs(jnp.max(falls, initial=0))


def _part(flat: jax.Array, start: int, stop: int) -> jax.Array:
    """With one core, jaxlib 0.10 cannot compile an empty slice of a concatenation."""
    return flat[start:stop] if stop > start else jnp.zeros(0, flat.dtype)


class Pairs:
    """Where each of a problem's inequalities lies in the flat vector."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        sign, _, lower, upper = problem.risk.pieces
        present = [(bound, side) for bound, side in ((lower, 1), (upper, -1)) if bound is not None]
        self.row_shape = (len(present), *sign.shape)
        self.bounds, self.sides = (
            jnp.array([pair[i] for pair in present], sign.dtype).reshape(-1, 1, 1, 1)
            for i in (0, 1)
        )
        self.n_rows = math.prod(self.row_shape)
        self.x = slice(self.n_rows, self.n_rows + problem.weight_set.size)

    def rows(self, flat: jax.Array) -> jax.Array:
        """The entries for the pieces' bounds, as (sides, pieces, m, k)."""
        return _part(flat, 0, self.n_rows).reshape(self.row_shape)

    def region(self, flat: jax.Array) -> jax.Array:
        """The entries for the region's rows."""
        return _part(flat, self.x.stop, len(flat) - 1)

    def join(self, rows: Any, x: Any, region: Any, ball: Any) -> jax.Array:
        """The flat vector of the four parts, each of which is broadcast."""
        weight_set, dtype = self.problem.weight_set, self.bounds.dtype
        shapes = self.row_shape, weight_set.size, weight_set.n_inequalities, 1
        parts = zip((rows, x, region, ball), shapes, strict=True)
        return jnp.concatenate([jnp.full(shape, part, dtype).ravel() for part, shape in parts])

    def with_x(self, point: Point, x: jax.Array) -> Point:
        return dataclasses.replace(point, slack=point.slack.at[self.x].set(x))

    def shares(self, free: jax.Array) -> jax.Array:
        """Each pair's product counts in the gap with this factor: zero takes it out of play."""
        moving, has_ball = jnp.any(free), self.problem.weight_set.has_ball
        return self.join(self.problem.risk.weight, free, moving, moving & has_ball)

    def barriers(self, free: jax.Array) -> jax.Array:
        """Each pair's product on the central path, per unit of mu."""
        weight = self.problem.risk.weight
        typical = divide(jnp.sum(weight), jnp.sum(weight > 0, dtype=weight.dtype))
        return (self.shares(free) > 0) * self.join(divide(1, typical), 1, 1, 1)

    def clearing(self, point: Point, distance: jax.Array) -> jax.Array:
        """The products that hold each prediction up to `distance` from a kink, on its cheap side.

        A piece's prediction is off by its products times 1 / t - 1 / (1 - t), so t (1 - t) suits.
        """
        if not self.problem.risk.has_kinks:
            return jnp.zeros_like(point.slack)
        return self.join(jnp.prod(self.rows(point.slack), axis=0) * distance, 0, 0, 0)

    def landed(self, point: Point, vanishes: jax.Array) -> Point:
        """With the slacks that vanish at exactly zero."""
        t = point.t
        for reached, bound in zip(self.rows(vanishes), self.bounds, strict=True):
            t = jnp.where(reached, bound, t)
        slack = jnp.where(vanishes, 0, jnp.maximum(point.slack, 0))
        return dataclasses.replace(point, t=t, slack=slack)
