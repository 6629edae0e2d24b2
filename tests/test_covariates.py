"""Unpenalised covariates, and the quantile and Poisson losses, in the fits on kernels."""

import continuous_reference
import jax
import jax.numpy as jnp
import mkl_reference as reference
import numpy as np
import pytest
import task_reference
from constraint_cases import make_cases
from hypothesis import given
from hypothesis import strategies as st
from mkl_reference import LOSSES, MORE_LOSSES, M, assert_certifies, problem, suited, weights
from numpy.testing import assert_allclose
from sklearn.linear_model import PoissonRegressor, QuantileRegressor
from test_every_fit import FITS, NOISY_Y, X

import ltk_jax as ltk

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
EVERY_LOSS = LOSSES | MORE_LOSSES
Z = np.random.default_rng(5).normal(size=(24, 2)) + 0.5


def mostly_slow(names, *quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("fit_intercept", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("name", mostly_slow(EVERY_LOSS, "square", "hinge", "poisson"))
def test_mkl_agrees_with_cvxpy(name, fit_intercept):
    loss = EVERY_LOSS[name]
    grams, y = problem(loss, outputs=() if fit_intercept else (2,))
    options = {"loss": loss, "fit_intercept": fit_intercept, "covariates": Z[:M]}
    for gamma, weight in (0.01, weights()), (1.0, np.ones(M)), (100.0, weights(1)):
        result = ltk.fit_mkl(grams, y, gamma, sample_weight=weight, **options)
        assert_certifies(
            result, reference.optimum(grams, y, gamma, 1, sample_weight=weight, **options)
        )
        values = result.predict(grams, covariates=Z[:M])
        objective = np.sum(weight @ loss(y, values)) + gamma * np.sum(result.norms) ** 2
        assert objective == pytest.approx(float(result.objective), rel=1e-6)
        assert_allclose(Z[:M].T @ result.dual_coef, 0, atol=1e-10 / gamma)
    bound = ltk.dual.lower_bound(grams, y, gamma, result.dual_coef, sample_weight=weight, **options)
    assert bound == pytest.approx(float(result.objective), rel=2e-6)


@slow
@pytest.mark.parametrize("p", [1, "structured"])
@pytest.mark.parametrize(
    ("name", "set_name"), [("square", "dag"), ("quantile", "wedge"), ("poisson", "group_wedge")]
)
def test_constrained_weights_agree_with_cvxpy(name, set_name, p):
    loss, case = EVERY_LOSS[name], make_cases(8)[set_name]
    grams, y = problem(loss, n=8)
    options = {"loss": loss, "sample_weight": weights(), "fit_intercept": True, "covariates": Z[:M]}
    fit = ltk.fit_mkl if p == 1 else ltk.fit_structured_mkl
    truth = reference.constrained_optimum(case, p, grams, y, 0.3, **options)
    assert_certifies(fit(grams, y, 0.3, constraint=case.constraint, **options), truth)


@slow
@pytest.mark.parametrize("name", ["square", "hinge", "poisson"])
def test_every_operator_takes_covariates(name):
    loss, kind = EVERY_LOSS[name], ltk.kernels.Gaussian([0.25, 2])
    y, options = suited(loss, NOISY_Y), {"loss": loss, "fit_intercept": True, "covariates": Z}
    bank = ltk.kernels.make_bank(X, kind, views="columns")
    low_rank = ltk.operators.make_feature_map(X, kind, 3, views="columns").kernels(X)
    for kernels, grams in (
        (ltk.operators.tiled(bank), bank.grams()),
        (low_rank, low_rank.features.mT @ low_rank.features),
    ):
        truth = reference.optimum(grams, y, 0.2, **options)
        assert_certifies(ltk.fit_mkl(kernels, y, 0.2, **options), truth)


@slow
@pytest.mark.parametrize("name", ["square", "hinge", "quantile", "poisson"])
def test_a_continuous_fit_is_the_optimum_on_its_kernels_and_beats_a_grid(name):
    loss, family = EVERY_LOSS[name], continuous_reference.FAMILY
    y, options = suited(loss, NOISY_Y), {"loss": loss, "fit_intercept": True, "covariates": Z}
    result = ltk.fit_continuous(family, X, y, 0.3, **options)
    params = np.vstack(
        [result.params[result.weights > 0], continuous_reference.grid(0.01, 30, 2, 4)]
    )
    grams = continuous_reference.grams(continuous_reference.distances(X), params)
    assert_certifies(result, reference.optimum(grams, y, 0.3, **options), slack=3e-7)
    kept = np.tensordot(result.weights[result.weights > 0], grams[:-16], 1)
    expected = kept @ result.coef + Z @ result.covariate_coef + result.intercept
    assert_allclose(result.predict(X, covariates=Z), expected, atol=1e-9)


@slow
@pytest.mark.parametrize("name", MORE_LOSSES)
@pytest.mark.parametrize("model", ["pair", "stack", *list(task_reference.MODELS)[3:5]])
def test_task_fits_take_the_losses(model, name):
    loss, model = MORE_LOSSES[name], task_reference.MODELS[model]
    rows, y, task = task_reference.problem()
    y, options = suited(loss, y), {"loss": loss, "fit_intercept": True}
    truth = task_reference.optimum(rows, y, task, 0.5, model.penalty, **options)
    assert_certifies(model.fit(rows, y, task, 0.5, **options), truth, slack=1e-6)


@pytest.mark.parametrize("name", mostly_slow(MORE_LOSSES, "poisson"))
def test_with_no_kernel_it_is_scikit_learns_linear_model(name):
    loss = MORE_LOSSES[name]
    y = suited(loss, NOISY_Y)
    peer = (
        PoissonRegressor(alpha=0, tol=1e-12)
        if loss.log_link
        else QuantileRegressor(quantile=0.8, alpha=0)
    )
    options = {"loss": loss, "fit_intercept": True, "covariates": Z, "tol": 1e-10}
    result = ltk.fit_kernel(np.zeros((24, 24)), y, 1.0, **options)
    assert_allclose(result.covariate_coef, peer.fit(Z, y).coef_, atol=1e-5)
    assert result.intercept == pytest.approx(peer.intercept_, abs=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=slow)])
