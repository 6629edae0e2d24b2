"""Many kernels, of which few are kept: solve on some, scan all, and bring in the best.

A round costs one scan, and steps that factor nothing larger than the working set. The early rounds
are solved roughly. Only a scan's bound is reported, so it covers every kernel. Since
sqrt(c'K c) is a seminorm, a scan near the last one need not read the kernels that scored far below.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, finite, root
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl import working_set
from ltk_jax._mkl.problem import MKLProblem, Model, Solution
from ltk_jax._mkl.solve import solve, uses_newton
from ltk_jax._mkl.weight_set import WeightSet
from ltk_jax.operators._psd import psd_tolerance
from ltk_jax.operators._subset import KernelSubset

_CAPACITY = 128
_JOINERS = 48  # A round adds this many, or as many as it keeps if that is more.
MOST_KEPT = _CAPACITY - 16
# Rounds pay above so many kernels. Newton's method sheds its own after one step, so it needs more.
_MANY, _MANY_FOR_NEWTON = 160, 512
# A rough round ends at the smaller of this gap and this share of the last scan's.
_ROUGH_GAP, _ROUGH_SHARE = 0.05, 0.02
_PATIENCE = 3  # rounds without progress that count as a stall
# Rounds give up after so many steps, and for any reason only if `max_iter` leaves as many again.
_MOST_STEPS = 100
_LARGE = 2**23  # entries, below which a pass takes less time than the rounds add
_FAR_BELOW = 0.9  # A kernel goes unread if it cannot score this share of the best in use.


class _Scan(NamedTuple):
    """A c, and at least each kernel's score there."""

    coef: jax.Array
    ceilings: jax.Array


class _WorkingSet(NamedTuple):
    """What to solve next: the `members` where `filled`, from `warm`, to the gap `enough`."""

    members: jax.Array
    filled: jax.Array
    warm: Model
    enough: jax.Array
    scan: _Scan
    best: Solution
    n_iter: jax.Array
    idle: jax.Array
    gives_up: jax.Array
    done: jax.Array


def suits(weight_set: WeightSet, risk: Risk) -> bool:
    """Whether weights can be dropped one by one, and there are enough of them."""
    has_many = weight_set.n > (_MANY_FOR_NEWTON if uses_newton(risk, weight_set) else _MANY)
    return weight_set.is_sparse and has_many and weight_set.n * len(risk.y) ** 2 > _LARGE


def _scan(
    problem: MKLProblem, last: _Scan, c: jax.Array, level: jax.Array
) -> tuple[jax.Array, _Scan]:
    """The scores that may come near `level`, with zeros for the others."""
    diagonals, along = (
        problem.kernels.diagonals(),
        divide(jnp.vdot(c, last.coef), jnp.vdot(last.coef, last.coef)),
    )
    # A trace bounds the largest eigenvalue, and `margin` the most negative that is let pass.
    largest, margin = problem.gamma * jnp.sum(diagonals, axis=1), psd_tolerance(c.dtype)
    before = root(last.ceilings + margin * largest * jnp.sum(last.coef**2))
    moved = jnp.linalg.norm(c - along * last.coef) + margin * jnp.linalg.norm(c)
    ceilings = (1 + margin) * (jnp.abs(along) * before + root(largest) * moved) ** 2
    is_read = ~(ceilings < _FAR_BELOW * level)
    scores = problem.scores(c, problem.kernels.apply(c, is_read))
    return scores, _Scan(c, jnp.where(is_read, problem.rounded_up(c, scores, diagonals), ceilings))


