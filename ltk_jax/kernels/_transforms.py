"""Kernels on transformed rows, k(g(x), g(z)): some columns, a warp, ramps or a linear map."""

import abc
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax._base.frozen import Frozen
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._kernel import Kernel, Waves, entries, shown
from ltk_jax.kernels._measures import RowPairs, rounded
from ltk_jax.kernels._rows import Header
from ltk_jax.kernels._views import resolve_columns

_SHOWN_COLUMNS = 12


@pytree
class Wrapper(Kernel):
    """A kernel that holds one other, and distributes over its terms."""

    kernel: Kernel

    def _children(self) -> tuple[Kernel, ...]:
        if not isinstance(self.kernel, Kernel):
            raise ValueError(f"{type(self).__name__} takes a kernel first, not {self.kernel!r}.")
        return (self.kernel,)

    def _map_children(self, function: Callable[[Kernel], Kernel]) -> Self:
        return self._replace(kernel=function(*self._children()))

    def _terms(self) -> list[Kernel]:
        return [self._replace(kernel=term) for term in self.kernel._terms()]


class Transform(Wrapper):
    """`kernel` on other rows. A list of rates inside it still stands for several kernels."""

    _name: ClassVar[str]

    @abc.abstractmethod
    def _pairs(self, pairs: RowPairs) -> RowPairs:
        """The rows that `kernel` sees."""

    def _measured(self, pairs: RowPairs) -> jax.Array:
        return self.kernel._measured(self._pairs(pairs))

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        return self.kernel._values(measured, up_to_constant)

    def _factors(self, pairs: RowPairs) -> tuple[jax.Array, jax.Array] | None:
        return self.kernel._factors(self._pairs(pairs))

    @property
    def _count(self) -> int:
        return self._children()[0]._count

    def _in_turns(self) -> tuple[Kernel, int]:
        return self.kernel._in_turns()

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> Any:
        return self.kernel._frequencies(key, rank, self._pairs(RowPairs(row, None)).X)

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        return self.kernel._waves(frequencies, self._pairs(pairs))

    def _reads(self, width: int) -> set[int]:
        return set(range(width))

    def _shape(self, name: str) -> tuple[int, ...]:
        value = getattr(self, name)
        return np.shape(jax.tree.map(lambda x: np.empty(np.shape(x), bool), value))

    def _require_shape(self, name: str, *shapes: tuple[int, ...]) -> None:
        if self._shape(name) not in ((), *shapes):
            raise ValueError(
                f"{name} must be one number or have shape {' or '.join(map(str, shapes))}, for the "
                f"{shapes[0][0]} column(s) that it serves, but has shape {self._shape(name)}."
            )

    def _labels(self) -> list[str]:
        return [f"{self._name}({inner})" for inner in self.kernel._labels()]


def _numbered(width: int) -> tuple[str, ...]:
    """The names that pandas gives to columns that have none."""
    return tuple(map(str, range(width)))


def _selected(pairs: RowPairs, positions: Any, scale: jax.Array) -> RowPairs:
    """The scale waits in `pairs`, so that a period and the digits of a time are untouched by it."""
    ones = np.ones(positions.shape, bool)
    if isinstance(positions, np.ndarray) and len(positions) and np.all(np.diff(positions) == 1):
        positions = slice(int(positions[0]), int(positions[-1]) + 1)  # Quicker than a gather.
    outer = 1 if pairs.scale is None else pairs.scale[positions]
    return pairs.map(lambda rows: rows[..., positions], outer * scale * ones)


