"""A bank's kernels, computed afresh whenever they are needed, a few rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, map_rows, nan_if
from ltk_jax._base.compiling import compiled, product
from ltk_jax._base.inputs import any_fault, private_copy, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import DenseGram, Gram
from ltk_jax.kernels import Bank, _bank
from ltk_jax.kernels._kinds import Kind
from ltk_jax.operators._protocol import KernelOperator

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
    raise_first(_faults(bank, X))
    return TiledKernels(bank, X)


_faults = compiled()(_bank._faults)


@pytree
class TiledKernels:
    """The `KernelOperator` of a bank. With new rows `X`, it serves only to `apply`."""

    bank: Bank
    X: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        views, per_view, m = self.bank._training.diagonal.shape
        return views * per_view, m

    @property
    def dtype(self) -> Any:
        return self.bank.X.dtype

    def diagonals(self) -> jax.Array:
        if self.X is not None:
            raise ValueError("These kernels are for predicting at new rows. Fit on tiled(bank).")
        diagonals = self.bank._training.diagonal.reshape(self.shape)
        if self.bank._normalize is not None:
            traces = diagonals.sum(axis=1, keepdims=True)
            diagonals = divide(diagonals, traces if self.bank._normalize == "trace" else diagonals)
        return self._unless_refused(diagonals)

    def combine(self, weights: jax.Array) -> Gram:
        def add(total: jax.Array, first: jax.Array, blocks: jax.Array) -> jax.Array:
            shares = lax.dynamic_slice_in_dim(weights, first, len(blocks))
            return total + sum(share * block for share, block in zip(shares, blocks, strict=True))

        def rows(X: jax.Array) -> jax.Array:
            return self._fold(X, weights != 0, add, jnp.zeros((len(X), self.shape[1]), X.dtype))

        return DenseGram(map_rows(rows, self.bank.X, _bank._tile(self.bank), 0))

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        def store(images: jax.Array, first: jax.Array, blocks: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(images, product(blocks, coef), first, 0)

        def rows(X: jax.Array) -> jax.Array:
            shape = self.shape[0], len(X), coef.shape[1]
            return self._fold(X, live, store, jnp.zeros(shape, X.dtype))

        X = self.bank.X if self.X is None else self.X
        images = map_rows(rows, X, _bank._tile(self.bank), 1)
        return self._unless_refused(images if live is None else images * live[:, None, None])

    def _unless_refused(self, values: jax.Array) -> jax.Array:
        return nan_if(any_fault(_bank._faults(self.bank, self.X)), values, self)

    def _fold(
        self, X: jax.Array, live: jax.Array | None, visit: _Visit, carry: jax.Array
    ) -> jax.Array:
        """Visit each live kernel between X and the training rows. A view is measured once."""
        bank = self.bank
        views, per_view, m = bank._training.diagonal.shape
        statistics = jax.tree.map(lambda array: array.reshape(-1, m), bank._training)

        def if_live(first: Any, count: int, work: Callable[[Any], Any], carry: Any) -> Any:
            if live is None:
                return jax.checkpoint(work, prevent_cse=False)(carry)
            wanted = jnp.any(lax.dynamic_slice_in_dim(live, first, count))
            return lax.cond(wanted, work, lambda carry: carry, carry)

        def visit_kind(carry: Any, first: Any, kind: Kind, pairs: Any, own: Any) -> tuple[Any, Any]:
            parts, turns = kind._in_turns()
            count = jax.eval_shape(lambda x: kind._values(x, False), own).shape[0] // turns

            def turn(state: Any, part: Kind) -> Any:
                carry, first = state

                def work(carry: jax.Array) -> jax.Array:
                    training = jax.tree.map(
                        lambda array: lax.dynamic_slice_in_dim(array, first, count), statistics
                    )
                    raw, diagonal = (part._values(x, bank._center) for x in (pairs, own))
                    rows = _bank._new_rows(bank, raw, diagonal, training)
                    return visit(carry, first, _bank._adjust(bank, raw, rows, training, training))

                return (if_live(first, count, work, carry), first + count), None

            return lax.scan(turn, (carry, first), parts, turns)[0]

        def visit_view(view: jax.Array, carry: jax.Array) -> jax.Array:
            def work(carry: jax.Array) -> jax.Array:
                first = view * per_view
                pairs, own = (_bank._measured(bank, view, X, Z) for Z in (bank.X, None))
                for measured in zip(bank._kinds, pairs, own, strict=True):
                    carry, first = visit_kind(carry, first, *measured)
                return carry

            return if_live(view * per_view, per_view, work, carry)

        return lax.fori_loop(0, views, visit_view, carry)
