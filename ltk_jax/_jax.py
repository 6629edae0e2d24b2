"""The library's conventions for JAX: how classes become pytrees and functions get compiled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

P = ParamSpec("P")
T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field of a `pytree` as structure: hashable, and a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX can trace, batch and differentiate."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    moving = [field.name for field in fields if field.name not in fixed]

    # Under `register_dataclass`, two classes with the same fields have equal structures, and `jit`
    # may run one's program for the other. So the class itself is part of the static data.
    def flatten(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, x) for x in moving], (cls, *(getattr(self, x) for x in fixed))

    def flatten_with_keys(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, moving), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        return cls(**dict(zip(moving + fixed, (*children, *structure[1:]), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Trace `function` with exact matrix products, which accelerators round by default.

    Only float32 is ever rounded. Float64 must not ask for "highest": on a CPU, JAX 0.12 then takes
    up to twenty times as long over a product with a vector.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        dtypes = {leaf.dtype for leaf in jax.tree.leaves((args, kwargs)) if hasattr(leaf, "dtype")}
        sizes = {dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}
        with jax.default_matmul_precision("default" if sizes == {8} else "highest"):
            return function(*args, **kwargs)

    return wrapped


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` under `full_precision`, where one of them is large and the other thin.

    A CPU rounds no product, so there float32 too can avoid the cost of asking. The choice is made
    on lowering, which keeps a program that is exported for an accelerator exact.
    """
    if jnp.result_type(left, right) == jnp.float64:
        return left @ right
    unasked = functools.partial(jnp.matmul, precision="default")
    return jax.lax.platform_dependent(left, right, cpu=unasked, default=jnp.matmul)


def with_leaves(tree: T, replacements: dict[int, Any]) -> T:
    """`tree` with some leaves replaced, by their places in `jax.tree.leaves`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [replacements.get(i, x) for i, x in enumerate(leaves)])


def _sharded_automatically(function: Callable[P, T]) -> Callable[P, T]:
    """For use under `jit`: on a mesh with explicit axes, leave the partitioning to the compiler."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves = jax.tree.leaves((args, kwargs))
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in traced.values()]
        meshes.append(jax.sharding.get_abstract_mesh())
        mesh = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
        if mesh is None:
            return function(*args, **kwargs)

        def call(traced: dict[int, jax.Array]) -> T:
            positional, named = with_leaves((args, kwargs), traced)
            return function(*positional, **named)

        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call, out_sharding=PartitionSpec())(traced)

    return wrapped


def compiled(*static_names: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` at full precision, with the named arguments static."""
    return lambda function: jax.jit(
        full_precision(_sharded_automatically(function)), static_argnames=static_names
    )


def n_devices() -> int:
    """How many devices the mesh of `jax.set_mesh` has; without one, 1."""
    return max(1, jax.sharding.get_abstract_mesh().size)


def spread_over_devices(batch: jax.Array) -> jax.Array:
    """Inside a `compiled` function: shard the first axis over the mesh of `jax.set_mesh`."""
    axes = jax.sharding.get_abstract_mesh().auto_axes
    return jax.lax.with_sharding_constraint(batch, PartitionSpec(axes)) if axes else batch


def after(earlier: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, but not until `earlier` has been computed.

    In jaxlib 0.10 a batched LAPACK call holds a CPU thread while it waits for the others, so on two
    cores two such calls at once never return. XLA drops barriers, but keeps a product with zero.
    """
    return value + 0 * jnp.nan_to_num(jax.lax.stop_gradient(earlier).ravel()[0])


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def map_rows(
    function: Callable[[jax.Array], jax.Array], rows: jax.Array, tile: int, axis: int
) -> jax.Array:
    """`function(rows)`, `tile` rows at a time. They lie along `axis` of its result.

    The last tile overlaps the one before, so one program serves all, and nothing is concatenated.
    Reverse mode recomputes each tile.
    """
    if len(rows) <= tile:
        return function(rows)
    function = jax.checkpoint(function, prevent_cse=False)
    part = jax.eval_shape(function, rows[:tile])
    shape = (*part.shape[:axis], len(rows), *part.shape[axis + 1 :])

    def fill(turn: jax.Array, whole: jax.Array) -> jax.Array:
        values = function(jax.lax.dynamic_slice_in_dim(rows, turn * tile, tile))
        return jax.lax.dynamic_update_slice_in_dim(whole, values, turn * tile, axis)

    return jax.lax.fori_loop(0, -(-len(rows) // tile), fill, jnp.zeros(shape, part.dtype))


def divide(numerator: Any, denominator: Any) -> jax.Array:
    """A quotient that is 0, with finite derivatives, where the denominator is 0."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def root(square: jax.Array) -> jax.Array:
    """A square root that is 0, with finite derivatives, at and below 0. NaN stays NaN."""
    vanishes = square <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, square)))
