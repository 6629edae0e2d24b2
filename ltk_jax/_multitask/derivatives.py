"""The optimality conditions of a `TaskProblem`, which give its solution derivatives.

With the active set frozen, the solution is a stationary point of

    Q(z) + a'(z - predictions(V, b)) + gamma (2 <U, V> - <U, D U> - nu room(D))

D moves on its face: free eigenvalues change as a block, and the eigenvectors turn. No matrix is
decomposed, so zero and repeated eigenvalues need no special care.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._multitask.penalty import Frame
from ltk_jax._multitask.problem import Candidate, TaskProblem
from ltk_jax._multitask.system import Face, Sides, face_of, factor_system
from ltk_jax._numerics import implicit, linalg


class Solved(NamedTuple):
    """W, the intercepts, c (m,), the objective, and D: a vector if it is diagonal."""

    coef: jax.Array
    intercept: jax.Array
    dual_coef: jax.Array
    objective: jax.Array
    kernel: jax.Array


class _Unknowns(NamedTuple):
    z: jax.Array
    dual: jax.Array
    rest: Sides


class _Frozen(NamedTuple):
    """The problem and its active set. `on_kink` is (pieces, m), with at most one piece set."""

    problem: TaskProblem
    frame: Frame
    face: Face
    at_upper: jax.Array
    on_kink: jax.Array


def differentiable(problem: TaskProblem, best: Candidate) -> tuple[Solved, Frame]:
    """The solution as a function of the problem, and its frame, which has no derivatives."""
    risk, penalty = lax.stop_gradient((problem.risk, problem.penalty))
    frame = best.frame.completed(penalty.spectrum.lower)
    face, inside = face_of(penalty.spectrum, frame), jnp.zeros(best.t.shape, bool)
    if risk.has_kinks:
        inside = (best.t > risk.pieces.lower) & (best.t < risk.pieces.upper) & (risk.weight > 0)
    on_kink = inside & (jnp.cumsum(inside, axis=0) == 1)
    frozen = _Frozen(problem, frame, face, frame.values > penalty.spectrum.lower, on_kink)

    z = lax.stop_gradient(problem).predict(best.V, best.intercept)
    rest = Sides(best.V, best.intercept, best.U, jnp.zeros_like(face.normal), face.level)
    point = _Unknowns(z, best.dual, rest)
    point = implicit.stationary_point(_lagrangian, _inverse_hessian, point, frozen)
    kernel = frame.values if frame.basis is None else frame.outward(frame.basis * frame.values)
    coef, kernel = implicit.known_value(_model, (penalty.lift(best.V), kernel), (point, frozen))
    return Solved(
        coef,
        point.rest.intercept,
        point.dual / (2 * problem.gamma),
        implicit.optimal_value(_lagrangian, best.objective, point, frozen),
        (kernel + kernel.T) / 2,
    ), frame


def _moved(change: jax.Array, frozen: _Frozen) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """D = basis (diag(values) + block) basis', after a `change` along the face."""
    frame, face, spectrum = frozen.frame, frozen.face, frozen.problem.penalty.spectrum
    bound = jnp.where(frozen.at_upper, spectrum.upper, spectrum.lower)
    values, change = jnp.where(face.free, frame.values, bound), (change + change.T) / 2
    block = jnp.where(face.linked, change, 0)
    if frame.basis is None:
        return values, block, None
    # The Cayley transform of a skew matrix is a rotation.
    apart = jnp.where(face.turning, frame.values - frame.values[:, None], 0)
    half, identity = divide(change, 2 * apart), jnp.eye(len(values), dtype=values.dtype)
    return values, block, frame.basis @ linalg.solve(identity - half, identity + half)


def _model(arguments: tuple[_Unknowns, _Frozen]) -> tuple[jax.Array, jax.Array]:
    point, frozen = arguments
    problem, (values, block, basis) = frozen.problem, _moved(point.rest.matrix, frozen)
    coef = problem.penalty.lift(point.rest.V)
    if basis is not None:
        return coef, basis @ (jnp.diag(values) + block) @ basis.T
    pull = problem.rows.collect(point.dual) / (2 * problem.gamma)
    return coef + problem.penalty.unrooted(values + block, pull), values + block


