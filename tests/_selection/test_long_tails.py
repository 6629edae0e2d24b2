"""The default regressor where a column or the noise is far from normal."""

import numpy as np
import pytest

from ltk_jax.estimators import MKLRegressor

pytestmark = pytest.mark.slow


def error(X, y, m):
    return np.mean((MKLRegressor(progress=False).fit(X[:m], y[:m]).predict(X[m:]) - y[m:]) ** 2)


@pytest.mark.parametrize(("m", "code"), [(500, 999_999_999), (3000, 9999)])
def test_a_code_for_a_missing_value_does_not_hide_its_column(m, code):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m + 1000, 3))
    y = np.sin(2 * X[:, 0]) * X[:, 1] + X[:, 0] + 0.1 * rng.normal(size=len(X))
    X[:3, 0] = code
    assert error(X, y, m) < 0.03


def test_noise_that_grows_away_from_the_centre_is_not_taken_for_signal():
    rng = np.random.default_rng(0)
    sizes = np.exp(0.6 * rng.normal(size=(6000, 1)))
    X, y = sizes * rng.normal(size=(6000, 6)), sizes[:, 0] * rng.normal(size=6000)
    assert error(X, y, 800) < 1.03 * y[800:].var()
