"""A fitted function and its variance, whose cost at a row is that of a leaf and the landmarks."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax._base.compiling import compiled
from ltk_jax._base.padding import row_cycle
from ltk_jax._base.pytrees import FieldsOnly, pytree
from ltk_jax._leaves import leaf as programs
from ltk_jax._leaves.leaf import Leaf
from ltk_jax._leaves.partition import Partition
from ltk_jax._leaves.rows import ahead, take, tiles
from ltk_jax._leaves.split import TILE, Split
from ltk_jax.kernels import _pieces

_SMALL_TILE = 32  # new rows
_KEPT_LEAVES = 16


# For a few rows, whose time would go to calling several programs.
_values_at_once = compiled(measures_pairs=True)(Split.values)
_parts_at_once = compiled(measures_pairs=True)(programs.posterior_parts)


@pytree
class LeafFunction(FieldsOnly):
    """f(x) = k(x, leaf) coef + k(x, landmarks) expansion + the linear terms, in x's own leaf.

    Attributes:
        rows: The training rows, as they were given.
        coef: c, (m, k).
        expansions: (leaves, r, k).
        linear: The loadings of the linear terms' features.
    """

    split: Split
    partition: Partition
    rows: Any
    coef: np.ndarray
    expansions: np.ndarray
    linear: np.ndarray

    @functools.cached_property
    def _on_device(self) -> tuple[Split, jax.Array]:
        return jax.device_put((self.split, self.linear.astype(self.split.row_dtype)))

    def __call__(self, X: Any) -> np.ndarray:
        """f at the rows of X, (m', k)."""
        dtype, leaves = self.split.row_dtype, self.partition.sorted(X)
        # Sums in the wider dtype leave a row's value the same in a tile of any size.
        split, linear = self._on_device
        size = min(self.partition.slots.shape[1], TILE)  # The fit compiled this shape.
        if are_few := X.shape[0] < 2 * _SMALL_TILE * len(leaves):
            size = 1 if X.shape[0] == 1 else _SMALL_TILE
        evaluate: Any = _values_at_once if are_few else Split.values

        def results() -> Any:
            for j, rows in leaves:
                slots = self.partition.slots[j]
                coef = np.vstack([self.coef[slots] * (slots >= 0)[:, None], self.expansions[j]])
                own = take(self.rows, filled(slots), dtype), coef.astype(dtype), linear
                for part, tile in tiles(rows, size):
                    yield part, evaluate(split, take(X, tile, dtype), *own)

        found = np.empty((X.shape[0], self.coef.shape[1]), self.coef.dtype)
        for part, values in ahead(results()):
            found[part] = values[: len(part)]
        return found


def filled(slots: Any) -> Any:
    """With a leaf's first row in its empty slots, where another row might not be finite."""
    return namespace(slots).where(slots >= 0, slots, slots[..., :1])


@dataclasses.dataclass(frozen=True)
class LeafSystem:
    """What a leaf is factored from. `scale` is sqrt(w / gamma), (m, 1), and `basis` is (m, q)."""

    split: Split
    partition: Partition
    rows: Any
    scale: np.ndarray
    basis: np.ndarray

    def own(self, j: int) -> np.ndarray:
        return take(self.rows, filled(self.partition.slots[j]), self.split.row_dtype)

    def part(self, values: np.ndarray, j: int) -> Any:
        slots = self.partition.slots[j]
        return np.where(slots[:, None] >= 0, values[slots], 0)

    def factored(self, split: Split, j: int) -> Leaf:
        """On the device that holds `split`."""
        parts = self.part(self.scale, j), self.part(self.basis, j)
        return programs.factored(split, self.own(j), *parts)


@dataclasses.dataclass(frozen=True)
class LeafVariance(FieldsOnly):
    """The variance of f + B a at new rows, over s^2. Each leaf that they fall in is factored."""

    system: LeafSystem
    core: np.ndarray
    gamma: float

    @functools.cached_property
    def _on_device(self) -> tuple[Split, jax.Array, Callable[[int], tuple[jax.Array, Leaf]]]:
        """With what factors a leaf, and keeps the latest for calls on a row at a time."""
        system, (split, core) = self.system, jax.device_put((self.system.split, self.core))

        @functools.lru_cache(_KEPT_LEAVES)
        def factored(j: int) -> tuple[jax.Array, Leaf]:
            return jax.device_put(system.own(j)), system.factored(split, j)

        return split, core, factored

    def _parts(self, X: Any, basis: np.ndarray) -> Iterator[tuple[int, np.ndarray, list[Any]]]:
        """A leaf, some rows of X that fall in it, and their `posterior_parts`."""
        (split, core, factored), size, evaluate = self._on_device, 1, _parts_at_once
        if X.shape[0] > 1:
            factored, evaluate = inspect.unwrap(factored), programs.posterior_parts
            size = min(self.system.partition.slots.shape[1], TILE)

        def results() -> Any:
            for j, rows in self.system.partition.sorted(X):
                held: Any = *factored(j), core
                for part, tile in tiles(rows, size):
                    new = take(X, tile, split.row_dtype), basis[tile].astype(core.dtype)
                    yield j, part, evaluate(split, *new, *held)

        for j, part, found in ahead(results()):
            yield j, part, [x[: len(part)] for x in found]

    def __call__(self, X: Any, basis: np.ndarray) -> np.ndarray:
        found = np.empty(X.shape[0])
        for _, part, (remainder, _, known, unknown) in self._parts(X, basis):
            local = np.maximum(remainder - np.sum(known**2, axis=1), 0)
            found[part] = local + np.sum(unknown**2, axis=1)
        return found / self.gamma

    def covariance(self, X: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """(m', m'). Rows in different leaves share only the features."""
        leaves, parts, found = zip(*self._parts(X, basis), strict=True)
        order = np.concatenate(parts).argsort()
        leaf = np.repeat(leaves, [*map(len, parts)])[order]
        _, features, known, unknown = (
            np.concatenate(x, dtype=float)[order] for x in zip(*found, strict=True)
        )
        covariance = unknown @ unknown.T
        for rows in (np.flatnonzero(leaf == j) for j in np.unique(leaf)):
            gram = _pieces.gram(self.system.split.kernel, X[rows[row_cycle(len(rows))]])
            explained = np.hstack([features[rows], known[rows]])
            values, axes = np.linalg.eigh(gram[: len(rows), : len(rows)] - explained @ explained.T)
            covariance[np.ix_(rows, rows)] += axes * values.clip(0) @ axes.T
        return (covariance + covariance.T) / (2 * self.gamma)
