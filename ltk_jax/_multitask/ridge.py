"""Ridge regression for all tasks at once: the inverse of I + B'B, where B predicts the rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._multitask.rows import TaskRows
from ltk_jax._numerics import linalg

Solver = Callable[[jax.Array], jax.Array]
# A diagonal grows by this many epsilons of itself, so that rounding leaves its matrix definite.
_JITTER = 4


class TaskBlocks(NamedTuple):
    """The tasks' own problems, for w_t = own * s_t.

    Attributes:
        solve: Applies (I + B'B)^-1 to coefficients (T, d).
        leverage: The diagonal of I - (I + B'B)^-1, (T, d).
        remainder: X'(I + B B')^-1 X: what the tasks leave for shared coefficients to explain.
    """

    solve: Solver
    leverage: jax.Array
    remainder: jax.Array


def _factor_shifted(matrix: jax.Array) -> jax.Array:
    """The Cholesky factor of I + matrix."""
    jitter = _JITTER * jnp.finfo(matrix.dtype).eps
    shifted = jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), 1 + matrix * (1 + jitter), matrix)
    return linalg.cholesky(shifted.mT)


def _square(matrices: jax.Array, vectors: jax.Array) -> jax.Array:
    """M'M v for each task."""
    return jnp.einsum("tn,tnd->td", jnp.einsum("tnd,td->tn", matrices, vectors), matrices)


def _by_columns(grams: jax.Array, own: jax.Array) -> TaskBlocks:
    factor = _factor_shifted(own[:, None] * grams * own)
    identity = jnp.broadcast_to(jnp.eye(len(own), dtype=own.dtype), grams.shape)
    inverse = linalg.solve_triangular(factor, identity)
    scaled = own[:, None] * grams
    absorbed = linalg.solve_triangular(factor, scaled).reshape(-1, len(own))
    total, jitter = jnp.sum(grams, axis=0), _JITTER * jnp.finfo(own.dtype).eps
    remainder = total + jitter * jnp.diag(jnp.diagonal(total)) - absorbed.T @ absorbed
    return TaskBlocks(lambda g: _square(inverse, g), 1 - jnp.sum(inverse**2, axis=1), remainder)


def _by_rows(tiled: jax.Array, own: jax.Array) -> TaskBlocks:
    design = tiled * own
    white = linalg.solve_triangular(_factor_shifted(design @ design.mT), tiled)
    flat = white.reshape(-1, len(own))
    leverage = own**2 * jnp.sum(white**2, axis=1)
    return TaskBlocks(lambda g: g - own * _square(white, own * g), leverage, flat.T @ flat)


def factor_apart(rows: TaskRows, own: jax.Array) -> TaskBlocks:
    """Factor each task by its rows or its columns, whichever its tier has fewer of."""
    layout, tiers, own = rows.layout, rows.layout.tiers, jnp.broadcast_to(own, rows.X.shape[2:])
    if layout.owner is None:
        narrow = rows.X.shape[1] >= len(own)
        found = _by_columns(rows.grams(), own) if narrow else _by_rows(rows.X, own)
        return found._replace(remainder=found.remainder * (layout.n_tasks // len(rows.X)))
    order = jnp.argsort(-layout.sizes) if len(tiers) > 1 else jnp.arange(layout.n_tasks)
    members = jnp.split(order, [tier.n_tasks for tier in tiers[:-1]])
    blocks = [
        _by_rows(rows.blocks(tasks, 0, tier.height), own)
        if tier.height < len(own)
        else _by_columns(rows.grams(tasks if len(tiers) > 1 else None), own)
        for tasks, tier in zip(members, tiers, strict=True)
    ]
    if len(tiers) == 1:
        return blocks[0]
    (large, small), back = blocks, jnp.argsort(order)
    return TaskBlocks(
        lambda g: jnp.vstack([large.solve(g[members[0]]), small.solve(g[members[1]])])[back],
        jnp.vstack([large.leverage, small.leverage])[back],
        large.remainder + small.remainder,
    )


def factor_shared(rows: TaskRows, blocks: TaskBlocks, own: jax.Array, shared: jax.Array) -> Solver:
    """The solver for w_t = shared * s_0 + own * s_t, on coefficients (1 + T, d)."""
    factor = _factor_shifted(shared[:, None] * blocks.remainder * shared)

    def solve(g: jax.Array) -> jax.Array:
        explained = jnp.sum(rows.collect(rows.predict(own * blocks.solve(g[1:]))), axis=0)
        common = linalg.cho_solve(factor, g[0] - shared * explained)
        rest = g[1:] - own * rows.collect(rows.X @ (shared * common))
        return jnp.vstack([common, blocks.solve(rest)])

    return solve


def factor_coupled(rows: TaskRows, mixing: jax.Array) -> Solver:
    """The solver for W = mixing @ s, by one dense factor of side min(m, T d)."""
    layout, T, d = rows.layout, len(mixing), rows.X.shape[2]
    if len(layout.place) <= T * d:
        X, task = layout.untile(rows.X), layout.untile(layout.spread(jnp.arange(T)))
        factor = _factor_shifted((mixing @ mixing.T)[task][:, task] * (X @ X.T))

        def by_rows(g: jax.Array) -> jax.Array:
            c = linalg.cho_solve(factor, layout.untile(rows.predict(mixing @ g)))
            return g - mixing.T @ rows.collect(layout.tile(c))

        return by_rows
    basis, upper = linalg.qr(mixing.T)
    scaled = rows.grams()[:, :, None, :] * upper.T[:, None, :, None]
    coupled = jnp.einsum("at,tibj->aibj", upper, scaled)
    factor = _factor_shifted(coupled.reshape(T * d, T * d))

    def solve(g: jax.Array) -> jax.Array:
        inside = basis.T @ g
        return g + basis @ (linalg.cho_solve(factor, inside.ravel()).reshape(T, d) - inside)

    return solve
