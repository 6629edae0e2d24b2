"""The fast method: proximal gradient on the columns that matter, certified over all of them.

A round picks the support and the most promising other columns, descends on those, and reads X once
to certify. Shapes must be fixed, so the working set has one of a few capacities, the last of which
takes every column.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.pytrees import select
from ltk_jax._duality.bound import relative_gap
from ltk_jax._mkl.problem import Model
from ltk_jax._numerics.momentum import Point, ahead
from ltk_jax._sparse.arguments import SparseArguments
from ltk_jax._sparse.blocks import best_columns
from ltk_jax._sparse.descent import Descent, descend
from ltk_jax._sparse.matrices import DenseMatrix
from ltk_jax._sparse.problem import Answer, Attempt, ColumnBound, SparseProblem, Stretch, Warm

_SMALL = 2**16  # Below this many entries, reading all of X is quicker than choosing columns.
# The first working set has so many columns, or this share of all: a round on it costs one scan.
_FIRST_CAPACITY, _FIRST_SHARE = 256, 1 / 48
_SPARSE_CAPACITIES = 2**12, 2**15, 2**18  # A step on fewer short columns would be no quicker.
_MOST_STEPS = 20_000
_SPARE = 0.2  # the share of a working set that is kept for columns that wait to join
_TINY_GAMMA = 1e-6  # Below this share of a gamma that gives zero, first-order steps are wasted.
_ROUGH, _FINE = 0.03, 1e-4  # a round's reduction while the support is growing, and afterwards
# Where no scan has measured a start, its round ends at a slack of this times tol times the penalty.
_BLIND_SLACK = 0.4


class _Handover(NamedTuple):
    """What a fit passes to the next on a path, which then needs no scan to choose its columns."""

    length: jax.Array
    used: jax.Array
    promise: jax.Array  # times gamma^2
    penalty: jax.Array  # over gamma


class _Round(NamedTuple):
    descent: Descent
    objective: jax.Array
    weights: jax.Array
    bound: ColumnBound
    used: jax.Array
    promise: jax.Array  # of each column: above 1 where it would join the support
    error: jax.Array  # the largest of the gap and of two measures that are linear in beta's error
    advancing: jax.Array
    budget: jax.Array  # what is left to spend, in steps on every column
    n_rounds: jax.Array


def suits(given: SparseArguments) -> bool:
    """Whether the method applies: it needs a smooth loss and a cheap, exact prox."""
    return given.constraint._has_fast_prox and not given.standard.risk.has_kinks


def _capacities(problem: SparseProblem, count: int) -> list[int]:
    m, d = problem.shape
    sizes: tuple[int, ...] = _SPARSE_CAPACITIES
    if isinstance(problem.columns.X, DenseMatrix):
        first = max(_FIRST_CAPACITY, _FIRST_SHARE * d)
        sizes = tuple(round(first * max(16, d / first) ** (i / count)) for i in range(count))
    return [*(size for size in sizes if 2 * size <= d and m * d > _SMALL), d]


def budget(problem: SparseProblem, z: jax.Array) -> jax.Array:
    """About the steps that the interior point costs, or none if only that can succeed."""
    risk, (m, d), column_squares = problem.risk, problem.shape, problem.column_squares
    if not problem.can_be_dense:  # No other method follows.
        return jnp.full_like(problem.gamma, _MOST_STEPS)
    useful = curvature = jnp.mean(column_squares) * jnp.mean(risk.weight)
    if not problem.squared:
        useful = root(jnp.mean(column_squares) * jnp.sum(jax.grad(risk.value)(z) ** 2))
    hopeless = (problem.gamma < _TINY_GAMMA * useful) & (d >= m)
    if problem.ridge is not None:
        hopeless &= problem.ridge < _TINY_GAMMA * curvature
    return jnp.where(hopeless, 0, 1000 + 4 * min(m, d)).astype(useful.dtype)


def _descend_on(
    problem: SparseProblem,
    tol: jax.Array,
    slack: jax.Array | None,
    capacity: int,
    chosen: jax.Array,
    state: _Round,
) -> tuple[Descent, jax.Array]:
    """One round's descent, and the budget that it leaves. It makes no step unless `chosen`.

    A round that has no `error` to go by ends at `slack`.
    """
    columns, reduction = None, 0.3 * tol / jnp.fmin(state.error, 1)
    if capacity < problem.n_columns:
        columns = best_columns(jnp.where(state.used, jnp.inf, state.promise), capacity)
        growing = jnp.sum(~state.used & (state.promise > 1)) > capacity / 32
        reduction = jnp.maximum(reduction, jnp.where(growing, _ROUGH, _FINE))
    if slack is not None:
        is_blind = state.error == jnp.inf
        reduction, slack = reduction * ~is_blind, slack * is_blind
    cost = max(capacity / problem.n_columns, 0.05)
    max_steps = chosen * state.budget / cost
    descent = descend(problem, columns, state.descent, reduction, max_steps, slack)
    return descent, state.budget - cost * descent.n_steps


def attempt(
    problem: SparseProblem, tol: jax.Array, max_iter: jax.Array, warm: Warm | None
) -> Attempt:
    """Go on until `tol` is met, progress stops, or the other method would have been cheaper."""
    return _from_point(problem, tol, max_iter, problem.start(warm))[0]


def follow(
    problem: SparseProblem,
    stopping: tuple[jax.Array, jax.Array],
    legs: jax.Array,
    wanted: jax.Array,
    ends: tuple[Point, Point],
    spare: int,
) -> Stretch:
    """Answers for the first `wanted` of `legs`, each (gamma, reach), and `spare` blank ones."""
    State = tuple[Stretch, _Handover, jax.Array]

    def advance(state: State) -> State:
        (answers, count, (last, start), is_full), before, _ = state
        here = problem.at(legs[count, 0])
        best, point, handed = _from_point(here, *stopping, start, before)
        answer = best.answer(here.gap(best.solution))
        answers = jax.tree.map(lambda whole, one: whole.at[count].set(one), answers, answer)
        ends = point, ahead(last, point, legs[count + 1, 1])
        return Stretch(answers, count + best.settled, ends, is_full), handed, best.settled

    zero, zeros = jnp.zeros_like(problem.gamma), jnp.zeros_like(problem.column_squares)
    blank, no = Answer.blank(problem, len(legs) + spare), jnp.asarray(False)
    found = Stretch(blank, jnp.int32(0), ends, no)
    first = found, _Handover(zero, zeros > 0, zeros, zero), ~no
    return lax.while_loop(lambda state: state[2] & (state[0].done < wanted), advance, first)[0]


def _from_point(
    problem: SparseProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    start: Point,
    before: _Handover | None = None,
) -> tuple[Attempt, Point, _Handover]:
    """Along a path, `before` is the last fit's."""
    constraint, risk, d = problem.constraint, problem.risk, problem.n_columns
    # A third capacity fits the support more closely, and only a path repays its compiling.
    capacities, null_loss = _capacities(problem, 2 if before is None else 3), risk.null_value()
    slack = before and _BLIND_SLACK * tol * problem.gamma * before.penalty

    def advance(state: _Round) -> _Round:
        n_waiting = jnp.sum(~state.used & (state.promise > 1))
        room = jnp.asarray(capacities[:-1], jnp.int32)
        level = jnp.sum(jnp.sum(state.used) + jnp.minimum(n_waiting, _SPARE * room) >= room)
        # Under vmap every branch runs, so each is told whether it is the one that counts.
        branches = [
            functools.partial(
                _descend_on, problem, tol, slack, capacity, (level == i) & goes_on(state)
            )
            for i, capacity in enumerate(capacities)
        ]
        choices: list = [lambda state: (state.descent, state.budget), *branches]
        return assess(state, *lax.switch((state.n_rounds >= 0) * (level + 1), choices, state))

    def assess(state: _Round, descent: Descent, left: jax.Array) -> _Round:
        coef, _, z = descent.point
        bound = problem.about(z).bound(-jax.grad(risk.value)(z), coef)
        objective, weights = problem.objective(coef, z)
        used, promise = weights > 0, bound.forms
        if not constraint._is_separable:
            promise = constraint._step(promise, None).weights ** 2
        if problem.squared:
            used &= jnp.any(coef != 0)
            promise = divide(promise, weights @ promise)
        error = jnp.maximum(relative_gap(objective, bound.value, null_loss), 1 - bound.kept)
        error = jnp.maximum(error, divide(descent.slack, objective))
        advancing = (error < 0.9 * state.error) | (objective < state.objective)
        used, promise = constraint._spread(used, d), constraint._spread(promise, d)
        advancing |= state.n_rounds < 0
        found = descent, objective, weights, bound
        return _Round(*found, used, promise, error, advancing, left, state.n_rounds + 1)

    def goes_on(state: _Round) -> jax.Array:
        wanted = ~(state.error <= tol) & state.advancing
        return wanted & (state.budget > 0) & (state.n_rounds < max_iter)

    zero = jnp.zeros_like(tol)
    weights = jnp.zeros(constraint._n_weights(d), zero.dtype)
    first = _Round(
        Descent(start, zero + 0.5, zero, jnp.int32(0)),
        zero,
        weights,
        ColumnBound(zero, start.z, weights, zero),
        jnp.zeros(d, bool),
        jnp.zeros(d, zero.dtype),
        zero,
        jnp.asarray(True),
        budget(problem, problem.start(None).z),
        jnp.int32(-1),  # The first turn only assesses the start.
    )
    if before is not None:
        guided = first._replace(
            descent=first.descent._replace(length=before.length),
            used=before.used,
            promise=before.promise / problem.gamma**2,
            error=zero + jnp.inf,
            objective=zero + jnp.inf,
            n_rounds=jnp.int32(0),
        )
        first = select(goes_on(guided) & (before.penalty > 0), guided, first)
    last = lax.while_loop(lambda state: (state.n_rounds < 0) | goes_on(state), advance, first)
    coef, intercept, z = last.descent.point
    model = Model(last.weights, last.bound.dual_coef, intercept)
    solution = problem.solution(model, z, last.objective, last.bound)
    # A small gap alone, on running out of steps, would leave the zeros in doubt.
    settled = (last.error <= tol) | ((problem.gap(solution) <= tol) & ~last.advancing)
    penalty = (last.objective - risk.value(z)) / problem.gamma
    handed = last.descent.length, last.used, last.promise * problem.gamma**2, penalty
    return Attempt(coef, solution, last.n_rounds, settled), last.descent.point, _Handover(*handed)
