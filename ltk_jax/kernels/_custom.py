"""Kernels from a function of two rows."""

import functools
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.inputs import cast
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._kernel import Kernel, label
from ltk_jax.kernels._measures import RowPairs, rounded

# Intermediate arrays of this many entries count as small.
CHUNK_ENTRIES = 2**21


@pytree
class Custom(Kernel):
    """`f(x, z, **parameters)`, which gives one number from two rows (d,), in `jax.numpy`.

    `f` must be positive semidefinite. It is static under `jit`, so define it once: each new
    function compiles anew. Each parameter is a positive number, or an array of them.

    >>> def cauchy(x, z, omega):
    ...     return 1 / (1 + omega * jnp.sum((x - z) ** 2))
    >>> kernel = Custom(cauchy, omega=3.0)
    >>> kernel, kernel([[0.0]], [[0.0], [1.0]]).tolist()
    (cauchy(omega=3), [[1.0, 0.25]])
    """

    f: Callable[..., Any] = static()
    _parameters: dict[str, Any]

    def __init__(self, f: Callable[..., Any], **parameters: Any) -> None:
        if not callable(f):
            raise ValueError(f"f must be a function f(x, z, **parameters), not {f!r}.")
        held = parameters.pop("_parameters", {})  # as JAX and saved files pass them
        object.__setattr__(self, "f", f)
        object.__setattr__(self, "_parameters", dict(sorted((held | parameters).items())))

    @property
    def parameters(self) -> dict[str, Any]:
        """Their values, by name."""
        return dict(self._parameters)

    def _own(self) -> dict[str, Any]:
        return self._parameters

    def _role(self, name: str) -> Literal["positive"]:
        return "positive"

    def _cast(self, dtype: Any) -> Self:
        own = {name: cast(value, name, dtype) for name, value in self._parameters.items()}
        return self._replace(_parameters=own)

    def _own_faults(self) -> dict[str, Any]:
        return {f"{name} must be above 0.": (x <= 0).any() for name, x in self._own().items()}

    def _labels(self) -> list[str]:
        return [label(getattr(self.f, "__name__", "custom"), **self._parameters)]

    def _measured(self, pairs: RowPairs) -> jax.Array:
        rows = pairs.map(lambda rows: rounded(pairs.scaled(rows)), None)
        return on_pairs(functools.partial(self.f, **self._parameters), rows.X, rows.Z)


def on_pairs(function: Callable[..., Any], X: jax.Array, Z: jax.Array | None) -> jax.Array:
    """`function(x, z)` for each pair of rows, or with no Z for each row and itself."""

    def entry(x: jax.Array, z: jax.Array) -> jax.Array:
        value = jnp.asarray(function(x, z))
        if value.size != 1:
            raise ValueError(
                "A kernel's function must give one number for two rows, but gave shape "
                f"{value.shape}. Sum over the columns, and over any array of parameters."
            )
        return value.reshape(()).astype(x.dtype)

    if Z is None:
        return jax.vmap(entry)(X, X)
    return by_rows(lambda x: jax.vmap(entry, (None, 0))(x, Z), X, Z.size)


def by_rows(row: Callable[[jax.Array], jax.Array], X: jax.Array, entries: int) -> jax.Array:
    """`row` on each row of X, a few at a time, given that one takes `entries` of memory."""
    if len(X) * entries <= CHUNK_ENTRIES:
        return jax.vmap(row)(X)
    batch = max(CHUNK_ENTRIES // entries, 1)
    return lax.map(jax.checkpoint(row, prevent_cse=False), X, batch_size=batch)
