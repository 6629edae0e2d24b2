"""Adam on small blocks of rows, at a cost that does not grow with the table."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, finite, namespace
from ltk_jax._base.columns import reciprocal
from ltk_jax._base.compiling import compiled
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._learning import criterion
from ltk_jax._learning.blocks import BLOCK, RowPool, pool_size
from ltk_jax._learning.columns import ViewLayout
from ltk_jax._learning.expression import expression, starting_point
from ltk_jax._leaves.rows import take
from ltk_jax.kernels import Kernel, Linear, Scaled, Sum, _pieces
from ltk_jax.kernels._measures import RowPairs
from ltk_jax.kernels._rows import Header

STEPS, _ROUNDS = 500, 10  # Each round draws a new pool, and finds its neighbours anew.
_CLUMPS, _TURNS = (1, 16, 64, 256), (0, 3, 1, 3, 2, 3)  # their order, after the first round
_FIRST_RATE, _LAST_RATE, _DECAYS = 0.12, 0.007, (0.9, 0.98)
_AVERAGED = 0.3  # The result is the mean of this share of the steps, the last.
# On fewer rows than this, a held-out error is soon followed into its noise. So the steps are fewer.
# In their second half, once the structure is found, the prior is tighter and the likelihood takes
# up to this share of the criterion.
_ENOUGH_ROWS, _LIKELIHOOD, _ROWS_FOR_A_STEP = 4000, 0.4, 6
_FIRST_NOISE = -2.0  # a logarithm
_LEAST_NOISE = 1e-4, 2e-3  # The shares of the smooth and the rough variance that rounding can take.


class LearnedKernel(NamedTuple):
    """A kernel on the table's own columns, with one term for each view; and the gamma for it.

    A view whose columns are all constant has a term of zero.
    """

    kernel: Kernel
    gamma: float


@pytree
class _Hypothesis:
    """From a flat vector of parameters to a kernel and a noise. The noise's is the last."""

    views: tuple[ViewLayout, ...]
    shapes: tuple[tuple[tuple[str, tuple[int, ...]], ...], ...] = static()
    width: int = static()

    def at(self, flat: Any, is_final: bool = False) -> tuple[Kernel, Any]:
        xp, share = namespace(flat), 1 / len(self.views)
        sizes = [int(np.prod(shape)) for view in self.shapes for _, shape in view]
        is_logarithm = [name != "mixing" for view in self.shapes for name, _ in view]
        values = xp.where(np.repeat([*is_logarithm, True], [*sizes, 1]), xp.exp(flat), flat)
        parts = iter(xp.split(values, np.cumsum(sizes)))
        moves = [{name: next(parts).reshape(shape) for name, shape in x} for x in self.shapes]
        terms = tuple(
            expression(view, own, share, is_final) if view.n_sources else 0.0 * Linear().on(0, 0.0)
            for view, own in zip(self.views, moves, strict=True)
        )
        variances: Any = share * sum(own["variances"][:2] for own in moves)
        floor = _LEAST_NOISE[0] * (1 + variances[0]) + _LEAST_NOISE[1] * variances[1]
        kernel = Sum(terms)._cast(flat.dtype)._resolve(Header(self.width))
        return kernel, next(parts)[0] + floor


class _Block(NamedTuple):
    """Rows of weight zero fill it up."""

    rows: Any
    y: Any
    weight: Any
    basis: Any
    groups: Any


class _State(NamedTuple):
    """The parameters, Adam's two moments, their average, and each kind of block's usual error."""

    flat: Any
    mean: Any
    square: Any
    average: Any
    usual: Any


