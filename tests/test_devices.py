"""Sharded fits equal those on one device, and every fit exports for accelerators."""

import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import device_jobs
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import ltk_jax as ltk
from ltk_jax import constraints, kernels, losses, operators

slow = pytest.mark.slow


def start(*arguments):
    path = os.pathsep.join([str(Path(ltk.__file__).parents[1]), *sys.path])
    return subprocess.Popen(
        [sys.executable, device_jobs.__file__, *map(str, arguments)],
        stdout=subprocess.PIPE,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path},
    )


def reports(*processes):
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def on_one_device(name):
    function, argument, _ = device_jobs.JOBS[name]
    return device_jobs.numbers(function(argument))


@pytest.mark.parametrize(
    ("name", "axis_type"),
    [
        ("stack", "Explicit"),
        pytest.param("stack", "Auto", marks=slow),
        pytest.param("features", "Explicit", marks=slow),
        pytest.param("batch", "Auto", marks=slow),
        pytest.param("search", "Explicit", marks=slow),
        pytest.param("targets", "Explicit", marks=slow),
        pytest.param("targets", "Auto", marks=slow),
    ],
)
def test_four_devices_give_what_one_gives(name, axis_type):
    (report,) = reports(start("on_four_devices", name, axis_type))
    np.testing.assert_allclose(report["numbers"], on_one_device(name), rtol=1e-6, atol=1e-8)
    if name in ("stack", "features"):
        assert report["share"] < 0.75  # so no device ever holds the whole
    if name == "targets":
        assert report["divides"]
    if name == "search":
        assert report["communicates"]  # its input is replicated, so the starts were divided


@slow
def test_two_processes_each_hold_half_of_the_stack():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    for report in reports(*(start("as_one_of_two_processes", port, rank) for rank in (0, 1))):
        assert report["held"] == len(device_jobs.GRAMS) / 2
        np.testing.assert_allclose(report["numbers"], on_one_device("stack"), rtol=1e-6, atol=1e-8)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux to choose a core")
def test_one_core_keeps_the_lapack_calls_that_it_can_compile():
    (report,) = reports(start("on_one_core"))
    assert report["typed"] == report["calls"] > 0


TASK = np.arange(24) % 3
HINGE = {"loss": losses.Hinge(), "fit_intercept": True}


def bank(X):
    return kernels.make_bank(X, [kernels.Gaussian([0.1, 1]), kernels.Linear()], views="columns")


FITS = {
    "fit_kernel": lambda X, y: ltk.fit_kernel(X @ X.T, y, 1.0, loss=losses.Logistic()),
    "fit_mkl": lambda X, y: ltk.fit_mkl(bank(X).grams(), y, 1.0, **HINGE),
    "fit_mkl, tiled": lambda X, y: ltk.fit_mkl(operators.tiled(bank(X)), y, 1.0, p=2),
    "fit_mkl, low-rank": lambda X, y: ltk.fit_mkl(
        operators.make_feature_map(X, kernels.Gaussian([0.1, 1]), 4).kernels(X), y, 1.0
    ),
    "fit_structured_mkl": lambda X, y: ltk.fit_structured_mkl(
        bank(X).grams(), y, 1.0, constraints.Wedge()
    ),
    "fit_sparse": lambda X, y: ltk.fit_sparse(X, y, 1.0, constraints.Tree([-1, 0, 0, 1])),
    "fit_sparse, with options": lambda X, y: ltk.fit_sparse(
        X,
        y,
        1.0,
        constraints.OverlappingGroups([[0, 1, 2], [2, 3]]),
        covariates=X**2,
        ridge=1.0,
        loss=losses.Poisson(),
    ),
    "fit_mkl_per_target": lambda X, y: ltk.fit_mkl_per_target(bank(X).grams(), X, covariates=y),
    "fit_continuous": lambda X, y: ltk.fit_continuous(kernels.GaussianFamily(0.1, 10), X, y, 1.0),
    "fit_task_mixture": lambda X, y: ltk.fit_task_mixture(X, y, TASK, 1.0, n_tasks=3),
    "fit_task_features": lambda X, y: ltk.fit_task_features(X, y, TASK, 1.0, n_tasks=3, **HINGE),
    "fit_task_clusters": lambda X, y: ltk.fit_task_clusters(X, y, TASK, 1.0, 2, n_tasks=3),
    "fit_kernel_task_features": lambda X, y: ltk.fit_kernel_task_features(X @ X.T, y, TASK, 1.0, 3),
    "fit_new_tasks": lambda X, y: ltk.fit_new_tasks(
        FITS["fit_task_mixture"](X, y), X, y, TASK, 1.0, n_tasks=3
    ),
    "fit_sparse_alternating": lambda X, y: ltk.fit_sparse_alternating(X, y, 1.0),
}


def exported(function):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((24, 4), (24,))]
    leaves = jax.jit(lambda X, y: jax.tree.leaves(function(X, y)))
    found = jax.export.export(leaves, platforms=["cuda", "tpu"])(*arguments)
    assert np.float64 not in [leaf.dtype for leaf in found.out_avals]
    return found.mlir_module()


def float64_arrays(program):
    """Their shapes, but for Python's floats, their pairs, and a table in JAX's TPU `eigh`."""
    shapes = set(re.findall(r"tensor<((?:\d+x)+)f64>", program)) - {"2x3x"}
    return {shape for shape in shapes if math.prod(map(int, shape.split("x")[:-1])) > 2}


