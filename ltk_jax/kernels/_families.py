"""Families of kernels G(omega), for `fit_continuous` and `search_kernel`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import namespace, nan_if
from ltk_jax._base.compiling import on_host_if_known
from ltk_jax._base.inputs import Faults, cast, cast_scalar, not_finite, private_copy
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._family_grams import (
    BlockGrams,
    ColumnGrams,
    ExpressionGrams,
    FamilyGrams,
    PointwiseGrams,
    kernel_at,
)
from ltk_jax.kernels._kernel import Kernel, require_single
from ltk_jax.kernels._measures import (
    MANHATTAN_DISTANCE,
    SQUARED_DISTANCE,
    Measure,
    inverse_mean_distances,
    range_faults,
)
from ltk_jax.kernels._rows import (
    Header,
    as_numbers,
    as_rows,
    in_seconds,
    is_narrowed,
    refusal,
    row_faults,
    with_remainders,
    without_rounding_noise,
)
from ltk_jax.kernels._views import Views, padded_views, take_columns

# With more blocks than this, no block's distances are stored.
_STORED_BLOCKS = 16


class KernelFamily(abc.ABC):
    """Kernels with a vector of parameters."""

    @property
    @abc.abstractmethod
    def _size(self) -> int:
        """The number of parameters, after `_cast`."""

    @abc.abstractmethod
    def _cast(self, X: jax.Array) -> Self:
        """With its numbers as arrays of X's dtype, their shapes checked against X."""

    @abc.abstractmethod
    def _faults(self) -> Faults: ...

    @abc.abstractmethod
    def _grams(self, X: jax.Array, Z: jax.Array | None = None) -> FamilyGrams:
        """The family between X and Z, which by default is X."""


def _box_faults(lower: Any, upper: Any, hint: str = "") -> Faults:
    unbounded = "lower and upper must be finite: the search needs a bounded box."
    swapped = f"lower exceeds upper: the bounds are reversed, so swap them.{hint}"
    return Faults({unbounded: not_finite(upper - lower), swapped: (lower > upper).any()})


@on_host_if_known("shape")
def _copy(value: Any, *, shape: tuple[int, ...]) -> Any:
    xp = namespace(value)
    return xp.array(xp.broadcast_to(value, shape))


@on_host_if_known("power")
def _rates_of_widths(narrowest: Any, widest: Any, *, power: int) -> tuple[Any, Faults]:
    message = "Widths must be positive, with narrowest no greater than widest."
    is_ordered = ((narrowest > 0) & (narrowest <= widest)).all()
    return (widest**-power, narrowest**-power), Faults({message: ~is_ordered})


@on_host_if_known("measure", "blocks", "factors")
def _rates_of_rows(
    rows: Any, *, measure: Measure, blocks: Views, factors: tuple[float, float]
) -> tuple[Any, Faults]:
    rates = inverse_mean_distances(rows, measure=measure, views=blocks)
    return (factors[0] * rates, factors[1] * rates), row_faults(rows, "X") | range_faults(rates)


def _checked(bounds: Any, faults: Faults, inputs: Any) -> tuple[jax.Array, jax.Array]:
    refused = refusal(faults)
    return jax.device_put(bounds) if refused is None else nan_if(refused, bounds, inputs)


