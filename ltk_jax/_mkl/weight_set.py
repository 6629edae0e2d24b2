"""The set that the kernel weights range over, and the question that it answers for the bound."""

import enum
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide, p_norm
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._numerics.inequalities import Inequalities, best_in_box, sum_upward


class Ball(enum.Enum):
    """Which kind of p bounds the weights: 1, between 1 and infinity, infinity, or none."""

    SUM = enum.auto()
    POWER = enum.auto()
    MAX = enum.auto()
    NONE = enum.auto()


@pytree
class WeightSet:
    """{lambda >= 0 in `region`: ||lambda||_p <= 1}, each unit of weight costing `price`.

    x always means the n weights followed by the region's auxiliary variables. A region states
    p = inf among its own rows, so it never comes with `Ball.MAX`. `Ball.NONE` needs a positive
    price, or a region with finite upper bounds.
    """

    p: jax.Array
    price: jax.Array
    n: int = static()
    ball: Ball = static()
    region: Inequalities | None = None
    is_cone: bool = static(default=True)

    @property
    def size(self) -> int:
        """The length of x."""
        return self.n if self.region is None else self.region.size

    @property
    def n_inequalities(self) -> int:
        return 0 if self.region is None else self.region.n_rows

    @property
    def is_fixed(self) -> bool:
        """Whether all ones is known to be optimal, since E falls as any weight grows."""
        alone = self.n == 1 and self.region is None and self.ball is not Ball.NONE
        return alone or self.ball is Ball.MAX

    @property
    def has_ball(self) -> bool:
        return self.ball in (Ball.SUM, Ball.POWER)

    @property
    def is_sparse(self) -> bool:
        """Whether each weight may be set to zero on its own, and most will be."""
        return self.region is None and self.ball is not Ball.POWER and not self.is_fixed

    def padded(self, per_weight: jax.Array) -> jax.Array:
        """With zeros for the auxiliary variables."""
        return jnp.pad(per_weight, [(0, self.size - self.n)] + [(0, 0)] * (per_weight.ndim - 1))

    def cost(self, x: jax.Array) -> jax.Array:
        return jnp.sum(self.price * x[: self.n])

    def norm(self, x: jax.Array) -> jax.Array:
        return p_norm(x[: self.n], self.p) if self.ball is Ball.POWER else jnp.sum(x[: self.n])

    def room(self, x: jax.Array) -> jax.Array:
        """(1 - sum lambda^p) / p: the ball as a concave function that must not be negative."""
        weights = x[: self.n]
        if self.ball is Ball.POWER:
            positive = weights > 0
            powers = jnp.where(positive, jnp.where(positive, weights, 1) ** self.p, 0)
            return (1 - jnp.sum(powers)) / self.p
        return 1 - jnp.sum(weights)

    def normal(self, x: jax.Array) -> jax.Array:
        """Minus the gradient of `room`."""
        weights = x[: self.n]
        power = self.ball is Ball.POWER
        return self.padded(weights ** (self.p - 1) if power else jnp.ones_like(weights))

    def bend(self, x: jax.Array, nu: jax.Array, gradient: jax.Array) -> jax.Array:
        """x times the ball's curvature in the Lagrangian, whose `gradient` is without the ball.

        The two terms are equal at the optimum. The larger keeps lambda^p from overshooting.
        """
        if self.ball is not Ball.POWER:
            return jnp.zeros_like(x)
        normal = self.normal(x)
        return (self.p - 1) * jnp.maximum(nu * normal, jnp.where(normal > 0, gradient, 0))

    def slacks(self, x: jax.Array) -> jax.Array:
        """G x - h, for the region's rows."""
        return x[:0] if self.region is None else self.region.apply(x) - self.region.rhs

    def normalised(self, x: jax.Array) -> jax.Array:
        """A non-negative x, scaled onto the ball's surface if the set allows that."""
        if self.is_fixed:
            return jnp.ones_like(x)
        return divide(x, self.norm(x)) if self.has_ball and self.is_cone else x

    def roughly_inside(self, x: jax.Array) -> jax.Array:
        """A positive x, brought to the sizes that the region's rows ask for and allow."""
        if self.region is None or self.is_cone:
            return x
        if not self.has_ball:
            x = jnp.maximum(x, jnp.max(self.region.rhs, initial=0))
        return jnp.where(self.region.upper > 0, jnp.minimum(x, self.region.upper), x)

    def misses_ball(self, bound: jax.Array, null_loss: jax.Array) -> Any:
        """Whether a bound shows the set empty: any weights would do as well as predicting 0."""
        return self.region is not None and self.has_ball and bound > 2 * null_loss

    def violation(
        self, x: jax.Array, multipliers: jax.Array, ball_multiplier: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Whether a normalised x is outside the set, beyond rounding; and what any excess gains."""
        if self.region is None:
            return jnp.asarray(False), jnp.zeros_like(self.p)
        excess, allowed = jnp.maximum(-self.slacks(x), 0), jnp.finfo(x.dtype).eps ** 0.6
        outside = jnp.any(excess > allowed * jnp.max(x[: self.n]))
        gain = jnp.abs(multipliers) @ excess
        if self.has_ball:
            beyond = jnp.maximum(self.norm(x) - 1, 0)
            outside, gain = outside | (beyond > allowed), gain + jnp.abs(ball_multiplier) * beyond
        return outside, gain

    def relaxed(self, scores: jax.Array, multipliers: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Prices p and a constant k with scores'lambda <= p'lambda + k all over the region."""
        if self.region is None:
            return scores, jnp.zeros_like(self.p)
        return self.region.relax(scores, multipliers)

    def local_gain(self, x: jax.Array, scores: jax.Array, multipliers: jax.Array) -> jax.Array:
        """About the most of (scores - price)'lambda, among weights of no more mass than x."""
        prices, constant = self.relaxed(scores, multipliers)
        return jnp.abs(constant + jnp.sum(x[: self.n]) * jnp.max(prices - self.price, initial=0))

    def support(
        self, scores: jax.Array, multipliers: jax.Array, budget: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        """A bound on (share * scores - price)'lambda over the set, and that share, unless it is 1.

        The share keeps the bound finite where a weight has no limit, or none that costs less than
        `budget`. Any `multipliers` of the region's rows give a true bound.
        """
        prices, constant = self.relaxed(scores, multipliers)
        if self.ball is Ball.NONE:
            upper = jnp.inf if self.region is None else self.region.upper[: self.n]
            unlimited = (upper == jnp.inf) | (upper * self.price > budget)
            eps = float(jnp.finfo(scores.dtype).eps)
            highest = jnp.max(prices, where=unlimited, initial=0) * (1 + 4 * eps)
            share = jnp.where(highest > self.price, self.price / highest, 1)
            limited = best_in_box(share * prices - self.price, jnp.where(unlimited, 0, upper))
            return sum_upward(jnp.append(limited, share * constant)), share
        gains = jnp.maximum(prices - self.price, 0)
        if self.ball is Ball.POWER:
            return constant + p_norm(gains, self.p / (self.p - 1)), None
        return constant + (jnp.max(gains) if self.ball is Ball.SUM else jnp.sum(gains)), None
