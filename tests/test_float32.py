"""Small gammas at which float32 has the digits for a certificate, if none is wasted."""

import mkl_reference
import numpy as np
import pytest
import sparse_reference
import stress
import survival_reference
from mkl_reference import LOSSES, assert_certifies

import ltk_jax as ltk

pytestmark = pytest.mark.slow


def check(result, truth):
    assert result.objective.dtype == np.float32
    assert_certifies(result, truth, tol=1e-3, slack=1e-5)


def narrow(*arrays):
    return [np.asarray(x, "f").astype(float) for x in arrays]


@pytest.mark.parametrize("seed", range(3))
def test_a_smooth_loss_that_nearly_interpolates(seed):
    grams, y = narrow(*mkl_reference.problem(seed=seed))
    loss, gram = ltk.losses.Smooth(LOSSES["square"].__call__), grams.sum(axis=0)
    truth = 1e-6 * y @ np.linalg.solve(gram + 1e-6 * np.eye(len(y)), y)
    check(ltk.fit_kernel(gram.astype("f"), y, 1e-6, loss=loss), truth)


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


@pytest.mark.parametrize("turn", [5, 9])
def test_scores_whose_rounding_is_some_hundredths_of_their_price(turn):
    setting = stress.Setting(30, "hinge", True, np.float32, covariates=True)
    draw = stress.Draw(setting, np.random.default_rng([0, 85, turn]))
    result, error = stress.sparse(setting, draw)
    assert result.converged
    assert error() <= 1e-3


@pytest.mark.parametrize("turn", [0, 3, 8, 17])
def test_tasks_that_a_hinge_separates(turn):
    """Their objective is so small that no margin may be rounded to below 1."""
    setting = stress.Setting(8, "hinge", False, np.float32)
    result, error = stress.tasks(setting, stress.Draw(setting, np.random.default_rng([7, 7, turn])))
    assert result.converged
    assert error() <= 1e-3


@pytest.mark.filterwarnings("ignore::ltk_jax.ConvergenceWarning")
def test_tasks_with_a_kink_are_not_hardened_past_the_precision():
    """That leaves gaps in the hundreds. Some of these still stall, where rounding has it."""
    setting = stress.Setting(2, "epsilon", False, np.float32)
    draws = [stress.Draw(setting, np.random.default_rng([0, 21, turn])) for turn in (3, 12, 13, 14)]
    fits = [stress.tasks(setting, draw) for draw in draws]
    assert np.median([result.gap for result, _ in fits]) < 1  # The lower bound is above zero.
    assert all(error() <= 1e-3 for result, error in fits if result.converged)
