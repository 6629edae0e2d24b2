"""Cones that order the weights. Isotonic regression of beta^2 solves everything about them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.inputs import Faults
from ltk_jax._base.pytrees import static
from ltk_jax._numerics.isotonic import decreasing_fit, forest_fit
from ltk_jax.constraints._base import Constraint, Step
from ltk_jax.constraints._graphs import (
    as_edges,
    as_indices,
    chain_edges,
    check_edges_fit,
    differences,
    topological_order,
)


class OrderCone(Constraint):
    """lambda_i >= lambda_j along edges. Without a fast isotonic fit, the general method serves."""

    def _edges(self, n: int) -> np.ndarray:
        raise NotImplementedError

    def _isotonic(self, values: jax.Array) -> jax.Array:
        """The closest values that obey the order."""
        raise NotImplementedError

    def _roundings(self, n: int) -> int:
        """How many machine epsilons the largest mean can be wrong by."""
        return 8 + n

    def inequalities(self, n: int) -> tuple[Any, Any]:
        """One sparse row lambda_i - lambda_j >= 0 for each edge."""
        return differences(self._edges(n)), None

    def _check_size(self, n: int) -> None:
        pass

    def _is_cone(self, n: int) -> bool:
        return True

    @property
    def _has_fast_prox(self) -> bool:
        return True

    def _faults(self, n: int, dtype: Any) -> Faults:
        return Faults()

    def _step(self, squares: jax.Array, shift: jax.Array | None, unit: Any = 1.0) -> Step:
        if not self._has_fast_prox:
            return super()._step(squares, shift, unit)
        levels = root(self._isotonic(squares))
        if shift is None:
            return Step(levels, jnp.sum(levels))
        weights = jnp.where(levels <= shift, 0, levels - shift)
        return Step(weights, jnp.sum(divide(squares, weights + shift) + weights) / 2)

    def _best_mean(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
        if not self._has_fast_prox:
            return super()._best_mean(scores)
        return jnp.max(self._isotonic(scores), initial=0), True

    def _support(self, scores: jax.Array, normalised: bool) -> jax.Array:
        if not self._has_fast_prox:
            return super()._support(scores, normalised)
        scores = jax.lax.stop_gradient(scores)
        # Rounding the scores up covers the error of the means, and of ties between them.
        rounding = self._roundings(len(scores)) * jnp.finfo(scores.dtype).eps
        best, _ = self._best_mean(scores + rounding * jnp.abs(scores))
        return best if normalised else jnp.where(best > 0, jnp.inf, best)


class Wedge(OrderCone):
    """lambda_1 >= lambda_2 >= ...: favours coefficients that shrink along the vector.

    Example:
        >>> from ltk_jax import penalty
        >>> print(penalty.optimal_weights([1.0, -7.0, 2.0], Wedge()))
        [5. 5. 2.]
    """

    def _edges(self, n: int) -> np.ndarray:
        return chain_edges(n)

    def _isotonic(self, values: jax.Array) -> jax.Array:
        return decreasing_fit(values)

    def _roundings(self, n: int) -> int:
        return 8 + 2 * n.bit_length()  # JAX adds a cumulative sum up as a tree.

    def _best_mean(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
        counts = jnp.arange(1, len(scores) + 1, dtype=scores.dtype)
        return jnp.max(jnp.cumsum(scores) / counts, initial=0), True


class Tree(OrderCone):
    """parent >= child: a coefficient is used only if its ancestors are.

    Attributes:
        parents: Each node's parent, or -1 for a root, (n,). Forests and any order are allowed.

    Example:
        >>> from ltk_jax import penalty
        >>> print(penalty.optimal_weights([1.0, -7.0, 2.0], Tree([-1, 0, 0])))
        [5. 5. 2.]
    """

    parents: Any = static()
    _order: np.ndarray = static(init=False, repr=False)

    def __post_init__(self) -> None:
        parents = vars(self)["parents"] = as_indices(self.parents, "parents")
        if parents.ndim != 1:
            raise ValueError(f"parents must have shape (n,), one a node, not {parents.shape}.")
        n = len(parents)
        if (wrong := parents[(parents < -1) | (parents >= n)]).size:
            raise ValueError(
                f"parents has the index {wrong[0]}, which is out of range for {n} nodes. "
                "Indices count from 0, and -1 marks a root."
            )
        vars(self)["_order"] = topological_order(self._edges(n), n, "parents")

    def _check_size(self, n: int) -> None:
        if len(self.parents) != n:
            raise ValueError(
                f"The Tree has {len(self.parents)} nodes, but the data has {n} coordinates. "
                "Give one parent for each."
            )

    def _edges(self, n: int) -> np.ndarray:
        children = np.flatnonzero(self.parents >= 0)
        return np.stack([self.parents[children], children], axis=1)

    def _isotonic(self, values: jax.Array) -> jax.Array:
        return forest_fit(values, self.parents, self._order)


class DAG(OrderCone):
    """lambda_i >= lambda_j for each edge (i, j): a coefficient needs all its ancestors.

    Attributes:
        edges: (E, 2) indices with no cycle. A coordinate in no edge is unconstrained.

    Example:
        >>> from ltk_jax import constraints, penalty
        >>> hierarchy = DAG(constraints.anova_edges(2))  # x0, x1, x0 * x1
        >>> print(penalty.optimal_weights([9.0, 1.0, -7.0], hierarchy).round(4))
        [9. 5. 5.]
    """

    edges: Any = static()

    def __post_init__(self) -> None:
        edges = vars(self)["edges"] = as_edges(self.edges)
        topological_order(edges, edges.max(initial=0) + 1, "edges")

    def _check_size(self, n: int) -> None:
        check_edges_fit(self.edges, n)

    def _edges(self, n: int) -> np.ndarray:
        return self.edges

    @property
    def _has_fast_prox(self) -> bool:
        """Whether the graph is a forest."""
        return bool(np.bincount(self.edges[:, 1]).max(initial=0) <= 1)

    def _isotonic(self, values: jax.Array) -> jax.Array:
        parents = np.full(len(values), -1)
        parents[self.edges[:, 1]] = self.edges[:, 0]
        return Tree(parents)._isotonic(values)
