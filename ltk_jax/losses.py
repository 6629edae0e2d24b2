"""The six losses L(y, z), where z is the prediction and r = y - z.

Each is called as `loss(y, z)`, elementwise, and is a pytree, so its parameters can be batched
and differentiated.

>>> import ltk_jax as ltk
>>> float(ltk.losses.Huber(1.0)(3.0, 0.0))
5.0
"""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlog1py, xlogy

from ltk_jax._base.inputs import Faults
from ltk_jax._base.pytrees import pytree

__all__ = ["EpsilonInsensitive", "Hinge", "Huber", "Logistic", "Loss", "Square", "SquaredHinge"]


class _Pieces(NamedTuple):
    """A loss as a sum over pieces of: max over lower <= t <= upper of t (gain - sign z) - psi(t).

    `sign` and `gain` have one leading axis, over pieces, and then the shape of y. A bound is a
    scalar, or None. The dual variable of a row is its weight times the sum of sign * t.
    """

    sign: jax.Array
    gain: jax.Array
    lower: Any
    upper: Any


class Loss(abc.ABC):
    """The type of the six losses. Its methods, other than the call, are private."""

    _classifies: ClassVar[bool] = False
    # psi is `_curvature` * t^2 / 2. Zero makes the loss piecewise linear; None, neither.
    _curvature: ClassVar[float | None] = 0.5

    @abc.abstractmethod
    def __call__(self, y: Any, z: Any) -> jax.Array:
        """The loss of predicting z where the truth is y, elementwise."""

    @abc.abstractmethod
    def _pieces(self, y: jax.Array) -> _Pieces: ...

    def _psi(self, t: jax.Array) -> jax.Array:
        return (self._curvature or 0) * t**2 / 2

    def _psi_derivatives(self, t: jax.Array, headroom: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slope and curvature of psi; `headroom` is upper - t, free of cancellation."""
        curvature = self._curvature or 0
        return curvature * t, jnp.full_like(t, curvature)

    def _faults(self, y: jax.Array) -> Faults:
        if not self._classifies:
            return Faults()
        message = (
            f"y must hold only -1 and +1 for the {type(self).__name__} loss. Convert two classes "
            "with np.where(y == positive_class, 1, -1), or give one such column per class."
        )
        return Faults({message: jnp.any(jnp.abs(y) != 1)})


def _residual(y: Any, z: Any) -> jax.Array:
    return jnp.asarray(y) * 1.0 - jnp.asarray(z)


def _margin(y: Any, z: Any) -> jax.Array:
    return jnp.asarray(y) * 1.0 * jnp.asarray(z)


@pytree
class Square(Loss):
    """r^2.

    >>> float(Square()(3.0, 1.0))
    4.0
    """

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return _residual(y, z) ** 2

    def _pieces(self, y: jax.Array) -> _Pieces:
        return _Pieces(jnp.ones_like(y)[None], y[None], None, None)


@pytree
class Huber(Loss):
    """r^2 while |r| <= delta, then 2 delta |r| - delta^2. `delta` > 0 is in the units of y.

    >>> Huber(1.0)(0.0, [0.5, 3.0]).tolist()
    [0.25, 5.0]
    """

    delta: Any

    def __call__(self, y: Any, z: Any) -> jax.Array:
        r = _residual(y, z)
        return jnp.where(jnp.abs(r) <= self.delta, r**2, self.delta * (2 * jnp.abs(r) - self.delta))

    def _pieces(self, y: jax.Array) -> _Pieces:
        return _Pieces(jnp.ones_like(y)[None], y[None], -2 * self.delta, 2 * self.delta)

    def _faults(self, y: jax.Array) -> Faults:
        message = "Huber's delta must be positive and finite. For no limit, use Square()."
        return Faults({message: ~((self.delta > 0) & jnp.isfinite(self.delta))})


@pytree
class EpsilonInsensitive(Loss):
    """max(|r| - epsilon, 0), the loss of support vector regression. `epsilon` may be 0.

    >>> EpsilonInsensitive(1.0)(0.0, [0.5, 3.0]).tolist()
    [0.0, 2.0]
    """

    epsilon: Any
    _curvature = 0.0

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.relu(jnp.abs(_residual(y, z)) - self.epsilon)

    def _pieces(self, y: jax.Array) -> _Pieces:
        sign = jnp.stack([jnp.ones_like(y), -jnp.ones_like(y)])
        return _Pieces(sign, sign * y - self.epsilon, 0.0, 1.0)

    def _faults(self, y: jax.Array) -> Faults:
        message = "EpsilonInsensitive's epsilon must be finite, and zero or more."
        return Faults({message: ~((self.epsilon >= 0) & jnp.isfinite(self.epsilon))})


@pytree
class Logistic(Loss):
    """log(1 + exp(-y z)), for y in {-1, +1}.

    >>> round(float(Logistic()(1, 0.0)), 4)
    0.6931
    """

    _classifies = True
    _curvature = None

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.softplus(-_margin(y, z))

    def _pieces(self, y: jax.Array) -> _Pieces:
        return _Pieces(y[None], jnp.zeros_like(y)[None], 0.0, 1.0)

    def _psi(self, t: jax.Array) -> jax.Array:
        return xlogy(t, t) + xlog1py(1 - t, -t)

    def _psi_derivatives(self, t: jax.Array, headroom: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.log(t / headroom), 1 / t + 1 / headroom


@pytree
class Hinge(Loss):
    """max(1 - y z, 0), for y in {-1, +1}: the support vector machine, with C = 1 / (2 gamma).

    >>> Hinge()(1, [0.25, 2.0]).tolist()
    [0.75, 0.0]
    """

    _classifies = True
    _curvature = 0.0

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.relu(1 - _margin(y, z))

    def _pieces(self, y: jax.Array) -> _Pieces:
        return _Pieces(y[None], jnp.ones_like(y)[None], 0.0, 1.0)


@pytree
class SquaredHinge(Loss):
    """max(1 - y z, 0)^2, for y in {-1, +1}.

    >>> SquaredHinge()(1, [0.5, 2.0]).tolist()
    [0.25, 0.0]
    """

    _classifies = True

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.relu(1 - _margin(y, z)) ** 2

    def _pieces(self, y: jax.Array) -> _Pieces:
        return _Pieces(y[None], jnp.ones_like(y)[None], 0.0, None)
