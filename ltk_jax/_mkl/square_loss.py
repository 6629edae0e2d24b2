"""Newton's method on the weights, for the square loss and a ball.

The loss gives c in closed form, so E is a smooth function of the weights alone. An iteration:

1. Factors the combined kernel, and evaluates E, the scores and the bound.
2. Minimises a quadratic model of -1 / E over the ball. E falls like 1 / lambda, so its own Newton
   steps would be short.
3. Sets to zero the weights that the model rejects.

Near the end, a large problem keeps its factor for the next iterations: the chord method. A step
that raises E is halved, and from then on the steps are inexact: they solve the model loosely, and
keep its weights positive until the last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._duality.gram import Gram
from ltk_jax._duality.rows import RowSystem
from ltk_jax._mkl import quadratic_model, working_set
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.ridge import residual
from ltk_jax._mkl.weight_system import JITTER_GROWTH, MOST_JITTER, WeightSystem

# Iterations without progress that count as a stall. Each may halve a step.
_PATIENCE = 10
_MOST_EXACT_STEPS = 10
_MODEL_ERROR = 10  # in the scores, over the square of the relative gap
# An inexact step solves the model to this share of what can be gained, or closer near the end.
_ACCURACY = 0.1
# An exact step is solved to this share of the tolerance, which makes its zeros plain.
_LAST_ACCURACY = 1e-6
# From so many rows, a factor is kept below this relative gap, while the gap falls by this factor.
_CHORD_ROWS, _CHORD_GAP, _CHORD_FALL = 400, 0.01, 0.1


class _Base(NamedTuple):
    """Where a step began."""

    weights: jax.Array
    objective: jax.Array
    gap: jax.Array


class _NewtonState(NamedTuple):
    """The weights to evaluate next are `interior`, less any zeros if `on_boundary`.

    The kernels to read are those where `interior` is positive, or all if it `scans`.
    """

    weights: jax.Array
    interior: jax.Array
    on_boundary: jax.Array
    scans: jax.Array
    returned: jax.Array  # the kernels that left the working set and came back
    base: _Base
    is_exact: jax.Array
    keeps_factors: jax.Array
    jitter: jax.Array
    idle: jax.Array
    best: Solution
    n_iter: jax.Array
    done: jax.Array


class _Guess(NamedTuple):
    """What an evaluation corrects: c, the intercept and K c; and the last factor's `rounding`."""

    coef: jax.Array
    intercept: jax.Array
    fitted: jax.Array
    rounding: jax.Array
    is_chord: jax.Array


class _Reading(NamedTuple):
    """`residual` is that of c's equations, which only a chord step leaves."""

    found: Solution
    images: jax.Array
    residual: jax.Array
    white_y: jax.Array
    scanned: jax.Array
    factored: jax.Array


class _Standing(NamedTuple):
    """The scores that c would give if it left no residual, their mean, and their absolute gaps."""

    scores: jax.Array
    level: jax.Array
    objective: jax.Array
    gap: jax.Array
    kept_gap: jax.Array  # over the working set
    accepted: jax.Array


def solve(
    problem: MKLProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None,
    enough: jax.Array | None,
    ratio: jax.Array | None,
) -> tuple[Solution, jax.Array]:
    """The best solution met, and the number of steps."""
    method = _WeightNewton(problem, tol, max_iter, warm, enough, ratio)
    last = lax.while_loop(lambda state: ~state.done, method.factor, method.start(warm))
    return last.best._replace(outlook=None if ratio is None else last.interior), last.n_iter


