"""Sets that are nothing but their inequalities."""

import math
from typing import Any

import numpy as np

from ltk_jax._base.inputs import as_count
from ltk_jax._base.pytrees import static
from ltk_jax.constraints._base import Constraint
from ltk_jax.constraints._graphs import refuse_traced


class KWedge(Constraint):
    """sign * D^k lambda >= 0, with D^k the k-th difference: favours a few contiguous regions.

    Attributes:
        k: The order, below the number of coordinates. 1 increases, and 2 is convex.
        sign: 1 or -1. `KWedge(1, sign=-1)` is the set `Wedge()`.

    Example:
        >>> from ltk_jax import penalty
        >>> print(penalty.optimal_weights([5.0, -1.0, 0.0, 3.0], KWedge(2)).round(4))
        [5. 1. 0. 3.]
    """

    k: int
    sign: int = 1

    def __post_init__(self) -> None:
        refuse_traced(self.sign, "sign")
        if np.ndim(self.sign) or self.sign not in (1, -1):
            raise ValueError(f"sign must be 1 or -1, not {self.sign!r}.")
        vars(self).update(k=as_count(self.k, "k"), sign=int(self.sign))

    def inequalities(self, n: int) -> tuple[Any, Any]:
        """One sparse row for each run of k + 1 coordinates."""
        k = self.k
        if k >= n:
            raise ValueError(f"KWedge needs k < n, but k = {k} and the data has {n} coordinates.")
        stencil = [float(self.sign * (-1) ** (k - i) * math.comb(k, i)) for i in range(k + 1)]
        rows = np.repeat(np.arange(n - k), k + 1)
        return (np.tile(stencil, n - k), (rows, rows + np.tile(np.arange(k + 1), n - k))), None


class Polyhedron(Constraint):
    """A lambda >= b, or the cone A lambda >= 0 if there is no b.

    Attributes:
        A: (rows, n). A SciPy sparse matrix stays sparse: its pattern is structure, and `A` then
            holds its stored values, row by row.
        b: One number, one for each row, or None.

    Example:
        >>> from ltk_jax import penalty
        >>> at_most_two = Polyhedron([[-1.0, -1.0]], [-2.0])
        >>> print(penalty.optimal_weights([3.0, -1.0], at_most_two).round(4))
        [1.5 0.5]
    """

    A: Any
    b: Any = None
    _pattern: Any = static(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if hasattr(self.A, "tocsr"):
            matrix = self.A.tocsr().tocoo(copy=True)
            vars(self).update(A=matrix.data, _pattern=(matrix.row, matrix.col, matrix.shape))
        super().__post_init__()

    def inequalities(self, n: int) -> tuple[Any, Any]:
        """(A, b), as given."""
        if self._pattern is None:
            return self.A, self.b
        rows, columns, shape = self._pattern
        if shape[1] != n:
            raise ValueError(f"Polyhedron's A has shape {shape}, but the data has {n} coordinates.")
        if self.b is None:
            return (self.A, (rows, columns)), None
        if np.shape(self.b) not in ((), shape[:1]):
            raise ValueError(f"Polyhedron's A has shape {shape}, but b has {np.shape(self.b)}.")
        return (self.A, (rows, columns)), self.b + np.zeros(shape[0], np.float32)
