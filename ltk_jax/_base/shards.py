"""Inside `jax.shard_map`, each shard's fit is traced as if it were the only one.

There an array's type says over which axes of the mesh it varies, and a loop may not start from a
constant and go on with a shard's data. No solver communicates, so none needs those types: they are
taken off its arguments, and put on its results.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jaxlib
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

P = ParamSpec("P")
T = TypeVar("T")

# An empty array that leaves `shard_map` crashes this compiler, so derivatives save no arrays there.
_EMPTY_RESIDUALS_CRASH = jaxlib.__version__.startswith("0.11.")


def _varying(array: Any) -> frozenset[str]:
    is_traced = isinstance(array, jax.core.Tracer)
    return jax.typeof(array).manual_axis_type.varying if is_traced else frozenset()


def _toggled_type(given: Any, *, axes: frozenset[str]) -> Any:
    manual = given.manual_axis_type.update(varying=given.manual_axis_type.varying ^ axes)
    sharding = given.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # A constant has none.
    return given.update(manual_axis_type=manual, sharding=sharding)


# The identity, with each of `axes` added to the type or taken off it. Unlike `pcast` it is its own
# transpose, so the shards' cotangents stay apart.
_toggle = Primitive("ltk_toggle_varying")
_toggle.def_abstract_eval(_toggled_type)
mlir.register_lowering(_toggle, lambda _, array, axes: [array])
ad.deflinear2(_toggle, lambda cotangent, _, axes: [_toggle.bind(cotangent, axes=axes)])
batching.defvectorized(_toggle)


def shard_by_shard(function: Callable[P, T]) -> Callable[P, T]:
    """For use under `jit`: the results of `function` vary wherever any of its arguments does."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        axes = frozenset().union(*map(_varying, jax.tree.leaves((args, kwargs))))
        if not axes:
            return function(*args, **kwargs)

        def hide(leaf: Any) -> Any:
            if not isinstance(leaf, jax.core.Tracer):
                return leaf
            # The transpose of this cast sums the derivatives of an argument that the shards share.
            leaf = jax.lax.pcast(leaf, tuple(axes - _varying(leaf)), to="varying")
            return _toggle.bind(leaf, axes=axes)

        def show(leaf: Any) -> Any:
            return _toggle.bind(leaf, axes=axes - _varying(leaf))

        positional, named = jax.tree.map(hide, (args, kwargs))
        call = functools.partial(function, *positional, **named)
        return jax.tree.map(show, jax.checkpoint(call)() if _EMPTY_RESIDUALS_CRASH else call())

    return wrapped
