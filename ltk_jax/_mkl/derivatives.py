"""The optimality conditions of a `Problem`, which give its solution derivatives.

With the active set frozen, the solution is a stationary point of

    Q(z) + a'(z - b) - sum_j lambda_j (a'K_j a / (4 gamma) - price) - y'(G x - h) - nu room(lambda)

in the predictions z, the dual variable a, the intercept b, the weights and the multipliers.
A row that sits on a kink of its loss stays there: its z is the kink's position.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.pairs import Pairs
from ltk_jax._mkl.probe import Solution
from ltk_jax._mkl.problem import Model, Problem
from ltk_jax._mkl.saddle import RowSystem, WeightSides, WeightSystem
from ltk_jax._mkl.weight_set import Ball
from ltk_jax._numerics import implicit


class _Unknowns(NamedTuple):
    z: jax.Array
    dual: jax.Array
    intercept: jax.Array
    x: jax.Array
    y: jax.Array
    nu: jax.Array


class _Frozen(NamedTuple):
    """The problem and its active set: `on_kink` is (pieces, m, k), with at most one piece set."""

    problem: Problem
    on_kink: jax.Array
    free: jax.Array
    binding: jax.Array
    ball_binds: jax.Array


def differentiable(problem: Problem, solution: Solution) -> tuple[Model, jax.Array, jax.Array]:
    """The solution's model, objective and scores, as functions of the problem."""
    point, frozen = _stationary(lax.stop_gradient(problem), solution)
    frozen = frozen._replace(problem=problem)
    point = implicit.stationary_point(_lagrangian, _inverse_hessian, point, frozen)
    coef = implicit.known_value(
        lambda parts: parts[0] / (2 * parts[1]), solution.model.coef, (point.dual, problem.gamma)
    )
    return (
        Model(point.x[: problem.weight_set.n], coef, point.intercept),
        implicit.optimal_value(_lagrangian, solution.objective, point, frozen),
        implicit.known_value(lambda parts: scores_of(*parts), solution.scores, (problem, coef)),
    )


def scores_of(problem: Problem, coef: jax.Array) -> jax.Array:
    return problem.scores(coef, problem.kernels.apply(coef))


def _stationary(problem: Problem, solution: Solution) -> tuple[_Unknowns, _Frozen]:
    risk, weight_set, model = problem.risk, problem.weight_set, solution.model
    pairs, dual = Pairs(problem), 2 * problem.gamma * model.coef
    point, vanishes = solution.probe.point, solution.probe.vanishes

    inside = ~jnp.any(pairs.rows(vanishes), axis=0) & (risk.weight > 0) & risk.has_kinks
    on_kink = inside & (jnp.cumsum(inside, axis=0) == 1)

    # Where the fit nearly interpolates, the dual variable knows the residual better than z does.
    z = solution.fitted + model.intercept
    slope, h = risk.derivatives(z)
    z -= divide(dual + slope, h + 1 / _row_stiffness(problem, model.weights)) * (h > 0)

    x, binding = point.slack[pairs.x], pairs.region(vanishes)
    free = (x > 0) & ~vanishes[pairs.x] & (not weight_set.is_fixed)
    nu, ball_binds = point.multiplier[-1], vanishes[-1]
    if weight_set.region is None:
        free &= solution.scores > 0
        nu, ball_binds = divide(x @ solution.scores, x @ weight_set.normal(x)), jnp.asarray(True)
    ball_binds &= jnp.any(free) & weight_set.has_ball
    y = jnp.where(binding, pairs.region(point.multiplier), 0)
    unknowns = _Unknowns(z, dual, model.intercept, x, y, jnp.where(ball_binds, nu, 0))
    return unknowns, _Frozen(problem, on_kink, free, binding, ball_binds)


def _row_stiffness(problem: Problem, weights: jax.Array) -> jax.Array:
    """How far a row's prediction moves per unit of its own dual variable, made positive."""
    diagonal = weights @ problem.kernels.diagonals() / (2 * problem.gamma)
    largest = jnp.max(diagonal)
    return jnp.where(diagonal > 0, diagonal, jnp.where(largest > 0, largest, 1))[:, None]