@pytree
class RateFamily(KernelFamily):
    """exp(-sum_b omega_b D_b), where D_b sums |x_j - t_j|^power over block b's columns."""

    lower: Any
    upper: Any
    blocks: Any = static(default=None)

    _measure: ClassVar[Measure]
    _power: ClassVar[int]

    def __post_init__(self) -> None:
        blocks = self.blocks
        if blocks is None or (isinstance(blocks, str) and blocks == "columns"):
            return
        labels = np.asarray(blocks, dtype=object)
        if labels.ndim != 1 or not all(np.ndim(label) == 0 for label in labels):
            raise ValueError(
                'blocks must be None, "columns", or a flat list with one label for each column, '
                f"such as [0, 0, 1] for two blocks. Got {blocks!r}."
            )
        object.__setattr__(self, "blocks", tuple(np.asarray(blocks).tolist()))

    @classmethod
    def from_widths(cls, narrowest: Any, widest: Any, blocks: Any = None) -> Self:
        """The family whose widths sigma lie between two bounds, each one number or (P,).

        The rate is 1 / sigma^2 for a Gaussian and 1 / sigma for a Laplacian. `widest` may be `inf`.

        >>> family = GaussianFamily.from_widths(0.5, 4)
        >>> float(family.lower), float(family.upper)
        (0.0625, 4.0)
        """
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        widths = cast(narrowest, "narrowest", dtype), cast(widest, "widest", dtype)
        return cls(*_checked(*_rates_of_widths(*widths, power=cls._power), widths), blocks)

    @classmethod
    def from_data(cls, X: Any, blocks: Any = None) -> Self:
        """The family that runs from nearly constant to nearly the identity on the rows X (m, d).

        With s_b the mean distance in block b, the bounds are 0.01 / (P s_b) and 10 r / s_b, where
        r is m^(2/d) for a Gaussian and m^(1/d) for a Laplacian: roughly how much closer than
        average a nearest neighbour is. A constant block gets the rate 0.

        >>> family = GaussianFamily.from_data([[0.0, 5.0], [2.0, 5.0]], blocks="columns")
        >>> family.lower.round(6).tolist(), family.upper.round(6).tolist()
        ([0.0025, 0.0], [10.0, 0.0])
        """
        rows = _training_rows(X)
        (m, d), views = rows.shape, cls(0, 0, blocks)._columns_of_blocks(rows.shape[1])
        rows = without_rounding_noise(with_remainders(X) if is_narrowed(X, rows.dtype) else rows, X)
        factors = 0.01 / len(views), 10 * m ** (cls._power / d)
        bounds, faults = _rates_of_rows(rows, measure=cls._measure, blocks=views, factors=factors)
        return cls(*_checked(bounds, faults, rows), blocks)

    def _columns_of_blocks(self, width: int) -> Views:
        index = self._block_of_column(width)
        return tuple(tuple(np.flatnonzero(index == b).tolist()) for b in range(index.max() + 1))

    def _block_of_column(self, width: int) -> np.ndarray:
        if self.blocks is None:
            return np.zeros(width, np.int32)
        if self.blocks == "columns":
            return np.arange(width, dtype=np.int32)
        if len(self.blocks) != width:
            raise ValueError(
                f"blocks has {len(self.blocks)} labels but X has {width} columns: give each "
                'column the label of its block, or pass "columns" for one rate per column.'
            )
        return np.unique(self.blocks, return_inverse=True)[1].astype(np.int32)

    @property
    def _size(self) -> int:
        return len(self.lower)

    def _cast(self, X: jax.Array) -> Self:
        count = int(self._block_of_column(X.shape[1]).max()) + 1

        def bound(name: str) -> Any:
            value = cast(getattr(self, name), name, X.dtype)
            if value.shape not in ((), (1,), (count,)):
                raise ValueError(
                    f"{name} must be one number, or one for each of the {count} block(s), but has "
                    f'shape {value.shape}. For one rate per column, pass blocks="columns".'
                )
            return _copy(value, shape=(count,))

        return dataclasses.replace(self, lower=bound("lower"), upper=bound("upper"))

    def _faults(self) -> Faults:
        negative = "A bound is negative. Rates are 0 or more, as in exp(-omega * distance)."
        hint = f" The widest kernel has the lowest rate; see {type(self).__name__}.from_widths."
        return Faults(
            {
                negative: ((self.lower < 0) | (self.upper < 0)).any(),
                **_box_faults(self.lower, self.upper, hint),
            }
        )

    def _grams(self, X: jax.Array, Z: jax.Array | None = None) -> FamilyGrams:
        index = self._block_of_column(X.shape[1])
        if index.max() >= _STORED_BLOCKS:
            return ColumnGrams(X, Z, jnp.asarray(index), self._power)
        # Blocks are padded to one width with a column that reads as 0, so one loop serves them all.
        columns = padded_views(self._columns_of_blocks(len(index)), len(index))

        def distances(block: jax.Array) -> jax.Array:
            x, z = (take_columns(rows, block) for rows in (X, X if Z is None else Z))
            return self._measure.pairs(x, z)

        return BlockGrams(jax.lax.map(distances, columns))


