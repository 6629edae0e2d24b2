"""`fit_sparse` at one gamma after another, by one small program whose state stays on the device.

X is measured once. Each point starts on the line through the last two, on which the predictions
lie too, so starting costs no pass over X. Once descent fails to settle a point, the
rest get whole fits.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, raise_first, screened
from ltk_jax._duality.arguments import gamma_faults, stopping_faults, stopping_rule
from ltk_jax._duality.continuation import Continuation, reach
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse import proximal
from ltk_jax._sparse.arguments import SparseArguments, sparse_arguments
from ltk_jax._sparse.fit import solve
from ltk_jax._sparse.results import SparseResult, report


def fits_along(gammas: Any, tol: Any, max_iter: Any, **arguments: Any) -> Iterator[SparseResult]:
    """The `arguments` are the others of `fit_sparse`, all by keyword."""
    given = sparse_arguments(gamma=1.0, **arguments)
    stopping, gammas = stopping_rule(tol, max_iter, given.dtype), np.array(gammas, given.dtype)
    screened(stopping_faults(*stopping) | {x: y.any() for x, y in gamma_faults(gammas).items()})
    given, path = given.measured(), Continuation()
    steps = _descents(given, stopping, gammas if proximal.suits(given) else gammas[:0])
    # The next point is queued before this one is read, so that the host's work overlaps it.
    for (result, faults, stands), _ in itertools.pairwise(steps):
        if not stands:
            raise_first(faults)
            break
        path, gammas = Continuation((*path.points[-1:], (gammas[0], result))), gammas[1:]
        yield result
    for gamma in gammas:
        path = path.to(gamma, functools.partial(solve, given.with_gamma_times(gamma), *stopping))
        yield path.result


def _descents(given: SparseArguments, stopping: Any, gammas: np.ndarray) -> Iterator[Any]:
    """What `_advance` gives at each gamma, without waiting for it; and then None."""
    risk, dtype = given.standard.risk, given.dtype
    shapes = (given.shape[1], risk.y.shape[1]), jax.eval_shape(Risk.zero_intercept, risk).shape
    start = Point._make(np.zeros(shape, dtype) for shape in (*shapes, risk.y.shape))
    given, stopping, points = jax.device_put((given, stopping, (start, start)))
    for i, gamma in enumerate(gammas):
        ahead: Any = np.array([gamma, reach(gammas[:i], gamma)], dtype)
        points, *outcome = _advance(given, stopping, ahead, points)
        yield outcome
    yield None


@compiled()
def _advance(
    given: SparseArguments,
    stopping: tuple[jax.Array, jax.Array],
    ahead: jax.Array,
    points: tuple[Point, Point],
) -> tuple[tuple[Point, Point], SparseResult, Faults, jax.Array]:
    """The last two points, the result, its faults, and if it stands. `ahead` is (gamma, reach)."""
    given, (tol, max_iter) = given.with_gamma_times(ahead[0]), stopping
    problem, _, bad, empty = stated = given.problem()
    start = jax.tree.map(lambda old, new: new + ahead[1] * (new - old), *points)
    allowed = jnp.where(any_fault(bad | empty), 0, max_iter)
    best, point = proximal.from_point(problem, tol, allowed, start, n_capacities=3)
    result, faults = report(given, stated, best, best.solution, stopping, Faults())
    return (points[1], point), result, faults, best.settled & (result.status == 0)
