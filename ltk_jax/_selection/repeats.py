"""Rows that belong together although nobody said so: copies, and clusters such as patients.

A held-out row would be predicted by its twin, which says nothing of a new one. So copies are pooled
into one row before anything is chosen. Other clusters leave the fit as it is, since new rows may
well come from them, and get two calibrations: one for rows within a cluster, and one for the rest.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import NearestNeighbors

from ltk_jax._base.columns import dense, moments, reciprocal
from ltk_jax._selection.holdout import Holdout, random_ranks
from ltk_jax._selection.training import Training

# A row that stands this often has been seen, and not merely copied; or this often, if it varies.
_OFTEN, _OFTEN_IF_VARYING = 5, 10
# A column with at most this many values is discrete. There must be more clusters than this.
_FEW_VALUES, _FEWEST_CLUSTERS = 20, 12
# A gap: no neighbour between a distance and this multiple of it; and the share of rows that must
# have one there. On a line, independent rows reach 0.39, 0.11 and 0.012, and elsewhere less.
_GAPS = {1.5: 0.55, 4.0: 0.22, 30.0: 0.04}
_PROBES, _MOST_COLUMNS, _MOST_CLUSTERED_ROWS = 256, 256, 16384
# Standardised rows this near differ only by rounding.
_ROUNDING = 1e-6


def _as_table(X: Any) -> Any:
    """Precomputed kernels describe a row by its values with the training rows."""
    return X.sum(axis=2) if X.ndim == 3 else X


@dataclasses.dataclass(frozen=True)
class Clusters:
    """A row is within a cluster if its `columns` times `factors` are within `radius` of a point."""

    columns: np.ndarray
    origin: np.ndarray
    factors: np.ndarray
    points: np.ndarray
    radius: float

    def _read(self, X: Any) -> np.ndarray:
        return (dense(_as_table(X)[:, self.columns]) - self.origin) * self.factors

    def contain(self, X: Any) -> np.ndarray:
        nearest = NearestNeighbors(n_neighbors=1).fit(self.points)
        return nearest.kneighbors(self._read(X))[0][:, 0] <= self.radius


class Repeats(NamedTuple):
    """Who is held out for choices; and with `clusters`, for rows within one and for the rest."""

    holdout: Holdout
    clusters: Clusters | None = None
    within: Holdout | None = None
    between: Holdout | None = None

    @property
    def for_new_rows(self) -> Holdout:
        return self.between or self.holdout


def _identical(training: Training, rows: np.ndarray) -> np.ndarray:
    """A label for each of those rows, shared by those of one task that are identical in X."""
    X = _as_table(training.X)
    if scipy.sparse.issparse(X):
        X = X.tocsr(copy=True)
        X.eliminate_zeros()
        spans = map(slice, X.indptr[rows], X.indptr[rows + 1])
        keys = (X.indices[x].tobytes() + X.data[x].tobytes() for x in spans)
    else:
        keys = (X[i].tobytes() for i in rows.tolist())
    tasks = np.zeros(len(rows)) if training.task is None else training.task[rows]
    hashes = np.fromiter(map(hash, zip(keys, tasks.tolist(), strict=True)), np.int64)
    return _by_first(hashes)


def _by_first(labels: np.ndarray) -> np.ndarray:
    """Each entry's label as the position of the first entry that has it."""
    _, first, index = np.unique(labels, return_index=True, return_inverse=True)
    return first[index]


def _is_pure(first: np.ndarray, y: np.ndarray, tolerance: Any = 0) -> np.ndarray:
    """Whether all the rows with that label have the same y."""
    return np.bincount(first, np.any(np.abs(y - y[first]) > tolerance, axis=1))[first] == 0


def _pooled(holdout: Holdout, rows: np.ndarray, first: np.ndarray, is_copy: np.ndarray) -> Holdout:
    """With the weight of each copy moved to the first. Many count for no more than a few."""
    holder, m = np.where(is_copy, rows[first], rows), len(holdout.weight)
    share = np.minimum(1, (_OFTEN - 1) / np.bincount(holder)[holder])
    weight = np.bincount(holder, holdout.weight[rows], m)
    importance = np.bincount(holder, holdout.importance[rows] * share, m)
    return dataclasses.replace(holdout, weight=weight, importance=importance)


def _count_values(table: np.ndarray) -> np.ndarray:
    return 1 + np.count_nonzero(np.diff(np.sort(table, axis=0), axis=0), axis=0)


