"""The square loss on fixed weights is one linear system, whose factor serves its derivatives too.

With few features and a small gamma, c is large and nearly orthogonal to them, so F c keeps few
digits. The features' coefficients are then solved for in their own right, and the model's c is the
part that lies in their span.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import product
from ltk_jax._base.pytrees import select
from ltk_jax._duality.rows import RowSystem
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.weight_system import JITTER_GROWTH, MOST_JITTER
from ltk_jax._numerics import implicit, linalg

_Unknowns = tuple[jax.Array, jax.Array]  # c or the features' coefficients, and the intercept
_PRIMAL_REFINEMENTS = 3
_PATIENCE = 5  # refinements of c without progress that count as a stall
_CLOSE = 0.1  # Above this share of the tolerance, the gap shows that c has lost digits.


def _rows(problem: MKLProblem, jitter: jax.Array, decomposition: Any = None) -> RowSystem:
    risk, gram = problem.risk, problem.combine(jnp.ones(problem.weight_set.n, jitter.dtype))
    return RowSystem(gram, 2 * risk.weight, problem.gamma, risk, jitter, 0, decomposition)


def solve(problem: MKLProblem, tol: jax.Array, max_iter: jax.Array) -> tuple[Solution, jax.Array]:
    """The best solution met, and how many times c was refined."""
    risk, gamma, diagonals = problem.risk, problem.gamma, problem.kernels.diagonals()
    weights, eps = jnp.ones(problem.weight_set.n, tol.dtype), jnp.finfo(tol.dtype).eps
    Factor = tuple[jax.Array, Any, jax.Array]  # the jitter, the decomposition, and whether it held
    State = tuple[Solution, jax.Array, jax.Array]  # with the refinements, and the idle ones

    def factor(jitter: jax.Array) -> Factor:
        whitener = _rows(problem, jitter).factor
        return jitter, whitener.decomposition, jnp.isfinite(jnp.sum(whitener.whiten(risk.y[None])))

    jitter, decomposition, holds = lax.while_loop(
        lambda state: ~state[2] & (JITTER_GROWTH * state[0] <= MOST_JITTER) & (max_iter > 0),
        lambda state: factor(JITTER_GROWTH * state[0]),
        factor(jnp.full_like(tol, eps)),
    )
    rows = _rows(problem, jitter, decomposition)

    def refine(state: State) -> State:
        old, n_iter, idle = state
        _, coef, intercept = old.model
        da, db = rows.solve(rows.whiten(residual(problem, coef, intercept, old.fitted)))
        coef = risk.feasible(2 * gamma * coef + jnp.where(holds, da, 0)) / (2 * gamma)
        images, intercept = problem.kernels.apply(coef), intercept + jnp.where(holds, db, 0)
        fitted, scores = jnp.sum(images, axis=0), problem.scores(coef, images)
        error = problem.image_rounding(Model(weights, coef, intercept), fitted, diagonals)
        found = problem.unsolved(weights, coef, intercept)._replace(
            fitted=fitted,
            scores=scores,
            objective=risk.value(fitted + risk.unpenalised(intercept)) + jnp.sum(scores),
            rounding=problem.bend_rounding(2 * risk.weight, error),
            on_boundary=jnp.asarray(True),
            bound=problem.bound(coef, scores, diagonals, weights[:0]),
        )
        best = old.improved(found, jnp.asarray(True), 0 * tol)
        advanced = best.objective - best.lower_bound < 0.9 * (old.objective - old.lower_bound)
        advanced |= best.objective < old.objective * (1 - jnp.maximum(tol, 100 * eps) / 10)
        is_hopeless = ~(holds & jnp.isfinite(found.objective))
        return best, n_iter + 1, jnp.where(is_hopeless, _PATIENCE, ~advanced * (idle + 1))

    def goes_on(state: State) -> jax.Array:
        best, n_iter, idle = state
        return (n_iter < 0) | ~(problem.gap(best) <= tol) & (n_iter < max_iter) & (idle < _PATIENCE)

    start = problem.unsolved(weights, jnp.zeros_like(risk.y), risk.zero_intercept())
    best, n_iter, _ = lax.while_loop(goes_on, refine, (start, jnp.int32(-1), jnp.int32(0)))
    return best._replace(decomposition=decomposition), n_iter


def residual(problem: MKLProblem, coef: Any, intercept: Any, fitted: jax.Array) -> jax.Array:
    """That of c's equations, given K c."""
    error = problem.risk.y - fitted - problem.risk.unpenalised(intercept)
    return error - divide(problem.gamma * coef, problem.risk.weight)


