"""Finding clusters of rows whose y is alike: by a gap around them, or by a column's ties.

Rows come standardised and in a random order. Both searches look at a few rows first, so a table
without clusters costs time in proportion to its size.
"""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

# Standardised rows this near differ only by rounding.
ROUNDING = 1e-6
# A column with at most this many values is discrete. A cluster has at most this share of the rows.
_FEW_VALUES, _LARGEST_SHARE = 20, 1 / 12
_PROBES, _MOST_NEIGHBOURS, _TIED_ROWS = 160, 64, 4096
# A table of more entries is searched in a few columns. All rows together list this many neighbours.
MOST_ENTRIES, _ALL_NEIGHBOURS = 2**23, 2**25
_TREES, _LEAF, _TILE = 3, 2048, 4096
# The size of a gap, and the share of the rows that must have one. At random it is Exp(1).
_GAPS = {7.0: 0.25, 20.0: 0.04}


def n_values(table: np.ndarray) -> np.ndarray:
    """How many each column has in the first rows."""
    columns = np.sort(np.ascontiguousarray(table[:_TIED_ROWS].T))
    return 1 + np.count_nonzero(columns[:, 1:] != columns[:, :-1], axis=1)


def is_continuous(table: np.ndarray) -> np.ndarray:
    return n_values(table) > _FEW_VALUES


def _agreement(y: np.ndarray, rows: np.ndarray, twins: np.ndarray, others: np.ndarray) -> float:
    """The z-score by which twins are more alike in y than the nearest others; 0 if by little."""
    near, far = (np.sum((y[rows] - y[x]) ** 2, axis=1) for x in (twins, others))
    if not near.sum() < 0.7 * far.sum():
        return 0.0
    gains = np.sqrt(far) - np.sqrt(near)
    return float(gains.sum() / np.linalg.norm(gains)) * (1 if near.any() else 2)


def _least(values: np.ndarray, places: np.ndarray, count: int) -> list[np.ndarray]:
    """Each row's `count` least values in order, and their places."""
    near = np.argpartition(values, count - 1, axis=1)[:, :count]
    near = np.take_along_axis(near, np.take_along_axis(values, near, 1).argsort(axis=1), 1)
    return [np.take_along_axis(x, near, 1) for x in np.broadcast_arrays(values, places)]


