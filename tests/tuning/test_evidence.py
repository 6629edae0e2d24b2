"""The marginal likelihood against SciPy, and the kernel that it chooses."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel

import ltk_jax as ltk
from ltk_jax import kernels
from ltk_jax._selection import kernel_search
from ltk_jax.tuning import choose_kernel, log_marginal_likelihood

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=40)
GRAM = np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / 2)


@given(st.integers(0, 10**6), st.floats(0.01, 100))
def test_the_criterion_is_a_normal_density_at_its_best_scale(seed, gamma):
    weight = np.random.default_rng(seed).choice([0, 0.5, 3], 40)
    kept = weight > 0
    covariance = GRAM[kept][:, kept] / gamma + np.diag(1 / weight[kept])
    best = optimize.minimize_scalar(
        lambda s: -stats.multivariate_normal.logpdf(7 * Y[kept], cov=np.exp(s) * covariance)
    )
    found = log_marginal_likelihood(GRAM, np.where(kept, 7 * Y, 1e20), gamma, sample_weight=weight)
    assert found == pytest.approx(-best.fun, rel=1e-8)


def test_an_intercept_is_integrated_out():
    def cost(s):
        density = stats.multivariate_normal(cov=np.exp(s) * (GRAM / 0.3 + np.eye(40)))
        return -np.log(integrate.quad(lambda b: density.pdf(Y - b), -9, 9, epsabs=0)[0])

    best = optimize.minimize_scalar(cost, bounds=(-4, 1))
    found = log_marginal_likelihood(GRAM, Y + 1e6, 0.3, fit_intercept=True)
    assert found == pytest.approx(-best.fun, rel=1e-7)


def test_the_criterion_has_the_right_derivatives():
    def value(x):
        options = {"sample_weight": 1 + x * np.abs(Y), "fit_intercept": True}
        return log_marginal_likelihood(GRAM**x, Y + x * X[:, 2], x, **options)

    both = jax.jit(jax.vmap(lambda x: jax.jvp(jax.value_and_grad(value), (x,), (1.0,))))
    (values, slopes), (_, bends) = np.array(both(np.array([0.499, 0.5, 0.501, -1])))
    assert slopes[1] == pytest.approx((values[2] - values[0]) / 2e-3, rel=1e-4)
    assert bends[1] == pytest.approx((slopes[2] - slopes[0]) / 2e-3, rel=1e-4)
    assert np.isnan(slopes[3])


def test_the_chosen_kernel_is_what_its_fields_say():
    kernel = choose_kernel(X, Y)
    gram, scaled = np.asarray(kernel.gram(X)), X * np.sqrt(kernel.rates)
    rest = gram
    for weight, kind in zip(
        kernel.weights[0], (Matern(1, nu=1.5), Matern(3**-0.5, nu=0.5)), strict=False
    ):
        rest = rest - weight * kind(scaled) / (1 - kind(scaled).mean())
    assert np.linalg.matrix_rank(rest, tol=1e-6) <= 3
    assert np.trace(rest) / 40 == pytest.approx(float(kernel.weights[0, 2]))
    assert kernel.rates[0] > 5 * kernel.rates[2]
    evidence = log_marginal_likelihood(gram, Y / Y.std(), kernel.gamma, fit_intercept=True)
    assert kernel.log_evidence == pytest.approx(float(evidence))
    assert evidence > log_marginal_likelihood(GRAM, Y / Y.std(), 0.01, fit_intercept=True) + 10


def test_units_origins_and_absent_rows_change_nothing():
    weight, moved = np.arange(40) % 5 > 0, X * [1e-9, 1e6, -1] + [0, 1.7e9, 2000]
    moved[~weight] = 1e20
    plain = choose_kernel(X, Y, sample_weight=weight)
    other = choose_kernel(moved, 1e-8 * Y + 1e-6, sample_weight=3 * weight)
    np.testing.assert_allclose(
        other.gram(moved[weight]), plain.gram(X[weight]), rtol=1e-4, atol=1e-5
    )
    assert other.gamma == pytest.approx(3 * float(plain.gamma), rel=1e-4)


def test_bad_input_names_its_cause():
    for arguments, message in [
        ((X[:, 0], Y), r"shape \(m, d\)"),
        ((X * [1, 1, np.nan], Y), "X contains NaN"),
        ((X, Y[1:]), "y must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            choose_kernel(*arguments)
    with pytest.raises(ValueError, match="positive semidefinite"):
        log_marginal_likelihood(-GRAM, Y, 100.0)


@pytest.mark.slow
def test_views_in_blocks_and_in_float32(monkeypatch):
    monkeypatch.setattr(kernel_search, "_BLOCK", 64)
    rows = rng.normal(size=(150, 3))
    y = np.sin(2 * rows[:, 0]) + 0.1 * rng.normal(size=150)
    with jax.enable_x64(False):
        kernel = choose_kernel(rows.astype("f"), y.astype("f"), views="columns")
        fit = ltk.fit_kernel(kernel.gram(rows), y, kernel.gamma, fit_intercept=True)
        errors = fit.predict(kernel.gram(X, rows)) - np.sin(2 * X[:, 0])
    assert kernel.weights.dtype == np.float32
    assert not kernel.weights[1:].any()
    assert np.median(np.abs(errors)) < 0.05


@pytest.mark.slow
def test_the_search_can_be_compiled_batched_and_differentiated():
    def read(x):
        kernel = choose_kernel(X + x * X**2, Y + x * X[:, 2], tol=1e-12, max_iter=300)
        return jnp.stack([kernel.gamma, kernel.log_evidence, kernel.gram(X[:2])[0, 1]])

    both = jax.jit(jax.vmap(lambda x: (read(x), jax.jacrev(read)(x))))
    values, slopes = both(np.array([0.099, 0.1, 0.101, np.nan]))
    np.testing.assert_allclose(values[1], read(0.1), rtol=1e-4)
    np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / 2e-3, rtol=0.02)
    assert np.isnan([values[3], slopes[3]]).all()


def seasons(seed, period):
    random = np.random.default_rng(seed)
    time = random.uniform(0, 100, (40, 1))
    return time, 30 * np.sin(2 * np.pi * time[:, 0] / period) + time[:, 0] + random.normal(size=40)


def test_a_given_kernel_ends_where_scikit_learns_likelihood_is_highest():
    found = choose_kernel(
        X, 5 * Y, kernel=1.0 * kernels.Matern(1.0).on(range(3), [1.0] * 3), fit_intercept=False
    )
    inner = found.kernel.kernel
    ours = np.log([found.kernel.variance, *1 / (inner.scale * inner.kernel.omega), found.gamma])
    peer = GaussianProcessRegressor(1.0 * Matern([1.0] * 3) + WhiteKernel(0.1)).fit(X, 5 * Y)
    assert peer.log_marginal_likelihood(ours) > peer.log_marginal_likelihood_value_ - 1e-3
    assert found.converged


@pytest.mark.parametrize(("seed", "period"), [(0, 4.1), (1, 7.0), (2, 19.0)])
def test_a_period_is_found_from_a_poor_start_unless_it_is_fixed(seed, period):
    start = 100.0 * kernels.Periodic(9.0) + 1.0 * kernels.Linear()
    found = choose_kernel(*seasons(seed, period), kernel=start)
    assert found.kernel.kernels[0].kernel.period == pytest.approx(period, rel=0.005)
    assert found.gamma == pytest.approx(1, rel=0.6)
    if not seed:
        held = choose_kernel(*seasons(seed, period), kernel=start, fixed=["period"])
        assert held.kernel.kernels[0].kernel.period == 9


def test_a_bad_kernel_names_its_cause():
    for options, message in [
        ({"kernel": kernels.Gaussian([1, 2])}, "takes single kernels"),
        ({"kernel": kernels.Gaussian(-1)}, "omega must be finite and at least 0"),
        ({"kernel": kernels.Gaussian(1), "fixed": "period"}, r"are named \['omega'\]"),
        ({"kernel": kernels.Gaussian(1), "views": "columns"}, "drop views"),
        ({"fixed": ["omega"]}, "pass one as kernel="),
    ]:
        with pytest.raises(ValueError, match=message):
            choose_kernel(X, Y, **options)


@pytest.mark.slow
def test_a_given_kernel_is_learned_under_transforms_and_from_dates_in_float32():
    time, y = seasons(1, 7.0)
    start = 100.0 * kernels.Periodic(9.0) + 1.0 * kernels.Linear()

    def period(stretch):
        return (
            choose_kernel(stretch * time, y, kernel=start, tol=1e-9).kernel.kernels[0].kernel.period
        )

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(period)))(np.array([1.0, 1.5]))
    np.testing.assert_allclose(slopes, values / np.array([1.0, 1.5]), rtol=1e-3)
    dates = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(time[:, 0], "m")})
    with jax.enable_x64(False):
        start = 1.0 * kernels.Periodic(pd.Timedelta(9, "m"))
        found = choose_kernel(dates, (y - time[:, 0]).astype("f"), kernel=start).kernel
    assert found.kernel.period == pytest.approx(7 * 60, rel=0.005)


@pytest.mark.slow
def test_warps_and_a_mixing_are_learned_from_many_rows_in_any_units():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(7000, 6))
    f = np.sin(hidden.sum(axis=1))
    X = np.c_[1e6 + np.exp(hidden[:, :3]), 1e-3 * hidden[:, 3:], np.ones(7000)]
    y, weight = 50 * (f + 0.1 * rng.normal(size=7000))[:6000], np.full(6000, 7.0)
    errors = []
    for warp in (False, True):
        found = ltk.tuning.choose_kernel(X[:6000], y, sample_weight=weight, warp=warp)
        gram = ltk.operators.blocked(found.kernel, X[:6000])
        fit = ltk.fit_kernel(gram, y, found.gamma, sample_weight=weight, fit_intercept=True)
        errors.append(np.mean((gram.predict(fit, X[6000:]) / 50 - f[6000:]) ** 2))
    assert errors[1] < min(0.01, errors[0] / 10)
    assert found.weights.shape == (1, 4)
    assert found.weights.sum() == pytest.approx(1)


def test_warps_are_refused_under_a_trace_and_beside_a_kernel():
    X = np.random.default_rng(0).normal(size=(9, 2))
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.eval_shape(lambda y: ltk.tuning.choose_kernel(X, y, warp=True), X[:, 0])
    with pytest.raises(ValueError, match="drop kernel"):
        ltk.tuning.choose_kernel(X, X[:, 0], kernel=ltk.kernels.Linear(), warp=True)
