"""The default survival estimators' concordance beside a cross-validated ridge Cox model's.

    python -m benchmarks.survival

It needs scikit-survival, which has the peer and the data. Each figure is a mean over five folds,
repeated three times, and the error is that of the folds' differences, which overlap.
"""

import numpy as np
from sklearn.model_selection import GridSearchCV, KFold, RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ltk_jax.estimators import MKLSurvival, StructuredSparseSurvival

NAMES = "breast_cancer", "gbsg2", "whas500", "veterans_lung_cancer"


def main() -> None:
    import pandas as pd
    from sksurv import datasets
    from sksurv.linear_model import CoxPHSurvivalAnalysis

    ridge = GridSearchCV(
        make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis()),
        {"coxphsurvivalanalysis__alpha": np.geomspace(0.3, 3000, 5)},
        cv=KFold(5, shuffle=True, random_state=0),
    )
    splitter = RepeatedStratifiedKFold(n_splits=5, n_repeats=3, random_state=1)
    for name in NAMES:
        X, y = getattr(datasets, f"load_{name}")()
        folds = list(splitter.split(X, y[y.dtype.names[0]]))

        def scores(model, X, y=y, folds=folds):
            return np.array([model.fit(X.iloc[a], y[a]).score(X.iloc[b], y[b]) for a, b in folds])

        peer = scores(ridge, pd.get_dummies(X).astype(float))
        print(f"{name}, ridge Cox: {peer.mean():.3f}")
        for cls in MKLSurvival, StructuredSparseSurvival:
            own = scores(cls(progress=False), X)
            error = np.std(own - peer, ddof=1) / len(folds) ** 0.5
            print(f"{name}, {cls.__name__}: {own.mean():.3f} +- {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
