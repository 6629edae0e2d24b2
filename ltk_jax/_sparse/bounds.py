"""What the dual says with no fit: a bound on the optimum, and the gamma from which beta is 0."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import nan_if, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, not_finite, raise_first
from ltk_jax._duality.arguments import as_dual_coef
from ltk_jax._duality.result import SEPARATED
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.smooth import SmoothRisk
from ltk_jax._mkl import smooth_loss
from ltk_jax._mkl.problem import MKLProblem
from ltk_jax._mkl.solve import solve
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax._numerics.implicit import dense_inverse_hessian, stationary_point
from ltk_jax._sparse import interior
from ltk_jax._sparse.arguments import SparseArguments, sparse_arguments
from ltk_jax._sparse.derivatives import differentiable
from ltk_jax._sparse.descent import best_coef
from ltk_jax._sparse.problem import SparseProblem, best_constant, require_dense
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.constraints._base import require_cone
from ltk_jax.losses import Loss, Pieces, Square
from ltk_jax.operators._columns import ColumnKernels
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
    covariates: Any = None,
    penalty_factors: Any = None,
    ridge: Any = 0.0,
    positive: bool = False,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_sparse` with the same arguments.

    Args:
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones: minus the
            loss's slope over gamma, or over 2 gamma if `squared`. To check a beta from elsewhere
            under the square loss, pass 2 (y - X beta) / gamma.
        X, y, gamma, constraint, squared, loss, sample_weight, fit_intercept: As in the fit.
        covariates, penalty_factors, ridge, positive: Likewise.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> round(float(ltk.dual.sparse_lower_bound([[1, 0], [0, 1]], [3, 0.5], 2.0, [1, 0.5])), 4)
    5.25
    """
    options = squared, loss, sample_weight, fit_intercept, covariates, penalty_factors, ridge
    given = sparse_arguments(X, y, gamma, constraint, *options, positive)
    loss.pieces(given.standard.risk.y)  # A loss with no conjugate says so.
    bound, faults = _checked_bound(
        given, as_dual_coef(c, given.shape[0], given.outputs, given.dtype)
    )
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(given: SparseArguments, c: jax.Array) -> tuple[jax.Array, Faults]:
    problem, units, faults, empty = given.problem()
    faults |= empty | {"c contains NaN or infinity. Any finite c gives a bound.": not_finite(c)}
    dual, coef = problem.dual_scale * c / units.coef, c[:0]
    if problem.ridge is not None:
        coef = best_coef(*lax.stop_gradient((problem, problem.risk.feasible(dual))))
    bound = units.objective(problem.bound(dual, coef).value)
    return nan_if(any_fault(faults), bound, (given, c)), faults


def max_gamma(
    X: Any,
    y: Any,
    constraint: Constraint = Orthant(),
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    covariates: Any = None,
    penalty_factors: Any = None,
    ridge: Any = 0.0,
    positive: bool = False,
) -> jax.Array:
    """The smallest gamma at which `fit_sparse` gives beta = 0, for a cone.

    It is the dual norm of X'a, with a the loss's slope in the best model with no columns. Where
    a loss with kinks has several slopes there, it is the least of their norms. With `squared=True`,
    no gamma gives zero.

    Args:
        X, y, constraint, loss, sample_weight, fit_intercept: As in `fit_sparse`.
        covariates, penalty_factors, positive: Likewise.
        ridge: Likewise. It has no slope at zero, and so changes nothing.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> float(ltk.max_gamma(np.eye(3), [1, -7, 2], ltk.constraints.Wedge()))
    10.0
    """
    options = loss, sample_weight, fit_intercept, covariates, penalty_factors, ridge, positive
    given = dataclasses.replace(sparse_arguments(X, y, 1, constraint, False, *options), ridge=None)
    require_cone(given.constraint, given.shape[1], "max_gamma")
    if loss.has_kinks and given.is_one_block and not given.can_be_dense:
        require_dense(given.shape, "max_gamma with a kinked loss")
    gamma, faults = _max_gamma(given)
    raise_first(faults)
    return gamma


