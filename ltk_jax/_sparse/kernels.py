"""The sparse problem as kernel learning, with a kernel x_j x_j' for each column.

That gives it the interior-point method, which takes every set and loss at any gamma, and the rule
for derivatives, which serves the answers of every method.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import root
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import Gram, MixedGram, Whitener
from ltk_jax._mkl.problem import Bound, MKLProblem, Model, Primal
from ltk_jax._mkl.weight_system import WeightSystem
from ltk_jax._numerics.compensated import compensated_product, remaining_error
from ltk_jax._sparse.parts import Parts
from ltk_jax.constraints import Constraint
from ltk_jax.operators._columns import ColumnKernels, FactoredGram


def rounded_up(forms: jax.Array, column_squares: jax.Array, c: jax.Array) -> jax.Array:
    """The squared norms of X'c, with an allowance for the rounding in that product."""
    rounding = 2 * jnp.finfo(c.dtype).eps * root(column_squares * jnp.sum(c**2))
    return (root(forms) + rounding) ** 2


@pytree
class GramPerOutput:
    """The `Gram` in which each output has its own R R'. `roots` is (k, m, d)."""

    roots: jax.Array

    def apply(self, coef: jax.Array) -> jax.Array:
        return jnp.einsum("kmd,kd->mk", self.roots, jnp.einsum("kmd,mk->kd", self.roots, coef))

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        each: Any = jax.vmap(lambda root, h: FactoredGram(root).whitener(h[:, None], jitter))(
            self.roots, jnp.broadcast_to(h.T, self.roots.shape[:2])
        )
        decomposition = each.decomposition.reshape(-1, *each.decomposition.shape[-2:])
        return dataclasses.replace(each, scale=each.scale[..., 0].T, decomposition=decomposition)


@pytree
class MaskedColumnKernels(ColumnKernels):
    """Each output has only the columns in its part of `mask`, (d, k)."""

    mask: jax.Array

    def combine(self, weights: jax.Array) -> Gram:
        return GramPerOutput(self.X * (jnp.sqrt(weights) * self.mask.T)[:, None])

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return jnp.where(self.mask[:, None], super().apply(coef, live), 0)


@pytree
class ColumnProblem(MKLProblem):
    """A score is a sum of squares here, so it rounds far less than a stored kernel's would.

    That matters where gamma is tiny and the rows cannot be interpolated, for c is then huge.
    """

    constraint: Constraint

    @property
    def members(self) -> ColumnKernels:
        """The kernels before any that share a weight were pooled."""
        return getattr(self.kernels, "members", self.kernels)  # type: ignore[arg-type]

    def column_weights(self, weights: jax.Array) -> jax.Array:
        """Each column's weight in K, (d, 1). Its coefficient is that times x_j'c."""
        return self.constraint._spread(weights, self.members.shape[0])[:, None]

    def rounded_up(self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array) -> jax.Array:
        squares = jnp.sum(diagonals, axis=1, where=self.risk.weight[:, 0] > 0)
        return self.gamma * rounded_up(jnp.abs(scores) / self.gamma, squares, coef)


