"""The logarithms that a search moves, their normal priors, and the kernels that they stand for."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.pytrees import pytree, with_leaves
from ltk_jax.kernels import Kernel, Linear, MaternMixture, Sum
from ltk_jax.kernels._transforms import AtPositions

# The prior deviation of a logarithm that serves a whole kernel. It only keeps the search in range.
_VAGUE = 6.0
# That of a given kernel's numbers, which settles those that the likelihood cannot tell apart.
_FLAT = 1e3
# Where the search starts, beside a variance of 1 in y: a smooth model and a little of all else.
_FIRST_RATE, MINOR = -1.0, -2.0
_DOUBTED = -8.0
_UNUSED, NOISE = 0, 1  # positions among the parameters
# These multiply a column, so a kernel's variance or rate follows their square.
_ROOTS = "scale", "heights"


@pytree
class Stack:
    """The kernels of some views, which have one form. Every array has a first axis over them.

    Attributes:
        view: Each one's position among all the views.
        kernel: Their expression where all parameters are zero.
        positions: By its place among the leaves, for each number that is learned: the parameters
            whose sum moves each entry, along a last axis.
    """

    view: Any
    kernel: Kernel
    positions: dict[int, Any]

    def at(self, logs: jax.Array) -> "Stack":
        numbers, moved = self.kernel._numbers(), {}
        for place, positions in self.positions.items():
            (name, value, role, _), move = numbers[place], jnp.sum(logs[positions], axis=-1)
            if role == "free":
                moved[place] = value + move / 2 * (jnp.mean(jnp.abs(value)) + jnp.all(value == 0))
            else:
                moved[place] = value * jnp.exp(move / 2 if name in _ROOTS else move)
        return Stack(self.view, with_leaves(self.kernel, moved), {})


@pytree
class Parameters:
    """Their priors, (P,), and the kernels that they move.

    Attributes:
        stride: A move over which the likelihood changes appreciably.
        owner: The view that a column's parameter belongs to, and otherwise -1.
    """

    mean: Any
    precision: Any
    stride: Any
    owner: Any
    stacks: tuple[Stack, ...]

    def prior_costs(self, point: jax.Array) -> jax.Array:
        return self.precision * (self.stride * point) ** 2 / 2

    def at(self, point: jax.Array) -> tuple[tuple[Stack, ...], jax.Array]:
        """The kernels and the noise, this many strides from the priors' means."""
        logs = jnp.where(jnp.arange(len(point)) == _UNUSED, 0, self.mean + self.stride * point)
        return tuple(stack.at(logs) for stack in self.stacks), jnp.exp(logs[NOISE])


def _with_priors(priors: Sequence[Any], stacks: Sequence[Stack], dtype: Any) -> Parameters:
    mean, deviations, owner = np.array(priors, dtype).T
    stride = np.full_like(mean, 2)
    return Parameters(mean, deviations**-2, stride, owner.astype(np.int32), tuple(stacks))


def every_number(kernel: Kernel, held: Collection[int], dtype: Any) -> Parameters:
    """A parameter for each entry of its numbers, but for constants and the leaves that are held."""
    count, positions = NOISE + 1, {}
    for place, (_, value, role, _) in enumerate(kernel._numbers()):
        if role != "constant" and place not in held:
            own = np.arange(count, count := count + value.size, dtype=np.int32)
            positions[place] = own.reshape(1, *value.shape, 1)
            if role == "positive" and value.size > 1:  # One more moves them all together.
                common, count = np.full_like(positions[place], count), count + 1
                positions[place] = np.concatenate([positions[place], common], axis=-1)
    stack = Stack(np.zeros(1, np.int32), jax.tree.map(lambda x: x[None], kernel), positions)
    return _with_priors([(0, _FLAT, -1)] * count, [stack], dtype)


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


