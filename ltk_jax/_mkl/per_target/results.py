"""The result of `fit_mkl_per_target`, and prediction from it."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, not_finite, raise_first
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.result import Result
from ltk_jax._mkl.results import NOT_FINITE, as_test_kernels


@pytree
class PerTargetResult(Result):
    """The `Result` of `fit_mkl_per_target`: target t has f = sum_j weights[t, j] K_j coef[:, t].

    `objective`, `lower_bound`, `gap`, `status`, `converged` and `certified` are (k,). They speak of
    each target's fit at its own weights and gamma. `n_iter` counts the candidates.

    Attributes:
        weights: lambda, (k, n). Each row sums to 1.
        gamma: Each target's penalty, (k,).
        shares: The variance of each kernel's part of f over the training rows, as a share of their
            sum, (k, n). A target that is fitted by a constant has its weights.
    """

    weights: jax.Array
    gamma: jax.Array
    shares: jax.Array

    def predict(self, test_grams: Any, *, covariates: Any = None) -> jax.Array:
        """f + b, (m_test, k), from the test-by-training kernels (n, m_test, m).

        After a fit with covariates it takes the new rows' own, (m_test, q), and adds Z a.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_mkl_per_target([[[1, 0], [0, 3]]], [[2], [4]], gammas=1.0)
        >>> result.predict([[[0.5, 1.0]]]).round(4).tolist()
        [[1.5]]
        """
        values = jnp.sum(self.predict_per_kernel(test_grams), axis=0) + self._level
        return self._with_covariates(values, covariates)

    def predict_per_kernel(self, test_grams: Any) -> jax.Array:
        """Each kernel's part of f, (n, m_test, k). With Z a + b they sum to `predict`.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_mkl_per_target([[[1, 0], [0, 3]]], [[2], [4]], gammas=1.0)
        >>> result.predict_per_kernel([[[0.5, 1.0]]]).round(4).tolist()
        [[[1.5]]]
        """
        grams = as_test_kernels(self, test_grams, "test_grams", self.weights.shape[-1:])
        parts, broken = _parts(grams, self.weights, self.coef)
        raise_first(Faults({f"test_grams {NOT_FINITE}": broken}))
        return parts


@compiled()
def _parts(grams: jax.Array, weights: jax.Array, coef: jax.Array) -> tuple[jax.Array, jax.Array]:
    return weights.T[:, None] * (grams @ coef), not_finite(grams)
