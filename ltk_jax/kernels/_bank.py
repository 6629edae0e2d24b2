"""A bank of kernels: every kind of kernel on every view of the training rows.

`_raw` gives one view's kernels between any two sets of rows, and `_adjust` centres and normalises
such a block from a few numbers per row. A stack is a loop over the views, so the compiled program
does not grow with their number.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, map_rows, namespace, nan_if, root
from ltk_jax._base.compiling import on_host_if_known
from ltk_jax._base.inputs import Faults, is_traced, private_copy, raise_first
from ltk_jax._base.pytrees import pytree, static
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._measures import compiled_for_pairs, inverse_mean_distances, range_faults
from ltk_jax.kernels._rows import (
    Views,
    as_matching_rows,
    as_rows,
    column_names,
    padded_views,
    refusal,
    resolve_views,
    row_faults,
    sum_by_view,
    without_rounding_noise,
)


class _RowStatistics(NamedTuple):
    """What adjusting needs to know of some rows, for each kernel: (..., kernels, rows)."""

    means: jax.Array  # over the training rows; zero without centring
    diagonal: jax.Array  # after centring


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
    _kinds: tuple[Kind, ...]
    _units: jax.Array  # (views, kinds): what each measure is multiplied by
    _training: _RowStatistics  # (views, kernels of a view, m)

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each kernel, "view: kernel". It shows parameters, so read it outside `jit`."""
        labels = [label for kind in self._kinds for label in kind._labels()]
        return tuple(f"{view}: {label}" for view in self.view_names for label in labels)

    def grams(self, X: Any = None) -> jax.Array:
        """The training stack (n, m, m), or for new rows X the test stack (n, len(X), m).

        New rows are centred and normalised to match the training stack, each by itself.
        """
        rows = None if X is None else self._matching(X)
        return _stack(self, rows, refusal(_faults(self, rows)))

    def _matching(self, X: Any) -> jax.Array:
        return as_matching_rows(X, "X", self.X, self._column_names, "the training data")


