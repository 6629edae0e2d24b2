"""The rounds of a fit: refit the weights, search for a better kernel, and take it in."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import select
from ltk_jax._continuous import search
from ltk_jax._continuous.mixture import Mixture
from ltk_jax._continuous.problem import Catalogue, Domain
from ltk_jax._continuous.rows import row_model
from ltk_jax._continuous.search import Goal, Peaks
from ltk_jax._continuous.slide import Slide
from ltk_jax._duality.bound import Status, image_rounding, lower_bound, relative_gap
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.problem import MKLProblem, Model
from ltk_jax._mkl.solve import solve
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._stored import StoredKernels

_REFIT_SHARE, _REFIT_STEPS = 1 / 16, 100  # of the tolerance; of the finite solver
_PATIENCE = 6  # rounds without progress that count as a stall
_NEAR = 0.1  # in units over which a kernel changes appreciably, as is the radius
_FIRST_RADIUS, _LARGEST_RADIUS = 1.0, 100.0


class Fitted(NamedTuple):
    """A mixture with its model. `fitted` is K c, and `floor` bounds E over its kernels alone."""

    mixture: Mixture
    coef: jax.Array
    intercept: jax.Array
    fitted: jax.Array
    objective: jax.Array
    floor: jax.Array

    def predictions(self, risk: Risk) -> jax.Array:
        return self.fitted + risk.unpenalised(self.intercept)


class RoundState(NamedTuple):
    """What one round hands to the next. `history` is (rounds, 2): the objective and the gap."""

    best: Fitted
    candidate: Mixture
    newcomer: jax.Array  # the slot that a line search moves towards
    radius: jax.Array  # how far the loss's quadratic model is trusted
    lower_bound: jax.Array
    certified: jax.Array
    least_gap: jax.Array
    idle: jax.Array
    shortfall: jax.Array
    n_iter: jax.Array
    history: jax.Array
    done: jax.Array


@dataclasses.dataclass(frozen=True)
class Rounds:
    """What stays constant during a fit, and the parts of one round."""

    domain: Domain
    risk: Risk
    gamma: jax.Array
    tol: jax.Array
    key: jax.Array
    width: int
    n_starts: int
    max_iter: int
    line_search: bool

    def run(
        self, start: Mixture, coef: jax.Array, intercept: jax.Array, skip: jax.Array
    ) -> RoundState:
        """Fit from `start`. A family that is not finite ends with the shortfall BAD_INPUT."""
        zero, count = jnp.zeros_like(self.tol), jnp.zeros((), jnp.int32)
        first = RoundState(
            best=Fitted(start, coef, intercept, 0 * coef, zero + jnp.inf, zero),
            candidate=start,
            newcomer=jnp.argmax(start.weights),
            radius=zero + (_LARGEST_RADIUS if self.risk.is_square else _FIRST_RADIUS),
            lower_bound=zero,
            certified=jnp.asarray(False),
            least_gap=zero + jnp.inf,
            idle=count,
            shortfall=count,
            n_iter=count,
            history=jnp.zeros((self.max_iter + 1, 2), zero.dtype),
            done=skip,
        )
        return lax.while_loop(lambda state: ~state.done, self._round, first)

    def _gap(self, objective: jax.Array, bound: jax.Array) -> jax.Array:
        return relative_gap(objective, bound, self.risk.null_value())

    def _diagonal(self, mixture: Mixture) -> jax.Array:
        return mixture.weights @ mixture.kernels(self.domain, len(self.risk.y)).diagonals()

    def _round(self, state: RoundState) -> RoundState:
        domain, old, tol = self.domain, state.best, self.tol
        refitted, indefinite = self._refit(state)
        noise = jnp.minimum(refitted.objective - refitted.floor, _REFIT_SHARE * tol * old.objective)
        accepted = (state.n_iter == 0) | (refitted.objective <= old.objective + noise)
        best = select(accepted, refitted, old)
        moved = domain.separation(state.candidate.positions, old.mixture.positions)
        moved = jnp.minimum(jnp.max(moved * old.mixture.in_use), state.radius)
        radius = jnp.where(accepted, jnp.clip(2 * moved, state.radius, _LARGEST_RADIUS), moved / 4)

        slack = tol * best.objective / self.gamma  # the tolerance, in units of c'G c
        level, dual = jnp.vdot(best.coef, best.fitted), 2 * self.gamma * best.coef

        def found_bound(peaks: Peaks) -> jax.Array:
            top = jnp.max(peaks.values)
            return jnp.minimum(lower_bound(self.risk, dual, self.gamma * top), best.floor)

        goal = Goal(level, slack, jnp.minimum(state.least_gap, 1) * level)
        peaks, ceiling = self._explore(best, goal, state.n_iter)
        gap, gain = self._gap(best.objective, found_bound(peaks)), old.objective - best.objective
        progress = (gap < 0.9 * state.least_gap) | (gain > 0.01 * gap * best.objective)
        whole = isinstance(domain.chart, Catalogue) and len(peaks.values) <= len(old.mixture.in_use)
        full = jnp.all(best.mixture.in_use) & (not whole)
        if self.line_search:
            progress |= gain > 0
        idle = jnp.where(progress, 0, state.idle + 1)
        broken = jnp.any(jnp.isnan(peaks.values))
        stuck = idle >= jnp.where(full, 2, _PATIENCE)
        last = stuck | broken | indefinite | (state.n_iter >= self.max_iter)

        if search.has_few_rates(domain):
            unproven = Peaks(peaks.positions, peaks.values - jnp.inf), ceiling
            proven, ceiling = lax.cond(
                last | (gap <= tol) | (idle > 1),
                lambda: search.prove(domain, best.coef, self.width, slack / 4),
                lambda: unproven,
            )
            peaks = peaks.plus(proven)
        found, proved = found_bound(peaks), lower_bound(self.risk, dual, self.gamma * ceiling)
        error = image_rounding(best.coef, self._diagonal(best.mixture))
        proved -= self.risk.kink_rounding(best.predictions(self.risk), error)
        gap, proved_gap = self._gap(best.objective, found), self._gap(best.objective, proved)
        # A proof that rounding has made much looser than the search is not the one to report.
        certified = proved_gap <= jnp.maximum(tol, 2 * gap)
        certified |= proved_gap - gap <= tol / 2
        gap = jnp.where(certified, proved_gap, gap)

        shortfall = jnp.select(
            [broken, indefinite, full, stuck],
            [Status.BAD_INPUT, Status.NOT_PSD, Status.MAX_KERNELS, Status.STALLED],
            Status.MAX_ITER,
        )
        later = jnp.arange(self.max_iter + 1)[:, None] >= state.n_iter
        state = state._replace(
            best=best,
            radius=radius,
            lower_bound=jnp.where(certified, proved, found),
            certified=certified,
            least_gap=jnp.minimum(gap, state.least_gap),
            idle=idle,
            shortfall=shortfall.astype(jnp.int32),
            history=jnp.where(later, jnp.stack([best.objective, gap]), state.history),
            done=last | ~(gap > tol),
        )
        return lax.cond(state.done, lambda: state, lambda: self._propose(state, peaks, level, gap))

    def _refit(self, state: RoundState) -> tuple[Fitted, jax.Array]:
        """The best weights for the candidate's kernels, and their model."""
        mixture, best = state.candidate, state.best
        slots = mixture.kernels(self.domain, len(best.coef))
        kernels: KernelOperator
        if self.line_search:
            newcomer = self.domain.gram(mixture.positions[state.newcomer])
            kernels = StoredKernels(jnp.stack([slots.combine(mixture.weights).matrix, newcomer]))
            weights = jnp.asarray([0.9, 0.1], slots.dtype)
        else:
            kernels = slots = slots.stored()
            weights = mixture.weights
        one = jnp.ones((), slots.dtype)
        problem = MKLProblem(
            kernels, self.risk, self.gamma, WeightSet(one, 0 * one, len(weights), Ball.SUM)
        )
        warm = Model(weights, best.coef, best.intercept)
        solution = solve(problem, _REFIT_SHARE * self.tol, jnp.int32(_REFIT_STEPS), warm)[0]
        model, weights = solution.model, solution.model.weights
        if self.line_search:
            weights = (weights[0] * mixture.weights).at[state.newcomer].add(weights[1])
        weights = jnp.where(mixture.in_use, weights, 0)
        # Empty slots get weight only when c'G c is 0 throughout, and then any weights will do.
        weights = jnp.where(jnp.any(weights > 0), weights / jnp.sum(weights), mixture.weights)
        images = slots.apply(model.coef, weights > 0)
        mixture = mixture._replace(weights=weights).pruned(images).thinned(images)
        fitted = jnp.tensordot(mixture.weights, images, 1)
        objective = problem.risk.value(fitted + self.risk.unpenalised(model.intercept))
        objective += problem.gamma * jnp.vdot(model.coef, fitted)
        result = Fitted(
            mixture, model.coef, model.intercept, fitted, objective, solution.lower_bound
        )
        return result, problem.reveals_indefinite(model.coef, solution.scores)

    def _explore(self, best: Fitted, goal: Goal, turn: jax.Array) -> tuple[Peaks, jax.Array]:
        """Some peaks, and a bound over the whole family, or infinity."""
        domain, unknown = self.domain, jnp.full_like(goal.level, jnp.inf)
        if isinstance(domain.chart, Catalogue):
            return search.enumerate_all(domain, best.coef)
        if search.has_few_rates(domain):
            return search.survey(domain, best.coef), unknown
        key, (kept, _, in_use) = jax.random.fold_in(self.key, turn), best.mixture
        return search.climb_past(goal, domain, best.coef, key, self.n_starts, kept, in_use), unknown

    def _propose(
        self, state: RoundState, peaks: Peaks, level: jax.Array, gap: jax.Array
    ) -> RoundState:
        """The next round's kernels: with the peaks that beat the kept ones, and all moved."""
        domain, best, zero = self.domain, state.best, jnp.zeros_like(level)
        state = state._replace(n_iter=state.n_iter + 1)
        if self.line_search:
            peak = jax.tree.map(lambda x: x[jnp.argmax(peaks.values), None], peaks)
            mixture = best.mixture.joined(domain, peak, level, zero, 1)
            distances = domain.separation(mixture.positions, peak.positions)
            nearest = jnp.argmin(jnp.where(mixture.in_use, distances, jnp.inf))
            return state._replace(candidate=mixture, newcomer=nearest)
        if isinstance(domain.chart, Catalogue):
            slots = len(best.mixture.weights)
            return state._replace(candidate=best.mixture.joined(domain, peaks, level, zero, slots))

        near = _NEAR * jnp.minimum(state.radius, 1) * 0.1 ** state.idle.astype(level.dtype)
        mixture = best.mixture.joined(domain, peaks, level, near, search.PEAKS)
        diagonal = self._diagonal(mixture)
        model = row_model(self.risk, self.gamma, best.coef, best.predictions(self.risk), diagonal)
        slack = best.objective * jnp.maximum(self.tol / 100, jnp.minimum(gap, 1) ** 2 / 1e4)
        slide = Slide(domain, model, self.gamma, self.risk, self.gamma * level, slack)
        return state._replace(candidate=slide.run(mixture, state.radius, near))
