"""Tuning by gradient against a grid."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

import ltk_jax as ltk
from benchmarks.harness import run_studies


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


STUDIES = {"gradient": (gradient,)}

if __name__ == "__main__":
    run_studies(STUDIES, "tuning", __doc__)
