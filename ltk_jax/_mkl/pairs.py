"""The interior-point method's unknowns, and how they start, enter and leave.

Every inequality is a pair: a slack and its multiplier, whose product is driven to zero. The pairs
lie in one flat vector: the bounds of the loss's pieces, x >= 0, the region's rows, and the ball.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._duality.gram import Gram
from ltk_jax._mkl.problem import ActiveSet, MKLProblem, Model
from ltk_jax._mkl.working_set import ENTRY, NEGLIGIBLE, RETREAT, promising

_REGION_BOOST = 10  # A region's rows start further inside, since they may start violated.
_MOST_MARGIN = 0.9  # of the price, by which a score is held below it
_WARM_GAP = 0.1  # With a kink, a warm start's products sum to this share of its objective.


class PrimalDual(NamedTuple):
    """An iterate, or a direction. `t` holds the variables of the loss's pieces, (pieces, m, k)."""

    t: jax.Array
    intercept: jax.Array
    slack: jax.Array
    multiplier: jax.Array

    def moved(self, direction: "PrimalDual", length: Any) -> "PrimalDual":
        return jax.tree.map(lambda x, dx: x + length * dx, self, direction)


def _part(flat: jax.Array, start: int, stop: int) -> jax.Array:
    """With one core, jaxlib 0.10 cannot compile an empty slice of a concatenation."""
    return flat[start:stop] if stop > start else jnp.zeros(0, flat.dtype)


