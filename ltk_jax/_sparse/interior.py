"""The method for every set, loss and gamma: the interior point of the kernel fits."""

import jax
import jax.numpy as jnp

from ltk_jax._base.pytrees import select
from ltk_jax._mkl import interior_point
from ltk_jax._mkl.problem import Model
from ltk_jax._sparse.problem import Attempt, SparseProblem, Warm, best_constant


def attempt(
    problem: SparseProblem, tol: jax.Array, max_iter: jax.Array, warm: Warm | None = None
) -> Attempt:
    found, n_iter = interior_point.solve(problem.over_kernels(), tol, max_iter, warm and warm[1])
    if not problem.squared and problem.constraint._is_cone(problem.n_columns):
        # Just above `max_gamma`, an interior point can narrowly miss beta = 0.
        constant, (weights, c, _), active = best_constant(problem.risk), found.model, found.active
        zero = found._replace(
            model=Model(jnp.zeros_like(weights), c, constant),
            active=active._replace(x=jnp.zeros_like(active.x), free=jnp.zeros_like(active.free)),
            fitted=jnp.zeros_like(found.fitted),
            objective=problem.risk.value(constant),
            rounding=jnp.zeros_like(found.rounding),
        )
        found = select(zero.objective <= found.objective, zero, found)
    return Attempt(problem.coefficients(found.model), found, n_iter, problem.gap(found) <= tol)
