"""From tables of features as people hold them to rows of numbers."""

import datetime
from collections.abc import Container, Sequence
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


def _column_labels(table: Any) -> Any:
    """In pyarrow, `columns` holds their values."""
    return getattr(table, "column_names" if hasattr(type(table), "column_names") else "columns", ())


def column_names(table: Any) -> tuple[str, ...] | None:
    """A DataFrame's column names; None for an array."""
    return tuple(map(str, _column_labels(table))) if hasattr(table, "columns") else None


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
        for label in _column_labels(table):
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
