"""The logarithms that the search moves, their normal priors, and the kernel that they stand for.

Each column's factor is a product of up to three parameters: one for its whole kernel, one for the
column in every kernel of its view, and in a linear kernel one of its own. The last two have a tight
prior, so columns are treated alike until the data say otherwise.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.pytrees import pytree
from ltk_jax._evidence.kernel import Stacks, ViewKernels

# The prior deviation of a logarithm that serves a whole kernel. It only keeps the search in range.
_VAGUE = 6.0
# Where the search starts, beside a variance of 1 in y: a smooth model and a little of all else.
_FIRST_RATE, _MINOR = -1.0, -2.0
_UNUSED, _NOISE = 0, 1  # positions among the parameters


class ColumnSet(NamedTuple):
    """Some columns of a standardised table, and their total variance.

    Those with the same label in `sources` stand for one column of the user's, and share a rate.
    """

    columns: Sequence[int]
    sources: Sequence[Any]
    variance: float


class ViewColumns(NamedTuple):
    """The sets of columns that a view's distance sums over, and one set for each linear kernel."""

    distance: Sequence[ColumnSet]
    linear: Sequence[ColumnSet]


@pytree
class Parameters:
    """Their priors, (P,); and the kernels, with the positions of parameters in place of factors.

    `owner` is the view that a column's parameter belongs to, and otherwise -1.
    """

    mean: jax.Array
    precision: jax.Array
    owner: jax.Array
    positions: Stacks

    def prior_costs(self, moves: jax.Array) -> jax.Array:
        return self.precision * moves**2 / 2

    def at(self, moves: jax.Array) -> tuple[Stacks, jax.Array]:
        """The kernels and the noise, at these distances from the priors' means."""
        logs = jnp.where(jnp.arange(len(moves)) == _UNUSED, 0, self.mean + moves)

        def scale(positions: jax.Array) -> jax.Array:
            return (positions[..., 0] != _UNUSED) * jnp.exp(jnp.sum(logs[positions], axis=-1) / 2)

        stacks = tuple(
            dataclasses.replace(
                x, scales=tuple(map(scale, x.scales)), materns=jnp.exp(logs[x.materns])
            )
            for x in self.positions
        )
        return stacks, jnp.exp(logs[_NOISE])


def make_parameters(
    views: Sequence[ViewColumns], deviation: float, dtype: Any, round_width: Callable[[int], int]
) -> Parameters:
    """`deviation` is that of a column's parameters. Sizes are padded to `round_width`."""
    priors, share = [(0.0, _VAGUE, -1), (_MINOR, _VAGUE, -1)], -np.log(len(views))

    def new(mean: float, deviation: float = _VAGUE, owner: int = -1) -> int:
        priors.append((mean, deviation, owner))
        return len(priors) - 1

    def for_each(sources: Sequence[Any], view: int) -> dict[Any, int]:
        distinct = dict.fromkeys(sources)
        return {x: new(0, deviation, view) if len(distinct) > 1 else _UNUSED for x in distinct}

    def entries(view: int, given: ViewColumns) -> list[list[Any]]:
        """For each kernel and each of its columns: the column, and its three parameters."""
        rates = for_each([x for each in given.distance for x in each.sources], view)
        common, distance, linear = (
            new(_FIRST_RATE - np.log(given.distance[0].variance or 1)),
            [],
            [],
        )
        for place, (columns, sources, variance) in enumerate(given.distance):
            ratio = np.log((given.distance[0].variance or 1) / (variance or 1))
            offset = new(_MINOR + ratio) if place and len(columns) else _UNUSED
            distance += [
                (j, common, offset, rates[x]) for j, x in zip(columns, sources, strict=True)
            ]
        for columns, sources, variance in given.linear:
            whole, own = new(share + _MINOR - np.log(variance or 1)), for_each(sources, view)
            linear.append(
                [(j, whole, rates[x], own[x]) for j, x in zip(columns, sources, strict=True)]
            )
        return [distance, *linear]

    def stacked(lists: list[list[tuple[int, ...]]]) -> np.ndarray:
        longest = max(1, *map(len, lists))
        array = np.zeros((len(lists), round_width(longest) if longest > 1 else 1, 4), np.int32)
        for row, listed in zip(array, lists, strict=True):
            row[: len(listed)] = np.reshape(listed, (-1, 4))
        return array

    listed = [entries(v, view) for v, view in enumerate(views)]
    materns = np.array([[new(share), new(share + _MINOR)] for _ in views], np.int32)
    # Views within a factor of eight in width share a stack: few programs, and bounded padding.
    sizes, stacks = np.log2([max(1, len(view[0])) for view in listed]) // 3, []
    for size in np.unique(sizes):
        members: Any = np.flatnonzero(sizes == size).astype(np.int32)
        arrays: Any = [stacked([listed[v][j] for v in members]) for j in range(len(listed[0]))]
        columns, positions = tuple(x[..., 0] for x in arrays), tuple(x[..., 1:] for x in arrays)
        stacks.append(ViewKernels(members, columns, positions, materns[members]))
    priors += priors[:1] * (round_width(len(priors)) - len(priors))
    mean, deviations, owner = np.array(priors, dtype).T
    return Parameters(mean, deviations**-2, owner.astype(np.int32), tuple(stacks))
