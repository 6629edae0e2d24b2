"""Views: sets of a table's columns, from the names and positions that people give."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import namespace

Views = tuple[tuple[int, ...], ...]


def padded_views(views: Views, width: int) -> np.ndarray:
    """(views, widest view) positions, padded with one that is out of range and reads as 0."""
    table = np.full((len(views), max(map(len, views))), width, np.int32)
    for row, view in zip(table, views, strict=True):
        row[: len(view)] = view
    return table


def take_columns(array: jax.Array, positions: Any) -> jax.Array:
    """Those at a row of `padded_views`."""
    return jnp.take(array, positions, axis=-1, mode="fill", fill_value=0)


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


def for_each_view(kernels: Mapping[Any, Any], names: Sequence[str]) -> list[Any]:
    """The entries of `kernels={view: ...}`, in the views' order."""
    if set(by_name := {str(name): own for name, own in kernels.items()}) != set(names):
        raise ValueError(
            f"kernels must have an entry for each of the views {list(names)}, but has "
            f"{list(by_name)}. Name the views with views={{name: columns}}."
        )
    return [by_name[name] for name in names]
