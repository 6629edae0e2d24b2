"""The estimators against the functions and scikit-learn, and inside its tools."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import exceptions
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ltk_jax as ltk
from ltk_jax._base import padding
from ltk_jax.constraints import Groups, Wedge
from ltk_jax.estimators import (
    ContinuousKernelClassifier,
    ContinuousKernelRegressor,
    MKLClassifier,
    MKLRegressor,
    MultiTaskClassifier,
    MultiTaskRegressor,
    StructuredSparseClassifier,
    StructuredSparseRegressor,
)
from ltk_jax.kernels import Gaussian, Laplacian, Linear, Polynomial

rng = np.random.default_rng(0)
X, X_NEW = rng.normal(size=(48, 4)), rng.normal(size=(9, 4))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=48)
LABELS = np.where(Y > 0, "yes", "no")
THREE = np.array(["low", "mid", "top"])[np.digitize(Y, [-0.6, 0.6])]
TASKS = np.array(["oslo", "lima", "pune"])[rng.integers(3, size=48)]
RATES = [0.05, 0.1, 0.3, 1, 3, 10]
REGRESSORS = [
    MKLRegressor,
    ContinuousKernelRegressor,
    StructuredSparseRegressor,
    MultiTaskRegressor,
]
CLASSIFIERS = [
    MKLClassifier,
    ContinuousKernelClassifier,
    StructuredSparseClassifier,
    MultiTaskClassifier,
]


def close(actual, desired, tolerance=1e-3):
    np.testing.assert_allclose(actual, desired, atol=tolerance, rtol=0)


def stack(rows, training=X):
    return np.stack([rbf_kernel(rows, training, gamma=rate) for rate in RATES], axis=-1)


def with_tasks(rows, tasks):
    return pd.DataFrame(rows, columns=list("abcd")).assign(city=tasks)[["a", "city", *"bcd"]]


def test_one_unscaled_kernel_is_kernel_ridge():
    model = MKLRegressor(0.3, kernels=Gaussian(0.2), scale=False, fit_intercept=False).fit(X, Y)
    peer = KernelRidge(alpha=0.3, kernel="rbf", gamma=0.2).fit(X, Y)
    close(model.predict(X_NEW), peer.predict(X_NEW), 1e-8)
    close(model.learned_kernel(X_NEW, X), rbf_kernel(X_NEW, X, gamma=0.2), 1e-12)


def test_the_hinge_is_an_svm_and_keeps_only_its_support_vectors():
    weights = {"yes": 3, "no": 0.5}
    model = MKLClassifier(
        0.05, kernels=Gaussian(0.2), scale=False, loss="hinge", class_weight=weights
    ).fit(X, LABELS)
    peer = SVC(C=10, gamma=0.2, class_weight=weights, tol=1e-9).fit(X, LABELS)
    close(model.decision_function(X_NEW), peer.decision_function(X_NEW))
    assert model.support_.tolist() == sorted(peer.support_)
    assert len(model.support_vectors_) == len(model.dual_coef_) < len(X)
    assert not hasattr(model, "predict_proba")


def test_views_and_kernels_are_brought_to_unit_variance():
    table = pd.DataFrame(X * [1, 100, 1e-3, 1] + 7, columns=list("abcd"))
    views, kinds = {"one": ["a"], "rest": ["b", 2, "d"]}, [Linear(), Laplacian(1), Polynomial(2)]
    model = MKLRegressor(1.0, kernels=kinds, views=views).fit(table, Y)

    grams = []
    for block in (table.to_numpy()[:, :1], table.to_numpy()[:, 1:]):
        block = (block - block.mean(axis=0)) / block.var(axis=0).sum() ** 0.5
        products, distances = block @ block.T, np.abs(block[:, None] - block).sum(axis=2)
        for gram in (products, np.exp(-distances), (products + 1) ** 2):
            grams.append(gram / (gram.diagonal().mean() - gram.mean()))
    peer = MKLRegressor(1.0, kernels="precomputed").fit(np.stack(grams, axis=-1), Y)
    close(model.weights_, peer.weights_)
    close(model.predict(table), peer.predict(np.stack(grams, axis=-1)))
    close(model.learned_kernel(table), np.stack(grams, axis=-1) @ model.weights_, 1e-9)

    assert model.weight_names_[3:5] == ["rest: linear", "rest: laplacian(omega=1)"]
    assert list(model.named_weights_.values()) == sorted(model.weights_[model.weights_ > 0])[::-1]
    parts = model.predict_per_view(table)
    close(parts["one"] + parts["rest"] + model.intercept_, model.predict(table), 1e-12)
    assert model.status_ is ltk.Status.CONVERGED
    assert model.gap_ <= 1e-6


def test_precomputed_stacks_are_those_of_fit_mkl():
    model = MKLRegressor(0.5, kernels="precomputed").fit(stack(X), Y)
    result = ltk.fit_mkl(np.moveaxis(stack(X), -1, 0), Y, 0.5, fit_intercept=True)
    close(model.weights_, result.weights)
    close(model.predict(stack(X_NEW)), result.predict(np.moveaxis(stack(X_NEW), -1, 0)))
    close(model.learned_kernel(stack(X_NEW)), stack(X_NEW) @ model.weights_, 1e-12)


def test_a_constant_view_gets_no_weight_and_prediction_reads_no_unused_view():
    table = np.column_stack([X[:, 0], np.full(48, 0.1), X[:, 3]])
    model = MKLRegressor(0.1, views="columns", kernels=Gaussian([1, 3])).fit(table, np.sin(X[:, 0]))
    assert model.view_weights_ == {"x0": pytest.approx(1), "x1": 0, "x2": 0}
    before = model.predict(table)
    model.support_vectors_[:, 1:] = np.nan
    assert np.array_equal(model.predict(table), before)
    assert not model.predict_per_view(table)["x2"].any()


def test_structured_mkl_spreads_group_weights_and_can_drop_everything():
    groups = Groups([0, 0, 1, 1])
    model = MKLRegressor(constraint=groups, squared=False).fit(X, Y)
    assert np.array_equal(model.weights_, np.repeat(model.result_.weights, 2))
    assert model.score(X, Y) > 0.8
    model.set_params(alpha=1e4).fit(X, Y)
    assert model.named_weights_ == {}
    close(model.predict(X_NEW), Y.mean())


def test_the_continuous_estimator_predicts_as_its_result_does():
    model = ContinuousKernelRegressor(0.1).fit(X, Y)
    close(model.predict(X_NEW), model.result_.predict(X_NEW), 1e-9)
    mixture = sum(
        weight * rbf_kernel(X_NEW, X, gamma=omega)
        for weight, (omega,) in zip(model.weights_, model.params_, strict=True)
    )
    close(model.learned_kernel(X_NEW, X), mixture, 1e-9)
    assert model.certified_
    assert next(iter(model.named_weights_)) == f"omega={model.params_[0, 0]:.3g}"


def test_the_sparse_regressor_is_the_lasso():
    model = StructuredSparseRegressor(20).fit(X, Y)
    peer = Lasso(20 / (2 * len(X)), tol=1e-12).fit(X, Y)
    close(model.coef_, peer.coef_)
    close(model.predict(X_NEW), peer.predict(X_NEW))
    assert (
        list(model.named_weights_)
        == [f"x{j}" for j in np.argsort(-abs(peer.coef_))][: np.count_nonzero(peer.coef_)]
    )


@pytest.mark.parametrize("constraint", [None, Wedge()])
def test_the_default_sparse_alpha_follows_the_units(constraint):
    model = StructuredSparseRegressor(constraint=constraint)
    close(clone(model).fit(1e3 * X, 1e6 * Y).coef_ / 1e3, model.fit(X, Y).coef_)
    assert model.alpha is None


@pytest.mark.parametrize(
    ("structure", "fit", "options", "names"),
    [
        ("full", ltk.fit_task_features, {}, list("abcd")),
        (
            "common",
            ltk.fit_task_mixture,
            {"task_kernels": ltk.tasks.CommonAndIndependent()},
            ["common", "independent"],
        ),
    ],
)
def test_the_multi_task_regressor_is_the_task_fit(structure, fit, options, names):
    model = MultiTaskRegressor(1.0, task_column="city", structure=structure)
    model.fit(with_tasks(X, TASKS), Y)
    task = np.unique(TASKS, return_inverse=True)[1]
    result = fit(X, Y, task, 1.0, fit_intercept=True, **options)
    assert model.tasks_.tolist() == ["lima", "oslo", "pune"]
    assert model.weight_names_ == names
    close(model.predict(with_tasks(X_NEW, "pune")), result.predict(X_NEW, 2), 3e-3)


def test_outputs_are_tasks_when_there_is_no_task_column():
    outputs = np.column_stack([Y, -2 * Y, X[:, 2]])[:16]
    wide = MultiTaskRegressor(1.0).fit(X[:16], outputs)
    long = MultiTaskRegressor(1.0, task_column="city")
    long.fit(with_tasks(np.tile(X[:16], (3, 1)), np.repeat([0, 1, 2], 16)), outputs.T.ravel())
    close(wide.coef_, long.coef_, 3e-3)
    close(wide.predict(X_NEW)[:, 1], long.predict(with_tasks(X_NEW, 1)), 3e-3)


def test_each_class_of_a_multi_task_classifier_is_a_binary_fit():
    table, model = with_tasks(X, TASKS), MultiTaskClassifier(1.0, task_column=1)
    scores = clone(model).fit(table, THREE).decision_function(table)
    close(scores[:, 2], model.fit(table, THREE == "top").decision_function(table), 1e-9)


@pytest.mark.parametrize(
    "model", [MKLClassifier(1.0, loss="logistic"), StructuredSparseClassifier(1.0)]
)
def test_the_logistic_loss_gives_probabilities(model):
    scores = model.fit(X, LABELS).decision_function(X_NEW)
    close(model.predict_proba(X_NEW)[:, 1], 1 / (1 + np.exp(-scores)), 1e-12)
    # An unpenalised intercept makes the mean probability the share of the class.
    close(model.predict_proba(X)[:, 1].mean(), np.mean(LABELS == "yes"))


def test_balanced_class_weights_are_sample_weights():
    shares = pd.Series(THREE).value_counts()
    model = MKLClassifier(class_weight="balanced").fit(X, THREE)
    peer = MKLClassifier().fit(X, THREE, sample_weight=16 / shares[THREE])
    close(model.decision_function(X_NEW), peer.decision_function(X_NEW), 1e-9)
    assert model.score(X, THREE) > 0.8


@pytest.mark.parametrize("cls", REGRESSORS)
def test_a_weight_counts_as_repeats_and_padding_changes_nothing(cls, monkeypatch):
    counts = np.arange(48) % 3
    weighted = cls().fit(X, Y, sample_weight=counts).predict(X_NEW)
    close(cls().fit(X.repeat(counts, axis=0), Y.repeat(counts)).predict(X_NEW), weighted)
    if cls is not ContinuousKernelRegressor:  # It is slow to compile, and pads in the same way.
        monkeypatch.setattr(padding, "ROW_STEP", 1)
        monkeypatch.setattr(padding, "COLUMN_STEP", 1)
        close(cls().fit(X, Y, sample_weight=counts).predict(X_NEW), weighted)


def test_prediction_in_batches(monkeypatch):
    model, rows = MKLRegressor().fit(X, Y), rng.normal(size=(150, 4))
    whole = model.predict(rows)
    monkeypatch.setattr(padding, "_BATCH_ROWS", 64)
    close(model.predict(rows), whole, 1e-12)


@pytest.mark.parametrize("cls", REGRESSORS)
def test_float64_without_the_users_settings(cls):
    expected = cls().fit(X, Y).predict(X_NEW)
    with jax.enable_x64(False):
        model = pickle.loads(pickle.dumps(cls().fit(X, Y)))
        predictions = model.predict(X_NEW)
        assert jax.numpy.ones(1).dtype == np.float32
    assert type(predictions) is np.ndarray
    assert np.array_equal(predictions, expected)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(vars(model)))


@pytest.mark.parametrize("cls", REGRESSORS + CLASSIFIERS)
def test_pipelines_and_searches(cls):
    y = Y if cls in REGRESSORS else LABELS
    pipeline = make_pipeline(StandardScaler(), cls())
    key = f"{cls.__name__.lower()}__alpha"
    search = GridSearchCV(pipeline, {key: [1e4, 0.3]}, cv=3, error_score="raise").fit(X, y)
    assert search.best_params_ == {key: 0.3}
    assert cross_val_score(search.best_estimator_, X, y, cv=3).mean() == search.best_score_


@pytest.mark.slow
def test_a_parallel_search_slices_precomputed_stacks():
    search = GridSearchCV(
        MKLRegressor(kernels="precomputed"), {"alpha": [0.1]}, cv=2, n_jobs=2, error_score="raise"
    ).fit(stack(X), Y)
    scores = [
        MKLRegressor(0.1, kernels="precomputed")
        .fit(stack(X[a], X[a]), Y[a])
        .score(stack(X[b], X[a]), Y[b])
        for a, b in KFold(2).split(X)
    ]
    close(search.best_score_, np.mean(scores), 1e-6)


def test_a_failed_refit_leaves_the_earlier_model():
    model = MKLRegressor().fit(X, Y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="view has the position 9"):
        model.set_params(views=[9]).fit(X[:, :3], Y)
    assert np.array_equal(model.predict(X), before)


def test_scikit_learns_filter_sees_a_fit_that_stops_short():
    with pytest.warns(exceptions.ConvergenceWarning, match="MAX_ITER") as caught:
        MKLRegressor(0.01, kernels="precomputed", max_iter=1).fit(stack(X), Y)
    assert [issubclass(x.category, ltk.ConvergenceWarning) for x in caught] == [True]


def test_every_precomputed_kernel_is_checked_in_full():
    grams = stack(X)
    grams[[46, 47], [47, 46], 1] += 0.3
    with pytest.raises(ValueError, match=r"X\[:, :, 1\] is not symmetric and positive"):
        MKLRegressor(kernels="precomputed").fit(grams, Y)
