"""Q for a smooth loss whose conjugate has no closed form: its Newton model, and its bound.

The bound needs Q* at one point only. Q*(Q'(z)) = z'Q'(z) - Q(z) for any z, and with Q's least value
taken off, Q*(t u) <= t Q*(u) for t in [0, 1]. So a slope can be shrunk until it is feasible.
That chord gives up 1 - t of the loss as well as of the penalty, and `_above_chord` wins it back.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.inputs import Faults
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics.risk_sets import Contrasts, RiskSets
from ltk_jax.losses import Cox, Square

_MOST_BALANCING_STEPS = 60
_ROUNDINGS = 8  # A prediction is known to so many roundings of the largest.
_COX_REACH = 0.1


def transposed(linear: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """The transpose of a square linear map, applied."""
    return jax.vjp(linear, jnp.zeros_like(rows))[1](rows)[0]


class _Identity(NamedTuple):
    def apply(self, rows: jax.Array) -> jax.Array:
        return rows

    def solve(self, rows: jax.Array) -> jax.Array:
        return rows


class LocalQuadratic(NamedTuple):
    """Q's slope at a point, and its Hessian there as T' diag(curvature) T."""

    slope: jax.Array
    curvature: jax.Array
    T: Contrasts | _Identity


class _Valued(NamedTuple):
    """z, Q there, and each row's loss before its weight."""

    z: jax.Array
    loss: jax.Array
    terms: jax.Array


class _Tangent(NamedTuple):
    """A balanced a, which is minus the slope near the z that it is `at`; and at most -Q*(-a)."""

    at: _Valued
    dual: jax.Array
    value: jax.Array


