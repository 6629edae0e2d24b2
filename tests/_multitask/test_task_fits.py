"""The linear task fits against CVXPY and closed forms, on tasks of unequal size."""

import chex
import jax
import jax.extend
import numpy as np
import pandas as pd
import pytest
import task_reference as reference
from hypothesis import given
from hypothesis import strategies as st
from mkl_reference import LOSSES, assert_certifies
from sklearn.linear_model import MultiTaskLasso
from task_reference import MODELS, D, M, T

import ltk_jax as ltk
from ltk_jax._multitask import descent, smooth_loss
from ltk_jax._multitask.layout import TaskLayout
from ltk_jax._multitask.rows import TaskRows

slow = pytest.mark.slow
OPTIONS = {"sample_weight": reference.weights(), "fit_intercept": True}
QUICK = [
    *((name, "square") for name in ("talk", "pair", "full", "bounds", "diagonal", "clusters")),
    ("stack", "hinge"),
]
THOROUGH = [
    *(("full", loss) for loss in LOSSES if loss != "square"),
    ("schatten", "huber"),
    ("pair", "logistic"),
    ("clusters", "epsilon"),
]


@pytest.mark.parametrize(
    ("name", "loss"), [*QUICK, *(pytest.param(*case, marks=slow) for case in THOROUGH)]
)
def test_every_formulation_matches_cvxpy(name, loss):
    model, options = MODELS[name], OPTIONS | {"loss": LOSSES[loss]}
    # Only the smallest gamma needs Newton's method, which is slow to compile.
    for seed, gamma in enumerate([0.5, 5.0, *[1e-3] * (name == "full" or loss != "square")]):
        X, y, task = reference.problem(LOSSES[loss], seed)
        result = model.fit(X, y, task, gamma, **options)
        truth = reference.optimum(X, y, task, gamma, model.penalty, **options)
        assert_certifies(result, truth, slack=5e-8)
        own = model.objective(result, X, y, task, gamma, LOSSES[loss], OPTIONS["sample_weight"])
        np.testing.assert_allclose(result.objective, own, rtol=1e-7)
        again = model.fit(X, y, task, gamma, **options, init=result, tol=2e-6)
        assert (again.converged, again.n_iter) == (True, 0)


@pytest.mark.parametrize("name", ["pair", "clusters", pytest.param("schatten", marks=slow)])
def test_any_c_gives_a_lower_bound(name):
    model, (X, y, task) = MODELS[name], reference.problem()
    truth = reference.optimum(X, y, task, 0.5, model.penalty, **OPTIONS)
    residuals = reference.optimal_residuals(X, y, task, 0.5, model.penalty, **OPTIONS)
    c = OPTIONS["sample_weight"] * residuals / 0.5
    np.testing.assert_allclose(model.lower_bound(X, y, task, 0.5, c, **OPTIONS), truth, rtol=1e-4)

    @given(st.integers(0, 10**6), st.floats(-6, 1))
    def check(seed, log_size):
        moved = c + 10**log_size * np.random.default_rng(seed).normal(size=M)
        assert model.lower_bound(X, y, task, 0.5, moved, **OPTIONS) <= truth * (1 + 2e-8)

    check()


def test_a_fit_that_stops_short_warns_and_its_gap_covers_its_error():
    X, y, task = reference.problem()
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        result = ltk.fit_task_features(X, y, task, 0.05, max_iter=5, **OPTIONS)
    truth = reference.optimum(X, y, task, 0.05, reference.trace_norm, **OPTIONS)
    assert (result.n_iter, result.converged) == (5, False)
    assert 1e-3 < 1 - truth / result.objective <= result.gap


