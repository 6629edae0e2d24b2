"""Problems drawn at random, each with our solver, its peers and a judge written in NumPy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn import linear_model
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ltk_jax as ltk
from benchmarks import mkl, mkl_scipy, multitask
from ltk_jax import estimators

HELD_OUT = 1000  # rows


class Fits(NamedTuple):
    """`ours()` and each `peer(tol)` give a model. `objective` gives its one value or more."""

    title: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[float], Any]]
    objective: Callable[[Any], Any]


class Estimators(NamedTuple):
    """The last `HELD_OUT` rows are for measuring the error."""

    title: str
    ours: Any
    peer: Any
    X: Any
    y: np.ndarray


def _between(rng, low: float, high: float) -> int:
    """Uniform in its logarithm."""
    return round(low * (high / low) ** rng.random())


def _shape(rng, most_entries: float) -> tuple[int, int]:
    """From 300 times as tall as wide to 100 times as wide as tall."""
    entries, aspect = _between(rng, 1e4, most_entries), _between(rng, 10, 3e5) / 1000
    m, d = (entries * aspect) ** 0.5, (entries / aspect) ** 0.5
    return max(round(m), 60), 5 * max(round(d / 5), 4)


def _table(rng, m: int, d: int, kinds=("plain", "chained", "factors", "words")) -> tuple[Any, str]:
    kind, X = rng.choice(kinds), rng.normal(size=(m, d))
    if kind == "chained":
        for j in range(1, d):
            X[:, j] = 0.7 * X[:, j - 1] + 0.51**0.5 * X[:, j]
    elif kind == "factors":
        X = 0.7 * X + 0.3 * rng.normal(size=(m, 5)) @ rng.normal(size=(5, d))
    elif kind == "words":  # Counts that follow Zipf's law, under a logarithm.
        rates = rng.permutation(2 / (4 + np.arange(d)) + 2 / m)
        X = scipy.sparse.csc_matrix(np.log1p(rng.poisson(rates, (m, d))))
    return X, f"{d:,} {kind}"


def _response(rng, X: Any, outputs: tuple[int, ...] = ()) -> np.ndarray:
    """Linear in up to 60 columns, with noise of 0.3 to 1 times the signal's size."""
    d = X.shape[1]
    used = rng.choice(d, min(_between(rng, 5, 60), d // 2), replace=False)
    signal = X[:, used] @ rng.normal(size=(len(used), *outputs))
    signal = (signal - signal.mean(axis=0)) / signal.std()
    return signal + rng.uniform(0.3, 1) * rng.normal(size=signal.shape)


def sparse_fit(kind: str, rng) -> Fits:
    """The peers get X by columns, as they like it. We get it by rows."""
    import celer
    import skglm

    m, d = _shape(rng, 8e6)
    X, columns = _table(rng, m, d)
    y, size, depth = _response(rng, X), 5 if kind == "groups" else 1, 1 / _between(rng, 4, 100)
    by_columns = X if scipy.sparse.issparse(X) else np.asfortranarray(X)
    y = np.sign(y) if kind == "logistic" else y
    slope = X.T @ y * (0.5 if kind == "logistic" else 2)
    top = np.linalg.norm(slope.reshape(-1, size), axis=1).max()
    gammas = top * (np.geomspace(1, depth, 30) if kind == "path" else np.array([depth]))
    gamma, alphas = gammas[-1], gammas / (2 * m)

    def objective(coefs: Any) -> np.ndarray:
        coefs = np.reshape(np.asarray(coefs), (len(gammas), d))
        z = (X @ coefs.T).T
        losses = np.logaddexp(0, -y * z) if kind == "logistic" else (y - z) ** 2
        norms = np.linalg.norm(coefs.reshape(len(coefs), -1, size), axis=2)
        return losses.sum(axis=1) + gammas * norms.sum(axis=1)

    def ours() -> Any:
        if kind == "path":
            fits = ltk.tuning.path(ltk.fit_sparse, gammas, X, y, progress=False).fits
            return [fit.coef for fit in fits]
        if kind == "groups":
            return ltk.fit_sparse(X, y, gamma, ltk.constraints.Groups(np.arange(d) // size)).coef
        loss = ltk.losses.Logistic() if kind == "logistic" else ltk.losses.Square()
        return ltk.fit_sparse(X, y, gamma, loss=loss).coef

    def peer(model: Any, *arguments: Any, **options: Any) -> Callable[[float], Any]:
        model = functools.partial(model, *arguments, **options, fit_intercept=False)
        return lambda tol: model(tol=tol).fit(by_columns, y).coef_

    def path(follow: Any, *arguments: Any) -> Callable[[float], Any]:
        return lambda tol: follow(by_columns, y, *arguments, alphas=alphas, tol=tol)[1].T

    peers = {
        "lasso": {x.__name__: peer(x.Lasso, alphas[0]) for x in (celer, skglm, linear_model)},
        "groups": {x.__name__: peer(x.GroupLasso, size, alphas[0]) for x in (celer, skglm)},
        "logistic": {
            "celer": peer(celer.LogisticRegression, C=1 / gamma),
            "skglm": peer(skglm.SparseLogisticRegression, gamma / m),
        },
        "path": {
            "celer": path(celer.celer_path, "lasso"),
            "sklearn": path(linear_model.lasso_path),
        },
    }
    return Fits(f"{m:,} x {columns}, to {depth:.2g} of max_gamma", ours, peers[kind], objective)


def _curved(rng, m: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """A sum of waves along three directions, each in a few of the columns."""
    X, directions = rng.normal(size=(m, d)), np.zeros((d, 3))
    for direction in directions.T:
        direction[rng.choice(d, 2, replace=False)] = rng.normal(size=2)
    signal = np.sin(X @ directions + rng.uniform(0, 6, 3)).sum(axis=1)
    return X, (signal - np.median(signal)) / signal.std() + rng.uniform(0.2, 0.6) * rng.normal(
        size=m
    )


def kernel_fit(hinge: bool, several: bool, rng) -> Fits:
    """Gaussians of random widths; if there are several, on random pairs of columns."""
    m, n = (
        (_between(rng, 100, 600), _between(rng, 8, 100))
        if several
        else (_between(rng, 200, 2500), 1)
    )
    X, y = _curved(rng, m, d := _between(rng, 4, 20))
    y, gamma, grams = np.sign(y) if hinge else y, 1 / _between(rng, 1, 50), np.empty((n, m, m))
    for gram in grams:
        view = X[:, rng.choice(d, 2, replace=False)] if several else X
        distances = cdist(view, view, "sqeuclidean")
        np.exp(-distances / distances.mean() * _between(rng, 3, 60) / 10, out=gram)
    problem, one = mkl.Problem(grams, y, gamma, hinge), np.ones(1)

    def ours() -> Any:
        if several:
            fit = ltk.fit_mkl(grams, y, gamma, **mkl.options_of(problem))
        else:
            fit = ltk.fit_kernel(grams[0], y, gamma, **mkl.options_of(problem))
        return fit.weights if several else one, fit.coef, fit.intercept

    def scikit_learn(tol: float) -> Any:
        if not hinge:
            return one, KernelRidge(gamma, kernel="precomputed").fit(grams[0], y).dual_coef_, 0.0
        svm, coef = SVC(C=0.5 / gamma, kernel="precomputed", tol=tol).fit(grams[0], y), np.zeros(m)
        coef[svm.support_] = svm.dual_coef_[0]
        return one, coef, svm.intercept_[0]

    def objective(model: Any) -> float:
        weights, coef, intercept = map(np.asarray, model[:3])
        return mkl.objective(problem, coef, weights @ (grams @ coef), intercept)

    peers = {
        "SLSQP": functools.partial(mkl_scipy.solve, problem, start_value=1),
        "SLSQP on working sets": functools.partial(
            mkl_scipy.solve_on_working_sets, problem, start_value=0.3, size=20
        ),
    }
    title = f"{n} kernel{'s' * several} on {m:,} rows, gamma {gamma:.2g}"
    return Fits(title, ours, peers if several else {"sklearn": scikit_learn}, objective)


def task_fit(structure: str, rng) -> Fits:
    """The peers take the unsquared penalty, at the strength that gives the same solution."""
    import skglm

    if structure == "full":
        T, n, d = _between(rng, 20, 1000), _between(rng, 8, 60), _between(rng, 8, 60)
        rows, task = rng.normal(size=(T, n, d)), np.repeat(np.arange(T), n)
        truth = rng.normal(size=(T, 3)) @ rng.normal(size=(3, d)) / d**0.5
        X, y = rows.reshape(-1, d), np.einsum("tnd,td->tn", rows, truth).ravel()
        y, title = y + rng.normal(size=T * n), f"{T:,} tasks of {n} x {d}"
    else:
        T, (m, d), task = _between(rng, 3, 50), _shape(rng, 1e6), None
        X, columns = _table(rng, m, d, ("plain", "chained", "factors"))
        y, title = _response(rng, X, (T,)), f"{T} tasks on {m:,} x {columns}"
    gamma = len(X) / (T if structure == "full" else 1) / _between(rng, 3, 100)

    def norm(coef: np.ndarray) -> float:
        return (
            np.linalg.norm(coef, "nuc") if task is not None else np.linalg.norm(coef, axis=0).sum()
        )

    def objective(coef: Any) -> float:
        coef = np.asarray(coef)
        z = X @ coef.T if task is None else np.sum(X * coef[task], axis=1)
        return np.sum((y - z) ** 2) + gamma * norm(coef) ** 2

    def ours(tol: float | None = None) -> Any:
        return ltk.fit_task_features(X, y, task, gamma, structure=structure, tol=tol).coef

    penalty, by_columns = 2 * gamma * norm(np.asarray(ours(1e-10))), np.asfortranarray(X)

    def lasso(package: Any, tol: float) -> np.ndarray:
        model = package.MultiTaskLasso(penalty / (2 * len(X)), fit_intercept=False, tol=tol)
        return model.fit(by_columns, y).coef_

    def fista(tol: float) -> np.ndarray:
        return multitask.fista(multitask.Problem(rows, y.reshape(T, n), gamma, penalty), tol).coef

    peers = {x.__name__: functools.partial(lasso, x) for x in (skglm, linear_model)}
    return Fits(title, ours, peers if task is None else {"FISTA": fista}, objective)


def sparse_estimator(classifies: bool, rng) -> Estimators:
    m, d = _shape(rng, 1e6)
    X, columns = _table(rng, m + HELD_OUT, d)
    y, title = _response(rng, X), f"{m:,} x {columns}"
    if not classifies:
        peer = linear_model.LassoCV(alphas=30, eps=0.01)
        return Estimators(title, estimators.StructuredSparseRegressor(), peer, X, y)
    strengths = np.geomspace(0.003, 10, 10)
    peer = linear_model.LogisticRegressionCV(Cs=strengths, l1_ratios=[1], solver="liblinear")
    return Estimators(title, estimators.StructuredSparseClassifier(), peer, X, y > 0)


def kernel_estimator(classifies: bool, rng) -> Estimators:
    """The peer searches 25 settings by five folds."""
    m, d = _between(rng, 150, 1500), _between(rng, 4, 30)
    (X, y), rates, title = (
        _curved(rng, m + HELD_OUT, d),
        np.geomspace(0.03, 10, 5) / d,
        f"{m:,} x {d}",
    )
    if classifies:
        peer = GridSearchCV(SVC(), {"C": np.geomspace(0.1, 1e3, 5), "gamma": rates})
        return Estimators(title, estimators.MKLClassifier(), peer, X, y > 0)
    search = GridSearchCV(
        KernelRidge(kernel="rbf"), {"alpha": np.geomspace(1e-3, 10, 5), "gamma": rates}
    )
    peer = TransformedTargetRegressor(search, transformer=StandardScaler())
    return Estimators(title, estimators.MKLRegressor(), peer, X, y)


def task_estimator(rng) -> Estimators:
    m, d, T = _between(rng, 100, 2000), _between(rng, 10, 150), _between(rng, 3, 40)
    X, columns = _table(rng, m + HELD_OUT, d, ("plain", "chained", "factors"))
    ours, peer = estimators.MultiTaskRegressor(), linear_model.MultiTaskLassoCV(alphas=30)
    return Estimators(f"{T} tasks on {m:,} x {columns}", ours, peer, X, _response(rng, X, (T,)))


_of = functools.partial
# For each family, what draws each of its kinds from a generator.
FAMILIES: dict[str, dict[str, Callable[[Any], Fits | Estimators]]] = {
    "sparse-fits": {x: _of(sparse_fit, x) for x in ("lasso", "logistic", "groups", "path")},
    "kernel-fits": {
        "ridge": _of(kernel_fit, False, False),
        "SVM": _of(kernel_fit, True, False),
        "MKL": _of(kernel_fit, False, True),
        "hinge MKL": _of(kernel_fit, True, True),
    },
    "task-fits": {"trace norm": _of(task_fit, "full"), "shared columns": _of(task_fit, "diagonal")},
    "sparse-estimators": {
        "regressor": _of(sparse_estimator, False),
        "classifier": _of(sparse_estimator, True),
    },
    "kernel-estimators": {
        "regressor": _of(kernel_estimator, False),
        "classifier": _of(kernel_estimator, True),
    },
    "task-estimators": {"regressor": task_estimator},
}
