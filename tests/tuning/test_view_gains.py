"""Whether a view helps, against refits by hand and on views that cannot."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, cross_val_predict

import ltk_jax as ltk
from ltk_jax.estimators import MKLClassifier, MKLRegressor, StructuredSparseRegressor
from ltk_jax.kernels import Linear, Precomputed
from ltk_jax.tuning import view_gains

pytestmark = pytest.mark.lengthy

matplotlib.use("Agg")
rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
Y = X[:, 0] + 0.5 * rng.normal(size=60)
STACK = np.stack([np.outer(x, x) for x in X.T[:2]], axis=-1)


def test_a_gain_is_the_rise_in_the_cross_validated_loss():
    model, cv = MKLRegressor(1.0, kernels="precomputed"), KFold(3)
    gains = view_gains(model, STACK, Y, cv=cv)
    both, second = (
        (cross_val_predict(model, x, Y, cv=cv) - Y) ** 2 for x in (STACK, STACK[..., 1:])
    )
    assert gains["kernel 0"][0] == pytest.approx(np.mean(second - both), rel=1e-3)
    assert [gain > 2 * error for gain, error in gains.values()] == [True, False]
    alone = view_gains(model, STACK[..., :1], Y, cv=cv)["kernel 0"]
    assert alone[0] == pytest.approx(Y.var() - both.mean(), rel=0.15)
    ax = ltk.plot.view_gains({"$a$": (0.1, 0.2), "b": (1.0, 0.1)})
    assert [x.get_text() for x in ax.get_yticklabels()] == ["b", "$a$"]
    with pytest.raises(ValueError, match="needs an MKL estimator"):
        view_gains(StructuredSparseRegressor(), X, Y)


@pytest.mark.slow
def test_views_of_shuffled_labels_have_no_gain():
    model = MKLClassifier(views={"one": [0], "two": [1, 2]})
    draws = (view_gains(model, X, rng.permutation(Y > 0), cv=3).values() for _ in range(10))
    assert sum(gain > 2 * error for gains in draws for gain, error in gains) <= 1


def test_views_that_predict_nothing_give_a_constant():
    model = MKLRegressor(views={"one": [1], "two": [2]})
    with pytest.warns(UserWarning, match="No view predicts y better than a constant"):
        model.fit(X, Y)
    assert model.view_weights_ == {"one": 0, "two": 0}
    np.testing.assert_allclose(model.predict(X), Y.mean())
    assert model.fit(X, Y + X[:, 2]).view_weights_ == {"one": 0, "two": pytest.approx(1)}


def test_precomputed_kernels_have_names_and_can_stand_beside_a_table():
    named = MKLRegressor(1.0, kernels="precomputed", views=["genes", "age"], scale=False)
    named.fit(STACK[:50, :50], Y[:50])
    table = pd.DataFrame({"row": np.arange(60), "age": X[:, 1]})
    kernels = {"genes": Precomputed(STACK[..., 0]), "age": Linear()}
    beside = MKLRegressor(1.0, kernels=kernels, views={"genes": "row", "age": "age"}, scale=False)
    assert beside.fit(table[:50], Y[:50]).view_weights_ == pytest.approx(
        named.view_weights_, abs=1e-3
    )
    np.testing.assert_allclose(
        beside.predict(table[50:]), named.predict(STACK[50:, :50]), atol=1e-3
    )
    scaled = beside.set_params(scale=True).fit(table[:50], Y[:50]).predict(table[50:])
    np.testing.assert_allclose(scaled, named.predict(STACK[50:, :50]), atol=0.05)
    assert not beside.predict_per_view(table.assign(row=-1))["genes"].any()
    with pytest.raises(ValueError, match="none missing"):
        beside.fit(table.assign(row=table.row.where(table.row > 0)), Y)
    with pytest.raises(ValueError, match="a list of 2 different names"):
        named.set_params(views=["genes"]).fit(STACK, Y)


@pytest.mark.slow
def test_a_row_that_lacks_a_view_is_predicted_by_the_others():
    rows = rng.normal(size=(600, 3))
    y = rows.sum(axis=1) + 0.1 * rng.normal(size=600)
    rows[::3, 1:] = np.nan
    model = MKLRegressor(views={"one": [0], "two": [1, 2]}).fit(rows[:240], y[:240])
    assert np.std(model.predict(rows[240::3]) - rows[240::3, 0]) < 0.25
    assert np.mean(model.predict(rows[::3], True)[1]) > 3 * np.mean(
        model.predict(rows[1::3], True)[1]
    )


@pytest.mark.slow
def test_views_and_their_kernels_may_be_keyed_by_numbers():
    model = MKLRegressor(1.0, views={1: [0], 2: [1]}, kernels={1: Linear(), 2: Linear()})
    gains = view_gains(model, X, Y, cv=2)
    assert gains["1"][0] > gains["2"][0]