@pytest.mark.parametrize(("gamma", "rank"), [(1e-3, 4), (2.0, 2), (50.0, 1)])
def test_the_rank_is_exact_and_d_is_the_root_of_the_coefficients(gamma, rank):
    X, y, task = reference.problem()
    result = ltk.fit_task_features(X, y, task, gamma, **OPTIONS)
    _, singular, right = np.linalg.svd(result.coef)
    assert np.count_nonzero(result.importances) == np.linalg.matrix_rank(result.coef) == rank
    np.testing.assert_allclose(result.importances, singular / singular.sum(), atol=1e-9)
    np.testing.assert_allclose(np.abs(np.sum(right * result.features, 1))[:rank], 1, atol=1e-9)
    rebuilt = result.features.T * result.importances @ result.features
    np.testing.assert_allclose(result.feature_kernel, rebuilt, atol=1e-12)
    # That rank is the optimum's: the data pull hardest on just so many features.
    pulls = np.linalg.svd((np.eye(T)[task].T * result.dual_coef) @ X, compute_uv=False)
    assert np.sum(pulls > 0.999 * pulls[0]) == rank


def test_a_diagonal_d_drops_whole_columns():
    X, _, task = reference.problem()
    y = (1 + task) * (X[:, 1] - X[:, 3] / 2)
    result = ltk.fit_task_features(X, y, task, 2.0, structure="diagonal", **OPTIONS)
    norms = np.linalg.norm(result.coef, axis=0)
    pulls = np.linalg.norm((np.eye(T)[task].T * result.dual_coef) @ X, axis=0)
    assert (norms > 0).tolist() == (pulls > 0.999 * pulls.max()).tolist() == [0, 1, 1, 1]
    np.testing.assert_allclose(result.feature_kernel, np.diag(norms / norms.sum()), atol=1e-12)
    assert np.argmax(result.features, axis=1).tolist() == np.argsort(-norms).tolist()


def test_the_data_choose_between_common_and_independent_except_at_the_talks_scale():
    X, y, task = reference.problem()
    pair, common = MODELS["pair"], X @ [1, -2, 0.5, 0]
    assert pair.fit(X, common, task, 0.5, **OPTIONS).weights.tolist() == [1, 0]
    assert pair.fit(X, common * (-1) ** task, task, 0.5, **OPTIONS).weights.tolist() == [0, 1]
    assert 0 < pair.fit(X, common + y, task, 0.5, **OPTIONS).weights[0] < 1
    assert MODELS["talk"].fit(X, common, task, 0.5, **OPTIONS).weights.tolist() == [0, 1]


def test_order_units_and_repeats_do_not_matter_and_compile_nothing(caplog):
    X, y, task = reference.problem()
    weight, order = OPTIONS["sample_weight"], np.random.default_rng(0).permutation(M)
    first = ltk.fit_task_features(X, y, task, 1e-3, **OPTIONS, tol=1e-11)
    with jax.log_compiles():
        shuffled = ltk.fit_task_features(
            *(1e3 * X[order], 1e-6 * y[order], T - 1 - task[order], 7e3),
            sample_weight=7 * weight[order],
            fit_intercept=True,
            tol=1e-11,
        )
    assert not caplog.records
    np.testing.assert_allclose(1e9 * shuffled.coef[::-1], first.coef, atol=1e-5)
    np.testing.assert_allclose(1e6 * shuffled.intercept[::-1], first.intercept, atol=1e-5)
    np.testing.assert_allclose(shuffled.feature_kernel, first.feature_kernel, atol=1e-5)


def test_lists_and_data_frames_give_the_same_fit():
    X, y, task = reference.problem()
    expected = ltk.fit_task_features(X, y, task, 2.0, fit_intercept=True)
    for given_ in (
        (X.tolist(), y.tolist(), (1.0 * task).tolist()),
        (pd.DataFrame(X), pd.Series(y), pd.Series(task, dtype="category")),
    ):
        result = ltk.fit_task_features(*given_, 2, fit_intercept=True)
        chex.assert_trees_all_close(result, expected, atol=1e-12)  # A GPU sums in any order.
    by_hand = X @ expected.coef[3] + expected.intercept[3]
    np.testing.assert_allclose(expected.predict(pd.DataFrame(X), 3), by_hand, atol=1e-12)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(0, 1), (1, 0)])
