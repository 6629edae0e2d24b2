"""Ridge regression for all tasks at once: the inverse of I + B'B, where B predicts the rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._multitask.rows import TaskRows
from ltk_jax._numerics import linalg

Solver = Callable[[jax.Array], jax.Array]


class Blocks(NamedTuple):
    """The tasks' own problems, for w_t = own * s_t.

    Attributes:
        solve: Applies (I + B'B)^-1 to coefficients (T, d).
        leverage: The diagonal of I - (I + B'B)^-1, (T, d).
        remainder: X'(I + B B')^-1 X: what the tasks leave for shared coefficients to explain.
    """

    solve: Solver
    leverage: jax.Array
    remainder: jax.Array


def _factor_shifted(matrix: jax.Array, jitter: jax.Array) -> jax.Array:
    """The Cholesky factor of I + matrix, whose diagonal grows by the share `jitter`."""
    shifted = jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), 1 + matrix * (1 + jitter), matrix)
    return linalg.cholesky(shifted.mT)


def _square(matrices: jax.Array, vectors: jax.Array) -> jax.Array:
    """M'M v for each task."""
    return jnp.einsum("tn,tnd->td", jnp.einsum("tnd,td->tn", matrices, vectors), matrices)


def _by_columns(grams: jax.Array, own: jax.Array, jitter: jax.Array) -> Blocks:
    factor = _factor_shifted(own[:, None] * grams * own, jitter)
    identity = jnp.broadcast_to(jnp.eye(len(own), dtype=own.dtype), grams.shape)
    inverse = linalg.solve_triangular(factor, identity)
    scaled = own[:, None] * grams
    absorbed = linalg.solve_triangular(factor, scaled).reshape(-1, len(own))
    total = jnp.sum(grams, axis=0)
    remainder = total + jitter * jnp.diag(jnp.diagonal(total)) - absorbed.T @ absorbed
    return Blocks(lambda g: _square(inverse, g), 1 - jnp.sum(inverse**2, axis=1), remainder)


def _by_rows(tiled: jax.Array, own: jax.Array, jitter: jax.Array) -> Blocks:
    design = tiled * own
    white = linalg.solve_triangular(_factor_shifted(design @ design.mT, jitter), tiled)
    flat = white.reshape(-1, len(own))
    leverage = own**2 * jnp.sum(white**2, axis=1)
    return Blocks(lambda g: g - own * _square(white, own * g), leverage, flat.T @ flat)


def factor_apart(rows: TaskRows, own: jax.Array, jitter: jax.Array) -> Blocks:
    """Factor each task by its rows or its columns, whichever its tier has fewer of."""
    tiers, alike = rows.layout.tiers, len(rows.layout.tiers) == 1
    order = jnp.arange(rows.n_tasks) if alike else jnp.argsort(-rows.layout.sizes)
    members = jnp.split(order, [tier.n_tasks for tier in tiers[:-1]])
    blocks: list[Blocks] = []
    for tasks, tier in zip(members[::-1], tiers[::-1], strict=True):
        if tier.height < len(own):
            blocks.append(_by_rows(rows.blocks(tasks, 0, tier.height), own, jitter))
        else:
            blocks.append(_by_columns(rows.grams(None if alike else tasks), own, jitter))
    if alike:
        return blocks[0]
    (small, large), back = blocks, jnp.argsort(order)
    return Blocks(
        lambda g: jnp.vstack([large.solve(g[members[0]]), small.solve(g[members[1]])])[back],
        jnp.vstack([large.leverage, small.leverage])[back],
        large.remainder + small.remainder,
    )


def factor_shared(
    rows: TaskRows, blocks: Blocks, own: jax.Array, shared: jax.Array, jitter: jax.Array
) -> Solver:
    """The solver for w_t = shared * s_0 + own * s_t, on coefficients (1 + T, d)."""
    factor = _factor_shifted(shared[:, None] * blocks.remainder * shared, jitter)

    def solve(g: jax.Array) -> jax.Array:
        explained = rows.predict(own * blocks.solve(g[1:])) @ rows.X
        common = linalg.cho_solve(factor, g[0] - shared * explained)
        rest = g[1:] - own * rows.collect(rows.X @ (shared * common))
        return jnp.vstack([common, blocks.solve(rest)])

    return solve


def factor_coupled(rows: TaskRows, mixing: jax.Array, jitter: jax.Array) -> Solver:
    """The solver for W = mixing @ s, by one dense factor of side min(m, T d)."""
    (m, d), T, task = rows.X.shape, rows.n_tasks, rows.layout.task
    if m <= T * d:
        kernel = (mixing @ mixing.T)[task][:, task] * (rows.X @ rows.X.T)
        factor = _factor_shifted(kernel, jitter)
        return lambda g: (
            g - mixing.T @ rows.collect(linalg.cho_solve(factor, rows.predict(mixing @ g)))
        )
    basis, upper = linalg.qr(mixing.T)
    coupled = jnp.einsum("at,tibj->aibj", upper, _scaled_grams(rows, upper))
    factor = _factor_shifted(coupled.reshape(T * d, T * d), jitter)

    def solve(g: jax.Array) -> jax.Array:
        inside = basis.T @ g
        return g + basis @ (linalg.cho_solve(factor, inside.ravel()).reshape(T, d) - inside)

    return solve


def _scaled_grams(rows: TaskRows, upper: jax.Array) -> jax.Array:
    return rows.grams()[:, :, None, :] * upper.T[:, None, :, None]
