"""The losses with no conjugate, `Cox` and `Smooth`, in the kernel fits and the sparse one."""

import jax
import jax.numpy as jnp
import mkl_reference
import numpy as np
import pytest
from constraint_cases import make_cases
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec
from mkl_reference import M, assert_certifies, weights
from scipy.optimize import minimize
from survival_reference import (
    kernel_optimum,
    least_value,
    partial_likelihood,
    sparse_optimum,
    survival_times,
)

import ltk_jax as ltk
from ltk_jax._duality.smooth import transposed
from ltk_jax._duality.units import standard_form
from ltk_jax.losses import Cox, Logistic, Poisson, Smooth

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
N, CASES, WEIGHT = 8, make_cases(8), weights()


def problem(seed=0, censored=0.3):
    rng = np.random.default_rng(seed)
    X = np.round(8 * rng.normal(size=(M, N + 2))) / 8
    return X[:, :N], survival_times(X[:, 0] - X[:, 1] + X[:, N], rng, censored), X[:, N:]


def grams_of(X):
    return jnp.exp(-jnp.square(X.T[:, :, None] - X.T[:, None, :]))


X, Y, Z = problem()
GRAMS = np.asarray(grams_of(X))
FITS = {
    "kernel": lambda X, *a, **k: ltk.fit_kernel(grams_of(X).sum(axis=0), *a, **k),
    "mkl": lambda X, *a, **k: ltk.fit_mkl(grams_of(X), *a, **k),
    "sparse": ltk.fit_sparse,
}
COX = {"loss": Cox(), "sample_weight": WEIGHT, "covariates": Z}


@given(st.integers(0, 99), st.sampled_from([1, 1e4]))
def test_cox_is_its_definition_at_any_range_of_risks(seed, spread):
    y, z = problem(seed)[1], spread * np.random.default_rng(seed).normal(size=M)
    assert WEIGHT @ Cox()(y, z, WEIGHT) == pytest.approx(partial_likelihood(y, z, WEIGHT))


def test_a_long_float32_sum_keeps_its_digits():
    m = 5000
    y, z = np.column_stack([np.arange(m, 0, -1), np.ones(m)]), np.zeros(m, "f")
    found = Cox()(y, z, np.full(m, 0.3))
    np.testing.assert_allclose(found, np.log(0.3 * np.arange(1, m + 1)), atol=2e-6)


def test_the_factored_hessian_is_the_hessian():
    risk = standard_form(Y, M, np.float64, 1.0, Cox(), WEIGHT, False)[0].risk

    @jax.jit
    def both(z):
        (_, h, T), identity = risk.expansion(z), jnp.eye(M)
        factored = transposed(T.apply, h * T.apply(identity))
        return factored, jax.hessian(risk.value)(z)[:, 0, :, 0], T.solve(T.apply(identity))

    factored, hessian, identity = both(X[:, :1])
    np.testing.assert_allclose(factored, hessian, atol=1e-13)
    np.testing.assert_allclose(identity, np.eye(M), atol=1e-13)


@pytest.mark.parametrize("loss", [Cox(), Smooth(Logistic().__call__)])
def test_a_shrunk_slope_proves_nearly_all_that_it_can(loss):
    y = Y if isinstance(loss, Cox) else np.sign(X[:, 1] + 0.01)
    risk, z = standard_form(y, M, np.float64, 1.0, loss, WEIGHT, False)[0].risk, X[:, :1]
    about = jax.jit(lambda z: risk.about(z))(z)
    dual, proved = about.feasible(z), jax.jit(lambda a: about.dual_value(a))
    tilted = jax.jit(jax.value_and_grad(lambda v, a: risk.value(v[:, None]) + v @ a[:, 0]))
    for lost in (0.5, 1e-3):
        shrunk = (1 - lost) * dual
        truth = minimize(tilted, z[:, 0], (shrunk,), jac=True, tol=1e-9).fun
        assert (1 - lost) * proved(dual) <= proved(shrunk) <= truth
    assert truth - proved(shrunk) < 0.1 * lost * risk.value(z)


