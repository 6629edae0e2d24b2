"""Where in the unit cube the ascents of a search begin."""

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import root
from ltk_jax._continuous.forms import QuadraticForm

_SCREENED_PER_START = 16
_FEW_DIMENSIONS = 8


def best_samples(form: QuadraticForm, key: jax.Array, count: int, like: jax.Array) -> jax.Array:
    """The best of each of `count` groups of points; NaN if a kernel there is not finite.

    The best overall would all lie on one hill. `like` is any position.
    """
    points = _sobol_groups(key, _SCREENED_PER_START * count, len(like), like.dtype)
    values = lax.map(form.value_and_slope, points.reshape(-1, len(like)), batch_size=form.lanes)[0]
    best = points[jnp.arange(count), jnp.argmax(values.reshape(points.shape[:2]), axis=1)]
    return jnp.where(jnp.all(jnp.isfinite(values)), best, jnp.nan)


def scattered(key: jax.Array, count: int, kept: jax.Array, in_use: jax.Array) -> jax.Array:
    """Points that lead to the narrow peaks left near the optimum, which screening passes over.

    Half have about three coordinates above their lower bounds. A quarter lie between two kept
    positions, and a quarter are a kept position with about two coordinates drawn afresh.
    """
    keys, size = jax.random.split(key), kept.shape[1]
    fresh, choice = jax.random.uniform(keys[0], (2, count, size), kept.dtype)
    parents = jax.random.randint(keys[1], (2, count), 0, jnp.sum(in_use))
    first, second = kept[jnp.argsort(~in_use)[parents]]
    on_face = jnp.where(_some(choice, 3), 0.2 + 0.8 * fresh, 0)
    between = first + (0.3 + 0.4 * fresh[:, :1]) * (second - first)
    altered = jnp.where(_some(choice, 2), jnp.maximum(1.5 * fresh - 0.5, 0), first)
    turn, alone = jnp.arange(count)[:, None] % 4, (parents[0] == parents[1])[:, None]
    return jnp.select([turn % 2 == 0, (turn == 1) & ~alone], [on_face, between], altered)


def _some(draws: jax.Array, about: float) -> jax.Array:
    """From uniform draws, a mask with `about` so many entries in a row, and at least one."""
    share = min(about / draws.shape[-1], 0.5)
    return draws <= jnp.maximum(share, jnp.min(draws, axis=-1, keepdims=True))


def _sobol_groups(key: jax.Array, count: int, size: int, dtype: jnp.dtype) -> jax.Array:
    """Randomly shifted Sobol points, in groups: (groups, points of a group, size).

    Most peaks lie on the cube's faces, and in many dimensions nearly all of its inside is alike.
    So the groups take turns: points pushed out to the faces, points with only a few coordinates
    above their lower bounds, plain points, and in many dimensions points near the diagonal.
    """
    from scipy.stats import qmc

    dimensions = min(size + 1, qmc.Sobol.MAXDIM)
    sobol = qmc.Sobol(dimensions, scramble=False).random_base2((count - 1).bit_length())[:count]
    sobol = jnp.asarray(sobol, dtype)[:, jnp.arange(size + 1) % dimensions]
    draws = jax.random.uniform(key, (count + 1, size + 1), dtype)
    points = ((sobol + draws[0]) % 1).reshape(-1, _SCREENED_PER_START, size + 1)
    level, plain = points[..., :1], points[..., 1:]
    few = _some(draws[1:, 1:].reshape(plain.shape), 2.5)
    sparse, faces = jnp.where(few, root(plain), 0), jnp.clip(2 * plain - 0.7, 0, 1)
    dense = level * (0.8 + 0.2 * plain) if size > _FEW_DIMENSIONS else plain
    turn = (jnp.arange(len(points)) % 8)[:, None, None]
    return jnp.select([turn % 4 == 1, turn % 4 == 2, turn == 3], [dense, sparse, sparse], faces)
