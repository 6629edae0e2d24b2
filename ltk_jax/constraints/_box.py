"""Sets that treat each coordinate alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.inputs import Faults
from ltk_jax._numerics.inequalities import Inequalities, best_in_box, sum_upward
from ltk_jax.constraints._base import Constraint, Step
from ltk_jax.constraints._orders import OrderCone


class Orthant(OrderCone):
    """Every lambda >= 0, so that Omega is the l1 norm: the Lasso.

    Example:
        >>> from ltk_jax import penalty
        >>> print(penalty.omega([3.0, -4.0], Orthant()))
        7.0
    """

    @property
    def _is_separable(self) -> bool:
        return True

    def _edges(self, n: int) -> np.ndarray:
        return np.zeros((0, 2), int)

    def _isotonic(self, values: jax.Array) -> jax.Array:
        return values

    def _roundings(self, n: int) -> int:
        return 0


class Box(Constraint):
    """lower <= lambda <= upper: favours coefficients whose sizes lie between the bounds.

    Omega(beta) = sum_j |beta_j| + (lower - |beta_j|)+^2 / (2 lower)
    + (|beta_j| - upper)+^2 / (2 upper). A positive lower bound gives no zeros.

    Attributes:
        lower: One number, or one for each coordinate. Below 0 it acts as 0.
        upper: The same; it may be inf, or equal to `lower`.

    Example:
        >>> from ltk_jax import penalty
        >>> print(penalty.optimal_weights([0.5, -1.5, 4.0], Box(1.0, 2.0)))
        [1.  1.5 2. ]
    """

    lower: Any
    upper: Any

    def _bounds(self, n: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
        lower, upper = (
            jnp.broadcast_to(jnp.asarray(b, dtype), n) for b in (self.lower, self.upper)
        )
        return jnp.where(lower < 0, 0, lower), upper

    def _check_size(self, n: int) -> None:
        for name, bound in (("lower", self.lower), ("upper", self.upper)):
            if bound is None:
                raise ValueError(f"Box's {name} is None. For no bound, use lower=0 or upper=inf.")
            if np.shape(bound) not in ((), (n,)):
                raise ValueError(
                    f"Box's {name} has shape {np.shape(bound)}, but the data has {n} coordinates. "
                    "Give one number, or one for each."
                )

    def _is_cone(self, n: int) -> bool:
        return False

    @property
    def _has_fast_prox(self) -> bool:
        return True

    @property
    def _is_separable(self) -> bool:
        return True

    def _inequalities(self, n: int, dtype: Any) -> Inequalities:
        lower, upper = self._bounds(n, dtype)
        rhs = jnp.concatenate([lower, -upper])
        # A bound that says nothing new becomes 0 >= -size, in the units of the other bounds.
        matters = jnp.concatenate([lower > 0, upper < jnp.inf])
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(rhs), where=matters, initial=0))
        rhs = jnp.where(matters, rhs, -jnp.where(size > 0, size, 1))
        values = matters * np.repeat([1, -1], n)
        return Inequalities.from_entries(values, range(2 * n), np.tile(range(n), 2), rhs, upper)

    def _faults(self, n: int, dtype: Any) -> Faults:
        lower, upper = self._bounds(n, dtype)
        return Faults(
            {
                "Box's bounds contain NaN, or lower is inf. For no bound, use lower=0 or "
                "upper=inf.": jnp.any(~jnp.isfinite(lower) | jnp.isnan(upper)),
                "Box has lower above upper, so it is empty. The order is Box(lower, upper).": (
                    jnp.any(self.lower > upper)
                ),
            }
        )

    def _is_empty(self, n: int, dtype: Any, normalised: bool = False) -> jax.Array:
        lower, upper = self._bounds(n, dtype)
        too_heavy = jnp.sum(lower) > 1 + (1 + n.bit_length()) * jnp.finfo(dtype).eps
        return jnp.any(lower > upper) | (normalised & too_heavy)

    def _step(self, squares: jax.Array, shift: jax.Array | None, unit: Any = 1.0) -> Step:
        lower, upper = self._bounds(len(squares), squares.dtype)
        bounded = upper < jnp.inf
        lower, upper = lower / unit, jnp.where(bounded, upper, 0) / unit
        offset = 0 if shift is None else shift
        wanted = root(squares) - offset
        weights = jnp.where(wanted > lower, wanted, lower)
        weights = jnp.where(bounded & (weights >= upper), upper, weights)
        value = jnp.sum(divide(squares, weights + offset) + weights) / 2
        barred = jnp.any((squares > 0) & (weights + offset == 0))
        return Step(weights, jnp.where(barred, jnp.inf, value))

    def _surplus(self, scores: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        unbounded = self._bounds(n, scores.dtype)[1] == jnp.inf
        highest = scores * (1 + 8 * jnp.finfo(scores.dtype).eps)
        share = 1 / jnp.max(jax.lax.stop_gradient(highest), where=unbounded, initial=1)
        return share, self._support(share * scores - 1, False)

    def _support(self, scores: jax.Array, normalised: bool) -> jax.Array:
        self, scores = jax.lax.stop_gradient((self, scores))
        lower, upper = self._bounds(len(scores), scores.dtype)
        price = jnp.zeros((), scores.dtype)
        if normalised:  # Fill the best first: the one that fills the sum sets its multiplier.
            order = jnp.argsort(-scores)
            overflows = jnp.cumsum((upper - lower)[order]) >= 1 - jnp.sum(lower)
            price = jnp.max(scores[order], where=overflows, initial=0)
        net = scores - price
        return sum_upward(jnp.append(best_in_box(net, upper) + jnp.minimum(net, 0) * lower, price))
