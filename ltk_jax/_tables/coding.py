"""From a table to a matrix, in the way that the fit decided."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from ltk_jax._base.columns import (
    BLOCK,
    columns_with,
    dense,
    entry_columns,
    flatten_constant_columns,
    moments,
    reciprocal,
)
from ltk_jax._tables.categories import N_CODES, UNKNOWN, Categories, number_names, warn_if_unknown
from ltk_jax._tables.identifiers import Identifiers, find_identifiers
from ltk_jax._tables.measures import Measures
from ltk_jax._tables.table import Table

# Up to this many rows are read value by value, which spares the cost of taking out each column.
_FEW_ROWS = 8
_NUMBERS = Measures()


def medians(X: Any, weight: np.ndarray) -> np.ndarray:
    """Each column's median, in which a row of weight w counts w times. NaN if it has no number."""
    found, columns = np.zeros(X.shape[1]), np.arange(X.shape[1])
    if scipy.sparse.issparse(X):  # A column that is mostly zeros has the median 0.
        stored = np.bincount(entry_columns(X), weight[X.indices], X.shape[1])
        columns = np.flatnonzero(2 * stored >= weight.sum() * (1 - 1e-9))
    counted, step = weight > 0, BLOCK // len(weight) + 1
    weight = weight[counted]
    for start in range(0, len(columns), step):
        block = X[:, (part := columns[start : start + step])]
        block = dense(block).T if counted.all() else dense(block).T[:, counted]
        if np.ptp(weight):
            order = block.argsort()
            block = np.take_along_axis(block, order, 1)
            totals = np.cumsum(weight[order] * ~np.isnan(block), 1)
            halves = (totals[:, -1:] * (0.5 + slack) for slack in (-1e-12, 1e-12))
            middle = [np.count_nonzero(totals < half, 1) for half in halves]
        else:
            block, count = np.sort(block), np.count_nonzero(block == block, 1)
            middle = [(count - 1) // 2, count // 2]
        found[part] = sum(block[np.arange(len(part)), place] / 2 for place in middle)
    return found


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(
            f"Column {name!r} cannot be read ({error}): each argument must be a string, a date, a "
            "category or a number. Spread its parts over several columns."
        ) from None


class Numbered(NamedTuple):
    """The coded columns that number one column's categories, and whether their order counts."""

    codes: range
    effects: range
    size: int
    is_ordered: bool


@dataclasses.dataclass(frozen=True)
class Coding:
    """What was learned of a table's d columns, and the D columns that stand for them.

    Attributes:
        names, source: Each coded column's name, and the table's column that it comes from, (D,).
        fills: What takes the place of a missing number or an unknown category in each, (D,).
        kinds: How to read each column that holds anything but plain numbers, by position.
    """

    names: tuple[str, ...]
    source: np.ndarray
    fills: np.ndarray
    kinds: dict[int, Categories | Measures]

    @classmethod
    def learn(
        cls,
        table: Table,
        names: list[str],
        positions: list[int],
        weight: np.ndarray,
        mark: bool,
        n_effects: int = 0,
        y: Any = None,
    ) -> Self:
        """From the rows of some weight. With `mark`, a column says where numbers are missing.

        With `n_effects`, very many categories are numbered, and so are identifiers that y shows.
        """
        n_numbers = n_effects and N_CODES + n_effects + 1
        counted, kinds = weight > 0, dict[int, Categories | Measures]()
        coded: list[tuple[int, str, float]] = []
        if (numbers := table.numbers()) is None:
            columns = {}
            for j in positions:
                with _naming(names[j]):
                    if kind := Measures.learn(column := table.column(j), counted, names[j]):
                        kinds[j], columns[j] = kind, kind.read_column(column, names[j])
                    else:
                        found, labels = Categories.learn(column, weight, names[j], n_numbers)
                        kinds[j] = found
                        coded += zip([j] * len(labels), labels, found.codes[-1], strict=True)
            positions = list(columns)
            numbers = np.array(list(columns.values())).reshape(len(positions), len(weight)).T
        elif len(positions) < numbers.shape[1]:
            numbers = numbers[:, positions]
        numbers = numbers.astype(float, copy=False)
        missing = columns_with(np.isnan, numbers if counted.all() else numbers[counted]) & mark
        with np.errstate(invalid="ignore"):  # Infinity is refused when the rows are coded.
            fills = medians(numbers, weight).tolist()
        for i in find_identifiers(numbers, y, np.flatnonzero(counted)) if n_numbers else ():
            if kinds.get(positions[i], _NUMBERS) == _NUMBERS:
                values = np.unique(numbers[counted & ~np.isnan(numbers[:, i]), i])
                kinds[positions[i]] = Identifiers(values=values, n_numbers=n_numbers)
        for j, fill, is_marked in zip(positions, fills, missing.tolist(), strict=True):
            if fill != fill:
                kinds[j], fill, is_marked = Measures(()), 0.0, False
            coded += [(j, names[j], fill)] + [(j, f"{names[j]} is missing", 0.0)] * is_marked
            if isinstance(kinds.get(j), Identifiers):
                coded += [(j, x, UNKNOWN) for x in number_names(names[j], n_numbers)]
        source, labels, fills = map(list, zip(*sorted(coded, key=lambda x: x[0]), strict=True))
        kinds = {j: kind for j, kind in kinds.items() if kind != _NUMBERS}
        return cls(tuple(labels), np.array(source), np.array(fills), kinds)

    def __call__(self, table: Table, names: Sequence[str], counted: Any = None) -> tuple[Any, Any]:
        """The coded rows, (m, D), which share no memory with X; and what was filled in.

        That is None, or a mask (m, D), which is sparse if the rows are. In the fit, a column whose
        `counted` rows differ only by rounding becomes constant.
        """
        X: Any = table.data if table.is_sparse else self._read(table, names)
        code_rows = [kind.code_rows(X[:, place]) for place, _, kind in self._looked_up]
        missing = None
        if not np.isfinite(entries := X.data if table.is_sparse else X).all():
            if (infinite := columns_with(np.isinf, X)).any():
                name = names[self._columns[infinite.argmax()]]
                raise ValueError(f"Column {name!r} holds infinity. Drop or cap those values.")
            missing, fills = X != X, self.fills[self._starts]
            for place, _, kind in self._looked_up if counted is None else ():
                if isinstance(kind, Categories) and missing[:, place].any():
                    j = int(self._columns[place])
                    warn_if_unknown(table.column(j), missing[:, place], names[j])
            fills = fills[entry_columns(X)] if table.is_sparse else fills
            np.copyto(entries, fills, where=np.isnan(entries))
        if counted is not None:
            flatten_constant_columns(X, counted)
        if code_rows or len(self._columns) < len(self.source):
            return self._expand(X, missing, code_rows)
        return X if table.is_sparse else np.ascontiguousarray(X), missing

    @functools.cached_property
    def is_indicator(self) -> np.ndarray:
        """Which coded columns mark a category or a missing number, (D,)."""
        found = np.diff(self.source, prepend=-1) == 0
        for _, own, _ in self._looked_up:
            found[own] = True
        return found

    @property
    def is_time(self) -> np.ndarray:
        """Which coded columns hold dates or durations, (D,)."""
        times = [j for j, kind in self.kinds.items() if isinstance(kind, Measures) and kind.is_time]
        return np.isin(self.source, times) & ~self.is_indicator

    @property
    def numbered(self) -> list[Numbered]:
        """For each column of very many categories, or of identifiers."""
        found = []
        for j, kind in sorted(self.kinds.items()):
            if n := getattr(kind, "n_numbers", 0):
                own = range((end := int(self.source.searchsorted(j, "right"))) - n, end)
                parts = own[:N_CODES], own[N_CODES:-1], own[-1]
                found.append(Numbered(*parts, isinstance(kind, Identifiers)))
        return found

    @property
    def takes_sparse(self) -> bool:
        """Whether a sparse matrix can be coded as it is."""
        return all(kind == Measures(()) for kind in self.kinds.values())

    def by_column(self) -> dict[int, list[int]]:
        """The positions of each column's coded columns."""
        found: dict[int, list[int]] = {}
        for coded, column in enumerate(self.source.tolist()):
            found.setdefault(column, []).append(coded)
        return found

    def standardising(self, X: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Factors that give numbers a deviation of 1, (D,). A rare category is not blown up."""
        deviations = moments(X, weight)[1]
        return np.where(self.is_indicator, deviations > 0, reciprocal(deviations))

    def rescaling_times(self, X: np.ndarray, weight: np.ndarray) -> Any:
        """Factors that give dates the others' typical deviation, as seconds are no one's choice."""
        if not (is_time := self.is_time).any():
            return 1.0
        deviations = moments(X, weight)[1]
        others = deviations[~is_time & (deviations > 0)]
        return np.where(
            is_time, (np.median(others) if len(others) else 1) * reciprocal(deviations), 1
        )

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """The positions of the table's columns that are read."""
        return np.unique(self.source)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """The first coded column of each."""
        return self.source.searchsorted(self._columns)

    @functools.cached_property
    def _looked_up(self) -> list[tuple[int, slice, Categories | Identifiers]]:
        """The columns with `codes`: each one's place in `_columns`, and where its codes go."""
        found, ends = [], self.source.searchsorted(self._columns, "right").tolist()
        for place, (j, end) in enumerate(zip(self._columns.tolist(), ends, strict=True)):
            if isinstance(kind := self.kinds.get(j), Categories | Identifiers):
                found.append((place, slice(end - kind.codes.shape[1], end), kind))
        return found

    @functools.cached_property
    def _is_marked(self) -> np.ndarray:
        """Whether each of `_columns` has a second coded one that marks its missing numbers."""
        widths = np.diff(self._starts, append=len(self.source))
        for place, own, _ in self._looked_up:
            widths[place] = own.start - self._starts[place]
        return widths > 1

    def _read(self, table: Table, names: Sequence[str]) -> np.ndarray:
        """For each of `_columns`, its numbers or its rows of `codes`. NaN is to be filled in."""
        is_few = len(table) <= _FEW_ROWS and table.labels is not None and len(names) < 200
        is_plain = all(isinstance(kind, Identifiers) for kind in self.kinds.values())
        if is_plain and not is_few and (numbers := table.numbers()) is not None:
            return np.take(numbers, self._columns, axis=1).astype(float, copy=False)
        kinds = [(j, self.kinds.get(j, _NUMBERS)) for j in self._columns.tolist()]
        if len(table) <= _FEW_ROWS:
            with contextlib.suppress(TypeError):  # Below, it is raised with its column's name.
                rows = [[kind.read(row[j], names[j]) for j, kind in kinds] for row in table.rows()]
                return np.array(rows, float)
        X = np.empty((len(table), len(kinds)), order="F")
        for place, (j, kind) in enumerate(kinds):
            with _naming(names[j]):
                X[:, place] = kind.read_column(table.column(j), names[j])
        return X

    def _expand(self, X: np.ndarray, missing: Any, code_rows: list[Any]) -> tuple[np.ndarray, Any]:
        coded, step = np.zeros((len(X), len(self.source))), BLOCK // len(self.source) + 1
        each = [
            (own, x.codes, at) for (_, own, x), at in zip(self._looked_up, code_rows, strict=True)
        ]
        for some in (slice(start, start + step) for start in range(0, len(X), step)):
            coded[some, self._starts] = X[some]
            for own, codes, at in each:
                coded[some, own] = codes.take(at[some], axis=0)
        if missing is None and not any(UNKNOWN in at for at in code_rows):
            return coded, None
        filled = np.zeros(coded.shape, bool)
        for own, _, at in each:
            filled[at == UNKNOWN, own] = True
        if missing is not None:
            places, rows = missing.T.nonzero()
            filled[rows, (first := self._starts[places])] = True
            coded[rows[is_marked := self._is_marked[places]], first[is_marked] + 1] = 1
        return coded, filled
