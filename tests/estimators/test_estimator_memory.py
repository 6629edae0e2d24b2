"""The kernel estimators under a memory budget, and with low-rank kernels."""

import pickle
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from sklearn.base import clone

import ltk_jax as ltk
from ltk_jax._base import padding
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLClassifier,
    MKLRegressor,
    MultiTaskRegressor,
    _base,
    _memory,
    _solving,
)
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.kernels import Gaussian

rng = np.random.default_rng(3)
X, X_NEW = rng.normal(size=(60, 3)), rng.normal(size=(7, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=60)
VIEWS = {"a": [0], "b": [1, 2]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "storage"),
    [({"memory_budget": "0.5MB"}, "tiled"), ({"n_components": 60}, "low-rank")],
)
def test_tiles_and_full_rank_give_the_stored_answer(options, storage, tmp_path):
    stored, model = (
        MKLRegressor(0.1, kernels=Gaussian([0.1, 0.3, 1, 3, 9]), views=VIEWS, **chosen).fit(X, Y)
        for chosen in ({}, options)
    )
    assert (stored.storage_, model.storage_) == ("stored", storage)
    np.testing.assert_allclose(model.weights_, stored.weights_, atol=1e-3)
    for name, part in stored.predict_per_view(X_NEW).items():
        np.testing.assert_allclose(model.predict_per_view(X_NEW)[name], part, atol=1e-3)
    np.testing.assert_allclose(model.learned_kernel(X), stored.learned_kernel(X), atol=1e-2)
    ltk.save(model, tmp_path / "model")
    for copy in ltk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(copy.predict(X_NEW), model.predict(X_NEW))


@pytest.mark.slow
@pytest.mark.parametrize("approximation", ["nystroem", "fourier"])
def test_a_low_rank_classifier_keeps_no_rows_and_follows_its_seed(approximation):
    rows = rng.normal(size=(640, 2))
    labels = np.digitize(np.linalg.norm(rows, axis=1), [0.9, 1.5])
    options = {"kernels": Gaussian([0.5, 2]), "n_components": 40, "approximation": approximation}
    first, again, other = (
        MKLClassifier(**options, random_state=seed).fit(rows[:512], labels[:512])
        for seed in (1, 1, 2)
    )
    assert first.score(rows[512:], labels[512:]) > 0.85  # The largest class has about 0.35.
    assert not hasattr(first, "support_vectors_")
    assert np.array_equal(first.decision_function(rows), again.decision_function(rows))
    assert not np.allclose(first.decision_function(rows), other.decision_function(rows))


@pytest.mark.slow
def test_a_low_rank_estimator_is_tuned_by_gradient():
    model = MKLRegressor(10.0, kernels=Gaussian([0.05]), n_components=20)
    tuned = ltk.tuning.tune_estimator(model, X, Y, max_evaluations=5)
    assert tuned.error < 0.7 * tuned.history[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MKLRegressor(memory_budget="4GB", p=2), r"2\.7 TB.* is 4\.0 GB.*n_components=200,.*any"),
        (MKLRegressor(memory_budget="100MB"), r"200,000 rows needs about 3.*MB"),
        (MKLRegressor(memory_budget="4GB", n_components=2000), "n_components=200,"),
        (ContinuousKernelRegressor(memory_budget=4e9), "needs about .* TB.*n_components"),
        (MKLRegressor(memory_budget="4GB", kernels=Gaussian([1, 2])), "needs about .* TB"),
        (MKLRegressor(memory_budget="4GB", per_target=True), "6 kernels of 200,000 rows"),
        (MultiTaskRegressor(memory_budget="20MB"), "in 1 tasks"),
    ],
)
def test_a_fit_that_cannot_fit_is_refused_before_it_allocates(model, message, monkeypatch):
    monkeypatch.setattr(_base, "find_repeats", None)  # On a long table it takes seconds.
    rows = np.arange(200_000.0)[:, None]
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=message):
            model.fit(rows, rows[:, 0])
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on the address space is Linux's")
def test_the_default_budget_follows_the_cap_on_the_process():
    script = """
import resource, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
from ltk_jax.estimators import MKLRegressor, _memory
cap = int(_memory._host_limit()) - 10**8
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
assert _memory.budget_in_bytes(None) == 0.8 * cap
MKLRegressor(p=2).fit(np.ones((200_000, 2)), np.ones(200_000))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MemoryError: This fit on 200,000 rows needs" in run.stderr


def test_budgets_as_people_write_them():
    sizes = ["4GB", "1.5 gb", "512MiB", 1000, np.inf]
    assert list(map(budget_in_bytes, sizes)) == [4e9, 1.5e9, 2**29, 1000, np.inf]
    for wrong in ["4", "lots", "4,5GB", 0, -1, np.nan]:
        with pytest.raises(ValueError, match="memory_budget must be"):
            budget_in_bytes(wrong)


@pytest.mark.parametrize("name", ltk.estimators.__all__)
def test_every_estimator_honours_its_budget_and_refuses_an_identifier(name):
    cls = getattr(ltk.estimators, name)
    y = np.column_stack([np.exp(Y), Y > 0]) if name.endswith("Survival") else Y > 0
    with pytest.raises(MemoryError, match=r"memory budget is 1\.0 kB"):
        cls(memory_budget="1kB").fit(X, y)
    if name.endswith("Classifier"):
        with pytest.raises(ValueError, match="y has 50,000 classes"):
            cls().fit(np.zeros((50_000, 1)), np.arange(50_000))


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/pod/job", "pod/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_the_default_budget_sees_a_containers_limit(line, file, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}\n")
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("1000000\n")
    monkeypatch.setattr(_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_memory, "_GROUPS_ROOT", tmp_path)
    with jax.default_device(jax.devices("cpu")[0]):
        assert budget_in_bytes(None) == 800_000


@pytest.mark.parametrize(
    ("in_use", "host", "budget"), [(0, 64e9, 16e9), (15e9, 64e9, 4e9), (0, 10e9, 8e9)]
)
def test_the_default_budget_sees_a_busy_accelerator_and_its_host(in_use, host, budget, monkeypatch):
    stats = {"bytes_limit": 20e9, "bytes_in_use": in_use}
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    monkeypatch.setattr(_memory, "default_device", lambda: device)
    monkeypatch.setattr(_memory, "_host_limit", lambda: host)
    assert budget_in_bytes(None) == budget
    stats["bytes_in_use"] = 20e9
    with pytest.raises(MemoryError, match="memory budget is"):
        MKLRegressor().fit(X, Y)


def test_the_shapes_grow_as_the_logarithm_of_the_rows():
    sizes = {padding.round_size(m) for m in range(1, 2049)}
    assert len(sizes) <= 14
    assert all(m <= padding.round_size(m) <= 1.07 * m for m in range(2049, 10**5, 97))


@pytest.mark.parametrize(
    "model", [MKLRegressor(0.1, kernels=Gaussian([0.1, 1, 9])), MultiTaskRegressor(0.1)]
)
def test_a_long_fit_runs_in_short_calls_and_an_interrupted_one_changes_nothing(model, monkeypatch):
    y = np.c_[Y, X[:, 2]]
    before = model.fit(X, y).predict(X)
    monkeypatch.setattr(_solving, "_WORK_OF_A_CALL", 1)
    monkeypatch.setattr(_solving, "_FEWEST_ITERATIONS", 2)
    np.testing.assert_allclose(clone(model).fit(X, y).predict(X), before, atol=5e-3)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_solving, "_joined", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, -y)
    assert np.array_equal(model.predict(X), before)