@pytree
class SmoothRisk(Risk):
    """Q less its least value, of which `least` holds each row's part. It is a constant."""

    least: jax.Array
    tangent: _Tangent | None = dataclasses.field(default=None, kw_only=True)

    @property
    def stand_in(self) -> Risk:
        y, weight = jnp.zeros_like(self.y), jnp.zeros_like(self.weight)
        return Risk(Square(), y, weight, self.fit_intercept, basis=self.basis)

    def _valued(self, z: jax.Array) -> _Valued:
        counts = (self.weight > 0) | jnp.isfinite(self.loss(self.y, lax.stop_gradient(z)))
        terms = self.loss(self.y, jnp.where(counts, z, 0))
        return _Valued(z, jnp.sum(self.weight * (terms - self.least)), terms)

    def _sizes(self, terms: jax.Array) -> jax.Array:
        """What each row's part of Q is rounded in proportion to."""
        return jnp.abs(terms) + jnp.abs(self.least)

    def value(self, z: jax.Array) -> jax.Array:
        if self.tangent is not None and self.tangent.at.z is z:  # XLA would run Cox's loops again.
            return self.tangent.at.loss
        return self._valued(z).loss

    def offset(self, weight_unit: jax.Array) -> jax.Array:
        """What the caller's Q, whose weights are so many times these, has beyond this one."""
        return weight_unit * jnp.sum(self.weight * self.least)

    def expansion(self, z: jax.Array) -> LocalQuadratic:
        slope, curvature = self.derivatives(z)
        return LocalQuadratic(slope, jnp.maximum(curvature, 0), _Identity())

    def best_constant(self) -> jax.Array:
        """A loss with no minimum is followed to below rounding, but not until it underflows."""
        zero = jnp.zeros_like(self.y[0])
        if not self.fit_intercept:
            return zero
        slope = jax.grad(lambda b: self.value(jnp.broadcast_to(b, self.y.shape)))
        negligible = jnp.finfo(zero.dtype).eps ** 2 * slope(zero)
        return _lowest(lambda b: slope(b) - negligible, zero)

    def about(self, z: jax.Array, dual: jax.Array | None = None) -> Self:
        at, slope, error = (self._balanced if self.has_unpenalised else self._slope)(z, dual)
        sizes = self.weight * self._sizes(at.terms) + jnp.abs(slope * at.z)
        error += 4 * jnp.finfo(z.dtype).eps * jnp.sum(sizes)
        value = at.loss - jnp.vdot(slope, at.z) - error
        # Zero proves that no loss is below the least. With no `dual`, a solver steers by the slope.
        holds = jnp.isfinite(value) & ((value > 0) | (dual is None))
        tangent = _Tangent(at, *(jnp.where(holds, x, 0) for x in (-slope, value)))
        return dataclasses.replace(self, tangent=tangent)

    def resolution(self, z: jax.Array) -> jax.Array:
        """How well each output's predictions are known."""
        largest = jnp.max(jnp.abs(z), axis=0, where=self.weight > 0, initial=0)
        return _ROUNDINGS * jnp.finfo(z.dtype).eps * largest

    def _slope(self, z: jax.Array, dual: jax.Array | None) -> tuple[_Valued, jax.Array, Any]:
        """The slope at z, or near it the one that is nearest to -`dual`; and what that costs.

        Where a fit nearly interpolates, the slope at z itself is mostly rounding.
        """
        own, at = jax.grad(lambda z: ((at := self._valued(z)).loss, at), has_aux=True)(z)
        slope, cost = (own, 0) if dual is None else self._towards(z, own, -dual)
        return at._replace(z=z), slope, cost

    def _towards(self, z: jax.Array, own: jax.Array, wanted: jax.Array) -> tuple[jax.Array, Any]:
        reach = self.resolution(z)
        low, high = jax.vmap(jax.grad(self.value))(jnp.stack([z - reach, z + reach]))
        slope = jnp.clip(wanted, low, high)
        return slope, jnp.sum(jnp.abs(slope - own) * reach)

    def _balanced(self, z: jax.Array, dual: jax.Array | None) -> tuple[_Valued, jax.Array, Any]:
        """`_slope` after Newton's method on the intercept, which balances it.

        The last step is too short for z to hold, and moves the slope alone.
        """
        basis, eps = self.design, jnp.finfo(z.dtype).eps
        State = tuple[Any, ...]

        def advance(state: State) -> State:
            earlier, _, _, step, _, count = state
            at, slope, cost = self._slope(earlier.z - step, dual)
            _, h, T = self.expansion(at.z)
            totals, columns = basis.T @ slope, T.apply(basis)
            change = dataclasses.replace(self, basis=columns)._normal_solve(h, totals)
            slope -= transposed(T.apply, h * (columns @ change))
            gain = jnp.vdot(change, totals)
            ends = dataclasses.replace(self, basis=basis).is_balanced(slope)
            ends &= gain <= eps * (at.loss + jnp.sum(jnp.abs(slope * at.z)))
            goes_on = ~ends & (at.loss <= 2 * earlier.loss) & (count < _MOST_BALANCING_STEPS)
            error = jnp.where(ends, gain + cost, jnp.inf)
            return at, slope, error, basis @ change, goes_on, count + 1

        worst, yes = jnp.full((), jnp.inf, z.dtype), jnp.asarray(True)
        start: State = _Valued(z, worst, z), z, worst, jnp.zeros_like(z), yes, jnp.int32(0)
        return lax.while_loop(lambda state: state[4], advance, start)[:3]

    def feasible(self, dual: jax.Array) -> jax.Array:
        """The one point at which Q* is known, once the risk has been taken `about` some z."""
        if self.tangent is None:
            self.loss.pieces(self.y)  # It says that this loss needs another fit.
        assert self.tangent is not None
        return self.tangent.dual

    def dual_value(self, dual: jax.Array) -> jax.Array:
        """At most -Q*(-dual), for a `feasible` point that may since have been shrunk."""
        assert self.tangent is not None
        size, whole = (jnp.max(jnp.abs(x)) for x in (dual, self.tangent.dual))
        kept = jnp.where(whole > 0, divide(size, whole), 1)
        lost = lax.stop_gradient(jnp.maximum(1 - kept, 0))
        regained = self._above_chord(self.tangent, lost)
        regained = jnp.where((regained > 0) & (lost > 0), regained, 0)
        return kept * self.tangent.value + lost * regained

    def _above_chord(self, tangent: _Tangent, lost: jax.Array) -> jax.Array:
        """At most what -Q* has above its chord once the slope has lost this share, per share.

        The slope of a row's conjugate is z. So it is bounded by a z at which the loss's slope has
        fallen further, which is sought where the tangent has fallen by a small share of the loss.
        """
        (z, _, terms), dual, _ = tangent
        losses, share = self.weight * (terms - self.least), jnp.sqrt(lost)
        further = -jax.grad(self.value)(z + share * divide(losses, dual))
        has_fallen = jnp.sign(dual) * further < (1 - lost) * jnp.abs(dual)
        return (1 - share) * jnp.sum(losses, where=has_fallen)


