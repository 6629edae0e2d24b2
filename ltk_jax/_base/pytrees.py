"""How classes become pytrees, and what is done to pytrees as a whole."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field of a `pytree` as structure: hashable, and a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make a class an immutable dataclass that JAX can trace, batch and differentiate."""
    has_own_init = "__init__" in vars(cls) or hasattr(cls, "__post_init__")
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
        values = zip(moving + fixed, (*children, *structure[1:]), strict=True)
        if has_own_init:
            return cls(**dict(values))
        vars(self := object.__new__(cls)).update(values)  # A frozen `__init__` is far slower.
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


class FieldsOnly:
    """A dataclass that is pickled and copied without what its cached properties hold."""

    def __getstate__(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}  # type: ignore[arg-type]


def with_leaves(tree: T, replacements: dict[int, Any]) -> T:
    """`tree` with some leaves replaced, by their places in `jax.tree.leaves`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [replacements.get(i, x) for i, x in enumerate(leaves)])


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
