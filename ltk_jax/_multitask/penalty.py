"""The penalties: Omega(V) = min over D of <V, D^-1 V>, for sets of D given by their eigenvalues.

V is W itself, or for a mixture the parts that W is the sum of. Throughout, V = D U.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._multitask.ridge import Solver, factor_apart, factor_shared
from ltk_jax._multitask.rows import TaskRows
from ltk_jax._multitask.spectra import Spectrum
from ltk_jax._numerics import linalg

# Above this size OpenBLAS shares each reflection among threads, which stalls on a busy machine.
_BLOCK_ENTRIES = 8000


@pytree
class Eigenbasis:
    """D's eigenvectors (d, k), or None if D is diagonal; its eigenvalues; and those of U'U.

    Directions outside the basis have the lowest eigenvalue allowed, and a score of zero.
    """

    basis: jax.Array | None
    values: jax.Array
    scores: jax.Array

    def inward(self, matrix: jax.Array) -> jax.Array:
        return matrix if self.basis is None else matrix @ self.basis

    def outward(self, matrix: jax.Array) -> jax.Array:
        return matrix if self.basis is None else matrix @ self.basis.T

    def completed(self, lower: jax.Array | float) -> "Eigenbasis":
        """The same, with a square basis."""
        if self.basis is None or self.basis.shape[0] == self.basis.shape[1]:
            return self
        d, k = self.basis.shape
        others = linalg.qr(self.basis, mode="complete")[0][:, k:]
        return Eigenbasis(
            jnp.hstack([self.basis, others]),
            jnp.pad(self.values, (0, d - k), constant_values=lower),
            jnp.pad(self.scores, (0, d - k)),
        )


def singular_axes(matrix: jax.Array) -> jax.Array:
    """The right singular vectors as columns, from the largest singular value down."""
    d = matrix.shape[1]
    height = max(4 * d, _BLOCK_ENTRIES // d)
    while len(matrix) > height:  # the R factors of blocks of rows have the same axes
        blocks = jnp.pad(matrix, ((0, -len(matrix) % height), (0, 0))).reshape(-1, height, d)
        matrix = linalg.qr(blocks, mode="r").reshape(-1, d)
    return linalg.svd(matrix, full_matrices=False)[2].T


@pytree
class TaskPenalty:
    """A D that acts on the columns of W. Subclasses override what differs."""

    spectrum: Spectrum
    diagonal: ClassVar[bool] = False

    def lift(self, V: jax.Array) -> jax.Array:
        """W, (T, d)."""
        return V

    def lower(self, matrix: jax.Array) -> jax.Array:
        """The transpose of `lift`."""
        return matrix

    def parts(self, coef: jax.Array, weights: Any) -> jax.Array:
        """The V of least penalty that lifts to `coef`, given a mixture's `weights`."""
        return coef

    def stretch(self) -> jax.Array | float:
        """The most that `lift` multiplies a squared norm by, for one eigenvalue's entries."""
        return 1.0

    def spread(self, values: jax.Array) -> jax.Array:
        """One number per eigenvalue, laid out against V in the eigenbasis."""
        return values

    def pool(self, matrix: jax.Array) -> jax.Array:
        """The transpose of `spread`."""
        return jnp.sum(matrix, axis=0)

    def split(self, matrix: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """The part that D acts on, and the rest, on which `fixed` acts."""
        return matrix, 0.0

    def fixed(self) -> jax.Array | float:
        return 0.0

    def unrooted(self, values: jax.Array, matrix: jax.Array) -> jax.Array | float:
        """Zero, with the kernel's derivatives that `lift` does not carry, applied to (T, d)."""
        return 0.0

    def factor(self, rows: TaskRows, kernel: jax.Array, shift: jax.Array) -> tuple[Solver, Any]:
        """(X'X + (D + shift)^-1)^-1, and each entry's leverage. `kernel` holds D + shift."""
        own = jnp.sqrt(kernel)
        blocks = factor_apart(rows, own)
        return lambda force: own * blocks.solve(own * force), blocks.leverage

    def prox(
        self,
        point: jax.Array,
        shift: jax.Array,
        find_axes: Callable[[jax.Array], jax.Array] = singular_axes,
    ) -> tuple[jax.Array, jax.Array, Eigenbasis]:
        """The V that minimises Omega(V) + ||V - point||^2 / shift, with its U and its D."""
        moving, rest = self.split(point)
        basis = None if self.diagonal else find_axes(moving)
        coordinates = moving if basis is None else moving @ basis
        norms = jnp.sqrt(self.pool(coordinates**2))
        ratios = divide(norms, jnp.max(norms))
        ratios = jnp.where(ratios > 8 * jnp.finfo(point.dtype).eps, ratios, 0)
        values = self.spectrum.best(ratios, shift)
        eigen = Eigenbasis(basis, values, (norms / (values + shift)) ** 2)
        coordinates /= self.spread(values + shift)
        rest /= self.fixed() + shift
        V = eigen.outward(coordinates * self.spread(values)) + self.fixed() * rest
        # Dividing by a small eigenvalue magnified what rounding had left of the rest.
        return V, self.split(eigen.outward(coordinates))[0] + rest, eigen

    def at_zero(self, V: jax.Array) -> Eigenbasis:
        """What `prox` gives where V is zero, with no decomposition."""
        basis = None if self.diagonal else jnp.eye(V.shape[1], min(V.shape), dtype=V.dtype)
        scores = self.pool(V if basis is None else V @ basis)
        return Eigenbasis(basis, scores + self.spectrum.lower, scores)

    def fixed_score(self, U: jax.Array) -> jax.Array | float:
        """What the part that `fixed` acts on adds to <U, D U>."""
        return 0.0

    def value(self, U: jax.Array, eigen: Eigenbasis) -> jax.Array:
        """Omega(V), from what `prox` returned."""
        return eigen.values @ eigen.scores + self.fixed_score(U)

    def support(self, U: jax.Array) -> jax.Array:
        """The largest <U, D U> over the set."""
        moving, _ = self.split(U)
        if self.diagonal:
            scores = self.pool(moving**2)
        else:
            tall = moving if U.shape[0] >= U.shape[1] else moving.T
            scores = jnp.maximum(linalg.eigvalsh(tall.T @ tall, symmetrize_input=False), 0)
        return self.spectrum.support(scores) + self.fixed_score(U)

    def largest(self, dtype: jnp.dtype) -> jax.Array:
        """The largest eigenvalue that D can have."""
        return self.spectrum.support(jnp.ones(1, dtype))


@pytree
class ColumnPenalty(TaskPenalty):
    """A diagonal D. It is the only penalty that changes when the columns are rotated."""

    diagonal: ClassVar[bool] = True


@pytree
class RidgePenalty(TaskPenalty):
    """D is the identity, times its one eigenvalue."""

    diagonal: ClassVar[bool] = True

    def pool(self, matrix: jax.Array) -> jax.Array:
        return jnp.sum(matrix)[None]


@pytree
class ClusterPenalty(TaskPenalty):
    """D acts on W less its mean over tasks, and the number `mean`, no smaller than D, on the rest.

    A matrix over tasks with bounded eigenvalues gives the same penalty as one over columns, since
    either way it depends only on singular values. So nothing of size T x T is needed.
    """

    mean: jax.Array
    n_clusters: int = static()

    def split(self, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        average = jnp.mean(matrix, axis=0)
        return matrix - average, average

    def fixed(self) -> jax.Array:
        return self.mean

    def fixed_score(self, U: jax.Array) -> jax.Array:
        return self.mean * len(U) * jnp.sum(self.split(U)[1] ** 2)

    def factor(self, rows: TaskRows, kernel: jax.Array, shift: jax.Array) -> tuple[Solver, Any]:
        own = jnp.sqrt(kernel)
        shared = jnp.sqrt(jnp.maximum(self.mean + shift - kernel, 0) / rows.layout.n_tasks)
        blocks = factor_apart(rows, own)
        ridge = factor_shared(rows, blocks, own, shared)

        def solve(force: jax.Array) -> jax.Array:
            parts = ridge(jnp.vstack([shared * jnp.sum(force, axis=0), own * force]))
            return shared * parts[0] + own * parts[1:]

        return solve, blocks.leverage
