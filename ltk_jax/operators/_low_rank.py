"""Kernels that are held as features, at a cost that is linear in the rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, listed
from ltk_jax._base.compiling import compiled, product
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import DenseGram, Gram, Whitener
from ltk_jax._numerics import linalg
from ltk_jax._ridge.forms import shifted

MOMENT_BLOCK = 512  # features that are multiplied at once


@pytree
class LowRankKernels:
    """The kernels K_j = F_j'F_j, to pass as `grams` to `fit_mkl` or `fit_structured_mkl`.

    With R = n r features in all, a fit holds an R by R matrix, or one for each output unless the
    loss is the square. If R is above m it holds an m by m one instead, which is then smaller.

    Attributes:
        features: Each F_j, with a column for each row of the data: (n, r, m). Pad with zeros to
            give kernels different ranks.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> features = np.random.default_rng(0).normal(size=(3, 2, 40))
    >>> kernels = ltk.operators.LowRankKernels(features)
    >>> result = ltk.fit_mkl(kernels, 2 * features[1, 0] - features[1, 1], gamma=1e-3)
    >>> (kernels.linear_coef(result).round(2) + 0).tolist()
    [[0.0, 0.0], [2.0, -1.0], [0.0, 0.0]]
    """

    features: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        """(n, m)."""
        return self.features.shape[0], self.features.shape[2]

    @property
    def dtype(self) -> Any:
        """The dtype that a fit computes in."""
        return self.features.dtype

    @property
    def _has_few_features(self) -> bool:
        n, rank, m = self.features.shape
        return n * rank < m

    def linear_coef(self, result: Any) -> jax.Array:
        """beta_j = lambda_j F_j c from an `MKLResult`, (n, r) or (n, r, k): f_j = beta_j F_j."""
        result._check_fitted_on(self, "this operator")
        if result._linear_coef is not None:
            return result._linear_coef
        return _linear_coef(self.features, result._kernel_weights, result.coef)

    def diagonals(self) -> jax.Array:
        """Every kernel's diagonal, (n, m)."""
        return lax.map(lambda features: jnp.sum(features**2, axis=0), self.features)

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """Every K_j c, (n, m, k), for c of shape (m, k); zero outside the mask `live`."""
        loadings = product(lax.collapse(self.features, 0, 2), coef)
        loadings = loadings.reshape(self.shape[0], -1, len(coef.T))
        if live is not None:
            loadings = jnp.where(live[:, None, None], loadings, 0)
        return product(loadings.mT, self.features).mT

    def combine(self, weights: jax.Array) -> Gram:
        """sum_j weights_j K_j, in the form that the solver uses."""
        flat, each = lax.collapse(self.features, 0, 2), jnp.repeat(weights, self.features.shape[1])
        if self._has_few_features:
            return _FeatureGram(flat, each)
        return DenseGram((flat.T * each) @ flat)

    def _for_row_weights(self, row_weights: jax.Array) -> "LowRankKernels":
        """For a fit whose curvature is always a multiple of `row_weights`, (m,)."""
        flat, row_weights = lax.stop_gradient((lax.collapse(self.features, 0, 2), row_weights))
        if not self._has_few_features:
            return self
        shares = divide(row_weights, row_weights.sum())
        return _WithMoments(self.features, _moments(flat, shares, jnp.ones(len(flat), bool)))


@pytree
class _WithMoments(LowRankKernels):
    """`moments` is F diag(h) F' for the h that sums to 1: no iteration need form it again."""

    moments: jax.Array

    def combine(self, weights: jax.Array) -> Gram:
        return dataclasses.replace(super().combine(weights), moments=self.moments)  # type: ignore[type-var]


@compiled()
def _linear_coef(features: jax.Array, weights: jax.Array, coef: jax.Array) -> jax.Array:
    loadings = (lax.collapse(features, 0, 2) @ coef).reshape(*features.shape[:2], *coef.shape[1:])
    return jnp.einsum("j,j...->j...", weights, loadings)


def _moments(features: jax.Array, h: jax.Array, live: jax.Array) -> jax.Array:
    """The lower triangle of F diag(h) F', among the blocks of features with any that is `live`."""
    total, size = len(features), min(MOMENT_BLOCK, len(features))
    starts = np.minimum(np.arange(0, total, size), total - size)
    rows, columns = np.tril_indices(len(starts))
    wanted = jnp.any(live[starts[:, None] + np.arange(size)], axis=1)
    order, count = listed(wanted[rows] & wanted[columns])
    corners = jnp.asarray(np.stack([starts[rows], starts[columns]], axis=1))

    def fill(turn: jax.Array, moments: jax.Array) -> jax.Array:
        corner = tuple(corners[order[turn]])
        left, right = (lax.dynamic_slice_in_dim(features, start, size) for start in corner)
        return lax.dynamic_update_slice(moments, (left * h) @ right.T, corner)

    return lax.fori_loop(0, count, fill, jnp.zeros((total, total), features.dtype))


@pytree
class _FeatureGram:
    """The `Gram` F' diag(weights) F, for all the features together: F is (R, m)."""

    features: jax.Array
    weights: jax.Array
    moments: jax.Array | None = None
    kept: Any = True

    def on_rows(self, kept: jax.Array) -> "_FeatureGram":
        return dataclasses.replace(self, kept=kept)

    def apply(self, coef: jax.Array) -> jax.Array:
        loadings = product(self.features, coef).T * self.weights
        return jnp.where(self.kept, product(loadings, self.features).T, 0)

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        roots = jnp.sqrt(self.weights)

        def factor(h: jax.Array) -> jax.Array:
            if self.moments is None:
                moments = _moments(self.features, h, roots > 0)
            else:
                moments = jnp.sum(h) * self.moments
            return linalg.cholesky(shifted(moments, roots, jitter)).T

        return _FeatureWhitener(self.features, roots, jnp.sqrt(h), lax.map(factor, h.T))


@pytree
class _FeatureWhitener:
    """It maps v to the residual of [scale v; 0] after least squares on [scale F' roots; I].

    `decomposition` holds the transposed Cholesky factors of the normal equations. Whitening and
    then unwhitening projects twice, which removes most of the error that normal equations bring.
    """

    features: jax.Array
    roots: jax.Array
    scale: jax.Array
    decomposition: jax.Array

    def _residual(self, top: jax.Array, bottom: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """For the two parts of a batch, (k, q, m) and (k, q, R)."""
        scale = self.scale.T[:, None, :]
        pulls = product((scale * top).reshape(-1, top.shape[2]), self.features.T) * self.roots
        pulls = pulls.reshape(*top.shape[:2], -1) + bottom
        sides = pulls.reshape(len(self.decomposition), -1, len(self.roots)).mT
        fitted = linalg.cho_solve(self.decomposition.mT, sides).mT.reshape(pulls.shape)
        values = product((fitted * self.roots).reshape(-1, len(self.roots)), self.features)
        return top - jnp.where(scale > 0, scale * values.reshape(top.shape), 0), bottom - fitted

    def whiten(self, vectors: jax.Array) -> jax.Array:
        parts = self._residual((self.scale * vectors).transpose(2, 0, 1), 0)
        return jnp.concatenate(parts, axis=2).transpose(1, 2, 0)

    def unwhiten(self, vectors: jax.Array) -> jax.Array:
        top, bottom = jnp.split(vectors.transpose(2, 0, 1), [len(self.scale)], axis=2)
        return self.scale * self._residual(top, bottom)[0].transpose(1, 2, 0)
