"""The ridge system against refits, explicit inverses and finite differences."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from ltk_jax._ridge.forms import Cholesky
from ltk_jax._ridge.system import Ridge

M = 18
rng = np.random.default_rng(0)
FEATURES, Y = rng.normal(size=(5, M)), rng.normal(size=(M, 2))
GRAM, BASIS = FEATURES.T @ FEATURES, np.c_[np.ones(M), rng.normal(size=M)]
FORMS = pytest.mark.parametrize("kernel", [GRAM, FEATURES], ids=["dense", "low-rank"])


def refit(weight, gamma, basis=BASIS):
    """The values and the variance at every row, from the bordered system on the rows that count."""
    kept = weight > 0
    cross = np.c_[GRAM[:, kept], basis]
    inner = GRAM[kept][:, kept] + np.diag(gamma / weight[kept])
    system = np.block([[inner, basis[kept]], [basis[kept].T, np.zeros([basis.shape[1]] * 2)]])
    gains = np.linalg.solve(system, cross.T).T
    return gains[:, : kept.sum()] @ Y[kept], (GRAM - gains @ cross.T) / gamma


@jax.jit
def held_out(kernel, weight, gamma, groups):
    ridge = Ridge.of(kernel, weight, gamma, BASIS)
    return ridge.held_out(ridge.residuals(Y), groups)


@FORMS
@pytest.mark.parametrize("groups", [None, np.arange(M) % 5], ids=["rows", "groups"])
@given(st.integers(0, 10**6), st.floats(1e-3, 100))
def test_held_out_values_are_those_of_refits(kernel, groups, seed, gamma):
    weight = np.random.default_rng(seed).choice([0.5, 1, 3], M) * (np.arange(M) != seed % M)
    residuals, variances = held_out(kernel, weight, gamma, groups)
    labels = np.arange(M) if groups is None else groups
    for i in np.flatnonzero(weight):
        values, covariance = refit(weight * (labels != labels[i]), gamma)
        np.testing.assert_allclose(residuals[i], Y[i] - values[i], rtol=1e-6, atol=1e-8)
        assert variances[i] == pytest.approx(covariance[i, i], rel=1e-6)


@FORMS
def test_the_solve_and_the_covariance_are_the_bordered_systems(kernel):
    weight = np.arange(M) % 3 * 1.0
    collinear = np.c_[BASIS, BASIS.sum(axis=1)]
    ridge, (values, covariance) = Ridge.of(kernel, weight, 0.3, collinear), refit(weight, 0.3)
    np.testing.assert_allclose(GRAM @ ridge.coef(Y) + collinear @ ridge.basis_coef(Y), values)
    np.testing.assert_allclose(ridge.covariance(GRAM, GRAM, collinear), covariance, atol=1e-9)
    variance = ridge.covariance(GRAM, GRAM.diagonal(), collinear)
    np.testing.assert_allclose(variance, covariance.diagonal())


def test_free_parts_have_the_leverages_of_least_squares():
    ridge = Ridge.of(GRAM, np.ones(M), 2.0, BASIS)
    found = ridge.held_out(np.ones((M, 1)), parts=FEATURES[..., None])[0][:, 0]
    leverages = np.sum(linalg.orth(np.c_[BASIS, FEATURES.T]) ** 2, axis=1)
    np.testing.assert_allclose(found, 1 / (1 - leverages), rtol=1e-6)


@FORMS
@pytest.mark.parametrize("groups", [None, np.arange(M) % 5], ids=["rows", "groups"])
def test_the_criteria_have_the_right_derivatives(kernel, groups):
    def value(x):
        ridge = Ridge.of(kernel, 1 + x * np.arange(M), x, BASIS)
        return ridge.log_evidence(Y) + (ridge.held_out(ridge.residuals(Y), groups)[0] ** 2).sum()

    both = jax.jit(jax.value_and_grad(value))
    change = both(0.5001)[0] - both(0.4999)[0]
    np.testing.assert_allclose(both(0.5)[1], change / 2e-4, rtol=1e-5)


def test_an_inverse_by_blocks_is_the_inverse():
    matrix = np.cov(rng.normal(size=(301, 400)))
    factor = Cholesky.of(matrix)
    np.testing.assert_allclose(factor.inverse() @ matrix, np.eye(301), atol=1e-10)
    np.testing.assert_allclose(factor.inverse_diagonal(), np.linalg.inv(matrix).diagonal())
