"""What a step lowers on one block, and its slopes in the block's covariance matrix."""

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import summed_product
from ltk_jax._ridge.blocks import inverse_factor


def slopes(
    covariance: jax.Array, y: jax.Array, weight: jax.Array, groups: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """sum_i w_i r_i^2 and half its slope, for the residuals r of fits that lack a row or its group.

    Then the slope of minus the log likelihood for each value, at the variance that suits y.
    Written out, they take half the products that differentiating the factor would.
    """
    half = inverse_factor(covariance)
    inverse, weight = half.T @ half, weight[:, None]
    coef = summed_product(inverse, y)
    if groups is None:
        residuals = coef / (diagonal := jnp.diagonal(inverse)[:, None])
        pulls = weight * residuals / diagonal
        found = inverse * jnp.sum(pulls * residuals, axis=1)
    else:
        half = inverse_factor(jnp.where(together := groups == groups[:, None], inverse, 0))
        residuals = half.T @ (half @ coef)
        pulls = half.T @ (half @ (weight * residuals))
        found = inverse @ jnp.where(together, pulls @ residuals.T, 0)
    of_error = found @ inverse - summed_product(inverse, pulls) @ coef.T
    of_likelihood = inverse / jnp.sum(weight > 0) - divide(coef, jnp.vdot(coef, y)) @ coef.T
    return jnp.sum(weight * residuals**2), of_error, of_likelihood / 2
