"""The Gram functions: one kernel between two sets of rows.

Each takes X (m, d) and Z (m', d), and gives (m, m') in the dtype of X. The result is exactly
symmetric when X is Z. Bad values raise `ValueError`, or under a trace give NaN, in
derivatives too.
"""

from typing import Any

import jax
import numpy as np

from ltk_jax._base.inputs import cast_scalar
from ltk_jax.kernels._kinds import Gaussian, Laplacian, Linear, Matern, Polynomial


def _one(value: Any, name: str) -> Any:
    """`value`, if it is one number."""
    cast_scalar(value, name, np.float32)
    return value


def linear(X: Any, Z: Any) -> jax.Array:
    """x'z for each row x of X (m, d) and z of Z (m', d), with shape (m, m').

    >>> linear([[1, 2]], [[3, 4], [0, 1]]).tolist()
    [[11.0, 2.0]]
    """
    return Linear()(X, Z)


def polynomial(X: Any, Z: Any, degree: int = 2, offset: Any = 1.0) -> jax.Array:
    """(x'z + offset)^degree for each row x of X (m, d) and z of Z (m', d), with shape (m, m').

    `degree` is a whole number of at least 1, static under `jit`; `offset` is at least 0.

    >>> polynomial([[1, 2]], [[3, 4], [0, 1]], degree=2).tolist()
    [[144.0, 9.0]]
    """
    return Polynomial(_one(degree, "degree"), offset)(X, Z)


def gaussian(X: Any, Z: Any, omega: Any) -> jax.Array:
    """exp(-omega ||x - z||^2) for each row x of X (m, d) and z of Z (m', d), with shape (m, m').

    `omega` is a rate, scikit-learn's `gamma`: for exp(-||x - z||^2 / (2 sigma^2)), pass
    1 / (2 sigma^2).

    >>> print(gaussian([[0, 0]], [[0, 0], [3, 4]], omega=0.04).round(3))
    [[1.    0.368]]
    """
    return Gaussian(_one(omega, "omega"))(X, Z)


def laplacian(X: Any, Z: Any, omega: Any) -> jax.Array:
    """exp(-omega ||x - z||_1) for each row x of X (m, d) and z of Z (m', d), with shape (m, m').

    The distance is the sum of absolute differences, as in scikit-learn. For the Euclidean
    distance, use `matern` with nu = 0.5.

    >>> print(laplacian([[0, 0]], [[0, 0], [3, 4]], omega=1 / 7).round(3))
    [[1.    0.368]]
    """
    return Laplacian(_one(omega, "omega"))(X, Z)


def matern(X: Any, Z: Any, omega: Any, nu: float = 1.5) -> jax.Array:
    """The Matern kernel for each row x of X (m, d) and z of Z (m', d), with shape (m, m').

    With t = sqrt(2 nu) omega ||x - z||, it is exp(-t) for nu = 0.5, (1 + t) exp(-t) for 1.5, and
    (1 + t + t^2 / 3) exp(-t) for 2.5. `omega` is 1 / length scale; `nu` is static under `jit`.

    >>> print(matern([[0, 0]], [[0, 0], [3, 4]], omega=0.2, nu=0.5).round(3))
    [[1.    0.368]]
    """
    return Matern(_one(omega, "omega"), nu)(X, Z)
