"""A small file cannot make `load` allocate much."""

import io
import json
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import ltk_jax as ltk

LARGE = 10**8
FIRST, SECOND = {"numpy": 0}, {"numpy": 1}
OVER_THE_LIMIT = "claims more memory than the limit of .* raise max_bytes"


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def header(shape, dtype="<f8"):
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


def write(file, content, members, compression=zipfile.ZIP_STORED):
    manifest = {"format": "ltk_jax", "version": 2, "needs": [], "content": content}
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        for number, member in enumerate(members):
            archive.writestr(f"arrays/{number}.npy", member)
    return file


def sparse(layout, shape, blocksize=None):
    return {"sparse": [layout, FIRST, {"tuple": [SECOND, SECOND]}, {"tuple": shape}, blocksize]}


def packed_table():
    stream = pl.select(pl.zeros(LARGE // 2, pl.Boolean)).write_ipc(None, compression="zstd")
    return npy(np.frombuffer(stream.getvalue(), np.uint8))


def assert_refused(file, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            ltk.load(file)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        sparse("csr_array", [LARGE, 2]),
        sparse("csr_matrix", [10**15, 2]),
        sparse("csc_array", [2, LARGE]),
        sparse("lil_matrix", [LARGE // 100, 2]),
        sparse("dia_array", [LARGE, LARGE]),
        sparse("bsr_array", [10**4, 10**4], [10**4, 10**4]),
        {"object": ["Polyhedron", {"A": sparse("coo_array", [LARGE, 2])}, {}]},
        {"object": ["DAG", {"edges": [[0, LARGE // 10]]}, {}]},
        {"object": ["Groups", {"labels": {"range": [0, LARGE, 1]}}, {}]},
        {"objects": [[LARGE], {"range": [0, LARGE, 1]}]},
    ],
    ids=lambda content: str(content)[:24],
)
def test_a_shape_is_counted_before_it_is_built(content, tmp_path):
    members = [npy(np.ones(1)), npy(np.ones(1, int))]
    assert_refused(write(tmp_path / "file", content, members), OVER_THE_LIMIT)


@pytest.mark.parametrize(
    ("content", "member", "message"),
    [
        (FIRST, header((LARGE // 4,)), "claims 200,000,000 bytes, but holds 0"),
        (FIRST, header((10**15,)), "but holds 0"),
        (FIRST, header((1,)) + bytes(16), "but holds 16"),
        (FIRST, header((LARGE, 0)), OVER_THE_LIMIT),
        (FIRST, header((LARGE,), "|V0"), OVER_THE_LIMIT),
        ({"dtype": FIRST}, header((0,), f"<U{LARGE}"), OVER_THE_LIMIT),
        ([FIRST] * 1000, npy(np.ones(10**4)), OVER_THE_LIMIT),
        ({"tuple": FIRST}, header((10**6, 0)), "must list its items"),
        ({"polars": ["Series", {"bytes": FIRST}]}, packed_table(), OVER_THE_LIMIT),
        (
            {"pandas": ["Index", ["extension", FIRST, f"U{LARGE}"], None, None]},
            npy(np.ones(1)),
            "not a dtype of pandas",
        ),
    ],
    ids=range(10),
)
def test_an_array_is_held_to_what_the_file_holds(content, member, message, tmp_path):
    assert_refused(write(tmp_path / "file", content, [member]), message)


def test_compressed_members_count_as_unpacked(tmp_path):
    file, zeros = tmp_path / "file", [npy(np.zeros(5 * 10**6))]
    assert_refused(write(file, FIRST, zeros, zipfile.ZIP_DEFLATED), OVER_THE_LIMIT)
    assert ltk.load(file, max_bytes=5e7).shape == (5 * 10**6,)
    assert_refused(write(file, [[]] * 400_000, [], zipfile.ZIP_DEFLATED), OVER_THE_LIMIT)
    assert_refused(write(file, None, [], zipfile.ZIP_BZIP2), "unknown compression")


def test_content_that_nests_without_end_is_a_value_error(tmp_path):
    start = '{"format": "ltk_jax", "version": 2, "needs": [], "content": '
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("manifest.json", start + "[" * 3000 + "]" * 3000 + "}")
    assert_refused(tmp_path / "file", "RecursionError")


def test_the_limit_can_be_raised_and_lowered(tmp_path):
    ltk.save(scipy.sparse.csr_array((5 * 10**6, 3)), file := tmp_path / "file")
    assert_refused(file, OVER_THE_LIMIT)
    assert ltk.load(file, max_bytes=10**8).shape == (5 * 10**6, 3)
    ltk.save(np.ones(1000), file)
    with pytest.raises(ValueError, match="limit of 5,000 bytes"):
        ltk.load(file, max_bytes=5000)
    for wrong in ("1GB", 0, np.nan):
        with pytest.raises(ValueError, match="max_bytes must be"):
            ltk.load(file, max_bytes=wrong)


def test_what_a_file_does_hold_is_within_the_default_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("ltk_jax._io.saving._FREE_BYTES", 0)
    flags, wide = np.ones(10**5, bool), scipy.sparse.eye_array(3, 2**30, format="coo").tocsr()
    for value in (pd.DataFrame({"a": flags}), pl.DataFrame({"a": flags}), wide):
        ltk.save(value, file := tmp_path / "file")
        assert ltk.load(file).shape == value.shape
