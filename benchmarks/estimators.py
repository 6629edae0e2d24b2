"""The default MKL estimators against grid-searched peers."""

import subprocess
import sys

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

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


def import_time() -> dict:
    """What `import ltk_jax` adds to `import jax`, in five new processes."""
    script = (
        "import jax, time; t = time.perf_counter(); import ltk_jax; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    return {"seconds": np.median(times)}


STUDIES = {
    **{name: (accuracy, name) for name in ("wine", "breast_cancer", "digits", "diabetes")},
    "import": (import_time,),
}


if __name__ == "__main__":
    harness.run_studies(STUDIES, "estimators", __doc__)
