"""The results of the fits on Gram matrices, and prediction from them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import Faults, cast, is_traced, not_finite, raise_first, warn
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.result import Result
from ltk_jax.operators._protocol import KernelOperator


@pytree
class KernelResult(Result):
    """The `Result` of `fit_kernel`: f = K c, with `coef` c shaped like y.

    Attributes:
        norm: ||f||, taken across outputs.
    """

    norm: jax.Array

    def predict(self, test_gram: Any) -> jax.Array:
        """f + b, (m_test,) or (m_test, k), from the test-by-training kernel (m_test, m).

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_kernel([[1, 0], [0, 3]], [2, 4], gamma=1.0)
        >>> result.predict([[0.5, 1.0]]).round(6).tolist()
        [1.5]
        """
        gram = _test_kernels(self, test_gram, "test_gram", ())
        one = np.ones(1, gram.dtype)
        return _parts(gram[None], one, self.coef, self.norm[None], "test_gram")[0] + self.intercept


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

    def predict(self, test_grams: Any) -> jax.Array:
        """f + b, (m_test,) or (m_test, k), from the test-by-training kernels (n, m_test, m).

        They may also be `ltk_jax.operators.tiled(bank, X_test)`, which stores no stack.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_mkl([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], [3, 3], gamma=1.0)
        >>> result.predict([[[1, 0]], [[0, 2]]]).round(4).tolist()
        [3.0]
        """
        return jnp.sum(self.predict_per_kernel(test_grams), axis=0) + self.intercept

    def predict_per_kernel(self, test_grams: Any) -> jax.Array:
        """Each f_j, (n, m_test) or (n, m_test, k). With the intercept they sum to `predict`.

        >>> import ltk_jax as ltk
        >>> result = ltk.fit_mkl([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], [3, 3], gamma=1.0)
        >>> result.predict_per_kernel([[[1, 0]], [[0, 2]]]).round(4).tolist()
        [[1.0], [2.0]]
        """
        _check_single(self)
        if not isinstance(test_grams, KernelOperator):
            grams = _test_kernels(self, test_grams, "test_grams", self.norms.shape)
            return _parts(grams, self._kernel_weights, self.coef, self.norms, "test_grams")
        self._check_fitted_on(test_grams, "test_grams")
        return _operator_parts(test_grams, self._kernel_weights, self.coef)

    @property
    def _kernel_weights(self) -> jax.Array:
        return self.weights if self._groups is None else self.weights[self._groups.values[0]]

    def _check_fitted_on(self, kernels: KernelOperator, name: str) -> None:
        if kernels.shape != (shape := (len(self.norms), len(self.coef))):
            raise ValueError(
                f"The fit had {shape[0]} kernels on {shape[1]} training rows, but {name} has "
                f"{kernels.shape[0]} on {kernels.shape[1]}. Use the kernels that it was fitted on."
            )


@compiled()
def _operator_parts(kernels: KernelOperator, weights: jax.Array, coef: jax.Array) -> jax.Array:
    images = kernels.apply(coef.reshape(len(coef), -1).astype(kernels.dtype), weights != 0)
    return (weights[:, None, None] * images).reshape(len(weights), -1, *coef.shape[1:])


def _check_single(result: Result) -> None:
    if result.objective.ndim:
        raise ValueError("This result is a batch of fits. Call predict inside jax.vmap.")


def _test_kernels(result: Result, grams: Any, name: str, leading: tuple[int, ...]) -> Any:
    _check_single(result)
    grams, m = cast(grams, name, result.coef.dtype), len(result.coef)
    if grams.ndim != len(leading) + 2 or grams.shape[:-2] != leading or grams.shape[-1] != m:
        wanted = ", ".join(map(str, (*leading, "m_test", m)))
        raise ValueError(
            f"{name} must have shape ({wanted}), not {grams.shape}. Each kernel is evaluated "
            "between the test rows and the training rows, in that order: not test by test."
        )
    return grams


def _parts(grams: Any, weights: Any, coef: jax.Array, norms: jax.Array, name: str) -> jax.Array:
    parts, broken, foreign = _checked_parts(grams, weights, coef, norms)
    message = f"{name} contains NaN or infinity. Look for missing values in the test features."
    raise_first(Faults({message: broken}))
    if not is_traced(foreign) and foreign:
        warn(
            f"{name} is symmetric but is not what the model was fitted on, so it looks test by "
            "test. Evaluate each kernel between the test rows and the training rows."
        )
    return parts


@compiled()
def _checked_parts(
    grams: jax.Array, weights: jax.Array, coef: jax.Array, norms: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each f_j; whether `grams` spoils them; and whether it seems to be test by test.

    With as many test rows as training rows, the shape cannot tell. But a test-by-training kernel
    is symmetric only if the rows are the same, and then it reproduces the norms.
    """
    n, m_test, m = grams.shape
    parts = jnp.einsum("j,jt...->jt...", weights, grams @ coef)
    foreign = jnp.asarray(False)
    if m_test == m > 1:
        squared_norms = weights * (parts.reshape(n, -1) @ coef.ravel())
        heaviest = grams[jnp.argmax(norms)]
        foreign = jnp.allclose(heaviest, heaviest.T, atol=0) & (
            jnp.sum(jnp.abs(squared_norms - norms**2)) > 0.01 * jnp.sum(norms**2)
        )
    return parts, not_finite(parts) & ~not_finite(coef), foreign
