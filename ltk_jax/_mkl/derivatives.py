"""The optimality conditions of an `MKLProblem`, which give its solution derivatives.

With the active set frozen, the solution is a stationary point of

    Q(z) + a'(z - B b) - sum_j lambda_j (a'K_j a / (4 gamma) - price)
         - y'(G x - h) - nu room(lambda)

in the predictions z, the dual variable a, the intercept b, the weights and the multipliers.
A row that sits on a kink of its loss stays there: its z is the kink's position.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._duality.rows import RowSystem
from ltk_jax._mkl import ridge
from ltk_jax._mkl.problem import ActiveSet, MKLProblem, Model, Solution
from ltk_jax._mkl.weight_set import Ball
from ltk_jax._mkl.weight_system import WeightSides
from ltk_jax._numerics import implicit


class _Unknowns(NamedTuple):
    z: jax.Array
    dual: jax.Array
    intercept: jax.Array
    x: jax.Array
    y: jax.Array
    nu: jax.Array


_Conditions = tuple[MKLProblem, ActiveSet]


def differentiable(problem: MKLProblem, solution: Solution) -> Solution:
    """With its numbers as functions of the problem. The bound moves with the objective."""
    if solution.decomposition is not None:
        return ridge.differentiable(problem, solution)
    solution = lax.stop_gradient(solution)
    point, active = _stationary(lax.stop_gradient(problem), solution)
    return moving_with(problem, solution, point, active, _lagrangian, _inverse_hessian)


def moving_with(
    problem: MKLProblem,
    solution: Solution,
    point: _Unknowns,
    active: ActiveSet,
    lagrangian: Any,
    inverse_hessian: Any,
) -> Solution:
    """The solution as a function of the problem, through that stationary point of a Lagrangian."""
    point = implicit.stationary_point(lagrangian, inverse_hessian, point, (problem, active))
    old = solution.model.coef
    coef = implicit.known_value(lambda x: x[0] / (2 * x[1]), old, (point.dual, problem.gamma))
    objective = implicit.optimal_value(lagrangian, solution.objective, point, (problem, active))
    scores = implicit.known_value(lambda x: x[0].scores_at(x[1]), solution.scores, (problem, coef))
    model = Model(point.x[: problem.weight_set.n], coef, point.intercept)
    return solution.moving(model, scores, objective)


def _stationary(problem: MKLProblem, solution: Solution) -> tuple[_Unknowns, ActiveSet]:
    risk, weight_set, model = problem.risk, problem.weight_set, solution.model
    on_kink, x, free, binding, multipliers = solution.active
    # Where the fit nearly interpolates, the dual variable knows the residual better than z does.
    z, dual = solution.fitted + risk.unpenalised(model.intercept), 2 * problem.gamma * model.coef
    slope, h = risk.derivatives(z)
    z -= divide(dual + slope, h + 1 / _sensitivity(problem, model.weights)) * (h > 0)

    free &= not weight_set.is_fixed
    if weight_set.region is None:
        free &= solution.scores > 0
        multipliers = divide(x @ solution.scores, x @ weight_set.normal(x))[None]
    ball_binds = (binding[-1] | (weight_set.region is None)) & jnp.any(free) & weight_set.has_ball
    binding = jnp.append(binding[:-1], ball_binds)
    multipliers = jnp.where(binding, multipliers, 0)
    unknowns = _Unknowns(z, dual, model.intercept, x, multipliers[:-1], multipliers[-1])
    return unknowns, ActiveSet(on_kink, x, free, binding, multipliers)


def _sensitivity(problem: MKLProblem, weights: jax.Array) -> jax.Array:
    """How far a row's prediction moves per unit of its own dual variable, made positive."""
    diagonal = weights @ problem.kernels.diagonals() / (2 * problem.gamma)
    largest = jnp.max(diagonal)
    return jnp.where(diagonal > 0, diagonal, jnp.where(largest > 0, largest, 1))[:, None]


