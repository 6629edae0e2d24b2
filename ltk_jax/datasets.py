"""The data sets of the literature, as NumPy arrays.

A file is downloaded on first use and checked against its SHA-256 on every use. Files live in the
folder that the environment variable `LTK_JAX_DATA` names, or else in the user's cache. Nothing is
written to a folder that already holds the file, so it may be read-only.

Every loader raises `FileNotFoundError` if a file is missing and cannot be downloaded, and `OSError`
if it is damaged. A damaged file is left as it is.
"""

import gzip
import os
from pathlib import Path

import numpy as np
from scipy.io import loadmat

__all__ = [
    "load_ionosphere",
    "load_liver",
    "load_mnist",
    "load_pima",
    "load_school",
    "load_sonar",
    "load_survey",
    "load_wpbc",
]

_REGISTRY = Path(__file__).with_name("registry.txt")


def _fetch(name: str) -> Path:
    """The path of an intact copy of a file in the registry."""
    import pooch

    folder = Path(os.environ.get("LTK_JAX_DATA") or pooch.os_cache("ltk_jax")).expanduser()
    store = pooch.create(folder, base_url="", retry_if_failed=2)
    store.load_registry(_REGISTRY)
    path, url = folder / name, store.get_url(name)
    if not path.exists():
        try:
            store.fetch(name, progressbar=True)
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                f"{path} is missing, and downloading it failed. Save {url} there, or set "
                f"LTK_JAX_DATA to a folder that holds {name} or can be written to. Cause: {error}"
            ) from error
    elif f"sha256:{pooch.file_hash(str(path))}" != store.registry[name]:
        raise OSError(
            f"{path} is damaged or has been edited: its SHA-256 is not that of {url}. "
            "Move or delete it, and it will be downloaded again."
        )
    return path


def _read_cells(name: str, header_rows: int = 0) -> np.ndarray:
    return np.loadtxt(_fetch(name), dtype=str, delimiter=",", skiprows=header_rows)


def _labelled(
    features: np.ndarray, labels: np.ndarray, positive: str
) -> tuple[np.ndarray, np.ndarray]:
    return features.astype(float), np.where(labels == positive, 1.0, -1.0)


def load_sonar() -> tuple[np.ndarray, np.ndarray]:
    """Sonar returns: X (208, 60), and y = +1 for a metal cylinder, -1 for a rock.

    Credit: Gorman and Sejnowski; UCI Machine Learning Repository.

    >>> X, y = load_sonar()  # doctest: +SKIP
    """
    cells = _read_cells("sonar.csv")
    return _labelled(cells[:, :-1], cells[:, -1], "M")


def load_ionosphere() -> tuple[np.ndarray, np.ndarray]:
    """Radar returns: X (351, 33), and y = +1 for a good return, -1 for a bad one.

    The file's second column is all zero and is dropped.
    Credit: Sigillito and others; UCI Machine Learning Repository.

    >>> X, y = load_ionosphere()  # doctest: +SKIP
    """
    cells = _read_cells("ionosphere.csv")
    return _labelled(np.delete(cells[:, :-1], 1, axis=1), cells[:, -1], "g")


def load_pima() -> tuple[np.ndarray, np.ndarray]:
    """Pima Indians diabetes: X (768, 8), and y = +1 for diabetes, -1 for none.

    Credit: National Institute of Diabetes and Digestive and Kidney Diseases; Smith and others.

    >>> X, y = load_pima()  # doctest: +SKIP
    """
    cells = _read_cells("pima-indians-diabetes.csv")
    return _labelled(cells[:, :-1], cells[:, -1], "1")


def load_liver() -> tuple[np.ndarray, np.ndarray]:
    """BUPA liver disorders: X (345, 6), and y = +1 where the selector is 2, -1 where it is 1.

    The selector is not a diagnosis, but the literature uses it as the label.
    Credit: BUPA Medical Research; Forsyth; UCI Machine Learning Repository.

    >>> X, y = load_liver()  # doctest: +SKIP
    """
    cells = _read_cells("bupa.data", header_rows=1)
    return _labelled(cells[:, :-1], cells[:, -1], "2")


def load_wpbc() -> tuple[np.ndarray, np.ndarray]:
    """Wisconsin prognostic breast cancer: X (194, 33), and y = +1 for recurrence, -1 for none.

    The ID and four rows with a missing value are dropped. The first column, time, leaks the
    outcome; it is kept to match the 33 columns of the SimpleMKL paper.
    Credit: Wolberg, Street and Mangasarian; UCI Machine Learning Repository.

    >>> X, y = load_wpbc()  # doctest: +SKIP
    """
    cells = _read_cells("wpbc.data", header_rows=1)
    cells = cells[(cells != "?").all(axis=1)]
    return _labelled(cells[:, 2:], cells[:, 1], "R")


def _check_split(split: str) -> None:
    if split not in ("train", "test"):
        raise ValueError(f'split must be "train" or "test", not {split!r}.')


def _read_idx(name: str, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(_fetch(name).read_bytes()), np.uint8, offset=header_bytes)


def load_mnist(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Handwritten digits: X (m, 784) of uint8 pixels, row by row, and y (m,) of digits 0 to 9.

    `split` is "train" (m = 60,000) or "test" (m = 10,000). Credit: LeCun, Cortes and Burges.

    >>> X, y = load_mnist("test")  # doctest: +SKIP
    """
    _check_split(split)
    prefix = "train" if split == "train" else "t10k"
    images = _read_idx(f"{prefix}-images-idx3-ubyte.gz", header_bytes=16)
    digits = _read_idx(f"{prefix}-labels-idx1-ubyte.gz", header_bytes=8)
    return images.reshape(-1, 784).copy(), digits.astype(int)


def load_survey(split: str = "train") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The computer survey: X (m, 14), the ratings y from 0 to 10, and each row's person as `task`.

    Each of 180 people rated 16 computers in "train" and 4 more in "test". The columns are a
    constant and 13 attributes coded -1 or +1, with price last.
    Credit: Lenk, DeSarbo, Green and Young 1996.

    >>> X, y, task = load_survey("test")  # doctest: +SKIP
    """
    _check_split(split)
    name, per_person = ("Traindata", 16) if split == "train" else ("Testdata", 4)
    table = loadmat(_fetch("lenk_data.mat"))[name].astype(float, order="C")
    return table[:, :-1].copy(), table[:, -1].copy(), np.arange(len(table)) // per_person


def load_school(
    split: str = "train", partition: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """London schools: X (m, 28), the exam scores y, and each pupil's school as `task`.

    There are 15,362 pupils in 139 schools, and the last column is constant. `partition`, from 0
    to 9, picks one of the literature's ten divisions into "train" and "test", about 3 to 1.
    Credit: Inner London Education Authority; Goldstein 1991.

    >>> X, y, task = load_school("test", partition=3)  # doctest: +SKIP
    """
    _check_split(split)
    if partition not in range(10):
        raise ValueError(f"partition must be a whole number from 0 to 9, not {partition!r}.")
    data = loadmat(_fetch("school_b.mat"), squeeze_me=True)
    parts = loadmat(_fetch(f"school_{int(partition) + 1}_indexes.mat"), squeeze_me=True)
    # The files count from 1.
    rows = parts["tr" if split == "train" else "tst"].astype(int) - 1
    task = np.searchsorted(data["task_indexes"].astype(int) - 1, rows, side="right") - 1
    return data["x"].T[rows].astype(float), data["y"][rows].astype(float), task
