"""The linear system behind both a Newton step and a derivative.

In the dual variable a, the intercept b, the weights x, and the multipliers y and nu:

    (1 / h + K / (2 gamma)) da + V'dx + db = rows         V_j = K_j c
                                      1'da = total        only with an intercept
                B dx - V da - G'dy + q dnu = weights      B: a diagonal curvature
                        G dx + dy / springs = region
                           q'dx - give dnu = ball

`RowSystem` eliminates the first two, which leaves V da = known - U U'dx. `WeightSystem` solves
the rest, at a cost that is linear in the longer side of U.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.problem import Problem
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax._numerics import linalg
from ltk_jax.operators._protocol import Gram

# Up to this many variables, a region is quickest as a dense matrix.
_SMALL_REGION = 160


class Reduced(NamedTuple):
    """Vectors in whitened form, (..., length, k), less their parts along the intercept (..., k)."""

    white: jax.Array
    shift: jax.Array

    def pull(self, rows: "Reduced", total: jax.Array) -> jax.Array:
        """For reduced images: V da, where da answers `rows` and `total` with the weights still."""
        return self.white.reshape(len(self.white), -1) @ rows.white.ravel() + self.shift @ total

    def orthogonal_to(self, vector: "Reduced") -> "Reduced":
        """For reduced images: less their parts along one reduced vector."""
        along = divide(jnp.tensordot(self.white, vector.white, 2), jnp.sum(vector.white**2))
        return self._replace(white=self.white - along[:, None, None] * vector.white)

    def less(self, images: "Reduced", dx: jax.Array) -> "Reduced":
        """For a reduced right-hand side: what is left of it once the weights have moved."""
        return Reduced(
            self.white - jnp.tensordot(dx, images.white, 1), self.shift - dx @ images.shift
        )


class RowSystem:
    """The equations in da and db, factored."""

    def __init__(self, problem: Problem, gram: Gram, h: jax.Array, jitter: jax.Array) -> None:
        self.factor = gram.whitener(h / (2 * problem.gamma), jitter)
        self.scale, self.ones = jnp.sqrt(2 * problem.gamma), None
        if problem.risk.fit_intercept:
            self.ones = self.scale * self.factor.whiten(jnp.ones_like(problem.risk.y)[None])[0]
            self.compliance = divide(1, jnp.sum(self.ones**2, axis=0))

    def reduce(self, vectors: jax.Array) -> Reduced:
        """One vector (m, k), or a batch of them."""
        white = self.scale * self.factor.whiten(vectors.reshape(-1, *vectors.shape[-2:]))
        white = white.reshape(*vectors.shape[:-2], *white.shape[1:])
        if self.ones is None:
            return Reduced(white, jnp.zeros_like(white[..., 0, :]))
        shift = jnp.sum(white * self.ones, axis=-2) * self.compliance
        return Reduced(white - shift[..., None, :] * self.ones, shift)

    def solve(self, rows: Reduced, total: jax.Array) -> tuple[jax.Array, jax.Array]:
        """da and db."""
        white, shift = rows
        if self.ones is not None:
            white += self.ones * total * self.compliance
            shift -= total * self.compliance
        return self.scale * self.factor.unwhiten(white[None])[0], shift


class WeightSides(NamedTuple):
    """A right-hand side of the weights' equations, or their solution (dx, dy, dnu)."""

    weights: jax.Array
    region: jax.Array
    ball: jax.Array


