"""Landmarks at the means of small clusters, which stand for their rows better than one of them."""

from typing import Any

import numpy as np
import scipy.sparse

from ltk_jax._leaves.partition import Partition
from ltk_jax._leaves.rows import take

_ROWS_EACH, _ROUNDS = 10, 3
_MOST_ENTRIES, _TILE = 2**24, 1024


def cluster_means(partition: Partition, X: Any, rows: np.ndarray) -> np.ndarray:
    """Lloyd's k-means on the chart, from the partition's landmarks, among the first `rows`."""
    count = len(partition.landmarks)
    rows = np.r_[partition.landmarks, rows[: min(_ROWS_EACH * count, _MOST_ENTRIES // X.shape[1])]]
    points = partition.chart.of_table(X, rows)
    centres, tiles = points[:count], np.split(points, range(_TILE, len(points), _TILE))
    for _ in range(_ROUNDS):
        sizes = np.sum(centres**2, axis=1) / 2
        labels = np.concatenate([np.argmax(x @ centres.T - sizes, axis=1) for x in tiles])
        labels[:count] = np.arange(count)  # So none is empty.
        shares = 1 / np.bincount(labels)[labels].astype(np.float32)
        means = scipy.sparse.csr_array((shares, (labels, np.arange(len(rows)))))
        centres = means @ points
    table = take(X, rows, float)
    return table[:count] + means @ (table - table[labels])  # A far origin costs no digits so.
