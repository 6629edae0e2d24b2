"""Who is held out. Every fold and sample of the estimators and of `ltk.tuning` comes from here."""

import dataclasses
import numbers
import warnings
from typing import Any, NamedTuple, Self

import numpy as np

from ltk_jax._base.columns import dense

FOLDS = 5
# A sample keeps this many rows of each stratum, however rare, and up to this many of a group.
_LEAST_OF_A_STRATUM, _MOST_OF_A_GROUP = 5, 32
_SORTED_COLUMNS = 8
# Stratifying groups takes a step in Python for each.
_MOST_STRATIFIED_GROUPS = 1000

# A case-control sample has this many rows of the commonest class for each other row.
_CONTROLS, _FEWEST_KEPT = 9, 256


class Fold(NamedTuple):
    """How often each row is in a fit, (m,), and the positions of those that it is judged on."""

    fitted: np.ndarray
    rows: np.ndarray


def effective_count(weight: Any) -> Any:
    """Kish's: the number of equal weights whose mean would be as precise."""
    return weight.sum() ** 2 / (weight**2).sum()


def design_effect(values: np.ndarray, weight: np.ndarray, groups: np.ndarray | None) -> float:
    """The factor by which their groups raise the variance of the values' weighted mean."""
    terms = weight * (values - np.average(values, weights=weight))
    if groups is None or not terms.any():
        return 1.0
    return max(1.0, np.sum(np.bincount(groups, terms) ** 2) / (terms @ terms))


def group_size(groups: np.ndarray | None, weight: np.ndarray) -> float:
    """The total weight of a random row's group."""
    if groups is None:
        return 1.0
    sizes = np.bincount(groups, weight)
    return float(sizes @ sizes / sizes.sum())


def read_groups(groups: Any, n_rows: int) -> np.ndarray | None:
    """Each row's group as a whole number from 0, from labels of any type."""
    if groups is None:
        return None
    if np.shape(groups) not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"groups must have a label for each row, ({n_rows},), not shape {np.shape(groups)}."
        )
    from ltk_jax._tables.targets import read_labels  # It imports scikit-learn, which is slow.

    return read_labels(groups, "groups")[1].ravel()


