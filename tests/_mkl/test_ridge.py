"""The square loss on fixed weights, whose derivatives are those of a plain linear solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ltk_jax as ltk

rng = np.random.default_rng(0)
FEATURES, NEW = rng.normal(size=(2, 128, 16)) + 0.3
Y, Z = FEATURES @ rng.normal(size=(16, 2)) + rng.normal(size=(128, 2)), rng.normal(size=(128, 2))
WEIGHT = rng.uniform(0.5, 2, 128) * (np.arange(128) % 9 > 0)
UNPENALISED = {
    "none": ({}, Z[:, :0]),
    "intercept": ({"fit_intercept": True}, np.ones((128, 1))),
    "covariates": ({"fit_intercept": True, "covariates": Z}, np.c_[np.ones(128), Z]),
}
NAMES = ["intercept", *(pytest.param(x, marks=pytest.mark.slow) for x in ("none", "covariates"))]


def primal(features, y, weight, gamma, design):
    table = jnp.hstack([features, design])
    ridge = gamma * jnp.diag(1.0 * (np.arange(table.shape[1]) < 16))
    both = jnp.linalg.solve(table.T * weight @ table + ridge, table.T * weight @ y)
    objective = jnp.sum(weight @ (y - table @ both) ** 2) + gamma * jnp.sum(both[:16] ** 2)
    return jnp.sum(jnp.sin(NEW @ both[:16])) + objective


@pytest.mark.parametrize("name", NAMES)
def test_a_linear_head_in_float32_has_the_gradient_of_a_primal_solve(name):
    options, design = UNPENALISED[name]

    def head(features, y, weight, gamma):
        kernels = ltk.operators.LowRankKernels(features.T[None])
        result = ltk.fit_mkl(kernels, y, gamma, sample_weight=weight, **options)
        both = kernels.linear_coef(result)[0], features.T @ result.coef
        slopes = sum(jnp.sum(jnp.sin(NEW @ beta)) for beta in both) / 2
        return slopes + result.objective, result.converged

    given = FEATURES, Y, WEIGHT, np.float64(1e-4)
    slopes, converged = jax.jit(jax.grad(head, (0, 1, 2), True))(*(x.astype("f") for x in given))
    assert converged
    for found, expected in zip(slopes, jax.grad(primal, (0, 1, 2))(*given, design), strict=True):
        assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("gamma", [1e-2, 1e-4, 1e-6])
def test_a_head_predicts_rightly_where_the_dual_c_has_no_digits_left(gamma):
    kernels = ltk.operators.LowRankKernels(FEATURES.T[None].astype("f"))
    result = ltk.fit_mkl(kernels, Y, gamma)
    beta = np.linalg.solve(FEATURES.T @ FEATURES + gamma * np.eye(16), FEATURES.T @ Y)
    best = np.sum((Y - FEATURES @ beta) ** 2) + gamma * np.sum(beta**2)
    assert result.converged
    assert result.lower_bound <= best <= result.objective * (1 + 1e-5)
    assert_allclose(kernels.linear_coef(result)[0], beta, atol=1e-3)
    assert_allclose(result.predict((NEW @ FEATURES.T)[None]), NEW @ beta, atol=1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_first_and_second_derivatives_on_a_gram_matrix(name):
    (options, design), moves = UNPENALISED[name], np.random.default_rng(1).random((3, 128))

    def moved(t):
        return (
            FEATURES + t * moves[0, :, None],
            Y + t * moves[1, :, None],
            WEIGHT + t * moves[2],
            2 + t,
        )

    def dual(t):
        features, y, weight, gamma = moved(t)
        result = ltk.fit_kernel(features @ features.T, y, gamma, sample_weight=weight, **options)
        return jnp.sum(jnp.sin(NEW @ features.T @ result.coef)) + result.objective

    def slopes(function):
        return jax.jit(lambda t: jax.jvp(jax.grad(function), (t,), (1.0,)))(0.0)

    assert_allclose(slopes(dual), slopes(lambda t: primal(*moved(t), design)), rtol=1e-6)
