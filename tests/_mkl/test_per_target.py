"""fit_mkl_per_target, against dense algebra for each target and each candidate."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mkl_reference import M, optimum, problem, weights
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.stats import multivariate_normal

import ltk_jax as ltk
from ltk_jax._mkl.per_target.candidates import default_candidates

rng = np.random.default_rng(0)
GRAMS = problem(n=3)[0]
Y = np.column_stack(
    [rng.multivariate_normal(np.ones(M), K + 0.05 * np.eye(M)) for K in [*GRAMS] * 2]
)
Z, WEIGHT = rng.normal(size=(M, 2)), weights()
OPTIONS = {"fit_intercept": True, "covariates": Z, "sample_weight": WEIGHT}


def test_each_target_is_the_certified_fit_at_its_own_weights_and_gamma():
    result = ltk.fit_mkl_per_target(GRAMS, Y, **OPTIONS)
    assert result.converged.all()
    assert_allclose(result.weights.sum(axis=1), 1)
    values, parts = result.predict(GRAMS, covariates=Z), result.predict_per_kernel(GRAMS)
    for t, y in enumerate(Y.T):
        gram, gamma = np.tensordot(result.weights[t], GRAMS, 1), float(result.gamma[t])
        truth = optimum(gram[None], y, gamma, **OPTIONS)
        assert result.lower_bound[t] <= truth * (1 + 1e-6)
        assert result.objective[t] == pytest.approx(truth, rel=1e-6, abs=1e-9)
        alone = ltk.fit_kernel(gram, y, gamma, **OPTIONS).predict(gram, covariates=Z)
        assert_allclose(values[:, t], alone, atol=1e-6)
    design = np.sqrt(WEIGHT)[:, None] * np.c_[np.ones(M), Z]
    variances = np.array([np.linalg.lstsq(design, np.sqrt(WEIGHT)[:, None] * x)[1] for x in parts])
    assert_allclose(result.shares, (variances / variances.sum(axis=0)).T, atol=1e-8)


def test_the_choice_is_that_of_the_highest_marginal_likelihood():
    gammas, candidates = [0.01, 0.1, 1.0], default_candidates(3)
    result = ltk.fit_mkl_per_target(GRAMS, Y, gammas=gammas, fit_intercept=True)
    contrasts = null_space(np.ones((1, M)))
    grams = contrasts.T @ GRAMS @ contrasts
    mixtures = candidates / np.trace(grams, axis1=1, axis2=2)

    def log_density(y, mixture, gamma):
        covariance = np.tensordot(mixture, grams, 1) + gamma * np.eye(M - 1)
        scale = y @ np.linalg.solve(covariance, y) / (M - 1)
        return multivariate_normal.logpdf(y, cov=scale * covariance)

    pairs = list(itertools.product(mixtures / mixtures.sum(axis=1, keepdims=True), gammas))
    for t, y in enumerate(Y.T @ contrasts):
        mixture, gamma = max(pairs, key=lambda pair, y=y: log_density(y, *pair))
        assert_allclose([*result.weights[t], result.gamma[t]], [*mixture, gamma], atol=1e-9)


def test_units_origins_and_absent_rows_change_nothing_in_float32():
    y, kept = np.round(8 * Y) / 8, WEIGHT > 0
    options = {"fit_intercept": True, "sample_weight": WEIGHT}
    plain = ltk.fit_mkl_per_target(GRAMS.astype("f"), y, **options)
    expected = plain.predict(GRAMS)

    @given(*map(st.sampled_from, ([0, 2**18], [1, 2.0**-30], [1, 2.0**20], [0, 1e20])))
    def check(offset, unit, kernel_unit, fill):
        units, grams = (
            unit ** (np.arange(6) % 2),
            GRAMS * kernel_unit ** np.arange(3)[:, None, None],
        )
        given = (
            np.where(kept & kept[:, None], grams, fill),
            np.where(kept[:, None], units * (y + offset), fill),
        )
        result = ltk.fit_mkl_per_target(*(x.astype("f") for x in given), **options)
        assert result.converged.all()
        assert_allclose(result.shares, plain.shares, atol=1e-3)
        assert_allclose(
            result.predict(grams) / units - offset, expected, atol=0.04 if offset else 2e-3
        )

    check()


@pytest.mark.slow
def test_derivatives_match_finite_differences_and_it_is_batched():
    def read(t):
        options = OPTIONS | {"covariates": Z + t * Z**2, "sample_weight": WEIGHT ** (1 + t)}
        result = ltk.fit_mkl_per_target(GRAMS + t * GRAMS**2, Y + t * Y**2, **options)
        parts = result.objective, result.coef, result.weights, result.gamma, result.covariate_coef
        return jnp.concatenate([part.ravel() for part in (*parts, result.shares)])

    low, high = jax.jit(jax.vmap(read))(jnp.array([-1e-5, 1e-5]))
    slope = jax.jit(jax.jacfwd(read))(0.0)
    assert_allclose(slope, (high - low) / 2e-5, rtol=1e-3, atol=1e-4)
    assert_allclose(jax.jit(jax.grad(lambda t: read(t).sum()))(0.0), slope.sum(), rtol=1e-6)


def test_constant_targets_and_kernels_are_certified():
    y = np.c_[Y[:, :4], np.full(M, 3.0), np.zeros(M)]
    for grams in np.stack([GRAMS[0], np.ones((M, M)), 0 * GRAMS[0]]), 0 * GRAMS:
        result = ltk.fit_mkl_per_target(grams, y, **OPTIONS)
        assert result.converged.all()
        assert_allclose(result.predict(grams, covariates=Z)[:, 4:], y[:, 4:], atol=1e-12)


def test_wrong_input_names_its_cause():
    for grams, y, message in [
        (GRAMS, Y[:, 0], r"pass y\[:, None\]"),
        (GRAMS, np.where(Y > 2, np.nan, Y), "y contains NaN"),
        (GRAMS * np.nan, Y, "grams contains NaN"),
        (GRAMS - 0.5 * np.eye(M), Y, "not positive semidefinite"),
        (np.triu(GRAMS), Y, "not symmetric"),
    ]:
        with pytest.raises(ValueError, match=message):
            ltk.fit_mkl_per_target(grams, y, **OPTIONS)
    with pytest.raises(ValueError, match="gamma must be positive"):
        ltk.fit_mkl_per_target(GRAMS, Y, gammas=[0.0, 0.1, 1], fit_intercept=True)
    with pytest.raises(ValueError, match="candidates must be finite"):
        ltk.fit_mkl_per_target(GRAMS, Y, candidates=-default_candidates(3), **OPTIONS)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 40])
def test_the_candidates_hold_each_kernel_alone_and_the_even_mixture(n):
    found = default_candidates(n)
    assert len(found) < 7 * n
    for wanted in [*np.eye(n), np.full(n, 1 / n)]:
        assert np.isclose(found, wanted).all(axis=1).sum() == 1
