"""Categories: which values are one, and the codes that stand for them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from ltk_jax._base.inputs import warn
from ltk_jax._tables.table import Column
from ltk_jax._tables.values import MISSING, as_text, meanings, plain

# The most coded columns that one column gets.
_WIDEST = 128
# Where the categories are numbered too, only one with this share of the rows has its own column.
_COMMON = 0.005
UNKNOWN, _SEVERAL = -1, -2
N_CODES = 8


def number_names(name: str, n_numbers: int) -> list[str]:
    """Those of the coded columns that number a column's categories, by what a model puts there."""
    codes = (f"{name} code {j + 1}" for j in range(N_CODES))
    effects = (f"{name} effect {j + 1}" for j in range(n_numbers - N_CODES - 1))
    return [*codes, *effects, f"{name} count"]


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Each category's position, by its own text and by what it means."""

    texts: dict[str, int]
    meanings: dict[str, int]

    @classmethod
    def of(cls, values: Iterable[Any]) -> Self:
        """Each of these plain values is a category."""
        found = cls({}, {})
        for place, value in enumerate(values):
            found.texts.setdefault(as_text(value), place)
            for meaning in meanings(value):
                if found.meanings.setdefault(meaning, place) != place:
                    found.meanings[meaning] = _SEVERAL
        return found

    def find(self, value: Any, what: str) -> int:
        """The position of a plain value's category, or `UNKNOWN`. `what` starts a message."""
        is_spelled = value is None or isinstance(value, str)
        if is_spelled and (place := self.texts.get(as_text(value))) is not None:
            return place
        # Only the nearest meaning that the fit knew counts.
        meaning = next((x for x in meanings(value) if x in self.meanings), "")
        if (place := self.meanings.get(meaning, UNKNOWN)) >= 0:
            return place
        if place == _SEVERAL and not is_spelled and not meaning.startswith(("text", "float32")):
            raise ValueError(
                f"{what} holds {value!r}, which may stand for any of {self._spellings(meaning)} in "
                "the fit. Read it as text, as with dtype=str."
            )
        return self.texts.get(as_text(value), UNKNOWN)

    def warn_of_case(self, what: str) -> None:
        shared = (x for x, place in self.meanings.items() if place == _SEVERAL)
        if meaning := next((x for x in shared if x.startswith("text")), None):
            warn(
                f"{what} holds {self._spellings(meaning)}, which differ only in letter case, and "
                "are kept apart. If they mean the same, spell them alike, as with str.lower."
            )

    def _spellings(self, meaning: str) -> list[str]:
        return [text for text in self.texts if meaning in meanings(text or None)]


def _steps(ranks: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """How far each rank has come from each knot to the next. Beyond them, all steps go on alike."""
    beyond = (ranks - ranks.clip(knots[0], knots[-1])) / (knots[-1] - knots[0])
    return ((ranks[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1) + beyond[:, None]


@dataclasses.dataclass(frozen=True)
class Categories:
    """A column of categories. Each is coded by the row of `codes` at its place in `places`.

    The last row of `codes` is the fit's mean, which stands for an unknown category. Its last
    `n_numbers` columns hold each category's number, for a model to look up, and there it has -1.
    """

    lookup: Lookup
    places: np.ndarray
    codes: np.ndarray
    n_numbers: int = 0

    @classmethod
    def learn(
        cls, column: Column, weight: np.ndarray, name: str, n_numbers: int = 0
    ) -> tuple[Self, list[str]]:
        """From the rows of some weight, with the coded columns' names. Only many are numbered."""
        (values, index), order, what = column.distinct, column.order, f"Column {name!r}"
        totals = np.bincount(index, weight, len(values))
        seen = [(plain(x), total) for x, total in zip(values, totals, strict=True) if total]
        levels = _levels([x for x, _ in seen], what) if order is None else [*map(plain, order)]
        levels += [None] * (None not in levels and any(x is None for x, _ in seen))
        lookup, places = Lookup.of(levels), np.arange(len(levels))
        lookup.warn_of_case(what)
        found = [lookup.find(x, what) for x, _ in seen]
        totals = np.bincount(found, [total for _, total in seen], len(levels))
        labels = [as_text(x) or "missing" for x in levels]
        if order is not None and len(knots := np.flatnonzero(totals[: len(order)])) > 1:
            knots = knots[np.unique(np.linspace(0, len(knots) - 1, _WIDEST).astype(int))]
            codes, names = _steps(places, knots), [f"{name}>={labels[j]}" for j in knots[1:]]
            if len(levels) > len(order):
                codes[-1] = np.average(codes[:-1], 0, totals[:-1])
                codes, names = np.c_[codes, places == len(order)], [*names, f"{name}=missing"]
        else:
            kept = np.flatnonzero(totals)
            if is_cut := len(kept) > _WIDEST:
                kept = np.sort(np.argsort(-totals, kind="stable")[: _WIDEST - 1])
                kept = kept[totals[kept] >= _COMMON * totals.sum() * bool(n_numbers)]
            names = [f"{name}={labels[j]}" for j in kept] + [f"{name}=other"] * is_cut
            places = np.where(totals > 0, len(kept), UNKNOWN)
            places[kept] = np.arange(len(kept))
            first = int(len(names) == 2)  # Of two categories, one column tells both.
            codes, names = np.eye(len(names))[:, first:], names[first:]
            if is_cut and n_numbers:
                numbers = np.r_[: len(levels), UNKNOWN]
                codes = np.vstack([codes[places], totals @ codes[places] / totals.sum()])
                codes = np.column_stack([codes, *[numbers] * n_numbers])
                names += number_names(name, n_numbers)
                places = np.where(totals > 0, numbers[:-1], UNKNOWN)
                return cls(lookup, places, codes, n_numbers), names
        mean = totals @ codes[places] / totals.sum()
        return cls(lookup, places, np.vstack([codes, mean])), names

    def read(self, value: Any, name: str) -> float:
        """The row of `codes` for one value, or NaN if it is unknown."""
        place = self.lookup.find(plain(value), f"Column {name!r}")
        return np.nan if UNKNOWN in (place, self.places[place]) else self.places[place]

    def read_column(self, column: Column, name: str) -> np.ndarray:
        values, index = column.distinct
        return np.array([self.read(value, name) for value in values], float)[index]

    def code_rows(self, read: np.ndarray) -> np.ndarray:
        """From what was read to rows of `codes`, with the last for NaN."""
        return np.fmax(read, UNKNOWN).astype(int)


def _levels(values: Sequence[Any], what: str) -> list[Any]:
    """One plain value for each category, sorted as text. Another type joins the text it means."""
    texts = sorted({x for x in values if isinstance(x, str)})
    if others := [x for x in values if not isinstance(x, str | None)]:
        lookup = Lookup.of(texts)
        others = [x for x in others if lookup.find(x, what) == UNKNOWN]
    levels = {as_text(x): x for x in (*texts, *others, *[None] * (None in values))}
    return [levels[text] for text in sorted(levels)]


def warn_if_unknown(column: Column, is_unknown: np.ndarray, name: str) -> None:
    """If most of the values that are present have no place among the categories."""
    values, index = column.distinct
    is_present = np.array([x is not None and x not in MISSING for x in map(plain, values)])[index]
    is_new = is_unknown & is_present
    if 2 * is_new.sum() > is_present.sum():
        warn(
            f"Column {name!r} holds categories that the fit did not see in {is_new.sum():,} of "
            f"{len(index):,} rows, such as {as_text(values[index[is_new.argmax()]])!r}. They are "
            "read as the fit's average. Spell them as in the fit, or fit again with them."
        )
