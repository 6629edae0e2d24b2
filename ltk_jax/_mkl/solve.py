"""The interior-point iteration that solves a `Problem`.

1. With the weights held still, solve roughly for the dual variable. This reads no kernel twice.
2. Step on both together. Kernels that are clearly on their way out leave the working set, and an
   occasional scan of all of them brings back any that left wrongly.
3. When the gap is small and it is clear which slacks vanish, land: probe where they are exactly
   zero, and certify that over every kernel. If it falls short, go on from the interior.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._duality.bound import image_rounding
from ltk_jax._duality.result import Status, relative_gap
from ltk_jax._mkl import working_set
from ltk_jax._mkl.newton import Newton, Rows
from ltk_jax._mkl.pairs import Pairs
from ltk_jax._mkl.path import Aim, advance
from ltk_jax._mkl.probe import Probe, Solution
from ltk_jax._mkl.problem import Bound, Model, Problem
from ltk_jax._mkl.start import roughly_inside, starting_point, starting_weights
from ltk_jax._mkl.state import Anchor, Reading, State
from ltk_jax._mkl.weight_set import Ball
from ltk_jax.operators._protocol import Gram
from ltk_jax.operators._stored import DenseGram

# Where stage 1 ends. Priced weights take their scale from it, so they need a better c.
_ROUGH_GAP, _PRICED_ROUGH_GAP = 0.7, 0.2
# Stage 2 scans each time that the gap has fallen by this factor, until a scan shows it small.
_SCAN_FALL, _LAST_SCAN_GAP = 0.2, 0.1
_FAR_GAP = 1e-3  # a stall above this is seldom for want of precision
_PATIENCE = 12  # iterations without progress that count as a stall
# How far below the gap a step may aim, and how far above its goal the gap may be for a landing.
# The square loss converges quadratically, so its goal is the tolerance's square root.
_LAG, _SQUARE_LAG = 0.01, 0.005
_LAND, _SQUARE_LAND = 30, 0.1
# The lag after a restart, if the first weights cost this share of the loss of predicting 0.
_RESTARTED_LAG, _HIGH_PRICE = 0.1, 0.01


def solve(
    problem: Problem, tol: jax.Array, max_iter: jax.Array, warm: Model | None = None
) -> tuple[Solution, DenseGram | None, DenseGram | None]:
    """Solve to a relative gap of `tol`. Also returns the first and last combinations, if dense."""
    problem, tol, warm = lax.stop_gradient((problem, tol, warm))
    run = _Run(problem, tol, max_iter)
    first = run.start(warm)
    last = lax.while_loop(
        lambda state: ~state.done, lambda state: run.retry(run.iterate(state), first), first
    )
    return last.solution, first.gram, last.gram


def _worth_keeping(gram: Gram) -> DenseGram | None:
    """A combination that is held as features costs nothing to make again, and much to copy."""
    return gram if isinstance(gram, DenseGram) else None


class _Run:
    """What stays constant during a solve, and the parts of one iteration."""

    def __init__(self, problem: Problem, tol: jax.Array, max_iter: jax.Array) -> None:
        self.problem, self.tol, self.max_iter = problem, tol, max_iter
        self.pairs = Pairs(problem)
        self.diagonals = problem.kernels.diagonals()
        self.null_loss = problem.risk.null_value()
        self.first_cost = problem.weight_set.cost(starting_weights(problem, None))
        self.eps = float(jnp.finfo(tol.dtype).eps)
        goal = jnp.maximum(tol, 100 * self.eps)
        self.landing_gap = _LAND * goal if self.pairs.n_rows else _SQUARE_LAND * jnp.sqrt(goal)

    def start(self, warm: Model | None) -> State:
        problem, weight_set = self.problem, self.problem.weight_set
        x = starting_weights(problem, warm)
        gram = problem.kernels.combine(x[: weight_set.n])
        point = starting_point(self.pairs, x, gram, warm)
        probe = Probe(point, point.slack == 0)
        no, none = jnp.asarray(False), jnp.zeros(x.shape, bool)
        zero, count = jnp.zeros_like(self.tol), jnp.zeros((), jnp.int32)
        model = Model(x[: weight_set.n], jnp.zeros_like(point.t[0]), point.intercept)
        unknown = zero + jnp.nan
        bound = Bound(unknown, model.coef, self.pairs.region(point.multiplier))
        return State(
            point=point,
            probe=probe,
            landed=no,
            giving_up=self.max_iter <= 0,
            gram=_worth_keeping(gram),
            stale=no,
            free=none,
            protected=none,
            anchor=None
            if self.pairs.n_rows or weight_set.is_fixed
            else Anchor(point, none, zero + jnp.inf),
            fallback=probe,
            gap=zero + jnp.inf,
            least_gap=zero + jnp.inf,
            last_gap=zero + jnp.inf,
            last_bound=zero + jnp.inf,
            idle=count,
            landing_gap=self.landing_gap,
            scan_gap=zero,
            jitter=zero + self.eps,
            solution=Solution(
                model, probe, model.coef, model.weights, unknown, zero, bound, count, count
            ),
            done=no,
        )

    def iterate(self, state: State) -> State:
        problem, weight_set = self.problem, self.problem.weight_set
        x = weight_set.normalised(state.probe.point.slack[self.pairs.x])
        if state.gram is None:
            gram = problem.kernels.combine(x[: weight_set.n])
        elif weight_set.is_fixed:
            gram = state.gram
        else:
            gram = lax.cond(
                state.stale, lambda: problem.kernels.combine(x[: weight_set.n]), lambda: state.gram
            )
        rows = Rows(self.pairs, state.point, gram, state.jitter)
        reading = self.read(state, rows, x, gram)
        state = dataclasses.replace(self.record(state, reading), gram=None)
        state = lax.cond(state.done, lambda: state, lambda: self.move(state, rows, reading))
        return dataclasses.replace(state, gram=_worth_keeping(gram))

    def retry(self, state: State, first: State) -> State:
        """After a stall far from the optimum, start once more from nearby, and let no kernel go."""
        if self.problem.weight_set.is_fixed:
            return state
        stuck = state.giving_up & ~state.done & (state.solution.n_iter < self.max_iter)
        stuck &= (state.gap > jnp.maximum(30 * self.tol, _FAR_GAP)) & ~jnp.all(state.protected)
        point = jax.tree.map(lambda old, new: 0.1 * old + 0.9 * new, first.point, state.point)
        again = dataclasses.replace(
            first,
            point=point,
            probe=Probe(point, first.probe.vanishes),
            gram=None,
            stale=jnp.asarray(True),
            protected=jnp.ones_like(first.protected),
            solution=state.solution,
        )
        chosen = select(stuck, again, dataclasses.replace(state, gram=None))
        return dataclasses.replace(chosen, gram=state.gram)

    def read(self, state: State, rows: Rows, x: jax.Array, gram: Gram) -> Reading:
        """Evaluate the probe, on the working set or on every kernel."""
        problem, risk, weight_set = self.problem, self.problem.risk, self.problem.weight_set
        pairs, point, n = self.pairs, state.probe.point, weight_set.n
        t, intercept, factored = rows.corrected()
        if pairs.n_rows:
            as_it_is = state.landed | state.giving_up
            t, intercept = select(as_it_is, (point.t, point.intercept), (t, intercept))
        dual = risk.feasible(risk.join(t))
        model = Model(x[:n], dual / (2 * problem.gamma), intercept)
        fitted = gram.apply(model.coef)
        loss, cost = risk.value(fitted + intercept), weight_set.cost(x)
        value = problem.gamma * jnp.vdot(model.coef, fitted)
        objective = loss + value + cost
        scale = jnp.maximum(objective, self.eps * self.null_loss)
        row_gap = jnp.abs(loss + 2 * value - risk.dual_value(dual))

        held, rescale = ~jnp.any(state.free), jnp.ones_like(scale)
        enough = _PRICED_ROUGH_GAP if weight_set.ball is Ball.NONE else _ROUGH_GAP
        rough = row_gap <= enough * (scale - 0.9 * cost)
        rough |= (state.idle > 3) | (not pairs.n_rows)
        if weight_set.ball is Ball.NONE:
            wanted = roughly_inside(weight_set, x * jnp.sqrt(jnp.maximum(value / cost, 1e-12)))
            ratio = weight_set.cost(wanted) / cost
            matters = cost > objective / 10 + self.eps * scale
            far = ((ratio < 1 / 3) & matters) | (ratio > 3)
            rescale = jnp.where(held & rough & far, ratio, 1)
        scan = jnp.where(held, rough & (rescale == 1), state.gap < state.scan_gap)
        scan |= state.landed | state.giving_up | jnp.all(state.free) | weight_set.is_fixed
        images = fitted[None]
        if n > 1 or not weight_set.is_fixed:
            images = problem.kernels.apply(model.coef, state.free[:n] | scan)
        scores = problem.scores(model.coef, images)

        multipliers = pairs.region(point.multiplier)
        bound = problem.bound(model.coef, scores, self.diagonals, multipliers)
        outside, gain = weight_set.violation(x, multipliers, point.multiplier[-1])
        error = image_rounding(model.coef, model.weights @ self.diagonals)
        gain += risk.kink_rounding(fitted + intercept, error)
        gap = jnp.where(held & ~scan, row_gap, jnp.abs(objective - bound.value) + gain)
        # The objective came from the combined kernel, whose own rounding this difference shows.
        rounding = 2 * jnp.abs(value - model.weights @ scores)
        n_iter = state.solution.n_iter
        shortfall = jnp.where(n_iter >= self.max_iter, Status.MAX_ITER, Status.STALLED)
        if weight_set.region is not None and weight_set.has_ball:
            # Any weights in the set would do at least as well as predicting 0.
            empty = scan & (bound.value > 2 * self.null_loss)
            shortfall = jnp.where(empty, Status.INFEASIBLE, shortfall)
        indefinite = problem.reveals_indefinite(model.coef, scores, self.diagonals)
        found = Solution(
            model,
            Probe(
                dataclasses.replace(pairs.with_x(point, x), t=t, intercept=intercept),
                state.probe.vanishes,
            ),
            fitted,
            scores,
            objective,
            jnp.where(outside, jnp.inf, gain + rounding),
            bound,
            jnp.where(indefinite, Status.NOT_PSD, shortfall).astype(jnp.int32),
            n_iter,
        )
        distance = gap
        if weight_set.ball is Ball.NONE:
            shortage = jnp.abs(cost - value) + weight_set.local_gain(x, scores, multipliers)
            distance = jnp.minimum(gap, row_gap + shortage + gain)
        return Reading(
            found,
            x,
            images,
            error,
            scan,
            factored,
            divide(gap, scale),
            gap - row_gap,
            distance,
            scale,
            rescale,
        )

    def record(self, state: State, reading: Reading) -> State:
        """Keep the probe if it is the best so far, and decide whether to stop."""
        hopeless = (reading.found.shortfall > Status.STALLED) | ~jnp.isfinite(reading.scale)
        hopeless |= ~jnp.isfinite(jnp.sum(reading.found.scores))
        may_answer = state.landed | state.giving_up | hopeless
        if not self.pairs.n_rows:
            settled = reading.scanned & (reading.gap <= 100 * self.eps)
            may_answer |= settled | self.problem.weight_set.is_fixed
        solution = state.solution.improved(reading.found, may_answer, reading.scanned)
        passed = relative_gap(solution.objective, solution.lower_bound, self.null_loss) <= self.tol
        return dataclasses.replace(
            state, solution=solution, done=passed | hopeless | state.giving_up
        )

    def widen(self, state: State, reading: Reading) -> State:
        """After every kernel has been scored, bring in those that are wanted."""
        weight_set, gap = self.problem.weight_set, reading.gap * reading.scale
        point, free = working_set.admit(
            self.pairs, state.point, state.free, reading.found.scores, gap
        )
        grown = reading.scanned & jnp.any(free & ~state.free)
        if weight_set.has_ball and weight_set.region is None:  # All kernels may be alike, or zero.
            grown &= reading.weight_gap > 30 * self.eps * reading.scale
        widened = dataclasses.replace(
            state,
            point=point,
            free=free,
            protected=state.protected | (free & ~state.free & jnp.any(state.free)),
            least_gap=jnp.full_like(gap, jnp.inf),
            landed=jnp.asarray(False),
            landing_gap=self.landing_gap,
        )
        scan_gap = jnp.where(reading.gap > _LAST_SCAN_GAP, _SCAN_FALL * reading.gap, 0)
        return dataclasses.replace(
            select(grown, widened, state),
            scan_gap=jnp.where(reading.scanned, scan_gap, state.scan_gap),
        )

    def move(self, state: State, rows: Rows, reading: Reading) -> State:
        """Take a step; or, if the last one raised E, go half of the way back."""
        widened = state if self.problem.weight_set.is_fixed else self.widen(state, reading)
        moved, anchor, found = self.step(widened, rows, reading), state.anchor, reading.found
        if anchor is None:
            return moved
        products = self.pairs.shares(moved.free) @ (moved.point.slack * moved.point.multiplier)
        ceiling = found.objective + 0.1 * reading.scale * jnp.minimum(reading.gap, 1) + 2 * products
        ceiling += 1e3 * self.eps * reading.scale
        comparable = ~state.landed & jnp.isfinite(found.doubt) & jnp.any(widened.free)
        moved = dataclasses.replace(
            moved,
            anchor=Anchor(widened.point, widened.free, jnp.where(comparable, ceiling, jnp.inf)),
        )
        halfway = jax.tree.map(lambda old, new: (old + new) / 2, anchor.point, state.point)
        back = dataclasses.replace(
            state,
            point=halfway,
            probe=Probe(halfway, state.probe.vanishes),
            free=state.free | anchor.free,
            idle=state.idle + 1,
            solution=moved.solution,
        )
        overshot = (found.objective > anchor.ceiling) & ~state.landed & ~moved.giving_up
        return select(overshot, back, moved)

    def step(self, state: State, rows: Rows, reading: Reading) -> State:
        """Move the interior point, and choose the next probe."""
        pairs, weight_set, found = self.pairs, self.problem.weight_set, reading.found
        gap, absolute_gap = reading.gap, reading.gap * reading.scale
        point, free, missed = state.point, state.free, state.landed
        if not pairs.n_rows:
            point = dataclasses.replace(
                point, t=found.probe.point.t, intercept=found.model.intercept
            )
        best = (absolute_gap < state.least_gap) & ~missed
        recovering = (absolute_gap < state.last_gap) & (state.last_gap > 30 * state.least_gap)
        # While the bound is a small part of the objective, the gap hides its growth.
        recovering |= found.bound.value > 1.2 * jnp.abs(state.last_bound)
        idle = state.idle + ~recovering
        idle = jnp.where(absolute_gap < 0.9 * state.least_gap, 0, idle)
        landing_gap = jnp.where(missed, 0.1 * jnp.minimum(gap, state.gap), state.landing_gap)

        stepped, probe, lands, leaves = point, found.probe, jnp.asarray(False), jnp.zeros_like(free)
        if pairs.n_rows or not weight_set.is_fixed:
            dual = 2 * self.problem.gamma * found.model.coef
            newton = Newton(rows, reading.x, dual, reading.images, found.scores, free)
            moved = advance(newton, point, self.aim(state, reading, landing_gap, idle))
            stepped, lands = moved.point, moved.lands
            vanishes = (moved.trend < 0) | (point.slack == 0)
            if weight_set.is_sparse:
                eligible = free & ~state.protected
                stepped, leaves = working_set.dismiss(pairs, stepped, moved.trend, eligible)
            probe = Probe(select(lands, pairs.landed(moved.end, vanishes), stepped), vanishes)

        # A landing that missed badly is no place to have linearised, so that step is undone.
        sound = jnp.isfinite(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(stepped)))
        sound &= reading.factored
        kept = sound & ~(missed & ~(gap <= 3 * state.gap))
        if weight_set.ball is Ball.NONE:
            kept &= reading.rescale == 1
            point = pairs.with_x(point, point.slack[pairs.x] * reading.rescale)
        point, probe = select(kept, (stepped, probe), (point, Probe(point, state.probe.vanishes)))

        jitter = jnp.where(sound, 1, 30) * state.jitter
        fallback = select(best, found.probe, state.fallback)
        least_gap = jnp.where(best, absolute_gap, state.least_gap)
        n_iter = found.n_iter + 1
        exhausted = missed & (least_gap < 1e-4 * self.tol * reading.scale)
        stalled = (idle >= _PATIENCE) | (jitter > 1e-2) | exhausted
        return dataclasses.replace(
            state,
            point=point,
            probe=select(stalled, fallback, probe),
            landed=lands & kept & ~stalled,
            giving_up=stalled | (n_iter >= self.max_iter),
            stale=jnp.any(free) | (reading.rescale != 1),
            free=free & ~(leaves & kept),
            fallback=fallback,
            gap=jnp.where(missed, jnp.minimum(gap, state.gap), gap),
            least_gap=jnp.where(reading.rescale == 1, least_gap, jnp.inf),
            last_gap=absolute_gap,
            last_bound=found.bound.value,
            idle=idle,
            landing_gap=landing_gap,
            jitter=jitter,
            solution=dataclasses.replace(state.solution, n_iter=n_iter),
        )

    def aim(self, state: State, reading: Reading, landing_gap: jax.Array, idle: jax.Array) -> Aim:
        gap, scale = reading.gap, reading.scale
        near = (gap <= landing_gap) | ((idle > 2) & (idle % 3 == 0) & (gap < 1e-2))
        may_land = near & (reading.scanned | jnp.any(state.free))
        # Under a heavy penalty the weights hardly matter to the gap, but their zeros still do.
        value = reading.found.model.weights @ reading.found.scores / scale
        thorough = gap <= 1e-3 * jnp.minimum(self.tol, value)
        lag = _LAG if self.pairs.n_rows else jnp.minimum(_SQUARE_LAG, jnp.sqrt(gap))
        must_land = may_land & (thorough | (idle > 1))
        floor = lag * jnp.minimum(reading.distance, state.least_gap)
        if self.problem.weight_set.ball is Ball.NONE:
            # As priced weights all vanish, so does `distance`, though c may still be far off.
            # That takes a high price. At a low one, the gap is too loose to steer by.
            restarted = jnp.all(state.protected) & (self.first_cost > _HIGH_PRICE * self.null_loss)
            floor = jnp.where(restarted, _RESTARTED_LAG * gap * scale, floor)
        clearance = self.pairs.clearing(state.point, 2 * reading.error)
        return Aim(floor, may_land, must_land, 0.01 * self.tol * scale, clearance)
