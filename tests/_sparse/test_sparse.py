"""fit_sparse and its companions: against CVXPY and scikit-learn, on plain, hard and bad input."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from constraint_cases import Case
from hypothesis import given
from hypothesis import strategies as st
from mkl_reference import LOSSES, assert_certifies, weights
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, MultiTaskLasso
from sparse_reference import CASES, D, M, objective_of, optimum, problem

import ltk_jax as ltk
from benchmarks import sparse
from ltk_jax import constraints as sets

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
slow = pytest.mark.slow
X, Y = problem()
# One set and one choice of options for each of the three methods.
METHODS = {
    "descent": (CASES["wedge"], {}),
    "ridge": (CASES["dag"], {}),
    "kernels": (CASES["dag"], {"squared": True}),
}
each_method = pytest.mark.parametrize(("case", "options"), METHODS.values(), ids=METHODS)


def check(X, y, gamma, case, **options):
    """The fit is CVXPY's, its objective is that of its arrays, and its gap covers its error."""
    result = ltk.fit_sparse(X, y, gamma, case.constraint, **options)
    truth, beta = optimum(X, y, gamma, case, **options)
    assert_certifies(result, truth, slack=1e-7)
    assert_allclose(objective_of(result, X, y, gamma, case, **options), result.objective, 1e-6)
    assert case.violation(result.weights) <= 1e-8 * max(1, result.weights.max())
    return result, beta


def check_at_three_gammas(case, m=M, outputs=(), **options):
    for seed, (correlation, gamma) in enumerate([(0.3, 0.05), (0.3, 3.0), (0.999, 0.3)]):
        data = problem(options.get("loss"), seed, m, outputs=outputs, correlation=correlation)
        check(*data, gamma, case, **options)


def some_quick(names, quick):
    return [pytest.param(name, marks=() if name in quick else slow) for name in names]


@pytest.mark.parametrize("name", some_quick(CASES, ["orthant", "wedge", "dag", "group_lasso"]))
def test_every_set_agrees_with_cvxpy(name):
    check_at_three_gammas(CASES[name])


@pytest.mark.parametrize(
    "name", some_quick(["dag", "orthant", "tree", "group_wedge", "wedge3"], ["dag"])
)
def test_the_squared_penalty_agrees_with_cvxpy(name):
    check_at_three_gammas(CASES[name], squared=True)
    for gamma in (1.0, 1e9):
        result = ltk.fit_sparse(X, Y, gamma, CASES[name].constraint, squared=True)
        assert_allclose(result.weights.sum(), 1)


@pytest.mark.parametrize(
    ("loss", "name", "outputs"),
    [
        ("logistic", "box", (2,)),
        pytest.param("square", "polyhedron", (), marks=slow),
        pytest.param("square", "composite_wedge", (2,), marks=slow),
        pytest.param("huber", "group_lasso", (), marks=slow),
        pytest.param("squared_hinge", "wedge", (), marks=slow),
        pytest.param("logistic", "line", (), marks=slow),
        pytest.param("hinge", "group_wedge", (2,), marks=slow),
        pytest.param("epsilon", "orthant", (), marks=slow),
    ],
)
def test_every_loss_with_an_intercept_and_sample_weights(loss, name, outputs):
    options = {"loss": LOSSES[loss], "fit_intercept": True, "sample_weight": weights()}
    check_at_three_gammas(CASES[name], 20, outputs, **options)


@each_method
def test_a_tighter_tolerance_gives_cvxpys_coefficients_and_zeros(case, options):
    result = ltk.fit_sparse(X, Y, 20.0, case.constraint, tol=1e-11, **options)
    beta = optimum(X, Y, 20.0, case, **options)[1]
    assert_allclose(result.coef, beta, atol=2e-5)
    assert_array_equal(result.coef == 0, np.abs(beta) < 1e-7)
    assert_array_equal(result.weights == 0, result.coef == 0)
    assert 0 < np.count_nonzero(result.coef) < D
    assert_allclose(result.coef, result.weights * (X.T @ result.dual_coef), atol=1e-8)


