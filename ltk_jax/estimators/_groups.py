"""Named groups of a table's columns, as a set and its penalty factors."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ltk_jax.constraints import Constraint, Groups, OverlappingGroups
from ltk_jax.kernels._views import resolve_columns


def over_coded(members: Iterable[Iterable[int]], source: np.ndarray) -> OverlappingGroups:
    """The groups of those coded columns whose ascending `source` is a member."""
    starts = np.searchsorted(source, np.arange(source[-1] + 2)).tolist()
    return OverlappingGroups(
        [[i for j in group for i in range(starts[j], starts[j + 1])] for group in members]
    )


@dataclasses.dataclass(frozen=True)
class NamedGroups:
    """A name and a penalty factor for each group of `constraint`, which is over coded columns."""

    names: list[str]
    constraint: Constraint
    factors: np.ndarray

    @classmethod
    def of(cls, groups: Any, names: Sequence[str], labels: Any, source: np.ndarray) -> Self:
        """`source` is each penalised coded column's own column. `labels` are X's names, if any."""
        if isinstance(groups, str) or not isinstance(groups, Iterable):
            groups = [0]
        if not isinstance(groups, Mapping):
            groups = {f"group {j}": group for j, group in enumerate(groups)}
            if not all(np.iterable(x) and not isinstance(x, str) for x in groups.values()):
                raise ValueError(
                    'groups must be a dict from names to columns, such as {"size": ["height", '
                    '"weight"]}. For a label for each column, pass constraint=Groups(labels).'
                )
        is_penalised, members = np.bincount(source, minlength=len(names)) > 0, []
        for name, columns in groups.items():
            group = np.unique(resolve_columns(columns, len(names), labels, f"The group {name!r}"))
            if not is_penalised[group].all():
                raise ValueError(
                    f"Column {names[group[is_penalised[group].argmin()]]!r} is both in the group "
                    f"{name!r} and unpenalized. Drop it from one of them."
                )
            members.append(group)
        counts = np.bincount(np.concatenate([np.zeros(0, int), *members]), minlength=len(names))
        alone, widths = np.flatnonzero(is_penalised & (counts == 0)), np.bincount(source)
        sizes = np.r_[[widths[group].sum() for group in members], widths[alone]]
        found = [*map(str, groups), *(names[j] for j in alone.tolist())]
        if counts.max() > 1:
            return cls(found, over_coded([*members, *alone[:, None]], source), np.sqrt(sizes))
        owner = np.zeros(len(names), int)
        owner[alone] = len(members) + np.arange(len(alone))
        for place, group in enumerate(members):
            owner[group] = place
        return cls(found, Groups(owner[source]), np.sqrt(sizes))