def test_nothing_to_learn_gives_zeros(x_scale, y_scale):
    X, y, task = reference.problem()
    result = ltk.fit_task_features(x_scale * X, y_scale * y, task, 1.0, fit_intercept=True)
    assert result.converged
    assert not result.coef.any()
    means = np.bincount(task, y_scale * y) / np.bincount(task).clip(1)
    means[2] = y_scale * y.mean()  # That task has no rows.
    np.testing.assert_allclose(result.intercept, means, atol=1e-12)


@slow
@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
def test_a_task_with_one_class_gets_a_finite_intercept(loss):
    X, y, task = reference.problem(LOSSES[loss])
    y, options = np.where(task == 3, -1, y), OPTIONS | {"loss": LOSSES[loss]}
    result = ltk.fit_task_features(X, y, task, 0.5, **options)
    truth = reference.optimum(X, y, task, 0.5, reference.trace_norm, **options)
    assert_certifies(result, truth)
    assert -100 < result.intercept[3] <= -1 + 1e-6


@slow
def test_one_task_is_ridge_regression():
    X, y, task = reference.problem(sizes=[12])
    ridge = np.linalg.solve(X.T @ X + 3 * np.eye(D), X.T @ y)
    for fit in (ltk.fit_task_features, ltk.fit_task_mixture):
        np.testing.assert_allclose(fit(X, y, task, 3.0, tol=1e-12).coef, [ridge], atol=1e-5)


@slow
@pytest.mark.parametrize(
    ("name", "sizes", "d", "loss"),
    [
        pytest.param("full", (3, 2, 4), 12, "square", id="more columns than rows"),
        pytest.param("pair", (150, 3, 2, 0, 1, 5), 70, "hinge", id="two tiers"),
        pytest.param("stack", (3, 1, 0, 4, 2, 2), 5, "hinge", id="a stack factored by rows"),
        pytest.param("full", (10,) * 20, 16, "square", id="equal tasks, tracked axes"),
    ],
)
def test_other_shapes_match_cvxpy(name, sizes, d, loss):
    X, y, task = reference.problem(LOSSES[loss], sizes=sizes, d=d)
    for gamma in (0.01, 1.0):
        result = MODELS[name].fit(X, y, task, gamma, loss=LOSSES[loss])
        truth = reference.optimum(X, y, task, gamma, MODELS[name].penalty, loss=LOSSES[loss])
        assert_certifies(result, truth, slack=5e-8)


@pytest.mark.parametrize(
    ("name", "loss", "d"),
    [
        ("clusters", "square", 12),
        pytest.param("pair", "square", 3, marks=slow),
        pytest.param("stack", "hinge", 12, marks=slow),
        pytest.param("diagonal", "huber", 12, marks=slow),
    ],
)
def test_a_column_of_y_for_each_task_is_the_fit_on_repeated_rows(name, loss, d):
    rng, model = np.random.default_rng(0), MODELS[name]
    X, weight = rng.normal(size=(8, d)) + 5, np.arange(8.0)
    Y = X[:, :2] @ rng.normal(size=(2, T)) + rng.normal(size=(8, T))
    Y = np.sign(Y - Y.mean(axis=0)) if loss == "hinge" else Y
    options = {"loss": LOSSES[loss], "fit_intercept": True}
    result = model.fit(X, Y, None, 1e-3, sample_weight=weight, **options)
    rows, weight = ltk.tasks.from_outputs(X, Y), np.tile(weight, T)
    truth = reference.optimum(*rows, 1e-3, model.penalty, sample_weight=weight, **options)
    assert_certifies(result, truth, slack=5e-8)
    np.testing.assert_allclose(
        model.objective(result, *rows, 1e-3, LOSSES[loss], weight), truth, 1e-5
    )
    assert result.dual_coef.shape == Y.shape


