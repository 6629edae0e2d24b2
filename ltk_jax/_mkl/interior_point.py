"""A primal-dual interior-point method on c and the weights together, for every loss and set.

1. With the weights held still, solve roughly for the dual variable. This reads no kernel twice.
2. Step on both together, on a working set of kernels.
3. When the gap is small and it is clear which slacks vanish, cross over: evaluate the point where
   they are exactly zero, over every kernel. If it falls short, go on from the interior.

A step is dropped if its factorisation failed, or if it was linearised at a crossover that missed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._duality.gram import DenseGram, Gram
from ltk_jax._mkl import working_set
from ltk_jax._mkl.interior_step import NewtonSystem, RowEquations, Target, predict_and_correct
from ltk_jax._mkl.pairs import Pairs, PrimalDual
from ltk_jax._mkl.problem import MKLProblem, Model, Primal, Solution
from ltk_jax._mkl.weight_set import Ball
from ltk_jax._mkl.weight_system import JITTER_GROWTH, MOST_JITTER

# Where stage 1 ends. Priced weights take their scale from it, so they need a better c.
_ROUGH_GAP, _PRICED_ROUGH_GAP = 0.7, 0.2
_SCAN_FALL = 0.2  # Stage 2 scans each time that the gap has fallen by this factor.
_PATIENCE = 12  # iterations without progress that count as a stall
_LAG = 0.01  # The equations are not linear, so a step aims no further below the gap than this.
_DAMPING = 0.6  # A step of this length makes about a third of the error in the scores.
_CROSSOVER = 30  # One step gains about this factor, so a crossover may start so far above `tol`.


class _Progress(NamedTuple):
    """Absolute gaps over the working set, since the objective may itself be falling fast."""

    least_gap: jax.Array
    last_gap: jax.Array
    last_bound: jax.Array
    idle: jax.Array

    def after(self, gap: jax.Array, bound: jax.Array, counts: jax.Array) -> "_Progress":
        recovering = (gap < self.last_gap) & (self.last_gap > _CROSSOVER * self.least_gap)
        # Under a large p, weights that the barrier has pushed away come back only slowly.
        recovering |= (gap < 0.97 * self.last_gap) & (gap > 1.5 * self.least_gap)
        # While the bound is a small part of the objective, the gap hides its growth.
        recovering |= bound > 1.2 * jnp.abs(self.last_bound)
        idle = jnp.where(gap < 0.9 * self.least_gap, 0, self.idle + ~recovering)
        least = jnp.where(counts & (gap < self.least_gap), gap, self.least_gap)
        return _Progress(least, gap, bound, idle)


class _InteriorState(NamedTuple):
    point: PrimalDual
    trial: PrimalDual  # what to evaluate: the point, or its crossover if `on_boundary`
    vanishes: jax.Array
    on_boundary: jax.Array
    gram: DenseGram | None
    stale: jax.Array  # whether `gram` is still that of the trial before
    free: jax.Array  # the working set; empty during stage 1
    returned: jax.Array  # the kernels that left it and came back
    gap: jax.Array  # relative, over the working set
    progress: _Progress
    crossover_gap: jax.Array
    scan_gap: jax.Array
    jitter: jax.Array
    best: Solution
    n_iter: jax.Array
    is_last: jax.Array
    done: jax.Array


class _Evaluation(NamedTuple):
    """What a trial shows. The gaps are absolute, and `scale` makes them relative."""

    found: Solution
    images: jax.Array
    error: jax.Array  # the rounding to allow for in each prediction
    scanned: jax.Array
    factored: jax.Array
    gap: jax.Array
    weight_gap: jax.Array
    distance: jax.Array  # to the optimum; unlike the gap, it does not saturate for priced weights
    scale: jax.Array
    rescale: jax.Array  # a factor for priced weights that start at the wrong scale


def solve(
    problem: MKLProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None,
    enough: jax.Array | None = None,
) -> tuple[Solution, jax.Array]:
    """The best solution met, and the number of steps."""
    method = _InteriorPoint(problem, tol, max_iter, enough)
    last = lax.while_loop(lambda state: ~state.done, method.iterate, method.start(warm))
    return last.best, last.n_iter


def _worth_keeping(gram: Gram) -> DenseGram | None:
    """A combination that is held as features costs nothing to make again, and much to copy."""
    return gram if isinstance(gram, DenseGram) else None


class _InteriorPoint:
    """What stays constant during a solve, and the parts of one iteration."""

    def __init__(
        self, problem: MKLProblem, tol: jax.Array, max_iter: jax.Array, enough: jax.Array | None
    ) -> None:
        self.problem, self.tol, self.max_iter, self.enough = problem, tol, max_iter, enough
        self.pairs, self.diagonals = Pairs(problem), problem.kernels.diagonals()
        self.null_loss, self.eps = problem.risk.null_value(), float(jnp.finfo(tol.dtype).eps)
        self.crossover_gap = _CROSSOVER * jnp.maximum(tol, 100 * self.eps)

    def start(self, warm: Model | None) -> _InteriorState:
        x = working_set.starting_weights(self.problem, warm)
        gram = self.problem.combine(x[: self.problem.weight_set.n])
        point, no = self.pairs.start(x, gram, warm), jnp.asarray(False)
        worst, count = jnp.full_like(self.tol, jnp.inf), jnp.zeros((), jnp.int32)
        zeros = jnp.zeros_like(point.t[0])
        best = self.problem.unsolved(x, zeros, point.intercept)
        best = best._replace(bound=self.problem.anchored(best.bound, best.model.weights))
        if refined := self.problem.refined(best.model.weights, zeros, zeros):
            best = best._replace(linear_coef=refined.linear_coef)
        return _InteriorState(
            point=point,
            trial=point,
            vanishes=point.slack == 0,
            on_boundary=no,
            gram=_worth_keeping(gram),
            stale=no,
            free=x < 0,
            returned=x < 0,
            gap=worst,
            progress=_Progress(worst, worst, worst, count),
            crossover_gap=self.crossover_gap,
            scan_gap=jnp.zeros_like(worst),
            jitter=jnp.full_like(worst, self.eps),
            best=best,
            n_iter=count,
            is_last=self.max_iter <= 0,
            done=no,
        )

    def iterate(self, state: _InteriorState) -> _InteriorState:
        problem, weight_set = self.problem, self.problem.weight_set
        x = weight_set.normalised(state.trial.slack[self.pairs.x])
        if state.gram is None:
            gram = problem.combine(x[: weight_set.n])
        elif weight_set.is_fixed:
            gram = state.gram
        else:
            gram = lax.cond(
                state.stale, lambda: problem.combine(x[: weight_set.n]), lambda: state.gram
            )
        rows = RowEquations(self.pairs, state.point, gram, state.jitter)
        seen = self.evaluate(state, rows, x, gram)
        hopeful = (state.progress.idle < _PATIENCE // 2) & ~state.is_last
        best = state.best.improved(seen.found, seen.scanned, self.tol * hopeful)
        done = (problem.gap(best) <= self.tol) & (best.on_boundary | ~hopeful)
        done |= state.is_last | ~jnp.isfinite(seen.scale + jnp.sum(seen.found.scores))
        done |= weight_set.misses_ball(best.bound.value, self.null_loss)
        if self.enough is not None:
            done |= (seen.distance < self.enough * seen.scale) & jnp.isfinite(best.rounding)
        state = state._replace(best=best, done=done, gram=None)
        state = lax.cond(
            done, lambda: state, lambda: self.step(self.widen(state, seen), rows, seen)
        )
        return state._replace(gram=_worth_keeping(gram))

    def evaluate(
        self, state: _InteriorState, rows: RowEquations, x: jax.Array, gram: Gram
    ) -> _Evaluation:
        """The trial, on the working set or on every kernel."""
        problem, risk, weight_set = self.problem, self.problem.risk, self.problem.weight_set
        trial, n, is_priced = state.trial, weight_set.n, weight_set.ball is Ball.NONE
        dt, db, factored = rows.corrected()
        t, intercept = state.point.t + dt, state.point.intercept + db
        refined = problem.refined(x[:n], rows.dual, risk.join(dt))
        if self.pairs.n_rows and refined is None:
            t, intercept = select(state.on_boundary, (trial.t, trial.intercept), (t, intercept))
        dual = risk.feasible(risk.join(t))
        model = Model(x[:n], dual / (2 * problem.gamma), intercept)
        linear_coef, fitted, penalty, error = refined or self.measured(model, gram)
        z = fitted + risk.unpenalised(intercept)
        loss, cost = risk.value(z), weight_set.cost(x)
        true_objective = loss + penalty + cost
        if risk.loss.log_link:  # Far from the optimum, exp(z) overstates the distance to it.
            loss = jnp.minimum(loss, 10 * (self.null_loss + jnp.sum(risk.weight)))
        objective = loss + penalty + cost
        scale = jnp.maximum(objective, self.eps * self.null_loss)
        row_gap = jnp.abs(loss + 2 * penalty - risk.dual_value(dual))
        penalty -= (remainder := problem.remainder(model))

        held, rescale = ~jnp.any(state.free), jnp.ones_like(scale)
        rough = row_gap <= (_PRICED_ROUGH_GAP if is_priced else _ROUGH_GAP) * (scale - 0.9 * cost)
        rough |= state.progress.idle > _PATIENCE // 4
        if is_priced:  # At the optimum the weights cost as much as the penalty.
            wanted = weight_set.roughly_inside(x * jnp.sqrt(jnp.maximum(penalty / cost, 1e-12)))
            ratio = weight_set.cost(wanted) / cost
            far = ((ratio < 1 / 3) & (cost > objective / 10 + self.eps * scale)) | (ratio > 3)
            rescale = jnp.where(held & rough & far, ratio, 1)
        scan = jnp.where(held, rough & (rescale == 1), state.gap < state.scan_gap)
        scan |= state.on_boundary | state.is_last | jnp.all(state.free) | weight_set.is_fixed
        scan |= state.progress.idle > _PATIENCE // 4
        images = fitted[None]
        if n > 1 or not weight_set.is_fixed:
            images = problem.images(model, state.free[:n] | scan)
        scores = problem.scores(model.coef, images)

        multipliers = self.pairs.region(trial.multiplier)
        bound = problem.bound(model.coef, scores, self.diagonals, multipliers, remainder)
        bound = problem.anchored(bound, model.weights)
        outside, gain = weight_set.violation(x, multipliers, trial.multiplier[-1])
        if risk.basis is not None:  # The terms of Z a can cancel.
            own = self.eps * (jnp.abs(risk.basis) @ jnp.abs(intercept))
            error, gain = error + own, gain + jnp.vdot(jnp.abs(dual), own)
        gain += risk.kink_rounding(z, error)
        if not risk.has_kinks:
            gain += problem.bend_rounding(rows.curvature, error)
        unread = held & ~scan
        gap = distance = jnp.where(unread, row_gap, jnp.abs(objective - bound.value) + gain)
        if is_priced:
            shortage = jnp.abs(cost - penalty) + weight_set.local_gain(x, scores, multipliers)
            distance = jnp.minimum(gap, row_gap + shortage + gain)
        # The combined kernel has a rounding of its own, which this difference shows.
        gain += 2 * jnp.abs(penalty - model.weights @ scores)
        active = self.pairs.active_set(x, state.vanishes, trial.multiplier)
        rounding = jnp.where(outside | unread, jnp.inf, gain)
        found = Solution(
            model, active, fitted, scores, true_objective, rounding, state.on_boundary, bound
        )._replace(linear_coef=linear_coef)
        return _Evaluation(
            found, images, error, scan, factored, gap, gap - row_gap, distance, scale, rescale
        )

    def measured(self, model: Model, gram: Gram) -> Primal:
        problem, fitted = self.problem, gram.apply(model.coef)
        penalty = problem.gamma * jnp.vdot(model.coef, fitted)
        return Primal(None, fitted, penalty, problem.image_rounding(model, fitted, self.diagonals))

    def widen(self, state: _InteriorState, seen: _Evaluation) -> _InteriorState:
        """After every kernel has been scored, bring in those that are wanted."""
        weight_set = self.problem.weight_set
        if weight_set.is_fixed:
            return state
        point, free = self.pairs.admit(state.point, state.free, seen.found.scores, seen.gap)
        grown = seen.scanned & (seen.rescale == 1) & jnp.any(free & ~state.free)
        if weight_set.has_ball and weight_set.region is None:  # All kernels may be alike, or zero.
            grown &= seen.weight_gap > _CROSSOVER * self.eps * seen.scale
        widened = state._replace(
            point=point,
            free=free,
            returned=state.returned | (free & ~state.free & jnp.any(state.free)),
            progress=state.progress._replace(least_gap=jnp.full_like(seen.gap, jnp.inf)),
            on_boundary=jnp.asarray(False),
            crossover_gap=self.crossover_gap,
        )
        gap = divide(seen.gap, seen.scale)
        scan_gap = jnp.where(gap > working_set.UNSETTLED_GAP, _SCAN_FALL * gap, 0)
        scan_gap = jnp.where(seen.scanned, scan_gap, state.scan_gap)
        return select(grown, widened, state)._replace(scan_gap=scan_gap)

    def step(self, state: _InteriorState, rows: RowEquations, seen: _Evaluation) -> _InteriorState:
        """Move the interior point, and choose the next trial."""
        pairs, weight_set, found = self.pairs, self.problem.weight_set, seen.found
        point, free, missed = state.point, state.free, state.on_boundary
        gap = divide(seen.gap, seen.scale)
        progress = state.progress.after(seen.gap, found.bound.value, ~missed)
        crossover_gap = jnp.where(missed, 0.1 * jnp.minimum(gap, state.gap), state.crossover_gap)

        system = NewtonSystem(rows, found, seen.images, free)
        target = self.target(state, seen, crossover_gap, progress.idle)
        stepped, end, trend, crosses = predict_and_correct(system, point, target)
        vanishes, leaves = (trend < 0) | (point.slack == 0), jnp.zeros_like(free)
        if weight_set.is_sparse:
            stepped, leaves = pairs.dismiss(stepped, trend, free & ~state.returned)
        trial = select(crosses, pairs.on_boundary(end, vanishes), stepped)

        sound = seen.factored & jnp.isfinite(jnp.sum(stepped.slack + stepped.multiplier))
        kept = sound & ~(missed & ~(gap <= 3 * state.gap))
        if weight_set.ball is Ball.NONE:
            kept &= seen.rescale == 1
            point = pairs.with_x(point, point.slack[pairs.x] * seen.rescale)
            least_gap = jnp.where(seen.rescale == 1, progress.least_gap, jnp.inf)
            progress = progress._replace(least_gap=least_gap)
        point, trial, vanishes = select(
            kept, (stepped, trial, vanishes), (point, point, state.vanishes)
        )
        jitter = jnp.where(sound, 1, JITTER_GROWTH) * state.jitter
        # If a crossover misses from so far inside the tolerance, no later one will do better.
        exhausted = missed & (progress.least_gap < 1e-4 * self.tol * seen.scale)
        stalled = (progress.idle >= _PATIENCE) | (jitter > MOST_JITTER) | exhausted
        return state._replace(
            point=point,
            trial=trial,
            vanishes=vanishes,
            on_boundary=crosses & kept,
            stale=jnp.any(free) | (seen.rescale != 1),
            free=free & ~(leaves & kept),
            gap=jnp.where(missed, jnp.minimum(gap, state.gap), gap),
            progress=progress,
            crossover_gap=crossover_gap,
            jitter=jitter,
            n_iter=state.n_iter + 1,
            is_last=stalled | (state.n_iter + 1 >= self.max_iter),
        )

    def target(
        self, state: _InteriorState, seen: _Evaluation, crossover_gap: jax.Array, idle: jax.Array
    ) -> Target:
        gap = divide(seen.gap, seen.scale)
        # When rounding holds the gap up, every third step tries a crossover all the same.
        near = (gap <= crossover_gap) | ((idle > 2) & (idle % 3 == 0) & (gap < _LAG))
        may_cross = near & (seen.scanned | jnp.any(state.free))
        # Under a heavy penalty the weights hardly matter to the gap, but their zeros still do.
        penalty = seen.found.model.weights @ seen.found.scores / seen.scale
        must_cross = may_cross & ((gap <= 1e-3 * jnp.minimum(self.tol, penalty)) | (idle > 1))
        floor = _LAG * jnp.minimum(seen.distance, state.progress.least_gap)
        coef, scores = seen.found.model.coef, seen.found.scores
        rounding = self.problem.rounded_up(coef, scores, self.diagonals) - scores
        clearance = self.pairs.clearance(state.point, 2 * seen.error, 2 * rounding)
        longest: Any = 1
        if self.problem.weight_set.ball is Ball.NONE:
            # Weights near zero give c no curvature, so whole steps keep carrying a score past the
            # price. That shows in the gap and not in the distance, and calls for damping.
            longest = jnp.where(seen.gap > 2 * seen.distance, _DAMPING, 1)
        return Target(
            floor, may_cross, must_cross, _LAG * self.tol * seen.scale, clearance, longest
        )
