"""Tell three growers' wines apart with no tuning, beside a support vector machine that is tuned.

Run it with `python -m ltk_jax.demo`. It needs no network: the table comes with scikit-learn.
"""

import time
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from ltk_jax.estimators import MKLClassifier

__all__ = ["main"]


def _tuned_svc(X: np.ndarray, y: np.ndarray) -> Any:
    grid = {"svc__C": np.geomspace(0.1, 1e3, 5), "svc__gamma": np.geomspace(1e-3, 0.3, 5)}
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid).fit(X, y)
    return CalibratedClassifierCV(search.best_estimator_).fit(X, y)


def main(repeats: int = 3) -> None:
    """Score both on `repeats` rounds of five folds, and print what all the rows teach."""
    wine = load_wine()
    X, y = wine.data, wine.target
    print(f"{len(X)} wines, {X.shape[1]} measurements in their own units, {repeats} x 5 folds\n")
    splits = list(RepeatedStratifiedKFold(n_repeats=repeats, random_state=0).split(X, y))
    truth = np.concatenate([y[test] for _, test in splits])
    for name, fit in {
        "MKLClassifier()": MKLClassifier().fit,
        "SVC, 25 settings": _tuned_svc,
    }.items():
        seconds, found = [], []
        for train, test in splits:
            start = time.perf_counter()
            found.append(fit(X[train], y[train]).predict_proba(X[test]))
            seconds.append(time.perf_counter() - start)
        probabilities = np.vstack(found)
        print(
            f"{name:17} error {np.mean(probabilities.argmax(axis=1) != truth):.1%}, "
            f"log loss {log_loss(truth, probabilities):.3f}, "
            f"{np.median(seconds):.2f} s a fit ({seconds[0]:.1f} s for the first)",
            flush=True,
        )

    model = MKLClassifier().fit(X, y)
    print(f"\nLearned, and certified to a gap of {model.gap_:.0e}:")
    for kernel, weight in model.named_weights_.items():
        print(f"  weight {weight:.3f}  {kernel}")
    importances = model.feature_importances_
    for j in np.argsort(-importances)[:5]:
        print(f"  importance {importances[j]:.2f}  {wine.feature_names[j]}")


if __name__ == "__main__":
    main()