@pytest.mark.parametrize(("gamma", "censored"), [(3.0, 0.3), (0.3, 0.7), (0.03, 0.0)])
def test_cox_with_ties_weights_and_covariates_reaches_the_optimum(gamma, censored):
    X, y, Z = problem(1, censored)
    grams, options = np.asarray(grams_of(X)), COX | {"covariates": Z + 100}
    result = ltk.fit_mkl(grams, y, gamma, **options)
    assert_certifies(result, kernel_optimum(None, 1, grams, y, gamma, **COX | {"covariates": Z}))
    loss = partial_likelihood(y, np.asarray(result.predict(grams, covariates=Z + 100)), WEIGHT)
    assert result.objective == pytest.approx(
        loss + gamma * float(result.norms.sum()) ** 2, rel=1e-6
    )
    assert result.intercept == 0

    result = ltk.fit_sparse(X + 100, y, gamma, **options)
    truth = sparse_optimum(X, y, gamma, CASES["orthant"], **COX | {"covariates": Z})
    assert_certifies(result, truth)
    loss = partial_likelihood(y, np.asarray(result.predict(X, covariates=Z)), WEIGHT)
    assert result.objective == pytest.approx(loss + gamma * np.abs(result.coef).sum(), rel=1e-9)
    assert result.intercept == 0


@slow
def test_cox_under_sets_that_need_an_interior_point():
    case = CASES["group_wedge"]
    result = ltk.fit_structured_mkl(GRAMS, Y, 0.3, case.constraint, **COX)
    assert_certifies(result, kernel_optimum(case, "structured", GRAMS, Y, 0.3, **COX))
    case, options = CASES["wedge2"], {"loss": Cox(), "positive": True, "ridge": 0.1}
    result = ltk.fit_sparse(X, Y, 0.3, case.constraint, **options)
    assert_certifies(result, sparse_optimum(X, Y, 0.3, case, **options))


@slow
def test_cox_on_features_is_cox_on_their_kernels():
    features = X.T.reshape(4, 2, M)
    result = ltk.fit_mkl(ltk.operators.LowRankKernels(features), Y, 0.3, p=2, **COX)
    assert_certifies(result, kernel_optimum(None, 2, features.mT @ features, Y, 0.3, **COX))


@slow
@pytest.mark.parametrize("name", ["sparse", "mkl"])
def test_origins_units_and_fill_values_change_nothing_in_float32(name):
    truth = FITS[name](X, Y, 1.0, **COX)
    size = truth.objective - least_value(Y, WEIGHT)

    @given(*map(st.sampled_from, ([0, 1.7e9], [0, 2000], [1, 2.0**-20], [0, -1e20])))
    def check(start, offset, unit, fill):
        rows, y, covariates = X + offset, Y + [start, 0], Z + offset  # noqa: RUF005
        rows[WEIGHT == 0] = y[WEIGHT == 0] = covariates[WEIGHT == 0] = fill
        options = COX | {"sample_weight": unit * WEIGHT, "covariates": covariates}
        result = FITS[name](rows.astype("f"), y, unit, **options)
        assert result.converged
        shift = np.log(unit) * WEIGHT @ Y[:, 1]
        assert result.lower_bound / unit - shift <= truth.objective + 1e-5 * size
        assert abs(result.objective / unit - shift - truth.objective) <= 1e-3 * size

    check()


def test_max_gamma_and_a_path_under_cox():
    top = ltk.max_gamma(X, Y, loss=Cox())
    fits = ltk.tuning.path(ltk.fit_sparse, top * np.array([1.01, 0.99, 0.1]), X, Y, loss=Cox()).fits
    assert [np.count_nonzero(fit.coef) for fit in fits[:2]] == [0, 1]
    assert_certifies(fits[2], sparse_optimum(X, Y, 0.1 * top, CASES["orthant"], loss=Cox()))


@slow
@pytest.mark.parametrize("name", ["mkl", "sparse"])
def test_cox_derivatives_match_finite_differences(name):
    def read(t):
        options = {"sample_weight": WEIGHT * (1 + t * X[:, 3]), "covariates": Z + t * X[:, :2]}
        result = FITS[name](X + t * X[::-1], Y, 0.5 + t, loss=Cox(), tol=1e-12, **options)
        return jnp.concatenate([result.coef, result.covariate_coef, result.objective[None]])

    both = jax.jit(lambda t: jax.jvp(read, (t,), (1.0,)))
    differences = (both(1e-4)[0] - both(-1e-4)[0]) / 2e-4
    np.testing.assert_allclose(both(0.0)[1], differences, rtol=1e-3, atol=1e-4)


@slow
def test_second_derivatives_under_vmap_and_shard_map():
    def size(gamma):
        return FITS["kernel"](X, Y, gamma, loss=Cox(), tol=1e-12).norm

    each = jax.vmap(lambda gamma: jax.jvp(jax.grad(size), (gamma,), (jnp.ones_like(gamma),)))
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("fits",)), PartitionSpec("fits")
    sharded = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec))
    slopes, bends = map(np.asarray, sharded(np.array([0.499, 0.5, 0.501, -1])))
    assert bends[1] == pytest.approx((slopes[2] - slopes[0]) / 0.002, rel=1e-3)
    assert np.isnan(slopes[3])


