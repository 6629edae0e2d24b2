"""What the dual says with no fit: a bound on the optimum, and the gamma from which beta is 0."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics.implicit import dense_inverse_hessian, stationary_point
from ltk_jax._sparse import interior
from ltk_jax._sparse.problem import SparseProblem, best_constant, correlate, make_problem
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.constraints._base import require_cone
from ltk_jax.losses import EpsilonInsensitive, Loss, Square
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
    problem, outputs = make_problem(
        X, y, gamma, constraint, squared, loss, sample_weight, fit_intercept
    )
    c, shape = cast(c, "c", problem.X.dtype), (len(problem.X), *outputs)
    if c.shape != shape:
        raise ValueError(f"c must have the shape of y, {shape}, but has {c.shape}.")
    bound, faults = _checked_bound(problem, c.reshape(len(c), -1))
    raise_first(faults)
    return bound


@compiled()
def _checked_bound(problem: SparseProblem, c: jax.Array) -> tuple[jax.Array, Faults]:
    column_squares = problem.column_squares()
    faults, _ = problem.faults(column_squares)
    faults["c contains NaN or infinity. Any finite c gives a bound."] = not_finite(c)
    bound = problem.bound(problem.dual_scale * c, column_squares).value
    return jnp.where(any_fault(faults), jnp.nan, bound), faults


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
    problem, _ = make_problem(X, y, 1, constraint, False, loss, sample_weight, fit_intercept)
    gamma, faults = _max_gamma(problem)
    raise_first(faults)
    return gamma


@compiled()
def _max_gamma(problem: SparseProblem) -> tuple[jax.Array, Faults]:
    risk, constraint = problem.risk, problem.constraint
    faults, _ = problem.faults(problem.column_squares())
    require_cone(constraint, problem.n_columns, "max_gamma")
    constant = best_constant(lax.stop_gradient(risk))
    if risk.has_kinks:
        risk = _with_kinks_apart(risk, constant)
        slope = _gentlest_slope(dataclasses.replace(problem, risk=risk), any_fault(faults))
    else:
        if risk.fit_intercept:
            constant = stationary_point(_loss_of, dense_inverse_hessian(_loss_of), constant, risk)
        slope = jax.grad(risk.value)(jnp.broadcast_to(constant, risk.y.shape))
    gamma = dual_norm(correlate(problem.X, slope), constraint)
    faults["Precision ran out: use float64, or rescale X and y."] = jnp.isnan(gamma)
    return jnp.where(any_fault(faults), jnp.nan, gamma), faults


def _loss_of(constant: jax.Array, risk: Risk) -> jax.Array:
    return risk.value(constant)


def _with_kinks_apart(risk: Risk, constant: jax.Array) -> Risk:
    """A risk with the same slopes at its best constant, and whose kinks lie at whole numbers."""
    if not isinstance(risk.loss, EpsilonInsensitive):
        return risk
    residuals, epsilon = lax.stop_gradient((risk.y - constant, risk.loss.epsilon))
    excess, tube = jnp.abs(residuals) - epsilon, jnp.sign(epsilon)
    size = jnp.max(jnp.abs(risk.y), axis=0, where=risk.weight > 0, initial=0)
    off_kink = jnp.abs(excess) > 4 * jnp.finfo(size.dtype).eps * size
    y = jnp.sign(residuals) * (tube + off_kink * jnp.sign(excess))
    return dataclasses.replace(risk, y=y, loss=EpsilonInsensitive(tube))


def _gentlest_slope(problem: SparseProblem, refused: jax.Array) -> jax.Array:
    """Of the slopes a at the best constant, the one whose X'a has the least dual norm, g.

    The squared fit has that slope, and Omega = g / (2 gamma), as long as no prediction reaches
    another kink. So any bound on g gives a safe gamma. A loose one costs accuracy, and therefore
    a first solve only serves to tighten it.
    """
    X, risk = problem.X, problem.risk
    X -= risk.fit_intercept * jnp.mean(X, axis=0)
    reach = jnp.max(jax.vmap(problem.squares)(X[:, :, None]))
    tol, max_iter = jnp.finfo(X.dtype).eps ** 0.8 * jnp.ones_like(reach), jnp.where(refused, 0, 100)

    def improve(products: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        gamma = lax.stop_gradient(2 * root(reach * jnp.max(problem.squares(products))))
        gamma = jnp.where(gamma > 0, gamma, 1)
        squared = SparseProblem(X, risk, gamma, problem.constraint, True)
        answer = interior.attempt(interior.Task(lax.stop_gradient(squared), tol, max_iter))[:2]
        slope = 2 * gamma * interior.with_derivatives(squared, *answer).dual_coef
        return correlate(X, slope), slope

    steepest = correlate(jnp.abs(X), jnp.broadcast_to(risk.weight, risk.y.shape))
    return lax.scan(improve, steepest, length=2)[1][-1]