def make_bank(
    X: Any,
    kernels: Kind | Sequence[Kind],
    *,
    views: Any = "all",
    relative: bool = False,
    center: bool = False,
    normalize: str | None = None,
) -> Bank:
    """Put each of `kernels` on each view of the training rows X (m, d).

    Args:
        X: An array or a DataFrame.
        kernels: One or a list of `Linear`, `Polynomial`, `Gaussian`, `Laplacian` and `Matern`.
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
    rows, names = as_rows(X, "X"), column_names(X)
    if len(rows) == 0:
        raise ValueError("X has no rows: a bank needs at least one training row.")
    listed = tuple(kernels) if isinstance(kernels, Sequence) else (kernels,)
    if not listed or not all(isinstance(kind, Kind) for kind in listed):
        raise ValueError(
            f"kernels must be a list such as [Gaussian([0.1, 1]), Linear()], not {kernels!r}."
        )
    _check_normalize(normalize)
    kinds = private_copy(tuple(kind._cast(rows.dtype) for kind in listed))
    view_names, columns = resolve_views(views, rows.shape[1], names)
    device = rows.sharding if not is_traced(rows) and rows.committed else None
    if relative or center:  # Both let a kernel be stretched, however little its rows differ.
        rows = without_rounding_noise(rows, X)
    unset: Any = None
    bank = Bank(rows, view_names, columns, names, bool(center), normalize, kinds, unset, unset)
    rows, units, training = _learn(bank, relative=bool(relative))
    bank = dataclasses.replace(bank, X=jax.device_put(rows, device), _units=jax.device_put(units))
    raise_first(_faults(bank))
    training = _centring_statistics(bank) if center else jax.device_put(training)
    return dataclasses.replace(bank, _training=training)


def _check_normalize(normalize: Any) -> None:
    if normalize not in (None, "trace", "cosine"):
        raise ValueError(f'normalize must be "trace", "cosine" or None, not {normalize!r}.')


@on_host_if_known("relative")
def _learn(bank: Bank, *, relative: bool) -> tuple[Any, Any, _RowStatistics]:
    """What takes no pass over pairs of rows: a copy of them, `_units`, and uncentred statistics."""
    xp, measures = namespace(bank), [kind._measure for kind in bank._kinds]
    units = dict.fromkeys(measures, xp.ones(len(bank.views), bank.X.dtype))
    for measure in units:
        if relative and measure.column_means:
            units[measure] = inverse_mean_distances(bank.X, measure=measure, views=bank.views)
    norms = sum_by_view(bank.X.T**2, bank.views)
    diagonal = xp.concatenate([kind._diagonals(norms).swapaxes(0, 1) for kind in bank._kinds], 1)
    statistics = _RowStatistics(xp.zeros(diagonal.shape, diagonal.dtype), diagonal)
    return xp.array(bank.X), xp.stack([units[measure] for measure in measures], 1), statistics


@compiled_for_pairs
def _centring_statistics(bank: Bank) -> _RowStatistics:
    def statistics(view: jax.Array) -> _RowStatistics:
        means = map_rows(lambda X: _raw(bank, view, X, bank.X).mean(axis=2), bank.X, _tile(bank), 1)
        return _RowStatistics(means, _centered_diagonal(_raw(bank, view, bank.X), means, means))

    return _map_views(bank, statistics)


@compiled_for_pairs
def _stack(bank: Bank, X: jax.Array | None, refused: jax.Array | None) -> jax.Array:
    def grams(view: jax.Array) -> jax.Array:
        block = _raw(bank, view, bank.X if X is None else X, bank.X)
        if bank._center or bank._normalize:
            rows = training = _RowStatistics(*(array[view] for array in bank._training))
            if X is not None:
                rows = _new_rows(bank, block, _raw(bank, view, X), training)
            block = _adjust(bank, block, rows, training, training)
        return block if refused is None else nan_if(refused, block, (bank.X, bank._kinds, X))

    return jax.lax.collapse(_map_views(bank, grams), 0, 2)


@on_host_if_known()
def _faults(bank: Bank, X: jax.Array | None = None) -> Faults:
    faults = row_faults(bank.X, "X") | range_faults(bank._units)
    for kind in bank._kinds:
        for message, applies in kind._faults().items():
            faults[message] = applies | faults.get(message, False)
    return faults if X is None else faults | row_faults(X, "The new X")


def _map_views(bank: Bank, function: Callable[[jax.Array], Any]) -> Any:
    # With the checkpoint, reverse mode recomputes each view and stores none of them.
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), jnp.arange(len(bank.views)))


def _take_columns(array: jax.Array, positions: Any) -> jax.Array:
    return jnp.take(array, positions, axis=-1, mode="fill", fill_value=0)


def _on_view(bank: Bank, view: jax.Array, function: Callable[[jax.Array], Any]) -> Any:
    """`function` of a view's positions, which may be padded with some that are out of range."""
    positions = jnp.asarray(padded_views(bank.views, bank.X.shape[1]))[view]
    # Views within a factor of four in width share a branch: few programs, and bounded padding.
    widths = np.array([len(columns) for columns in bank.views])
    classes, branch = np.unique(np.ceil(np.log2(widths) / 2), return_inverse=True)
    padded = [widths[branch == b].max() for b in range(len(classes))]
    branches = [functools.partial(lambda width: function(positions[:width]), w) for w in padded]
    return jax.lax.switch(jnp.asarray(branch)[view], branches)


def _measured(
    bank: Bank, view: jax.Array, X: jax.Array, Z: jax.Array | None, roughly: bool = False
) -> list[jax.Array]:
    """Each kind's measure on one view: (len(X), len(Z)), or with no Z its diagonal."""
    # Kinds with the same measure, about the same origin, share one evaluation of it.
    needs = [(k._measure, bank._center and k._centering_removes_origin) for k in bank._kinds]
    distinct = list(dict.fromkeys(needs))

    def evaluate(positions: jax.Array) -> list[jax.Array]:
        def read(rows: jax.Array, shifted: bool) -> jax.Array:
            return _take_columns(rows - bank.X[0] if shifted else rows, positions)

        values = []
        for measure, shifted in distinct:
            x, pairs = read(X, shifted), (roughly and measure.rough_pairs) or measure.pairs
            if Z is None:
                values.append(measure.diagonal(x))
            else:
                values.append(pairs(x, x if Z is X else read(Z, shifted)))
        return values

    values = _on_view(bank, view, evaluate)
    return [values[distinct.index(need)] * bank._units[view, k] for k, need in enumerate(needs)]


def _raw(
    bank: Bank, view: jax.Array, X: jax.Array, Z: jax.Array | None = None, roughly: bool = False
) -> jax.Array:
    """One view's kernels before adjusting: (k, len(X), len(Z)), or with no Z their diagonals."""
    measured = zip(bank._kinds, _measured(bank, view, X, Z, roughly), strict=True)
    return jnp.concatenate([kind._values(values, bank._center) for kind, values in measured])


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
