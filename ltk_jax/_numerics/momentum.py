"""A step of accelerated proximal gradient, for a smooth loss of linear predictions.

The step length follows the curvature that the steps meet, and momentum restarts when it points
uphill. The caller supplies the prox, the metric and the rule for stopping.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select

T = TypeVar("T")

_GROWTH = 1.05  # of the step length, after a step is taken
# Its least and greatest fall after one is refused. Far ahead, an exponential's curvature misleads.
_RETREATS = 1.5, 30


class Point(NamedTuple):
    """Coefficients, an intercept, and their predictions z."""

    coef: jax.Array
    intercept: jax.Array
    z: jax.Array


class Motion(NamedTuple):
    """The last two points taken, the steps since momentum restarted, and the next step's length."""

    point: Point
    previous: Point
    age: jax.Array
    length: jax.Array

    @classmethod
    def at_rest(cls, point: Point, length: jax.Array) -> "Motion":
        return cls(point, point, jnp.zeros_like(length), length)


class Trial(NamedTuple):
    """A step that was tried. `distance` is its squared size, and if `settled` that is rounding."""

    motion: Motion
    by_product: Any
    taken: jax.Array
    distance: jax.Array
    settled: jax.Array


def ahead(old: T, new: T, reach: Any) -> T:
    """On the line through two points, past the newer by `reach` times their difference."""
    return jax.tree.map(lambda old, new: new + reach * (new - old), old, new)


def accelerate(
    motion: Motion,
    slope_at: Callable[[jax.Array], jax.Array],
    step: Callable[[Point, jax.Array, jax.Array], tuple[Point, Any]],
    inner: Callable[[Point, Point], jax.Array],
    variable: Callable[[Point], jax.Array] = lambda point: point.z,
) -> Trial:
    """Try `step(start, slope, length)`, which gives a point and any by-product.

    `slope_at(z)` is the loss's slope in `variable`, which like z is linear in the coefficients.
    """
    point, previous, age, length = motion
    start = ahead(previous, point, age / (age + 3))
    slope = slope_at(start.z)
    new, by_product = step(start, slope, length)
    move, progress = (jax.tree.map(jnp.subtract, new, origin) for origin in (start, point))
    distance = inner(move, move)
    curvature = divide(jnp.vdot(slope_at(new.z) - slope, variable(move)), distance)
    curvature = jnp.where(jnp.isnan(curvature), jnp.inf, curvature)  # The loss overflowed.
    settled = ~(distance > (4 * jnp.finfo(length.dtype).eps) ** 2 * inner(new, new))
    taken = (curvature * length <= 1) | settled
    moved = Motion(new, point, jnp.where(inner(move, progress) < 0, 0, age + 1), length * _GROWTH)
    refused = motion._replace(length=length / jnp.clip(curvature * length, *_RETREATS))
    return Trial(select(taken, moved, refused), by_product, taken, distance, settled)
