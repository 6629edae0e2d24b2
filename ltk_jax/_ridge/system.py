"""Kernel ridge regression, read also as a Gaussian process.

The model is y = f + B a + noise, where f has the covariance s^2 K / gamma, the noise s^2 / w, and
a is flat. With S = diag(sqrt(w / gamma)) and A = I + S K S, everything follows from

    P = A^-1 - A^-1 S B (B' S A^-1 S B)^-1 B' S A^-1.

The coefficients are c = S P S y, the residuals are S^-1 P S y, and 1 - P_ii is row i's leverage.
None of these cancels at a small gamma. Targets have a column for each output, (m, k).
"""

from typing import Any, Self

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.pytrees import pytree
from ltk_jax._ridge.blocks import BlockForm, BlockMatrix
from ltk_jax._ridge.forms import Cholesky, Form, Woodbury, shifted

# The first order fails where the free parts would take nearly all that a row has left.
_LEAST_SHARE = 0.1


def _semidefinite(matrix: jax.Array, share: Any) -> Cholesky:
    """The factor of a matrix that may lack directions, with `share` of its diagonal added."""
    diagonal = jnp.diagonal(matrix)
    return Cholesky.of(matrix + jnp.diag(jnp.where(diagonal > 0, share * diagonal, 1)))


@pytree
class Ridge:
    """A factored system. A row whose weight is zero is absent.

    Attributes:
        weight, scale: w and the diagonal of S, (m, 1).
        basis, images: S B and A^-1 S B, (m, q). B may have no columns, or collinear ones.
        inner: The factor of their product.
    """

    form: Form
    gamma: jax.Array
    weight: jax.Array
    scale: jax.Array
    basis: jax.Array
    images: jax.Array
    inner: Cholesky

    @classmethod
    def of(cls, kernel: Any, weight: Any, gamma: Any, basis: Any, jitter: Any = 0) -> Self:
        """`kernel` is K (m, m), a `BlockMatrix`, or the features F (r, m) of K = F'F with r < m."""
        weight = weight.reshape(-1, 1)
        scale = root(weight / gamma)
        form: Form
        if isinstance(kernel, BlockMatrix):
            form = BlockForm.of(kernel, scale, jitter)
        elif len(kernel) < len(weight):
            form = Woodbury.of(kernel * scale.T, jitter)
        else:
            form = Cholesky.of(shifted(kernel, scale[:, 0], jitter))
        images = form.solve(basis := scale * basis)
        inner = _semidefinite(basis.T @ images, 100 * jnp.finfo(scale.dtype).eps)
        return cls(form, gamma, weight, scale, basis, images, inner)

    def project(self, vectors: jax.Array) -> jax.Array:
        """P times (m, k)."""
        return self.form.solve(vectors) - self.images @ self.inner.solve(self.images.T @ vectors)

    def coef(self, y: jax.Array) -> jax.Array:
        """c, (m, k)."""
        return self.scale * self.project(self.scale * y)

    def basis_coef(self, y: jax.Array) -> jax.Array:
        """a, (q, k)."""
        return self.inner.solve(self.images.T @ (self.scale * y))

    def residuals(self, y: jax.Array) -> jax.Array:
        """y - K c - B a, and 0 for a row that is absent."""
        return divide(self.project(self.scale * y), self.scale)

    def _degrees_of_freedom(self) -> jax.Array:
        used = jnp.sum(jnp.any(self.basis != 0, axis=0))
        return jnp.maximum(jnp.sum(self.weight > 0) - used, 0).astype(self.scale.dtype)

    def noise(self, y: jax.Array) -> jax.Array:
        """The s^2 that suits y best. Outputs share it."""
        squares = self.gamma * jnp.sum(y * self.coef(y))
        return divide(squares, y.shape[1] * self._degrees_of_freedom())

    def log_evidence(self, y: jax.Array) -> jax.Array:
        """The log density of y at that s."""
        count, weight = self._degrees_of_freedom(), jnp.where(self.weight > 0, self.weight, 1)
        log_det = self.form.log_det() - jnp.sum(jnp.log(weight)) + self.inner.log_det()
        log_det += (jnp.sum(self.weight > 0) - count) * jnp.log(self.gamma)
        variance = jnp.maximum(self.noise(y), jnp.finfo(y.dtype).tiny)
        return -y.shape[1] / 2 * (count * (1 + jnp.log(2 * jnp.pi * variance)) + log_det)

    def covariance(self, cross: jax.Array, prior: jax.Array, basis: jax.Array) -> jax.Array:
        """That of f + B a at new rows, over s^2; or with only a diagonal as `prior`, the variance.

        `cross` is their kernel with the training rows, (m', m), and `basis` their B, (m', q).
        """
        known = self.scale * cross.T
        unknown = basis.T - self.images.T @ known
        pairs = (known, self.form.solve(known)), (unknown, self.inner.solve(unknown))
        explained, added = (jnp.sum(a * b, 0) if prior.ndim == 1 else a.T @ b for a, b in pairs)
        return (prior - explained + added) / self.gamma

    def held_out(
        self, residuals: jax.Array, groups: Any = None, parts: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's residual in a fit that lacks it, or all of its group; and a variance there.

        The variance is that of f + B a at a fixed kernel, over s^2, (m,). For a group G the
        residuals are those of the whole fit times S^-1 (P_GG)^-1 S.

        If the kernel was learned from these rows, `parts` (n, m, k) are the parts of f whose
        weights were free. To first order a free weight lets the fit follow its part with no
        penalty, so they add to the leverages as B does. For the Lasso this gives the leverages of
        least squares on the columns in use.
        """
        eps, whitened = jnp.finfo(residuals.dtype).eps, self.scale * residuals
        shares = self.inner.solve(self.images.T).T
        followed, images = self._followed(parts)
        if groups is None:
            slack = self.form.inverse_diagonal() - jnp.sum(shares * self.images, axis=1)
            # A row that has a column of B to itself says nothing of errors.
            slack = jnp.where(slack > 1e3 * eps * self.form.inverse_diagonal(), slack, 1)
            left = jnp.maximum(slack - jnp.sum(followed * images, axis=1), _LEAST_SHARE * slack)
            found, spread = whitened / left[:, None], 1 / slack
        else:
            inverse, counted = self.form.inverse(), self.weight > 0
            floor = jnp.diag(jnp.where(counted[:, 0], 1e3 * eps * jnp.diagonal(inverse), 1))
            together = (groups == groups[:, None]) & counted & counted.T
            slack = jnp.where(together, inverse - shares @ self.images.T, 0) + floor
            left = slack - (1 - _LEAST_SHARE) * jnp.where(together, followed @ images.T, 0)
            found, spread = Cholesky.of(left).solve(whitened), Cholesky.of(slack).inverse_diagonal()
        return divide(found, self.scale), divide(spread - 1, self.weight[:, 0])

    def _followed(self, parts: Any) -> tuple[jax.Array, jax.Array]:
        """U and V, where U V' is what free `parts` take from P, in the mean over the outputs."""
        if parts is None:
            return self.scale[:, :0], self.scale[:, :0]
        n, m, k = parts.shape
        free = self.scale * parts.transpose(1, 2, 0).reshape(m, -1)
        free, images = free.reshape(-1, n), self.project(free).reshape(-1, n)
        inner = _semidefinite(free.T @ images, jnp.finfo(free.dtype).eps ** 0.5)
        return inner.solve(images.T).T.reshape(m, -1) / k, images.reshape(m, -1)
