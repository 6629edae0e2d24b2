"""A view of the coded table, and the kernels that an estimator was given for it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.columns import moments
from ltk_jax._selection.default_kernel import DefaultKernel
from ltk_jax.kernels import Kernel, Linear, OnColumns, Periodic, Precomputed, Scaled, Standardized
from ltk_jax.kernels._algebra import singles, total
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._rows import Header
from ltk_jax.kernels._transforms import Transform
from ltk_jax.kernels._views import Views, for_each_view, resolve_columns


def _holds(kernel: Kernel, kinds: Any) -> bool:
    return any(isinstance(node, kinds) for node in kernel._nodes())


def on_coded(kernel: Kernel, coded: Header, sources: Sequence[str]) -> Kernel:
    """Resolved among coded columns, given the name of the user's column that each comes from."""
    if not isinstance(kernel, OnColumns):
        if isinstance(kernel, Transform) or not kernel._children():
            return kernel._resolve(coded)
        return kernel._map_children(lambda child: on_coded(child, coded, sources))
    places = {name: j for j, name in enumerate(coded.names or ())}
    if kernel._positions is not None and all(isinstance(x, str) for x in kernel.columns):
        # It has been fitted. A category or a mark that these rows lack is a column of zeros.
        starts = tuple(f"{x}{sign}" for x in set(sources) for sign in ("=", ">=", " is missing"))
        if all(x in places or x.startswith(starts) for x in kernel.columns):
            is_known = np.array([x in places for x in kernel.columns])
            scale = kernel.scale if is_known.all() else kernel.scale * is_known
            found = tuple(places.get(x, 0) for x in kernel.columns)
            return kernel._replace(scale=scale, _positions=found)
    own = tuple(dict.fromkeys(sources))
    labels = (*own, *(x for x in places if x not in own))
    listed = kernel._listed()
    listed = range(len(own))[listed] if isinstance(listed, slice) else listed
    # Where a column's units matter, its mark of missing values is no second column.
    takes_marks, members = not _holds(kernel.kernel, Periodic | Transform), []
    for column in listed:
        names = labels if isinstance(column, str) else own
        name = names[resolve_columns(column, len(names), names, "A kernel's .on(...)")[0]]
        every = [j for j, source in enumerate(sources) if source == name]
        members.append([places[name]] if name in places and not (takes_marks and every) else every)
    kernel._require_shape("scale", (len(members),))
    found, scale = tuple(j for some in members for j in some), kernel.scale
    scale = scale.repeat(np.array(list(map(len, members)))) if scale.ndim else scale
    inner = coded.take(found)
    child = on_coded(kernel.kernel, inner, [sources[j] for j in found])
    return OnColumns(child, inner.names, scale, found)


@dataclasses.dataclass(frozen=True)
class TableView:
    """Some `columns` of the coded `table`, and `kernels` that are resolved among them.

    A kernel sees them less `center` and times `factors`, which leaves a period as it is. One that
    picks its own columns or transforms them sees them as they are, as all do with no `factors`.
    """

    table: Header
    columns: tuple[int, ...]
    center: Any = 0.0
    factors: np.ndarray | None = None
    kernels: tuple[Kernel, ...] = ()

    def with_kernels(self, kernels: Sequence[Kernel]) -> Self:
        return dataclasses.replace(self, kernels=tuple(kernels))

    @property
    def singles(self) -> list[Kernel]:
        """A kernel for each entry of its lists of rates, in the order of a bank."""
        return [single for kernel in self.kernels for single in singles(kernel)]

    @property
    def is_plain(self) -> bool:
        """Whether its kernels can all take the one table that `read` gives."""
        return self.factors is None or not any(
            _holds(x, Periodic | Transform) for x in self.kernels
        )

    def read(self, X: np.ndarray) -> np.ndarray:
        block = X[:, list(self.columns)]
        if self.factors is None or not self.is_plain:
            return block
        return (block - self.center) * self.factors

    def as_read(self) -> tuple[Kernel, ...]:
        """Its kernels on that table."""
        return self.kernels if self.is_plain else tuple(map(self.scaling, self.kernels))

    def scaling(self, kernel: Kernel) -> Kernel:
        """A kernel on its columns as they are."""
        if self.factors is None or _holds(kernel, Transform):
            return kernel
        names, every = self.table.take(self.columns).names, tuple(range(len(self.columns)))
        scaled = OnColumns(kernel, names, self.factors, every)
        return Standardized(scaled, self.center, np.float64(1))

    def selecting(self, kernel: Kernel) -> Kernel:
        """From a kernel on its columns to one on the whole table."""
        if self.columns == tuple(range(self.table.width)):
            return kernel
        return OnColumns(kernel, self.table.take(self.columns).names, np.float64(1), self.columns)

    def weighted(self, weights: np.ndarray) -> Kernel:
        """The sum of its `singles` times `weights`, on the whole table."""
        each = zip(self.singles, weights, strict=True)
        terms: list[Kernel] = [Scaled(kernel, weight) for kernel, weight in each if weight]
        terms = [self.scaling(total(terms))] if self.is_plain else [*map(self.scaling, terms)]
        return self.selecting(total(terms))