@pytree
class ElasticNetProblem(ColumnProblem):
    """With `ridge` ||beta||^2, which damps a column's weight L to L / (1 + L ridge / gamma)."""

    parts: Parts
    ridge: jax.Array

    def _damping(self, weights: jax.Array) -> jax.Array:
        loads = self.parts.loads(ColumnProblem.column_weights(self, weights))
        return 1 / (1 + loads * (self.ridge / self.gamma))

    def loadings(self, coef: jax.Array) -> jax.Array:
        """X'c, (d, k)."""
        return self._masked((coef.T @ self.members.X).T)

    def _masked(self, products: jax.Array) -> jax.Array:
        return jnp.where(getattr(self.members, "mask", True), products, 0)

    def _column_scores(self, coef: jax.Array) -> jax.Array:
        return self.gamma * jnp.sum(self.loadings(coef) ** 2, axis=1, keepdims=True)

    def column_weights(self, weights: jax.Array) -> jax.Array:
        return ColumnProblem.column_weights(self, weights) * self._damping(weights)

    def combine(self, weights: jax.Array) -> Gram:
        return self.members.combine(self.column_weights(weights)[:, 0])

    def penalty(self, weights: jax.Array, coef: jax.Array) -> jax.Array:
        return jnp.vdot(self.column_weights(weights), self._column_scores(coef))

    def images(self, model: Model, live: jax.Array) -> jax.Array:
        damping = self._damping(model.weights)
        images = self.members.apply(model.coef, self.constraint._spread(live, len(damping)))
        return self.constraint._pool(damping[..., None] ** 2 * images)

    def remainder(self, model: Model) -> jax.Array:
        rest = self.column_weights(model.weights) * (1 - self._damping(model.weights))
        return jnp.vdot(rest, self._column_scores(model.coef))

    def anchored(self, bound: Bound, weights: jax.Array) -> Bound:
        return bound._replace(weights=weights)

    def diagonal(self, weights: jax.Array, diagonals: jax.Array) -> jax.Array:
        return self.column_weights(weights)[:, 0] @ self.members.diagonals()

    def weight_system(
        self, model: Model, white: jax.Array, free: jax.Array, jitter: jax.Array
    ) -> WeightSystem:
        weight_set, parts, n = self.weight_set, self.parts, self.weight_set.n
        bends = self._damping(model.weights) ** 3 * self._column_scores(model.coef)
        bends = (2 * self.ridge / self.gamma * bends / parts.factors**2)[:, 0]
        if parts.source is None:
            return WeightSystem(weight_set, white, free, jitter, self.constraint._pool(bends))
        # A column ties the weights of all its groups together, as a further row would.
        owners = self.constraint._spread(jnp.arange(n), len(bends))
        ties = (
            jnp.zeros((n, parts.n_columns), bends.dtype).at[owners, parts.source].set(root(bends))
        )
        return WeightSystem(weight_set, jnp.hstack([white.reshape(n, -1), ties]), free, jitter)


@pytree
class CompensatedColumnProblem(ElasticNetProblem):
    """For a float32 fit that has stalled, because c is large and X'c cancels.

    That product is compensated. Even so, rounding c moves the predictions across kinks, and so
    beta takes the last step in c before it is added.
    """

    def loadings(self, coef: jax.Array) -> jax.Array:
        return self._masked(compensated_product(self.members.X.T, coef))

    def combine(self, weights: jax.Array) -> Gram:
        X, each = self.members.X, self.column_weights(weights)
        return MixedGram(
            lambda coef: compensated_product(X, each * self.loadings(coef)),
            super().combine(weights).whitener,
        )

    def images(self, model: Model, live: jax.Array) -> jax.Array:
        loadings = self._damping(model.weights) ** 2 * self.loadings(model.coef)
        images = self.constraint._pool(self.members.X.T[:, :, None] * loadings[:, None])
        return jnp.where(live[:, None, None], images, 0)

    def scores(self, coef: jax.Array, images: jax.Array) -> jax.Array:
        products = compensated_product(images.reshape(len(images), -1), coef.reshape(-1, 1))
        return self.gamma * products[:, 0]

    def rounded_up(self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array) -> jax.Array:
        """The entries of X and of the images were each rounded once, independently."""
        rest = remaining_error(coef) * (super().rounded_up(coef, scores, diagonals) - scores)
        lengths, terms = root(jnp.abs(scores) / self.gamma), diagonals @ jnp.sum(coef**2, axis=1)
        rounding = jnp.finfo(coef.dtype).eps * (root(terms) + 2 * lengths)
        return self.gamma * (lengths + rounding) ** 2 + rest

    def image_rounding(self, model: Model, fitted: jax.Array, diagonals: jax.Array) -> jax.Array:
        beta = self.column_weights(model.weights) * self.loadings(model.coef)
        return 2 * jnp.finfo(beta.dtype).eps * jnp.abs(self.members.X) @ jnp.abs(beta)

    def refined(self, weights: jax.Array, dual: jax.Array, step: jax.Array) -> Primal | None:
        if not self.risk.has_kinks:
            return None
        loadings = self.loadings(dual / (2 * self.gamma))
        loadings += super().loadings(step / (2 * self.gamma))
        beta = self.column_weights(weights) * loadings
        fitted = compensated_product(X := self.members.X, beta)
        # What is left is the rounding of X's own entries, and of the sum.
        error = jnp.finfo(X.dtype).eps / 2 * (root(X**2 @ beta**2) + jnp.abs(fitted))
        return Primal(beta, fitted, self.gamma * jnp.vdot(beta, loadings), error)
