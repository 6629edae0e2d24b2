"""Paths that predict each fit from the last two."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import lasso_path

import ltk_jax as ltk
from ltk_jax.constraints import Groups, OverlappingGroups, Wedge
from ltk_jax.losses import Hinge, Logistic, Poisson
from ltk_jax.tuning import path

slow = pytest.mark.slow
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 12))
Y = X[:, :3] @ [3, -2, 1] + rng.normal(size=40)
GAMMAS = np.geomspace(300, 0.5, 15)


def test_the_lasso_path_is_scikit_learns_and_scans_once_at_most_points():
    gammas = np.geomspace(300, 3, 60)
    fits = path(ltk.fit_sparse, gammas, X, Y).fits
    expected = lasso_path(X, Y, alphas=gammas / 80, tol=1e-14, max_iter=10**5)[1].T
    np.testing.assert_allclose([fit.coef for fit in fits], expected, atol=1e-4)
    assert np.array_equal([fit.coef != 0 for fit in fits], expected != 0)
    assert all(fit.converged and fit.gap <= 1e-6 for fit in fits)
    assert sum(fit.n_iter == 1 for fit in fits) > 45


def test_a_path_and_its_cross_validation_share_one_program(caplog):
    path(ltk.fit_sparse, [5.0], X, Y)
    with jax.log_compiles():
        found = path(ltk.fit_sparse, [3, 90, 3, 1e4, 2.9], X, Y)
        assert "Compiling" not in caplog.text
        ltk.tuning.cross_validate(ltk.fit_sparse, GAMMAS, X, Y)
        assert "Compiling" in caplog.text  # the predictions and their errors
        assert "_follow" not in caplog.text
        assert "_attempt" not in caplog.text
    np.testing.assert_allclose(found.fits[0].coef, found.fits[2].coef, atol=1e-5)


OPTIONS = {
    "groups": (X + 1e6, Y, {"constraint": Groups(np.arange(12) // 3), "fit_intercept": True}),
    "wedge": (X, Y, {"constraint": Wedge(), "squared": True}),
    "kinks": (X, np.sign(Y), {"loss": Hinge(), "fit_intercept": True}),
    "covariates": (X[:, 1:], np.sign(Y), {"loss": Logistic(), "covariates": X[:, :1] + 5}),
    "counts": (X, np.round(np.exp(Y / 4)), {"loss": Poisson(), "fit_intercept": True}),
    "sparse": (scipy.sparse.csr_array(X * (X > 0)), Y, {"fit_intercept": True, "ridge": 0.5}),
    "overlaps": (X, Y, {"constraint": OverlappingGroups([range(8), range(5, 12)])}),
    "outputs": (X, X[:, :2] + Y[:, None], {"sample_weight": np.arange(40) % 3}),
    "float32": (X.astype(np.float32), Y, {"fit_intercept": True}),
}


@slow
@pytest.mark.parametrize("name", OPTIONS)
def test_every_point_is_the_cold_fit(name):
    X, y, options = OPTIONS[name]
    fit, tol = functools.partial(ltk.fit_sparse, **options), 1e-3 if name == "float32" else 1e-6
    for gamma, found in zip(GAMMAS, path(fit, GAMMAS, X, y).fits, strict=True):
        cold, covariates = fit(X, y, gamma), options.get("covariates")
        assert found.converged
        assert found.coef.dtype == cold.coef.dtype
        np.testing.assert_allclose(found.objective, cold.objective, rtol=2 * tol)
        values = (each.predict(X, covariates=covariates) for each in (found, cold))
        np.testing.assert_allclose(*values, atol=30 * tol**0.5)


@slow
def test_a_wide_path_keeps_its_working_set_from_block_to_block():
    wide = np.random.default_rng(2).normal(size=(60, 1500))
    y = wide[:, :8].sum(axis=1) + np.random.default_rng(3).normal(size=60)
    gammas = ltk.max_gamma(wide, y) * np.geomspace(1.1, 0.02, 70)
    fits = path(ltk.fit_sparse, gammas, wide, y).fits
    expected = lasso_path(wide, y, alphas=gammas / 120, tol=1e-12, max_iter=10**5)[1].T
    np.testing.assert_allclose([fit.coef for fit in fits], expected, atol=1e-3)
    assert all(fit.converged for fit in fits)
    assert sum(fit.n_iter for fit in fits) < 1.3 * len(gammas)


@slow
@pytest.mark.parametrize("count", [10, 70])
def test_the_interior_point_takes_over_where_descent_cannot_follow(count):
    wide, gammas = np.random.default_rng(1).normal(size=(15, 40)), np.geomspace(10, 1e-8, count)
    fits = path(ltk.fit_sparse, gammas, wide, wide[:, :2] @ [2, -1]).fits
    assert all(fit.converged for fit in fits)
    np.testing.assert_allclose(fits[-1].coef, np.pad([2, -1], (0, 38)), atol=1e-6)


def test_bad_input_and_shortfalls_are_reported_as_by_one_fit():
    with pytest.raises(ValueError, match="X contains NaN"):
        path(ltk.fit_sparse, GAMMAS, np.where(X > 2, np.nan, X), Y)
    with pytest.raises(ValueError, match="tol must be"):
        path(ltk.fit_sparse, GAMMAS, X, Y, tol=-1)
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        path(ltk.fit_sparse, GAMMAS, X, Y, max_iter=0)


@slow
def test_predicting_takes_fewer_steps_than_starting_from_the_last_fit():
    grams = np.exp(-((X.T[:, :, None] - X.T[:, None]) ** 2) / 2)
    gammas, plain = np.geomspace(10, 0.1, 40), [None]
    for gamma in gammas:
        plain.append(ltk.fit_mkl(grams, Y, gamma, init=plain[-1]))
    predicted = path(ltk.fit_mkl, gammas, grams, Y).fits
    assert sum(fit.n_iter for fit in predicted) < 0.9 * sum(fit.n_iter for fit in plain[1:])


@slow
def test_a_function_may_change_its_problem_along_the_way():
    grams = np.exp(-((X.T[:, :, None] - X.T[:, None]) ** 2) / 2)

    def on_fewer_rows(y, gamma, sample_weight=None, init=None):
        m = 40 if gamma > 1 else 30
        suits = init is not None and len(init.coef) == m
        return ltk.fit_mkl(grams[:, :m, :m], y[:m], gamma, init=init if suits else None)

    gammas = [4, 2, 1, 0.5, 0.25]
    for gamma, fit in zip(gammas, path(on_fewer_rows, gammas, Y).fits, strict=True):
        np.testing.assert_allclose(fit.objective, on_fewer_rows(Y, gamma).objective, rtol=2e-6)


@slow
@pytest.mark.parametrize("fit", [ltk.fit_sparse, ltk.fit_mkl])
def test_a_warm_start_keeps_its_intercept_among_distant_covariates(fit):
    data = X if fit is ltk.fit_sparse else X.T[:, :, None] * X.T[:, None]
    options = {"loss": Logistic(), "fit_intercept": True, "covariates": 1e9 + X[:, 5:6] ** 2}
    cold = fit(data, np.sign(Y), 1.0, **options)
    warm = fit(data, np.sign(Y), 1.0, init=cold, **options)
    assert warm.converged
    assert warm.n_iter < cold.n_iter
    np.testing.assert_allclose(warm.objective, cold.objective, rtol=2e-6)


@slow
@pytest.mark.filterwarnings("ignore:float64 input")
def test_columns_far_from_zero_keep_their_digits_in_float32():
    times, options = X + 1.7e9, {"fit_intercept": True}
    with jax.enable_x64(False):
        found = path(ltk.fit_sparse, [30.0], times, Y, **options).fits[0]
        far, near = (
            ltk.tuning.cross_validate(ltk.fit_sparse, [30.0], x, Y, cv=2, **options).errors
            for x in (times, X)
        )
    np.testing.assert_allclose(found.coef, ltk.fit_sparse(X, Y, 30.0, **options).coef, atol=0.02)
    np.testing.assert_allclose(far, near, rtol=0.02)
