"""Cycles in a column of dates: found where they are, and nowhere else."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import ltk_jax as ltk
from ltk_jax._selection.drift import Drift
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import Rows, Training
from ltk_jax._tables.seasons import Seasons
from ltk_jax.estimators import MKLRegressor

pytestmark = pytest.mark.lengthy

matplotlib.use("Agg")
DAY = 86400.0


def cycles_in(days, y):
    found = Seasons.find(DAY * days[:, None], y, [0], ["t"])
    return {name.split()[1] for name in found.names} if found else set()


def test_each_cycle_is_found_at_uneven_times_and_a_random_walk_has_none():
    rng = np.random.default_rng(0)
    days = np.sort(rng.uniform(0, 1200, 3000))
    parts = {"yearly": np.sin(days / 58.13), "weekly": days % 7 > 5, "daily": abs(days % 1 - 0.4)}
    for name, part in parts.items():
        assert cycles_in(days, part + days / 300 + 0.3 * rng.normal(size=3000)) == {name}
    walks = np.cumsum(rng.normal(size=(30, 500)), axis=1)
    assert sum(bool(cycles_in(3.0 * np.arange(500), walk)) for walk in walks) <= 1


def test_a_growing_season_is_forecast_beside_another_column(tmp_path):
    rng, months = np.random.default_rng(1), np.arange(144)
    dates = pd.date_range("2001-01-01", periods=144, freq="MS")
    table = pd.DataFrame({"month": dates, "price": rng.normal(size=144)})
    season = (5 + months / 20) * np.cos(np.pi * months / 6)
    y = season + months / 5 + np.cumsum(0.2 * rng.normal(size=144)) + 2 * table.price.to_numpy()
    ltk.save(MKLRegressor().fit(table[:120], y[:120]), tmp_path / "model")
    model = ltk.load(tmp_path / "model")
    assert np.sqrt(np.mean((model.predict(table[120:]) - y[120:]) ** 2)) < 1.5
    parts = model.predict_per_view(table)
    assert_allclose(parts["seasons"], season, atol=0.6)
    assert_allclose(sum(parts.values()) + model.intercept_, model.predict(table))
    std = model.predict(table[120:].assign(price=0), return_std=True)[1]
    assert std[-1] > 1.5 * std[0]
    drawn = ltk.plot.seasons(model, table).lines[0].get_ydata()
    assert_allclose(drawn - drawn.mean(), parts["seasons"] - parts["seasons"].mean(), atol=1e-9)
    with pytest.raises(ValueError, match="found cycles"):
        ltk.plot.seasons(MKLRegressor().fit(table[:120], table.price[:120]), table)


def test_a_forecast_goes_on_from_the_latest_slope_and_the_latest_seasons():
    months, noise = np.arange(144), 0.2 * np.random.default_rng(0).normal(size=144)
    table = pd.DataFrame({"month": pd.date_range("2001-01-01", periods=144, freq="MS")})
    trend = np.maximum(months - 70, 0) / 2
    season = 5 * np.cos(np.pi * months / 6 + np.clip(2 - abs(months - 60) / 18, 0, 1))
    model = MKLRegressor().fit(table[:120], (trend + season + noise)[:120])
    parts = model.predict_per_view(table[120:])
    assert_allclose(parts["seasons"], season[120:], atol=0.8)
    assert_allclose(parts["all"] + model.intercept_, trend[120:], atol=1.5)
    assert {"all: changing trend", "all: changing seasons"} <= set(model.named_weights_)


def test_only_the_view_of_a_date_changes_with_it():
    rng, days = np.random.default_rng(0), np.arange(120)
    table = pd.DataFrame({"price": rng.normal(size=120), "day": pd.date_range("2001", periods=120)})
    y = np.abs(days - 60) / 10 + (days % 7 > 4) * days / 40 + table.price + rng.normal(size=120) / 5
    model = MKLRegressor(views="columns").fit(table, y)
    changing = {name.split(":")[0] for name in model.named_weights_ if "changing" in name}
    assert changing == {"day"}
    parts = model.predict_per_view(table)
    assert_allclose(sum(parts.values()) + model.intercept_, model.predict(table))
    assert np.std(parts["price"] - table.price) < 0.1


@pytest.mark.parametrize(("grows", "least"), [(False, 0.85), (True, 0.75)])
def test_forecasts_of_a_wandering_trend_are_covered(grows, least):
    rng, months, covered = np.random.default_rng(0), np.arange(144), []
    table = pd.DataFrame({"month": pd.date_range("2001-01-01", periods=144, freq="MS")})
    for _ in range(8):
        walk = np.cumsum(0.01 + 0.01 * rng.normal(size=144))
        rest = 0.2 * np.sin(np.pi * months / 6) + 0.03 * rng.normal(size=144)
        y = np.exp(walk) * (1 + rest) if grows else walk + rest
        lower, upper = MKLRegressor().fit(table[:120], y[:120]).predict_interval(table[120:])
        covered.append((lower < y[120:]) & (y[120:] < upper))
    assert np.mean(covered) > least


def test_the_size_of_a_season_does_not_widen_a_forecast():
    """Far ahead, 90% of this noise lies in a range of 3.8."""
    table = pd.DataFrame({"month": pd.date_range("2001-01-01", periods=144, freq="MS")})
    noise = signal.lfilter([1], [1, -0.5], np.random.default_rng(0).normal(size=120))
    model = MKLRegressor().fit(table[:120], 20 * np.cos(np.pi * np.arange(120) / 6) + noise)
    lower, upper = model.predict_interval(table[132:])
    assert_allclose(upper - lower, 3.8, rtol=0.3)


def test_drift_is_the_variance_of_a_random_walk():
    """Its best forecast is its last value, whose error has the variance h."""
    rng, times = np.random.default_rng(0), np.arange(200.0)
    y, ones = np.cumsum(rng.normal(size=(200, 300)), axis=0), np.ones(200)

    def last_value(holdout):
        (fold,) = holdout.folds()
        return HeldOut(fold.rows, np.tile(y[fold.fitted][-1], (len(fold.rows), 1)))

    given = (
        Training(times[:, None], y, ones),
        [0],
        Holdout(ones, ones, 0 * times.astype(int), times),
    )
    drift = Drift.fit(*given, last_value, lambda scores: scores)
    found = drift.squares(Rows(np.array([[100.0], [199], [229]])), np.ones((3, 1)), None).mean(
        axis=1
    )
    assert_allclose(found, [0, 0, 30], rtol=0.2)
