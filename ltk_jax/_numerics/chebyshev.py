"""Chebyshev interpolation on the unit square, with a proven bound on the interpolant's maximum.

A point t of [0, 1] is written (1 - cos(pi a)) / 2, so that an interpolant is a cosine series in
the angles a. An axis that the function does not have gets a single node.
docs/continuous-certificate.md proves the bounds here.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide

NODES = 64
LEBESGUE = 1 + 2 / math.pi * math.log(NODES)

_ORDER = 8  # of a cell's Taylor remainder
_FIRST_CELLS = 16  # along each axis
_SPLIT_AT_ONCE, _CHILDREN, _MOST_SPLITS = 16, 4, 256
_SCANNED = 129  # points along each axis, in the scan for peaks


def nodes(count: int) -> np.ndarray:
    """The Chebyshev points of the first kind, in [0, 1]."""
    return np.sin(np.pi * (np.arange(count) + 0.5) / (2 * count)) ** 2


def interpolation_error(strip: jax.Array) -> jax.Array:
    """The error along one axis, for f analytic and at most 1 where |Im t| <= `strip`."""
    log_rho = jnp.arcsinh(2 * strip)
    return 4 * jnp.exp(-NODES * log_rho) / -jnp.expm1(-log_rho)


def strip_needed(error: jax.Array) -> jax.Array:
    """A strip at which `interpolation_error` is about `error`, or less."""
    return jnp.sinh(jnp.log(40 / jnp.minimum(error, 0.01)) / NODES) / 2


def _cosines(count: int) -> np.ndarray:
    """cos(pi j a) for each node's a and each j. Reducing the angle first keeps it accurate."""
    multiples = np.outer(2 * np.arange(count) + 1, np.arange(count)) % (4 * count)
    return np.cos(np.pi * multiples / (2 * count))


def interpolate(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The series through `values` at the nodes, and a bound on how far rounding makes it miss."""
    left, right = (jnp.asarray(_cosines(count), values.dtype) for count in values.shape)
    doubled = [np.where(np.arange(count), 2, 1) / count for count in values.shape]
    series = (left.T @ values @ right) * np.outer(*doubled).astype(values.dtype)
    miss = jnp.max(jnp.abs(left @ series @ right.T - values))
    rounding = (sum(values.shape) + 16) * jnp.finfo(values.dtype).eps * jnp.sum(jnp.abs(series))
    return series, miss + rounding


def peaks(series: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The highest local maxima on a grid: points (count, 2), and values, -inf past the last."""
    grids = [np.linspace(0, 1, _SCANNED if size > 1 else 1) for size in series.shape]
    left, right = (
        jnp.asarray(np.cos(np.outer(np.arccos(1 - 2 * grid), np.arange(size))), series.dtype)
        for grid, size in zip(grids, series.shape, strict=True)
    )
    values = left @ series @ right.T
    around = lax.reduce_window(values, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")
    heights, places = _largest(jnp.where(values >= around, values, -jnp.inf).ravel(), count)
    places = jnp.stack(jnp.unravel_index(places, values.shape), axis=1)
    return places.astype(series.dtype) / (_SCANNED - 1), heights


def _largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, which on a CPU would sort everything to find these few."""

    def take(rest: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        place = jnp.argmax(rest)
        return jnp.where(jnp.arange(len(rest)) == place, -jnp.inf, rest), (rest[place], place)

    return lax.scan(take, values, length=count)[1]


class _Cells(NamedTuple):
    """Rectangles of angles, each with a bound on the series and the axis to cut it along."""

    centre: jax.Array
    radius: jax.Array
    ceiling: jax.Array
    axis: jax.Array


class Maximum(NamedTuple):
    """The best point found, the series' value there, and a bound on it everywhere."""

    point: jax.Array
    value: jax.Array
    bound: jax.Array


def maximum(series: jax.Array, slack: jax.Array, known: jax.Array) -> Maximum:
    """Branch and bound, until the bound is within `slack` of the best value or of `known`.

    The work is limited. If it runs out the bound is looser than asked, and still true.
    """
    dtype, taylor = series.dtype, _Taylor(series)
    counts = [_FIRST_CELLS if size > 1 else 1 for size in series.shape]
    axes = np.meshgrid(*[(np.arange(count) + 0.5) / count for count in counts])
    centre = jnp.asarray(np.stack(axes, -1).reshape(-1, 2), dtype)
    radius = jnp.zeros_like(centre) + 0.5 / jnp.asarray(counts, dtype)
    rounding = taylor.rounding(radius[0])
    first, values = jax.vmap(taylor.cell)(centre, radius)
    born = _SPLIT_AT_ONCE * _CHILDREN
    pool = jax.tree.map(lambda x: jnp.zeros((born * _MOST_SPLITS, *x.shape[1:]), x.dtype), first)
    pool = pool._replace(ceiling=pool.ceiling - jnp.inf)
    pool = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), pool, first)
    offsets = (2 * jnp.arange(_CHILDREN, dtype=dtype)[:, None] + 1) / _CHILDREN - 1
    State = tuple[jax.Array, _Cells, jax.Array, jax.Array]

    def unfinished(state: State) -> jax.Array:
        turn, pool, _, best = state
        enough = jnp.maximum(best, known) + jnp.maximum(slack, rounding / 100)
        return (jnp.max(pool.ceiling) > enough) & (turn < _MOST_SPLITS)

    def split(state: State) -> State:
        turn, pool, angles, best = state
        chosen = _largest(pool.ceiling, _SPLIT_AT_ONCE)[1]
        along = (pool.axis[chosen, None] == jnp.arange(2))[:, None]
        centre, radius = pool.centre[chosen, None], pool.radius[chosen, None]
        centre = centre + along * radius * offsets
        radius = jnp.broadcast_to(jnp.where(along, radius / _CHILDREN, radius), centre.shape)
        children, values = jax.vmap(taylor.cell)(centre.reshape(-1, 2), radius.reshape(-1, 2))
        pool = pool._replace(ceiling=pool.ceiling.at[chosen].set(-jnp.inf))
        pool = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, turn * born, 0),
            pool,
            children,
        )
        angles = jnp.where(jnp.max(values) > best, children.centre[jnp.argmax(values)], angles)
        return turn + 1, pool, angles, jnp.maximum(best, jnp.max(values))

    start = (jnp.zeros((), jnp.int32), pool, centre[jnp.argmax(values)], jnp.max(values))
    _, pool, angles, best = lax.while_loop(unfinished, split, start)
    # No cell is centred on the square's edge, so a point that is all but there is put there.
    point = jnp.sin(jnp.pi * angles / 2) ** 2
    point = jnp.where(jnp.minimum(point, 1 - point) < 1e-6, jnp.round(point), point)
    return Maximum(point, best, jnp.max(pool.ceiling) + rounding)


