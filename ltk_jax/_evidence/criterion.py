"""The marginal likelihood of kernel ridge regression, read as a Gaussian process."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide, root
from ltk_jax._numerics import linalg


def _inverse_factor(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log det, and the inverse of the Cholesky factor."""
    lower, identity = linalg.cholesky(matrix.T), jnp.eye(len(matrix), dtype=matrix.dtype)
    return 2 * jnp.sum(jnp.log(jnp.diagonal(lower))), linalg.solve_triangular(lower, identity)


@jax.custom_jvp
def _log_det_and_solution(matrix: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
    lower = linalg.cholesky(matrix.T)
    return 2 * jnp.sum(jnp.log(jnp.diagonal(lower))), linalg.cho_solve(lower, rhs)


@_log_det_and_solution.defjvp
def _by_the_inverse(primals: Any, tangents: Any) -> Any:
    """Differentiating the factorisation itself would cost three times as much."""
    (matrix, rhs), (d_matrix, d_rhs) = primals, tangents
    log_det, half = _inverse_factor(matrix)
    inverse, solution = half.T @ half, half.T @ (half @ rhs)
    changes = jnp.sum(inverse * d_matrix), inverse @ (d_rhs - d_matrix @ solution)
    return (log_det, solution), changes


def log_evidence(
    gram: jax.Array,
    y: jax.Array,
    weight: jax.Array,
    gamma: jax.Array,
    fit_intercept: bool,
    n_covariates: int = 0,
) -> jax.Array:
    """The log density of y (m, k) under N(b, s^2 (K / gamma + diag(1 / weight))), at the best s.

    An intercept b has a flat prior. `weight` is (m, 1), and a row whose weight is zero is absent.
    In place of an intercept, the last `n_covariates` columns of y may be a basis with flat priors.
    """
    (m, width), scale, counted = y.shape, root(weight), weight > 0
    k = width - n_covariates
    matrix = scale * gram * (scale.T / gamma) + jnp.eye(m, dtype=gram.dtype)
    rhs = scale * jnp.concatenate([y, jnp.ones_like(scale)], axis=1)
    log_det, solution = _log_det_and_solution(matrix, rhs)
    residual, count = jnp.sum(rhs[:, :k] * solution[:, :k]), jnp.sum(counted, dtype=gram.dtype)
    log_det -= jnp.sum(jnp.log(jnp.where(counted, weight, 1)))
    if fit_intercept:
        pulls = scale[:, 0] @ solution
        residual -= divide(jnp.sum(pulls[:k] ** 2), pulls[k])
        log_det += jnp.log(jnp.where(count > 0, pulls[k], 1))
        count = jnp.maximum(count - 1, 0)
    if n_covariates:
        pulls = rhs[:, k:width].T @ solution
        inner = pulls[:, k:width]
        jitter = 100 * jnp.finfo(gram.dtype).eps * jnp.trace(inner)  # A block may lack a direction.
        inner += jitter * jnp.eye(n_covariates, dtype=gram.dtype)
        more, coef = _log_det_and_solution(inner, pulls[:, :k])
        residual, log_det = residual - jnp.sum(pulls[:, :k] * coef), log_det + more
        count = jnp.maximum(count - n_covariates, 0)
    variance = jnp.maximum(divide(residual, k * count), jnp.finfo(gram.dtype).tiny)
    return -k / 2 * (count * (1 + jnp.log(2 * jnp.pi * variance)) + log_det)
