"""Which weights move. Time goes into reading kernels, so those on their way out are left unread.

A scan of every kernel brings back any that left wrongly, and those may not leave again. Only a
scan can certify.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.problem import MKLProblem, Model
from ltk_jax._mkl.weight_set import Ball
from ltk_jax.operators._protocol import KernelOperator

# A weight below this share of the mass, times its score's shortfall, barely moves the others.
NEGLIGIBLE = 0.01
# A score within this share of the kept kernels' level may well pass it after the next step.
_NEAR = 0.1
# The products of slacks and multipliers start at this share of the gap.
ENTRY = 0.3
# Above this relative gap the order of the scores is still changing, so scans go on.
UNSETTLED_GAP = 0.1
# The share of a cold start that is mixed into a warm one, to take it off the boundary.
RETREAT = 0.01
# A cold start combines no more kernels than this.
FIRST = 48


def first_kernels(n: int) -> np.ndarray:
    """Their mask. It is random, since a stride could fall in step with the order of a bank."""
    return np.random.default_rng(0).permutation(n) < FIRST


def read(
    kernels: KernelOperator,
    coef: jax.Array,
    live: jax.Array,
    wants_all: Callable[[jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """The images in the mask `live`, and then all if `wants_all` of those; and whether it did."""
    State = tuple[jax.Array, jax.Array, jax.Array]

    def turn(state: State) -> State:
        images, is_read, wanted = state
        images += kernels.apply(coef, wanted)
        is_read |= wanted
        return images, is_read, ~is_read & wants_all(images)

    start = jnp.zeros((len(live), *coef.shape), coef.dtype), jnp.zeros_like(live), live
    images, is_read, _ = lax.while_loop(lambda state: jnp.any(state[2]), turn, start)
    return images, jnp.all(is_read)


def promising(scores: jax.Array, level: jax.Array, gap: jax.Array) -> jax.Array:
    """The kernels that may deserve weight, if those that have it score about `level`."""
    return scores > level - jnp.minimum(gap, _NEAR * level)


def starting_weights(problem: MKLProblem, warm: Model | None) -> jax.Array:
    """x: even, or near the warm start's weights. Only a sparse set keeps their zeros."""
    weight_set, risk, n = problem.weight_set, problem.risk, problem.weight_set.n
    x = jnp.ones(weight_set.size, problem.gamma.dtype)
    if weight_set.ball is Ball.NONE:
        # No optimum spends more on its weights than the loss of predicting 0.
        size = divide(risk.null_value(), n * weight_set.price)
        # And this is about the norm of a function that interpolates its share of y.
        energy = n * jnp.mean(problem.kernels.diagonals())
        norm = jnp.sqrt(jnp.sum(risk.y**2, where=risk.weight > 0) / energy)
        size = jnp.where(energy > 0, jnp.minimum(size, norm), size)
        if weight_set.region is not None:
            size = jnp.where(weight_set.price > 0, size, jnp.max(weight_set.region.upper))
        x *= jnp.where(size > 0, size, 1)
    elif not weight_set.is_fixed:
        x /= weight_set.norm(x)
    if warm is not None:
        old = weight_set.padded(jnp.maximum(warm.weights, 0))
        if not weight_set.is_sparse:  # A ball only needs them positive; a region needs room.
            old += jnp.mean(old) * RETREAT * (1e-3 if weight_set.region is None else 10)
        x = jnp.where(jnp.any(old > 0), weight_set.normalised(old), x)
    return weight_set.roughly_inside(x)
