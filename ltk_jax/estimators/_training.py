"""The rows of a fit, the fit that waits for its alpha, and the rows that choices are made on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ltk_jax._base.columns import dense

# A sample keeps this many rows of each class, however rare it is.
_LEAST_OF_A_STRATUM = 5
_SORTED_COLUMNS = 8
# Where a warm start compiles a second program, iterations of less work never repay it.
WORTH_A_WARM_START = 5e7


def _row_bytes(X: Any) -> Callable[[int], bytes]:
    if not scipy.sparse.issparse(X):
        return lambda i: X[i].tobytes()
    X = X.tocsr(copy=True)
    X.eliminate_zeros()
    return lambda i: b"".join(
        x[X.indptr[i] : X.indptr[i + 1]].tobytes() for x in (X.indices, X.data)
    )


class Rows(NamedTuple):
    """Coded rows (m, D), each one's task, and a mask (m, D) of any values that were filled in."""

    X: Any
    task: np.ndarray | None = None
    filled: Any = None


class Training(NamedTuple):
    """The data of a fit. Classes are -1 and +1 in `y`, with a column each if there are over two.

    X is coded, (m, D), and may be sparse; or a stack of precomputed kernels, (m, m, n).
    """

    X: Any
    y: np.ndarray
    weight: np.ndarray
    task: np.ndarray | None = None
    filled: Any = None

    def take(self, rows: np.ndarray) -> "Training":
        X = self.X[np.ix_(rows, rows)] if self.X.ndim == 3 else self.X[rows]
        others: Any = (None if x is None else x[rows] for x in self[1:])
        return Training(X, *others)

    def pooled(self) -> "Training":
        """The same objective, with the weight of a repeated row moved to its first copy.

        A copy would predict its held-out twin, and suggest that there is no noise. Rows that agree
        in X and differ in y are true replicates, and stay apart.
        """
        counted = np.flatnonzero(self.weight)
        task = np.zeros(len(self.y), int) if self.task is None else self.task
        read = _row_bytes(self.X)
        keys = np.fromiter((hash((read(i), task[i])) for i in counted.tolist()), np.int64)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        y = self.y[counted].reshape(len(counted), -1)
        is_mixed = np.bincount(group, (y != y[first[group]]).any(axis=1))[group] > 0
        holder = np.where(is_mixed, counted, counted[first[group]])
        return self._replace(weight=np.bincount(holder, self.weight[counted], len(self.y)))

    def shuffled(self, strata: np.ndarray) -> np.ndarray:
        """The rows of some weight by stratum, in a random order that ignores how they came."""
        rows = np.flatnonzero(self.weight)
        tables = (x if x.ndim == 2 else x.reshape(len(x), -1) for x in (self.X, self.y))
        keys = [dense(x[:, :_SORTED_COLUMNS])[rows] for x in tables]
        rows = np.random.default_rng(0).permutation(rows[np.lexsort(np.hstack(keys).T)])
        return rows[np.argsort(strata[rows], kind="stable")]

    def sample(self, strata: np.ndarray, size: float) -> np.ndarray:
        """At most `size` rows of some weight, ascending, with each stratum's share of them."""
        rows = self.shuffled(strata)
        if len(rows) > size:
            starts = np.unique(strata[rows], return_index=True)[1]
            rank = (
                np.arange(len(rows)) - starts[np.searchsorted(strata[rows][starts], strata[rows])]
            )
            place = rank / np.bincount(strata[rows])[strata[rows]]
            place = np.where(rank < _LEAST_OF_A_STRATUM, rank - _LEAST_OF_A_STRATUM, place)
            rows = rows[np.argsort(place, kind="stable")[: int(size)]]
        return np.sort(rows)

    def folds(self, strata: np.ndarray, count: int) -> list[np.ndarray]:
        """Up to `count` sets of rows to hold out. A row that is alone in its stratum is in none."""
        rows = self.shuffled(strata)
        rows = rows[np.bincount(strata[rows])[strata[rows]] > 1]
        return [rows[fold::count] for fold in range(min(count, len(rows)))]


class Posed(NamedTuple):
    """A fit that waits for its alpha. `fit` and `scores` can be differentiated.

    Attributes:
        fit: From alpha, a weight for each training row, and the keywords `init`, `tol` and
            `max_iter`, to a result.
        scores: From a result to its values at the training rows, and then at any padding.
        attributes: From a result to any fitted attributes that need the fit's large arrays.
        left_out: From a result, its alpha and its weights to each row's value if the row had been
            left out, shaped like y. Without such a closed form, rows are held out in folds.
        size: The typical variance of a kernel in feature space, which alpha is relative to.
        work: The floating-point operations of an iteration. A long fit is run a few at a time.
        starts_warm: Whether a fit along a path should be given its `init`.
    """

    fit: Callable[..., Any]
    scores: Callable[[Any], Any]
    attributes: Callable[[Any], dict[str, Any]] = lambda result: {}
    left_out: Callable[[Any, float, np.ndarray], np.ndarray] | None = None
    size: Any = 1.0
    work: float = 0.0
    starts_warm: bool = True
