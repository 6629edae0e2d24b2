"""The posterior against scikit-learn's Gaussian process, and under transforms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import ltk_jax as ltk

rng = np.random.default_rng(0)
X, X_NEW, WEIGHT = rng.normal(size=(30, 2)), rng.normal(size=(7, 2)), rng.choice([2.0, 9], 30)
Y, KERNEL = 40 * np.sin(X[:, 0]) + rng.normal(size=30), Matern(1.5)
GRAMS = KERNEL(X), KERNEL(X_NEW, X), KERNEL(X_NEW)


def posterior(y=Y, gamma=0.3, grams=GRAMS, **options):
    return ltk.posterior(grams[0], y, gamma, *grams[1:], sample_weight=WEIGHT, **options)


def test_it_is_scikit_learns_process_at_the_likeliest_scale():
    found, covariance = posterior(), GRAMS[0] / 0.3 + np.diag(1 / WEIGHT)
    noise = Y @ np.linalg.solve(covariance, Y) / 30
    peer = GaussianProcessRegressor(noise / 0.3 * KERNEL, alpha=noise / WEIGHT, optimizer=None)
    mean, covariance = peer.fit(X, Y).predict(X_NEW, return_cov=True)
    assert_allclose(found.noise, noise, rtol=1e-10)
    assert_allclose(found.mean, mean, rtol=1e-9)
    assert_allclose(found.covariance, covariance, atol=1e-9)
    diagonal = posterior(grams=(*GRAMS[:2], np.ones(7)))
    assert diagonal.covariance is None
    assert_allclose(diagonal.variance, covariance.diagonal(), rtol=1e-9)


def test_an_intercept_is_a_constant_kernel_without_bound():
    found, wide = posterior(Y + 1e6, fit_intercept=True), posterior(grams=[x + 1e6 for x in GRAMS])
    assert_allclose(found.mean - 1e6, wide.mean, atol=1e-3)
    assert_allclose(found.covariance / found.noise, wide.covariance / wide.noise, atol=1e-5)
    assert_allclose(found.noise * 29, wide.noise * 30, rtol=1e-5)


def test_it_is_batched_and_differentiated_in_float32():
    def total(gamma):
        found = posterior(Y.astype("f"), gamma, [x.astype("f") for x in GRAMS], fit_intercept=True)
        return found.mean.sum() + found.variance.sum()

    with jax.enable_x64(False):
        gammas = np.array([0.29, 0.3, 0.31, -1], "f")
        values, slopes = map(np.asarray, jax.jit(jax.vmap(jax.value_and_grad(total)))(gammas))
    assert values.dtype == np.float32
    assert slopes[1] == pytest.approx((values[2] - values[0]) / 0.02, rel=0.01)
    assert np.isnan([values[3], slopes[3]]).all()


def test_bad_input_names_its_cause():
    for grams, message in [
        ((GRAMS[0], GRAMS[1].T, GRAMS[2]), "new rows first"),
        ((*GRAMS[:2], np.ones(6)), "test_gram must have shape"),
        ((-GRAMS[0], *GRAMS[1:]), "positive semidefinite"),
        ((GRAMS[0], np.nan * GRAMS[1], GRAMS[2]), "no NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior(grams=grams)
