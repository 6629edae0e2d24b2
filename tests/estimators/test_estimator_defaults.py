"""What the estimators choose for themselves, and how sure they say they are."""

import numpy as np
import pytest
from scipy import special
from sklearn.feature_selection import SelectFromModel
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LassoCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

import ltk_jax as ltk
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLClassifier,
    MKLRegressor,
    MultiTaskClassifier,
    MultiTaskRegressor,
    StructuredSparseClassifier,
    StructuredSparseRegressor,
)
from ltk_jax.kernels import Gaussian

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
rng = np.random.default_rng(0)
X, X_NEW = rng.normal(size=(120, 6)), rng.normal(size=(2000, 6))
Y, Y_NEW = (np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=len(x)) for x in (X, X_NEW))
REGRESSORS = [
    MKLRegressor,
    ContinuousKernelRegressor,
    StructuredSparseRegressor,
    MultiTaskRegressor,
]


def tuned_peer():
    grid = {"alpha": np.geomspace(1e-3, 1, 4), "gamma": np.geomspace(0.01, 1, 5)}
    return GridSearchCV(KernelRidge(kernel="rbf"), grid)


def test_the_default_beats_a_grid_search_and_is_ridge_regression_on_its_kernel():
    model = MKLRegressor().fit(X, Y)
    assert 1 - model.score(X_NEW, Y_NEW) < 0.5 * (1 - tuned_peer().fit(X, Y).score(X_NEW, Y_NEW))
    assert model.certified_
    assert model.gap_ <= 1e-6
    assert model.weights_.sum() == pytest.approx(1)
    gram, ones = model.learned_kernel(X), np.ones((120, 1))
    system = np.block([[gram + model.alpha_ * np.eye(120), ones], [ones.T, 0]])
    *coef, intercept = np.linalg.solve(system, np.r_[Y, 0])
    expected = model.learned_kernel(X_NEW[:9], X) @ coef + intercept
    np.testing.assert_allclose(model.predict(X_NEW[:9]), expected, atol=1e-6)
    assert np.sum(model.norms_**2 / model.weights_) == pytest.approx(coef @ gram @ coef)
    assert model.feature_importances_[:2].sum() > 0.97


@pytest.mark.parametrize("cls", REGRESSORS)
def test_a_columns_units_and_origin_change_no_prediction(cls):
    def moved(rows):
        return rows * [1e-6, 3600, -1, 1, 1, 1] + [0, 1.7e9, 2000, 0, 0, 0]

    plain, other = cls().fit(X, Y), cls().fit(moved(X), 1e3 * Y + 1e6)
    predictions = (other.predict(moved(X_NEW[:50])) - 1e6) / 1e3
    np.testing.assert_allclose(predictions, plain.predict(X_NEW[:50]), atol=2e-3)


@pytest.mark.parametrize("cls", REGRESSORS)
def test_intervals_cover_new_rows(cls):
    model = cls().fit(X, Y)
    for level in (0.5, 0.9):
        lower, upper = model.predict_interval(X_NEW, level)
        assert np.mean((lower < Y_NEW) & (upper > Y_NEW)) == pytest.approx(level, abs=0.09)
    assert model.feature_importances_.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="level must lie between 0 and 1"):
        model.predict_interval(X_NEW, 90)


def test_the_deviation_is_in_proportion_to_a_gaussian_processs():
    model = MKLRegressor(0.1, kernels=Gaussian(0.125), scale=False, fit_intercept=False).fit(X, Y)
    peer = GaussianProcessRegressor(RBF(2.0), alpha=0.1, optimizer=None).fit(X, Y)
    (mean, std), (peer_mean, spread) = (x.predict(X_NEW, return_std=True) for x in (model, peer))
    np.testing.assert_allclose(mean, peer_mean, atol=1e-6)
    ratios = std / np.sqrt(spread**2 + 0.1)
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-6)
    assert np.std((Y_NEW - mean) / std) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "cls",
    [MKLClassifier, StructuredSparseClassifier, pytest.param(MultiTaskClassifier, marks=slow)],
)
def test_probabilities_are_near_the_true_ones(cls):
    truth, new_truth = (special.expit(2 * x[:, 0] - x[:, 1]) for x in (X, X_NEW))
    random = np.random.default_rng(1)
    model, labels = cls().fit(X, random.random(120) < truth), random.random(2000) < new_truth
    probabilities = model.predict_proba(X_NEW)
    assert log_loss(labels, probabilities) < log_loss(labels, new_truth) + 0.06
    assert np.array_equal(model.predict(X_NEW), probabilities.argmax(axis=1))


