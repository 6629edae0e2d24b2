"""Steps along the central path, on one linearisation: Mehrotra's, with Gondzio's correctors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._mkl.newton import Newton
from ltk_jax._mkl.pairs import Point

_BOUNDARY_FRACTION = 0.99
_CORRECTORS = 3
# The square loss leaves a small system in the weights alone, so it repays several steps.
_MODEL_STEPS = 12
_RISE = 10  # the most that mu may grow in one step
_CLEAR = 0.5


class Aim(NamedTuple):
    """What the steps are for. `floor` and `margin` are sums of the pairs' products.

    Attributes:
        floor: The equations are not linear, so the gap can lag behind. Go no lower than this.
        may_land: Whether to make for the boundary, once it is clear which slacks vanish.
        must_land: Whether to do so even if it is not.
        margin: What the other pairs keep on landing, so that a hinge's margins stay above 1.
        clearance: The least product for each pair. With less, rounding could cross a kink.
    """

    floor: jax.Array
    may_land: jax.Array
    must_land: jax.Array
    margin: jax.Array
    clearance: jax.Array


class Advance(NamedTuple):
    """The new interior point; and `end`, where the whole step would lead.

    `trend` is Tapia's indicator: near -1 where a slack vanishes, and +1 where its multiplier does.
    """

    point: Point
    end: Point
    trend: jax.Array
    lands: jax.Array
    length: jax.Array


class _Search(NamedTuple):
    turn: jax.Array
    goes_on: jax.Array
    change: jax.Array
    goal: jax.Array
    direction: Point
    reach: jax.Array
    trend: jax.Array
    lands: jax.Array


def advance(newton: Newton, point: Point, aim: Aim) -> Advance:
    """Follow the path for as long as the linearisation deserves."""
    if newton.pairs.n_rows:
        return _step(newton, point, aim)
    shares, no, one = newton.pairs.shares(newton.free), jnp.asarray(False), jnp.ones_like(aim.floor)
    State = tuple[Advance, jax.Array, jax.Array]

    def arrived(state: State) -> jax.Array:
        last, residual, _ = state
        products = shares @ (last.point.slack * last.point.multiplier)
        return ~(products > 2 * aim.floor) & ~(residual > 0.03)

    def turn(state: State) -> State:
        last, residual, count = state
        may_land, must_land = (flag & arrived(state) for flag in (aim.may_land, aim.must_land))
        step = _step(newton, last.point, aim._replace(may_land=may_land, must_land=must_land))
        final = step.lands | may_land | (count + 1 >= _MODEL_STEPS)
        return step, residual * (1 - step.length), jnp.where(final, -1, count + 1)

    def goes_on(state: State) -> jax.Array:
        return (state[2] >= 0) & (aim.may_land | ~arrived(state))

    start = Advance(point, point, jnp.zeros_like(shares), no, one)
    return lax.while_loop(goes_on, turn, (start, one, jnp.int32(0)))[0]


def _step(newton: Newton, point: Point, aim: Aim) -> Advance:
    """One step. Its directions come from one loop, so that their code is compiled once."""
    shares, barriers = newton.pairs.shares(newton.free), newton.pairs.barriers(newton.free)
    direction_for, products = newton.directions(point), point.slack * point.multiplier
    now, per_unit = shares @ products, divide(barriers, shares @ barriers)

    def turn(old: _Search) -> _Search:
        direction, predicts = direction_for(old.change), old.turn == 0
        reach = point.reach(direction)
        length = jnp.minimum(reach, 1)
        probed = point.moved(direction, jnp.where(predicts, length, jnp.minimum(length + 0.3, 1)))
        reached = probed.slack * probed.multiplier

        trend = divide(direction.slack, point.slack) - divide(
            direction.multiplier, point.multiplier
        )
        clear = jnp.all((jnp.abs(trend) > _CLEAR) | (barriers == 0))
        lands = aim.must_land | (aim.may_land & clear)
        total = now * divide(shares @ reached, now) ** 3
        total = jnp.maximum(total, jnp.minimum(aim.floor, _RISE * now))
        goal = per_unit * jnp.where(lands, jnp.minimum(now, aim.margin), total)
        goal = jnp.maximum(goal, aim.clearance) * (~lands | (trend >= 0))
        trend, lands, goal = select(
            predicts, (trend, lands, goal), (old.trend, old.lands, old.goal)
        )

        second_order = jnp.where(length < 0.1, length, 1) * direction.slack * direction.multiplier
        outliers = jnp.maximum(jnp.clip(reached, goal / 10, goal * 10) - reached, -10 * goal)
        change = jnp.where(predicts, goal - products - second_order, old.change + outliers)
        better = (old.turn <= 1) | (reach > old.reach)
        direction, reach = select(better, (direction, reach), (old.direction, old.reach))
        goes_on = predicts | (better & (length < 0.9) & (old.turn < _CORRECTORS) & ~lands)
        return _Search(old.turn + 1, goes_on, change, goal, direction, reach, trend, lands)

    yes = jnp.asarray(True)
    start = _Search(jnp.int32(0), yes, -products, products, point, now, products, yes)
    found = lax.while_loop(lambda search: search.goes_on, turn, start)
    length = jnp.minimum(_BOUNDARY_FRACTION * found.reach, 1)
    stepped, end = (point.moved(found.direction, x) for x in (length, 1))
    return Advance(stepped, end, found.trend, found.lands, length)
