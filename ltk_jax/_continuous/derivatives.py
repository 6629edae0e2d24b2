"""The optimality conditions of a continuous fit, which give its solution derivatives.

With the active set frozen, the solution is a stationary point of

    -Q*(-a) - b'a - sum_j lambda_j a'G(omega_j) a / (4 gamma)

in the dual variable a, the intercept b, the weights, and each omega_j that is inside the box.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

from ltk_jax._base.arrays import divide
from ltk_jax._continuous import slide
from ltk_jax._continuous.mixture import Mixture, apply_mixture
from ltk_jax._continuous.problem import Domain
from ltk_jax._continuous.rounds import Fitted
from ltk_jax._continuous.rows import RowModel, row_model
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.rows import RowSystem
from ltk_jax._numerics import implicit, linalg

_MOST_CG_STEPS = 500


class _MixtureUnknowns(NamedTuple):
    t: jax.Array
    intercept: jax.Array
    point: jax.Array


class _Conditions(NamedTuple):
    """The problem, and its solution with the active set: `free` marks the point's coordinates."""

    domain: Domain
    risk: Risk
    gamma: jax.Array
    rows: RowModel
    mixture: Mixture
    free: jax.Array


def differentiable(domain: Domain, risk: Risk, gamma: jax.Array, best: Fitted) -> Fitted:
    """`best`, with its mixture, model and objective as functions of the problem."""
    mixture, fixed = best.mixture, lax.stop_gradient((domain, risk, gamma))
    diagonal = mixture.weights @ mixture.kernels(fixed[0], len(best.coef)).diagonals()
    rows = row_model(*fixed[1:], best.coef, best.predictions(fixed[1]), diagonal)
    interior = slide.as_point(mixture.in_use, (mixture.positions > 0) & (mixture.positions < 1))
    conditions = _Conditions(
        domain, risk, gamma, rows, mixture, slide.movable(fixed[0], mixture) & interior
    )
    unknowns = _MixtureUnknowns(
        rows.t, best.intercept, slide.as_point(mixture.weights, mixture.positions)
    )
    unknowns = implicit.stationary_point(_lagrangian, _inverse_hessian, unknowns, conditions)
    coef, weights, positions = implicit.known_value(
        _model, (best.coef, mixture.weights, mixture.positions), (unknowns, conditions)
    )
    return best._replace(
        mixture=Mixture(positions, weights, mixture.in_use),
        coef=coef,
        intercept=unknowns.intercept,
        objective=implicit.optimal_value(_lagrangian, best.objective, unknowns, conditions),
    )


def _pieces(unknowns: _MixtureUnknowns, conditions: _Conditions) -> jax.Array:
    rows, (_, _, lower, upper) = conditions.rows, conditions.risk.pieces
    if lower is None:
        return unknowns.t
    bound = jnp.where(rows.at_upper, lower if upper is None else upper, lower)
    return jnp.where(rows.inside, unknowns.t, bound)


def _mixture(point: jax.Array, conditions: _Conditions) -> Mixture:
    positions, weights, in_use = conditions.mixture
    point = jnp.where(conditions.free, point, slide.as_point(weights, positions))
    return slide.as_mixture(point, in_use)


def _model(both: tuple[_MixtureUnknowns, _Conditions]) -> tuple[jax.Array, jax.Array, jax.Array]:
    unknowns, conditions = both
    positions, weights, _ = _mixture(unknowns.point, conditions)
    return conditions.risk.join(_pieces(*both)) / (2 * conditions.gamma), weights, positions


def _lagrangian(unknowns: _MixtureUnknowns, conditions: _Conditions) -> jax.Array:
    risk, t = conditions.risk, _pieces(unknowns, conditions)
    coef, weights, positions = _model((unknowns, conditions))
    fitted = apply_mixture(conditions.domain.gram, positions, weights, coef)
    value = jnp.sum(risk.weight * (t * risk.pieces.gain - risk.loss.conjugate(risk.y, t)))
    fitted += 2 * risk.has_unpenalised * risk.unpenalised(unknowns.intercept)
    return value - conditions.gamma * jnp.vdot(coef, fitted)


