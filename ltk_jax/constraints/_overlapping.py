"""Groups that may share coordinates."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.inputs import Faults
from ltk_jax._base.pytrees import static
from ltk_jax._numerics.inequalities import Inequalities
from ltk_jax._numerics.separable import minimise
from ltk_jax.constraints._base import Constraint, Step
from ltk_jax.constraints._graphs import refuse_traced
from ltk_jax.constraints._groups import Groups


class OverlappingGroups(Constraint):
    """The least sum of ||b_g|| over parts b_g, each on its group, that add up to beta.

    This is the latent Group Lasso, whose support is a union of groups. There is a weight for each
    group, in the order given, and no factor for a group's size. It serves `fit_sparse` and
    `ltk_jax.penalty`.

    Attributes:
        groups: A list of lists of coordinates, counted from 0. Each coordinate must be in some.

    Example:
        >>> from ltk_jax import penalty
        >>> print(f"{penalty.omega([3.0, 4.0, 0.0], OverlappingGroups([[0, 1], [1, 2]])):.4f}")
        5.0000
    """

    groups: Any = static()
    _members: np.ndarray = static(init=False, repr=False)
    _owners: np.ndarray = static(init=False, repr=False)

    def __post_init__(self) -> None:
        refuse_traced(self.groups, "groups")
        if isinstance(self.groups, Mapping) or not np.iterable(self.groups):
            raise ValueError("groups must be a list of lists of columns, like [[0, 1], [1, 2]].")
        groups = [np.array(list(x) if np.iterable(x) else x) for x in self.groups]
        if not groups:
            raise ValueError("groups is empty. Give a list of columns for each group.")
        for place, group in enumerate(groups):
            if not group.size:
                raise ValueError(f"Group {place} is empty. Give it columns, or drop it.")
            if group.ndim != 1 or group.dtype.kind not in "iu" or group.min() < 0:
                raise ValueError(
                    f"Group {place} must be a list of columns' positions, counted from 0, not "
                    f"{group.tolist()!r:.60}. For a label for each column, use Groups."
                )
        groups = [np.unique(group).astype(np.int32) for group in groups]
        owners = np.repeat(np.arange(len(groups), dtype=np.int32), [len(x) for x in groups])
        listed = tuple(tuple(group.tolist()) for group in groups)
        vars(self).update(groups=listed, _members=np.concatenate(groups), _owners=owners)

    @property
    def _over_parts(self) -> Groups:
        """The same penalty, on a coordinate for each member of each group."""
        return Groups(self._owners)

    def _check_size(self, n: int) -> None:
        if self._members[last := self._members.argmax()] >= n:
            raise ValueError(
                f"Group {self._owners[last]} holds column {self._members[last]}, but the data has "
                f"{n} columns, counted from 0."
            )
        if len(missing := np.setdiff1d(np.arange(n), self._members)):
            raise ValueError(
                f"Column {missing[0]} is in no group ({len(missing)} of the {n} are in none). Give "
                "it a group of its own, or leave it unpenalised as a covariate."
            )

    def _is_cone(self, n: int) -> bool:
        return True

    def _inequalities(self, n: int, dtype: Any) -> Inequalities:
        raise ValueError(
            "OverlappingGroups is for fit_sparse and ltk_jax.penalty, and cannot be an inner set. "
            "For kernels, add up those of each group, and fit on the sums with no constraint."
        )

    def _faults(self, n: int, dtype: Any) -> Faults:
        return Faults()

    def _spread(self, weights: jax.Array, n: int) -> jax.Array:
        """A coordinate has the weights of all its groups."""
        return jax.ops.segment_sum(weights[self._owners], self._members, n)

    def _step(self, squares: jax.Array, shift: jax.Array | None, unit: Any = 1.0) -> Step:
        """Over each coordinate's weight, which is free up to the sum of its groups' weights."""
        d, n, dtype, each = len(squares), len(self.groups), squares.dtype, np.arange(len(squares))
        region = Inequalities.from_entries(
            np.append(-np.ones(d), np.ones(len(self._members))),
            np.append(each, self._members),
            np.append(each, d + self._owners),
            jnp.zeros(d, dtype),
            jnp.full(d + n, jnp.inf, dtype),
        )
        cost = jnp.asarray(np.repeat([0, 0.5], [d, n]), dtype)
        x, value, _, converged = minimise(region, cost, squares, 0.0 if shift is None else shift)
        return Step(x[d:], value, converged)

    def _best_mean(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
        totals = jax.ops.segment_sum(scores[self._members], self._owners, len(self.groups))
        return jnp.max(totals), True
