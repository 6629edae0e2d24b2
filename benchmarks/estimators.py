"""The default MKL estimators against grid-searched peers, and their memory at scale."""

import resource
import subprocess
import sys
import time

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ltk_jax as ltk
from benchmarks import harness
from ltk_jax.estimators import MKLClassifier, MKLRegressor


def accuracy(name: str) -> dict:
    """Five shuffled folds, standardised in each. The peer searches 25 settings by five more."""
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    rates = np.geomspace(0.01, 10, 5) / X.shape[1]
    if name == "diabetes":
        grid = {"alpha": np.geomspace(1e-3, 10, 5), "gamma": rates}
        search = GridSearchCV(KernelRidge(kernel="rbf"), grid)
        # KernelRidge has no intercept, so it gets a centred y.
        peer = TransformedTargetRegressor(search, transformer=StandardScaler())
        ours, folds = MKLRegressor(), KFold(5, shuffle=True, random_state=0)
    else:
        peer = GridSearchCV(SVC(), {"C": np.geomspace(0.1, 1e3, 5), "gamma": rates})
        ours, folds = MKLClassifier(), StratifiedKFold(5, shuffle=True, random_state=0)
    found = {}
    for label, model in {"ours": ours, "peer": peer}.items():
        run = cross_validate(make_pipeline(StandardScaler(), model), X, y, cv=folds)
        found[label] = {
            "score": run["test_score"].mean(),
            "first_fit_seconds": run["fit_time"][0],
            "later_fit_seconds": np.median(run["fit_time"][1:]),
        }
    return found


def low_rank() -> dict:
    """20,000 MNIST images at rank 500. The peak is that of the whole process."""
    (X, y), (X_test, y_test) = map(ltk.datasets.load_mnist, ("train", "test"))
    start = time.perf_counter()
    model = MKLClassifier(n_components=500).fit(X[:20_000], y[:20_000])
    found = {"fit_seconds": time.perf_counter() - start, "gap": model.gap_}
    found["accuracy"] = model.score(X_test, y_test)
    return found | {"peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def growth(m: int) -> dict:
    """Friedman's first function on m rows, at rank 200. The time is that of a second fit."""
    X, y = datasets.make_friedman1(m + 2000, noise=1, random_state=0)
    model = MKLRegressor(n_components=200).fit(X[:m], y[:m])
    start = time.perf_counter()
    model.fit(X[:m], y[:m])
    found = {"fit_seconds": time.perf_counter() - start, "score": model.score(X[m:], y[m:])}
    return found | {"peak_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def refusal() -> dict:
    """An exact fit on 200,000 rows of 20 columns, with the address space capped at 16 GB."""
    resource.setrlimit(resource.RLIMIT_AS, (16 * 10**9, 16 * 10**9))
    X = np.random.default_rng(0).normal(size=(200_000, 20))
    start, message = time.perf_counter(), None
    try:
        MKLClassifier().fit(X, X[:, 0] > 0)
    except MemoryError as error:
        message = str(error)
    return {"seconds": time.perf_counter() - start, "message": message}


def import_time() -> dict:
    """What `import ltk_jax` adds to `import jax`, in five new processes."""
    script = (
        "import jax, time; t = time.perf_counter(); import ltk_jax; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    return {"seconds": np.median(times)}


STUDIES = {
    **{name: (accuracy, name) for name in ("wine", "breast_cancer", "digits", "diabetes")},
    "low_rank": (low_rank,),
    **{f"rows_{m}": (growth, m) for m in (2000, 20_000)},
    "refusal": (refusal,),
    "import": (import_time,),
}


if __name__ == "__main__":
    harness.run_studies(STUDIES, "estimators", __doc__)
