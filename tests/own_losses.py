"""A smooth loss and a kinked one that the library does not know."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlog1py

from ltk_jax.losses import Loss, Pieces


class LogCosh(Loss):
    of_residual = True

    def __call__(self, y, z):
        return jnp.logaddexp(y - z, z - y) - np.log(2)

    def pieces(self, y):
        return Pieces(jnp.ones_like(y)[None], y[None], -1.0, 1.0)

    def conjugate(self, y, t):
        return (xlog1py(1 + t, t) + xlog1py(1 - t, -t)) / 2


class Pinball(Loss):
    level: float

    def __call__(self, y, z):
        return jnp.maximum(self.level * (y - z), (self.level - 1) * (y - z))

    def pieces(self, y):
        return Pieces(jnp.ones_like(y)[None], y[None], self.level - 1, self.level)
