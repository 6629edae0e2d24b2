"""Accelerated proximal gradient: the quick way through a well-conditioned, smooth problem."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import compiled
from ltk_jax._base.pytrees import select
from ltk_jax._multitask.penalty import Eigenbasis
from ltk_jax._multitask.problem import TaskCandidate, TaskProblem
from ltk_jax._multitask.smooth_loss import smooth_loss
from ltk_jax._multitask.spectra import BoundedSpectrum
from ltk_jax._numerics import linalg
from ltk_jax._numerics.momentum import Motion, Point, accelerate

_STEPS_PER_CHECK = (3, 12)  # the fewest and the most; between them, as many as should reach tol
_PATIENCE = 48  # steps within which the gap must halve, or Newton's method takes over
_MOST_STEPS = 600  # which cost about as much as a whole solve by Newton's method
_FEWEST_TRACKED = 8  # axes; they are tracked if they are at most half of all, and two are spare


class _ProxMotion(NamedTuple):
    """The motion, with the arguments of the prox that gave its last point, and that one's D."""

    motion: Motion
    given: tuple[jax.Array, jax.Array]
    eigen: Eigenbasis
    steps_left: jax.Array


class _TaskDescent(NamedTuple):
    run: _ProxMotion
    best: TaskCandidate
    n_iter: jax.Array
    last_gap: jax.Array
    mark: jax.Array  # the gap to halve
    marked_at: jax.Array


def _quick_axes(matrix: jax.Array) -> jax.Array:
    """`singular_axes`, resolving singular values only to the square root of precision."""
    if matrix.shape[0] < matrix.shape[1]:
        return linalg.qr(matrix.T @ _quick_axes(matrix.T))[0]
    return linalg.eigh(matrix.T @ matrix, symmetrize_input=False)[1][:, ::-1]


def _replace(wanted: jax.Array, compute: Callable[[], jax.Array], value: jax.Array) -> jax.Array:
    """A `cond` as a loop, so that under `vmap` it runs after `value`, and only if one wants it."""
    done = jnp.zeros_like(wanted)
    return lax.while_loop(lambda state: state[0], lambda _: (done, compute()), (wanted, value))[1]


def _next_axes(problem: TaskProblem, run: _ProxMotion, matrix: jax.Array) -> jax.Array:
    """The axes for a step. While the rank is low, only the leading ones follow the last step's.

    The rest are then zero, so the step before a check always finds them all.
    """
    spectrum, eigen, n_axes = problem.penalty.spectrum, run.eigen, min(matrix.shape)
    k = max(_FEWEST_TRACKED, n_axes // 6)
    if 2 * k > n_axes or not isinstance(spectrum, BoundedSpectrum) or eigen.basis is None:
        return _quick_axes(matrix)
    leading = eigen.basis[:, :k]

    def tracked() -> jax.Array:
        span = linalg.qr(matrix.T @ (matrix @ leading))[0]
        return jnp.pad(span @ _quick_axes(matrix @ span), ((0, 0), (0, n_axes - k)))

    low_rank = (eigen.values[0] > 0) & (eigen.values[k - 2] == 0)
    tracking = low_rank & (run.steps_left > 1)
    return _replace(
        ~tracking, lambda: _quick_axes(matrix), _replace(tracking, tracked, eigen.basis)
    )


@compiled()
def descend(
    problem: TaskProblem, start: TaskCandidate, tol: jax.Array, max_iter: jax.Array
) -> tuple[TaskCandidate, jax.Array]:
    """The best candidate found while progress was fast, and the number of steps taken.

    `start` has no gap yet. The first check gives it one, so that one certificate is compiled.
    """
    risk, totals = problem.risk, problem.rows.layout.totals
    if risk.has_kinks:
        found = problem.certify(start.V, start.intercept, start.U, start.eigen, start.t)
        return found, 0 * max_iter
    loss = smooth_loss(problem)
    # A first guess at the curvature in V. Each step corrects it by the curvature that it meets.
    curvature = jnp.max(totals(risk.weight * problem.squares)) / start.V.shape[1]
    curvature = 2 * jnp.where(curvature > 0, curvature * problem.penalty.stretch(), 1)
    metric = totals(risk.weight) / curvature  # an intercept's curvature, relative to V's

    def inner(a: Point, b: Point) -> jax.Array:
        product = jnp.vdot(a.coef, b.coef)
        return product + metric @ (a.intercept * b.intercept) if risk.fit_intercept else product

    def advance(run: _ProxMotion) -> _ProxMotion:
        def step(start: Point, slope: jax.Array, length: jax.Array) -> tuple[Point, tuple]:
            by_V, by_intercept = loss.gradients(slope)
            axes, intercept = functools.partial(_next_axes, problem, run), start.intercept
            given = start.coef - length * by_V, 2 * problem.gamma * length
            V, _, eigen = problem.penalty.prox(*given, axes)
            if risk.fit_intercept:
                intercept -= length * divide(by_intercept, metric)
            return loss.point(V, intercept), (given, eigen)

        trial = accelerate(run.motion, loss.slope_at, step, inner, loss.variable)
        # Each refusal shortens the step by a factor, so there cannot be many in a row.
        given, eigen = select(trial.taken, trial.by_product, (run.given, run.eigen))
        return _ProxMotion(trial.motion, given, eigen, run.steps_left - trial.taken)

    def check(search: _TaskDescent) -> _TaskDescent:
        count = jnp.minimum(search.run.steps_left, max_iter - search.n_iter)
        run = search.run._replace(steps_left=count)
        run = lax.while_loop(lambda run: run.steps_left > 0, advance, run)
        (V, intercept, _), best, n_iter = run.motion.point, search.best, search.n_iter + count
        z = problem.predict(V, intercept)
        U = problem.penalty.prox(*run.given, lambda _: run.eigen.basis)[1]  # type: ignore[arg-type, return-value]
        t = risk.split(-jax.grad(risk.value)(z))
        U, t = select(count == 0, (start.U, start.t), (U, t))
        found = problem.certify(V, intercept, U, run.eigen, t)

        needed = count * jnp.log(tol / found.gap) / jnp.log(found.gap / search.last_gap)
        needed = jnp.clip(jnp.where(needed > 0, needed + 2, jnp.inf), *_STEPS_PER_CHECK)
        halved = found.gap < search.mark / 2
        return _TaskDescent(
            run._replace(steps_left=needed.astype(count.dtype)),
            select(
                (found.gap <= tol) | (found.objective < best.objective) | (count == 0), found, best
            ),
            n_iter,
            found.gap,
            *select(halved, (found.gap, n_iter), (search.mark, search.marked_at)),
        )

    def unfinished(search: _TaskDescent) -> jax.Array:
        limit = jnp.minimum(jnp.minimum(max_iter, _MOST_STEPS), search.marked_at + _PATIENCE)
        return (search.run.steps_left == 0) | (search.best.gap > tol) & (search.n_iter < limit)

    point = loss.point(start.V, start.intercept)
    zero, motion = jnp.zeros_like(max_iter), Motion.at_rest(point, 1 / curvature)
    run = _ProxMotion(motion, (start.V, motion.length), start.eigen, zero)
    first = _TaskDescent(run, start, zero, start.gap, start.gap, zero)
    last = lax.while_loop(unfinished, check, first)
    return last.best, last.n_iter
