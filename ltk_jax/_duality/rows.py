"""The equations of the rows, which every Newton step and every derivative eliminates first.

    (1 / h + K / (2 gamma)) da + db = rows          h: the curvature of the summed loss
                               1'da = total         only with an intercept

Vectors are whitened, so that the inner product of two is u'da, where da answers the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._duality.gram import Gram


class Whitened(NamedTuple):
    """Whitened vectors (..., length, k), less their parts along the intercept, `shift` (..., k)."""

    white: jax.Array
    shift: jax.Array

    def dot(self, rows: "Whitened", total: jax.Array) -> jax.Array:
        """For a batch V: V da, where da answers `rows` and `total`."""
        return self.white.reshape(len(self.white), -1) @ rows.white.ravel() + self.shift @ total

    def less(self, batch: "Whitened", amounts: jax.Array) -> "Whitened":
        """For one vector: less a combination of a batch."""
        white = self.white - jnp.tensordot(amounts, batch.white, 1)
        return Whitened(white, self.shift - amounts @ batch.shift)


class RowSystem:
    """The equations, factored. h is (m, k), or (m, 1) if the outputs can share a factor."""

    def __init__(
        self, gram: Gram, h: jax.Array, gamma: jax.Array, fit_intercept: bool, jitter: jax.Array
    ) -> None:
        self.factor, self.scale = gram.whitener(h / (2 * gamma), jitter), jnp.sqrt(2 * gamma)
        self.ones = None
        if fit_intercept:
            self.ones = self.scale * self.factor.whiten(jnp.ones_like(h)[None])[0]
            self.inverse_norm = divide(1, jnp.sum(self.ones**2, axis=0))

    def whiten(self, vectors: jax.Array) -> Whitened:
        """One vector (m, k), or a batch of them."""
        white = self.scale * self.factor.whiten(vectors.reshape(-1, *vectors.shape[-2:]))
        white = white.reshape(*vectors.shape[:-2], *white.shape[1:])
        if self.ones is None:
            return Whitened(white, jnp.zeros_like(white[..., 0, :]))
        shift = jnp.sum(white * self.ones, axis=-2) * self.inverse_norm
        return Whitened(white - shift[..., None, :] * self.ones, shift)

    def solve(self, rows: Whitened, total: jax.Array | int = 0) -> tuple[jax.Array, jax.Array]:
        """da and db."""
        white, shift = rows
        if self.ones is not None:
            white += self.ones * total * self.inverse_norm
            shift -= total * self.inverse_norm
        return self.scale * self.factor.unwhiten(white[None])[0], shift