class WeightSystem:
    """The equations in dx, dy and dnu. Variables outside the mask `free` do not move."""

    def __init__(
        self, weight_set: WeightSet, images: Reduced, free: jax.Array, jitter: jax.Array
    ) -> None:
        self.weight_set, self.free, self.jitter = weight_set, free, jitter
        self.root = weight_set.padded(images.white.reshape(weight_set.n, -1))
        size, length = self.root.shape
        self.is_dense = size <= max(length + 1, 0 if weight_set.region is None else _SMALL_REGION)
        if self.is_dense and weight_set.region is None:
            self.square = self.root @ self.root.T
            self.diagonal = jnp.diagonal(self.square)
        else:
            self.diagonal = jnp.sum(self.root**2, axis=1)

    def apply(self, dx: jax.Array) -> jax.Array:
        """U U'dx: how far the scores fall."""
        if self.is_dense and self.weight_set.region is None:
            return self.square @ dx
        return self.root @ (dx @ self.root)

    def factor(
        self, curvature: jax.Array, springs: jax.Array, normal: jax.Array, give: jax.Array
    ) -> Callable[[WeightSides], WeightSides]:
        """The solver for these B, springs, q and give. An infinite give frees the ball."""
        region, has_ball = self.weight_set.region, self.weight_set.has_ball
        # The way through U's short side divides by the curvature, which must stay above rounding.
        floor = self.jitter * (4 if self.is_dense else jnp.finfo(give.dtype).eps ** -0.4)
        diagonal = jnp.where(self.free, curvature + floor * self.diagonal, 1)
        inverse = (self._dense if self.is_dense else self._low_rank)(diagonal, springs)
        border = inverse(normal) if has_ball else normal

        def bordered(weights: jax.Array, ball: jax.Array) -> tuple[jax.Array, jax.Array]:
            dx = inverse(weights)
            if not has_ball:
                return dx, jnp.zeros_like(ball)
            dnu = divide(normal @ dx - ball, normal @ border + give)
            return dx - dnu * border, dnu

        def solve(rhs: WeightSides) -> WeightSides:
            if region is None:
                dx, dnu = bordered(rhs.weights, rhs.ball)
                return WeightSides(dx, rhs.region, dnu)

            # dy is corrected, never recomputed from dx, whose rounding stiff rows would magnify.
            def refine(_: int, step: WeightSides) -> WeightSides:
                dx, dy, dnu = step
                force = curvature * dx + self.apply(dx) - region.apply_transposed(dy) + normal * dnu
                lag = normal @ dx - jnp.where(dnu == 0, 0, give * dnu)
                more, more_nu = bordered(rhs.weights - force, rhs.ball - lag)
                return WeightSides(dx + more, dy - springs * region.apply(more), dnu + more_nu)

            start = WeightSides(
                jnp.zeros_like(normal), springs * rhs.region, jnp.zeros_like(rhs.ball)
            )
            return lax.fori_loop(0, 2, refine, start)

        return solve

    def _dense(self, diagonal: jax.Array, springs: jax.Array) -> Callable[[jax.Array], jax.Array]:
        region, free = self.weight_set.region, self.free
        if region is None:
            matrix = free[:, None] * self.square * free + jnp.diag(diagonal)
            lower = linalg.cholesky(matrix)
        else:  # QR loses half as many digits to stiff rows as Cholesky would.
            rows = jnp.concatenate([jnp.sqrt(springs)[:, None] * region.dense(), self.root.T])
            lower = linalg.qr(jnp.concatenate([rows * free, jnp.diag(diagonal**0.5)]), mode="r").T
        return lambda rhs: free * linalg.cho_solve(lower, jnp.where(free, rhs, 0))

    def _low_rank(
        self, diagonal: jax.Array, springs: jax.Array
    ) -> Callable[[jax.Array], jax.Array]:
        region, free = self.weight_set.region, self.free
        if region is None:
            yields = free / diagonal
            bent = yields[:, None] * self.root
        else:
            masked = dataclasses.replace(region, values=region.values * free[region.columns])
            factor = masked.factor(diagonal, springs)
            bent = factor.solve(free[:, None] * self.root)
        core = self.root.T @ bent + jnp.eye(bent.shape[1], dtype=bent.dtype)
        lower = linalg.cholesky(core)

        def inverse(rhs: jax.Array) -> jax.Array:
            rhs = jnp.where(free, rhs, 0)
            direct = yields * rhs if region is None else factor.solve(rhs)
            return direct - bent @ linalg.cho_solve(lower, self.root.T @ direct)

        return inverse
