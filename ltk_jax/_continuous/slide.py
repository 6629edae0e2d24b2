"""Moving the kept kernels and their weights together, to lower a `RowModel`'s E(K).

A point is (slots, 1 + P): each kernel's share, then its position. The weights are the shares
divided by their sum, which leaves only bounds as constraints.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import select
from ltk_jax._continuous.mixture import Mixture, map_in_use
from ltk_jax._continuous.problem import Domain
from ltk_jax._continuous.rows import RowModel
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.rows import RowSystem
from ltk_jax._numerics import linalg
from ltk_jax._numerics.ascent import Ascent

# With more parameters than this, no Hessian is formed.
NEWTON_PARAMETERS = 16
_NEWTON_STEPS, _ASCENT_STEPS = 12, 60
_LONGEST_MOVE, _FIRST_DAMPING, _DAMPINGS = 1.0, 1e-2, 24


def as_point(weights: jax.Array, positions: jax.Array) -> jax.Array:
    return jnp.concatenate([weights[:, None], positions], axis=1)


def as_mixture(point: jax.Array, in_use: jax.Array) -> Mixture:
    return Mixture(point[:, 1:], point[:, 0] / jnp.sum(point[:, 0]), in_use)


def movable(domain: Domain, mixture: Mixture) -> jax.Array:
    """The coordinates that matter. The heaviest share is held, since only ratios count."""
    _, weights, in_use = mixture
    lighter = jnp.arange(len(weights)) != jnp.argmax(weights)
    return as_point(in_use & lighter, (weights > 0)[:, None] & domain.chart.movable)


def metric(domain: Domain, weights: jax.Array) -> jax.Array:
    """A typical curvature of E in each coordinate, as a share of the penalty."""
    return as_point(jnp.ones_like(weights), weights[:, None] * domain.chart.extent**2)


class Expansion(NamedTuple):
    """How K c moves with each coordinate, (slots (1 + P), m, k), and the derivatives of E.

    The Hessian leaves out terms that vanish with the gradient.
    """

    images: jax.Array
    gradient: jax.Array
    hessian: jax.Array


def expand(
    domain: Domain, mixture: Mixture, gamma: jax.Array, coef: jax.Array, system: RowSystem
) -> Expansion:
    positions, weights, in_use = mixture
    images, slopes, bends = map_in_use(lambda at: domain.expansion(at, coef), positions, in_use)
    images = in_use[:, None, None] * (images - jnp.tensordot(weights, images, 1))
    images = jnp.concatenate([images[:, None], weights[:, None, None, None] * slopes], axis=1)
    images = jnp.nan_to_num(images.reshape(-1, *coef.shape), posinf=0, neginf=0)
    bends = jnp.pad(jnp.nan_to_num(bends, posinf=0, neginf=0), ((0, 0), (1, 0), (1, 0)))
    own = jnp.diag(weights)[:, None, :, None] * bends[:, :, None, :]
    white = system.whiten(images).white.reshape(len(images), -1)
    hessian = white @ white.T - gamma * own.reshape(len(images), -1)
    return Expansion(images, -gamma * jnp.sum(images * coef, axis=(1, 2)), hessian)


class _Newton(NamedTuple):
    mixture: Mixture
    value: jax.Array
    gradient: jax.Array
    hessian: jax.Array
    trial: Mixture
    promise: jax.Array
    damping: jax.Array
    near: jax.Array
    steps: jax.Array


class Slide(NamedTuple):
    """A model of E to lower. `penalty` is gamma c'K c, and `slack` a gain not worth seeking."""

    domain: Domain
    model: RowModel
    gamma: jax.Array
    risk: Risk
    penalty: jax.Array
    slack: jax.Array

    def run(self, start: Mixture, radius: jax.Array, near: jax.Array) -> Mixture:
        """A better mixture within `radius`, with kernels that come within `near` merged."""
        reach, shares = radius / self.domain.chart.extent, jnp.ones_like(start.weights)
        lower = as_point(0 * shares, jnp.maximum(start.positions - reach, 0))
        upper = as_point(2 * shares, jnp.minimum(start.positions + reach, 1))
        if start.positions.shape[1] <= NEWTON_PARAMETERS:
            return self._newton(start, lower, upper, near)
        return self._quasi_newton(start, lower, upper).merged(self.domain, near)

    def _evaluate(self, mixture: Mixture) -> tuple[jax.Array, jax.Array, RowSystem]:
        """E, less a constant, with its c."""
        coef = self.model.coef
        gram = mixture.kernels(self.domain, len(coef)).combine(mixture.weights)
        system, fitted = self.model.system(gram, self.gamma, self.risk), gram.apply(coef)
        residual = self.model.target - fitted
        change = system.solve(system.whiten(residual))[0] / (2 * self.gamma)
        value = self.gamma * (jnp.vdot(change, residual) - jnp.vdot(coef, fitted))
        return value, coef + change, system

    def _quasi_newton(self, start: Mixture, lower: jax.Array, upper: jax.Array) -> Mixture:
        domain, in_use = self.domain, start.in_use
        typical = jnp.sqrt(start.weights + 0.1 / jnp.sum(in_use))
        scale = as_point(1 / typical, typical[:, None] * domain.chart.extent)

        def gain(scaled: jax.Array) -> tuple[jax.Array, jax.Array]:
            point = scaled / scale
            mixture = as_mixture(point, in_use)
            value, coef, _ = self._evaluate(mixture)
            forms, slopes = map_in_use(
                lambda at: jax.value_and_grad(domain.form)(at, coef), mixture.positions, in_use
            )
            shares = in_use * (forms - mixture.weights @ forms) / jnp.sum(point[:, 0])
            return -value, self.gamma * as_point(shares, mixture.weights[:, None] * slopes) / scale

        first = as_point(start.weights, start.positions) * scale
        ascent = Ascent(gain, lower * scale, upper * scale, lambda _: self.slack, _ASCENT_STEPS)
        best, _ = ascent.from_one(first)
        return as_mixture(jnp.where(best < upper * scale, best / scale, upper), in_use)

    def _newton(
        self, start: Mixture, lower: jax.Array, upper: jax.Array, near: jax.Array
    ) -> Mixture:
        def iterate(state: _Newton) -> _Newton:
            value, coef, system = self._evaluate(state.trial)
            better, ratio = value < state.value, (state.value - value) / state.promise
            gradient, hessian = lax.cond(
                better,
                lambda: expand(self.domain, state.trial, self.gamma, coef, system)[1:],
                lambda: (state.gradient, state.hessian),
            )
            mixture, value = select(better, (state.trial, value), (state.mixture, state.value))
            damping = state.damping * jnp.where(ratio > 0.5, 0.2, jnp.where(better, 1, 8))
            near = jnp.where(better, 1, 0.25) * state.near
            trial, promise, damping = self._step(mixture, gradient, hessian, lower, upper, damping)
            trial = select(promise > 0, trial.merged(self.domain, near), mixture)
            steps = state.steps + 1
            return _Newton(mixture, value, gradient, hessian, trial, promise, damping, near, steps)

        zero = jnp.zeros(lower.size, lower.dtype)
        infinity, damping = jnp.full_like(near, jnp.inf), jnp.full_like(near, _FIRST_DAMPING)
        steps = jnp.zeros((), jnp.int32)
        last = lax.while_loop(
            lambda state: (state.promise > self.slack) & (state.steps < _NEWTON_STEPS),
            iterate,
            _Newton(start, infinity, zero, jnp.diag(zero), start, infinity, damping, near, steps),
        )
        # A last small step is taken on trust: the refit that follows checks it.
        return select(last.promise > self.slack, last.mixture, last.trial)

    def _step(
        self,
        mixture: Mixture,
        gradient: jax.Array,
        hessian: jax.Array,
        lower: jax.Array,
        upper: jax.Array,
        damping: jax.Array,
    ) -> tuple[Mixture, jax.Array, jax.Array]:
        """A Newton step, the gain that it promises, and the damping that made that positive."""
        point, slope = as_point(mixture.weights, mixture.positions), gradient.reshape(lower.shape)
        longest = jnp.append(2, _LONGEST_MOVE / self.domain.chart.extent)
        lower, upper = jnp.maximum(lower, point - longest), jnp.minimum(upper, point + longest)
        free = movable(self.domain, mixture) & jnp.where(slope > 0, point > lower, point < upper)
        units = jnp.diag(self.penalty * metric(self.domain, mixture.weights).ravel())
        Attempt = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

        def attempt(state: Attempt) -> Attempt:
            damping = state[2] * jnp.where(state[3] > 0, 4, 1)
            target = _bounded_step(gradient, hessian + damping * units, point, lower, upper, free)
            move = (target - point).ravel()
            return target, -move @ (gradient + hessian @ move / 2), damping, state[3] + 1

        target, promise, damping, _ = lax.while_loop(
            lambda state: ~(state[1] >= 0) & (state[3] < _DAMPINGS),
            attempt,
            (point, jnp.full_like(damping, -1), damping, jnp.zeros((), jnp.int32)),
        )
        return as_mixture(target, mixture.in_use), promise, damping


