"""Everything that is saved has a stable name, and earlier releases' files open whole."""

import dataclasses
import json
import zipfile

import numpy as np
import pytest
import version_1_files as old
import version_2_files

import ltk_jax as ltk
from ltk_jax._io import names

ESTIMATORS = [name for name in old.CASES if name.startswith(("mkl", "cont", "sparse", "tasks"))]


def assert_holds(found, expected, where):
    """`found` has all of `expected`. It may have gained keys since."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for j, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{where}[{j}]")
    elif np.asarray(expected).dtype.kind == "f":
        # Nyström features of a singular kernel carry the root of the rounding.
        np.testing.assert_allclose(found, expected, 1e-9, 1e-7, err_msg=where, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=where)


def unnamed(file):
    """The attributes of the library's objects in a file that `names.SCHEMAS` lacks."""
    found = []

    def note(node):
        match node:
            case {"object": [str(name), _, others]}:
                found.extend(f"{name}.{attribute}" for attribute in others)
        return node

    with zipfile.ZipFile(file) as archive:
        json.loads(archive.read("manifest.json"), object_hook=note)
    return found


@pytest.mark.parametrize("name", old.CASES)
def test_a_file_of_version_1_predicts_as_it_did_and_can_be_saved_again(name, tmp_path):
    saved, outputs = ltk.load(old.FOLDER / f"{name}.ltk", old.NEEDS), old.CASES[name][1]
    assert_holds(outputs(saved["model"]), saved["outputs"], name)
    ltk.save(saved["model"], file := tmp_path / "again.ltk")
    assert_holds(outputs(ltk.load(file, old.NEEDS)), saved["outputs"], name)
    assert unnamed(file) == []


@pytest.mark.parametrize("name", version_2_files.CASES)
def test_a_file_of_version_2_predicts_as_it_did_and_can_be_saved_again(name, tmp_path):
    saved = ltk.load(version_2_files.FOLDER / f"{name}.ltk")
    outputs = version_2_files.CASES[name][1]
    ltk.save(saved["model"], file := tmp_path / "again.ltk")
    for model in saved["model"], ltk.load(file):
        assert_holds(outputs(model), saved["outputs"], name)
    assert unnamed(file) == []


@pytest.mark.parametrize("name", names.SCHEMAS)
def test_every_declared_attribute_has_a_name(name):
    schema = names.SCHEMAS[name]
    cls, attributes = schema.cls, {field.attribute for field in schema.fields.values()} - {None}
    if hasattr(cls, "get_params"):
        assert {x for x in attributes if not x.endswith("_")} == set(cls().get_params())
    elif dataclasses.is_dataclass(cls):
        assert attributes == {field.name for field in dataclasses.fields(cls) if field.init}
    else:
        assert attributes == set(cls._fields)
    assert names.name_of(cls) == name


def test_every_public_class_has_a_name():
    modules = [ltk, ltk.losses, ltk.kernels, ltk.constraints, ltk.tasks, ltk.tuning, ltk.estimators]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    concrete = [cls for cls in public if dataclasses.is_dataclass(cls)]
    assert len(concrete) > 40
    assert [cls for cls in concrete if names.name_of(cls) is None] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_attribute_that_a_fit_sets_has_a_name(name, tmp_path):
    fit, outputs = old.CASES[name]
    ltk.save(model := fit(), file := tmp_path / "model.ltk")
    assert unnamed(file) == [], "Add these to ltk_jax/_io/names.py"
    loaded = ltk.load(file)
    assert vars(loaded).keys() == vars(model).keys()
    assert_holds(outputs(loaded), outputs(model), name)


def test_fields_can_be_renamed_added_and_retired():
    schema = names.Schema(
        "",
        "alpha",
        names.Field("width_", "_width_"),
        names.Field("retired_", None),
        names.Field("ridge", "ridge", 0.0),
        names.Field("rate_", "_rate_", lambda saved: 1 / saved["retired_"]),
    )
    state = {"alpha": 1, "_width_": 2, "ridge": 0.0, "_rate_": 0.25}
    assert schema.attributes({"alpha": 1, "width_": 2, "retired_": 4}) == state
    assert schema.attributes({"alpha": 1}) == {"alpha": 1, "ridge": 0.0}
    fields, others = schema.split(state | {"note": "mine"})
    assert (schema.attributes(fields), others) == (state, {"note": "mine"})
