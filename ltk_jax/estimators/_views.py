"""Views and kernels of unit variance, so that no kernel is chosen for its units alone.

Every statistic is weighted, so a row of no weight, held out or padding, leaves no trace.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base import padding
from ltk_jax._base.arrays import divide, root
from ltk_jax._base.columns import moments, reciprocal
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import is_traced
from ltk_jax._base.pytrees import pytree
from ltk_jax._selection.held_out import tied
from ltk_jax.kernels import Bank, _bank
from ltk_jax.kernels._kinds import Kind
from ltk_jax.kernels._measures import Measure, compiled_for_pairs
from ltk_jax.kernels._rows import Views
from ltk_jax.operators import LowRankKernels
from ltk_jax.operators._protocol import Gram, KernelOperator
from ltk_jax.operators._stored import StoredKernels


@dataclasses.dataclass(frozen=True)
class ScaledViews:
    """Each view's columns, less `origin` (d,), times `column_factors` and the view's `factors`."""

    names: tuple[str, ...]
    columns: Views
    origin: np.ndarray
    factors: np.ndarray
    column_factors: Any = 1.0

    @classmethod
    def of(
        cls, names: Sequence[str], columns: Views, X: np.ndarray, weight: np.ndarray, stretch: Any
    ) -> Self:
        """Each view is centred, and after `stretch` the variances of its columns sum to 1."""
        mean, deviations = moments(X, weight)
        spreads = np.array([np.hypot.reduce((deviations * stretch)[list(v)]) for v in columns])
        return cls(tuple(names), columns, mean, reciprocal(spreads), stretch)

    def read(self, X: np.ndarray, view: int) -> np.ndarray:
        columns = list(self.columns[view])
        factors = np.broadcast_to(self.column_factors, X.shape[1])[columns] * self.factors[view]
        block = (X[:, columns] - self.origin[columns]) * factors
        return padding.with_zero_columns(block) if len(self.columns) == 1 else block

    def side_by_side(self, X: np.ndarray) -> tuple[np.ndarray, dict[str, range]]:
        """One table of all the views, and the columns that each has in it."""
        blocks = [self.read(X, view) for view in range(len(self.columns))]
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
        return np.hstack(blocks), dict(zip(self.names, map(range, edges, edges[1:]), strict=True))


@pytree
class ScaledKernels:
    """The `KernelOperator` whose kernels are those of `members`, each times its factor."""

    members: KernelOperator
    factors: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.members.shape

    @property
    def dtype(self) -> Any:
        return self.members.dtype

    def diagonals(self) -> jax.Array:
        return self.factors[:, None] * self.members.diagonals()

    def combine(self, weights: jax.Array) -> Gram:
        return self.members.combine(self.factors * weights)

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return self.factors[:, None, None] * self.members.apply(coef, live)


def _stretched(features: jax.Array, factors: jax.Array) -> jax.Array:
    return features * root(factors)[:, None, None]


_stretched_in_place = jax.jit(_stretched, donate_argnums=0)


def times(kernels: KernelOperator, factors: Any) -> KernelOperator:
    """Each kernel times its factor, with no copy. Low-rank `kernels` are used up."""
    if isinstance(kernels, LowRankKernels):  # The fit has a quicker way for this very class.
        # Reverse mode will read the features again.
        stretch = _stretched if is_traced(kernels) else _stretched_in_place
        return LowRankKernels(stretch(kernels.features, factors))
    return ScaledKernels(kernels, factors)


@compiled()
def unit_variance_factors(kernels: KernelOperator, weight: Any) -> jax.Array:
    """One over each kernel's variance in feature space, or 0 where that is only rounding."""
    share = weight / jnp.sum(weight)
    size = kernels.diagonals() @ share
    variance = size - kernels.apply(share[:, None])[:, :, 0] @ share
    return divide(1, jnp.where(variance > 100 * jnp.finfo(size.dtype).eps * size, variance, 0))


@compiled_for_pairs
def stack_and_factors(bank: Bank, weight: Any) -> tuple[StoredKernels, jax.Array]:
    """A bank's kernels, and their `unit_variance_factors`, in one program."""
    kernels = StoredKernels(_bank._stack(bank, None, None))
    return kernels, unit_variance_factors(kernels, weight)


@compiled()
def _combined(kernels: KernelOperator, weights: Any, coef: Any) -> tuple[jax.Array, jax.Array]:
    learned: Any = kernels.combine(weights)
    return learned.matrix, kernels.apply(coef, weights != 0)


def kernel_and_parts(kernels: Any, result: Any) -> tuple[Any, Any]:
    """As in `AsRidge`: the learned kernel, and each part of f that has a weight."""
    weights, coef = result._kernel_weights, result.coef.reshape(len(result.coef), -1)
    used = np.flatnonzero(weights)
    images: Any
    if isinstance(kernels, LowRankKernels):
        features = np.asarray(kernels.features)
        images = np.reshape([features[j].T @ (features[j] @ coef) for j in used], (-1, *coef.shape))
        kernel = (features * np.sqrt(weights)[:, None, None]).reshape(-1, len(coef))
        kernel = kernel if len(kernel) < len(coef) else kernel.T @ kernel
    elif isinstance(kernels.members, StoredKernels):  # Here NumPy spares a program.
        grams, factors = map(np.asarray, jax.tree.leaves(kernels))
        images = np.reshape([factors[j] * (grams[j] @ coef) for j in used], (-1, *coef.shape))
        kernel = np.tensordot(weights * factors, grams, 1)
    else:
        kernel, images = _combined(kernels, weights, coef)
        images = np.asarray(images)[used]
    return kernel, np.tensordot(tied(weights[used]) * weights[used], images, 1)


def count_kernels(kinds: Sequence[Kind]) -> int:
    """How many kernels a bank puts on each view, even while their rates are being traced."""
    return sum(np.size(getattr(kind, "omega", getattr(kind, "degree", 1))) for kind in kinds)


def one_by_one(kinds: Sequence[Kind]) -> tuple[Kind, ...]:
    """A kind for each kernel, in the order of a bank."""

    def split(kind: Any) -> list[Kind]:
        for name in ("omega", "degree"):
            if hasattr(kind, name):
                values = np.ravel(getattr(kind, name)).tolist()
                return [dataclasses.replace(kind, **{name: value}) for value in values]
        return [kind]

    return tuple(single._cast(np.float64) for kind in kinds for single in split(kind))


@compiled_for_pairs
def weighted_gram(kinds: tuple[Kind, ...], weights: jax.Array, X: Any, Z: Any) -> jax.Array:
    """sum_j weights_j K_j(X, Z), evaluating no kernel and no distance whose weight is zero."""

    def add_kernel(j: int, measured: jax.Array, total: jax.Array) -> jax.Array:
        return total + weights[j] * kinds[j]._values(measured, False)[0]

    def add_measure(measure: Measure, members: list[int], total: jax.Array) -> jax.Array:
        measured = measure.pairs(X, Z)
        for j in members:
            add = functools.partial(add_kernel, j, measured)
            total = lax.cond(weights[j] != 0, add, jnp.asarray, total)
        return total

    total = jnp.zeros((len(X), len(Z)), X.dtype)
    for measure in dict.fromkeys(kind._measure for kind in kinds):
        members = [j for j, kind in enumerate(kinds) if kind._measure == measure]
        add = functools.partial(add_measure, measure, members)
        total = lax.cond(jnp.any(weights[np.array(members)] != 0), add, jnp.asarray, total)
    return total
