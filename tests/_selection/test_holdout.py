"""Who is held out: `groups=` and `cv=`, in the estimators, in tuning and through scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ltk_jax as ltk
from ltk_jax import estimators
from ltk_jax._selection import clustering
from ltk_jax._selection.holdout import Holdout
from ltk_jax.estimators import MKLRegressor, StructuredSparseRegressor

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(2)
GROUPS = np.arange(120) // 4
NAMES = np.char.add("patient ", GROUPS.astype(str))
X = rng.normal(size=(30, 6))[GROUPS] + 0.4 * rng.normal(size=(120, 6))
Y = X[:, 0] + 2 * rng.normal(size=30)[GROUPS] + 0.1 * rng.normal(size=120)
GRAM = np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / 4)


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([None, 2, 7, KFold(4)]))
def test_folds_hold_out_each_row_once_and_no_group_in_part(seed, is_grouped, cv):
    random = np.random.default_rng(seed)
    weight, strata = random.choice([0, 1, 2.5], 120), random.integers(3, size=120)
    groups = np.sort(random.integers(25, size=120)) if is_grouped else None
    holdout = Holdout(weight, weight, strata, random.permutation(120), groups).split_by(cv, Y)
    folds, labels = holdout.folds(), groups if is_grouped else np.arange(120)
    assert sorted(np.concatenate([x.rows for x in folds])) == np.flatnonzero(weight).tolist()
    for fitted, rows in folds:
        assert not np.isin(labels[fitted * weight > 0], labels[rows]).any()
    sample = holdout.sample(40)
    assert len(set(sample)) == 40
    assert weight[sample].all()
    assert len(set(strata[sample])) == 3


def test_leaving_a_group_out_is_a_refit_without_it():
    found = ltk.tuning.leave_one_out(GRAM, Y, 0.3, groups=NAMES, fit_intercept=True)
    for held in (g == GROUPS for g in (0, 11, 29)):
        refit = ltk.fit_kernel(GRAM, Y, 0.3, sample_weight=~held, fit_intercept=True)
        assert_allclose(found[held], refit.predict(GRAM[held]), atol=1e-8)


def test_cross_validation_by_groups_is_not_taken_in_by_them():
    given = ltk.fit_kernel, [0.3, 30], GRAM, Y
    by_rows, by_groups = (ltk.tuning.cross_validate(*given, groups=x) for x in (None, NAMES))
    assert (by_rows.best_gamma, by_groups.best_gamma) == (0.3, 30)
    splitter = GroupKFold(3)
    expected = ltk.tuning.cross_validate(*given, cv=list(splitter.split(X, Y, GROUPS))).errors
    assert_allclose(ltk.tuning.cross_validate(*given, cv=splitter, groups=GROUPS).errors, expected)


def test_a_kernel_that_is_chosen_for_new_groups_predicts_them_better():
    by_rows, by_groups = (ltk.tuning.choose_kernel(X, Y, groups=x) for x in (None, NAMES))
    errors = [
        np.mean(
            (ltk.tuning.leave_one_out(k.gram(X), Y, k.gamma, groups=GROUPS, fit_intercept=True) - Y)
            ** 2
        )
        for k in (by_rows, by_groups)
    ]
    assert errors[1] < 0.97 * errors[0]


@pytest.mark.parametrize(
    "name",
    [
        x if x.startswith(("MKL", "Str")) else pytest.param(x, marks=pytest.mark.slow)
        for x in estimators.__all__
        if "Survival" not in x
    ],
)
def test_every_estimator_takes_groups_and_cv_and_a_weight_counts_as_repeats(name):
    make, is_regressor = getattr(estimators, name), name.endswith("Regressor")
    y = Y if is_regressor else Y > 0

    def answer(model):
        return model.predict(X + 0.3, True)[1] if is_regressor else model.predict_proba(X + 0.3)

    named = answer(make().fit(X, y, groups=NAMES))
    assert_allclose(answer(make().fit(X, y, groups=pd.Series(NAMES, dtype="category"))), named)
    for model in make(), make(cv=3), make(cv=GroupKFold(4)):
        found = answer(model.fit(X, y, groups=GROUPS))
        assert np.median(found) > 1.5 if is_regressor else np.median(found.max(axis=1)) < 0.8
    counts = np.arange(120) % 3
    repeated = make().fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(answer(make().fit(X, y, counts)), answer(repeated), atol=2e-3)


def test_groups_pass_through_a_pipeline_and_a_search():
    direct = StructuredSparseRegressor().fit(StandardScaler().fit_transform(X), Y, groups=GROUPS)
    pipeline = make_pipeline(StandardScaler(), StructuredSparseRegressor())
    assert pipeline.fit(X, Y, structuredsparseregressor__groups=GROUPS)[-1].alpha_ == direct.alpha_
    grid = {"structuredsparseregressor__fit_intercept": [True]}
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, grid, cv=GroupKFold(2)).fit(X, Y, groups=GROUPS)
    assert search.best_estimator_[-1].alpha_ == direct.alpha_
    assert direct.alpha_ != pipeline.fit(X, Y)[-1].alpha_


def test_a_time_series_split_gives_the_errors_of_forecasts():
    rows, walk = np.c_[np.arange(120.0), np.zeros((120, 5))], np.cumsum(rng.normal(size=120))
    plain, forward = (
        StructuredSparseRegressor(cv=x).fit(rows, walk) for x in (None, TimeSeriesSplit(4))
    )
    assert forward.predict(rows, True)[1].mean() > 1.1 * plain.predict(rows, True)[1].mean()


def test_bad_groups_and_cv_name_their_cause():
    for options, groups, message in [
        ({}, GROUPS[1:], "a label for each row"),
        ({}, np.zeros(120), "one label only"),
        ({}, np.where(GROUPS, GROUPS, np.nan), "groups has 4 missing"),
        ({"cv": 1}, None, "at least 2 folds"),
        ({"cv": KFold(2)}, np.arange(120) % 3, "such as GroupKFold"),
        ({"cv": GroupKFold(2)}, None, "groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            MKLRegressor(**options).fit(X, Y, groups=groups)


def test_among_many_rows_nearly_all_find_the_others_of_their_cluster():
    rng = np.random.default_rng(0)
    points = np.repeat(rng.normal(size=(4000, 20)), 4, axis=0) + 0.1 * rng.normal(size=(16_000, 20))
    distances, near = clustering.neighbours(points, 4)
    assert np.mean(near[:, :3] // 4 == np.arange(16_000)[:, None] // 4) > 0.99
    assert np.all(np.diff(distances) > 0)
    np.testing.assert_allclose(distances, np.linalg.norm(points[near] - points[:, None], axis=2))
