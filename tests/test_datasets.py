"""The loaders: downloads from a server on loopback, and the real files where they are at hand."""

import functools
import hashlib
import http.server
import os
import threading
import types
from pathlib import Path

import numpy as np
import pytest

from ltk_jax import datasets

SONAR = b"0.5,1,M\n0.25,2,R\n"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A folder served on loopback, and the user's; the registry points at that server alone."""
    served, local = tmp_path / "served", tmp_path / "my data"
    served.mkdir()
    (served / "sonar.csv").write_bytes(SONAR)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/sonar.csv"
        registry = tmp_path / "registry.txt"
        registry.write_text(f"sonar.csv sha256:{hashlib.sha256(SONAR).hexdigest()} {url}\n")
        monkeypatch.setattr(datasets, "_REGISTRY", registry)
        monkeypatch.setenv("LTK_JAX_DATA", str(local))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
        yield served, local
        server.shutdown()


def test_downloads_once_with_progress(folders, capsys):
    served, local = folders
    X, y = datasets.load_sonar()
    assert (X.tolist(), y.tolist()) == ([[0.5, 1], [0.25, 2]], [1, -1])
    assert "100%" in capsys.readouterr().err
    (served / "sonar.csv").unlink()
    os.utime(local, (0, 0))
    np.testing.assert_array_equal(datasets.load_sonar()[0], X)
    assert local.stat().st_mtime == 0, "nothing is written, so the folder may be read-only"


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(SONAR[:5])])
def test_a_failed_download_names_the_file_and_leaves_nothing(folders, spoil):
    served, local = folders
    spoil(served / "sonar.csv")
    with pytest.raises(FileNotFoundError, match=r"sonar\.csv is missing.*LTK_JAX_DATA"):
        datasets.load_sonar()
    assert not list(local.iterdir())


def test_a_download_is_tried_again(folders, monkeypatch):
    file = folders[0] / "sonar.csv"
    file.write_bytes(SONAR[:5])
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: file.write_bytes(SONAR))
    assert datasets.load_sonar()[1].tolist() == [1, -1]


def test_a_damaged_file_is_named_and_kept(folders):
    _, local = folders
    local.mkdir()
    (local / "sonar.csv").write_bytes(b"my own edits")
    with pytest.raises(OSError, match=r"sonar\.csv is damaged"):
        datasets.load_sonar()
    assert (local / "sonar.csv").read_bytes() == b"my own edits"


def test_an_unknown_split_is_refused():
    with pytest.raises(ValueError, match='"train" or "test"'):
        datasets.load_mnist("validation")


needs_data = pytest.mark.skipif(
    not os.environ.get("LTK_JAX_DATA"), reason="LTK_JAX_DATA does not name a folder of data"
)


@needs_data
@pytest.mark.parametrize(
    ("load", "shape", "positives"),
    [
        (datasets.load_sonar, (208, 60), 111),
        (datasets.load_ionosphere, (351, 33), 225),
        (datasets.load_pima, (768, 8), 268),
        (datasets.load_liver, (345, 6), 200),
        (datasets.load_wpbc, (194, 33), 46),
    ],
)
def test_uci_sets_have_their_known_sizes(load, shape, positives):
    X, y = load()
    assert X.shape == shape
    assert (X.std(axis=0) > 0).all()
    assert ((y == 1).sum(), (y == -1).sum()) == (positives, len(X) - positives)


@needs_data
@pytest.mark.parametrize(
    ("split", "rows", "first"), [("train", 60_000, [5, 0, 4, 1]), ("test", 10_000, [7, 2, 1, 0])]
)
def test_mnist(split, rows, first):
    X, y = datasets.load_mnist(split)
    assert (X.shape, y.shape, y[:4].tolist()) == ((rows, 784), (rows,), first)
    assert (X[:, 0].max(), X.max()) == (0, 255)


@pytest.mark.parametrize("partition", [-1, 10, 1.5, "3"])
def test_an_unknown_partition_is_refused(partition):
    with pytest.raises(ValueError, match="from 0 to 9"):
        datasets.load_school(partition=partition)


@needs_data
@pytest.mark.parametrize(("split", "per_person"), [("train", 16), ("test", 4)])
def test_survey(split, per_person):
    X, y, task = datasets.load_survey(split)
    assert X.shape == (180 * per_person, 14)
    assert (np.bincount(task) == per_person).all()
    assert (X[:, 0] == 1).all()
    assert (np.abs(X) == 1).all()
    assert (y.min(), y.max()) == (0, 10)
    assert len(np.unique(X, axis=0)) == per_person, "all rated the same computers"


@needs_data
@pytest.mark.parametrize("partition", [0, 9])
def test_school(partition):
    parts = [datasets.load_school(split, partition) for split in ("train", "test")]
    X, y, task = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    assert (X.shape, y.min(), y.max()) == ((15_362, 28), 1, 70)
    assert (X[:, -1] == 1).all()
    shares = np.bincount(parts[0][2]) / np.bincount(task)
    assert len(shares) == 139
    assert (np.abs(shares - 0.75) < 0.05).all()
    # These columns describe the school, so they would vary if a row had the wrong task.
    assert len(np.unique(np.c_[task, X[:, 21:]], axis=0)) == 139
