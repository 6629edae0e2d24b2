"""A family on its training rows, in the coordinates that the search and the fit move in.

A position is a point of the unit cube, or for a finite family an index.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree
from ltk_jax.kernels._families import BoxFamily, FiniteFamily, KernelFamily, RateFamily
from ltk_jax.kernels._family_grams import BlockGrams, FamilyGrams

_STRAIGHT = 1e-3  # the least bend of a chart
_USER_EXTENT = 8.0
_FIRST_KERNELS = 3


@pytree
class ParameterBox:
    """omega = lower + scale * expm1(bend * t), which takes [0, 1] to [lower, upper].

    `extent` is each axis's length, in units over which a kernel changes appreciably.
    """

    lower: jax.Array
    upper: jax.Array
    bend: jax.Array
    extent: jax.Array

    @property
    def scale(self) -> jax.Array:
        return (self.upper - self.lower) / jnp.expm1(self.bend)

    @property
    def movable(self) -> jax.Array:
        return self.upper > self.lower

    def params(self, position: jax.Array) -> jax.Array:
        omega = self.lower + self.scale * jnp.expm1(self.bend * position)
        inside = jnp.where(position >= 1, self.upper, jnp.minimum(omega, self.upper))
        return omega + lax.stop_gradient(inside - omega)

    def position(self, params: jax.Array) -> jax.Array:
        above = divide(jnp.maximum(params - self.lower, 0), self.scale)
        return jnp.where(params >= self.upper, 1, jnp.minimum(jnp.log1p(above) / self.bend, 1))

    def spread(self, slots: int) -> jax.Array:
        """A few positions to start from, along the diagonal."""
        count = min(slots, _FIRST_KERNELS)
        shares = (jnp.arange(count, dtype=self.bend.dtype) + 0.5) / count
        return shares[:, None] * jnp.ones_like(self.lower)


@pytree
class Catalogue:
    """The parameters (n, P) of a finite family. A position is a row's index, (1,)."""

    table: jax.Array

    @property
    def extent(self) -> jax.Array:
        return jnp.ones(1, self.table.dtype)

    @property
    def movable(self) -> jax.Array:
        return jnp.zeros(1, bool)

    def params(self, position: jax.Array) -> jax.Array:
        return self.table[position[..., 0].astype(jnp.int32)]

    def position(self, params: jax.Array) -> jax.Array:
        misses = jnp.sum(jnp.abs(params[..., None, :] - self.table), axis=-1)
        return jnp.argmin(misses, axis=-1, keepdims=True).astype(params.dtype)

    def spread(self, slots: int) -> jax.Array:
        """Every kernel if there is room, and otherwise enough to fill half of it."""
        n = len(self.table)
        count = n if n <= slots else (slots + 1) // 2
        return jnp.asarray(np.linspace(0, n - 1, count).round()[:, None], self.table.dtype)


@pytree
class Domain:
    """The kernel at each position."""

    grams: FamilyGrams
    chart: ParameterBox | Catalogue

    def gram(self, position: jax.Array) -> jax.Array:
        return self.grams(self.chart.params(position))

    def form(self, position: jax.Array, coef: jax.Array) -> jax.Array:
        """c'G c, summed over the outputs."""
        return jnp.vdot(coef, product(self.gram(position), coef))

    def expansion(self, position: jax.Array, coef: jax.Array) -> tuple[jax.Array, ...]:
        """G c; its derivatives in the position, (P, m, k); and the Hessian of c'G c, (P, P)."""
        if isinstance(self.grams, BlockGrams) and isinstance(self.chart, ParameterBox):
            # Several times quicker than the automatic derivatives below.
            box = self.chart
            image, slopes, hessian = self.grams.expansion(box.params(position), coef)
            speed = box.scale * box.bend * jnp.exp(box.bend * position)
            slopes *= speed[:, None, None]
            turning = jnp.diag(box.bend * jnp.sum(slopes * coef, axis=(1, 2)))
            return image, slopes, speed[:, None] * hessian * speed + turning

        def image_and_slope(at: jax.Array) -> tuple[jax.Array, jax.Array]:
            image, pull_back = jax.vjp(lambda at: product(self.gram(at), coef), at)
            return image, pull_back(coef)[0]

        def along(direction: jax.Array) -> tuple[jax.Array, ...]:
            (image, _), changes = jax.jvp(image_and_slope, (position,), (direction,))
            return image, *changes

        directions = jnp.eye(len(position), dtype=position.dtype)
        return jax.vmap(along, out_axes=(None, 0, 0))(directions)

    def separation(self, these: jax.Array, those: jax.Array) -> jax.Array:
        return jnp.max(jnp.abs(these - those) * self.chart.extent, axis=-1)


def make_domain(family: KernelFamily, X: jax.Array) -> Domain:
    grams = family._grams(X)
    if isinstance(family, FiniteFamily):
        return Domain(grams, Catalogue(family.params))
    assert isinstance(family, RateFamily | BoxFamily)
    lower, upper, rows, fixed = lax.stop_gradient((family.lower, family.upper, X, grams))
    if isinstance(family, BoxFamily):
        wide = (lower > 0) & (upper >= 30 * lower)
        bend = jnp.where(wide, jnp.log(jnp.where(wide, divide(upper, lower), 1)), _STRAIGHT)
        extent = jnp.where(upper > lower, jnp.maximum(bend, _USER_EXTENT), _STRAIGHT)
        return Domain(grams, ParameterBox(family.lower, family.upper, bend, extent))

    if isinstance(fixed, BlockGrams):
        farthest = jnp.max(fixed.distances, axis=(1, 2))
    else:
        index = family._block_of_column(X.shape[1])
        farthest = jax.ops.segment_sum(jnp.ptp(rows, axis=0) ** family._power, index, len(lower))
    # Logarithmic where the kernel varies, and linear below that, so that 0 is in reach.
    reach = farthest * (len(lower) / 2) ** 0.5
    bend = jnp.maximum(jnp.log1p((upper - lower) * reach / (1 + lower * reach)), _STRAIGHT)
    # The rows say nothing of a constant block's rate, so it stays at its least.
    upper = jnp.where(farthest > 0, family.upper, family.lower)
    return Domain(grams, ParameterBox(family.lower, upper, bend, bend))
