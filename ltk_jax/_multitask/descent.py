"""Accelerated proximal gradient: the quick way through a well-conditioned, smooth problem."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._jax import divide, pytree, select
from ltk_jax._multitask.penalty import Frame
from ltk_jax._multitask.problem import Candidate, TaskProblem

_STEPS_PER_CHECK = 8
_PATIENCE = 6  # checks within which the gap must halve, or Newton's method takes over
_MOST_STEPS = 600
_RELAXATION = 0.9  # how fast the estimate of the curvature may fall
_OVERSHOOT = 1.3  # a step is refused if it meets this many times the estimate


class _Point(NamedTuple):
    V: jax.Array
    intercept: jax.Array
    z: jax.Array


@pytree
class _Motion:
    point: _Point
    previous: _Point
    U: jax.Array
    frame: Frame
    momentum: jax.Array
    curvature: jax.Array


def descend(
    problem: TaskProblem, start: Candidate, tol: jax.Array, max_iter: jax.Array
) -> tuple[Candidate, jax.Array]:
    """The best candidate found while progress was fast, and the number of steps taken."""
    rows, risk = problem.rows, problem.risk
    weight = risk.weight[:, 0]
    # A first guess at the curvature in V. Each step corrects it by the curvature that it meets.
    energy = jnp.max(rows.totals(weight * jnp.mean(rows.X**2, axis=1)))
    energy *= problem.penalty.stretch()
    energy = jnp.where(energy > 0, energy, 1)
    heft = rows.totals(weight) / (2 * energy)  # an intercept's curvature, relative to V's

    def pull(z: jax.Array) -> jax.Array:
        return -jax.grad(risk.value)(z)

    def step(_: jax.Array, motion: _Motion) -> _Motion:
        old, curvature = motion.point, motion.curvature
        momentum = (1 + jnp.sqrt(1 + 4 * motion.momentum**2)) / 2
        reach = (motion.momentum - 1) / momentum
        ahead = jax.tree.map(lambda x, was: x + reach * (x - was), old, motion.previous)
        dual = pull(ahead.z)
        target = ahead.V + problem.collect(dual) / curvature
        V, U, frame = problem.penalty.prox(target, 2 * problem.gamma / curvature, rough=True)
        intercept = ahead.intercept
        if risk.fit_intercept:
            intercept += divide(rows.totals(dual[:, 0]), curvature * heft)
        new = _Point(V, intercept, problem.predict(V, intercept))

        def inner(origin: _Point) -> jax.Array:
            moves = (new.intercept - ahead.intercept) * (new.intercept - origin.intercept)
            return jnp.vdot(new.V - ahead.V, new.V - origin.V) + heft @ moves

        met = divide(jnp.vdot(dual - pull(new.z), new.z - ahead.z), inner(ahead))
        momentum = jnp.where(inner(old) < 0, 1, momentum)
        moved = _Motion(new, old, U, frame, momentum, jnp.maximum(_RELAXATION * curvature, met))
        refused = dataclasses.replace(motion, curvature=met)
        return select(met <= _OVERSHOOT * curvature, moved, refused)

    def check(state: tuple) -> tuple:
        motion, best, n_iter, mark, idle = state
        count = jnp.minimum(_STEPS_PER_CHECK, max_iter - n_iter)
        motion = lax.fori_loop(0, count, step, motion)
        V, intercept, z = motion.point
        found = problem.certify(V, intercept, motion.U, motion.frame, risk.split(pull(z)))
        halved = found.gap < mark / 2
        mark, idle = jnp.where(halved, found.gap, mark), jnp.where(halved, 0, idle + 1)
        best = select((found.gap <= tol) | (found.objective < best.objective), found, best)
        return motion, best, n_iter + count, mark, idle

    def unfinished(state: tuple) -> jax.Array:
        _, best, n_iter, _, idle = state
        return (best.gap > tol) & (n_iter < jnp.minimum(max_iter, _MOST_STEPS)) & (idle < _PATIENCE)

    point = _Point(start.V, start.intercept, problem.predict(start.V, start.intercept))
    motion = _Motion(point, point, start.U, start.frame, jnp.ones_like(tol), 2 * energy)
    state = (motion, start, jnp.zeros_like(max_iter), start.gap, 0)
    _, best, n_iter, _, _ = lax.while_loop(unfinished, check, state)
    return best, n_iter
