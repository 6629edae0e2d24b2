"""k(x, z) = phi(x)'phi(z) + r(x, z): features, and a remainder that is itself a kernel.

Linear terms are features as they stand. The other terms give the Nystroem features of some
landmarks, and leave the remainder. A kernel is slow to compile, so only `_evaluated` holds one.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import namespace, root
from ltk_jax._base.compiling import compiled, is_eager, summed_product
from ltk_jax._base.pytrees import pytree
from ltk_jax._ridge.blocks import inverse_factor
from ltk_jax.kernels import Kernel, Scaled, Sum
from ltk_jax.kernels._measures import RowPairs

TILE = 512  # rows
_NARROW = 24  # columns
_MOST_LINEAR = 2048  # features. A term that would add more goes with those that are not linear.


def least_nugget(dtype: Any) -> Any:
    """The share of the kernel's diagonal that covers the rounding in a remainder."""
    return jnp.dtype(dtype).type(128 * jnp.finfo(dtype).eps)


def _balanced(term: Kernel) -> Kernel:
    """A term whose left factor is its features: `Scaled` puts all its variance there."""
    term = term._map_children(_balanced)
    return term._replace(variance=root(term.variance)) if isinstance(term, Scaled) else term


@compiled(measures_pairs=True)
def _evaluated(kernel: Kernel, rows: Any, others: Any, like: Any) -> tuple[jax.Array, jax.Array]:
    """The Gram matrix of the terms that need landmarks, and the rows' features in the others.

    They are computed in the rows' dtype, and then rounded to that of `like`.
    """
    curved, dtype, linear = [], like.dtype, [jnp.zeros((len(rows), 0), rows.dtype)]
    for term in kernel._terms():
        found = _balanced(term)._factors(RowPairs(rows, None))
        if found is None or sum(x.shape[1] for x in (*linear, found[0])) > _MOST_LINEAR:
            curved.append(term)
        else:
            linear.append(found[0])
    # Distances by a product leave close rows too few digits in float32, but wide rows need them.
    pairs = RowPairs(rows, others, roughly=rows.dtype == jnp.float64 or rows.shape[-1] > _NARROW)
    if curved and len(linear) > 1:
        return Sum(tuple(curved))._gram(pairs).astype(dtype), jnp.hstack(linear, dtype=dtype)
    return kernel._gram(pairs).astype(dtype), linear[0].astype(dtype)


@compiled()
def _joined(grams: Any, linear: Any) -> tuple[jax.Array, jax.Array]:
    """A tile that is None mirrors another."""
    rows = [
        [grams[j][i].T if x is None else x for j, x in enumerate(row)]
        for i, row in enumerate(grams)
    ]
    return jnp.block(rows), jnp.vstack(linear)


def _tiled(kernel: Kernel, rows: Any, others: Any, like: Any) -> tuple[jax.Array, jax.Array]:
    """`_evaluated`. An eager call goes by square tiles: one shape, which stays in the cache."""
    if not is_eager() or max(len(rows), len(others)) <= TILE:
        return _evaluated(kernel, rows, others, like)
    left, right = ([x[i : i + TILE] for i in range(0, len(x), TILE)] for x in (rows, others))
    found = [
        [
            None if others is rows and j > i else _evaluated(kernel, x, z, like)
            for j, z in enumerate(right)
        ]
        for i, x in enumerate(left)
    ]
    return _joined([[x and x[0] for x in row] for row in found], [row[0][1] for row in found])  # type: ignore[index]


@compiled()
def _raised(gram: jax.Array, nugget: Any) -> jax.Array:
    """Any rise keeps the remainder a kernel, and this one keeps the features' digits."""
    raised = jnp.where(gram > 0, gram * (1 + jnp.maximum(10 * nugget, 1e-8)), 1)
    return jnp.where(jnp.eye(len(gram), dtype=bool), raised, gram)


@compiled()
def _features(cross: jax.Array, linear: jax.Array, half: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (shared := cross @ half.T), jnp.hstack([shared, linear])


@compiled()
def _block(gram: jax.Array, shared: jax.Array, nugget: Any) -> jax.Array:
    return jnp.where(jnp.eye(len(gram), dtype=bool), 1 + nugget, 1) * gram - shared @ shared.T


@compiled()
def _cross(gram: jax.Array, shared: jax.Array, theirs: jax.Array) -> jax.Array:
    return gram - shared @ theirs.T


@compiled()
def _diagonal(gram: jax.Array, shared: jax.Array) -> jax.Array:
    return jnp.diagonal(gram) - jnp.sum(shared**2, axis=1)


@compiled()
def _combined(matrices: Any, coefs: Any) -> Any:
    return sum(map(summed_product, matrices, coefs))


@pytree
class Split:
    """A kernel, its `landmarks` (r, d), and the inverse factor `half` of their Gram matrix.

    A remainder has the share `nugget` of the kernel's diagonal added to its own.
    """

    kernel: Kernel
    landmarks: Any
    half: Any
    nugget: Any

    @classmethod
    def of(cls, kernel: Kernel, landmarks: Any, nugget: Any) -> Self:
        gram = _tiled(kernel, landmarks, landmarks, nugget)[0]
        return cls(kernel, landmarks, inverse_factor(_raised(gram, nugget)), nugget)

    @property
    def row_dtype(self) -> Any:
        return self.landmarks.dtype

    def _at(self, rows: Any, others: Any) -> tuple[jax.Array, jax.Array]:
        return _tiled(self.kernel, rows, others, self.nugget)

    @property
    def width(self) -> int:
        """How many features it has."""
        return len(self.half) + self._at(self.landmarks, self.landmarks)[1].shape[1]

    def features(self, rows: Any) -> tuple[jax.Array, jax.Array]:
        """Those of the landmarks, (n, r); and all, which begin with them."""
        return _features(*self._at(rows, self.landmarks), self.half)

    def block(self, rows: Any, shared: jax.Array) -> jax.Array:
        """The remainder among some rows, given their features of the landmarks."""
        return _block(self._at(rows, rows)[0], shared, self.nugget)

    def cross(self, rows: Any, shared: jax.Array, others: Any, theirs: jax.Array) -> jax.Array:
        """The remainder between two sets of rows."""
        return _cross(self._at(rows, others)[0], shared, theirs)

    def diagonal(self, rows: Any, shared: jax.Array) -> jax.Array:
        """The remainder of each row with itself. A program for pairs is at hand already."""
        return _diagonal(self._at(rows, rows)[0], shared)

    def expansion(self, shared: jax.Array, coef: jax.Array, loadings: jax.Array) -> jax.Array:
        """What f = phi'loadings + r(., leaf) coef puts on each landmark, within that leaf."""
        left = loadings[: len(self.half)].T - summed_product(coef.T, shared)
        return summed_product(left, self.half).T

    def values(self, rows: Any, leaf: Any, coef: Any, linear: Any) -> jax.Array:
        """That f at some rows, from the coefficients of the leaf's rows and then the landmarks.

        `linear` holds the loadings of the linear terms.
        """
        others = namespace(leaf, self.landmarks).concatenate([leaf, self.landmarks])
        return _combined(self._at(rows, others), (coef, linear))
