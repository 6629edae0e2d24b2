"""Local maxima of a function on a box, by projected quasi-Newton ascent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, finite
from ltk_jax._base.compiling import n_devices, spread_over_devices
from ltk_jax._base.pytrees import select

_FIRST_STEP, _LONGEST_STEP, _RETREAT = 0.3, 1.5, 0.3
_PATIENCE = 3


class _Climb(NamedTuple):
    point: jax.Array
    height: jax.Array
    slope: jax.Array
    move: jax.Array
    optimiser: Any
    unit: jax.Array  # the first slope's size, by which the optimiser's slopes are divided
    idle: jax.Array
    steps: jax.Array


class _Pool(NamedTuple):
    """Climbs that keep pace, the start that each came from, and where every start has got to."""

    climbs: _Climb
    origins: jax.Array
    points: jax.Array
    heights: jax.Array


def _lbfgs() -> Any:
    import optax

    return optax.scale_by_lbfgs(memory_size=10)


class Ascent(NamedTuple):
    """A function to climb, which should change appreciably over a unit of any coordinate.

    A climb ends when a few steps in a row promise less than `negligible(value)`. It gives the best
    point found and its value, which is -inf if the start's is NaN.
    """

    value_and_slope: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    lower: jax.Array
    upper: jax.Array
    negligible: Callable[[jax.Array], jax.Array]
    most_steps: int

    def from_one(self, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        last = lax.while_loop(self.unfinished, self.step, self.begin(start))
        return last.point, last.height

    def from_many(
        self, starts: jax.Array, count: jax.Array, lanes: int
    ) -> tuple[jax.Array, jax.Array]:
        """From each of the first `count` starts, with `lanes` climbs at a time on each device.

        Climbs differ severalfold in length, so a lane takes the next start as soon as it is free.
        """

        def begin(origins: jax.Array) -> _Climb:
            return jax.vmap(self.begin)(starts[jnp.minimum(origins, count - 1)])

        def step(pool: _Pool) -> _Pool:
            climbs = jax.vmap(self.step)(jax.tree.map(spread_over_devices, pool.climbs))
            free = ~self.unfinished(climbs)
            done = jnp.where(free & (pool.origins < count), pool.origins, len(starts))
            origins = jnp.where(free, jnp.max(pool.origins) + jnp.cumsum(free), pool.origins)
            return _Pool(
                jax.vmap(select)(free, begin(origins), climbs),
                origins,
                pool.points.at[done].set(climbs.point, mode="drop"),
                pool.heights.at[done].set(climbs.height, mode="drop"),
            )

        origins = jnp.arange(n_devices() * min(lanes, len(starts)))
        first = _Pool(begin(origins), origins, starts, jnp.full_like(starts[:, 0], -jnp.inf))
        last = lax.while_loop(lambda pool: jnp.min(pool.origins) < count, step, first)
        return last.points, last.heights

    def begin(self, start: jax.Array) -> _Climb:
        zero, lowest = jnp.zeros_like(start), jnp.full((), -jnp.inf, start.dtype)
        optimiser, count = _lbfgs().init(start), jnp.zeros((), jnp.int32)
        optimiser = optimiser._replace(weights_memory=optimiser.weights_memory.astype(start.dtype))
        return _Climb(start, lowest, zero, zero, optimiser, jnp.ones_like(lowest), count, count)

    def unfinished(self, climb: _Climb) -> jax.Array:
        return (climb.idle < _PATIENCE) & (climb.steps < self.most_steps)

    def step(self, old: _Climb) -> _Climb:
        """One evaluation, even while backtracking, so that climbs keep pace under `vmap`."""
        trial = jnp.clip(old.point + old.move, self.lower, self.upper)
        height, slope = self.value_and_slope(trial)
        climb = select(
            height > old.height,
            self._advance(old, trial, height, slope),
            old._replace(move=_RETREAT * old.move),
        )
        promising = jnp.vdot(climb.slope, climb.move) > self.negligible(climb.height)
        return climb._replace(idle=jnp.where(promising, 0, old.idle + 1), steps=old.steps + 1)

    def _advance(
        self, old: _Climb, point: jax.Array, height: jax.Array, slope: jax.Array
    ) -> _Climb:
        first = old.height == -jnp.inf
        slope = finite(slope)
        free = jnp.where(slope > 0, point < self.upper, point > self.lower)
        unit = jnp.where(first, jnp.max(jnp.abs(free * slope)), old.unit)
        gradient, moved = divide(-slope * free, unit), point - old.point
        # The optimiser is shown the curvature along the coordinates that moved. Where the ground
        # curves upward it is shown a mild downward curve, which lengthens the next step.
        change = jnp.where(moved != 0, divide(old.slope - slope, unit), 0)
        mild = moved * divide(-0.3 * jnp.vdot(divide(-old.slope, unit), moved), jnp.sum(moved**2))
        change = jnp.where(jnp.vdot(change, moved) > 0, change, mild)
        shown = old.optimiser._replace(updates=gradient - change)
        descent, optimiser = _lbfgs().update(gradient, shown, point)
        move = -jnp.nan_to_num(descent) * free
        length = jnp.max(jnp.abs(move))
        move *= divide(jnp.where(first, _FIRST_STEP, jnp.minimum(length, _LONGEST_STEP)), length)
        return _Climb(point, height, slope, move, optimiser, unit, old.idle, old.steps)
