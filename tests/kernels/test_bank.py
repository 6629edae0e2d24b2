"""The bank builder, against scikit-learn's kernels and its KernelCenterer."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise
from sklearn.preprocessing import KernelCenterer

from ltk_jax.kernels import Gaussian, Laplacian, Linear, Matern, Polynomial, make_bank

ROWS = np.random.default_rng(0).normal(size=(14, 6))
M = 9
X, X_NEW = ROWS[:M], ROWS[M:]
FRAME = pd.DataFrame(X, columns=["age", "cost_$", "c", "d", "e", "f"])
VIEWS = [[0, 1, 2, 3, 4], [5], [4, 1], [0, 2, 3]]
KINDS = [Gaussian([0.2, 1]), Linear(), Laplacian(0.5), Polynomial([1, 3]), Matern(0.7, nu=2.5)]


def reference(relative, center, normalize):
    """Each kernel on the training and the new rows together, adjusted by the training rows."""
    for view in VIEWS:
        rows = ROWS[:, view]
        squared, manhattan = (
            cdist(rows[:M], rows[:M], metric).mean() if relative else 1
            for metric in ("sqeuclidean", "cityblock")
        )
        for gram in (
            *(pairwise.rbf_kernel(rows, gamma=omega / squared) for omega in (0.2, 1)),
            pairwise.linear_kernel(rows),
            pairwise.laplacian_kernel(rows, gamma=0.5 / manhattan),
            *(pairwise.polynomial_kernel(rows, degree=degree, gamma=1) for degree in (1, 3)),
            gp.Matern(np.sqrt(squared) / 0.7, nu=2.5)(rows),
        ):
            block, diagonal = gram[:, :M], np.diag(gram)
            if center:
                diagonal = diagonal - 2 * block.mean(axis=1) + block[:M].mean()
                block = KernelCenterer().fit(block[:M]).transform(block)
            if normalize == "cosine":
                block = block / np.sqrt(np.outer(diagonal, diagonal[:M]))
            yield block / np.trace(block) if normalize == "trace" else block


@pytest.mark.parametrize(
    ("relative", "center", "normalize"),
    [
        (False, False, "trace"),
        (True, True, "cosine"),
        *(
            pytest.param(False, *options, marks=pytest.mark.slow)
            for options in [(False, None), (False, "cosine"), (True, None), (True, "trace")]
        ),
    ],
)
def test_both_stacks_agree_with_scikit_learn(relative, center, normalize):
    bank = make_bank(X, KINDS, views=VIEWS, relative=relative, center=center, normalize=normalize)
    expected, train = np.array(list(reference(relative, center, normalize))), bank.grams()
    np.testing.assert_allclose(train, expected[:, :M], atol=1e-10)
    np.testing.assert_allclose(bank.grams(X_NEW), expected[:, M:], atol=1e-10)
    np.testing.assert_allclose(train, train.mT, rtol=0, atol=1e-13)
    assert len(set(bank.names)) == len(train)


@pytest.mark.parametrize(
    ("views", "names", "columns"),
    [
        ({"money": "cost_$", "rest": slice(4, None)}, ("money", "rest"), ((1,), (4, 5))),
        ([["age", -1], np.arange(4)], ("age+f", "view 1"), ((0, 5), (0, 1, 2, 3))),
        ("all+columns", ("all", *FRAME), (tuple(range(6)), *((j,) for j in range(6)))),
    ],
)
def test_views_of_a_frame(views, names, columns):
    bank = make_bank(FRAME, Linear(), views=views)
    assert bank.names == tuple(f"{name}: linear" for name in names)
    np.testing.assert_allclose(bank.grams(FRAME), [X[:, c] @ X[:, c].T for c in columns])


def test_a_constant_column_centres_to_zero_not_to_noise():
    options = {"relative": True, "center": True, "normalize": "trace"}
    bank = make_bank(np.full((M, 1), 0.7), KINDS, **options)
    np.testing.assert_array_equal(bank.grams(), 0)


def test_centring_is_accurate_in_float32_for_offset_rows_and_wide_kernels():
    rows = (X + 1e4).astype(np.float32)
    stack = make_bank(rows, [Linear(), Gaussian(1e-8)], center=True, normalize="trace").grams()
    centred = rows - rows.mean(axis=0, dtype=float)
    assert stack.dtype == np.float32
    # So wide a Gaussian is a constant plus a multiple of the linear kernel.
    np.testing.assert_allclose(stack, [centred @ centred.T / np.sum(centred**2)] * 2, atol=1e-6)


def test_gradient_matches_finite_differences():
    weights = np.random.default_rng(1).normal(size=(2, len(X_NEW), M))

    def score(t):
        options = {"views": [[0], [1, 2]], "relative": True, "center": True, "normalize": "cosine"}
        bank = make_bank(X + t * ROWS[-M:], Gaussian([0.5 + t]), **options)
        return (bank.grams(X_NEW * (1 + t)) * weights).sum()

    both = jax.jit(jax.value_and_grad(score))
    np.testing.assert_allclose(both(0.0)[1], (both(1e-6)[0] - both(-1e-6)[0]) / 2e-6, rtol=1e-6)


def test_new_rows_and_rates_compile_nothing_and_bad_ones_give_nan():
    traces = []

    @jax.jit
    def stack(bank, rows):
        traces.append(1)
        return bank.grams(rows)

    stack(make_bank(X, Gaussian([1, 2])), X_NEW)
    bank = make_bank(2 * X, Gaussian([0.1, 0.2]))
    np.testing.assert_allclose(stack(bank, X_NEW)[1], pairwise.rbf_kernel(X_NEW, 2 * X, gamma=0.2))
    assert np.isnan(stack(bank, X_NEW + np.inf)).all()
    assert len(traces) == 1


def test_building_holds_little_beside_the_stack():
    def build(rows):
        return make_bank(rows, KINDS, views="columns", center=True, normalize="cosine").grams()

    memory = jax.jit(build).lower(np.zeros((200, 10))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_bank(FRAME, Linear(), views=["agee"]), "'agee', but X has 0 columns"),
        (lambda: make_bank(X, Linear(), views=["age"]), "no column names"),
        (lambda: make_bank(X, Linear(), views=[[6]]), "use 0 to 5"),
        (lambda: make_bank(X, Linear(), views=[[]]), "empty"),
        (lambda: make_bank(X, Linear(), views=[X[0] > 0]), "flatnonzero"),
        (lambda: make_bank(X, Linear(), views="each"), "views must be"),
        (lambda: make_bank(X, Linear(), normalize=True), "normalize must be"),
        (lambda: make_bank(X, "gaussian"), "kernels must be"),
        (lambda: make_bank(X, [Gaussian(-1), Gaussian(1)]), "omega must be finite"),
        (lambda: make_bank(X, Gaussian([])), "list of rates"),
        (lambda: make_bank(FRAME.assign(c="text"), Linear()), "Column 'c' of X"),
        (lambda: make_bank(FRAME.assign(c=pd.array([None] * M, "Int8")), Linear()), "Column 'c'"),
        (lambda: make_bank(FRAME, Linear(), views=[slice("c", "e")]), "positions, not names"),
        (lambda: make_bank(FRAME * np.nan, Linear()), "X holds NaN"),
        (lambda: make_bank(FRAME, Linear()).grams(X[:, :2]), "2 columns"),
        (lambda: make_bank(FRAME, Linear()).grams(FRAME.iloc[:, ::-1]), "same order"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