def _nearest_to_probes(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For the first rows, the distances and positions of their neighbours, nearest first."""
    probes = points[:_PROBES]
    squares, near = np.zeros((len(probes), 0)), np.zeros((len(probes), 0), int)
    for rows in np.array_split(np.arange(len(points)), len(points) // _TILE + 1):
        more = -2 * probes @ (tile := points[rows[0] : rows[-1] + 1]).T
        more += np.einsum("ij,ij->i", tile, tile)
        if rows[0] == 0:
            np.fill_diagonal(more, np.inf)
        more, places = _least(more, rows, count)
        squares, near = _least(np.hstack([squares, more]), np.hstack([near, places]), count)
    squares += np.sum(probes**2, axis=1, keepdims=True)
    return np.sqrt(np.maximum(squares, ROUNDING**2)), near


def _leaves(points: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Those of a random projection tree."""
    if len(rows) <= _LEAF:
        return [rows]
    some = points[rng.choice(rows, _PROBES)]
    direction = rng.normal(size=_PROBES) @ (some - some.mean(axis=0))
    halves = np.array_split(rows[np.argsort(points[rows] @ direction, kind="stable")], 2)
    return [leaf for half in halves for leaf in _leaves(points, half, rng)]


def neighbours(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's distances to others, and their positions, nearest first.

    Among many rows, it is compared only with those that share a leaf with it in one of some trees.
    """
    if (m := len(points)) <= 2 * _TREES * _LEAF:
        return NearestNeighbors(n_neighbors=count).fit(points).kneighbors()
    rng, distances = np.random.default_rng(0), np.full((m, count), np.inf)
    near = np.full(distances.shape, -1)
    for rows in (leaf for _ in range(_TREES) for leaf in _leaves(points, np.arange(m), rng)):
        more, own = neighbours(points[rows], count)
        more[(rows[own][..., None] == near[rows, None]).any(axis=2)] = np.inf
        both = np.hstack([distances[rows], more]), np.hstack([near[rows], rows[own]])
        distances[rows], near[rows] = _least(*both, count)
    return distances, near


def _gaps(distances: np.ndarray, dimension: float) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest gap, and how many neighbours lie within it.

    Among independent rows in D dimensions, k D log(d_(k+1) / d_k) is standard exponential.
    """
    gaps = dimension * np.arange(1, distances.shape[1]) * np.diff(np.log(distances))
    gaps *= distances[:, 1:] > 1.2 * distances[:, :-1]
    return gaps.max(axis=1), gaps.argmax(axis=1) + 1


def by_gaps(points: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float] | None:
    """A label for each row, and the distance within which a row usually has another of its own."""
    m, k = len(points), int(min(_MOST_NEIGHBOURS, _LARGEST_SHARE * len(points)))
    if k < 2:
        return None
    distances, near = _nearest_to_probes(points, 2 * k)
    growth = np.mean(np.log(distances[:, -1] / distances[:, k - 1]))
    gaps, counts = _gaps(distances[:, : k + 1], dimension := np.log(2) / max(growth, 1e-3))
    passed = [size for size, share in _GAPS.items() if np.mean(gaps > size) > share]
    rows = np.flatnonzero(gaps > min(passed, default=np.inf))
    if not passed or _agreement(y, rows, near[rows, 0], near[rows, counts[rows]]) < 3:
        return None
    k = min(int(np.quantile(counts[rows], 0.95, method="higher")), _ALL_NEIGHBOURS // m + 1)
    distances, near = neighbours(points, k + 1)
    gaps, counts = _gaps(distances := np.maximum(distances, ROUNDING), dimension)
    # Once clusters are known to be common, a smaller gap will do.
    rows, places = np.nonzero(np.arange(k + 1) < (counts * (gaps > passed[0] / 2))[:, None])
    links = scipy.sparse.csr_array((np.ones(len(rows)), (rows, near[rows, places])), shape=(m, m))
    labels = connected_components(links * links.T, directed=False)[1]
    if not (is_linked := np.bincount(labels)[labels] > 1).any():
        return None
    return labels, 1.2 * float(np.quantile(distances[is_linked, 0], 0.9))


def by_ties(table: np.ndarray, y: np.ndarray) -> tuple[int, np.ndarray] | None:
    """A continuous column whose ties have a like y, as a patient's age at entry has; and labels."""
    best, key = 4.0, None
    # A column with ties enough would show some among this many rows, which come in a random order.
    values = n_values(table)
    may_be_tied = (values < min(len(table), _TIED_ROWS)) | (len(table) > 64 * _TIED_ROWS)
    for j in np.flatnonzero((values > _FEW_VALUES) & may_be_tied).tolist():
        column, rows = table[:, j], np.arange(len(table))
        if len(table) > _TIED_ROWS:  # Those of a band of values, which keeps their ties whole.
            rows = np.argpartition(np.abs(column - column[0]), _TIED_ROWS)[:_TIED_ROWS]
        rows = rows[np.lexsort((rows, column[rows]))]
        starts = np.flatnonzero(np.diff(column[rows], prepend=-np.inf))
        tied, ends = starts[:-1][np.diff(starts) > 1], starts[1:][np.diff(starts) > 1]
        if len(starts) < 0.9 * len(rows):
            agreement = _agreement(y, rows[tied], rows[tied + 1], rows[ends])
            best, key = (agreement, j) if agreement > best else (best, key)
    if key is None:
        return None
    labels = np.unique(table[:, key], return_inverse=True)[1]
    return (key, labels) if np.bincount(labels).max() <= len(table) / 2 else None
