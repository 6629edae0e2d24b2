"""Proximal Newton steps, which give every set of kernels the losses that have no conjugate.

With the Hessian T' diag(h) T, the loss's quadratic model is a weighted square loss on the kernels
T K T', which the other solvers take. Each answer is certified by the true loss's slope near it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, finite
from ltk_jax._base.pytrees import select
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.smooth import LocalQuadratic, SmoothRisk, last_fall, transposed
from ltk_jax._mkl.problem import Bound, MKLProblem, Model, Solution
from ltk_jax.losses import Loss, Pieces, Square
from ltk_jax.operators._contrasted import contrasted

_MOST_STEPS = 100  # of the solver, on one model
_PATIENCE = 4  # models without progress that count as a stall
_MOST_DAMPING = 0.1


class _ScaledSquare(Loss):
    """For outputs that differ in their curvature."""

    factor: Any

    def __call__(self, y: Any, z: Any) -> jax.Array:
        return self.factor * (y - z) ** 2

    def pieces(self, y: jax.Array) -> Pieces:
        return Square().pieces(y)

    def conjugate(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return t**2 / (4 * self.factor)


def newton_model(
    problem: MKLProblem, z: jax.Array, local: LocalQuadratic, damping: Any
) -> MKLProblem:
    """The problem in T z with Q's model about z, in which no row asks to move past 1 / damping."""
    risk, T, eps = problem.risk, local.T, jnp.finfo(z.dtype).eps
    slope = transposed(T.solve, local.slope)
    h = jnp.maximum(local.curvature, damping * jnp.abs(slope))
    if risk.basis is not None:  # Flat rows would leave a category's coefficient free.
        h = jnp.maximum(h, eps * jnp.max(h) * (risk.weight > 0))
    row = jnp.max(h, axis=1, keepdims=True)
    h = jnp.maximum(h, eps * row)
    loss = Square() if h.shape[1] == 1 else _ScaledSquare(jnp.where(row > 0, divide(h, row), 1))
    basis = None if risk.basis is None else T.apply(risk.basis)
    model = Risk(loss, T.apply(z) - divide(slope, h), row / 2, risk.fit_intercept, basis=basis)
    return dataclasses.replace(problem, kernels=contrasted(problem.kernels, T), risk=model)


def _scores(problem: MKLProblem, weights: jax.Array, c: jax.Array) -> tuple[jax.Array, Any]:
    model = Model(weights, c, problem.risk.zero_intercept())
    images = problem.images(model, jnp.ones(len(weights), bool))
    return problem.scores(c, images), problem.remainder(model)


def bound_at(
    problem: MKLProblem, weights: jax.Array, c: jax.Array, multipliers: jax.Array
) -> Bound:
    """What a feasible c proves."""
    scores, remainder = _scores(problem, weights, c)
    return problem.bound(c, scores, problem.kernels.diagonals(), multipliers, remainder)


class _OuterState(NamedTuple):
    """The next model is about `centre`, and its step starts at `z`, whose penalty is bounded."""

    centre: jax.Array
    z: jax.Array
    penalty: jax.Array
    last: Model
    best: Solution
    idle: jax.Array
    n_iter: jax.Array
    done: jax.Array


