"""Whole numbers that name things, such as shops or customers, and so are categories as well."""

import dataclasses
import functools

import numpy as np

from ltk_jax._base.columns import mean_ranks
from ltk_jax._tables.categories import UNKNOWN
from ltk_jax._tables.measures import Measures

_MOST_COLUMNS, _MOST_ROWS, _MOST_OUTPUTS = 3, 2**16, 4
_FEWEST_VALUES = 32  # that repeat. A smooth function of the number can follow fewer.
# The variance of a value's effect must be this share of the rest, and this many standard errors.
_LEAST_SHARE, _LEAST_SCORE = 0.05, 6.0


@dataclasses.dataclass(frozen=True)
class Identifiers(Measures):
    """Numbers, of which `n_numbers` more coded columns hold each one's place in `values`."""

    values: np.ndarray = dataclasses.field(kw_only=True, compare=False)
    n_numbers: int = dataclasses.field(kw_only=True)

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """As in `Categories`: a row for each of `values`, and the last for any other number."""
        return np.repeat(np.r_[: len(self.values), UNKNOWN][:, None], self.n_numbers, axis=1)

    def code_rows(self, numbers: np.ndarray) -> np.ndarray:
        found = self.values.searchsorted(numbers).clip(max=len(self.values) - 1)
        return np.where(self.values[found] == numbers, found, UNKNOWN)


def _effect(numbers: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """How far y differs between adjacent values, over its variance within one; and the rest of y.

    That is 0 unless it is significant. A smooth trend hardly shows in such differences.
    """
    index, counts = np.unique(numbers, return_inverse=True, return_counts=True)[1:]
    if (n := np.count_nonzero(repeats := counts > 1)) < _FEWEST_VALUES:
        return 0.0, y
    means = np.column_stack([np.bincount(index, x) / counts for x in y.T])
    rest, freedom = y - means[index], len(y) - len(counts)
    within = np.sum(rest**2) / freedom + 1e-9 * np.var(y) + np.finfo(float).tiny
    steps = np.sum(np.diff(means[repeats], 2, axis=0) ** 2, axis=1) / within
    noise = np.convolve(1 / counts[repeats], [1, 4, 1], "valid")
    share = np.sum((steps - noise) / noise) / np.sum(6 / noise)
    score = np.log(np.mean(steps / noise) + 1e-9) / np.sqrt(4 / n + 2 / freedom)
    return share * (share > _LEAST_SHARE and score > _LEAST_SCORE), rest


def find_identifiers(numbers: np.ndarray, y: np.ndarray, rows: np.ndarray) -> list[int]:
    """The columns whose values each have an effect on y in those rows, beyond the earlier ones."""
    rows, found = rows[:: len(rows) // _MOST_ROWS + 1], list[int]()
    first = np.nan_to_num(numbers[rows[:256]])
    candidates = np.flatnonzero(np.all(first % 1 == 0, axis=0)).tolist()
    y = y.reshape(len(y), -1)[rows]
    y = mean_ranks(y[:, np.argsort(-y.var(axis=0))[:_MOST_OUTPUTS]])
    while candidates and len(found) < _MOST_COLUMNS:
        shares = {j: _effect(numbers[rows, j], y)[0] for j in candidates}
        candidates = sorted(filter(shares.get, shares), key=shares.__getitem__)
        if candidates:
            found.append(candidates.pop())
            y = _effect(numbers[rows, found[-1]], y)[1]
    return found
