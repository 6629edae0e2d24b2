"""The results of `search_kernel` and `fit_continuous`, and prediction from the latter."""

import dataclasses
from typing import Any

import jax

from ltk_jax._base.arrays import map_rows, nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, as_shifted, not_finite, raise_first
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._continuous.mixture import apply_mixture
from ltk_jax._duality.result import Result, require_one_fit
from ltk_jax.kernels._custom import CHUNK_ENTRIES
from ltk_jax.kernels._families import KernelFamily
from ltk_jax.kernels._rows import as_matching_rows, row_faults


@pytree
class SearchResult:
    """What `search_kernel` found.

    Attributes:
        params: The best omega, (P,).
        value: c'G(omega) c there.
        upper_bound: A proven bound on c'G c over the whole family, or infinity if there is none.
    """

    params: jax.Array
    value: jax.Array
    upper_bound: jax.Array


@pytree
class ContinuousResult(Result):
    """The `Result` of `fit_continuous`: f = sum_j lambda_j G(omega_j) c, with c shaped like y.

    Attributes:
        params: The omegas, (max_kernels, P), heaviest first. Unused rows repeat the first.
        weights: lambda, (max_kernels,), which sums to 1 and is exactly zero where unused.
        objective_history, gap_history: Their values at the start and after each round,
            (max_iter + 1,). Entries past `n_iter` repeat the last. Only the last gap is certified.
        family, X: The family and the training rows, which `predict` needs. Fill values in rows of
            no weight have been replaced.
        columns: The column names of X, if it had any.
    """

    params: jax.Array
    weights: jax.Array
    objective_history: jax.Array
    gap_history: jax.Array
    family: KernelFamily
    X: jax.Array
    columns: tuple[str, ...] | None = static()
    # X less an origin, and that origin, where float32 would lose the rows' distances otherwise.
    _shifted: tuple[jax.Array, jax.Array] | None = dataclasses.field(default=None, repr=False)
    _follows_gamma = False

    @property
    def _rows(self) -> jax.Array:
        return self.X if self._shifted is None else self._shifted[0]

    def predict(self, X: Any, *, covariates: Any = None) -> jax.Array:
        """f + b, (m_test,) or (m_test, k), at the rows X (m_test, d); see `fit_continuous`.

        After a fit with covariates it takes the new rows' own, (m_test, q), and adds Z a.
        """
        require_one_fit(self)
        rows = as_matching_rows(X, "X", self.X, self.columns, "the training X")
        if self._shifted is not None:
            rows = as_shifted(X, "X", rows.dtype, self._shifted[1])[0]
        values, faults = _predict(self, rows)
        raise_first(faults)
        return self._with_covariates(values, covariates)


@compiled()
def _predict(fit: ContinuousResult, rows: jax.Array) -> tuple[jax.Array, Faults]:
    family, X, params, weights, coef = fit.family, fit._rows, fit.params, fit.weights, fit.coef

    def predict(chunk: jax.Array) -> jax.Array:
        return apply_mixture(family._grams(chunk, X), params, weights, coef.reshape(len(X), -1))

    values = map_rows(predict, rows, max(1, CHUNK_ENTRIES // len(X)), 0)
    values = values.reshape(len(rows), *coef.shape[1:])
    faults = row_faults(rows, "X")
    message = "The family's kernel is NaN or infinite between a row of X and a training row."
    faults[message] = not_finite(values) & ~not_finite(coef)
    return nan_if(any_fault(faults), values + fit._level, (fit, rows)), faults
