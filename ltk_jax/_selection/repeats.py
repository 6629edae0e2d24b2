"""Rows that belong together although nobody said so: copies, and clusters such as patients.

A held-out row would be predicted by its twin, which says nothing of a new one. So copies are pooled
into one row before anything is chosen. Other clusters get two calibrations, since new rows may well
come from them: one for rows within a cluster, and one for the rest.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.neighbors import NearestNeighbors

from ltk_jax._base.columns import dense, moments, reciprocal
from ltk_jax._selection import clustering
from ltk_jax._selection.holdout import Holdout, random_ranks
from ltk_jax._selection.training import Training

# A row that stands this often has been seen, and not merely copied; or this often, if it varies.
_OFTEN, _OFTEN_IF_VARYING = 5, 10
_MOST_COLUMNS, _MOST_DISTINCT_ROWS, _SHOWN_ROWS = 256, 16384, 64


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

    @functools.cached_property
    def _index(self) -> NearestNeighbors:
        return NearestNeighbors(n_neighbors=1).fit(self.points)

    def contain(self, X: Any) -> np.ndarray:
        return self._index.kneighbors(self._read(X))[0][:, 0] <= self.radius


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
    X, first, tied = _as_table(training.X), np.arange(len(rows)), np.arange(len(rows))
    if scipy.sparse.issparse(X):
        X = X.tocsr(copy=True)
        X.eliminate_zeros()
        spans = map(slice, X.indptr[rows], X.indptr[rows + 1])
        keys = (X.indices[x].tobytes() + X.data[x].tobytes() for x in spans)
    else:  # A row that is alone with its value in one column has no copy.
        column = X[rows, clustering.n_values(X[rows[:_SHOWN_ROWS]]).argmax()]
        _, index, counts = np.unique(column, return_inverse=True, return_counts=True)
        tied = np.flatnonzero(counts[index] > 1)
        keys = (X[i].tobytes() for i in rows[tied].tolist())
    tasks = np.zeros(len(tied)) if training.task is None else training.task[rows[tied]]
    hashes = np.fromiter(map(hash, zip(keys, tasks.tolist(), strict=True)), np.int64)
    first[tied] = tied[_by_first(hashes)]
    return first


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


def _described(training: Training, rows: np.ndarray) -> tuple[Clusters, np.ndarray]:
    """What standardises some columns, and those rows so standardised."""
    X = _as_table(training.X)
    columns = np.arange(X.shape[1])
    if scipy.sparse.issparse(X):
        columns = np.argsort(-np.diff(X.tocsc().indptr), kind="stable")[:_MOST_COLUMNS]
    elif training.X.ndim == 2:
        columns = columns[:: -(-len(columns) // _MOST_COLUMNS)]
    if len(rows) * len(columns) > clustering.MOST_ENTRIES:
        is_continuous = clustering.is_continuous(dense(X[rows[:1024]][:, columns]))
        columns = columns[np.argsort(~is_continuous, kind="stable")][
            : max(1, min(is_continuous.sum(), 16))
        ]
    is_whole = np.array_equal(columns, np.arange(X.shape[1]))
    points = dense(X if is_whole else X[:, columns])[rows].astype(float, copy=False)
    origin, deviations = moments(points, np.ones(len(rows)))
    deviations = np.full(len(columns), deviations.max()) if training.X.ndim == 3 else deviations
    points -= origin  # In place, since the table may be most of the memory.
    points *= (factors := reciprocal(deviations))
    return Clusters(columns, origin, factors, points, clustering.ROUNDING), points


def _find_clusters(
    training: Training, rows: np.ndarray, y: np.ndarray, rates: np.ndarray | None = None
) -> tuple[Clusters, np.ndarray, bool] | None:
    """The clusters of those rows, their labels, and whether a column's ties mark them.

    A kernel's `rates` give a distance to try in place of the plain one.
    """
    plain, table = _described(training, rows)
    stretch = np.ones(table.shape[1]) if rates is None else np.sqrt(rates[plain.columns])
    found = clustering.by_gaps(table if rates is None else table * stretch, y)
    key = clustering.by_ties(table, y) if rates is None and training.X.ndim == 2 else None
    if key and (found is None or key[1].max() < found[0].max()):
        stretch, found = np.arange(table.shape[1]) == key[0], (key[1], clustering.ROUNDING)
    elif found is None:
        return None
    labels, radius = found
    used, labels = np.flatnonzero(stretch), _by_first(labels)
    is_by_ties = stretch.dtype == bool  # A new row that shares a lone row's key makes a pair.
    points = (table[:, used] * stretch[used])[is_by_ties | (np.bincount(labels)[labels] > 1)]
    given = plain.columns[used], plain.origin[used], (plain.factors * stretch)[used]
    return Clusters(*given, np.unique(points, axis=0), radius), labels, is_by_ties


def _are_copies(table: np.ndarray, labels: np.ndarray) -> bool:
    """Whether most continuous columns hardly vary within the clusters."""
    table, is_twin = table[:, clustering.is_continuous(table)], labels != np.arange(len(labels))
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


def find_repeats(
    training: Training, classifies: bool, groups: Any, cv: Any, has_effects: bool
) -> Repeats:
    """For a fit on these rows. `groups` are whole numbers from 0, or None to look for them.

    A model that `has_effects` for very many categories serves known and new ones at once.
    """
    strata, weight = training.strata(classifies), training.weight
    holdout = Holdout(weight, weight, strata, np.arange(len(weight)), groups)
    rows = np.flatnonzero(weight)
    y = training.y.reshape(len(weight), -1)[:, :16]

    def ordered(holdout: Holdout) -> Holdout:
        ranked = dataclasses.replace(holdout, ranks=random_ranks(training.X, y, holdout.weight))
        return ranked.split_by(cv, strata if strata.any() else training.y)

    if groups is not None:
        return Repeats(ordered(holdout))
    first = _identical(training, rows)
    is_pure, is_often = _is_pure(first, y[rows]), np.bincount(first)[first] >= _OFTEN
    holdout = ordered(_pooled(holdout, rows, first, is_pure & ~is_often))
    distinct = np.unique(first)
    if np.any(is_pure & is_often) and len(distinct) <= _MOST_DISTINCT_ROWS:
        clusters, table = _described(training, rows[distinct])
        plain = dataclasses.replace(holdout, weight=weight, importance=weight)
        # Among few values a row recurs by itself, and new rows will be among those seen.
        if np.any(clustering.is_continuous(table)):
            holdout = ordered(_pooled(plain, rows, first, is_pure))
        if not holdout.has_own_folds and np.mean(is_often) > 0.1:
            # A new row may repeat a rare one too, which is fitted less closely.
            return _with_clusters(holdout, ordered(plain), rows, first, clusters)

    y = y * reciprocal(moments(y, weight)[1])
    rows = holdout.sample(np.inf)
    if (found := _find_clusters(training, rows, y[rows])) and _are_copies(
        _described(training, rows)[1], labels := found[1]
    ):
        first = _by_first(labels * (strata.max() + 1) + strata[rows])
        is_copy = _is_pure(labels, y[rows], 0.02) & (np.bincount(first)[first] < _OFTEN_IF_VARYING)
        holdout = _pooled(holdout, rows, first, is_copy).split_by(cv, strata)
        found = _find_clusters(training, rows := holdout.sample(np.inf), y[rows])
    if found is None or holdout.has_own_folds:
        return Repeats(holdout)
    clusters, labels, is_by_ties = found
    repeats = _with_clusters(holdout, holdout, rows, labels, clusters)
    # Where y is mostly a property of each small cluster, choices are made for new ones. Those in
    # the fit are known by their key.
    is_own = np.mean((y[rows] - y[rows][labels]) ** 2) < (1e-3 if has_effects else 0.2)
    is_small = len(rows) < _OFTEN_IF_VARYING * len(np.unique(labels))
    if not (is_by_ties and is_own and is_small and repeats.between):
        return repeats
    keyed = dataclasses.replace(repeats.between, key=int(clusters.columns[0]))
    return repeats._replace(holdout=keyed, between=keyed)


def look_again(
    repeats: Repeats, training: Training, rates: Callable[[], np.ndarray] | None
) -> Repeats:
    """With any clusters that show in the distance that a kernel learned, (D,)."""
    holdout = repeats.holdout
    if rates is None or repeats.clusters or holdout.groups is not None or holdout.has_own_folds:
        return repeats
    rows, y = holdout.sample(np.inf), training.y.reshape(len(training.y), -1)[:, :16]
    if (found := _find_clusters(training, rows, y[rows], rates())) is None:
        return repeats
    return _with_clusters(holdout, holdout, rows, found[1], found[0])
