"""The standard kernels, each over a list of rates or degrees. Every formula is here, once."""

import datetime
import functools
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import namespace, root
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._kernel import Kernel, Waves, entries, label, shown
from ltk_jax.kernels._measures import (
    INNER_PRODUCT,
    MANHATTAN_DISTANCE,
    SQUARED_DISTANCE,
    Measure,
    RowPairs,
    rounded,
    sum_over_columns,
)
from ltk_jax.kernels._rows import Header, in_seconds


class Kind(Kernel):
    """Kernels that are functions of one measure, so that a column of zeros changes nothing."""

    _measure: ClassVar[Measure]

    def _measured(self, pairs: RowPairs) -> jax.Array:
        return pairs.measure(self._measure)

    def _diagonals(self, squared_norms: Any) -> Any:
        """Its kernels of each row with itself, along a new first axis, in NumPy or in JAX."""
        is_distance = self._measure.column_means is not None
        return self._values(0 * squared_norms if is_distance else squared_norms, False)


@pytree
class Linear(Kind):
    """x'z.

    >>> Linear()([[1, 2]], [[3, 4], [0, 1]]).tolist()
    [[11.0, 2.0]]
    """

    _measure = INNER_PRODUCT
    _centering_removes_origin = True

    def _factors(self, pairs: RowPairs) -> tuple[jax.Array, jax.Array]:
        Z = pairs.X if pairs.Z is None else pairs.Z
        return rounded(pairs.scaled(pairs.X)), rounded(pairs.scaled(Z))


@pytree
class Polynomial(Kind):
    """(x'z + offset)^degree. A list of degrees stands for several kernels of a bank.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Polynomial([2, 3], offset=0.5)).names
    ('all: polynomial(degree=2, offset=0.5)', 'all: polynomial(degree=3, offset=0.5)')
    """

    degree: int | Sequence[int] = static(default=2)
    offset: Any = 1.0

    _measure = INNER_PRODUCT
    _positive = ("offset",)

    def __post_init__(self) -> None:
        degrees = np.atleast_1d(self.degree).tolist()
        if not degrees or not all(
            isinstance(d, numbers.Real) and d % 1 == 0 and not d < 1 for d in degrees
        ):
            raise ValueError(f"degree must be a whole number of at least 1, not {self.degree!r}.")
        object.__setattr__(self, "degree", tuple(map(int, degrees)))

    @property
    def _count(self) -> int:
        return np.size(self.degree)

    def _own_faults(self) -> dict[str, Any]:
        return {"offset must be at least 0: below 0 the kernel is indefinite.": self.offset < 0}

    def _labels(self) -> list[str]:
        return [label("polynomial", degree=d, offset=self.offset) for d in np.ravel(self.degree)]

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        powers = [(measured + self.offset) ** int(d) for d in np.ravel(self.degree)]
        return namespace(powers).stack(powers)


class _Decaying(Kernel):
    """Kernels that fall from 1 with distance, at the rates `omega`."""

    omega: Any

    _positive: ClassVar[tuple[str, ...]] = ("omega",)
    _arrays = ("omega",)

    @property
    def _count(self) -> int:
        return sum(map(np.size, jax.tree.leaves(self.omega, lambda x: x is None)))

    def _cast(self, dtype: Any) -> Self:
        omega = (kernel := super()._cast(dtype)).omega
        if omega.ndim > 1 or omega.size == 0:
            raise ValueError(f"omega must be one rate or a list of rates, not shape {omega.shape}.")
        return kernel._replace(omega=omega.reshape(-1))

    def _in_turns(self) -> tuple[Kernel, int]:
        def repeated(value: Any) -> jax.Array:
            return jnp.broadcast_to(value, (self._count, *value.shape))

        return jax.tree.map(repeated, self)._replace(omega=self.omega[:, None]), self._count

    def _labels(self) -> list[str]:
        return [self._label(omega) for omega in entries(self.omega)]

    def _label(self, omega: Any) -> str:
        return label(type(self).__name__.lower(), **self._own() | {"omega": omega})

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        exp = jnp.expm1 if up_to_constant else jnp.exp
        return exp(-_outer(self.omega, measured))


@pytree
class _Stationary(Kind, _Decaying):
    """Decaying functions of a distance. Their rates stretch the same Fourier frequencies."""

    omega: Any

    def _diagonals(self, squared_norms: Any) -> Any:
        shape = self._count, *squared_norms.shape
        return namespace(squared_norms).ones(shape, squared_norms.dtype)

    def _stretches(self, unit: Any) -> jax.Array:
        """What each kernel multiplies its `_frequencies` by, for a distance times `unit`."""
        raise NotImplementedError

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        angles = frequencies @ pairs.scaled(pairs.X - pairs.Z).T  # type: ignore[operator]
        return 1, _outer(self._stretches(pairs.units.get(self._measure, 1)), angles)


def _outer(rates: jax.Array, measured: jax.Array) -> jax.Array:
    return rates.reshape(-1, *[1] * measured.ndim) * measured


@pytree
class Gaussian(_Stationary):
    """exp(-omega ||x - z||^2). A list of rates stands for several kernels of a bank.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Gaussian([0.1, 1])).names
    ('all: gaussian(omega=0.1)', 'all: gaussian(omega=1)')
    """

    _measure = SQUARED_DISTANCE

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> jax.Array:
        return jax.random.normal(key, (rank, row.shape[1]), row.dtype)

    def _stretches(self, unit: Any) -> jax.Array:
        return root(2 * self.omega * unit)


