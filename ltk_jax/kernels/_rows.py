"""Tables of features as people hold them, and the views that they name in them."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from ltk_jax._base.inputs import Faults, as_float, cast, not_finite

Views = tuple[tuple[int, ...], ...]


def column_names(table: Any) -> tuple[str, ...] | None:
    """A DataFrame's column names; None for an array."""
    return tuple(map(str, table.columns)) if hasattr(table, "columns") else None


def as_rows(table: Any, name: str) -> jax.Array:
    """An (m, d) array that sets the dtype."""
    try:
        return _two_dimensional(as_float(table, name), name)
    except ValueError:
        for label in getattr(table, "columns", ()):
            as_float(table[label], f"Column {label!r} of {name}")
        raise


def as_matching_rows(
    table: Any, name: str, like: jax.Array, like_names: tuple[str, ...] | None, like_name: str
) -> jax.Array:
    """An array with the columns and the dtype of `like`."""
    rows, names = _two_dimensional(cast(table, name, like.dtype), name), column_names(table)
    if rows.shape[1] != like.shape[1]:
        raise ValueError(
            f"{name} has {rows.shape[1]} columns but {like_name} has {like.shape[1]}: "
            "pass the same features, one row per example."
        )
    for found, expected in zip(names or (), like_names or (), strict=False):
        if found != expected:
            raise ValueError(
                f"{name} has the column {found!r} where {like_name} has {expected!r}: "
                "pass the same columns in the same order."
            )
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
        found = [(str(key), _positions(view, width, names)) for key, view in views.items()]
    elif isinstance(views, Iterable):
        columns = [_positions(view, width, names) for view in views]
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


def _positions(view: Any, width: int, names: tuple[str, ...] | None) -> tuple[int, ...]:
    if isinstance(view, slice):
        view = range(width)[view]
    view = view.tolist() if hasattr(view, "tolist") else view
    columns = [view] if isinstance(view, str) or not isinstance(view, Iterable) else list(view)
    if not columns:
        raise ValueError("A view is empty: give each view at least one column.")
    return tuple(_position(column, width, names) for column in columns)


def _position(column: Any, width: int, names: tuple[str, ...] | None) -> int:
    if isinstance(column, str):
        if names is None:
            raise ValueError(
                f"views names the column {column!r}, but X has no column names: "
                "pass a DataFrame, or give positions."
            )
        if names.count(column) != 1:
            raise ValueError(
                f"views names the column {column!r}, but X has {names.count(column)} columns of "
                f"that name. Its columns are {list(names)}."
            )
        return names.index(column)
    if isinstance(column, bool) or not isinstance(column, numbers.Integral):
        raise ValueError(
            f"A view lists column names or integer positions, not {column!r}. "
            "Turn a mask into positions with np.flatnonzero."
        )
    if not -width <= int(column) < width:
        raise ValueError(
            f"views has the position {column}, but X has {width} columns: use 0 to {width - 1}."
        )
    return int(column) % width
