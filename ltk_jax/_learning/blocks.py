"""The rows of each step: at random, which shows long length scales, or in clumps of neighbours."""

from typing import Any

import numpy as np

from ltk_jax._leaves.partition import Chart
from ltk_jax._leaves.rows import take
from ltk_jax.kernels import Kernel

BLOCK = 256
POOL = 32_768  # rows that are drawn from at a time
_POOL_ENTRIES = 2**23
_FEW = 64  # distinct rows


class RowPool:
    """A sample of a table's `rows`, in random order, with their standardised `values` in float32.

    Of rows that are equal, one stands for all, or each would predict its copies. That is not so in
    a table of few distinct rows, where a new row will be a copy too.
    """

    def __init__(self, X: Any, rows: np.ndarray, center: Any, width: Any, rng: Any) -> None:
        rows = rng.choice(rows, min(len(rows), pool_size(X.shape[1])), replace=False)
        values = ((take(X, rows, float) - center) / width).astype(np.float32)
        hashes = np.einsum("ij,j->i", values, rng.normal(size=values.shape[1]))
        distinct = np.sort(np.unique(hashes, return_index=True)[1])
        if len(distinct) >= min(_FEW, len(rows) / 2):
            rows, values = rows[distinct], values[distinct]
        self.rows, self.values, self.rng = rows, values, rng

    def measure(self, kernel: Kernel) -> None:
        """From now on, neighbours are those under `kernel`."""
        every = np.arange(len(self.rows))
        points = Chart.of(kernel, self.values, every, np.float32).of_table(self.values, every)
        self.points = np.vstack([points.T, np.sum(points**2, axis=1) / 2])

    def block(self, clump: int) -> np.ndarray:
        """Up to `BLOCK` distinct places in the pool, in runs of `clump` neighbours."""
        places = self.rng.choice(len(self.rows), min(BLOCK, len(self.rows)), replace=False)
        if clump == 1 or len(self.rows) <= BLOCK:
            return places
        centres = -self.points.T[places[: BLOCK // clump]]
        centres[:, -1] = 1
        distances = centres @ self.points
        is_near = distances <= np.partition(distances, clump - 1, axis=1)[:, [clump - 1]]
        places = np.r_[np.flatnonzero(is_near) % len(self.rows), places]
        return places[np.sort(np.unique(places, return_index=True)[1])][:BLOCK]


def pool_size(n_columns: int) -> int:
    return min(POOL, max(_POOL_ENTRIES // n_columns, 4 * BLOCK))
