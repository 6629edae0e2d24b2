"""Choosing alpha: a walk along a path of fits, for as long as the held-out error falls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A smaller alpha must lower the error by this share to be preferred.
_GAIN = 1e-3


class AlphaRange(NamedTuple):
    """Where to look for alpha.

    Attributes:
        start, lowest, highest: The first alpha to try, and the limits.
        step: The factor between neighbours.
        patience: How many steps past the best alpha to go.
        growth: The best alpha is taken to grow as this power of the number of rows.
    """

    start: float
    lowest: float
    highest: float
    step: float = 2.5
    patience: int = 2
    growth: float = 0.0


def walk(trial: Callable[[float, Any], tuple[float, Any]], alphas: AlphaRange) -> tuple[float, Any]:
    """The alpha of least error, and its outcome. The walk goes down from the start, and then up.

    `trial(alpha, a neighbour's outcome or None)` gives the error and an outcome.
    """
    least, first = trial(alphas.start, None)
    best, kept = 0, first
    for direction in (-1, 1):
        place, outcome, error, last_gain = 0, first, least, best
        while (place - last_gain) * direction < alphas.patience:
            place, earlier = place + direction, error
            if not alphas.lowest <= (alpha := alphas.start * alphas.step**place) <= alphas.highest:
                break
            error, outcome = trial(alpha, outcome)
            if error < least * (1 - _GAIN if direction < 0 else 1):
                best, last_gain, kept, least = place, place, outcome, error
            elif direction < 0 and np.isclose(error, earlier, rtol=1e-5, atol=0) and not best:
                last_gain = place  # The model is still zero.
    return alphas.start * alphas.step**best, kept
