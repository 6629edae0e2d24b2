"""The fast method: proximal gradient on the columns that matter, certified over all of them.

A round picks the support and the most promising other columns, descends on those, and reads X once
to certify. Shapes must be fixed, so the working set has one of a few capacities, the last of which
takes every column.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse.descent import Descent, descend
from ltk_jax._sparse.interior import Attempt, Task, restated
from ltk_jax._sparse.problem import Certified, SparseProblem, best_constant

_SMALL = 2**16  # Below this many entries, reading all of X is quicker than choosing columns.
_FIRST_CAPACITY = 256
_SPARE = 0.2  # the share of a working set that is kept for columns that wait to join
_TINY_GAMMA = 1e-6  # Below this share of a gamma that gives zero, first-order steps are wasted.
_ROUGH, _FINE = 0.03, 1e-4  # a round's reduction while the support is growing, and afterwards


class _Round(NamedTuple):
    descent: Descent
    found: Certified
    used: jax.Array
    promise: jax.Array  # of each column: above 1 where it would join the support
    error: jax.Array  # the largest of the gap and of two measures that are linear in beta's error
    advancing: jax.Array
    budget: jax.Array  # what is left to spend, in steps on every column
    n_rounds: jax.Array


def suits(problem: SparseProblem) -> bool:
    """Whether the method applies: it needs a smooth loss and a cheap, exact prox."""
    return problem.constraint._has_fast_prox and not problem.risk.has_kinks


def _capacities(m: int, d: int) -> list[int]:
    sizes = [_FIRST_CAPACITY, max(4 * _FIRST_CAPACITY, math.isqrt(_FIRST_CAPACITY * d))]
    return [*(size for size in sizes if 2 * size <= d and m * d > _SMALL), d]


def _budget(problem: SparseProblem, column_squares: jax.Array, constant: jax.Array) -> jax.Array:
    """About the cost of the interior-point method, or nothing if only that can succeed."""
    risk, (m, d) = problem.risk, problem.X.shape
    useful = jnp.mean(column_squares) * jnp.mean(risk.weight)
    if not problem.squared:
        slope = jax.grad(risk.value)(jnp.broadcast_to(constant, risk.y.shape))
        useful = root(jnp.mean(column_squares) * jnp.sum(slope**2))
    hopeless = (problem.gamma < _TINY_GAMMA * useful) & (d >= m)
    return jnp.where(hopeless, 0, 1000 + 4 * min(m, d)).astype(useful.dtype)


def _descend_on(
    problem: SparseProblem, tol: jax.Array, capacity: int, chosen: jax.Array, state: _Round
) -> tuple[Descent, jax.Array]:
    """One round's descent, and the budget that it leaves. It makes no step unless `chosen`."""
    columns, reduction = None, 0.3 * tol / jnp.fmin(state.error, 1)
    if capacity < problem.n_columns:
        rank = jnp.where(state.used, jnp.inf, state.promise).astype(jnp.float32)
        columns = jnp.sort(lax.top_k(rank, capacity)[1])
        growing = jnp.sum(~state.used & (state.promise > 1)) > capacity / 32
        reduction = jnp.maximum(reduction, jnp.where(growing, _ROUGH, _FINE))
    cost = max(capacity / problem.n_columns, 0.05)
    descent = descend(problem, columns, state.descent, reduction, chosen * state.budget / cost)
    return descent, state.budget - cost * descent.n_steps


def attempt(task: Task) -> Attempt:
    """Go on until `tol` is met, progress stops, or the other method would have been cheaper."""
    problem, tol, max_rounds, warm = task
    constraint, risk, (m, d) = problem.constraint, problem.risk, problem.X.shape
    capacities, column_squares = _capacities(m, d), problem.column_squares()

    def advance(state: _Round) -> _Round:
        n_waiting = jnp.sum(~state.used & (state.promise > 1))
        room = jnp.asarray(capacities[:-1], jnp.int32)
        level = jnp.sum(jnp.sum(state.used) + jnp.minimum(n_waiting, _SPARE * room) >= room)
        # Under vmap every branch runs, so each is told whether it is the one that counts.
        branches = [
            functools.partial(_descend_on, problem, tol, capacity, (level == i) & goes_on(state))
            for i, capacity in enumerate(capacities)
        ]
        choices: list = [lambda state: (state.descent, state.budget), *branches]
        return assess(state, *lax.switch((state.n_rounds >= 0) * (level + 1), choices, state))

    def assess(state: _Round, descent: Descent, budget: jax.Array) -> _Round:
        bound = problem.bound(-jax.grad(risk.value)(descent.point.z), column_squares)
        found, promise = problem.certify(*descent.point, bound), bound.scores
        if not constraint._is_separable:
            promise = constraint._step(promise, None).weights ** 2
        used = found.weights > 0
        if problem.squared:
            used &= jnp.any(found.coef != 0)
            promise = divide(promise, found.weights @ promise)
        error = jnp.maximum(problem.gap(found), 1 - bound.kept)
        error = jnp.maximum(error, divide(descent.slack, found.objective))
        advancing = (error < 0.9 * state.error) | (found.objective < state.found.objective)
        used, promise = constraint._spread(used, d), constraint._spread(promise, d)
        advancing |= state.n_rounds < 0
        return _Round(descent, found, used, promise, error, advancing, budget, state.n_rounds + 1)

    def goes_on(state: _Round) -> jax.Array:
        wanted = ~(state.error <= tol) & state.advancing
        return wanted & (state.budget > 0) & (state.n_rounds < max_rounds)

    constant, zero = best_constant(risk), jnp.zeros_like(tol)
    coef = jnp.zeros((d, len(constant)), zero.dtype)
    start = Point(coef, constant, jnp.broadcast_to(constant, risk.y.shape))
    if warm is not None:
        intercept = warm[1].intercept * risk.fit_intercept
        start = Point(warm[0], intercept, problem.X @ warm[0] + intercept)
    weights = jnp.zeros(constraint._n_weights(d), zero.dtype)
    first = _Round(
        Descent(start, zero + 0.5, zero, jnp.int32(0)),
        Certified(coef, constant, weights, start.z, zero, zero),
        jnp.zeros(d, bool),
        jnp.zeros(d, zero.dtype),
        zero,
        jnp.asarray(True),
        _budget(problem, column_squares, constant),
        jnp.int32(-1),  # The first turn only assesses the start.
    )
    last = lax.while_loop(lambda state: (state.n_rounds < 0) | goes_on(state), advance, first)
    # A small gap alone, on running out of steps, would leave the zeros in doubt.
    settled = (last.error <= tol) | ((problem.gap(last.found) <= tol) & ~last.advancing)
    return Attempt(*restated(problem, last.found, last.n_rounds), settled)
