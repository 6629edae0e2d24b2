"""A bank of kernels: each view's kernels on the training rows.

`_raw` gives one view's kernels between any two sets of rows, and `_adjust` centres and normalises
such a block from a few numbers per row. Views that have the same kernels form a `_Part`, which is
one loop, so the compiled program does not grow with their number.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, map_rows, namespace, nan_if, root
from ltk_jax._base.compiling import compiled, on_host_if_known
from ltk_jax._base.inputs import Faults, is_traced, private_copy, raise_first
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._kernel import Kernel, merged
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._measures import (
    Measure,
    RowPairs,
    inverse_mean_distances,
    range_faults,
)
from ltk_jax.kernels._rows import (
    Header,
    as_matching_rows,
    as_numbers,
    as_rows,
    refusal,
    row_faults,
    without_rounding_noise,
)
from ltk_jax.kernels._transforms import Transform
from ltk_jax.kernels._views import (
    Views,
    for_each_view,
    padded_views,
    resolve_views,
    sum_by_view,
    take_columns,
)

BankKernels = Kernel | Sequence[Kernel] | Mapping[str, Kernel | Sequence[Kernel]]
# On no more columns than this, exact distances are as quick as rough ones.
_NARROW = 16


class _RowStatistics(NamedTuple):
    """What adjusting needs to know of some rows, for each kernel: (..., kernels, rows)."""

    means: jax.Array  # over the training rows; zero without centring
    diagonal: jax.Array  # after centring


@pytree
class _Part:
    """Neighbouring views that have the same kernels."""

    views: Views = static()
    kernels: tuple[Kernel, ...]
    units: jax.Array  # (views, nodes of the kernels): what a node's measure is multiplied by
    training: _RowStatistics  # (views, kernels of a view, m)

    @property
    def is_padded(self) -> bool:
        """Whether its views may differ in width, as columns of zeros change none of its kernels."""
        return all(isinstance(kernel, Kind) for kernel in self.kernels)

    @property
    def per_view(self) -> int:
        return sum(kernel._count for kernel in self.kernels)

    @property
    def measures(self) -> list[Measure | None]:
        """One for each column of `units`."""
        return [node._measure for kernel in self.kernels for node in kernel._nodes()]


class _View(NamedTuple):
    """A turn of the loop over a part, which is at `place` among the bank's."""

    part: _Part
    place: int
    turn: jax.Array
    first: jax.Array  # the number of its first kernel in the bank

    def of(self, array: jax.Array) -> jax.Array:
        """Its own entries, from one for each kernel of the bank."""
        return jax.lax.dynamic_slice_in_dim(array, self.first, self.part.per_view)