@pytest.mark.parametrize(
    "name", [name if name == "fit_mkl" else pytest.param(name, marks=slow) for name in FITS]
)
def test_it_exports_for_cuda_and_tpu_in_float32(name):
    for x64 in (False, True):
        with jax.enable_x64(x64):
            program = exported(FITS[name])
        assert not float64_arrays(program)
        assert not re.findall(r"lapack|precision = \[DEFAULT", program)


def test_float64_is_found_where_it_slips_in():
    assert float64_arrays(exported(lambda X, y: (X * np.ones(4)).astype(X.dtype))) >= {"24x4x"}


@pytest.mark.parametrize(
    ("dtype", "platform", "asked"),
    [
        (np.float32, "cuda", {"HIGHEST"}),
        (np.float32, "tpu", {"HIGHEST"}),
        (np.float32, "cpu", {"HIGHEST", "DEFAULT"}),
        (np.float64, "cpu", {"DEFAULT"}),
    ],
)
def test_the_precision_of_products_is_not_left_to_the_caller(dtype, platform, asked):
    bound = jax.jit(lambda grams, y: ltk.dual.lower_bound(grams, y, 1.0, y))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        traced = bound.trace(np.ones((2, 3, 3), dtype), np.ones(3))
        program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert set(re.findall(r"precision = \[(\w+)", program)) == asked
    assert "bf16" not in program


@slow
@pytest.mark.parametrize("name", ["fit_mkl, tiled", "fit_mkl, low-rank", "fit_structured_mkl"])
def test_float32_products_can_be_batched_and_differentiated(name):
    X = np.random.default_rng(0).normal(size=(2, 24, 4))
    slopes = jax.vmap(jax.grad(lambda X: FITS[name](X, X[:, 0] * X[:, 1]).objective))
    single, double = slopes(X.astype(np.float32)), slopes(X)
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, double, atol=0.03 * np.abs(double).max())


def on_shards(function):
    """With the checks of types that several devices would have."""
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))


@pytest.mark.parametrize(
    "name",
    [name if name == "fit_task_features" else pytest.param(name, marks=slow) for name in FITS],
)
def test_it_is_batched_and_differentiated_in_shard_map(name):
    fits = on_shards(jax.vmap(lambda X, y: device_jobs.summary(FITS[name](X, y)), (None, 0)))
    X, Y = np.ones((24, 4)), np.ones((2, 24))
    assert jax.eval_shape(fits, X, Y).shape == (2,)
    if name != "fit_sparse_alternating":  # which has no derivatives
        slopes = jax.eval_shape(jax.grad(lambda X, Y: fits(X, Y).sum(), (0, 1)), X, Y)
        assert [x.shape for x in slopes] == [X.shape, Y.shape]


@slow
@pytest.mark.parametrize("name", ["fit_continuous", "fit_task_features"])
def test_grad_around_vmap_gives_each_members_derivative(name):
    X, Y = device_jobs.X[:24, :4], np.sign(device_jobs.X[:24, 4:6]).T

    def read(y, X):
        return device_jobs.summary(FITS[name](X, y))

    found = jax.jit(jax.grad(lambda X: jax.vmap(read, (0, None))(Y, X).sum()))(X)
    of_one = jax.jit(jax.grad(read, 1))
    expected = sum(of_one(y, X) for y in Y)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max(), equal_nan=False)


BESIDE_FITS = {
    "choose_kernel": lambda X, y: ltk.tuning.choose_kernel(X, y).gamma,
    "posterior": lambda X, y: ltk.posterior(X @ X.T, y, 1.0, X @ X.T, X @ X.T).covariance,
    "predict": lambda X, y: ltk.fit_sparse(X, X[:, 0], 1.0).predict(X * y[:, None]),
    "predict, continuous": lambda X, y: FITS["fit_continuous"](X, y).predict(X),
    "bank": lambda X, y: bank(X * y[:, None]).grams(),
    "features": lambda X, y: FITS["fit_mkl, low-rank"](X * y[:, None], y).coef,
    "lower_bound": lambda X, y: ltk.dual.lower_bound(bank(X).grams(), y, 1.0, y),
    "max_gamma": lambda X, y: ltk.max_gamma(X, y, constraints.Wedge()),
    "prox": lambda X, y: ltk.penalty.prox(y, constraints.KWedge(2)),
    "search_kernel": lambda X, y: ltk.search_kernel(kernels.GaussianFamily(0.1, 10), X, y).value,
    "path": lambda X, y: ltk.tuning.path(ltk.fit_sparse, [2, 1], X, y).fits[-1].coef,
}


@slow
@pytest.mark.parametrize("name", BESIDE_FITS)
def test_it_works_in_shard_map(name):
    X, Y, function = np.eye(24, 4), np.ones((1, 24)), BESIDE_FITS[name]
    found = jax.eval_shape(on_shards(lambda X, y: function(X, y[0])[None]), X, Y)
    assert found.shape[1:] == jax.eval_shape(function, X, Y[0]).shape


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("fit_kernel", "grad outside"),
        pytest.param("fit_sparse", "grad inside", marks=slow),
        pytest.param("fit_task_features", "grad outside", marks=slow),
        pytest.param("fit_mkl", "values", marks=slow),
    ],
)
def test_shards_give_what_one_device_gives(name, order):
    (report,) = reports(start("in_shard_map", name, order))
    assert np.isfinite(report["expected"]).all()
    np.testing.assert_allclose(report["found"], report["expected"], rtol=1e-6, atol=1e-8)


def test_every_public_fit_is_exported():
    assert {name for name in ltk.__all__ if name.startswith("fit_")} <= set(FITS)
