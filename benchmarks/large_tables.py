"""The default estimators beside LightGBM and CatBoost, on real tables.

    taskset -c 0 python -m benchmarks.large_tables [--models ...] TABLE.csv ...

A table's column `target` holds numbers, or text for classes. A shuffled fifth of the rows, and at
most 8,000, is held out. The error is the share that is misclassified, or the mean squared error
over the variance. Times are CPU seconds to fit and predict, or with an accelerator those that pass.
`ltk` runs twice: with `LTK_JAX_CACHE=off`, it compiles the first time only. `--growth ROWS` gives
the time and the peak memory on made-up rows instead.
"""

import argparse
import resource
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from benchmarks.tables import preparation
from ltk_jax import datasets
from ltk_jax.estimators import MKLClassifier, MKLRegressor

Fitted = tuple[Any, Any]  # a model, and the new rows as it takes them
CLOCK = time.process_time if jax.default_backend() == "cpu" else time.perf_counter


def ltk(X: Any, y: np.ndarray, new: Any, n_classes: int) -> Fitted:
    return (MKLClassifier if n_classes else MKLRegressor)(progress=False).fit(X, y), new


def _categorical(X: pd.DataFrame, new: pd.DataFrame) -> tuple[Any, Any, list[str]]:
    whole, text = pd.concat([X, new]), X.select_dtypes(exclude="number").columns.tolist()
    for name in text:
        whole[name] = whole[name].fillna("missing").astype("category")
    return whole[: len(X)], whole[len(X) :], text


def lightgbm(X: Any, y: np.ndarray, new: Any, n_classes: int) -> Fitted:
    """Small steps, until a tenth of the rows says to stop."""
    import lightgbm as peer

    (X, new, _), n = _categorical(X, new), len(X) // 10
    model = (peer.LGBMClassifier if n_classes else peer.LGBMRegressor)(
        n_estimators=3000, learning_rate=0.05, num_leaves=63, colsample_bytree=0.8, verbose=-1
    )
    stop = peer.early_stopping(50, verbose=False)
    return model.fit(X[n:], y[n:], eval_X=X[:n], eval_y=y[:n], callbacks=[stop]), new


def catboost(X: Any, y: np.ndarray, new: Any, n_classes: int) -> Fitted:
    import catboost as peer

    X, new, text = _categorical(X, new)
    kind = peer.CatBoostClassifier if n_classes else peer.CatBoostRegressor
    model = kind(cat_features=text, random_seed=0, verbose=0, allow_writing_files=False)
    return model.fit(X, y), new


def xrfm(X: Any, y: np.ndarray, new: Any, n_classes: int) -> Fitted:
    """On coded and standardised columns, with a tenth of the rows to validate."""
    import xrfm as peer

    coding, n = preparation(X).fit(X), len(X) // 10
    X, new = (coding.transform(x).astype(np.float32) for x in (X, new))
    model = peer.xRFM(device="cpu", max_leaf_size=10_000, verbose=False, random_state=0)
    if n_classes:
        return model.fit(X[n:], y[n:], X[:n], y[:n]), new
    mean, deviation = y.mean(), y.std()
    y = ((y - mean) / deviation).astype(np.float32)[:, None]
    model.fit(X[n:], y[n:], X[:n], y[:n])
    return SimpleNamespace(predict=lambda rows: mean + deviation * model.predict(rows)), new


MODELS = {"ltk": ltk, "lightgbm": lightgbm, "catboost": catboost, "xrfm": xrfm}


def measure(name: str, file: Path) -> str:
    """The error and the seconds; then the log loss, or the coverage of 90% intervals."""
    X = pd.read_csv(file).sample(frac=1, random_state=0)
    y, n, n_classes = X.pop("target").to_numpy(), min(len(X) // 5, 8000), 0
    if y.dtype.kind not in "iuf":
        classes, y = np.unique(y, return_inverse=True)
        n_classes = len(classes)
    truth, start = y[:n], CLOCK()
    model, new = MODELS[name](X[n:], y[n:], X[:n], n_classes)
    found, seconds = model.predict(new).ravel(), CLOCK() - start
    if n_classes:
        loss = log_loss(truth, model.predict_proba(new), labels=range(n_classes))
        return f"{np.mean(found != truth):.5f} {seconds:6.1f} s, log loss {loss:.4f}"
    line = f"{np.mean((found - truth) ** 2) / truth.var():.5f} {seconds:6.1f} s"
    if name != "ltk":
        return line
    lower, upper = model.predict_interval(new)
    return f"{line}, coverage {np.mean((lower <= truth) & (truth <= upper)):.3f}"


def growth(m: int) -> str:
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(m + 8000, 10))
    f = np.sin(3 * X[:, 0] * X[:, 1]) + np.abs(X[:, 2] - X[:, 3])
    y, start = f[:m] + 0.1 * rng.normal(size=m), CLOCK()
    model = MKLRegressor(progress=False).fit(X[:m], y)
    error = np.mean((model.predict(X[m:]) - f[m:]) ** 2)
    seconds, peak = CLOCK() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    used = f"{seconds:.0f} s, {peak / 977:.0f} MB"
    return f"{m} rows, {X.nbytes / 1e6:.0f} MB: error {error:.2g}, gap {model.gap_:.1e}, {used}"


def mnist() -> str:
    train, test = datasets.load_mnist(), datasets.load_mnist("test")
    start = CLOCK()
    accuracy = MKLClassifier(progress=False).fit(*train).score(*test)
    return f"MNIST: {accuracy:.2%}, {CLOCK() - start:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path)
    usual = ["ltk", "ltk", "lightgbm", "catboost"]
    parser.add_argument("--models", nargs="+", choices=MODELS, default=usual)
    parser.add_argument("--growth", type=int)
    parser.add_argument("--mnist", action="store_true")
    options = parser.parse_args()
    for file in options.tables:
        for model in options.models:
            print(f"{file.name.split('.')[0]:16} {model:9} {measure(model, file)}", flush=True)
    if options.mnist:
        print(mnist())
    if options.growth:
        print(growth(options.growth))
