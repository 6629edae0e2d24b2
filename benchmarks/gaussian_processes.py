"""Learning a kernel's numbers, against scikit-learn's Gaussian process and tinygp.

All start from the same numbers, and scikit-learn's likelihood scores what each one finds. Times
are processor times once compiled. The monthly CO2 series is read from the CSV file that the
variable CO2_CSV names, which has the columns date and target.
"""

import functools
import importlib.util
import os
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import ltk_jax as ltk
from benchmarks.harness import run_studies
from ltk_jax.kernels import Gaussian, Matern, Periodic

BOUNDS = 1e-8, 1e8


def _timed(call):
    start = time.process_time()
    return call(), time.process_time() - start


def _compare(X, y, ours, read, theirs, tiny):
    """`read` gives our result as scikit-learn's parameters, from which `tiny` makes a kernel."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    # Our search starts the noise at e^-2 of the kernel's variance.
    noise = np.exp(-2) * (theirs(X).diagonal().mean() - theirs(X).mean())
    start = theirs + sk.WhiteKernel(noise, BOUNDS)
    peer, seconds = _timed(lambda: GaussianProcessRegressor(start).fit(X, y))
    rows = {
        "scikit-learn": {"log_likelihood": peer.log_marginal_likelihood_value_, "seconds": seconds}
    }

    def by_ltk_jax():
        found = ltk.tuning.choose_kernel(X, y, kernel=ours, fit_intercept=False)
        return np.log(np.hstack([*read(found.kernel), found.gamma]))

    @jax.jit
    @jax.value_and_grad
    def cost(logs):
        import tinygp

        *numbers, noise = jnp.exp(logs)
        return -tinygp.GaussianProcess(tiny(tinygp, *numbers), X, diag=noise).log_probability(y)

    def by_tinygp():
        bounds = start.bounds
        return optimize.minimize(cost, start.theta, jac=True, method="L-BFGS-B", bounds=bounds).x

    searches = {"ltk_jax": by_ltk_jax}
    if importlib.util.find_spec("tinygp"):
        searches["tinygp"] = by_tinygp
    for name, search in searches.items():
        (_, first), (logs, seconds) = _timed(search), _timed(search)
        height = peer.log_marginal_likelihood(logs)
        rows[name] = {"log_likelihood": height, "seconds": seconds, "first_seconds": first}
    return rows


def co2(period: float) -> dict:
    """Monthly CO2: a trend, a season that drifts, irregularities and noise. `period` starts it."""
    table = pd.read_csv(os.environ["CO2_CSV"], parse_dates=["date"])
    years = ((table.date - table.date[0]).dt.days / 365.25).to_numpy()[:, None]
    y = (table.target - table.target.mean()).to_numpy()
    ours = 2500.0 * Gaussian(0.5 / 50**2) + 4.0 * Periodic(period) * Gaussian(0.5 / 100**2)
    ours += 0.25 * Matern(1.0)
    factor = functools.partial(sk.ConstantKernel, constant_value_bounds=BOUNDS)
    theirs = factor(2500) * sk.RBF(50) + factor(4) * sk.ExpSineSquared(1, period) * sk.RBF(100)
    theirs += factor(0.25) * sk.Matern(1.0)

    def read(kernel):
        rate, trend, cycle, sharpness, season, drift, roughness, rest = jax.tree.leaves(kernel)
        lengths = (2 * rate) ** -0.5, sharpness**-0.5, (2 * drift) ** -0.5
        return trend, lengths[0], season, lengths[1], cycle, lengths[2], rest, 1 / roughness

    def tiny(tinygp, trend, length, season, width, cycle, drift, rest, short):
        k = tinygp.kernels
        seasons = season * k.ExpSineSquared(cycle, gamma=2 / width**2) * k.ExpSquared(drift)
        return trend * k.ExpSquared(length) + seasons + rest * k.Matern32(short)

    return _compare(years, y, ours, read, theirs, tiny)


def matern() -> dict:
    """A Matern 3/2 with 10 length scales, on 1,000 rows of Friedman's first function."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1000, 10))
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + X[:, 3:5] @ [10, 5]
    y += rng.normal(size=1000) - y.mean()

    def read(kernel):
        omega, scale, variance = jax.tree.leaves(kernel)
        return variance, 1 / (omega * scale)

    def tiny(tinygp, variance, *lengths):
        unit = tinygp.kernels.Matern32(distance=tinygp.kernels.L2Distance())
        return variance * tinygp.transforms.Linear(1 / jnp.array(lengths), unit)

    ours = 1.0 * Matern(1.0).on(range(10), np.ones(10))
    return _compare(X, y, ours, read, sk.ConstantKernel(1.0, BOUNDS) * sk.Matern(np.ones(10)), tiny)


if __name__ == "__main__":
    studies = {"co2": (co2, 1.0), "co2_wrong_period": (co2, 0.7), "matern": (matern,)}
    run_studies(studies, "gaussian_processes", __doc__, ["tinygp"])
