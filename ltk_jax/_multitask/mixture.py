"""Mixtures of task kernels A_j = R_j R_j': W = sum_j R_j V_j, and Omega = (sum_j ||V_j||)^2.

The parts V_j are stacked in one matrix, and D holds the weight of each.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._multitask.penalty import TaskPenalty
from ltk_jax._multitask.ridge import Solver, factor_apart, factor_coupled, factor_shared
from ltk_jax._multitask.rows import TaskRows
from ltk_jax._multitask.spectra import SimplexSpectrum
from ltk_jax._numerics import linalg
from ltk_jax.tasks._sets import spectra


def common_part(coef: jax.Array, weights: jax.Array, scale: jax.Array) -> jax.Array:
    """The w_0 of least penalty for W under weights_0 * ones + weights_1 * scale * identity."""
    return divide(weights[0], weights[0] * len(coef) + weights[1] * scale) * jnp.sum(coef, axis=0)


@pytree
class PairPenalty(TaskPenalty):
    """All ones, and `scale` times the identity. V is (1 + T, d), with the common vector first."""

    scale: jax.Array
    n_tasks: int = static()
    diagonal: ClassVar[bool] = True

    def lift(self, V: jax.Array) -> jax.Array:
        return V[0] + jnp.sqrt(self.scale) * V[1:]

    def lower(self, matrix: jax.Array) -> jax.Array:
        return jnp.vstack([jnp.sum(matrix, axis=0), jnp.sqrt(self.scale) * matrix])

    def parts(self, coef: jax.Array, weights: jax.Array) -> jax.Array:
        common = common_part(coef, weights, self.scale)
        own = jnp.where(weights[1] > 0, coef - common, 0)
        return jnp.vstack([common, own / jnp.sqrt(self.scale)])

    def stretch(self) -> jax.Array:
        return jnp.maximum(self.n_tasks, self.scale)

    def spread(self, values: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(1 + self.n_tasks) == 0, values[0], values[1])[:, None]

    def pool(self, matrix: jax.Array) -> jax.Array:
        return jnp.stack([jnp.sum(matrix[0]), jnp.sum(matrix[1:])])

    def factor(self, rows: TaskRows, kernel: jax.Array, shift: jax.Array) -> tuple[Solver, float]:
        scale, columns = jnp.sqrt(kernel), jnp.ones_like(rows.X[0, 0])
        shared, own = scale[0] * columns, scale[1] * jnp.sqrt(self.scale) * columns
        ridge = factor_shared(rows, factor_apart(rows, own), own, shared)
        return lambda force: self.spread(scale) * ridge(self.spread(scale) * force), 1.0


@pytree
class StackPenalty(TaskPenalty):
    """Any stack (n, T, T). `roots` is [R_1, ..., R_n], (T, n T), and V is (n T, d).

    A root has no derivative where its kernel is singular, so the roots are held constant. `drift`
    is a stack of zeros that carries the kernels' derivatives instead.
    """

    roots: jax.Array
    drift: jax.Array
    diagonal: ClassVar[bool] = True

    @classmethod
    def of(cls, kernels: jax.Array) -> "StackPenalty":
        values, vectors, _ = spectra(kernels)
        noise = 4 * jnp.finfo(kernels.dtype).eps * values[:, -1:]
        roots = vectors * jnp.sqrt(jnp.where(values > noise, values, 0))[:, None]
        drift = kernels - lax.stop_gradient(kernels)
        return cls(SimplexSpectrum.of(kernels.dtype), jnp.hstack(roots), (drift + drift.mT) / 2)

    def lift(self, V: jax.Array) -> jax.Array:
        return self.roots @ V

    def lower(self, matrix: jax.Array) -> jax.Array:
        return self.roots.T @ matrix

    def parts(self, coef: jax.Array, weights: jax.Array) -> jax.Array:
        scale = self.spread(jnp.sqrt(weights))
        return scale * linalg.lstsq(self.roots * scale.T, coef)

    def stretch(self) -> jax.Array:
        return jnp.max(jnp.sum(self.roots**2, axis=0))

    def spread(self, values: jax.Array) -> jax.Array:
        return jnp.repeat(values, len(self.roots))[:, None]

    def pool(self, matrix: jax.Array) -> jax.Array:
        return jnp.sum(matrix.reshape(len(self.drift), -1), axis=1)

    def unrooted(self, values: jax.Array, matrix: jax.Array) -> jax.Array:
        return jnp.tensordot(values, self.drift, 1) @ matrix

    def factor(self, rows: TaskRows, kernel: jax.Array, shift: jax.Array) -> tuple[Solver, float]:
        scale = self.spread(jnp.sqrt(kernel))
        ridge = factor_coupled(rows, self.roots * scale.T)
        return lambda force: scale * ridge(scale * force), 1.0
