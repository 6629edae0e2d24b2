"""Which quick methods an eager fit or a path tries, and in what order."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._base.compiling import is_eager, n_devices
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse import gram, newton, proximal
from ltk_jax._sparse.arguments import SparseArguments
from ltk_jax._sparse.matrices import DenseMatrix
from ltk_jax._sparse.problem import SparseProblem, Stretch

# X is tall with this many rows for each column, and this many entries.
_ROWS_PER_COLUMN, _FEWEST_ENTRIES = 8, 2**19
# The columns up to which X'X pays for one fit by Newton's method. A path doubles that, and so does
# proximal gradient, each of whose steps would read X.
_GRAM_COLUMNS = 128


class Method(NamedTuple):
    """Newton's method with that `capacity`, or else proximal gradient; on X, or `on_gram` X'X."""

    capacity: newton.Capacity | None
    on_gram: bool = False

    def follow(
        self,
        problem: SparseProblem,
        stopping: tuple[jax.Array, jax.Array],
        legs: jax.Array,
        wanted: Any,
        ends: tuple[Point, Point],
        batch: int,
    ) -> Stretch:
        method = functools.partial(proximal.follow, spare=batch)
        if self.capacity is not None:
            method = functools.partial(newton.follow, capacity=self.capacity, batch=batch)
        arguments = problem, stopping, legs, wanted, ends
        return gram.follow(method, *arguments) if self.on_gram else method(*arguments)


def _is_tall(given: SparseArguments, most_columns: int) -> bool:
    (m, d), risk = given.X.shape, given.standard.risk
    width = d + risk.y.shape[1]
    if width * _ROWS_PER_COLUMN > m or m * d < _FEWEST_ENTRIES or width > most_columns + 1:
        return False
    # In float32, X'X would round away most of the tolerance.
    has_digits = given.dtype == np.float64 and isinstance(given.X, DenseMatrix)
    return has_digits and risk.is_square and is_eager() and n_devices() == 1


def methods(given: SparseArguments, n_fits: int = 1) -> list[Method]:
    """All but proximal gradient on X itself, which comes next."""
    found = [*map(Method, newton.capacities(given, n_fits))]
    most_columns = _GRAM_COLUMNS * (1 + (n_fits > 1)) * (1 if found else 2)
    if _is_tall(given, most_columns) and proximal.suits(given):
        found.insert(0, Method(found[0].capacity if found else None, True))
    return found
