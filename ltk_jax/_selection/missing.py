"""What a missing value could have been, in a column whose held-out rows seldom lacked one."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import numpy as np
import scipy.sparse

from ltk_jax._base.columns import dense
from ltk_jax._selection.training import Rows

_DRAWS, _ROWS, _BATCH_ENTRIES = 32, 256, 2**22
# With this many held-out rows that lack a value, their residuals speak for such rows.
_ENOUGH_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Imputations:
    """Draws (32, n) for the coded `columns` (n,).

    Each column holds its own quantiles, in the order that some rows had, which keeps the columns'
    correlations.
    """

    columns: np.ndarray
    draws: np.ndarray

    @classmethod
    def of(cls, rows: Rows, columns: np.ndarray) -> Self:
        """From held-out rows in a random order, for the columns that the model reads."""
        if rows.filled is not None:
            columns = columns[np.ravel(rows.filled[:, columns].sum(axis=0)) < _ENOUGH_ROWS]
        table, levels = dense(rows.X[:_ROWS][:, columns]), (np.arange(_DRAWS) + 0.5) / _DRAWS
        some = table[np.arange(_DRAWS) % len(table)]
        quantiles = np.sort(table, axis=0)[(levels * len(table)).astype(int)]
        ranks = some.argsort(axis=0, kind="stable").argsort(axis=0)
        return cls(columns, np.take_along_axis(quantiles, ranks, axis=0))

    def lacking(self, rows: Rows) -> np.ndarray:
        """The positions of the rows that lack one of these columns."""
        if rows.filled is None:
            return np.zeros(0, int)
        return np.flatnonzero(rows.filled[:, self.columns].sum(axis=1))

    def completed(self, rows: Rows) -> Iterator[Rows]:
        """The rows with each draw in turn in place of what was filled in, in a few batches."""
        m, width = rows.X.shape
        row, place = rows.filled[:, self.columns].nonzero()
        step = _BATCH_ENTRIES // (m * width) + 1
        for draws in np.split(self.draws, range(step, len(self.draws), step)):
            copies = rows._replace(filled=None).take(np.tile(np.arange(m), len(draws)))
            X = copies.X.tolil() if scipy.sparse.issparse(copies.X) else copies.X
            X[m * np.arange(len(draws))[:, None] + row, self.columns[place]] = draws[:, place]
            yield copies._replace(X=X)