def relevances(
    views: Sequence[ViewColumns],
    deviation: float,
    dtype: Any,
    round_width: Callable[[int], int],
    doubt: float = 0.0,
) -> Parameters:
    """On each view, a `MaternMixture` and linear kernels with a scale for each column.

    A scale is a product of three parameters: one for its whole kernel, one for the column in every
    kernel of its view, and in a linear kernel one of its own. The last two have a prior of that
    `deviation`, so columns are treated alike until the data say otherwise. Sizes are padded to
    `round_width` by columns of scale zero.

    A `doubt` of up to 1 in the criterion moves the prior to the first linear kernel and much noise,
    so that the other kernels must earn their place.
    """
    vague, share = (_VAGUE**-2 + doubt) ** -0.5, -np.log(len(views))
    priors, curved = [(0.0, _VAGUE, -1), (MINOR * (1 - doubt), vague, -1)], share + _DOUBTED * doubt

    def new(mean: float, deviation: float = vague, owner: int = -1) -> int:
        priors.append((mean, deviation, owner))
        return len(priors) - 1

    def for_each(sources: Sequence[Any], view: int) -> dict[Any, int]:
        distinct = dict.fromkeys(sources)
        return {x: new(0, deviation, view) if len(distinct) > 1 else _UNUSED for x in distinct}

    def entries(view: int, given: ViewColumns) -> list[list[Any]]:
        """For each kernel and each of its columns: the column, and its three parameters."""
        rates = for_each([x for each in given.distance for x in each.sources], view)
        first, distance, linear = given.distance[0].variance or 1, [], []
        common = new(_FIRST_RATE - np.log(first))
        for place, (columns, sources, variance) in enumerate(given.distance):
            offset = new(MINOR + np.log(first / variance)) if place and variance else _UNUSED
            pairs = zip(columns, sources, strict=True)
            distance += [(j, common, offset, rates[x]) for j, x in pairs]
        for place, (columns, sources, variance) in enumerate(given.linear):
            whole = new((curved if place else share) + MINOR - np.log(variance or 1))
            own = for_each(sources, view)
            pairs = zip(columns, sources, strict=True)
            linear.append([(j, whole, rates[x], own[x]) for j, x in pairs])
        return [distance, *linear]

    def padded(lists: Sequence[list[Any]]) -> np.ndarray:
        longest = max(1, *map(len, lists))
        array = np.zeros((len(lists), round_width(longest) if longest > 1 else 1, 4), np.int32)
        for row, listed in zip(array, lists, strict=True):
            row[: len(listed)] = np.reshape(listed, (-1, 4))
        return array

    def stack(members: np.ndarray) -> Stack:
        arrays = list(map(padded, zip(*(listed[v] for v in members), strict=True)))
        kinds = MaternMixture(*np.ones((3, len(members)), dtype)), *[Linear()] * (len(arrays) - 1)
        terms = (
            AtPositions(kind, x[..., 0], (x[..., 1] != _UNUSED).astype(dtype))
            for kind, x in zip(kinds, arrays, strict=True)
        )
        kernel = Sum(tuple(terms))
        places = [
            j for j, x in enumerate(kernel._numbers()) if x.name not in ("omega", "positions")
        ]
        positions = *materns[members].T[..., None], *(x[..., 1:] for x in arrays)
        return Stack(members.astype(np.int32), kernel, dict(zip(places, positions, strict=True)))

    listed = [entries(v, view) for v, view in enumerate(views)]
    materns = np.array([[new(curved), new(curved + MINOR)] for _ in views], np.int32)
    # Views within a factor of eight in width share a stack: few programs, and bounded padding.
    sizes = np.log2([max(1, len(view[0])) for view in listed]) // 3
    stacks = [stack(np.flatnonzero(sizes == size)) for size in np.unique(sizes)]
    return _with_priors(
        priors + priors[:1] * (round_width(len(priors)) - len(priors)), stacks, dtype
    )


def by_view(stacks: Sequence[Stack], order: Sequence[Any]) -> list[Any]:
    """Each view's own kernel. `order` has each stack's `view`, known outside any trace."""
    found = {
        int(view): jax.tree.map(lambda x, row=row: x[row], stack.kernel)
        for stack, views in zip(stacks, order, strict=True)
        for row, view in enumerate(views)
    }
    return [found[view] for view in range(len(found))]


def mixture_and_scales(kernel: Any, factor: Any) -> tuple[MaternMixture, list[Any]]:
    """Of a view's kernel from `relevances`, times `factor`: its distance's scales come first."""
    distance, *linear = kernel.kernels
    mixture = MaternMixture(1.0, factor * distance.kernel.smooth, factor * distance.kernel.rough)
    return mixture, [distance.scale, *(factor**0.5 * term.scale for term in linear)]
