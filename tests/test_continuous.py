"""`fit_continuous` reaches the optimum, and the optimum is as the talk's theorem says."""

import continuous_reference as reference
import mkl_reference
import numpy as np
import pytest
from continuous_reference import BLOCKS, FAMILY, GAMMA, M
from hypothesis import given
from hypothesis import strategies as st

import ltk_jax as ltk
from ltk_jax.kernels import GaussianFamily


@given(st.integers(0, 1000), st.floats(-6, 1), st.sampled_from([0, 1e-3, 0.3]), st.floats(0, 4))
def test_fit_is_certified_and_keeps_only_maximisers(seed, log_gamma, lower, log_upper):
    X, y = reference.problem(seed)
    gamma, family = 10**log_gamma, GaussianFamily(lower, 10**log_upper, BLOCKS)
    result = ltk.fit_continuous(family, X, y, gamma)
    reference.assert_optimal(result, X, y, gamma, family)

    (params, weights), apart, c = reference.kept(result), reference.distances(X), result.coef
    forms = reference.grams(apart, params) @ np.asarray(c) @ np.asarray(c)
    top = reference.highest_form(apart, c, family.lower, family.upper)
    np.testing.assert_allclose(forms, top, rtol=1e-4)
    assert len(weights) <= M + 1
    assert weights.sum() == pytest.approx(1)
    assert np.all((params >= family.lower) & (params <= family.upper))


def test_predictions_are_those_of_the_learned_kernel():
    (X, y), (new, _) = reference.problem(), reference.problem(1, m=7)
    result = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    kernel = reference.mixture(result, reference.distances(X))
    coef = np.linalg.solve(kernel + GAMMA * np.eye(M), y)
    expected = reference.mixture(result, reference.distances(new, X)) @ coef
    np.testing.assert_allclose(result.predict(new), expected, atol=1e-5)


def test_no_grid_inside_the_box_does_better():
    X, y = reference.problem()
    result = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    grams = reference.grams(reference.distances(X), reference.grid(0.01, 30, 2, 5))
    assert result.objective < mkl_reference.optimum(grams, y, GAMMA)
