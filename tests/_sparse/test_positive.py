"""`positive=True`: beta >= 0 under every set, loss and method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from mkl_reference import LOSSES, assert_certifies, weights
from sklearn.linear_model import Lasso
from sparse_reference import CASES, D, M, overlapping, problem
from survival_reference import sparse_optimum

import ltk_jax as ltk
from ltk_jax.estimators import StructuredSparseRegressor

slow = pytest.mark.slow
X, Y = problem(seed=2)
OPTIONS = {"fit_intercept": True, "positive": True}


@given(st.integers(0, 99), st.sampled_from([0.03, 0.3, 3.0]))
def test_the_lasso_agrees_with_scikit_learn_from_any_start(seed, gamma):
    X, y = problem(seed=seed)
    start = ltk.fit_sparse(X, -y, gamma, **OPTIONS)
    start = jax.tree.map(lambda x: -x if x is start.coef else x, start)
    result = ltk.fit_sparse(X, y, gamma, **OPTIONS, init=start)
    peer = Lasso(gamma / (2 * M), positive=True, tol=1e-12, max_iter=10**6).fit(X, y)
    assert result.converged
    assert result.coef.min() >= 0
    np.testing.assert_allclose(result.coef, peer.coef_, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "loss", "outputs", "more"),
    [
        ("wedge2", "square", (), {}),
        pytest.param("tree", "logistic", (2,), {"squared": True}, marks=slow),
        pytest.param("box", "epsilon", (2,), {"covariates": X[:, :1] ** 2}, marks=slow),
        pytest.param("overlapping", "hinge", (), {"ridge": 0.3}, marks=slow),
    ],
)
def test_every_method_reaches_the_optimum(name, loss, outputs, more):
    case = overlapping() if name == "overlapping" else CASES[name]
    options = OPTIONS | more | {"loss": LOSSES[loss], "sample_weight": weights(m=M)}
    for seed, gamma in enumerate([3.0, 0.3, 0.01]):
        X, y = problem(LOSSES[loss], seed, outputs=outputs)
        result = ltk.fit_sparse(X, y, gamma, case.constraint, **options)
        assert result.coef.min() == 0
        assert_certifies(result, sparse_optimum(X, y, gamma, case, **options))


@pytest.mark.parametrize("loss", ["square", pytest.param("epsilon", marks=slow)])
def test_max_gamma_is_where_the_first_positive_coefficient_enters(loss):
    options = OPTIONS | {"loss": LOSSES[loss]}
    y = -X[:, 0] + 0.2 * X[:, 1]
    top = ltk.max_gamma(X, y, **options)
    assert not ltk.fit_sparse(X, y, 1.01 * top, **options).coef.any()
    assert ltk.fit_sparse(X, y, 0.99 * top, **options).coef.max() > 0


def test_the_bound_is_one_sided():
    result = ltk.fit_sparse(X, Y, 0.3, **OPTIONS)
    bound = ltk.dual.sparse_lower_bound(X, Y, 0.3, result.dual_coef, **OPTIONS)
    assert bound == pytest.approx(float(result.objective), rel=2e-6)
    assert ltk.fit_sparse(X, Y, 0.3, fit_intercept=True).objective < 0.95 * bound


def test_a_path_that_is_extrapolated_stays_positive():
    found = ltk.tuning.path(ltk.fit_sparse, np.geomspace(10, 0.01, 25), X, Y, **OPTIONS)
    for gamma, result in zip(found.gammas, found.fits, strict=True):
        assert result.coef.min() >= 0
        alone = ltk.fit_sparse(X, Y, gamma, **OPTIONS)
        assert result.objective == pytest.approx(float(alone.objective), rel=2e-6)


@slow
@pytest.mark.parametrize(("name", "outputs"), [("wedge2", ()), ("group_lasso", (2,))])
def test_derivatives_match_finite_differences(name, outputs):
    X, y = problem(seed=2, outputs=outputs)
    direction = np.random.default_rng(0).normal(size=X.shape)

    def read(t):
        moved = X + t * direction, y + t, 0.3 + t, CASES[name].constraint
        result = ltk.fit_sparse(*moved, **OPTIONS, ridge=0.1 * len(outputs), tol=1e-11)
        return jnp.append(result.coef, result.objective)

    both = jax.jit(lambda t: jax.jvp(read, (t,), (1.0,)))
    differences = (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5
    np.testing.assert_allclose(both(0.0)[1], differences, rtol=1e-3, atol=1e-4)


@slow
def test_a_wide_sparse_matrix_is_fitted_by_blocks():
    rng = np.random.default_rng(0)
    X, y = scipy.sparse.random_array((20, 400), density=0.3, rng=rng), rng.normal(size=20)
    options = OPTIONS | {"loss": LOSSES["epsilon"]}
    truth = ltk.fit_sparse(X.toarray(), y, 0.5, **options)
    result = ltk.fit_sparse(X, y, 0.5, **options)
    assert result.coef.min() >= 0
    assert_certifies(result, truth.objective, slack=1e-6)


def test_the_estimator_holds_only_the_penalised_columns_positive():
    X = np.random.default_rng(0).normal(size=(60, D))
    y = X[:, :3] @ [2, -2, -1]
    model = StructuredSparseRegressor(alpha=5, positive=True, unpenalized=[2]).fit(X, y)
    assert model.coef_[0] > 1
    assert model.coef_[1] == 0
    assert model.coef_[2] < 0
    with pytest.raises(ValueError, match="positive must be True or False"):
        ltk.fit_sparse(X, y, 1.0, positive="yes")