def test_views_that_do_not_help_get_exact_zeros():
    model = MKLRegressor(views="columns").fit(X, Y)
    assert [name for name, weight in model.view_weights_.items() if weight] == ["x0", "x1"]
    assert not model.feature_importances_[2:].any()
    parts = model.predict_per_view(X_NEW)
    np.testing.assert_allclose(sum(parts.values()) + model.intercept_, model.predict(X_NEW))


@pytest.mark.parametrize("options", [{}, {"kernels": Gaussian([0.3, 1])}])
def test_a_column_that_is_constant_but_for_rounding_is_constant(options):
    total = rng.dirichlet(np.ones(7), 120).sum(axis=1)
    assert np.ptp(total) > 0
    noisy, flat = (
        MKLRegressor(views="columns", **options).fit(np.c_[X[:, :5], x], Y)
        for x in (total, 0 * Y + 1)
    )
    rows = np.c_[X_NEW[:9, :5], np.full(9, 0.999999)]
    np.testing.assert_allclose(noisy.predict(rows), flat.predict(rows), atol=1e-6)


def test_data_with_no_noise_are_fitted_closely_and_certified():
    for model in (MKLRegressor(), MKLRegressor(kernels=Gaussian([0.03, 0.1]))):
        assert model.fit(X, 2 * X[:, 0]).status_ is ltk.Status.CONVERGED
        assert model.score(X_NEW, 2 * X_NEW[:, 0]) > 0.999


@slow
@pytest.mark.parametrize("kind", ["noisy columns", "heavy tails", "outliers"])
def test_awkward_tables_do_not_mislead_it(kind):
    rows = np.r_[X, X_NEW]
    if kind == "noisy columns":
        rows = np.c_[rows, rng.normal(size=(len(rows), 46))]
    rows = np.exp(2 * rows) if kind == "heavy tails" else rows
    if kind == "outliers":
        rows[[3, 50, 90], [0, 1, 2]] = 9999
    assert MKLRegressor().fit(rows[:120], Y).score(rows[120:], Y_NEW) > 0.78  # 0.94 is the most.


def test_the_lasso_chooses_as_well_as_scikit_learns_and_keeps_its_columns():
    y = X[:, :3] @ [30, 1, 0.5] + 0.3 * rng.normal(size=120)
    model, truth = StructuredSparseRegressor(), np.array([30, 1, 0.5, 0, 0, 0])
    errors = [np.linalg.norm(x.fit(X, y).coef_ - truth) for x in (model, LassoCV(eps=1e-5))]
    assert errors[0] < 1.3 * errors[1]
    selector = SelectFromModel(StructuredSparseRegressor(20)).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [0, 1, 2]


@slow
def test_beyond_a_sample_the_choice_costs_no_more(monkeypatch):
    monkeypatch.setattr(ltk.estimators._mkl_model, "SAMPLE_ROWS", 128)
    model = MKLRegressor(n_components=40).fit(X_NEW, Y_NEW)
    assert model.storage_ == "low-rank"
    assert np.mean((model.predict(X) - np.sin(2 * X[:, 0]) - X[:, 1]) ** 2) < 0.01


def test_a_wide_tables_importances_are_found_by_splitting_groups(monkeypatch):
    model = MKLRegressor(1.0, kernels=ltk.kernels.Linear())
    rows = np.c_[0.01 * rng.normal(size=(120, 70)), X]
    exact = model.fit(rows, Y).feature_importances_
    monkeypatch.setattr(ltk.estimators._kernel_predictor, "_MOST_COLUMNS", 10)
    monkeypatch.setattr(ltk.estimators._kernel_predictor, "_GROUPS", 16)
    np.testing.assert_allclose(model.feature_importances_, exact, atol=0.01)
