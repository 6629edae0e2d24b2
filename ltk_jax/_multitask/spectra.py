"""The sets that the eigenvalues of D range over.

Eigenvalues that a vector leaves out are at the lower bound.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, p_norm
from ltk_jax._base.pytrees import pytree

_MOST_STEPS = 100  # of Newton's method in one variable; bisection would take no more
_MOST_SORTED = 100  # On a CPU, a few of Newton's steps cost less than sorting more.
_SERIES_TERMS = 5  # enough for third derivatives of a solution


@pytree
class BoundedSpectrum:
    """lower <= lambda <= upper, with sum (lambda - lower) <= spare. All three are finite."""

    lower: jax.Array
    upper: jax.Array
    spare: jax.Array
    p: ClassVar[int] = 1

    def support(self, scores: jax.Array) -> jax.Array:
        """The largest scores'lambda over the set."""
        width = self.upper - self.lower
        filled = jnp.clip(self.spare - width * jnp.arange(len(scores), dtype=width.dtype), 0, width)
        return (self.lower + filled) @ jnp.sort(scores)[::-1]

    def best(self, ratios: jax.Array, shift: jax.Array) -> jax.Array:
        """The lambda that minimises sum ratios^2 / (lambda + shift), where max ratios = 1.

        It is clip(ratios x - (1 - ratios) shift) for the x that uses up `spare`. That is linear
        in x between the points where an entry leaves or meets a bound.
        """
        lower, upper, live = self.lower, self.upper, ratios > 0
        offset = (1 - ratios) * shift
        leaves, meets = divide(lower + offset, ratios), divide(upper + offset, ratios)
        x = jnp.sort(jnp.concatenate([leaves, meets]))[:, None]
        inside = jnp.where(x >= meets, upper, jnp.clip(ratios * x - offset, lower, upper))
        corners = jnp.where(live & ((x > leaves) | (x >= meets)), inside, lower)
        last = jnp.sum(jnp.sum(corners[1:] - lower, axis=1) <= self.spare)
        before, after = lax.dynamic_slice_in_dim(corners, last, 2)
        share = divide(self.spare - jnp.sum(before - lower), jnp.sum(after - before))
        values = before + jnp.clip(share, 0, 1) * (after - before)
        rounding = 4 * jnp.finfo(values.dtype).eps * jnp.maximum(self.spare, jnp.max(values))
        values = jnp.where(values > upper - rounding, upper, values)
        return jnp.where(values < lower + rounding, lower, values)

    def room(self, values: jax.Array, block: jax.Array) -> jax.Array:
        """What diag(values) + block leaves of the budget. A vector is a diagonal block."""
        diagonal = jnp.diag(block) if block.ndim > 1 else block
        return self.spare - jnp.sum(values - self.lower + diagonal)