@pytree
class OnColumns(Transform):
    """`kernel.on(columns, scale)`: k(s * x[columns], s * z[columns]).

    Attributes:
        columns: A column, a list of them or a slice. A string is a name, and an integer a position.
        scale: s, one number or one for each column, at least 0: the inverse length scales of
            automatic relevance determination. It does not change a period.

    >>> from ltk_jax.kernels import Linear
    >>> Linear().on([0, 2], scale=[1.0, 0.5])([[1.0, 9.0, 4.0]]).tolist()
    [[5.0]]
    """

    columns: Any = static()
    scale: Any = 1.0
    _positions: tuple[int, ...] | None = static(default=None)

    _positive = _arrays = ("scale",)

    def __post_init__(self) -> None:
        columns = self.columns.tolist() if hasattr(self.columns, "tolist") else self.columns
        if isinstance(columns, slice):  # which cannot be hashed before Python 3.12
            columns = Frozen(columns.start, columns.stop, columns.step)
        elif not isinstance(columns, tuple | Frozen):
            is_single = isinstance(columns, str) or not isinstance(columns, Iterable)
            columns = (columns,) if is_single else tuple(columns)
        object.__setattr__(self, "columns", columns)

    def _listed(self) -> Any:
        return slice(*self.columns.values) if isinstance(self.columns, Frozen) else self.columns

    def _resolve(self, header: Header) -> Self:
        listed = self._listed()
        if self._positions is not None and header.names in (None, _numbered(header.width)):
            listed, header = self._positions, header._replace(names=None)
        positions = resolve_columns(listed, header.width, header.names, "A kernel's .on(...)")
        self._require_shape("scale", (len(positions),))
        inner, columns = header.take(positions), self.columns
        if header.names and len(set(header.names)) == header.width:
            columns = inner.names
        elif self._positions is None:
            columns = positions
        return self._replace(
            kernel=self._children()[0]._resolve(inner), columns=columns, _positions=positions
        )

    def _reads(self, width: int) -> set[int]:
        return set(self._positions or ())

    def _pairs(self, pairs: RowPairs) -> RowPairs:
        return _selected(pairs, np.array(self._positions), self.scale)

    def _labels(self) -> list[str]:
        scales = entries(self.scale)
        if isinstance(self.columns, Frozen):
            bounds = ("" if x is None else str(x) for x in self.columns.values)
            texts = [":".join(bounds).removesuffix(":")]
        else:
            texts = [x if isinstance(x, str) else f"x{x}" for x in self.columns]
        if len(scales) == len(texts) and set(scales) != {1}:
            texts = [f"{x}: {shown(s)}" for x, s in zip(texts, scales, strict=True) if s != 0]
            scales = [1]
        if len(texts) > _SHOWN_COLUMNS:
            texts[_SHOWN_COLUMNS:] = [f"and {len(texts) - _SHOWN_COLUMNS} more"]
        listed = ", ".join(texts + [f"scale={shown(scales)}"] * (set(scales) != {1}))
        form = "({}).on({})" if self.kernel._needs_brackets else "{}.on({})"
        return [form.format(inner, listed) for inner in self.kernel._labels()]


@pytree
class AtPositions(Transform):
    """`OnColumns` whose positions are an array, so that a loop can run over several."""

    positions: Any
    scale: Any

    def _pairs(self, pairs: RowPairs) -> RowPairs:
        return _selected(pairs, self.positions, self.scale)


def with_positions_as_leaves(kernel: Kernel) -> Kernel:
    """For `_gram` alone: the same kernel, whose structure no longer tells its columns."""
    kernel = kernel._map_children(with_positions_as_leaves)
    if isinstance(kernel, OnColumns):
        return AtPositions(kernel.kernel, np.array(kernel._positions), kernel.scale)
    return kernel


class _NewColumns(Transform):
    """A transform that computes new columns, in whose units any period inside it is."""

    @abc.abstractmethod
    def _map(self, rows: jax.Array) -> jax.Array:
        """g for each of the rows, which may come with their remainders. NumPy's stay NumPy's."""

    @abc.abstractmethod
    def _header(self, header: Header) -> Header:
        """The columns that it gives, once its shapes are checked against those that it takes."""

    def _pairs(self, pairs: RowPairs) -> RowPairs:
        return pairs.map(lambda rows: self._map(pairs.scaled(rows)), None)

    def _resolve(self, header: Header) -> Self:
        return super()._resolve(self._header(header))