def _root(equations: Callable[[Any], Any], point: Any, inverse: Callable[[Any], Any]) -> Any:
    """`point`, moving so that the affine `equations` stay zero. `inverse` undoes their slope."""
    flat, unflatten = ravel_pytree(point)

    def solve(rhs: jax.Array) -> jax.Array:
        return ravel_pytree(inverse(unflatten(rhs)))[0]

    def refined(rough: Callable[[Any], Any]) -> Callable[..., jax.Array]:
        def solver(times: Callable[[Any], Any], rhs: jax.Array) -> jax.Array:
            found = rough(rhs)
            return found + rough(rhs - times(found))

        return solver

    def tangent(times: Callable[[Any], Any], rhs: jax.Array) -> jax.Array:
        transposed = refined(lambda x: jax.linear_transpose(solve, flat)(x)[0])
        return lax.custom_linear_solve(times, rhs, refined(solve), transposed)

    moving = lax.custom_root(
        lambda x: ravel_pytree(equations(unflatten(x)))[0], flat, lambda _, x: x, tangent
    )
    return unflatten(moving)


def _fitted(problem: MKLProblem, coef: jax.Array) -> jax.Array:
    return jnp.sum(problem.kernels.apply(coef), axis=0)


def _objective(point: _Unknowns, problem: MKLProblem) -> jax.Array:
    (coef, intercept), risk = point, problem.risk
    fitted = _fitted(problem, coef)
    return risk.value(fitted + risk.unpenalised(intercept)) + problem.gamma * jnp.vdot(coef, fitted)


def differentiable(problem: MKLProblem, solution: Solution) -> Solution:
    """With its numbers as functions of the problem."""
    solution, fixed = lax.stop_gradient((solution, problem))
    weights, risk = solution.model.weights, problem.risk
    w, gamma = fixed.risk.weight, fixed.gamma
    rows = _rows(fixed, jnp.zeros_like(gamma), solution.decomposition)

    def equations(point: _Unknowns) -> _Unknowns:
        coef, intercept = point
        error = _fitted(problem, coef) + risk.unpenalised(intercept) * risk.has_unpenalised - risk.y
        totals = risk.totals(coef) if risk.has_unpenalised else intercept
        return risk.weight * error + problem.gamma * coef, totals

    def inverse(rhs: _Unknowns) -> _Unknowns:
        # A row of no weight has an equation by itself.
        direct = jnp.where(w > 0, 0, rhs[0] / gamma)
        side = rows.whiten(divide(rhs[0], w) - _fitted(fixed, direct))
        da, db = rows.solve(side, 2 * gamma * (rhs[1] - fixed.risk.totals(direct)))
        return direct + da / (2 * gamma), db if risk.has_unpenalised else rhs[1]

    point = _root(equations, solution.model[1:], inverse)
    scores = implicit.known_value(
        lambda x: x[0].scores_at(x[1]), solution.scores, (problem, point[0])
    )
    objective = implicit.optimal_value(_objective, solution.objective, point, problem)
    return solution.moving(Model(weights, *point), scores, objective)


