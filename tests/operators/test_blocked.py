"""The low-rank-plus-blocks operator against its dense matrix, written out in NumPy."""

import jax
import numpy as np
import pandas as pd
import pytest

import ltk_jax as ltk
from ltk_jax._ridge.blocks import inverse_factor
from ltk_jax._ridge.system import Ridge
from ltk_jax.kernels import Linear, Matern
from ltk_jax.operators import blocked, make_partition

pytestmark = pytest.mark.lengthy

rng = np.random.default_rng(0)
X, NEW = rng.normal(size=(50, 3)), rng.normal(size=(9, 3))
Y, WEIGHT = np.c_[np.sin(2 * X[:, 0]), X[:, 1] * X[:, 2]], np.arange(50) % 3 * 1.0
KERNEL = Matern(0.7) + 2.0 * Linear().on([0, 1])


@pytest.fixture(scope="module")
def partition():
    return make_partition(KERNEL, X, leaf_size=16, n_landmarks=8)


@pytest.fixture(scope="module")
def dense(partition):
    curved, marks = np.asarray(Matern(0.7)(X)), partition.landmarks
    matrix = curved[:, marks] @ np.linalg.solve(curved[np.ix_(marks, marks)], curved[marks])
    for slots in partition.slots:
        own = slots[slots >= 0]
        matrix[np.ix_(own, own)] = curved[np.ix_(own, own)]
    return matrix + 2 * X[:, :2] @ X[:, :2].T


@pytest.mark.parametrize("loss", [ltk.losses.Square(), ltk.losses.Hinge()], ids=["square", "hinge"])
def test_a_fit_is_that_of_the_dense_matrix(partition, dense, loss):
    options = {"loss": loss, "sample_weight": WEIGHT, "fit_intercept": True}
    gram = blocked(KERNEL, X, partition)
    found, expected = (ltk.fit_kernel(x, np.sign(Y), 0.3, **options) for x in (gram, dense))
    assert found.certified
    assert found.converged
    assert float(found.objective) == pytest.approx(float(expected.objective), rel=1e-5)
    np.testing.assert_allclose(gram.cross(X), dense, atol=1e-6)
    np.testing.assert_allclose(gram.predict(found, NEW), found.predict(gram.cross(NEW)), atol=1e-9)


def test_one_leaf_is_exact():
    np.testing.assert_allclose(blocked(KERNEL, X).cross(NEW), KERNEL(NEW, X), atol=1e-9)


def test_new_rows_must_have_the_training_columns():
    table, new = (pd.DataFrame(rows, columns=["a", "b", "c"]) for rows in (X, NEW))
    gram = blocked(kernel := Matern(0.7).on("a"), table)
    for rows in (new, NEW):
        np.testing.assert_allclose(gram.cross(rows), kernel(new, table), atol=1e-9)
    with pytest.raises(ValueError, match="same columns in the same order"):
        gram.cross(new[["b", "a", "c"]])


def test_float32_is_certified(partition, dense):
    result = ltk.fit_kernel(blocked(KERNEL, X.astype(np.float32), partition), Y, 0.1)
    assert result.coef.dtype == np.float32
    assert result.converged
    expected = np.linalg.solve(dense + 0.1 * np.eye(50), Y)
    np.testing.assert_allclose(result.coef, expected, atol=1e-2)


def test_derivatives_match_finite_differences(partition):
    def error(omega):
        gram = blocked(Matern(omega), X, partition)
        result = ltk.fit_kernel(gram, Y[:, 0], omega / 5, fit_intercept=True)
        return (gram.predict(result, NEW) ** 2).sum()

    both = jax.jit(jax.value_and_grad(error))
    change = both(0.7001)[0] - both(0.6999)[0]
    np.testing.assert_allclose(both(0.7)[1], change / 2e-4, rtol=1e-5)


def test_its_ridge_system_is_the_dense_one(partition, dense):
    @jax.jit
    def measures(kernel):
        ridge = Ridge.of(kernel, WEIGHT, 0.3, np.ones((50, 1)))
        held_out = (ridge.held_out(ridge.residuals(Y), x) for x in (None, np.arange(50) % 7))
        return jax.tree.leaves([ridge.coef(Y), ridge.log_evidence(Y), *held_out])

    found = measures(blocked(KERNEL, X, partition)._matrix)
    for pair in zip(found, measures(dense), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_a_large_matrix_is_factored_by_halves():
    matrix = np.cov(rng.normal(size=(301, 400)))
    expected = np.linalg.inv(np.linalg.cholesky(matrix))
    np.testing.assert_allclose(inverse_factor(matrix), expected, atol=1e-9)


def test_mistakes_name_the_cure(partition):
    with pytest.raises(ValueError, match="Call make_partition outside"):
        jax.grad(lambda omega: blocked(Matern(omega), X).diagonals().sum())(1.0)
    with pytest.raises(ValueError, match="Make it from X"):
        blocked(KERNEL, NEW, partition)
    with pytest.raises(ValueError, match="leaf_size must be"):
        make_partition(KERNEL, X, leaf_size=0)
    with pytest.raises(ValueError, match="NaN or infinity"):
        blocked(KERNEL, X * np.nan)