@pytest.mark.parametrize("outputs", [(), pytest.param((3,), marks=slow)])
def test_the_lasso_agrees_with_scikit_learn_on_working_sets(outputs):
    X, y = problem(m=120, d=600, outputs=outputs)
    X, w = X * np.geomspace(0.3, 3, 600), weights(m=120)
    for share in (0.3, 0.02):
        gamma = share * float(ltk.max_gamma(X, y, sample_weight=w, fit_intercept=True))
        result = ltk.fit_sparse(X, y, gamma, sample_weight=w, fit_intercept=True, tol=1e-10)
        peer = (MultiTaskLasso if outputs else Lasso)(gamma / (2 * w.sum()), tol=1e-13)
        peer.set_params(max_iter=100_000).fit(X, y, sample_weight=w)
        assert_allclose(result.coef, peer.coef_.T, atol=1e-6)
        assert_array_equal(result.coef == 0, peer.coef_.T == 0)
        assert_allclose(result.predict(X), peer.predict(X), atol=1e-6)


@slow
@pytest.mark.parametrize("name", ["D", "F"])
def test_the_workloads_reach_a_gap_found_without_the_library(name):
    from benchmarks.workloads.sparse import WORKLOADS

    stated = WORKLOADS[name].build()
    assert 0 <= sparse.gap(stated, WORKLOADS[name].fit(stated, 1e-6, stated.X, stated.y)) <= 1e-6


@pytest.mark.parametrize("name", ["dag", pytest.param("wedge", marks=slow)])
def test_a_tiny_gamma_gives_basis_pursuit(name):
    result = ltk.fit_sparse(X, Y, 1e-8, CASES[name].constraint)
    assert_allclose(X @ result.coef, Y, atol=1e-6)
    assert_allclose(result.coef, optimum(X, Y, 1e-4, CASES[name])[1], atol=1e-3)


@slow
@pytest.mark.parametrize(
    ("loss", "gamma"), [(ltk.losses.Square(), 1e-10), (ltk.losses.Huber(100.0), 1e-6)]
)
def test_a_tiny_gamma_on_tall_data_gives_least_squares(loss, gamma):
    X, y = problem(m=20)
    result = ltk.fit_sparse(X, y, gamma, CASES["dag"].constraint, loss=loss)
    assert_allclose(result.coef, np.linalg.lstsq(X, y)[0], atol=1e-4)


@pytest.mark.parametrize("rank", [3, M])
def test_a_tiny_gamma_on_ill_conditioned_columns(rank):
    nearly_alike = X[:, :1] + 1e-2 * X[:, np.arange(D) % rank]
    y = nearly_alike[:, :3] @ [3.0, 2, 1]
    result = ltk.fit_sparse(nearly_alike, y, 1e-8, CASES["dag"].constraint)
    assert result.gap <= 1e-6
    assert_allclose(result.predict(nearly_alike), y, atol=1e-5)


@slow
def test_a_set_with_no_interior():
    pairs = np.eye(D)[::2] - np.eye(D)[1::2]
    equal = Case(sets.Polyhedron(np.vstack([pairs, -pairs])), lambda w: [pairs @ w == 0])
    check_at_three_gammas(equal)


def altered(columns, values):
    changed = X.copy()
    changed[:, columns] = values
    return changed


