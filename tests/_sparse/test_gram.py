"""Least squares on a tall X, which an eager fit or a path solves from X'X."""

import numpy as np
import pytest
from sklearn.linear_model import Lasso

import ltk_jax as ltk
from ltk_jax._sparse import fit as fitting
from ltk_jax._sparse import quick
from ltk_jax.constraints import Box, OverlappingGroups, Wedge

slow = pytest.mark.slow
M, D = 300, 12
rng = np.random.default_rng(0)
X = rng.normal(size=(M, D)) + rng.normal(size=(M, 1)) + 1000
X[:, 3], X[:, 7] = 5, X[:, 6]
Y = (X - X.mean(0)) @ np.linspace(2, 0, D) + rng.normal(size=M) + 1e4
WEIGHT = np.arange(M) % 3
FILLED = np.where(WEIGHT[:, None] > 0, X, 1e300)


@pytest.fixture(autouse=True)
def on_few_rows(monkeypatch):
    monkeypatch.setattr(quick, "_FEWEST_ENTRIES", 0)


def test_a_weighted_path_is_scikit_learns_and_its_dual_proves_its_bound(monkeypatch):
    monkeypatch.setattr(fitting, "_quickly", None)  # No whole fit may step in.
    options = {"sample_weight": WEIGHT, "fit_intercept": True}
    gammas = np.geomspace(3e4, 1, 70)
    fits = ltk.tuning.path(ltk.fit_sparse, gammas, FILLED, Y, **options).fits
    for gamma, fit in list(zip(gammas, fits, strict=True))[::3]:
        peer = Lasso(gamma / (2 * WEIGHT.sum()), tol=1e-14, max_iter=10**6).fit(X, Y, WEIGHT)
        objective = WEIGHT @ (Y - peer.predict(X)) ** 2 + gamma * np.abs(peer.coef_).sum()
        assert fit.converged
        assert fit.coef[3] == 0
        assert fit.lower_bound <= objective <= fit.objective * (1 + 1e-10)
        np.testing.assert_allclose(fit.predict(X), peer.predict(X), atol=1e-3)
        proved = ltk.dual.sparse_lower_bound(FILLED, Y, gamma, fit.dual_coef, **options)
        np.testing.assert_allclose(proved, fit.lower_bound, rtol=1e-9)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"constraint": Wedge(), "covariates": np.c_[X[:, :2] ** 2, X[:, 0] ** 2]}),
        pytest.param(np.c_[Y, -3 * Y[::-1]], {"squared": True}, marks=slow),
        pytest.param(Y, {"constraint": Box(0.1, 0.5), "ridge": 30.0}, marks=slow),
        pytest.param(Y, {"positive": True, "penalty_factors": np.arange(1, D + 1)}, marks=slow),
        pytest.param(Y, {"constraint": OverlappingGroups([range(7), range(5, D)])}, marks=slow),
    ],
)
def test_a_fit_is_the_one_on_the_rows_themselves(y, options, monkeypatch):
    options = options | {"sample_weight": WEIGHT, "fit_intercept": True}
    with monkeypatch.context() as alone:
        alone.setattr(fitting, "_attempt", None)
        fit = ltk.fit_sparse(FILLED, y, 40, **options)
    monkeypatch.setattr(quick, "_FEWEST_ENTRIES", np.inf)
    expected = ltk.fit_sparse(FILLED, y, 40, tol=1e-9, **options)
    assert fit.converged
    assert fit.lower_bound <= expected.objective
    assert expected.lower_bound <= fit.objective
    new = {"covariates": options.get("covariates")}
    np.testing.assert_allclose(fit.predict(X, **new), expected.predict(X, **new), atol=1e-3)
    np.testing.assert_allclose(fit.dual_coef, expected.dual_coef, atol=1e-4)


@slow
def test_where_the_products_lack_the_digits_the_rows_certify_the_fit():
    y = X[:, :3] @ [1.0, 2.0, 3.0]
    fit = ltk.fit_sparse(X, y, 1e-6, fit_intercept=True)
    residuals = y - np.asarray(fit.predict(X))
    assert fit.converged
    np.testing.assert_allclose(fit.objective, residuals @ residuals + 6e-6, rtol=1e-6)
    with pytest.raises(ValueError, match="X contains NaN"):
        ltk.fit_sparse(X * np.nan, y, 1e-6, fit_intercept=True)
