"""Small problems for the continuous fits, and NumPy versions of what those fits compute."""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from ltk_jax.kernels import GaussianFamily

M, BLOCKS, GAMMA = 24, (0, 1, 1), 0.05
FAMILY = GaussianFamily(0.01, 30.0, BLOCKS)


def problem(seed=0, m=M, d=3, outputs=()):
    """Rows, and targets with a fast and a slow part, so that several kernels are wanted."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(m, d))
    y = np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.2 * rng.normal(size=(*outputs, m))
    return X, y.T + 0.3


def distances(X, Z=None, blocks=BLOCKS, metric="sqeuclidean"):
    """Each block's distances, (P, m, m')."""
    X, Z, blocks = np.asarray(X, float), np.asarray(X if Z is None else Z, float), np.array(blocks)
    return np.stack(
        [cdist(X[:, blocks == b], Z[:, blocks == b], metric) for b in np.unique(blocks)]
    )


def grams(distances, params):
    """The kernel at each row of `params`."""
    return np.exp(-np.tensordot(np.asarray(params, float), distances, 1))


def axes(lower, upper, size, count):
    """Rates for each axis: both bounds, and logarithmic steps between them."""
    bounds = zip(
        *(np.broadcast_to(np.asarray(b, float), size) for b in (lower, upper)), strict=True
    )
    return [
        np.append(low, np.geomspace(low or high * 1e-7, high, count)[1:]) if high else np.zeros(1)
        for low, high in bounds
    ]


def grid(lower, upper, size, count):
    """Every combination of the rates of `axes`, (count^size, size)."""
    return np.array(list(itertools.product(*axes(lower, upper, size, count))))


def highest_form(distances, c, lower, upper, count=200):
    """The largest c'G c over one or two rates: a dense scan, polished from its best point."""
    c = np.asarray(c, float).reshape(len(c), -1)
    products, flat = (c @ c.T).ravel(), distances.reshape(len(distances), -1)
    rates = axes(lower, upper, len(flat), count)
    factors = [np.exp(-np.outer(r, d)) for r, d in zip(rates, flat, strict=True)]
    values = factors[0] @ (products if len(flat) == 1 else (factors[1] * products).T)
    best = np.unravel_index(np.argmax(values), values.shape)
    low, high = (
        np.array([r[np.clip(i + step, 0, len(r) - 1)] for r, i in zip(rates, best, strict=True)])
        for step in (-1, 1)
    )
    top = values.max() or 1.0
    polished = minimize(
        lambda t: -(np.exp(-(low + t * (high - low)) @ flat) @ products) / top,
        np.full(len(flat), 0.5),
        method="Powell",
        bounds=[(0, 1)] * len(flat),
        options={"xtol": 1e-8, "ftol": 1e-14},
    )
    return max(values.max(), -polished.fun * top)


def kept(result):
    """The omegas in use, and their weights."""
    weights = np.asarray(result.weights, float)
    return np.asarray(result.params, float)[weights > 0], weights[weights > 0]


def mixture(result, distances):
    """The learned kernel."""
    params, weights = kept(result)
    return np.tensordot(weights, grams(distances, params), 1)


def assert_optimal(result, X, y, gamma=GAMMA, family=FAMILY, tol=1e-6, metric="sqeuclidean"):
    """A square-loss fit's objective and bound are true, and within `tol` of each other."""
    apart = distances(X, blocks=family.blocks or [0] * np.shape(X)[1], metric=metric)
    c, y = np.asarray(result.coef, float), np.asarray(y, float)
    fitted = mixture(result, apart) @ c
    objective = np.sum((y - fitted) ** 2) + gamma * c @ fitted
    bound = gamma * (2 * c @ y - gamma * c @ c - highest_form(apart, c, family.lower, family.upper))
    assert result.converged
    assert result.certified
    np.testing.assert_allclose(result.objective, objective, rtol=tol / 100)
    assert result.lower_bound <= bound
    assert 0 <= result.gap <= tol
    assert objective - bound <= tol * objective


def three_rates(omega, x, t):
    """One rate for each column. A negative first one is no kernel, and a negative last one NaN."""
    return jnp.exp(-omega.at[2].set(jnp.sqrt(omega[2]) ** 2) @ (x - t) ** 2)


def gaussian(omega, x, t):
    """The kernel of `FAMILY`, as a user would write it."""
    return jnp.exp(-omega[0] * (x[0] - t[0]) ** 2 - omega[1] * jnp.sum((x[1:] - t[1:]) ** 2))
