"""Hard input gets the right answer from the kernel fits, and bad input gets its cause."""

import warnings

import chex
import jax
import mkl_reference as reference
import numpy as np
import pandas as pd
import pytest
from mkl_hard_cases import KINDS, hard_problem
from mkl_reference import LOSSES, M, N

import ltk_jax as ltk

slow = pytest.mark.slow
HINGE = {"loss": LOSSES["hinge"], "fit_intercept": True}
GRAMS, Y = reference.problem()
LABELS = np.sign(Y)


@pytest.mark.parametrize(
    ("name", "p", "fit_intercept", "n"),
    [
        ("square", 1, False, N),
        ("hinge", 1, True, N),
        ("square", 1, True, 2 * M),
        pytest.param("hinge", 1, False, 2 * M, marks=slow),
        pytest.param("square", 2, True, N, marks=slow),
        pytest.param("huber", 1, True, N, marks=slow),
        pytest.param("epsilon", 1.2, False, N, marks=slow),
        pytest.param("logistic", 1, True, N, marks=slow),
        pytest.param("squared_hinge", 30, True, N, marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore::ltk_jax.ConvergenceWarning")
def test_awkward_kernels_and_targets_at_every_gamma(name, p, fit_intercept, n):
    for kind in KINDS:
        grams, y, weight = hard_problem(kind, LOSSES[name], n=n)
        options = {"loss": LOSSES[name], "sample_weight": weight, "fit_intercept": fit_intercept}
        for gamma in (1e-8, 1e-4, 0.1, 100, 1e8):
            result = ltk.fit_mkl(grams, y, gamma, p=p, **options)
            if gamma == 1e-8 and kind in ("rank_one", "noiseless") and not result.converged:
                assert result.status == ltk.Status.STALLED  # c is near 1e8 in K's null space
                continue
            assert result.converged, (kind, gamma)
            gap = reference.recomputed_gap(result, grams, y, gamma, p, **options)
            assert abs(gap) <= 1e-6, (kind, gamma)


def test_one_kernel_gets_all_the_weight():
    result = ltk.fit_mkl(GRAMS[:1], Y, 0.5)
    assert result.weights.tolist() == [1]
    np.testing.assert_allclose(result.coef, np.linalg.solve(GRAMS[0] + 0.5 * np.eye(M), Y))


def test_a_row_of_zero_weight_is_as_good_as_absent():
    weight = reference.weights()
    results = [
        ltk.fit_mkl(GRAMS, y, 0.1, sample_weight=weight) for y in (Y, np.where(weight, Y, 1e9))
    ]
    chex.assert_trees_all_close(*results, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_scale_the_fit_and_nothing_else(unit):
    plain = ltk.fit_mkl(GRAMS, Y, 0.1)
    for scaled, factor in [
        (ltk.fit_mkl(GRAMS, unit * Y, 0.1), unit),
        (ltk.fit_mkl(unit * GRAMS, Y, unit * 0.1), 1 / unit),
    ]:
        np.testing.assert_allclose(scaled.coef, factor * plain.coef, rtol=1e-8)
        np.testing.assert_allclose(scaled.weights, plain.weights, rtol=1e-8)
        assert scaled.n_iter == plain.n_iter


def test_lists_integers_and_series_give_the_same_fit():
    columns = np.random.default_rng(0).integers(-3, 4, (N, M, 3))
    grams, y = columns @ columns.mT, np.arange(M) % 5
    expected = ltk.fit_mkl(grams.astype(float), y.astype(float), 2.0)
    chex.assert_trees_all_equal(ltk.fit_mkl(grams.tolist(), y.tolist(), 2, p=1), expected)
    chex.assert_trees_all_equal(ltk.fit_mkl(list(grams), pd.Series(y, dtype="Int64"), 2), expected)


@pytest.mark.parametrize(
    ("x64", "name"),
    [
        (True, "square"),
        (False, "hinge"),
        pytest.param(True, "logistic", marks=slow),
        pytest.param(False, "square", marks=slow),
    ],
)
def test_float32_converges_or_says_that_precision_ran_out(x64, name):
    grams, y = reference.problem(LOSSES[name])
    grams, options = grams.astype(np.float32), {"loss": LOSSES[name], "fit_intercept": True}
    with jax.enable_x64(x64):
        result = ltk.fit_mkl(grams, y, 0.1, **options)
        with pytest.warns(ltk.ConvergenceWarning, match="STALLED.*float64"):
            strained = ltk.fit_mkl(grams, y, 0.1, tol=1e-10, **options)
    assert result.coef.dtype == result.gap.dtype == result.weights.dtype == np.float32
    reference.assert_certifies(result, reference.optimum(grams, y, 0.1, **options), 1e-3, 1e-6)
    assert not strained.converged
    assert strained.gap < 1e-4


def test_float32_holds_separable_rows_clear_of_the_hinge():
    for seed in range(6):
        grams, y = reference.problem(LOSSES["hinge"], seed)
        grams = grams.astype(np.float32)
        with jax.enable_x64(False):
            result = ltk.fit_mkl(grams, y, 1e-4, **HINGE)
        assert result.converged
        assert reference.recomputed_gap(result, grams.astype(float), y, 1e-4, **HINGE) <= 1e-3


def test_losing_float64_warns_once():
    ltk._base.inputs._warn_once_of_lost_float64.cache_clear()
    with jax.enable_x64(False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ltk.is_psd(GRAMS), ltk.is_psd(GRAMS)
    assert ["jax_enable_x64" in str(warning.message) for warning in caught] == [True]


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


DISTANCES = (Y[:, None] - Y) ** 2
FEATURES = np.random.default_rng(0).normal(size=(M, M))
BAD = [
    ({"grams": changed(GRAMS, (2, 17, 11), np.nan)}, "grams contains NaN or infinity"),
    ({"grams": changed(GRAMS, (4, 0, 0), np.inf)}, "grams contains NaN or infinity"),
    ({"y": changed(Y, 3, np.inf)}, "y contains NaN or infinity"),
    ({"y": (LABELS + 1) / 2, **HINGE}, r"-1 .*\+1"),
    ({"y": np.where(Y > 0, "yes", "no"), **HINGE}, "Convert class labels"),
    ({"y": Y[1:]}, r"y must have shape \(20,\)"),
    ({"grams": FEATURES[:, :3]}, "If it holds features"),
    ({"grams": changed(GRAMS, 1, FEATURES)}, "not symmetric. If it holds features"),
    ({"grams": changed(GRAMS, 1, DISTANCES)}, "looks like distances"),
    ({"grams": changed(GRAMS, 3, GRAMS[3] - 0.2 * np.eye(M))}, "not positive semidefinite"),
    ({"grams": changed(GRAMS, 0, -GRAMS[0])}, "not positive semidefinite"),
    ({"grams": changed(GRAMS, (0, 1, 2), 0.9)}, "not symmetric"),
    ({"grams": np.moveaxis(GRAMS, 0, -1)}, "moveaxis"),
    ({"grams": GRAMS[0]}, "use fit_kernel"),
    ({"gamma": 0}, "gamma must be positive"),
    ({"gamma": -1}, "gamma must be positive"),
    ({"gamma": np.nan}, "gamma must be positive"),
    ({"gamma": [1, 2]}, "gamma must be one number"),
    ({"p": 0.5}, "p must be at least 1"),
    ({"p": None}, "needs a bounded constraint"),
    ({"sample_weight": changed(np.ones(M), 2, -1)}, "sample_weight has negative"),
    ({"sample_weight": np.ones(3)}, "sample_weight must have shape"),
    ({"loss": "hinge"}, "loss must be an instance"),
    ({"loss": ltk.losses.Huber([1, 2])}, "must be one number"),
    ({"max_iter": 2.5}, "max_iter must be an integer"),
    ({"tol": -1}, "tol must be zero or more"),
    ({"init": "earlier"}, "init must be the result of a fit"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ltk.fit_mkl(**{"grams": GRAMS, "y": Y, "gamma": 0.1, **arguments})


def test_a_test_by_test_stack_is_caught_at_prediction():
    result, other = ltk.fit_mkl(GRAMS, Y, 0.1), reference.problem(seed=1)[0]
    with pytest.raises(ValueError, match=r"\(5, m_test, 20\).*not test by test"):
        result.predict(other[:, :7, :7])
    with pytest.warns(UserWarning, match="looks test by test"):
        result.predict(other)
    with warnings.catch_warnings(action="error"):
        result.predict(GRAMS)


def test_is_psd_agrees_with_the_eigenvalues():
    smallest = np.linalg.eigvalsh(GRAMS)[:, 0]
    shifts = smallest + np.array([0, 1e-4, -1e-4, 1, -1])
    stack = GRAMS - shifts[:, None, None] * np.eye(M)
    assert ltk.is_psd(stack).tolist() == [True, False, True, False, True]
