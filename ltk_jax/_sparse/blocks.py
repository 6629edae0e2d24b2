"""A few columns of a sparse X, for the methods that need them dense. The set is the orthant."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._sparse.matrices import DenseMatrix
from ltk_jax._sparse.problem import Attempt, SparseProblem


def best_columns(rank: jax.Array, count: int) -> jax.Array:
    """Those of the highest rank, in ascending order."""
    return jnp.sort(lax.top_k(rank.astype(jnp.float32), count)[1])


def narrowed(problem: SparseProblem, chosen: jax.Array) -> SparseProblem:
    columns = problem.columns.take(chosen)
    columns = dataclasses.replace(columns, X=DenseMatrix(columns.X.dense()))
    return dataclasses.replace(
        problem, columns=columns, column_squares=problem.column_squares[chosen]
    )


def _by_column(change: Callable[[jax.Array], jax.Array], found: Attempt) -> Attempt:
    solution = found.solution
    model, active = solution.model, solution.active
    solution = solution._replace(
        model=model._replace(weights=change(model.weights)),
        active=active._replace(x=change(active.x), free=change(active.free)),
        scores=change(solution.scores),
    )
    return found._replace(coef=change(found.coef), solution=solution)


def restricted(found: Attempt, chosen: jax.Array) -> Attempt:
    return _by_column(lambda x: x[chosen], found)


def widened(found: Attempt, chosen: jax.Array, d: int) -> Attempt:
    """With zeros for the other columns."""
    return _by_column(lambda x: jnp.zeros((d, *x.shape[1:]), x.dtype).at[chosen].set(x), found)
