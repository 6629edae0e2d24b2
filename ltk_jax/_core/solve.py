"""The interior-point iteration that solves a `Problem`.

1. With the weights held still, solve roughly for the dual variable. This reads no kernel twice.
2. Take Mehrotra steps on both together. Kernels that are clearly on their way out leave the
   working set, and an occasional pass over all of them brings back any that left wrongly.
3. When the gap is small and it is clear which slacks vanish, step to where they are exactly zero,
   and certify that trial over every kernel. If it falls short, go on from the interior.
"""

import dataclasses
import os

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._core.newton import Pairs, Point, linearise, reach
from ltk_jax._core.operator import Gram
from ltk_jax._core.problem import Problem
from ltk_jax._core.start import K, Model, admit, starting_point, starting_weights
from ltk_jax._jax import divide, pytree, select
from ltk_jax._result import Status, relative_gap

_ROUGH_GAP = K("ROUGH", 0.3)  # where stage 1 ends
_BOUNDARY_FRACTION = K("TAU", 0.99)
_PATIENCE = 12  # iterations without progress that count as a stall


@pytree
class Solution:
    """A model, with what certifies it and what its derivatives need.

    `vanishes` marks the pairs whose slack is zero at the optimum. `shortfall` is the status to
    report if the gap is above the tolerance.
    """

    model: Model
    fitted: jax.Array
    scores: jax.Array
    objective: jax.Array
    lower_bound: jax.Array
    vanishes: jax.Array
    shortfall: jax.Array
    n_iter: jax.Array


@pytree
class _Candidate:
    point: Point
    vanishes: jax.Array


@pytree
class _State:
    point: Point
    gram: Gram
    free: jax.Array  # the working set; empty during stage 1
    protected: jax.Array  # kernels that came back, and so may not leave again
    trial: _Candidate
    trying: jax.Array
    giving_up: jax.Array
    fallback: _Candidate  # the interior point with the least gap
    least_gap: jax.Array
    idle: jax.Array
    target: jax.Array  # the relative gap at which to make a trial
    next_scan: jax.Array  # the relative gap at which to score every kernel
    jitter: jax.Array
    solution: Solution
    done: jax.Array


def solve(
    problem: Problem, tol: jax.Array, max_iter: jax.Array, warm: Model | None = None
) -> tuple[Solution, Gram, Gram]:
    """Solve to a relative gap of `tol`. Also returns the first and last combinations, for checking."""
    problem, tol, warm = lax.stop_gradient((problem, tol, warm))
    run = _Run(problem, tol, max_iter)
    first = run.start(warm)
    last = lax.while_loop(lambda state: ~state.done, run.iterate, first)
    return last.solution, first.gram, last.gram


