"""Least squares under an order: on a chain, and on a forest.

Each method finds the blocks on which the answer is constant, with no derivative. The answer is
then the mean over each block, which JAX differentiates exactly.

A CPU visits the nodes one by one. An accelerator's host drives each turn of a loop, so there the
sweeps go by pointer doubling instead, and a chain is treated as a forest.

Every loop over nodes writes to its arrays first and reads them afterwards. The other way round, XLA
copies the arrays on every turn. Each also carries few values, since on a CPU JAX 0.12 compiles a
long loop whole only if its body has at most eight kernels, and is otherwise fifty times slower.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._numerics.doubling import DoublingSweeps
from ltk_jax._numerics.implicit import known_value
from ltk_jax._numerics.scalar_loops import at, put


def _block_means(values: jax.Array, blocks: jax.Array) -> jax.Array:
    """Each value replaced by its block's mean. A second pass removes the first one's rounding."""

    def total(terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, blocks, len(values))[blocks]

    counts = total(jnp.ones_like(blocks)).astype(values.dtype)
    means = total(values) / counts
    return means + total(values - means) / counts


def _pool_violators(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The fit and its blocks, in at most 2n turns: each either pools or takes the next value."""
    n = len(values)

    # The open block covers start..end-1. Closed blocks lie on a stack, whose entry 0 is a guard.
    def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        means, starts, depth, mean, start, end, pools = state
        means, starts = put(means, mean, depth + 1), put(starts, start, depth + 1)
        last_mean, last_start = at(means, depth), at(starts, depth)
        share = (end - start).astype(mean.dtype) / (end - last_start).astype(mean.dtype)
        mean = jnp.where(pools, last_mean + share * (mean - last_mean), at(values, end))
        start, end = jnp.where(pools, last_start, end), jnp.where(pools, end, end + 1)
        depth = jnp.where(pools, depth - 1, depth + 1)
        return means, starts, depth, mean, start, end, at(means, depth) < mean

    zero, guard = jnp.int32(0), jnp.full(n + 1, jnp.inf, values.dtype)
    state = (guard, jnp.zeros(n + 1, jnp.int32), zero, values[0], zero, zero + 1, False)
    means, starts, depth, *_ = jax.lax.while_loop(lambda state: state[5] <= n, turn, state)
    firsts = jnp.where(jnp.arange(n + 1) <= depth, starts, 0)
    blocks = jnp.cumsum(jnp.zeros(n, jnp.int32).at[firsts].set(1)) - 1
    return means[blocks + 1], blocks


def decreasing_fit(values: jax.Array) -> jax.Array:
    """The closest sequence that never increases."""

    def by_splitting(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        parents = np.maximum(np.arange(len(values), dtype=np.int32) - 1, 0)
        blocks = _forest_blocks(values, parents, DoublingSweeps.of_chain(len(values)))
        return _block_means(values, blocks), blocks

    fit, blocks = jax.lax.platform_dependent(
        jax.lax.stop_gradient(values), cpu=_pool_violators, default=by_splitting
    )
    return known_value(lambda pair: _block_means(*pair), fit, (values, blocks))


class _NodeSweeps:
    """`DoublingSweeps` in linear time, with a turn for each node."""

    def gains(self, excess: jax.Array, above: jax.Array) -> jax.Array:
        def gather(carry: tuple, _: None) -> tuple[tuple, None]:
            gains, node, total = carry
            gains = put(gains, total, at(above, node))
            node = node - 1
            return (gains, node, at(gains, at(above, node)) + jax.nn.relu(at(gains, node))), None

        n, gains = len(excess), jnp.append(excess, 0)
        last = jnp.int32(n - 1)
        start = (gains, last, gains[above[last]] + jax.nn.relu(gains[last]))
        return jax.lax.scan(gather, start, length=n)[0][0][:n]

    def inherited(self, names: jax.Array, above: jax.Array) -> jax.Array:
        def inherit(carry: tuple, _: None) -> tuple[tuple, None]:
            names, node, name = carry
            names = put(names, name, node)
            node = node + 1
            inherited = at(names, at(above, node))
            return (names, node, jnp.where(inherited >= n, inherited, at(names, node))), None

        n, start = len(names), (jnp.append(names, 0), jnp.int32(0), names[0])
        return jax.lax.scan(inherit, start, length=n)[0][0][:n]


def _forest_blocks(
    values: jax.Array, parents: np.ndarray, sweeps: _NodeSweeps | DoublingSweeps
) -> jax.Array:
    """Split blocks until none splits. Parents come before children, and a root is its own parent.

    A block's nodes whose answer is at least its mean form the rooted subtree with the largest
    total excess over that mean. One sweep up and one down find these for all blocks at once.
    Splitting at the mean shrinks a block or its range geometrically, so the rounds are few.
    """
    n, eps = len(values), jnp.finfo(values.dtype).eps
    nodes = jnp.arange(n, dtype=jnp.int32)

    def split(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        blocks, _ = state  # A block is named after its top node.
        means = _block_means(values, blocks)
        excess = values - means + 4 * eps * jnp.abs(means)  # Ties stay together.
        above = jnp.where(blocks == nodes, n, parents)
        gains = sweeps.gains(excess, above)
        # A node that starts a new block is marked by adding n to its name; its subtree inherits.
        names = jnp.where((gains < 0) & (blocks != nodes), nodes + n, blocks)
        names = sweeps.inherited(names, above)
        return names % n, jnp.any(names >= n)

    def tops(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        blocks, _ = state
        return blocks[blocks], jnp.any(blocks[blocks] != blocks)

    trees, _ = jax.lax.while_loop(
        lambda state: state[1], tops, (jnp.asarray(parents), jnp.asarray(True))
    )
    return jax.lax.while_loop(lambda state: state[1], split, (trees, jnp.asarray(True)))[0]


def forest_fit(values: jax.Array, parents: np.ndarray, order: np.ndarray) -> jax.Array:
    """The closest values with no child above its parent (-1 for a root).

    `order` lists the nodes with each parent before its children.
    """
    rank = np.argsort(order).astype(np.int32)
    ranked = rank[np.where(parents[order] < 0, order, parents[order])]
    blocks = jax.lax.platform_dependent(
        jax.lax.stop_gradient(values)[order],
        cpu=lambda values: _forest_blocks(values, ranked, _NodeSweeps()),
        default=lambda values: _forest_blocks(values, ranked, DoublingSweeps.of(ranked)),
    )
    return _block_means(values, blocks[rank])
