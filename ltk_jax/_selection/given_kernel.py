"""Learning the numbers of a kernel that was given, from the best of several starts.

The likelihood has a narrow maximum at every period that fits a whole number of cycles to the data,
so a period also starts from the peaks of a periodogram.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import is_traced
from ltk_jax._base.pytrees import with_leaves
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.kernel_parameters import MINOR, NOISE, every_number
from ltk_jax._selection.kernel_search import Blocks, KernelSearch, SearchEnd, variance_of
from ltk_jax.kernels import Gaussian, Kernel, Laplacian, Matern, OnColumns, Periodic
from ltk_jax.kernels._measures import RowPairs, rounded
from ltk_jax.kernels._transforms import Transform

TOL, MAX_ITER = 1e-3, 300
# The periodogram covers periods within this factor of the given one, at this many frequencies.
_PERIOD_RANGE, _FREQUENCIES = 3.0, 2048
# The peaks that are tried, and the rows and evaluations that each start is given.
_PEAKS, _TRIAL_ROWS, _TRIAL_STEPS = 3, 192, 12
# Scoring takes a pass over the Gram matrix for each parameter, so more are left to L-BFGS.
_MOST_SCORED = 48


def held_numbers(kernel: Kernel, fixed: Any) -> set[int]:
    """The places of the leaves that `fixed` names, and of those that another makes redundant.

    Of a rate and the scale around it, that is the scale if it was left at 1, or else the rate.
    """
    names, numbers = {fixed} if isinstance(fixed, str) else set(fixed), kernel._numbers()
    if unknown := names - (known := {x.name for x in numbers}):
        raise ValueError(
            f"fixed names {unknown.pop()!r}, but the kernel's numbers are named {sorted(known)}."
        )

    held = {j for j, number in enumerate(numbers) if number.name in names}
    for j, (name, value, _, owner) in enumerate(numbers):
        if name != "scale" or not isinstance(owner, OnColumns):
            continue
        if not value.ndim and not is_traced(value) and value == 1:
            held |= {j} if any(x.name == "omega" for x in owner._numbers()) else set()
        elif j not in held and isinstance(owner.kernel, Gaussian | Laplacian | Matern):
            held.add(j - 1)
    return held


def _periodic_rows(kernel: Kernel, pairs: RowPairs) -> Iterator[jax.Array]:
    """The columns that each `Periodic` in it reads, in the order of its numbers."""
    if isinstance(kernel, Periodic):
        yield rounded(pairs.X, (pairs.X if pairs.X.ndim == 2 else pairs.X[:, 0])[0])
    for child in kernel._children():
        yield from _periodic_rows(
            child, kernel._pairs(pairs) if isinstance(kernel, Transform) else pairs
        )


def _peaks(rows: jax.Array, coef: jax.Array, period: jax.Array, span: jax.Array) -> jax.Array:
    """The log ratios to `period` of the periods at which `coef` has the most power."""
    # Neighbouring frequencies drift apart by at most a quarter of a cycle over the rows.
    step = jnp.minimum(2 * np.log(_PERIOD_RANGE) / _FREQUENCIES, period / span / 4 / _PERIOD_RANGE)
    logs = step * (jnp.arange(_FREQUENCIES, dtype=rows.dtype) - _FREQUENCIES // 2)
    phases = (2 * jnp.pi / period * jnp.exp(-logs))[:, None, None] * rows.T
    power = jnp.sum((jnp.cos(phases) @ coef) ** 2 + (jnp.sin(phases) @ coef) ** 2, axis=(1, 2))
    is_peak = (power[1:-1] >= power[:-2]) & (power[1:-1] >= power[2:])
    return logs[1 + lax.top_k(is_peak * power[1:-1], _PEAKS)[1]]


@compiled()
def _start(search: KernelSearch) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The priors' means and the strides that suit the rows, and the point to climb from."""
    parameters, (X, y, weight, basis, *_) = search.parameters, search.blocks
    (stack,), X, weight = parameters.stacks, X[0], weight[0]
    kernel = jax.tree.map(lambda x: x[0], stack.kernel)
    variance, numbers = variance_of(kernel, X, weight), kernel._numbers()
    mean = parameters.mean.at[NOISE].set(MINOR + jnp.log(jnp.where(variance > 0, variance, 1)))
    places = [j for j, x in enumerate(numbers) if isinstance(x.owner, Periodic)][::2]
    if not set(places) & set(stack.positions):
        return mean, parameters.stride, jnp.zeros_like(mean)
    # What the kernel leaves unexplained while its periodic parts are constant.
    smooth = with_leaves(kernel, {j + 1: 0 * numbers[j + 1].value for j in places})
    gram = smooth._gram(RowPairs(X, X, roughly=X.ndim == 2))
    coef = Ridge.of(gram, weight, jnp.exp(mean[NOISE]), basis[0]).coef(y[0])
    stride, starts = parameters.stride, jnp.zeros((1 + _PEAKS, len(mean)), mean.dtype)
    for place, rows in zip(places, _periodic_rows(kernel, RowPairs(X, None)), strict=True):
        if place in stack.positions:
            position, period = stack.positions[place].reshape(()), numbers[place].value
            span = jnp.maximum(jnp.max(jnp.ptp(rows, axis=0)), period)
            stride = stride.at[position].set(period / span / 4)
            starts = starts.at[1:, position].set(_peaks(rows, coef, period, span))
    few = jax.tree.map(lambda x: x[:, :_TRIAL_ROWS], search.blocks)
    trial = KernelSearch(few, dataclasses.replace(parameters, mean=mean, stride=stride))
    climb = jax.vmap(trial.lbfgs(TOL, _TRIAL_STEPS).from_one)
    points, heights = climb(divide(starts, stride))
    return mean, stride, points[jnp.argmax(heights)]


def learn_numbers(
    blocks: Blocks,
    kernel: Kernel,
    held: Collection[int],
    tol: Any = TOL,
    max_iter: Any = MAX_ITER,
    report: Callable[[], Any] = lambda: None,
) -> SearchEnd:
    """For one block of rows in a random order, and a kernel that is cast and resolved."""
    parameters = every_number(kernel, held, blocks.y.dtype)
    mean, stride, start = _start(lax.stop_gradient(KernelSearch(blocks, parameters)))
    parameters = dataclasses.replace(parameters, mean=mean, stride=stride)
    by_scoring = blocks.importance is None and len(mean) <= _MOST_SCORED
    return KernelSearch(blocks, parameters, by_scoring).run(
        start, tol, max_iter, report, with_noise=True
    )
