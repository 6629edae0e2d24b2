"""`fit_continuous` reaches the optimum, and the optimum is as the talk's theorem says."""

import warnings

import continuous_reference as reference
import mkl_reference
import numpy as np
import pytest
from continuous_reference import BLOCKS, FAMILY, GAMMA, M
from hypothesis import given
from hypothesis import strategies as st

import ltk_jax as ltk
from ltk_jax.kernels import Family, FiniteFamily, GaussianFamily, LaplacianFamily


@given(st.integers(0, 1000), st.floats(-6, 1), st.sampled_from([0, 1e-3, 0.3]), st.floats(0, 4))
def test_fit_is_certified_and_keeps_only_maximisers(seed, log_gamma, lower, log_upper):
    X, y = reference.problem(seed)
    gamma, family = 10**log_gamma, GaussianFamily(lower, 10**log_upper, BLOCKS)
    result = ltk.fit_continuous(family, X, y, gamma)
    reference.assert_optimal(result, X, y, gamma, family)

    (params, weights), apart, c = reference.kept(result), reference.distances(X), result.coef
    forms = reference.grams(apart, params) @ np.asarray(c) @ np.asarray(c)
    top = reference.highest_form(apart, c, family.lower, family.upper)
    np.testing.assert_allclose(forms, top, rtol=1e-4)
    assert len(weights) <= M + 1
    assert weights.sum() == pytest.approx(1)
    assert np.all((params >= family.lower) & (params <= family.upper))


def test_predictions_are_those_of_the_learned_kernel():
    (X, y), (new, _) = reference.problem(), reference.problem(1, m=7)
    result = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    kernel = reference.mixture(result, reference.distances(X))
    coef = np.linalg.solve(kernel + GAMMA * np.eye(M), y)
    expected = reference.mixture(result, reference.distances(new, X)) @ coef
    np.testing.assert_allclose(result.predict(new), expected, atol=1e-5)


@given(st.integers(0, 1000), st.floats(-4, 1))
def test_no_grid_inside_the_box_does_better(seed, log_gamma):
    (X, y), gamma = reference.problem(seed), 10**log_gamma
    result = ltk.fit_continuous(FAMILY, X, y, gamma)
    rates = np.exp(np.random.default_rng(seed).uniform(np.log(0.01), np.log(30), (81, 2)))
    on_grid = ltk.fit_mkl(reference.grams(reference.distances(X), rates), y, gamma)
    assert result.lower_bound <= on_grid.objective
    assert result.objective <= on_grid.objective * (1 + 1e-6)


def test_finite_family_gives_the_answer_of_fit_mkl():
    (X, y), rates = reference.problem(), reference.grid(0.01, 30, 2, 9)
    result = ltk.fit_continuous(FiniteFamily(reference.gaussian, rates), X, y, GAMMA, tol=1e-9)
    grams = reference.grams(reference.distances(X), rates)
    expected = ltk.fit_mkl(grams, y, GAMMA, tol=1e-9)
    assert len(result.weights) < len(rates)
    mkl_reference.assert_certifies(result, float(expected.objective), tol=1e-9)
    params, weights = reference.kept(result)
    order = np.argsort(-expected.weights)[: np.count_nonzero(expected.weights)]
    np.testing.assert_array_equal(params, rates[order])
    np.testing.assert_allclose(weights, expected.weights[order], atol=1e-4)
    assert ltk.fit_continuous(FAMILY, X, y, GAMMA).objective < expected.objective


