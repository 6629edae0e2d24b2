"""One step of the interior-point method: Mehrotra's, with Gondzio's correctors.

Newton's equations are linearised about the model that was last evaluated, and give directions
from an interior point nearby. So that model may lie on the boundary without wasting its evaluation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._duality.gram import Gram
from ltk_jax._duality.rows import RowSystem
from ltk_jax._mkl.pairs import Pairs, PrimalDual
from ltk_jax._mkl.problem import Solution
from ltk_jax._mkl.weight_system import WeightSides

_BOUNDARY_FRACTION = 0.99
_CORRECTORS = 3  # Each costs two triangular solves, and a fourth seldom lengthens the step.
_RISE = 10  # the most that mu may grow in one step
_COVARIATE_RIDGE = 0.01
_CLEAR = 0.5  # Tapia's indicator tends to -1 or +1, so beyond this its side is known.


class RowEquations:
    """The equations in the pieces' variables at an interior point, for a combination of kernels."""

    def __init__(self, pairs: Pairs, point: PrimalDual, gram: Gram, jitter: jax.Array) -> None:
        gamma, risk = pairs.problem.gamma, pairs.problem.risk
        self.pairs, self.point, self.jitter, self.weight = pairs, point, jitter, risk.weight
        self.sign, gain, _, _ = risk.pieces
        self.dual = risk.join(point.t)
        self.total = -risk.totals(self.dual)
        z = gram.apply(self.dual / (2 * gamma)) + risk.unpenalised(point.intercept)
        slack, multiplier = pairs.rows(point.slack), pairs.rows(point.multiplier)
        slope, curvature = risk.loss._conjugate_derivatives(
            risk.y, point.t, slack[-1] if len(slack) else point.t
        )
        self.residual = self.sign * (gain - slope + jnp.sum(pairs.sides * multiplier, 0)) - z
        self.inverse_curvature = 1 / (curvature + jnp.sum(multiplier / slack, axis=0))
        h = risk.weight * jnp.sum(self.inverse_curvature, axis=0)
        self.curvature = h = h[:, :1] if risk.is_square else h
        damping: Any = 0
        if risk.basis is not None and not risk.loss.of_residual and len(slack):
            # A category with one outcome leaves the dual no interior, and its coefficient would
            # grow without limit. A ridge that falls with mu caps it. It unbalances the dual, so it
            # is weaker where the kernel magnifies that, and while predictions are as large as mu.
            mu, kernels = jnp.mean(risk.weight * slack * multiplier), pairs.problem.kernels
            size = point.slack[pairs.x][: kernels.shape[0]] @ jnp.mean(kernels.diagonals(), axis=1)
            damping = _COVARIATE_RIDGE * mu / (1 + mu**2 + size / gamma)
            self.total += damping * point.intercept
        self.system = RowSystem(gram, h, gamma, risk, jitter, damping)

    def pooled(self, residual: jax.Array) -> jax.Array:
        """A row's residual, from those of its pieces."""
        if len(residual) == 1:
            return residual[0]
        return jnp.sum(self.inverse_curvature * residual, 0) / self.inverse_curvature.sum(0)

    def shared(self, residual: jax.Array, da: jax.Array) -> jax.Array:
        """The pieces' steps, from their row's. Differences of residuals avoid cancellation."""
        dt, inverse = divide(da, self.weight), self.inverse_curvature
        if len(residual) > 1:
            contrast = jnp.sum(inverse * (residual[:, None] - residual), axis=1)
            dt = inverse * (contrast + dt) / jnp.sum(inverse, axis=0)
        return jnp.where(self.weight > 0, self.sign * dt, 0)

    def corrected(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The steps in t and the intercept with the weights still; whether the factor held.

        Scores are quadratic in c, so they mislead unless c already suits the weights.
        """
        pairs, point = self.pairs, self.point
        da, db = self.system.solve(self.system.whiten(self.pooled(self.residual)), self.total)
        dt = self.shared(self.residual, da)
        length = 1 / jnp.max(-pairs.sides * dt / pairs.rows(point.slack) / 0.9, initial=1)
        sound = jnp.isfinite(jnp.sum(dt))
        dt, db = (jnp.where(sound, length * change, 0) for change in (dt, db))
        return dt, db, sound


class NewtonSystem:
    """The whole system, about an evaluated model whose `images` are each K_j c."""

    def __init__(
        self, rows: RowEquations, about: Solution, images: jax.Array, free: jax.Array
    ) -> None:
        self.rows, self.x, self.free, self.pairs = rows, about.active.x, free, rows.pairs
        problem, weight_set = self.pairs.problem, self.pairs.problem.weight_set
        if not weight_set.is_fixed:
            self.images = rows.system.whiten(images)
            self.weights = problem.weight_system(about.model, self.images.white, free, rows.jitter)
            offset = rows.dual - 2 * problem.gamma * about.model.coef
            self.scores = weight_set.padded(about.scores + jnp.tensordot(images, offset, 2))

    def directions(self, point: PrimalDual) -> Callable[[jax.Array], PrimalDual]:
        """Factor, and return the direction for a given change in each pair's product."""
        pairs, rows, weight_set = self.pairs, self.rows, self.pairs.problem.weight_set
        in_play = pairs.shares(self.free) > 0
        slack = jnp.where(in_play, point.slack, 1)
        scaling = point.multiplier / slack
        weight_step = None if weight_set.is_fixed else self._weight_steps(point, scaling)

        def direction(change: jax.Array) -> PrimalDual:
            push = change / slack
            residual = rows.residual + rows.sign * jnp.sum(pairs.sides * pairs.rows(push), axis=0)
            side = rows.system.whiten(rows.pooled(residual))
            dx = ds = dy = d_room = dnu = jnp.zeros((), push.dtype)
            if weight_step is not None:
                pull = weight_set.padded(self.images.dot(side, rows.total))
                dx, ds, d_room, dy, dnu = weight_step(change, pull + push[pairs.x])
                side = side.less(self.images, (point.slack[pairs.x] + dx - self.x)[: weight_set.n])
            da, db = rows.system.solve(side, rows.total)
            dt = rows.shared(residual, da)
            d_slack = pairs.join(pairs.sides * dt, dx, ds, d_room)
            bounds = jnp.arange(len(push)) < pairs.x.stop
            d_multiplier = jnp.where(bounds, push - scaling * d_slack, pairs.join(0, 0, dy, dnu))
            return PrimalDual(dt, db, *(jnp.where(in_play, d, 0) for d in (d_slack, d_multiplier)))

        return direction

    def _weight_steps(
        self, point: PrimalDual, scaling: jax.Array
    ) -> Callable[[jax.Array, jax.Array], tuple[jax.Array, ...]]:
        """The steps in x, the region's and the ball's slacks, and the multipliers of those two."""
        pairs, weight_set = self.pairs, self.pairs.problem.weight_set
        x, y, nu = point.slack[pairs.x], pairs.region(point.multiplier), point.multiplier[-1]
        normal, slack = weight_set.normal(x), pairs.region(point.slack)
        residual = self.scores - self.weights.apply(x - self.x) + point.multiplier[pairs.x]
        residual -= weight_set.padded(jnp.broadcast_to(weight_set.price, weight_set.n))
        if weight_set.region is not None:
            residual += weight_set.region.apply_transposed(y)
        curvature = scaling[pairs.x] + divide(weight_set.bend(x, nu, residual), x)
        if weight_set.has_ball:
            residual -= nu * normal
        solve = self.weights.factor(curvature, pairs.region(scaling), normal, point.slack[-1] / nu)
        excess, room = weight_set.slacks(x) - slack, weight_set.room(x) - point.slack[-1]
        # Rows that add up to an equality leave no interior, and their multipliers would grow
        # without limit. So each row is loosened in proportion to mu, which caps them.
        typical = jnp.max(jnp.abs(self.scores)) + weight_set.price + nu * weight_set.has_ball
        looseness = divide(jnp.finfo(x.dtype).eps ** (1 / 3), typical)

        def step(change: jax.Array, pull: jax.Array) -> tuple[jax.Array, ...]:
            wanted = pairs.region(change) / y
            missing = wanted - excess - looseness * jnp.maximum(slack * y + pairs.region(change), 0)
            dx, dy, dnu = solve(WeightSides(residual + pull, missing, room - change[-1] / nu))
            return dx, wanted - slack * dy / y, (change[-1] - point.slack[-1] * dnu) / nu, dy, dnu

        return step


class Target(NamedTuple):
    """What a step is for. `floor` and `margin` are sums of the pairs' products.

    Attributes:
        floor: The least to aim for, unless crossing over.
        may_cross: Whether to make for the boundary, once it is clear which slacks vanish.
        must_cross: Whether to do so even if it is not.
        margin: What the other pairs keep then, so that a hinge's margins stay above 1.
        clearance: The least product for each pair. With less, rounding could cross a kink.
        longest: The most of the step to take.
    """

    floor: jax.Array
    may_cross: jax.Array
    must_cross: jax.Array
    margin: jax.Array
    clearance: jax.Array
    longest: Any


class _Correction(NamedTuple):
    turn: jax.Array
    goes_on: jax.Array
    change: jax.Array
    goal: jax.Array
    direction: PrimalDual
    reach: jax.Array
    trend: jax.Array
    crosses: jax.Array


def predict_and_correct(
    system: NewtonSystem, point: PrimalDual, target: Target
) -> tuple[PrimalDual, PrimalDual, jax.Array, jax.Array]:
    """The next interior point, the whole step's end, Tapia's indicator, and whether to cross over.

    The indicator is near -1 where a slack vanishes, and +1 where its multiplier does. All the
    directions come from one loop, so that their code is compiled once.
    """
    shares, barriers = system.pairs.shares(system.free), system.pairs.barriers(system.free)
    direction_for, products = system.directions(point), point.slack * point.multiplier
    now, per_unit = shares @ products, divide(barriers, shares @ barriers)

    def turn(old: _Correction) -> _Correction:
        direction, predicts = direction_for(old.change), old.turn == 0
        slack_change = divide(direction.slack, point.slack)
        multiplier_change = divide(direction.multiplier, point.multiplier)
        reach = 1 / jnp.abs(jnp.max(-jnp.minimum(slack_change, multiplier_change), initial=0))
        length = jnp.minimum(reach, 1)
        ahead = point.moved(direction, jnp.where(predicts, length, jnp.minimum(length + 0.3, 1)))
        reached, trend = ahead.slack * ahead.multiplier, slack_change - multiplier_change

        clear = jnp.all((jnp.abs(trend) > _CLEAR) | (barriers == 0))
        crosses = target.must_cross | (target.may_cross & clear)
        total = now * divide(shares @ reached, now) ** 3
        total = jnp.maximum(total, jnp.minimum(target.floor, _RISE * now))
        goal = per_unit * jnp.where(crosses, jnp.minimum(now, target.margin), total)
        goal = jnp.maximum(goal, target.clearance) * (~crosses | (trend >= 0))
        trend, crosses, goal = select(
            predicts, (trend, crosses, goal), (old.trend, old.crosses, old.goal)
        )

        second_order = jnp.where(length < 0.1, length, 1) * direction.slack * direction.multiplier
        outliers = jnp.maximum(jnp.clip(reached, goal / 10, goal * 10) - reached, -10 * goal)
        change = jnp.where(predicts, goal - products - second_order, old.change + outliers)
        better = (old.turn <= 1) | (reach > old.reach)
        direction, reach = select(better, (direction, reach), (old.direction, old.reach))
        goes_on = predicts | (better & (length < 0.9) & (old.turn < _CORRECTORS) & ~crosses)
        return _Correction(old.turn + 1, goes_on, change, goal, direction, reach, trend, crosses)

    yes = jnp.asarray(True)
    start = _Correction(jnp.int32(0), yes, -products, products, point, now, products, yes)
    found = lax.while_loop(lambda correction: correction.goes_on, turn, start)
    length = jnp.minimum(_BOUNDARY_FRACTION * found.reach, target.longest)
    stepped, end = (point.moved(found.direction, x) for x in (length, 1))
    return stepped, end, found.trend, found.crosses
