"""The benchmark's judge and its peers must be right, or no ratio means anything."""

import dataclasses
import json
import time
from functools import partial

import cvxpy as cp
import jax
import numpy as np
import pytest

from benchmarks import harness, mkl, mkl_scipy, random_draws, random_problems, simplemkl
from benchmarks.loop_turns import count_turns
from benchmarks.report import write as write_pages
from benchmarks.workloads import registered

FEATURES = np.random.default_rng(0).normal(size=(4, 30, 3))
LABELS = np.sign(FEATURES[0, :, 0] + FEATURES[1, :, 1] ** 3 + 0.5)


def small_problem(hinge):
    return mkl.Problem(FEATURES @ FEATURES.mT, LABELS, 2.0, hinge)


@pytest.mark.parametrize("hinge", [False, True])
@pytest.mark.parametrize(
    "solve", [mkl_scipy.solve, partial(mkl_scipy.solve_on_working_sets, size=1)]
)
def test_the_scripts_reach_cvxpy_and_the_gap_covers_any_error(solve, hinge):
    problem, betas = small_problem(hinge), cp.Variable((4, 3))
    fitted = sum(view @ beta for view, beta in zip(FEATURES, betas, strict=True))
    margins = cp.multiply(LABELS, fitted + cp.Variable())
    loss = cp.sum(cp.pos(1 - margins)) if hinge else cp.sum_squares(LABELS - fitted)
    penalty = problem.gamma * cp.square(cp.sum(cp.norm(betas, axis=1)))
    optimum = cp.Problem(cp.Minimize(loss + penalty)).solve(solver=cp.CLARABEL)

    def error(answer):
        fitted = answer.weights @ (problem.grams @ answer.coef)
        return 1 - optimum / mkl.objective(problem, answer.coef, fitted, answer.intercept)

    answer = solve(problem, 1e-5, start_value=1)
    assert abs(error(answer)) <= 1e-5
    assert mkl.gap(problem, answer) <= 1e-5
    wrong = answer._replace(coef=1.3 * answer.coef, dual_coef=1.2 * answer.dual_coef + 0.01)
    assert mkl.gap(problem, wrong) >= error(wrong) > 1e-3


def test_the_bank_gives_the_kernels_of_the_numpy_protocol():
    X = FEATURES[0]
    bank = simplemkl.protocol_bank(mkl.split(X, LABELS, seed=0)[0])
    np.testing.assert_allclose(bank.grams(), mkl.simplemkl_problem(X, LABELS).grams, atol=1e-14)


def test_a_peer_that_is_not_installed_is_skipped():
    peer = harness.Peer("absent", mkl_scipy.solve, requires=("no_such_solver",))
    report = harness.time_peer(registered()["A"], peer, "float64", repeats=1)
    assert report == {"skipped": "not installed: no_such_solver"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", harness.TOLERANCE)
def test_a_comparison_is_written_with_both_gaps(dtype, tmp_path):
    build = partial(mkl.Problem, **vars(small_problem(hinge=False)))
    workload = dataclasses.replace(registered()["A"], build=build)
    harness.write(tmp_path / f"A-{dtype}.json", harness.compare(workload, dtype, repeats=1))
    report = json.loads((tmp_path / f"A-{dtype}.json").read_text())
    write_pages(["A", "B"], tmp_path, tmp_path)
    assert (
        f"| {report['peers']['SciPy SLSQP']['ratio']:.3g} |" in (tmp_path / "speed.md").read_text()
    )
    assert (tmp_path / "figures" / "speed.png").stat().st_size > 1000
    for side in (report["ours"], *report["peers"].values()):
        assert 0 <= side["gap"] + 1e-12 <= harness.TOLERANCE[dtype]
    assert {"jax", "scipy", "scikit-learn"} <= set(report["versions"])
    assert report["hardware"]["devices"]
    assert 0 < report["ours"]["floor_seconds"] < report["ours"]["first_call_seconds"]
    assert report["ours"]["loop_turns"] > 3


def test_the_turns_of_nested_loops_are_counted():
    def inner(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: x + 1, x)

    assert count_turns(lambda: jax.lax.while_loop(lambda x: x < 12, inner, 0)) == 4 + 4 * 3


@pytest.mark.slow
def test_a_random_draw_is_timed_at_equal_accuracy_and_a_better_peer_is_noticed():
    drawn = random_draws.kernel_fit(False, False, np.random.default_rng(3))
    weights, coef, intercept = drawn.ours()
    peers = drawn.peers | {"careless": lambda _: (weights, 1.1 * coef, intercept)}
    found = random_problems.compare_fits(drawn._replace(peers=peers), time.perf_counter)
    assert list(found["peers"]) == ["sklearn"]
    with pytest.raises(AssertionError, match="lower objective"):
        random_problems.compare_fits(drawn._replace(ours=lambda: peers["careless"](0)), time.time)
