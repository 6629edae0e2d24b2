"""Which method a problem gets."""

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._mkl import interior_point, square_loss
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.weight_set import Ball


def solve(
    problem: MKLProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None = None,
    enough: jax.Array | None = None,
) -> tuple[Solution, jax.Array]:
    """A solution within a relative gap of `tol`, or the best met; and the number of steps.

    A `warm` start whose c is zero counts as a cold one. At a gap of `enough` over the kernels in
    use, the solve ends early, with no certificate and no exact zeros.
    """
    problem, tol, warm = lax.stop_gradient((problem, tol, warm))
    warm = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), warm)
    is_ball = problem.weight_set.region is None and problem.weight_set.ball is not Ball.NONE
    method = square_loss if problem.risk.is_square and is_ball else interior_point
    return method.solve(problem, tol, max_iter, warm, enough)
