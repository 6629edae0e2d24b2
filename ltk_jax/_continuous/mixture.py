"""The kernels that a fit holds, in a fixed number of slots, and how that set changes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import compiled, product
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._continuous.problem import Domain
from ltk_jax._continuous.search import Peaks
from ltk_jax._duality.gram import DenseGram
from ltk_jax._numerics import linalg
from ltk_jax.kernels._families import KernelFamily

T = TypeVar("T")


def map_in_use(function: Callable[[jax.Array], T], slots: jax.Array, in_use: jax.Array) -> T:
    """`function` on each of the `slots` in use, and zeros for the rest. Not differentiable."""
    shapes, order = jax.eval_shape(function, slots[0]), jnp.argsort(~in_use)

    def store(place: jax.Array, results: T) -> T:
        slot = order[place]
        return jax.tree.map(lambda old, new: old.at[slot].set(new), results, function(slots[slot]))

    zeros = jax.tree.map(lambda x: jnp.zeros((len(slots), *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, jnp.sum(in_use), store, zeros)


@jax.custom_batching.custom_vmap
def _anywhere(flag: jax.Array) -> jax.Array:
    """`flag`; under `vmap`, whether it is set for any member of the batch."""
    return flag


_anywhere.def_vmap(lambda size, batched, flags: (_anywhere(jnp.any(flags)), False))


def apply_mixture(
    gram: Callable[[jax.Array], jax.Array], points: jax.Array, weights: jax.Array, coef: jax.Array
) -> jax.Array:
    """sum_j weights_j gram(points_j) c, skipping zero weights. Reverse mode stores no Gram."""
    zero = jnp.zeros((jax.eval_shape(gram, points[0]).shape[0], coef.shape[1]), coef.dtype)

    def part(point: jax.Array, weight: jax.Array) -> jax.Array:
        # JAX cannot transpose a `cond` whose test is batched.
        image = lax.cond(_anywhere(weight != 0), lambda: product(gram(point), coef), lambda: zero)
        return weight * jnp.where(weight != 0, image, 0)

    def add(total: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + jax.checkpoint(part, prevent_cse=False)(*slot), None

    return lax.scan(add, zero, (points, weights))[0]


@compiled()
def mixture_gram(
    family: KernelFamily, params: jax.Array, weights: jax.Array, X: Any, Z: Any
) -> jax.Array:
    """The mixture between X and Z. The kernels in use come first, and no other is evaluated."""
    grams = family._grams(X, Z)
    return lax.fori_loop(
        0,
        jnp.sum(weights > 0),
        lambda j, total: total + weights[j] * grams(params[j]),
        jnp.zeros((len(X), len(Z)), X.dtype),
    )


@pytree
class SlotKernels:
    """The `KernelOperator` of the kernels at some positions. A slot not in use holds 0."""

    domain: Domain
    positions: jax.Array
    in_use: jax.Array
    rows: int = static()
    stack: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.positions), self.rows

    @property
    def dtype(self) -> Any:
        return self.positions.dtype

    def stored(self) -> "SlotKernels":
        """The same kernels, computed once if that is worth the memory."""
        if self.domain.grams.is_cheap:
            return self
        stack = map_in_use(self.domain.gram, self.positions, self.in_use)
        return dataclasses.replace(self, stack=stack)

    def _gram(self, slot: jax.Array) -> jax.Array:
        return self.domain.gram(self.positions[slot]) if self.stack is None else self.stack[slot]

    def diagonals(self) -> jax.Array:
        params = self.domain.chart.params(self.positions)
        return jnp.where(self.in_use[:, None], jax.vmap(self.domain.grams.diagonal)(params), 0)

    def combine(self, weights: jax.Array) -> DenseGram:
        wanted = self.in_use & (weights != 0)
        order = jnp.argsort(~wanted)

        def add(place: jax.Array, total: jax.Array) -> jax.Array:
            return total + weights[order[place]] * self._gram(order[place])

        zero = jnp.zeros((self.rows, self.rows), self.dtype)
        return DenseGram(lax.fori_loop(0, jnp.sum(wanted), add, zero))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        wanted = self.in_use if live is None else self.in_use & live
        slots = jnp.arange(len(wanted))
        return map_in_use(lambda slot: product(self._gram(slot), coef), slots, wanted)


class Mixture(NamedTuple):
    """Positions (slots, P) with their weights. A newcomer is in use, with a weight of 0."""

    positions: jax.Array
    weights: jax.Array
    in_use: jax.Array

    def kernels(self, domain: Domain, rows: int) -> SlotKernels:
        return SlotKernels(domain, self.positions, self.in_use, rows)

    def _owners(self, close_to: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """For each slot with weight, the heaviest that it is close to; -1 for the others."""
        order, kept = jnp.argsort(-self.weights), self.weights > 0

        def gather(place: jax.Array, owners: jax.Array) -> jax.Array:
            slot = order[place]
            close = close_to(slot) | (jnp.arange(len(order)) == slot)
            return jnp.where(close & kept & (owners < 0) & (owners[slot] < 0), slot, owners)

        return lax.fori_loop(0, jnp.sum(kept), gather, jnp.full_like(order, -1))

    def merged(self, domain: Domain, near: jax.Array) -> "Mixture":
        """With each group of kernels within `near` of its heaviest put at the group's mean."""
        positions, weights, in_use = self
        owners = self._owners(lambda slot: domain.separation(positions, positions[slot]) <= near)
        slots = jnp.arange(len(weights))
        shares = jnp.where(owners == slots[:, None], weights, 0)
        totals = jnp.sum(shares, axis=1)
        # Averaging the offsets leaves a coordinate exactly where the whole group has it.
        offsets = divide(shares @ (positions - positions[owners]), totals[:, None])
        return Mixture(positions + offsets, totals, in_use & ((owners == slots) | (owners < 0)))

    def pruned(self, images: jax.Array) -> "Mixture":
        """Without kernels of no weight, or whose `images` G c repeat a heavier one's."""
        rounding = 100 * jnp.finfo(images.dtype).eps

        def repeats(slot: jax.Array) -> jax.Array:
            differences = jnp.max(jnp.abs(images - images[slot]), axis=(1, 2))
            return differences <= rounding * jnp.max(jnp.abs(images[slot]))

        owned = self._owners(repeats) == jnp.arange(len(images))[:, None]
        weights = jnp.sum(jnp.where(owned, self.weights, 0), axis=1)
        return Mixture(self.positions, weights, weights > 0)

    def thinned(self, images: jax.Array) -> "Mixture":
        """With the same K c, from at most one kernel more than c has entries (Caratheodory)."""
        most = images[0].size + 1
        if len(images) <= most:
            return self
        points = divide(images, jnp.max(jnp.abs(images))).reshape(len(images), -1)
        points = jnp.pad(points, ((0, 0), (0, 1)), constant_values=1)

        def drop_one(weights: jax.Array) -> jax.Array:
            shares, chosen = lax.top_k(weights, most + 1)
            neutral = linalg.qr(points[chosen], mode="complete")[0][:, -1]
            room = jnp.where(neutral > 0, divide(shares, neutral), jnp.inf)
            shares = jnp.maximum(shares - jnp.min(room) * neutral, 0)
            return weights.at[chosen].set(shares.at[jnp.argmin(room)].set(0))

        weights = lax.while_loop(lambda w: jnp.sum(w > 0) > most, drop_one, self.weights)
        return Mixture(self.positions, weights, weights > 0)

    def joined(
        self, domain: Domain, peaks: Peaks, level: jax.Array, near: jax.Array, most: int
    ) -> "Mixture":
        """With up to `most` of the peaks above `level`, highest first, while there is room.

        A peak is left out if it is within `near` of a kernel already there. So is one as high as
        the newcomer before it, to rounding: that is the same kernel, on a plateau.
        """
        order = jnp.argsort(-peaks.values)
        rounding = 100 * jnp.finfo(level.dtype).eps
        limit = jnp.minimum(jnp.sum(self.in_use) + most, len(self.in_use))
        Carry = tuple[jax.Array, jax.Array, jax.Array]

        def consider(place: jax.Array, state: Carry) -> Carry:
            positions, in_use, last = state
            position, value = peaks.positions[order[place]], peaks.values[order[place]]
            wanted = ~jnp.any(in_use & (domain.separation(positions, position) <= near))
            wanted &= (jnp.sum(in_use) < limit) & (value < last * (1 - rounding))
            target = wanted & (jnp.arange(len(in_use)) == jnp.argmin(in_use))
            positions = jnp.where(target[:, None], position, positions)
            return positions, in_use | target, jnp.where(wanted, value, last)

        start = (self.positions, self.in_use, jnp.full_like(level, jnp.inf))
        positions, in_use, _ = lax.fori_loop(0, jnp.sum(peaks.values > level), consider, start)
        return Mixture(positions, self.weights, in_use)