def side_by_side(views: Sequence[TableView], X: np.ndarray) -> tuple[np.ndarray, dict[str, range]]:
    """One table of all the views, and the columns that each has in it."""
    blocks = [view.read(X) for view in views]
    if len(views) == 1 and all(isinstance(kernel, Kind) for kernel in views[0].kernels):
        blocks = [padding.with_zero_columns(blocks[0])]
    edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
    return np.hstack(blocks), {str(v): range(*edges[v : v + 2]) for v in range(len(views))}


def scaled_views(
    table: Header, columns: Views, X: Any, weight: Any, stretch: Any
) -> list[TableView]:
    """Each is centred, and after `stretch` the variances of its columns sum to 1."""
    (mean, deviations), views = moments(X, weight), []
    for own in map(list, columns):
        factors = np.broadcast_to(stretch, len(mean))[own]
        spread = np.hypot.reduce(deviations[own] * factors)
        views.append(
            TableView(table, tuple(own), mean[own], factors * (1 / spread if spread else 0))
        )
    return views


def read_kernels(kernels: Any) -> Any:
    """The option `kernels` as a list, or a dict of lists, with arrays for numbers."""
    if isinstance(kernels, Mapping):
        return {name: read_kernels(own) for name, own in kernels.items()}
    listed = kernels if isinstance(kernels, Sequence) else [kernels]
    if not listed or not all(isinstance(kernel, Kernel) for kernel in listed):
        raise ValueError(
            'kernels must be None, "precomputed", or a list from ltk_jax.kernels such as '
            f"[Gaussian([0.1, 1]), Linear()], or a dict of those by view, not {kernels!r}."
        )
    return [kernel._cast(jax.dtypes.canonicalize_dtype(np.float64)) for kernel in listed]


def _lists(kernels: Any, names: list[str]) -> list[list[Kernel]]:
    """Each named view's, from the option `kernels`."""
    kernels = read_kernels(kernels)
    return [kernels] * len(names) if isinstance(kernels, list) else for_each_view(kernels, names)


def count_kernels(kernels: Any, names: list[str]) -> int:
    return sum(kernel._count for listed in _lists(kernels, names) for kernel in listed)


def with_kernels(
    views: list[TableView], names: list[str], kernels: Any, sources: Any
) -> list[TableView]:
    """`sources` names the user's column that each coded one comes from."""

    def own(view: TableView, given: list[Kernel]) -> TableView:
        listed = [
            x.on(slice(None))._cast(np.float64) if isinstance(x, Precomputed) else x for x in given
        ]
        if any(_holds(kernel, Periodic | Transform) for kernel in listed):
            among = view.table.take(view.columns), sources[list(view.columns)].tolist()
            listed = [on_coded(kernel, *among) for kernel in listed]
        return view.with_kernels(listed)

    return [*map(own, views, _lists(kernels, names))]


def with_terms(chosen: DefaultKernel, columns: Views) -> list[TableView]:
    """Each with a kernel for each of the chosen one's terms. Those that it lacks are zero."""
    views, zeros = [], (Scaled(Linear(), np.float64(0)),) * chosen.weights.shape[1]
    for own, kernel, weights in zip(columns, chosen.kernels, chosen.weights, strict=True):
        terms = (*kernel._children()[0]._terms(), *zeros)[: len(zeros)] if weights.any() else zeros
        views.append(TableView(chosen.header, tuple(sorted(set(own))), kernels=terms))
    return views