def random_ranks(X: Any, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Each row's place in a random order that ignores the order in which the rows came."""
    rows, ranks = np.flatnonzero(weight), np.full(len(weight), len(weight))
    tables = (x if x.ndim == 2 else x.reshape(len(x), -1) for x in (X, y))
    keys = np.hstack([dense(x[:, :_SORTED_COLUMNS])[rows] for x in tables]).T
    for count in 2, len(keys):  # The last keys lead, and often leave no ties for the others.
        order = np.lexsort(keys[-count:])
        if np.diff(keys[-2:, order]).any(axis=0).all():
            break
    ranks[np.random.default_rng(0).permutation(rows[order])] = np.arange(len(rows))
    return ranks


def _places_within(labels: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same label."""
    order, places = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places


@dataclasses.dataclass(frozen=True)
class Holdout:
    """What decides the held-out rows. Each array has an entry for each row.

    Attributes:
        weight: Its weight in a fit.
        importance: Its weight in a held-out error.
        strata: Every sample and fold has its share of each.
        ranks: Its place in the order from which samples and folds are drawn.
        groups: Rows with one label are held out together.
        cv: None, a number of folds, or a list of `Fold`.
        key: The coded column whose ties are the groups, if they were found and not given.
    """

    weight: np.ndarray
    importance: np.ndarray
    strata: np.ndarray
    ranks: np.ndarray
    groups: np.ndarray | None = None
    cv: Any = None
    key: int | None = None

    def split_by(self, cv: Any, y: np.ndarray) -> Self:
        """With the user's `cv`. A splitter is shown y."""
        from sklearn.model_selection import check_cv

        groups, m = self.groups, len(self.weight)
        if groups is not None and len(np.unique(groups[self.weight > 0])) < 2:
            raise ValueError("groups has one label only, which leaves no group to hold out.")
        if cv is None or isinstance(cv, numbers.Integral):
            if cv is not None and int(cv) < 2:
                raise ValueError(f"cv must be at least 2 folds, or a splitter, not {cv!r}.")
            return dataclasses.replace(self, cv=cv)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            splits = list(check_cv(cv).split(np.zeros((m, 1)), y, groups))
        folds = []
        for split in splits:
            fitted, rows = (np.arange(m)[list(part)] for part in split)
            if groups is not None:
                fitted = fitted[~np.isin(groups[fitted], groups[rows])]
            folds.append(Fold(np.bincount(fitted, minlength=m), rows[self.importance[rows] > 0]))
        if not folds or not all(len(x.rows) and x.fitted @ self.weight for x in folds):
            cause = ". A group that is held out leaves the fit whole, so use one such as GroupKFold"
            raise ValueError(
                "cv must give folds whose two parts each have rows of some weight"
                f"{'' if groups is None else cause}."
            )
        return dataclasses.replace(self, cv=folds)

    @property
    def has_own_folds(self) -> bool:
        return isinstance(self.cv, list)

    def take(self, rows: np.ndarray) -> Self:
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        if self.has_own_folds:
            folds = [Fold(x.fitted[rows], np.flatnonzero(np.isin(rows, x.rows))) for x in self.cv]
            return dataclasses.replace(self, **arrays, cv=folds)
        return dataclasses.replace(self, **arrays)

    def among(self, factors: Any) -> Self:
        """With each row counting that many times, in fits and in errors."""
        weight, importance = self.weight * factors, self.importance * factors
        return dataclasses.replace(self, weight=weight, importance=importance)

    def _shuffled(self) -> np.ndarray:
        rows = np.flatnonzero(self.weight)
        return rows[np.argsort(self.ranks[rows], kind="stable")]

    def sample(self, size: float) -> np.ndarray:
        """At most `size` rows of some weight. Strata alternate, and a group's rows are adjacent."""
        strata = self.strata[rows := self._shuffled()]
        rank = _places_within(strata)
        place = rank / np.bincount(strata)[strata]
        place = np.where(rank < _LEAST_OF_A_STRATUM, rank - _LEAST_OF_A_STRATUM, place)
        if self.groups is not None:
            part = _places_within(self.groups[rows]) // _MOST_OF_A_GROUP
            part = np.unique(part * len(self.weight) + self.groups[rows], return_inverse=True)[1]
            draws = np.random.default_rng(0).random(part.max() + 1)
            place = (draws - (np.bincount(part, place < 0) > 0))[part]
        return rows[np.argsort(place, kind="stable")[: int(min(size, len(rows)))]]

    def with_fewer_controls(self) -> tuple[Self, float]:
        """A case-control sample of classes, and how far a rare class's odds rise in it.

        Among many controls, a normal likelihood takes two cases that lie together by chance for
        strong evidence. A gamma that suits the sample suits all the rows once it is multiplied by
        that rise, since the noise goes as the rare class's share and the signal as its square.
        """
        counted = self.weight > 0
        is_control = counted & (self.strata == np.bincount(self.strata[counted]).argmax())
        controls, cases = np.flatnonzero(is_control), counted & ~is_control
        n_kept = max(_CONTROLS * cases.sum(), _FEWEST_KEPT - cases.sum())
        if len(controls) <= n_kept or not cases.any():
            return self, 1.0
        kept = controls[np.argsort(self.ranks[controls])[:n_kept]]
        before, after = self.weight[controls].sum(), self.weight[kept].sum()
        # Where weights have balanced the classes already, they stay so.
        total = np.clip(_CONTROLS * self.weight[cases].sum(), after, before)
        factors = cases.astype(float)
        factors[kept] = total / after
        return self.among(factors), float(before / total)

    def folds(self, enough: float = np.inf) -> list[Fold]:
        """Those of `cv`. By default five, or as few of them as hold out `enough` rows."""
        if self.has_own_folds:
            return self.cv
        parts = self._parts(int(self.cv or FOLDS))
        if parts and self.cv is None and self.groups is None:
            parts = parts[: int(min(len(parts), np.ceil(enough / len(parts[0]))))]
        every = np.arange(len(self.weight))
        return [Fold(~np.isin(every, part), part) for part in parts]

    def _parts(self, count: int) -> list[np.ndarray]:
        from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

        rows = self._shuffled()
        if self.groups is None:  # A row that is alone in its stratum is never held out.
            shared = rows[np.bincount(self.strata[rows])[self.strata[rows]] > 1]
            rows = shared[np.argsort(self.strata[shared], kind="stable")]
            return [rows[fold::count] for fold in range(min(count, len(rows)))]
        groups, strata = self.groups[rows], self.strata[rows]
        count = min(count, n_groups := len(np.unique(groups)))
        stratify = count < n_groups <= _MOST_STRATIFIED_GROUPS and strata.any()
        stratify = stratify and np.unique(strata, return_counts=True)[1].min() >= count
        splitter = (StratifiedGroupKFold if stratify else GroupKFold)(count)
        splits = splitter.split(rows, strata, groups)
        return [rows[part] for _, part in splits if 0 < len(part) < len(rows)]

    def count(self, values: np.ndarray) -> float:
        """How many independent rows they are worth. Few large groups still vary within."""
        count = effective_count(self.importance)
        return max(count / design_effect(values, self.importance, self.groups), min(count / 4, 100))
