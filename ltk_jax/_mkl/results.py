"""The results of the fits on Gram matrices, and prediction from them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import Faults, cast, is_traced, not_finite, raise_first, warn
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.result import Result, require_one_fit
from ltk_jax.operators._protocol import KernelOperator

NOT_FINITE = "contains NaN or infinity. Look for missing values in the test features."


@pytree
class KernelResult(Result):
    """The `Result` of `fit_kernel`: f = K c, with `coef` c shaped like y.

    Attributes:
        norm: ||f||, taken across outputs.
    """

    norm: jax.Array

    def predict(self, test_gram: Any, *, covariates: Any = None) -> jax.Array:
        """f + b, (m_test,) or (m_test, k), from the test-by-training kernel (m_test, m).

        After a fit with covariates it takes the new rows' own, (m_test, q), and adds Z a.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_kernel([[1, 0], [0, 3]], [2, 4], gamma=1.0)
        >>> result.predict([[0.5, 1.0]]).round(6).tolist()
        [1.5]
        """
        gram = as_test_kernels(self, test_gram, "test_gram", ())
        values = _predict(gram, np.ones(1, gram.dtype), self.norm, self, "test_gram")[0]
        return self._with_covariates(values, covariates)


@pytree
class MKLResult(Result):
    """The `Result` of `fit_mkl` and `fit_structured_mkl`: f = sum_j f_j with f_j = lambda_j K_j c.

    `coef` is c, shaped like y.

    Attributes:
        weights: lambda, (n,), exactly zero for a kernel that is strictly inactive. Under
            `Groups(norm=2)` there is one for each group, in sorted label order.
        norms: Each ||f_j||, (n,), taken across outputs.
    """

    weights: jax.Array
    norms: jax.Array
    _groups: Frozen | None = static(default=None, repr=False)
    # For fixed weights on few features: their coefficients, with the digits that F c would lose.
    _linear_coef: jax.Array | None = dataclasses.field(default=None, repr=False)

    def predict(self, test_grams: Any, *, covariates: Any = None) -> jax.Array:
        """f + b, (m_test,) or (m_test, k), from the test-by-training kernels (n, m_test, m).

        They may also be `ltk_jax.operators.tiled(bank, X_test)`, which stores no stack. After a fit
        with covariates it takes the new rows' own, (m_test, q), and adds Z a.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_mkl([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], [3, 3], gamma=1.0)
        >>> result.predict([[[1, 0]], [[0, 2]]]).round(4).tolist()
        [3.0]
        """
        return self._with_covariates(self._predictions(test_grams)[0], covariates)

    def predict_per_kernel(self, test_grams: Any) -> jax.Array:
        """Each f_j, (n, m_test) or (n, m_test, k). With Z a + b they sum to `predict`.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_mkl([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], [3, 3], gamma=1.0)
        >>> result.predict_per_kernel([[[1, 0]], [[0, 2]]]).round(4).tolist()
        [[1.0], [2.0]]
        """
        return self._predictions(test_grams)[1]

    def _predictions(self, kernels: Any) -> tuple[jax.Array, jax.Array]:
        require_one_fit(self)
        if isinstance(kernels, KernelOperator):
            self._check_fitted_on(kernels, "test_grams")
        else:
            kernels = as_test_kernels(self, kernels, "test_grams", self.norms.shape)
        return _predict(kernels, self._kernel_weights, self.norms, self, "test_grams")

    @property
    def _kernel_weights(self) -> jax.Array:
        return self.weights if self._groups is None else self.weights[self._groups.values[0]]

    def _check_fitted_on(self, kernels: KernelOperator, name: str) -> None:
        if kernels.shape != (shape := (len(self.norms), len(self.coef))):
            raise ValueError(
                f"The fit had {shape[0]} kernels on {shape[1]} training rows, but {name} has "
                f"{kernels.shape[0]} on {kernels.shape[1]}. Use the kernels that it was fitted on."
            )


def as_test_kernels(result: Result, grams: Any, name: str, leading: tuple[int, ...]) -> Any:
    require_one_fit(result)
    grams, m = cast(grams, name, result.coef.dtype), len(result.coef)
    if grams.ndim != len(leading) + 2 or grams.shape[:-2] != leading or grams.shape[-1] != m:
        wanted = ", ".join(map(str, (*leading, "m_test", m)))
        raise ValueError(
            f"{name} must have shape ({wanted}), not {grams.shape}. Each kernel is evaluated "
            "between the test rows and the training rows, in that order: not test by test."
        )
    return grams


def _predict(
    kernels: Any, weights: Any, norms: jax.Array, result: Result, name: str
) -> tuple[jax.Array, jax.Array]:
    """f plus the result's `_level`, and each f_j."""
    *values, broken, foreign = _checked(kernels, weights, norms, result.coef, result._level)
    raise_first(Faults({f"{name} {NOT_FINITE}": broken}))
    if not is_traced(foreign) and foreign:
        warn(
            f"{name} is symmetric but is not what the model was fitted on, so it looks test by "
            "test. Evaluate each kernel between the test rows and the training rows."
        )
    return values[0], values[1]


@compiled()
def _checked(
    kernels: Any, weights: jax.Array, norms: jax.Array, coef: jax.Array, intercept: jax.Array
) -> tuple[jax.Array, ...]:
    """The predictions; whether the kernels spoil them; and whether they seem to be test by test.

    With as many test rows as training rows, the shape cannot tell. But a test-by-training kernel
    is symmetric only if the rows are the same, and then it reproduces the norms.
    """
    n, foreign = len(weights), jnp.asarray(False)
    if isinstance(kernels, KernelOperator):
        images = kernels.apply(coef.reshape(len(coef), -1).astype(kernels.dtype), weights != 0)
    else:
        kernels = kernels.reshape(n, *kernels.shape[-2:])
        images = kernels @ coef
    parts = jnp.einsum("j,jt...->jt...", weights, images.reshape(n, -1, *coef.shape[1:]))
    if not isinstance(kernels, KernelOperator) and kernels.shape[1] == len(coef) > 1:
        squared_norms = weights * (parts.reshape(n, -1) @ coef.ravel())
        heaviest = kernels[jnp.argmax(norms)]
        foreign = jnp.allclose(heaviest, heaviest.T, atol=0) & (
            jnp.sum(jnp.abs(squared_norms - norms**2)) > 0.01 * jnp.sum(norms**2)
        )
    return jnp.sum(parts, axis=0) + intercept, parts, not_finite(parts) & ~not_finite(coef), foreign
