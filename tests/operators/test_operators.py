"""The tiled and low-rank operators against stored stacks."""

import chex
import jax
import jax.numpy as jnp
import mkl_reference as reference
import numpy as np
import pytest
from mkl_reference import LOSSES

import ltk_jax as ltk
from ltk_jax.kernels import Gaussian, Laplacian, Linear, Matern, Polynomial, make_bank
from ltk_jax.operators import LowRankKernels, make_feature_map, tiled

slow = pytest.mark.slow
rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(30, 20)), rng.normal(size=(7, 20))
Y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]
KINDS = [Gaussian([0.3, 2]), Polynomial([1, 2]), Linear(), Laplacian(0.5), Matern([1, 3])]
VIEWS = [[0], [1, 2], slice(None)]
ADJUSTMENTS = [
    {"center": True, "normalize": "cosine"},
    pytest.param({"center": True, "normalize": "trace"}, marks=slow),
    pytest.param({}, marks=slow),
]


@pytest.fixture
def _small_tiles(monkeypatch):
    """So that 30 rows need several tiles and blocks, of which the last is not full."""
    monkeypatch.setattr(ltk.kernels._bank, "_tile", lambda bank: 4)
    monkeypatch.setattr(ltk.operators._tiled, "_LARGEST_SIDE", 8)
    monkeypatch.setattr(ltk.operators.FeatureMap, "_tile", 4)
    monkeypatch.setattr(ltk.operators._low_rank, "MOMENT_BLOCK", 5)


pytestmark = pytest.mark.usefixtures("_small_tiles")


@pytest.mark.parametrize("options", ADJUSTMENTS)
def test_tiles_hold_what_the_stack_holds(options):
    bank = make_bank(X, KINDS, views=VIEWS, relative=True, **options)
    grams, coef = bank.grams(), X[:, :2]
    weights = np.where(np.arange(24) // 8 == 1, 0, np.arange(24) % 3).astype(float)

    @jax.jit
    def read(kernels, new):
        live = jnp.asarray(weights > 0)
        gram = kernels.combine(jnp.asarray(weights)).matrix
        return kernels.diagonals(), gram, kernels.apply(coef, live), new.apply(coef)

    expected = (
        np.einsum("jii->ji", grams),
        np.tensordot(weights, grams, 1),
        (weights > 0)[:, None, None] * grams @ coef,
        bank.grams(NEW) @ coef,
    )
    chex.assert_trees_all_close(read(tiled(bank), tiled(bank, NEW)), expected, atol=1e-11)


@slow
@pytest.mark.parametrize("name", ["square", "hinge"])
def test_tiled_and_stored_fits_agree_in_derivatives_too(name):
    y = Y if name == "square" else np.sign(Y)

    def outcome(kernels_of, X, omega):
        bank = make_bank(X, Gaussian(omega), views=[[0], [1, 2], [3]])
        result = ltk.fit_mkl(kernels_of(bank), y, 0.1, loss=LOSSES[name], tol=1e-10)
        return result.objective + result.predict(kernels_of(bank, NEW)) @ np.arange(7.0)

    both = jax.jit(jax.value_and_grad(outcome, (1, 2)), static_argnums=0)
    ours, stored = (both(way, X, np.array([0.3, 2])) for way in (tiled, ltk.kernels.Bank.grams))
    chex.assert_trees_all_close(ours, stored, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("options", ADJUSTMENTS)
def test_nystroem_at_full_rank_is_exact(options):
    options = {"views": VIEWS, "relative": True, **options}
    bank, feature_map = make_bank(X, KINDS, **options), make_feature_map(X, KINDS, 99, **options)
    features = feature_map.kernels(X).features
    assert feature_map.names == bank.names
    np.testing.assert_allclose(features.mT @ features, bank.grams(), atol=1e-9)
    parts = feature_map.predict_per_kernel(features @ Y, NEW)
    np.testing.assert_allclose(parts, bank.grams(NEW) @ Y, atol=1e-5)


def test_nystroem_takes_wide_rows_that_are_near_copies_in_float32():
    rows = (X[np.arange(30) % 3] + 1e-4 * X).astype(np.float32)
    features = make_feature_map(rows, Matern(1, nu=0.5), 20).kernels(rows).features[0]
    np.testing.assert_allclose(features.T @ features, Matern(1, nu=0.5)(rows), atol=5e-3)


def test_fourier_features_approach_their_kernels():
    kinds = [Gaussian([0.3, 2]), Laplacian(0.5), Matern(1, nu=0.5), Matern(2, nu=2.5)]
    options = {"views": [[0], [1, 2, 3]], "relative": True}
    features = make_feature_map(X, kinds, 20000, method="fourier", **options).kernels(X).features
    exact = make_bank(X, kinds, **options).grams()
    np.testing.assert_allclose(features.mT @ features, exact, atol=5 / 20000**0.5)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("square", 4),
        ("hinge", 4),
        pytest.param("square", 12, marks=slow),
        *(pytest.param(name, 4, marks=slow) for name in LOSSES if name not in ("square", "hinge")),
    ],
)
def test_a_low_rank_fit_is_that_of_its_kernels(name, rank):
    features = np.random.default_rng(1).normal(size=(3, rank, 30))
    y = features[0, :2].T + features[2, 1:3].T / 2 + X[:, :2] / 3
    y = np.sign(y) if isinstance(LOSSES[name], reference.CLASSIFIERS) else y
    kernels, grams = LowRankKernels(features), features.mT @ features
    options = {
        "loss": LOSSES[name],
        "sample_weight": reference.weights(m=30),
        "fit_intercept": True,
    }
    for gamma in (1e-3, 0.3, 30):
        result = ltk.fit_mkl(kernels, y, gamma, **options)
        assert abs(reference.recomputed_gap(result, grams, y, gamma, **options)) <= 1e-6
    parts = features.mT @ kernels.linear_coef(result)
    np.testing.assert_allclose(parts, result.predict_per_kernel(grams), atol=1e-10)


