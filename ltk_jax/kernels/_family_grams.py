"""A family tied to two sets of rows, ready to give its Gram matrix at any parameters."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree, static

# Up to this many distance matrices are summed inside the exponential's own loop.
_FUSED_BLOCKS = 4
# Intermediate arrays of this many entries count as small.
CHUNK_ENTRIES = 2**21


class FamilyGrams(Protocol):
    """G(omega) between fixed rows, as a pytree."""

    @property
    def is_cheap(self) -> bool:
        """Whether computing a matrix takes about as long as reading it."""

    def __call__(self, omega: jax.Array) -> jax.Array:
        """G(omega), differentiable in omega and in the rows."""

    def diagonal(self, omega: jax.Array) -> jax.Array:
        """The diagonal of G(omega), when both sets of rows are the same."""


@pytree
class BlockGrams:
    """exp(-sum_b omega_b D_b), from each block's distances, (P, m, m')."""

    distances: jax.Array

    @property
    def is_cheap(self) -> bool:
        return len(self.distances) <= _FUSED_BLOCKS

    def __call__(self, omega: jax.Array) -> jax.Array:
        if self.is_cheap:
            return jnp.exp(-sum(w * block for w, block in zip(omega, self.distances, strict=True)))
        flat = self.distances.reshape(len(omega), -1)
        return jnp.exp(product(-omega, flat)).reshape(self.distances.shape[1:])

    def diagonal(self, omega: jax.Array) -> jax.Array:
        return jnp.ones(self.distances.shape[1], omega.dtype)

    def expansion(self, omega: jax.Array, coef: jax.Array) -> tuple[jax.Array, ...]:
        """G c; its derivatives in omega, (P, m, k); and the Hessian of c'G c, (P, P)."""
        gram, flat = self(omega), self.distances.reshape(len(omega), -1)
        terms = gram * (coef @ coef.T)

        def along(block: jax.Array) -> tuple[jax.Array, jax.Array]:
            return -product(block * gram, coef), product(flat, (block * terms).ravel())

        return product(gram, coef), *lax.map(along, self.distances)


@pytree
class ColumnGrams:
    """exp(-sum_j omega_(blocks_j) |x_j - z_j|^power), with no matrix per block.

    Z is None when it is X.
    """

    X: jax.Array
    Z: jax.Array | None
    blocks: jax.Array
    power: int = static()

    @property
    def is_cheap(self) -> bool:
        return False

    def __call__(self, omega: jax.Array) -> jax.Array:
        X, Z, rates = self.X, self.X if self.Z is None else self.Z, omega[self.blocks]
        if self.power == 1:
            return jnp.exp(-_by_rows(lambda x: ((x - Z) * jnp.sign(x - Z)) @ rates, X, Z.size))
        # About the mean, the expanded square cancels only as much as the kernel is narrow.
        centre = lax.stop_gradient(jnp.mean(Z, axis=0))
        X, Z = X - centre, Z - centre
        exponent = 2 * (X * rates) @ Z.T - ((X**2 @ rates)[:, None] + Z**2 @ rates)
        if self.Z is None:
            exponent = jnp.where(jnp.eye(len(X), dtype=bool), 0, exponent)
        return jnp.exp(exponent - lax.stop_gradient(jnp.maximum(exponent, 0)))

    def diagonal(self, omega: jax.Array) -> jax.Array:
        return jnp.ones(len(self.X), omega.dtype)


@pytree
class PointwiseGrams:
    """`fn(omega, x, z)` on every pair of rows."""

    X: jax.Array
    Z: jax.Array
    fn: Callable[..., jax.Array] = static()

    @property
    def is_cheap(self) -> bool:
        return False

    def _entry(self, omega: jax.Array, x: jax.Array, z: jax.Array) -> jax.Array:
        value = jnp.asarray(self.fn(omega, x, z))
        if value.size != 1:
            raise ValueError(
                "fn(omega, x, t) must give one number for two rows x and t, but gave shape "
                f"{value.shape}. Sum over the columns; omega has shape {omega.shape}."
            )
        return value.reshape(()).astype(x.dtype)

    def __call__(self, omega: jax.Array) -> jax.Array:
        row = jax.vmap(self._entry, (None, None, 0))
        return _by_rows(lambda x: row(omega, x, self.Z), self.X, self.Z.size)

    def diagonal(self, omega: jax.Array) -> jax.Array:
        return jax.vmap(self._entry, (None, 0, 0))(omega, self.X, self.X)


def _by_rows(row: Callable[[jax.Array], jax.Array], X: jax.Array, entries: int) -> jax.Array:
    """`row` on each row of X, a few at a time, given that one takes `entries` of memory."""
    if len(X) * entries <= CHUNK_ENTRIES:
        return jax.vmap(row)(X)
    batch = max(CHUNK_ENTRIES // entries, 1)
    return lax.map(jax.checkpoint(row, prevent_cse=False), X, batch_size=batch)
