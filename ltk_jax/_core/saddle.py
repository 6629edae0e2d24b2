"""The linear system behind both a Newton step and a derivative.

In the dual variable a, the weights lambda, the intercept b and the ball's multiplier nu:

    (1 / h + K / (2 gamma)) da + V' dlambda + db = rows         V_j = K_j c
                       B dlambda - V da + q dnu = weights      B: the curvature in lambda
                                           1'da = total        only with an intercept
                               q'dlambda - e dnu = ball

Whichever of da and dlambda is longer is eliminated, so the cost is linear in the longer one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from ltk_jax._core.operator import CholeskyWhitener, Gram
from ltk_jax._jax import divide

# A batch of (rows, weights) right-hand sides to a batch of (da, dlambda), without the borders.
_Core = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Sides(NamedTuple):
    """A right-hand side or a solution: shapes (m, k), (n,), (k,) and ()."""

    rows: jax.Array
    weights: jax.Array
    total: jax.Array
    ball: jax.Array


class WeightBlock(NamedTuple):
    """The weights' part of the system. Those outside the mask `free` do not move."""

    images: jax.Array
    free: jax.Array
    curvature: jax.Array
    normal: jax.Array
    ball_give: jax.Array


def factor_saddle(
    gram: Gram,
    gamma: jax.Array,
    h: jax.Array,
    block: WeightBlock | None,
    n_outputs: int,
    fit_intercept: bool,
    jitter: jax.Array,
) -> Callable[[Sides], Sides]:
    """Factor the system, and return its solver. With no `block`, the weights are fixed."""
    m, k = len(h), n_outputs
    if block is None:
        core = _rows_alone(gram, gamma, h, jitter)
    elif len(block.free) <= m * k + 1:
        core = _eliminate_rows(gram, gamma, h, block, jitter)
    else:
        core = _eliminate_weights(gram, gamma, h, block, jitter)

    # Each border is a column that is added to the core, and a row that its solution must meet.
    n = 0 if block is None else len(block.free)
    n_totals = k if fit_intercept else 0
    rows = jnp.broadcast_to(jnp.eye(n_totals, k, dtype=h.dtype)[:, None], (n_totals, m, k))
    weights, give = jnp.zeros((n_totals, n), h.dtype), jnp.zeros(n_totals, h.dtype)
    if block is not None:
        rows = jnp.concatenate([rows, jnp.zeros((1, m, k), h.dtype)])
        weights = jnp.concatenate([weights, block.normal[None]])
        give = jnp.append(give, block.ball_give)

    def measure(da: jax.Array, dweights: jax.Array) -> jax.Array:
        return jnp.einsum("bmk,qmk->bq", rows, da) + weights @ dweights.T

    if len(give):
        border_rows, border_weights = core(rows, weights)
        inverse = _balanced_inverse(measure(border_rows, border_weights) + jnp.diag(give))

    def solve(rhs: Sides) -> Sides:
        da, dweights = core(rhs.rows[None], rhs.weights[None, :n])
        total, ball = jnp.zeros_like(rhs.total), jnp.zeros_like(rhs.ball)
        if len(give):
            wanted = jnp.append(rhs.total[:n_totals], rhs.ball)[: len(give)]
            moves = inverse @ (measure(da, dweights)[:, 0] - wanted)
            da, dweights = (
                da - jnp.tensordot(moves, border_rows, 1),
                dweights - moves @ border_weights,
            )
            total = moves[:k] if fit_intercept else total
            ball = moves[-1] if n else ball
        return Sides(da[0], dweights[0] if n else jnp.zeros_like(rhs.weights), total, ball)

    return solve


def _balanced_inverse(matrix: jax.Array) -> jax.Array:
    """The inverse of a small matrix in mixed units. A border that moves nothing gets zeros."""
    size = jnp.abs(jnp.diagonal(matrix))
    scale = divide(1, jnp.sqrt(size))
    balanced = scale[:, None] * matrix * scale + jnp.diag(size == 0)
    return scale[:, None] * (1 / balanced if len(size) == 1 else jnp.linalg.inv(balanced)) * scale


def _rows_alone(gram: Gram, gamma: jax.Array, h: jax.Array, jitter: jax.Array) -> _Core:
    factor = gram.whitener(h / (2 * gamma), jitter)
    return lambda rows, weights: (2 * gamma * factor.unwhiten(factor.whiten(rows)), weights)


def _eliminate_rows(
    gram: Gram, gamma: jax.Array, h: jax.Array, block: WeightBlock, jitter: jax.Array
) -> _Core:
    factor = gram.whitener(h / (2 * gamma), jitter)
    free = block.free
    whitened = factor.whiten(block.images)
    flat = jnp.where(free[:, None], whitened.reshape(len(free), -1), 0)
    schur = 2 * gamma * (flat @ flat.T)
    diagonal = jitter * jnp.diagonal(schur) + jnp.where(free, block.curvature, 1)
    lower = jax.lax.linalg.cholesky(schur + jnp.diag(diagonal), symmetrize_input=False)

    def core(rows: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        white = factor.whiten(rows)
        pull = jnp.where(free, weights, 0) + 2 * gamma * white.reshape(len(rows), -1) @ flat.T
        dweights = cho_solve((lower, True), pull.T).T
        return 2 * gamma * factor.unwhiten(white - (dweights @ flat).reshape(white.shape)), dweights

    return core


def _eliminate_weights(
    gram: Gram, gamma: jax.Array, h: jax.Array, block: WeightBlock, jitter: jax.Array
) -> _Core:
    n, m, k = block.images.shape
    flat = block.images.reshape(n, m * k)
    give = jnp.where(block.free, 1 / block.curvature, 0)
    matrix = jnp.kron(gram.dense(), jnp.eye(k, dtype=h.dtype)) / (2 * gamma)
    matrix += flat.T @ (give[:, None] * flat)
    factor = CholeskyWhitener.of(matrix, jnp.broadcast_to(h, (m, k)).reshape(-1, 1), jitter)

    def core(rows: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        pull = rows.reshape(len(rows), -1) - (give * weights) @ flat
        da = factor.unwhiten(factor.whiten(pull[:, :, None]))[:, :, 0]
        return da.reshape(rows.shape), give * (weights + da @ flat.T)

    return core
