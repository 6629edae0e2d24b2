"""The search finds the maximum, and nothing lies above its bound."""

import continuous_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from continuous_reference import BLOCKS, FAMILY, GAMMA, M
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial.chebyshev import chebgrid2d
from scipy.optimize import lsq_linear

import ltk_jax as ltk
from ltk_jax._numerics import chebyshev
from ltk_jax._numerics.ascent import Ascent
from ltk_jax.kernels import Family, FiniteFamily, GaussianFamily, LaplacianFamily

pytestmark = [pytest.mark.lengthy, pytest.mark.filterwarnings("ignore:Every kernel in the range")]


def assert_encloses(X, c, lower, upper, tightness=1e-7):
    found = ltk.search_kernel(GaussianFamily(lower, upper, BLOCKS), X, c)
    apart = reference.distances(X)
    top = reference.highest_form(apart, c, lower, upper, count=400)
    assert top <= found.upper_bound <= top + tightness * np.sum(np.abs(c)) ** 2 / M
    np.testing.assert_allclose(found.value, top, rtol=tightness)
    attained = c @ reference.grams(apart, found.params) @ c
    np.testing.assert_allclose(found.value, attained, rtol=tightness)
    return found


@given(st.integers(0, 1000), st.sampled_from([0, 1e-4, 0.1]), st.floats(-1, 5))
def test_no_scan_passes_the_bound(seed, lower, log_upper):
    X, _ = reference.problem(seed)
    assert_encloses(X, np.random.default_rng(seed).normal(size=M), lower, 10**log_upper)


@given(st.floats(-5, 5), st.floats(-5, 5), st.integers(3, 7))
def test_narrow_peaks_in_a_wide_box(first, second, half_period):
    # A wave along a line has a sharp peak at the rate that matches its period.
    line = np.arange(M, dtype=float)
    X = np.stack([line * 10**first, line % 2 * 10**second, 0 * line], axis=1)
    c = np.sin(np.pi * line / half_period) * np.hanning(M) * (1 + line % 2)
    assert_encloses(X, c, 1e-14, 1e14)


@given(st.integers(0, 1000))
def test_maxima_on_the_boundary(seed):
    X, y = reference.problem(seed)
    found = assert_encloses(X, np.abs(y), 0.01, 30)
    np.testing.assert_array_equal(found.params, [0.01, 0.01])
    c = np.zeros(M)
    c[:2], X[1] = (1, -1), X[0] + 0.1
    np.testing.assert_array_equal(assert_encloses(X, c, 0.01, 30).params, [30, 30])


@pytest.mark.parametrize("scale", [0, 1e-120, 1e120])
def test_the_size_of_c_does_not_matter(scale):
    X, y = reference.problem()
    plain, scaled = (ltk.search_kernel(FAMILY, X, factor * y) for factor in (1, scale))
    np.testing.assert_allclose(scaled.upper_bound, scale**2 * plain.upper_bound, rtol=1e-9)


@pytest.mark.slow
def test_float32_bounds_are_true():
    for seed in range(20):
        X, c = (array.astype(np.float32) for array in reference.problem(seed))
        found = ltk.search_kernel(FAMILY, X, c - 0.3)
        top = reference.highest_form(reference.distances(X), c - 0.3, 0.01, 30)
        assert found.value.dtype == np.float32
        assert top <= found.upper_bound < 1.1 * top
        np.testing.assert_allclose(found.value, top, rtol=1e-4)


def test_a_finite_family_is_enumerated():
    (X, c), rates = reference.problem(outputs=(2,)), reference.grid(0.01, 30, 2, 4)
    found = ltk.search_kernel(FiniteFamily(reference.gaussian, rates), X, c)
    forms = np.einsum("ik,nij,jk->n", c, reference.grams(reference.distances(X), rates), c)
    np.testing.assert_array_equal(found.params, rates[forms.argmax()])
    assert forms.max() <= found.upper_bound <= forms.max() * (1 + 1e-12)


def test_a_users_family_is_climbed_but_not_bounded():
    for seed in range(10):
        X, c = reference.problem(seed)
        found = ltk.search_kernel(Family(reference.gaussian, [0.01, 0.01], 30), X, c - 0.3)
        top = reference.highest_form(reference.distances(X), c - 0.3, 0.01, 30)
        np.testing.assert_allclose(found.value, top, rtol=1e-8)
        assert found.upper_bound == np.inf


