"""Covariates, penalty factors, the ridge, overlapping groups and sparse matrices, combined."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from mkl_reference import LOSSES, MORE_LOSSES, assert_certifies, weights
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, Lasso
from sparse_reference import CASES, D, optimum, overlapping, problem

import ltk_jax as ltk
from ltk_jax.constraints import OverlappingGroups

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
M = 30
EVERY_LOSS, SETS = LOSSES | MORE_LOSSES, CASES | {"overlapping": overlapping()}
rng = np.random.default_rng(3)
OPTIONS = {
    "covariates": {"covariates": rng.normal(size=(M, 2)) + 1},
    "factors": {"penalty_factors": rng.uniform(0.3, 3, D)},
    "four_factors": {"penalty_factors": np.array([2, 0.5, 1, 3])},
    "five_factors": {"penalty_factors": np.array([2, 0.5, 1, 3, 0.7])},
    "ridge": {"ridge": 1.5},
    "squared": {"squared": True},
}
QUICK = ["poisson overlapping five_factors covariates ridge", "square wedge factors ridge sparse"]
SLOW = [
    "hinge orthant covariates",
    "hinge overlapping ridge covariates outputs",
    "square orthant factors covariates",
    "square overlapping",
    "square overlapping factors ridge squared outputs",
    "square box ridge factors",
    "square dag covariates factors",
    "square image ridge covariates sparse",
    "square tree ridge squared covariates",
    "logistic group_lasso four_factors covariates sparse",
    "logistic composite_wedge ridge",
    "quantile orthant covariates ridge factors sparse",
    "quantile wedge",
    "poisson orthant sparse outputs",
    "poisson wedge2 covariates",
    "huber overlapping covariates sparse",
    "epsilon group_wedge four_factors ridge squared",
]


def stated(words, seed=0):
    """X, y, the set, the options, and X as the fit gets it."""
    loss, name, *more = words.split()
    X, y = problem(EVERY_LOSS[loss], seed, m=M, outputs=(2,) * ("outputs" in more))
    options = {"loss": EVERY_LOSS[loss], "fit_intercept": True, "sample_weight": weights(m=M)}
    for word in more:
        options |= OPTIONS.get(word, {})
    if "sparse" in more:
        X = np.where((abs(X) > 0.6) | (np.arange(D) == 4), X, 0)
    return X, y, SETS[name], options, scipy.sparse.csr_array(X) if "sparse" in more else X


@pytest.mark.parametrize("words", QUICK + [pytest.param(x, marks=slow) for x in SLOW])
def test_combinations_agree_with_cvxpy(words):
    X, y, case, options, given = stated(words)
    result = None
    for gamma in 20.0, 2.0, 0.05:
        result = ltk.fit_sparse(given, y, gamma, case.constraint, init=result, **options)
        truth, coef = optimum(X, y, gamma, case, **options)
        assert_certifies(result, truth, slack=3e-7)
        if "ridge" in options:
            assert_allclose(result.coef, coef, atol=5e-3)
    covariates = options.get("covariates")
    expected = X @ result.coef + result.intercept
    expected += 0 if covariates is None else covariates @ result.covariate_coef
    assert_allclose(result.predict(given, covariates=covariates), expected, atol=1e-9)


@slow
@pytest.mark.parametrize("words", QUICK + SLOW[::2])
def test_the_bound_is_tight_at_the_optimum_and_valid_elsewhere(words):
    _, y, case, options, X = stated(words)
    result = ltk.fit_sparse(X, y, 2.0, case.constraint, tol=1e-9, **options)
    bounds = [
        ltk.dual.sparse_lower_bound(X, y, 2.0, c, constraint=case.constraint, **options)
        for c in (
            result.dual_coef,
            result.dual_coef + np.random.default_rng(0).normal(size=y.shape),
        )
    ]
    assert bounds[0] == pytest.approx(float(result.objective), rel=1e-6)
    assert bounds[1] <= result.objective


@slow
@pytest.mark.parametrize("words", QUICK + [SLOW[i] for i in (0, 1, 2, 9, 11, 13)])
def test_max_gamma_is_where_the_coefficients_vanish(words):
    _, y, case, options, X = stated(words)
    top = ltk.max_gamma(X, y, case.constraint, **options)
    found = ltk.tuning.path(
        ltk.fit_sparse, top * np.array([1.01, 0.97]), X, y, constraint=case.constraint, **options
    )
    assert not np.any(found.fits[0].coef)
    assert np.any(found.fits[1].coef)


@slow
@pytest.mark.parametrize("words", QUICK + [SLOW[i] for i in (1, 2, 4, 5, 9, 11)])
def test_derivatives_match_finite_differences(words):
    X, y, case, options, given = stated(words)
    names = [name for name in ("covariates", "penalty_factors", "ridge") if name in options]
    moves = {x: np.random.default_rng(0).uniform(size=np.shape(options[x])) for x in names}

    def read(t):
        moved = options | {name: options[name] + t * moves[name] for name in names}
        table = given + t * X**2 if given is X else given
        result = ltk.fit_sparse(table, y, 1.0 + t, case.constraint, tol=1e-12, **moved)
        return jnp.r_[result.objective, result.coef.ravel(), result.intercept]

    both = jax.jit(lambda t: jax.jvp(read, (t,), (1.0,)))
    assert_allclose(both(0.0)[1], (both(1e-4)[0] - both(-1e-4)[0]) / 2e-4, rtol=2e-3, atol=2e-3)


def test_the_elastic_net_is_scikit_learns():
    X, y = problem(m=M)
    peer = ElasticNet(0.2, l1_ratio=0.3, tol=1e-12).fit(X, y)
    result = ltk.fit_sparse(X, y, 2 * M * 0.06, ridge=M * 0.14, fit_intercept=True, tol=1e-10)
    assert_allclose(result.coef, peer.coef_, atol=1e-6)


def wide(m=300, d=200_000, entries=60_000):
    X = scipy.sparse.random_array((m, d), density=entries / m / d, rng=0, format="csc")
    X = scipy.sparse.hstack([X, scipy.sparse.random_array((m, 5), density=0.3, rng=1)], "csc")
    return X, X[:, -5:] @ np.arange(1.0, 6) + 0.3 * np.random.default_rng(0).normal(size=m) + 4


def test_every_format_gives_scikit_learns_lasso():
    X, y = wide()
    peer = Lasso(1.5 / (2 * len(y)), tol=1e-12, max_iter=100_000).fit(X, y)
    repeated = scipy.sparse.coo_array(X / 2)
    repeated = scipy.sparse.coo_array(
        (np.tile(repeated.data, 2), np.tile(repeated.coords, 2)), X.shape
    )
    for given in X, scipy.sparse.csr_matrix(X), X.tolil(), repeated:
        result = ltk.fit_sparse(given, y, 1.5, fit_intercept=True)
        assert result.converged
        assert_allclose(result.predict(given), peer.predict(X), atol=1e-3)
    assert repeated.nnz == 2 * X.nnz


@slow
def test_a_matrix_too_large_to_be_dense_takes_kinks_and_derivatives():
    (X, y), loss = wide(), ltk.losses.Quantile(0.5)
    result = ltk.fit_sparse(X, y, 0.6, loss=loss, fit_intercept=True)
    objective = (
        np.sum(loss(y, X @ result.coef + result.intercept)) + 0.6 * np.abs(result.coef).sum()
    )
    dual = 0.6 * np.asarray(result.dual_coef)
    assert abs(dual).max() <= 0.5 + 1e-12
    assert abs(X.T @ dual).max() <= 0.6 + 1e-12
    assert y @ dual == pytest.approx(float(objective), rel=2e-6)

    def size(gamma):
        return jnp.sum(ltk.fit_sparse(X, y, gamma, fit_intercept=True, tol=1e-11).coef[-5:])

    assert_allclose(jax.grad(size)(1.5), (size(1.50001) - size(1.49999)) / 2e-5, rtol=1e-2)
    with pytest.raises(ValueError, match="past the limit"):
        ltk.fit_sparse(X, y, 1.0, ltk.constraints.Wedge(), loss=loss)


@slow
def test_cross_validation_of_a_sparse_matrix_is_that_of_the_dense_one():
    X, y, _, options, given = stated("logistic orthant covariates sparse")
    errors = [
        ltk.tuning.cross_validate(ltk.fit_sparse, [3, 1], x, y, cv=3, **options).errors
        for x in (X, given)
    ]
    assert_allclose(*errors, rtol=1e-3)


def test_wrong_input_names_its_cause():
    X, y = problem()
    spoiled = scipy.sparse.csr_array(np.where(X > 2, np.nan, X))
    for call, message in [
        (lambda: OverlappingGroups([[0], []]), "Group 1 is empty"),
        (lambda: ltk.fit_sparse(X, y, 1.0, OverlappingGroups([[0, 2]])), "Column 1 is in no group"),
        (lambda: ltk.fit_sparse(X, y, 1.0, OverlappingGroups([range(13)])), "holds column 12"),
        (
            lambda: ltk.fit_sparse(X, y, 1.0, penalty_factors=np.arange(D)),
            "pass them as covariates",
        ),
        (lambda: ltk.fit_sparse(X, y, 1.0, penalty_factors=[1, 2]), "each of the 12 columns"),
        (lambda: ltk.fit_sparse(X, y, 1.0, ridge=-1), "ridge must be"),
        (lambda: ltk.fit_sparse(spoiled, y, 1.0), "X contains NaN"),
        (
            lambda: ltk.fit_mkl(np.eye(9)[None], y, 1.0, constraint=OverlappingGroups([[0]])),
            "for fit_sparse",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@slow
def test_the_latent_penalty_is_that_of_the_fit():
    X, y = problem(m=M)
    constraint = overlapping().constraint
    result = ltk.fit_sparse(X, y, 8.0, constraint, tol=1e-10)
    penalty = (result.objective - np.sum((y - X @ result.coef) ** 2)) / 8
    assert ltk.penalty.omega(result.coef, constraint) == pytest.approx(float(penalty), rel=1e-6)
    top = max(np.linalg.norm(y[:1] @ X[:1, list(group)]) for group in constraint.groups)
    assert ltk.penalty.dual_norm(y[0] * X[0], constraint) == pytest.approx(top)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, scipy.sparse.csr_array])
def test_a_large_table_of_integers_gives_what_its_floats_give(form):
    rng = np.random.default_rng(0)
    X = rng.poisson(0.3, size=(150, 120))
    y = X[:, 0] - X[:, 1] + rng.normal(size=150)
    found, expected = (ltk.fit_sparse(form(x), y, 20.0, tol=1e-10) for x in (X, X.astype(float)))
    np.testing.assert_allclose(found.coef, expected.coef, atol=1e-6)
