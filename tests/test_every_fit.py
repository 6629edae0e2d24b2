"""What holds for every fit on kernels or columns. The task fits have their own such tests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_losses import LogCosh, Pinball
from scipy.optimize import minimize

import ltk_jax as ltk
from ltk_jax.constraints import Box, Wedge
from ltk_jax.kernels import Gaussian, GaussianFamily, make_bank

slow = pytest.mark.slow
rng = np.random.default_rng(0)
# On this grid, every offset below is exact in float32.
X = np.round(8 * rng.normal(size=(24, 3))) / 8
Y = np.round(8 * (np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=24))) / 8
NOISY_Y = Y + 0.05 * rng.normal(size=24)
WEIGHT = (np.arange(24) % 6 > 0) * 1.0


def grams_of(X):
    return jnp.exp(-jnp.square(X.T[:, :, None] - X.T[:, None, :]))


FITS = {
    "kernel": lambda X, *a, **k: ltk.fit_kernel(grams_of(X).sum(axis=0), *a, **k),
    "mkl": lambda X, *a, **k: ltk.fit_mkl(grams_of(X), *a, **k),
    "structured": lambda X, *a, **k: ltk.fit_structured_mkl(grams_of(X), *a, Wedge(), **k),
    "sparse": ltk.fit_sparse,
    "continuous": lambda *a, **k: ltk.fit_continuous(GaussianFamily(0.05, 5), *a, **k),
}


def fits(*quick):
    return [x if x in quick else pytest.param(x, marks=slow) for x in FITS]


@pytest.mark.parametrize("name", fits("mkl", "sparse"))
def test_origins_units_and_fill_values_change_nothing_in_float32(name):
    options = {"fit_intercept": True, "sample_weight": WEIGHT}
    truth = FITS[name](X[WEIGHT > 0], Y[WEIGHT > 0], 1.0, fit_intercept=True)
    plain = FITS[name](X.astype("f"), Y, 1.0, **options)
    assert plain.lower_bound <= truth.objective <= plain.objective * (1 + 1e-6)

    @given(*map(st.sampled_from, ([0, 2000, 2**18, 1e6], [0, 2000], [1, 2.0**-66], [0, 1e20])))
    def check(y_offset, x_offset, unit, fill):
        rows, y = X + x_offset, unit * (Y + y_offset)
        rows[WEIGHT == 0], y[WEIGHT == 0] = fill, fill * unit
        is_priced = name in ("structured", "sparse")
        result = FITS[name](rows.astype("f"), y.astype("f"), unit if is_priced else 1, **options)
        assert result.converged
        assert result.n_iter == plain.n_iter
        scale = 1 if name == "structured" else unit
        np.testing.assert_allclose(np.float64(result.coef) / scale, plain.coef, atol=2e-3)
        if unit == 1:
            np.testing.assert_allclose(result.objective, plain.objective, rtol=1e-4)

    check()


@pytest.mark.parametrize("name", fits("kernel"))
def test_a_refused_fit_has_no_derivative(name):
    def read(y, gamma):
        result = FITS[name](X, y, gamma)
        return result.objective + result.coef.sum()

    slopes = jax.jit(jax.grad(read, (0, 1)))
    for y, gamma in ((Y, -1.0), (np.r_[np.nan, Y[1:]], 1.0)):
        assert all(np.isnan(slope).all() for slope in slopes(y, gamma))


@slow
@pytest.mark.parametrize("loss", [LogCosh(), Pinball(0.7)], ids=["smooth", "kinked"])
@pytest.mark.parametrize("name", FITS)
def test_a_loss_of_your_own_has_the_right_gradients(name, loss):
    def read(gamma):
        result = FITS[name](X, NOISY_Y, gamma, loss=loss, fit_intercept=True, tol=1e-10)
        return jnp.stack([result.objective, jnp.sum(result.coef**2) + result.intercept]), result.gap

    both = jax.jit(lambda gamma: jax.jvp(read, (gamma,), (1.0,)))
    (_, gap), (slopes, _) = both(0.8)
    above, below = (both(0.8 + step)[0][0] for step in (1e-3, -1e-3))
    assert gap <= 1e-6
    np.testing.assert_allclose(slopes, (above - below) / 2e-3, rtol=5e-3, atol=1e-4)


def test_a_loss_of_your_own_reaches_the_optimum():
    gram = np.asarray(grams_of(X).sum(axis=0))
    features = np.linalg.cholesky(gram + 1e-12 * np.eye(24))
    truth = minimize(lambda w: np.log(np.cosh(Y - features @ w)).sum() + w @ w, np.zeros(24)).fun
    assert ltk.fit_kernel(gram, Y, 1.0, loss=LogCosh()).objective == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize("fit", [ltk.fit_kernel, lambda K, *a: ltk.fit_mkl([K, 0 * K], *a)])
def test_the_learned_kernel_is_checked_in_full(fit):
    rows = rng.normal(size=(300, 2))
    gram = np.exp(-((rows[:, None] - rows) ** 2).sum(axis=2))
    gram[[298, 299], [299, 298]] += 0.3
    with pytest.raises(ValueError, match="not positive semidefinite"):
        fit(gram, rows[:, 0], 10.0)


def test_kernels_of_zero_are_certified_at_any_gamma():
    result = ltk.fit_kernel(np.zeros((24, 24), "f"), Y, 1e-25)
    assert result.converged
    assert result.objective == pytest.approx(Y @ Y)


def test_few_features_are_certified_in_float32_at_a_small_gamma():
    kernels = ltk.operators.LowRankKernels(X.T[:, None, :].astype("f"))
    result, truth = ltk.fit_mkl(kernels, Y, 1e-4), np.linalg.lstsq(X, Y)[1][0]
    assert result.lower_bound <= truth * (1 + 1e-4)
    assert result.objective == pytest.approx(truth, rel=1e-3)


def test_nothing_that_is_kept_shares_the_callers_memory():
    memory = np.empty(X.size + 8)
    start = -memory.ctypes.data % 64 // 8
    rows, lower = memory[start : start + X.size].reshape(X.shape), np.ones(3)
    rows[:] = X
    bank = make_bank(rows, Gaussian(1.0))
    kept = (
        bank,
        ltk.operators.tiled(bank, rows),
        ltk.operators.make_feature_map(rows, Gaussian(1.0), 24),
        Box(lower, 2.0),
    )
    before = [np.array(leaf) for leaf in jax.tree.leaves(kept)]
    rows *= 3
    lower *= 3
    assert all(map(np.array_equal, before, jax.tree.leaves(kept)))


def test_refused_input_has_no_derivative_around_the_fits_either():
    bank = make_bank(X, Gaussian(1.0))
    feature_map = ltk.operators.make_feature_map(X, Gaussian(1.0), 24)
    spoiled = np.where(np.arange(24)[:, None] == 0, np.nan, X)
    for function, argument in [
        (lambda gamma: ltk.tuning.leave_one_out(X @ X.T, Y, gamma).sum(), -1.0),
        (lambda rows: ltk.operators.tiled(bank, rows).apply(Y[:, None]).sum(), spoiled),
        (lambda rows: feature_map.kernels(rows).features.sum(), spoiled),
    ]:
        assert np.isnan(jax.jit(jax.grad(function))(argument)).all()
