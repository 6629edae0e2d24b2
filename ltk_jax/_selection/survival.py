"""What is measured on survival times. Each is one number, which is negative if it was censored."""

from typing import Any

import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax.losses import Cox


class SignedCox(Cox):
    """`Cox` for times in that form, (m,)."""

    def _columns(self, y: Any) -> Any:
        xp = namespace(y)
        return xp.stack([xp.abs(y), ~xp.signbit(y)], axis=1)


def log_hazards(y: np.ndarray, z: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct times of events, and the log of Breslow's cumulative hazard at each."""
    y, z, weight = (x[weight > 0] for x in (y, z, weight))
    times, index = np.unique(y[is_event := ~np.signbit(y)], return_inverse=True)
    order = np.argsort(-np.abs(y))
    at_risk = np.logaddexp.accumulate((z + np.log(weight))[order])
    at_risk = at_risk[np.searchsorted(-np.abs(y[order]), -times, side="right") - 1]
    return times, np.logaddexp.accumulate(np.log(np.bincount(index, weight[is_event])) - at_risk)


def martingale_residuals(y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Each row's events less those expected of it at z = 0: minus the slope of its loss."""
    times, hazards = log_hazards(y, np.zeros(len(y)), weight)
    expected = np.append(0, np.exp(hazards))[np.searchsorted(times, np.abs(y), side="right")]
    return ~np.signbit(y) - expected


def concordance(y: np.ndarray, z: np.ndarray, weight: np.ndarray) -> float:
    """Harrell's. An event is compared with each row that outlasts it, and a tie in z counts half.

    A pair is counted at the highest bit in which the ranks of its two times differ.
    """
    is_event, m = ~np.signbit(y), len(y)
    time, risk = (np.unique(x, return_inverse=True)[1] for x in (np.abs(y), z))
    time, agreeing, comparable = 2 * time + ~is_event, 0.0, 0.0
    for bit in range(int(time.max()).bit_length()):
        block, is_later = (time >> (bit + 1)) * m, (time >> bit) % 2 == 1
        order = np.argsort(keys := (block + risk)[is_later])
        keys, totals = keys[order], np.append(0, np.cumsum(weight[is_later][order]))
        first, lower, level, whole = (
            totals[np.searchsorted(keys, block + x)] for x in (0, risk, risk + 1, m)
        )
        counted = weight * (is_event & ~is_later)
        agreeing += counted @ ((lower + level) / 2 - first)
        comparable += counted @ (whole - first)
    if not comparable:
        raise ValueError("No row outlasts another's event, so there is no pair to compare.")
    return float(agreeing / comparable)
