"""The kernel that is learned on blocks: its slope, what it finds, and what it must not trust."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

from ltk_jax._learning import criterion
from ltk_jax._learning.blocks import RowPool
from ltk_jax._learning.learn import learn_kernel
from ltk_jax._leaves.fit import fit_leaves

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(0)
M, NORMAL, CATEGORY = 600, rng.normal(size=(900, 3)), rng.integers(3, size=900)
X = np.c_[np.exp(3 * NORMAL[:, 0]), NORMAL[:, 1:], np.eye(3)[CATEGORY]]
F = (np.sin(2 * (NORMAL[:, 0] + NORMAL[:, 1])) * (CATEGORY - 1))[:, None]
Y, ONES = F + 0.1 * rng.normal(size=F.shape), np.ones((900, 1))
WEIGHT = 1.0 * (np.arange(900) < M)
CODING = np.arange(6) >= 3, np.array([0, 1, 2, 3, 3, 3])


def learned(X=X, y=Y, weight=WEIGHT, steps=100, **options):
    return learn_kernel(X, y, weight, ONES, *CODING, steps=steps, **options)


@pytest.mark.parametrize("groups", [None, np.arange(8) % 3], ids=["rows", "groups"])
def test_the_slope_is_that_of_refits(groups):
    matrix, y, weight = np.cov(NORMAL[:96, 0].reshape(8, -1)), NORMAL[:8, 1:], np.arange(1.0, 9)
    labels = np.arange(8) if groups is None else groups

    def value(matrix):
        total = 0
        for i in range(8):
            rest = np.flatnonzero(labels != labels[i])
            guess = matrix[i, rest] @ jnp.linalg.solve(matrix[rest][:, rest], y[rest])
            total += weight[i] * jnp.sum((y[i] - guess) ** 2)
        return total / 2

    error, found, of_likelihood = jax.jit(criterion.slopes)(matrix, y, weight, groups)
    np.testing.assert_allclose(error, 2 * value(matrix))
    expected = jax.jit(jax.grad(value))(matrix)
    np.testing.assert_allclose(found + found.T, expected + expected.T, atol=1e-9)

    def minus_log_likelihood(matrix):
        squares = jnp.vdot(y, jnp.linalg.solve(matrix, y))
        return (jnp.log(squares) + jnp.linalg.slogdet(matrix)[1] / 8) / 2

    np.testing.assert_allclose(of_likelihood, jax.grad(minus_log_likelihood)(matrix), atol=1e-9)


def test_it_finds_a_warp_and_a_mixing():
    def error(kernel, gamma):
        fit = fit_leaves(kernel, X, Y, WEIGHT, gamma, ONES, leaf_size=256, n_landmarks=256)
        return np.mean((fit.function(X[M:]) + fit.basis_coef - F[M:]) ** 2)

    found = learned(steps=200)
    assert error(*found) < error(*learned(steps=0)) / 5


def test_units_and_absent_rows_do_not_matter():
    expected, moved = learned(steps=10), X * [1e-9, 1e9, 1, 1, 1, 1] + [0, 0, 1e8, 0, 0, 0]
    moved[M:] = 1e30
    found = learned(moved, np.where(WEIGHT[:, None], 1e6 * Y + 1e9, 1e30), 8 * WEIGHT, 10)
    np.testing.assert_allclose(found.kernel(moved[:9]), expected.kernel(X[:9]), atol=0.01)
    assert found.gamma == pytest.approx(8 * expected.gamma, rel=0.01)


def test_one_row_stands_for_its_copies_unless_there_are_few_others():
    tripled = RowPool(X[np.arange(900) // 3], np.arange(900), 0, 1, rng)
    assert sorted(tripled.rows // 3) == list(range(300))
    few = RowPool(X[np.arange(900) % 4], np.arange(900), 0, 1, rng)
    assert len(few.rows) == 900


@pytest.mark.slow
def test_near_copies_do_not_predict_each_other_if_they_are_named():
    twins, noise = np.arange(900) // 3, rng.normal(size=(300, 1))
    near = X[twins] * (1 + 1e-3 * rng.normal(size=X.shape) * ~CODING[0])

    def invented(groups):
        """The variance of the predictions at new rows, where there is nothing to predict."""
        kernel, gamma = learned(near, noise[twins], ONES[:, 0], groups=groups)
        coef = np.linalg.solve(kernel(near) + gamma * np.eye(900), noise[twins])
        return np.var(kernel(X[300:], near) @ coef)

    assert invented(twins) < invented(None) / 2


@pytest.mark.slow
def test_each_view_has_a_term():
    table = X * [1, 1, 0, 1, 1, 1]
    views = [[0, 1], [3, 4, 5], [2]]
    y = NORMAL[:, 1:2] ** 2 + CATEGORY[:, None] + Y - F
    found = learned(table, y, views=views)
    terms = found.kernel.kernels
    assert [term._reads(6) for term in terms[:2]] == [{0, 1}, {3, 4, 5}]
    grams = [np.asarray(term(table[:M])) for term in terms]
    coef = np.linalg.solve(sum(grams) + found.gamma * np.eye(M), y[:M, 0] - y[:M].mean())
    for gram, part in zip(grams, [NORMAL[:M, 1] ** 2, CATEGORY[:M], 0], strict=True):
        assert np.std(gram @ coef - part) < 0.15


def test_a_series_gets_the_likelier_kernel():
    """Slow changes of level, under quick ones that decide every held-out error."""
    times, steps = np.arange(900.0)[:, None], np.random.default_rng(1).normal(size=(2, 900))
    y = 0.1 * steps[0].cumsum() + signal.lfilter([0.2], [1, -1.6, 0.7], steps[1])
    y = (y - y.mean())[:, None]

    def log_likelihood(is_series):
        given = times, y, ONES[:, 0], ONES, np.zeros(1, bool), np.zeros(1, int)
        kernel, gamma = learn_kernel(*given, is_series=is_series)
        covariance = np.asarray(kernel(times)) + gamma * np.eye(900) + 1
        covariance *= np.mean(y * np.linalg.solve(covariance, y))
        return stats.multivariate_normal(cov=covariance).logpdf(y[:, 0])

    assert log_likelihood(True) > log_likelihood(False) + 5
