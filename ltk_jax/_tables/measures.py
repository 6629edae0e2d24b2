"""Columns of numbers, times and quantities, and how they are told from categories."""

import contextlib
import dataclasses
import datetime
import re
from collections import Counter
from typing import Any, Self

import numpy as np

from ltk_jax._tables.table import Column
from ltk_jax._tables.values import (
    DATE,
    DAY_AND_MONTH,
    DURATION,
    EPOCHS,
    MISSING,
    NUMBER,
    TIMES,
    ZONED_DATE,
    is_written_date,
    measure,
    plain,
)

# The kind of a column is decided on at most about this many of its distinct values.
_SAMPLE = 200
# Fewer distinct values than this lose little as categories.
_MANY = 10
# Text with many values, in this share of its rows, names the rows rather than describing them.
# But what stands in few of all the rows, such as a remark, is read as rare categories.
_IDENTIFIER_SHARE, _FEW_ROWS = 0.8, 0.1
# Numbers with separators, and quantities in several parts, which cannot be read without a guess.
_WRITTEN_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)? ?[%$€£¥)]?")
_WRITTEN_QUANTITY = re.compile(r"(PT?|[-<>~$€£¥] ?)?(\d[\d.,]*\+? ?([^\W\d]|[°'\"/])+ ?){1,4}")
# Beside a few numbers, a word or a bracket such as 10+ makes them all categories.
_LABEL = re.compile(r"[^\W\d]|^[<>≤≥]=? ?\d|\d ?\+$")
_CURES = {
    NUMBER: 'Read it with options such as na_values="?", thousands="," or decimal=",".',
    DURATION: "Write every time as 23:59:00, or convert the column to a duration type.",
    DATE: "Write every date as 2024-12-31, or convert the column to a date type.",
    ZONED_DATE: "Give every date its zone, as with dt.tz_localize or 2024-12-31T23:59+01:00.",
}


