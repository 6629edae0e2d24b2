"""The names of a table's columns: matching them with the fit's, and finding them in options."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from sklearn.utils.validation import validate_data

from ltk_jax._base.inputs import warn
from ltk_jax._tables.table import Table

Names = tuple[str, ...]


def own_names(table: Table) -> Names | None:
    """As text. The numbers 0, 1, ... that pandas gives to columns without names are none."""
    if table.labels is None or table.labels == tuple(range(len(table.labels))):
        return None
    return tuple(map(str, table.labels))


def in_order(table: Table, names: Names | None, model: Any) -> Table:
    """The table with its columns as the fitted model had them, whose `names` these are."""
    given, width = own_names(table), table.data.shape[1]
    if given == names and width == model.n_features_in_:
        return table
    wanted = names or tuple(map(str, range(model.n_features_in_)))
    places = {str(label): j for j, label in enumerate(table.labels or ())}
    if len(places) == width == len(wanted) and places.keys() == set(wanted):
        return table.take([places[name] for name in wanted])
    # scikit-learn compares only names that are text.
    if given and names and not (hasattr(model, "feature_names_in_") and given == table.labels):
        raise ValueError(
            f"X has the columns {list(given)[:30]}, but the fit had {list(names)[:30]}. "
            "Pass the same columns, in any order."
        )
    validate_data(model, table.native, reset=False, skip_check_array=True)
    return table


def _with_integers(option: Any, change: Any) -> Any:
    if isinstance(option, Mapping):
        return {key: _with_integers(part, change) for key, part in option.items()}
    option = option.tolist() if hasattr(option, "tolist") else option
    if isinstance(option, Iterable) and not isinstance(option, str):
        return [_with_integers(part, change) for part in option]
    is_integer = isinstance(option, numbers.Integral) and not isinstance(option, bool)
    return change(option) if is_integer else option


def by_name(option: Any, names: Names | None, what: str) -> Any:
    """An option that lists columns, with its integers as text if they can only be names."""
    if not names or not any(name.isdecimal() for name in names):
        return option
    listed: list[int] = []
    _with_integers(option := _with_integers(option, int), listed.append)
    if not set(map(str, listed)) <= set(names):
        return option
    if any(j >= len(names) for j in listed):
        return _with_integers(option, str)
    if moved := [j for j in listed if names[j] != str(j)]:
        warn(
            f"{what} lists {moved[0]}, which is read as a position: the column named "
            f"{names[moved[0]]}. For the column named {moved[0]}, write {str(moved[0])!r}."
        )
    return option