@pytree
class Standardized(_NewColumns):
    """`kernel` on (x - center) / width. Both are constants: one number each, or (d,).

    >>> from ltk_jax.kernels import Linear
    >>> Standardized(Linear(), center=10, width=2)([[14.0]]).tolist()
    [[4.0]]
    """

    center: Any = 0.0
    width: Any = 1.0

    _name = "standardized"
    _arrays = "center", "width"

    def _map(self, rows: jax.Array) -> jax.Array:
        return rounded(rows, self.center) / self.width

    def _header(self, header: Header) -> Header:
        for name in self._arrays:
            self._require_shape(name, (header.width,))
        return Header(header.width, header.names)

    def _own_faults(self) -> dict[str, Any]:
        return {"width must be above 0.": (self.width <= 0).any()}


@pytree
class ArcsinhWarp(Standardized):
    """`kernel` on arcsinh((x - center) / width), which draws outliers and long tails in.

    >>> from ltk_jax.kernels import Linear
    >>> print(ArcsinhWarp(Linear(), center=0, width=1)([[0.1], [1000.0]], [[1.1752]]).round(1))
    [[0.1]
     [7.6]]
    """

    _name = "arcsinh_warp"

    def _map(self, rows: jax.Array) -> jax.Array:
        return namespace(rows).arcsinh(super()._map(rows))


@pytree
class Ramps(_NewColumns):
    """`kernel` on h_jk (r_jk(x_j) - center_jk), where r_jk rises from 0 to 1 between two knots.

    With `Linear`, that is an additive model: a piecewise-linear curve in each column.

    Attributes:
        knots: Constants that never fall along a row, (d, q + 1). A repeated one gives a ramp of 0.
        heights: h, at least 0: one number, one for each column (d, 1), or for each ramp (d, q).
        center: Constants of the same shapes, such as the ramps' means.

    >>> from ltk_jax.kernels import Linear
    >>> Ramps(Linear(), knots=[[0, 1, 3]]).diagonal([[-1.0], [2.0], [9.0]]).tolist()
    [0.0, 1.25, 2.0]
    """

    knots: Any
    heights: Any = 1.0
    center: Any = 0.0

    _name = "ramps"
    _positive = ("heights",)
    _arrays: ClassVar[tuple[str, ...]] = "knots", "heights", "center"

    def _ramps(self, rows: jax.Array) -> jax.Array:
        """r - center, (m, d, q)."""
        xp, starts = namespace(rows, self.knots), self.knots[:, :-1]
        above = rows[..., None] - starts if rows.ndim == 2 else rows[:, 0, :, None] - starts
        above = above if rows.ndim == 2 else above + rows[:, 1, :, None]
        widths = self.knots[:, 1:] - starts
        ramps = (above * ((widths > 0) / xp.where(widths > 0, widths, 1))).clip(0, 1)
        return ramps - self.center

    def _map(self, rows: jax.Array) -> jax.Array:
        ramps = self.heights * self._ramps(rows)
        return ramps.reshape(len(rows), self.knots.size - len(self.knots))

    def _header(self, header: Header) -> Header:
        d, shape = header.width, self._shape("knots")
        if len(shape) != 2 or shape[0] != d or shape[1] < 2:
            raise ValueError(
                f"knots must have a row of two or more for each of the {d} column(s), not {shape}."
            )
        for name in ("heights", "center"):
            self._require_shape(name, (d, 1), (d, shape[1] - 1))
        return Header(d * (shape[1] - 1))

    def _own_faults(self) -> dict[str, Any]:
        falls = namespace(self.knots).diff(self.knots) < 0
        return {"knots must not fall along a row: sort them.": falls.any()}


