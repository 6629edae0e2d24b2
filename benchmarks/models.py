"""Three jobs beside the tools that people use for them: skglm, celer and himalaya.

All data are synthetic, and everything is in float64. Each side of a comparison has its own
process, and is timed once compiled. A peer gets the loosest tolerance, in powers of ten, at which
its objective is within 1e-6 of the optimum, and the better of one thread and two.
"""

import resource
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
from sklearn.metrics import r2_score
from sklearn.model_selection import StratifiedKFold
from threadpoolctl import threadpool_limits

import ltk_jax as ltk
from benchmarks import harness

TOL = harness.TOLERANCE["float64"]


def _seconds(call: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The median time, and the last answer. A slow call is made once."""
    runs = [harness.timed(call)]
    runs += [harness.timed(call) for _ in range((repeats - 1) * (runs[0][0] < 15))]
    return float(np.median([seconds for seconds, _ in runs])), runs[-1][1]


def _ours(call: Callable[[], Any], repeats: int = 3) -> tuple[dict[str, Any], Any]:
    first, (seconds, answer) = harness.timed(call)[0], _seconds(call, repeats)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"first_call_seconds": first, "seconds": seconds, "peak_bytes": peak}, answer


def _peer(call: Callable[[float], Any], excess: Callable[[Any], float]) -> dict[str, Any]:
    for tol in 10.0 ** -np.arange(2, 13):
        if (reached := excess(call(tol))) <= TOL:
            break
    times = []
    for threads in 1, 2:
        with threadpool_limits(threads):
            times.append(_seconds(lambda: call(tol))[0])
    return {"seconds": min(times), "tol": tol, "excess": reached}


def _pathways(m: int, n_groups: int, size: int) -> tuple[np.ndarray, ...]:
    """Correlated groups, three of which matter; four covariates; and labels."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(n_groups), size)
    X = 0.8 * rng.normal(size=(m, len(labels))) + 0.6 * rng.normal(size=(m, n_groups))[:, labels]
    Z, beta = rng.normal(size=(m, 4)), rng.normal(size=len(labels)) * (labels < 3) / size**0.5
    return X, Z, np.sign(X @ beta + Z @ [1, -0.5, 0.5, 0] + rng.logistic(size=m)), labels


def _folds(y: np.ndarray) -> list[Any]:
    return list(StratifiedKFold(5, shuffle=True, random_state=0).split(y, y))


def _grouped_ours(*shape: int) -> tuple[dict[str, Any], np.ndarray, np.ndarray, np.ndarray]:
    jax.config.update("jax_enable_x64", True)
    X, Z, y, labels = _pathways(*shape)
    options = {"loss": ltk.losses.Logistic(), "fit_intercept": True, "covariates": Z}
    options["constraint"] = ltk.constraints.Groups(labels)
    gammas = float(ltk.max_gamma(X, y, **options)) * np.geomspace(1, 0.02, 20)
    given = ltk.fit_sparse, gammas, X, y
    report, found = _ours(
        lambda: ltk.tuning.cross_validate(*given, cv=_folds(y), progress=False, **options)
    )
    weights = [np.isin(np.arange(len(y)), rows) for rows, _ in _folds(y)]
    paths = [ltk.tuning.path(*given, sample_weight=w, progress=False, **options) for w in weights]
    optima = np.array([[fit.objective for fit in path.fits] for path in paths])
    return report, gammas, optima, found.errors


def _grouped_skglm(gammas: np.ndarray, optima: np.ndarray, *shape: int) -> dict[str, Any]:
    from skglm import datafits, penalties, solvers
    from skglm.utils.data import grp_converter

    X, Z, y, labels = _pathways(*shape)
    table, (_, n_groups, size) = np.hstack([X, Z]), shape
    indices, starts = grp_converter([size] * n_groups + [4], table.shape[1])
    factors, errors = np.r_[np.ones(n_groups), 0], np.empty(optima.shape)

    def validate(tol: float) -> np.ndarray:
        objectives = np.empty(optima.shape)
        solver = solvers.GroupProxNewton(tol=tol, fit_intercept=True)
        for fold, (rows, held) in enumerate(_folds(y)):
            part, w = np.asfortranarray(table[rows]), np.zeros(table.shape[1] + 1)
            for place, gamma in enumerate(gammas):
                penalty = penalties.WeightedGroupL2(gamma / len(rows), factors, starts, indices)
                given = part, y[rows], datafits.LogisticGroup(starts, indices), penalty
                w = solver.solve(*given, w, part @ w[:-1] + w[-1])[0]
                losses = np.logaddexp(0, -y * (table @ w[:-1] + w[-1]))
                norms = np.sqrt(np.bincount(labels, w[: len(labels)] ** 2))
                objectives[fold, place] = losses[rows].sum() + gamma * norms.sum()
                errors[fold, place] = losses[held].mean()
        return objectives

    return _peer(validate, lambda x: np.max(x / optima - 1)) | {"errors": errors}


def grouped(*shape: int) -> dict[str, Any]:
    """Five folds of a path of 20 gammas, for the logistic Group Lasso with covariates."""
    ours, gammas, optima, errors = harness.in_fresh_process(_grouped_ours, *shape)
    peer = _grouped_skglm(gammas, optima, *shape)
    peer["held_out_difference"] = float(np.abs(peer.pop("errors") - errors).max())
    return {"shape": shape, "ours": ours, "skglm": peer, "ratio": peer["seconds"] / ours["seconds"]}


def _wide(share: float) -> tuple[Any, np.ndarray, float]:
    """20,000 x 1,000,000 with 5,000,000 entries, and that share of the largest useful gamma."""
    rng, (m, d, count) = np.random.default_rng(0), (20_000, 10**6, 5 * 10**6)
    places = (rng.integers(size, size=count, dtype=np.int32) for size in (m, d))
    X = scipy.sparse.csc_matrix((rng.normal(size=count), tuple(places)), (m, d))
    y = X[:, :1000] @ rng.normal(size=1000) + 0.3 * rng.normal(size=m) + 1
    return X, y, share * 2 * np.abs(X.T @ (y - y.mean())).max()


def _lasso_ours(share: float) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", True)
    given = _wide(share)
    report, result = _ours(lambda: ltk.fit_sparse(*given, fit_intercept=True))
    facts = {"objective": float(result.objective), "gap": float(result.gap)}
    return report | facts | {"kept": int(np.count_nonzero(result.coef))}


def lasso(share: float) -> dict[str, Any]:
    """One Lasso with an intercept, from a SciPy matrix."""
    import celer

    ours, (X, y, gamma) = harness.in_fresh_process(_lasso_ours, share), _wide(share)

    def excess(model: Any) -> float:
        value = np.sum((y - model.predict(X)) ** 2) + gamma * np.abs(model.coef_).sum()
        return value / ours["objective"] - 1

    peer = _peer(lambda tol: celer.Lasso(gamma / (2 * len(y)), tol=tol).fit(X, y), excess)
    return {"share": share, "ours": ours, "celer": peer, "ratio": peer["seconds"] / ours["seconds"]}


def _encoding(k: int) -> tuple[np.ndarray, ...]:
    """1,000 rows to fit and 300 to test. Each target has its own mix of 3 views, and its noise."""
    rng, kernels, y = np.random.default_rng(0), [], np.zeros((1300, k))
    shares = rng.dirichlet(np.full(3, 0.5), k) * rng.uniform(0.05, 0.7, (k, 1))
    for width, share in zip((50, 200, 500), shares.T, strict=True):
        view = rng.normal(size=(1300, width)) * np.arange(1, width + 1) ** -0.5
        view /= np.sqrt(view.var(axis=0).sum())
        kernels.append(view @ view[:1000].T)
        y += view @ (rng.normal(size=(width, k)) * share**0.5)
    y += rng.normal(size=y.shape) * (1 - shares.sum(axis=1)) ** 0.5
    return np.stack(kernels), y


def _encoding_ours(k: int, budget: str | None = None) -> dict[str, Any]:
    kernels, y = _encoding(k)
    stack = np.ascontiguousarray(np.moveaxis(kernels, 0, -1))
    options = {"per_target": True, "fit_intercept": False, "memory_budget": budget}
    model = ltk.estimators.MKLRegressor(kernels="precomputed", progress=False, **options)
    growth = harness.watch_memory()
    report, _ = _ours(lambda: model.fit(stack[:1000], y[:1000]), repeats=1 if budget else 3)
    report |= {"budget": budget, "growth_bytes": growth(), "gap": model.gap_}
    return report | {"r2": r2_score(y[1000:], model.predict(stack[1000:]))}


def targets(k: int, with_peer: bool) -> dict[str, Any]:
    """himalaya draws 20 mixtures, and tries 10 alphas on each in five folds."""
    found = {"targets": k, "ours": harness.in_fresh_process(_encoding_ours, k)}
    if with_peer:
        from himalaya.kernel_ridge import MultipleKernelRidgeCV

        kernels, y = _encoding(k)
        search = {"n_iter": 20, "alphas": np.logspace(-1, 3.5, 10), "progress_bar": False}
        model = MultipleKernelRidgeCV("precomputed", solver_params=search, random_state=0)
        with threadpool_limits(2):
            seconds, _ = _seconds(lambda: model.fit(kernels[:, :1000], y[:1000]))
        r2 = r2_score(y[1000:], model.predict(kernels[:, 1000:]))
        found |= {"himalaya": {"seconds": seconds, "r2": r2}}
        found["ratio"] = seconds / found["ours"]["seconds"]
    return found


STUDIES = {
    "grouped-small": (grouped, 300, 11, 24),
    "grouped": (grouped, 600, 100, 20),
    "lasso": (lasso, 0.1),
    "targets": (targets, 5000, True),
    "targets-many": (targets, 50_000, False),
    "targets-budget": (_encoding_ours, 20_000, "500MB"),
}

if __name__ == "__main__":
    harness.run_studies(STUDIES, "models", __doc__, ("skglm", "celer", "himalaya"))