def test_the_dual_bound_of_any_c():
    (X, y), (_, other) = reference.problem(), reference.problem(1)
    for c in (y, other):
        top = reference.highest_form(reference.distances(X), c, 0.01, 30)
        expected = GAMMA * (2 * c @ y - GAMMA * c @ c - top)
        bound = ltk.dual.continuous_lower_bound(FAMILY, X, y, GAMMA, c)
        assert expected - 1e-8 <= bound <= expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GaussianFamily, LaplacianFamily])
def test_one_rate_per_column_needs_no_matrix_per_column(kind):
    m, d = 400, 400
    search = jax.jit(lambda X, c: ltk.search_kernel(kind(0, 1, "columns"), X, c, n_starts=64))
    program = search.lower(np.zeros((m, d)), np.zeros(m)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * m * m * d / 5


@pytest.mark.parametrize(
    ("kind", "metric"), [(GaussianFamily, "sqeuclidean"), (LaplacianFamily, "cityblock")]
)
@pytest.mark.parametrize("count", [2, 5, 20])
def test_each_way_of_computing_a_kernel(kind, metric, count):
    (X, _), (Z, _) = reference.problem(d=21), reference.problem(1, m=5, d=21)
    blocks, rates = np.arange(21) % count, np.linspace(0, 0.1, count)
    gram = jax.jit(lambda X, Z: kind(0, 1, blocks)._grams(X, Z)(jnp.asarray(rates)))(X, Z)
    expected = reference.grams(reference.distances(X, Z, blocks, metric), rates)
    np.testing.assert_allclose(gram, expected, rtol=1e-12)


@jax.jit
def series_maximum(series):
    return chebyshev.maximum(series, jnp.asarray(1e-9), jnp.asarray(-np.inf))


@pytest.mark.parametrize(
    ("seed", "decay", "looseness"), [(0, 0.5, 1e-9), (1, 0.8, 1e-9), (2, 0.9, 1e-9), (3, 1, 1e-3)]
)
def test_a_series_never_exceeds_its_bound(seed, decay, looseness):
    # With no decay the work runs out, and the bound is loose but still true.
    degrees = np.arange(chebyshev.NODES)
    series = np.random.default_rng(seed).normal(size=(len(degrees),) * 2)
    series *= decay ** (degrees[:, None] + degrees)
    found, x = series_maximum(series), np.cos(np.linspace(0, np.pi, 1001))
    assert chebgrid2d(x, x, series).max() <= found.bound
    assert found.bound - found.value <= looseness * np.abs(series).sum()


@given(st.floats(0, 1), st.floats(0.03, 0.2))
def test_the_interpolation_error_covers_a_pole_beside_the_interval(centre, height):
    # This is at most 1 where |Im t| <= 0.9 height.
    def f(t):
        return 0.19 * height**2 / ((t - centre) ** 2 + height**2)

    series, miss = chebyshev.interpolate(jnp.asarray(f(chebyshev.nodes(chebyshev.NODES))[:, None]))
    t = np.linspace(0, 1, 2001)
    error = np.abs(chebgrid2d(1 - 2 * t, 0, np.asarray(series)) - f(t)).max()
    assert error <= chebyshev.interpolation_error(0.9 * height) + chebyshev.LEBESGUE * miss


def test_ascent_solves_bounded_least_squares():
    @jax.jit
    def solve(A, b):
        gain = jax.value_and_grad(lambda x: -jnp.sum((A @ x - b) ** 2))
        ascent = Ascent(gain, jnp.zeros(10), jnp.ones(10), lambda _: 1e-14, 150)
        starts = jnp.linspace(jnp.zeros(10), jnp.ones(10), 9)
        return ascent.from_one(starts[4])[0], *ascent.from_many(starts, 7, lanes=3)

    for seed in range(10):
        rng = np.random.default_rng(seed)
        A, b = rng.normal(size=(20, 10)), 3 * rng.normal(size=20)
        expected = lsq_linear(A, b, bounds=(0, 1), method="bvls").x
        one, many, heights = solve(A, b)
        np.testing.assert_allclose([one, *many[:7]], np.tile(expected, (8, 1)), atol=1e-5)
        assert np.all(heights[7:] == -np.inf)
