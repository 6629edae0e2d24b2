"""The fit in two passes against the dense ridge system of the same kernel."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import leaf_jobs
import numpy as np
import pytest
import scipy.sparse
from leaf_jobs import GAMMA, KERNEL, NEW, WEIGHT, X, Y, design, fitted

import ltk_jax as ltk
from ltk_jax._leaves import fit as fitting
from ltk_jax._leaves import split
from ltk_jax._leaves.partition import Partition, principal_axes
from ltk_jax.kernels import Matern


def dense(function):
    """The kernel among the training rows and then the new ones."""
    rows, marks, partition = np.vstack([X, NEW]), function.split.landmarks, function.partition
    curved, leaves = np.asarray(Matern(0.7)(rows)), np.zeros(len(rows))
    for j, own in partition.sorted(rows):
        leaves[own] = j
    cross = np.asarray(Matern(0.7)(marks, rows))
    shared = cross.T @ np.linalg.solve(Matern(0.7)(marks), cross)
    return np.where(leaves[:, None] == leaves, curved, shared) + 2 * rows @ rows.T


def refit(gram, weight):
    """The values and the variances at every row, from the bordered system."""
    kept, basis = np.flatnonzero(weight), design(np.vstack([X, NEW]))
    cross = np.c_[gram[:, kept], basis]
    system = np.vstack([cross[kept], np.c_[basis[kept].T, np.zeros((2, 2))]])
    system += np.diag(np.r_[GAMMA / weight[kept], 0, 0])
    gains = np.linalg.solve(system, cross.T).T
    return gains[:, :-2] @ Y[kept], (gram.diagonal() - np.sum(gains * cross, axis=1)) / GAMMA


@pytest.mark.parametrize("kept_bytes", [0, 2**28])
def test_it_is_the_fit_of_the_dense_matrix(kept_bytes, monkeypatch):
    monkeypatch.setattr(fitting, "_KEPT_BYTES", kept_bytes)
    fit = fitted(report=(shares := []).append)
    gram = dense(fit.function)
    values, variances = refit(gram, WEIGHT)
    found = fit.function(NEW) + design(NEW) @ fit.basis_coef
    np.testing.assert_allclose(found, values[90:], atol=1e-6)
    np.testing.assert_allclose(fit.variance(NEW, design(NEW)), variances[90:], rtol=1e-5)
    coef, scale = fit.function.coef, np.sqrt(WEIGHT / GAMMA)[:, None]
    penalty = GAMMA * np.vdot(coef, gram[:90, :90] @ coef)
    assert fit.objective == pytest.approx(np.sum(WEIGHT @ (Y - values[:90]) ** 2) + penalty)
    matrix, basis = np.eye(90) + scale * gram[:90, :90] * scale.T, scale * design(X)
    parts = matrix, basis.T @ np.linalg.solve(matrix, basis)
    assert fit.log_det == pytest.approx(sum(np.linalg.slogdet(x)[1] for x in parts))
    assert fit.gap < 1e-10
    assert shares == sorted(shares)
    assert shares[-1] == 1


@pytest.mark.parametrize("groups", [None, np.arange(90) ** 2 % 23], ids=["rows", "groups"])
def test_held_out_values_are_those_of_refits(groups):
    fit = fitted(groups=groups)
    gram, labels = dense(fit.function), np.arange(90) if groups is None else groups
    assert sorted(fit.held_out.rows) == np.flatnonzero(WEIGHT).tolist()
    for i, residual, variance in zip(*fit.held_out, strict=True):
        values, variances = refit(gram, WEIGHT * (labels != labels[i]))
        np.testing.assert_allclose(residual, Y[i] - values[i], atol=1e-5)
        assert variance == pytest.approx(variances[i], rel=1e-5)


def test_a_row_of_no_weight_is_absent_and_a_prediction_is_its_own():
    expected, kept = fitted().function(NEW), WEIGHT > 0
    filled = fitted(np.where(kept[:, None], X, 1e30), np.where(kept[:, None], Y, 1e30)).function
    np.testing.assert_allclose(filled(NEW), expected)
    np.testing.assert_allclose(fitted(X[kept], Y[kept], WEIGHT[kept]).function(NEW), expected)
    np.testing.assert_allclose(np.vstack([filled(row[None]) for row in NEW]), expected)
    np.testing.assert_allclose(filled(scipy.sparse.csr_array(NEW)), expected)


def test_tiles_change_nothing(monkeypatch):
    expected = leaf_jobs.numbers(fitted())
    monkeypatch.setattr(split, "TILE", 8)
    np.testing.assert_allclose(leaf_jobs.numbers(fitted()), expected, atol=1e-8)


def test_float32_agrees():
    fit = fitted(X.astype(np.float32), Y.astype(np.float32))
    found = fit.function(NEW.astype(np.float32))
    assert found.dtype == np.float32
    assert fit.gap < 1e-3
    np.testing.assert_allclose(found, fitted().function(NEW), atol=1e-2)


def test_more_rows_compile_nothing(caplog):
    fitted().function(NEW)
    with jax.log_compiles():
        fitted(np.vstack([X, NEW]), np.ones((130, 2)), np.ones(130)).function(X)
    assert "Compiling" not in caplog.text


def test_copies_share_a_leaf_unless_they_overflow_it():
    rows = np.vstack([np.repeat(NEW, 5, axis=0), np.zeros((50, 3))])
    partition = Partition.of(KERNEL._cast(float), rows, np.arange(250), 16, 8, np.dtype(float))
    assert sorted(partition.slots[partition.slots >= 0]) == list(range(250))
    for j, own in partition.sorted(rows[:200]):
        assert set(own) <= set(partition.slots[j])


def test_rows_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="NaN or infinity"):
        fitted(np.where(np.arange(90)[:, None] == 3, np.nan, X))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_devices_and_processes_share_the_leaves(count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    path = os.pathsep.join([str(Path(ltk.__file__).parents[1]), *sys.path])
    processes = [
        subprocess.Popen(
            [sys.executable, leaf_jobs.__file__, *[port, str(rank)] * (count > 1)],
            stdout=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path},
        )
        for rank in range(count)
    ]
    try:
        reports = [json.loads(x.communicate(timeout=400)[0].splitlines()[-1]) for x in processes]
    finally:
        for process in processes:
            process.kill()
    fit = fitted(groups=np.arange(90) % 7)
    assert sum(report["leaves"] for report in reports) == len(fit.function.partition.slots)
    for report in reports:
        np.testing.assert_allclose(report["numbers"], leaf_jobs.numbers(fit), atol=1e-8)


def test_the_axes_of_a_wide_table_need_no_square_of_its_width():
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.normal(size=(20_000, 2)))[0]
    points = random.normal(size=(200, 2)) * [100, 10] @ axes.T + 0.01 * random.random((200, 20_000))
    np.testing.assert_allclose(np.abs(principal_axes(points, 2).T @ axes), np.eye(2), atol=0.05)
