"""Awkward problems that all have one shape, so that one compiled fit serves them."""

import mkl_reference as reference
import numpy as np

KINDS = (
    "plain",
    "rank_one",
    "noiseless",
    "identical",
    "repeated",
    "scales",
    "duplicate_rows",
    "zero_weights",
    "zero_y",
    "zero_kernel",
    "all_zero",
)


def hard_problem(kind, loss, seed=0, m=reference.M, n=reference.N):
    """The kernels, y and the sample weights."""
    grams, y = reference.problem(loss, seed, m, n)
    rng, weight = np.random.default_rng(seed), np.ones(m)
    classifies = isinstance(loss, reference.CLASSIFIERS)
    if kind in ("rank_one", "noiseless"):
        columns = rng.normal(size=(n, m))
        grams = columns[:, :, None] * columns[:, None, :]
        y = 2 * columns[0] - columns[n // 3] + (kind == "rank_one") * rng.normal(size=m)
        y = np.sign(y) if classifies else y
    elif kind == "identical":
        grams = grams[[0] * n]
    elif kind == "repeated":
        grams = grams[np.arange(n) // 2]
    elif kind == "scales":
        grams = grams * rng.permutation(np.geomspace(1e-3, 1e3, n))[:, None, None]
    elif kind == "duplicate_rows":
        twice = np.arange(m) // 2
        grams, y = grams[:, twice][:, :, twice], y[twice]
    elif kind == "zero_weights":
        weight = rng.uniform(0.1, 5, m) * (np.arange(m) % 3 > 0)
    elif kind == "zero_y":
        y = np.full(m, float(classifies))
    elif kind == "zero_kernel":
        grams = grams * (np.arange(n) != 1)[:, None, None]
    elif kind == "all_zero":
        grams = 0 * grams
    return grams, y, weight