@pytest.mark.parametrize("name", mostly_slow(["square", "logistic"], "square"))
def test_only_the_span_of_the_covariates_matters(name, dtype):
    loss, plain = LOSSES[name], np.round(8 * Z[:M]) / 8
    grams, y = problem(loss)
    options = {"loss": loss, "fit_intercept": True}
    truth = ltk.fit_mkl(grams, y, 0.5, covariates=plain, **options)

    @given(st.sampled_from([0, 2000, 2**18]), st.sampled_from([1, 2.0**-30, 2.0**40]))
    def check(offset, unit):
        first, second = plain.T
        table = np.c_[unit * (first + offset), second, first - 2 * second, np.full(M, 7.0)]
        result = ltk.fit_mkl(grams.astype(dtype), y, 0.5, covariates=table, **options)
        assert result.converged
        assert result.lower_bound <= truth.objective <= result.objective * (1 + 1e-5)
        expected = truth.predict(grams, covariates=plain)
        assert_allclose(result.predict(grams, covariates=table), expected, atol=0.03)

    check()


@pytest.mark.parametrize("name", mostly_slow(["logistic", "hinge"], "logistic"))
@pytest.mark.parametrize("fit", mostly_slow(["mkl", "sparse", "continuous"], "mkl"))
def test_covariates_that_separate_the_classes_end_the_fit(fit, name):
    y = np.sign(Z[:, 0] - 0.4)
    with pytest.warns(ltk.ConvergenceWarning, match="separate the classes"):
        result = FITS[fit](X, y, 1.0, loss=LOSSES[name], fit_intercept=True, covariates=Z)
    assert result.status == ltk.Status.SEPARATED
    assert not result.converged
    assert np.all(y * (Z @ result.covariate_coef + result.intercept) > 0)


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["logistic", "hinge", "squared_hinge", "poisson"])
@pytest.mark.parametrize("fit", ["mkl", "sparse"])
def test_a_category_with_one_outcome_is_as_good_as_absent(fit, name, dtype):
    loss, is_rare = EVERY_LOSS[name], np.arange(24) % 8 == 0
    y = np.where(is_rare, -1.0 * loss.classifies, suited(loss, NOISY_Y))
    options, tol = {"loss": loss, "fit_intercept": True}, 1e-6 if dtype == np.float64 else 1e-3
    for gamma in 0.1, 3.0, 100.0:
        result = FITS[fit](X.astype(dtype), y, gamma, covariates=np.c_[Z, is_rare], **options)
        truth = FITS[fit](X[~is_rare], y[~is_rare], gamma, covariates=Z[~is_rare], **options)
        assert result.converged
        assert result.objective == pytest.approx(float(truth.objective), rel=2 * tol)
        assert abs(result.covariate_coef[-1]) < 1e4