@pytree
class Laplacian(_Stationary):
    """exp(-omega ||x - z||_1). A list of rates stands for several kernels of a bank.

    >>> from ltk_jax.kernels import make_bank
    >>> make_bank([[1.0], [2.0]], Laplacian(2)).names
    ('all: laplacian(omega=2)',)
    """

    _measure = MANHATTAN_DISTANCE

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> jax.Array:
        return jax.random.cauchy(key, (rank, row.shape[1]), row.dtype)

    def _stretches(self, unit: Any) -> jax.Array:
        return self.omega * unit


# For each nu, the coefficient of t and of t^2 in front of exp(-t), and of t^2 in the series at 0.
_MATERN = {0.5: (0, 0, 0), 1.5: (1, 0, -1 / 2), 2.5: (1, 1 / 3, -1 / 6)}


def _distance(squares: jax.Array) -> jax.Array:
    return jnp.minimum(root(squares), 1000)  # exp(-t) is 0 long before, and inf times that is NaN.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _matern(nu: float, up_to_constant: bool, squares: jax.Array) -> jax.Array:
    """As a function of t^2. The root has no derivative at 0, yet these kernels do."""
    (first, second, curvature), t = _MATERN[nu], _distance(squares)
    values = jnp.expm1(-t) if up_to_constant else jnp.exp(-t)
    values += t * jnp.exp(-t) * (first + second * t)
    is_close = squares < jnp.finfo(t.dtype).eps
    return jnp.where(is_close, curvature * squares, values) if up_to_constant else values


@_matern.defjvp
def _matern_jvp(nu: float, up_to_constant: bool, primals: Any, tangents: Any) -> Any:
    (_, second, curvature), t = _MATERN[nu], _distance(*primals)
    slope = (curvature - second * t / 2) * jnp.exp(-t)
    return _matern(nu, up_to_constant, *primals), slope * tangents[0]


@pytree
class Matern(_Stationary):
    """`matern`, with omega = 1 / length scale. A list of rates stands for several kernels.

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

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> jax.Array:
        # Student's t, with 2 nu degrees of freedom.
        width = row.shape[1]
        draws = jax.random.normal(key, (rank, width + round(2 * self.nu)), row.dtype)
        return draws[:, :width] / jnp.sqrt(jnp.mean(draws[:, width:] ** 2, axis=1, keepdims=True))

    def _stretches(self, unit: Any) -> jax.Array:
        return self.omega * root(jnp.asarray(unit, self.omega.dtype))

    def _label(self, omega: Any) -> str:
        return label("matern", omega=omega, nu=self.nu)

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        if self.nu == 0.5:
            return super()._values(root(measured), up_to_constant)
        squares = _outer(2 * float(self.nu) * self.omega**2, measured)
        return _matern(self.nu, up_to_constant, squares)


@pytree
class White(Kind):
    """1 where two rows are identical, and otherwise 0: a part of y that only a row's copies share.

    >>> White()([[1.0], [2.0], [1.0]], [[1.0]]).tolist()
    [[1.0], [0.0], [1.0]]
    """

    _measure = MANHATTAN_DISTANCE

    def _values(self, measured: jax.Array, up_to_constant: bool) -> jax.Array:
        return (measured == 0).astype(measured.dtype)[None]


_SECONDS = {"days": 86400, "hours": 3600, "seconds": 1}


@pytree
class Periodic(_Decaying):
    """exp(-2 omega sum_j sin^2(pi (x_j - z_j) / period)).

    Attributes:
        period: In the columns' own units, whatever `scale` they are given. For dates it is a
            duration, such as a `datetime.timedelta`, and is then held in seconds.
        omega: 1 / length scale^2. A list of rates stands for several kernels of a bank.

    >>> print(Periodic(7)([[0.0]], [[3.5], [14.0]]).round(3))
    [[0.135 1.   ]]
    >>> Periodic(datetime.timedelta(weeks=1))
    periodic(period=7 days, omega=1)
    """

    period: Any
    omega: Any = 1.0
    _is_duration: bool = static(default=False)

    _positive = "period", "omega"

    def __post_init__(self) -> None:
        if isinstance(self.period, datetime.timedelta | np.timedelta64):
            object.__setattr__(self, "period", in_seconds(self.period))
            object.__setattr__(self, "_is_duration", True)

    def _resolve(self, header: Header) -> Self:
        for name, is_time in zip(header.names or (), header.is_time or (), strict=False):
            if is_time != self._is_duration:
                raise ValueError(
                    f"Column {name!r} holds {'dates' if is_time else 'numbers'}, so its period "
                    f"must be {'a duration, such as timedelta(7)' if is_time else 'a number'}. "
                    "Choose a kernel's columns with .on(...)."
                )
        return self

    def _own_faults(self) -> dict[str, Any]:
        return {"period must be above 0.": self.period <= 0}

    def _label(self, omega: Any) -> str:
        period = entries(self.period)[0]
        if self._is_duration and not isinstance(period, str):
            unit = next((x for x, size in _SECONDS.items() if period >= size), "seconds")
            period = f"{shown(period / _SECONDS[unit])} {unit}"
        return label("periodic", period=period, omega=omega)

    def _measured(self, pairs: RowPairs) -> jax.Array:
        if pairs.Z is None:
            return jnp.zeros(pairs.shape, pairs.X.dtype)

        def term(difference: jax.Array) -> jax.Array:
            turns = difference / self.period
            return 2 * jnp.sin(jnp.pi * (turns - jnp.round(turns))) ** 2

        return sum_over_columns(term, pairs.X, pairs.Z)

    # It is a Gaussian, at the rate omega / 2, of each column's point on a circle.

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> jax.Array:
        return jax.random.normal(key, (rank, 2 * row.shape[1]), row.dtype)

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        phases = 2 * jnp.pi / self.period * (pairs.X - pairs.Z)  # type: ignore[operator]
        circle = jnp.hstack([jnp.cos(phases), jnp.sin(phases)])
        return 1, _outer(root(self.omega), frequencies @ circle.T)
