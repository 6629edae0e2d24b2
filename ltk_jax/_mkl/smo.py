"""One stored kernel and a loss with kinks, on a CPU: sequential minimal optimisation.

A step moves two of the dual's variables by opposite amounts, chosen by the second-order rule of
Fan, Chen and Lin (2005). A round steps among the variables that may still move, and one product
with K then certifies it. It gives up if a round costs a third of what the interior point would.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import finite
from ltk_jax._duality.bound import image_rounding
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._numerics.scalar_loops import at, put
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._stored import StoredKernels

_FEWEST_ROWS = 200
_VISITS = 1 / 40  # The interior point costs about this times m^2 (m + 100) visits to a variable.
_REDUCTION = 0.05  # the share of the violation that a round leaves
_MOST_ROUNDS = 30
_FIRST = np.int32(0)


def suits(kernels: KernelOperator, risk: Risk) -> bool:
    is_plain = risk.has_kinks and risk.basis is None and risk.y.shape[1] == 1
    is_single = isinstance(kernels, StoredKernels) and kernels.shape[0] == 1
    return is_plain and is_single and len(risk.y) >= _FEWEST_ROWS


class _Variables(NamedTuple):
    """Each piece's part of c, and one more with a kernel of zero, which may free c's sum.

    Attributes:
        row, factor: The kernel between two variables is their factors times their rows' entry.
    """

    low: jax.Array
    high: jax.Array
    row: jax.Array
    factor: jax.Array
    diagonal: jax.Array


def _steps(
    K: jax.Array, fixed: _Variables, x: Any, slope: Any, count: Any, goal: Any, most: Any
) -> tuple[jax.Array, Any]:
    """The first `count` of x once their slopes differ by at most `goal`; and the steps taken."""
    low, high, row, factor, diagonal = fixed
    zero, worst = jnp.zeros_like(goal), jnp.full_like(goal, -jnp.inf)
    least_curvature = zero + jnp.finfo(goal.dtype).eps

    def entry(i: jax.Array, k: jax.Array) -> jax.Array:
        return at(K, at(row, i), at(row, k)) * at(factor, k)

    def curvature(i: jax.Array, k: jax.Array) -> jax.Array:
        cross = 2 * at(factor, i) * entry(i, k)
        return lax.max(at(diagonal, i) + at(diagonal, k) - cross, least_curvature)

    def higher(best: Any, value: jax.Array, k: jax.Array) -> Any:
        return lax.max(best[0], value), lax.select(value > best[0], k, best[1])

    def step(state: Any) -> Any:
        x, slope, (top, i), _, n_steps = state

        def partner(k: jax.Array, best: Any) -> Any:
            excess = lax.select(at(x, k) > at(low, k), top - at(slope, k), zero)
            return higher(best, lax.select(excess > goal, excess**2 / curvature(i, k), zero), k)

        gain, j = lax.fori_loop(_FIRST, count, partner, (zero, i))
        up, down, ceiling, floor = at(x, i), at(x, j), at(high, i), at(low, j)
        move = lax.min((top - at(slope, j)) / curvature(i, j), lax.min(ceiling - up, down - floor))
        x = put(x, lax.select(move < ceiling - up, up + move, ceiling), i)
        x = put(x, lax.select(move < down - floor, down - move, floor), j)
        pulls = move * at(factor, i), move * at(factor, j)

        def update(k: jax.Array, state: Any) -> Any:
            value = at(state[0], k) - (pulls[0] * entry(i, k) - pulls[1] * entry(j, k))
            slope = put(state[0], value, k)
            return slope, higher(
                state[1], lax.select(at(x, k) < at(high, k), at(slope, k), worst), k
            )

        slope, best = lax.fori_loop(_FIRST, count, update, (slope, (worst, i)))
        return x, slope, best, gain > 0, n_steps + 1

    rising = jnp.where((x < high) & (jnp.arange(len(x)) < count), slope, worst)
    first = x, slope, (jnp.max(rising), lax.argmax(rising, 0, np.int32)), count > 0, _FIRST
    last = lax.while_loop(lambda state: state[3] & (state[4] < most), step, first)
    return last[0], last[4]


def solve(
    problem: MKLProblem, tol: jax.Array, max_iter: jax.Array, warm: Model
) -> tuple[Solution, jax.Array]:
    """The last solution, and the number of rounds."""
    risk, gamma, kernels, m = problem.risk, problem.gamma, problem.kernels, len(problem.risk.y)
    (sign, gain, lower, upper), one = risk.pieces, jnp.ones(1, tol.dtype)
    K, unit = kernels.members.grams[0], kernels.unit  # type: ignore[attr-defined]
    scale, diagonals = sign * risk.weight / (2 * gamma), kernels.diagonals()
    room = 0 if risk.fit_intercept else jnp.inf
    whole = jnp.asarray(_VISITS * m**2 * (m + 100), tol.dtype)

    def listed(per_piece: Any, last: Any) -> jax.Array:
        values = jnp.broadcast_to(per_piece, sign.shape).ravel()
        return jnp.append(values, jnp.asarray(last, values.dtype))

    low = listed(jnp.minimum(scale * lower, scale * upper), -room)
    high = listed(jnp.maximum(scale * lower, scale * upper), room)
    rows = listed(np.arange(m, dtype="int32")[:, None], 0)
    fixed = _Variables(low, high, rows, listed(1 / unit, 0), listed(diagonals.T, 0))

    def assessed(x: jax.Array) -> tuple[Solution, jax.Array, jax.Array, jax.Array]:
        """With the slopes: all, the most where x may rise, and the least where it may fall."""
        coef = risk.feasible(2 * gamma * x[:-1].reshape(sign.shape).sum(axis=0)) / (2 * gamma)
        images = kernels.apply(coef)
        slope, scores = listed(sign * gain - images[0], 0), problem.scores(coef, images)
        top = jnp.max(slope, where=x < high, initial=-jnp.inf)
        bottom = jnp.min(slope, where=x > low, initial=jnp.inf)
        intercept = one * finite((top + bottom) / 2) * risk.fit_intercept
        z = images[0] + intercept
        found = problem.unsolved(one, coef, intercept)._replace(
            fitted=images[0],
            scores=scores,
            objective=risk.value(z) + scores[0],
            rounding=risk.kink_rounding(z, image_rounding(coef, diagonals[0])),
            bound=problem.bound(coef, scores, diagonals, one[:0]),
        )
        return found, slope, top, bottom

    def advance(state: Any) -> Any:
        x, _, _, budget, n_rounds = state
        found, slope, top, bottom = assessed(x)
        gap = problem.gap(found)
        goes_on = (gap > tol) & (budget > 0) & (n_rounds < jnp.minimum(max_iter, _MOST_ROUNDS))
        is_live = ((x < high) & (slope > bottom)) | ((x > low) & (slope < top))
        order, count = jnp.argsort(~is_live), jnp.sum(is_live & goes_on, dtype="int32")
        goal = (top - bottom) * jnp.maximum(_REDUCTION, 0.3 * tol / gap)
        most = jnp.minimum(whole / 3 / jnp.maximum(count, 1), 2**30).astype("int32")
        live = jax.tree.map(lambda each: each[order], fixed)
        moved, n_steps = _steps(K, live, x[order], slope[order], count, goal, most)
        budget = (budget - n_steps.astype(budget.dtype) * count) * (n_steps < most)
        return x.at[order].set(moved), found, goes_on, budget, n_rounds + goes_on

    start = listed(scale * risk.split(risk.feasible(2 * gamma * finite(warm.coef))), 0)
    near = 1 - 100 * jnp.finfo(tol.dtype).eps  # Balancing leaves c a little short of its bounds.
    start = jnp.where(start > near * high, high, jnp.where(start < near * low, low, start))
    blank = problem.unsolved(one, 0 * risk.y, risk.zero_intercept())
    first = start, blank, jnp.asarray(True), whole, 0 * max_iter
    _, found, _, _, n_rounds = lax.while_loop(lambda state: state[2], advance, first)
    return found, n_rounds