@pytree
class Bank:
    """Kernels tied to their training rows, as an immutable pytree. `make_bank` builds one.

    Kernels are ordered by view, then as they were listed.

    Attributes:
        X: The training rows, (m, d).
        view_names: A name for each view.
        views: The positions of each view's columns.
    """

    X: jax.Array
    view_names: tuple[str, ...] = static()
    views: Views = static()
    _column_names: tuple[str, ...] | None = static()
    _center: bool = static()
    _normalize: str | None = static()
    _parts: tuple[_Part, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each kernel, "view: kernel". It shows parameters, so read it outside `jit`."""
        labels = []
        for part in self._parts:
            labels += [[x for kernel in part.kernels for x in kernel._labels()]] * len(part.views)
        views = zip(self.view_names, labels, strict=True)
        return tuple(f"{view}: {label}" for view, own in views for label in own)

    def grams(self, X: Any = None) -> jax.Array:
        """The training stack (n, m, m), or for new rows X the test stack (n, len(X), m).

        New rows are centred and normalised to match the training stack, each by itself.
        """
        rows = None if X is None else self._matching(X)
        return _stack(self, rows, refusal(_faults(self, rows)))

    @property
    def _statistics(self) -> _RowStatistics:
        """Of the training rows, (n, m)."""
        return _joined([part.training for part in self._parts])

    def _matching(self, X: Any) -> jax.Array:
        return as_matching_rows(X, "X", self.X, self._column_names, "the training data")


def make_bank(
    X: Any,
    kernels: BankKernels,
    *,
    views: Any = "all",
    relative: bool = False,
    center: bool = False,
    normalize: str | None = None,
) -> Bank:
    """Put each of `kernels` on each view of the training rows X (m, d).

    Args:
        X: An array or a DataFrame.
        kernels: A `Kernel` or a list of them; or a dict of those, by the name of each view. A
            kernel sees its view's columns alone, so `.on` picks among those.
        views: "all" (one view of every column), "columns" (a view of each), "all+columns", a list
            of views, or a dict of them by name. A view is a column, a list of columns or a slice;
            a string is a column's name and an integer its position.
        relative: Divide each view's distances (squared ones for `Gaussian` and `Matern`) by their
            mean over all pairs of training rows, so that rates near 1 suit any view in any units.
        center: Subtract the training rows' mean in feature space.
        normalize: After centring, "trace" gives each training Gram a trace of 1, and "cosine"
            gives each row a norm of 1 in feature space. What is zero stays zero.

    >>> from ltk_jax.kernels import Gaussian, Linear
    >>> X = [[0.0, 1.0], [1.0, 3.0], [2.0, 2.0]]
    >>> bank = make_bank(X, [Gaussian([0.1, 1]), Linear()], views="columns", normalize="trace")
    >>> bank.names[:4]
    ('x0: gaussian(omega=0.1)', 'x0: gaussian(omega=1)', 'x0: linear', 'x1: gaussian(omega=0.1)')
    >>> bank.grams().shape, bank.grams([[1.0, 1.0]]).shape
    ((6, 3, 3), (6, 1, 3))
    """
    given, X = X, as_numbers(X)
    rows, header = as_rows(X, "X"), Header.of(given)
    if len(rows) == 0:
        raise ValueError("X has no rows: a bank needs at least one training row.")
    _check_normalize(normalize)
    view_names, columns = resolve_views(views, header.width, header.names)
    parts = tuple(_parts(kernels, view_names, columns, header, rows.dtype))
    if relative:
        _require_untransformed_distances(parts)
    device = rows.sharding if not is_traced(rows) and rows.committed else None
    if relative or center:  # Both let a kernel be stretched, however little its rows differ.
        rows = without_rounding_noise(rows, X)
    bank = Bank(rows, view_names, columns, header.names, bool(center), normalize, parts)
    rows, units, training = _learn(bank, relative=bool(relative))
    bank = dataclasses.replace(bank, X=jax.device_put(rows, device))
    bank = _with(bank, "units", jax.device_put(units))
    raise_first(_faults(bank))
    if center or not all(part.is_padded for part in parts):
        return _with(bank, "training", _training_statistics(bank))
    return _with(bank, "training", jax.device_put(training))


def _with(bank: Bank, name: str, values: Sequence[Any]) -> Bank:
    """With one of `values` in each of its parts."""
    pairs = zip(bank._parts, values, strict=True)
    parts = tuple(dataclasses.replace(part, **{name: value}) for part, value in pairs)
    return dataclasses.replace(bank, _parts=parts)


def _listed(kernels: Any, dtype: Any) -> tuple[Kernel, ...]:
    listed = tuple(kernels) if isinstance(kernels, Sequence) else (kernels,)
    if not listed or not all(isinstance(kernel, Kernel) for kernel in listed):
        raise ValueError(
            "kernels must be a list such as [Gaussian([0.1, 1]), Linear()], or a dict of lists by "
            f"view, not {kernels!r}."
        )
    return private_copy(tuple(kernel._cast(dtype) for kernel in listed))


def _parts(
    kernels: Any, names: tuple[str, ...], views: Views, header: Header, dtype: Any
) -> Iterator[_Part]:
    """The views with their kernels, as yet without `units` and `training`."""
    if isinstance(kernels, Mapping):
        # Views that are given the very same list share a loop.
        shared = {id(own): _listed(own, dtype) for own in kernels.values()}
        lists = [shared[id(own)] for own in for_each_view(kernels, names)]
    else:
        lists = [_listed(kernels, dtype)] * len(views)

    def resolved(listed: tuple[Kernel, ...], view: tuple[int, ...]) -> tuple[Any, Any, Any]:
        if all(isinstance(kernel, Kind) for kernel in listed):
            return id(listed), listed, view
        own = tuple(kernel._resolve(header.take(view)) for kernel in listed)
        return (id(listed), len(view), jax.tree.structure(own)), own, view

    unset: Any = None
    for _, run in itertools.groupby(map(resolved, lists, views), lambda found: found[0]):
        _, own, members = zip(*run, strict=True)
        yield _Part(members, own[0], unset, unset)


def _require_untransformed_distances(parts: Sequence[_Part]) -> None:
    for node in (node for part in parts for kernel in part.kernels for node in kernel._nodes()):
        inside = node._nodes() if isinstance(node, Transform) else ()
        if any(x._measure and x._measure.column_means for x in inside):
            raise ValueError(
                f"relative=True rescales a view's distances, but {node} measures its own. Give its "
                "columns a view, or leave relative off."
            )


def _check_normalize(normalize: Any) -> None:
    if normalize not in (None, "trace", "cosine"):
        raise ValueError(f'normalize must be "trace", "cosine" or None, not {normalize!r}.')


@on_host_if_known("relative")
def _learn(bank: Bank, *, relative: bool) -> tuple[Any, list[Any], list[_RowStatistics | None]]:
    """What takes no pass over pairs of rows: a copy of them, `units`, and uncentred statistics."""
    xp = namespace(bank)

    def units(part: _Part) -> Any:
        found = dict.fromkeys(part.measures, xp.ones(len(part.views), bank.X.dtype))
        for measure in found:
            if relative and measure and measure.column_means:
                found[measure] = inverse_mean_distances(bank.X, measure=measure, views=part.views)
        return xp.stack([found[measure] for measure in part.measures], 1)

    def statistics(part: Any) -> _RowStatistics:
        norms = sum_by_view(bank.X.T**2, part.views)
        diagonal = xp.concatenate([x._diagonals(norms).swapaxes(0, 1) for x in part.kernels], 1)
        return _RowStatistics(xp.zeros(diagonal.shape, diagonal.dtype), diagonal)

    training = [statistics(part) if part.is_padded else None for part in bank._parts]
    return xp.array(bank.X), list(map(units, bank._parts)), training


@compiled(measures_pairs=True)
def _training_statistics(bank: Bank) -> list[_RowStatistics]:
    def statistics(view: _View) -> _RowStatistics:
        diagonal = _raw(bank, view, bank.X)
        if not bank._center:
            return _RowStatistics(jnp.zeros_like(diagonal), diagonal)
        means = map_rows(lambda X: _raw(bank, view, X, bank.X).mean(axis=2), bank.X, _tile(bank), 1)
        return _RowStatistics(means, _centered_diagonal(diagonal, means, means))

    return _map_views(bank, statistics)


@compiled(measures_pairs=True)
def _stack(bank: Bank, X: jax.Array | None, refused: jax.Array | None) -> jax.Array:
    def grams(view: _View) -> jax.Array:
        block = _raw(bank, view, bank.X if X is None else X, bank.X)
        if bank._center or bank._normalize:
            rows = training = _RowStatistics(*(array[view.turn] for array in view.part.training))
            if X is not None:
                rows = _new_rows(bank, block, _raw(bank, view, X), training)
            block = _adjust(bank, block, rows, training, training)
        return block if refused is None else nan_if(refused, block, (bank.X, kernels, X))

    kernels = [part.kernels for part in bank._parts]
    return _joined(_map_views(bank, grams))


@on_host_if_known()
def _faults(bank: Bank, X: jax.Array | None = None) -> Faults:
    found = [row_faults(bank.X, "X")]
    for part in bank._parts:
        found += [range_faults(part.units), *(kernel._faults() for kernel in part.kernels)]
    faults = merged([fault for some in found for fault in some.items()])
    return faults if X is None else faults | row_faults(X, "The new X")


def _view(bank: Bank, place: int, turn: jax.Array) -> _View:
    before = sum(len(part.views) * part.per_view for part in bank._parts[:place])
    return _View(bank._parts[place], place, turn, before + turn * bank._parts[place].per_view)


def _map_views(bank: Bank, function: Callable[[_View], Any]) -> list[Any]:
    """For each part, `function` of its views along a new first axis."""

    def of_part(place: int) -> Any:
        # With the checkpoint, reverse mode recomputes each view and stores none of them.
        one = jax.checkpoint(lambda turn: function(_view(bank, place, turn)), prevent_cse=False)
        return jax.lax.map(one, jnp.arange(len(bank._parts[place].views)))

    return [of_part(place) for place in range(len(bank._parts))]


def _joined(by_part: list[Any]) -> Any:
    """From (views, kernels of a view, ...) for each part, to (n, ...)."""
    return jax.tree.map(
        lambda *x: jnp.concatenate([jax.lax.collapse(y, 0, 2) for y in x]), *by_part
    )


def _on_view(bank: Bank, view: _View, function: Callable[[jax.Array], Any]) -> Any:
    """`function` of a view's positions, which may be padded with some that are out of range."""
    positions = jnp.asarray(padded_views(view.part.views, bank.X.shape[1]))[view.turn]
    # Views within a factor of four in width share a branch: few programs, and bounded padding.
    widths = np.array([len(columns) for columns in view.part.views])
    classes, branch = np.unique(np.ceil(np.log2(widths) / 2), return_inverse=True)
    padded = [widths[branch == b].max() for b in range(len(classes))]
    branches = [functools.partial(lambda width: function(positions[:width]), w) for w in padded]
    return jax.lax.switch(jnp.asarray(branch)[view.turn], branches)


def _pairs(
    view: _View, positions: jax.Array, X: jax.Array, Z: Any, roughly: bool = False
) -> RowPairs:
    units = zip(view.part.measures, view.part.units[view.turn], strict=True)
    roughly = roughly and len(positions) > _NARROW
    pairs = RowPairs(X, Z, units={x: unit for x, unit in units if x}, roughly=roughly)
    return pairs.map(lambda rows: take_columns(rows, positions), None)


def _measured(
    bank: Bank, view: _View, X: jax.Array, Z: jax.Array | None, roughly: bool = False
) -> list[jax.Array]:
    """Each kernel's `_measured` on one view: (len(X), len(Z)), or with no Z its diagonal."""
    kernels = view.part.kernels
    # Kinds with the same measure, about the same origin, share one evaluation of it.
    needs = [
        (k._measure if isinstance(k, Kind) else j, bank._center and k._centering_removes_origin)
        for j, k in enumerate(kernels)
    ]
    distinct = dict(zip(needs, kernels, strict=True))

    def evaluate(positions: jax.Array) -> list[jax.Array]:
        pairs, origin = _pairs(view, positions, X, Z, roughly), take_columns(bank.X[0], positions)
        shifted = pairs.map(lambda rows: rows - origin, None)
        return [k._measured(shifted if need[1] else pairs) for need, k in distinct.items()]

    values = dict(zip(distinct, _on_view(bank, view, evaluate), strict=True))
    return [values[need] for need in needs]


def _raw(
    bank: Bank, view: _View, X: jax.Array, Z: jax.Array | None = None, roughly: bool = False
) -> jax.Array:
    """One view's kernels before adjusting: (k, len(X), len(Z)), or with no Z their diagonals."""
    measured = zip(view.part.kernels, _measured(bank, view, X, Z, roughly), strict=True)
    return jnp.concatenate([kernel._values(values, bank._center) for kernel, values in measured])


def _tile(bank: Bank) -> int:
    """How many rows to take at once, so that their kernel with the training rows stays in cache."""
    return max(16, 2**18 // len(bank.X))


def _new_rows(
    bank: Bank, block: jax.Array, diagonal: jax.Array, training: _RowStatistics
) -> _RowStatistics:
    """For any rows, from their raw kernels with the training rows and with themselves."""
    means = block.mean(axis=2)
    if bank._center:
        diagonal = _centered_diagonal(diagonal, means, training.means)
    return _RowStatistics(means, diagonal)


def _centered_diagonal(raw: jax.Array, means: jax.Array, training_means: jax.Array) -> jax.Array:
    """Zero where only rounding is left, which normalising would otherwise blow up."""
    overall = training_means.mean(axis=1, keepdims=True)
    diagonal = raw - 2 * means + overall
    rounding = 8 * jnp.finfo(raw.dtype).eps * (abs(raw) + 2 * abs(means) + abs(overall))
    return jnp.where(diagonal <= rounding, 0, diagonal)


def _adjust(
    bank: Bank,
    block: jax.Array,
    rows: _RowStatistics,
    columns: _RowStatistics,
    training: _RowStatistics,
) -> jax.Array:
    """Centre and normalise a block (k, rows, columns)."""
    trace = training.diagonal.sum(axis=1)[:, None, None]
    if bank._center:
        overall = training.means.mean(axis=1)[:, None, None]
        block = block - (rows.means[:, :, None] + columns.means[:, None, :]) + overall
        block = jnp.where(trace == 0, 0, block)
    if bank._normalize == "trace":
        return block * divide(1, trace)
    if bank._normalize == "cosine":
        left, right = divide(1, root(rows.diagonal)), divide(1, root(columns.diagonal))
        return block * (left[:, :, None] * right[:, None, :])
    return block
