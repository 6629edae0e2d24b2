"""The default MKL estimators on raw tables, beside tuned and boosted peers on prepared ones.

A table is a CSV file with a column `target`, which is text for classes. Its error is the share of
wrong labels, or the mean squared error over the variance, on three shuffled folds.
"""

import argparse
import importlib.util
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from benchmarks import harness
from ltk_jax.estimators import MKLClassifier, MKLRegressor


def preparation(table: pd.DataFrame):
    words = OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False)
    numbers = (SimpleImputer(strategy="median"), list(table.select_dtypes("number")))
    return make_pipeline(make_column_transformer(numbers, remainder=words), StandardScaler())


def _peers(width: int, classifies: bool) -> dict:
    grid, cv = {"gamma": 4.0 ** np.arange(-3, 2) / width}, KFold(5, shuffle=True, random_state=0)
    if classifies:
        search = GridSearchCV(SVC(), grid | {"C": 10.0 ** np.arange(-1, 4)}, cv=cv)
    else:
        grid["alpha"] = 10.0 ** np.arange(-4, 1)
        search = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=cv)
        search = TransformedTargetRegressor(search, transformer=StandardScaler())
    role = "Classifier" if classifies else "Regressor"
    peers = {
        "grid": search,
        "boosting": getattr(ensemble, f"HistGradientBoosting{role}")(random_state=0),
    }
    if importlib.util.find_spec("catboost"):
        options = {"verbose": 0, "allow_writing_files": False, "random_seed": 0}
        peers["catboost"] = getattr(importlib.import_module("catboost"), f"CatBoost{role}")(
            **options
        )
    return peers


def _fold(X: pd.DataFrame, y: np.ndarray, train: np.ndarray, test: np.ndarray) -> dict:
    """Each model's error and time; and log losses, or the share that our 90% intervals cover."""
    classifies, raw = y.dtype == object, (X.iloc[train], X.iloc[test])
    prepared = list(map(preparation(X).fit(raw[0]).transform, raw))
    ours = (MKLClassifier if classifies else MKLRegressor)().fit(raw[0], y[train])  # It compiles.
    found, models = {}, {"ours": ours} | _peers(prepared[0].shape[1], classifies)
    for name, model in models.items():
        (rows, new_rows), start = raw if name == "ours" else prepared, time.perf_counter()
        guess = model.fit(rows, y[train]).predict(new_rows).ravel()
        found[f"{name}_seconds"] = time.perf_counter() - start
        found[name] = np.mean(guess != y[test] if classifies else (guess - y[test]) ** 2 / y.var())
    if not classifies:
        lower, upper = ours.predict_interval(raw[1])
        return found | {"covered": np.mean((lower <= y[test]) & (y[test] <= upper))}
    peer = CalibratedClassifierCV(clone(models["grid"].best_estimator_)).fit(prepared[0], y[train])
    return found | {
        "ours_log_loss": log_loss(y[test], ours.predict_proba(raw[1])),
        "grid_log_loss": log_loss(y[test], peer.predict_proba(prepared[1])),
    }


def score(path: Path) -> dict:
    X = pd.read_csv(path)
    y = X.pop("target").to_numpy()
    splitter = StratifiedKFold if y.dtype == object else KFold
    splits = list(splitter(3, shuffle=True, random_state=0).split(X, y))
    folds = pd.DataFrame([_fold(X, y, *split) for split in splits])
    means = np.average(folds, axis=0, weights=[len(test) for _, test in splits])
    return {"rows": len(y), **dict(zip(folds, means.tolist(), strict=True))}


def summary(scores: pd.DataFrame) -> dict:
    """Geometric means of ratios to the grid search, and the coverage over all held-out rows."""
    found = {}
    for column in scores.drop(columns=["rows", "covered"], errors="ignore"):
        model, *measure = column.split("_", 1)
        if model != "grid":
            found[column] = gmean((scores[column] / scores["_".join(["grid", *measure])]).dropna())
    if "covered" in scores:
        regressions = scores.dropna(subset="covered")
        found["covered"] = np.average(regressions["covered"], weights=regressions["rows"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    usual = Path(os.environ.get("LTK_JAX_DATA", ".")) / "tables"
    parser.add_argument("folder", nargs="?", type=Path, default=usual, help="of CSV files")
    parser.add_argument("--output", type=Path, default=harness.RESULTS / "tables.json")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.csv"))):
        parser.error(f"{options.folder} holds no CSV file")
    tables = {path.stem: score(path) for path in paths}
    scores = pd.DataFrame(tables).T
    print(scores.round(3).to_string(), summary(scores), sep="\n")
    harness.write(options.output, {"tables": tables, "summary": summary(scores)}, ["catboost"])


if __name__ == "__main__":
    main()
