"""The multi-task benchmarks' judge and peers, and the figures of both experiments."""

import os

import numpy as np
import pytest
import task_reference as reference
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

import ltk_jax as ltk
from benchmarks import multitask
from benchmarks import multitask_experiments as experiments
from ltk_jax import datasets

needs_data = pytest.mark.skipif(
    not os.environ.get("LTK_JAX_DATA"), reason="LTK_JAX_DATA does not name a folder of data"
)


@pytest.mark.parametrize("solve", [multitask.fista, multitask.alternating])
def test_the_peers_reach_cvxpy_and_the_gap_covers_any_error(solve):
    X, y, task = reference.problem(sizes=[5] * 8, rank=4, noise=3)
    X, y, task = (array[np.argsort(task)] for array in (X, y, task))
    optimum = reference.optimum(X, y, task, 0.1, reference.trace_norm)
    squared = multitask.Problem(X.reshape(8, 5, -1), y.reshape(8, 5), 0.1)
    problem = multitask.with_penalty(squared)

    def error(coef):
        loss = np.sum((problem.y - problem.predict(coef)) ** 2)
        return 1 - optimum / (loss + 0.1 * np.linalg.norm(coef, "nuc") ** 2)

    answer = solve(problem, 1e-6)
    assert -1e-8 <= error(answer.coef) <= multitask.gap(problem, answer) + 1e-8 <= 1.01e-6
    wrong = multitask.Answer(1.1 * answer.coef, answer.dual_coef + 0.01)
    assert multitask.gap(problem, wrong) >= error(wrong.coef) > 1e-3


@pytest.mark.slow
@needs_data
def test_the_survey_gains_from_more_tasks_and_has_one_dominant_feature():
    scores = {
        name: experiments.survey_score(experiments.METHODS[name])
        for name in ("independent", "pooled", "shared features")
    }
    shared, rows = scores["shared features"], multitask.survey_rows()
    assert shared["rmse"] <= 2 < scores["pooled"]["rmse"] < scores["independent"]["rmse"]
    importances = ltk.fit_task_features(*rows, shared["gamma"]).importances
    assert importances[0] > 5 * importances[1]
    by_tens = experiments.shared_features(*rows, shared["gamma"], np.ones(1440), group_size=10)
    test = datasets.load_survey("test")
    errors = experiments.task_means(experiments.squared_errors(by_tens, test), test[2])
    assert shared["rmse"] + 0.1 < np.sqrt(errors).mean() < scores["independent"]["rmse"] - 1


@needs_data
@pytest.mark.slow
def test_shared_features_explain_37_percent_of_school():
    """At the gamma that cross-validation picks most often, which is too slow to repeat here."""
    explained = []
    for partition in range(10):
        train, test = (datasets.load_school(split, partition) for split in ("train", "test"))
        coef = np.asarray(ltk.fit_task_features(*train, gamma=1.0).coef)
        explained.append(1 - experiments.squared_errors(coef, test).mean() / test[1].var())
    assert np.mean(explained) >= 0.37


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("gamma", [1.0, 10.0])
def test_new_schools_do_as_well_as_pooled_ridge_with_no_rows_and_better_with_five(gamma):
    (X, y, task), test = datasets.load_school("train"), datasets.load_school("test")
    old, (test_X, test_y, test_task) = task < 120, (x[test[2] >= 120] for x in test)
    fitted = ltk.fit_task_features(X[old], y[old], task[old], gamma, fit_intercept=True)
    pooled = RidgeCV(np.geomspace(0.1, 1000, 9)).fit(X[old], y[old]).score(test_X, test_y)
    order, scores = np.random.default_rng(0).permutation(len(y)), []
    for n in (0, 5):
        rows = np.concatenate([order[task[order] == t][:n] for t in range(120, 139)])
        new = ltk.fit_new_tasks(fitted, X[rows], y[rows], task[rows] - 120, gamma, 19)
        scores.append(r2_score(test_y, new.predict(test_X, test_task - 120)))
    assert scores[0] >= pooled - 0.005
    assert scores[1] > pooled
