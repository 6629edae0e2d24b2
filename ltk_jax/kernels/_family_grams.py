"""A family tied to two sets of rows, ready to give its Gram matrix at any parameters."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree, static, with_leaves
from ltk_jax.kernels._custom import by_rows, on_pairs
from ltk_jax.kernels._kernel import Kernel
from ltk_jax.kernels._measures import RowPairs, squared_distances_by_product

# Up to this many distance matrices are summed inside the exponential's own loop.
_FUSED_BLOCKS = 4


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
            slope = -product(block * gram, coef)
            if len(omega) == 1:  # XLA is slow over the inner product of two long vectors.
                return slope, jnp.vdot(coef, product(block * block * gram, coef))[None]
            return slope, product(flat, (block * terms).ravel())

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
    is_cheap = False

    def __call__(self, omega: jax.Array) -> jax.Array:
        X, Z, rates = self.X, self.X if self.Z is None else self.Z, omega[self.blocks]
        if self.power == 1:
            return jnp.exp(-by_rows(lambda x: ((x - Z) * jnp.sign(x - Z)) @ rates, X, Z.size))
        # About the mean, the expanded square cancels only as much as the kernel is narrow.
        squares = squared_distances_by_product(X, Z, rates, noise=0)
        if self.Z is None:
            squares = jnp.where(jnp.eye(len(X), dtype=bool), 0, squares)
        return jnp.exp(-squares)

    def diagonal(self, omega: jax.Array) -> jax.Array:
        return jnp.ones(len(self.X), omega.dtype)


@pytree
class PointwiseGrams:
    """`fn(omega, x, z)` on every pair of rows."""

    X: jax.Array
    Z: jax.Array
    fn: Callable[..., jax.Array] = static()
    is_cheap = False

    def __call__(self, omega: jax.Array) -> jax.Array:
        return on_pairs(functools.partial(self.fn, omega), self.X, self.Z)

    def diagonal(self, omega: jax.Array) -> jax.Array:
        return on_pairs(functools.partial(self.fn, omega), self.X, None)


@pytree
class ExpressionGrams:
    """`kernel`, with the entries of omega in place of its numbers that have one of the `names`."""

    X: jax.Array
    Z: jax.Array
    kernel: Kernel
    names: tuple[str, ...] = static()
    is_cheap = False

    def __call__(self, omega: jax.Array) -> jax.Array:
        return kernel_at(self.kernel, self.names, omega)._gram(RowPairs(self.X, self.Z))

    def diagonal(self, omega: jax.Array) -> jax.Array:
        return kernel_at(self.kernel, self.names, omega)._gram(RowPairs(self.X, None))


def kernel_at(kernel: Kernel, names: tuple[str, ...], omega: Any) -> Kernel:
    """omega lists the numbers by name, and those of one name as `_numbers` does."""
    numbers, found, start = kernel._numbers(), {}, 0
    for name in names:
        for place, number in enumerate(numbers):
            if number.name == name:
                found[place] = omega[start : start + number.value.size].reshape(number.value.shape)
                start += number.value.size
    return with_leaves(kernel, found)
