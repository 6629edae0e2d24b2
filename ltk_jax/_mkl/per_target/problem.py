"""Kernel ridge regression on whitened rows, from which the intercept and covariates are taken."""

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, finite, root
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics import linalg


@pytree
class Mixtures:
    """The kernels (n, m, m) and each candidate's weights (C, n). `rows` is a risk with any y.

    With R the roots of the rows' weights and P the projection, c = R u where (P R K R P + gamma) u
    is P R y.
    """

    grams: jax.Array
    rows: Risk
    weights: jax.Array

    @property
    def roots(self) -> jax.Array:
        return root(self.rows.weight)

    def counted(self, gram: jax.Array) -> jax.Array:
        return jnp.where((self.rows.weight > 0) & (self.rows.weight > 0).T, gram, 0)

    def whiten(self, values: jax.Array) -> jax.Array:
        """P R values."""
        return self.roots * (values - self.rows.unpenalised(self.rows.regressed(values)))

    def project(self, white: jax.Array) -> jax.Array:
        return self.whiten(divide(white, self.roots))

    def whitened(self, gram: jax.Array) -> jax.Array:
        return self.whiten(self.whiten(self.counted(gram)).T)

    def spectrum(self, candidate: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The eigenvalues of a candidate's whitened kernel, and its projected eigenvectors."""
        gram = self.whitened(jnp.tensordot(self.weights[candidate], self.grams, 1))
        values, vectors = linalg.eigh(finite(gram))
        return values, self.project(vectors)

    def sizes(self) -> tuple[jax.Array, jax.Array]:
        """Each kernel's mean diagonal, and its variance beyond what is unpenalised, (n,) each."""
        weight = self.rows.weight[:, 0]

        def traces(gram: jax.Array) -> jax.Array:
            return jnp.stack(
                [jnp.diagonal(self.counted(gram)) @ weight, jnp.trace(self.whitened(gram))]
            )

        size, variance = divide(lax.map(traces, self.grams).T, jnp.sum(weight))
        return size, jnp.where(variance > 100 * jnp.finfo(size.dtype).eps * size, variance, 0)
