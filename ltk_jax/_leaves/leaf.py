"""The programs for one leaf. Their shapes do not depend on how many leaves there are.

With S = diag(sqrt(w / gamma)), a leaf's H is the inverse factor of I + S R S. Whitened by H S,
the rows are independent: a ridge regression on the features, beside the unpenalised basis B. Its
unknowns are the `loadings`, and G is the inverse factor of its normal equations.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import compiled, summed_product
from ltk_jax._leaves.split import Split
from ltk_jax._numerics import linalg
from ltk_jax._ridge.blocks import inverse_factor
from ltk_jax._ridge.forms import shifted


class Leaf(NamedTuple):
    """S (n, 1), the landmarks' features (n, r), H, and H S [features, B]."""

    scale: jax.Array
    shared: jax.Array
    half: jax.Array
    white: jax.Array


class LeafSolution(NamedTuple):
    """S^-1 c, the landmarks' coefficients, [features, B]'c, and ||H^-T S^-1 c||^2."""

    pulls: jax.Array
    expansion: jax.Array
    correlations: jax.Array
    squares: jax.Array


@compiled()
def _shifted(block: jax.Array, scale: jax.Array) -> jax.Array:
    return shifted(block, scale[:, 0], 0)


@compiled()
def _whitened(half: jax.Array, scale: jax.Array, *columns: jax.Array) -> jax.Array:
    return half @ (scale * jnp.hstack(columns))


def factored(split: Split, rows: Any, scale: Any, basis: Any) -> Leaf:
    shared, features = split.features(rows)
    half = inverse_factor(_shifted(split.block(rows, shared), scale))
    return Leaf(scale, shared, half, _whitened(half, scale, features, basis))


@compiled()
def accumulated(totals: Any, leaf: Leaf, y: jax.Array) -> tuple[jax.Array, ...]:
    """The normal equations' matrix and right-hand side, and log det (I + S R S), with this leaf."""
    side = summed_product(summed_product(leaf.half, leaf.scale * y).T, leaf.white).T
    own = leaf.white.T @ leaf.white, side, -2 * jnp.sum(jnp.log(jnp.diagonal(leaf.half)))
    return tuple(map(jnp.add, totals, own))


@compiled()
def solved(normal: Any, side: Any, penalised: Any, jitter: Any) -> tuple[jax.Array, jax.Array]:
    """G and the loadings. The basis may have collinear columns."""
    diagonal = jnp.diagonal(normal)
    rise = penalised + jnp.where(diagonal + penalised > 0, jitter * diagonal, 1)
    lower = linalg.cholesky((normal + jnp.diag(rise)).T)
    core = linalg.solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype))
    return core, linalg.cho_solve(lower, side)


@compiled()
def finished(split: Split, leaf: Leaf, y: jax.Array, loadings: jax.Array) -> LeafSolution:
    left = summed_product(leaf.half, leaf.scale * y) - summed_product(leaf.white, loadings)
    pulls = summed_product(left.T, leaf.half).T
    expansion = split.expansion(leaf.shared, leaf.scale * pulls, loadings)
    return LeafSolution(pulls, expansion, summed_product(left.T, leaf.white).T, jnp.sum(left**2))


@compiled()
def influences(leaf: Leaf, core: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array]:
    """U and V for some of its rows, where P = U U' within a leaf, less V V' over all the rows."""
    own = leaf.half[:, places].T
    return own, (own @ leaf.white) @ core.T


@compiled()
def _known(cross: Any, features: Any, basis: Any, leaf: Leaf, core: Any) -> Any:
    known = (cross * leaf.scale.T) @ leaf.half.T
    return known, (jnp.hstack([features, basis]) - known @ leaf.white) @ core.T


def posterior_parts(split: Split, rows: Any, basis: Any, own: Any, leaf: Leaf, core: Any) -> Any:
    """For new `rows` of the leaf whose rows are `own`: R's diagonal, the features, U and V.

    The covariance of f + B a, times gamma / s^2, is R - U U' within a leaf, plus V V'.
    """
    shared, features = split.features(rows)
    known = _known(split.cross(rows, shared, own, leaf.shared), features, basis, leaf, core)
    return split.diagonal(rows, shared), features, *known