def _lagrangian(point: _Unknowns, frozen: _Frozen) -> jax.Array:
    problem, on_kink, _, binding, ball_binds = frozen
    risk, weight_set = problem.risk, problem.weight_set
    kinked = jnp.any(on_kink, axis=0)
    kinks = jnp.sum(jnp.where(on_kink, risk.pieces.sign * risk.pieces.gain, 0), axis=0)
    z = jnp.where(kinked, kinks, point.z)
    value = jnp.sum(risk.weight * jnp.where(kinked, 0, risk.loss(risk.y, point.z)))
    value += jnp.vdot(point.dual, z - point.intercept * risk.fit_intercept)
    value -= point.x[: weight_set.n] @ scores_of(problem, point.dual / (2 * problem.gamma))
    value += weight_set.cost(point.x) - (binding * point.y) @ weight_set.slacks(point.x)
    return value - ball_binds * point.nu * weight_set.room(point.x)


def _inverse_hessian(point: _Unknowns, frozen: _Frozen) -> Callable[[_Unknowns], _Unknowns]:
    problem, on_kink, free, binding, ball_binds = frozen
    risk, weight_set, gamma = problem.risk, problem.weight_set, problem.gamma
    n, x, eps = weight_set.n, point.x, jnp.finfo(gamma.dtype).eps
    give = eps ** (2 / 3)  # what stands in for an exact equality; refinement removes it
    kinked, stiffness = jnp.any(on_kink, axis=0), _row_stiffness(problem, x[:n])
    h = jnp.where(kinked, 1 / (give * stiffness), 0) + risk.derivatives(point.z)[1]
    h = h[:, :1] if risk.pieces.lower is None else h
    gram = problem.kernels.combine(x[:n])
    rows = RowSystem(problem, gram, h, eps * len(h) ** 0.5)

    if not weight_set.is_fixed:
        coef = point.dual / (2 * gamma)
        images = problem.kernels.apply(coef, free[:n])
        reduced, normal = rows.reduce(images), weight_set.normal(x)
        system = WeightSystem(weight_set, reduced, free, eps * len(h) ** 0.5)
        scores = weight_set.padded(problem.scores(coef, images))
        curvature, springs = give * divide(scores, x), point.y
        if weight_set.region is not None:
            typical = divide(jnp.max(scores) + jnp.abs(weight_set.price), jnp.max(x))
            typical = jnp.where(typical > 0, typical, 1)
            curvature += give * typical
            springs = binding * (typical + weight_set.region.absolute().apply(system.diagonal))
        if weight_set.ball is Ball.POWER:
            curvature += (weight_set.p - 1) * point.nu * divide(normal, x)
        ball_give = jnp.where(ball_binds, 0, jnp.inf).astype(x.dtype)
        solve_weights = system.factor(curvature, springs / give, normal, ball_give)

    def inverse(rhs: _Unknowns) -> _Unknowns:
        # The equation in z reads h dz + da = rhs.z. Where h is small, rhs.z moves da directly.
        rigid = h * stiffness > 1
        direct = jnp.where(rigid, 0, rhs.z)
        left = divide(rhs.z - direct, h) - rhs.dual - gram.apply(direct) / (2 * gamma)
        side, total = rows.reduce(left), -rhs.intercept - jnp.sum(direct, axis=0)
        moves, dz = WeightSides(*map(jnp.zeros_like, rhs[3:])), rhs.dual
        if not weight_set.is_fixed:
            pull = reduced.pull(side, total) + jnp.sum(images * direct, axis=(1, 2))
            moves = solve_weights(WeightSides(rhs.x + weight_set.padded(pull), -rhs.y, rhs.nu))
            side = side.less(reduced, moves.weights[:n])
            dz += jnp.tensordot(moves.weights[:n], images, 1)
        da, db = rows.solve(side, total)
        da += direct
        dz = jnp.where(rigid, divide(rhs.z - da, h), dz + db + gram.apply(da) / (2 * gamma))
        return _Unknowns(jnp.where(kinked, 0, dz), da, db, *moves)

    return inverse
