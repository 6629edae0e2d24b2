"""Warm-started paths against cold fits, and tuning by gradient against a grid."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

import ltk_jax as ltk
from benchmarks.harness import run_studies


def _mkl(loss: ltk.losses.Loss) -> tuple:
    """Breast cancer, 569 rows, with two Gaussians on each of 30 columns."""
    X, y = datasets.load_breast_cancer(return_X_y=True)
    kinds = ltk.kernels.Gaussian([0.3, 3])
    grams = ltk.kernels.make_bank(X, kinds, views="columns", relative=True).grams()
    fit = functools.partial(ltk.fit_mkl, grams, 2.0 * y - 1, loss=loss, fit_intercept=True)
    return fit, np.geomspace(10, 0.1, 20)


def _lasso() -> tuple:
    """300 by 3,000 with 30 true coefficients, down to a hundredth of `max_gamma`."""
    X, y = datasets.make_regression(300, 3000, n_informative=30, noise=20, random_state=0)
    X = jax.device_put(X)
    gammas = float(ltk.max_gamma(X, y)) * np.geomspace(1, 0.01, 20)
    return functools.partial(ltk.fit_sparse, X, y), gammas


def path(build, *arguments) -> dict:
    """Twenty gammas. Both sides are compiled first, and timed by the better of two runs."""
    jax.config.update("jax_enable_x64", True)
    fit, gammas = build(*arguments)

    def warm(gammas):
        return ltk.tuning.path(fit.func, gammas, *fit.args, progress=False, **fit.keywords).fits

    def cold(gammas):
        return [fit(gamma) for gamma in gammas]

    warm(gammas[:2])
    found = {}
    for label, run in {"warm": warm, "cold": cold}.items():
        times = []
        for _ in range(2):
            start = time.perf_counter()
            fits = jax.block_until_ready(run(gammas))
            times.append(time.perf_counter() - start)
        found[label] = {
            "seconds": min(times),
            "iterations": sum(int(result.n_iter) for result in fits),
            "worst_gap": max(float(result.gap) for result in fits),
        }
    return found | {"ratio": found["cold"]["seconds"] / found["warm"]["seconds"]}


def gradient() -> dict:
    """Diabetes: gamma and the rates of five views, through `fit_mkl`, against 3^6 settings."""
    jax.config.update("jax_enable_x64", True)
    X, y = map(scale, datasets.load_diabetes(return_X_y=True))
    views = X.reshape(-1, 5, 2).swapaxes(0, 1)
    fitted, validation, test = slice(200), slice(200, 320), slice(320, None)

    def error(params, rows=validation):
        gram = jax.vmap(ltk.kernels.gaussian)
        grams = gram(views, views[:, fitted], params["rates"])
        result = ltk.fit_mkl(grams[:, fitted], y[fitted], params["gamma"], fit_intercept=True)
        return jnp.mean((result.predict(grams[:, rows]) - y[rows]) ** 2)

    compiled = jax.jit(error)
    grid = [
        {"gamma": jnp.float64(gamma), "rates": jnp.array(rates)}
        for gamma, *rates in itertools.product([0.1, 1, 10], *[[0.01, 0.1, 1]] * 5)
    ]
    errors = np.array([compiled(params) for params in grid])
    tuned = ltk.tuning.tune(compiled, grid[len(grid) // 2], progress=False)
    reached = np.flatnonzero(tuned.history <= errors.min())
    return {
        "grid": {
            "fits": len(grid),
            "validation": errors.min(),
            "test": float(error(grid[errors.argmin()], test)),
        },
        "gradient": {
            "fits": len(tuned.history),
            "fits_to_match_the_grid": int(reached[0]) + 1 if len(reached) else None,
            "start": tuned.history[0],
            "validation": tuned.error,
            "test": float(error(tuned.params, test)),
        },
    }


STUDIES = {
    "path_square": (path, _mkl, ltk.losses.Square()),
    "path_hinge": (path, _mkl, ltk.losses.Hinge()),
    "path_lasso": (path, _lasso),
    "gradient": (gradient,),
}

if __name__ == "__main__":
    run_studies(STUDIES, "tuning", __doc__)
