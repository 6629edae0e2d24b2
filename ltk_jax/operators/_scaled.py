"""Kernels of unit variance, so that none is chosen for its units alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import is_traced
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.gram import Gram
from ltk_jax.kernels import Bank, _bank
from ltk_jax.operators._low_rank import LowRankKernels
from ltk_jax.operators._protocol import DerivedKernels, KernelOperator
from ltk_jax.operators._stored import StoredKernels


@pytree
class ScaledKernels(DerivedKernels):
    """The `KernelOperator` whose kernels are those of `members`, each times its factor."""

    members: KernelOperator
    factors: jax.Array

    def diagonals(self) -> jax.Array:
        return self.factors[:, None] * self.members.diagonals()

    def combine(self, weights: jax.Array) -> Gram:
        return self.members.combine(self.factors * weights)

    def apply(self, coef: jax.Array, live: jax.Array | None = None) -> jax.Array:
        return self.factors[:, None, None] * self.members.apply(coef, live)


def _stretched(features: jax.Array, factors: jax.Array) -> jax.Array:
    return features * root(factors)[:, None, None]


# `compiled` cannot give an argument's memory to the result, and features may fill most of it.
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


@compiled(measures_pairs=True)
def stack_and_factors(bank: Bank, weight: Any) -> tuple[StoredKernels, Any]:
    """A bank's kernels, and their `unit_variance_factors`, in one program."""
    kernels = StoredKernels(_bank._stack(bank, None, None))
    return kernels, unit_variance_factors(kernels, weight)


@compiled()
def _combined(kernels: KernelOperator, weights: Any, coef: Any) -> tuple[jax.Array, jax.Array]:
    learned: Any = kernels.combine(weights)
    return learned.matrix, kernels.apply(coef, weights != 0)


def kernel_and_images(kernels: Any, result: Any) -> tuple[Any, Any]:
    """The kernel that a fit learned, or its features; and K_j c for each j that has a weight."""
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
    return kernel, images
