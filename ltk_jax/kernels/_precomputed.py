"""A kernel that looks its values up in a matrix, so that it can stand beside a table's own."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.pytrees import pytree
from ltk_jax.kernels._kernel import Kernel
from ltk_jax.kernels._measures import RowPairs, rounded
from ltk_jax.kernels._rows import Header


@pytree
class Precomputed(Kernel):
    """`gram[i, j]`, (n, n), for two rows that hold the numbers i and j, counting from 0.

    Name the column of those numbers with `.on`. The matrix covers the rows to predict too. A row
    that lacks this kernel has the number -1, and the value 0. Any other number gives NaN.

    >>> Precomputed([[2.0, 1.0], [1.0, 3.0]]).on(0)([[1], [-1]], [[0], [1]]).tolist()
    [[1.0, 3.0], [0.0, 0.0]]
    """

    gram: Any

    _arrays = ("gram",)

    def _resolve(self, header: Header) -> Self:
        if header.width != 1:
            raise ValueError(
                "Precomputed reads one column, of row numbers with none missing: name it with "
                ".on(column), and give the number -1 to a row that lacks this kernel."
            )
        if np.ndim(self.gram) != 2 or len(set(np.shape(self.gram))) != 1:
            raise ValueError(f"gram must have shape (n, n), not {np.shape(self.gram)}.")
        return self

    def _labels(self) -> list[str]:
        return ["precomputed"]

    def _measured(self, pairs: RowPairs) -> jax.Array:
        i = rounded(pairs.X)[:, 0]
        i, j = (i, i) if pairs.Z is None else (i[:, None], rounded(pairs.Z)[:, 0])
        is_bad = [(x % 1 != 0) | (x < -1) | (x >= len(self.gram)) for x in (i, j)]
        values = jnp.asarray(self.gram)[i.astype(int), j.astype(int)] * ((i >= 0) & (j >= 0))
        return jnp.where(is_bad[0] | is_bad[1], jnp.nan, values)
