"""The learned kernel and its fit in leaves, beside LightGBM and CatBoost, on real tables.

    taskset -c 0 python -m benchmarks.large_tables [--models ...] TABLE.csv ...

A table's column `target` holds numbers, or text for classes. A shuffled fifth of the rows, and at
most 8,000, is held out. The error is the share that is misclassified, or the mean squared error
over the variance. Times are CPU seconds to read, fit and predict. `ltk` runs twice, and the second
time compiles nothing. `--growth ROWS` gives the time and the peak memory on made-up rows instead.
"""

import argparse
import functools
import resource
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from ltk_jax import datasets
from ltk_jax._learning.learn import learn_kernel
from ltk_jax._leaves.fit import fit_leaves
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.table import Table


def _scores(X: Any, y: np.ndarray, new: Any, *columns: np.ndarray, trees: int = 1) -> np.ndarray:
    weight, basis, level = np.ones(len(y)), np.ones((len(y), 1), np.float32), y.mean(axis=0)
    kernel, gamma = learn_kernel(X, y, weight, basis, *columns)
    y, total = (y - level).astype(np.float32), 0
    for seed in range(trees):
        fit = fit_leaves(kernel, X, y, weight, gamma, basis, seed=seed)
        if fit.gap > 1e-3:
            print(f"The next fit has a gap of {fit.gap:.1e}.")
        total += fit.function(new) + fit.basis_coef
    return level + total / trees


def ltk(X: Any, y: np.ndarray, new: Any, n_classes: int, trees: int = 1) -> np.ndarray:
    names, tables = list(X), [Table.of(x, None) for x in (X, new)]
    coding = Coding.learn(tables[0], names, list(range(len(names))), np.ones(len(X)), True)
    rows, new_rows = (coding(table, names)[0] for table in tables)
    targets = 2 * np.eye(n_classes)[y, int(n_classes == 2) :] - 1 if n_classes else y[:, None]
    scores = _scores(rows, targets, new_rows, coding.is_indicator, coding.source, trees=trees)
    if n_classes > 2:
        return scores.argmax(axis=1)
    return scores[:, 0] > 0 if n_classes else scores[:, 0]


def _categorical(X: pd.DataFrame, new: pd.DataFrame) -> tuple[Any, Any, list[str]]:
    whole, text = pd.concat([X, new]), X.select_dtypes(exclude="number").columns.tolist()
    for name in text:
        whole[name] = whole[name].fillna("missing").astype("category")
    return whole[: len(X)], whole[len(X) :], text


def lightgbm(X: Any, y: np.ndarray, new: Any, n_classes: int) -> np.ndarray:
    """Small steps, until a tenth of the rows says to stop."""
    import lightgbm as peer

    (X, new, _), n = _categorical(X, new), len(X) // 10
    model = (peer.LGBMClassifier if n_classes else peer.LGBMRegressor)(
        n_estimators=3000, learning_rate=0.05, num_leaves=63, colsample_bytree=0.8, verbose=-1
    )
    stop = peer.early_stopping(50, verbose=False)
    return model.fit(X[n:], y[n:], eval_X=X[:n], eval_y=y[:n], callbacks=[stop]).predict(new)


def catboost(X: Any, y: np.ndarray, new: Any, n_classes: int) -> np.ndarray:
    import catboost as peer

    X, new, text = _categorical(X, new)
    kind = peer.CatBoostClassifier if n_classes else peer.CatBoostRegressor
    model = kind(cat_features=text, random_seed=0, verbose=0, allow_writing_files=False)
    return model.fit(X, y).predict(new).ravel()


MODELS = {
    "ltk": ltk,
    "two-trees": functools.partial(ltk, trees=2),
    "lightgbm": lightgbm,
    "catboost": catboost,
}


def measure(model: str, file: Path) -> tuple[float, float]:
    """The error and the seconds."""
    X = pd.read_csv(file).sample(frac=1, random_state=0)
    y, n, n_classes = X.pop("target").to_numpy(), min(len(X) // 5, 8000), 0
    if y.dtype.kind not in "iuf":
        classes, y = np.unique(y, return_inverse=True)
        n_classes = len(classes)
    start = time.process_time()
    found = MODELS[model](X[n:], y[n:], X[:n], n_classes)
    error = np.mean(found != y[:n]) if n_classes else np.mean((found - y[:n]) ** 2) / y[:n].var()
    return float(error), time.process_time() - start


def growth(m: int) -> str:
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(m + 8000, 10))
    f = np.sin(3 * X[:, :1] * X[:, 1:2]) + np.abs(X[:, 2:3] - X[:, 3:4])
    y, start = f[:m] + 0.1 * rng.normal(size=(m, 1)), time.process_time()
    error = np.mean((_scores(X[:m], y, X[m:], np.zeros(10, bool), np.arange(10)) - f[m:]) ** 2)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{m} rows, {X.nbytes / 1e6:.0f} MB: {error:.2g}, {seconds:.0f} s, {peak / 977:.0f} MB"


def mnist() -> str:
    (X, y), (new, truth) = datasets.load_mnist(), datasets.load_mnist("test")
    start, columns = time.process_time(), (np.zeros(784, bool), np.arange(784))
    found = _scores(X, 2 * np.eye(10)[y] - 1, new, *columns).argmax(axis=1)
    return f"MNIST: {np.mean(found == truth):.2%}, {time.process_time() - start:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["ltk", *MODELS])
    parser.add_argument("--growth", type=int)
    parser.add_argument("--mnist", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for file in options.tables:
        for model in options.models:
            error, seconds = measure(model, file)
            print(f"{file.name.split('.')[0]:16} {model:9} {error:.5f} {seconds:6.1f}", flush=True)
    if options.mnist:
        print(mnist())
    if options.growth:
        print(growth(options.growth))
