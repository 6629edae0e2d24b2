"""The default estimators beyond the exact fit, with the threshold and the leaves made small."""

import functools
import pickle
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from sklearn.model_selection import TimeSeriesSplit

import ltk_jax as ltk
from ltk_jax._learning.learn import learn_kernel
from ltk_jax._leaves.fit import fit_leaves
from ltk_jax._selection import learned_kernel
from ltk_jax.estimators import (
    MKLClassifier,
    MKLRegressor,
    _blocked,
    _many_rows,
    _memory,
    _mkl_model,
)

M = 900
rng = np.random.default_rng(0)
ROWS = rng.normal(size=(M + 1000, 3))
TRUTH = np.sin(2 * ROWS[:, 0]) + ROWS[:, 1]
NOISY = 50 + TRUTH + 0.3 * rng.normal(size=len(ROWS))
X, NEW, Y, Y_NEW = ROWS[:M], ROWS[M:], NOISY[:M], NOISY[M:]


@pytest.fixture(autouse=True, scope="module")
def _small_sizes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_many_rows, "EXACT_ROWS", 500)
        patch.setattr(learned_kernel, "learn_kernel", functools.partial(learn_kernel, steps=80))
        patch.setattr(learned_kernel, "_FREEDOM", 30)  # Few steps on three columns fit little.
        small = functools.partial(fit_leaves, leaf_size=128, n_landmarks=128)
        patch.setattr(_many_rows, "fit_leaves", small)
        yield


@pytest.fixture(scope="module")
def model(_small_sizes):
    return MKLRegressor().fit(X, Y)


def coverage(model, X, y):
    lower, upper = model.predict_interval(X)
    return np.mean((lower <= y) & (y <= upper))


def attributes(model):
    return {name for name in vars(model) if name.endswith("_")}


def test_it_predicts_and_covers(model):
    assert (model.storage_, model.status_.name, model.certified_) == ("blocked", "CONVERGED", True)
    assert np.mean((model.predict(NEW) - Y_NEW) ** 2) < 1.25 * 0.3**2
    assert 0.86 < coverage(model, NEW, Y_NEW) < 0.94
    assert model.feature_importances_[2] < 0.01


def test_the_attributes_describe_the_fit(model):
    residuals, result = Y - model.predict(X), model.result_
    np.testing.assert_allclose(residuals, model.alpha_ * model.dual_coef_, atol=5e-3)
    objective = residuals @ residuals + model.alpha_ * result.norms[0] ** 2
    assert result.objective == pytest.approx(objective, rel=5e-3)
    assert result.lower_bound <= result.objective
    gram = model.learned_kernel(X[:256])
    assert gram.diagonal().mean() - gram.mean() == pytest.approx(1, rel=0.25)
    assert sum(model.named_weights_.values()) == pytest.approx(1)


def test_a_rows_answer_is_its_own_and_survives_saving(model, tmp_path):
    mean, std = model.predict(NEW, return_std=True)
    np.testing.assert_allclose(
        model.predict(NEW[7:8], return_std=True), [mean[7:8], std[7:8]], 1e-5
    )
    ltk.save(model, tmp_path / "model")
    for copy in ltk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(copy.predict(NEW, return_std=True), (mean, std))


def test_covariance_and_rows_far_from_the_data(model):
    rows = np.r_[NEW[:20], [[12.0, 0, 0]] * 2]
    covariance, std = model.predict(rows, return_cov=True)[1], model.predict(rows, True)[1]
    np.testing.assert_allclose(covariance.diagonal(), std**2)
    assert np.linalg.eigvalsh(covariance).min() > 0
    assert std[-1] > 2.5 * np.median(std)
    assert covariance[-1, -2] > 0.7 * std[-1] ** 2


def test_units_and_rows_of_no_weight_do_not_matter(model):
    rows, y = np.r_[X * [1e-6, 1, 1e6] + [0, 1e3, 0], NEW[:50]], np.r_[1e30 * Y, np.zeros(50)]
    other = MKLRegressor().fit(rows, y, sample_weight=np.arange(M + 50) < M)
    found = other.predict(NEW * [1e-6, 1, 1e6] + [0, 1e3, 0]) / 1e30
    assert np.std(found - model.predict(NEW)) < 0.03