@compiled()
def _max_gamma(given: SparseArguments) -> tuple[jax.Array, Faults]:
    problem, units, faults, _ = given.problem()
    risk, refused = problem.risk, any_fault(faults)
    intercept = _best_intercept(lax.stop_gradient(risk), refused)
    if risk.has_kinks:
        problem = dataclasses.replace(problem, risk=_with_kinks_apart(risk, intercept))
        slope = _gentlest_slope(problem, refused)
    else:
        if risk.has_unpenalised:
            intercept = stationary_point(_loss_of, dense_inverse_hessian(_loss_of), intercept, risk)
        slope = -jax.grad(risk.value)(jnp.broadcast_to(risk.unpenalised(intercept), risk.y.shape))
    if (separated := risk.is_separated(intercept)) is not None:
        faults[SEPARATED] = separated
    gamma = dual_norm(problem.admissible(problem.columns.correlate(slope)), problem.constraint)
    faults["Precision ran out: use float64."] = jnp.isnan(gamma)
    return nan_if(any_fault(faults), gamma * units.slope * units.features, given), faults


def _stopping(like: jax.Array, refused: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.full_like(like, jnp.finfo(like.dtype).eps ** 0.8), jnp.where(refused, 0, 100)


def _best_intercept(risk: Risk, refused: jax.Array) -> jax.Array:
    """That of the model with no columns. With covariates it is a fit on a kernel of zeros."""
    if risk.basis is None:
        return best_constant(risk)
    if risk.is_square:
        return risk.regressed(risk.y)
    one, nothing = jnp.ones((), risk.y.dtype), ColumnKernels(jnp.zeros_like(risk.weight))
    problem = MKLProblem(nothing, risk, one, WeightSet(one, 0 * one, 1, Ball.MAX))
    method: Any = (
        functools.partial(smooth_loss.solve, solve) if isinstance(risk, SmoothRisk) else solve
    )
    return method(problem, *_stopping(one, refused))[0].model.intercept


def _loss_of(intercept: jax.Array, risk: Risk) -> jax.Array:
    return risk.value(risk.unpenalised(intercept))


class _PiecewiseLinear(Loss):
    stated: Pieces

    def __call__(self, y: Any, z: Any) -> jax.Array:
        sign, gain, lower, upper = self.stated
        excess = gain - sign * z
        return jnp.sum(jnp.where(excess > 0, upper, lower) * excess, axis=0)

    def pieces(self, y: jax.Array) -> Pieces:
        return self.stated


def _with_kinks_apart(risk: Risk, intercept: jax.Array) -> Risk:
    """A risk with the same slopes at 0 as this has at `intercept`, and no other kink within 1."""
    sign, gain, lower, upper = risk.pieces
    excess = lax.stop_gradient(gain - sign * risk.unpenalised(intercept))
    size = jnp.max(jnp.abs(gain), axis=(0, 1), where=risk.weight > 0, initial=0)
    # Covariates are solved for less exactly than a constant, and can magnify a move in f.
    eps = jnp.finfo(size.dtype).eps
    rounding, distance = (4 * eps, 1) if risk.basis is None else (eps**0.55, 30)
    gain = distance * jnp.sign(excess) * (jnp.abs(excess) > rounding * size)
    bounds = (jnp.asarray(bound, gain.dtype) for bound in (lower, upper))
    return dataclasses.replace(risk, loss=_PiecewiseLinear(Pieces(sign, gain, *bounds)))


def _gentlest_slope(problem: SparseProblem, refused: jax.Array) -> jax.Array:
    """Of the slopes a at the best constant, the one whose X'a has the least dual norm, g.

    The squared fit has that slope, and Omega = g / (2 gamma), as long as no prediction reaches
    another kink. So any bound on g gives a safe gamma. A loose one costs accuracy, and therefore
    a first solve only serves to tighten it.
    """
    weight, lengths = problem.risk.weight, root(problem.column_squares)[:, None]
    reach = jnp.max(problem.squares(lengths))  # No row is longer than all of them together.
    tol, max_iter = _stopping(reach, refused)

    def improve(products: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        gamma = lax.stop_gradient(2 * root(reach * jnp.max(problem.squares(products))))
        gamma = jnp.where(gamma > 0, gamma, 1)
        squared = dataclasses.replace(problem, gamma=gamma, squared=True)
        answer = differentiable(
            squared, interior.attempt(lax.stop_gradient(squared), tol, max_iter)
        )
        slope = 2 * gamma * answer.solution.bound.coef
        return problem.admissible(problem.columns.correlate(slope)), slope

    steepest = lengths * root(jnp.sum(weight**2)) * jnp.ones_like(problem.risk.y[0])
    return lax.scan(improve, steepest, length=2)[1][-1]