@pytree
class GaussianFamily(RateFamily):
    """exp(-sum_b omega_b ||x_b - t_b||^2), with each rate omega_b between two bounds.

    Attributes:
        lower, upper: Bounds on the rates, 0 or more: each one number, or one per block, (P,).
        blocks: None for one rate, "columns" for one per column, or each column's label, (d,).
            Blocks are in the sorted order of their labels. Static under `jit`.

    >>> GaussianFamily(0.01, [10, 100], blocks=[0, 0, 1]).blocks
    (0, 0, 1)
    """

    _measure = SQUARED_DISTANCE
    _power = 2


@pytree
class LaplacianFamily(RateFamily):
    """exp(-sum_b omega_b ||x_b - t_b||_1), with the arguments of `GaussianFamily`.

    >>> float(LaplacianFamily.from_widths(0.5, 4).lower)
    0.25
    """

    _measure = MANHATTAN_DISTANCE
    _power = 1


@pytree
class _UserFamily(KernelFamily):
    fn: Callable[..., Any] = static()

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ValueError(f"fn must be a function fn(omega, x, t), not {self.fn!r}.")

    def _grams(self, X: jax.Array, Z: jax.Array | None = None) -> FamilyGrams:
        return PointwiseGrams(X, X if Z is None else Z, self.fn)


class BoxFamily(KernelFamily):
    """Kernels of any form, with omega between `lower` and `upper`."""

    lower: Any
    upper: Any

    @property
    def _size(self) -> int:
        return len(self.lower)

    def _cast(self, X: jax.Array) -> Self:
        lower, upper = cast(self.lower, "lower", X.dtype), cast(self.upper, "upper", X.dtype)
        count = max(lower.size, upper.size, 1)
        if not {lower.shape, upper.shape} <= {(), (count,)}:
            raise ValueError(
                "lower and upper must each hold one bound per parameter, (P,), but have shapes "
                f"{lower.shape} and {upper.shape}."
            )
        lower, upper = _copy(lower, shape=(count,)), _copy(upper, shape=(count,))
        return dataclasses.replace(self, lower=lower, upper=upper)  # type: ignore[type-var]

    def _faults(self) -> Faults:
        return _box_faults(self.lower, self.upper)


@pytree
class Family(_UserFamily, BoxFamily):
    """Any kernel `fn(omega, x, t)`, with omega in a box.

    Attributes:
        fn: Gives one number from omega (P,) and two rows (d,), in `jax.numpy`. It must be positive
            semidefinite and differentiable in omega throughout the box. Static under `jit`, so
            define it once: each new function compiles anew.
        lower, upper: The box, (P,). Either may be one number; if both are, P is 1.

    >>> import jax.numpy as jnp
    >>> def cauchy(omega, x, t):
    ...     return 1 / (1 + omega[0] * jnp.sum((x - t) ** 2))
    >>> Family(cauchy, [0.01], [100.0]).upper
    [100.0]
    """

    lower: Any
    upper: Any


