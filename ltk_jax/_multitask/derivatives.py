"""The optimality conditions of a `TaskProblem`, which give its solution derivatives.

With the active set frozen, the solution is a stationary point of

    Q(z) + a'(z - predictions(V, b)) + gamma (2 <U, V> - <U, D U> - nu room(D))

D moves on its face: free eigenvalues change as a block, and the eigenvectors turn. No matrix is
decomposed, so zero and repeated eigenvalues need no special care.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._multitask.feature_kernel import FeatureKernel, oriented
from ltk_jax._multitask.penalty import Eigenbasis
from ltk_jax._multitask.problem import TaskCandidate, TaskProblem
from ltk_jax._multitask.system import NewtonSides, SpectralFace, face_of, factor_system
from ltk_jax._numerics import implicit, linalg

# Each solve is right to this power of epsilon, so four refinements reach rounding.
_ACCURACY = 0.3


class TaskSolution(NamedTuple):
    """W, the intercepts, c in tiles, the objective, and D's weights or axes."""

    coef: jax.Array
    intercept: jax.Array
    dual_coef: jax.Array
    objective: jax.Array
    kernel: Any


class _TaskUnknowns(NamedTuple):
    z: jax.Array
    dual: jax.Array
    rest: NewtonSides


class _TaskActiveSet(NamedTuple):
    """The problem and its active set. `on_kink` sets at most one of a row's pieces."""

    problem: TaskProblem
    eigen: Eigenbasis
    face: SpectralFace
    at_upper: jax.Array
    on_kink: jax.Array


def differentiable(problem: TaskProblem, best: TaskCandidate) -> TaskSolution:
    """The solution as a function of the problem."""
    risk, penalty = lax.stop_gradient((problem.risk, problem.penalty))
    eigen = best.eigen.completed(penalty.spectrum.lower)
    face, inside = face_of(penalty.spectrum, eigen), jnp.zeros(best.t.shape, bool)
    if risk.has_kinks:
        inside = (best.t > risk.pieces.lower) & (best.t < risk.pieces.upper) & (risk.weight > 0)
    on_kink = inside & (jnp.cumsum(inside, axis=0) == 1)
    active = _TaskActiveSet(problem, eigen, face, eigen.values > penalty.spectrum.lower, on_kink)

    z = lax.stop_gradient(problem).predict(best.V, best.intercept)
    rest = NewtonSides(best.V, best.intercept, best.U, jnp.zeros_like(face.normal), face.level)
    # Under `vmap`, JAX needs a value to be batched if its derivative is, even a constant one.
    point = _TaskUnknowns(z, best.dual, select(best.gap > 0, rest, rest))
    point = implicit.stationary_point(_lagrangian, _inverse_hessian, point, active)
    values, basis = best.eigen.values, best.eigen.basis
    known = penalty.lift(best.V), values if basis is None else (basis, jnp.diag(values))
    model = functools.partial(_model, len(values))
    coef, kernel = implicit.known_value(model, known, (point, active))
    if basis is not None:  # Ties go by how hard the data pull on each axis.
        order = jnp.lexsort([-best.eigen.scores, -values])
        axes, core = kernel[0].T[order], kernel[1][order][:, order]
        signs, floor = oriented(axes), jnp.asarray(problem.penalty.spectrum.lower, values.dtype)
        kernel = FeatureKernel(signs * axes, signs * core * signs.T, floor)
    return TaskSolution(
        coef,
        point.rest.intercept,
        point.dual / (2 * problem.gamma),
        implicit.optimal_value(_lagrangian, best.objective, point, active),
        kernel,
    )


