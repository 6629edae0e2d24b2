"""The default kernel where there are rows enough to learn warps and mixings of the columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ltk_jax._base.columns import moments, reciprocal
from ltk_jax._learning.expression import TERMS
from ltk_jax._learning.learn import at_unit_variance, learn_kernel
from ltk_jax._leaves.partition import coordinates
from ltk_jax._selection.default_kernel import DefaultKernel
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import Training
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax.kernels import Kernel
from ltk_jax.kernels._rows import Header
from ltk_jax.kernels._views import Views

# The kernel has seen the held-out rows. Their residuals shrink as under this many free parameters.
# Few rows get few steps, which limits that.
_FREEDOM, _MOST_OPTIMISM = 200, 0.08
_SAMPLE = 256
# A column's rate is measured at this many rows, in a table of at most this many columns.
_MOVED_ROWS, _MOST_MOVED_COLUMNS = 8, 128


def outputs(training: Training, holdout: Holdout, classifies: bool) -> np.ndarray:
    """y as a matrix, in which no output counts for more because of its unit."""
    y = training.y.reshape(len(training.y), -1)
    return y if classifies else y * reciprocal(moments(y, holdout.weight)[1])


def _rates(kernel: Kernel, X: np.ndarray) -> np.ndarray:
    """The squared distance by which a row moves when each column rises by its deviation."""
    moves, rows = np.diag(X.std(axis=0)), X[:_MOVED_ROWS]
    changes = (coordinates(kernel, row + moves) - coordinates(kernel, row[None]) for row in rows)
    return np.mean([np.sum(change**2, axis=1) for change in changes], axis=0)


def learn_default(
    training: Training,
    holdout: Holdout,
    covariates: CovariateColumns,
    coding: Coding,
    header: Header,
    columns: Views,
    classifies: bool,
    seed: int,
    report: Callable[[float], Any],
) -> DefaultKernel:
    """For coded rows in which any numbered categories have become their effects."""
    X, is_indicator = training.X, coding.is_indicator.copy()
    is_indicator[[j for own in coding.numbered for j in (*own.effects, own.size)]] = False
    y, basis = outputs(training, holdout, classifies), covariates.design(X)
    given = X, y, holdout.importance, basis, is_indicator, coding.source
    options: Any = {"views": [*map(np.unique, columns)], "groups": holdout.groups, "seed": seed}
    is_series = coding.is_time.any() and np.all(coding.is_time | coding.is_indicator)
    kernel, gamma = learn_kernel(*given, is_series=bool(is_series), report=report, **options)
    sample = X[np.resize(holdout.sample(_SAMPLE), _SAMPLE)]
    kernel, gamma, weights = at_unit_variance(kernel._children(), gamma, sample, len(TERMS))
    kernel = kernel._cast(np.float64)._resolve(header)
    optimism = min(_FREEDOM / int(np.count_nonzero(holdout.weight)), _MOST_OPTIMISM)
    rates = (lambda: _rates(kernel, sample)) if X.shape[1] <= _MOST_MOVED_COLUMNS else None
    found = [*kernel._children()], weights, gamma, rates, header
    return DefaultKernel(*found, False, TERMS, 0.0 if classifies else optimism)
