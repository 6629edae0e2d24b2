"""The Gram functions, against scikit-learn and finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

from ltk_jax import kernels

X, Z = np.random.default_rng(0).normal(size=(2, 13, 11))
Z = Z[:5]
CASES = {
    "linear": (kernels.linear, pairwise.linear_kernel),
    "polynomial": (
        partial(kernels.polynomial, degree=3, offset=0.5),
        partial(pairwise.polynomial_kernel, degree=3, gamma=1, coef0=0.5),
    ),
    "gaussian": (partial(kernels.gaussian, omega=0.3), partial(pairwise.rbf_kernel, gamma=0.3)),
    "laplacian": (
        partial(kernels.laplacian, omega=0.3),
        partial(pairwise.laplacian_kernel, gamma=0.3),
    ),
} | {
    f"matern{nu}": (partial(kernels.matern, omega=0.3, nu=nu), Matern(1 / 0.3, nu=nu))
    for nu in (0.5, 1.5, 2.5)
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_scikit_learn(name):
    ours, theirs = CASES[name]
    np.testing.assert_allclose(ours(X, Z), theirs(X, Z), rtol=1e-11)


@pytest.mark.parametrize("d", [31, 33, 50])
def test_columns_that_do_not_fill_their_passes(d):
    rows, (ours, theirs) = np.random.default_rng(0).normal(size=(5, d)), CASES["gaussian"]
    np.testing.assert_allclose(ours(rows, rows[:3]), theirs(rows, rows[:3]), rtol=1e-11)


@pytest.mark.parametrize("name", CASES)
@given(seed=st.integers(0, 2**31), scale=st.floats(1e-3, 1e3))
def test_gram_is_exactly_symmetric_and_psd(name, seed, scale):
    rows = scale * np.random.default_rng(seed).normal(size=X.shape)
    gram = np.asarray(CASES[name][0](rows, rows))
    np.testing.assert_array_equal(gram, gram.T)
    assert np.linalg.eigvalsh(gram)[0] >= -1e-13 * np.trace(gram)


@pytest.mark.parametrize("name", ["gaussian", "laplacian", "matern0.5"])
def test_float32_is_accurate_for_clusters_far_from_the_origin(name):
    ours, theirs = CASES[name]
    rows = (X + 1e5 * np.sign(X[:, :1])).astype(np.float32)
    gram = ours(rows, rows)
    assert gram.dtype == np.float32
    np.testing.assert_array_equal(np.diag(gram), 1)
    np.testing.assert_allclose(gram, theirs(rows.astype(float), rows.astype(float)), atol=1e-5)


@pytest.mark.parametrize("name", ["gaussian", "laplacian", "matern0.5", "matern1.5", "matern2.5"])
def test_derivatives_at_duplicate_rows(name):
    ours, theirs = CASES[name]
    rows, direction, h = X[[0, 0, 1], :2], Z[:3, :2], 1e-4

    def total(gram, t):
        moved = rows + t * direction
        return gram(moved, moved).sum()

    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(partial(total, ours))))(0.0)
    below, at, above = (total(theirs, t) for t in (-h, 0, h))
    np.testing.assert_allclose(slope, (above - below) / (2 * h), atol=1e-6)
    assert np.isfinite(curvature)
    if name not in ("laplacian", "matern0.5"):  # these two have a kink there
        np.testing.assert_allclose(curvature, (above - 2 * at + below) / h**2, rtol=1e-3)


def test_memory_does_not_grow_with_columns_in_reverse_mode():
    rows = jax.ShapeDtypeStruct((300, 200), float)
    gradient = jax.jit(jax.grad(lambda x: kernels.gaussian(x, x, 0.1).sum()))
    assert gradient.lower(rows).compile().memory_analysis().temp_size_in_bytes < 30 * 8 * 300**2


def test_lists_integers_and_frames_give_the_same_gram():
    pixels = np.random.default_rng(0).integers(0, 256, X.shape, dtype=np.uint8)
    expected = pairwise.rbf_kernel(pixels.astype(float), gamma=1e-5)
    for rows in (pixels, pixels.tolist(), pd.DataFrame(pixels).astype("Int64")):
        np.testing.assert_allclose(kernels.gaussian(rows, rows, 1e-5), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.linear(X[0], Z), "reshape"),
        (lambda: kernels.linear(X, Z[:, :2]), "Z has 2 columns but X has 11"),
        (lambda: kernels.linear(X, Z * np.nan), "Z holds NaN"),
        (lambda: kernels.gaussian(X, Z, -1), "omega must be finite and at least 0"),
        (lambda: kernels.gaussian(X, Z, [1, 2]), "omega must be one number"),
        (lambda: kernels.polynomial(X, Z, 1.5), "degree must be a whole number"),
        (lambda: kernels.polynomial(X, Z, 3, -1), "indefinite"),
        (lambda: kernels.matern(X, Z, 1, nu=2), "nu must be"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_one_bad_rate_fails_alone_under_vmap():
    good, bad = jax.vmap(partial(kernels.gaussian, X, Z))(jnp.array([0.3, -0.3]))
    np.testing.assert_allclose(good, pairwise.rbf_kernel(X, Z, gamma=0.3))
    assert np.isnan(bad).all()
