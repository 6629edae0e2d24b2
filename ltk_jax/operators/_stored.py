"""Kernels that are held whole, as a stack in memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import listed
from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import DenseGram, Gram

# Below this many entries, reading the whole stack is quicker than choosing among its kernels.
_SMALL_STACK = 2**19
_KERNELS_PER_TURN = 4
_FOLDS = 8


def _sparse_sum(
    weights: jax.Array, term: Callable[[jax.Array], jax.Array], per_turn: int, zeros: jax.Array
) -> jax.Array:
    """sum_j weights_j term(j), which reads only the terms that have a weight."""
    order, count = listed(weights != 0)

    def add(turn: jax.Array, total: jax.Array) -> jax.Array:
        for offset in range(per_turn):
            place = per_turn * turn + offset
            j = order[jnp.minimum(place, count - 1)]
            total += jnp.where(place < count, weights[j], 0) * term(j)
        return total

    return lax.fori_loop(0, -(-count // per_turn), add, zeros)


@pytree
class StoredKernels:
    """The `KernelOperator` of a stack in memory, (n, m, m), or of one matrix.

    Time goes into reading the stack, so a large one is read only where it is needed.
    """

    matrices: jax.Array

    @property
    def grams(self) -> jax.Array:
        return self.matrices.reshape(-1, *self.matrices.shape[-2:])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrices) if self.matrices.ndim == 3 else 1, self.matrices.shape[-1]

    @property
    def dtype(self) -> Any:
        return self.matrices.dtype

    @property
    def reads_singly(self) -> bool:
        """With several devices the stack may be sharded, and picking from it would gather it."""
        return self.matrices.size > _SMALL_STACK and jax.device_count() == 1

    def diagonals(self) -> jax.Array:
        return jnp.diagonal(self.grams, axis1=1, axis2=2)

    def combine(self, weights: jax.Array) -> Gram:
        n, m, _ = self.grams.shape
        if n == 1:
            return DenseGram(weights[0] * self.grams[0])
        if not self.reads_singly or n <= _KERNELS_PER_TURN:
            return DenseGram(product(weights, self.grams.reshape(n, -1)).reshape(m, m))
        zeros = jnp.zeros((m, m), self.dtype)
        return DenseGram(_sparse_sum(weights, lambda j: self.grams[j], _KERNELS_PER_TURN, zeros))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        n, m, _ = self.grams.shape

        def every() -> jax.Array:
            images = product(self.grams.reshape(n * m, m), coef).reshape(n, *coef.shape)
            return images if live is None else jnp.where(live[:, None, None], images, 0)

        if live is None or not self.reads_singly:
            return every()
        order, count = listed(live)

        def store(place: jax.Array, images: jax.Array) -> jax.Array:
            return images.at[order[place]].set(self._image(order[place], coef))

        def some() -> jax.Array:
            return lax.fori_loop(0, count, store, jnp.zeros((n, *coef.shape), coef.dtype))

        if coef.shape[1] > 1 or jax.default_backend() != "cpu":
            return lax.cond(3 * count > 2 * n, every, some)
        rows = jnp.where(jnp.any(coef != 0), jnp.mean(coef != 0), 1)  # A NaN must show somewhere.
        way = jnp.argmin(jnp.array([2 / 3, count / n, rows], jnp.float32))
        # Under vmap every branch runs, and this one then takes no turn unless it is wanted.
        sparse = coef * (way == 2)
        return lax.switch(way, [every, some, lambda: self._by_rows(sparse) * live[:, None, None]])

    def _by_rows(self, coef: jax.Array) -> jax.Array:
        """Every K_j c, from the rows where c is not zero: for a hinge, its support vectors."""
        zeros = jnp.zeros(self.shape, coef.dtype)
        return _sparse_sum(coef[:, 0], lambda i: self.grams[:, i], _FOLDS, zeros)[..., None]

    def _image(self, j: jax.Array, coef: jax.Array) -> jax.Array:
        """K_j c. A product would copy K_j first, so its bands of rows are summed where they lie."""
        (m, k), height = coef.shape, len(coef) // _FOLDS
        if k > 1 or height == 0:
            return product(coef.T, self.grams[j]).T

        def band(first: int, size: int) -> jax.Array:
            rows = lax.dynamic_slice(self.grams, (j, *jnp.array([first, 0], j.dtype)), (1, size, m))
            return coef[first : first + size] * rows[0]

        folded = sum((band(fold * height, height) for fold in range(1, _FOLDS)), band(0, height))
        rest = sum(band(row, 1) for row in range(_FOLDS * height, m))
        return (product(jnp.ones((1, height), coef.dtype), folded) + rest).T