@dataclasses.dataclass(frozen=True)
class Measures:
    """A column of numbers in one of `units`. With none, it was empty in the fit and is ignored."""

    units: tuple[str, ...] = (NUMBER,)
    day_first: bool | None = None

    @classmethod
    def learn(cls, column: Column, counted: np.ndarray, name: str) -> Self | None:
        """From the counted rows. None if they hold categories."""
        if column.measured:
            unit, numbers = column.measured
            return cls(() if np.isnan(numbers[counted]).all() else (unit,))
        values, index = column.distinct
        counts = np.bincount(index[counted], minlength=len(values))[:-1]
        seen = np.flatnonzero(counts)
        sample = {j: plain(values[j]) for j in seen[:: len(seen) // _SAMPLE + 1].tolist()}
        if not (present := [x for x in sample.values() if x is not None and x not in MISSING]):
            return cls(())
        n_rows = counts.sum() - sum(counts[j] for j, x in sample.items() if x is None)
        if any(isinstance(x, complex) for x in present):
            raise ValueError(f"Complex data not supported: column {name!r} holds some.")
        if column.order is not None:
            return None
        is_few = len(present) < _MANY
        if not column.is_categorical:
            day_first = None
            if any(DAY_AND_MONTH.match(str(x)) for x in present):
                day_first = _is_day_first([values[j] for j in seen])
            if common := _common_unit(
                present, day_first, is_few, len(present) <= max(4, n_rows / 2)
            ):
                return cls((common,), day_first)
        if not is_few and len(seen) >= max(_IDENTIFIER_SHARE * n_rows, _FEW_ROWS * counted.sum()):
            raise ValueError(
                f"Column {name!r} holds text that differs in nearly every row, such as "
                f"{str(present[0])!r} ({len(seen):,} values in {n_rows:,} rows), so it cannot "
                "describe a new one. Drop it; if it holds dates, convert it to a date type."
            )
        return None

    @property
    def is_time(self) -> bool:
        return any(unit in TIMES for unit in self.units)

    def read(self, value: Any, name: str) -> float:
        """One value, or NaN if it is missing."""
        if type(value) in (float, int, bool) and NUMBER in self.units:
            return value
        if not self.units or (value := plain(value)) is None or value in MISSING:
            return np.nan
        if (found := measure(value, self.day_first)) and found[0] in self.units:
            return found[1]
        unit = self.units[0]
        held = unit if unit in _CURES else f"quantities such as {unit.replace('#', '12')!r}"
        cure = _CURES.get(unit, "Write every value as a plain number in one unit.")
        if found and (found[0], unit) == (ZONED_DATE, DATE):
            cure = "Give the fit's dates a time zone too, or remove it with dt.tz_localize(None)."
        elif not found and DAY_AND_MONTH.match(str(value)):
            cure = f"Its day, month and year cannot be told apart. {cure}"
        raise ValueError(
            f"Column {name!r} holds {held}, but also the "
            f"{'text' if isinstance(value, str) else 'value'} {str(value)!r}. {cure} If its values "
            "are categories, give it a categorical dtype when fitting."
        )

    def read_column(self, column: Column, name: str) -> np.ndarray:
        if not self.units:
            return np.full(len(column.data), np.nan)
        if column.measured and column.measured[0] in self.units:
            return column.measured[1]
        if self not in column.numbers:
            values, index = column.distinct
            column.numbers[self] = np.append(self._read_all(values[:-1], name), np.nan)[index]
        return column.numbers[self]

    def _read_all(self, values: list[Any], name: str) -> Any:
        """As `read` would. Plain numbers and ISO dates need no Python call for each."""
        with contextlib.suppress(TypeError, ValueError):
            if NUMBER in self.units and set(map(type, values)) <= {str, float, int, bool}:
                return np.array(values, float)
            if epoch := EPOCHS.get(self.units[0]):
                dates = map(datetime.datetime.fromisoformat, values)
                return np.array([(date - epoch).total_seconds() for date in dates])
        return np.array([self.read(value, name) for value in values], float)


def _is_day_first(values: list[Any]) -> bool | None:
    """None unless a number above 12 shows the order, and none shows the other."""
    dates = [found for x in values if (found := DAY_AND_MONTH.match(str(x).strip()))]
    first, second = (any(int(date[part]) > 12 for date in dates) for part in (1, 3))
    return None if first == second else first


def _meant_unit(text: Any, found: tuple[str, float] | None) -> str | None:
    """The unit that a value was meant to have, given what `measure` found."""
    if not isinstance(text, str) or (found and found[0] in _CURES):
        return found[0] if found else None
    if is_written_date(text):
        return DURATION if re.match(r"\d+:", text) else DATE
    if found:
        return found[0]
    if _WRITTEN_NUMBER.fullmatch(text):
        return NUMBER
    return re.sub(r"[\d.,]+", "#", text) if _WRITTEN_QUANTITY.fullmatch(text) else None


def _common_unit(values: list[Any], day_first: Any, is_few: bool, repeat: bool) -> str | None:
    """The unit that most of the distinct values were meant to have, so the rest must have it."""
    found = [measure(value, day_first) for value in values]
    units = list(map(_meant_unit, values, found))
    counts = Counter(filter(None, units))
    if 2 * counts.total() <= len(values):
        return None
    unit = counts.most_common(1)[0][0]
    if unit not in _CURES:  # Codes such as 4G and 12B only look like quantities.
        if is_few:
            is_code = any(re.search(r"\d[A-Za-z]", str(value)) for value in values)
            return unit if counts[unit] == len(values) and all(found) and not is_code else None
        is_lettered = len(counts) > 2 and all(re.fullmatch("# ?[A-Z]", x) for x in counts)
        is_code = is_lettered and not all(x[-1] in "KMGBT" for x in counts)
        return unit if len(counts) <= 4 and not is_code else None
    others = (str(value) for value, own in zip(values, units, strict=True) if own not in _CURES)
    return None if is_few and repeat and any(map(_LABEL.search, others)) else unit
