"""`save` and `load`: the same predictions, the format, and what happens when things go wrong."""

import dataclasses
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ltk_jax as ltk
from ltk_jax import constraints, kernels
from ltk_jax.estimators import (
    ContinuousKernelRegressor,
    MKLClassifier,
    MultiTaskRegressor,
    StructuredSparseRegressor,
)

VERSION_1 = Path(__file__).with_name("data") / "version_1" / "mixed.ltk"
rng = np.random.default_rng(4)
TABLE = pd.DataFrame(rng.normal(size=(24, 3)), columns=["größe", "cost_$", 'a "b"\n'])
X, Y = TABLE.to_numpy(), np.sin(TABLE["größe"].to_numpy())


class Decay(constraints.Constraint):
    rate: float

    def inequalities(self, n):
        return self.rate * np.eye(n - 1, n) - np.eye(n - 1, n, 1), None


def cauchy(omega, x, t):
    return 1 / (1 + omega[0] * jnp.sum((x - t) ** 2))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my model é.ltk"


@pytest.fixture
def result():
    return ltk.fit_sparse(X, Y, 1.0)


def rewritten(file, name, change):
    """Change one member of the archive, leaving its checksums right."""
    with zipfile.ZipFile(file) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(file, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def with_manifest(file, **changes):
    rewritten(file, "manifest.json", lambda text: json.dumps(json.loads(text) | changes))


@pytest.mark.slow
def test_models_predict_identically_in_a_new_process(file):
    tasks = TABLE.assign(task=["ä", "b"] * 12)
    labels = pd.Series(np.where(Y > 0, "ja", "nein"))
    models = [
        (MKLClassifier(views={"v": ["größe"], "w": slice(1, 3)}).fit(TABLE, labels), X),
        (ContinuousKernelRegressor().fit(TABLE, Y), X),
        (StructuredSparseRegressor(constraint=constraints.Wedge()).fit(TABLE, Y), X),
        (MultiTaskRegressor(task_column="task").fit(tasks, Y), tasks.to_numpy()),
    ]
    ltk.save(models, file)
    script = """
import sys, pandas, ltk_jax as ltk
predictions = [
    getattr(model, "decision_function", model.predict)(
        pandas.DataFrame(X, columns=model.feature_names_in_)
    )
    for model, X in ltk.load(sys.argv[1])
]
ltk.save(predictions, sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, file], check=True)
    for (model, rows), found in zip(models, ltk.load(file), strict=True):
        table = pd.DataFrame(rows, columns=model.feature_names_in_)
        assert np.array_equal(getattr(model, "decision_function", model.predict)(table), found)


def test_a_result_comes_back_as_the_same_pytree(file, result):
    ltk.save(result, file)
    loaded = ltk.load(str(file))
    assert jax.tree.structure(loaded) == jax.tree.structure(result)
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(result), strict=True):
        assert isinstance(new, jax.Array)
        assert new.dtype == old.dtype
        assert np.array_equal(new, old)
    assert np.array_equal(loaded.predict(X), result.predict(X))


def test_every_public_result_class_can_be_saved(file):
    classes = [c for c in vars(ltk).values() if isinstance(c, type) and dataclasses.is_dataclass(c)]
    blanks = [cls(**{field.name: 1 for field in dataclasses.fields(cls)}) for cls in classes]
    ltk.save(blanks, file)
    assert len(classes) >= 10
    assert ltk.load(file) == blanks


def test_options_of_every_kind(file):
    values = {
        1: (None, True, 10**30, -np.inf, "\ud800 é", range(3), slice(None, 4), np.float32(0.1)),
        ("key", 2): [ltk.Status.STALLED, ltk.tasks.Schatten(2), kernels.Polynomial([2, 3])],
        "family": kernels.GaussianFamily(0.1, 1, blocks=["a", "b"]),
    }
    groups = constraints.Groups(["b", "a", "b"], constraints.Polyhedron(scipy.sparse.eye(2) * 2.0))
    ltk.save([values, groups, np.random.RandomState(5), np.array([[1, "a"]], object)], file)
    loaded, loaded_groups, generator, objects = ltk.load(file)
    assert repr(loaded) == repr(values)
    assert loaded_groups._n_weights(3) == 2
    assert jax.tree.structure(loaded_groups) == jax.tree.structure(groups)
    assert generator.rand() == np.random.RandomState(5).rand()
    assert objects.tolist() == [[1, "a"]]


def test_a_users_function_and_class_are_asked_for_by_name(file):
    ltk.save([kernels.Family(cauchy, 0.1, 1.0), Decay(0.5)], file)
    with pytest.raises(ValueError, match="needs Decay, cauchy: a file holds no code"):
        ltk.load(file)
    with pytest.raises(ValueError, match="needs cauchy:"):
        ltk.load(file, needs=[Decay])
    family, decay = ltk.load(file, needs={"cauchy": cauchy, "Decay": Decay})
    assert (family.fn, type(decay), decay.rate) == (cauchy, Decay, 0.5)
    with pytest.raises(TypeError, match="different things named <lambda>"):
        ltk.save([lambda: 1, lambda: 2], file)


def test_a_file_of_version_1_still_opens():
    saved = ltk.load(VERSION_1)
    model, table = saved["estimator"], pd.DataFrame(saved["X"], columns=["a", "b"])
    np.testing.assert_allclose(model.decision_function(table), saved["scores"], atol=1e-12)
    assert model.predict(table).tolist() == ["no", "no", "no", "yes", "yes", "yes"]
    assert model.status_ is ltk.Status.CONVERGED
    np.testing.assert_allclose(saved["result"].predict([[2, 7]]), [4], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, r"version 3 of the format.*Upgrade ltk_jax"),
        ({"content": {"object": ["Tweedie", {}, {}]}}, "intact, but holds Tweedie.*later release"),
        ({"content": {"object": ["Hinge", {"margin": 2}, {}]}}, r"intact, but holds Hinge\.margin"),
        ({"content": {"quaternion": [1, 0, 0, 0]}}, "intact, but holds quaternion"),
        ({"content": {"status": "INTERRUPTED"}}, "intact, but holds INTERRUPTED"),
    ],
)
def test_a_file_from_a_later_release_is_not_called_damaged(file, changes, message):
    ltk.save(None, file)
    with_manifest(file, **changes)
    with pytest.raises(ValueError, match=message):
        ltk.load(file)


def test_a_lack_of_memory_is_not_called_damage(file, monkeypatch):
    def fail(*arguments, **options):
        raise MemoryError("Unable to allocate")

    ltk.save(np.ones(3), file)
    monkeypatch.setattr("numpy.load", fail)
    with pytest.raises(MemoryError):
        ltk.load(file)


def test_every_truncation_and_no_changed_byte_goes_unnoticed(file):
    model = {"loss": ltk.losses.Huber(2.0), "coef": np.arange(5.0)}
    ltk.save(model, file)
    whole = file.read_bytes()
    for place in range(len(whole)):
        file.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="truncated or damaged"):
            ltk.load(file)
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 255]) + whole[place + 1 :])
        try:
            outcome = repr(ltk.load(file))
        except ValueError as error:
            outcome = str(error)
        assert outcome == repr(model) or "truncated or damaged" in outcome


@pytest.mark.parametrize(
    "name",
    [
        "Path.home",
        "fit_mkl",
        "os",
        {"sklearn": "datasets.load_files"},
        {"sklearn": "pipeline.Parallel"},
    ],
)
def test_a_file_can_name_only_listed_classes(file, name):
    ltk.save(None, file)
    with_manifest(file, content={"object": [name, {}, {}]})
    with pytest.raises(ValueError, match="which is unknown here"):
        ltk.load(file)


def test_a_pickled_array_is_not_opened(file):
    ltk.save(np.ones(1), file)
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    rewritten(file, "arrays/0.npy", lambda _: pickled.getvalue())
    with pytest.raises(ValueError, match="allow_pickle"):
        ltk.load(file)


@pytest.mark.parametrize("step", ["numpy.save", "os.fsync", "os.replace"])
def test_a_failed_save_leaves_the_old_file_whole(file, step, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("No space left on device")

    ltk.save("old", file)
    with pytest.raises(TypeError, match=r"model\['a'\]\[1\] is a object"):
        ltk.save({"a": [1, object()]}, file)
    monkeypatch.setattr(step, fail)
    with pytest.raises(OSError, match="No space"):
        ltk.save(np.ones(3), file)
    assert ltk.load(file) == "old"
    assert os.listdir(file.parent) == [file.name]


def test_saving_keeps_a_link_and_its_permissions(file):
    ltk.save("old", file)
    file.chmod(0o600)
    (link := file.with_name("latest")).symlink_to(file)
    ltk.save("new", link)
    assert (link.is_symlink(), ltk.load(file), file.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_misuse_is_explained(file, result):
    with pytest.raises(TypeError, match="the model and then a path"):
        ltk.save(file, result)
    with pytest.raises(FileNotFoundError, match=r"the folder .* does not exist"):
        ltk.save(result, file / "inside")
    with pytest.raises(FileNotFoundError):
        ltk.load(file)
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(lambda x: ltk.save(x, file))(1.0)
