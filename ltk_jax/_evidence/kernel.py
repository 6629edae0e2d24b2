"""The kernel that is chosen: on each view, two Matern kernels and some linear ones."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import nan_if, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_shifted, not_finite, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax.kernels import Matern

# One is smooth and one rough. At these rates both decay as exp(-sqrt(3) distance).
MATERNS = Matern(np.ones(1), nu=1.5), Matern(np.sqrt([3.0]), nu=0.5)
BAD_X = "X contains NaN or infinity. Drop those rows, or fill them."


def _squared_distances(X: jax.Array, Z: jax.Array) -> jax.Array:
    """By one product, for centred rows. What cannot be told from its rounding is zero."""
    sizes = jnp.sum(X**2, axis=1)[:, None] + jnp.sum(Z**2, axis=1)
    squares = sizes - 2 * X @ Z.T
    return jnp.where(squares > 32 * jnp.finfo(X.dtype).eps * sizes, squares, 0)


@pytree
class ViewKernels:
    """The kernels of some views of like width. Every array has a first axis over those views.

    Attributes:
        view: Each one's position among all the views.
        columns, scales: For the distance and then for each linear kernel, the columns that it
            reads and their factors. Padding has a factor of zero.
        materns: The factors of the two Matern kernels.
    """

    view: jax.Array
    columns: tuple[jax.Array, ...]
    scales: tuple[jax.Array, ...]
    materns: jax.Array

    def times(self, factors: jax.Array) -> Self:
        """With each view's kernels multiplied by its factor."""
        scales = self.scales[0], *(root(factors)[:, None] * scale for scale in self.scales[1:])
        return dataclasses.replace(self, scales=scales, materns=factors[:, None] * self.materns)

    # The rest is for one view, without the first axis.

    def read(self, X: Any) -> list[Any]:
        return [X[:, at] * scale for at, scale in zip(self.columns, self.scales, strict=True)]

    def nonlinear(self, X: jax.Array, Z: jax.Array) -> list[jax.Array]:
        """`MATERNS`, written out so that they share their exponential."""
        t = root(3 * _squared_distances(self.read(X)[0], self.read(Z)[0]))
        decay = jnp.exp(-t)
        return [self.materns[0] * (1 + t) * decay, self.materns[1] * decay]

    def gram(self, X: jax.Array, Z: jax.Array) -> jax.Array:
        left, right = (jnp.concatenate(self.read(rows)[1:], axis=1) for rows in (X, Z))
        return jnp.add(*self.nonlinear(X, Z)) + left @ right.T

    def images(self, X: jax.Array, Z: jax.Array, coef: jax.Array) -> jax.Array:
        """Each kernel times `coef`: (kernels, len(X), k)."""
        linear = [x @ (z.T @ coef) for x, z in zip(self.read(X)[1:], self.read(Z)[1:], strict=True)]
        return jnp.stack([gram @ coef for gram in self.nonlinear(X, Z)] + linear)

    def diagonals(self, X: jax.Array) -> jax.Array:
        linear = [jnp.sum(x**2, axis=1) for x in self.read(X)[1:]]
        return jnp.stack([*(jnp.full(len(X), factor) for factor in self.materns), *linear])


Stacks = tuple[ViewKernels, ...]


def fold_views(visit: Callable[[Any, ViewKernels], Any], carry: Any, stacks: Stacks) -> Any:
    """`carry` after `visit(carry, view)` for each view. Reverse mode holds one view at a time."""
    for stack in stacks:
        if len(stack.view) == 1:
            carry = visit(carry, jax.tree.map(lambda x: x[0], stack))
        else:
            step = jax.checkpoint(lambda carry, view: (visit(carry, view), None), prevent_cse=False)
            carry = lax.scan(step, carry, stack)[0]
    return carry


def by_view(function: Callable[[ViewKernels], jax.Array], stacks: Stacks) -> jax.Array:
    """`function(view)` for each view, in their order along a new first axis."""
    one = jax.eval_shape(lambda stack: function(jax.tree.map(lambda x: x[0], stack)), stacks[0])
    empty = jnp.zeros((sum(len(stack.view) for stack in stacks), *one.shape), one.dtype)
    return fold_views(lambda found, view: found.at[view.view].set(function(view)), empty, stacks)


def total_gram(stacks: Stacks, X: jax.Array, Z: jax.Array) -> jax.Array:
    zero = jnp.zeros((len(X), len(Z)), X.dtype)
    return fold_views(lambda total, view: total + view.gram(X, Z), zero, stacks)


@pytree
class ChosenKernel:
    """What `choose_kernel` returns, as an immutable pytree.

    Attributes:
        gamma: The penalty's strength that goes with `gram`.
        weights: Each kernel's share of the variance, (views, 3): Matern 3/2, Matern 1/2 and
            linear. They sum to 1, and are exactly zero for a view that does not help.
        rates: The factor on each column's squared differences, in its own units, (d,). For a column
            in several views, their sum.
        log_evidence: The log marginal likelihood of the standardised y where the search ended.
        n_iter: The evaluations that it took.
        converged: Whether it ended before `max_iter`.
    """

    gamma: jax.Array
    weights: jax.Array
    rates: jax.Array
    log_evidence: jax.Array
    n_iter: jax.Array
    converged: jax.Array
    _stacks: Stacks
    _origin: jax.Array
    _mean: jax.Array
    _factors: jax.Array

    def gram(self, X: Any, Z: Any = None) -> jax.Array:
        """The kernel between the rows X and Z, (len(X), len(Z)). By default Z is X."""
        rows = [self._shifted(X), self._shifted(X if Z is None else Z)]
        gram, broken = _checked_gram(self, *rows)
        raise_first(Faults({BAD_X: broken}))
        return gram

    def _shifted(self, X: Any) -> Any:
        if np.shape(X)[1:] != self._origin.shape:
            raise ValueError(f"X must have shape (m, {len(self._origin)}), not {np.shape(X)}.")
        return as_shifted(X, "X", self._origin.dtype, self._origin)[0]


@compiled()
def _checked_gram(kernel: ChosenKernel, X: jax.Array, Z: jax.Array) -> tuple[jax.Array, jax.Array]:
    standard = ((rows - kernel._mean) * kernel._factors for rows in (X, Z))
    broken = not_finite(X) | not_finite(Z)
    return nan_if(broken, total_gram(kernel._stacks, *standard), (kernel, X, Z)), broken
