"""The dual of the loss near a solution, to second order, which makes E(K) one linear solve.

Rows whose dual variable sits on a bound stay there. For the square loss the model is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._duality.gram import Gram
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.rows import RowSystem


class RowModel(NamedTuple):
    """The pieces' variables `t` with their active set, each (pieces, m, k), and the quadratic.

    Moving the dual variable by d gains d'target - d'd / (2 h) in -Q*.
    """

    t: jax.Array
    inside: jax.Array
    at_upper: jax.Array
    coef: jax.Array
    target: jax.Array
    h: jax.Array

    def system(self, gram: Gram, gamma: jax.Array, risk: Risk) -> RowSystem:
        jitter = jnp.finfo(gamma.dtype).eps * len(self.coef) ** 0.5
        return RowSystem(gram, self.h, gamma, risk, jitter)


def row_model(
    risk: Risk, gamma: jax.Array, coef: jax.Array, z: jax.Array, diagonal: jax.Array
) -> RowModel:
    """The model about the solution c, whose predictions are z and whose kernel has `diagonal`."""
    (sign, gain, lower, upper), eps = risk.pieces, jnp.finfo(coef.dtype).eps
    slope_at = jax.grad(lambda z: jnp.sum(risk.loss(risk.y, z)))
    slope, bend = jax.jvp(slope_at, (z,), (jnp.ones_like(z),))
    # Just inside the bounds, since on them the conjugate's slope may be infinite.
    least = -jnp.inf if lower is None else lower * (1 - eps) + eps**2
    most = jnp.inf if upper is None else upper * (1 - eps)
    # A row of no weight has no dual variable to read, so it takes the slope of its loss.
    t = jnp.where(risk.weight > 0, risk.split(2 * gamma * coef), -sign * slope)
    t = jnp.clip(t, least, most)
    headroom = t if lower is None else t - lower if upper is None else upper - t
    rise, curvature = risk.loss._conjugate_derivatives(risk.y, t, headroom)
    own = risk.weight * diagonal[:, None] / (2 * gamma)

    # A variable is on a bound if it would reach that bound when moved alone.
    moved = t + divide(gain - rise - sign * z, curvature + own)
    at_upper = jnp.maximum(moved, t) >= most
    inside = (jnp.minimum(moved, t) > least) & ~at_upper
    if risk.has_kinks:
        curvature = eps ** (2 / 3) * own
    elif len(t) == 1:  # Where the loss is curved it has not reached a bound, however near it is.
        inside |= bend > 0
    h = jnp.sum(inside * divide(risk.weight, curvature), axis=0)
    target = jnp.sum(inside * sign * (gain - rise), axis=0)
    return RowModel(t, inside, at_upper & ~inside, coef, target, h[:, :1] if risk.is_square else h)
