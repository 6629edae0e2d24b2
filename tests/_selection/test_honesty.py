"""Never sure and wrong: copies, clusters, rare classes, uneven noise, and what a fit cannot see."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import d2_tweedie_score, log_loss, r2_score, recall_score

import ltk_jax as ltk
from benchmarks import honesty
from ltk_jax import estimators
from ltk_jax.estimators import (
    MKLClassifier,
    MKLRegressor,
    MultiTaskRegressor,
    StructuredSparseClassifier,
    StructuredSparseRegressor,
)

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
FAMILIES = [
    "MKL",
    "StructuredSparse",
    *(pytest.param(x, marks=slow) for x in ("ContinuousKernel", "MultiTask")),
]
each_family = pytest.mark.parametrize("family", FAMILIES)
M = 360


def regressor(family, **options):
    return getattr(estimators, f"{family}Regressor")(**options)


def classifier(family, **options):
    return getattr(estimators, f"{family}Classifier")(**options)


def is_covered(model, X, y):
    lower, upper = model.predict_interval(X)
    return (lower <= y) & (y <= upper)


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.mark.parametrize(
    "family", ["MKL", *(pytest.param(x, marks=slow) for x in honesty.FAMILIES[1:])]
)
@pytest.mark.parametrize("kind", honesty.KINDS)
def test_new_rows_are_covered_and_get_fair_odds(family, kind, rng):
    found = honesty.score(family, honesty.KINDS[kind](rng, M))
    assert 0.78 < found["covered"] < 0.98
    assert found["log_loss"] < 1.25


@each_family
def test_few_distinct_rows_are_reproduced_and_a_new_one_is_not_trusted(family, rng):
    plans, plan = np.eye(6)[:5], rng.integers(4, size=M)
    prices, rates = np.array([10.0, 25, 30, 80]), np.array([0, 0.2, 0.6, 1])
    model = regressor(family).fit(plans[plan], prices[plan])
    lower, upper = model.predict_interval(plans)
    assert_allclose([lower[:4], upper[:4]], [prices] * 2, atol=0.3)
    assert upper[4] - lower[4] > 50
    labels = rng.random(M) < rates[plan]
    found = classifier(family).fit(plans[plan], labels).predict_proba(plans[:4])[:, 1]
    assert_allclose(found, np.bincount(plan, labels) / np.bincount(plan), atol=0.08)


@pytest.mark.parametrize(
    "options",
    [
        {"kernels": "precomputed"},
        pytest.param({"loss": "logistic"}, marks=slow),
        pytest.param({"views": [[0, 1], [2, 3, 4, 5]]}, marks=slow),
    ],
)
def test_copies_mislead_no_other_mode(options, rng):
    X, y, new_X, new_y, *_ = honesty.copies(rng, M, 3, jitter=1e-3)
    peer = log_loss(new_y > 0, LogisticRegression().fit(X, y > 0).predict_proba(new_X))
    if "kernels" in options:
        X, new_X = (np.array(ltk.kernels.Matern(0.3)(x, X))[..., None] for x in (X, new_X))
    model = MKLClassifier(**options).fit(X, y > 0)
    assert log_loss(new_y > 0, model.predict_proba(new_X)) < 1.2 * peer


def test_a_row_of_a_known_cluster_gets_its_clusters_narrow_interval(rng):
    X, y, new_X, *_ = honesty.groups(rng, M + 60, 7, False, drift=0.1, own_noise=0.05)
    later = np.arange(len(y)) % 7 == 0
    model = MKLRegressor().fit(X[~later], y[~later])
    seen, unseen = (np.median(model.predict(x, return_std=True)[1]) for x in (X[later], new_X))
    assert seen < unseen / 3
    assert is_covered(model, X[later], y[later]).mean() > 0.8


def test_a_panel_is_predicted_for_known_firms_and_for_new_ones(rng):
    """A firm's effect has a variance of 1, so for a new firm no error can be below that."""
    firm, year = np.divmod(np.arange(1200), 6)
    X = np.c_[
        rng.permutation(200)[firm], rng.normal(size=(200, 2))[firm] + rng.normal(size=(1200, 2)) / 2
    ]
    y = X[:, 1] / 4 + rng.normal(size=200)[firm] + 0.15 * rng.normal(size=1200)
    is_new, is_next = firm >= 80, year == 5
    model = MKLRegressor().fit(X[~is_new & ~is_next], y[~is_new & ~is_next])
    errors, (lower, upper) = (model.predict(X) - y) ** 2, model.predict_interval(X)
    for rows, most in (is_next & ~is_new, 0.15), (is_new, 1.3):
        assert errors[rows].mean() < most
        assert 0.8 < np.mean((lower < y) & (y < upper), where=rows) < 0.98
    np.testing.assert_allclose(
        model.predict_per_view(X)["all"] + model.intercept_, model.predict(X)
    )


