"""The MKL estimators' kernels as expressions: the default one, and those that are given."""

import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared
from sklearn.kernel_ridge import KernelRidge

import ltk_jax as ltk
from ltk_jax.estimators import MKLClassifier, MKLRegressor
from ltk_jax.kernels import Gaussian, Linear, Matern, Periodic, make_bank

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.normal(size=(60, 3)) * [1, 50, 1] + [0, 900, 0], columns=["a", "b", "c"])
TABLE["day"] = rng.uniform(0, 70, 60)
OLD, NEW = TABLE[:50], TABLE[50:]
Y = (np.sin(2 * np.pi * OLD.day / 7) + OLD.a + 0.1 * rng.normal(size=50)).to_numpy()
CITIES = OLD.assign(city=np.resize(["oslo", "lima", "pune"], 50), c=OLD.c.where(OLD.c > -1))
VIEWS = {"time": ["day"], "rest": ["a", "b"]}


def close(actual, desired, tolerance=1e-6):
    np.testing.assert_allclose(actual, desired, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"views": VIEWS}, {"kernels": [Gaussian([0.3, 3]), Linear()], "views": VIEWS}]
)
def test_the_fitted_kernel_refits_the_model_anywhere(options):
    model = MKLRegressor(**options).fit(OLD, Y)
    kernel, expected = model.kernel_, model.predict(NEW)
    assert "a: " in str(kernel)
    fit = ltk.fit_kernel(kernel(OLD), Y, model.alpha_, fit_intercept=True)
    close(fit.predict(kernel(NEW.to_numpy(), OLD.to_numpy())), expected)
    close(make_bank(OLD, kernel).grams()[0], model.learned_kernel(OLD))
    other = MKLRegressor(model.alpha_, kernels=kernel, scale=False).fit(OLD.iloc[:, ::-1], Y)
    close(other.predict(NEW), expected)


def test_a_fitted_kernel_serves_rows_that_lack_a_category():
    model = MKLRegressor().fit(CITIES, Y + (CITIES.city == "lima"))
    assert "city=lima" in str(model.kernel_)
    rows = CITIES.dropna().replace({"pune": "rome"})
    other = MKLRegressor(1.0, kernels=model.kernel_, scale=False).fit(rows, Y[rows.index])
    known = rows[rows.city != "rome"]
    close(other.learned_kernel(known), model.learned_kernel(known))


def test_a_row_alone_and_a_copied_model_predict_the_same():
    model = MKLRegressor().fit(OLD, Y)
    rows = pd.concat([NEW] * 250)
    close(model.predict(rows), np.tile([model.predict(NEW[j : j + 1])[0] for j in range(10)], 250))
    close(pickle.loads(pickle.dumps(model)).predict(NEW), model.predict(NEW), 0)


def test_an_expression_reads_its_columns_in_their_own_units():
    def peer(rows):
        seasons = ExpSineSquared(1, 7)(rows[["day"]], OLD[["day"]])
        return 2 * seasons * RBF(50)(rows[["b"]], OLD[["b"]]) + np.outer(rows.a, OLD.a)

    def dated(rows):
        return rows.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.day, "D"))

    kernel = 2.0 * Periodic(timedelta(7)).on("day") * Gaussian(0.5).on("b", 0.02) + Linear().on(0)
    variance = peer(OLD).diagonal().mean() - peer(OLD).mean()
    model = MKLRegressor(0.1 / variance, kernels=kernel, fit_intercept=False).fit(dated(OLD), Y)
    ridge = KernelRidge(alpha=0.1, kernel="precomputed").fit(peer(OLD), Y)
    close(model.predict(dated(NEW)), ridge.predict(peer(NEW)), 1e-5)
    with pytest.raises(ValueError, match="holds dates, so its period must be a duration"):
        MKLRegressor(kernels=Periodic(7).on("day")).fit(dated(OLD), Y)


def test_a_name_stands_for_its_coded_columns():
    model = MKLRegressor(1.0, kernels=Linear().on(["city", "c"], [2, 0]), scale=False)
    gram = model.fit(CITIES, Y).learned_kernel(CITIES)
    city = CITIES.city.to_numpy(str)
    close(gram / gram[0, 0], city == city[:, None])
    assert "c is missing" in model.kernel_.kernel.columns
    with pytest.raises(ValueError, match="names the column 'town'"):
        MKLRegressor(kernels=Linear().on("town")).fit(CITIES, Y)


