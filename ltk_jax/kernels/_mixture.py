"""A smooth and a rough Matern kernel for the price of one."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import root
from ltk_jax._base.pytrees import pytree
from ltk_jax.kernels._algebra import Scaled, Sum
from ltk_jax.kernels._kernel import Kernel, Waves, label
from ltk_jax.kernels._kinds import Matern
from ltk_jax.kernels._measures import SQUARED_DISTANCE, RowPairs


@pytree
class MaternMixture(Kernel):
    """(smooth (1 + t) + rough) exp(-t), with t = sqrt(3) omega ||x - z||.

    That is `smooth * Matern(omega, 1.5) + rough * Matern(sqrt(3) omega, 0.5)`. The two decay alike,
    so they take one exponential. Each number is at least 0.

    >>> print(MaternMixture(3**-0.5, smooth=2, rough=1)([[0.0]], [[0.0], [1.0]]).round(3))
    [[3.    1.839]]
    """

    omega: Any = 1.0
    smooth: Any = 1.0
    rough: Any = 1.0

    _positive = "omega", "smooth", "rough"
    _measure = SQUARED_DISTANCE

    def _measured(self, pairs: RowPairs) -> jax.Array:
        t = jnp.minimum(3**0.5 * self.omega * root(pairs.measure(SQUARED_DISTANCE)), 1000)
        return (self.smooth * (1 + t) + self.rough) * jnp.exp(-t)

    def _terms(self) -> list[Kernel]:
        smooth, rough = Matern(self.omega, 1.5), Matern(3**0.5 * self.omega, 0.5)
        return [Scaled(smooth, self.smooth), Scaled(rough, self.rough)]

    def _frequencies(self, key: jax.Array, rank: int, row: jax.Array) -> Any:
        return Sum(tuple(self._terms()))._frequencies(key, rank, row)

    def _waves(self, frequencies: Any, pairs: RowPairs) -> Waves:
        return Sum(tuple(self._terms()))._cast(pairs.X.dtype)._waves(frequencies, pairs)

    def _labels(self) -> list[str]:
        return [label("matern_mixture", **self._own())]