def largest_array(function, *arguments):
    """The most entries of any array in the traced program."""

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (variable.aval.size for variable in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(function)(*arguments).jaxpr))


@pytest.mark.parametrize(
    ("name", "d"), [("talk", 3), ("clusters", 3), ("full", 3), ("diagonal", 400)]
)
def test_memory_is_linear_in_the_rows_however_large_one_task_is(name, d):
    task = np.concatenate([np.zeros(3000, int), np.arange(6000) // 2])
    X, y = jax.ShapeDtypeStruct((len(task), d), float), np.ones(len(task))
    assert largest_array(lambda X: MODELS[name].fit(X, y, task, 1.0), X) <= 2 * len(task) * d


@pytest.mark.parametrize("name", ["pair", "full"])
def test_rows_that_the_tasks_share_are_never_repeated(name):
    X, Y = jax.ShapeDtypeStruct((400, 50), float), np.ones((400, 30))
    assert (
        largest_array(lambda X: MODELS[name].fit(X, Y, None, 1.0, fit_intercept=True), X) <= X.size
    )


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_tall_tasks_take_the_same_steps_by_gram_matrices_as_by_rows(fit_intercept, monkeypatch):
    rng = np.random.default_rng(0)
    X, task = rng.normal(size=(300, 4)) + fit_intercept, rng.integers(6, size=300)
    y = (task - 2) * X[:, 0] + task + rng.normal(size=300)
    options = {"sample_weight": rng.integers(3, size=300), "fit_intercept": fit_intercept}
    chosen = []

    def fit(choose):
        monkeypatch.setattr(
            descent, "smooth_loss", lambda x: chosen.append(choose(x)) or chosen[-1]
        )
        jax.clear_caches()
        return ltk.fit_task_features(X, y, task, 1.0, **options)

    by_rows, by_grams = fit(smooth_loss.RowLoss), fit(smooth_loss.smooth_loss)
    assert isinstance(chosen[-1], smooth_loss.GramLoss)
    assert by_grams.converged
    assert by_grams.n_iter == by_rows.n_iter
    np.testing.assert_allclose(by_grams.coef, by_rows.coef, atol=1e-9)
    np.testing.assert_allclose(by_grams.intercept, by_rows.intercept, atol=1e-9)


@slow
@pytest.mark.parametrize("shape", [(200, 12), (30, 150)], ids=["tall", "wide"])
def test_shared_columns_on_shared_rows_are_scikit_learns(shape):
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=shape) + 1, 1 + np.arange(shape[0]) % 3
    Y = X[:, :5] @ rng.normal(size=(5, 4)) + rng.normal(size=(len(X), 4))
    peer = MultiTaskLasso(0.3, tol=1e-14, max_iter=10**5).fit(X, Y, sample_weight=weight)
    gamma = 0.3 * weight.sum() / np.linalg.norm(peer.coef_, axis=0).sum()
    options = {"sample_weight": weight, "fit_intercept": True, "tol": 1e-12}
    result = ltk.fit_task_features(X, Y, None, gamma, structure="diagonal", **options)
    assert np.array_equal(result.coef != 0, peer.coef_ != 0)
    np.testing.assert_allclose(result.coef, peer.coef_, atol=1e-5)
    np.testing.assert_allclose(result.intercept, peer.intercept_, atol=1e-5)


def test_sums_give_large_rows_the_same_products(monkeypatch):
    X, task = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 4
    layout, coef = TaskLayout.of(task, 4, 4), X[:4]
    rows = TaskRows(layout.tile(X), layout)
    values = layout.tile(X[:, 0]) * (layout.source < 30)
    monkeypatch.setattr(TaskRows, "_is_large", True)
    np.testing.assert_allclose(layout.untile(rows.predict(coef)), np.sum(X * coef[task], axis=1))
    np.testing.assert_allclose(rows.collect(values), np.eye(4)[task].T @ (X * X[:, :1]))
