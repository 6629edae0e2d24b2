"""Newton steps on a working set, which an eager Lasso or Group Lasso takes on a CPU."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import ElasticNet, Lasso, lasso_path

import ltk_jax as ltk
from ltk_jax._numerics import scalar_loops
from ltk_jax._sparse import fit as fitting
from ltk_jax._sparse import newton
from ltk_jax.constraints import Groups, OverlappingGroups
from ltk_jax.estimators import StructuredSparseRegressor
from ltk_jax.losses import Cox, Logistic, Poisson

slow = pytest.mark.slow
M, D = 90, 400
rng = np.random.default_rng(0)
X = rng.normal(size=(M, D)) + rng.normal(size=(M, 1)) / 2
COUNTS = scipy.sparse.csc_array(np.c_[5 + X[:, :1], X[:, 1:] * (X[:, 1:] > 1)])
Y = X[:, :12] @ rng.normal(size=12) + rng.normal(size=M) + 3
SIGNS, WEIGHT = np.sign(Y - 3), np.arange(M) % 3
FILLED = np.where(WEIGHT[:, None] > 0, X, 1e300)
TIMES = np.column_stack([np.round(np.exp(-Y / 5), 1), np.arange(M) % 4 > 0])
LABELS = rng.integers(60, size=D)


@pytest.fixture(autouse=True)
def on_any_jax(monkeypatch):
    monkeypatch.setattr(scalar_loops, "ARE_QUICK", True)


@pytest.fixture
def alone(monkeypatch):
    """No other method may step in."""
    monkeypatch.setattr(fitting, "_attempt", None)


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("table", [X, pytest.param(COUNTS, marks=slow)], ids=["dense", "sparse"])
def test_the_lasso_is_scikit_learns(table):
    for gamma in 1e4, 100, 3:
        fit = ltk.fit_sparse(table, Y, gamma, fit_intercept=True)
        expected = Lasso(gamma / (2 * M), tol=1e-14, max_iter=10**6).fit(table, Y)
        assert fit.converged
        assert np.array_equal(fit.coef != 0, expected.coef_ != 0)
        np.testing.assert_allclose(fit.coef, expected.coef_, atol=1e-4)
        np.testing.assert_allclose(fit.intercept, expected.intercept_, atol=1e-3)
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        assert ltk.fit_sparse(table, Y, 3, fit_intercept=True, max_iter=1).n_iter == 1
    assert ltk.fit_sparse(table, Y, 3, fit_intercept=True, init=fit).n_iter == 1
    with pytest.raises(ValueError, match="X contains NaN"):
        ltk.fit_sparse(table * np.nan, Y, 3, fit_intercept=True)


@slow
@pytest.mark.usefixtures("alone")
def test_the_positive_elastic_net_is_scikit_learns():
    fit = ltk.fit_sparse(X, Y, 20, ridge=10, positive=True)
    expected = ElasticNet(20 / M, fit_intercept=False, positive=True, tol=1e-14, max_iter=10**6)
    np.testing.assert_allclose(fit.coef, expected.fit(X, Y).coef_, atol=1e-5)


OPTIONS = {
    "logistic": (COUNTS, SIGNS, {"loss": Logistic(), "fit_intercept": True}),
    "unformed": (
        COUNTS,
        Y,
        {"covariates": X[:, :2], "ridge": 1, "penalty_factors": 1 + np.arange(D) % 5},
    ),
    "logistic, unformed": (
        COUNTS,
        SIGNS,
        {"loss": Logistic(), "fit_intercept": True, "sample_weight": WEIGHT},
    ),
    "fill values": (FILLED, SIGNS, {"loss": Logistic(), "sample_weight": WEIGHT}),
    "counts": (X, np.round(np.exp(Y / 5)), {"loss": Poisson(), "covariates": 9 + X[:, :2]}),
    "factors": (X * 1e-60, Y, {"penalty_factors": 1 + np.arange(D) % 5}),
    "cox": (X, TIMES, {"loss": Cox(), "covariates": X[:, :1] ** 2, "ridge": 0.1}),
    "groups": (X, Y, {"constraint": Groups(LABELS), "fit_intercept": True, "positive": True}),
    "groups, unformed": (
        X,
        SIGNS,
        {"constraint": Groups(LABELS), "loss": Logistic(), "fit_intercept": True, "ridge": 0.1},
    ),
    "overlaps": (COUNTS, Y, {"constraint": OverlappingGroups(np.arange(7) + np.c_[0:394:3])}),
    "float32": (X.astype(np.float32) + 100, Y, {"fit_intercept": True}),
}


@slow
@pytest.mark.parametrize("name", OPTIONS)
def test_fits_and_paths_agree_with_proximal_gradient(name, monkeypatch):
    table, y, options = OPTIONS[name]
    gammas = float(ltk.max_gamma(table, y, **options)) * np.geomspace(1.1, 0.15, 10)
    with monkeypatch.context() as patch:
        patch.setattr(newton, "capacities", lambda *_: [])
        expected = [ltk.fit_sparse(table, y, gamma, **options) for gamma in gammas]
    monkeypatch.setattr(fitting, "_attempt", None)
    monkeypatch.setattr(
        newton, "capacities", lambda *_: [newton.Capacity(384, not name.endswith("unformed"))]
    )
    fits = ltk.tuning.path(ltk.fit_sparse, gammas, table, y, **options).fits
    last, tol = ltk.fit_sparse(table, y, gammas[-1], **options), 1e-3 if name == "float32" else 1e-6
    for found, other in zip([*fits, last], [*expected, expected[-1]], strict=True):
        assert found.converged
        assert other.lower_bound <= found.objective * (1 + tol / 100)
        np.testing.assert_allclose(found.objective, other.objective, rtol=2 * tol)
        assert name == "float32" or np.array_equal(found.coef != 0, other.coef != 0)


@slow
def test_a_support_that_outgrows_the_working_set_is_handed_on(monkeypatch):
    monkeypatch.setattr(newton, "_CAPACITIES", (64, 128))
    gammas, tall = np.geomspace(900, 2, 20), np.random.default_rng(1).normal(size=(300, 200))
    y = tall @ np.random.default_rng(2).normal(size=200)
    fits = ltk.tuning.path(ltk.fit_sparse, gammas, tall, y).fits
    expected = lasso_path(tall, y, alphas=gammas / 600, tol=1e-14, max_iter=10**5)[1].T
    assert np.count_nonzero(expected[-1]) > 128
    np.testing.assert_allclose([fit.coef for fit in fits], expected, atol=1e-3)
    np.testing.assert_allclose(ltk.fit_sparse(tall, y, 2).coef, expected[-1], atol=1e-3)
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        short = ltk.fit_sparse(tall, y, 5, init=fits[-1], max_iter=1)
    value = np.sum((y - tall @ short.coef) ** 2) + 5 * np.abs(short.coef).sum()
    np.testing.assert_allclose(short.objective, value)


@slow
@pytest.mark.usefixtures("alone")
def test_one_wide_fit_goes_on_without_its_hessian(monkeypatch):
    monkeypatch.setattr(newton, "_CAPACITIES", (64, 128))
    monkeypatch.setattr(newton, "_FACTORED_CAPACITIES", (128, 1024))
    wide = np.random.default_rng(1).normal(size=(300, 400))
    y = wide @ np.random.default_rng(2).normal(size=400)
    expected = lasso_path(wide, y, alphas=[0.1], tol=1e-14, max_iter=10**5)[1][:, 0]
    assert np.count_nonzero(expected) > 128
    np.testing.assert_allclose(ltk.fit_sparse(wide, y, 60).coef, expected, atol=1e-3)


@slow
@pytest.mark.usefixtures("alone")
def test_one_fit_of_groups_to_a_large_wide_table_meets_its_conditions():
    wide = np.random.default_rng(3).normal(size=(M, 6000))
    groups = Groups(np.arange(6000) // 5)
    gamma = float(ltk.max_gamma(wide, Y, groups)) / 10
    coef = np.asarray(ltk.fit_sparse(wide, Y, gamma, groups).coef)
    pull, coef = (2 * (Y - wide @ coef) @ wide / gamma).reshape(-1, 5), coef.reshape(-1, 5)
    used = coef.any(axis=1)
    assert 5 * used.sum() > M
    assert np.linalg.norm(pull[~used], axis=1).max() < 1 + 1e-6
    directions = coef[used] / np.linalg.norm(coef[used], axis=1, keepdims=True)
    np.testing.assert_allclose(pull[used], directions, atol=1e-5)


@slow
def test_steps_that_overflow_do_not_hide_what_the_next_method_found():
    far = dataclasses.replace(ltk.fit_sparse(X, Y, 50.0), coef=np.full(D, 1e40))
    with pytest.warns(ltk.ConvergenceWarning):
        found = ltk.fit_sparse(X, Y, 50.0, init=far, max_iter=3)
    assert np.isfinite(found.gap)
    assert np.isfinite(found.coef).all()


def test_a_transform_gives_the_same_fit():
    eager = ltk.fit_sparse(X, Y, 50.0)
    traced = jax.jit(ltk.fit_sparse)(X, Y, 50.0)
    np.testing.assert_allclose(traced.coef, eager.coef, atol=1e-5)


@slow
@pytest.mark.parametrize("table", [X[:, :20], COUNTS], ids=["tall", "wide"])
def test_an_estimator_chooses_by_paths_as_it_would_by_single_fits(table, monkeypatch):
    by_paths = StructuredSparseRegressor().fit(table, Y)
    monkeypatch.setattr(scalar_loops, "ARE_QUICK", False)
    by_fits = StructuredSparseRegressor().fit(table, Y)
    assert by_paths.alpha_ == by_fits.alpha_
    np.testing.assert_allclose(*(x.predict_interval(table) for x in (by_paths, by_fits)), atol=0.01)
