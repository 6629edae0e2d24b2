"""From a table of numbers, words, dates and gaps to a matrix, in the same way at every call."""

import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import _safe_indexing, check_array

from ltk_jax._base.columns import columns_with, entry_columns, moments, reciprocal
from ltk_jax.estimators._targets import is_missing

# Rarer words of a column share one indicator.
_MOST_WORDS = 128
# Text with this many values, in this share of its rows, names the rows rather than describing them.
_IDENTIFIER_COUNT, _IDENTIFIER_SHARE = 10, 0.8
# A number as people write it: with separators, a currency sign or a percent sign.
_WRITTEN_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)? ?[%$€£¥)]?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
# A date in any other order or with a month's name. Which part is the day cannot be told.
_WRITTEN_DATE = re.compile(
    r"(\d{1,2}[-./]\d{1,2}[-./]\d\d(\d\d)?|\d{4}[-./]\d{1,2}[-./]\d{1,2}|(\d{1,2}[-. ]+)?"
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-., ]+(\d{1,2}[, ]+)?\d\d(\d\d)?)"
    r"([T ]\d{1,2}:\d\d.*)?",
    re.IGNORECASE,
)
_EPOCH = datetime.datetime(1970, 1, 1)


def as_table(X: Any, owner: Any) -> Any:
    """A DataFrame as it is, and anything else as an array (m, d) whose entries keep their types."""
    if scipy.sparse.issparse(X):
        X = check_array(
            scipy.sparse.csc_array(X) if X.ndim == 2 else X,
            "csc",
            dtype=float,
            copy=True,
            ensure_all_finite=False,
            input_name="X",
            estimator=owner,
        )
        X.sum_duplicates()
        return X
    if hasattr(X, "columns"):
        if 0 not in X.shape:
            return X
        X = np.empty(X.shape)
    elif np.ma.is_masked(X):
        X = X.astype(float if X.dtype.kind in "biuf" else object).filled(np.nan)
    elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.asarray(X, dtype=object)
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X", estimator=owner)


def _is_numeric(table: Any) -> bool:
    dtypes = table.dtypes if hasattr(table, "columns") else [table.dtype]
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def _seconds(value: Any) -> float | None:
    """A date, a time of day or a duration in seconds. None for anything else."""
    value = getattr(value, "start_time", value)  # a pandas Period
    if isinstance(value, str) and _ISO_DATE.fullmatch(value):
        try:
            value = datetime.datetime.fromisoformat(value)
        except ValueError:
            return None
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    if isinstance(value, datetime.datetime):
        return value.timestamp() if value.tzinfo else (value - _EPOCH).total_seconds()
    if isinstance(value, datetime.date):
        value = value - _EPOCH.date()
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(_array_seconds(np.asarray(value)))
    return value.total_seconds() if isinstance(value, datetime.timedelta) else None


