"""A `Problem` solved, checked and differentiable: what the public fits then give names to."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._duality.result import Status, relative_gap
from ltk_jax._mkl.derivatives import differentiable
from ltk_jax._mkl.probe import Probe
from ltk_jax._mkl.problem import Model, Problem
from ltk_jax._mkl.solve import solve
from ltk_jax.operators._psd import is_indefinite
from ltk_jax.operators._stored import DenseGram


class Fit(NamedTuple):
    """A solution. `first` is the combination that the solve began with."""

    model: Model
    dual_coef: jax.Array
    norms: jax.Array
    objective: jax.Array
    lower_bound: jax.Array
    gap: jax.Array
    shortfall: jax.Array
    n_iter: jax.Array
    first: DenseGram | None

    def fields(self, outputs: tuple[int, ...]) -> dict[str, Any]:
        """The fields of a `Result` other than the verdict's, for outputs of shape () or (k,)."""
        return {
            "coef": self.model.coef.reshape(-1, *outputs),
            "dual_coef": self.dual_coef.reshape(-1, *outputs),
            "intercept": self.model.intercept.reshape(outputs),
            "objective": self.objective,
            "lower_bound": self.lower_bound,
            "n_iter": self.n_iter,
        }


def fit(problem: Problem, tol: jax.Array, max_iter: jax.Array, warm: Model | None) -> Fit:
    """Solve, and attach the derivatives. The bound moves with the objective; the gap stays put."""
    warm = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), warm)
    solution, first, last = solve(problem, tol, max_iter, warm)
    if last is not None:
        indefinite = is_indefinite(last.matrix)
        point = solution.probe.point
        slack = point.slack  # which the derivatives start from
        solution = dataclasses.replace(
            solution,
            probe=Probe(dataclasses.replace(point, slack=slack), solution.probe.vanishes),
            shortfall=jnp.where(indefinite, Status.NOT_PSD, solution.shortfall).astype(jnp.int32),
        )
    model, objective, scores = differentiable(problem, solution)
    null_loss = lax.stop_gradient(problem.risk.null_value())
    return Fit(
        model,
        solution.bound.coef + (model.coef - solution.model.coef),
        model.weights * root(scores / problem.gamma),
        objective,
        solution.lower_bound + (objective - solution.objective),
        relative_gap(solution.objective, solution.lower_bound, null_loss),
        solution.shortfall,
        solution.n_iter,
        first,
    )
