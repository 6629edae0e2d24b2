"""The set that the kernel weights range over, and the question that it answers for the bound."""

import enum
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._jax import divide, pytree, static


class Ball(enum.Enum):
    """Which kind of p bounds the weights: 1, between 1 and infinity, infinity, or none."""

    SUM = enum.auto()
    POWER = enum.auto()
    MAX = enum.auto()
    NONE = enum.auto()


def p_norm(values: jax.Array, p: Any) -> jax.Array:
    """The p-norm of non-negative values, free of overflow for any p."""
    largest = jnp.max(values)
    return largest * jnp.sum(divide(values, largest) ** p) ** (1 / p)


@pytree
class WeightSet:
    """{lambda >= 0: ||lambda||_p <= 1}, each unit of weight costing `price`."""

    p: jax.Array
    price: jax.Array
    n: int = static()
    ball: Ball = static()

    @property
    def is_simplex(self) -> bool:
        return self.ball is Ball.SUM

    @property
    def is_fixed(self) -> bool:
        """Whether all ones is known to be optimal, since E falls as any weight grows."""
        return self.ball is Ball.MAX or self.n == 1

    def norm(self, weights: jax.Array) -> jax.Array:
        if self.ball is Ball.POWER:
            return p_norm(weights, self.p)
        return jnp.sum(weights) if self.ball is Ball.SUM else jnp.max(weights)

    def room(self, weights: jax.Array) -> jax.Array:
        """(1 - sum lambda^p) / p: the ball as a concave function that must not be negative."""
        if self.ball is Ball.POWER:
            positive = weights > 0
            powers = jnp.where(positive, jnp.where(positive, weights, 1) ** self.p, 0)
            return (1 - jnp.sum(powers)) / self.p
        return 1 - jnp.sum(weights)

    def normal(self, weights: jax.Array) -> jax.Array:
        """Minus the gradient of `room`."""
        return weights ** (self.p - 1) if self.ball is Ball.POWER else jnp.ones_like(weights)

    def feasible(self, weights: jax.Array) -> jax.Array:
        """The point on the ball's surface in the direction of `weights`, or its centre if none."""
        weights = jnp.maximum(weights, 0)
        weights = jnp.where(jnp.any(weights > 0) & (not self.is_fixed), weights, 1)
        return weights / self.norm(weights)

    def support(self, scores: jax.Array) -> jax.Array:
        """The largest scores'lambda over the set: the dual norm."""
        scores = jnp.maximum(scores, 0)
        if self.ball is Ball.POWER:
            return p_norm(scores, self.p / (self.p - 1))
        return jnp.max(scores) if self.ball is Ball.SUM else jnp.sum(scores)
