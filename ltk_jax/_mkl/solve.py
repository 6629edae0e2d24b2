"""Which method a problem gets."""

import jax
from jax import lax

from ltk_jax._base.arrays import finite
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl import interior_point, ridge, square_loss
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.weight_set import Ball, WeightSet


def uses_newton(risk: Risk, weight_set: WeightSet) -> bool:
    return risk.is_square and weight_set.region is None and weight_set.ball is not Ball.NONE


def solve(
    problem: MKLProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None = None,
    enough: jax.Array | None = None,
    ratio: jax.Array | None = None,
) -> tuple[Solution, jax.Array]:
    """A solution within a relative gap of `tol`, or the best met; and the number of steps.

    A `warm` start whose c is zero counts as a cold one. At a gap of `enough` over the kernels in
    use, the solve ends early, with no certificate and no exact zeros. Newton's method gives an
    `outlook` at gamma times `ratio`.
    """
    problem, tol, warm = lax.stop_gradient((problem, tol, warm))
    if problem.risk.is_square and problem.weight_set.is_fixed:
        return ridge.solve(problem, tol, max_iter)
    if uses_newton(problem.risk, problem.weight_set):
        return square_loss.solve(problem, tol, max_iter, finite(warm), enough, ratio)
    return interior_point.solve(problem, tol, max_iter, finite(warm), enough)
