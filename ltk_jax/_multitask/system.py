"""The linear system behind both a Newton step and a derivative of a task fit.

With H the loss's curvature over 2 gamma, and everything in D's eigenbasis:

                  H (dV, db) + (dU, 0) = (V, intercept)
                      dV - D dU - U dD = U
    B * dD - U'dU - dU'U + normal dnu  = matrix           B: the curvature of the set of D
                          <normal, dD> = level

The names on the right are the fields of `NewtonSides`. Each task's block is factored, and conjugate
gradients solve what is left for dD, so the cost is linear in the number of tasks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._multitask.penalty import Eigenbasis
from ltk_jax._multitask.problem import TaskProblem
from ltk_jax._multitask.spectra import BoundedSpectrum, Spectrum, power
from ltk_jax.losses import Square

_MOST_STEPS = 200  # of conjugate gradients; a shorter solve still gives a descent direction


class NewtonSides(NamedTuple):
    """A right-hand side or a solution. `matrix` is in the eigenbasis: a vector if D is diagonal."""

    V: jax.Array
    intercept: jax.Array
    U: jax.Array
    matrix: jax.Array
    level: jax.Array


class SpectralFace(NamedTuple):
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


def face_of(spectrum: Spectrum, eigen: Eigenbasis) -> SpectralFace:
    """The face that D lies on, given a square basis."""
    values, scores, p = eigen.values, eigen.scores, spectrum.p
    free = (values > spectrum.lower) & (values < spectrum.upper)
    normal = jnp.where(free, power(values, p - 1), 0)
    level = divide(jnp.where(free, values, 0) @ scores, values @ normal)
    if eigen.basis is None:
        curvature = level * (p - 1) * power(values, p - 2)
        return SpectralFace(free, free, jnp.zeros_like(free), normal, level, curvature)
    apart, middle = values[:, None] - values, (values[:, None] + values) / 2
    linked = free[:, None] & free
    if not isinstance(spectrum, BoundedSpectrum):
        linked &= jnp.abs(apart) <= jnp.finfo(values.dtype).eps ** (1 / 3) * middle
    curvature = jnp.where(
        linked,
        level * (p - 1) * power(middle, p - 2),
        jnp.maximum(divide(scores[:, None] - scores, apart), 0),
    )
    return SpectralFace(free, linked, ~linked & (apart != 0), jnp.diag(normal), level, curvature)


def factor_system(
    problem: TaskProblem,
    h: jax.Array,
    U: jax.Array,
    eigen: Eigenbasis,
    shift: jax.Array,
    damping: jax.Array | float,
) -> Callable[[NewtonSides, jax.Array | float], NewtonSides]:
    """Factor the system for the kernel D + shift, and return `solve(sides, accuracy)`.

    `eigen` has a square basis, and h is in tiles. `damping` adds to B, in its natural units.
    """
    penalty, face = problem.penalty, face_of(problem.penalty.spectrum, eigen)
    eps, kernel, h = jnp.finfo(h.dtype).eps, eigen.values + shift, h / (2 * problem.gamma)
    rows = problem.rows.holding(eigen.inward(problem.rows.X))
    # Tasks with the same rows then share one factor, since their curvatures are the same too.
    h = h[: len(rows.X)] if isinstance(problem.risk.loss, Square) else h
    if problem.risk.fit_intercept:
        rows, means = rows.centred(h)
    ridge, leverage = penalty.factor(rows.holding(jnp.sqrt(h)[..., None] * rows.X), kernel, shift)
    U = eigen.inward(penalty.split(U)[0])

    def by_precision(matrix: jax.Array) -> jax.Array:
        """(D + shift)^-1 applied to a matrix like V."""
        moving, rest = penalty.split(matrix)
        return moving / penalty.spread(kernel) + rest / (penalty.fixed() + shift)

    def respond(force: jax.Array | float, drift: jax.Array) -> tuple[jax.Array, jax.Array]:
        """dV and dU, with H dV + dU = force and dV - D dU = drift."""
        move = ridge(force + by_precision(drift))
        return move, by_precision(move - drift)

    def act(change: jax.Array) -> jax.Array:
        return U * penalty.spread(change) if eigen.basis is None else U @ change

    def pair(first: jax.Array, second: jax.Array) -> jax.Array:
        if eigen.basis is None:
            return 2 * penalty.pool(first * second)
        product = first.T @ second
        return product + product.T

    def both(vector: jax.Array) -> jax.Array:
        return 2 * vector if eigen.basis is None else vector[:, None] + vector

    precision = jnp.broadcast_to(1 / penalty.spread(kernel), U.shape)
    rounding = 8 * eps * pair(U**2, precision)
    curvature = face.curvature + rounding + damping * both(eigen.scores) / both(kernel)
    diagonal = curvature + pair(U**2, jnp.maximum(leverage, 0) * precision)
    scale = jnp.where(face.linked | face.turning, divide(1, diagonal), 0)

    def schur(change: jax.Array) -> jax.Array:
        return curvature * change - pair(U, respond(0.0, act(change))[1])

    def solve(rhs: NewtonSides, accuracy: jax.Array | float) -> NewtonSides:
        force, drift = eigen.inward(rhs.V), eigen.inward(rhs.U)
        if problem.risk.fit_intercept:
            force -= penalty.lower(means * rhs.intercept[:, None])
        wanted = rhs.matrix + pair(U, respond(force, drift)[1])
        change, level = _bordered_cg(schur, scale, face.normal, wanted, rhs.level, accuracy)
        move, dual = respond(force, drift + act(change))
        intercept = jnp.zeros_like(rhs.intercept)
        if problem.risk.fit_intercept:
            total = rows.layout.totals(h)
            intercept = divide(rhs.intercept, total) - jnp.sum(means * penalty.lift(move), axis=1)
            # With one class and the logistic loss, an intercept would drift outwards for ever.
            intercept = jnp.where(total > eps**1.5 * jnp.max(total), intercept, 0)
        return NewtonSides(eigen.outward(move), intercept, eigen.outward(dual), change, level)

    return solve


def _bordered_cg(
    product: Callable[[jax.Array], jax.Array],
    scale: jax.Array,
    normal: jax.Array,
    wanted: jax.Array,
    along: jax.Array,
    accuracy: jax.Array | float,
) -> tuple[jax.Array, jax.Array]:
    """x and nu with product(x) + nu normal = wanted and <normal, x> = along.

    `scale` is the inverse of the product's diagonal, and zero for entries that stay at zero.
    """
    axis = divide(scale * normal, jnp.vdot(normal, scale * normal))

    def step(state: tuple) -> tuple:
        x, nu, residual, direction, size, count = state
        image = product(direction)
        curvature = jnp.vdot(direction, image)
        length = jnp.where(curvature > 0, divide(size, curvature), 0)
        residual -= length * image
        part = jnp.vdot(axis, residual)
        residual -= part * normal
        new_size = jnp.where(curvature > 0, jnp.vdot(residual, scale * residual), 0)
        following = scale * residual + divide(new_size, size) * direction
        return x + length * direction, nu + part, residual, following, new_size, count + 1

    x = along * axis
    residual = wanted - product(x)
    nu = jnp.vdot(axis, residual)
    residual -= nu * normal
    size = jnp.vdot(residual, scale * residual)
    state = lax.while_loop(
        lambda state: (state[4] > accuracy**2 * size) & (state[5] < _MOST_STEPS),
        step,
        (x, nu, residual, scale * residual, size, 0),
    )
    return state[0], state[1]