@pytree
class SimplexSpectrum(BoundedSpectrum):
    """The commonest bounds, 0 and 1 with 1 to spare, which make a far smaller program."""

    @classmethod
    def of(cls, dtype: jnp.dtype) -> "SimplexSpectrum":
        return cls(jnp.zeros((), dtype), jnp.ones((), dtype), jnp.ones((), dtype))

    def support(self, scores: jax.Array) -> jax.Array:
        return jnp.max(scores)

    def best(self, ratios: jax.Array, shift: jax.Array) -> jax.Array:
        """The sum is the largest of the partial sums, so x is the least of their roots."""

        def root_over(live: jax.Array) -> jax.Array:
            return divide(1 + shift * jnp.sum(live * (1 - ratios)), jnp.sum(live * ratios))

        def newton(roots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return roots[1], root_over(ratios * roots[1] > (1 - ratios) * shift)

        if len(ratios) > _MOST_SORTED and jax.default_backend() == "cpu":
            start = root_over(ratios == jnp.max(ratios))
            x = lax.while_loop(lambda roots: roots[1] < roots[0], newton, (2 * start, start))[0]
        else:
            ordered = jnp.sort(ratios, descending=True)
            kept, lost = jnp.cumsum(jnp.stack([ordered, 1 - ordered]), axis=1)
            x = jnp.min(divide(1 + shift * lost, kept))
        values = ratios * x - (1 - ratios) * shift
        return jnp.where(values > 4 * jnp.finfo(values.dtype).eps, values, 0)


@pytree
class PowerSpectrum:
    """lambda >= 0 with ||lambda||_p <= 1, for 1 < p < infinity."""

    p: jax.Array
    lower: ClassVar[float] = 0.0
    upper: ClassVar[float] = 2.0  # never reached

    def support(self, scores: jax.Array) -> jax.Array:
        return p_norm(scores, self.p / (self.p - 1))

    def best(self, ratios: jax.Array, shift: jax.Array) -> jax.Array:
        """Solves lambda^(p - 1) (lambda + shift)^2 = ratios^2 / nu, by Newton's method in logs."""
        p, eps, live = self.p, jnp.finfo(ratios.dtype).eps, ratios > 0
        sizes, log_shift = 2 * jnp.log(jnp.where(live, ratios, 1)), jnp.log(shift)

        def side(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            value = (p - 1) * x + 2 * jax.nn.softplus(x - log_shift)
            return value, p - 1 + 2 * jax.nn.sigmoid(x - log_shift)

        def logs(level: jax.Array) -> jax.Array:
            # `side` is convex and this start is to the right of the root, so no step overshoots.
            goal = sizes + level
            start = jnp.minimum((goal + 2 * log_shift) / (p + 1), goal / (p - 1))

            def step(state: tuple) -> tuple:
                x, _, count = state
                value, slope = side(x)
                move = (value - goal) / slope
                return x - move, jnp.max(move / (1 + jnp.abs(x))), count + 1

            return lax.while_loop(
                lambda state: (state[1] > eps**0.75) & (state[2] < _MOST_STEPS),
                step,
                (start, jnp.ones_like(p), 0),
            )[0]

        def step(state: tuple) -> tuple:
            level, low, high, _, _, count = state
            x = logs(level)
            terms = jnp.where(live, p * x, -jnp.inf)
            excess = jax.nn.logsumexp(terms) / p
            low, high = jnp.where(excess < 0, level, low), jnp.where(excess < 0, high, level)
            newton = level - excess / jnp.sum(jax.nn.softmax(terms) / side(x)[1])
            level = jnp.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
            return level, low, high, x - excess, jnp.abs(excess), count + 1

        # The largest eigenvalue lies between n^(-1/p) and 1.
        low, high = side(-jnp.log(len(ratios) * jnp.ones_like(p)) / p)[0], side(0 * p)[0]
        x = lax.while_loop(
            lambda state: (state[4] > 30 * eps) & (state[5] < _MOST_STEPS),
            step,
            (high, low, high, sizes, jnp.ones_like(p), 0),
        )[3]
        return jnp.where(live & (x > jnp.log(eps)), jnp.exp(x), 0)

    def room(self, values: jax.Array, block: jax.Array) -> jax.Array:
        """By the binomial series, since the block is zero in value and joins only equal values."""
        scale = power(values, -0.5)
        relative = scale[:, None] * block * scale
        total, term = jnp.ones_like(values), jnp.eye(len(values), dtype=values.dtype)
        for order in range(1, _SERIES_TERMS):
            term = term @ relative * (self.p - order + 1) / order
            total += jnp.diagonal(term)
        return (1 - power(values, self.p) @ total) / self.p


def power(values: jax.Array, exponent: jax.Array | float) -> jax.Array:
    """values^exponent where values > 0, and 0 with finite derivatives elsewhere."""
    return jnp.where(values > 0, jnp.where(values > 0, values, 1) ** exponent, 0)


Spectrum = BoundedSpectrum | PowerSpectrum
