"""What kernels are functions of: inner products and distances between two sets of rows.

Both sets are (m, d), or both are (m, 2, d), from `with_remainders`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import namespace
from ltk_jax._base.compiling import on_host_if_known
from ltk_jax._base.inputs import Faults, is_traced, not_finite
from ltk_jax.kernels._views import Views, sum_by_view

# The fewest in a pass. With fewer, XLA fuses their slice into the pass, which takes thrice as long.
_COLUMNS_AT_ONCE = 16


class Measure(NamedTuple):
    """A number for each pair of rows that is a sum over their columns.

    Attributes:
        pairs: (X, Z, scale=None) to (len(X), len(Z)), with the columns times any `scale`, (d,).
            It is exactly symmetric when X is Z.
        diagonal: X to the diagonal of `pairs(X, X)`.
        column_means: For a distance, X (m, d) to each column's part of the mean of `pairs(X, X)`.
        rough_pairs: A quicker `pairs` of (X, Z) alone, which may lose digits on close rows.
    """

    pairs: Callable[..., jax.Array]
    diagonal: Callable[[jax.Array], jax.Array]
    column_means: Callable[[jax.Array], jax.Array] | None = None
    rough_pairs: Callable[[jax.Array, jax.Array], jax.Array] | None = None


@dataclasses.dataclass(frozen=True)
class RowPairs:
    """The rows that a kernel is evaluated on. Each measure is taken once, whoever asks for it.

    Attributes:
        X, Z: The rows in their own units. With no Z, each row of X is paired with itself.
        scale: What the columns are still to be multiplied by, (d,).
        units: What a measure is multiplied by.
        roughly: Whether `rough_pairs` will do.
    """

    X: jax.Array
    Z: jax.Array | None
    scale: jax.Array | None = None
    units: Mapping[Measure, jax.Array] = dataclasses.field(default_factory=dict)
    roughly: bool = False
    _taken: dict[Measure, jax.Array] = dataclasses.field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.X),) if self.Z is None else (len(self.X), len(self.Z))

    def scaled(self, rows: jax.Array) -> jax.Array:
        return _scaled(rows, self.scale)

    def measure(self, measure: Measure) -> jax.Array:
        if measure not in self._taken:
            if self.Z is None:
                values = measure.diagonal(self.scaled(self.X))
            elif self.roughly and measure.rough_pairs:
                X, rough = self.scaled(self.X), measure.rough_pairs
                is_symmetric = self.Z is self.X and is_traced(X)
                values = _symmetric(rough, X) if is_symmetric else rough(X, self.scaled(self.Z))
            else:
                values = measure.pairs(self.X, self.Z, self.scale)
            self._taken[measure] = values * self.units[measure] if measure in self.units else values
        return self._taken[measure]

    def map(self, function: Callable[[jax.Array], jax.Array], scale: jax.Array | None) -> Self:
        """With `function` of both sets of rows, and a new scale."""
        X = function(self.X)
        Z = X if self.Z is self.X else None if self.Z is None else function(self.Z)
        return dataclasses.replace(self, X=X, Z=Z, scale=scale)

    def afresh(self) -> Self:
        """For the body of a loop or a branch, whose measures must not be kept outside it."""
        return dataclasses.replace(self)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _symmetric(pairs: Callable[..., jax.Array], X: jax.Array) -> jax.Array:
    """`pairs(X, X)`, whose derivative takes one product where it would take two."""
    return pairs(X, X)


@_symmetric.defjvp
def _symmetric_jvp(pairs: Callable[..., jax.Array], primals: Any, tangents: Any) -> Any:
    values, half = jax.jvp(lambda rows: pairs(rows, *primals), primals, tangents)
    return values, half + half.T


def rounded(rows: Any, origin: Any = None) -> Any:
    """(m, d), from either form. An origin is subtracted before the rounding."""
    first = rows if rows.ndim == 2 else rows[:, 0]
    first = first if origin is None else first - origin
    return first if rows.ndim == 2 else first + rows[:, 1]


def _scaled(rows: jax.Array, scale: jax.Array | None) -> jax.Array:
    return rows if scale is None else rows * scale


def sum_over_columns(
    term: Callable[[jax.Array], jax.Array], X: jax.Array, Z: jax.Array, scale: Any = None
) -> jax.Array:
    """The sum over the columns j of term(scale_j (x_j - z_j)), for each pair of rows.

    It subtracts first, as |x|^2 + |z|^2 - 2 x'z cancels for rows that are close together.
    """
    shape, passes = (len(X), len(Z)), max(1, X.shape[-1] // _COLUMNS_AT_ONCE)
    if X.ndim == 2:  # Only rows with remainders would lose digits by being scaled first.
        X, Z, scale = _scaled(X, scale), _scaled(Z, scale), None

    def by_pass(rows: jax.Array) -> jax.Array:
        columns = jnp.pad(rows.T, [(0, -rows.shape[-1] % passes)] + [(0, 0)] * (rows.ndim - 1))
        return columns.reshape(passes, len(columns) // passes * (rows.ndim - 1), len(rows))

    def add(total: jax.Array, columns: tuple[Any, ...]) -> tuple[jax.Array, None]:
        differences = [
            lax.sub(lax.broadcast_in_dim(x, shape, (0,)), lax.broadcast_in_dim(z, shape, (1,)))
            for x, z in zip(*map(jnp.unstack, columns[:2]), strict=True)
        ]
        if X.ndim == 3:
            differences = list(map(lax.add, differences[::2], differences[1::2]))
        if scale is not None:
            differences = list(map(lax.mul, differences, jnp.unstack(columns[2][:, 0])))
        return lax.add(total, functools.reduce(lax.add, map(term, differences))), None

    # Without the checkpoint, reverse mode would keep a matrix of differences for every column.
    step = jax.checkpoint(add, prevent_cse=False)
    columns = by_pass(X), by_pass(Z), None if scale is None else by_pass(scale[None])
    return lax.scan(step, jnp.zeros(shape, X.dtype), columns)[0]


def squared_distances(X: jax.Array, Z: jax.Array, scale: Any = None) -> jax.Array:
    return sum_over_columns(lax.square, X, Z, scale)


def squared_distances_by_product(
    X: jax.Array, Z: jax.Array, rates: Any = None, noise: float = 32
) -> jax.Array:
    """sum_j rates_j (x_j - z_j)^2 by one matrix product, about the mean of Z.

    What lies within `noise` roundings of zero is zero, and keeps its derivatives.
    """
    if len(X) == 1 and X.ndim == 2:  # One pass over Z is then quicker.
        return jnp.sum(_scaled(X - Z, rates) * (X - Z), axis=1)[None]
    centre = lax.stop_gradient(jnp.mean(rounded(Z), axis=0))
    X, Z = rounded(X, centre), rounded(Z, centre)
    left, right = _scaled(X, rates), _scaled(Z, rates)
    sizes = jnp.sum(left * X, axis=1)[:, None] + jnp.sum(right * Z, axis=1)
    squares = sizes - 2 * left @ Z.T
    is_noise = squares <= noise * jnp.finfo(X.dtype).eps * sizes
    return squares - lax.stop_gradient(jnp.where(is_noise, squares, 0))


def manhattan_distances(X: jax.Array, Z: jax.Array, scale: Any = None) -> jax.Array:
    # Unlike `abs`, this has slope 0 at a tie, whichever row comes first.
    return sum_over_columns(lambda step: lax.mul(step, lax.sign(step)), X, Z, scale)


def inner_products(X: jax.Array, Z: jax.Array, scale: Any = None) -> jax.Array:
    products = _rough_inner_products(_scaled(X, scale), _scaled(Z, scale))
    return (products + products.T) / 2 if X is Z else products


def _rough_inner_products(X: jax.Array, Z: jax.Array) -> jax.Array:
    return rounded(X) @ rounded(Z).T


def _zeros(X: jax.Array) -> jax.Array:
    return jnp.zeros(len(X), X.dtype)


def _mean_absolute_differences(X: Any) -> Any:
    xp, m = namespace(X), len(X)
    rows_below_less_rows_above = 2 * xp.arange(m, dtype=X.dtype) - (m - 1)
    return rows_below_less_rows_above @ xp.sort(X, axis=0) * (2 / m**2)


SQUARED_DISTANCE = Measure(
    squared_distances, _zeros, lambda X: 2 * X.var(axis=0), squared_distances_by_product
)
MANHATTAN_DISTANCE = Measure(manhattan_distances, _zeros, _mean_absolute_differences)
INNER_PRODUCT = Measure(
    inner_products, lambda X: jnp.sum(rounded(X) ** 2, axis=1), None, _rough_inner_products
)


@on_host_if_known("measure", "views")
def inverse_mean_distances(rows: Any, *, measure: Measure, views: Views) -> Any:
    """For each view, over all pairs of rows: 0 if it is constant, and NaN if out of range."""
    assert measure.column_means is not None
    xp, limits = namespace(rows), np.finfo(rows.dtype)
    # NumPy adds rows one by one, for which float32 is too short.
    means = sum_by_view(measure.column_means(rounded(rows - rows[0]).astype(float)), views)
    # There must be room for distances far below the mean, and for some above it.
    in_range = (limits.tiny / limits.eps < means) & (means < limits.max / 256)
    inverses = xp.where(in_range, 1 / xp.where(in_range, means, 1), np.nan)
    return xp.where(means == 0, 0, inverses).astype(rows.dtype)


def range_faults(inverse_means: Any) -> Faults:
    message = (
        f"The distances between rows of X are too large or too small for {inverse_means.dtype}: "
        "rescale its columns."
    )
    return Faults({message: not_finite(inverse_means)})