def test_a_given_alpha_and_a_tight_tolerance(model):
    same = MKLRegressor(model.alpha_, tol=1e-10).fit(X, Y)
    assert same.gap_ < 1e-10
    np.testing.assert_allclose(same.predict(NEW), model.predict(NEW), atol=0.02)


def test_an_interrupt_leaves_the_model_as_it_was(model, monkeypatch):
    def interrupt(share):
        raise KeyboardInterrupt

    before = model.predict(NEW)
    monkeypatch.setattr(_many_rows, "fit_leaves", lambda *x, **_: fit_leaves(*x, report=interrupt))
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, -Y)
    assert np.array_equal(model.predict(NEW), before)


def test_views_that_predict_nothing_have_no_weight():
    views = {"a": [0], "b": [1, 2]}
    with pytest.warns(UserWarning, match="No view predicts"):
        model = MKLRegressor(views=views).fit(X, Y_NEW[:M])
    assert model.view_weights_ == {"a": 0, "b": 0}
    np.testing.assert_allclose(model.predict(NEW), Y_NEW[:M].mean(), rtol=1e-6)
    assert 0.87 < coverage(model, X, Y) < 0.94


@pytest.mark.parametrize(("alpha", "size"), [(None, 32_768), (0.1, 4096)])
def test_only_the_test_of_the_views_holds_out_a_large_sample(alpha, size, monkeypatch):
    monkeypatch.setattr(_many_rows, "fit_leaves", spy := mock.Mock(wraps=_many_rows.fit_leaves))
    monkeypatch.setattr(learned_kernel, "_rates", None)  # Only an exact fit reads them.
    MKLRegressor(alpha, views={"a": [0], "b": [1, 2]}).fit(X, Y)
    assert {call.kwargs["n_held_out"] for call in spy.call_args_list} == {size}


def test_a_constant_target_is_reproduced():
    model = MKLRegressor().fit(X, np.full(M, 7.0))
    np.testing.assert_allclose(model.predict_interval(NEW[:5]), 7)


def test_an_exact_fit_of_hours_is_refused(monkeypatch):
    monkeypatch.setattr(_memory, "_MOST_EXACT_ROWS", 600)
    with pytest.raises(ValueError, match=r"cube.*n_components=.*any number of rows.*memory_budget"):
        MKLClassifier(kernels=ltk.kernels.Gaussian([0.5, 2])).fit(X, Y > 50)


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(_memory, "_MOST_EXACT_ROWS", 600)
    monkeypatch.setattr(_blocked, "ROWS", 600)
    monkeypatch.setattr(_mkl_model, "SAMPLE_ROWS", 256)
    small = functools.partial(_blocked.make_partition, leaf_size=128, n_landmarks=128)
    monkeypatch.setattr(_blocked, "make_partition", small)


@pytest.mark.slow
@pytest.mark.usefixtures("_small_blocks")
def test_another_loss_is_fitted_on_the_blocked_kernel(model, tmp_path):
    of_square_loss = attributes(model)
    counts = np.random.default_rng(1).poisson(np.exp(TRUTH))
    model = MKLRegressor(loss="poisson", views={"a": [0], "b": [1, 2]}).fit(X, counts[:M])
    assert (model.storage_, model.status_.name) == ("blocked", "CONVERGED")
    # At the optimum, the loss's slope is -2 alpha c.
    slopes = counts[:M] - model.predict(X)
    np.testing.assert_allclose(slopes, 2 * model.alpha_ * model.dual_coef_, atol=0.02)
    assert np.std(np.log(model.predict(NEW)) - TRUTH[M:]) < 0.3
    assert 0.85 < coverage(model, NEW, counts[M:]) < 0.97
    assert sum(model.view_weights_.values()) == pytest.approx(1)
    assert attributes(model) == of_square_loss
    ltk.save(model, tmp_path / "model")
    assert np.array_equal(ltk.load(tmp_path / "model").predict(NEW), model.predict(NEW))


