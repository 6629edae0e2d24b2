"""Loops over single numbers, at the speed of C on a CPU.

XLA runs a loop by dispatching each operation of each turn, at some tens of nanoseconds apiece. From
jaxlib 0.12, a nest of loops that holds only slices and arithmetic becomes one function instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax import lax

from ltk_jax._base.compiling import is_eager, n_devices

ARE_QUICK = tuple(map(int, jaxlib.__version__.split(".")[:2])) >= (0, 12)


def suit(array: Any) -> bool:
    """Whether they are quick on this array. They suit neither an accelerator nor a batch."""
    config: Any = jax.config
    if not (ARE_QUICK and is_eager()) or config.jax_disable_jit or n_devices() > 1:
        return False
    devices = array.devices() if isinstance(array, jax.Array) else jax.devices()[:1]
    return [device.platform for device in devices] == ["cpu"]


def at(array: jax.Array, *index: Any) -> jax.Array:
    """`array[index]`, for indices that are not negative."""
    rest = array.shape[len(index) :]
    start = *index, *(0 * index[0] for _ in rest)
    sizes = *(1 for _ in index), *rest
    return lax.dynamic_slice(array, start, sizes, allow_negative_indices=False).reshape(rest)


def tabulated(value: Callable[[jax.Array], jax.Array], count: Any, rest: jax.Array) -> jax.Array:
    """`value(j)` for each j below `count`, and `rest` from there on."""
    return lax.fori_loop(np.int32(0), count, lambda j, whole: put(whole, value(j), j), rest)


def put(array: jax.Array, value: jax.Array, *index: Any) -> jax.Array:
    """`array.at[index].set(value)`, likewise."""
    start = *index, *(0 * index[0] for _ in value.shape)
    value = value.reshape((1,) * len(index) + value.shape)
    return lax.dynamic_update_slice(array, value, start, allow_negative_indices=False)