def test_history_falls_to_the_result():
    result = ltk.fit_continuous(FAMILY, *reference.problem(), GAMMA)
    objectives, gaps, rounds = result.objective_history, result.gap_history, int(result.n_iter)
    assert rounds >= 1
    assert objectives[0] > objectives[rounds]
    assert np.all(np.diff(objectives) <= 1e-7 * objectives[0])
    np.testing.assert_allclose(objectives[rounds:], result.objective, rtol=1e-14)
    np.testing.assert_allclose(gaps[rounds:], result.gap, atol=1e-14)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_units_do_not_matter(scale):
    X, y = reference.problem()
    plain = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    family = GaussianFamily(0.01 / scale**2, 30 / scale**2, BLOCKS)
    scaled = ltk.fit_continuous(family, scale * X, scale * y, GAMMA)
    np.testing.assert_allclose(scaled.coef / scale, plain.coef, rtol=1e-6)
    np.testing.assert_allclose(scaled.params * scale**2, plain.params, rtol=1e-6)


@pytest.mark.parametrize(("lower", "upper"), [(1, 1), ([1, 0.01], [1, 30]), (0, 30), (0, 1e12)])
def test_equal_bounds_and_a_bound_of_zero(lower, upper):
    (X, y), family = reference.problem(), GaussianFamily(lower, upper, BLOCKS)
    result = ltk.fit_continuous(family, X, y, GAMMA)
    reference.assert_optimal(result, X, y, family=family)
    assert np.all((result.params >= np.array(lower)) & (result.params <= np.array(upper)))


