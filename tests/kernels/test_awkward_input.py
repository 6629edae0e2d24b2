"""Times, columns that are constant but for rounding, refusals under `jit`, and shared memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltk_jax import kernels
from ltk_jax.kernels import Gaussian, GaussianFamily, Laplacian, Linear, Polynomial, make_bank
from ltk_jax.kernels._families import cast_family

pytestmark = pytest.mark.filterwarnings("ignore:float64 input is being computed in float32")
rng = np.random.default_rng(0)
STEPS = np.arange(5)[:, None]
TIMES = 1_700_000_000 + 30 * STEPS
X = rng.normal(size=(12, 2))
SHARES = rng.dirichlet(np.ones(9), len(X))


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.float64, np.uint32, np.ndarray.tolist, pd.DataFrame, jnp.asarray],
    ids=lambda convert: convert.__name__,
)
def test_times_keep_their_differences_in_float32(float32, convert):
    t = convert(TIMES)
    gram = kernels.gaussian(t, t, 1 / 900)
    assert gram.dtype == np.float32
    np.testing.assert_allclose(gram, np.exp(-((STEPS - STEPS.T) ** 2)), rtol=1e-5)
    np.testing.assert_allclose(GaussianFamily.from_data(t).lower, [0.01 / 3600], rtol=1e-6)


def test_times_under_jit_as_arguments_and_as_constants(float32):
    def grams(t, omega):
        pairs = [(t, TIMES + 15), (TIMES, t + 15), (TIMES, TIMES + 15.0)]
        return [kernels.laplacian(*pair, omega) for pair in pairs]

    for gram in jax.jit(grams)(TIMES, 1 / 30):
        np.testing.assert_allclose(gram, np.exp(-abs(STEPS - STEPS.T - 0.5)), rtol=1e-6)


@given(st.lists(st.integers(-(2**45), 2**45), min_size=5, max_size=5))
def test_close_rows_keep_their_distance_wherever_the_others_lie(origins):
    t = np.array(origins)[:, None]
    with jax.enable_x64(False):
        gram = kernels.laplacian(t, t + STEPS, 0.5)
    np.testing.assert_allclose(gram, np.exp(-abs(t - (t + STEPS).T) / 2), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_sum_of_shares_is_a_constant_column(dtype, transform):
    table = np.c_[X[:, 0], SHARES.astype(dtype).cumsum(axis=1)[:, -1]]
    assert np.ptp(table[:, 1]) > 0

    @transform
    def at_a_new_row(table):
        options = {"views": "columns", "relative": True, "center": True, "normalize": "trace"}
        bank = make_bank(table, [Linear(), Gaussian(1)], **options)
        return bank.grams([[0.5, 0.999999]]), GaussianFamily.from_data(table, "columns").upper

    stack, rates = at_a_new_row(table)
    assert np.all(stack[:2] != 0)
    np.testing.assert_array_equal(stack[2:], 0)
    np.testing.assert_allclose(rates, [10 * len(X) / (2 * X[:, 0].var()), 0])


def test_a_fill_value_is_far_from_everything():
    rows = np.float32([[0], [1e20]])
    np.testing.assert_array_equal(kernels.matern(rows, rows, 1, nu=2.5), np.eye(2))


def test_a_constant_column_has_its_derivative():
    rows = np.c_[X[:, 0], np.ones(len(X))]
    slope = jax.jit(jax.grad(lambda x: make_bank(x, Linear(), relative=True).grams()[0, 1, 2]))
    np.testing.assert_array_equal(slope(rows)[:3], [[0, 0], rows[2], rows[1]])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_distances_beyond_float32_are_refused(scale):
    rows = (scale * X).astype(np.float32)
    with pytest.raises(ValueError, match="too large or too small for float32"):
        make_bank(rows, Gaussian(1), relative=True)
    with pytest.raises(ValueError, match="too large or too small for float32"):
        GaussianFamily.from_data(rows)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rate: kernels.polynomial(x, x, 2, rate),
        lambda x, rate: make_bank(x, Laplacian(rate), normalize="cosine").grams(),
        lambda x, rate: GaussianFamily.from_widths(rate, 3 + abs(x)).upper,
        lambda x, rate: GaussianFamily.from_data(x / jnp.maximum(rate, 0)).upper,
    ],
    ids=["gram", "bank", "from_widths", "from_data"],
)
def test_what_is_refused_under_jit_has_nan_derivatives(function):
    both = jax.jit(jax.value_and_grad(lambda *inputs: function(*inputs).sum(), (0, 1)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(both(X, 1.0)))
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(both(X, -1.0)))


def aligned(values):
    """A copy that JAX on a CPU will share, and not copy again."""
    values = np.asarray(values)
    memory = np.empty(values.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize("wrap", [np.asarray, jax.device_put])
def test_nothing_that_is_kept_shares_the_callers_memory(wrap):
    arrays = [aligned(X), aligned([1.0, 2.0]), aligned(0.5)]
    rows, rates, offset = map(wrap, arrays)
    families = [
        GaussianFamily(offset, rates, "columns"),
        kernels.Family(np.dot, offset, rates),
        kernels.FiniteFamily(np.dot, rates),
    ]
    kept = [make_bank(rows, [Gaussian(rates), Polynomial(2, offset)])]
    kept += [cast_family(family, rows)[0] for family in families]
    before = jax.tree.map(np.array, kept)
    for array in arrays:
        array *= 3
    jax.tree.map(np.testing.assert_array_equal, kept, before)


def test_what_takes_no_pass_over_pairs_compiles_nothing(caplog):
    with jax.log_compiles():
        rows = rng.normal(size=(7, 3))
        make_bank(rows, [Gaussian([1, 2]), Laplacian(1), Polynomial()], relative=True)
        GaussianFamily.from_data(rows, "columns")
        GaussianFamily.from_widths([1, 2, 3], 4)
        assert "Compiling" not in caplog.text
        make_bank(rows, Linear()).grams()
    assert caplog.text.count("Compiling") == 1


def test_a_table_of_pyarrow_is_known_by_its_column_names():
    table = pa.table({"a": X[:, 0], "b": X[:, 1]})
    bank = make_bank(table, Linear(), views=["b"])
    assert bank.names == ("b: linear",)
    np.testing.assert_allclose(bank.grams(table.slice(0, 3))[0], np.outer(X[:3, 1], X[:, 1]))
    with pytest.raises(ValueError, match="Column 'city' of X"):
        make_bank(table.append_column("city", [["Oslo"] * len(X)]), Linear())