@compiled(measures_pairs=True)
def _step(
    state: _State, model: _Hypothesis, precision: Any, block: _Block, rates: Any, kind: Any
) -> _State:
    """`rates`: Adam's step and correction, its share in the average, the doubt in the error, and
    the likelihood's share in the criterion."""
    flat, mean, square, average, usual = state
    counted = block.weight > 0

    def covariance(flat: jax.Array) -> jax.Array:
        kernel, noise = model.at(flat)
        gram = kernel._gram(RowPairs(block.rows, block.rows, roughly=True))
        gram = jnp.where(counted & counted[:, None], gram + block.basis @ block.basis.T, 0)
        return gram + jnp.diag(jnp.where(counted, divide(noise, block.weight), 1))

    matrix, pull = jax.vjp(covariance, flat)
    error, slope, likelihood = criterion.slopes(matrix, block.y, block.weight, block.groups)
    # Over its own error alone, a block that is already easy would pull as hard as any other.
    own = jnp.where(usual[kind] > 0, 0.9 * usual[kind] + 0.1 * finite(error), finite(error))
    doubt = rates[3]
    share = rates[4] * (block.groups is None)  # The likelihood takes the rows to be independent.
    slope = finite(pull((1 - share) * slope / (0.8 * own + 0.2 * error) + share * likelihood)[0])
    # Student's prior lets a few parameters go far.
    slope += (1 + doubt) * precision * flat / (1 + flat**2)
    mean += (1 - _DECAYS[0]) * (slope - mean)
    square += (1 - _DECAYS[1]) * (slope**2 - square)
    flat -= rates[0] * mean / (jnp.sqrt(rates[1] * square) + 1e-8)
    return _State(
        flat, mean, square, average + rates[2] * (flat - average), usual.at[kind].set(own)
    )


def _rates(step: int, steps: int, lack: float, is_series: bool) -> np.ndarray:
    rate = _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * (1 + np.cos(np.pi * step / steps)) / 2
    first, second = (1 - decay ** (step + 1) for decay in _DECAYS)
    averaged = max(step - int(steps * (1 - _AVERAGED)), 1)
    doubt = lack * (2 * step > steps)
    share = 1 if is_series else _LIKELIHOOD * doubt
    return np.array([rate / first, 1 / second, 1 / averaged, doubt, share], np.float32)


class _Targets:
    """y less its least-squares fit on the basis, of variance 1; and that basis, orthonormal.

    The basis then enters as a linear kernel, which takes up what the first fit left.
    """

    def __init__(self, y: Any, weight: Any, basis: Any, groups: Any, sample: np.ndarray) -> None:
        self.given, self.unit = (y, weight, basis, groups), weight[sample].mean()
        roots = np.sqrt(weight[sample] / weight[sample].sum())[:, None]
        sizes = np.linalg.norm(columns := roots * basis[sample], axis=0)
        sizes[sizes == 0] = 1
        left, values, right = np.linalg.svd(columns / sizes, full_matrices=False)
        kept = values > 1e-8
        self.axes = right.T * reciprocal(values * kept) / sizes[:, None]
        self.level = (left * kept).T @ (roots * y[sample])
        rest = roots * (y[sample] - basis[sample] @ self.axes @ self.level)
        self.spread = np.linalg.norm(rest) / y.shape[1] ** 0.5 or 1

    def block(self, pool: RowPool, places: np.ndarray) -> _Block:
        y, weight, basis, groups = self.given
        counted, rows = np.arange(BLOCK) < len(places), pool.rows[np.resize(places, BLOCK)]
        basis = basis[rows] @ self.axes
        y = counted[:, None] * (y[rows] - basis @ self.level) / self.spread
        parts = pool.values[np.resize(places, BLOCK)], y, counted * weight[rows] / self.unit, basis
        if groups is not None:
            groups = np.unique(groups[rows], return_inverse=True)[1].astype(np.int32)
        return _Block._make([*(x.astype(np.float32) for x in parts), groups])