def test_duplicate_rows_and_a_constant_column():
    X, y = reference.problem()
    for rows in (np.tile(X[: M // 2], (2, 1)), X * [0, 1, 1] + 3, X * [1, 0, 1]):
        reference.assert_optimal(ltk.fit_continuous(FAMILY, rows, y, GAMMA), rows, y)


def test_no_certificate_is_claimed_beyond_rounding():
    X, y = reference.problem()
    result = ltk.fit_continuous(FAMILY, X, y, GAMMA, tol=1e-13)
    assert result.converged
    assert not result.certified


def test_zero_targets_give_the_zero_model():
    X, y = reference.problem()
    result = ltk.fit_continuous(FAMILY, X, 0 * y, GAMMA)
    assert result.converged
    assert not np.any(result.predict(X[:7]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"family": GaussianFamily(30, 0.01, BLOCKS)}, "bounds are reversed"),
        ({"family": GaussianFamily(-1, 1, BLOCKS)}, "negative"),
        ({"family": GaussianFamily(0, np.inf, BLOCKS)}, "must be finite"),
        ({"family": GaussianFamily(0, 1, [0, 1])}, "blocks has 2 labels but X has 3 columns"),
        ({"family": GaussianFamily([0, 0, 0], 1, BLOCKS)}, "one for each of the 2 block"),
        ({"family": Family(lambda omega, x, t: x * t, 0, 1)}, "must give one number"),
        ({"family": "gaussian"}, "family must be"),
        ({"X": np.full((M, 3), np.nan)}, "X holds NaN"),
        ({"y": np.full(M, np.inf)}, "y contains NaN"),
        ({"y": np.ones(M + 1)}, "y must have shape"),
        ({"gamma": 0}, "gamma must be positive"),
        ({"key": 3}, "key must be"),
        ({"max_kernels": 0}, "max_kernels must be between"),
        ({"n_starts": 2.5}, "n_starts must be an integer"),
        ({"init": "warm"}, "init must be a result"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    X, y = reference.problem()
    with pytest.raises(ValueError, match=message):
        ltk.fit_continuous(**{"family": FAMILY, "X": X, "y": y, "gamma": GAMMA} | change)


@pytest.mark.parametrize(
    ("scale", "bounds", "message"),
    [(1000, (75, 25_000), "nearly the identity"), (1e-3, (1e-4, 1e-2), "nearly constant")],
)
def test_widths_passed_as_rates_get_a_warning(scale, bounds, message):
    X, y = reference.problem()
    with pytest.warns(UserWarning, match=f"{message}.*from_widths"):
        ltk.fit_continuous(GaussianFamily(*bounds, BLOCKS), scale * X, y, GAMMA)
    with warnings.catch_warnings(action="error"):
        for family in (
            GaussianFamily.from_widths(*bounds, BLOCKS),
            GaussianFamily.from_data(scale * X, BLOCKS),
        ):
            assert ltk.fit_continuous(family, scale * X, y, GAMMA).converged


@pytest.mark.slow
def test_warm_start_and_max_kernels():
    (X, y), apart = reference.problem(), reference.distances(reference.problem()[0])
    best = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    count = np.count_nonzero(best.weights)
    again = ltk.fit_continuous(FAMILY, X, y, GAMMA, init=best, max_kernels=count)
    reference.assert_optimal(again, X, y)
    assert again.n_iter == 0

    y = X[:, 0] + 1
    truth = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    assert np.count_nonzero(truth.weights) > count
    with pytest.warns(ltk.ConvergenceWarning, match="Raise max_kernels"):
        short = ltk.fit_continuous(FAMILY, X, y, GAMMA, init=best, max_kernels=count)
    assert short.status == ltk.Status.MAX_KERNELS
    assert short.lower_bound <= truth.objective < short.objective < 1.1 * truth.objective
    kernel = reference.mixture(short, apart)
    expected = kernel @ np.linalg.solve(kernel + GAMMA * np.eye(M), y)
    np.testing.assert_allclose(short.predict(X[:7]), expected[:7], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", mkl_reference.LOSSES)
def test_each_loss_with_an_intercept_weights_and_outputs(name):
    loss, weights = mkl_reference.LOSSES[name], mkl_reference.weights(m=M)
    options = {"loss": loss, "sample_weight": weights, "fit_intercept": True}
    for seed, gamma in enumerate([0.01, 0.3, 3]):
        X, y = reference.problem(seed, outputs=(2,))
        y = np.sign(y) if isinstance(loss, mkl_reference.CLASSIFIERS) else y
        result = ltk.fit_continuous(FAMILY, X, y, gamma, **options)
        rates = np.concatenate([reference.kept(result)[0], reference.grid(0.01, 30, 2, 3)])
        apart = reference.distances(X)
        truth = mkl_reference.optimum(reference.grams(apart, rates), y, gamma, **options)
        mkl_reference.assert_certifies(result, truth, slack=2e-7)
        c = np.asarray(result.coef)
        level = np.vdot(c, reference.mixture(result, apart) @ c)
        top = reference.highest_form(apart, c, 0.01, 30)
        assert gamma * (top - level) <= 1e-6 * result.objective


@pytest.mark.slow
def test_laplacian_with_one_rate():
    for seed in range(5):
        X, y = reference.problem(seed)
        family = LaplacianFamily.from_data(X)
        result = ltk.fit_continuous(family, X, y, GAMMA)
        reference.assert_optimal(result, X, y, family=family, metric="cityblock")


@pytest.mark.slow
def test_the_plain_line_search_approaches_the_same_optimum():
    X, y = reference.problem()
    best = ltk.fit_continuous(FAMILY, X, y, GAMMA)
    plain = ltk.fit_continuous(FAMILY, X, y, GAMMA, line_search=True, tol=0.02)
    reference.assert_optimal(plain, X, y, tol=0.02)
    assert plain.lower_bound <= best.objective <= plain.objective
    assert plain.n_iter > 3 * best.n_iter
    with pytest.warns(ltk.ConvergenceWarning, match="Raise max_iter"):
        ltk.fit_continuous(FAMILY, X, y, GAMMA, line_search=True)


@pytest.mark.slow
def test_at_most_m_plus_one_are_kept_when_every_kernel_is_a_maximiser():
    # Kernel j is v v' with v = (1, s_j), and the optimal c is along (1, 0).
    def rank_one(s, x, t):
        return (x[0] + s[0] * x[1]) * (t[0] + s[0] * t[1])

    slopes = np.linspace(-1, 1, 12)
    result = ltk.fit_continuous(FiniteFamily(rank_one, slopes), np.eye(2), [1.0, 0.0], 1.0)
    mkl_reference.assert_certifies(result, 0.5)
    assert np.count_nonzero(result.weights) <= 3