@pytest.mark.slow
@pytest.mark.usefixtures("_small_blocks")
def test_one_given_kernel_is_blocked_unless_there_is_a_budget():
    model = MKLRegressor(0.1, kernels=ltk.kernels.Gaussian(1.0)).fit(X, Y)
    exact = MKLRegressor(0.1, kernels=ltk.kernels.Gaussian(1.0), memory_budget="1GB").fit(X, Y)
    assert (model.storage_, exact.storage_) == ("blocked", "stored")
    assert np.median(np.abs(model.predict(NEW) - exact.predict(NEW))) < 0.02
    assert model.weight_names_ == exact.weight_names_
    assert model.norms_ == pytest.approx(exact.norms_, rel=0.2)
    assert attributes(model) == attributes(exact) - {"support_vectors_"}
    assert 0.85 < coverage(model, NEW, Y_NEW) < 0.95
    with pytest.raises(ValueError, match="Tune it on a sample"):
        ltk.tuning.tune_estimator(model, X, Y)


def test_the_kernel_is_the_same_on_both_sides_of_the_exact_fit(model, monkeypatch):
    monkeypatch.setattr(_many_rows, "EXACT_ROWS", M)
    monkeypatch.setattr(_mkl_model, "_MIXING_ROWS", M // 2)
    exact = MKLRegressor().fit(X, Y)
    assert (exact.storage_, exact.alpha_) == ("stored", pytest.approx(model.alpha_))
    np.testing.assert_allclose(exact.learned_kernel(NEW[:9]), model.learned_kernel(NEW[:9]))
    assert np.std(exact.predict(NEW) - model.predict(NEW)) < 0.05
    whole = exact.dual_coef_ @ exact.learned_kernel(X) @ exact.dual_coef_
    used = exact.weights_ > 0
    assert np.sum(exact.norms_[used] ** 2 / exact.weights_[used]) == pytest.approx(whole)


@pytest.mark.slow
@pytest.mark.parametrize("are_named", [True, False])
def test_intervals_are_for_a_new_group(are_named):
    groups = np.arange(M) // 4
    rows = X[groups] + 0.002 * NEW[:M]
    model = MKLRegressor().fit(rows, Y[groups], groups=groups if are_named else None)
    assert 0.8 < coverage(model, NEW, Y_NEW) < 0.97
    # Copies are pooled, which leaves few enough rows for the search of small tables.
    assert model.weight_names_[0] == f"all: matern(nu={2.5 if are_named else 1.5})"


@pytest.mark.slow
def test_large_groups_are_held_out_in_folds(monkeypatch):
    """Each site has a level of its own, which a column gives away."""
    monkeypatch.setattr(_many_rows, "_LARGE_GROUP", 16)
    site, random = np.arange(len(ROWS)) // 30, np.random.default_rng(2)
    rows, y = np.c_[ROWS[:, :2], random.normal(size=64)[site]], NOISY + random.normal(size=64)[site]
    model = MKLRegressor().fit(rows[:M], y[:M], groups=site[:M])
    assert 0.8 < coverage(model, rows[M:], y[M:]) < 0.99


@pytest.mark.slow
def test_folds_and_tuning(model):
    ordered = MKLRegressor(cv=TimeSeriesSplit(3)).fit(X, Y)
    assert ordered.score(NEW, Y_NEW) > model.score(NEW, Y_NEW) - 0.02
    assert 0.85 < coverage(ordered, NEW, Y_NEW) < 0.96
    found = ltk.tuning.cross_validate(MKLRegressor(), [1e3, model.alpha_], X, Y, cv=3)
    assert (found.best_gamma, found.best.storage_) == (model.alpha_, "blocked")
    with pytest.raises(ValueError, match="no derivative"):
        ltk.tuning.tune_estimator(MKLRegressor(1.0), X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_views_covariates_and_outputs(fit_intercept):
    rows, views = ROWS + np.array([0, 0, 5]), {"wave": [0], "trend": [1]}
    y = np.c_[NOISY - 50 + 2 * rows[:, 2], 1e3 * (NOISY - 50 - rows[:, 2])]
    model = MKLRegressor(views=views, unpenalized=[2], fit_intercept=fit_intercept)
    found, parts = model.fit(rows[:M], y[:M]).predict(rows[M:]), model.predict_per_view(rows[M:])
    np.testing.assert_allclose(model.covariate_coef_.ravel(), [2, -1e3], rtol=0.05)
    np.testing.assert_allclose(
        (sum(parts.values()) + model.intercept_ - found) / [1, 1e3], 0, 0, 1e-4
    )
    assert np.std(parts["wave"][:, 0] - np.sin(2 * NEW[:, 0])) < 0.1
    assert 0.85 < coverage(model, rows[M:], y[M:]) < 0.95


@pytest.mark.slow
def test_classes_and_their_weights():
    labels = np.digitize(NOISY, [50, 52])
    plain, balanced = (MKLClassifier(class_weight=x).fit(X, labels[:M]) for x in (None, "balanced"))
    assert log_loss(labels[M:], plain.predict_proba(NEW)) < 0.35  # The base rates have 0.9.
    assert np.sum(balanced.predict(NEW) == 2) > np.sum(plain.predict(NEW) == 2)


@pytest.mark.slow
def test_very_many_categories_inform_and_stay_honest(tmp_path):
    random = np.random.default_rng(1)
    shop, effects = random.integers(400, size=5000), random.normal(size=400)
    table = pd.DataFrame({"shop": [f"shop{j}" for j in shop], "x": random.normal(size=5000)})
    table["noise"] = [f"kind{j}" for j in random.integers(400, size=5000)]
    y = effects[shop] + table.x + 0.3 * random.normal(size=5000)
    ltk.save(MKLRegressor().fit(table[:4000], y[:4000]), tmp_path / "model")
    model = ltk.load(tmp_path / "model")
    assert np.mean((model.predict(table[4000:]) - y[4000:]) ** 2) < 0.3  # Without the shop, 1.09.
    assert 0.86 < coverage(model, table[4000:], y[4000:]) < 0.95
    with pytest.warns(UserWarning, match="did not see"):
        assert coverage(model, table[4000:].assign(shop="new"), y[4000:]) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("as_text", [False, True], ids=["numbers", "text"])
def test_a_panel_is_predicted_from_each_units_own_rows_and_a_new_unit_is_in_doubt(
    as_text, tmp_path
):
    rng = np.random.default_rng(2)
    unit, x = rng.integers(1000, size=6000), rng.normal(size=6000)
    y = rng.normal(size=1000)[unit] + unit / 500 + 0.3 * x + 0.2 * rng.normal(size=6000)
    table = pd.DataFrame({"unit": [f"u{j}" for j in unit] if as_text else unit, "x": x})
    is_new, is_later = unit % 10 == 0, np.arange(6000) >= 5000
    fitted, later = ~is_new & ~is_later, ~is_new & is_later
    ltk.save(MKLRegressor().fit(table[fitted], y[fitted]), tmp_path / "model")
    model = ltk.load(tmp_path / "model")
    found = model.predict(table[later])
    assert np.mean((found - y[later]) ** 2) < 0.1  # The noise is 0.04, and a unit's effect 1.
    np.testing.assert_allclose(model.predict(table[later][:1]), found[:1], atol=1e-4)
    assert 0.86 < coverage(model, table[later], y[later]) < 0.95
    with warnings.catch_warnings(action="ignore"):
        assert coverage(model, table[is_new], y[is_new]) > 0.8


@pytest.mark.slow
def test_the_size_of_a_category_informs():
    """Most have too few rows for their own mean to tell as much."""
    rng = np.random.default_rng(0)
    sizes = rng.choice([3, 12], 800)
    shop = rng.permutation(np.repeat(np.arange(800), sizes))
    x = rng.normal(size=len(shop))
    f = np.where(sizes[shop] > 3, x, -x)
    table, y = pd.DataFrame({"shop": [f"s{j}" for j in shop], "x": x}), f + rng.normal(size=len(x))
    model = MKLRegressor().fit(table[500:], y[500:])
    assert np.mean((model.predict(table[:500]) - f[:500]) ** 2) < 0.1
