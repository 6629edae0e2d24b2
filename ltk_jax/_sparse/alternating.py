"""The talk's alternating minimisation, written to be read. `fit_sparse` is the one to use."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast_scalar
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.result import blank_if_refused, deliver
from ltk_jax._mkl.problem import Model
from ltk_jax._numerics import linalg
from ltk_jax._sparse.arguments import SparseArguments, sparse_arguments
from ltk_jax._sparse.problem import Attempt, SparseProblem, require_dense
from ltk_jax._sparse.results import SparseResult, report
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
    given = sparse_arguments(X, y, gamma, constraint, False, Square(), None, False)
    if not given.can_be_dense:
        require_dense(given.shape, "fit_sparse_alternating")
    tol, limit = stopping_rule(tol, max_iter, given.dtype)
    share = tol / 100 if perturbation is None else perturbation
    return deliver(*_alternate(given, cast_scalar(share, "perturbation", tol.dtype), tol, limit))


def _beta_step(problem: SparseProblem, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The best beta for these weights, and its c, from the smaller of two linear systems."""
    X, y, ridge = problem.columns.dense(), problem.risk.y, problem.gamma / 2
    m, d = X.shape
    weights = problem.constraint._spread(weights, d)[:, None]
    if m <= d:
        c = linalg.solve(X @ (weights * X.T) + ridge * jnp.eye(m, dtype=X.dtype), y)
        return weights * (X.T @ c), c
    normal = weights * (X.T @ X) + ridge * jnp.eye(d, dtype=X.dtype)
    beta = linalg.solve(normal, weights * (X.T @ y))
    return beta, (y - X @ beta) / ridge


@compiled()
def _alternate(
    given: SparseArguments, share: jax.Array, tol: jax.Array, max_iter: jax.Array
) -> tuple[SparseResult, Faults]:
    problem, _, bad, empty = stated = given.problem()
    y, constraint, faults = problem.risk.y, problem.constraint, stopping_faults(tol, max_iter)
    faults["perturbation must be finite, and zero or more."] = ~((share >= 0) & (share < jnp.inf))

    def alternate(squares: jax.Array, count: jax.Array) -> Attempt:
        beta, c = _beta_step(problem, constraint._step(squares, None, problem.unit).weights)
        z, bound = problem.columns.apply(beta), problem.bound(problem.gamma * c, beta)
        objective, weights = problem.objective(beta, z)
        model = Model(weights, bound.dual_coef, jnp.zeros_like(y[0]))
        solution = problem.solution(model, z, objective, bound)
        goes_on = (problem.gap(solution) > tol) & (count < max_iter)
        return Attempt(beta, solution, count, ~goes_on | any_fault(bad | faults | empty))

    def perturbed(last: Attempt) -> Attempt:
        squares = problem.squares(last.coef)
        return alternate(squares + (share * jnp.mean(jnp.sqrt(squares))) ** 2, last.n_iter + 1)

    # Equal weights in the units of beta, moved into the set.
    size = jnp.sum(y**2) / jnp.maximum(jnp.sum(problem.column_squares), 1)
    first = alternate(jnp.full(constraint._n_weights(problem.n_columns), size), jnp.int32(0))
    last = lax.while_loop(lambda attempt: ~attempt.settled, perturbed, first)
    answer = last.answer(problem.gap(last.solution))
    result, faults = report(given, stated, answer, (tol, max_iter), faults)
    return blank_if_refused(result, given), faults
