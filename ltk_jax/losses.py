"""The losses L(y, z), where z is the prediction and r = y - z.

Each but `Cox` is called as `loss(y, z)`, elementwise. All are pytrees, so their parameters can
be batched and differentiated.

>>> import ltk_jax as ltk
>>> float(ltk.losses.Huber(1.0)(3.0, 0.0))
5.0
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlog1py, xlogy

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._numerics.risk_sets import RiskSets

__all__ = [
    "Cox",
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Pieces",
    "Poisson",
    "Quantile",
    "Smooth",
    "Square",
    "SquaredHinge",
]


class Pieces(NamedTuple):
    """A loss as a sum over pieces of: max over lower <= t <= upper of t (gain - sign z) - psi(t).

    Attributes:
        sign, gain: Each has one leading axis, over the pieces, and then the shape of y. A sign is
            -1 or +1. There is one piece, or two of opposite signs with `lower` = 0.
        lower, upper: Numbers, or arrays shaped like y, with lower <= 0 <= upper. `upper` may be
            None, for no bound.
    """

    sign: jax.Array
    gain: jax.Array
    lower: Any
    upper: Any


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Loss(abc.ABC):
    """A convex loss whose least value is 0. Subclass it to add one, which every fit then takes.

    A subclass declares its parameters as annotated fields, and becomes an immutable pytree. It
    gives its value and its `pieces`, and if it is smooth their `conjugate` psi.

    Attributes:
        classifies: Whether y must be -1 or +1.
        of_residual: Whether the loss depends on y - z alone, so that y may be centred.
        degree: The d with loss(u y, u z) = u^d `in_units_of(u)`(y, z), if y may be rescaled so.
        log_link: Whether z is the logarithm of a mean y >= 0, with loss(u y, z + log u) equal to
            u loss(y, z).

    >>> import ltk_jax as ltk
    >>> class Absolute(Loss):
    ...     def __call__(self, y, z):
    ...         return abs(y - z)
    ...     def pieces(self, y):
    ...         return Pieces(jnp.ones_like(y)[None], y[None], -1.0, 1.0)
    >>> fit = ltk.fit_kernel([[0] * 3] * 3, [1, 2, 9], 1.0, loss=Absolute(), fit_intercept=True)
    >>> round(float(fit.intercept), 3)
    2.0
    """

    classifies: ClassVar[bool] = False
    of_residual: ClassVar[bool] = False
    degree: ClassVar[int | None] = None
    log_link: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        pytree(cls)

    @abc.abstractmethod
    def __call__(self, y: Any, z: Any) -> jax.Array:
        """The loss of predicting z where the truth is y, elementwise."""

    @abc.abstractmethod
    def pieces(self, y: jax.Array) -> Pieces:
        """The loss's dual form at these targets."""

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        """psi, elementwise: strictly convex, and finite at the bounds. Left out, it is 0."""
        return jnp.zeros_like(t)

    def in_units_of(self, unit: jax.Array) -> Self:
        """With each parameter that is in the units of y divided by `unit`. See `degree`."""
        return self

    def faults(self, y: jax.Array) -> Faults:
        """Each message about bad targets or parameters, with whether it applies."""
        if not self.classifies:
            return Faults()
        message = (
            f"y must hold only -1 and +1 for the {type(self).__name__} loss. Convert two classes "
            "with np.where(y == positive_class, 1, -1), or give one such column per class."
        )
        return Faults({message: (abs(y) != 1).any()})

    @property
    def has_kinks(self) -> bool:
        """Whether the loss is piecewise linear, as it is if it has no `conjugate`."""
        return type(self).conjugate is Loss.conjugate

    def _conjugate_derivatives(
        self, y: jax.Array, t: jax.Array, headroom: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The slope and curvature of psi. `headroom` is upper - t, or else t - lower, exactly."""
        slope = jax.grad(lambda t: jnp.sum(self.conjugate(y, t)))
        # Rounding may have put t on a bound, where both can be infinite.
        return jax.jvp(slope, (t * (1 - jnp.finfo(t.dtype).eps),), (jnp.ones_like(t),))


def _residual(y: Any, z: Any) -> jax.Array:
    return jnp.asarray(y) * 1.0 - jnp.asarray(z)


def _margin(y: Any, z: Any) -> jax.Array:
    return jnp.asarray(y) * 1.0 * jnp.asarray(z)


class Square(Loss):
    """r^2.

    >>> float(Square()(3.0, 1.0))
    4.0
    """

    of_residual = True
    degree = 2

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return _residual(y, z) ** 2

    def pieces(self, y: jax.Array) -> Pieces:
        return Pieces(jnp.ones_like(y)[None], y[None], None, None)

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return t**2 / 4


class Huber(Loss):
    """r^2 while |r| <= delta, then 2 delta |r| - delta^2. `delta` > 0 is in the units of y.

    >>> Huber(1.0)(0.0, [0.5, 3.0]).tolist()
    [0.25, 5.0]
    """

    delta: Any
    of_residual = True
    degree = 2

    def __call__(self, y: Any, z: Any) -> jax.Array:
        r = _residual(y, z)
        return jnp.where(jnp.abs(r) <= self.delta, r**2, self.delta * (2 * jnp.abs(r) - self.delta))

    def pieces(self, y: jax.Array) -> Pieces:
        return Pieces(jnp.ones_like(y)[None], y[None], -2 * self.delta, 2 * self.delta)

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return t**2 / 4

    def in_units_of(self, unit: jax.Array) -> Self:
        return type(self)(self.delta / unit)

    def faults(self, y: jax.Array) -> Faults:
        message = "Huber's delta must be positive and finite. For no limit, use Square()."
        return Faults({message: ~((self.delta > 0) & (self.delta < np.inf))})


class EpsilonInsensitive(Loss):
    """max(|r| - epsilon, 0), the loss of support vector regression. `epsilon` may be 0.

    >>> EpsilonInsensitive(1.0)(0.0, [0.5, 3.0]).tolist()
    [0.0, 2.0]
    """

    epsilon: Any
    of_residual = True
    degree = 1

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.relu(jnp.abs(_residual(y, z)) - self.epsilon)

    def pieces(self, y: jax.Array) -> Pieces:
        sign = jnp.stack([jnp.ones_like(y), -jnp.ones_like(y)])
        return Pieces(sign, sign * y - self.epsilon, 0.0, 1.0)

    def in_units_of(self, unit: jax.Array) -> Self:
        return type(self)(self.epsilon / unit)

    def faults(self, y: jax.Array) -> Faults:
        message = "EpsilonInsensitive's epsilon must be finite, and zero or more."
        return Faults({message: ~((self.epsilon >= 0) & (self.epsilon < np.inf))})


class Quantile(Loss):
    """level * max(r, 0) + (1 - level) * max(-r, 0), whose best constant is that quantile of y.

    >>> Quantile(0.75)(0.0, [-2.0, 2.0]).tolist()
    [1.5, 0.5]
    """

    level: Any
    of_residual = True
    degree = 1

    def __call__(self, y: Any, z: Any) -> jax.Array:
        r = _residual(y, z)
        return jnp.where(r > 0, self.level, self.level - 1) * r

    def pieces(self, y: jax.Array) -> Pieces:
        return Pieces(jnp.ones_like(y)[None], y[None], self.level - 1, self.level)

    def faults(self, y: jax.Array) -> Faults:
        message = "Quantile's level must lie strictly between 0 and 1, such as 0.5 for the median."
        return Faults({message: ~((self.level > 0) & (self.level < 1))})


def _positive(y: Any) -> jax.Array:
    """y, with 1 in place of 0, so that its logarithm and that one's derivatives are finite."""
    return jnp.where(y > 0, y, 1)


class Poisson(Loss):
    """exp(z) - y z - y + y log y, for counts or rates y >= 0. The predicted mean is exp(z).

    >>> Poisson()([0, 1], 0.0).tolist()
    [1.0, 0.0]
    """

    log_link = True

    def __call__(self, y: Any, z: Any) -> jax.Array:
        y, z = jnp.asarray(y) * 1.0, jnp.asarray(z)
        excess = z - jnp.log(_positive(y))  # In these terms nothing cancels for a large y.
        # Far beyond any count it goes on as a straight line, since 0 times infinity is NaN.
        most = np.log(jnp.finfo(excess.dtype).max).item() / 2
        near, beyond = jnp.minimum(excess, most), float(np.exp(most)) * jax.nn.relu(excess - most)
        return (
            jnp.where(y > 0, y * (jnp.expm1(near) - near), jnp.exp(near) - y * z)
            + _positive(y) * beyond
        )

    def pieces(self, y: jax.Array) -> Pieces:
        """t is the mean less y."""
        return Pieces(-jnp.ones_like(y)[None], -jnp.log(_positive(y))[None], -y, None)

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        mean, share = y + t, t / _positive(y)
        is_near = (y > 0) & (share > -0.5)
        far = jnp.log(_positive(mean) / _positive(y))
        return mean * jnp.where(is_near, jnp.log1p(jnp.where(is_near, share, 0)), far) - t

    def _conjugate_derivatives(
        self, y: jax.Array, t: jax.Array, headroom: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return jnp.log(headroom / _positive(y)), 1 / headroom

    def faults(self, y: jax.Array) -> Faults:
        message = "y has negative entries, but the Poisson loss needs counts or rates of 0 or more."
        return Faults({message: (y < 0).any()})


class Logistic(Loss):
    """log(1 + exp(-y z)), for y in {-1, +1}.

    >>> round(float(Logistic()(1, 0.0)), 4)
    0.6931
    """

    classifies = True

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.softplus(-_margin(y, z))

    def pieces(self, y: jax.Array) -> Pieces:
        return Pieces(y[None], jnp.zeros_like(y)[None], 0.0, 1.0)

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return xlogy(t, t) + xlog1py(1 - t, -t)

    def _conjugate_derivatives(
        self, y: jax.Array, t: jax.Array, headroom: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return jnp.log(t / headroom), 1 / t + 1 / headroom


class Hinge(Loss):
    """max(1 - y z, 0), for y in {-1, +1}: the support vector machine, with C = 1 / (2 gamma).

    >>> Hinge()(1, [0.25, 2.0]).tolist()
    [0.75, 0.0]
    """

    classifies = True

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.relu(1 - _margin(y, z))

    def pieces(self, y: jax.Array) -> Pieces:
        return Pieces(y[None], jnp.ones_like(y)[None], 0.0, 1.0)


class SquaredHinge(Loss):
    """max(1 - y z, 0)^2, for y in {-1, +1}.

    >>> SquaredHinge()(1, [0.5, 2.0]).tolist()
    [0.25, 0.0]
    """

    classifies = True

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return jax.nn.relu(1 - _margin(y, z)) ** 2

    def pieces(self, y: jax.Array) -> Pieces:
        return Pieces(y[None], jnp.ones_like(y)[None], 0.0, None)

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return t**2 / 4


_TAKERS = "It is for fit_kernel, fit_mkl, fit_structured_mkl, fit_sparse and max_gamma only."


class _WithoutConjugate(Loss):
    """A smooth loss that is fitted by Newton steps, and certified by its own slope."""

    @property
    def has_kinks(self) -> bool:
        return False

    def pieces(self, y: jax.Array) -> Pieces:
        raise ValueError(
            f"This function needs a conjugate, and the {type(self).__name__} loss has none in "
            f"closed form. {_TAKERS}"
        )


class Cox(_WithoutConjugate):
    """Cox's negative log partial likelihood, with Breslow's rule for ties. z is the log risk.

    y is (m, 2): the time, and then 1 for an event or 0 if the row was censored. The summed loss is

        Q(z) = sum over events i of w_i (log sum over t_j >= t_i of w_j exp(z_j) - z_i).

    A call gives each row's term, (m,), in time m log m. A constant in z changes nothing, so a fit's
    intercept is 0. Its gap is relative to the objective less Q's least value, which with no ties
    and no weights is 0.

    >>> import ltk_jax as ltk
    >>> y = [[1.0, 1], [2.0, 0], [3.0, 1], [4.0, 1]]
    >>> [round(term, 2) for term in Cox()(y, [0.0] * 4).tolist()]
    [1.39, 0.0, 0.69, 0.0]
    >>> ltk.fit_sparse([[2], [0], [1], [0]], y, 1.0, loss=Cox()).coef.round(2).tolist()
    [0.79]
    """

    def __call__(self, y: Any, z: Any, sample_weight: Any = None) -> jax.Array:
        y, z = jnp.asarray(self._columns(y)), jnp.asarray(z) * 1.0
        if z.ndim != 1 or y.shape != (len(z), 2):
            raise ValueError(
                f"The Cox loss takes y (m, 2) and z (m,), not {y.shape} and {z.shape}. {_TAKERS}"
            )
        weight = jnp.ones_like(z) if sample_weight is None else jnp.asarray(sample_weight, z.dtype)
        return _partial_likelihood(y, z, weight)

    def _columns(self, y: Any) -> Any:
        """The times and the events, from y as this class takes it."""
        return y

    @staticmethod
    def _target_faults(y: Any, counted: Any) -> Faults:
        """For y (m, 2), among the rows in a mask (m,)."""
        time, event = y[:, 0] * counted, y[:, 1] * counted
        is_time_binary, is_event_binary = (((x == 0) | (x == 1)).all() for x in (time, event))
        return Faults(
            {
                "y contains NaN or infinity. Drop those rows, or fill them.": not_finite(y),
                "y's columns seem to be swapped. The time comes first, and then the event.": (
                    is_time_binary & ~is_event_binary
                ),
                "y's second column must be 1 for an event, or 0 if censored.": ~is_event_binary,
                "y has a negative time. Measure each from the start of follow-up.": (
                    time < 0
                ).any(),
                "y has no event: every row of some weight is censored. An event is marked by 1.": (
                    (event == 0).all()
                ),
            }
        )


@compiled()
def _partial_likelihood(y: jax.Array, z: jax.Array, weight: jax.Array) -> jax.Array:
    is_event = y[:, 1] == 1
    return jnp.where(is_event, RiskSets.of(y[:, 0] * 1.0, is_event).odds(z, weight)[0], 0)


class Smooth(_WithoutConjugate):
    """Any smooth convex loss, from its value `f(y, z)` for one number y and one prediction z.

    f is written with `jax.numpy`, is finite at z = 0 and bounded below, and closes over no traced
    value. Each new function compiles anew. A fit's gap is relative to the objective less the sum of
    f's least values.

    >>> import ltk_jax as ltk
    >>> gamma_loss = Smooth(lambda y, z: y * jnp.exp(-z) + z)
    >>> fit = ltk.fit_kernel([[0] * 3] * 3, [1, 2, 9], 1.0, loss=gamma_loss, fit_intercept=True)
    >>> round(float(jnp.exp(fit.intercept)), 3)
    4.0
    """

    f: Callable[[Any, Any], Any] = static()

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise ValueError(f"Smooth takes a function f(y, z), not {self.f!r}.")

    def __call__(self, y: Any, z: Any) -> jax.Array:
        y, z = jnp.asarray(y) * 1.0, jnp.asarray(z) * 1.0
        return jnp.vectorize(self.f)(y, z).astype(jnp.result_type(y, z))
