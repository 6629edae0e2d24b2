"""Newton's method on the weights, on enough rows for it to keep a factor between steps."""

import jax
import jax.numpy as jnp
import mkl_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ltk_jax as ltk
from ltk_jax._duality.gram import CholeskyWhitener
from ltk_jax._mkl.square_loss import _CHORD_ROWS as M
from ltk_jax.operators import LowRankKernels

pytestmark = pytest.mark.slow
N = 8
GRAMS, Y = reference.problem(m=M, n=N)


def ridge(grams, weights, y, gamma):
    return np.linalg.solve(np.tensordot(weights, grams, 1) + gamma * np.eye(M), y)


@pytest.mark.parametrize("p", [1, 1.5])
def test_c_solves_the_equations_of_the_final_weights(p):
    @settings(max_examples=10)
    @given(st.integers(0, 10**6), st.floats(-3, 3))
    def holds(seed, decade):
        (grams, y), gamma = reference.problem(seed=seed, m=M, n=N), 10**decade
        result = ltk.fit_mkl(grams, y, gamma, p=p)
        assert result.converged
        assert reference.recomputed_gap(result, grams, y, gamma, p) <= result.gap + 1e-10
        c = ridge(grams, result.weights, y, gamma)
        assert np.linalg.norm(result.coef - c) <= 2e-6 * np.linalg.norm(c)

    holds()


@pytest.mark.parametrize(("dtype", "tol"), [("float64", 1e-6), ("float32", 1e-3)])
def test_weighted_rows_outputs_and_covariates(dtype, tol):
    grams, y = reference.problem(m=M, n=N, outputs=(2,))
    grams, years = grams.astype(dtype), 2000.0 + np.arange(M)[:, None] % 7
    options = {"sample_weight": reference.weights(m=M), "fit_intercept": True, "covariates": years}
    result = ltk.fit_mkl(grams, y, 0.5, **options)
    assert result.converged
    assert reference.recomputed_gap(result, grams, y, 0.5, **options) <= tol


def test_features_give_the_fit_of_their_kernels():
    features = np.random.default_rng(0).normal(size=(N, 3, M))
    y = Y + features[0, 0] - features[5, 1]
    short, whole = (
        ltk.fit_mkl(K, y, 9) for K in (LowRankKernels(features), features.mT @ features)
    )
    assert short.converged
    assert_allclose(short.objective, whole.objective, rtol=2e-6)
    assert_allclose(short.weights, whole.weights, atol=1e-3)


def test_a_batch_and_its_slopes_are_those_of_single_fits():
    def value(gamma):
        result = ltk.fit_mkl(GRAMS, Y, gamma, tol=1e-11)
        return jnp.sum(result.weights**2) + result.coef[0]

    gammas = np.array([0.03, 1, 30])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(gammas)
    assert_allclose(values, list(map(value, gammas)), rtol=1e-6)
    differences = [(value(g * 1.0001) - value(g * 0.9999)) / (2e-4 * g) for g in gammas]
    assert_allclose(slopes, differences, rtol=1e-3)


def test_a_path_takes_fewer_than_two_factors_for_each_point(monkeypatch):
    factors, factor, gammas = [], CholeskyWhitener.of, np.geomspace(10, 0.1, 20)

    def counted(matrix, h, jitter):
        jax.debug.callback(factors.append, matrix[0, 1])
        return factor(matrix, h, jitter)

    monkeypatch.setattr(CholeskyWhitener, "of", counted)
    jax.clear_caches()
    fits = jax.block_until_ready(ltk.tuning.path(ltk.fit_mkl, gammas, GRAMS, Y).fits)
    jax.clear_caches()
    assert len(gammas) <= len(factors) < 2 * len(gammas)
    for gamma, fit in zip(gammas, fits, strict=True):
        assert reference.recomputed_gap(fit, GRAMS, Y, gamma) <= 1e-6
        assert vars(fit).keys() == vars(fits[0]).keys()