@pytest.mark.parametrize("rank", [None, pytest.param(50, marks=pytest.mark.slow)])
def test_each_view_has_its_own_kernels_and_scaling_leaves_a_period_alone(rank):
    kernels = {"time": [Periodic(7), Gaussian(1)], "rest": Linear()}
    model = MKLRegressor(0.1, kernels=kernels, views=VIEWS, n_components=rank).fit(OLD, Y)
    assert model.weight_names_[::2] == ["time: periodic(period=7, omega=1)", "rest: linear"]
    rest = (TABLE[["a", "b"]] - OLD[["a", "b"]].mean()).to_numpy()
    grams = [
        ExpSineSquared(1, 7)(TABLE[["day"]]),
        RBF(OLD.day.std(ddof=0) / 2**0.5)(TABLE[["day"]]),
    ]
    stack = np.stack([*grams, rest @ rest.T], -1)[:, :50]
    stack /= stack[:50].diagonal().mean(axis=1) - stack[:50].mean(axis=(0, 1))
    peer = MKLRegressor(0.1, kernels="precomputed").fit(stack[:50], Y)
    close(model.predict(NEW), peer.predict(stack[50:]), 1e-3)
    assert model.view_weights_["time"] == pytest.approx(peer.weights_[:2].sum(), abs=1e-3)


def test_tuning_finds_the_period():
    kernels = [Periodic(9.0).on("day"), Matern(1.0).on(["a", "c"], [1.0, 1.0])]
    model = MKLRegressor(kernels=kernels, tune_kernels=True).fit(OLD, Y)
    seasons, rest = (term.kernel for term in model.kernel_.kernels)
    assert seasons.kernel.period == pytest.approx(7, rel=0.01)
    assert rest.scale[0] > 5 * rest.scale[1]
    assert model.score(NEW, np.sin(2 * np.pi * NEW.day / 7) + NEW.a) > 0.98
    assert kernels[0].kernel.period == 9


def test_p_weighs_the_chosen_terms_anew():
    plain, even = (MKLRegressor(0.1, p=p).fit(OLD, Y) for p in (1, np.inf))
    assert even.weight_names_ == plain.weight_names_
    grams = [np.asarray(term(OLD)) for term in plain.kernel_._terms()]
    close(even.learned_kernel(OLD), sum(x / (x.diagonal().mean() - x.mean()) for x in grams))


def test_scale_leaves_the_default_kernel_alone():
    scaled, unscaled = (MKLRegressor(scale=x).fit(OLD, Y).predict(OLD) for x in (True, False))
    close(scaled, unscaled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraint": ltk.constraints.Groups([0] * 6)}, "default kernel has 4 terms"),
        ({"kernels": {"time": Linear()}, "views": VIEWS}, "an entry for each of the views"),
        ({"kernels": Gaussian(-1.0), "tune_kernels": True}, "omega must be finite and at least 0"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MKLRegressor(**options).fit(OLD, Y)


def test_rows_that_were_seen_often_are_reproduced_and_new_ones_are_not_overfitted():
    noisy = OLD.a.to_numpy() + rng.normal(size=50)
    once = MKLRegressor().fit(OLD, noisy)
    often = MKLRegressor().fit(pd.concat([OLD] * 8), np.tile(noisy, 8))
    close(often.predict(OLD), noisy, 0.05)
    close(often.predict(NEW), once.predict(NEW), 0.02)
    assert np.std(once.predict(OLD) - noisy) > 0.5
    classifier = MKLClassifier().fit(pd.concat([OLD] * 8), np.tile(noisy > 0, 8))
    assert classifier.score(OLD, noisy > 0) == 1


@pytest.mark.slow
def test_the_trend_of_counts_grows_with_the_logarithm_of_a_column():
    model = MKLRegressor(loss="poisson").fit(OLD, rng.poisson(np.exp(1 + OLD.a / 2)))
    far = pd.concat([NEW[:1].assign(a=10.0**power) for power in (6, 9, 12)])
    steps = np.diff(model.predict_per_view(far)["all"])
    assert steps[0] > 0
    assert steps[1] == pytest.approx(steps[0], rel=0.05)
