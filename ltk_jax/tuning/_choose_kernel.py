"""Choosing a kernel and gamma by the marginal likelihood, with no held-out rows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, nan_if, root
from ltk_jax._base.compiling import compiled, is_eager
from ltk_jax._base.inputs import (
    any_fault,
    as_shifted,
    cast,
    cast_scalar,
    constant_columns,
    not_finite,
    raise_first,
)
from ltk_jax._base.pytrees import pytree
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.units import Standard, standard_form, without_fill
from ltk_jax._learning import learn
from ltk_jax._learning.expression import TERMS
from ltk_jax._selection import given_kernel, kernel_parameters, kernel_search
from ltk_jax._selection.holdout import Holdout, read_groups
from ltk_jax._selection.kernel_parameters import ColumnSet, ViewColumns
from ltk_jax._selection.kernel_search import Blocks, KernelSearch, SearchEnd
from ltk_jax.kernels import Kernel, Linear, Standardized
from ltk_jax.kernels._algebra import absorbing, total
from ltk_jax.kernels._kernel import require_single
from ltk_jax.kernels._rows import Header, as_numbers, is_narrowed, with_remainders
from ltk_jax.kernels._views import Views, resolve_views
from ltk_jax.losses import Square
from ltk_jax.tuning._criteria import log_marginal_likelihood

_BAD_X = "X contains NaN or infinity. Drop those rows, or fill them."


@pytree
class ChosenKernel:
    """What `choose_kernel` returns, as an immutable pytree.

    Attributes:
        kernel: The expression, on the columns of X in their own units.
        gamma: The penalty's strength that goes with it.
        weights: Each term's share of the variance. For a kernel that was given, (1, terms).
            Otherwise (views, 3): Matern 3/2, Matern 1/2 and linear, which are exactly zero for a
            view that does not help. With `warp`, (views, 4): Matern 5/2, Matern 1/2, linear and
            additive.
        rates: With no `kernel` or `warp`: the factor on each column's squared differences, in its
            own units, (d,). For a column in several views, their sum.
        log_evidence: The log marginal likelihood of the standardised y where the search ended.
        n_iter: The evaluations that it took.
        converged: Whether it ended before `max_iter`.
    """

    kernel: Kernel
    gamma: jax.Array
    weights: jax.Array
    rates: jax.Array | None
    log_evidence: jax.Array
    n_iter: jax.Array
    converged: jax.Array

    def gram(self, X: Any, Z: Any = None) -> jax.Array:
        """The kernel between the rows X and Z, (len(X), len(Z)). By default Z is X."""
        return self.kernel(X, Z, exact_distances=self.rates is None)


def choose_kernel(
    X: Any,
    y: Any,
    *,
    kernel: Kernel | None = None,
    fixed: Any = (),
    views: Any = "all",
    sample_weight: Any = None,
    groups: Any = None,
    fit_intercept: bool = True,
    warp: bool = False,
    tol: Any = None,
    max_iter: Any = None,
) -> ChosenKernel:
    """A kernel and a gamma for `fit_kernel`, at a local maximum of `log_marginal_likelihood`.

    By default each view has a Matern 3/2, a Matern 1/2 and a linear kernel, with a rate for each
    column, and a normal prior draws the rates' logarithms together. Beyond 2,048 rows it reads a
    fixed sample. Derivatives are those of the maximum, so ask for a small `tol` and a large
    `max_iter` there.

    Args:
        X: The rows, (m, d), with columns in any units.
        y: The targets, (m,) or (m, k). For classes, a column of -1 and +1 for each.
        kernel: An expression whose numbers are to be learned, with no prior, from the values that
            it holds. A period also starts from a periodogram's peaks, within a factor of 3. If
            each term has a factor, those are then variances of y, and gamma is the noise's. Of a
            rate and the `scale` around it, only one moves.
        fixed: The names of numbers that stay as they are, such as "period".
        views: As in `make_bank`, with no `kernel`.
        sample_weight, fit_intercept: As in the fit that is to follow.
        groups: A label for each row, known outside any trace. The criterion is then the error of
            predicting each group from the others, in place of the likelihood.
        warp: Learn the estimators' kernel for many rows instead, with a warp of each column and a
            mixing of them, by `max_iter` steps of Adam on blocks from all the rows. It sorts
            values, so it cannot be traced, and it takes no `kernel` or `tol`.
        tol: The search ends once its steps promise less than this gain in the log likelihood.
            By default 0.02, or with a `kernel` 0.001.
        max_iter: The most evaluations, of one factorisation each. By default 30, with a
            `kernel` 300, and with `warp` 125 to 500.

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give NaN.

    >>> import ltk_jax as ltk
    >>> X = np.random.default_rng(0).uniform(-2, 2, size=(80, 3))
    >>> y = np.sin(2 * X[:, 1])
    >>> kernel = ltk.tuning.choose_kernel(X, y)
    >>> fit = ltk.fit_kernel(kernel.gram(X), y, kernel.gamma, fit_intercept=True)
    >>> int(kernel.rates.argmax()), round(float(fit.predict(kernel.gram([[0, 0.8, 0]], X))[0]), 1)
    (1, 1.0)
    >>> start = 1.0 * ltk.kernels.Periodic(2.5).on(1)
    >>> found = ltk.tuning.choose_kernel(X, y + 0.01 * X[:, 0], kernel=start).kernel
    >>> round(float(found.kernel.kernel.period), 2)
    3.14
    """
    if np.ndim(X) != 2 or 0 in np.shape(X):
        raise ValueError(f"X must have shape (m, d), with rows and columns, not {np.shape(X)}.")
    header, (m, d) = Header.of(X), np.shape(X)
    if kernel is not None:
        require_single(kernel, "choose_kernel")
        if not (isinstance(views, str) and views == "all"):
            raise ValueError("A kernel picks its own columns, with .on(...): drop views.")
        kernel = kernel._resolve(header)
    elif len(fixed):
        raise ValueError("fixed names the numbers of a kernel: pass one as kernel=.")
    if warp and (kernel is not None or tol is not None):
        raise ValueError("warp=True builds its own kernel in max_iter steps: drop kernel and tol.")
    X = as_numbers(X, kernel._reads(d) if kernel else None)
    dtype, search = as_shifted(X, "X")[0].dtype, given_kernel if kernel else kernel_search
    standard = standard_form(y, m, dtype, 1.0, Square(), sample_weight, fit_intercept)[0]
    rows, origin = as_shifted(X, "X", dtype, counted=standard.risk.weight > 0)
    tol = cast_scalar(search.TOL if tol is None else tol, "tol", dtype)
    stopping = stopping_rule(tol, search.MAX_ITER if max_iter is None else max_iter, dtype)
    table, y, weight, units, faults = _standardised(rows, origin, standard)
    if kernel:
        kernel = kernel._cast(dtype)
        table = with_remainders(X) if is_narrowed(X, dtype) else cast(X, "X", dtype)
        table, faults = _counted_rows(table, weight), faults | kernel._faults()
    raise_first(faults := faults | stopping_faults(*stopping))

    ones, labels = np.ones(m, dtype), read_groups(groups, m)
    ranks = np.random.default_rng(0).permutation(m)
    holdout = Holdout(ones, ones, np.zeros(m, int), ranks, labels).split_by(None, ones)
    sample = holdout.sample(kernel_search.MOST_ROWS)
    data = Blocks(table, y, weight, np.ones((m, int(bool(fit_intercept))), dtype))
    if labels is not None:
        count = holdout.count(labels)  # as if the rows of a group had one y
        data = data._replace(importance=weight * count / m, groups=labels)
    columns = resolve_views(views, d, header.names)[1]
    if warp:
        return _warped(data, sample, units, header, columns, max_iter or learn.default_steps(m))
    data, given = jax.tree.map(lambda x: x[sample], data), (rows, standard, kernel)
    if kernel:
        held = given_kernel.held_numbers(kernel, fixed)
        choice = given_kernel.learn_numbers(data.split(), kernel, held, *stopping)
        is_free = not any(kernel._numbers()[j].name == "variance" for j in held)
        return _of_given(choice, units, faults, given, is_free=is_free)
    sets = [ViewColumns([x], [x]) for x in (ColumnSet(x, x, len(x)) for x in columns)]
    parameters = kernel_parameters.relevances(sets, 1.0, dtype, int)
    choice = KernelSearch(data.split(kernel_search.block_size(len(sets))), parameters).run(
        None, *stopping
    )
    order = tuple(tuple(stack.view.tolist()) for stack in parameters.stacks)
    found = _of_default(choice, units, faults, given, columns=columns, order=order)
    return dataclasses.replace(found, kernel=found.kernel._resolve(header))


def _warped(
    data: Blocks, sample: np.ndarray, units: Any, header: Header, views: Views, steps: Any
) -> ChosenKernel:
    """`learn_kernel` on standardised rows. It is judged on the `sample` of them."""
    if not is_eager():
        raise ValueError("warp=True cannot be traced: call it outside jit, vmap and grad.")
    (X, y, weight, basis, _, groups), units = jax.tree.map(np.asarray, (data, units))
    given = X, y, weight, basis, np.zeros(header.width, bool), np.arange(header.width)
    options: Any = {"views": [*map(np.unique, views)], "groups": groups, "steps": int(steps)}
    kernel, gamma = learn.learn_kernel(*given, **options)
    X, y, weight = (x[sample[weight[sample] > 0]] for x in (X, y, weight))
    kernel, gamma, shares = learn.at_unit_variance(kernel._children(), gamma, X, len(TERMS))
    evidence = log_marginal_likelihood(
        kernel(X), y, gamma, sample_weight=weight, fit_intercept=bool(basis.shape[1])
    )
    widths = 1 / np.where(units.factors > 0, units.factors, 1)
    kernel = Standardized(kernel, units.center, widths)._cast(X.dtype)._resolve(header)
    found = gamma * units.gamma, shares, None, evidence, int(steps), True
    return ChosenKernel(kernel, *jax.tree.map(jnp.asarray, found))  # type: ignore[arg-type]


class _CallersUnits(NamedTuple):
    """X's means and the factors that standardise it; and the units of gamma and y's variance."""

    center: jax.Array
    factors: jax.Array
    gamma: jax.Array
    variance: jax.Array


@compiled()
def _standardised(X: jax.Array, origin: jax.Array, standard: Standard) -> tuple[Any, ...]:
    """X, y and the weights at unit size; the `_CallersUnits`; and the faults."""
    y, weight, counted = standard.risk.y, standard.risk.weight, standard.risk.weight > 0
    share, faults = divide(weight, jnp.sum(weight)), standard.faults | {_BAD_X: not_finite(X)}
    is_flat = constant_columns(jnp.where(counted, X, X[jnp.argmax(weight)]) + origin)
    mean = jnp.sum(share * jnp.where(counted, X, 0), axis=0)
    centred = without_fill(X - mean, weight)
    reach = jnp.max(jnp.abs(centred), axis=0, where=counted, initial=0)
    deviation = reach * root(jnp.sum(share * divide(centred, reach) ** 2, axis=0))
    # Times far from 0 may look flat in float32, but are then spread over whole numbers.
    factors = divide(1, jnp.where(is_flat & (reach < 1), 0, deviation))
    typical = divide(jnp.sum(weight), jnp.sum(counted, dtype=X.dtype))
    y -= standard.risk.fit_intercept * jnp.sum(share * y, axis=0)
    size = root(jnp.mean(jnp.sum(share * y**2, axis=0)))
    unit = typical / standard.gamma
    units = _CallersUnits(origin + mean, factors, unit, (size * standard.units.y) ** 2)
    return centred * factors, divide(y, size), divide(weight[:, 0], typical), units, faults


@compiled()
def _counted_rows(X: jax.Array, weight: jax.Array) -> jax.Array:
    """With one that counts in place of each row of no weight."""
    return X[jnp.where(weight > 0, jnp.arange(len(X)), jnp.argmax(weight))]


def _chosen(
    kernel: Kernel, gamma: Any, rates: Any, choice: SearchEnd, faults: Any, given: Any
) -> Any:
    counts = choice.log_evidence, choice.n_iter, choice.converged
    found = ChosenKernel(kernel, gamma, choice.weights, rates, *counts)
    return nan_if(any_fault(faults), found, given)


@compiled("is_free")
def _of_given(
    choice: SearchEnd, units: _CallersUnits, faults: Any, given: Any, is_free: bool
) -> Any:
    kernel, gamma = jax.tree.map(lambda x: x[0], choice.stacks[0].kernel), choice.gamma
    gamma, noise = gamma / choice.factors[0], choice.noise * units.variance
    noise = jnp.where(noise > 0, noise, gamma)
    if is_free and (in_units_of_y := absorbing(kernel, noise / gamma)):
        kernel, gamma = in_units_of_y, noise
    return _chosen(kernel, gamma * units.gamma, None, choice, faults, given)


@compiled("columns", "order")
def _of_default(
    choice: SearchEnd, units: _CallersUnits, faults: Any, given: Any, columns: Views, order: Views
) -> Any:
    terms, rates = [], jnp.zeros_like(units.factors)
    for v, kernel in enumerate(kernel_parameters.by_view(choice.stacks, order)):
        mixture, scales = kernel_parameters.mixture_and_scales(kernel, choice.factors[v])
        view = np.array(columns[v])
        distance, linear = (scale[: len(view)] * units.factors[view] for scale in scales)
        rates = rates.at[view].add((choice.factors[v] > 0) * distance**2)
        terms += [mixture.on(view, distance), Linear().on(view, linear)]
    kernel = Standardized(total(terms), units.center)._cast(rates.dtype)
    return _chosen(kernel, choice.gamma * units.gamma, rates, choice, faults, given)
