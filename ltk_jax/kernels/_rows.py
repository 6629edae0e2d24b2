"""Tables of features as people hold them, and the views that they name in them."""

import datetime
import functools
import numbers
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, namespace
from ltk_jax._base.compiling import compiled, on_host_if_known
from ltk_jax._base.inputs import (
    Faults,
    _as_real,
    any_fault,
    as_float,
    as_shifted,
    cast,
    constant_columns,
    is_traced,
    not_finite,
    raise_first,
)

Views = tuple[tuple[int, ...], ...]


def column_names(table: Any) -> tuple[str, ...] | None:
    """A DataFrame's column names; None for an array."""
    return tuple(map(str, table.columns)) if hasattr(table, "columns") else None


class Header(NamedTuple):
    """What a kernel needs to know of a table's columns.

    Attributes:
        is_time: Which of them hold dates or durations. None for an array, which cannot tell.
    """

    width: int
    names: tuple[str, ...] | None = None
    is_time: tuple[bool, ...] | None = None

    @classmethod
    def of(cls, table: Any, name: str = "X") -> Self:
        if (names := column_names(table)) and hasattr(table, "dtypes"):
            return cls(len(names), names, tuple(map(_is_time, table.dtypes)))
        return cls(_two_dimensional(_as_real(table, name), name).shape[1], names)

    def take(self, positions: Sequence[int]) -> "Header":
        names, is_time = (x and tuple(x[j] for j in positions) for x in self[1:])  # type: ignore[index]
        return Header(len(positions), names, is_time)  # type: ignore[arg-type]

    def require_match(self, table: Any, name: str, own_name: str) -> None:
        other = Header.of(table, name)
        if other.width != self.width:
            raise ValueError(
                f"{name} has {other.width} columns but {own_name} has {self.width}: "
                "pass the same features, one row per example."
            )
        for found, expected in zip(other.names or (), self.names or (), strict=False):
            if found != expected:
                raise ValueError(
                    f"{name} has the column {found!r} where {own_name} has {expected!r}: "
                    "pass the same columns in the same order."
                )


def _is_time(dtype: Any) -> bool:
    """For a column of pandas or of Polars."""
    return getattr(dtype, "kind", "") in ("M", "m") or getattr(dtype, "is_temporal", bool)()


def in_seconds(value: Any) -> Any:
    """A duration in seconds, with NumPy's years and months at their mean length. Others stay."""
    if isinstance(value, np.timedelta64):
        is_calendar = np.datetime_data(value.dtype)[0] in ("Y", "M")
        return float((value.astype("m8[s]") if is_calendar else value) / np.timedelta64(1, "s"))
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def as_numbers(table: Any, read: Container[int] | None = None) -> Any:
    """A DataFrame's dates as seconds since 1970, and zeros for the columns that are not `read`."""
    if not hasattr(table, "columns") or not hasattr(table, "dtypes"):
        return table
    is_time = list(map(_is_time, table.dtypes))
    is_read = [read is None or j in read for j in range(len(is_time))]
    if all(is_read) and not any(is_time):
        return table

    def column(j: int, label: Any) -> Any:
        if not is_read[j]:
            return np.zeros(len(table), bool)
        values = table.iloc[:, j] if hasattr(table, "iloc") else table[label]
        if is_time[j]:
            has_zone = getattr(values.dtype, "tz", None) is not None
            times = np.asarray(values.dt.tz_convert(None) if has_zone else values)
            spans = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
            return spans / np.timedelta64(1, "s")
        return _as_real(values, f"Column {label!r}")

    return np.column_stack([column(j, label) for j, label in enumerate(table.columns)])


def as_rows(table: Any, name: str) -> jax.Array:
    """An (m, d) array that sets the dtype."""
    try:
        return _two_dimensional(as_float(table, name), name)
    except ValueError:
        for label in getattr(table, "columns", ()):
            where = f"Column {label!r} of {name}"
            raise_first(row_faults(cast(table[label], where, float), where))
        raise


def as_matching_rows(
    table: Any, name: str, like: jax.Array, like_names: tuple[str, ...] | None, like_name: str
) -> jax.Array:
    """An array with the columns and the dtype of `like`."""
    rows = cast(as_numbers(table), name, like.dtype)
    given = table if hasattr(table, "columns") else rows
    Header(like.shape[1], like_names).require_match(given, name, like_name)
    return rows


def _two_dimensional(rows: jax.Array, name: str) -> jax.Array:
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (rows, columns), not {rows.shape}. "
            "Use reshape(-1, 1) for one feature, or reshape(1, -1) for one row."
        )
    return rows


def row_faults(rows: jax.Array, name: str) -> Faults:
    return Faults({f"{name} holds NaN or infinity: drop or fill those entries.": not_finite(rows)})


def refusal(faults: Faults) -> jax.Array | None:
    """Whether any fault applies, if that is being traced. Otherwise the first is raised."""
    raise_first(faults)
    return any_fault(faults) if is_traced(faults) else None


def is_narrowed(table: Any, dtype: Any) -> bool:
    """Whether `dtype` may lose the digits in which the table's rows differ, as it does of times."""
    source = _as_real(table, "X").dtype
    return dtype == np.float32 and source.itemsize >= (4 if source.kind in "iu" else 8)


