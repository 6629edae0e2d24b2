"""From what users hold to arrays, and from bad values to messages.

Shapes are checked in Python, so they always raise. Values are checked inside the compiled
function, which returns `Faults`: an eager caller gets the first as a `ValueError`, and a traced
one gets a status or NaN.
"""

import functools
import inspect
import math
import operator
import os
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, namespace
from ltk_jax._base.compiling import compiled, is_eager

T = TypeVar("T")

# An integer less its remainder by this is exact in the float of its own width.
_LOW_DIGITS = 2**11

_ALIGNMENT, _LARGE_BYTES = 64, 2**22

# Each message with a flag that is true where it applies. A plain dict would lose its order,
# and so its priorities, on leaving `jit`.
Faults = OrderedDict[str, jax.Array]

# A sum of some hundreds of terms strays over fewer machine epsilons than this.
_ROUNDING_STEPS = 16


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the nearest caller outside this package."""
    package, level, frame = str(Path(__file__).parents[1]) + os.sep, 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


@functools.cache
def _warn_once_of_lost_float64() -> None:
    warn(
        "float64 input is being computed in float32. To keep its precision, start your program "
        'with: jax.config.update("jax_enable_x64", True)'
    )


def _as_real(value: Any, name: str) -> Any:
    """A JAX or NumPy array of booleans, integers or floats, copied only if it must be."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        if isinstance(value, list | tuple) and is_traced(value):
            value = jnp.asarray(value)
        if not isinstance(value, jax.Array):
            if value is None or hasattr(value, "toarray"):
                raise TypeError("got None" if value is None else "it is sparse: call .toarray()")
            if np.ma.is_masked(value):
                raise TypeError("it has masked entries: drop or fill them")
            value = np.asarray(value)
            if value.dtype.kind in "OUS":
                value = value.astype(float)
        if not (value.dtype.kind in "biu" or jnp.issubdtype(value.dtype, jnp.floating)):
            raise TypeError(f"its dtype is {value.dtype}")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers with none missing ({error})."
        ) from None
    return value


def _float_dtype(array: Any) -> np.dtype:
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    narrow = floating and array.dtype.itemsize <= 4
    dtype = np.dtype(np.float32) if narrow else jax.dtypes.canonicalize_dtype(np.float64)
    if floating and not narrow and dtype != np.float64:
        _warn_once_of_lost_float64()
    return dtype


def as_float(value: Any, name: str) -> jax.Array:
    """The array that sets a computation's dtype: float32 or float64, as JAX would give it.

    It may share the caller's memory, so keep only a `private_copy` of it.
    """
    array = _as_real(value, name)
    dtype = _float_dtype(array)
    if isinstance(array, jax.Array):
        return cast(array, name, dtype)
    # Unlike `jnp.asarray`, this shares the memory of a suitably aligned NumPy array.
    return jax.device_put(_aligned(array, dtype))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array whose memory a CPU device can share."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _aligned(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy asks for large pages, so its copy of a large array is five times as quick as JAX's."""
    if array.nbytes < _LARGE_BYTES or jax.default_backend() != "cpu":
        return array.astype(dtype, copy=False)
    if array.dtype == dtype and array.flags.c_contiguous and not array.ctypes.data % _ALIGNMENT:
        return array
    np.copyto(copy := aligned_empty(array.shape, dtype), array, casting="unsafe")
    return copy


def private_copy(tree: T) -> T:
    """With arrays that no later change to the caller's can reach. Even JAX's may be NumPy's."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and not is_traced(leaf):
            if all(device.platform == "cpu" for device in leaf.devices()):
                return jax.block_until_ready(jnp.copy(leaf))
            return jax.block_until_ready(leaf)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copy, tree)


def as_shifted(
    value: Any, name: str, dtype: Any = None, origin: Any = None, counted: Any = True
) -> tuple[Any, Any]:
    """`value - origin` and `origin`, in floats, with the digits that narrowing first would lose.

    By default each column's origin is the point nearest to 0 in the range of its `counted` rows,
    so no such entry grows; and the dtype is that of `as_float`. NumPy's arrays stay NumPy's.
    """
    array = _as_real(value, name)
    dtype = _float_dtype(array) if dtype is None else np.dtype(dtype)
    if namespace(array) is jnp:
        return _shift_on_device(array, origin, counted, dtype=dtype)
    with np.errstate(all="ignore"):  # Bad values are reported by name.
        if is_traced(origin, counted):
            return _shift_parts(*_high_and_low(array, dtype), origin, counted)
        origin, counted = jax.tree.map(np.asarray, (origin, counted))
        return _shift(array, origin, counted, dtype)


def _high_and_low(array: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Two arrays of `dtype` whose exact sum is `array`, or as near as two can come."""
    low = np.zeros((), dtype)
    if array.dtype.kind in "iu" and array.dtype.itemsize >= 4:
        low = array % _LOW_DIGITS
        array = (array - low).astype(f"float{8 * array.dtype.itemsize}")
    high = array.astype(dtype, copy=False)
    if array.dtype.itemsize <= dtype.itemsize:
        return high, low.astype(dtype)
    return high, (constant(array - high) + low).astype(dtype)