@pytree
class CoxRisk(SmoothRisk):
    """Cox's partial likelihood. `y` holds the events, (m, 1), and `sets` the times."""

    sets: RiskSets

    @property
    def ignores_origins(self) -> bool:
        return True

    def compensated(self) -> Risk:
        return _CompensatedCox(**vars(self))

    def is_separated(self, intercept: jax.Array) -> jax.Array | None:
        """Whether the covariates alone bring Q to its least, which no finite z quite reaches."""
        if self.basis is None:
            return None
        sizes = jnp.sum(self.weight * (self.y + jnp.abs(self.least)))
        rounding = _ROUNDINGS * jnp.finfo(sizes.dtype).eps * sizes
        is_least = self.value(self.unpenalised(intercept)) <= rounding
        return is_least & (self.null_value() > 2 * rounding)

    def _valued(self, z: jax.Array) -> _Valued:
        terms = self._odds(z)[0]
        return _Valued(z, jnp.sum(self.weight * (terms - self.least)), terms)

    def _odds(self, z: jax.Array) -> list[jax.Array]:
        both = self.sets.odds(jnp.broadcast_to(z, self.y.shape)[:, 0], self.weight[:, 0])
        return [self.y * x[:, None] for x in both]

    def _towards(self, z: jax.Array, own: jax.Array, wanted: jax.Array) -> tuple[jax.Array, Any]:
        """Scaling each risk set's shares by 1 + x less its mean adds H x to the slope.

        While they stay positive, that costs at most x'H x of their entropy: see `_above_chord`.
        """
        _, h, T = self.expansion(z)
        move = jnp.clip(divide(transposed(T.solve, wanted - own), h), -_COX_REACH, _COX_REACH)
        move /= jnp.maximum(jnp.ptp(T.solve(move)), 1)
        return own + transposed(T.apply, h * move), jnp.sum(h * move**2)

    def _above_chord(self, tangent: _Tangent, lost: jax.Array) -> jax.Array:
        """-Q* is the greatest sum of entropies of a distribution over each event's risk set.

        Moving the `lost` share of each onto its own event shrinks the slope, and keeps this much.
        """
        own = (1 - lost) * jnp.exp(-tangent.at.terms) + divide(lost, self.weight)
        events = self.weight * self.y
        return -jnp.sum(events * (jnp.log(own) + self.least), where=events > 0)

    def offset(self, weight_unit: jax.Array) -> jax.Array:
        events = jnp.sum(self.weight * self.y)
        return super().offset(weight_unit) + weight_unit * jnp.log(weight_unit) * events

    def expansion(self, z: jax.Array) -> LocalQuadratic:
        """The Hessian sums a variance over each risk set, which Welford's update splits by row."""
        slope, T = jax.grad(self.value)(z), self.sets.contrasts(z[:, 0], self.weight[:, 0])
        expected = jnp.maximum(slope + self.weight * self.y, 0)
        return LocalQuadratic(slope, expected * T.rest[T.place], T)


@pytree
class _CompensatedCox(CoxRisk):
    """Near the least value, the logarithms keep no digits of what is left.

    A risk set's shares add up to 1. Adding that zero cancels their rounding, in the slope too.
    """

    def _valued(self, z: jax.Array) -> _Valued:
        terms, others = self._odds(z)
        excess = jnp.where(self.weight > 0, terms - self.least, 0)
        return _Valued(z, jnp.sum(self.weight * ((excess + jnp.expm1(-excess)) + others)), terms)

    def _sizes(self, terms: jax.Array) -> jax.Array:
        return jnp.abs(terms - self.least) * (1 + jnp.abs(self.least))