def test_balanced_weights_find_a_rare_class(rng):
    X, y, new_X, new_y, *_ = honesty.independent(rng, M)
    fits = (x(class_weight="balanced").fit(X, y > 2.2) for x in (MKLClassifier, LogisticRegression))
    ours, theirs = (recall_score(new_y > 2.2, model.predict(new_X)) for model in fits)
    assert ours > 0.85 * theirs


def test_weights_reach_the_choice_of_kernel(rng):
    X, is_heavy = rng.normal(size=(M, 6)), np.arange(M) % 3 == 0
    y = np.sin(2 * np.where(is_heavy, X[:, 0], X[:, 1])) + 0.1 * rng.normal(size=M)
    model = MKLRegressor().fit(X, y, np.where(is_heavy, 1, 1e-3))
    assert model.feature_importances_[0] > 0.95


@each_family
def test_one_outputs_unit_changes_no_other_output(family, rng):
    X = rng.normal(size=(M, 6))
    Y, units = X[:, :2] + [1.5, 0.1] * rng.normal(size=(M, 2)), np.array([1e4, 1])
    plain, other = (regressor(family).fit(X, Y * x) for x in (1, units))
    assert_allclose(other.predict(X) / units, plain.predict(X), atol=1e-3)
    assert_allclose(other.predict_interval(X) / units, plain.predict_interval(X), atol=1e-2)
    assert_allclose(other.intercept_ / units, plain.intercept_, atol=1e-3)
    assert r2_score(X[:, 1], other.predict(X)[:, 1]) > 0.9


@pytest.mark.parametrize("family", ["StructuredSparse", pytest.param("MKL", marks=slow)])
def test_counts_stay_near_their_data_and_a_quiet_site_misleads_no_interval(family, rng):
    X = rng.normal(size=(M + 3000, 6))
    X[:, 0], X[:, 1] = np.exp(1.5 * X[:, 0]), X[:, 1] > 0
    y = rng.poisson(X[:, 1] * 6 * np.sqrt(1 + X[:, 0]))
    model, busy = regressor(family, loss="poisson").fit(X[:M], y[:M]), M + np.flatnonzero(X[M:, 1])
    assert model.predict(1e3 * X[busy]).max() <= np.e * model.predict(X[:M]).max() * (1 + 1e-9)
    assert d2_tweedie_score(y[M:], model.predict(X[M:]), power=1) > 0.8
    assert 0.84 < is_covered(model, X[busy], y[busy]).mean() < 0.97


@pytest.mark.parametrize("family", ["StructuredSparse", pytest.param("MKL", marks=slow)])
def test_a_quantile_on_an_atom_is_that_atom(family, rng):
    X = rng.normal(size=(M, 6))
    y = 3.3 + (rng.random(M) < 0.04) * rng.normal(size=M)
    found = regressor(family, loss=ltk.losses.Quantile(0.8)).fit(X, y).predict(X + 0.1)
    assert np.mean(found == 3.3) > 0.95


@each_family
def test_intervals_follow_the_noise(family, rng):
    X, y, new_X, new_y, *_ = honesty.KINDS["uneven noise"](rng, M)
    inside = is_covered(regressor(family).fit(X, y), new_X, new_y)
    for part in new_X[:, 3] > 0.8, new_X[:, 3] < -0.8:
        assert 0.8 < inside[part].mean() < 0.98


@each_family
def test_a_value_that_is_missing_for_the_first_time_widens_the_answer(family, rng):
    X, new_X = rng.normal(size=(M, 6)), rng.normal(size=(500, 6))
    X[:, 0], new_X[:, 0] = X[:, 0] > 0, new_X[:, 0] > 0
    y, new_y = (6 * x[:, 0] + x[:, 1] + 0.3 * rng.normal(size=len(x)) for x in (X, new_X))
    new_X[:, 0] = np.nan
    assert is_covered(regressor(family).fit(X, y), new_X, new_y).mean() > 0.85
    model = classifier(family).fit(X, y > 3)
    found = model.predict_proba(new_X)
    assert np.abs(found - 0.5).mean() < 0.1
    assert np.array_equal(model.predict(new_X), found.argmax(axis=1))
    assert_allclose(model.predict_proba(np.r_[X[:3], new_X[:1]])[3], found[0])


