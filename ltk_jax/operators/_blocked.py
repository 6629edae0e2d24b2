"""One kernel as a low-rank part plus blocks, at a cost that is linear in the rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import as_count, cast, is_traced, private_copy, raise_first
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.gram import Gram, Whitener
from ltk_jax._leaves.fit import LANDMARKS, LEAF_SIZE
from ltk_jax._leaves.partition import Partition
from ltk_jax._leaves.predictor import LeafFunction, filled
from ltk_jax._leaves.split import Split, least_nugget
from ltk_jax._ridge.blocks import BlockForm, BlockMatrix
from ltk_jax.kernels import Kernel
from ltk_jax.kernels._kernel import require_single
from ltk_jax.kernels._rows import Header, as_numbers, as_rows, column_names, row_faults


def _read(kernel: Kernel, X: Any) -> tuple[Kernel, jax.Array]:
    require_single(kernel, "A blocked kernel")
    kernel = kernel._resolve(header := Header.of(X))
    rows = as_rows(as_numbers(X, kernel._reads(header.width)), "X")
    kernel = kernel._cast(rows.dtype)
    raise_first(row_faults(rows, "X") | kernel._faults())
    return kernel, rows


def make_partition(
    kernel: Kernel, X: Any, leaf_size: int = LEAF_SIZE, n_landmarks: int = LANDMARKS, seed: int = 0
) -> Partition:
    """Sort the rows of X (m, d) into leaves of neighbours under `kernel`, and draw landmarks.

    It needs the values of both, so call it outside `jit` and `grad`.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X = np.array([[0.0], [9.0], [1.0], [8.0]])
    >>> partition = ltk.operators.make_partition(ltk.kernels.Gaussian(1), X, leaf_size=2)
    >>> sorted(np.sort(partition.slots).tolist())
    [[0, 2], [1, 3]]
    """
    leaf_size, n_landmarks = as_count(leaf_size, "leaf_size"), as_count(n_landmarks, "n_landmarks")
    if is_traced(kernel, X):
        raise ValueError(
            "Rows cannot be sorted into leaves under jit, grad or vmap. Call make_partition "
            "outside, and pass its result to blocked."
        )
    with jax.ensure_compile_time_eval():
        kernel, rows = jax.tree.map(np.array, _read(kernel, X))
        order = np.random.default_rng(seed).permutation(m := len(rows))
        return Partition.of(kernel, rows, order, min(leaf_size, m), min(n_landmarks, m), rows.dtype)


def blocked(kernel: Kernel, X: Any, partition: Partition | None = None) -> "BlockedKernel":
    """`kernel` on the rows of X (m, d), to pass as `gram` to `fit_kernel`.

    It is exact between the rows of one leaf, and between leaves it is the Nystroem kernel of the
    landmarks, with any linear terms exact. That is a kernel too, and the fit is certified for it.
    It is differentiable in `kernel` and X. By default `partition` is `make_partition(kernel, X)`.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X, kernel = np.linspace(0, 6, 200)[:, None], ltk.kernels.Matern(1.0)
    >>> gram = ltk.operators.blocked(kernel, X, ltk.operators.make_partition(kernel, X, 32, 16))
    >>> result = ltk.fit_kernel(gram, np.sin(X[:, 0]), gamma=0.01)
    >>> bool(result.certified), round(float(gram.predict(result, [[np.pi / 2]])[0]), 2)
    (True, 1.0)
    """
    partition = make_partition(kernel, X) if partition is None else partition
    kernel, rows = private_copy(_read(kernel, X))
    if not isinstance(partition, Partition):
        raise ValueError(f"partition must come from make_partition, not be {partition!r}.")
    count = len(rows) if is_traced(partition) else np.sum(np.asarray(partition.slots) >= 0)
    if count != len(rows):
        raise ValueError(f"partition is of {count} rows, but X has {len(rows)}. Make it from X.")
    return dataclasses.replace(_blocked(kernel, rows, partition), _column_names=column_names(X))


@compiled(measures_pairs=True)
def _blocked(kernel: Kernel, rows: jax.Array, partition: Partition) -> "BlockedKernel":
    split = Split.of(kernel, rows[partition.landmarks], least_nugget(rows.dtype))
    (shared, features), slots = split.features(rows), partition.slots
    block = jax.checkpoint(lambda own: split.block(rows[own], shared[own]), prevent_cse=False)
    matrix = BlockMatrix(features.T, lax.map(block, filled(slots)), slots)
    return BlockedKernel(matrix, split, partition, rows)


@pytree
class BlockedKernel:
    """The result of `blocked`. It holds m (r + leaf size) numbers, for r features.

    Attributes:
        partition: Its leaves and landmarks.
    """

    _matrix: BlockMatrix = dataclasses.field(repr=False)
    _split: Split = dataclasses.field(repr=False)
    partition: Partition
    _rows: jax.Array = dataclasses.field(repr=False)
    _column_names: tuple[str, ...] | None = static(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        """(1, m)."""
        return 1, len(self._rows)

    @property
    def dtype(self) -> Any:
        """The dtype that a fit computes in."""
        return self._rows.dtype

    def diagonals(self) -> jax.Array:
        """Its diagonal, (1, m)."""
        return self._matrix.diagonal()[None]

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """K c, (1, m, k), for c of shape (m, k); zero outside the mask `live`."""
        return jnp.where(True if live is None else live[0], self._matrix.apply(coef), 0)[None]

    def combine(self, weights: jax.Array) -> Gram:
        """weights_0 K, in the form that the solver uses."""
        return _BlockGram(self._matrix, weights[0])

    def _new_rows(self, X: Any) -> Any:
        width = self._rows.shape[1]
        Header(width, self._column_names).require_match(X, "X", "the training table")
        rows = cast(as_numbers(X, self._split.kernel._reads(width)), "X", self.dtype)
        raise_first(row_faults(rows, "X"))
        return rows

    def cross(self, X: Any) -> jax.Array:
        """Its matrix between new rows X (m', d) and the training rows, (m', m), for `predict`.

        Unlike `BlockedKernel.predict`, it works under every transform.
        """
        return _cross(self, self._new_rows(X))

    def _function(self, coef: Any) -> LeafFunction:
        held = self._split, self.partition, self._rows, coef, *_expansions(self, coef)
        return LeafFunction(*jax.tree.map(np.asarray, held))

    def predict(self, result: Any, X: Any, *, covariates: Any = None) -> jax.Array:
        """`result.predict(self.cross(X))`, at a cost for each row that does not grow with m."""
        if is_traced(self, result, X):
            return result.predict(self.cross(X), covariates=covariates)
        if result.coef.shape[:1] != self.shape[1:]:
            raise ValueError(
                f"result has a coef of shape {result.coef.shape}, but this kernel is on "
                f"{self.shape[1]} rows. Pass one fit that was made with it."
            )
        coef = result.coef.reshape(self.shape[1], -1)
        with jax.ensure_compile_time_eval():
            values = self._function(coef)(np.asarray(self._new_rows(X)))
        values = values.reshape(len(values), *result.coef.shape[1:]) + result._level
        return result._with_covariates(values, covariates)


@compiled(measures_pairs=True)
def _cross(gram: BlockedKernel, rows: jax.Array) -> jax.Array:
    split, matrix, partition = gram._split, gram._matrix, gram.partition
    shared, features = split.features(rows)
    remainder = split.cross(rows, shared, gram._rows, matrix.features[: len(split.half)].T)
    numbers = jnp.arange(len(matrix.slots), dtype=rows.dtype)[:, None, None]
    own = matrix.scattered(jnp.broadcast_to(numbers, (*matrix.slots.shape, 1)))
    leaves = lax.stop_gradient(partition).leaves_of(lax.stop_gradient(rows))
    return features @ matrix.features + jnp.where(leaves[:, None] == own.T, remainder, 0)


@compiled()
def _expansions(gram: BlockedKernel, coef: jax.Array) -> tuple[jax.Array, jax.Array]:
    matrix, rank = gram._matrix, len(gram._split.half)
    loadings = matrix.features @ coef

    def expansion(leaf: Any) -> jax.Array:
        return gram._split.expansion(matrix.features[:rank, leaf[0]].T, leaf[1], loadings)

    return lax.map(expansion, (matrix.slots, matrix.gathered(coef))), loadings[rank:]


@pytree
class _BlockGram:
    """The `Gram` `weight` times `matrix`, on the rows that are `kept`."""

    matrix: BlockMatrix
    weight: jax.Array
    kept: Any = True

    def on_rows(self, kept: jax.Array) -> "_BlockGram":
        return dataclasses.replace(self, kept=kept)

    def apply(self, coef: jax.Array) -> jax.Array:
        return jnp.where(self.kept, self.weight * self.matrix.apply(coef * self.kept), 0)

    def whitener(self, h: jax.Array, jitter: jax.Array) -> Whitener:
        scales = jnp.sqrt(self.weight * h).T[..., None]
        factors = lax.map(lambda scale: BlockForm.of(self.matrix, scale, jitter), scales)
        return _BlockWhitener(jnp.sqrt(h), factors)


@pytree
class _BlockWhitener:
    """It maps v to the residual of [H scale v; 0] after least squares on [W'; I].

    `decomposition` stacks the `BlockForm` of each column of `scale`.
    """

    scale: jax.Array
    decomposition: Any

    def _each(self, function: Callable[..., jax.Array], vectors: jax.Array) -> jax.Array:
        """`function(form, columns)`, for each form and the outputs that it serves."""
        q, length, k = vectors.shape
        columns = vectors.transpose(2, 0, 1).reshape(self.scale.shape[1], -1, length).mT
        found = jax.vmap(function)(self.decomposition, columns)
        return found.mT.reshape(k, q, -1).transpose(1, 2, 0)

    def whiten(self, vectors: jax.Array) -> jax.Array:
        def residual(form: BlockForm, columns: jax.Array) -> jax.Array:
            return jnp.vstack(_residual(form, form.half(columns), 0))

        return self._each(residual, self.scale * vectors)

    def unwhiten(self, vectors: jax.Array) -> jax.Array:
        def back(form: BlockForm, columns: jax.Array) -> jax.Array:
            return form.half_transposed(_residual(form, *jnp.split(columns, [len(self.scale)]))[0])

        return self.scale * self._each(back, vectors)


def _residual(form: BlockForm, top: jax.Array, bottom: Any) -> tuple[jax.Array, jax.Array]:
    fitted = form.rest.core.solve(form.rest.features @ top + bottom)
    return top - form.rest.features.T @ fitted, bottom - fitted
