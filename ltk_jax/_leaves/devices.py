"""Who works on which leaf: under `jax.set_mesh`, the mesh's devices take turns."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


class Team(NamedTuple):
    """The devices, over all processes. With none but None, JAX's default device does the work."""

    devices: list[Any]

    def is_local(self, device: Any) -> bool:
        return device is None or device.process_index == jax.process_index()

    def copies(self, tree: T) -> dict[Any, T]:
        """`tree` on each device of this process."""
        return {x: jax.device_put(tree, x) for x in self.devices if self.is_local(x)}

    def turns(self, count: int) -> list[tuple[int, Any]]:
        """Of `count` jobs, those of this process, each with its device."""
        turns = ((j, self.devices[j % len(self.devices)]) for j in range(count))
        return [turn for turn in turns if self.is_local(turn[1])]

    def summed(self, tree: T) -> T:
        """The sum of every process's `tree`."""
        if len({x and x.process_index for x in self.devices}) == 1:
            return tree
        return jax.tree.map(lambda x: x.sum(axis=0), multihost_utils.process_allgather(tree))


@contextlib.contextmanager
def team() -> Iterator[Team]:
    """Within it there is no mesh, so that a program runs on the one device that holds its input."""
    mesh = jax.sharding.get_mesh()
    with jax.set_mesh(None):
        yield Team([None] if mesh.empty else np.ravel(mesh.devices).tolist())