def test_far_from_the_data_a_classifier_is_less_sure_than_its_score(rng):
    X = rng.normal(size=(M, 6))
    model = StructuredSparseClassifier().fit(X, rng.random(M) < special.expit(X[:, :2].sum(axis=1)))
    (first, second), near = model.coef_[:2], np.eye(6)[0]
    far = near + 50 * np.array([second, -first, 0, 0, 0, 0])
    assert_allclose(*model.decision_function([near, far]))
    sure, unsure = model.predict_proba([near, far])[:, 1] - 0.5
    assert 0 < unsure < sure / 2


def test_an_unseen_task_is_covered_until_it_is_adapted(rng):
    task, X = np.arange(3000) // 12, rng.normal(size=(3000, 3))
    y = 2 * rng.normal(size=250)[task] + X.sum(axis=1) + 0.3 * rng.normal(size=3000)
    table = pd.DataFrame(X, columns=list("abc")).assign(task=task)
    model = MultiTaskRegressor(task_column="task").fit(table[:M], y[:M])
    with pytest.warns(UserWarning, match="was not seen"):
        assert 0.8 < is_covered(model, table[M:], y[M:]).mean() < 0.98
    model.adapt(table[M : M + 12], y[M : M + 12])
    assert model.predict(table[M : M + 12], return_std=True)[1].max() < 1


@pytest.mark.parametrize(
    "make", [MKLRegressor, pytest.param(StructuredSparseRegressor, marks=slow)]
)
def test_few_rows_of_many_columns_are_covered(make, rng):
    def once():
        X = rng.normal(size=(450, 200))
        y = X[:, :4].sum(axis=1) + rng.normal(size=450)
        return is_covered(make().fit(X[:50], y[:50]), X[50:], y[50:]).mean()

    assert 0.86 < np.mean([once() for _ in range(5)]) < 0.97


@pytest.mark.parametrize("trend", [0, 1])
def test_a_precomputed_stack_is_unsure_far_from_its_rows(trend, rng):
    x, near, far = rng.uniform(0, 20, M), rng.uniform(0, 20, 500), rng.uniform(25, 40, 500)

    def data(z):
        stack = np.stack([np.exp(-(np.subtract.outer(z, x) ** 2)), np.outer(z, x) / 30], axis=-1)
        return stack[..., : 1 + trend], np.cos(z) + trend * z / 5 + 0.1 * rng.normal(size=len(z))

    model = MKLRegressor(kernels="precomputed").fit(*data(x))
    assert is_covered(model, *data(far)).mean() > 0.85
    assert 0.84 < is_covered(model, *data(near)).mean() < 0.95


@each_family
def test_a_wild_target_is_named_with_its_cure(family, rng):
    X, y, new_X, new_y, *_ = honesty.independent(rng, M)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        clean = regressor(family).fit(X, y).score(new_X, new_y)
    y[41] = 900
    with pytest.warns(UserWarning, match=r"wild in row 41 .*900.*Huber"):
        regressor(family).fit(X, y)
    if family == "StructuredSparse":
        robust = regressor(family, loss=ltk.losses.Huber(1.0)).fit(X, y)
        assert robust.score(new_X, new_y) > clean - 0.03


@pytest.mark.parametrize("family", ["MKL", "StructuredSparse"])
def test_the_far_end_of_a_trend_is_not_wild(family, rng):
    X = honesty.independent(rng, M)[0]
    X[41, 0] = 6
    with warnings.catch_warnings(action="error"):
        regressor(family).fit(X, X[:, 0] ** 3)


@each_family
def test_the_covariance_has_the_deviations_on_its_diagonal_and_samples_follow_it(family, rng):
    X, y, *_ = honesty.independent(rng, M)
    model, rows = regressor(family).fit(X, y), np.r_[X[:2], 30 * X[:1], 30.1 * X[:1]]
    (mean, covariance), std = model.predict(rows, return_cov=True), model.predict(rows, True)[1]
    assert_allclose(covariance.diagonal(), std**2)
    assert covariance[2, 3] > 0.1 * std[2] * std[3]
    draws = model.sample_y(rows, 20_000, random_state=1)
    assert_allclose((draws.mean(axis=1) - mean) / std, 0, atol=0.03)
    assert_allclose(np.corrcoef(draws), covariance / np.outer(std, std), atol=0.03)


def test_intervals_hold_where_nothing_predicts_y():
    """A held-out mean then betrays the row that it lacks, and must not be read as its noise."""
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(3250, 4)), rng.normal(size=3250)
    lower, upper = MKLRegressor().fit(X[:250], y[:250]).predict_interval(X[250:])
    assert 0.86 < np.mean((lower < y[250:]) & (y[250:] < upper)) < 0.95
