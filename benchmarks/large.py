"""MKL on MNIST where no stack fits in memory: exact in tiles, and low-rank beside scikit-learn.

Each run has a process of its own. Its time includes compiling, and its peak memory is that of the
whole process, with the data.
"""

import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import ltk_jax as ltk
from benchmarks import harness
from ltk_jax import datasets
from ltk_jax.kernels import Gaussian

RANK, RATE, GAMMA = 800, 1.0, 0.01


def _windows(size: int, corners: list[int]) -> list[np.ndarray]:
    pixels = np.arange(784).reshape(28, 28)
    return [pixels[i : i + size, j : j + size].ravel() for i in corners for j in corners]


def _digits(rows: int) -> tuple[np.ndarray, ...]:
    (X, y), (X_test, y_test) = datasets.load_mnist(), datasets.load_mnist("test")
    return X[:rows] / 255, y[:rows], X_test / 255, y_test


def _verdict(result: ltk.MKLResult) -> dict[str, Any]:
    return {
        "kernels": len(result.weights),
        "kept": int(np.count_nonzero(result.weights)),
        "iterations": int(result.n_iter),
        "gap": float(result.gap),
        "certified": bool(result.certified & result.converged),
    }


def exact(rows: int) -> dict[str, Any]:
    """Odd against even, with 20 Gaussians on each of 25 windows of 6 x 6 pixels."""
    X, digits, X_test, test_digits = _digits(rows)
    kind, views = Gaussian(np.geomspace(0.1, 10, 20)), _windows(6, [3, 7, 11, 15, 19])
    bank = ltk.kernels.make_bank(X, kind, views=views, relative=True)
    result = ltk.fit_mkl(ltk.operators.tiled(bank), 2.0 * (digits % 2) - 1, 0.1)
    odd = result.predict(ltk.operators.tiled(bank, X_test)) > 0
    return _verdict(result) | {"accuracy": float(np.mean(odd == test_digits % 2))}


def low_rank(rows: int) -> dict[str, Any]:
    """All ten digits, with a Gaussian on the image and one on each of four 16 x 16 windows."""
    X, digits, X_test, test_digits = _digits(rows)
    views = [slice(None), *_windows(16, [2, 10])]
    feature_map = ltk.operators.make_feature_map(
        X, Gaussian(RATE), RANK, views=views, relative=True
    )
    kernels = feature_map.kernels(X)
    result = ltk.fit_mkl(kernels, np.eye(10)[digits], GAMMA)
    scores = feature_map.predict_per_kernel(kernels.linear_coef(result), X_test).sum(axis=0)
    return _verdict(result) | {"accuracy": float(np.mean(scores.argmax(axis=1) == test_digits))}


def nystroem_ridge(rows: int) -> dict[str, Any]:
    """scikit-learn with the whole image's kernel, at the same total rank."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline

    X, digits, X_test, test_digits = _digits(rows)
    features = Nystroem(gamma=RATE / (2 * X.var(0).sum()), n_components=5 * RANK, random_state=0)
    model = make_pipeline(features, RidgeClassifier(GAMMA, copy_X=False)).fit(X, digits)
    return {"accuracy": model.score(X_test, test_digits)}


def svc(rows: int) -> dict[str, Any]:
    """scikit-learn's exact SVM, with the same kernel."""
    from sklearn.svm import SVC

    X, digits, X_test, test_digits = _digits(rows)
    model = SVC(C=10, gamma=RATE / (2 * X.var(0).sum()), cache_size=1000).fit(X, digits)
    return {"accuracy": model.score(X_test, test_digits)}


def many_rows(rows: int) -> dict[str, Any]:
    """Synthetic: 20 Nyström features for each of 8 columns, of which two matter."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (rows, 8))
    y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 + rng.normal(size=rows)
    kernels = ltk.operators.make_feature_map(X, Gaussian(1.0), 20, views="columns").kernels(X)
    return _verdict(ltk.fit_mkl(kernels, y, rows / 1000, fit_intercept=True))


RUNS = {
    "exact": (exact, 3000),
    "low-rank-small": (low_rank, 6000),
    "low-rank": (low_rank, 60_000),
    "nystroem-ridge": (nystroem_ridge, 60_000),
    "svc": (svc, 60_000),
    "many-rows": (many_rows, 1_000_000),
}


def _measured(run: Callable[[int], dict[str, Any]], rows: int) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", True)
    start = time.perf_counter()
    report = run(rows)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    costs = {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return {"rows": rows, **costs, "peak_bytes": 1024 * usage.ru_maxrss, **report}


if __name__ == "__main__":
    harness.run_studies({name: (_measured, *run) for name, run in RUNS.items()}, "large", __doc__)
