"""The linear system behind both a Newton step and a derivative of a task fit.

With H the loss's curvature over 2 gamma, and everything in D's eigenbasis:

                  H (dV, db) + (dU, 0) = (V, intercept)
                      dV - D dU - U dD = U
    B * dD - U'dU - dU'U + normal dnu  = matrix           B: the curvature of the set of D
                          <normal, dD> = level

The names on the right are the fields of `Sides`. Each task's block is factored, and conjugate
gradients solve what is left for dD, so the cost is linear in the number of tasks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._multitask.penalty import Frame
from ltk_jax._multitask.problem import TaskProblem
from ltk_jax._multitask.spectra import Bounded, Spectrum, power

_MOST_STEPS = 200


class Sides(NamedTuple):
    """A right-hand side or a solution. `matrix` is in the eigenbasis: a vector if D is diagonal."""

    V: jax.Array
    intercept: jax.Array
    U: jax.Array
    matrix: jax.Array
    level: jax.Array


class Face(NamedTuple):
    """How D can move while the eigenvalues that are at a bound stay there.

    An entry of dD is `linked` if it changes the block of free eigenvalues, and `turning` if it
    rotates two eigenvectors into each other. `level` is the budget's multiplier.
    """

    free: jax.Array
    linked: jax.Array
    turning: jax.Array
    normal: jax.Array
    level: jax.Array
    curvature: jax.Array


def face_of(spectrum: Spectrum, frame: Frame) -> Face:
    """The face that a frame with a square basis lies on."""
    values, scores, p = frame.values, frame.scores, spectrum.p
    free = (values > spectrum.lower) & (values < spectrum.upper)
    normal = jnp.where(free, power(values, p - 1), 0)
    level = divide(jnp.where(free, values, 0) @ scores, values @ normal)
    if frame.basis is None:
        curvature = level * (p - 1) * power(values, p - 2)
        return Face(free, free, jnp.zeros_like(free), normal, level, curvature)
    apart, middle = values[:, None] - values, (values[:, None] + values) / 2
    linked = free[:, None] & free
    if not isinstance(spectrum, Bounded):
        linked &= jnp.abs(apart) <= jnp.finfo(values.dtype).eps ** (1 / 3) * middle
    curvature = jnp.where(
        linked,
        level * (p - 1) * power(middle, p - 2),
        jnp.maximum(divide(scores[:, None] - scores, apart), 0),
    )
    return Face(free, linked, ~linked & (apart != 0), jnp.diag(normal), level, curvature)


def factor_system(
    problem: TaskProblem,
    h: jax.Array,
    U: jax.Array,
    frame: Frame,
    shift: jax.Array,
    damping: jax.Array | float,
    jitter: jax.Array,
) -> Callable[[Sides, jax.Array | float], Sides]:
    """Factor the system for the kernel D + shift, and return `solve(sides, accuracy)`.

    `frame` has a square basis, and h is (m,). `damping` adds to B, in its natural units.
    """
    penalty, face = problem.penalty, face_of(problem.penalty.spectrum, frame)
    eps, kernel, h = jnp.finfo(h.dtype).eps, frame.values + shift, h / (2 * problem.gamma)
    rows = problem.rows.holding(frame.inward(problem.rows.X))
    if problem.risk.fit_intercept:
        rows, means = rows.centred(h)
    ridge, leverage = penalty.factor(
        rows.holding(jnp.sqrt(h)[:, None] * rows.X), kernel, shift, jitter
    )
    U = frame.inward(penalty.split(U)[0])

    def unweigh(matrix: jax.Array) -> jax.Array:
        """(D + shift)^-1 applied to a matrix like V."""
        moving, rest = penalty.split(matrix)
        return moving / penalty.spread(kernel) + rest / (penalty.fixed() + shift)

    def respond(force: jax.Array | float, drift: jax.Array) -> tuple[jax.Array, jax.Array]:
        """dV and dU, with H dV + dU = force and dV - D dU = drift."""
        move = ridge(force + unweigh(drift))
        return move, unweigh(move - drift)

    def act(change: jax.Array) -> jax.Array:
        return U * penalty.spread(change) if frame.basis is None else U @ change

    def pair(first: jax.Array, second: jax.Array) -> jax.Array:
        if frame.basis is None:
            return 2 * penalty.pool(first * second)
        product = first.T @ second
        return product + product.T

    def both(vector: jax.Array) -> jax.Array:
        return 2 * vector if frame.basis is None else vector[:, None] + vector

    firmness = jnp.broadcast_to(1 / penalty.spread(kernel), U.shape)
    rounding = 8 * eps * pair(U**2, firmness)
    curvature = face.curvature + rounding + damping * both(frame.scores) / both(kernel)
    diagonal = curvature + pair(U**2, jnp.maximum(leverage, 0) * firmness)
    give = jnp.where(face.linked | face.turning, divide(1, diagonal), 0)

    def schur(change: jax.Array) -> jax.Array:
        return curvature * change - pair(U, respond(0.0, act(change))[1])

    def solve(rhs: Sides, accuracy: jax.Array | float) -> Sides:
        force, drift = frame.inward(rhs.V), frame.inward(rhs.U)
        if problem.risk.fit_intercept:
            force -= penalty.lower(means * rhs.intercept[:, None])
        wanted = rhs.matrix + pair(U, respond(force, drift)[1])
        change, level = _bordered_cg(schur, give, face.normal, wanted, rhs.level, accuracy)
        move, dual = respond(force, drift + act(change))
        intercept = jnp.zeros_like(rhs.intercept)
        if problem.risk.fit_intercept:
            heft = rows.totals(h)
            intercept = divide(rhs.intercept, heft) - jnp.sum(means * penalty.lift(move), axis=1)
            # With one class and the logistic loss, an intercept would drift outwards for ever.
            intercept = jnp.where(heft > eps**1.5 * jnp.max(heft), intercept, 0)
        return Sides(frame.outward(move), intercept, frame.outward(dual), change, level)

    return solve


def _bordered_cg(
    product: Callable[[jax.Array], jax.Array],
    give: jax.Array,
    normal: jax.Array,
    wanted: jax.Array,
    along: jax.Array,
    accuracy: jax.Array | float,
) -> tuple[jax.Array, jax.Array]:
    """x and nu with product(x) + nu normal = wanted and <normal, x> = along.

    `give` is the inverse of the product's diagonal, and zero for entries that stay at zero.
    """
    lever = divide(give * normal, jnp.vdot(normal, give * normal))

    def step(state: tuple) -> tuple:
        x, nu, residual, direction, size, count = state
        image = product(direction)
        bend = jnp.vdot(direction, image)
        length = jnp.where(bend > 0, divide(size, bend), 0)
        residual -= length * image
        part = jnp.vdot(lever, residual)
        residual -= part * normal
        new_size = jnp.where(bend > 0, jnp.vdot(residual, give * residual), 0)
        following = give * residual + divide(new_size, size) * direction
        return x + length * direction, nu + part, residual, following, new_size, count + 1

    x = along * lever
    residual = wanted - product(x)
    nu = jnp.vdot(lever, residual)
    residual -= nu * normal
    size = jnp.vdot(residual, give * residual)
    state = lax.while_loop(
        lambda state: (state[4] > accuracy**2 * size) & (state[5] < _MOST_STEPS),
        step,
        (x, nu, residual, give * residual, size, 0),
    )
    return state[0], state[1]
