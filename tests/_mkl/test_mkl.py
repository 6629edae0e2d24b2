"""The kernel fits against CVXPY and scikit-learn, and the talk's identities."""

import itertools

import jax
import mkl_reference as reference
import numpy as np
import pytest
import stress
from hypothesis import given
from hypothesis import strategies as st
from mkl_reference import LOSSES, M, N
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC

import ltk_jax as ltk
from benchmarks import mkl as benchmark

slow = pytest.mark.slow
seeds, gammas = st.integers(0, 10**6), st.floats(-3, 2).map(lambda exponent: 10**exponent)
HINGE = {"loss": LOSSES["hinge"], "fit_intercept": True}
QUICK = {
    ("square", 1, False),
    ("square", 1.7, True),
    ("hinge", 1, True),
    ("logistic", 1.7, False),
    ("epsilon", 1, True),
    ("huber", np.inf, False),
    ("squared_hinge", 1, False),
}


@pytest.mark.parametrize(
    ("name", "p", "fit_intercept"),
    [
        case if case in QUICK else pytest.param(*case, marks=slow)
        for case in itertools.product(LOSSES, (1, 1.7, np.inf), (False, True))
        if case in QUICK or case[1] != np.inf or case[2]
    ],
)
def test_the_objective_is_cvxpys_and_the_gap_covers_the_error(name, p, fit_intercept):
    grams, y = reference.problem(LOSSES[name])
    for gamma, weight in [(0.03, None), (1.0, reference.weights())]:
        options = {"loss": LOSSES[name], "sample_weight": weight, "fit_intercept": fit_intercept}
        result = ltk.fit_mkl(grams, y, gamma, p=p, **options)
        reference.assert_certifies(result, reference.optimum(grams, y, gamma, p, **options))
        gap = reference.recomputed_gap(result, grams, y, gamma, p, **options)
        assert -1e-14 <= gap <= result.gap + 1e-14  # the weights are in the ball up to rounding


@pytest.mark.parametrize(("name", "p"), [("hinge", 1), pytest.param("square", 3, marks=slow)])
def test_outputs_share_the_weights(name, p):
    grams, y = reference.problem(LOSSES[name], outputs=(3,))
    options = {"loss": LOSSES[name], "sample_weight": reference.weights(), "fit_intercept": True}
    result = ltk.fit_mkl(grams, y, 0.3, p=p, **options)
    reference.assert_certifies(result, reference.optimum(grams, y, 0.3, p, **options))
    assert result.predict(grams[:, :4]).shape == (4, 3)
    assert result.intercept.shape == (3,)


def test_fit_kernel_is_kernel_ridge():
    grams, y = reference.problem()
    weight = reference.weights() + 0.1
    theirs = KernelRidge(alpha=0.2, kernel="precomputed").fit(grams[0], y, sample_weight=weight)
    ours = ltk.fit_kernel(grams[0], y, 0.2, sample_weight=weight)
    np.testing.assert_allclose(ours.coef, theirs.dual_coef_, rtol=1e-9)
    np.testing.assert_allclose(ours.predict(grams[1, :5]), theirs.predict(grams[1, :5]), rtol=1e-9)


def test_fit_kernel_is_an_svm_with_the_same_support():
    grams, y = reference.problem(LOSSES["hinge"])
    theirs = SVC(C=1 / (2 * 0.05), kernel="precomputed", tol=1e-10).fit(grams[1], y)
    ours = ltk.fit_kernel(grams[1], y, 0.05, tol=1e-10, **HINGE)
    assert np.flatnonzero(ours.coef).tolist() == sorted(theirs.support_) != list(range(M))
    test = grams[0, :7]
    np.testing.assert_allclose(ours.predict(test), theirs.decision_function(test), atol=1e-4)


@given(seeds, gammas, st.floats(0, 1))
def test_e_is_convex_in_the_kernel(seed, gamma, share):
    grams, y = reference.problem(LOSSES["hinge"], seed)
    first, last, between = (
        ltk.fit_kernel(gram, y, gamma, **HINGE)
        for gram in (grams[0], grams[-1], share * grams[0] + (1 - share) * grams[-1])
    )
    assert between.lower_bound <= share * first.objective + (1 - share) * last.objective


@pytest.mark.parametrize("name", LOSSES)
@given(seed=seeds, gamma=gammas, noise=st.sampled_from([1e-6, 1e-2, 1, 100]))
def test_no_c_gives_a_bound_above_the_objective(name, seed, gamma, noise):
    options = {"loss": LOSSES[name], "fit_intercept": name in ("hinge", "epsilon")}
    options["p"] = {"logistic": 1.7, "huber": np.inf}.get(name, 1)
    grams, y = reference.problem(LOSSES[name], seed)
    result = ltk.fit_mkl(grams, y, gamma, **options)
    own = ltk.dual.lower_bound(grams, y, gamma, result.dual_coef, **options)
    np.testing.assert_allclose(own, result.lower_bound, rtol=1e-10)
    c = result.dual_coef + noise / gamma * np.random.default_rng(seed).normal(size=M)
    assert -np.inf < ltk.dual.lower_bound(grams, y, gamma, c, **options) <= result.objective


