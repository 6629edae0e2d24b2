"""Statistics of columns, against NumPy's and SciPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import rankdata

from ltk_jax._base.columns import mean_ranks, moments


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 60))
def test_ties_share_their_mean_rank(m, d, n_values):
    X = np.random.default_rng(m).integers(n_values, size=(m, d)).astype(float)
    np.testing.assert_array_equal(mean_ranks(X), rankdata(X, axis=0))


@pytest.mark.parametrize("unit", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize("least_weight", [0, 1])
def test_moments_of_many_blocks_hold_in_any_unit(unit, least_weight):
    rng = np.random.default_rng(0)
    X, weight = 1e4 + rng.normal(size=(5000, 40)), rng.integers(least_weight, 4, 5000) * 1.0
    X[:, 0], X[weight == 0] = 0.1, np.nan
    mean, deviations = moments(unit * X, weight)
    repeated = np.repeat(X, weight.astype(int), axis=0)
    np.testing.assert_allclose(mean / unit, repeated.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(deviations[1:] / unit, repeated.std(axis=0)[1:], rtol=1e-9)
    assert deviations[0] == 0