@slow
@pytest.mark.parametrize("name", MORE_LOSSES)
@pytest.mark.parametrize("fit", ["mkl", "structured", "sparse"])
def test_constant_targets_and_small_gammas_are_certified(fit, name):
    options = {"loss": MORE_LOSSES[name], "fit_intercept": True}
    for value in 1.0, 3.0:
        result = FITS[fit](X, np.full(24, value), 1.0, **options)
        assert result.converged
        assert result.objective < 1e-12
    assert FITS[fit](X, 32 * suited(MORE_LOSSES[name], NOISY_Y), 1e-4, **options).converged


@pytest.mark.parametrize("name", mostly_slow(["square", "quantile", "poisson"], "square"))
@pytest.mark.parametrize("fit", mostly_slow(FITS, "kernel"))
def test_derivatives_match_finite_differences(fit, name):
    moves = np.random.default_rng(2).normal(size=(24, 3))

    def read(t):
        loss = jax.tree.map(lambda level: level + t / 5, EVERY_LOSS[name])
        y = suited(loss, NOISY_Y) * (1 + t * moves[:, 2])
        options = {"loss": loss, "fit_intercept": True, "covariates": Z + t * moves[:, :2]}
        result = FITS[fit](X, y, 0.8 + t, tol=1e-11, **options)
        return jnp.r_[
            result.objective, result.covariate_coef, result.intercept, jnp.sum(result.coef**2)
        ]

    both = jax.jit(lambda t: jax.jvp(read, (t,), (1.0,)))
    assert_allclose(both(0.0)[1], (both(2e-4)[0] - both(-2e-4)[0]) / 4e-4, rtol=5e-3, atol=1e-3)


@slow
def test_covariates_and_levels_are_batched():
    grams, y = problem()
    tables, levels = np.stack([Z[:M], Z[4:]]), np.array([0.2, 0.7])

    def fit(table, level):
        return ltk.fit_mkl(grams, y, 0.5, loss=ltk.losses.Quantile(level), covariates=table)

    singly = [fit(*both).objective for both in zip(tables, levels, strict=True)]
    assert_allclose(jax.vmap(fit)(tables, levels).objective, singly, rtol=2e-6)


def test_wrong_input_names_its_cause():
    grams, y = problem()
    for options, message in [
        ({"loss": ltk.losses.Poisson()}, "negative entries"),
        ({"loss": ltk.losses.Quantile(90)}, "between 0 and 1"),
        ({"covariates": Z}, r"covariates must have shape \(20, q\)"),
        ({"covariates": np.full(M, np.nan)}, "covariates contains NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            ltk.fit_mkl(grams, y, 1.0, **options)
    result = ltk.fit_mkl(grams, y, 1.0, covariates=Z[:M], fit_intercept=True)
    with pytest.raises(ValueError, match="predict needs covariates"):
        result.predict(grams)
    with pytest.raises(ValueError, match=r"shape \(20, 2\)"):
        result.predict(grams, covariates=Z[:M, 0])
    with pytest.raises(ValueError, match="had no covariates"):
        ltk.fit_mkl(grams, y, 1.0).predict(grams, covariates=Z[:M])
