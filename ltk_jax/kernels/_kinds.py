"""The five kinds of kernel, each over a list of parameters. Every formula is here, once."""

import abc
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import namespace, root
from ltk_jax._base.inputs import Faults, cast, cast_scalar, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._measures import INNER_PRODUCT, MANHATTAN_DISTANCE, SQUARED_DISTANCE, Measure


class Kind(abc.ABC):
    """Kernels that are all functions of one measure."""

    _measure: ClassVar[Measure]
    # Whether inner products may be taken about any origin once the kernel is centred.
    _centering_removes_origin: ClassVar[bool] = False

    def _cast(self, dtype: Any) -> Self:
        """With its parameters as arrays of `dtype`, their shapes checked."""
        return self

    def _faults(self) -> Faults:
        return Faults()

    def _in_turns(self) -> tuple[Self, int]:
        """Its kernels in equal parts, along a new first axis of each parameter; and how many."""
        return jax.tree.map(lambda parameter: jnp.asarray(parameter)[None], self), 1

    def _frequencies(self, key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
        """Draws from the Fourier transform of its kernel at a rate of 1: (draws, columns)."""
        raise ValueError(
            f"{type(self).__name__} is not a function of x - t, so it has no random Fourier "
            'features. Use method="nystroem".'
        )

    def _stretches(self, unit: jax.Array) -> jax.Array:
        """What each kernel multiplies those draws by, when its measure is multiplied by `unit`."""
        raise NotImplementedError

    def _diagonals(self, squared_norms: Any) -> Any:
        """Its kernels of each row with itself, along a new first axis, in NumPy or in JAX."""
        return self._values(squared_norms, False)

    @abc.abstractmethod
    def _labels(self) -> list[str]:
        """A name for each kernel."""

    @abc.abstractmethod
    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        """The kernels, along a new first axis.

        With `up_to_constant`, a constant may be left out so that centring does not cancel it.
        """


@pytree
class Linear(Kind):
    """`linear`, for `make_bank`.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Linear()).names
    ('all: linear',)
    """

    _measure = INNER_PRODUCT
    _centering_removes_origin = True

    def _labels(self) -> list[str]:
        return ["linear"]

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        return measured[None]


@pytree
class Polynomial(Kind):
    """`polynomial` at one degree or at each of a list, for `make_bank`.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Polynomial([2, 3], offset=0.5)).names
    ('all: polynomial(degree=2, offset=0.5)', 'all: polynomial(degree=3, offset=0.5)')
    """

    degree: int | Sequence[int] = static(default=2)
    offset: Any = 1.0

    _measure = INNER_PRODUCT

    def __post_init__(self) -> None:
        degrees = np.atleast_1d(self.degree).tolist()
        if not degrees or not all(
            isinstance(d, numbers.Real) and d % 1 == 0 and not d < 1 for d in degrees
        ):
            raise ValueError(f"degree must be a whole number of at least 1, not {self.degree!r}.")
        object.__setattr__(self, "degree", tuple(map(int, degrees)))

    def _cast(self, dtype: Any) -> Self:
        return dataclasses.replace(self, offset=cast_scalar(self.offset, "offset", dtype))

    def _faults(self) -> Faults:
        message = "offset must be finite and at least 0: below 0 the kernel is indefinite."
        return Faults({message: not_finite(self.offset) | (self.offset < 0)})

    def _labels(self) -> list[str]:
        offset = float(self.offset)
        return [f"polynomial(degree={d}, offset={offset:g})" for d in np.ravel(self.degree)]

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        powers = [(measured + self.offset) ** int(d) for d in np.ravel(self.degree)]
        return namespace(powers).stack(powers)


@pytree
class _Decaying(Kind):
    """Kernels that fall from 1 with distance, at the rates `omega`."""

    omega: Any

    def _cast(self, dtype: Any) -> Self:
        omega = cast(self.omega, "omega", dtype)
        if omega.ndim > 1 or omega.size == 0:
            raise ValueError(f"omega must be one rate or a list of rates, not shape {omega.shape}.")
        return dataclasses.replace(self, omega=omega.reshape(-1))

    def _faults(self) -> Faults:
        message = "omega must be finite and at least 0. It is a rate, as in exp(-omega * distance)."
        return Faults({message: not_finite(self.omega) | (self.omega < 0).any()})

    def _in_turns(self) -> tuple[Self, int]:
        return dataclasses.replace(self, omega=self.omega[:, None]), len(self.omega)

    def _diagonals(self, squared_norms: Any) -> Any:
        shape = len(self.omega), *squared_norms.shape
        return namespace(squared_norms).ones(shape, squared_norms.dtype)

    def _labels(self) -> list[str]:
        name = type(self).__name__.lower()
        return [f"{name}(omega={omega:g})" for omega in np.asarray(self.omega)]

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        exp = jnp.expm1 if up_to_constant else jnp.exp
        return exp(-_outer(self.omega, measured))


def _outer(rates: jax.Array, measured: jax.Array) -> jax.Array:
    return rates.reshape(-1, *[1] * measured.ndim) * measured


@pytree
class Gaussian(_Decaying):
    """`gaussian` at one rate or at each of a list, for `make_bank`.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Gaussian([0.1, 1])).names
    ('all: gaussian(omega=0.1)', 'all: gaussian(omega=1)')
    """

    _measure = SQUARED_DISTANCE

    def _frequencies(self, key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
        return jax.random.normal(key, shape, dtype)

    def _stretches(self, unit: jax.Array) -> jax.Array:
        return root(2 * self.omega * unit)


@pytree
class Laplacian(_Decaying):
    """`laplacian` at one rate or at each of a list, for `make_bank`.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Laplacian(2)).names
    ('all: laplacian(omega=2)',)
    """

    _measure = MANHATTAN_DISTANCE

    def _frequencies(self, key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
        return jax.random.cauchy(key, shape, dtype)

    def _stretches(self, unit: jax.Array) -> jax.Array:
        return self.omega * unit


# For each nu, the coefficient of t and of t^2 in front of exp(-t), and of t^2 in the series at 0.
_MATERN = {0.5: (0, 0, 0), 1.5: (1, 0, -1 / 2), 2.5: (1, 1 / 3, -1 / 6)}


@pytree
class Matern(_Decaying):
    """`matern` at one rate or at each of a list, for `make_bank`.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Matern(2, nu=2.5)).names
    ('all: matern(omega=2, nu=2.5)',)
    """

    nu: float = static(default=1.5)

    _measure = SQUARED_DISTANCE

    def __post_init__(self) -> None:
        if not isinstance(self.nu, numbers.Real) or self.nu not in _MATERN:
            raise ValueError(
                f"nu must be 0.5, 1.5 or 2.5, not {self.nu!r}. For nu = inf, use the Gaussian."
            )

    def _frequencies(self, key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
        # Student's t, with 2 nu degrees of freedom.
        draws = jax.random.normal(key, (shape[0], shape[1] + round(2 * self.nu)), dtype)
        spread = jnp.mean(draws[:, shape[1] :] ** 2, axis=1, keepdims=True)
        return draws[:, : shape[1]] / jnp.sqrt(spread)

    def _stretches(self, unit: jax.Array) -> jax.Array:
        return self.omega * root(unit)

    def _labels(self) -> list[str]:
        return [f"matern(omega={omega:g}, nu={self.nu:g})" for omega in np.asarray(self.omega)]

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        first, second, curvature = _MATERN[self.nu]
        t = _outer(self.omega, root(2 * float(self.nu) * measured))
        t = jnp.minimum(t, 1000)  # exp(-t) is 0 long before, and infinity times that is NaN.
        leading = jnp.expm1(-t) if up_to_constant else jnp.exp(-t)
        if self.nu == 0.5:
            return leading
        # The root has no derivative at 0, yet these kernels have two; the series supplies them.
        t_squared = _outer(self.omega**2, 2 * float(self.nu) * measured)
        return jnp.where(
            t_squared < jnp.finfo(t.dtype).eps,
            (0 if up_to_constant else 1) + curvature * t_squared,
            leading + t * jnp.exp(-t) * (first + second * t),
        )
