"""X as it is held, dense or sparse, behind the few products and sums that a fit needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import product
from ltk_jax._base.inputs import _as_real, _float_dtype, as_shifted
from ltk_jax._base.pytrees import pytree, static


@pytree
class DenseMatrix:
    """X, (m, d). Row weights are (m, 1)."""

    values: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def mean(self, weight: jax.Array) -> jax.Array:
        # Measured from one of the rows, the mean of equal entries is exact.
        row = self.values[jnp.argmax(weight[:, 0])]
        # Without the zeros XLA sees a product, which in float32 JAX 0.10 may take seconds over.
        totals = jnp.sum(weight * (self.values - row) - 0 * row, axis=0)
        return row + divide(totals, jnp.sum(weight))

    def less(self, row: jax.Array) -> "DenseMatrix":
        return DenseMatrix(self.values - row)

    def row_sizes(self) -> jax.Array:
        """Each row's largest entry, (m, 1)."""
        return jnp.max(jnp.abs(self.values), axis=1, keepdims=True)

    def squares(self, weight: jax.Array, scale: jax.Array) -> jax.Array:
        """Each column's squared norm over the rows of some weight, after a factor of `scale`."""
        # XLA would store all the terms of a `where`, so a factor drops the rows of no weight.
        X = self.values * ((weight > 0) * scale)
        # Without the barrier, XLA merges a later sum with this one, and stores the terms for both.
        return jax.lax.optimization_barrier(jnp.einsum("md,md->d", X, X))

    def apply(self, coef: jax.Array) -> jax.Array:
        """X beta."""
        return product(self.values, coef)

    def correlate(self, c: jax.Array) -> jax.Array:
        """X'c, in the order that reads X along its rows."""
        return product(c.T, self.values).T

    def take(self, columns: jax.Array, most_repeats: int = 1) -> "DenseMatrix":
        # Entry by entry, since XLA would gather whole columns and then transpose them twice.
        places = jnp.broadcast_to(columns, (len(self.values), len(columns)))
        return DenseMatrix(jnp.take_along_axis(self.values, places, 1, mode="promise_in_bounds"))

    def dense(self) -> jax.Array:
        return self.values


@pytree
class SparseMatrix:
    """The same for entries that are stored column by column, plus `origin` (d,) in every row.

    Attributes:
        values, rows, columns: The entries, and their places.
        starts: Where each column's entries start, and then where the last one's end.
        most_entries: At place i, a bound on the entries of any 2^i columns.
    """

    values: jax.Array
    rows: jax.Array
    columns: jax.Array
    starts: jax.Array
    origin: jax.Array
    shape: tuple[int, ...] = static()
    most_entries: tuple[int, ...] = static()

    @classmethod
    def of(cls, X: Any, dtype: Any = None) -> "SparseMatrix":
        """From SciPy's. A column with no gap gives up its origin, as a dense one would."""
        if X.ndim != 2 or X.nnz >= 2**31:
            raise ValueError(
                f"A sparse X must have shape (m, d) and under 2^31 entries, not {X.shape} and "
                f"{X.nnz:,}."
            )
        X = scipy.sparse.csc_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        (m, d), data, lengths = X.shape, _as_real(X.data, "X"), np.diff(X.indptr)
        dtype = _float_dtype(data) if dtype is None else dtype
        values, origin, full = data.astype(dtype), np.zeros(d, dtype), np.flatnonzero(lengths == m)
        if len(full):
            places = X.indptr[full] + np.arange(m)[:, None]
            values[places], origin[full] = as_shifted(data[places], "X", dtype)
        totals = np.cumsum(np.sort(lengths)[::-1])
        most = totals[np.minimum(2 ** np.arange(d.bit_length() + 1), d) - 1] if d else []
        indices = X.indices, np.repeat(np.arange(d, dtype=np.int32), lengths), X.indptr
        stored = [values, *(index.astype(np.int32, copy=False) for index in indices), origin]
        if not X.nnz:  # JAX cannot index an empty array.
            stored[:3] = (np.zeros(1, part.dtype) for part in stored[:3])
        sizes: Any = {"shape": (m, d), "most_entries": tuple(map(_rounded_up, most))}
        return cls(*jax.device_put(stored), **sizes)

    def _by_column(self, terms: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(terms, self.columns, self.shape[1], mode="promise_in_bounds")

    def _at_rows(self, per_row: jax.Array) -> jax.Array:
        return per_row.at[self.rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def mean(self, weight: jax.Array) -> jax.Array:
        return self.correlate(divide(weight, jnp.sum(weight)))[:, 0]

    def less(self, row: jax.Array) -> "SparseMatrix":
        return dataclasses.replace(self, origin=self.origin - row)

    def row_sizes(self) -> jax.Array:
        sizes = jnp.full(self.shape[0], jnp.max(jnp.abs(self.origin)))
        return sizes.at[self.rows].max(jnp.abs(self.values), mode="promise_in_bounds")[:, None]

    def squares(self, weight: jax.Array, scale: jax.Array) -> jax.Array:
        counted, origin = weight[:, 0] > 0, self.origin * scale
        values = jnp.where(self._at_rows(counted), self.values * scale, 0)
        stored = self._by_column(values * (values + 2 * origin[self.columns]))
        return jnp.maximum(stored + jnp.sum(counted, dtype=stored.dtype) * origin**2, 0)

    def apply(self, coef: jax.Array) -> jax.Array:
        each = coef.at[self.columns].get(mode="promise_in_bounds", wrap_negative_indices=False)
        terms, m = self.values[:, None] * each, self.shape[0]
        totals = jax.ops.segment_sum(terms, self.rows, m, mode="promise_in_bounds")
        return totals + product(self.origin, coef)

    def correlate(self, c: jax.Array) -> jax.Array:
        stored = self._by_column(self.values[:, None] * self._at_rows(c))
        return stored + self.origin[:, None] * jnp.sum(c, axis=0)

    def take(self, columns: jax.Array, most_repeats: int = 1) -> "SparseMatrix":
        """With room for the longest columns, and zeros in what is left of it."""
        count, firsts = len(columns), self.starts[columns]
        size = most_repeats * self.most_entries[min(count - 1, self.shape[1] - 1).bit_length()]
        starts = jnp.cumsum(jnp.pad(self.starts[columns + 1] - firsts, (1, 0)), dtype=firsts.dtype)
        owners = jnp.cumsum(jnp.zeros(size, firsts.dtype).at[starts[1:-1]].add(1), dtype="int32")
        places = jnp.arange(size, dtype=firsts.dtype)
        is_real, places = places < starts[-1], places + (firsts - starts[:-1])[owners]
        values, rows = (jnp.where(is_real, part[places], 0) for part in (self.values, self.rows))
        shape = self.shape[0], count
        return SparseMatrix(values, rows, owners, starts, self.origin[columns], shape, ())

    def dense(self) -> jax.Array:
        return (
            jnp.broadcast_to(self.origin, self.shape).at[self.rows, self.columns].add(self.values)
        )


def _rounded_up(count: Any) -> int:
    """To three binary digits, so that similar matrices can share a program."""
    step = 2 ** max(int(count).bit_length() - 3, 0)
    return max(int(count) + -int(count) % step, 1)


Matrix = DenseMatrix | SparseMatrix


def is_sparse(X: Any) -> bool:
    return isinstance(X, SparseMatrix) or scipy.sparse.issparse(X)


def as_sparse(X: Any, dtype: Any = None) -> SparseMatrix:
    """A fit's own form of X, which a caller with many fits to make can keep."""
    return X if isinstance(X, SparseMatrix) else SparseMatrix.of(X, dtype)