def with_remainders(table: Any) -> Any:
    """(m, 2, d): each row in float32, and what its rounding left out."""
    source = _as_real(table, "X")
    rounded = cast(source, "X", np.float32)
    remainders, _ = as_shifted(source, "X", np.float32, constant(rounded))
    stack = np.stack if namespace(source) is np else _stack_on_any_mesh
    return stack([rounded, constant(remainders)], axis=1)


_stack_on_any_mesh = compiled("axis")(jnp.stack)


def without_rounding_noise(rows: Any, table: Any) -> Any:
    """The `rows` of a table, exactly constant in each column that is so but for rounding."""
    source = constant(_as_real(table, "X"))
    if not jnp.issubdtype(source.dtype, jnp.floating):
        return rows
    wide = source if source.dtype == np.float64 else cast(source, "X", np.float32)
    return _repeat_first(rows, _constant_columns(wide))


_constant_columns = on_host_if_known()(constant_columns)


@on_host_if_known()
def _repeat_first(rows: Any, columns: Any) -> Any:
    # The second term is 0, and carries each row's own derivative.
    return namespace(rows).where(columns, constant(rows[0]) + (rows - constant(rows)), rows)


def padded_views(views: Views, width: int) -> np.ndarray:
    """(views, widest view) positions, padded with one that is out of range and reads as 0."""
    table = np.full((len(views), max(map(len, views))), width, np.int32)
    for row, view in zip(table, views, strict=True):
        row[: len(view)] = view
    return table


def sum_by_view(values: Any, views: Views) -> Any:
    """From a value for each column, (d, ...), the sum over each view, (views, ...)."""
    if namespace(values) is np:
        return np.stack([values[list(view)].sum(axis=0) for view in views])
    index = np.repeat(np.arange(len(views)), list(map(len, views)))
    return jax.ops.segment_sum(values[np.concatenate(views)], index, len(views))


def resolve_views(
    views: Any, width: int, names: tuple[str, ...] | None
) -> tuple[tuple[str, ...], Views]:
    """Each view's name, and the positions of its columns."""
    labels = names or tuple(f"x{j}" for j in range(width))
    found: list[tuple[str, tuple[int, ...]]] | None
    if isinstance(views, str):
        whole = [("all", tuple(range(width)))]
        singles: list[tuple[str, tuple[int, ...]]] = [
            (label, (j,)) for j, label in enumerate(labels)
        ]
        found = {"all": whole, "columns": singles, "all+columns": whole + singles}.get(views)
    elif isinstance(views, Mapping):
        found = [
            (str(key), resolve_columns(view, width, names, "A view")) for key, view in views.items()
        ]
    elif isinstance(views, Iterable):
        columns = [resolve_columns(view, width, names, "A view") for view in views]
        found = [
            ("+".join(labels[j] for j in view) if len(view) <= 3 else f"view {v}", view)
            for v, view in enumerate(columns)
        ]
    else:
        found = None
    if not found:
        raise ValueError(
            'views must be "all", "columns", "all+columns", or a list or dict of views, '
            f"each a list of columns. Got {views!r}."
        )
    return tuple(name for name, _ in found), tuple(view for _, view in found)


def resolve_columns(
    listed: Any, width: int, names: tuple[str, ...] | None, what: str
) -> tuple[int, ...]:
    """The positions of some columns. `what` starts a message about them, such as "A view"."""
    if isinstance(listed, slice):
        if isinstance(listed.start, str) or isinstance(listed.stop, str):
            raise ValueError(f"A slice takes positions, not names: list those of {listed}.")
        listed = range(width)[listed]
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    is_single = isinstance(listed, str) or not isinstance(listed, Iterable)
    if not (columns := [listed] if is_single else list(listed)):
        raise ValueError(f"{what} is empty: give it at least one column.")
    places = _places(names) if names and any(isinstance(x, str) for x in columns) else None
    return tuple(_position(column, width, places, what) for column in columns)


@functools.lru_cache(maxsize=1)
def _places(names: tuple[str, ...]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        found.setdefault(name, []).append(place)
    return found


def _position(column: Any, width: int, places: dict[str, list[int]] | None, what: str) -> int:
    if isinstance(column, str):
        if places is None:
            raise ValueError(
                f"{what} names the column {column!r}, but X has no column names: "
                "pass a DataFrame, or give positions."
            )
        if len(found := places.get(column, [])) != 1:
            raise ValueError(
                f"{what} names the column {column!r}, but X has {len(found)} columns of that name. "
                f"Its columns are {list(places)[:30]}{' and more' * (len(places) > 30)}."
            )
        return found[0]
    if isinstance(column, bool) or not isinstance(column, numbers.Integral):
        raise ValueError(
            f"{what} lists column names or integer positions, not {column!r}. "
            "Turn a mask into positions with np.flatnonzero."
        )
    if not -width <= int(column) < width:
        raise ValueError(
            f"{what} has the position {column}, but X has {width} columns: use 0 to {width - 1}."
        )
    return int(column) % width
