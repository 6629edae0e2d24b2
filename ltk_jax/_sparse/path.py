"""`fit_sparse` at one gamma after another, by a loop on the device.

X is measured once. Each point starts on the line through the last two, on which the predictions
lie too, and takes its working set from an earlier point's scan. Once the quick methods fail to
settle a point, the rest get whole fits.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, screened
from ltk_jax._duality.arguments import gamma_faults, stopping_faults, stopping_rule
from ltk_jax._duality.continuation import Continuation, reach
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse import proximal, quick
from ltk_jax._sparse.arguments import SparseArguments
from ltk_jax._sparse.fit import solve
from ltk_jax._sparse.problem import Stretch
from ltk_jax._sparse.results import SparseResult, report

# A compiled call cannot be interrupted, so one takes so many gammas, or scans so many entries.
_MOST_GAMMAS, _MOST_ENTRIES = 56, 2**28
_BATCH = 8  # points that are certified together
_FEW_COLUMNS, _FEW_ENTRIES = 256, 2**16


def fits_along(
    given: SparseArguments, gammas: Any, tol: Any, max_iter: Any, needed: int | None = None
) -> Iterator[SparseResult]:
    """The arguments are `given` with a gamma of 1.

    A caller that only scores the fits, and may stop early, says how many are `needed` for sure.
    Its results may lack their `dual_coef`.
    """
    stopping, gammas = stopping_rule(tol, max_iter, given.dtype), np.array(gammas, given.dtype)
    screened(stopping_faults(*stopping) | {x: y.any() for x, y in gamma_faults(gammas).items()})
    # A caller that may stop early holds a path for each fold, which is too many copies of X.
    given, path, done = given.measured(keeps_copy=needed is None), Continuation(), 0
    for result in _quick_fits(given, stopping, gammas, needed) if proximal.suits(given) else ():
        path, done = path.after(gammas[done], result), done + 1
        yield result
    yield from path.along(
        gammas[done:], lambda gamma, init: solve(given.with_gamma_times(gamma), *stopping, init)
    )


def _quick_fits(
    given: SparseArguments, stopping: Any, gammas: np.ndarray, needed: int | None
) -> Iterator[SparseResult]:
    """The fits, for as long as they are settled. A method that lacks room hands over."""
    risk, (m, d), done = given.standard.risk, given.shape, 0
    k, methods = risk.y.shape[1], [*quick.methods(given, 2), quick.Method(None)]
    entries = ((d * d if methods[0].on_gram else given.X.values.size) + 16 * (m + d)) * k
    size, batch = int(np.clip(_MOST_ENTRIES // entries, 1, _MOST_GAMMAS)), _BATCH
    is_scored = needed is not None
    if needed is not None:  # Fits are made ahead of need only if they cost less than a call.
        is_cheap = d <= min(m, _FEW_COLUMNS) and (risk.is_square or m * d <= _FEW_ENTRIES)
        if methods[0].on_gram:  # Each call forms X'X.
            is_cheap, needed = True, _BATCH
        else:
            size = min(size, 2 * needed)
        batch, needed = (needed, None) if is_cheap else (2, needed)
    size += -size % (batch := min(batch, size + 1))
    values = gammas.tolist()
    legs = np.array([[x, reach(values[:i][-2:], x)] for i, x in enumerate(values)], given.dtype)
    shapes = (d, k), (k,) if risk.basis is None else (risk.basis.shape[1], k), risk.y.shape
    ends = (Point._make(np.zeros(shape, given.dtype) for shape in shapes),) * 2
    while done < len(gammas):
        wanted = np.int32(min(size, len(gammas) - done, max(needed - done, 1) if needed else size))
        block = legs[np.minimum(done + np.arange(size + 1), len(legs) - 1)]
        found = _follow(given, stopping, block, wanted, ends, methods[0], batch, is_scored)
        count = int(np.asarray(found.done))
        yield from _apart(found.answers, count)
        done, ends = done + count, found.ends
        if count < wanted:
            is_full = np.asarray(found.is_full)
            if len(methods) == 1 or (risk.is_square and not is_full):
                return
            methods = methods[1:] if is_full else methods[-1:]


@compiled("method", "batch", "is_scored")
def _follow(
    given: SparseArguments,
    stopping: tuple[jax.Array, jax.Array],
    legs: Any,
    wanted: Any,
    ends: tuple[Point, Point],
    method: quick.Method,
    batch: int,
    is_scored: bool,
) -> Stretch:
    """Its answers are results."""
    problem, _, bad, empty = stated = given.problem()
    (tol, max_iter), is_refused = stopping, any_fault(bad | empty)
    legs, ends = legs.at[:, 0].multiply(problem.gamma), (ends[0], problem.start(ends[1]))
    found = method.follow(
        problem, (tol, jnp.where(is_refused, 0, max_iter)), legs, wanted, ends, batch
    )
    # What a caller must be told of is left to a whole fit.
    if (separated := jax.vmap(problem.risk.is_separated)(found.answers.intercept)) is not None:
        is_refused |= jnp.any(separated)
    results = jax.vmap(lambda x: report(given, stated, x, stopping, Faults())[0])(found.answers)
    if is_scored:
        results = dataclasses.replace(results, dual_coef=results.dual_coef[:, :0])
    return Stretch(results, found.done * ~is_refused, found.ends, found.is_full & ~is_refused)


def _apart(stack: SparseResult, count: int) -> Iterator[SparseResult]:
    """The first `count`, as views on the host. Parting them on the device is as slow as a fit."""
    leaves, structure = jax.tree.flatten(stack)
    each = zip(*(np.asarray(x)[:count] for x in leaves), strict=True)
    return (jax.tree.unflatten(structure, own) for own in each)