def _agreement(y: np.ndarray, rows: np.ndarray, twins: np.ndarray, others: np.ndarray) -> float:
    """The z-score by which twins are more alike in y than the nearest others; 0 if by little."""
    near, far = (np.sum((y[rows] - y[x]) ** 2, axis=1) for x in (twins, others))
    if not near.sum() < 0.7 * far.sum():
        return 0.0
    gains = np.sqrt(far) - np.sqrt(near)
    return float(gains.sum() / np.linalg.norm(gains)) * (1 if near.any() else 2)


def _radius(points: np.ndarray, y: np.ndarray) -> float | None:
    """The width of a gap that separates clusters of rows with a like y, if there is one."""
    probes = np.arange(min(len(points), _PROBES))
    distances = np.maximum(euclidean_distances(points[probes], points), _ROUNDING / 100)
    distances[probes, probes] = np.inf
    near = np.argpartition(distances, k := len(points) // _FEWEST_CLUSTERS, axis=1)[:, : k + 1]
    near = np.take_along_axis(near, np.take_along_axis(distances, near, 1).argsort(axis=1), 1)
    distances = np.take_along_axis(distances, near, 1)
    tried = np.maximum(np.quantile(distances[:, 0], np.linspace(0.04, 1, 25)), _ROUNDING)
    tried = np.unique(tried[:, None] * [1, 1.3, 1.7, 2.5])
    ends = np.outer([1, *_GAPS], tried)
    inside, *reached = np.stack([np.searchsorted(x, ends, "right") for x in distances], axis=-1)
    has_gap = (np.array(reached) == inside) & (inside > 0) & (inside <= k)
    margins = has_gap.mean(axis=2) - np.array([*_GAPS.values()])[:, None]
    gap, place = np.unravel_index(margins.argmax(), margins.shape)
    if margins[gap, place] <= 2 / len(probes) ** 0.5 * [*_GAPS.values()][gap] ** 0.5:
        return None
    rows = probes[has_gap[gap, place]]
    agreement = _agreement(y, rows, near[rows, 0], near[rows, inside[place, rows]])
    return float(tried[place] * [*_GAPS][gap] ** 0.5) if agreement > 3 else None


def _key_column(table: np.ndarray, y: np.ndarray) -> int | None:
    """A column of many values whose ties have a like y, as a patient's age at entry has."""
    counts, best, key = _count_values(table), 4.0, None
    for j in np.flatnonzero((counts > _FEW_VALUES) & (counts < 0.9 * len(table))).tolist():
        order = np.argsort(table[:, j], kind="stable")
        starts = np.flatnonzero(np.diff(table[order, j], prepend=-np.inf))
        tied, ends = starts[:-1][np.diff(starts) > 1], starts[1:][np.diff(starts) > 1]
        if (agreement := _agreement(y, order[tied], order[tied + 1], order[ends])) > best:
            best, key = agreement, j
    return key


def _linked(points: np.ndarray, radius: float) -> np.ndarray:
    """Labels that join the rows within `radius` of each other."""
    distinct, index = np.unique(points, axis=0, return_inverse=True)
    graph = NearestNeighbors(radius=radius).fit(distinct).radius_neighbors_graph()
    return _by_first(connected_components(graph, directed=False)[1][index.ravel()])


def _described(training: Training, rows: np.ndarray) -> tuple[Clusters, np.ndarray]:
    """What standardises some columns, and those rows so standardised."""
    X = _as_table(training.X)
    columns = np.arange(X.shape[1])
    if scipy.sparse.issparse(X):
        columns = np.argsort(-np.diff(X.tocsc().indptr), kind="stable")[:_MOST_COLUMNS]
    elif training.X.ndim == 2:
        columns = columns[:: -(-len(columns) // _MOST_COLUMNS)]
    table = dense(X[:, columns])[rows]
    origin, deviations = moments(table, np.ones(len(rows)))
    deviations = np.full(len(columns), deviations.max()) if training.X.ndim == 3 else deviations
    points = (table - origin) * (factors := reciprocal(deviations))
    return Clusters(columns, origin, factors, points, _ROUNDING), points


def _find_clusters(
    training: Training, rows: np.ndarray, y: np.ndarray, rates: np.ndarray | None
) -> tuple[Clusters, np.ndarray] | None:
    """The clusters of those rows and their labels. A kernel's `rates` give a distance to try."""
    if not 2 * _FEWEST_CLUSTERS <= len(rows) <= _MOST_CLUSTERED_ROWS:
        return None
    plain, table = _described(training, rows)
    stretch = np.ones(table.shape[1]) if rates is None else np.sqrt(rates[plain.columns])
    if (radius := _radius(table * stretch, y)) is None:
        if rates is not None or training.X.ndim == 3 or (key := _key_column(table, y)) is None:
            return None
        stretch, radius = np.arange(table.shape[1]) == key, _ROUNDING
    used = np.flatnonzero(stretch)
    points = (table * stretch)[:, used]
    if np.bincount(labels := _linked(points, radius)).max() > len(rows) / 2:
        return None
    given = plain.columns[used], plain.origin[used], (plain.factors * stretch)[used]
    return Clusters(*given, np.unique(points, axis=0), radius), labels


def _are_copies(table: np.ndarray, labels: np.ndarray) -> bool:
    """Whether most continuous columns hardly vary within the clusters."""
    table, is_twin = table[:, _count_values(table) > _FEW_VALUES], labels != np.arange(len(labels))
    changes = np.mean((table - table[labels])[is_twin] ** 2, axis=0)
    return 2 * np.sum(changes < 0.03 * table.var(axis=0)) > table.shape[1]


def _with_clusters(
    holdout: Holdout, unpooled: Holdout, rows: np.ndarray, labels: np.ndarray, clusters: Clusters
) -> Repeats:
    groups = np.zeros(len(holdout.weight), int)
    groups[rows] = labels
    is_shared = np.bincount(groups, unpooled.weight > 0)[groups] > 1
    if not np.any(is_shared * unpooled.weight) or len(np.unique(labels)) < 2:
        return Repeats(holdout)
    within = dataclasses.replace(unpooled, importance=unpooled.importance * is_shared)
    return Repeats(holdout, clusters, within, dataclasses.replace(holdout, groups=groups))


def find_repeats(training: Training, classifies: bool, groups: Any, cv: Any) -> Repeats:
    """For a fit on these rows. `groups` are whole numbers from 0, or None to look for them."""
    strata, weight = training.strata(classifies), training.weight
    holdout = unpooled = Holdout(weight, weight, strata, np.arange(len(weight)), groups)
    rows = np.flatnonzero(weight)
    y = training.y.reshape(len(weight), -1)[:, :16]

    def ordered(holdout: Holdout) -> Holdout:
        ranked = dataclasses.replace(holdout, ranks=random_ranks(training.X, y, holdout.weight))
        return ranked.split_by(cv, strata if strata.any() else training.y)

    if groups is not None:
        return Repeats(ordered(holdout))
    first = _identical(training, rows)
    is_pure, is_often = _is_pure(first, y[rows]), np.bincount(first)[first] >= _OFTEN
    holdout = unpooled = ordered(_pooled(holdout, rows, first, is_pure & ~is_often))
    distinct = np.unique(first)
    if np.any(is_pure & is_often) and len(distinct) <= _MOST_CLUSTERED_ROWS:
        clusters, table = _described(training, rows[distinct])
        # Among few values a row recurs by itself, and new rows will be among those seen.
        if np.any(_count_values(table) > _FEW_VALUES):
            plain = dataclasses.replace(holdout, weight=weight, importance=weight)
            holdout = ordered(_pooled(plain, rows, first, is_pure))
        if not holdout.has_own_folds and np.mean(is_often) > 0.1:
            return _with_clusters(holdout, unpooled, rows, first, clusters)

    rows, y = holdout.sample(np.inf), y * reciprocal(moments(y, weight)[1])
    if (found := _find_clusters(training, rows, y[rows], None)) is None:
        return Repeats(holdout)
    clusters, labels = found
    if _are_copies(_described(training, rows)[1], labels):
        first = _by_first(labels * (strata.max() + 1) + strata[rows])
        is_copy = _is_pure(labels, y[rows], 0.02) & (np.bincount(first)[first] < _OFTEN_IF_VARYING)
        holdout = _pooled(holdout, rows, first, is_copy).split_by(cv, strata)
    if holdout.has_own_folds:
        return Repeats(holdout)
    return _with_clusters(holdout, holdout, rows, labels, clusters)


def look_again(repeats: Repeats, training: Training, rates: np.ndarray | None) -> Repeats:
    """With any clusters that show in the distance that a kernel learned, (D,)."""
    holdout = repeats.holdout
    if rates is None or repeats.clusters or holdout.groups is not None or holdout.has_own_folds:
        return repeats
    rows, y = holdout.sample(np.inf), training.y.reshape(len(training.y), -1)[:, :16]
    if (found := _find_clusters(training, rows, y[rows], rates)) is None:
        return repeats
    return _with_clusters(holdout, holdout, rows, found[1], found[0])
