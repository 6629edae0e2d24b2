"""Covariates, named groups, counts, quantiles, sparse matrices and a model for each target."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, LogisticRegression, PoissonRegressor
from sklearn.metrics import r2_score, roc_auc_score

import ltk_jax as ltk
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLClassifier,
    MKLRegressor,
    MultiTaskRegressor,
    StructuredSparseClassifier,
    StructuredSparseRegressor,
)
from ltk_jax.kernels import Gaussian, Linear

pytestmark = pytest.mark.lengthy

matplotlib.use("Agg")
slow = pytest.mark.slow
rng = np.random.default_rng(0)
GENES = pd.DataFrame(rng.normal(size=(600, 8)), columns=[f"g{j}" for j in range(8)])
TABLE = GENES.assign(year=rng.integers(1940, 2000, 600), site=rng.choice(list("abc"), 600))
CLINICAL = (0.05 * (TABLE.year - 1970) + 1.5 * (TABLE.site == "b")).to_numpy()
SIGNAL = CLINICAL + (GENES.g0 - GENES.g1 + GENES.g2).to_numpy()
Y, LABELS = SIGNAL + 0.3 * rng.normal(size=600), SIGNAL + rng.logistic(size=600) > 0.5
APART = ["year", "site"]
PATHWAYS = {"first": ["g0", "g1", "g2"], "second": ["g2", "g3", "g4"], "third": ["g5", "g6"]}
FIT, NEW = slice(190), slice(190, None)
REGRESSORS = [
    StructuredSparseRegressor,
    pytest.param(MKLRegressor, marks=slow),
    pytest.param(ContinuousKernelRegressor, marks=slow),
]


def reloaded(model, folder):
    ltk.save(model, folder / "model.npz")
    return ltk.load(folder / "model.npz")


def test_pathways_with_clinical_covariates(tmp_path):
    model = StructuredSparseClassifier(groups=PATHWAYS, unpenalized=APART)
    model.fit(TABLE[FIT], LABELS[FIT])
    assert model.weight_names_ == [*PATHWAYS, "g7"]
    assert next(iter(model.named_weights_)) == "first"
    scores = reloaded(model, tmp_path).decision_function(TABLE[NEW])
    assert roc_auc_score(LABELS[NEW], scores) > roc_auc_score(LABELS[NEW], SIGNAL[NEW]) - 0.02
    assert ltk.plot.weights(model).get_yticklabels()[0].get_text() == "first"
    assert [x.get_text() for x in ltk.plot.coefficients(model).get_xticklabels()] == list(GENES)


@slow
def test_with_every_group_dropped_it_is_logistic_regression_on_the_covariates():
    model = StructuredSparseClassifier(1e4, groups=PATHWAYS, unpenalized=APART, tol=1e-10)
    coded = pd.get_dummies(TABLE[APART], drop_first=True) - [1970, 0, 0] * np.ones(3)
    peer = LogisticRegression(C=np.inf, tol=1e-12, max_iter=1000).fit(coded.astype(float), LABELS)
    assert_allclose(
        model.fit(TABLE, LABELS).predict_proba(TABLE), peer.predict_proba(coded), atol=1e-4
    )
    assert not model.named_weights_


@slow
@pytest.mark.parametrize("groups", [PATHWAYS, {"low": [0, 1, 2], "high": ["g6", "g5"]}])
def test_groups_carry_the_root_of_their_size(groups):
    model = StructuredSparseRegressor(90.0, groups=groups, ridge=3.0).fit(GENES, Y)
    members = [[j if isinstance(j, int) else int(j[1]) for j in x] for x in groups.values()]
    members += [[j] for j in range(8) if not any(j in x for x in members)]
    options = {"penalty_factors": np.sqrt([len(x) for x in members]), "ridge": 3.0}
    constraint = ltk.constraints.OverlappingGroups(members)
    result = ltk.fit_sparse(GENES, Y, 90.0, constraint, fit_intercept=True, **options)
    assert_allclose(model.coef_, result.coef, atol=1e-4)
    assert_allclose(model.weights_, result.weights, atol=1e-3)


@pytest.mark.parametrize("make", REGRESSORS)
def test_covariates_are_not_shrunk(make, tmp_path):
    model = reloaded(make(unpenalized=APART).fit(TABLE[FIT], Y[FIT]), tmp_path)
    assert model.covariate_names_ == ["year", "site=a", "site=b", "site=c"]
    assert model.covariate_coef_[0] == pytest.approx(0.05, abs=0.005)
    assert model.score(TABLE[NEW], Y[NEW]) > 0.92
    lower, upper = model.predict_interval(TABLE[NEW])
    assert 0.82 < np.mean((lower < Y[NEW]) & (Y[NEW] < upper)) < 0.97
    assert model.feature_importances_[8] > 0.05
    moved = make(model.alpha_, scale=True, unpenalized=APART).fit(
        TABLE[FIT], (Y + 1000 * CLINICAL)[FIT]
    )
    assert_allclose(moved.predict(TABLE) - 1000 * CLINICAL, model.predict(TABLE), atol=0.02)
    with pytest.raises(ValueError, match="year"):
        model.predict(TABLE.drop(columns="year"))


@slow
@pytest.mark.parametrize(
    "options", [{}, {"n_components": 50}, {"kernels": [Gaussian(1.0)], "loss": "hinge"}]
)
def test_views_leave_the_covariates_out(options):
    model = MKLClassifier(views="columns", unpenalized=APART, **options).fit(
        TABLE[FIT], LABELS[FIT]
    )
    parts = model.predict_per_view(TABLE[NEW])
    assert list(parts) == [*GENES, "unpenalized"]
    assert_allclose(sum(parts.values()) + model.intercept_, model.decision_function(TABLE[NEW]))
    assert model.score(TABLE[NEW], LABELS[NEW]) > np.mean((SIGNAL > 0.5) == LABELS) - 0.07


@slow
def test_a_covariate_that_gives_the_class_away_is_reported():
    with pytest.warns(ltk.ConvergenceWarning, match="separate the classes"):
        model = StructuredSparseClassifier(unpenalized="g0").fit(GENES, GENES.g0 > 0)
    assert model.status_ == ltk.Status.SEPARATED


@pytest.mark.parametrize("make", [*REGRESSORS, pytest.param(MultiTaskRegressor, marks=slow)])
def test_counts_give_their_mean(make):
    mean = 5 * np.exp(0.6 * GENES.g0 - 0.3 * GENES.g1).to_numpy()
    X, counts = GENES.iloc[:, :3], np.random.default_rng(1).poisson(mean)
    model = make(loss="poisson").fit(X[FIT], counts[FIT])
    assert r2_score(mean[NEW], model.predict(X[NEW])) > 0.8
    lower, upper = model.predict_interval(X[NEW])
    assert lower.min() >= 0
    assert 0.82 < np.mean((lower <= counts[NEW]) & (counts[NEW] <= upper)) < 0.97
    if make is StructuredSparseRegressor:
        peer = PoissonRegressor(alpha=0, tol=1e-10).fit(X[FIT], counts[FIT])
        assert_allclose(
            make(1e-6, loss="poisson").fit(X[FIT], counts[FIT]).coef_, peer.coef_, atol=1e-4
        )


@slow
@pytest.mark.parametrize("make", [StructuredSparseRegressor, MKLRegressor, MultiTaskRegressor])
def test_a_quantile_has_its_share_of_new_rows_below_it(make):
    model = make(loss=ltk.losses.Quantile(0.9)).fit(GENES[FIT], Y[FIT])
    assert 0.8 < np.mean(Y[NEW] < model.predict(GENES[NEW])) < 0.96


def sparse_table():
    X = np.where(abs(GENES) > 1, GENES, 0)
    X[:, 7], X[:, 6], X[3, 0] = TABLE.year, 0.1, np.nan
    return X, Y + np.nan_to_num(X[:, 0])


@pytest.mark.parametrize(
    "model",
    [
        StructuredSparseRegressor(),
        pytest.param(
            StructuredSparseRegressor(groups={"a": [0, 1], "b": [1, 2]}, unpenalized=[7]),
            marks=slow,
        ),
        pytest.param(MKLRegressor(), marks=slow),
    ],
)
def test_a_sparse_matrix_gives_what_the_dense_one_gives(model):
    X, y = sparse_table()
    expected = model.fit(X[FIT], y[FIT]).predict_interval(X), model.feature_importances_
    given = scipy.sparse.coo_matrix(X[FIT])
    model.fit(given, y[FIT])
    assert np.isnan(given.data).any()
    assert_allclose(model.predict_interval(scipy.sparse.csr_array(X)), expected[0], atol=5e-3)
    assert_allclose(model.feature_importances_, expected[1], atol=1e-3)
    assert len(ltk.plot.effect(model, given, 0).figure.axes[0].lines) == 1


@slow
def test_a_sparse_matrix_is_never_made_dense():
    X = scipy.sparse.random_array((3000, 100_000), density=2e-4, rng=0, format="csr")
    y = X[:, :3000].sum(axis=1)
    model = StructuredSparseRegressor(0.6, ridge=0.3, memory_budget="100MB").fit(X, y)
    peer = ElasticNet(2e-4, l1_ratio=0.5, tol=1e-10).fit(X, y)
    assert_allclose(model.predict(X), peer.predict(X), atol=1e-3)
    found = ltk.tuning.cross_validate(model, [0.6, 6], X, y, cv=2)
    assert found.errors.shape == (2, 2)
    with pytest.raises(MemoryError, match="makes them dense"):
        MKLRegressor(memory_budget="1GB").fit(X, y)


VIEWS = {"linear": [0, 1, 2], "curved": [3, 4], "idle": [5, 6, 7]}
PARTS = [GENES.iloc[:, :3].to_numpy(), np.sin(2 * GENES.iloc[:, 3:5].to_numpy())]
TARGETS = np.hstack([x @ (1 + rng.random((x.shape[1], 20))) for x in PARTS])
TARGETS += rng.normal(size=TARGETS.shape) * np.tile([0.1, 0.5], 20)


def test_each_target_finds_its_view_and_its_noise(tmp_path):
    model = MKLRegressor(views=VIEWS, per_target=True).fit(GENES[FIT], TARGETS[FIT])
    model = reloaded(model, tmp_path)
    assert (model.weights_.shape, model.alpha_.shape) == ((40, 3), (40,))
    assert model.weight_names_[0] == "linear: linear"
    assert model.view_shares_["linear"][:20].min() > 0.95
    assert model.view_shares_["curved"][20:].min() > 0.9
    assert np.all(model.alpha_[::2] < model.alpha_[1::2])
    assert model.certified_
    assert model.score(GENES[NEW], TARGETS[NEW]) > 0.88
    lower, upper = model.predict_interval(GENES[NEW])
    assert 0.87 < np.mean((lower < TARGETS[NEW]) & (TARGETS[NEW] < upper)) < 0.93
    assert_allclose(
        sum(model.predict_per_view(GENES).values()) + model.intercept_,
        model.predict(GENES),
        atol=1e-9,
    )
    assert ltk.plot.weights(model).get_title().endswith("of 3 kept")


@slow
def test_batches_of_targets_and_precomputed_kernels_change_nothing():
    X, y = GENES.to_numpy(), TARGETS[FIT]
    stack = np.stack([X[:, view] @ X[FIT, view].T for view in VIEWS.values()], axis=-1)
    whole = MKLRegressor(kernels="precomputed", per_target=True).fit(stack[FIT], y)
    model = MKLRegressor(
        kernels=[Linear()], views=VIEWS, per_target=True, scale=False, memory_budget="10.3MB"
    )
    assert model._batch_size(3, 190, 40) < 40
    assert_allclose(model.fit(X[FIT], y).weights_, whole.weights_, atol=1e-9)
    assert_allclose(model.predict(X), whole.predict(stack), atol=1e-6)
    # A stack lacks the new rows' own diagonal, which is estimated.
    assert_allclose(model.predict_interval(X), whole.predict_interval(stack), atol=1e-4)
    alone = model.fit(X[FIT], y[:, 5]).predict(X)
    assert_allclose(alone, whole.predict(stack)[:, 5], atol=1e-6)
    assert_allclose(model.set_params(alpha=2.0).fit(X[FIT], y).alpha_, 2.0)


@slow
def test_each_target_takes_covariates():
    y = TARGETS + np.outer(CLINICAL, np.arange(40))
    model = MKLRegressor(views=VIEWS, per_target=True, unpenalized=APART).fit(TABLE[FIT], y[FIT])
    assert_allclose(model.covariate_coef_[:, 0], 0.05 * np.arange(40), atol=0.01)
    assert np.std(model.predict(TABLE[NEW]) - y[NEW]) < 0.5


def test_wrong_input_names_its_cause():
    for model, message in [
        (StructuredSparseRegressor(loss="poisson"), "negative entries"),
        (StructuredSparseRegressor(loss=ltk.losses.Quantile(1.0)), "between 0 and 1"),
        (StructuredSparseRegressor(groups={"none": []}), "The group 'none' is empty"),
        (StructuredSparseRegressor(groups={"a": ["g9"]}), "The group 'a' names the column 'g9'"),
        (StructuredSparseRegressor(groups=[0, 0, 1]), "groups must be a dict"),
        (
            StructuredSparseRegressor(groups=PATHWAYS, unpenalized=["g3"]),
            "'g3' is both in the group 'second'",
        ),
        (
            StructuredSparseRegressor(groups=PATHWAYS, constraint=ltk.constraints.Wedge()),
            "drop one",
        ),
        (StructuredSparseRegressor(unpenalized=list(TABLE)), "every column"),
        (StructuredSparseRegressor(ridge=-1), "ridge must be"),
        (MKLRegressor(unpenalized=["age"]), "unpenalized names the column 'age'"),
        (MKLRegressor(views=VIEWS, unpenalized=[3]), "'g3' is both in the view 'curved'"),
        (MKLRegressor(per_target=True, p=2), "leave p at its default"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(TABLE, Y)
