"""Intervals keep their level where new rows are nearly or wholly determined by those in the fit."""

import numpy as np
import pandas as pd
import pytest

from ltk_jax.estimators import MKLRegressor

pytestmark = pytest.mark.slow


def covered(X, y, m):
    """Whether each row after the first m is in its interval, and that one's width."""
    lower, upper = MKLRegressor(progress=False).fit(X[:m], y[:m]).predict_interval(X[m:])
    return (lower <= y[m:]) & (y[m:] <= upper), upper - lower


def test_a_product_with_no_noise_is_covered_despite_float32():
    X = np.random.default_rng(0).normal(size=(8000, 3))
    assert covered(X, X[:, 0] * X[:, 1], 6000)[0].mean() > 0.86


def test_a_copy_of_a_rare_row_is_covered_beside_those_of_common_ones():
    rng, n, kinds = np.random.default_rng(0), 4000, 600
    shares = 1 / (5 + np.arange(kinds))
    kind = rng.choice(kinds, n, p=shares / shares.sum())
    X = rng.integers(8, size=(kinds, 4)).astype(float)
    y = X[:, 0] + rng.normal(size=kinds)
    assert 0.86 < covered(X[kind], y[kind], 2500)[0].mean() < 0.96


def test_a_customer_who_was_seen_once_is_not_taken_for_a_new_one():
    rng, n, m, customers = np.random.default_rng(0), 7000, 5000, 3500
    who = rng.integers(customers, size=n)
    X = pd.DataFrame({"customer": 100_000 + 7 * who, "a": rng.normal(size=n)})
    X["b"], X["c"] = rng.normal(size=(2, n))
    y = rng.normal(size=customers)[who] + X["a"].to_numpy() + 0.3 * rng.normal(size=n)
    (is_covered, width), visits = covered(X, y, m), np.bincount(who[:m], None, customers)[who[m:]]
    assert 0.84 < is_covered[visits == 1].mean() < 0.96
    assert np.median(width[visits == 1]) < np.median(width[visits == 0]) / 2


def test_rows_seen_often_give_no_part_to_a_view_that_was_dropped():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    y = np.sin(2 * X[:, 1]) + 0.2 * rng.normal(size=60)
    model = MKLRegressor(views={"noise": [0], "signal": [1]}).fit(X.repeat(6, 0), y.repeat(6))
    assert model.view_weights_["noise"] == 0
    assert not model.predict_per_view(X)["noise"].any()
