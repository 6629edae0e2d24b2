"""The dual of the loss near a solution, to second order, which makes E(K) one linear solve.

Rows whose dual variable sits on a bound stay there. For the square loss the model is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._duality.risk import Risk
from ltk_jax.operators._stored import DenseGram


class RowModel(NamedTuple):
    """The pieces' variables `t` with their active set, each (pieces, m, k), and the quadratic.

    Moving c by d gains gamma (2 d'target - d'd / stiffness) in -Q*.
    """

    t: jax.Array
    inside: jax.Array
    at_upper: jax.Array
    coef: jax.Array
    target: jax.Array
    stiffness: jax.Array


def row_model(
    risk: Risk, gamma: jax.Array, coef: jax.Array, z: jax.Array, diagonal: jax.Array
) -> RowModel:
    """The model about the solution c, whose predictions are z and whose kernel has `diagonal`."""
    sign, gain, lower, upper = risk.pieces
    eps, logistic = jnp.finfo(coef.dtype).eps, risk.loss._curvature is None
    # A row of no weight has no dual variable to read, so it takes the slope of its loss.
    slope = jax.grad(lambda z: jnp.sum(risk.loss(risk.y, z)))(z)
    t = jnp.where(risk.weight > 0, risk.split(2 * gamma * coef), -sign * slope)
    t = jnp.clip(t, eps**2, 1 - eps) if logistic else jnp.clip(t, lower, upper)
    rise, curvature = risk.loss._conjugate_derivatives(t, 1 - t)
    own = risk.weight * diagonal[:, None] / (2 * gamma)

    inside, at_upper = jnp.ones(t.shape, bool), jnp.zeros(t.shape, bool)
    if lower is not None and not logistic:
        # A variable is on a bound if it would reach that bound when moved alone.
        moved = t + divide(gain - rise - sign * z, curvature + own)
        if upper is not None:
            at_upper = jnp.maximum(moved, t) >= upper
        inside = (jnp.minimum(moved, t) > lower) & ~at_upper
    if risk.has_kinks:
        curvature = eps ** (2 / 3) * own
    stiffness = jnp.sum(inside * divide(risk.weight, 2 * gamma * curvature), axis=0)
    target = jnp.sum(inside * sign * (gain - rise), axis=0)
    stiffness = stiffness[:, :1] if lower is None else stiffness
    return RowModel(t, inside, at_upper, coef, target, stiffness)


class RowSystem:
    """(1 / stiffness + K) dc + db = r, where 1'dc is given if there is an intercept db."""

    def __init__(self, model: RowModel, gram: DenseGram, fit_intercept: bool) -> None:
        jitter = jnp.finfo(model.coef.dtype).eps * jnp.sqrt(jnp.asarray(len(model.coef), "float32"))
        self.factor = gram.whitener(model.stiffness, jitter)
        self.ones = None
        if fit_intercept:
            self.ones = self.factor.whiten(jnp.ones_like(model.coef)[None])[0]

    def _centred(self, vectors: jax.Array, total: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        white = self.factor.whiten(vectors)
        if self.ones is None:
            return white, jnp.zeros_like(white[:, 0])
        shift = divide(jnp.sum(white * self.ones, axis=1) - total, jnp.sum(self.ones**2, axis=0))
        return white - shift[:, None] * self.ones, shift

    def whiten(self, vectors: jax.Array) -> jax.Array:
        """A batch of r, (q, m, k), as rows whose inner products are r'dc when 1'dc = 0."""
        return self._centred(vectors, 0)[0].reshape(len(vectors), -1)

    def solve(self, rhs: jax.Array, total: jax.Array | int = 0) -> tuple[jax.Array, jax.Array]:
        """dc and db."""
        white, shift = self._centred(rhs[None], total)
        return self.factor.unwhiten(white)[0], shift[0]
