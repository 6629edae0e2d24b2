"""Derivatives under a loss with no conjugate, whose Newton model gives the inverse Hessian."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from ltk_jax._duality.smooth import transposed
from ltk_jax._mkl import derivatives
from ltk_jax._mkl.problem import MKLProblem, Solution
from ltk_jax._mkl.smooth_loss import newton_model


def _without_loss(problem: MKLProblem) -> MKLProblem:
    return dataclasses.replace(problem, risk=problem.risk.stand_in)


def differentiable(problem: MKLProblem, solution: Solution) -> Solution:
    """With its numbers as functions of the problem. The bound moves with the objective."""
    solution, fixed = lax.stop_gradient((solution, problem))
    stationary = derivatives._stationary(_without_loss(fixed), solution)
    return derivatives.moving_with(problem, solution, *stationary, _lagrangian, _inverse_hessian)


def _lagrangian(point: Any, conditions: Any) -> jax.Array:
    problem, active = conditions
    return problem.risk.value(point.z) + derivatives._lagrangian(
        point, (_without_loss(problem), active)
    )


def _inverse_hessian(point: Any, conditions: Any) -> Callable[[Any], Any]:
    """In the model's variables, z is T z and the dual variable a is the one whose T'a is a."""
    problem, active = conditions
    T = (local := problem.risk.expansion(point.z)).T
    moved = point._replace(z=T.apply(point.z), dual=transposed(T.solve, point.dual))
    solve = derivatives._inverse_hessian(moved, (newton_model(problem, point.z, local, 0), active))

    def inverse(rhs: Any) -> Any:
        step = solve(rhs._replace(z=transposed(T.solve, rhs.z), dual=T.apply(rhs.dual)))
        return step._replace(z=T.solve(step.z), dual=transposed(T.apply, step.dual))

    return inverse
