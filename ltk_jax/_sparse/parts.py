"""The coordinates that Omega is applied to, where they are not the coefficients themselves.

Under penalty factors v a coordinate is v_j beta_j. Under overlapping groups a coefficient is the
sum of a part for each of its groups. Either way the problem in the parts is of the plain kind.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide
from ltk_jax._base.inputs import Faults, cast
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.constraints import Constraint, Groups, OverlappingGroups


@pytree
class Parts:
    """Part i, over `factors` (D, 1), is a term of beta[`source`[i]]. No source is one part each."""

    factors: jax.Array
    source: jax.Array | None = None
    n_columns: int = static(default=0)
    most_per_column: int = static(default=1)

    def _summed(self, terms: jax.Array) -> jax.Array:
        if self.source is None:
            return terms
        return jax.ops.segment_sum(terms, self.source, self.n_columns)

    def of_columns(self, per_column: jax.Array) -> jax.Array:
        """Each part's own column's value."""
        return per_column if self.source is None else per_column[self.source]

    def joined(self, parts: jax.Array) -> jax.Array:
        """beta."""
        return self._summed(parts / self.factors)

    def transposed(self, per_column: jax.Array) -> jax.Array:
        """The transpose of `joined`."""
        return self.of_columns(per_column) / self.factors

    def loads(self, weights: jax.Array) -> jax.Array:
        """From a weight for each part to the weight that its column has in the kernel, (D, 1)."""
        return self.of_columns(self.joined(weights / self.factors))

    def split(self, coef: jax.Array, weights: jax.Array) -> jax.Array:
        """The parts of beta that are cheapest under these weights, (D, 1)."""
        if self.source is None:
            return coef * self.factors
        return self.transposed(coef) * divide(weights, self.loads(weights))

    def take(self, chosen: jax.Array) -> "Parts":
        source = None if self.source is None else self.source[chosen]
        return Parts(self.factors[chosen], source, self.n_columns, self.most_per_column)

    def faults(self) -> Faults:
        message = (
            "penalty_factors must be positive and finite. To leave columns unpenalised, pass them "
            "as covariates."
        )
        return Faults({message: ~((self.factors > 0) & (self.factors < np.inf)).all()})


def as_parts(
    constraint: Constraint, penalty_factors: Any, d: int, dtype: Any
) -> tuple[Parts | None, Constraint]:
    """The parts of d coefficients, unless they are those; and the set over the parts."""
    source = None
    if isinstance(constraint, OverlappingGroups):
        source, constraint = constraint._members, constraint._over_parts
    if penalty_factors is None and source is None:
        return None, constraint
    factors = cast(
        np.ones(d) if penalty_factors is None else penalty_factors, "penalty_factors", dtype
    )
    n_groups = constraint._n_groups if isinstance(constraint, Groups) else None
    if isinstance(constraint, Groups) and factors.shape == (n_groups,):
        factors = factors[constraint._group]
    elif factors.shape == (d,):
        factors = factors if source is None else factors[source]
    else:
        groups = "" if n_groups is None else f", or for each of the {n_groups} groups"
        raise ValueError(
            f"penalty_factors must have an entry for each of the {d} columns{groups}, but has "
            f"shape {factors.shape}."
        )
    if source is None:
        return Parts(factors[:, None]), constraint
    most_per_column = int(np.bincount(source).max())
    return Parts(factors[:, None], jnp.asarray(source), d, most_per_column), constraint