HARD = {
    "zero column": (altered(0, 0), Y),
    "duplicate columns": (altered(slice(0, 4), X[:, :1]), Y),
    "opposite columns": (altered(1, -X[:, 0]), Y),
    "duplicate rows": (X[np.arange(M) // 2], Y),
    "uneven columns": (X * np.geomspace(1e-3, 1e3, D), Y),
    "ties": (np.eye(M, D), np.ones(M)),
    "zero X": (0 * X, Y),
}


@each_method
@pytest.mark.parametrize("name", HARD)
def test_hard_input(name, case, options):
    result, _ = check(*HARD[name], 0.5, case, **options)
    assert np.all(result.coef[~HARD[name][0].any(axis=0)] == 0)


@each_method
def test_with_nothing_to_fit_the_fit_is_zero(case, options):
    for y, w in ((0 * Y, np.ones(M)), (Y, np.zeros(M))):
        result = ltk.fit_sparse(X, y, 0.5, case.constraint, sample_weight=w, **options)
        assert result.objective == 0
        assert not result.coef.any()


def test_a_group_of_zero_columns_is_left_out():
    case = CASES["group_lasso"]
    result, _ = check(X * (1 - case.groups[1]), Y, 0.5, case)
    assert result.weights[1] == 0
    assert np.count_nonzero(result.weights) > 1


@pytest.mark.parametrize(
    "constraint", [sets.Wedge(), pytest.param(sets.Polyhedron([[1.0]]), marks=slow)]
)
def test_one_column_is_soft_thresholding(constraint):
    x = X[:, 0]
    expected = (x @ Y - np.sign(x @ Y) * 0.25) / (x @ x)
    assert_allclose(ltk.fit_sparse(X[:, :1], Y, 0.5, constraint).coef, [expected], 1e-6)


@each_method
@pytest.mark.parametrize(("of_x", "of_y"), [(1e-9, 1), (1e9, 1e-9), (1, 1e12), (1e-30, 1e-30)])
def test_units_do_not_matter(case, options, of_x, of_y):
    plain = ltk.fit_sparse(X, Y, 0.5, case.constraint, **options)
    gamma = 0.5 * of_x * (of_x if options else of_y)
    scaled = ltk.fit_sparse(of_x * X, of_y * Y, gamma, case.constraint, **options)
    assert_allclose(scaled.coef * of_x / of_y, plain.coef, rtol=1e-4, atol=1e-7)
    assert_array_equal(scaled.coef == 0, plain.coef == 0)


@pytest.mark.parametrize("method", some_quick(METHODS, ["descent"]))
def test_float32(method):
    case, options = METHODS[method]
    for gamma in (0.05, 3.0):
        result = ltk.fit_sparse(X.astype(np.float32), Y, gamma, case.constraint, **options)
        assert result.coef.dtype == result.gap.dtype == np.float32
        assert_certifies(result, optimum(X, Y, gamma, case, **options)[0], tol=1e-3, slack=1e-6)


@pytest.mark.parametrize("method", some_quick(METHODS, ["descent"]))
def test_a_warm_start_saves_work_and_a_poor_one_does_no_harm(method):
    case, options = METHODS[method]
    cold = ltk.fit_sparse(X, Y, 0.5, case.constraint, **options)
    broken = dataclasses.replace(cold, coef=np.nan * cold.coef, weights=1e3 * cold.weights[::-1])
    zero = ltk.fit_sparse(X, Y, 1e9, case.constraint, **options)
    for init in (broken, zero, cold):
        warm = ltk.fit_sparse(X, Y, 0.5, case.constraint, init=init, **options)
        assert_allclose(warm.objective, cold.objective, 1e-6)
    assert warm.n_iter < cold.n_iter


@each_method
@pytest.mark.parametrize("max_iter", [0, 1, 3])
def test_a_fit_that_is_cut_short_says_so_and_its_bound_holds(case, options, max_iter):
    gamma, tol = 0.05, 1e-300
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER"):
        result = ltk.fit_sparse(X, Y, gamma, case.constraint, tol=tol, max_iter=max_iter, **options)
    assert result.lower_bound <= optimum(X, Y, gamma, case, **options)[0] * (1 + 1e-8)
    assert result.n_iter == max_iter


@slow
@pytest.mark.parametrize("factor", [1.001, 1.01])
def test_the_hinge_is_certified_just_above_max_gamma(factor):
    options = {"loss": LOSSES["hinge"], "fit_intercept": True}
    for seed in (0, 5, 13, 26, 35, 41):
        X, y = problem(LOSSES["hinge"], seed)
        result = ltk.fit_sparse(X, y, factor * ltk.max_gamma(X, y, **options), **options)
        assert result.converged
        np.testing.assert_allclose(result.objective, len(y) - abs(y.sum()), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "loss", "fit_intercept"),
    [
        ("wedge", "square", False),
        pytest.param("dag", "square", False, marks=slow),
        pytest.param("group_lasso", "logistic", True, marks=slow),
        pytest.param("orthant", "hinge", True, marks=slow),
        pytest.param("orthant", "epsilon", True, marks=slow),
    ],
)
def test_the_fit_is_zero_just_from_max_gamma(name, loss, fit_intercept):
    data, constraint = problem(LOSSES[loss]), CASES[name].constraint
    options = {"loss": LOSSES[loss], "fit_intercept": fit_intercept}
    largest = ltk.max_gamma(*data, constraint, **options)
    for factor in (0.999, 1.001, 1e3, 1e12):
        result = ltk.fit_sparse(*data, factor * largest, constraint, **options)
        assert result.coef.any() == (factor < 1)


@given(seed=st.integers(0, 999), size=st.sampled_from([0, 1e-6, 1e-2, 1, 100]))
def test_any_c_gives_a_bound_and_the_fits_is_tight(seed, size):
    result = ltk.fit_sparse(X, Y, 0.5, sets.Wedge())
    c = result.dual_coef + size * np.random.default_rng(seed).normal(size=M)
    bound = ltk.dual.sparse_lower_bound(X, Y, 0.5, c, constraint=sets.Wedge())
    assert bound <= result.objective
    assert size > 0 or bound >= result.objective * (1 - 1e-6)


@slow
@pytest.mark.parametrize("name", ["box", "image", "composite_box"])
def test_the_bound_is_tight_for_sets_that_are_not_cones(name):
    result, constraint = check(X, Y, 0.5, CASES[name])[0], CASES[name].constraint
    bound = ltk.dual.sparse_lower_bound(X, Y, 0.5, result.dual_coef, constraint=constraint)
    assert result.objective * (1 - 1e-6) <= bound <= result.objective * (1 + 1e-9)


@pytest.mark.parametrize("name", some_quick(["wedge", "box", "dag"], ["wedge"]))
def test_alternating_minimisation_reaches_the_same_fit(name):
    result = ltk.fit_sparse_alternating(X, Y, 3.0, CASES[name].constraint)
    assert isinstance(result, ltk.SparseResult)
    assert_certifies(result, optimum(X, Y, 3.0, CASES[name])[0])


def test_data_as_people_hold_it():
    whole = np.round(3 * X).astype(int)
    expected = ltk.fit_sparse(whole.astype(float), Y, 1.0)
    for held in (whole, whole.tolist(), pd.DataFrame(whole), np.asfortranarray(whole)):
        result = ltk.fit_sparse(held, pd.Series(Y), 1)
        assert_array_equal(result.coef, expected.coef)
        assert_array_equal(result.predict(held), expected.predict(whole))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, 0]}, r"X must have shape \(m, d\)"),
        ({"X": altered(2, np.nan)}, "X contains NaN"),
        ({"y": Y[1:]}, "y must have shape"),
        ({"y": Y * np.inf}, "y contains NaN or infinity"),
        ({"gamma": 0}, "gamma must be positive"),
        ({"gamma": [1, 2]}, "gamma must be one number"),
        ({"sample_weight": -np.ones(M)}, "sample_weight has negative"),
        ({"constraint": "wedge"}, "constraint must be a set"),
        ({"constraint": sets.Tree([-1, 0])}, "2 nodes, but the data has 12"),
        ({"constraint": sets.DAG([[0, 12]])}, "index 12, which is out of range"),
        ({"constraint": sets.KWedge(12)}, "needs k < n"),
        ({"constraint": sets.Box(0, 1), "squared": True}, "squared=True needs a cone"),
        ({"init": "earlier"}, "init must be the result"),
        pytest.param({"constraint": sets.Box(2, 1)}, "lower above upper", marks=slow),
        pytest.param({"constraint": sets.Contiguous([[0, 1]], -1)}, "is negative", marks=slow),
        pytest.param({"constraint": sets.Polyhedron(-np.ones((1, D)), 1)}, "empty", marks=slow),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_sparse(**{"X": X, "y": Y, "gamma": 1.0} | changes)


def test_bad_input_to_the_companions():
    with pytest.raises(ValueError, match="max_gamma needs a cone"):
        ltk.max_gamma(X, Y, sets.Box(0, 1))
    with pytest.raises(ValueError, match="c must have the shape of y"):
        ltk.dual.sparse_lower_bound(X, Y, 1, Y[1:])
    with pytest.raises(ValueError, match=r"X must have shape \(m_test, 12\)"):
        ltk.fit_sparse(X, Y, 1).predict(X.T)


def test_new_numbers_compile_nothing(caplog):
    ltk.fit_sparse(X, Y, 0.5, sets.Wedge())
    with jax.log_compiles():
        ltk.fit_sparse(2 * X, -Y, np.float32(2), sets.Wedge(), tol=1e-7, max_iter=50)
    assert "Compiling" not in caplog.text
