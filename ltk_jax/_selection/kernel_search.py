"""Choosing a kernel: an ascent of the log evidence plus the log prior, then a test of each view."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, namespace
from ltk_jax._base.compiling import compiled, is_eager
from ltk_jax._base.pytrees import pytree, select, static
from ltk_jax._numerics import implicit
from ltk_jax._numerics.ascent import Ascent
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.kernel_parameters import Parameters, Stack
from ltk_jax._selection.scoring import Scoring
from ltk_jax.kernels import Kernel
from ltk_jax.kernels._measures import RowPairs

MOST_ROWS, MAX_ITER, TOL = 2048, 30, 0.02
# Rows are taken in independent blocks of this size at most, and smaller ones if views are many.
_BLOCK, _VIEWS_OF_A_BLOCK, _FEWEST_HALVED = 1024, 4, 192
# A view is kept if the data are e to this power times likelier with it.
_WORTH_OF_A_VIEW = 3.0
# The furthest that the ascent goes, in logarithms.
_REACH = 24.0

Stacks = tuple[Stack, ...]


class Blocks(NamedTuple):
    """Rows, (m, ...), or with a first axis over independent blocks of them.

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

    def split(self, most: int = MOST_ROWS, round_size: Callable[[int], int] = int) -> "Blocks":
        """In blocks of at most that many adjacent rows. Groups cost more, so theirs are halved."""
        count = -(-(m := len(self.X)) // most)
        count *= 2 if self.groups is not None and m > _FEWEST_HALVED * count else 1
        size = -(-m // count)
        rows = size * np.arange(count)[:, None] + np.arange(round_size(size))
        is_real = (rows < m) & (np.arange(rows.shape[1]) < size)
        blocks = jax.tree.map(lambda x: x[rows % m], self)
        importance = None if self.importance is None else blocks.importance * is_real
        return blocks._replace(weight=blocks.weight * is_real, importance=importance)


def block_size(n_views: int) -> int:
    return max(_BLOCK // 4, int(_BLOCK * min(1, _VIEWS_OF_A_BLOCK / n_views) ** 0.5))


class SearchEnd(NamedTuple):
    """Where a search ended.

    Attributes:
        stacks, factors: The views' kernels, and what each is to be multiplied by: zero if it was
            dropped, and such that their sum has a variance of 1 in feature space.
        gamma: The one that goes with that sum.
        noise: The variance of y's noise.
        weights: Each of their `_terms`' share of the variance, (views, terms).
    """

    stacks: Stacks
    factors: Any
    gamma: Any
    noise: Any
    weights: Any
    log_evidence: Any
    n_iter: Any
    converged: Any
    is_constant: Any = False


def _gram(kernel: Kernel, X: jax.Array) -> jax.Array:
    # Float32 rows that come with their remainders lie too far apart for rough distances.
    return kernel._gram(RowPairs(X, X, roughly=X.ndim == 2))


def variance_of(kernel: Kernel, X: jax.Array, weight: jax.Array) -> jax.Array:
    """Its variance in feature space, or 0 where that is only rounding."""
    share, gram = divide(weight, jnp.sum(weight)), _gram(kernel, X)
    spread = (size := jnp.diagonal(gram) @ share) - share @ gram @ share
    return jnp.where(spread > 100 * jnp.finfo(X.dtype).eps * size, spread, 0)


def _fold_views(visit: Callable[[Any, Stack], Any], carry: Any, stacks: Stacks) -> Any:
    """`carry` after `visit(carry, view)` for each view. Reverse mode holds one view at a time."""
    for stack in stacks:
        if len(stack.view) == 1:
            carry = visit(carry, jax.tree.map(lambda x: x[0], stack))
        else:
            step = jax.checkpoint(lambda carry, view: (visit(carry, view), None), prevent_cse=False)
            carry = lax.scan(step, carry, stack)[0]
    return carry


@pytree
class KernelSearch:
    """The rows, in blocks, and the parameters that are to suit them. Scoring takes one block."""

    blocks: Blocks
    parameters: Parameters
    by_scoring: bool = static(default=False)

    def each_block(self, function: Callable[..., Any], *more: jax.Array) -> Any:
        """`function(block, *more)`, stacked."""
        given = self.blocks, *more
        if len(self.blocks.X) == 1:
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], given)))
        return lax.map(lambda block: function(*block), given)

    def kernels(self, point: jax.Array) -> tuple[Stacks, jax.Array]:
        """With their gamma, which stays large enough for a fit to be certified."""
        stacks, noise = self.parameters.at(point)
        rows, weight = RowPairs(lax.collapse(self.blocks.X, 0, 2), None), self.blocks.weight.ravel()

        def add(total: jax.Array, view: Stack) -> jax.Array:
            return total + view.kernel._gram(rows.afresh()) @ weight

        size = divide(_fold_views(add, jnp.zeros_like(noise), stacks), jnp.sum(weight))
        return stacks, noise + 10 * jnp.finfo(noise.dtype).eps ** 0.5 * size

    def grams(self, stacks: Stacks) -> jax.Array:
        def of_block(block: Blocks) -> jax.Array:
            zero = jnp.zeros((len(block.X),) * 2, block.X.dtype)
            return _fold_views(lambda total, x: total + _gram(x.kernel, block.X), zero, stacks)

        return self.each_block(of_block)

    def evidence(self, grams: jax.Array, gamma: jax.Array) -> tuple[jax.Array, jax.Array]:
        """And the variance of the noise that suits y."""

        def of_block(block: Blocks, gram: jax.Array) -> tuple[jax.Array, jax.Array]:
            ridge = Ridge.of(gram, block.weight, gamma, block.basis)
            if block.importance is None:
                return ridge.log_evidence(block.y), ridge.noise(block.y)
            errors = ridge.held_out(ridge.residuals(block.y), block.groups)[0]
            return jnp.sum(block.importance @ errors**2), ridge.noise(block.y)

        values, noises = self.each_block(of_block, grams)
        total, importance = jnp.sum(values), self.blocks.importance
        if importance is not None:
            count, tiny = jnp.sum(importance) * self.blocks.y.shape[-1], jnp.finfo(total.dtype).tiny
            total = -count / 2 * (1 + jnp.log(2 * jnp.pi * total / count + tiny))
        return total, jnp.mean(noises)

    def information(self, point: jax.Array) -> jax.Array:
        """The average information, (dK_i c)' P (dK_j c) / 2, plus the priors' precisions."""
        X, y, weight, basis = (x[0] for x in self.blocks[:4])

        def covariance(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            stacks, gamma = self.kernels(point)
            return self.grams(stacks)[0], gamma

        (gram, gamma), along = jax.linearize(covariance, point)
        coef = (ridge := Ridge.of(gram, weight, gamma, basis)).coef(y)

        def image(direction: jax.Array) -> jax.Array:
            change, noise = along(direction)
            return change @ coef + noise * divide(coef, weight[:, None])

        images = jnp.moveaxis(lax.map(image, jnp.eye(len(point), dtype=X.dtype)), 0, -1)
        solved = ridge.coef(lax.collapse(images, 1)).reshape(y.size, -1)
        images = images.reshape(y.size, -1)
        # The overall variance follows each move, which takes its own direction out.
        pulls = coef.ravel() @ images
        products = images.T @ solved - divide(jnp.outer(pulls, pulls), jnp.vdot(coef, y))
        prior = self.parameters.precision * self.parameters.stride**2
        return divide(gamma * products, 2 * ridge.noise(y)) + jnp.diag(prior)

    def ascent(self, tol: Any, max_iter: Any) -> Any:
        plain = self.lbfgs(tol, max_iter)
        if not self.by_scoring:
            return plain
        return Scoring(
            lambda x: (*plain.value_and_slope(x), self.information(x)), plain.upper, tol, max_iter
        )

    def lbfgs(self, tol: Any, max_iter: Any) -> Ascent:
        reach = _REACH / self.parameters.stride
        both = jax.value_and_grad(lambda point: _log_posterior(point, self))
        return Ascent(both, -reach, reach, lambda _: tol, max_iter)

    def run(
        self,
        start: Any = None,
        tol: Any = TOL,
        max_iter: Any = MAX_ITER,
        report: Callable[[], Any] = lambda: None,
        with_noise: bool = False,
    ) -> SearchEnd:
        """By default it starts at the priors' means.

        An eager search makes a call for each evaluation, to `report` and to be interruptible.
        """
        xp, dtype = namespace(tol, max_iter), self.blocks.X.dtype
        given = jax.device_put((self, xp.asarray(tol, dtype), xp.asarray(max_iter, np.int32)))
        first: Any = np.zeros(len(self.parameters.mean), dtype) if start is None else start
        if eager := is_eager():
            climb, unfinished = _begin(first, *given), True
            while unfinished:
                climb, unfinished = _step(climb, *given)
                report()
        else:
            first, fixed = lax.stop_gradient((first, given))
            climb = _climb(first, *fixed)
        return _finish(given[0], climb, given[2], eager=eager, with_noise=with_noise)


def _log_posterior(point: jax.Array, search: KernelSearch) -> jax.Array:
    stacks, gamma = search.kernels(point)
    evidence = search.evidence(search.grams(stacks), gamma)[0]
    return evidence - jnp.sum(search.parameters.prior_costs(point))


@compiled()
def _begin(start: jax.Array, search: KernelSearch, tol: jax.Array, max_iter: jax.Array) -> Any:
    return search.ascent(tol, max_iter).begin(start)


@compiled()
def _step(climb: Any, search: KernelSearch, tol: jax.Array, max_iter: jax.Array) -> Any:
    ascent = search.ascent(tol, max_iter)
    return (climb := ascent.step(climb)), ascent.unfinished(climb)


@compiled()
def _climb(start: jax.Array, search: KernelSearch, tol: jax.Array, max_iter: jax.Array) -> Any:
    ascent = search.ascent(tol, max_iter)
    return lax.while_loop(ascent.unfinished, ascent.step, ascent.begin(start))


def _worth_keeping(search: KernelSearch, point: jax.Array, variances: jax.Array) -> tuple:
    """Drop in turn each view that is of little worth, but not the last.

    A rough kernel can stand in for the noise, so the noise is offered each view's variance.
    Returns 0 or 1 for each view: whether it is kept, and whether it was noise. Then whether
    those that are left are of little worth too.
    """
    (stacks, gamma), parameters = search.kernels(point), search.parameters
    grams, costs = search.grams(stacks), parameters.prior_costs(point)

    def visit(old: tuple, stack: Stack) -> tuple:
        (kept, is_noise, grams, evidence), view = old, stack.view
        grams -= search.each_block(lambda block: _gram(stack.kernel, block.X))
        gammas = gamma + is_noise @ variances + np.array([0, 1]) * variances[view]
        values = lax.map(lambda x: search.evidence(grams, x)[0], gammas)
        values = jnp.nan_to_num(values, nan=-np.inf)
        worth = evidence - jnp.max(values) - jnp.sum(costs, where=parameters.owner == view)
        kept, is_noise = kept.at[view].set(0), is_noise.at[view].set(values[1] > values[0])
        goes = (worth < _WORTH_OF_A_VIEW) & (kept @ variances > 0)
        return select(goes, (kept, is_noise, grams, jnp.max(values)), old)

    start = jnp.ones_like(variances), 0 * variances, grams, search.evidence(grams, gamma)[0]
    kept, is_noise, _, evidence = _fold_views(visit, start, stacks)
    worth = evidence - search.evidence(0 * grams, gamma)[0]
    worth -= jnp.sum(costs * kept[parameters.owner], where=parameters.owner >= 0)
    return kept, is_noise, worth < _WORTH_OF_A_VIEW


@compiled("eager", "with_noise")
def _finish(
    search: KernelSearch, climb: Any, max_iter: jax.Array, eager: bool, with_noise: bool
) -> SearchEnd:
    point, height = climb.point, climb.height
    if not eager:
        inverse_hessian = implicit.dense_inverse_hessian(_log_posterior)
        point = implicit.stationary_point(_log_posterior, inverse_hessian, point, search)
        height = implicit.optimal_value(_log_posterior, height, point, search)
    (stacks, gamma), (X, _, weight, *_) = search.kernels(point), search.blocks
    noise = search.evidence(search.grams(stacks), gamma)[1] if with_noise else None

    def measure(found: jax.Array, stack: Stack) -> jax.Array:
        own = [variance_of(term, X[0], weight[0]) for term in stack.kernel._terms()]
        return found.at[stack.view].set(jnp.stack(own))

    shape = sum(len(stack.view) for stack in stacks), len(stacks[0].kernel._terms())
    variances = _fold_views(measure, jnp.zeros(shape, X.dtype), stacks)
    kept, is_constant = jnp.ones(len(variances), X.dtype), False
    if len(kept) > 1:
        totals = jnp.sum(variances, axis=1)
        kept, is_noise, is_constant = _worth_keeping(*lax.stop_gradient((search, point, totals)))
        gamma += is_noise @ totals
    total = jnp.sum(variances := variances * kept[:, None])
    # On rows that are all alike, any weights will do.
    weights = jnp.where(total > 0, divide(variances, total), 1 / variances.size)
    total = jnp.where(total > 0, total, 1)
    evidence = height + jnp.sum(search.parameters.prior_costs(point))
    counts = climb.steps, climb.steps < max_iter, is_constant
    return SearchEnd(stacks, kept / total, gamma / total, noise, weights, evidence, *counts)
