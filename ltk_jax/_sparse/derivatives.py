"""The derivatives of a sparse fit, which are those of the same problem on kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._duality.smooth import SmoothRisk
from ltk_jax._mkl import derivatives, smooth_derivatives
from ltk_jax._numerics.implicit import known_value
from ltk_jax._sparse import blocks
from ltk_jax._sparse.problem import Attempt, SparseProblem, require_dense


def differentiable(problem: SparseProblem, best: Attempt) -> Attempt:
    """With its numbers as functions of the problem."""
    best = lax.stop_gradient(best)
    if problem.block_size < problem.n_columns or not problem.can_be_dense:
        return known_value(_on_a_block, best, (problem, best))
    if problem.positive:
        problem = problem.masked(lax.stop_gradient(problem.columns.totals(best.coef)) > 0)
    rule: Any = smooth_derivatives if isinstance(problem.risk, SmoothRisk) else derivatives
    solution = rule.differentiable(problem.over_kernels(), best.solution)
    coef = known_value(lambda x: x[0].coefficients(x[1]), best.coef, (problem, solution.model))
    return best._replace(coef=coef, solution=solution)


def _on_a_block(both: tuple[SparseProblem, Attempt]) -> Attempt:
    """Columns that are not in use have no part in a derivative. Too many in use make it NaN."""
    (problem, best), weights = both, both[1].solution.model.weights
    if problem.block_size == problem.n_columns:
        require_dense(problem.shape, "A derivative")
    chosen = blocks.best_columns(weights > 0, problem.block_size)
    found = differentiable(blocks.narrowed(problem, chosen), blocks.restricted(best, chosen))
    spoiled = jnp.where(jnp.sum(weights > 0) > len(chosen), jnp.nan, 1)

    def checked(x: Any) -> Any:
        return x * spoiled.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(checked, blocks.widened(found, chosen, problem.n_columns))
