"""Q, the summed loss, and its conjugate: the half of the dual that every fit shares.

The dual variable here is a = 2 gamma c, minus the slope of Q at the optimum. In these terms the
lower bound on min E(K) is `dual_value(a)` less the largest a'Ka / (4 gamma) over the kernel set.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, namespace
from ltk_jax._base.inputs import Faults, cast, cast_leaves, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.losses import Loss, Pieces, Square


@pytree
class Risk:
    """Q(z) = sum_i w_i L(y_i, z_i). `y` is (m, k), and `weight` is (m, 1)."""

    loss: Loss
    y: jax.Array
    weight: jax.Array
    fit_intercept: bool = static()

    @property
    def pieces(self) -> Pieces:
        return self.loss.pieces(self.y)

    @property
    def has_kinks(self) -> bool:
        return self.loss.has_kinks

    @property
    def is_square(self) -> bool:
        """Whether the best c for a given kernel has a closed form."""
        return isinstance(self.loss, Square)

    @property
    def absorbs_offsets(self) -> bool:
        """Whether a constant added to y moves the intercept and nothing else."""
        return self.fit_intercept and self.loss.of_residual

    def value(self, z: jax.Array) -> jax.Array:
        return jnp.sum(self.weight * self.loss(self.y, z))

    def null_value(self) -> jax.Array:
        """The loss of predicting 0."""
        return self.value(jnp.zeros_like(self.y))

    def derivatives(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slope and curvature of Q in each entry of z."""
        return jax.jvp(jax.grad(self.value), (z,), (jnp.ones_like(z),))

    def join(self, t: jax.Array) -> jax.Array:
        """The dual variable of the pieces' variables t."""
        return self.weight * jnp.sum(self.pieces.sign * t, axis=0)

    def split(self, dual: jax.Array) -> jax.Array:
        """The pieces' variables, within their bounds, that come nearest to `dual`."""
        sign, _, lower, upper = self.pieces
        return jnp.clip(sign * divide(dual, self.weight), lower, upper)

    def feasible(self, dual: jax.Array) -> jax.Array:
        """A nearby point where Q* is finite, summing to zero if there is an intercept.

        Zero is always feasible, so shrinking the heavier sign keeps both bounds and exact zeros.
        """
        dual = self.join(self.split(dual))
        if not self.fit_intercept:
            return dual
        above, below = jnp.maximum(dual, 0), jnp.maximum(-dual, 0)
        total_above, total_below = above.sum(0), below.sum(0)
        common = jnp.minimum(total_above, total_below)
        return above * divide(common, total_above) - below * divide(common, total_below)

    def dual_value(self, dual: jax.Array) -> jax.Array:
        """-Q*(-dual), at a feasible point."""
        t = self.split(dual)
        return jnp.sum(self.weight * (t * self.pieces.gain - self.loss.conjugate(t)))

    def kink_rounding(self, z: jax.Array, error: jax.Array) -> jax.Array:
        """What Q may gain where an `error` in z crosses a kink, which no slope foretells."""
        if not self.has_kinks:
            return jnp.zeros((), z.dtype)
        return jnp.abs(self.value(z + error) + self.value(z - error) - 2 * self.value(z))

    def faults(self) -> Faults:
        xp, y, weight = namespace(self), self.y, self.weight
        return Faults(
            {
                "y contains NaN or infinity. Drop those rows, or fill them.": not_finite(y),
                **self.loss.faults(xp.where(weight > 0, y, 1)),
                "sample_weight contains NaN or infinity. Give a row 0 to leave it out.": not_finite(
                    weight
                ),
                "sample_weight has negative entries. Weights must be zero or more.": xp.any(
                    weight < 0
                ),
            }
        )


def make_risk(
    y: Any, n_rows: int, dtype: Any, loss: Loss, sample_weight: Any, fit_intercept: bool
) -> tuple[Risk, tuple[int, ...]]:
    """The `Risk` that a fit's arguments describe, and the shape of y's outputs: () or (k,)."""
    if not isinstance(loss, Loss):
        raise ValueError(
            f"loss must be an instance from ltk_jax.losses, such as Hinge(), not {loss!r}."
        )
    loss = cast_leaves(loss, "The loss's parameter", dtype)
    if any(np.ndim(parameter) for parameter in vars(loss).values()):
        raise ValueError("The loss's parameter must be one number. For several, use jax.vmap.")
    try:
        y = cast(y, "y", dtype)
    except ValueError as error:
        raise ValueError(
            f"{error} Convert class labels with np.where(y == positive_class, 1, -1)."
        ) from None
    if y.ndim not in (1, 2) or len(y) != n_rows or y.size == 0:
        raise ValueError(
            f"y must have shape ({n_rows},) or ({n_rows}, k), with a row for each training row "
            f"and at least one entry, but has shape {y.shape}."
        )
    weight = cast(
        np.ones(n_rows) if sample_weight is None else sample_weight, "sample_weight", dtype
    )
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), but has {weight.shape}.")
    risk = Risk(loss, y.reshape(n_rows, -1), weight.reshape(-1, 1), bool(fit_intercept))
    return risk, y.shape[1:]
