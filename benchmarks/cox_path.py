"""Time the Cox Lasso path against scikit-survival's Coxnet and skglm, at equal accuracy.

    python -m benchmarks.cox_path

Every solver must come within a relative 1e-6 of the best objective found, at each of 50 gammas.
Each gets the loosest tolerance at which it does. Times are of the CPU, once compiled.
"""

import contextlib
import time
import warnings
from collections.abc import Callable

import jax
import numpy as np

import ltk_jax as ltk

SHAPES = (200, 80), (2000, 100), (300, 5000), (2000, 2000)
ACCURACY = 1e-6


def problem(m: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns with a correlation of 0.5 between neighbours, of which ten matter; 40% censored."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, d))
    for j in range(1, d):
        X[:, j] = 0.5 * X[:, j - 1] + 0.75**0.5 * X[:, j]
    z = X[:, :: d // 10] @ rng.normal(0, 0.4, 10)
    event, censoring = rng.exponential(np.exp(-z)), rng.exponential(1.7, m)
    return X, np.column_stack([np.minimum(event, censoring), event <= censoring])


def ours(X: np.ndarray, y: np.ndarray, gammas: np.ndarray, tol: float) -> np.ndarray:
    options = {"loss": ltk.losses.Cox(), "tol": tol, "progress": False}
    fits = ltk.tuning.path(ltk.fit_sparse, gammas, X, y, **options).fits
    return np.array([fit.coef for fit in fits])


def coxnet(X: np.ndarray, y: np.ndarray, gammas: np.ndarray, tol: float) -> np.ndarray:
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    model = CoxnetSurvivalAnalysis(alphas=gammas / len(y), l1_ratio=1.0, tol=tol, max_iter=10**6)
    return model.fit(X, Surv.from_arrays(y[:, 1] == 1, y[:, 0])).coef_.T


def skglm(X: np.ndarray, y: np.ndarray, gammas: np.ndarray, tol: float) -> np.ndarray:
    from skglm.datafits import Cox
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton

    X, solver = np.asfortranarray(X), ProxNewton(fit_intercept=False, tol=tol, max_iter=200)
    coefs = [np.zeros(X.shape[1])]
    for gamma in gammas:
        start = coefs[-1].copy()
        coefs.append(solver.solve(X, y, Cox(), L1(gamma / len(y)), start, X @ start)[0])
    return np.array(coefs[1:])


def objectives(X: np.ndarray, y: np.ndarray, gammas: np.ndarray, coefs: np.ndarray) -> np.ndarray:
    """The times have no ties. A path that ended early has an infinite objective."""
    if len(coefs) < len(gammas):
        return np.full(len(gammas), np.inf)
    z = (X @ coefs.T)[order := np.argsort(-y[:, 0])]
    return y[order, 1] @ (np.logaddexp.accumulate(z) - z) + gammas * np.abs(coefs).sum(axis=1)


def timed(solve: Callable[..., np.ndarray], data: tuple, best: np.ndarray) -> str:
    for tol in 10.0 ** -np.arange(2, 15):
        if np.max(objectives(*data, solve(*data, tol)) / best - 1) <= ACCURACY:
            seconds = []
            for _ in range(3):
                start = time.process_time()
                solve(*data, tol)
                seconds.append(time.process_time() - start)
            return f"{np.median(seconds):.3g} s at tol {tol:.0e}"
    return "never that accurate"


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    for m, d in SHAPES:
        X, y = problem(m, d)
        top = float(ltk.max_gamma(X, y, loss=ltk.losses.Cox()))
        data = X, y, top * np.geomspace(1, 0.01 if m > d else 0.05, 50)
        best = objectives(*data, ours(*data, 1e-9))
        for solve in ours, coxnet, skglm:
            with contextlib.suppress(ImportError):
                print(f"{m} by {d}, {solve.__name__}: {timed(solve, data, best)}", flush=True)


if __name__ == "__main__":
    main()
