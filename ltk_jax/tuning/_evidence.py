"""Choosing a kernel and gamma by the marginal likelihood, with no held-out rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import divide, nan_if, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import (
    Faults,
    any_fault,
    as_shifted,
    cast_scalar,
    constant_columns,
    not_finite,
    raise_first,
)
from ltk_jax._duality.arguments import stopping_faults, stopping_rule
from ltk_jax._duality.units import Standard, standard_form, without_fill
from ltk_jax._evidence import search
from ltk_jax._evidence.kernel import BAD_X, ChosenKernel
from ltk_jax._evidence.parameters import ColumnSet, ViewColumns
from ltk_jax._mkl.arguments import as_single_kernel
from ltk_jax._ridge.system import Ridge
from ltk_jax._selection.holdout import Holdout, read_groups
from ltk_jax.kernels._rows import column_names, resolve_views
from ltk_jax.losses import Square
from ltk_jax.operators._psd import is_psd


def log_marginal_likelihood(
    gram: Any, y: Any, gamma: Any, *, sample_weight: Any = None, fit_intercept: bool = False
) -> jax.Array:
    """The log density of y under N(b, s^2 (K / gamma + diag(1 / w))), at the s that suits it best.

    Up to a constant that is -(m log E(K) + log det(K + gamma I)) / 2 + m log(gamma) / 2. The
    determinant charges a kernel for its freedom, so unlike E this can compare kernels and gammas.
    Outputs share s, and an intercept b has a flat prior.

    Args:
        gram: K, (m, m).
        y, gamma, sample_weight, fit_intercept: As in `fit_kernel`.

    Returns:
        One number. Under a trace, bad values give NaN.

    >>> alike, apart = [[1, 1], [1, 1]], [[1, 0], [0, 1]]
    >>> [round(float(log_marginal_likelihood(K, [2, 2], 1.0)), 2) for K in (alike, apart)]
    [-3.67, -4.22]
    """
    kernel: Any = as_single_kernel(gram)
    gram = kernel.grams[0]
    given = y, len(gram), gram.dtype, gamma, Square(), sample_weight, fit_intercept
    value, faults = _checked_evidence(gram, standard_form(*given)[0])
    raise_first(faults)
    return value


@compiled()
def _checked_evidence(gram: jax.Array, standard: Standard) -> tuple[jax.Array, Faults]:
    (risk, gamma, units, faults), counted = standard, standard.risk.weight > 0
    kept = jnp.where(counted & counted.T, gram, 0)
    basis = jnp.ones((len(gram), int(risk.fit_intercept)), gram.dtype)
    value = Ridge.of(kept, risk.weight, gamma, basis).log_evidence(risk.y)
    value -= (jnp.sum(counted) - risk.fit_intercept) * risk.y.shape[1] * jnp.log(units.y)
    faults = faults | {
        "gram contains NaN or infinity. Look for missing values.": not_finite(gram),
        "gram must be symmetric and positive semidefinite.": ~is_psd(kept),
        "Precision ran out: raise gamma, or use float64.": not_finite(value),
    }
    return nan_if(any_fault(faults), value, (gram, standard)), faults


def choose_kernel(
    X: Any,
    y: Any,
    *,
    views: Any = "all",
    sample_weight: Any = None,
    groups: Any = None,
    fit_intercept: bool = True,
    tol: Any = search.TOL,
    max_iter: Any = search.MAX_ITER,
) -> ChosenKernel:
    """A kernel and a gamma for `fit_kernel`, at a local maximum of `log_marginal_likelihood`.

    Each view has a Matern 3/2, a Matern 1/2 and a linear kernel, with a rate for each column. A
    normal prior draws the rates' logarithms together. Beyond 2,048 rows it reads a fixed sample.
    Derivatives are those of the maximum, so ask for a small `tol` and a large `max_iter` there.

    Args:
        X: The rows, (m, d), with columns in any units.
        y: The targets, (m,) or (m, k). For classes, a column of -1 and +1 for each.
        views: As in `make_bank`.
        sample_weight, fit_intercept: As in the fit that is to follow.
        groups: A label for each row, known outside any trace. The criterion is then the error of
            predicting each group from the others, in place of the likelihood.
        tol: The search ends once its steps promise less than this gain in the log likelihood.
        max_iter: The most evaluations, of one factorisation each.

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
    """
    if np.ndim(X) != 2 or 0 in np.shape(X):
        raise ValueError(f"X must have shape (m, d), with rows and columns, not {np.shape(X)}.")
    (m, d), dtype = np.shape(X), as_shifted(X, "X")[0].dtype
    standard = standard_form(y, m, dtype, 1.0, Square(), sample_weight, fit_intercept)[0]
    rows, origin = as_shifted(X, "X", dtype, counted=standard.risk.weight > 0)
    tol, max_iter = stopping_rule(cast_scalar(tol, "tol", dtype), max_iter, dtype)
    table, y, weight, mean, factors, unit, faults = _standardised(rows, origin, standard)
    raise_first(faults := faults | stopping_faults(tol, max_iter))

    sets = [ColumnSet(x, x, len(x)) for x in resolve_views(views, d, column_names(X))[1]]
    ones, labels = np.ones(m, dtype), read_groups(groups, m)
    ranks = np.random.default_rng(0).permutation(m)
    holdout = Holdout(ones, ones, np.zeros(m, int), ranks, labels).split_by(None, ones)
    sample = holdout.sample(search.MOST_ROWS)
    data = search.Blocks(table, y, weight, np.ones((m, int(bool(fit_intercept))), dtype))
    if labels is not None:
        data = data._replace(importance=weight * holdout.count(sample) / len(sample), groups=labels)
    data, options = jax.tree.map(lambda x: x[sample], data), {"tol": tol, "max_iter": max_iter}
    kernel = search.search(data, [ViewColumns([x], [x]) for x in sets], deviation=1.0, **options)
    return _in_callers_units(kernel, origin, mean, factors, unit, faults, (rows, standard))


@compiled()
def _standardised(X: jax.Array, origin: jax.Array, standard: Standard) -> tuple[Any, ...]:
    """X, y and the weights at unit size; X's means and factors; the mean weight; and the faults."""
    y, weight, counted = standard.risk.y, standard.risk.weight, standard.risk.weight > 0
    share, faults = divide(weight, jnp.sum(weight)), standard.faults | {BAD_X: not_finite(X)}
    is_flat = constant_columns(jnp.where(counted, X, X[jnp.argmax(weight)]) + origin)
    mean = jnp.sum(share * jnp.where(counted, X, 0), axis=0)
    centred = without_fill(X - mean, weight)
    reach = jnp.max(jnp.abs(centred), axis=0, where=counted, initial=0)
    deviation = reach * root(jnp.sum(share * divide(centred, reach) ** 2, axis=0))
    # Times far from 0 may look flat in float32, but are then spread over whole numbers.
    factors = divide(1, jnp.where(is_flat & (reach < 1), 0, deviation))
    typical = divide(jnp.sum(weight), jnp.sum(counted, dtype=X.dtype))
    y -= standard.risk.fit_intercept * jnp.sum(share * y, axis=0)
    y = divide(y, root(jnp.mean(jnp.sum(share * y**2, axis=0))))
    unit = typical / standard.gamma
    return centred * factors, y, divide(weight[:, 0], typical), mean, factors, unit, faults


@compiled()
def _in_callers_units(
    kernel: ChosenKernel, origin: Any, mean: Any, factors: Any, unit: Any, faults: Any, given: Any
) -> ChosenKernel:
    changes = {"gamma": kernel.gamma * unit, "rates": kernel.rates * factors**2}
    kernel = dataclasses.replace(kernel, **changes, _origin=origin, _mean=mean, _factors=factors)
    return nan_if(any_fault(faults), kernel, given)