class Pairs:
    """Where each of a problem's inequalities lies in the flat vector."""

    def __init__(self, problem: MKLProblem) -> None:
        self.problem = problem
        sign, _, lower, upper = problem.risk.pieces
        present = [(bound, side) for bound, side in ((lower, 1), (upper, -1)) if bound is not None]
        self.row_shape = (len(present), *sign.shape)
        shape = np.broadcast_shapes((1, 1, 1), *(np.shape(bound) for bound, _ in present))
        bounds = [jnp.broadcast_to(bound, shape) for bound, _ in present]
        self.bounds = jnp.array(bounds, sign.dtype).reshape(-1, *shape)
        self.sides = jnp.array([side for _, side in present], sign.dtype).reshape(-1, 1, 1, 1)
        self.n_rows = math.prod(self.row_shape)
        self.x = slice(self.n_rows, self.n_rows + problem.weight_set.size)

    def rows(self, flat: jax.Array) -> jax.Array:
        """The entries for the pieces' bounds, as (sides, pieces, m, k)."""
        return _part(flat, 0, self.n_rows).reshape(self.row_shape)

    def region(self, flat: jax.Array) -> jax.Array:
        """The entries for the region's rows."""
        return _part(flat, self.x.stop, len(flat) - 1)

    def join(self, rows: Any, x: Any, region: Any, ball: Any) -> jax.Array:
        """The flat vector of the four parts, each of which is broadcast."""
        weight_set, dtype = self.problem.weight_set, self.bounds.dtype
        shapes = self.row_shape, weight_set.size, weight_set.n_inequalities, 1
        parts = zip((rows, x, region, ball), shapes, strict=True)
        return jnp.concatenate([jnp.full(shape, part, dtype).ravel() for part, shape in parts])

    def with_x(self, point: PrimalDual, x: jax.Array) -> PrimalDual:
        index = jnp.arange(len(point.slack))
        is_x = (index >= self.x.start) & (index < self.x.stop)
        return point._replace(slack=jnp.where(is_x, self.join(0, x, 0, 0), point.slack))

    def shares(self, free: jax.Array) -> jax.Array:
        """Each pair's product counts in the gap with this factor: zero takes it out of play."""
        moving, has_ball = jnp.any(free), self.problem.weight_set.has_ball
        return self.join(self.problem.risk.weight, free, moving, moving & has_ball)

    def barriers(self, free: jax.Array) -> jax.Array:
        """Each pair's product on the central path, per unit of mu."""
        weight = self.problem.risk.weight
        typical = divide(jnp.sum(weight), jnp.sum(weight > 0, dtype=weight.dtype))
        return (self.shares(free) > 0) * self.join(divide(1, typical), 1, 1, 1)

    def clearance(self, point: PrimalDual, distance: jax.Array, margins: jax.Array) -> jax.Array:
        """The products that hold each prediction up to `distance` from a kink, on its cheap side,
        and each score its margin below any price.

        A piece's prediction is off by its products times 1 / t - 1 / (1 - t), so t (1 - t) suits.
        A margin costs its share of the penalty, but an excess that share of the whole bound.
        """
        weight_set, has_kinks = self.problem.weight_set, self.problem.risk.has_kinks
        rows = jnp.prod(self.rows(point.slack), axis=0) * distance if has_kinks else 0
        margins = weight_set.padded(jnp.clip(margins, 0, weight_set.price * _MOST_MARGIN))
        return self.join(rows, point.slack[self.x] * margins, 0, 0)

    def on_boundary(self, point: PrimalDual, vanishes: jax.Array) -> PrimalDual:
        """With the slacks that vanish at exactly zero."""
        t = point.t
        for reached, bound in zip(self.rows(vanishes), self.bounds, strict=True):
            t = jnp.where(reached, bound, t)
        slack = jnp.where(vanishes, 0, jnp.maximum(point.slack, 0))
        return point._replace(t=t, slack=slack)

    def active_set(self, x: jax.Array, vanishes: jax.Array, multiplier: jax.Array) -> ActiveSet:
        risk, binding = self.problem.risk, vanishes[self.x.stop :]
        inside = ~jnp.any(self.rows(vanishes), axis=0) & (risk.weight > 0) & risk.has_kinks
        on_kink, free = inside & (jnp.cumsum(inside, axis=0) == 1), (x > 0) & ~vanishes[self.x]
        return ActiveSet(on_kink, x, free, binding, multiplier[self.x.stop :])

    def start(self, x: jax.Array, gram: Gram, warm: Model | None) -> PrimalDual:
        """A point inside the pieces' bounds. The weights' pairs get their values from `admit`."""
        risk, gamma = self.problem.risk, self.problem.gamma
        sign, gain, lower, upper = risk.pieces
        counted = jnp.broadcast_to(risk.weight, gain.shape)
        t, intercept = jnp.zeros_like(gain), risk.zero_intercept()
        if not self.n_rows:
            return PrimalDual(t, intercept, self.join(0, x, 1, 1), self.join(0, 1, 1, 1))

        def mean(values: jax.Array) -> jax.Array:
            return divide(jnp.sum(counted * values), jnp.sum(counted))

        t += 1.0 if upper is None else (lower + upper) / 2
        if risk.loss.classifies:
            balanced = dataclasses.replace(risk, basis=None).feasible(risk.join(t))
            t = jnp.maximum(risk.split(balanced), RETREAT * t)
        elif len(t) == 1:  # If predicting 0 is perfect, only t = 0 can certify it.
            inside = jnp.all(self.sides * self.bounds < 0, axis=0)
            t = jnp.where(inside & (risk.null_value() == 0), 0, t)
        # z must start moderate if the mean is exp(z), or if covariates would follow it unchecked.
        if risk.loss.log_link or (upper is None and risk.basis is not None):
            t /= jnp.maximum(jnp.max(jnp.abs(gram.apply(risk.join(t) / (2 * gamma)))) / 10, 1)
        retreat: Any = 1
        if warm is not None:
            is_warm = jnp.any(warm.coef != 0)
            retreat, old = jnp.where(is_warm, RETREAT, 1), risk.split(2 * gamma * warm.coef)
            size = divide(mean(jnp.abs(old)), mean(t))
            t *= jnp.where(size > 0, jnp.minimum(size, 1), 1)
            t, intercept = old + retreat * (t - old), is_warm * warm.intercept
            intercept *= risk.has_unpenalised

        slack = self.sides * (t - self.bounds)
        slope, _ = risk.loss._conjugate_derivatives(risk.y, t, slack[-1])
        z = gram.apply(risk.join(t) / (2 * gamma)) + risk.unpenalised(intercept)
        residual = gain - slope - sign * z
        typical = mean(jnp.abs(residual)) + risk.loss.classifies
        typical = jnp.where(typical > 0, typical, 1) * retreat
        typical *= jnp.any(t != 0) | (not risk.loss.log_link)  # One bound alone would push t off 0.
        multiplier = jnp.maximum(-self.sides * residual, 0) + typical
        if warm is not None and risk.has_kinks and upper is not None:
            near = self._centred(old, gram, intercept)
            t, slack, multiplier = select(jnp.all(near[2] > 0), near, (t, slack, multiplier))
        return PrimalDual(t, intercept, self.join(slack, x, 1, 1), self.join(multiplier, 1, 1, 1))

    def _centred(self, t: jax.Array, gram: Gram, intercept: jax.Array) -> tuple[jax.Array, ...]:
        """Near a warm t: t, slacks and multipliers with alike products. A t of zero gives zeros.

        Each row leaves its bound only as far as its distance from the kink requires.
        """
        risk, gamma = self.problem.risk, self.problem.gamma
        sign, gain, lower, upper = risk.pieces
        coef, total = risk.join(t) / (2 * gamma), jnp.sum(risk.weight) * t[:, 0].size
        z = (fitted := gram.apply(coef)) + risk.unpenalised(intercept)
        objective = risk.value(z) + gamma * jnp.abs(jnp.vdot(coef, fitted))
        mu = _WARM_GAP * divide(objective, 2 * total)
        pull = jnp.maximum(self.sides * (sign * z - gain), 0)
        most = jnp.minimum(divide(jnp.sum(risk.weight * jnp.abs(t)), total), upper - lower) / 2
        least = jnp.where(pull * most > mu, mu / pull, most)
        t = jnp.clip(t, lower + least[0], upper - least[1])
        slack = jnp.maximum(self.sides * (t - self.bounds), least)
        return t, slack, jnp.clip(pull, divide(mu, slack), 3 * divide(mu, slack)) * (most > 0)

    def admit(
        self, point: PrimalDual, free: jax.Array, scores: jax.Array, gap: jax.Array
    ) -> tuple[PrimalDual, jax.Array]:
        """Free the weights that are positive or ought to be, given every kernel's score.

        Returns the point, with a well-centred pair for each newcomer, and the new mask.
        """
        weight_set, x, begun = self.problem.weight_set, point.slack[self.x], jnp.any(free)
        gains = weight_set.padded(scores - weight_set.price)
        value, now_free = jnp.abs(x @ gains), jnp.ones_like(free)
        if weight_set.is_sparse:
            level = jnp.where(begun, point.multiplier[-1], value)
            level = level if weight_set.has_ball else weight_set.price
            mass = 1 if weight_set.has_ball else jnp.maximum(jnp.sum(x), gap / level)
            joins = (x == 0) & promising(scores, level, gap / mass)
            now_free = (x > 0) | joins
        elif weight_set.region is not None:
            gap = _REGION_BOOST * jnp.maximum(gap, value + jnp.abs(weight_set.cost(x)))

        count = jnp.sum(now_free, dtype=x.dtype) + weight_set.n_inequalities
        mu = ENTRY * gap / count
        if weight_set.is_sparse:
            seed = mass * jnp.minimum(jnp.sqrt(mu / level / mass / count), 1 / count)
            x = weight_set.normalised(jnp.where(joins, seed, x))

        nu, slacks = value + gap, weight_set.slacks(x)
        if weight_set.region is not None:
            sizes = weight_set.region.absolute().apply(x)
            slacks = jnp.maximum(slacks, 0.5 * jnp.where(sizes > 0, sizes, jnp.mean(x)))
        wanted = nu * weight_set.normal(x) * weight_set.has_ball - gains
        fresh = self.join(0, now_free & ~free, ~begun, ~begun) > 0
        slack = jnp.where(fresh, self.join(0, x, slacks, mu / nu), point.slack)
        multiplier = self.join(0, jnp.maximum(divide(mu, x), wanted), mu / slacks, nu)
        multiplier = jnp.where(fresh, multiplier, point.multiplier)
        return self.with_x(point._replace(slack=slack, multiplier=multiplier), x), now_free

    def dismiss(
        self, point: PrimalDual, trend: jax.Array, eligible: jax.Array
    ) -> tuple[PrimalDual, jax.Array]:
        """Zero the `eligible` weights that are tiny, falling and unwanted; also their mask."""
        weight_set, x = self.problem.weight_set, point.slack[self.x]
        level = point.multiplier[-1] if weight_set.has_ball else weight_set.price
        leaves = eligible & (trend[self.x] < 0) & (x < jnp.max(x))
        leaves &= x < NEGLIGIBLE * jnp.minimum(point.multiplier[self.x] / level, 1) * jnp.sum(x)
        kept = jnp.where(leaves, 0, x)
        return self.with_x(point, kept * (jnp.sum(x) / jnp.sum(kept))), leaves