def solve_free(hessian: jax.Array, rhs: jax.Array, free: jax.Array) -> jax.Array:
    """The solution on the `free` coordinates and 0 elsewhere; NaN unless positive definite."""
    matrix = jnp.where(free[:, None] & free, hessian, jnp.eye(len(free), dtype=rhs.dtype))
    return linalg.cho_solve(linalg.cholesky(matrix), jnp.where(free, rhs, 0))


def _bounded_step(
    gradient: jax.Array,
    hessian: jax.Array,
    point: jax.Array,
    lower: jax.Array,
    upper: jax.Array,
    free: jax.Array,
) -> jax.Array:
    """Minimise the quadratic, fixing at its bound each coordinate that would cross one."""
    Carry = tuple[jax.Array, jax.Array, jax.Array]

    def refine(state: Carry) -> Carry:
        target, free, _ = state
        pull = gradient + hessian @ (target - point).ravel()
        wanted = target - solve_free(hessian, pull, free.ravel()).reshape(point.shape)
        crossed = free & ((wanted < lower) | (wanted > upper))
        # A kernel that loses all its weight no longer gains anything by moving.
        gone = crossed[:, :1] & (wanted[:, :1] < 0) & (jnp.arange(point.shape[1]) > 0)
        target = jnp.where(gone, point, jnp.where(crossed, jnp.clip(wanted, lower, upper), wanted))
        return target, free & ~crossed & ~gone, jnp.any(crossed)

    return lax.while_loop(lambda state: state[2], refine, (point, free, jnp.asarray(True)))[0]
