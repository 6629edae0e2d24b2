"""The library's conventions for JAX: how classes become pytrees and functions get compiled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

P = ParamSpec("P")
T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field of a `pytree` as structure: hashable, and a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX can trace, batch and differentiate."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Trace `function` with exact matrix products, which accelerators round by default."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def compiled(*static_names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` at full precision, with the named arguments static."""
    return lambda function: jax.jit(full_precision(function), static_argnames=static_names)


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def divide(numerator: Any, denominator: Any) -> jax.Array:
    """A quotient that is 0, with finite derivatives, where the denominator is 0."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def root(square: jax.Array) -> jax.Array:
    """A square root that is 0, with finite derivatives, at and below 0. NaN stays NaN."""
    vanishes = square <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, square)))
