"""The search: L-BFGS on the log evidence plus the log prior, and then a test of each view."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, namespace
from ltk_jax._base.compiling import compiled, is_eager
from ltk_jax._base.pytrees import pytree, select
from ltk_jax._evidence.kernel import (
    ChosenKernel,
    Stacks,
    ViewKernels,
    by_view,
    fold_views,
    total_gram,
)
from ltk_jax._evidence.parameters import Parameters, ViewColumns, make_parameters
from ltk_jax._numerics import implicit
from ltk_jax._numerics.ascent import Ascent
from ltk_jax._ridge.system import Ridge

MOST_ROWS, MAX_ITER, TOL = 2048, 30, 0.02
# Rows are taken in independent blocks of this size at most, and smaller ones if views are many.
_BLOCK, _VIEWS_OF_A_BLOCK = 1024, 4
# A view is kept if the data are e to this power times likelier with it.
_WORTH_OF_A_VIEW = 3.0
# The ascent's unit of length, and the furthest that it goes, in logarithms.
_STRIDE, _REACH = 2.0, 24.0


class Blocks(NamedTuple):
    """Standardised rows, (m, ...), or with a first axis over independent blocks of them.

    Attributes:
        X, y, weight: The rows, the targets (m, k), and weights of about 1, or 0.
        basis: Columns that span all that is not penalised.
        importance, groups: Each row's weight in a held-out error, and its group. With an
            importance, that error is the criterion: the likelihood would read a weight as a
            precision, and a group's rows as independent. They sum to the rows' worth.
    """

    X: Any
    y: Any
    weight: Any
    basis: Any
    importance: Any = None
    groups: Any = None


@pytree
class Posterior:
    blocks: Blocks
    parameters: Parameters

    def each_block(self, function: Callable[..., Any], *more: jax.Array) -> Any:
        """`function(block, *more)`, stacked."""
        given = self.blocks, *more
        if len(self.blocks.X) == 1:
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], given)))
        return lax.map(lambda block: function(*block), given)

    def kernels(self, moves: jax.Array) -> tuple[Stacks, jax.Array]:
        """With their gamma, which stays large enough for a fit to be certified."""
        stacks, noise = self.parameters.at(moves)
        rows, weight = lax.collapse(self.blocks.X, 0, 2), self.blocks.weight.ravel()
        sizes = by_view(lambda view: jnp.sum(view.diagonals(rows) @ weight), stacks)
        floor = 10 * jnp.finfo(noise.dtype).eps ** 0.5
        return stacks, noise + floor * divide(jnp.sum(sizes), jnp.sum(weight))

    def evidence(self, grams: jax.Array, gamma: jax.Array) -> jax.Array:
        def of_block(block: Blocks, gram: jax.Array) -> jax.Array:
            ridge = Ridge.of(gram, block.weight, gamma, block.basis)
            if block.importance is None:
                return ridge.log_evidence(block.y)
            errors = ridge.held_out(ridge.residuals(block.y), block.groups)[0]
            return jnp.sum(block.importance @ errors**2)

        total, importance = jnp.sum(self.each_block(of_block, grams)), self.blocks.importance
        if importance is None:
            return total
        count = jnp.sum(importance) * self.blocks.y.shape[-1]
        return -count / 2 * (1 + jnp.log(2 * jnp.pi * total / count + jnp.finfo(total.dtype).tiny))

    def grams(self, stacks: Stacks) -> jax.Array:
        return self.each_block(lambda block: total_gram(stacks, block.X, block.X))


def _log_posterior(moves: jax.Array, posterior: Posterior) -> jax.Array:
    stacks, gamma = posterior.kernels(moves)
    evidence = posterior.evidence(posterior.grams(stacks), gamma)
    return evidence - jnp.sum(posterior.parameters.prior_costs(moves))


def _ascent(posterior: Posterior, tol: jax.Array, max_iter: Any) -> Ascent:
    reach = jnp.full_like(posterior.parameters.mean, _REACH / _STRIDE)
    both = jax.value_and_grad(lambda point: _log_posterior(_STRIDE * point, posterior))
    return Ascent(both, -reach, reach, lambda _: tol, max_iter)


@compiled()
def _begin(posterior: Posterior, tol: jax.Array, max_iter: jax.Array) -> Any:
    return _ascent(posterior, tol, max_iter).begin(jnp.zeros_like(posterior.parameters.mean))


@compiled()
def _step(climb: Any, posterior: Posterior, tol: jax.Array, max_iter: jax.Array) -> Any:
    ascent = _ascent(posterior, tol, max_iter)
    return (climb := ascent.step(climb)), ascent.unfinished(climb)


def _worth_keeping(posterior: Posterior, moves: jax.Array, variances: jax.Array) -> tuple:
    """Drop in turn each view that is of little worth, but not the last.

    A rough kernel can stand in for the noise, so the noise is offered each view's variance.
    Returns 0 or 1 for each view: whether it is kept, and whether it was noise.
    """
    (stacks, gamma), parameters = posterior.kernels(moves), posterior.parameters
    grams, costs = posterior.grams(stacks), parameters.prior_costs(moves)

    def visit(old: tuple, view: ViewKernels) -> tuple:
        kept, is_noise, grams, evidence = old
        grams -= posterior.each_block(lambda block: view.gram(block.X, block.X))
        gammas = gamma + is_noise @ variances + np.array([0, 1]) * variances[view.view]
        values = jnp.nan_to_num(
            lax.map(lambda x: posterior.evidence(grams, x), gammas), nan=-np.inf
        )
        worth = evidence - jnp.max(values) - jnp.sum(costs, where=parameters.owner == view.view)
        kept, is_noise = (
            kept.at[view.view].set(0),
            is_noise.at[view.view].set(values[1] > values[0]),
        )
        goes = (worth < _WORTH_OF_A_VIEW) & (kept @ variances > 0)
        return select(goes, (kept, is_noise, grams, jnp.max(values)), old)

    start = jnp.ones_like(variances), 0 * variances, grams, posterior.evidence(grams, gamma)
    return fold_views(visit, start, stacks)[:2]


@compiled("eager")
def _finish(posterior: Posterior, climb: Any, max_iter: jax.Array, eager: bool) -> ChosenKernel:
    """The kernel at the end of a climb, with a variance of 1 in feature space."""
    moves = _STRIDE * climb.point
    evidence = climb.height + jnp.sum(posterior.parameters.prior_costs(moves))
    if not eager:
        inverse_hessian = implicit.dense_inverse_hessian(_log_posterior)
        moves = implicit.stationary_point(_log_posterior, inverse_hessian, moves, posterior)
        height = implicit.optimal_value(_log_posterior, climb.height, moves, posterior)
        evidence = height + jnp.sum(posterior.parameters.prior_costs(moves))
    (stacks, gamma), X = posterior.kernels(moves), posterior.blocks.X[0]
    share = divide(posterior.blocks.weight[0, :, None], jnp.sum(posterior.blocks.weight[0]))

    def variance(view: ViewKernels) -> jax.Array:
        size = view.diagonals(X) @ share[:, 0]
        spread = size - view.images(X, X, share)[..., 0] @ share[:, 0]
        return jnp.where(spread > 100 * jnp.finfo(X.dtype).eps * size, spread, 0)

    variances = by_view(variance, stacks)
    kept = jnp.ones(len(variances), X.dtype)
    if len(kept) > 1:
        totals = jnp.sum(variances, axis=1)
        kept, is_noise = _worth_keeping(*lax.stop_gradient((posterior, moves, totals)))
        gamma += is_noise @ totals
    variances *= kept[:, None]
    total = jnp.sum(variances)
    # On rows that are all alike, any weights will do.
    weights = jnp.where(total > 0, divide(variances, total), 1 / variances.size)
    total = jnp.where(total > 0, total, 1)
    rates = jnp.zeros(X.shape[1], X.dtype)
    for stack in stacks:
        rates = rates.at[stack.columns[0]].add(kept[stack.view, None] * stack.scales[0] ** 2)
    stacks = tuple(stack.times(kept[stack.view] / total) for stack in stacks)
    plain = jnp.zeros_like(rates), jnp.zeros_like(rates), jnp.ones_like(rates)
    counts = climb.steps, climb.steps < max_iter
    return ChosenKernel(gamma / total, weights, rates, evidence, *counts, stacks, *plain)


def search(
    data: Blocks,
    views: Sequence[ViewColumns],
    *,
    deviation: float,
    tol: Any = TOL,
    max_iter: Any = MAX_ITER,
    round_size: Callable[[int], int] = int,
    round_width: Callable[[int], int] = int,
    report: Callable[[], Any] = lambda: None,
) -> ChosenKernel:
    """Adjacent rows share a block.

    An eager search makes a call for each evaluation, so that it can `report` and be interrupted.
    """
    m, dtype = len(data.X), data.X.dtype
    n_blocks = -(
        -m // max(_BLOCK // 4, int(_BLOCK * min(1, _VIEWS_OF_A_BLOCK / len(views)) ** 0.5))
    )
    size = -(-m // n_blocks)
    rows = size * np.arange(n_blocks)[:, None] + np.arange(round_size(size))
    is_real = (rows < m) & (np.arange(rows.shape[1]) < size)
    blocks = jax.tree.map(lambda x: x[rows % m], data)
    blocks = blocks._replace(weight=blocks.weight * is_real)
    if blocks.importance is not None:
        blocks = blocks._replace(importance=blocks.importance * is_real)
    posterior = Posterior(blocks, make_parameters(views, deviation, dtype, round_width))
    xp = namespace(tol, max_iter)
    given = jax.device_put((posterior, xp.asarray(tol, dtype), xp.asarray(max_iter, np.int32)))
    if eager := is_eager():
        climb, unfinished = _begin(*given), True
        while unfinished:
            climb, unfinished = _step(climb, *given)
            report()
    else:
        fixed = lax.stop_gradient(given)
        start = _begin(*fixed), jnp.asarray(True)
        climb, _ = lax.while_loop(lambda x: x[1], lambda x: _step(x[0], *fixed), start)
    return _finish(given[0], climb, given[2], eager=eager)
