"""Newton's method on the weights, for the square loss and a ball.

The loss gives c in closed form, so E is a smooth function of the weights alone. An iteration:

1. Factors the combined kernel, and evaluates E, the scores and the bound.
2. Minimises a quadratic model of -1 / E over the ball, by a small interior-point method that
   reads no kernel. E falls like 1 / lambda, so its own Newton steps would be short.
3. Sets to zero the weights that the model rejects: a few along the way, and all near the end.

A step that raises E is halved. With one kernel, or p = inf, only the first part is left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.pytrees import select
from ltk_jax._duality.rows import RowSystem
from ltk_jax._mkl import working_set
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax._mkl.weight_system import JITTER_GROWTH, MOST_JITTER, WeightSystem

# Iterations without progress that count as a stall. Each may halve a step.
_PATIENCE = 10
# The model is solved to this share of what can be gained, or closer once convergence is quadratic.
_ACCURACY = 0.1
# The last step is solved to this share of the tolerance, which makes its zeros plain.
_LAST_ACCURACY = 1e-4
_MODEL_STEPS = 40  # enough to gain sixteen digits


class _NewtonState(NamedTuple):
    """The weights to evaluate next are `interior`, less any zeros if `on_boundary`."""

    weights: jax.Array
    interior: jax.Array
    on_boundary: jax.Array
    scans: jax.Array
    returned: jax.Array  # the kernels that left the working set and came back
    base: jax.Array  # where the step began
    base_objective: jax.Array
    base_gap: jax.Array
    jitter: jax.Array
    idle: jax.Array
    best: Solution
    n_iter: jax.Array
    done: jax.Array
    decomposition: jax.Array | None


def solve(
    problem: MKLProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None,
    enough: jax.Array | None,
) -> tuple[Solution, jax.Array]:
    """The best solution met, and the number of steps."""
    kernels, weight_set = problem.kernels, problem.weight_set
    risk, gamma = problem.risk, problem.gamma
    eps, diagonals = float(jnp.finfo(tol.dtype).eps), kernels.diagonals()
    goal = jnp.maximum(tol, 100 * eps)

    is_cold = warm is None or ~jnp.any(warm.weights > 0)

    def iterate(state: _NewtonState) -> _NewtonState:
        weights, (_, coef, intercept) = state.weights, state.best.model
        gram = kernels.combine(weights)
        rows = RowSystem(gram, 2 * risk.weight, gamma, risk, state.jitter)
        # c is found as a correction, so that repeating an evaluation refines it.
        residual = risk.y - gram.apply(coef) - risk.unpenalised(intercept)
        residual -= divide(gamma * coef, risk.weight)
        whitened = rows.whiten(jnp.stack([residual, risk.y]))
        da, db = rows.solve(jax.tree.map(lambda both: both[0], whitened))
        factored = jnp.isfinite(jnp.sum(da))
        coef = risk.feasible(2 * gamma * coef + jnp.where(factored, da, 0)) / (2 * gamma)
        intercept += jnp.where(factored, db, 0)

        fitted, last = gram.apply(coef), state.n_iter + 1 >= max_iter
        penalty = gamma * jnp.vdot(coef, fitted)
        objective = risk.value(fitted + risk.unpenalised(intercept)) + penalty
        images, scanned = fitted[None], state.scans | last | weight_set.is_fixed
        if weight_set.n > 1:
            # A scan can certify only if the kernels in use are within the tolerance themselves.
            highest = jnp.where(state.idle > 1, jnp.inf, penalty + 2 * goal * objective)
            highest = jnp.where(state.on_boundary, highest, -jnp.inf)
            live = (state.interior > 0) | scanned
            images, scanned = working_set.read(problem, coef, live, highest)
        scores = problem.scores(coef, images)
        level = weights @ scores
        found = problem.unsolved(weights, coef, intercept)._replace(
            fitted=fitted,
            scores=scores,
            objective=objective,
            # The combined kernel has a rounding of its own, which this difference shows.
            rounding=2 * jnp.abs(penalty - level),
            on_boundary=state.on_boundary,
            bound=problem.bound(coef, scores, diagonals, weights[:0]),
        )
        hopeful = (state.idle < _PATIENCE // 2) & ~last
        best = state.best.improved(found, scanned, tol * hopeful)

        before, after = (each.objective - each.lower_bound for each in (state.best, best))
        advanced = after < 0.9 * before
        advanced |= best.objective < state.best.objective * (1 - goal / 10)
        idle = jnp.where(advanced, 0, state.idle + factored)
        jitter = jnp.where(factored, 1, JITTER_GROWTH) * state.jitter
        done = (problem.gap(best) <= tol) & (best.on_boundary | ~hopeful)
        done |= last | (idle >= _PATIENCE) | (jitter > MOST_JITTER)
        done |= ~jnp.isfinite(level + objective)
        state = state._replace(
            best=best, idle=idle, jitter=jitter, n_iter=state.n_iter + 1, done=done
        )
        if weight_set.is_fixed:
            return state._replace(decomposition=rows.factor.decomposition)

        gap, kept_gap = (
            weight_set.support(each, weights[:0], level)[0] - level
            for each in (scores, jnp.where(state.interior > 0, scores, 0))
        )
        if enough is not None:
            done |= factored & (gap < enough * objective)
        ceiling = state.base_objective * (1 + 1e3 * eps + 0.1 * goal) + 0.1 * state.base_gap
        ceiling += found.rounding
        accepted = factored & (objective <= ceiling)
        # Where the optimal c is not unique, only an interior point finds one that certifies.
        accepted &= ~state.on_boundary | (kept_gap < state.base_gap / 2)

        # Convergence is quadratic, so from here one step is enough.
        is_final = (gap <= 0.1 * jnp.sqrt(goal) * objective) | (idle > 2) & (gap < 0.01 * objective)
        is_first = is_cold & (state.n_iter == 0)
        free = (state.interior > 0) | working_set.promising(scores, level, gap) | is_first
        returned = state.returned | (free & (state.interior == 0) & ~is_first)
        # The Hessian of -1 / E is that of E, without the direction of y.
        white, y = rows.whiten(images).white, whitened.white[1]
        white -= divide(jnp.tensordot(white, y, 2), jnp.vdot(y, y))[:, None, None] * y
        system = WeightSystem(weight_set, white, free, jitter)
        # A tiny weight can hold the gap wide open while little is left to gain. A barrier on the
        # scale of the gap would then keep pushing it away, so the scale is that of the gain.
        is_simplex, curvature, excess = weight_set.p == 1, system.diagonal, scores - level
        gain = jnp.max(excess * jnp.clip(weights + divide(excess, curvature), 0, 1))
        gain = jnp.where(is_simplex, jnp.minimum(gap, gain), gap)
        wanted = jnp.minimum(_ACCURACY, jnp.sqrt(divide(gap, objective))) * gain
        wanted = jnp.where(is_final, jnp.minimum(_LAST_ACCURACY * tol * level, wanted), wanted)
        wanted = jnp.maximum(wanted, 10 * eps * level)
        x, z = _minimise_model(weight_set, system, weights, scores, gap, wanted, accepted & ~done)

        # Taking a weight away moves its score by less than its shortfall z.
        leaves = (x * (curvature + level / working_set.NEGLIGIBLE) < z) & ~returned & is_simplex
        interior = jnp.where(leaves & ~is_final, 0, x)
        vanishes = is_final & (x * (curvature + level) < z) & is_simplex
        retreat = jnp.where(state.on_boundary, state.interior, (state.interior + state.base) / 2)
        interior = jnp.where(accepted, interior, retreat)
        # Until the scores settle, every other step scans, and so does the one after a find.
        unsettled = gap > working_set.UNSETTLED_GAP * objective
        base = select(
            accepted,
            (weights, objective, jnp.minimum(gap, objective)),
            (state.base, state.base_objective, state.base_gap),
        )
        return state._replace(
            weights=weight_set.normalised(jnp.where(accepted & vanishes, 0, interior)),
            interior=interior,
            on_boundary=accepted & is_final,
            scans=(state.on_boundary & scanned) | (unsettled & (~scanned | (gap > kept_gap))),
            returned=returned,
            done=done,
            base=base[0],
            base_objective=base[1],
            base_gap=base[2],
        )

    x, worst = working_set.starting_weights(problem, warm), jnp.full_like(tol, jnp.inf)
    if weight_set.is_sparse and weight_set.n > 2 * working_set.FIRST:
        x = jnp.where(is_cold, weight_set.normalised(x * working_set.first_kernels(len(x))), x)
    yes, no, count = jnp.asarray(True), jnp.asarray(False), jnp.zeros((), jnp.int32)
    best = problem.unsolved(x, jnp.zeros_like(risk.y), risk.zero_intercept())
    fixed, jitter = jnp.asarray(weight_set.is_fixed), jnp.full_like(tol, eps)
    decomposition = None
    if weight_set.is_fixed:
        shape = jax.eval_shape(
            lambda: kernels.combine(x).whitener(risk.weight, jitter).decomposition
        )
        decomposition = jnp.zeros_like(shape)
    first = _NewtonState(
        x, x, fixed, yes, x < 0, x, worst, worst, jitter, count, best, count - 1, no, decomposition
    )
    last = lax.while_loop(lambda state: ~state.done, iterate, first)
    return last.best._replace(decomposition=last.decomposition), last.n_iter


def _minimise_model(
    weight_set: WeightSet,
    system: WeightSystem,
    weights: jax.Array,
    scores: jax.Array,
    gap: jax.Array,
    wanted: jax.Array,
    needed: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Minimise d'H d / 2 - scores'd over x = weights + d on the ball, to a gap of about `wanted`.

    Returns x, and the multipliers z of x >= 0. It follows the central path x z = mu.
    """
    free, level = system.free, weights @ scores
    count = jnp.sum(free, dtype=gap.dtype)
    # Each weight starts where it would be on the path if the others stayed still.
    mu, nu = jnp.maximum(working_set.ENTRY * gap, 10 * wanted) / count, level + gap
    curvature = system.diagonal + level
    pull = curvature * weights + scores - nu * weight_set.normal(weights)
    larger = (jnp.sqrt(pull**2 + 4 * curvature * mu) + jnp.abs(pull)) / 2
    x = weight_set.normalised(free * jnp.where(pull > 0, larger / curvature, mu / larger))
    Point = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]

    def step(point: Point) -> Point:
        x, z, nu, length, residual, turn = point
        mu = jnp.maximum(jnp.clip(1 - length, 0.02, 0.5) * (x @ z), wanted) / count
        normal, barrier = weight_set.normal(x), divide(mu, x)
        gradient = scores - system.apply(x - weights) + barrier
        diagonal = divide(z + weight_set.bend(x, nu, gradient), x)
        sides = jnp.stack([gradient - nu * normal, normal], axis=1)
        direct, border = system.inverse(diagonal, x[:0])(sides).T
        dnu = (normal @ direct - weight_set.room(x)) / (normal @ border)
        dx = direct - dnu * border
        dz = barrier - z - divide(z * dx, x)
        fall = jnp.max(jnp.maximum(divide(-dx, x), divide(-dz, z)))
        length = 1 / jnp.maximum(fall / 0.99, 1)
        moved = x + length * dx, z + length * dz, nu + length * dnu
        return *moved, length, residual * (1 - length), turn + 1

    def goes_on(point: Point) -> jax.Array:
        x, z, _, _, residual, turn = point
        return ((x @ z > 2 * wanted) | (residual > 0.03)) & (turn < _MODEL_STEPS) & needed

    start = x, divide(mu, x), nu, jnp.full_like(nu, 0.9), jnp.ones_like(nu), jnp.int32(0)
    x, z, *_ = lax.while_loop(goes_on, step, start)
    # With every score at zero, any weights will do.
    return jnp.where(jnp.isfinite(x @ z), x, weights), z
