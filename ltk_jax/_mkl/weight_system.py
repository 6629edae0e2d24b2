"""The equations of the weights, in both a Newton step and a derivative.

In the weights x, and the multipliers y of a region G and nu of the ball:

    (B + U U') dx - G'dy + q dnu = weights        B: a diagonal curvature
                   G dx + dy / D = region         D: each row's multiplier over its slack
                   q'dx - r dnu = ball            r: the ball's slack over its multiplier

U holds the whitened images K_j c, which is what eliminating the rows leaves. The cost is linear in
its longer side.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax._numerics import linalg

# A failed factorisation is tried again with its diagonal raised by a larger share, up to a limit
# that no rounding can explain.
JITTER_GROWTH, MOST_JITTER = 30, 1e-2
# Up to this many variables, a region is quickest as a dense matrix.
_SMALL_REGION = 160


class WeightSides(NamedTuple):
    """A right-hand side of the weights' equations, or their solution (dx, dy, dnu)."""

    weights: jax.Array
    region: jax.Array
    ball: jax.Array


class WeightSystem:
    """The equations in dx, dy and dnu. Variables outside the mask `free` do not move.

    `bend` is a diagonal that belongs with U U', where K is not linear in the weights.
    """

    def __init__(
        self,
        weight_set: WeightSet,
        white: jax.Array,
        free: jax.Array,
        jitter: jax.Array,
        bend: jax.Array | None = None,
    ) -> None:
        self.weight_set, self.free, self.jitter = weight_set, free, jitter
        self.root = weight_set.padded(white.reshape(weight_set.n, -1))
        self.bend = None if bend is None else weight_set.padded(bend)
        size, length = self.root.shape
        self.is_dense = size <= max(length + 1, 0 if weight_set.region is None else _SMALL_REGION)
        if self.is_dense and weight_set.region is None:
            self.square = self.root @ self.root.T
            self.diagonal = jnp.diagonal(self.square)
        else:
            self.diagonal = jnp.sum(self.root**2, axis=1)

    def apply(self, dx: jax.Array) -> jax.Array:
        """U U'dx: how far the scores fall."""
        is_square = self.is_dense and self.weight_set.region is None
        fall = self.square @ dx if is_square else self.root @ (dx @ self.root)
        return fall if self.bend is None else fall + self.bend * dx

    def inverse(self, curvature: jax.Array, scaling: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """(B + U U' + G'D G)^-1 for these B and D, on a vector or on columns."""
        curvature = curvature if self.bend is None else curvature + self.bend
        # The way through U's short side divides by the curvature, which must stay above rounding.
        floor = self.jitter * (4 if self.is_dense else jnp.finfo(curvature.dtype).eps ** -0.4)
        diagonal = jnp.where(self.free, curvature + floor * self.diagonal, 1)
        solve = (self._dense if self.is_dense else self._low_rank)(diagonal, scaling)
        return lambda rhs: (self.free * solve(jnp.where(self.free, rhs.T, 0).T).T).T

    def factor(
        self, curvature: jax.Array, scaling: jax.Array, normal: jax.Array, ratio: jax.Array
    ) -> Callable[[WeightSides], WeightSides]:
        """The solver for these B, D, q and r. An infinite r frees the ball."""
        region, has_ball = self.weight_set.region, self.weight_set.has_ball
        inverse = self.inverse(curvature, scaling)
        border = inverse(normal) if has_ball else normal

        def bordered(weights: jax.Array, ball: jax.Array) -> tuple[jax.Array, jax.Array]:
            dx = inverse(weights)
            if not has_ball:
                return dx, jnp.zeros_like(ball)
            dnu = divide(normal @ dx - ball, normal @ border + ratio)
            return dx - dnu * border, dnu

        def solve(rhs: WeightSides) -> WeightSides:
            if region is None:
                dx, dnu = bordered(rhs.weights, rhs.ball)
                return WeightSides(dx, rhs.region, dnu)

            # dy is corrected, never recomputed from dx, whose rounding large D would magnify.
            def refine(_: int, step: WeightSides) -> WeightSides:
                dx, dy, dnu = step
                left = curvature * dx + self.apply(dx) - region.apply_transposed(dy) + normal * dnu
                lag = normal @ dx - jnp.where(dnu == 0, 0, ratio * dnu)
                more, more_nu = bordered(rhs.weights - left, rhs.ball - lag)
                return WeightSides(dx + more, dy - scaling * region.apply(more), dnu + more_nu)

            start = WeightSides(
                jnp.zeros_like(normal), scaling * rhs.region, jnp.zeros_like(rhs.ball)
            )
            return lax.fori_loop(0, 2, refine, start)

        return solve

    def _dense(self, diagonal: jax.Array, scaling: jax.Array) -> Callable[[jax.Array], jax.Array]:
        region, free = self.weight_set.region, self.free
        if region is None:
            matrix = free[:, None] * self.square * free + jnp.diag(diagonal)
            lower = linalg.cholesky(matrix)
        else:  # QR loses half as many digits to large D as Cholesky would.
            rows = jnp.concatenate([jnp.sqrt(scaling)[:, None] * region.dense(), self.root.T])
            lower = linalg.qr(jnp.concatenate([rows * free, jnp.diag(diagonal**0.5)]), mode="r").T
        return lambda rhs: linalg.cho_solve(lower, rhs)

    def _low_rank(
        self, diagonal: jax.Array, scaling: jax.Array
    ) -> Callable[[jax.Array], jax.Array]:
        region, free = self.weight_set.region, self.free
        if region is None:
            reciprocal = free / diagonal
            scaled = reciprocal[:, None] * self.root
        else:
            masked = dataclasses.replace(region, values=region.values * free[region.columns])
            factor = masked.factor(diagonal, scaling)
            scaled = factor.solve(free[:, None] * self.root)
        core = self.root.T @ scaled + jnp.eye(scaled.shape[1], dtype=scaled.dtype)
        lower = linalg.cholesky(core)

        def inverse(rhs: jax.Array) -> jax.Array:
            direct = (reciprocal * rhs.T).T if region is None else factor.solve(rhs)
            return direct - scaled @ linalg.cho_solve(lower, self.root.T @ direct)

        return inverse