class _Run:
    """What stays constant during a solve, and the parts of one iteration."""

    def __init__(self, problem: Problem, tol: jax.Array, max_iter: jax.Array) -> None:
        self.problem, self.tol, self.max_iter = problem, tol, max_iter
        self.pairs = Pairs(problem)
        self.diagonals = problem.kernels.diagonals()
        self.null_loss = problem.risk.null_value()
        self.eps = float(jnp.finfo(tol.dtype).eps)

    def start(self, warm: Model | None) -> _State:
        weights = starting_weights(self.problem, warm)
        gram = self.problem.kernels.combine(weights)
        point = starting_point(self.pairs, weights, gram, warm)
        candidate = _Candidate(point, jnp.zeros(point.slack.shape, bool))
        no, none = jnp.asarray(False), jnp.zeros(weights.shape, bool)
        zero, count = jnp.zeros_like(self.tol), jnp.zeros((), jnp.int32)
        model = Model(weights, jnp.zeros_like(point.t[0]), point.intercept)
        return _State(
            point=point,
            gram=gram,
            free=none,
            protected=none,
            trial=candidate,
            trying=no,
            giving_up=no,
            fallback=candidate,
            least_gap=zero + jnp.inf,
            idle=count,
            target=self.tol * K("TARGET", 1),
            next_scan=zero,
            jitter=zero + self.eps,
            solution=Solution(
                model,
                model.coef,
                0 * weights,
                zero + jnp.nan,
                zero + jnp.nan,
                candidate.vanishes,
                count,
                count,
            ),
            done=no,
        )

    def iterate(self, state: _State) -> _State:
        problem, risk, weight_set = self.problem, self.problem.risk, self.problem.weight_set
        point = select(state.trying, state.trial.point, state.point)
        weights, dual = point.slack[self.pairs.weights], risk.join(point.t)
        weights = jnp.where(state.trying, weight_set.feasible(weights), weights)
        dual = jnp.where(state.trying, risk.feasible(dual), dual)
        model = Model(weights, dual / (2 * problem.gamma), point.intercept)

        held = ~jnp.any(state.free)
        gram = state.gram
        if not weight_set.is_fixed:
            gram = lax.cond(held, lambda: state.gram, lambda: problem.kernels.combine(weights))
        fitted = gram.apply(model.coef)
        z = fitted + model.intercept
        objective = problem.objective(model.coef, fitted, model.intercept)
        row_gap = jnp.abs(risk.value(z) + jnp.vdot(dual, z) - risk.dual_value(dual))
        row_gap += jnp.sum(jnp.abs(model.intercept * jnp.sum(dual, axis=0)))
        scale = jnp.maximum(objective, self.eps * self.null_loss)

        scan = jnp.where(
            held, row_gap <= _ROUGH_GAP * scale, state.least_gap < state.next_scan * scale
        )
        scan = state.trying | (scan & (not weight_set.is_fixed))
        images = problem.kernels.apply(model.coef, state.free | scan)
        scores = problem.scores(model.coef, images)
        weight_gap = jnp.abs(weight_set.support(scores) - weights @ scores)
        gap = row_gap + weight_gap

        state = dataclasses.replace(state, gram=gram)
        state = self.record(state, model, fitted, scores, objective)
        state = self.widen(state, scan & (weight_gap > self.eps * scale * 10), scores, gap, scale)
        moved = state.point.slack[self.pairs.weights] - weights
        z += jnp.tensordot(moved, images, 1)
        usable = jnp.any(state.free) | scan | weight_set.is_fixed
        if os.environ.get("TRACE"):
            jax.debug.print(
                "{} try {} scan {} free {} obj {:.8e} row {:.1e} wt {:.1e} jit {:.0e} lb {:.8e}",
                state.solution.n_iter,
                state.trying,
                scan,
                state.free.sum(),
                objective,
                row_gap / scale,
                weight_gap / scale,
                state.jitter,
                state.solution.lower_bound,
                ordered=True,
            )
        return lax.cond(
            state.trying | state.done,
            lambda: dataclasses.replace(
                state, trying=state.giving_up & ~state.done, target=state.target * 0.03
            ),
            lambda: self.step(state, images, z, gap, scale, usable),
        )

    def record(
        self,
        state: _State,
        model: Model,
        fitted: jax.Array,
        scores: jax.Array,
        objective: jax.Array,
    ) -> _State:
        """Certify a trial, keep it if it is the best so far, and decide whether to stop."""
        problem, old = self.problem, state.solution
        bound = problem.lower_bound(model.coef, scores, self.diagonals)
        indefinite = problem.reveals_indefinite(model.coef, scores, self.diagonals)
        better = state.trying & ~(old.objective - old.lower_bound <= objective - bound)
        better &= jnp.isfinite(objective - bound) | jnp.isnan(old.objective)
        shortfall = jnp.where(old.n_iter >= self.max_iter, Status.MAX_ITER, Status.STALLED)
        shortfall = jnp.where(indefinite, Status.NOT_PSD, shortfall).astype(jnp.int32)
        new = Solution(
            model, fitted, scores, objective, bound, state.trial.vanishes, shortfall, old.n_iter
        )
        solution = dataclasses.replace(select(better, new, old), shortfall=shortfall)
        passed = relative_gap(solution.objective, solution.lower_bound, self.null_loss) <= self.tol
        done = passed | indefinite | (state.trying & state.giving_up)
        return dataclasses.replace(state, solution=solution, done=done)

    def widen(
        self, state: _State, scanned: jax.Array, scores: jax.Array, gap: jax.Array, scale: jax.Array
    ) -> _State:
        """After every kernel has been scored, bring in those that are wanted."""
        if self.problem.weight_set.is_fixed:
            return state
        mu = self.mu(state.point, state.free)
        point, free = admit(self.pairs, state.point, state.free, scores, mu)
        grown = scanned & jnp.any(free & ~state.free)
        widened = dataclasses.replace(
            state,
            point=point,
            free=free,
            protected=state.protected | (free & ~state.free & jnp.any(state.free)),
            least_gap=jnp.full_like(gap, jnp.inf),
            idle=0 * state.idle,
            target=self.tol * K("TARGET", 1) / jnp.where(state.trying, 0.03, 1),
        )
        state = select(
            grown, dataclasses.replace(widened, gram=None), dataclasses.replace(state, gram=None)
        )
        next_scan = jnp.where(gap / scale > K("SCANSTOP", 1e-2), K("SCAN", 1e-3), 0)
        return dataclasses.replace(
            state,
            gram=widened.gram,
            next_scan=jnp.where(scanned, next_scan, state.next_scan).astype(gap.dtype),
        )

    def mu(self, point: Point, free: jax.Array) -> jax.Array:
        """The mean product of a pair."""
        shares = self.pairs.shares(free)
        return divide(shares @ (point.slack * point.multiplier), shares @ self.pairs.barriers(free))

    def step(
        self,
        state: _State,
        images: jax.Array,
        z: jax.Array,
        gap: jax.Array,
        scale: jax.Array,
        usable: jax.Array,
    ) -> _State:
        pairs, point, free = self.pairs, state.point, state.free
        direction = linearise(pairs, point, state.gram, images, z, free, state.jitter)
        barriers = pairs.barriers(free)
        count = pairs.shares(free) @ barriers
        products = point.slack * point.multiplier

        affine = direction(-products)
        affine_length = jnp.minimum(reach(point, affine), 1)
        mu = self.mu(point, free)
        centring = divide(self.mu(point.moved(affine, affine_length), free), mu) ** K("POW", 3)
        # The equations are not linear, so the gap can lag behind mu. Then mu must wait for it.
        floor = K("FLOOR", 0.01) * divide(gap, count)
        goal = jnp.maximum(
            centring * mu, jnp.minimum(floor, jnp.where(state.idle == 0, K("UP", 10), 1) * mu)
        )

        # Tapia's indicator: near -1 where the slack vanishes, and +1 where the multiplier does.
        trend = divide(affine.slack, point.slack) - divide(affine.multiplier, point.multiplier)
        vanishes = (trend < 0) | (point.slack == 0)
        clear = jnp.all((jnp.abs(trend) > K("CLEAR", 0.5)) | (barriers == 0))
        ready = usable & (
            gap <= state.target * scale * jnp.where(clear | (state.idle > 1), 1, 1e-3)
        )
        # The other slacks keep a little room, so that a hinge's margins stay above 1.
        landing = jnp.where(vanishes, 0, jnp.minimum(mu, 0.01 * divide(self.tol * scale, count)))
        goal = jnp.where(ready, landing, goal) * barriers
        second = jnp.where(affine_length < K("SHORT", 0.1), affine_length, 1)
        full = direction(goal - products - second * affine.slack * affine.multiplier)
        length = jnp.minimum(_BOUNDARY_FRACTION * reach(point, full), 1)
        stepped = point.moved(full, length)
        if os.environ.get("TRACE"):
            jax.debug.print(
                "        mu*N {:.1e} aff {:.2f} len {:.3f} sig {:.1e} clear {}",
                mu * count / scale,
                affine_length,
                length,
                centring,
                clear,
                ordered=True,
            )

        if self.problem.weight_set.is_simplex:
            weights = stepped.slack[pairs.weights]
            excess = stepped.multiplier[pairs.weights] / stepped.multiplier[-1]
            leaves = free & ~state.protected & (trend[pairs.weights] < -K("TREND", 0.3))
            leaves &= (weights < K("DROP", 0.01) * excess) & (weights < jnp.max(weights))
            kept = jnp.where(leaves, 0, weights)
            kept *= jnp.sum(weights) / jnp.sum(kept)
            stepped = dataclasses.replace(stepped, slack=stepped.slack.at[pairs.weights].set(kept))
            free = free & ~leaves

        sound = jnp.isfinite(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(stepped)))
        idle = jnp.where(gap < 0.9 * state.least_gap, 0, state.idle + 1)
        fallback = select(gap < state.least_gap, _Candidate(point, vanishes), state.fallback)
        n_iter = state.solution.n_iter
        giving_up = (idle >= _PATIENCE) | (n_iter >= self.max_iter) | (state.jitter > 1e-2)
        landed = self.land(point.moved(full, jnp.ones_like(mu)), vanishes & (barriers > 0))
        trial = select(sound, _Candidate(landed, vanishes), _Candidate(point, vanishes))
        return dataclasses.replace(
            state,
            point=select(sound, stepped, point),
            free=jnp.where(sound, free, state.free),
            trial=select(giving_up, fallback, trial),
            trying=giving_up | ready,
            giving_up=giving_up,
            fallback=fallback,
            least_gap=jnp.fmin(gap, state.least_gap),
            idle=idle,
            jitter=jnp.where(sound, 1, 30) * state.jitter,
            solution=dataclasses.replace(state.solution, n_iter=n_iter + ~giving_up),
        )

    def land(self, point: Point, vanishes: jax.Array) -> Point:
        """Put the slacks that vanish at exactly zero."""
        t = point.t
        for reached, bound in zip(self.pairs.rows(vanishes), self.pairs.bounds, strict=True):
            t = jnp.where(reached, bound, t)
        return dataclasses.replace(point, t=t, slack=jnp.where(vanishes, 0, point.slack))
