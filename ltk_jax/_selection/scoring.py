"""Fisher's method of scoring, damped: ascent in the metric of an information matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import finite
from ltk_jax._base.pytrees import select
from ltk_jax._numerics import linalg

# About the furthest that a coordinate goes in one step, and the factors by which that changes.
_LONGEST_STEP, _RETREAT, _ADVANCE = 1.5, 0.25, 2.0
# A climb also ends after this many steps in a row that each gain less than this multiple of `tol`.
_PATIENCE, _CRAWL = 4, 100


class _ScoringState(NamedTuple):
    point: jax.Array
    height: jax.Array
    slope: jax.Array
    information: jax.Array
    move: jax.Array
    radius: jax.Array
    idle: jax.Array
    steps: jax.Array


class Scoring(NamedTuple):
    """It serves as an `Ascent` does, within `reach` of zero, and takes far fewer steps.

    `evaluate` gives the value, the slope and a semidefinite matrix near the negative Hessian.
    """

    evaluate: Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
    reach: jax.Array
    tol: Any
    most_steps: Any

    def begin(self, start: jax.Array) -> _ScoringState:
        zero, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
        given = zero, jnp.diag(zero), zero, _LONGEST_STEP * one, *[jnp.zeros((), jnp.int32)] * 2
        return _ScoringState(start, -jnp.inf * one, *given)

    def unfinished(self, climb: _ScoringState) -> jax.Array:
        is_promising = (climb.slope @ climb.move > self.tol) & (climb.idle < _PATIENCE)
        return (is_promising | (climb.steps == 0)) & (climb.steps < self.most_steps)

    def step(self, old: _ScoringState) -> _ScoringState:
        trial = jnp.clip(old.point + old.move, -self.reach, self.reach)
        height, slope, information = self.evaluate(trial)
        free = jnp.sign(slope) * trial < self.reach
        slope, information = finite((slope * free, information * free * free[:, None]))
        gains = height > old.height
        kept = select(gains, (trial, height, slope, information), old[:4])
        shorter = _RETREAT * jnp.minimum(old.radius, jnp.max(jnp.abs(old.move)))
        radius = jnp.where(gains, jnp.minimum(_ADVANCE * old.radius, _LONGEST_STEP), shorter)
        # Where the information vanishes, as for a column of no use, the slope bounds the step.
        slope, information = kept[2:]
        rounding = jnp.finfo(slope.dtype).eps ** 0.5 * jnp.diagonal(information)
        damping = jnp.abs(slope) / radius + rounding + self.tol / 100
        move = finite(linalg.solve(information + jnp.diag(damping), slope))
        move *= jnp.minimum(1, radius / jnp.max(jnp.abs(move), initial=jnp.finfo(move.dtype).tiny))
        idle = jnp.where(height > old.height + _CRAWL * self.tol, 0, old.idle + gains)
        return _ScoringState(*kept, move, radius, idle, old.steps + 1)