def _lagrangian(point: _Unknowns, conditions: _Conditions) -> jax.Array:
    problem, (on_kink, _, _, binding, _) = conditions
    risk, weight_set = problem.risk, problem.weight_set
    kinked = jnp.any(on_kink, axis=0)
    kinks = jnp.sum(jnp.where(on_kink, risk.pieces.sign * risk.pieces.gain, 0), axis=0)
    z = jnp.where(kinked, kinks, point.z)
    value = jnp.sum(risk.weight * jnp.where(kinked, 0, risk.loss(risk.y, point.z)))
    value += jnp.vdot(point.dual, z - risk.unpenalised(point.intercept) * risk.has_unpenalised)
    value -= problem.penalty(point.x[: weight_set.n], point.dual / (2 * problem.gamma))
    value += weight_set.cost(point.x) - (binding[:-1] * point.y) @ weight_set.slacks(point.x)
    return value - binding[-1] * point.nu * weight_set.room(point.x)


def _inverse_hessian(point: _Unknowns, conditions: _Conditions) -> Callable[[_Unknowns], _Unknowns]:
    problem, (on_kink, _, free, binding, _) = conditions
    risk, weight_set, gamma = problem.risk, problem.weight_set, problem.gamma
    n, x, eps = weight_set.n, point.x, jnp.finfo(gamma.dtype).eps
    slight = eps ** (2 / 3)  # what stands in for an exact equality; refinement removes it
    kinked, sensitivity = jnp.any(on_kink, axis=0), _sensitivity(problem, x[:n])
    h = jnp.where(kinked, 1 / (slight * sensitivity), 0) + risk.derivatives(point.z)[1]
    h = h[:, :1] if risk.is_square else h
    gram = problem.combine(x[:n])
    rows = RowSystem(gram, h, gamma, risk, eps * len(h) ** 0.5)

    if not weight_set.is_fixed:
        model = Model(x[:n], coef := point.dual / (2 * gamma), point.intercept)
        images = problem.images(model, free[:n])
        whitened, normal = rows.whiten(images), weight_set.normal(x)
        system = problem.weight_system(model, whitened.white, free, eps * len(h) ** 0.5)
        scores = weight_set.padded(problem.scores(coef, images))
        curvature, scaling = slight * divide(scores, x), point.y
        if weight_set.region is not None:
            typical = divide(jnp.max(scores) + jnp.abs(weight_set.price), jnp.max(x))
            typical = jnp.where(typical > 0, typical, 1)
            curvature += slight * typical
            scaling = binding[:-1] * (typical + weight_set.region.absolute().apply(system.diagonal))
        if weight_set.ball is Ball.POWER:
            curvature += (weight_set.p - 1) * point.nu * divide(normal, x)
        ratio = jnp.where(binding[-1], 0, jnp.inf).astype(x.dtype)
        solve_weights = system.factor(curvature, scaling / slight, normal, ratio)

    def inverse(rhs: _Unknowns) -> _Unknowns:
        # The equation in z reads h dz + da = rhs.z. Where h is small, rhs.z moves da directly.
        steep = h * sensitivity > 1
        direct = jnp.where(steep, 0, rhs.z)
        left = divide(rhs.z - direct, h) - rhs.dual - gram.apply(direct) / (2 * gamma)
        side, total = rows.whiten(left), -rhs.intercept - risk.totals(direct)
        moves, dz = WeightSides(*map(jnp.zeros_like, rhs[3:])), rhs.dual
        if not weight_set.is_fixed:
            pull = whitened.dot(side, total) + jnp.sum(images * direct, axis=(1, 2))
            moves = solve_weights(WeightSides(rhs.x + weight_set.padded(pull), -rhs.y, rhs.nu))
            side = side.less(whitened, moves.weights[:n])
            dz += jnp.tensordot(moves.weights[:n], images, 1)
        da, db = rows.solve(side, total)
        da += direct
        dz += risk.unpenalised(db) + gram.apply(da) / (2 * gamma)
        dz = jnp.where(steep, divide(rhs.z - da, h), dz)
        return _Unknowns(jnp.where(kinked, 0, dz), da, db, *moves)

    return inverse
