"""Small gammas at which float32 has the digits for a certificate, if none is wasted."""

import jax
import mkl_reference
import numpy as np
import pytest
import sparse_reference
import stress
import survival_reference
from mkl_hard_cases import hard_problem
from mkl_reference import LOSSES, assert_certifies

import ltk_jax as ltk


def check(result, truth):
    assert result.objective.dtype == np.float32
    assert_certifies(result, truth, tol=1e-3, slack=1e-5)


def stress_fit(fit, setting, *seed):
    return fit(setting, stress.Draw(setting, np.random.default_rng(seed)))


def narrow(*arrays):
    return [np.asarray(x, "f").astype(float) for x in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_smooth_loss_that_nearly_interpolates(seed):
    grams, y = narrow(*mkl_reference.problem(seed=seed))
    loss, gram = ltk.losses.Smooth(LOSSES["square"].__call__), grams.sum(axis=0)
    truth = 1e-6 * y @ np.linalg.solve(gram + 1e-6 * np.eye(len(y)), y)
    check(ltk.fit_kernel(gram.astype("f"), y, 1e-6, loss=loss), truth)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "gamma"), [("cox", 3e-4), ("epsilon", 2e-3)])
def test_a_ridge_far_above_gamma(name, gamma, seed):
    X, y = narrow(*sparse_reference.problem(seed=seed, m=9))
    if name == "cox":
        y = survival_reference.survival_times(y, np.random.default_rng(seed), 0.3)
    options = {"loss": LOSSES.get(name, ltk.losses.Cox()), "ridge": 1.0}
    case = sparse_reference.CASES["group_lasso"]
    truth = survival_reference.sparse_optimum(X, y, gamma, case, **options)
    check(ltk.fit_sparse(X.astype("f"), y, gamma, case.constraint, **options), truth)


@pytest.mark.slow
@pytest.mark.parametrize("turn", [5, 9])
def test_scores_whose_rounding_is_some_hundredths_of_their_price(turn):
    setting = stress.Setting(30, "hinge", True, np.float32, covariates=True)
    result, error = stress_fit(stress.sparse, setting, 0, 85, turn)
    assert result.converged
    assert error() <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("turn", [0, 3, 8, 17])
def test_tasks_that_a_hinge_separates(turn):
    """Their objective is so small that no margin may be rounded to below 1."""
    setting = stress.Setting(8, "hinge", False, np.float32)
    result, error = stress_fit(stress.tasks, setting, 7, 7, turn)
    assert result.converged
    assert error() <= 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ltk_jax.ConvergenceWarning")
def test_tasks_with_a_kink_are_not_hardened_past_the_precision():
    """That leaves gaps in the hundreds. Some of these still stall, where rounding has it."""
    setting = stress.Setting(2, "epsilon", False, np.float32)
    fits = [stress_fit(stress.tasks, setting, 0, 21, turn) for turn in (3, 12, 13, 14)]
    assert np.median([result.gap for result, _ in fits]) < 1  # The lower bound is above zero.
    assert all(error() <= 1e-3 for result, error in fits if result.converged)


@pytest.mark.parametrize("gamma", [1e-4, 3e-5])
@pytest.mark.parametrize("seed", range(3))
def test_kernels_of_low_rank_whose_products_cancel(seed, gamma):
    """c is the residual over gamma, and nearly orthogonal to every kernel."""
    grams, y, _ = narrow(*hard_problem("rank_one", LOSSES["square"], seed))
    result = ltk.fit_mkl(grams.astype("f"), y, gamma)
    assert result.coef.dtype == np.float32
    assert result.converged
    assert mkl_reference.recomputed_gap(result, grams, y, gamma) <= result.gap


@pytest.mark.parametrize("seed", [4, 13, 23])
def test_signs_that_leave_a_hinge_no_way_to_separate(seed):
    """beta = lambda X'c would lose its digits, and so cross the kinks."""
    X, y = narrow(*sparse_reference.problem(LOSSES["hinge"], seed, m=9, correlation=0.5))
    y, options = y[::-1], {"loss": LOSSES["hinge"], "positive": True}
    result = ltk.fit_sparse(X.astype("f"), y, 1e-4, **options)
    case, coef = sparse_reference.CASES["orthant"], np.asarray(result.coef, float)
    truth = survival_reference.sparse_optimum(X, y, 1e-4, case, **options)
    check(result, truth)
    assert coef.min() >= 0
    assert np.maximum(1 - y * (X @ coef), 0).sum() + 1e-4 * coef.sum() <= truth * (1 + result.gap)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ltk_jax.ConvergenceWarning")
def test_the_gap_covers_the_square_of_the_rounding_in_predictions():
    """Under a trace, where no compensated fit follows. Below a gamma of eps, that square leads."""
    fit = jax.jit(lambda grams, y: ltk.fit_mkl(grams, y, 2e-8))
    for seed in range(150):
        grams, y, _ = narrow(*hard_problem("identical", LOSSES["square"], seed))
        if (result := fit(grams.astype("f"), y)).converged:
            assert mkl_reference.recomputed_gap(result, grams, y, 2e-8) <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "setting", "seed"),
    [
        pytest.param("stored", (23, "squared_hinge", 0, 1, "plain"), (11, 57, 0), id="far start"),
        pytest.param("stored", (13, "square", 1, 0, "cox"), (11, 15, 2), id="Cox near its least"),
        pytest.param("constrained", (18, "square", 0, 0, "cox"), (11, 55, 12), id="Cox's slope"),
        pytest.param("sparse", (16, "square", 0, 1, "smooth"), (11, 13, 16), id="tiny units"),
        pytest.param("sparse", (30, "square", 0, 1, "smooth"), (11, 51, 11), id="small factors"),
        pytest.param("sparse", (31, "squared_hinge", 1, 1, "smooth"), (12, 51, 58), id="a bend"),
        pytest.param("sparse", (46, "squared_hinge", 0, 1, "smooth"), (41, 13, 15), id="flat rows"),
        pytest.param("sparse", (106, "logistic", 0, 1, "smooth"), (101, 13, 35), id="a ridge"),
        pytest.param("sparse", (90, "huber", 0, 0, "smooth"), (71, 51, 8), id="a growing bound"),
        pytest.param("operators", (44, "quantile", 0, 0, "plain"), (41, 61, 17), id="tiled"),
        pytest.param("operators", (1, "quantile", 1, 0, "plain"), (5, 3), id="low rank"),
    ],
)
def test_draws_of_the_stress_script(fit, setting, seed):
    index, loss, intercept, covariates, variant = setting
    setting = stress.Setting(index, loss, bool(intercept), np.float32, bool(covariates), variant)
    result, error = stress_fit(getattr(stress, fit), setting, *seed)
    assert result.converged
    assert error() <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "seed"),
    [
        pytest.param((49, "epsilon", True, np.float64), (41, 38, 15), id="slow weights at p = 8"),
        pytest.param((52, "poisson", True, np.float64, False, "smooth"), (41, 54, 1), id="no loss"),
    ],
)
def test_draws_that_are_hard_in_float64_too(setting, seed):
    result, error = stress_fit(stress.stored, stress.Setting(*setting), *seed)
    assert result.converged
    assert abs(error()) <= 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("turn", [10, 19])
def test_a_positive_fit_whose_only_gaining_column_is_constant_but_for_rounding(turn):
    setting = stress.Setting(221, "square", True, np.float64, False, "positive")
    result, error = stress_fit(stress.sparse, setting, 201, 52, turn)
    assert result.converged
    assert error() <= 1e-6
