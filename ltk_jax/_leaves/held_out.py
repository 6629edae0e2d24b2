"""Exact residuals of fits that lack a row, or its whole group, for a sample of the rows.

As in `Ridge.held_out`, a group G needs only P_GG. That is known whichever leaves its rows lie in.
"""

from typing import Any, NamedTuple

import numpy as np

from ltk_jax._leaves.partition import Partition
from ltk_jax._leaves.rows import tiles

SAMPLE = 4096
LARGEST_GROUP = 2048
_TILE = 128


class HeldOutRows(NamedTuple):
    """Some `rows`, their `residuals` (n, k), and the `variances` of f + B a there, over s^2.

    No group of more than `LARGEST_GROUP` rows is among them, so there may be none.
    """

    rows: np.ndarray
    residuals: np.ndarray
    variances: np.ndarray


class LeftOut:
    """It chooses the sample, and collects P among its rows as the leaves pass.

    `sums` holds each group's block of U U', one after another; and V. A lone row is a group.
    """

    def __init__(
        self, weight: np.ndarray, groups: np.ndarray | None, partition: Partition, size: int
    ) -> None:
        rows = (rng := np.random.default_rng(0)).permutation(np.flatnonzero(weight > 0))
        labels = np.arange(len(rows[:size]))
        if groups is not None:
            _, labels, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
            order = rng.permutation(np.flatnonzero(sizes <= LARGEST_GROUP))
            chosen = np.flatnonzero(np.isin(labels, order[np.cumsum(sizes[order]) <= size]))
            chosen = chosen[labels[chosen].argsort(kind="stable")]
            rows, labels = rows[chosen], labels[chosen]
        self.rows = rows[: len(labels)]
        _, self.starts, self.labels, self.sizes = np.unique(labels, True, True, True)
        self.offsets = np.r_[0, np.cumsum(self.sizes**2)]
        index = np.full(partition.slots.max() + 2, -1, np.int32)
        index[self.rows] = np.arange(len(self.rows))
        self.members = index[partition.slots]
        self.sums: Any = None

    def begin(self, width: int, dtype: Any) -> None:
        self.sums = np.zeros(self.offsets[-1]), np.zeros((len(self.rows), width), dtype)

    def places(self, j: int) -> list[Any]:
        """Where the sample's rows are in leaf j, in tiles."""
        return [x for _, x in tiles(np.flatnonzero(self.members[j] >= 0).astype(np.int32), _TILE)]

    def add(self, j: int, influences: list[Any]) -> None:
        if not influences:
            return
        members = self.members[j][self.members[j] >= 0]
        own, shared = (np.vstack(x)[: len(members)] for x in zip(*influences, strict=True))
        labels, (blocks, every) = self.labels[members], self.sums
        within, every[members] = members - self.starts[labels], shared
        if self.sizes[labels].max() == 1:
            blocks[self.offsets[labels]] = np.einsum("ij,ij->i", own, own)
            return
        first, second = np.nonzero(labels[:, None] == labels)
        places = (self.offsets[labels] + within * self.sizes[labels])[first] + within[second]
        blocks[places] = (own @ own.T)[first, second]

    def held_out(self, pulls: np.ndarray, scale: np.ndarray, gamma: float) -> HeldOutRows:
        """From S^-1 c and S."""
        (blocks, shared), pulls, scale = self.sums, pulls[self.rows], scale[self.rows]
        residuals, spreads = np.empty(pulls.shape), np.empty(len(pulls))
        for size in np.unique(self.sizes):
            groups = np.flatnonzero(self.sizes == size)
            members = self.starts[groups, None] + np.arange(size)
            own = blocks[self.offsets[groups, None] + np.arange(size**2)].reshape(-1, size, size)
            # A row that has a column of B to itself would leave this singular.
            own *= 1 + 100 * np.finfo(pulls.dtype).eps * np.eye(size)
            inverse = np.linalg.inv(own - (part := shared[members]) @ part.mT)
            residuals[members], spreads[members] = (
                inverse @ pulls[members],
                inverse.diagonal(0, 1, 2),
            )
        variances = np.maximum(spreads - 1, 0) / (gamma * scale[:, 0] ** 2)
        return HeldOutRows(self.rows, residuals / scale, variances)