@pytree
class MonotoneWarp(Ramps):
    """`kernel` on the sum of each column's `Ramps`: a rising, piecewise-linear warp of it.

    The warp rises by h_jk between two knots, and is flat beyond the first and the last.

    Attributes:
        partial: Warp only the first columns, one for each row of `knots`. Static under `jit`.

    >>> from ltk_jax.kernels import Linear
    >>> MonotoneWarp(Linear(), [[0, 1, 3]], heights=[[1, 4]])([[2.0]], [[1.0]]).tolist()
    [[3.0]]
    """

    partial: bool = static(default=False)

    _name = "monotone_warp"

    def _map(self, rows: jax.Array) -> jax.Array:
        xp, ramps = namespace(rows, self), self._ramps(rows[..., : (d := len(self.knots))])
        # As a sum, XLA would store the heights and the centres once for each row.
        warped = xp.einsum("mdq,dq->md", ramps, xp.broadcast_to(self.heights, ramps.shape[1:]))
        if d == rows.shape[-1]:
            return warped
        return xp.concatenate([warped, rounded(rows[..., d:])], 1)

    def _header(self, header: Header) -> Header:
        super()._header(Header(min([header.width, *self._shape("knots")[: self.partial]])))
        return Header(header.width, header.names)


@pytree
class ModulatedRamps(Ramps):
    """`kernel` on each of the `Ramps` times the cosine and the sine of 2 pi x / period.

    With `Linear`, that is a cycle whose shape changes between the knots, and stays so after them.

    Attributes:
        periods: Constants above 0, in the columns' units, which for dates are seconds: one or (p,).

    >>> from ltk_jax.kernels import Linear
    >>> ModulatedRamps(Linear(), [[0, 8]], periods=4)([[2.0]], [[8.0], [10.0]]).round(4).tolist()
    [[-0.25, 0.25]]
    """

    periods: Any = 1.0

    _name = "modulated_ramps"
    _arrays = "knots", "heights", "center", "periods"

    def _map(self, rows: jax.Array) -> jax.Array:
        xp = namespace(rows, self)
        angles = 2 * np.pi * rounded(rows, self.knots[:, -1])[..., None] / self.periods
        waves = xp.concatenate([xp.cos(angles), xp.sin(angles)], 2)
        products = (self.heights * self._ramps(rows))[..., None] * waves[:, :, None]
        return products.reshape(len(rows), math.prod(products.shape[1:]))

    def _header(self, header: Header) -> Header:
        if len(shape := self._shape("periods")) > 1:
            raise ValueError(f"periods must be one number or a list, not of shape {shape}.")
        return Header(super()._header(header).width * 2 * math.prod(shape))

    def _own_faults(self) -> dict[str, Any]:
        return super()._own_faults() | {"periods must be above 0.": (self.periods <= 0).any()}


@pytree
class Projected(_NewColumns):
    """`kernel` on the components x'A, such as principal ones, or a learned mixing of the columns.

    Attributes:
        matrix: A, (d, q), with entries of either sign.
        append: Keep the d columns too, with the components after them. Static under `jit`.

    >>> from ltk_jax.kernels import Linear
    >>> Projected(Linear(), [[1.0], [-1.0]])([[5.0, 2.0]]).tolist()
    [[9.0]]
    """

    matrix: Any
    append: bool = static(default=False)

    _name = "projected"
    _free = _arrays = ("matrix",)

    def _map(self, rows: jax.Array) -> jax.Array:
        rows = rounded(rows)
        found = rows @ self.matrix
        return namespace(found).concatenate([rows, found], 1) if self.append else found

    def _header(self, header: Header) -> Header:
        d, shape = header.width, self._shape("matrix")
        if len(shape) != 2 or shape[0] != d or not (shape[1] or self.append):
            raise ValueError(f"matrix must have shape ({d}, components), not {shape}.")
        names = tuple(f"component {j}" for j in range(shape[1]))
        if self.append:
            return Header(d + len(names), header.names and header.names + names)
        return Header(len(names), header.names and names)