def _shift_parts(high: Any, low: Any, origin: Any, counted: Any) -> tuple[Any, Any]:
    if origin is None:
        xp, rounded = namespace(high, counted), constant(high + low)
        axis = 0 if rounded.ndim else None
        least = xp.min(xp.where(counted, rounded, np.inf), axis=axis, initial=np.inf)
        most = xp.max(xp.where(counted, rounded, -np.inf), axis=axis, initial=-np.inf)
        origin = xp.minimum(xp.maximum(least, 0), most)
        origin = xp.where(xp.isfinite(origin), origin, 0)
    return (high - origin) + low, origin


def _shift(array: Any, origin: Any, counted: Any, dtype: np.dtype) -> tuple[Any, Any]:
    return _shift_parts(*_high_and_low(array, dtype), origin, counted)


_shift_on_device = compiled("dtype")(_shift)


def cast(value: Any, name: str, dtype: Any) -> Any:
    """`value` as an array of exactly `dtype`, so that 1, 1.0 and an array share one program."""
    array = _as_real(value, name)
    if not isinstance(array, jax.Array):
        return array.astype(dtype, copy=False)
    if array.dtype == dtype and not jax.typeof(array).weak_type:
        return array
    return jax.lax.convert_element_type(array, dtype)


def cast_scalar(value: Any, name: str, dtype: Any) -> Any:
    """`cast` for a single number."""
    array = cast(value, name, dtype)
    if array.ndim != 0:
        raise ValueError(
            f"{name} must be one number, not an array of shape {array.shape}. "
            "To try several values, use jax.vmap or a loop."
        )
    return array


def as_count(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    """A size that fixes a program's shapes."""
    kind = "a positive integer" if (least, most) == (1, None) else "an integer"
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(
            f"{name} must be {kind}, and static under jit since it fixes shapes, not {value!r}."
        ) from None
    if number < least or (most is not None and number > most):
        wanted = f"at least {least}" if most is None else f"between {least} and {most}"
        raise ValueError(f"{name} must be {wanted}: give {kind}, not {number}.")
    return number


def cast_leaves(tree: T, name: str, dtype: Any) -> T:
    """`cast` for every numeric parameter of a loss, a constraint or a family."""
    return jax.tree.map(lambda leaf: cast(leaf, name, dtype), tree)


def not_finite(array: jax.Array) -> jax.Array:
    """Whether any entry is NaN or infinite."""
    return ~namespace(array).isfinite(array).all()


def any_fault(faults: Faults) -> Any:
    """Whether any of the messages applies."""
    return functools.reduce(operator.or_, faults.values(), np.asarray(False))


def raise_first(faults: Faults) -> None:
    """Raise the first message that applies, unless the flags are being traced."""
    if not is_traced(faults):
        for message, applies in faults.items():
            if np.asarray(applies):
                raise ValueError(message)


def screened(faults: Faults) -> Faults:
    """An eager call raises here, so that its program need not check. Others get `faults` back."""
    if not is_eager():
        return faults
    raise_first(faults)
    return Faults()


def constant_columns(X: Any) -> Any:
    """Which columns of X (m, d) differ by no more than rounding, as a sum of shares does: (d,).

    X is a NumPy or a JAX array of floats, as yet unshifted. A column that was computed in float32
    is known by its values, which are neighbours in that type, even after it was widened or written
    out as text. Whole numbers and large times are exact, so they never count as such.
    """
    xp = X.__array_namespace__()
    ordered = xp.sort(X, axis=0)
    low, high, steps = ordered[0], ordered[-1], xp.diff(ordered, axis=0)
    size = xp.maximum(abs(low), abs(high))
    least = xp.min(xp.where(steps > 0, steps, xp.inf), axis=0, initial=xp.inf)
    single, double = (float(np.finfo(dtype).eps) * size for dtype in (np.float32, np.float64))
    was_single = (single / 4 <= least) & (least <= 1.5 * single) & (least < 1)
    return high - low <= _ROUNDING_STEPS * xp.where(was_single, single, double)