class _Taylor:
    """Bounds on a cosine series over a rectangle, from its expansion about the centre."""

    def __init__(self, series: jax.Array) -> None:
        self.series, self.orders = series, np.arange(_ORDER + 1)
        factorials = np.array([[math.factorial(order)] for order in self.orders])
        self.powers = [
            jnp.asarray((np.pi * np.arange(n)) ** self.orders[:, None] / factorials, series.dtype)
            for n in series.shape
        ]
        # No Taylor coefficient exceeds its entry here, wherever the centre lies.
        self.largest = self.powers[0] @ jnp.abs(series) @ self.powers[1].T
        self.degree = self.orders[:, None] + self.orders

    def _scales(self, radius: jax.Array) -> jax.Array:
        left, right = jnp.stack([radius ** int(order) for order in self.orders], axis=1)
        return jnp.outer(left, right)

    def rounding(self, radius: jax.Array) -> jax.Array:
        """The most that rounding can take from the ceiling of a cell no larger than `radius`."""
        size = jnp.sum(self.largest * self._scales(radius))
        return 12 * sum(self.series.shape) * jnp.finfo(size.dtype).eps * size

    def cell(self, centre: jax.Array, radius: jax.Array) -> tuple[_Cells, jax.Array]:
        """A cell with its ceiling, and the value at its centre."""
        derivatives = []
        for angle, powers in zip(centre, self.powers, strict=True):
            phase = jnp.pi * angle * jnp.arange(powers.shape[1], dtype=angle.dtype)
            cos, sin = jnp.cos(phase), jnp.sin(phase)
            derivatives.append(powers * jnp.stack([cos, -sin, -cos, sin])[self.orders % 4])
        terms = derivatives[0] @ self.series @ derivatives[1].T
        terms = jnp.where(self.degree < _ORDER, terms, self.largest * (self.degree == _ORDER))
        terms *= self._scales(radius)
        sizes = jnp.abs(terms)
        plain = sizes[1, 0] + sizes[0, 1] + sizes[1, 1]
        plain += jnp.maximum(terms[2, 0], 0) + jnp.maximum(terms[0, 2], 0)
        quadratic = jnp.fmin(plain, jnp.fmin(_along_ridge(terms), _along_ridge(terms.T)))
        ceiling = terms[0, 0] + quadratic + jnp.sum(jnp.where(self.degree > 2, sizes, 0))
        axis = jnp.sum(sizes * (self.orders - self.orders[:, None]).astype(sizes.dtype)) > 0
        return _Cells(centre, radius, ceiling, axis), terms[0, 0]


def _along_ridge(terms: jax.Array) -> jax.Array:
    """The maximum of the linear and quadratic terms over |x| <= 1 and every y; may be infinite."""
    bend = -4 * terms[0, 2]
    height, twist = divide(terms[0, 1], bend), divide(terms[1, 1], bend)
    slope, curvature = terms[1, 0] + 2 * height * terms[1, 1], terms[2, 0] + twist * terms[1, 1]
    x = jnp.where(jnp.abs(slope) < -2 * curvature, divide(jnp.abs(slope), -2 * curvature), 1)
    value = height * terms[0, 1] + jnp.abs(slope) * x + curvature * x**2
    # Only a ridge that runs near the cell is used, which also keeps these terms from cancelling.
    near = (bend > 0) & (jnp.abs(height) <= 2) & (jnp.abs(twist) <= 2)
    return jnp.where(near, value, jnp.inf)
