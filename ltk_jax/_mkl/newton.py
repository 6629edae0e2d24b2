"""Newton's equations for the dual variable and the kernel weights together.

They are linearised about a probe, which is the model that was last evaluated, and give directions
from an interior point nearby. So a probe may lie on the boundary without wasting its evaluation.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide
from ltk_jax._mkl.pairs import Pairs, Point
from ltk_jax._mkl.saddle import RowSystem, WeightSides, WeightSystem
from ltk_jax._mkl.weight_set import Ball
from ltk_jax.operators._protocol import Gram


class Rows:
    """The rows' equations at an interior point, with the probe's combination of kernels."""

    def __init__(self, pairs: Pairs, point: Point, gram: Gram, jitter: jax.Array) -> None:
        problem, risk = pairs.problem, pairs.problem.risk
        self.pairs, self.point, self.jitter = pairs, point, jitter
        self.sign, gain, _, _ = risk.pieces
        self.dual = risk.join(point.t)
        self.total = -jnp.sum(self.dual, axis=0)
        z = gram.apply(self.dual / (2 * problem.gamma)) + point.intercept
        slack, multiplier = pairs.rows(point.slack), pairs.rows(point.multiplier)
        slope, curvature = risk.loss._conjugate_derivatives(
            point.t, slack[-1] if len(slack) else point.t
        )
        self.force = self.sign * (gain - slope + jnp.sum(pairs.sides * multiplier, axis=0)) - z
        self.give = 1 / (curvature + jnp.sum(multiplier / slack, axis=0))
        h = risk.weight * jnp.sum(self.give, axis=0)
        self.system = RowSystem(problem, gram, h if pairs.n_rows else h[:, :1], jitter)

    def pooled(self, force: jax.Array) -> jax.Array:
        """A row's force, from those on its pieces."""
        return force[0] if len(force) == 1 else jnp.sum(self.give * force, 0) / self.give.sum(0)

    def shared(self, force: jax.Array, da: jax.Array) -> jax.Array:
        """The pieces' steps, from their row's. Differences of forces avoid cancellation."""
        weight = self.pairs.problem.risk.weight
        dt = divide(da, weight)
        if len(force) > 1:
            contrast = jnp.sum(self.give * (force[:, None] - force), axis=1)
            dt = self.give * (contrast + dt) / jnp.sum(self.give, axis=0)
        return jnp.where(weight > 0, self.sign * dt, 0)

    def corrected(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """t and the intercept after a step with the weights still: exact for the square loss.

        Scores are quadratic in c, so they mislead unless c already suits the weights. The last
        value is whether the factorisation held.
        """
        pairs, point = self.pairs, self.point
        da, db = self.system.solve(self.system.reduce(self.pooled(self.force)), self.total)
        dt = self.shared(self.force, da)
        length = 1 / jnp.max(-pairs.sides * dt / pairs.rows(point.slack) / 0.9, initial=1)
        sound = jnp.isfinite(jnp.sum(dt))
        return (
            point.t + jnp.where(sound, length * dt, 0),
            point.intercept + jnp.where(sound, length * db, 0),
            sound,
        )


class Newton:
    """The whole system, about a probe with variables `x`, dual variable `dual` and `images`."""

    def __init__(
        self,
        rows: Rows,
        x: jax.Array,
        dual: jax.Array,
        images: jax.Array,
        scores: jax.Array,
        free: jax.Array,
    ) -> None:
        self.rows, self.x, self.free, self.pairs = rows, x, free, rows.pairs
        weight_set = self.pairs.problem.weight_set
        if weight_set.is_fixed:
            return
        self.images = rows.system.reduce(images)
        if not self.pairs.n_rows and weight_set.has_ball:
            # E falls like 1 / lambda, on which Newton's steps are short. They are taken on 1 / E
            # instead, which is concave and nearly linear, and whose Hessian lacks this direction.
            y = rows.system.reduce(self.pairs.problem.risk.y)
            self.images = self.images.orthogonal_to(y)
        self.weights = WeightSystem(weight_set, self.images, free, rows.jitter)
        if self.pairs.n_rows:
            scores += images.reshape(len(images), -1) @ (rows.dual - dual).ravel()
        self.scores = weight_set.padded(scores)

    def directions(self, point: Point) -> Callable[[jax.Array], Point]:
        """Factor at `point`, and return the direction for a given change in each pair's product.

        The square loss has no pairs, and its c follows from the weights. Its directions leave c
        alone, and may start from any point. The others must start from that of `rows`.
        """
        pairs, rows, weight_set = self.pairs, self.rows, self.pairs.problem.weight_set
        in_play = pairs.shares(self.free) > 0
        slack = jnp.where(in_play, point.slack, 1)
        stiffness = point.multiplier / slack
        weight_step = None if weight_set.is_fixed else self._weight_steps(point, stiffness)
        offset = point.slack[pairs.x] - self.x

        def direction(change: jax.Array) -> Point:
            push, n = change / slack, weight_set.n
            zero = step = jax.tree.map(jnp.zeros_like, point)
            if pairs.n_rows:
                force = rows.force + rows.sign * jnp.sum(pairs.sides * pairs.rows(push), axis=0)
                reduced = rows.system.reduce(rows.pooled(force))
            if weight_step is not None:
                pull = self.images.pull(reduced, rows.total) if pairs.n_rows else zero.slack[:n]
                step = weight_step(change, push, weight_set.padded(pull))
            if pairs.n_rows:
                if weight_step is not None:
                    reduced = reduced.less(self.images, (offset + step.slack[pairs.x])[:n])
                da, db = rows.system.solve(reduced, rows.total)
                dt = rows.shared(force, da)
                moves = (pairs.sides * dt).ravel()
                pushes = push[: len(moves)] - stiffness[: len(moves)] * moves
                step = Point(
                    dt,
                    db,
                    jnp.concatenate([moves, step.slack[len(moves) :]]),
                    jnp.concatenate([pushes, step.multiplier[len(moves) :]]),
                )
            return dataclasses.replace(
                step,
                slack=jnp.where(in_play, step.slack, 0),
                multiplier=jnp.where(in_play, step.multiplier, 0),
            )

        return direction

    def _weight_steps(
        self, point: Point, stiffness: jax.Array
    ) -> Callable[[jax.Array, jax.Array, jax.Array], Point]:
        """The weights' part of a direction, given the rows' pull on them."""
        pairs, weight_set = self.pairs, self.pairs.problem.weight_set
        x, y, nu = point.slack[pairs.x], pairs.region(point.multiplier), point.multiplier[-1]
        normal, curvature = weight_set.normal(x), stiffness[pairs.x]
        force = self.scores - self.weights.apply(x - self.x) + point.multiplier[pairs.x]
        force -= weight_set.padded(jnp.broadcast_to(weight_set.price, weight_set.n))
        if weight_set.region is not None:
            force += weight_set.region.apply_transposed(y)
        if weight_set.ball is Ball.POWER:
            # The two are equal at the optimum. The larger keeps lambda^p from overshooting.
            bend = jnp.maximum(nu * normal, jnp.where(normal > 0, force, 0))
            curvature += (weight_set.p - 1) * divide(bend, x)
        if weight_set.has_ball:
            force -= nu * normal
        slack = pairs.region(point.slack)
        solve = self.weights.factor(
            curvature, pairs.region(stiffness), normal, point.slack[-1] / nu
        )
        excess, room = weight_set.slacks(x) - slack, weight_set.room(x) - point.slack[-1]
        # Rows that add up to an equality leave no interior, and their multipliers would grow
        # without limit. So each row is loosened in proportion to mu, which caps them.
        typical = jnp.max(jnp.abs(self.scores)) + weight_set.price + nu * weight_set.has_ball
        looseness = divide(jnp.finfo(x.dtype).eps ** (1 / 3), typical)

        def step(change: jax.Array, push: jax.Array, pull: jax.Array) -> Point:
            wanted = pairs.region(change) / y
            missing = wanted - excess - looseness * jnp.maximum(slack * y + pairs.region(change), 0)
            rhs = WeightSides(force + pull + push[pairs.x], missing, room - change[-1] / nu)
            dx, dy, dnu = solve(rhs)
            return Point(
                jnp.zeros_like(point.t),
                jnp.zeros_like(point.intercept),
                pairs.join(
                    0, dx, wanted - slack * dy / y, (change[-1] - point.slack[-1] * dnu) / nu
                ),
                pairs.join(0, push[pairs.x] - stiffness[pairs.x] * dx, dy, dnu),
            )

        return step
