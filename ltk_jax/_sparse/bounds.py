"""What the dual says with no fit: a bound on the optimum, and the gamma from which beta is 0."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import nan_if, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, not_finite, raise_first
from ltk_jax._duality.arguments import as_dual_coef
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics.implicit import dense_inverse_hessian, stationary_point
from ltk_jax._sparse import interior
from ltk_jax._sparse.arguments import SparseArguments, sparse_arguments
from ltk_jax._sparse.derivatives import differentiable
from ltk_jax._sparse.problem import SparseProblem, best_constant
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.constraints._base import require_cone
from ltk_jax.losses import Loss, Pieces, Square
from ltk_jax.penalty import dual_norm


def sparse_lower_bound(
    X: Any,
    y: Any,
    gamma: Any,
    c: Any,
    *,
    constraint: Constraint = Orthant(),
    squared: bool = False,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_sparse` with the same arguments.

    Args:
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones: minus the
            loss's slope over gamma, or over 2 gamma if `squared`. To check a beta from elsewhere
            under the square loss, pass 2 (y - X beta) / gamma.
        X, y, gamma, constraint, squared, loss, sample_weight, fit_intercept: As in the fit.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> round(float(ltk.dual.sparse_lower_bound([[1, 0], [0, 1]], [3, 0.5], 2.0, [1, 0.5])), 4)
    5.25
    """
    given = sparse_arguments(X, y, gamma, constraint, squared, loss, sample_weight, fit_intercept)
    bound, faults = _checked_bound(
        given, as_dual_coef(c, len(given.X), given.outputs, given.X.dtype)
    )
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(given: SparseArguments, c: jax.Array) -> tuple[jax.Array, Faults]:
    problem, units, faults, empty = given.problem()
    faults |= empty | {"c contains NaN or infinity. Any finite c gives a bound.": not_finite(c)}
    bound = units.objective(problem.bound(problem.dual_scale * c / units.coef).value)
    return nan_if(any_fault(faults), bound, (given, c)), faults


def max_gamma(
    X: Any,
    y: Any,
    constraint: Constraint = Orthant(),
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The smallest gamma at which `fit_sparse` gives beta = 0, for a cone.

    It is the dual norm of X'a, with a the loss's slope at the best constant. Where a loss with
    kinks has several slopes there, it is the least of their norms. With `squared=True`, no gamma
    gives zero.

    Args:
        X, y, constraint, loss, sample_weight, fit_intercept: As in `fit_sparse`.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> float(ltk.max_gamma(np.eye(3), [1, -7, 2], ltk.constraints.Wedge()))
    10.0
    """
    given = sparse_arguments(X, y, 1, constraint, False, loss, sample_weight, fit_intercept)
    require_cone(given.constraint, given.X.shape[1], "max_gamma")
    gamma, faults = _max_gamma(given)
    raise_first(faults)
    return gamma


@compiled()
def _max_gamma(given: SparseArguments) -> tuple[jax.Array, Faults]:
    problem, units, faults, _ = given.problem()
    risk, constant = problem.risk, best_constant(lax.stop_gradient(problem.risk))
    if risk.has_kinks:
        problem = dataclasses.replace(problem, risk=_with_kinks_apart(risk, constant))
        slope = _gentlest_slope(problem, any_fault(faults))
    else:
        if risk.fit_intercept:
            constant = stationary_point(_loss_of, dense_inverse_hessian(_loss_of), constant, risk)
        slope = jax.grad(risk.value)(jnp.broadcast_to(constant, risk.y.shape))
    gamma = dual_norm(problem.columns.correlate(slope), problem.constraint)
    faults["Precision ran out: use float64."] = jnp.isnan(gamma)
    return nan_if(any_fault(faults), gamma * units.slope * units.features, given), faults


def _loss_of(constant: jax.Array, risk: Risk) -> jax.Array:
    return risk.value(constant)


class _PiecewiseLinear(Loss):
    stated: Pieces

    def __call__(self, y: Any, z: Any) -> jax.Array:
        sign, gain, lower, upper = self.stated
        excess = gain - sign * z
        return jnp.sum(jnp.where(excess > 0, upper, lower) * excess, axis=0)

    def pieces(self, y: jax.Array) -> Pieces:
        return self.stated


def _with_kinks_apart(risk: Risk, constant: jax.Array) -> Risk:
    """A risk with the same slopes at 0 as this has at `constant`, and kinks at whole numbers."""
    sign, gain, lower, upper = risk.pieces
    excess = lax.stop_gradient(gain - sign * constant)
    size = jnp.max(jnp.abs(gain), axis=(0, 1), where=risk.weight > 0, initial=0)
    gain = jnp.sign(excess) * (jnp.abs(excess) > 4 * jnp.finfo(size.dtype).eps * size)
    bounds = (jnp.asarray(bound, gain.dtype) for bound in (lower, upper))
    return dataclasses.replace(risk, loss=_PiecewiseLinear(Pieces(sign, gain, *bounds)))


def _gentlest_slope(problem: SparseProblem, refused: jax.Array) -> jax.Array:
    """Of the slopes a at the best constant, the one whose X'a has the least dual norm, g.

    The squared fit has that slope, and Omega = g / (2 gamma), as long as no prediction reaches
    another kink. So any bound on g gives a safe gamma. A loose one costs accuracy, and therefore
    a first solve only serves to tighten it.
    """
    X, weight = problem.columns.dense(), problem.risk.weight
    reach = jnp.max(jax.vmap(problem.squares)((X * (weight > 0))[:, :, None]))
    tol, max_iter = jnp.finfo(X.dtype).eps ** 0.8 * jnp.ones_like(reach), jnp.where(refused, 0, 100)

    def improve(products: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        gamma = lax.stop_gradient(2 * root(reach * jnp.max(problem.squares(products))))
        gamma = jnp.where(gamma > 0, gamma, 1)
        squared = dataclasses.replace(problem, gamma=gamma, squared=True)
        answer = differentiable(
            squared, interior.attempt(lax.stop_gradient(squared), tol, max_iter)
        )
        slope = 2 * gamma * answer.solution.bound.coef
        return problem.columns.correlate(slope), slope

    steepest = jnp.abs(X).T @ jnp.broadcast_to(weight, problem.risk.y.shape)
    return lax.scan(improve, steepest, length=2)[1][-1]
