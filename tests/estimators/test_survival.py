"""The survival estimators: their targets, their curves, their score and their choices."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from survival_reference import survival_times

import ltk_jax as ltk
from ltk_jax._io import names
from ltk_jax._selection.survival import concordance
from ltk_jax.estimators import MKLSurvival, StructuredSparseSurvival

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(2, 120, 4))
Y, NEW_Y = (survival_times(1.5 * x[:, 0] - x[:, 1], rng) for x in (X, NEW))
WEIGHT = np.arange(120) % 3


@given(st.integers(0, 99))
def test_concordance_counts_every_comparable_pair(seed):
    rng = np.random.default_rng(seed)
    (time, event), z = survival_times(rng.normal(size=30), rng).T, rng.integers(0, 6, 30)
    time, weight = time - 1, rng.integers(1, 4, 30)
    outlasts = (time > time[:, None]) | ((time == time[:, None]) & (event == 0))
    pairs = outlasts * np.outer(event * weight, weight)
    truth = np.average((1 + np.sign(z[:, None] - z)) / 2, weights=pairs)
    assert concordance(np.copysign(time, event - 0.5), z, weight) == pytest.approx(truth)


def test_every_form_of_y_gives_the_functions_fit():
    records = np.rec.fromarrays([Y[:, 1] > 0, Y[:, 0]], names=["died", "days"])
    table = pd.DataFrame({"id": 0, "event": Y[:, 1] > 0, "time": Y[:, 0]})
    truth = ltk.fit_sparse(X, Y, 5.0, loss=ltk.losses.Cox())
    for y in Y, Y.tolist(), records, table, dict(table), pd.DataFrame(Y):
        model = StructuredSparseSurvival(alpha=5).fit(X, y)
        np.testing.assert_allclose(model.coef_, truth.coef, atol=1e-5)
        assert model.result_.objective == pytest.approx(float(truth.objective))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y[:, ::-1], "swapped"),
        (Y * [-1, 1], "negative time"),
        (Y * [1, 0], "no event"),
        (Y * [np.nan, 1], "missing"),
        (Y[:, 0], "two columns"),
        ({"time": Y[:, 0], "event": np.where(Y[:, 1], "dead", "alive")}, "numbers"),
    ],
)
def test_bad_targets_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        MKLSurvival().fit(X, y)


def test_the_curves_are_breslows_and_a_weight_counts_as_repeats():
    model, times = StructuredSparseSurvival(alpha=5).fit(X, Y, WEIGHT), [0, 1, 4.5, 20, np.inf]
    X_all, (time, event) = X.repeat(WEIGHT, 0), Y.repeat(WEIGHT, 0).T
    risk = np.exp(model.predict(X_all))
    steps = event / ((time >= time[:, None]) @ risk)
    truth = np.exp(-np.outer(np.exp(model.predict(NEW)), steps @ (time[:, None] <= times)))
    np.testing.assert_allclose(model.predict_survival(NEW, times), truth)
    repeated = clone(model).fit(X_all, np.column_stack([time, event]))
    np.testing.assert_allclose(repeated.predict_survival(NEW, times), truth, atol=1e-5)


@pytest.mark.parametrize("cls", [StructuredSparseSurvival, pytest.param(MKLSurvival, marks=slow)])
def test_the_default_nears_the_truth_and_is_saved_whole(cls, tmp_path):
    model, signed = cls().fit(X, Y), np.copysign(NEW_Y[:, 0], NEW_Y[:, 1] - 0.5)
    best = concordance(signed, 1.5 * NEW[:, 0] - NEW[:, 1], np.ones(120))
    assert model.score(NEW, NEW_Y) > best - 0.02
    assert model.status_ == ltk.Status.CONVERGED
    assert not names.schema_of(cls).split(vars(model))[1]
    ltk.save(model, file := tmp_path / "model.ltk")
    curves = (each.predict_survival(NEW, [2, 9]) for each in (model, ltk.load(file)))
    np.testing.assert_array_equal(*curves)


@pytest.mark.parametrize("cv", [None, GroupKFold(3)])
def test_groups_keep_a_patients_rows_from_predicting_each_other(cv):
    rng, patient = np.random.default_rng(1), np.arange(120) // 4
    rows = rng.normal(size=(30, 32))[patient] + 0.3 * rng.normal(size=(120, 32))
    y = np.column_stack([np.exp(rng.normal(size=30)[patient] + 0.05 * X[:, 0]), np.ones(120)])
    trusting = StructuredSparseSurvival(cv=5).fit(rows, y)
    careful = StructuredSparseSurvival(cv=cv).fit(rows, y, groups=patient)
    assert careful.predict(rows).std() < 0.3 * trusting.predict(rows).std()


@slow
def test_a_kernel_finds_a_risk_that_no_line_can():
    y, new_y = (survival_times(2 * np.abs(x[:, 0]), np.random.default_rng(1)) for x in (X, NEW))
    model = MKLSurvival(views="columns", unpenalized=[3]).fit(X, y)
    assert max(model.view_weights_, key=model.view_weights_.get) == "x0"
    assert model.score(NEW, new_y) > StructuredSparseSurvival().fit(X, y).score(NEW, new_y) + 0.1
    np.testing.assert_allclose(sum(model.predict_per_view(NEW).values()), model.predict(NEW))


@slow
def test_a_kernel_that_was_chosen_on_noise_is_not_trusted():
    noise, new = np.random.default_rng(2).normal(size=(2, 120, 60))
    assert MKLSurvival().fit(noise, Y).predict(new).std() < 0.3


def test_a_regressor_sends_the_cox_loss_here():
    with pytest.raises(ValueError, match="use MKLSurvival"):
        ltk.estimators.MKLRegressor(loss=ltk.losses.Cox()).fit(X, Y)
