"""The optimality conditions of a `Problem`, which give its solution derivatives.

With the active set frozen, the solution is a stationary point of

    Q(z) + a'(z - b) - sum_j lambda_j a'K_j a / (4 gamma) - nu room(lambda)

in the predictions z, the dual variable a, the intercept b, the weights and the ball's multiplier.
A row that sits on a kink of its loss stays there: its z is the kink's position.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._core.newton import Pairs
from ltk_jax._core.problem import Problem
from ltk_jax._core.saddle import Sides, WeightBlock, factor_saddle
from ltk_jax._core.solve import Solution
from ltk_jax._core.start import Model
from ltk_jax._core.weight_set import Ball
from ltk_jax._jax import divide
from ltk_jax._solvers import implicit


class _Unknowns(NamedTuple):
    z: jax.Array
    dual: jax.Array
    intercept: jax.Array
    weights: jax.Array
    nu: jax.Array


class _Frozen(NamedTuple):
    """The problem and its active set: `on_kink` is (pieces, m, k), with at most one piece set."""

    problem: Problem
    on_kink: jax.Array
    free: jax.Array


def differentiable(problem: Problem, solution: Solution) -> tuple[Model, jax.Array, jax.Array]:
    """The solution's model, objective and scores, as functions of the problem."""
    point, on_kink, free = _stationary(lax.stop_gradient(problem), solution)
    frozen = _Frozen(problem, on_kink, free)
    point = implicit.stationary_point(_lagrangian, _inverse_hessian, point, frozen)
    coef = implicit.known_value(
        lambda parts: parts[0] / (2 * parts[1]), solution.model.coef, (point.dual, problem.gamma)
    )
    return (
        Model(point.weights, coef, point.intercept),
        implicit.optimal_value(_lagrangian, solution.objective, point, frozen),
        implicit.known_value(lambda parts: _scores(*parts), solution.scores, (problem, coef)),
    )


def _scores(problem: Problem, coef: jax.Array) -> jax.Array:
    return problem.scores(coef, problem.kernels.apply(coef))


def _stationary(problem: Problem, solution: Solution) -> tuple[_Unknowns, jax.Array, jax.Array]:
    risk, weight_set, model = problem.risk, problem.weight_set, solution.model
    pairs, dual = Pairs(problem), 2 * problem.gamma * model.coef

    inside = ~jnp.any(pairs.rows(solution.vanishes), axis=0) & (risk.weight > 0) & risk.has_kinks
    on_kink = inside & (jnp.cumsum(inside, axis=0) == 1)

    # Where the fit nearly interpolates, the dual variable knows the residual better than z does.
    z = solution.fitted + model.intercept
    slope, h = risk.derivatives(z)
    z -= divide(dual + slope, h + 1 / _row_stiffness(problem, model.weights)) * (h > 0)

    free = (model.weights > 0) & (solution.scores > 0) & ~solution.vanishes[pairs.weights]
    nu = model.weights @ solution.scores / (model.weights @ weight_set.normal(model.weights))
    point = _Unknowns(z, dual, model.intercept, model.weights, nu)
    return point, on_kink, free & (not weight_set.is_fixed)


def _row_stiffness(problem: Problem, weights: jax.Array) -> jax.Array:
    """How far a row's prediction moves per unit of its own dual variable, made positive."""
    diagonal = weights @ problem.kernels.diagonals() / (2 * problem.gamma)
    largest = jnp.max(diagonal)
    return jnp.where(diagonal > 0, diagonal, jnp.where(largest > 0, largest, 1))[:, None]


def _lagrangian(point: _Unknowns, frozen: _Frozen) -> jax.Array:
    problem, on_kink, free = frozen
    risk = problem.risk
    kinked = jnp.any(on_kink, axis=0)
    kinks = jnp.sum(jnp.where(on_kink, risk.pieces.sign * risk.pieces.gain, 0), axis=0)
    z = jnp.where(kinked, kinks, point.z)
    value = jnp.sum(risk.weight * jnp.where(kinked, 0, risk.loss(risk.y, point.z)))
    value += jnp.vdot(point.dual, z - point.intercept * risk.fit_intercept)
    value -= point.weights @ _scores(problem, point.dual / (2 * problem.gamma))
    return value - jnp.any(free) * point.nu * problem.weight_set.room(point.weights)


def _inverse_hessian(point: _Unknowns, frozen: _Frozen) -> Callable[[_Unknowns], _Unknowns]:
    problem, on_kink, free = frozen
    risk, weight_set, gamma = problem.risk, problem.weight_set, problem.gamma
    eps = jnp.finfo(gamma.dtype).eps
    give = eps ** (2 / 3)  # what stands in for an exact equality; refinement removes it
    kinked = jnp.any(on_kink, axis=0)
    h = jnp.where(kinked, 1 / (give * _row_stiffness(problem, point.weights)), 0)
    h += risk.derivatives(point.z)[1]
    h = h[:, :1] if risk.pieces.lower is None else h

    # On the simplex, a unique optimum keeps at most m k + 1 kernels, so the rest can be left out.
    weights, kept = point.weights, jnp.arange(weight_set.n)
    if weight_set.is_simplex and weight_set.n > point.z.size + 1:
        kept = lax.top_k(jnp.where(free, weights, 0), point.z.size + 1)[1]
    gram, coef = problem.kernels.combine(weights), point.dual / (2 * gamma)
    images = problem.kernels.apply(coef, free)
    normal = weight_set.normal(weights)
    curvature = give * divide(problem.scores(coef, images), weights)
    if weight_set.ball is Ball.POWER:
        curvature += (weight_set.p - 1) * point.nu * divide(normal, weights)
    block = WeightBlock(images[kept], free[kept], curvature[kept], normal[kept], 0 * gamma)
    solve = factor_saddle(
        gram,
        gamma,
        h,
        None if weight_set.is_fixed else block,
        point.z.shape[1],
        risk.fit_intercept,
        eps * len(h) ** 0.5,
    )

    def inverse(rhs: _Unknowns) -> _Unknowns:
        # The equation in z reads h dz + da = rhs.z. Where h is small, rhs.z moves da directly.
        rigid = h * _row_stiffness(problem, weights) > 1
        direct = jnp.where(rigid, 0, rhs.z)
        step = solve(
            Sides(
                divide(rhs.z - direct, h) - rhs.dual - gram.apply(direct) / (2 * gamma),
                (rhs.weights + jnp.sum(images * direct, axis=(1, 2)))[kept],
                -rhs.intercept - jnp.sum(direct, axis=0),
                rhs.nu,
            )
        )
        da, dweights = direct + step.rows, jnp.zeros_like(weights).at[kept].set(step.weights)
        dz = (
            rhs.dual
            + step.total
            + gram.apply(da) / (2 * gamma)
            + jnp.tensordot(dweights, images, 1)
        )
        dz = jnp.where(rigid, divide(rhs.z - da, h), dz)
        return _Unknowns(jnp.where(kinked, 0, dz), da, step.total, dweights, step.ball)

    return inverse
