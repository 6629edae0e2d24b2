"""The talk's alternating minimisation, written to be read. `fit_sparse` is the one to use."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast_scalar
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.result import deliver
from ltk_jax._numerics import linalg
from ltk_jax._sparse.problem import Certified, SparseProblem, make_problem
from ltk_jax._sparse.results import SparseResult, refusal_of, report
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.losses import Square


def fit_sparse_alternating(
    X: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint = Orthant(),
    *,
    perturbation: Any = None,
    tol: Any = None,
    max_iter: int = 10_000,
) -> SparseResult:
    """Minimise ||y - X beta||^2 + gamma Omega(beta | Lambda), in beta and lambda by turns.

    The beta-step is a ridge regression with the penalties gamma / (2 lambda_j). The lambda-step
    is `optimal_weights` at sqrt(beta^2 + delta^2): without delta, a weight that reached zero
    could never return. So no coefficient is exactly zero, and convergence is slow. This is a
    reference for `fit_sparse`, and has no derivative rule.

    Args:
        X, y, gamma, constraint, tol: As in `fit_sparse`. The gap is the unperturbed problem's.
        perturbation: delta, as a share of the mean |beta_j|. By default a hundredth of `tol`.
        max_iter: The most pairs of steps to take.

    >>> import ltk_jax as ltk
    >>> result = ltk.fit_sparse_alternating([[1, 0], [0, 1]], [3, 0.5], gamma=2.0)
    >>> result.coef.round(2).tolist(), bool(result.converged)
    ([2.0, 0.0], True)
    """
    problem, outputs = make_problem(X, y, gamma, constraint, False, Square(), None, False)
    tol, limit = stopping_rule(tol, max_iter, problem.X.dtype)
    share = tol / 100 if perturbation is None else perturbation
    share = cast_scalar(share, "perturbation", problem.X.dtype)
    return deliver(*_alternate(problem, share, tol, limit, outputs=outputs))


def _beta_step(problem: SparseProblem, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best beta for these weights, and its c, from the smaller of two linear systems."""
    X, y, ridge, (m, d) = problem.X, problem.risk.y, problem.gamma / 2, problem.X.shape
    weights = problem.constraint._spread(weights, d)[:, None]
    if m <= d:
        c = linalg.solve(X @ (weights * X.T) + ridge * jnp.eye(m, dtype=X.dtype), y)
        return weights * (X.T @ c), c
    normal = weights * (X.T @ X) + ridge * jnp.eye(d, dtype=X.dtype)
    beta = linalg.solve(normal, weights * (X.T @ y))
    return beta, (y - X @ beta) / ridge


@compiled("outputs")
def _alternate(
    problem: SparseProblem,
    share: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    outputs: tuple[int, ...],
) -> tuple[SparseResult, Faults]:
    X, y, constraint = problem.X, problem.risk.y, problem.constraint
    column_squares = problem.column_squares()
    faults, empty = problem.faults(column_squares)
    faults.update(stopping_faults(tol, max_iter))
    faults["perturbation must be finite, and zero or more."] = ~((share >= 0) & (share < jnp.inf))

    def certified(beta: jax.Array, c: jax.Array) -> Certified:
        bound = problem.bound(problem.gamma * c, column_squares)
        return problem.certify(beta, jnp.zeros_like(y[0]), X @ beta, bound)

    def alternate(state: tuple[Certified, jax.Array]) -> tuple[Certified, jax.Array]:
        found, count = state
        squares = problem.squares(found.coef)
        delta = share * jnp.mean(jnp.sqrt(squares))
        weights = constraint._step(squares + delta**2, None).weights
        return certified(*_beta_step(problem, weights)), count + 1

    def goes_on(state: tuple[Certified, jax.Array]) -> jax.Array:
        found, count = state
        return (problem.gap(found) > tol) & (count < max_iter) & ~any_fault(faults)

    # Equal weights in the units of beta, moved into the set.
    size = jnp.sum(y**2) / jnp.where(jnp.any(X != 0), jnp.sum(column_squares), 1)
    start = constraint._step(jnp.full(constraint._n_weights(X.shape[1]), size), None).weights
    first = certified(*_beta_step(problem, start))
    found, n_iter = lax.while_loop(goes_on, alternate, (first, jnp.int32(0)))
    refusal = refusal_of(faults, empty)
    return report(found, problem.gap(found), n_iter, (tol, max_iter), refusal, outputs), faults
