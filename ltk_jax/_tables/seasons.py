"""Daily, weekly and yearly cycles in y, as waves in a column of dates.

A wave is kept if its power stands out from that at the frequencies beside it. A trend or a random
walk has power at them all, so neither passes for a cycle.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg

# Each cycle's length in seconds, and its most harmonics.
CYCLES = {"yearly": (365.2425 * 86400, 12), "weekly": (7 * 86400.0, 28), "daily": (86400.0, 12)}
# Those frequencies, in cycles over the whole span; and the ratio to their mean power that shows a
# cycle, and then one more of its waves.
_BESIDE, _TO_SHOW, _TO_ADD = np.r_[-6:0, 1:7] + 0.0, 14.0, 4.0
# The first few harmonics can show a cycle. Over enough turns, their size may change with time.
_FIRST_HARMONICS, _TURNS_TO_GROW = 4, 5
_MOST_OTHER_COLUMNS, _MOST_OUTPUTS = 64, 8
_ROUND_COUNT = 24  # of waves


class _Wave(NamedTuple):
    """One with two times in a turn has a cosine but no sine."""

    cycle: str
    harmonic: int
    frequency: float
    has_sine: bool
    grows: bool


def _candidates(times: np.ndarray) -> list[_Wave]:
    """The waves that these times can tell apart."""
    if len(distinct := np.unique(times)) < 8:
        return []
    step, span = np.median(np.diff(distinct)), np.ptp(distinct)
    found = [
        _Wave(name, k, k / period, k * step / period < 0.48, grows)
        for name, (period, most) in CYCLES.items()
        for k in range(1, most + 1)
        for grows in [False]
        + [True] * int(k <= _FIRST_HARMONICS and span > _TURNS_TO_GROW * period)
        if span >= 1.9 * period and k * step / period < 0.52 and (name != "weekly" or k % 7)
    ]
    return sorted(found, key=lambda wave: (wave.grows, wave.harmonic))[: len(distinct) // 5]


def _waves(times: np.ndarray, frequency: Any, phase: Any, size: Any, growth: Any) -> np.ndarray:
    return (size + growth * times) * np.cos(2 * np.pi * frequency * times + phase)


def _power(times: np.ndarray, values: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    waves = np.exp(2j * np.pi * np.outer(frequencies, times))
    return np.sum(np.abs(waves @ values) ** 2, axis=1)


@dataclasses.dataclass(frozen=True)
class Seasons:
    """The waves (a + b t) cos(2 pi f t + phase), where t is one of the coded `columns`.

    `numbers` is (4, q): each one's f, phase, a and b. Those after the last that has a name are
    zero, so that series share their compiled programs.
    """

    columns: np.ndarray
    numbers: np.ndarray
    names: tuple[str, ...]

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return _waves(X[:, self.columns], *self.numbers)

    def periods(self, column: int) -> np.ndarray:
        """Those of one column's waves, with the longest first."""
        return 1 / np.unique(self.numbers[0, self.columns == column])

    @classmethod
    def find(
        cls, X: np.ndarray, y: np.ndarray, dates: Sequence[int], names: Sequence[str]
    ) -> Self | None:
        """Those of the coded columns `dates`, in seconds, beside a linear effect of each column."""
        y, others = y.reshape(len(y), -1)[:, :_MOST_OUTPUTS], X[:, :_MOST_OTHER_COLUMNS]
        others = np.hstack([others[:, : len(X) // 8], X[:, dates]])
        others = (others - others.mean(axis=0)) / np.maximum(np.ptp(others, axis=0), 1e-300)
        y, found = (y - y.mean(axis=0)) / np.maximum(y.std(axis=0), 1e-300), []
        for j in dates:
            for name, numbers in _waves_of(X[:, j], y, others):
                found.append((j, numbers, f"{names[j]}: {name}"))
                others = np.column_stack([others, _waves(X[:, j], *numbers)])
        if not found:
            return None
        columns, each, labels = zip(*found, strict=True)
        order = np.arange(len(found) + -len(found) % _ROUND_COUNT)
        numbers = np.transpose(each).take(order, axis=1, mode="clip")
        numbers[2:, len(found) :] = 0
        return cls(np.take(columns, order, mode="clip"), numbers, labels)


def _waves_of(times: np.ndarray, y: np.ndarray, others: np.ndarray) -> list[tuple[str, Any]]:
    """The name and the numbers of each wave that stands out."""
    if not (tried := _candidates(times)):
        return []
    cycles, harmonics, frequencies, has_sine, grows = map(np.array, zip(*tried, strict=True))
    phases = -np.angle(np.exp(4j * np.pi * np.outer(frequencies, times)).sum(axis=1)) / 2
    sizes = np.where(grows, -times.mean() / times.std(), 1), grows / times.std()
    numbers = np.array([[frequencies, phases + shift, *sizes] for shift in (0, np.pi / 2)])
    waves = np.stack([_waves(times[:, None], *x) for x in numbers])
    waves[1] *= has_sine
    design, n = np.hstack([*waves, np.ones((len(y), 1)), others]), len(tried)
    # The small ridge leaves to the other columns what they can explain, such as the weekday.
    penalty = np.diag(np.where(np.arange(design.shape[1]) < 2 * n, 1e-3, 1e-9) * len(y))
    coef = linalg.solve(design.T @ design + penalty, design.T @ y, assume_a="pos")
    residuals, span = y - design @ coef, np.ptp(times)

    def ratio(place: int) -> float:
        beside = frequencies[place] + _BESIDE / span
        beside = beside[np.abs(beside[:, None] - np.r_[0, frequencies]).min(axis=1) * span > 0.7]
        own = np.sum((waves[:, :, place].T @ coef[[place, n + place]]) ** 2) * len(y) / 2
        return own / (_power(times, residuals, beside).mean() + 1e-12) if len(beside) else 0.0

    ratios = np.array([ratio(place) for place in range(n)])
    shown = cycles[(ratios > _TO_SHOW) & (harmonics <= _FIRST_HARMONICS) & ~grows]
    is_kept = np.isin(cycles, shown) & ((ratios > _TO_ADD) | ((harmonics == 1) & ~grows))
    return [
        (f"{wave.cycle} {wave.harmonic}{part}{', growth' * wave.grows}", own[:, place])
        for place, wave in enumerate(tried)
        for part, own in zip("ab"[: 1 + wave.has_sine], numbers, strict=False)
        if is_kept[place]
    ]
