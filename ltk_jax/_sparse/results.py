"""The result of a sparse fit, and prediction from it."""

import dataclasses
from typing import Any

import jax
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, _as_real, as_shifted, cast, not_finite, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.bound import refusal_of, shortfall_of, verdict
from ltk_jax._duality.result import Result, require_one_fit
from ltk_jax._duality.units import Units
from ltk_jax._sparse.arguments import SparseArguments
from ltk_jax._sparse.matrices import DenseMatrix, Matrix, SparseMatrix, as_sparse, is_sparse
from ltk_jax._sparse.problem import Answer, SparseProblem


@pytree
class SparseResult(Result):
    """The `Result` of `fit_sparse`: `coef` is beta, (d,) or (d, k).

    Attributes:
        weights: lambda, (d,), or one for each group under `Groups(norm=2)` and
            `OverlappingGroups`. Under the plain penalty beta_j = lambda_j x_j'c at the optimum,
            with c the `dual_coef`.
    """

    weights: jax.Array
    # With an intercept: a point among the rows, and the prediction there. Far from 0, X beta and
    # the intercept would cancel.
    _centred: tuple[jax.Array, jax.Array] | None = dataclasses.field(default=None, repr=False)

    def predict(self, X: Any, *, covariates: Any = None) -> jax.Array:
        """X beta + b, (m_test,) or (m_test, k), for X of shape (m_test, d), dense or sparse.

        After a fit with covariates it takes the new rows' own, (m_test, q), and adds Z a.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_sparse([[1, 0], [0, 1]], [3, 0.5], gamma=2.0)
        >>> result.predict([[2, 7]]).round(4).tolist()
        [4.0]
        """
        require_one_fit(self)
        d, dtype = len(self.coef), self.coef.dtype
        X = as_sparse(X, dtype) if is_sparse(X) else _as_real(X, "X")
        if len(X.shape) != 2 or X.shape[1] != d:
            raise ValueError(
                f"X must have shape (m_test, {d}), with the columns that the model was fitted on, "
                f"not {X.shape}. For one row, pass X[None]."
            )
        origin, level = self._centred or (None, self._level)
        if not isinstance(X, SparseMatrix):
            X = X if origin is None else as_shifted(X, "X", dtype, origin)[0]
            X, origin = DenseMatrix(cast(X, "X", dtype)), None
        predictions, broken = _predict(X, origin, self.coef, level)
        raise_first(Faults({"X contains NaN or infinity. Fill the missing values.": broken}))
        return self._with_covariates(predictions, covariates)


@compiled()
def _predict(
    X: Matrix, origin: jax.Array | None, coef: jax.Array, level: jax.Array
) -> tuple[jax.Array, jax.Array]:
    X = X if origin is None else X.less(origin)
    predictions = X.apply(coef.reshape(len(coef), -1)).reshape(-1, *coef.shape[1:]) + level
    return predictions, not_finite(predictions) & ~not_finite(coef)


def report(
    given: SparseArguments,
    stated: tuple[SparseProblem, Units, Faults, Faults],
    best: Answer,
    stopping: tuple[jax.Array, jax.Array],
    faults: Faults,
) -> tuple[SparseResult, Faults]:
    """`best` in the caller's units. `stopping` is (tol, max_iter)."""
    (problem, units, bad, empty), outputs = stated, given.outputs
    coef, centred = problem.columns.joined(best.coef) * units.norm, None
    separated = problem.risk.is_separated(lax.stop_gradient(best.intercept))
    fields = units.fields(outputs, best.intercept, best.dual_coef, best.objective, best.lower_bound)
    if problem.risk.fit_intercept and (centre := given.statistics().centre) is not None:
        # The barrier keeps XLA from cancelling the rounding of this sum.
        origin = lax.optimization_barrier(given.origin + centre)
        near, far = ((x @ coef).reshape(outputs) for x in (origin - given.origin - centre, origin))
        centred = origin, fields.get("_covariate_centre", (None, fields["intercept"]))[1] + near
        fields["intercept"] = fields["intercept"] + near - far
    statuses = shortfall_of(best.n_iter, stopping[1]), refusal_of(bad | faults, empty)
    result = SparseResult(
        **fields,
        **verdict(best.gap, stopping[0], *statuses, separated=separated),
        coef=coef.reshape(-1, *outputs),
        n_iter=best.n_iter,
        weights=best.weights * units.weights,
        _centred=centred,
    )
    return result, bad | faults | empty
