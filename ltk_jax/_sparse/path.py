"""`fit_sparse` at one gamma after another, by a loop on the device.

X is measured once. Each point starts on the line through the last two, on which the predictions
lie too, and takes its working set from the last one's scan. So most points read X once, for their
certificate. Once descent fails to settle a point, the rest get whole fits.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, screened
from ltk_jax._duality.arguments import gamma_faults, stopping_faults, stopping_rule
from ltk_jax._duality.continuation import Continuation, reach
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse import proximal
from ltk_jax._sparse.arguments import SparseArguments, sparse_arguments
from ltk_jax._sparse.fit import solve
from ltk_jax._sparse.proximal import Handover
from ltk_jax._sparse.results import SparseResult, report

# A compiled call cannot be interrupted, so one takes so many gammas, or scans so many entries.
_MOST_GAMMAS, _MOST_ENTRIES = 32, 2**27


class _Trail(NamedTuple):
    """The point before the last, the last, and whether descent has settled all so far."""

    earlier: Point
    last: Handover
    stands: Any

    @classmethod
    def empty(cls, given: SparseArguments) -> "_Trail":
        risk, d, zero = given.standard.risk, given.shape[1], np.zeros((), given.dtype)
        shapes = (d, risk.y.shape[1]), jax.eval_shape(Risk.zero_intercept, risk).shape, risk.y.shape
        point = Point._make(np.full(shape, zero) for shape in shapes)
        last = Handover._make([point, zero, np.zeros(d, bool), np.full(d, zero), zero])
        return cls(point, last, np.True_)


def fits_along(gammas: Any, tol: Any, max_iter: Any, **arguments: Any) -> Iterator[SparseResult]:
    """The `arguments` are the others of `fit_sparse`, all by keyword."""
    given = sparse_arguments(gamma=1.0, **arguments)
    stopping, gammas = stopping_rule(tol, max_iter, given.dtype), np.array(gammas, given.dtype)
    screened(stopping_faults(*stopping) | {x: y.any() for x, y in gamma_faults(gammas).items()})
    given, path, done = given.measured(), Continuation(), 0
    for result in _descents(given, stopping, gammas) if proximal.suits(given) else ():
        path, done = path.after(gammas[done], result), done + 1
        yield result
    yield from path.along(
        gammas[done:], lambda gamma, init: solve(given.with_gamma_times(gamma), *stopping, init)
    )


def _descents(given: SparseArguments, stopping: Any, gammas: np.ndarray) -> Iterator[SparseResult]:
    """The fits, for as long as descent settles them."""
    # The next block is queued before this one is read, so that the host's work overlaps it.
    for found, _ in itertools.pairwise(itertools.chain(_blocks(given, stopping, gammas), [None])):
        stack, count, stands = jax.device_get(found)
        yield from jax.device_put([_member(stack, i) for i in range(count)])
        if not stands:
            return


def _blocks(given: SparseArguments, stopping: Any, gammas: np.ndarray) -> Iterator[Any]:
    """Each block's stack of results, how many of them stand, and whether all do."""
    entries = (given.X.values.size + sum(given.shape)) * given.standard.risk.y.shape[1]
    size, trail = int(np.clip(_MOST_ENTRIES // entries, 1, _MOST_GAMMAS)), _Trail.empty(given)
    legs = np.array([[x, reach(gammas[:i], x)] for i, x in enumerate(gammas)], given.dtype)
    given, stopping = jax.device_put((given, stopping))
    for first in range(0, len(gammas), size):
        wanted = np.int32(min(size, len(gammas) - first))
        block: Any = np.resize(legs[first:], (size, 2))
        trail, stack, count = _follow(given, stopping, block, wanted, trail)
        yield stack, count, trail.stands


def _member(stack: SparseResult, i: int) -> SparseResult:
    return jax.tree.map(lambda x: x[i, ...], stack)


@compiled()
def _follow(
    given: SparseArguments,
    stopping: tuple[jax.Array, jax.Array],
    legs: jax.Array,
    wanted: Any,
    trail: _Trail,
) -> tuple[_Trail, SparseResult, jax.Array]:
    """A stack of results, and how many of them stand. Each of `legs` is (gamma, reach)."""
    State = tuple[_Trail, SparseResult, jax.Array]

    def advance(state: State) -> State:
        trail, stack, count = state
        trail, result = _next_fit(given, stopping, legs[count], trail)
        stack = jax.tree.map(lambda whole, one: whole.at[count].set(one), stack, result)
        return trail, stack, count + trail.stands

    one = _next_fit.eval_shape(given, stopping, legs[0], trail)[1]
    stack = jax.tree.map(lambda x: jnp.zeros((len(legs), *x.shape), x.dtype), one)
    start = trail, stack, jnp.int32(0)
    return lax.while_loop(lambda state: state[0].stands & (state[2] < wanted), advance, start)


@jax.jit  # so that its shapes and its loop come from one trace
def _next_fit(
    given: SparseArguments, stopping: tuple[jax.Array, jax.Array], leg: jax.Array, trail: _Trail
) -> tuple[_Trail, SparseResult]:
    given, (tol, max_iter), last = given.with_gamma_times(leg[0]), stopping, trail.last
    problem, _, bad, empty = stated = given.problem()
    start = jax.tree.map(lambda old, new: new + leg[1] * (new - old), trail.earlier, last.point)
    allowed = jnp.where(any_fault(bad | empty), 0, max_iter)
    best, handover = proximal.from_point(problem, tol, allowed, start, last)
    result, _ = report(given, stated, best, best.solution, stopping, Faults())
    return _Trail(last.point, handover, best.settled & (result.status == 0)), result
