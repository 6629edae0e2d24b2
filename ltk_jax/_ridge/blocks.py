"""The `Form` of a kernel that is of low rank but for blocks on its diagonal."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import compiled, product
from ltk_jax._base.pytrees import pytree
from ltk_jax._numerics import linalg
from ltk_jax._ridge.forms import Woodbury, inverse_triangle, shifted

_SMALL = 256  # rows that LAPACK factors as quickly as products could


@compiled()
def inverse_factor(matrix: jax.Array) -> jax.Array:
    """L^-1, where L L' = `matrix`. By halves, since products outrun triangular solves."""
    if len(matrix) <= _SMALL:
        return inverse_triangle(linalg.cholesky(matrix.T))
    half = len(matrix) // 2
    first = inverse_factor(matrix[:half, :half])
    below = matrix[half:, :half] @ first.T
    second = inverse_factor(matrix[half:, half:] - below @ below.T)
    return jnp.block([[first, jnp.zeros_like(below.T)], [-second @ (below @ first), second]])


@pytree
class BlockMatrix:
    """K = F'F + R, where R is zero but between the rows of one block.

    Attributes:
        features: F, (r, m).
        blocks: Those of R, (blocks, n, n).
        slots: The rows of each block, (blocks, n). Each is there once, and -1 fills the rest.
    """

    features: jax.Array
    blocks: jax.Array
    slots: jax.Array

    def gathered(self, vectors: jax.Array) -> jax.Array:
        """(m, k) to (blocks, n, k)."""
        return jnp.where(self.slots[..., None] >= 0, vectors[self.slots], 0)

    def scattered(self, values: jax.Array) -> jax.Array:
        """(blocks, n, k) to (m, k)."""
        total = jnp.zeros((self.features.shape[1], values.shape[2]), values.dtype)
        return total.at[self.slots].add(jnp.where(self.slots[..., None] >= 0, values, 0))

    def diagonal(self) -> jax.Array:
        own = jnp.diagonal(self.blocks, axis1=1, axis2=2)[..., None]
        return jnp.sum(self.features**2, axis=0) + self.scattered(own)[:, 0]

    def apply(self, coef: jax.Array) -> jax.Array:
        """K c."""
        shared = product(product(self.features, coef).T, self.features).T
        return shared + self.scattered(product(self.blocks, self.gathered(coef)))


@pytree
class BlockForm:
    """The `Form` of A = H^-1 (I + W'W) H^-T, in time and memory that are linear in m.

    H is the inverse factor of I + S R S, held as the blocks of `halves`, and W = F S H'.
    """

    halves: BlockMatrix
    rest: Woodbury

    @classmethod
    def of(cls, kernel: BlockMatrix, scale: jax.Array, jitter: Any) -> Self:
        """`scale` is the diagonal of S, (m, 1)."""
        blocks = jax.lax.map(
            lambda each: inverse_factor(shifted(each[0], each[1], jitter)),
            (kernel.blocks, kernel.gathered(scale)[..., 0]),
        )
        halves = dataclasses.replace(kernel, features=kernel.features[:0], blocks=blocks)
        white = halves.scattered(blocks @ halves.gathered(scale * kernel.features.T))
        return cls(halves, Woodbury.of(white.T, jitter))

    def half(self, vectors: jax.Array) -> jax.Array:
        """H times (m, k)."""
        return self.halves.scattered(self.halves.blocks @ self.halves.gathered(vectors))

    def half_transposed(self, vectors: jax.Array) -> jax.Array:
        return self.halves.scattered(self.halves.blocks.mT @ self.halves.gathered(vectors))

    def solve(self, vectors: jax.Array) -> jax.Array:
        return self.half_transposed(self.rest.solve(self.half(vectors)))

    def log_det(self) -> jax.Array:
        return self.rest.log_det() - 2 * jnp.sum(jnp.log(self.halves.diagonal()))

    def inverse_diagonal(self) -> jax.Array:
        own = self.halves.scattered(jnp.sum(self.halves.blocks**2, axis=1)[..., None])[:, 0]
        images = self.half_transposed(self.rest.features.T).T
        return own - jnp.sum(images * self.rest.core.solve(images), axis=0)

    def inverse(self) -> jax.Array:
        features = self.rest.features
        return self.solve(jnp.eye(features.shape[1], dtype=features.dtype))