class _WeightNewton:
    """What stays constant during a solve, and the parts of one iteration."""

    def __init__(
        self,
        problem: MKLProblem,
        tol: jax.Array,
        max_iter: jax.Array,
        warm: Model | None,
        enough: jax.Array | None,
        ratio: jax.Array | None,
    ) -> None:
        self.problem, self.tol, self.max_iter, self.enough = problem, tol, max_iter, enough
        self.eps, self.diagonals = float(jnp.finfo(tol.dtype).eps), problem.kernels.diagonals()
        self.goal, self.ratio = jnp.maximum(tol, 100 * self.eps), ratio
        self.is_cold = warm is None or ~jnp.any(warm.weights > 0)
        self.has_chords = len(problem.risk.y) >= _CHORD_ROWS

    def start(self, warm: Model | None) -> _NewtonState:
        problem, weight_set, risk = self.problem, self.problem.weight_set, self.problem.risk
        x, worst = working_set.starting_weights(problem, warm), jnp.full_like(self.tol, jnp.inf)
        if weight_set.is_sparse and weight_set.n > 2 * working_set.FIRST:
            few = weight_set.normalised(x * working_set.first_kernels(len(x)))
            x = jnp.where(self.is_cold, few, x)
        return _NewtonState(
            weights=x,
            interior=x,
            on_boundary=jnp.asarray(False),
            # Along a path, the last fit has scanned for this one.
            scans=jnp.asarray(self.ratio is None or self.is_cold | (self.ratio == 1)),
            returned=x < 0,
            base=_Base(x, worst, worst),
            is_exact=jnp.asarray(True),
            keeps_factors=jnp.asarray(True),
            jitter=jnp.full_like(worst, self.eps),
            idle=jnp.int32(0),
            best=problem.unsolved(x, jnp.zeros_like(risk.y), risk.zero_intercept()),
            n_iter=jnp.int32(-1),
            done=jnp.asarray(False),
        )

    def factor(self, state: _NewtonState) -> _NewtonState:
        """The iterations that one factor serves."""
        problem, (_, coef, intercept) = self.problem, state.best.model
        gram, weight = problem.combine(state.weights), problem.risk.weight
        rows = RowSystem(gram, 2 * weight, problem.gamma, problem.risk, state.jitter)
        guess = _Guess(coef, intercept, gram.apply(coef), 0 * self.tol, jnp.asarray(False))
        if self.has_chords:
            return lax.while_loop(
                lambda both: (both[0].n_iter == state.n_iter) | both[1].is_chord,
                lambda both: self.iterate(*both, gram, rows),
                (state, guess),
            )[0]
        return self.iterate(state, guess, gram, rows)[0]

    def iterate(
        self, state: _NewtonState, guess: _Guess, gram: Gram, rows: RowSystem
    ) -> tuple[_NewtonState, _Guess]:
        problem, last = self.problem, state.n_iter + 1 >= self.max_iter
        seen = self.evaluate(state, guess, gram, rows, last)
        hopeful = (state.idle < _PATIENCE // 2) & ~last
        best = state.best.improved(seen.found, seen.scanned, self.tol * hopeful)
        before, after = (each.objective - each.lower_bound for each in (state.best, best))
        advanced = after < 0.9 * before
        advanced |= best.objective < state.best.objective * (1 - self.goal / 10)
        idle = jnp.where(advanced, 0, state.idle + (seen.factored & ~guess.is_chord))
        jitter = jnp.where(seen.factored, 1, JITTER_GROWTH) * state.jitter
        done = (problem.gap(best) <= self.tol) & (best.on_boundary | ~hopeful)
        done |= last | (idle >= _PATIENCE) | (jitter > MOST_JITTER)
        done |= ~jnp.isfinite(state.weights @ seen.found.scores + seen.found.objective)
        state = state._replace(
            best=best, idle=idle, jitter=jitter, n_iter=state.n_iter + 1, done=done
        )
        state, is_chord = self.step(state, seen, rows, guess.is_chord)
        fitted, found = jnp.tensordot(state.weights, seen.images, 1), seen.found
        return state, _Guess(*found.model[1:], fitted, found.rounding, is_chord)

    def evaluate(
        self, state: _NewtonState, guess: _Guess, gram: Gram, rows: RowSystem, last: jax.Array
    ) -> _Reading:
        """c is found as a correction, so that repeating an evaluation refines it."""
        problem, risk, gamma = self.problem, self.problem.risk, self.problem.gamma
        weights, is_chord = state.weights, guess.is_chord
        whitened = rows.whiten(jnp.stack([residual(problem, *guess[:3]), risk.y]))
        da, db = rows.solve(jax.tree.map(lambda both: both[0], whitened))
        factored = jnp.isfinite(jnp.sum(da))
        coef = risk.feasible(2 * gamma * guess.coef + jnp.where(factored, da, 0)) / (2 * gamma)
        intercept, fitted = guess.intercept + jnp.where(factored, db, 0), gram.apply(coef)

        def valued(images: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
            """K c, the objective, c's residual, and whether that is within the tolerance."""
            own, left, is_solved = fitted, jnp.zeros_like(fitted), jnp.asarray(True)
            if self.has_chords:
                own = jnp.where(is_chord, jnp.tensordot(weights, images, 1), fitted)
                left = jnp.where(is_chord, residual(problem, coef, intercept, own), 0)
                size = jnp.linalg.norm(risk.weight * left)
                is_solved = size <= self.goal * gamma * jnp.linalg.norm(coef)
            loss = risk.value(own + risk.unpenalised(intercept))
            return own, loss + gamma * jnp.vdot(coef, own), left, is_solved

        def may_certify(images: jax.Array) -> jax.Array:
            """Only if the kernels in use are within the tolerance themselves."""
            own, objective, _, is_solved = valued(images)
            highest = gamma * jnp.vdot(coef, own) + self.goal * objective
            within = (jnp.max(problem.scores(coef, images)) <= highest) & is_solved
            return state.on_boundary & (within | (state.idle > 1))

        live = (state.interior > 0) | state.scans | last
        images, scanned = working_set.read(problem.kernels, coef, live, may_certify)
        scores, (fitted, objective, left, is_solved) = problem.scores(coef, images), valued(images)
        # The combined kernel has a rounding of its own, which this difference shows.
        rounding = 2 * jnp.abs(gamma * jnp.vdot(coef, fitted) - weights @ scores)
        error = problem.image_rounding(Model(weights, coef, intercept), fitted, self.diagonals)
        rounding += problem.bend_rounding(2 * risk.weight, error)
        found = problem.unsolved(weights, coef, intercept)._replace(
            fitted=fitted,
            scores=scores,
            objective=objective,
            rounding=jnp.maximum(rounding, guess.rounding),
            on_boundary=state.on_boundary & is_solved,
            bound=problem.bound(coef, scores, self.diagonals, weights[:0]),
        )
        return _Reading(found, images, left, whitened.white[1], scanned, factored)

    def judge(
        self, state: _NewtonState, seen: _Reading, rows: RowSystem
    ) -> tuple[_Standing, jax.Array]:
        """How the last step turned out; and the root of the Hessian of -1 / E."""
        weights, base, y = state.weights, state.base, seen.white_y
        scores, objective = seen.found.scores, seen.found.objective
        if self.has_chords:
            white = rows.whiten(jnp.concatenate([seen.images, seen.residual[None]])).white
            white, scores = white[:-1], scores + jnp.tensordot(white, white[-1], 2)[:-1]
        else:
            white = rows.whiten(seen.images).white
        level = weights @ scores
        gap, kept_gap = (self.gap(x, level) for x in (scores, scores * (state.interior > 0)))
        ceiling = base.objective * (1 + 1e3 * self.eps + 0.1 * self.goal) + seen.found.rounding
        accepted = seen.factored & (objective <= ceiling + 0.1 * base.gap * ~state.is_exact)
        # Where the optimal c is not unique, only an interior point finds one that certifies.
        gained = state.is_exact & (objective < base.objective * (1 - self.goal))
        accepted &= ~state.on_boundary | (kept_gap < base.gap / 2) | gained
        # That Hessian is E's own, without the direction of y.
        white -= divide(jnp.tensordot(white, y, 2), jnp.vdot(y, y))[:, None, None] * y
        return _Standing(scores, level, objective, gap, kept_gap, accepted), white

    def gap(self, scores: jax.Array, level: jax.Array) -> jax.Array:
        return self.problem.weight_set.support(scores, scores[:0], level)[0] - level

    def step(
        self, state: _NewtonState, seen: _Reading, rows: RowSystem, was_chord: jax.Array
    ) -> tuple[_NewtonState, jax.Array]:
        """The next weights, and whether the factor will serve them."""
        weight_set, base, kept = self.problem.weight_set, state.base, state.interior > 0
        standing, white = self.judge(state, seen, rows)
        scores, level, objective, gap, kept_gap, accepted = standing
        relative_gap, done = divide(gap, objective), state.done
        if self.enough is not None:
            done |= seen.factored & (relative_gap < self.enough)
        stays = was_chord | state.on_boundary & ~state.is_exact
        retreat = jnp.where(stays, state.interior, (state.interior + base.weights) / 2)
        is_exact = state.is_exact & (accepted | was_chord) & (state.n_iter < _MOST_EXACT_STEPS)
        state = state._replace(is_exact=is_exact, done=done)

        free = kept | working_set.promising(scores, level, gap) | (seen.scanned & (is_exact | done))
        system = WeightSystem(weight_set, white, free, state.jitter)
        # Convergence is quadratic, so from here one step is enough.
        is_final = relative_gap <= 0.1 * jnp.sqrt(self.goal)
        is_final |= is_exact | (state.idle > 2) & (relative_gap < 0.01)
        x, vanishes, leaves = self.propose(state, standing, system, is_final)
        returned = state.returned | (free & ~kept & (state.n_iter > 0) & ~(is_exact & vanishes))
        interior = jnp.where(accepted | done, jnp.where(leaves & ~returned, 0, x), retreat)

        # Until the scores settle, every other step scans, and so does the one after a find.
        scans = (relative_gap > working_set.UNSETTLED_GAP) & (~seen.scanned | (gap > kept_gap))
        is_slow = was_chord & ~(accepted & (gap < _CHORD_FALL * base.gap))
        state = state._replace(
            weights=weight_set.normalised(jnp.where(accepted & vanishes, 0, interior)),
            interior=interior,
            on_boundary=accepted & is_final,
            scans=scans | (state.on_boundary & seen.scanned & ~is_exact),
            returned=returned,
            base=select(accepted, _Base(state.weights, objective, jnp.fmin(gap, objective)), base),
            keeps_factors=state.keeps_factors & ~is_slow,
        )
        return state, state.keeps_factors & is_exact & ~done & (relative_gap < _CHORD_GAP)

    def propose(
        self, state: _NewtonState, standing: _Standing, system: WeightSystem, is_final: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The model's best weights, those that stand for zeros, and the kernels not to read.

        After the last evaluation, they are the best at gamma times `ratio`.
        """
        weight_set, weights = self.problem.weight_set, state.weights
        (scores, level, objective, gap, _, accepted), is_simplex = standing, weight_set.p == 1
        # A tiny weight can hold the gap wide open while little is left to gain. A barrier on the
        # scale of the gap would then keep pushing it away, so the scale is that of the gain.
        curvature, excess = system.diagonal, scores - level
        gain = jnp.max(excess * jnp.clip(weights + divide(excess, curvature), 0, 1))
        gain = jnp.where(is_simplex, jnp.minimum(gap, gain), gap)
        wanted = jnp.minimum(_ACCURACY, jnp.sqrt(divide(gap, objective))) * gain
        wanted = jnp.where(is_final, jnp.fmin(_LAST_ACCURACY * self.tol * level, wanted), wanted)
        wanted = jnp.maximum(wanted, 10 * self.eps * level)

        secular, needed = quadratic_model.secular_scores(scores, level), accepted & ~state.done
        scores = jnp.where(state.is_exact & is_simplex, secular, scores)
        if self.ratio is not None:  # To first order, a factor on gamma acts as one on the weights.
            scores += state.done * (self.ratio - 1) * system.apply(weights)
            needed |= state.done & (self.ratio != 1)
        gap = jnp.maximum(gap, self.gap(scores, level))
        x, z = quadratic_model.minimise(weight_set, system, weights, scores, gap, wanted, needed)

        # Taking a weight away moves its score by less than its shortfall z.
        vanishes = is_final & (x * (curvature + level) < z) & is_simplex
        small = (x * (curvature + level / working_set.NEGLIGIBLE) < z) & is_simplex & ~is_final
        doubt = _MODEL_ERROR * divide(gap, objective) ** 2 * level
        far = vanishes & ~working_set.promising(level - z, level, doubt)
        return x, vanishes, jnp.where(state.is_exact, far, small)
