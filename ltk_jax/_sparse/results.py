"""The result of a sparse fit, and prediction from it."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.result import Result, Status, blank_if_refused, verdict
from ltk_jax._sparse.problem import Certified


@pytree
class SparseResult(Result):
    """The `Result` of `fit_sparse`: `coef` is beta, (d,) or (d, k).

    Attributes:
        weights: lambda, (d,), or one for each group under `Groups(norm=2)`. At the optimum
            beta_j = lambda_j x_j'c, with c the `dual_coef`.
    """

    weights: jax.Array

    def predict(self, X: Any) -> jax.Array:
        """X beta + b, (m_test,) or (m_test, k), for X of shape (m_test, d).

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_sparse([[1, 0], [0, 1]], [3, 0.5], gamma=2.0)
        >>> result.predict([[2, 7]]).round(4).tolist()
        [4.0]
        """
        if self.objective.ndim:
            raise ValueError("This result is a batch of fits. Call predict inside jax.vmap.")
        X, d = cast(X, "X", self.coef.dtype), len(self.coef)
        if X.ndim != 2 or X.shape[1] != d:
            raise ValueError(
                f"X must have shape (m_test, {d}), with the columns that the model was fitted on, "
                f"not {X.shape}. For one row, pass X[None]."
            )
        predictions, broken = _predict(X, self.coef, self.intercept)
        raise_first(Faults({"X contains NaN or infinity. Fill the missing values.": broken}))
        return predictions


@compiled()
def _predict(X: jax.Array, coef: jax.Array, intercept: jax.Array) -> tuple[jax.Array, jax.Array]:
    predictions = X @ coef + intercept
    return predictions, not_finite(predictions) & ~not_finite(coef)


def report(
    found: Certified,
    gap: jax.Array,
    n_iter: jax.Array,
    stopping: tuple[jax.Array, jax.Array],
    refusal: jax.Array,
    outputs: tuple[int, ...],
) -> SparseResult:
    """Name a solver's answer. `stopping` is (tol, max_iter), and `outputs` is () or (k,)."""
    tol, max_iter = stopping
    shortfall = jnp.where(n_iter >= max_iter, Status.MAX_ITER, Status.STALLED)
    result = SparseResult(
        coef=found.coef.reshape(-1, *outputs),
        intercept=found.intercept.reshape(outputs),
        weights=found.weights,
        dual_coef=found.dual_coef.reshape(-1, *outputs),
        objective=found.objective,
        lower_bound=found.lower_bound,
        n_iter=n_iter,
        **verdict(gap, tol, shortfall, refusal),
    )
    return blank_if_refused(result)


def refusal_of(faults: Faults, empty: jax.Array) -> jax.Array:
    """The status that overrules the gap, or CONVERGED if there is none."""
    return jnp.select(
        [empty, any_fault(faults)], [Status.INFEASIBLE, Status.BAD_INPUT], Status.CONVERGED
    )