def _lagrangian(point: _Unknowns, frozen: _Frozen) -> jax.Array:
    problem, (V, intercept, U, change, nu) = frozen.problem, point.rest
    risk, penalty, kinked = problem.risk, problem.penalty, jnp.any(frozen.on_kink, axis=0)
    position = jnp.sum(frozen.on_kink * risk.pieces.sign * risk.pieces.gain, axis=0)
    value = jnp.sum(jnp.where(kinked, 0, risk.weight * risk.loss(risk.y, point.z)))
    value += jnp.vdot(point.dual, jnp.where(kinked, position, point.z))
    value -= jnp.vdot(point.dual, problem.predict(V, intercept))

    (values, block, basis), moving = _moved(change, frozen), penalty.split(U)[0]
    if basis is None:
        pull = problem.rows.collect(point.dual) / (2 * problem.gamma)
        form = (values + block) @ penalty.pool(moving**2)
        form += jnp.sum(pull * penalty.unrooted(values + block, pull))
    else:
        turned = moving @ basis
        form = jnp.vdot(turned, turned * values + turned @ block)
    room = jnp.any(frozen.face.free) * penalty.spectrum.room(values, block)
    return value + problem.gamma * (2 * jnp.vdot(U, V) - form - penalty.fixed_score(U) - nu * room)


def _inverse_hessian(point: _Unknowns, frozen: _Frozen) -> Callable[[_Unknowns], _Unknowns]:
    problem, kinked = frozen.problem, jnp.any(frozen.on_kink, axis=0)
    gamma, eps = problem.gamma, float(jnp.finfo(problem.gamma.dtype).eps)
    # A stiff spring stands in for each kink and each zero eigenvalue; refinement removes them.
    give = eps**0.5 * problem.largest_kernel() * jnp.mean(problem.rows.X**2) / (2 * gamma)
    h = jnp.where(kinked, 1 / jnp.where(give > 0, give, 1), problem.risk.derivatives(point.z)[1])
    shift = eps**0.5 * problem.penalty.largest(gamma.dtype)
    jitter = 4 * eps * jnp.ones_like(gamma)
    solve = factor_system(problem, h, point.rest.U, frozen.frame, shift, 0.0, jitter)

    def inverse(rhs: _Unknowns) -> _Unknowns:
        push, (V, intercept, U, matrix, level) = rhs.z - h * rhs.dual, rhs.rest
        V, intercept = V + problem.collect(push), intercept + problem.rows.totals(push)
        sides = Sides(V, intercept, U, 2 * matrix, 2 * level)
        step = solve(jax.tree.map(lambda x: x / (2 * gamma), sides), eps**0.3)
        dz = rhs.dual + problem.change(step.V, step.intercept)
        return _Unknowns(jnp.where(kinked, 0, dz), rhs.z - h * dz, step)

    return inverse


@jax.custom_jvp
def eigenpairs(
    matrix: jax.Array, values: jax.Array, vectors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The known `values` and `vectors` of a symmetric matrix, with derivatives finite at ties."""
    return values, vectors


@eigenpairs.defjvp
def _move_eigenpairs(primals: tuple, tangents: tuple) -> tuple:
    values, vectors = eigenpairs(*primals)
    change = jnp.matmul(vectors.T, tangents[0], precision="highest")
    change = jnp.matmul(change, vectors, precision="highest")
    apart = values - values[:, None]
    distinct = jnp.abs(apart) > jnp.finfo(values.dtype).eps ** 0.5 * (values + values[:, None])
    turn = jnp.matmul(vectors, divide(change, jnp.where(distinct, apart, 0)), precision="highest")
    return (values, vectors), (jnp.diagonal(change), turn)