class _Reduced(NamedTuple):
    """How K c moves with the point, the transpose of that, and the inverse of E's Hessian."""

    push: Callable[[jax.Array], jax.Array]
    pull: Callable[[jax.Array], jax.Array]
    solve: Callable[[jax.Array], jax.Array]


def _dense(conditions: _Conditions, system: RowSystem, units: jax.Array) -> _Reduced:
    domain, _, gamma, rows, mixture, free = conditions
    images, _, hessian = slide.expand(domain, mixture, gamma, rows.coef, system)
    # A plateau makes the Hessian singular, and a fit that stopped early may leave it indefinite.
    scale = free.ravel() * divide(1, jnp.sqrt(jnp.abs(jnp.diagonal(hessian)) + units.ravel()))
    inverse = linalg.pinv(scale[:, None] * hessian * scale, hermitian=True)
    return _Reduced(
        lambda move: jnp.tensordot(move.ravel(), images, 1),
        lambda vector: jnp.tensordot(images, vector, 2).reshape(free.shape),
        lambda rhs: (scale * (inverse @ (scale * rhs.ravel()))).reshape(free.shape),
    )


def _matrix_free(conditions: _Conditions, system: RowSystem, units: jax.Array) -> _Reduced:
    domain, _, gamma, rows, mixture, free = conditions
    point = slide.as_point(mixture.weights, mixture.positions)

    def fitted(point: jax.Array) -> jax.Array:
        positions, weights, _ = _mixture(point, conditions)
        return apply_mixture(domain.gram, positions, weights, rows.coef)

    def pull(vector: jax.Array, point: jax.Array = point) -> jax.Array:
        return jax.vjp(fitted, point)[1](vector)[0]

    def push(move: jax.Array) -> jax.Array:
        return jax.jvp(fitted, (point,), (move,))[1]

    def hessian(move: jax.Array) -> jax.Array:
        response = -system.solve(system.whiten(push(move)))[0] / gamma
        return -gamma * jax.jvp(pull, (rows.coef, point), (response, move))[1]

    def solve(rhs: jax.Array) -> jax.Array:
        scale = free * divide(1, jnp.sqrt(units))
        tol = float(jnp.finfo(rhs.dtype).eps) ** 0.25
        solution, _ = cg(
            lambda x: scale * hessian(scale * x) + x, scale * rhs, tol=tol, maxiter=_MOST_CG_STEPS
        )
        return scale * solution

    return _Reduced(push, pull, solve)


def _inverse_hessian(
    _: _MixtureUnknowns, conditions: _Conditions
) -> Callable[[_MixtureUnknowns], _MixtureUnknowns]:
    domain, risk, gamma, rows, mixture, _free = conditions
    gram = mixture.kernels(domain, len(rows.coef)).combine(mixture.weights)
    system = rows.system(gram, gamma, risk)
    # The least curvature that is told apart from none.
    least = jnp.finfo(gamma.dtype).eps ** 0.6 * gamma * jnp.vdot(rows.coef, gram.apply(rows.coef))
    few = mixture.positions.shape[1] <= slide.NEWTON_PARAMETERS
    reduced = (_dense if few else _matrix_free)(
        conditions, system, least * slide.metric(domain, mixture.weights)
    )
    per_dual = divide(rows.inside * risk.pieces.sign, risk.weight)

    def inverse(rhs: _MixtureUnknowns) -> _MixtureUnknowns:
        residual, total = -jnp.sum(per_dual * rhs.t, axis=0), -rhs.intercept
        held, _ = system.solve(system.whiten(residual), total)
        move = reduced.solve(rhs.point + reduced.pull(held))
        change, shift = system.solve(system.whiten(residual - reduced.push(move)), total)
        return _MixtureUnknowns(per_dual * change, shift, move)

    return inverse