def solve(
    method: Callable[..., tuple[Solution, jax.Array]],
    problem: MKLProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None = None,
) -> tuple[Solution, jax.Array]:
    """The best solution met, and the number of models that `method` has solved."""
    problem, tol, warm = lax.stop_gradient((problem, tol, finite(warm)))
    risk, gamma, weight_set = problem.risk, problem.gamma, problem.weight_set
    assert isinstance(risk, SmoothRisk)
    eps, null_loss = float(jnp.finfo(tol.dtype).eps), risk.null_value()
    steps = jnp.where(max_iter > 0, _MOST_STEPS, 0).astype(jnp.int32)

    def solved_model(state: _OuterState, local: LocalQuadratic) -> Solution:
        """With the true objective and bound."""
        objective = jnp.maximum(risk.value(state.centre) + state.penalty, eps * null_loss)
        damping = jnp.clip(jnp.fmin(problem.gap(state.best), 1), eps**0.25, _MOST_DAMPING)
        damping *= divide(jnp.sum(jnp.abs(local.slope)), objective)
        inner, T = newton_model(problem, state.centre, local, damping), local.T
        share = divide(objective, inner.risk.value(T.apply(state.centre)) + state.penalty)
        found = method(
            inner, jnp.maximum(tol / 8 * jnp.fmin(share, 1), 16 * eps), steps, state.last
        )[0]

        weights, coef = found.model.weights, transposed(T.apply, found.model.coef)
        fitted = problem.combine(weights).apply(coef)
        value = risk.value(fitted + risk.unpenalised(found.model.intercept))
        value += gamma * jnp.vdot(coef, fitted) + weight_set.cost(weights)
        # Where the fit nearly interpolates, the dual variable knows z better than K c does.
        u = found.fitted + inner.risk.unpenalised(found.model.intercept)
        slope, h = inner.risk.derivatives(u)
        dual = 2 * gamma * found.bound.coef
        u -= divide(dual + slope, h + eps * jnp.max(h))
        about = dataclasses.replace(problem, risk=risk.about(T.solve(u), transposed(T.apply, dual)))
        c = about.risk.feasible(coef) / (2 * gamma)
        anchor = weights if found.bound.weights is None else found.bound.weights
        bound = bound_at(about, anchor, c, found.bound.multipliers)
        # A set that misses its ball shows as a bound on the model which grows without limit.
        is_empty = weight_set.misses_ball(found.bound.value, inner.risk.null_value())
        return found._replace(
            model=found.model._replace(coef=coef),
            fitted=fitted,
            objective=value,
            bound=bound._replace(value=jnp.where(is_empty, 4 * null_loss, bound.value)),
            decomposition=None,
            outlook=None,
        )

    def advance(state: _OuterState) -> _OuterState:
        local, is_first = risk.expansion(state.centre), state.n_iter == 0
        found = solved_model(state, local)
        end = found.fitted + risk.unpenalised(found.model.intercept)
        cost = weight_set.cost(found.model.weights)
        start = jnp.where(is_first, cost, state.penalty)  # That of f = 0 under these weights.
        rise = gamma * jnp.vdot(found.model.coef, found.fitted) + cost - start

        def along(t: jax.Array) -> jax.Array:
            """The problem is convex in the functions, so this bounds a mixture's objective."""
            return risk.value(state.z + t * (end - state.z)) + t * rise

        before, whole = risk.value(state.z), jnp.ones_like(tol)
        promised = jnp.minimum(jnp.vdot(local.slope, end - state.z) + rise, 0) * ~is_first
        suffices = along(whole) <= before + 0.1 * promised + (tol / 4 + 16 * eps) * (before + start)
        # Only an exact search reaches a bend in the loss, which the next model must see.
        t = lax.cond(suffices, lambda t: t, functools.partial(last_fall, jax.grad(along)), whole)
        z, penalty = state.z + t * (end - state.z), start + t * rise

        best = select(is_first, found, state.best.improved(found, jnp.asarray(True), tol))
        best = select(jnp.isnan(best.objective + best.bound.value), found, best)
        old, new = (each.objective - each.lower_bound for each in (state.best, best))
        advanced = is_first | (new < 0.9 * old)
        advanced |= best.bound.value > 1.2 * jnp.abs(state.best.bound.value)  # The gap hides this.
        advanced |= risk.value(z) + penalty < (before + start) * (1 - tol / 10 - 16 * eps)
        idle, n_iter = jnp.where(advanced, 0, state.idle + 1), state.n_iter + 1
        done = (problem.gap(best) <= tol) | (idle >= _PATIENCE) | (n_iter >= max_iter)
        done |= ~jnp.isfinite(jnp.sum(z))
        # Rounding can hide which side of a bend a row is on. Its c tells, or else its heading.
        side = jnp.where(found.model.coef == 0, jnp.sign(end - z), -jnp.sign(found.model.coef))
        centre = z + side * risk.resolution(z)
        return _OuterState(centre, z, penalty, found.model, best, idle, n_iter, done)

    zero, count = jnp.zeros_like(risk.y), jnp.int32(0)
    x = jnp.zeros(weight_set.size, tol.dtype)
    unsolved = dataclasses.replace(problem, risk=risk.stand_in).unsolved(
        x, zero, risk.zero_intercept()
    )
    centre = cold = zero + risk.best_constant()
    if warm is not None:
        warm = warm._replace(weights=jnp.maximum(warm.weights, 0))
        centre = problem.combine(warm.weights).apply(warm.coef)
        centre += risk.unpenalised(warm.intercept * risk.has_unpenalised)
        centre = jnp.where(jnp.any(warm.coef != 0) & (risk.value(centre) < null_loss), centre, cold)
    first = _OuterState(
        centre, cold, 0 * tol, warm or unsolved.model, unsolved, count, count, count > 0
    )
    last = lax.while_loop(lambda state: ~state.done, advance, first)
    scores = _scores(problem, *last.best.model[:2])[0]
    return last.best._replace(scores=scores), jnp.minimum(last.n_iter, max_iter)
