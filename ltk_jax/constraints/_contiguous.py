"""Weights of bounded total variation on a graph."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.inputs import Faults
from ltk_jax._base.pytrees import static
from ltk_jax._numerics.inequalities import Inequalities
from ltk_jax.constraints._base import Constraint
from ltk_jax.constraints._graphs import as_edges, check_edges_fit, differences


class Contiguous(Constraint):
    """sum over edges of |lambda_i - lambda_j| <= budget: favours a few connected regions.

    Attributes:
        edges: (E, 2) neighbours, as from `chain_edges` or `grid_edges`.
        budget: In the units of beta. A region of height h with e edges on its border costs h e.

    Example:
        >>> from ltk_jax import constraints, penalty
        >>> one_run = Contiguous(constraints.chain_edges(4), budget=2.0)
        >>> print(f"{penalty.omega([0.0, 1.0, -1.0, 0.0], one_run):.4f}")
        2.0000
    """

    edges: Any = static()
    budget: Any

    def __post_init__(self) -> None:
        vars(self)["edges"] = as_edges(self.edges)
        super().__post_init__()

    def _check_size(self, n: int) -> None:
        check_edges_fit(self.edges, n)
        if self.budget is None or np.ndim(self.budget):
            raise ValueError("budget must be one number. To try several, use jax.vmap or a loop.")

    def _is_cone(self, n: int) -> bool:
        return False

    def _inequalities(self, n: int, dtype: Any) -> Inequalities:
        # An auxiliary t for each edge: t >= difference, t >= -difference, and sum t <= budget.
        count, budget = len(self.edges), jnp.asarray(self.budget, dtype)
        (signs, (rows, columns)), each = differences(self.edges), np.arange(count)
        return Inequalities.from_entries(
            np.concatenate([signs, -signs, np.repeat([1, 1, -1], count)]),
            np.concatenate([rows, rows + count, each, each + count, np.full(count, 2 * count)]),
            np.concatenate([columns, columns, np.tile(n + each, 3)]),
            jnp.append(jnp.zeros(2 * count, dtype), -budget),
            jnp.append(jnp.full(n, jnp.inf, dtype), jnp.full(count, budget)),
            n_auxiliary=count,
        )

    def _faults(self, n: int, dtype: Any) -> Faults:
        budget = jnp.asarray(self.budget, dtype)
        return Faults(
            {
                "budget is NaN or inf. For no limit, use Orthant().": ~jnp.isfinite(budget),
                "budget is negative, so the set is empty. Use budget >= 0.": budget < 0,
            }
        )

    def _is_empty(self, n: int, dtype: Any, normalised: bool = False) -> jax.Array:
        return jnp.asarray(self.budget, dtype) < 0
