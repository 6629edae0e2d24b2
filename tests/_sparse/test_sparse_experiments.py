"""The experiments' claims, on fewer trials, and the baselines that they rest on."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import label

from benchmarks import sparse, sparse_peers, sparse_recovery, sparse_regions, sparse_trials


@pytest.mark.parametrize("step", [1, 4])
def test_the_hierarchical_group_lasso_matches_its_plain_statement(step):
    X, y = sparse.unit_designs(1, 5, 12), np.random.default_rng(1).normal(size=(1, 5))
    beta = cp.Variable(12)
    penalty = sum(cp.norm(beta[j:]) for j in range(0, 12, step))
    cp.Problem(cp.Minimize(penalty), [X[0] @ beta == y[0]]).solve(cp.CLARABEL)
    assert_allclose(sparse_recovery.nested_groups(X, y, step)[0][0], beta.value, atol=1e-3)


@pytest.mark.parametrize("peer", [sparse_peers.fista, sparse_peers.cvxpy])
def test_the_wedges_peers_reach_the_gap(peer):
    X = sparse.unit_designs(1, 15, 30)[0]
    problem = sparse.Problem(X, X[:, :3] @ [3.0, 2, 1], 0.1, ordered=True)
    answer = peer(problem, 1e-6, *([0.1] if peer is sparse_peers.cvxpy else []))
    assert 0 <= sparse.gap(problem, answer) <= 1e-6
    assert sparse.gap(problem, answer._replace(coef=1.1 * answer.coef)) > 1e-2


def test_the_regions_are_apart_and_within_the_budget():
    rng = np.random.default_rng(0)
    for scene in sparse_regions.SCENES.values():
        for regions in scene.regions:
            support = np.abs(sparse_regions.scatter(scene.shape, regions, rng)).reshape(scene.shape)
            assert label(support)[1] == len(regions)
            border = sum(np.abs(np.diff(support, axis=axis)).sum() for axis in range(support.ndim))
            assert border <= scene.budget


@pytest.mark.slow
def test_from_25_rows_the_wedge_recovers_and_the_lasso_does_not():
    _, truth, methods = sparse_recovery.experiments(20)["1"]
    wedge, lasso = (
        sparse_trials.score(methods[name], np.tile(truth, (20, 1)), [25])
        for name in ("wedge", "Lasso")
    )
    assert wedge["unconverged"] == lasso["unconverged"] == [0]
    assert wedge["recovered"][0] >= 16 > 4 >= lasso["recovered"][0]
    assert wedge["error"][0] < lasso["error"][0] / 20


@pytest.mark.slow
def test_the_4_wedge_converges_in_every_trial():
    _, truth, methods = sparse_recovery.experiments(20)["4-4"]
    found = sparse_trials.score(methods["4-wedge"], np.tile(truth, (20, 1)), [12, 25])
    assert found["unconverged"] == [0, 0]
