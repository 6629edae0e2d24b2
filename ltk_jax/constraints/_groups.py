"""Sets that apply another set to the norms of groups."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.inputs import Faults
from ltk_jax._base.pytrees import static
from ltk_jax._numerics.inequalities import Inequalities
from ltk_jax.constraints._base import Constraint, Step
from ltk_jax.constraints._box import Orthant
from ltk_jax.constraints._graphs import refuse_traced

_NO_STRUCTURE = Orthant()


class Groups(Constraint):
    """Omega(the groups' norms | inner), with the groups in sorted label order.

    With `norm=2` a group shares one weight, so there is one weight for each group; over
    `Orthant()` this is the Group Lasso, with no factor for a group's size. With `norm=1` each
    coordinate keeps its weight, and the groups' sums lie in `inner`; over `Wedge()` this is the
    composite wedge.

    Attributes:
        labels: Each coordinate's group, (n,): numbers or text, in any order.
        inner: A set with one coordinate for each group.
        norm: 1 or 2.

    Example:
        >>> from ltk_jax import penalty
        >>> print(penalty.optimal_weights([3.0, 1.0, -4.0], Groups(["b", "a", "b"])))
        [1. 5.]
    """

    labels: Any = static()
    inner: Constraint = _NO_STRUCTURE
    norm: int = 2
    _group: np.ndarray = static(init=False, repr=False)

    def __post_init__(self) -> None:
        refuse_traced(self.labels, "labels")
        refuse_traced(self.norm, "norm")
        if np.ndim(self.norm) or self.norm not in (1, 2):
            raise ValueError(f"norm must be 1 or 2, not {self.norm!r}.")
        try:
            labels = np.array(self.labels)
            if labels.ndim != 1 or not labels.size:
                raise ValueError(f"its shape is {labels.shape}")
            if np.any(labels != labels):
                raise ValueError("some are NaN")
            group = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"labels must be one sortable label a coordinate, with none missing ({error})."
            ) from None
        labels.flags.writeable = False
        vars(self).update(labels=labels, norm=int(self.norm), _group=group)

    @property
    def _n_groups(self) -> int:
        return int(self._group.max()) + 1

    def _check_size(self, n: int) -> None:
        if len(self.labels) != n:
            raise ValueError(
                f"Groups has {len(self.labels)} labels, but the data has {n} coordinates. "
                "Give one label for each."
            )
        if not isinstance(self.inner, Constraint):
            raise ValueError(f"inner must be a set such as Wedge(), not {self.inner!r}.")
        try:
            self.inner._check_size(self._n_groups)
        except ValueError as error:
            raise ValueError(f"inner needs one coordinate for each group. {error}") from None
        if self.norm == 1 and self.inner._weight_index(self._n_groups) is not None:
            raise ValueError("Groups(norm=1) cannot hold Groups(norm=2): that is no polyhedron.")

    def _is_cone(self, n: int) -> bool:
        return self.inner._is_cone(self._n_groups)

    @property
    def _has_fast_prox(self) -> bool:
        return self.norm == 2 and self.inner._has_fast_prox

    @property
    def _is_separable(self) -> bool:
        return self.norm == 2 and self.inner._is_separable

    def _weight_index(self, n: int) -> np.ndarray | None:
        if self.norm == 1:
            return None
        inner = self.inner._weight_index(self._n_groups)
        return self._group if inner is None else inner[self._group]

    def _inequalities(self, n: int, dtype: Any) -> Inequalities:
        inner = self.inner._inequalities(self._n_groups, dtype)
        if self.norm == 2:
            return inner
        # Each entry on a group's sum becomes one entry on each member.
        source = np.append(self._group, self._n_groups + np.arange(inner.n_auxiliary))
        members = scipy.sparse.csr_array((np.ones(len(source)), (source, np.arange(len(source)))))
        copies = members[inner.columns].tocoo()
        values, rows = inner.values[copies.row], inner.rows[copies.row]
        return Inequalities.from_entries(
            values, rows, copies.col, inner.rhs, inner.upper[source], inner.n_auxiliary
        )

    def _faults(self, n: int, dtype: Any) -> Faults:
        return self.inner._faults(self._n_groups, dtype)

    def _is_empty(self, n: int, dtype: Any, normalised: bool = False) -> jax.Array:
        return self.inner._is_empty(self._n_groups, dtype, normalised)

    def _step(self, squares: jax.Array, shift: jax.Array | None, unit: Any = 1.0) -> Step:
        if self.norm == 2:
            return self.inner._step(squares, shift, unit)
        if shift is not None:
            return super()._step(squares, shift, unit)
        # Members share their group's weight in proportion to their sizes, or else evenly.
        sizes, group = root(squares), self._group
        norms = jax.ops.segment_sum(sizes, group, self._n_groups)
        totals, value, converged = self.inner._step(norms**2, None, unit)
        evenly = (1 / np.bincount(group)[group]).astype(squares.dtype)
        shares = jnp.where(norms[group] > 0, divide(sizes, norms[group]), evenly)
        return Step(totals[group] * shares, value, converged)

    def _best_of_each(self, scores: jax.Array) -> jax.Array:
        """The inner set's scores: a group's sum is best spent on its best member."""
        if self.norm == 2:
            return scores
        return jax.ops.segment_max(scores, self._group, self._n_groups)

    def _best_mean(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
        return self.inner._best_mean(self._best_of_each(scores))

    def _surplus(self, scores: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        return self.inner._surplus(self._best_of_each(scores), self._n_groups)

    def _support(self, scores: jax.Array, normalised: bool) -> jax.Array:
        return self.inner._support(self._best_of_each(scores), normalised)
