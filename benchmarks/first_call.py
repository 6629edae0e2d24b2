"""First calls, each in a new process: with an empty cache, and with the one that it leaves.

A peer's whole time stands beside them. With `--against`, the same calls are also made with the
package in another checkout.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness

_SCRIPT = """
import json, time, jax, numpy as np, ltk_jax as ltk
from sklearn import datasets, kernel_ridge, linear_model, model_selection, svm
jax.config.update("jax_enable_x64", True)
X, y = (x[:256] for x in datasets.load_diabetes(return_X_y=True))
X, y, rates = X / X.std(axis=0), (y - y.mean()) / y.std(), np.geomspace(0.003, 1, 5)
grams = np.exp(-np.geomspace(0.003, 1, 20)[:, None, None] * ((X[:, None] - X) ** 2).sum(axis=2))
MKL, search = ltk.estimators.MKLRegressor, model_selection.GridSearchCV
Ridge = kernel_ridge.KernelRidge
wall, cpu = time.perf_counter(), time.process_time()
jax.block_until_ready({call})
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
"""
_GRID = 'search(Ridge(kernel="rbf"), {"alpha": 10 * rates, "gamma": rates}).fit(X, y).predict(X)'
# Our call, and what a user of scikit-learn would run in its place.
CALLS = {
    "fit_kernel": (
        "ltk.fit_kernel(grams[9], y, 1.0)",
        'Ridge(kernel="precomputed").fit(grams[9], y)',
    ),
    "fit_mkl": ("ltk.fit_mkl(grams, y, 1.0)", _GRID),
    "fit_mkl, hinge": (
        "ltk.fit_mkl(grams, np.sign(y), 1.0, loss=ltk.losses.Hinge(), fit_intercept=True)",
        'search(svm.SVC(), {"C": 100 * rates, "gamma": rates}).fit(X, y > 0)',
    ),
    "fit_continuous": (
        "ltk.fit_continuous(ltk.kernels.GaussianFamily(0.003, 1), X, y, 1.0)",
        _GRID,
    ),
    "fit_sparse": ("ltk.fit_sparse(X, y, 20.0)", "linear_model.Lasso(20 / 512).fit(X, y)"),
    "fit_task_features": ("ltk.fit_task_features(X, y, np.arange(256) % 8, 1.0)", None),
    "MKLRegressor, given kernels and alpha": (
        "MKL(1.0, kernels=ltk.kernels.Gaussian(10 * rates)).fit(X, y).predict(X)",
        _GRID,
    ),
    "MKLRegressor, default": ("MKL().fit(X, y).predict(X)", _GRID),
}


def _seconds(call: str, checkout: Path, caches: list[Path]) -> dict[str, float]:
    settings = os.environ | {"PYTHONPATH": str(checkout)}
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    command, runs = [sys.executable, "-c", _SCRIPT.replace("{call}", call)], []
    for cache in caches:
        settings["LTK_JAX_CACHE"] = str(cache)
        runs.append(json.loads(subprocess.check_output(command, cwd=checkout, env=settings)))
    return dict(zip(("wall", "cpu"), map(statistics.median, zip(*runs, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of the project")
    parser.add_argument("--repeats", type=int, default=3, help="processes behind each median")
    parser.add_argument("--output", type=Path, default=harness.RESULTS / "first-call.json")
    options, here, found = parser.parse_args(), Path(__file__).parents[1], {}
    for name, (ours, peer) in CALLS.items():
        with tempfile.TemporaryDirectory() as folder:
            caches = [Path(folder, str(turn)) for turn in range(options.repeats)]
            found[name] = times = {x: _seconds(ours, here, caches) for x in ("ours", "cached")}
            if peer:
                times["peer"] = _seconds(peer, here, caches[:1])
            if options.against:
                empty = [cache / "against" for cache in caches]
                times["against"] = _seconds(ours, options.against.resolve(), empty)
        print(
            name,
            *(f"{k}: {x['wall']:.2f} s, {x['cpu']:.2f} CPU s" for k, x in times.items()),
            sep="; ",
        )
    harness.write(options.output, found)


if __name__ == "__main__":
    main()
