"""A bank's kernels, computed afresh whenever they are needed, a few rows at a time."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, map_rows, nan_if
from ltk_jax._base.compiling import product
from ltk_jax._base.inputs import any_fault, private_copy, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import DenseGram, Gram
from ltk_jax.kernels import Bank, Kernel, _bank
from ltk_jax.operators._protocol import KernelOperator

_LARGEST_SIDE = 512  # of a tile, which should stay in the cache
# (carry, the number of a kernel, its block and those of the next few) -> carry
_Visit = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def tiled(bank: Bank, X: Any = None) -> KernelOperator:
    """What `bank.grams(X)` holds, as an operator that stores none of it.

    Pass it as `grams` to `fit_mkl`, `fit_structured_mkl` and their bounds, or with new rows X to
    `predict`. The answer is exact, and its certificate covers every kernel. A fit holds a few
    m by m matrices, however many kernels there are.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X = np.random.default_rng(0).normal(size=(30, 3))
    >>> bank = ltk.kernels.make_bank(X, ltk.kernels.Linear(), views="columns")
    >>> result = ltk.fit_mkl(ltk.operators.tiled(bank), 3 * X[:, 0] - X[:, 2], gamma=0.01)
    >>> result.predict(ltk.operators.tiled(bank, [[1, 5, 1]])).round(1).tolist()
    [2.0]
    """
    if not isinstance(bank, Bank):
        raise ValueError(f"bank must come from ltk_jax.kernels.make_bank, not be {type(bank)}.")
    X = None if X is None else private_copy(bank._matching(X))
    raise_first(_bank._faults(bank, X))
    return TiledKernels(bank, X)


def _lower_tiles(m: int) -> tuple[int, jax.Array]:
    """The side of the square tiles, and the corners of those on and below the diagonal."""
    count = -(-m // _LARGEST_SIDE)
    side = -(-m // count)
    return side, jnp.asarray(side * np.column_stack(np.tril_indices(count)), jnp.int32)


@pytree
class TiledKernels:
    """The `KernelOperator` of a bank. With new rows `X`, it serves only to `apply`."""

    bank: Bank
    X: jax.Array | None = None
    reads_singly: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(x.views) * x.per_view for x in self.bank._parts), len(self.bank.X)

    @property
    def dtype(self) -> Any:
        return self.bank.X.dtype

    def diagonals(self) -> jax.Array:
        if self.X is not None:
            raise ValueError("These kernels are for predicting at new rows. Fit on tiled(bank).")
        diagonals = self.bank._statistics.diagonal
        if self.bank._normalize is not None:
            traces = diagonals.sum(axis=1, keepdims=True)
            diagonals = divide(diagonals, traces if self.bank._normalize == "trace" else diagonals)
        return self._unless_refused(diagonals)

    def combine(self, weights: jax.Array) -> Gram:
        def add(total: jax.Array, first: jax.Array, blocks: jax.Array) -> jax.Array:
            shares = lax.dynamic_slice_in_dim(weights, first, len(blocks))
            return total + sum(share * block for share, block in zip(shares, blocks, strict=True))

        def fill(matrix: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
            block = self._fold(corner, weights != 0, add, jnp.zeros((side, side), self.dtype))
            matrix = lax.dynamic_update_slice(matrix, block, corner)
            return lax.dynamic_update_slice(matrix, block.T, corner[::-1]), None

        (side, corners), m = _lower_tiles(self.shape[1]), self.shape[1]
        return DenseGram(lax.scan(fill, jnp.zeros((m, m), self.dtype), corners)[0])

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        if self.X is None:
            images = self._on_training_rows(coef, live)
        else:
            images = self._on_new_rows(self.X, coef, live)
        return self._unless_refused(images if live is None else images * live[:, None, None])

    def _on_new_rows(self, X: jax.Array, coef: jax.Array, live: jax.Array | None) -> jax.Array:
        def store(images: jax.Array, first: jax.Array, blocks: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(images, product(blocks, coef), first, 0)

        def rows(X: jax.Array) -> jax.Array:
            shape = self.shape[0], len(X), coef.shape[1]
            return self._fold(None, live, store, jnp.zeros(shape, X.dtype), X)

        return map_rows(rows, X, _bank._tile(self.bank), 1)

    def _on_training_rows(self, coef: jax.Array, live: jax.Array | None) -> jax.Array:
        """A tile below the diagonal also serves for its mirror image."""
        (n, m), k = self.shape, coef.shape[1]
        side, corners = _lower_tiles(m)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def both_ways(corner: jax.Array) -> jax.Array:
            # The last tile overlaps the one before, whose rows it must not count again.
            own = jnp.minimum(corner, m - side)[:, None] + jnp.arange(side) >= corner[:, None]
            down, across = (
                lax.dynamic_slice_in_dim(coef, corner[i], side) * own[i, :, None] for i in (0, 1)
            )
            down *= corner[0] != corner[1]

            def store(parts: jax.Array, first: jax.Array, blocks: jax.Array) -> jax.Array:
                new = jnp.stack([product(blocks, across), product(down.T, blocks).mT], axis=1)
                return lax.dynamic_update_slice_in_dim(parts, new, first, 0)

            parts = self._fold(corner, live, store, jnp.zeros((n, 2, side, k), self.dtype))
            return parts * own[:, :, None]

        def add(images: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
            rows = jnp.minimum(corner, m - side)[:, None] + jnp.arange(side)
            return images.at[:, rows].add(both_ways(corner)), None

        return lax.scan(add, jnp.zeros((n, m, k), self.dtype), corners)[0]

    def _unless_refused(self, values: jax.Array) -> jax.Array:
        return nan_if(any_fault(_bank._faults(self.bank, self.X)), values, self)

    def _fold(
        self,
        corner: jax.Array | None,
        live: jax.Array | None,
        visit: _Visit,
        carry: jax.Array,
        X: Any = None,
    ) -> jax.Array:
        """Visit each live kernel on the tile at `corner`, or between X and all training rows.

        A view is measured once.
        """
        bank, m, statistics = self.bank, self.shape[1], self.bank._statistics

        def part_of(tree: Any, which: int, axis: int) -> Any:
            if corner is None:
                return tree
            start, side = corner[which], _lower_tiles(m)[0]
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, side, axis), tree)

        X, Z = part_of(bank.X if X is None else X, 0, 0), part_of(bank.X, 1, 0)

        def if_live(first: Any, count: int, work: Callable[[Any], Any], carry: Any) -> Any:
            if live is None:
                return jax.checkpoint(work, prevent_cse=False)(carry)
            wanted = jnp.any(lax.dynamic_slice_in_dim(live, first, count))
            return lax.cond(wanted, work, lambda carry: carry, carry)

        def visit_kernel(carry: Any, first: Any, kernel: Kernel, pairs: Any, own: Any) -> Any:
            parts, turns = kernel._in_turns()
            count = kernel._count // turns

            def turn(state: Any, part: Kernel) -> Any:
                carry, first = state

                def work(carry: jax.Array) -> jax.Array:
                    training = jax.tree.map(
                        lambda array: lax.dynamic_slice_in_dim(array, first, count), statistics
                    )
                    raw, diagonal = (part._values(x, bank._center) for x in (pairs, own))
                    rows, columns = (part_of(training, which, 1) for which in (0, 1))
                    if corner is None:
                        rows = _bank._new_rows(bank, raw, diagonal, training)
                    return visit(carry, first, _bank._adjust(bank, raw, rows, columns, training))

                return (if_live(first, count, work, carry), first + count), None

            return lax.scan(turn, (carry, first), parts, turns)[0]

        def visit_view(place: int, turn: jax.Array, carry: jax.Array) -> jax.Array:
            view = _bank._view(bank, place, turn)

            def work(carry: jax.Array) -> jax.Array:
                first = view.first
                pairs, own = (_bank._measured(bank, view, X, other) for other in (Z, None))
                for measured in zip(view.part.kernels, pairs, own, strict=True):
                    carry, first = visit_kernel(carry, first, *measured)
                return carry

            return if_live(view.first, view.part.per_view, work, carry)

        for place, part in enumerate(bank._parts):
            carry = lax.fori_loop(0, len(part.views), functools.partial(visit_view, place), carry)
        return carry