def solve_in_rounds(
    problem: MKLProblem, tol: jax.Array, max_iter: jax.Array, warm: Model
) -> tuple[Solution, jax.Array, jax.Array]:
    """As `solve`; and whether the rounds gave up, which leaves the problem to that."""
    weight_set, diagonals = problem.weight_set, problem.kernels.diagonals()
    narrow_set = dataclasses.replace(weight_set, n=_CAPACITY)
    even = working_set.starting_weights(problem, None)
    may_give_up = max_iter >= 2 * _MOST_STEPS
    limit = jnp.where(may_give_up, _MOST_STEPS, max_iter)

    def advance(state: _WorkingSet) -> _WorkingSet:
        chosen = KernelSubset(problem.kernels, state.members, state.filled)
        narrow = dataclasses.replace(problem, kernels=chosen, weight_set=narrow_set)
        weights = jnp.where(jnp.any(state.warm.weights > 0), state.warm.weights, even)
        start = state.warm._replace(weights=weights[state.members] * state.filled)
        found, steps = solve(narrow, tol, limit - state.n_iter, start, state.enough)
        is_exact, n_iter = state.enough == 0, state.n_iter + jnp.maximum(steps, 1)

        c = jnp.where(is_exact, found.bound.coef, found.model.coef)
        x = chosen.spread(found.model.weights)
        scores, scan = _scan(problem, state.scan, c, jnp.max(found.scores))
        is_whole = ~(
            jnp.max(scores) > jnp.max(scores[state.members], where=state.filled, initial=0)
        )
        found = found._replace(
            model=found.model._replace(weights=x),
            active=found.active._replace(x=x, free=x > 0),
            scores=chosen.spread(found.scores, scores),
            bound=problem.bound(c, jnp.where(scores == 0, scan.ceilings, scores), diagonals, x[:0]),
        )
        best = state.best.improved(found, jnp.asarray(True), tol)
        gap = problem.gap(best)
        advanced = best.objective < state.best.objective * (1 - tol)
        idle = jnp.where(advanced | (gap < 0.9 * problem.gap(state.best)), 0, state.idle + 1)

        # A rough solution has no zeros, so its negligible weights count as such.
        level = x @ scores if weight_set.has_ball else weight_set.price
        shortfall = jnp.clip(1 - divide(scores, level), 0, 1) * ~is_exact
        kept = x > working_set.NEGLIGIBLE * shortfall * jnp.sum(x)
        n_kept = jnp.sum(kept)
        index = _best(jnp.where(kept, 2 + divide(x, jnp.max(x)), divide(scores, jnp.max(scores))))
        filled = jnp.arange(_CAPACITY) < n_kept + jnp.maximum(n_kept, _JOINERS)

        is_cut = n_iter >= limit
        done = (gap <= tol) & (best.on_boundary | is_exact) | (is_exact & is_whole & ~is_cut)
        done |= (n_iter >= max_iter) | ~jnp.isfinite(jnp.sum(scores) + x @ x)
        gives_up = may_give_up & ((is_exact & (n_kept > MOST_KEPT)) | (idle > _PATIENCE) | is_cut)
        is_rough = (gap > _ROUGH_GAP) & (idle < 2) & (n_kept <= _CAPACITY - _JOINERS)
        is_rough &= (state.enough > 0) & (state.enough < jnp.inf)
        enough = jnp.where(is_rough, jnp.minimum(_ROUGH_SHARE * gap, _ROUGH_GAP), 0)
        following = index, filled, found.model._replace(weights=x * kept), enough, scan
        return _WorkingSet(*following, best, n_iter, idle, gives_up & ~done, gives_up | done)

    warm = finite(warm)
    is_warm, count, no = jnp.any(warm.weights > 0), jnp.int32(0), jnp.asarray(False)
    rank = jnp.where(is_warm, warm.weights > 0, working_set.first_kernels(weight_set.n))
    # A warm start is only evaluated, so that a scan chooses the kernels that join it.
    index, enough = _best(rank), jnp.where(is_warm, jnp.inf, _ROUGH_GAP).astype(tol.dtype)
    unknown = _Scan(warm.coef, jnp.full_like(even, jnp.inf)), problem.unsolved(*warm)
    first = _WorkingSet(index, rank[index], warm, enough, *unknown, count, count, no, no)
    last = lax.while_loop(lambda state: ~state.done, advance, first)
    return last.best, jnp.minimum(last.n_iter, max_iter), last.gives_up


def _best(rank: jax.Array) -> jax.Array:
    return lax.top_k(rank.astype(jnp.float32), _CAPACITY)[1]