def _array_seconds(values: np.ndarray) -> np.ndarray:
    spans = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
    return spans / np.timedelta64(1, "s")


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str) and "_" in value else float(value)
    except ValueError:
        return None


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a table. Blank text is missing."""

    name: str
    values: np.ndarray
    present: np.ndarray
    is_categorical: bool

    @classmethod
    def of(cls, table: Any, position: int, name: str) -> Self:
        column = _safe_indexing(table, position, axis=1)
        values = np.asarray(column)
        if values.dtype.kind in "OUST":
            items = (x.decode() if isinstance(x, bytes) else x for x in values.tolist())
            stripped = ((x.strip() or None) if isinstance(x, str) else x for x in items)
            values = np.fromiter(stripped, object, len(values))
        is_categorical = str(column.dtype).lower().startswith(("categor", "enum", "dictionary"))
        return cls(name, values, ~is_missing(values), is_categorical)

    def numbers(self) -> tuple[np.ndarray, np.ndarray, bool]:
        """Floats, with NaN for gaps; where there is text instead; and whether they are times."""
        is_text = np.zeros(len(self.values), bool)
        if self.values.dtype.kind in "mM":
            return _array_seconds(self.values), is_text, True
        if self.values.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: column {self.name!r} holds some.")
        if self.values.dtype != object:
            return self.values.astype(float), is_text, False
        present, numbers = self.values[self.present], np.full(len(self.values), np.nan)
        read = [_seconds(value) for value in present]
        if not (is_time := any(seconds is not None for seconds in read)):
            try:
                read = [_number(value) for value in present]
            except TypeError as error:
                raise TypeError(f"Column {self.name!r} cannot be read: {error}.") from None
        numbers[self.present], is_text[self.present] = read, [x is None for x in read]
        return numbers, is_text, is_time

    def words(self) -> np.ndarray:
        """Text, (m, 1), in which a gap is empty. 3 and 3.0 are one word."""
        whole = (int(x) if isinstance(x, float) and x % 1 == 0 else x for x in self.values.tolist())
        return np.where(self.present, [str(x) for x in whole], "")[:, None]

    def refuse(self, value: Any, is_time: bool) -> ValueError:
        kind, cure = (
            "dates",
            "Write every date as 2024-12-31, or convert the column to a date type.",
        )
        if not is_time:
            kind, cure = "numbers", 'Read it with options such as na_values="?" or decimal=",".'
        return ValueError(
            f"Column {self.name!r} holds {kind}, but also the text {str(value)!r}. {cure} If its "
            "values are categories, give it a categorical dtype when fitting."
        )

    def holds_words(self, counted: np.ndarray) -> bool:
        """Whether to code it as categories. Text that would mislead is refused."""
        _, is_text, is_time = self.numbers()
        if not (self.is_categorical or is_text.any()):
            return False
        words = self.words()[self.present & counted, 0]
        found, counts = np.unique(words, return_counts=True)
        patterns = {True: _WRITTEN_DATE} | ({} if is_time else {False: _WRITTEN_NUMBER})
        for are_dates, pattern in (
            patterns.items() if len(found) and not self.is_categorical else ()
        ):
            matches = np.array([bool(pattern.fullmatch(word)) for word in found])
            if max(matches.mean(), np.average(matches, weights=counts)) > 0.5:
                raise self.refuse(self.values[is_text][0], are_dates)
        if len(found) >= max(_IDENTIFIER_COUNT, _IDENTIFIER_SHARE * len(words)):
            raise ValueError(
                f"Column {self.name!r} holds text that differs in nearly every row, such as "
                f"{str(words[0])!r} ({len(found):,} values in {len(words):,} rows), so it cannot "
                "describe a new one. Drop it; if it holds dates, convert it to a date type."
            )
        return True


@dataclasses.dataclass(frozen=True)
class Coding:
    """What was learned of a table's d columns, and the D columns that stand for them.

    Attributes:
        names, source: Each coded column's name, and the table's column that it comes from, (D,).
        fills: What takes the place of a gap or of a new word in each coded column, (D,).
        encoders: The encoder of each column of words, by position.
        times: The positions of the dates and durations, which are coded in seconds.
    """

    names: tuple[str, ...]
    source: np.ndarray
    fills: np.ndarray
    encoders: dict[int, OneHotEncoder]
    times: tuple[int, ...]

    @classmethod
    def of_numbers(cls, names: Sequence[str], positions: Sequence[int]) -> Self:
        """Those columns as they are, with nothing to fill a gap."""
        source = np.array(positions, int)
        return cls(tuple(names[j] for j in source), source, np.full(len(source), np.nan), {}, ())

    @classmethod
    def learn(
        cls, table: Any, names: list[str], positions: list[int], weight: np.ndarray, mark_gaps: bool
    ) -> Self:
        """From the rows of some weight. With `mark_gaps`, a number with gaps gets an indicator."""
        counted, encoders, times, shares = weight > 0, {}, [], {}
        for j in [] if _is_numeric(table) else positions:
            column = Column.of(table, j, names[j])
            if column.holds_words(counted):
                words = column.words()[counted]
                encoders[j] = encoder = OneHotEncoder(max_categories=_MOST_WORDS).fit(words)
                shares[j] = weight[counted] @ encoder.transform(words) / weight.sum()
            elif column.numbers()[2]:
                times.append(j)

        plain = cls.of_numbers(names, [j for j in positions if j not in encoders])
        numbers = dataclasses.replace(plain, times=tuple(times))._read(table, names)
        numbers = numbers if counted.all() else numbers[counted]
        gaps = columns_with(np.isnan, numbers)
        fills = moments(numbers, weight[counted])[0]
        if gaps.any():
            imputer = SimpleImputer(strategy="median", keep_empty_features=True)
            fills[gaps] = imputer.fit(numbers[:, gaps]).statistics_
        if not encoders and not (mark_gaps and gaps.any()):
            return dataclasses.replace(plain, fills=fills, times=tuple(times))

        coded = list(zip(plain.source.tolist(), plain.names, fills.tolist(), strict=True))
        coded += [(j, f"{names[j]} is missing", 0.0) for j in plain.source[gaps & mark_gaps]]
        for j, encoder in encoders.items():
            labels = [label[1:] or "missing" for label in encoder.get_feature_names_out([""])]
            labels = [label.replace("infrequent_sklearn", "other") for label in labels] or ["none"]
            # Of two words, the first one's indicator adds nothing.
            kept = list(zip(labels, shares[j], strict=True))[len(labels) == 2 :]
            coded += [(j, f"{names[j]}={label}", share) for label, share in kept]
        source, coded_names, all_fills = zip(*sorted(coded, key=lambda x: x[0]), strict=True)
        return cls(coded_names, np.array(source), np.array(all_fills), encoders, tuple(times))

    def __call__(self, table: Any, names: Sequence[str]) -> tuple[Any, Any]:
        """The coded rows, (m, D), which share no memory with the table; and what was filled in.

        That is None, or a mask (m, D), which is sparse if the rows are.
        """
        X = self._read(table, names)
        filled = X != X if columns_with(np.isnan, X).any() else None
        if scipy.sparse.issparse(X):
            np.copyto(X.data, self.fills[entry_columns(X)], where=np.isnan(X.data))
        else:
            np.copyto(X, self.fills, where=np.isnan(X))
        if (gaps := columns_with(np.isnan, X)).any():
            raise ValueError(
                f"Column {self.names[gaps.argmax()]!r} has missing values (NaN), and this model, "
                "saved by an earlier release, holds nothing to fill them with. Fill them, or refit."
            )
        return X, filled

    @property
    def is_indicator(self) -> np.ndarray:
        """Which coded columns mark a word or a gap, (D,)."""
        return np.isin(self.source, list(self.encoders)) | (np.diff(self.source, prepend=-1) == 0)

    def by_column(self) -> dict[int, list[int]]:
        """The positions of each column's coded columns."""
        found: dict[int, list[int]] = {}
        for coded, column in enumerate(self.source.tolist()):
            found.setdefault(column, []).append(coded)
        return found

    def standardising(self, X: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Factors that give numbers a deviation of 1, (D,). A rare word is not blown up."""
        deviations = moments(X, weight)[1]
        return np.where(self.is_indicator, deviations > 0, reciprocal(deviations))

    def taming_times(self, X: np.ndarray, weight: np.ndarray) -> Any:
        """Factors that give dates the others' typical deviation, as seconds are no one's choice."""
        if not self.times:
            return 1.0
        deviations = moments(X, weight)[1]
        is_time = np.isin(self.source, self.times) & ~self.is_indicator
        others = deviations[~is_time & (deviations > 0)]
        return np.where(
            is_time, (np.median(others) if len(others) else 1) * reciprocal(deviations), 1
        )

    def _read(self, table: Any, names: Sequence[str]) -> Any:
        """With NaN for each gap and each new word."""
        if scipy.sparse.issparse(table):  # `as_table` has made a copy.
            X = table
        elif _is_numeric(table) and not (self.encoders or self.times):
            X = np.take(np.asarray(table), self.source, axis=1).astype(float, copy=False)
        else:
            X = np.empty((len(table), len(self.source)))
            for j in np.unique(self.source).tolist():
                X[:, self.source == j] = self._read_column(Column.of(table, j, names[j]), j)
        marks = self.is_indicator & ~np.isin(self.source, list(self.encoders))
        if marks.any():
            X[:, marks] = np.isnan(X[:, marks])
        if (infinite := columns_with(np.isinf, X)).any():
            name = names[self.source[infinite.argmax()]]
            raise ValueError(f"Column {name!r} holds infinity. Drop or cap those values.")
        return X

    def _read_column(self, column: Column, position: int) -> np.ndarray:
        if encoder := self.encoders.get(position):
            words, count = column.words(), np.count_nonzero(self.source == position)
            known = np.isin(words[:, 0], encoder.categories_[0])
            coded = np.full((len(words), count), np.nan)
            if known.any():
                coded[known] = encoder.transform(words[known]).toarray()[:, -count:]
            return coded
        numbers, is_text, is_time = column.numbers()
        if is_text.any():
            raise column.refuse(column.values[is_text][0], position in self.times)
        if is_time != (position in self.times) and column.present.any():
            raise ValueError(
                f"Column {column.name!r} held {'numbers' if is_time else 'dates or times'} in fit, "
                f"but now holds {column.values[column.present][0]}. Give it the same type."
            )
        return numbers[:, None]