@pytest.mark.parametrize("name", ["mkl", pytest.param("sparse", marks=slow)])
def test_covariates_that_order_the_events_are_named(name):
    y = np.column_stack([1 + np.argsort(np.argsort(-Z[:, 0] - X[:, 0] / 64)), Y[:, 1]])
    options = COX | {"covariates": Z + X[:, :2] / 64}
    with pytest.warns(ltk.ConvergenceWarning, match="order the events"):
        result = FITS[name](X, y, 3.0, **options)
    assert result.status == ltk.Status.SEPARATED
    assert result.objective == pytest.approx(least_value(y, WEIGHT), abs=1e-12)
    assert np.isfinite(result.gap)


def test_a_slope_that_cannot_be_balanced_proves_zero():
    risk = standard_form(Y, M, np.float64, 1.0, Cox(), WEIGHT, False, covariates=Z)[0].risk
    assert jax.jit(lambda z: risk.about(z, 0 * z).dual_value(0 * z))(1e6 * X[:, :1]) == 0


def test_a_smooth_loss_with_no_minimum_is_brought_below_rounding():
    loss = Smooth(Logistic().__call__)
    result = ltk.fit_kernel(GRAMS[0], np.ones(M), 1.0, loss=loss, fit_intercept=True)
    assert result.converged
    assert 0 <= result.objective <= 1.001 * M * np.exp(-result.intercept) < 1e-22


def test_a_smooth_loss_may_be_negative():
    grams, y = mkl_reference.problem(Poisson())
    y *= 5
    options = {"sample_weight": WEIGHT, "fit_intercept": True}
    result = ltk.fit_mkl(grams, y, 0.1, loss=Smooth(lambda y, z: jnp.exp(z) - y * z), **options)
    truth = mkl_reference.optimum(grams, y, 0.1, loss=Poisson(), **options)
    least = WEIGHT @ (y - y * np.log(y.clip(1e-9)))
    assert result.converged
    assert least + truth < 0
    assert result.lower_bound - least <= truth * (1 + 1e-7)
    assert result.objective - least == pytest.approx(truth, rel=1e-6)


@slow
@pytest.mark.parametrize("name", ["kernel", "sparse"])
def test_a_smooth_loss_on_several_outputs_has_its_twins_values_and_derivatives(name):
    def read(loss):
        def fit(gamma):
            result = FITS[name](
                X, np.sign(Z + 0.01), gamma, loss=loss, fit_intercept=True, tol=1e-10
            )
            return jnp.append(result.coef, result.objective)

        return jax.jvp(fit, (0.5,), (1.0,))

    found = read(Smooth(lambda y, z: jnp.logaddexp(0, -y * z)))
    np.testing.assert_allclose(found, read(Logistic()), atol=1e-4)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (Cox(), Y[:, ::-1], "swapped"),
        (Cox(), Y * [-1, 1], "negative time"),
        (Cox(), np.column_stack([Y[:, 0], WEIGHT == 0]), "no event"),
        (Cox(), Y * [1, 2], "1 for an event"),
        (Cox(), Y * [np.nan, 1], "NaN"),
        (Cox(), Y[:, 0], r"shape \(20, 2\)"),
        (Smooth(lambda y, z: jnp.log1p((y - z) ** 2)), X[:, 0], "convex"),
        (Smooth(lambda y, z: jnp.exp(z) - y * z), X[:, 0], "bounded below"),
        (Smooth(lambda y, z: z - y * jnp.log(z)), Y[:, 0], "finite at z = 0"),
    ],
)
def test_bad_targets_and_losses_are_named(loss, y, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_sparse(X, y, 1.0, loss=loss, sample_weight=WEIGHT)


@pytest.mark.parametrize(("loss", "y"), [(Cox(), Y), (Smooth(lambda y, z: (y - z) ** 2), Z[:, 0])])
def test_the_other_fits_say_that_they_cannot(loss, y):
    task, c, family = np.arange(M) % 2, np.zeros(M), ltk.kernels.GaussianFamily(0.1, 1)
    for call in (
        lambda: ltk.fit_continuous(family, X, y, 1.0, loss=loss),
        lambda: ltk.fit_task_features(X, y, task, 1.0, loss=loss),
        lambda: ltk.fit_task_clusters(X, y, task, 1.0, 1, loss=loss),
        lambda: ltk.fit_kernel_task_features(GRAMS[0], y, task, 1.0, loss=loss),
        lambda: ltk.dual.lower_bound(GRAMS, y, 1.0, c, loss=loss),
        lambda: ltk.dual.sparse_lower_bound(X, y, 1.0, c, loss=loss),
    ):
        with pytest.raises(ValueError, match="It is for fit_kernel, fit_mkl"):
            call()
