"""Sweeps up and down a forest in logarithmically many steps, each on all the nodes at once.

Parents come before their children. `above` gives each node's parent, or n where that edge is cut.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class DoublingSweeps(NamedTuple):
    """The forest as heavy paths: each node leads on to its child with the largest subtree.

    Attributes:
        heavy: That child, or the node itself for a leaf.
        levels: The most paths between a root and a leaf, which is at most 1 + log2 n.
        doublings: Enough to span the forest's height.
    """

    heavy: np.ndarray
    levels: int
    doublings: int

    @classmethod
    def of_chain(cls, n: int) -> "DoublingSweeps":
        return cls(np.minimum(np.arange(1, n + 1, dtype=np.int32), n - 1), 1, (n - 1).bit_length())

    @classmethod
    def of(cls, parents: np.ndarray) -> "DoublingSweeps":
        """A root is its own parent."""
        n = len(parents)
        edges = [(node, parent) for node, parent in enumerate(parents.tolist()) if node != parent]
        heavy, sizes, levels, depths = list(range(n)), [1] * n, [1] * n, [0] * n
        for node, parent in reversed(edges):
            sizes[parent] += sizes[node]
            if heavy[parent] == parent or sizes[node] > sizes[heavy[parent]]:
                heavy[parent] = node
        for node, parent in edges:
            levels[node] = levels[parent] + (heavy[parent] != node)
            depths[node] = depths[parent] + 1
        return cls(np.array(heavy, np.int32), max(levels), max(depths).bit_length())

    def gains(self, excess: jax.Array, above: jax.Array) -> jax.Array:
        """g, where each node's g is its excess plus its children's positive g.

        Along a path, g = max(total + g further on, best), and such maps compose.
        """
        n, nodes, heavy = len(excess), np.arange(len(excess)), jnp.asarray(self.heavy)
        is_joined = (above[heavy] == nodes) & (heavy != nodes)
        is_light = jnp.append(heavy, n)[above] != nodes

        def double(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            total, best, ahead = state
            return total + total[ahead], jnp.maximum(best, total + best[ahead]), ahead[ahead]

        def level(_: int, gains: jax.Array) -> jax.Array:
            own = excess + jax.ops.segment_sum(jax.nn.relu(gains) * is_light, above, n)
            start = jnp.where(is_joined, own, -jnp.inf), own, heavy
            return lax.fori_loop(0, self.doublings, double, start)[1]

        return lax.fori_loop(0, self.levels, level, excess)

    def inherited(self, names: jax.Array, above: jax.Array) -> jax.Array:
        """Each node's name, unless an ancestor's is n or more: then that of the highest such."""
        n = len(names)

        def double(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            names, up = state
            return jnp.where(names[up] >= n, names[up], names), up[up]

        start = jnp.append(names, 0), jnp.append(above, n)
        return lax.fori_loop(0, self.doublings, double, start)[0][:n]