def _moved(
    change: jax.Array, active: _TaskActiveSet
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """D = basis (diag(values) + block) basis', after a `change` along the face."""
    eigen, face, spectrum = active.eigen, active.face, active.problem.penalty.spectrum
    bound = jnp.where(active.at_upper, spectrum.upper, spectrum.lower)
    values, change = jnp.where(face.free, eigen.values, bound), (change + change.T) / 2
    block = jnp.where(face.linked, change, 0)
    if eigen.basis is None:
        return values, block, None
    # The Cayley transform of a skew matrix is a rotation.
    apart = jnp.where(face.turning, eigen.values - eigen.values[:, None], 0)
    half, identity = divide(change, 2 * apart), jnp.eye(len(values), dtype=values.dtype)
    return values, block, eigen.basis @ linalg.solve(identity - half, identity + half)


def _model(k: int, arguments: tuple[_TaskUnknowns, _TaskActiveSet]) -> tuple[jax.Array, Any]:
    """W; and D's weights, or its first k axes with its matrix in them."""
    point, active = arguments
    problem, (values, block, basis) = active.problem, _moved(point.rest.matrix, active)
    coef = problem.penalty.lift(point.rest.V)
    if basis is not None:
        return coef, (basis[:, :k], (jnp.diag(values) + block)[:k, :k])
    pull = problem.rows.collect(point.dual) / (2 * problem.gamma)
    return coef + problem.penalty.unrooted(values + block, pull), values + block


def _lagrangian(point: _TaskUnknowns, active: _TaskActiveSet) -> jax.Array:
    problem, (V, intercept, U, change, nu) = active.problem, point.rest
    risk, penalty, kinked = problem.risk, problem.penalty, jnp.any(active.on_kink, axis=0)
    position = jnp.sum(active.on_kink * risk.pieces.sign * risk.pieces.gain, axis=0)
    value = jnp.sum(jnp.where(kinked, 0, risk.each(point.z)))
    value += jnp.vdot(point.dual, jnp.where(kinked, position, point.z))
    value -= jnp.vdot(point.dual, problem.predict(V, intercept))

    (values, block, basis), moving = _moved(change, active), penalty.split(U)[0]
    if basis is None:
        pull = problem.rows.collect(point.dual) / (2 * problem.gamma)
        form = (values + block) @ penalty.pool(moving**2)
        form += jnp.sum(pull * penalty.unrooted(values + block, pull))
    else:
        turned = moving @ basis
        form = jnp.vdot(turned, turned * values + turned @ block)
    room = jnp.any(active.face.free) * penalty.spectrum.room(values, block)
    return value + problem.gamma * (2 * jnp.vdot(U, V) - form - penalty.fixed_score(U) - nu * room)


def _inverse_hessian(
    point: _TaskUnknowns, active: _TaskActiveSet
) -> Callable[[_TaskUnknowns], _TaskUnknowns]:
    problem, kinked = active.problem, jnp.any(active.on_kink, axis=0)
    gamma, eps = problem.gamma, float(jnp.finfo(problem.gamma.dtype).eps)
    # A large curvature stands in for each kink and each zero eigenvalue; refinement removes both.
    width = eps**0.5 * problem.largest_kernel() * jnp.mean(problem.rows.X**2) / (2 * gamma)
    h = jnp.where(kinked, 1 / jnp.where(width > 0, width, 1), problem.risk.derivatives(point.z)[1])
    shift = eps**0.5 * problem.penalty.largest(gamma.dtype)
    solve = factor_system(problem, h, point.rest.U, active.eigen, shift, 0.0)

    def inverse(rhs: _TaskUnknowns) -> _TaskUnknowns:
        push, (V, intercept, U, matrix, level) = rhs.z - h * rhs.dual, rhs.rest
        V, intercept = V + problem.collect(push), intercept + problem.rows.layout.totals(push)
        sides = NewtonSides(V, intercept, U, 2 * matrix, 2 * level)
        step = solve(jax.tree.map(lambda x: x / (2 * gamma), sides), eps**_ACCURACY)
        dz = rhs.dual + problem.predict(step.V, step.intercept)
        return _TaskUnknowns(jnp.where(kinked, 0, dz), rhs.z - h * dz, step)

    return inverse