def default_steps(n_rows: int) -> int:
    return int(np.clip(n_rows // _ROWS_FOR_A_STEP, STEPS // 4, STEPS))


def learn_kernel(
    X: Any,
    y: np.ndarray,
    weight: np.ndarray,
    basis: np.ndarray,
    is_indicator: np.ndarray,
    source: np.ndarray,
    *,
    views: Sequence[Sequence[int]] | None = None,
    groups: np.ndarray | None = None,
    is_series: bool = False,
    steps: int | None = None,
    seed: int = 0,
    report: Callable[[float], Any] = lambda share: None,
) -> LearnedKernel:
    """The warps, mixings, length scales and noise that predict held-out rows best.

    The search runs in float32 on standardised columns, whatever the table's units.

    Args:
        X: The coded rows, (m, D). Only `X.shape` and `X[rows]` are used.
        y, weight, basis: The targets (m, k), their weights (m,), and unpenalised columns (m, q).
        is_indicator, source: Which columns mark a category, and the column that each codes, (D,).
        views: The columns of each view. By default there is one, of all.
        groups: Labels (m,), of rows that are held out together.
        is_series: Whether the rows' only numbers are dates. The criterion is then the likelihood:
            a held-out row lies between its neighbours, so its error is blind to the slow changes
            that a forecast goes on from.
        steps: By default `default_steps`.
        report: It is told the share of the work that is done, after each step.
    """
    rng, rows, d = np.random.default_rng(seed), np.flatnonzero(weight > 0), X.shape[1]
    sample = rng.choice(rows, min(len(rows), pool_size(d)), replace=False)
    values = take(X, sample, float)
    center, width = np.median(values, axis=0) * ~is_indicator, np.ptp(values, axis=0)
    width[is_indicator | (width == 0)] = 1
    layouts = [ViewLayout.of(values, x, is_indicator, source) for x in views or [range(d)]]
    # Grouped rows are worth between their groups' number and their own.
    m = len(rows) if groups is None else int((len(rows) * len(np.unique(groups[rows]))) ** 0.5)
    starts = [starting_point(view, m, rng) for view in layouts]
    shapes = tuple(tuple((name, x.shape) for name, (x, _) in own.items()) for own in starts)
    listed = [*(x for own in starts for x in own.values()), (np.array([_FIRST_NOISE]), 0)]
    flat = np.concatenate([x.ravel() for x, _ in listed], dtype=np.float32)
    precision = np.concatenate([np.full(x.shape, p / m, "f4").ravel() for x, p in listed])
    lack = max(0, 1 - len(rows) / _ENOUGH_ROWS)
    steps = default_steps(len(rows)) if steps is None else steps

    model = _Hypothesis(tuple(view.standardised(center, width) for view in layouts), shapes, d)
    targets = _Targets(y, weight, basis, groups, sample)
    held = jax.device_put((model, precision))
    state = jax.device_put(_State(flat, 0 * flat, 0 * flat, flat, np.zeros(len(_CLUMPS), "f4")))
    each = -(-steps // _ROUNDS)
    for step in range(steps):
        if step % each == 0:
            pool = RowPool(X, rows, center, width, rng)
            if step:
                pool.measure(model.at(np.asarray(state.flat))[0])
        kind = _TURNS[step % len(_TURNS)] if step >= each else 0
        block = targets.block(pool, pool.block(_CLUMPS[kind]))
        rates = _rates(step, steps, lack, is_series)
        state = _step(state, held[0], held[1], block, rates, kind)
        report((step + 1) / steps)
    model = dataclasses.replace(model, views=tuple(layouts))
    kernel, noise = model.at(np.asarray(state.average, float), is_final=True)
    return LearnedKernel(kernel, float(noise * targets.unit))


def at_unit_variance(
    views: Sequence[Kernel], gamma: float, X: np.ndarray, n_terms: int
) -> tuple[Kernel, float, np.ndarray]:
    """The views' sum, scaled so that the rows X have a variance of 1 in its feature space.

    With the gamma that gives the same fit, and each term's share of that, (views, n_terms).
    """
    variances = np.zeros((len(views), n_terms))
    for own, view in zip(variances, views, strict=True):
        for j, term in enumerate(view._terms()):
            gram = _pieces.gram(term, X)
            own[j] = max(gram.diagonal().mean() - gram.mean(), 0)
    size = variances.sum() or 1.0
    shares = variances / size if variances.any() else variances + 1 / variances.size
    return Sum(tuple(Scaled(view, 1 / size) for view in views)), gamma / size, shares
