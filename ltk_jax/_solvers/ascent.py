"""A local maximum of a function on a box, by projected quasi-Newton ascent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._jax import divide, select

_FIRST_STEP, _LONGEST_STEP, _RETREAT = 0.3, 1.5, 0.3
_PATIENCE = 3


class _Climb(NamedTuple):
    point: jax.Array
    height: jax.Array
    slope: jax.Array
    move: jax.Array
    optimiser: Any
    unit: jax.Array  # the first slope's size, by which the optimiser's slopes are divided


def ascend(
    value_and_slope: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    start: jax.Array,
    lower: jax.Array,
    upper: jax.Array,
    negligible: Callable[[jax.Array], jax.Array],
    most_steps: int,
) -> tuple[jax.Array, jax.Array]:
    """The best point found from `start`, and its value, which is -inf if the start's is NaN.

    The function should change appreciably over a unit of any coordinate. The climb ends when a few
    steps in a row promise less than `negligible(value)`. Every step evaluates the function once,
    even while backtracking, so climbs keep pace under `vmap`.
    """
    import optax

    lbfgs = optax.scale_by_lbfgs(memory_size=10)

    def advance(old: _Climb, point: jax.Array, height: jax.Array, slope: jax.Array) -> _Climb:
        first = old.height == -jnp.inf
        slope = jnp.where(jnp.isfinite(slope), slope, 0)
        free = jnp.where(slope > 0, point < upper, point > lower)
        unit = jnp.where(first, jnp.max(jnp.abs(free * slope)), old.unit)
        gradient, moved = divide(-slope * free, unit), point - old.point
        # The optimiser is shown the curvature along the coordinates that moved. Where the ground
        # curves upward it is shown a mild downward curve, which lengthens the next step.
        change = jnp.where(moved != 0, divide(old.slope - slope, unit), 0)
        mild = moved * divide(-0.3 * jnp.vdot(divide(-old.slope, unit), moved), jnp.sum(moved**2))
        change = jnp.where(jnp.vdot(change, moved) > 0, change, mild)
        shown = old.optimiser._replace(updates=gradient - change)
        descent, optimiser = lbfgs.update(gradient, shown, point)
        move = -jnp.nan_to_num(descent) * free
        length = jnp.max(jnp.abs(move))
        move *= divide(jnp.where(first, _FIRST_STEP, jnp.minimum(length, _LONGEST_STEP)), length)
        return _Climb(point, height, slope, move, optimiser, unit)

    State = tuple[_Climb, jax.Array, jax.Array]

    def step(state: State) -> State:
        climb, idle, steps = state
        trial = optax.projections.projection_box(climb.point + climb.move, lower, upper)
        height, slope = value_and_slope(trial)
        climb = select(
            height > climb.height,
            advance(climb, trial, height, slope),
            climb._replace(move=_RETREAT * climb.move),
        )
        promising = jnp.vdot(climb.slope, climb.move) > negligible(climb.height)
        return climb, jnp.where(promising, 0, idle + 1), steps + 1

    zero, lowest = jnp.zeros_like(start), jnp.full((), -jnp.inf, start.dtype)
    optimiser = lbfgs.init(start)
    optimiser = optimiser._replace(weights_memory=optimiser.weights_memory.astype(start.dtype))
    count = jnp.zeros((), jnp.int32)
    last, _, _ = lax.while_loop(
        lambda state: (state[1] < _PATIENCE) & (state[2] < most_steps),
        step,
        (_Climb(start, lowest, zero, zero, optimiser, jnp.ones_like(lowest)), count, count),
    )
    return last.point, last.height