def in_features(
    problem: MKLProblem, solution: Solution, tol: jax.Array, eager: bool
) -> tuple[Solution, jax.Array]:
    """For kernels of few features: `differentiable`, and the features' coefficients (n, r, k).

    A solution that is well within `tol` keeps the values that were certified.
    """
    solution, fixed = lax.stop_gradient((solution, problem))
    weights, coef, intercept = solution.model

    def products(problem: MKLProblem) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
        gram: Any = problem.combine(weights)
        roots = jnp.sqrt(gram.weights)[:, None]
        return (
            lambda beta: jnp.where(gram.kept, product((roots * beta).T, gram.features).T, 0),
            lambda c: roots * product(gram.features, c),
        )

    def errors(point: _Unknowns, problem: MKLProblem) -> jax.Array:
        risk = problem.risk
        return (
            products(problem)[0](point[0])
            + risk.unpenalised(point[1]) * risk.has_unpenalised
            - risk.y
        )

    def equations(point: _Unknowns, problem: MKLProblem = problem) -> _Unknowns:
        pulls, risk = problem.risk.weight * errors(point, problem), problem.risk
        totals = risk.totals(pulls) if risk.has_unpenalised else point[1]
        return products(problem)[1](pulls) + problem.gamma * point[0], totals

    risk, correlate, decomposition = fixed.risk, products(fixed)[1], solution.decomposition
    assert decomposition is not None
    basis = jnp.ones_like(risk.weight) if risk.basis is None else risk.basis
    cross = correlate(risk.weight * basis)
    leaning = linalg.cho_solve(decomposition[0].T, cross) / fixed.gamma
    schur = linalg.pinv(basis.T @ (risk.weight * basis) - cross.T @ leaning, hermitian=True)

    def uncoupled(rhs: jax.Array) -> jax.Array:
        return linalg.cho_solve(decomposition[0].T, rhs) / fixed.gamma

    def inverse(rhs: _Unknowns) -> _Unknowns:
        beta = uncoupled(rhs[0])
        if not risk.has_unpenalised:
            return beta, rhs[1]
        level = schur @ (jnp.atleast_2d(rhs[1]) - cross.T @ beta)
        return beta - leaning @ level, level.reshape(rhs[1].shape)

    def refine(_: int, point: _Unknowns) -> _Unknowns:
        return jax.tree.map(jnp.subtract, point, inverse(equations(point, fixed)))

    def in_span(beta: jax.Array, problem: MKLProblem, moves: bool) -> jax.Array:
        """c = W F'u, where (F W F' + gamma) u = beta. Gamma is small, so F c is nearly beta."""
        (apply, correlate), weight = products(problem), problem.risk.weight
        u = uncoupled(lax.stop_gradient(beta))
        if moves:
            u = _root(
                lambda u: correlate(weight * apply(u)) + problem.gamma * u - beta, u, uncoupled
            )
        return weight * apply(u)

    def valued(point: _Unknowns, problem: MKLProblem) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The scores, the objective, and the dual c."""
        error, weight, gamma = errors(point, problem), problem.risk.weight, problem.gamma
        scores = gamma * jnp.sum(point[0].reshape(len(weights), -1) ** 2, axis=1)
        return scores, jnp.sum(weight * error**2) + jnp.sum(scores), -weight * error / gamma

    given = correlate(coef), intercept
    point = lax.fori_loop(0, _PRIMAL_REFINEMENTS, refine, given)
    short = in_span(point[0], fixed, moves=False)
    scores, objective, _ = valued((correlate(short), point[1]), fixed)
    gap = fixed.gap(solution)
    shortens = (gap > _CLOSE * tol) & (objective < solution.objective)
    beta, intercept = select((gap <= tol) & ~shortens, given, point)
    coef, scores, objective = select(
        shortens, (short, scores, objective), (coef, solution.scores, solution.objective)
    )
    found = solution._replace(
        model=Model(weights, coef, intercept), scores=scores, objective=objective
    )
    if not eager:
        point = _root(equations, point, inverse)
        *measures, dual = valued(point, problem)
        beta, intercept, scores, objective, dual, coef = jax.tree.map(
            lambda x, dx: x + (dx - lax.stop_gradient(dx)),
            (beta, intercept, scores, objective, coef, coef),
            (*point, *measures, dual, jnp.where(shortens, in_span(point[0], problem, True), dual)),
        )
        # The bound moves with the whole of c, though the model may hold only a part.
        found = found.moving(Model(weights, dual, intercept), scores, objective)
        found = found._replace(model=Model(weights, coef, intercept))
    return found, beta.reshape(len(weights), -1, beta.shape[1])
