"""The equations of the rows, which every Newton step and every derivative eliminates first.

    (1 / h + K / (2 gamma)) da + B db = rows        h: the curvature of the summed loss
                    B'da - damping db = total       B: ones for an intercept, and any covariates

Vectors are whitened, so that the inner product of two is u'da, where da answers the other.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._duality.gram import Gram
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics import linalg


class Whitened(NamedTuple):
    """Whitened vectors (..., length, k), less their parts along the intercept, `shift`."""

    white: jax.Array
    shift: jax.Array

    def dot(self, rows: "Whitened", total: jax.Array) -> jax.Array:
        """For a batch V: V da, where da answers `rows` and `total`."""
        white, shift = (part.reshape(len(part), -1) for part in self)
        return white @ rows.white.ravel() + shift @ total.ravel()

    def less(self, batch: "Whitened", amounts: jax.Array) -> "Whitened":
        """For one vector: less a combination of a batch."""
        white = self.white - jnp.tensordot(amounts, batch.white, 1)
        return Whitened(white, self.shift - jnp.tensordot(amounts, batch.shift, 1))


class _WhiteIntercept:
    """The whitened column of ones, (length, k)."""

    def __init__(self, white: jax.Array) -> None:
        self.white, self.inverse_norm = white, divide(1, jnp.sum(white**2, axis=0))

    def split(self, white: jax.Array) -> Whitened:
        shift = jnp.sum(white * self.white, axis=-2) * self.inverse_norm
        return Whitened(white - shift[..., None, :] * self.white, shift)

    def meet(self, total: jax.Array) -> Whitened:
        """What to add to a right-hand side, so that da has this total."""
        shift = total * self.inverse_norm
        return Whitened(self.white * shift, -shift)


class _WhiteCovariates:
    """The same for a basis (q, length, k): it is `axes` times the inverse of `inverse`.

    Vectors gain q entries, for the rows that carry `damping`.
    """

    def __init__(self, white: jax.Array, n_outputs: int, damping: Any) -> None:
        columns, identity = white.T, jnp.eye(len(white), dtype=white.dtype)
        # Where the loss is flat a direction has no length, and these further rows hold it still.
        least = jnp.sqrt(
            jnp.finfo(white.dtype).eps ** 2 * jnp.sum(columns**2, axis=(1, 2)) + damping
        )
        padding = jnp.where(least > 0, least, 1)[:, None, None] * identity
        axes, upper = linalg.qr(jnp.concatenate([columns, padding], axis=1))
        identities = jnp.broadcast_to(identity, upper.shape)
        parts = axes, linalg.solve_triangular(upper, identities, lower=False)
        self.axes, self.inverse = (jnp.broadcast_to(x, (n_outputs, *x.shape[1:])) for x in parts)

    def _along(self, lengths: jax.Array) -> Whitened:
        white = jnp.einsum("klq,...qk->...lk", self.axes, lengths)
        return Whitened(white, jnp.einsum("kpq,...qk->...pk", self.inverse, lengths))

    def split(self, white: jax.Array) -> Whitened:
        white = jnp.pad(white, [(0, 0)] * (white.ndim - 2) + [(0, self.axes.shape[2]), (0, 0)])
        along, shift = self._along(jnp.einsum("klq,...lk->...qk", self.axes, white))
        return Whitened(white - along, shift)

    def meet(self, total: jax.Array) -> Whitened:
        white, shift = self._along(jnp.einsum("kpq,pk->qk", self.inverse, total))
        return Whitened(white, -shift)


class RowSystem:
    """The equations, factored. h is (m, k), or (m, 1) if the outputs can share a factor.

    The `decomposition` of an earlier factor of the same equations spares factoring them.
    """

    def __init__(
        self,
        gram: Gram,
        h: jax.Array,
        gamma: jax.Array,
        risk: Risk,
        jitter: jax.Array,
        damping: Any = 0,
        decomposition: jax.Array | None = None,
    ) -> None:
        self.factor, self.scale = gram.whitener(h / (2 * gamma), jitter), jnp.sqrt(2 * gamma)
        if decomposition is not None:
            self.factor = dataclasses.replace(self.factor, decomposition=decomposition)  # type: ignore[type-var]
        self.unpenalised: _WhiteIntercept | _WhiteCovariates | None = None
        self.length = None
        if risk.basis is not None:
            white = self.factor.whiten(risk.basis.T[:, :, None] * jnp.ones_like(h))
            self.unpenalised = _WhiteCovariates(self.scale * white, risk.y.shape[1], damping)
            self.length = white.shape[1]
        elif risk.fit_intercept:
            white = self.factor.whiten(jnp.ones_like(h)[None])[0]
            self.unpenalised = _WhiteIntercept(self.scale * white)

    def whiten(self, vectors: jax.Array) -> Whitened:
        """One vector (m, k), or a batch of them."""
        white = self.scale * self.factor.whiten(vectors.reshape(-1, *vectors.shape[-2:]))
        white = white.reshape(*vectors.shape[:-2], *white.shape[1:])
        if self.unpenalised is None:
            return Whitened(white, jnp.zeros_like(white[..., 0, :]))
        return self.unpenalised.split(white)

    def solve(self, rows: Whitened, total: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """da and db. No `total` is one of zero."""
        if self.unpenalised is not None and total is not None:
            rows = jax.tree.map(jnp.add, rows, self.unpenalised.meet(total))
        return self.scale * self.factor.unwhiten(rows.white[None, : self.length])[0], rows.shift