@given(seeds, gammas)
def test_each_weight_is_its_functions_share_of_the_norms(seed, gamma):
    grams, y = reference.problem(seed=seed)
    result = ltk.fit_mkl(grams, y, gamma, tol=1e-11)
    forms = grams @ result.coef @ result.coef
    np.testing.assert_allclose(result.norms, result.weights * np.sqrt(forms), rtol=1e-9)
    np.testing.assert_allclose(result.weights, result.norms / result.norms.sum(), atol=1e-7)


@pytest.mark.parametrize(("name", "options"), [("square", {}), ("hinge", HINGE)])
@given(seed=seeds, gamma=gammas)
def test_strictly_inactive_kernels_have_exactly_zero_weight(name, options, seed, gamma):
    grams, y = reference.problem(LOSSES[name], seed)
    result = ltk.fit_mkl(grams, y, gamma, **options)
    forms = grams @ result.coef @ result.coef
    assert not result.weights[forms < 0.98 * forms.max()].any()


def test_predictions_are_the_sum_of_the_kernels_functions():
    grams, y = reference.problem(LOSSES["hinge"])
    result, test = ltk.fit_mkl(grams, y, 0.3, **HINGE), grams[::-1, :6]
    parts = result.weights[:, None] * (test @ result.coef)
    np.testing.assert_allclose(result.predict_per_kernel(test), parts, atol=1e-12)
    np.testing.assert_allclose(result.predict(test), parts.sum(0) + result.intercept)


@pytest.mark.parametrize(
    ("name", "options"), [("square", {}), pytest.param("hinge", HINGE, marks=slow)]
)
def test_a_warm_start_is_quicker_and_a_misleading_one_does_no_harm(name, options):
    grams, y = reference.problem(LOSSES[name])
    near = ltk.fit_mkl(grams, y, 0.11, **options)
    far = ltk.fit_mkl(grams[::-1], -y, 1e3, **options)
    cold, warm, misled = (ltk.fit_mkl(grams, y, 0.1, init=x, **options) for x in (None, near, far))
    assert warm.n_iter < cold.n_iter
    np.testing.assert_allclose([warm.objective, misled.objective], cold.objective, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "m", "n"), [("square", 100, 60), pytest.param("hinge", 40, 340, marks=slow)]
)
def test_a_stack_that_is_read_only_in_part_is_certified_as_a_whole(name, m, n):
    grams, y = reference.problem(LOSSES[name], m=m, n=n)
    assert grams.size > ltk.operators._stored._SMALL_STACK
    result = ltk.fit_mkl(grams, y, 1.0, loss=LOSSES[name])
    assert abs(reference.recomputed_gap(result, grams, y, 1.0, loss=LOSSES[name])) <= 1e-6
    assert np.count_nonzero(result.weights) < n / 2


def test_every_way_of_reading_a_stack_gives_the_same_images():
    grams, y = reference.problem(m=100, n=60)
    apply = jax.jit(ltk.operators._stored.StoredKernels.apply)
    for rows, kernels in [(1, 1), (1, 7), (9, 1), (9, 2)]:
        c, live = (y * (np.arange(100) % rows == 0))[:, None], np.arange(60) % kernels == 0
        found = apply(ltk.operators._stored.StoredKernels(grams), c, live)
        np.testing.assert_allclose(found, grams @ c * live[:, None, None], atol=1e-12)


@slow
@pytest.mark.filterwarnings("ignore::ltk_jax.ConvergenceWarning")
def test_the_gap_covers_margins_that_only_rounding_keeps_above_one():
    setting = stress.Setting(6, "hinge", False, np.float32)
    draw = stress.Draw(setting, np.random.default_rng([1, 23, 22]))
    result, true_gap = stress.stored(setting, draw)
    assert true_gap() <= max(result.gap, 1e-3)


def test_stopping_early_warns_and_still_gives_a_true_bound():
    grams, y = reference.problem(LOSSES["hinge"])
    with pytest.warns(ltk.ConvergenceWarning, match="MAX_ITER.*Raise max_iter"):
        result = ltk.fit_mkl(grams, y, 0.03, max_iter=3, **HINGE)
    assert (result.status, result.n_iter, result.converged) == (ltk.Status.MAX_ITER, 3, False)
    assert result.weights.shape == (N,)
    assert result.lower_bound < reference.optimum(grams, y, 0.03, **HINGE) < result.objective


@given(st.integers(0, 10**6), st.floats(-7, -2))
def test_targets_with_no_noise_converge_though_they_give_a_tiny_weight(seed, exponent):
    X = np.random.default_rng(seed).normal(size=(2, 48))
    grams = np.stack([np.exp(-w * np.subtract.outer(x, x) ** 2) for x in X for w in (0.5, 2, 5)])
    problem = benchmark.Problem(grams, np.sin(X[0]), 10**exponent, hinge=False)
    result = ltk.fit_mkl(grams, problem.y, problem.gamma)
    assert result.converged
    assert benchmark.gap(problem, result) <= 1.1e-6
