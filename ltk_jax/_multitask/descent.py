"""Accelerated proximal gradient: the quick way through a well-conditioned, smooth problem."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._jax import divide, pytree, select
from ltk_jax._multitask.penalty import Frame, singular_axes
from ltk_jax._multitask.problem import Candidate, TaskProblem
from ltk_jax._multitask.spectra import Bounded

_STEPS_PER_CHECK = (3, 12)  # the fewest and the most; between them, as many as should reach tol
_PATIENCE = 48  # steps within which the gap must halve, or Newton's method takes over
_MOST_STEPS = 600
_RELAXATION = 0.9  # how fast the estimate of the curvature may fall
_OVERSHOOT = 1.3  # a step is refused if it meets this many times the estimate
_FEWEST_TRACKED = 8  # axes; they are tracked if they are at most half of all, and two are spare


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
    steps_left: jax.Array


class _Search(NamedTuple):
    motion: _Motion
    best: Candidate
    n_iter: jax.Array
    last_gap: jax.Array
    mark: jax.Array  # the gap to halve
    marked_at: jax.Array


def _quick_axes(matrix: jax.Array) -> jax.Array:
    """`singular_axes`, resolving singular values only to the square root of precision."""
    if matrix.shape[0] < matrix.shape[1]:
        return singular_axes(matrix)
    return jnp.linalg.eigh(matrix.T @ matrix, symmetrize_input=False)[1][:, ::-1]


def _replace(wanted: jax.Array, compute: Callable[[], jax.Array], value: jax.Array) -> jax.Array:
    """A `cond` as a loop, so that under `vmap` it runs after `value`, and only if one wants it."""
    done = jnp.zeros_like(wanted)
    return lax.while_loop(lambda state: state[0], lambda _: (done, compute()), (wanted, value))[1]


def _next_axes(problem: TaskProblem, motion: _Motion, matrix: jax.Array) -> jax.Array:
    """The axes for a step. While the rank is low, only the leading ones follow the last step's.

    The rest are then zero, so the step before a check always finds them all.
    """
    spectrum, frame, n_axes = problem.penalty.spectrum, motion.frame, min(matrix.shape)
    k = max(_FEWEST_TRACKED, n_axes // 6)
    if 2 * k > n_axes or not isinstance(spectrum, Bounded) or frame.basis is None:
        return _quick_axes(matrix)
    leading = frame.basis[:, :k]

    def tracked() -> jax.Array:
        span = jnp.linalg.qr(matrix.T @ (matrix @ leading))[0]
        return jnp.pad(span @ _quick_axes(matrix @ span), ((0, 0), (0, n_axes - k)))

    low_rank = (frame.values[0] > 0) & (frame.values[k - 2] == 0)
    tracking = low_rank & (motion.steps_left > 1)
    return _replace(
        ~tracking, lambda: _quick_axes(matrix), _replace(tracking, tracked, frame.basis)
    )


def descend(
    problem: TaskProblem, start: Candidate, tol: jax.Array, max_iter: jax.Array
) -> tuple[Candidate, jax.Array]:
    """The best candidate found while progress was fast, and the number of steps taken."""
    rows, risk = problem.rows, problem.risk
    # A first guess at the curvature in V. Each step corrects it by the curvature that it meets.
    energy = jnp.max(rows.totals(risk.weight * rows.squares)) / rows.X.shape[1]
    energy *= problem.penalty.stretch()
    energy = jnp.where(energy > 0, energy, 1)
    heft = rows.totals(risk.weight) / (2 * energy)  # an intercept's curvature, relative to V's

    def pull(z: jax.Array) -> jax.Array:
        return -jax.grad(risk.value)(z)

    def step(motion: _Motion) -> _Motion:
        old, curvature = motion.point, motion.curvature
        momentum = (1 + jnp.sqrt(1 + 4 * motion.momentum**2)) / 2
        reach = (motion.momentum - 1) / momentum
        ahead = jax.tree.map(lambda x, was: x + reach * (x - was), old, motion.previous)
        dual = pull(ahead.z)
        target = ahead.V + problem.collect(dual) / curvature
        axes = functools.partial(_next_axes, problem, motion)
        V, U, frame = problem.penalty.prox(target, 2 * problem.gamma / curvature, axes)
        intercept = old.intercept
        if risk.fit_intercept:
            intercept = ahead.intercept + divide(rows.totals(dual), curvature * heft)
        new = _Point(V, intercept, problem.predict(V, intercept))

        def inner(origin: _Point) -> jax.Array:
            product = jnp.vdot(new.V - ahead.V, new.V - origin.V)
            if risk.fit_intercept:
                product += heft @ ((intercept - ahead.intercept) * (intercept - origin.intercept))
            return product

        met = divide(jnp.vdot(dual - pull(new.z), new.z - ahead.z), inner(ahead))
        momentum = jnp.where(inner(old) < 0, 1, momentum)
        estimate = jnp.maximum(_RELAXATION * curvature, met)
        moved = _Motion(new, old, U, frame, momentum, estimate, motion.steps_left - 1)
        # Each refusal raises the estimate by a factor, so there cannot be many in a row.
        refused = dataclasses.replace(motion, curvature=met)
        return lax.cond(met > _OVERSHOOT * curvature, lambda: refused, lambda: moved)

    def check(search: _Search) -> _Search:
        count = jnp.minimum(search.motion.steps_left, max_iter - search.n_iter)
        motion = dataclasses.replace(search.motion, steps_left=count)
        motion = lax.while_loop(lambda motion: motion.steps_left > 0, step, motion)
        (V, intercept, z), best, n_iter = motion.point, search.best, search.n_iter + count
        found = problem.certify(V, intercept, motion.U, motion.frame, risk.split(pull(z)))

        needed = count * jnp.log(tol / found.gap) / jnp.log(found.gap / search.last_gap)
        needed = jnp.clip(jnp.where(needed > 0, needed + 2, jnp.inf), *_STEPS_PER_CHECK)
        halved = found.gap < search.mark / 2
        return _Search(
            dataclasses.replace(motion, steps_left=needed.astype(count.dtype)),
            select((found.gap <= tol) | (found.objective < best.objective), found, best),
            n_iter,
            found.gap,
            *select(halved, (found.gap, n_iter), (search.mark, search.marked_at)),
        )

    def unfinished(search: _Search) -> jax.Array:
        limit = jnp.minimum(jnp.minimum(max_iter, _MOST_STEPS), search.marked_at + _PATIENCE)
        return (search.best.gap > tol) & (search.n_iter < limit)

    point = _Point(start.V, start.intercept, problem.predict(start.V, start.intercept))
    zero, one = jnp.zeros_like(max_iter), jnp.ones_like(tol)
    motion = _Motion(
        point, point, start.U, start.frame, one, 2 * energy, zero + _STEPS_PER_CHECK[1]
    )
    first = _Search(motion, start, zero, start.gap, start.gap, zero)
    last = lax.while_loop(unfinished, check, first)
    return last.best, last.n_iter
