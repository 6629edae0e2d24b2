"""Tasks that the fit has not seen, and tables with many outputs or many columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV

import ltk_jax as ltk
from ltk_jax.estimators import MultiTaskClassifier, MultiTaskRegressor

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 2)) * [1, 1000] + [0, 2000]
TABLE = pd.DataFrame(X, columns=["x", "year"]).assign(site=np.repeat(list("abcdef"), 20))
Y = 50 + X[:, 0] * np.repeat([0.8, 1.2] * 3, 20) + 0.1 * rng.normal(size=120)


@pytest.mark.parametrize(
    "structure",
    ["full", *(pytest.param(x, marks=pytest.mark.slow) for x in ("common", "clusters"))],
)
def test_an_unseen_task_is_the_typical_one_until_it_is_adapted(structure, tmp_path):
    model = MultiTaskRegressor(task_column="site", structure=structure).fit(TABLE, Y)
    new, before = TABLE.assign(site="new"), model.predict(TABLE)
    with pytest.warns(UserWarning, match="'new' was not seen in fit.*adapt"):
        typical = model.predict(new)
    np.testing.assert_allclose(typical, 50 + X[:, 0], atol=0.1)

    by_function = ltk.fit_new_tasks(model.result_, X[:20], Y[:20] + 5, [0] * 20, model.alpha_, 2)
    np.testing.assert_allclose(by_function.predict(X, 1), typical, atol=1e-6)
    model.adapt(new[:5], Y[:5] - 9).adapt(new[:20], Y[:20] + 5)
    ltk.save(model, tmp_path / "model")
    adapted = ltk.load(tmp_path / "model").predict(new)
    np.testing.assert_allclose(adapted, by_function.predict(X, 0), atol=1e-2)
    np.testing.assert_allclose(adapted, 55 + 0.8 * X[:, 0], atol=0.2)
    assert model.tasks_.tolist() == [*"abcdef", "new"]
    assert np.array_equal(model.predict(TABLE), before)
    with pytest.raises(ValueError, match="The task 'a' was in the fit"):
        model.adapt(TABLE, Y)


@pytest.mark.slow
def test_a_classifier_adapts_to_rows_of_one_class():
    labels = np.array(["low", "mid", "top"])[np.digitize(Y, [49.5, 50.5])]
    model = MultiTaskClassifier(0.1, task_column="site", scale=True).fit(TABLE, labels)
    new = TABLE.assign(site="new")
    with pytest.warns(UserWarning, match="was not seen"):
        assert model.score(new, labels) > 0.7
    assert model.adapt(new[:40], ["top"] * 40).score(new, ["top"] * 120) > 0.6
    with pytest.raises(ValueError, match="y holds the class 'odd'"):
        model.adapt(new[:2], ["odd"] * 2)


@pytest.mark.slow
def test_folds_on_the_span_of_wide_rows_choose_the_same_alpha(monkeypatch):
    rows = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 90)) + 0.1 * rng.normal(size=(40, 90))
    y = rows[:, :2] + rng.normal(size=(40, 2))
    quick = MultiTaskRegressor().fit(rows, y)
    pose = MultiTaskRegressor._pose
    monkeypatch.setattr(MultiTaskRegressor, "_pose", lambda *x: pose(*x)._replace(for_folds=None))
    assert quick.alpha_ == pytest.approx(MultiTaskRegressor().fit(rows, y).alpha_)


@pytest.mark.parametrize("structure", ["full", pytest.param("common", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("levels", "slopes", "noise"), [(0, 0, 1.5), (2, 0, 1), (2, 1, 0.05)])
def test_small_tasks_lose_neither_to_pooling_nor_to_separate_fits(structure, levels, slopes, noise):
    random, task = np.random.default_rng(1), np.arange(1200) % 30
    rows, coef = random.normal(size=(1200, 2)), 1 + slopes * random.normal(size=(30, 2))
    y = np.sum(rows * coef[task], axis=1) + levels * random.normal(size=30)[task]
    y, table, own = y + noise * random.normal(size=1200), np.c_[task, rows], np.eye(30)[task]
    model = MultiTaskRegressor(task_column=0, structure=structure).fit(table[:120], y[:120])
    separate = np.hstack([own, own * rows[:, :1], own * rows[:, 1:]])
    designs = rows, np.c_[rows, own], separate
    best = max(RidgeCV().fit(x[:120], y[:120]).score(x[120:], y[120:]) for x in designs)
    assert model.score(table[120:], y[120:]) > best - 0.02
    assert model.status_ is ltk.Status.CONVERGED
    assert model.weights_.sum() == pytest.approx(1)