@pytree
class ExpressionFamily(BoxFamily):
    """A kernel with some of its numbers between bounds. `ExpressionFamily.of` builds one.

    Attributes:
        kernel: The expression, whose other numbers stay as they are.
        names: The names of the numbers that make up omega, in its order.
        lower, upper: The box, (P,).

    >>> from ltk_jax.kernels import Gaussian, Periodic
    >>> family = ExpressionFamily.of(Periodic(5) * Gaussian(0.1), period=(2, 10))
    >>> family.at([7.0])
    periodic(period=7, omega=1) * gaussian(omega=0.1)
    """

    kernel: Kernel
    names: tuple[str, ...] = static()
    lower: Any
    upper: Any

    @classmethod
    def of(cls, kernel: Kernel, /, **bounds: tuple[Any, Any]) -> Self:
        """Each keyword gives (lower, upper) for every number of that name."""
        require_single(kernel, "A family")
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        numbers, boxes = kernel._cast(dtype)._numbers(), []
        known = {number.name for number in numbers}
        if not bounds or not set(bounds) <= known:
            raise ValueError(f"Give bounds for some of {sorted(known)}, not for {list(bounds)}.")
        for name, ends in bounds.items():
            if not isinstance(ends, tuple | list) or len(ends) != 2:
                raise ValueError(f"The bounds of {name} must be (lower, upper), not {ends!r}.")
            owners = [x.owner for x in numbers if x.name == name == "period"]
            kinds = {getattr(owner, "_is_duration", False) for owner in owners} or {False}
            if kinds != {in_seconds(end) is not end for end in ends}:
                raise ValueError(
                    f"The bounds of {name} must be of its own type: durations or numbers."
                )
            box = [cast_scalar(in_seconds(end), name, dtype) for end in ends]
            boxes += [box] * sum(x.value.size for x in numbers if x.name == name)
        return cls(kernel, tuple(bounds), *namespace(boxes).array(boxes).T)

    def at(self, omega: Any) -> Kernel:
        """The kernel at omega (P,), such as a row of a fit's `params`."""
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        if (omega := cast(omega, "omega", dtype)).shape != (self._size,):
            raise ValueError(f"omega must have shape ({self._size},), not {omega.shape}.")
        return kernel_at(self.kernel._cast(dtype), self.names, omega)

    def _cast(self, X: jax.Array) -> Self:
        kernel = self.kernel._cast(X.dtype)._resolve(Header(X.shape[1]))
        return dataclasses.replace(super()._cast(X), kernel=private_copy(kernel))

    def _faults(self) -> Faults:
        return super()._faults() | kernel_at(self.kernel, self.names, self.lower)._faults()

    def _grams(self, X: jax.Array, Z: jax.Array | None = None) -> FamilyGrams:
        return ExpressionGrams(X, X if Z is None else Z, self.kernel, self.names)


@pytree
class FiniteFamily(_UserFamily):
    """The kernels `fn(omega, x, t)` at each omega of a list. Only those in use are stored.

    Attributes:
        fn: As in `Family`, but it need not be differentiable.
        params: The omegas, (n, P). A flat list is read as (n, 1).

    >>> import jax.numpy as jnp
    >>> def polynomial(omega, x, t):
    ...     return (1 + x @ t / 10) ** omega[0]
    >>> FiniteFamily(polynomial, [1, 2, 3]).params
    [1, 2, 3]
    """

    params: Any

    @property
    def _size(self) -> int:
        return self.params.shape[1]

    def _cast(self, X: jax.Array) -> Self:
        params = cast(self.params, "params", X.dtype)
        if params.ndim not in (1, 2) or params.size == 0:
            raise ValueError(
                f"params must list at least one omega, (n,) or (n, P), not shape {params.shape}."
            )
        params = _copy(params, shape=params.shape)
        return dataclasses.replace(self, params=params.reshape(len(params), -1))

    def _faults(self) -> Faults:
        return Faults({"params holds NaN or infinity: drop those.": not_finite(self.params)})


def _training_rows(X: Any) -> jax.Array:
    rows = as_rows(X, "X")
    if len(rows) == 0:
        raise ValueError("X has no rows: a family needs at least one training row.")
    return rows


def cast_family(family: Any, X: Any) -> tuple[KernelFamily, jax.Array]:
    """A caller's family and training rows, as arrays whose shapes agree."""
    if not isinstance(family, KernelFamily):
        raise ValueError(
            "family must be a GaussianFamily, LaplacianFamily, ExpressionFamily, Family or "
            f"FiniteFamily from ltk_jax.kernels, not a {type(family).__name__}. It comes before X."
        )
    if isinstance(family, ExpressionFamily):
        family = dataclasses.replace(family, kernel=family.kernel._resolve(Header.of(X)))
        X = as_numbers(X)
    rows = _training_rows(X)
    return family._cast(rows), rows