@slow
def test_a_low_rank_fit_has_derivatives_through_its_features():
    def outcome(omega):
        feature_map = make_feature_map(X[:, :3], Gaussian(omega), 5, views="columns")
        kernels = feature_map.kernels(X[:, :3])
        result = ltk.fit_mkl(kernels, Y, 0.1, tol=1e-10)
        return feature_map.predict_per_kernel(kernels.linear_coef(result), NEW[:, :3]).sum()

    both = jax.jit(jax.value_and_grad(outcome))
    expected = (both(2 + 1e-4)[0] - both(2 - 1e-4)[0]) / 2e-4
    np.testing.assert_allclose(both(2.0)[1], expected, rtol=1e-4)


def test_nothing_in_a_low_rank_fit_is_m_by_m():
    def fit(X, y):
        kernels = make_feature_map(X, Gaussian([1, 2]), 8, center=True).kernels(X)
        return ltk.fit_mkl(kernels, y, 0.1, loss=LOSSES["logistic"]).objective

    program = jax.jit(fit).lower(np.ones((1237, 3)), np.ones(1237)).as_text()
    assert "x1237x" in program
    assert "1237x1237" not in program


def test_bad_input_is_named():
    bank = make_bank(X, Linear())
    for call, message in [
        (lambda: tiled(X), "make_bank"),
        (lambda: tiled(bank, NEW[:, 1:]), "19 columns"),
        (lambda: tiled(bank, NEW * np.nan), "NaN"),
        (lambda: ltk.fit_mkl(tiled(bank, NEW), Y, 1), "for predicting"),
        (lambda: ltk.fit_mkl(LowRankKernels(X), Y, 1), r"\(n, r, m\)"),
        (lambda: make_feature_map(X, Linear(), 0), "at least 1"),
        (lambda: make_feature_map(X, Linear(), 2.5), "a positive integer"),
        (lambda: make_feature_map(X, Linear(), 5, method="svd"), "method must be"),
        (lambda: make_feature_map(X, Linear(), 5, method="fourier"), "no random Fourier"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
