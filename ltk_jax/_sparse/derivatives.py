"""The derivatives of a sparse fit, which are those of the same problem on kernels."""

from jax import lax

from ltk_jax._mkl import derivatives
from ltk_jax._numerics.implicit import known_value
from ltk_jax._sparse.problem import Attempt, SparseProblem


def differentiable(problem: SparseProblem, best: Attempt) -> Attempt:
    """With its numbers as functions of the problem."""
    best = lax.stop_gradient(best)
    solution = derivatives.differentiable(problem.over_kernels(), best.solution)
    coef = known_value(lambda x: x[0].coefficients(x[1]), best.coef, (problem, solution.model))
    return best._replace(coef=coef, solution=solution)
