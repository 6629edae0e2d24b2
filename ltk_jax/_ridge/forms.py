"""The matrix A = I + S K S, factored. S is diagonal, and is zero for a row that is absent."""

from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg

# With fewer rows, a larger program costs more to compile than it saves.
_WORTH_BLOCKS = 256


class Form(Protocol):
    """What a `Ridge` needs of A. Under `jit`, what is not asked for is not computed."""

    def solve(self, vectors: jax.Array) -> jax.Array:
        """A^-1 times (m, k)."""

    def log_det(self) -> jax.Array:
        """log det A."""

    def inverse_diagonal(self) -> jax.Array:
        """The diagonal of A^-1, (m,)."""

    def inverse(self) -> jax.Array:
        """A^-1, (m, m)."""


def shifted(gram: jax.Array, scale: jax.Array, jitter: Any) -> jax.Array:
    """A, for each diagonal in `scale` (..., m). `jitter` is a relative rise of K's diagonal."""
    scaled = scale[..., :, None] * gram * scale[..., None, :]
    return jnp.where(jnp.eye(len(gram), dtype=bool), 1 + scaled * (1 + jitter), scaled)


def inverse_triangle(lower: jax.Array) -> jax.Array:
    return linalg.solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype))


def _inverse_blocks(lower: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The three blocks of the factor's inverse that are not zero, which halves the work on it."""
    n = len(lower) // 2
    first, last = inverse_triangle(lower[:n, :n]), inverse_triangle(lower[n:, n:])
    return first, -last @ (lower[n:, :n] @ first), last


# These take a matrix with its factor. Differentiating the factorisation would cost thrice as much.


@jax.custom_jvp
def _inverse(matrix: jax.Array, lower: jax.Array) -> jax.Array:
    if len(lower) < _WORTH_BLOCKS:
        return (half := inverse_triangle(lower)).T @ half
    first, below, last = _inverse_blocks(lower)
    corner = last.T @ below
    return jnp.block([[first.T @ first + below.T @ below, corner.T], [corner, last.T @ last]])


@_inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> Any:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


@jax.custom_jvp
def _inverse_diagonal(matrix: jax.Array, lower: jax.Array) -> jax.Array:
    if len(lower) < _WORTH_BLOCKS:
        return jnp.sum(inverse_triangle(lower) ** 2, axis=0)
    first, below, last = (jnp.sum(x**2, axis=0) for x in _inverse_blocks(lower))
    return jnp.concatenate([first + below, last])


@_inverse_diagonal.defjvp
def _inverse_diagonal_jvp(primals: Any, tangents: Any) -> Any:
    inverse = _inverse(*primals)
    return jnp.diagonal(inverse), -jnp.sum(inverse @ tangents[0] * inverse, axis=1)


@jax.custom_jvp
def _log_det(matrix: jax.Array, lower: jax.Array) -> jax.Array:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(lower)))


@_log_det.defjvp
def _log_det_jvp(primals: Any, tangents: Any) -> Any:
    return _log_det(*primals), jnp.sum(_inverse(*primals) * tangents[0])


@pytree
class Cholesky:
    """The `Form` of any positive definite matrix. It is NaN for another."""

    matrix: jax.Array
    lower: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array) -> Self:
        return cls(matrix, linalg.cholesky(lax.stop_gradient(matrix).T))

    def solve(self, vectors: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(
            lambda x: self.matrix @ x,
            vectors,
            lambda _, rhs: linalg.cho_solve(self.lower, rhs),
            symmetric=True,
        )

    def log_det(self) -> jax.Array:
        return _log_det(self.matrix, self.lower)

    def inverse_diagonal(self) -> jax.Array:
        return _inverse_diagonal(self.matrix, self.lower)

    def inverse(self) -> jax.Array:
        return _inverse(self.matrix, self.lower)


@pytree
class Woodbury:
    """The `Form` of I + F'F for `features` F (r, m), in time and memory that are linear in m."""

    features: jax.Array
    core: Cholesky

    @classmethod
    def of(cls, features: jax.Array, jitter: Any) -> Self:
        ones = jnp.ones(len(features), features.dtype)
        return cls(features, Cholesky.of(shifted(features @ features.T, ones, jitter)))

    def solve(self, vectors: jax.Array) -> jax.Array:
        return vectors - self.features.T @ self.core.solve(self.features @ vectors)

    def log_det(self) -> jax.Array:
        return self.core.log_det()

    def inverse_diagonal(self) -> jax.Array:
        return 1 - jnp.sum(self.features * self.core.solve(self.features), axis=0)

    def inverse(self) -> jax.Array:
        return self.solve(jnp.eye(self.features.shape[1], dtype=self.features.dtype))