def last_fall(slope: Callable[[jax.Array], jax.Array], most: jax.Array) -> jax.Array:
    """Where in [0, `most`] each of some convex functions stops falling.

    It is found by bisection on the bits of a float.
    """
    bits = jnp.finfo(most.dtype).bits

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = ends[0] + (ends[1] - ends[0]) // 2
        falls = slope(middle.view(most.dtype)) < 0
        return jnp.where(falls, middle, ends[0]), jnp.where(falls, ends[1], middle)

    last = most.view(np.dtype(f"int{bits}"))
    return lax.fori_loop(0, bits, halve, (jnp.zeros_like(last), last))[0].view(most.dtype)


def _lowest(slope: Callable[[jax.Array], jax.Array], zero: jax.Array) -> jax.Array:
    side = -jnp.sign(slope(zero))
    return side * last_fall(lambda x: side * slope(side * x), zero + _farthest(zero))


def _farthest(like: jax.Array) -> float:
    return float(jnp.finfo(like.dtype).max) ** 0.5


def cox_risk(risk: Risk, y: jax.Array) -> tuple[CoxRisk, Faults]:
    """From a risk in standard units and the times and events; and what is wrong with those."""
    y, weight = lax.stop_gradient((y, risk.weight))
    sets, event = RiskSets.of(y[:, 0], y[:, 1] == 1), (y[:, 1:] == 1).astype(y.dtype)
    tied = jnp.zeros_like(event).at[sets.last].add(weight * event)[sets.last]
    least = event * jnp.log(jnp.where(tied > 0, tied, 1))
    found = CoxRisk(risk.loss, event, risk.weight, False, least, sets, basis=risk.basis)
    return found, Cox._target_faults(y, weight[:, 0] > 0)


def smooth_risk(risk: Risk) -> tuple[SmoothRisk, Faults]:
    """From a risk in standard units whose loss is `Smooth`; and what is wrong with that loss."""
    loss, y, weight, counted = risk.loss, risk.y, risk.weight, risk.weight > 0
    zero = jnp.zeros_like(y)
    y = jnp.where(counted | jnp.isfinite(loss(y, zero)), y, y[jnp.argmax(weight)])
    fixed = lax.stop_gradient(y)
    slope = jax.grad(lambda z: jnp.sum(loss(fixed, z)))
    lowest = _lowest(slope, zero)
    least, null = loss(fixed, lowest), loss(fixed, zero)

    def curvature_at(z: jax.Array) -> jax.Array:
        curvature = jax.jvp(slope, (z,), (jnp.ones_like(z),))[1]
        return jnp.where(counted & jnp.isfinite(curvature), curvature, 0)

    probes: Any = np.array([-4, -1, -0.25, 0, 0.25, 1, 4], y.dtype)[:, None, None]
    curvatures = jax.vmap(curvature_at)(jnp.concatenate([probes * fixed, probes + fixed]))
    eps = jnp.finfo(y.dtype).eps
    falls_on = jnp.abs(slope(lowest) * lowest) > eps * (null - least)
    faults = {
        "Smooth's f(y, z) must be finite at z = 0, for every y.": ~jnp.isfinite(null),
        "Smooth's f(y, z) must be convex in z, but it bends down.": (
            curvatures < -(eps**0.5) * jnp.max(jnp.abs(curvatures))
        ),
        "Smooth's f(y, z) must be bounded below in z, for every y.": (
            ~jnp.isfinite(least) | (falls_on & (jnp.abs(lowest) > _farthest(y) / 2))
        ),
    }
    least = jnp.where(counted, least, 0)
    found = SmoothRisk(loss, y, weight, risk.fit_intercept, least, basis=risk.basis)
    return found, Faults({message: jnp.any(x & counted) for message, x in faults.items()})
