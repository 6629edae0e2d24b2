"""fit_sparse under jit, vmap and differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mkl_reference import CLASSIFIERS, LOSSES
from numpy.testing import assert_allclose, assert_array_equal
from sparse_reference import CASES, D, M, problem

import ltk_jax as ltk
from ltk_jax import constraints as sets

slow = pytest.mark.slow
X, Y = problem()


def along_a_line(name, loss="square", m=M, outputs=(), **options):
    """The fit as a function of t, which moves the data, gamma, the sample weights and the set."""
    rng, loss = np.random.default_rng(1), LOSSES[loss]
    X, y = problem(loss, m=m, outputs=outputs)
    dX, dw = rng.normal(size=X.shape), rng.normal(size=m)
    dy = rng.normal(size=y.shape) * (not isinstance(loss, CLASSIFIERS))

    def fit(t, gamma, kept):
        constraint = jax.tree.map(lambda leaf: leaf * (1 + t), CASES[name].constraint)
        if name == "box":  # An infinite bound has no derivative.
            constraint = sets.Box(0.1 + t, 0.7 - t)
        result = ltk.fit_sparse(
            (X + t * dX) * kept,
            y + t * dy,
            gamma * (1 + t),
            constraint,
            loss=loss,
            sample_weight=1 + t * dw,
            tol=1e-12,
            **options,
        )
        parts = result.objective, result.coef, result.weights, result.predict(X)
        return jnp.concatenate([part.ravel() for part in parts])

    return fit


@pytest.mark.parametrize(
    "line",
    [
        {"name": "group_wedge", "fit_intercept": True},
        pytest.param({"name": "box"}, marks=slow),
        pytest.param({"name": "line", "m": 20}, marks=slow),
        pytest.param({"name": "tree", "squared": True, "outputs": (2,)}, marks=slow),
        pytest.param({"name": "orthant", "loss": "hinge", "fit_intercept": True}, marks=slow),
    ],
    ids=lambda line: line["name"],
)
def test_derivatives_match_finite_differences_and_are_finite_at_zeros(line):
    fit, h = along_a_line(**line), 1e-5
    with_slope = jax.jit(lambda t, *rest: jax.jvp(lambda t: fit(t, *rest), (t,), (1.0,)))
    for gamma in (0.3, 2.0):
        (low, _), (_, slope), (high, _) = (with_slope(t, gamma, np.ones(D)) for t in (-h, 0.0, h))
        assert_allclose(slope, (high - low) / (2 * h), rtol=1e-4, atol=2e-5)
    for gamma, kept in (
        (1e6, np.ones(D)),
        (0.3, 1 - CASES["group_wedge"].groups[0]),
        (1.0, 0 * X[0]),
    ):
        assert np.isfinite(with_slope(0.0, gamma, kept)).all()


@slow
def test_second_derivatives_through_reverse_mode():
    fit, h = along_a_line("dag"), 1e-5
    slope = jax.grad(lambda t, gamma: jnp.sum(jnp.sin(fit(t, gamma, 1))))
    both = jax.jit(lambda t, gamma: jax.jvp(lambda t: slope(t, gamma), (t,), (1.0,)))
    (low, _), (_, curvature), (high, _) = (both(t, 2.0) for t in (-h, 0.0, h))
    assert_allclose(curvature, (high - low) / (2 * h), rtol=1e-4)
    assert np.isfinite(both(0.0, 1e6)).all()


def test_the_gradient_of_the_objective_in_gamma_is_omega():
    slope = jax.grad(lambda gamma: ltk.fit_sparse(X, Y, gamma).objective)(0.5)
    assert_allclose(slope, np.abs(ltk.fit_sparse(X, Y, 0.5).coef).sum(), rtol=1e-6)


@slow
def test_a_batch_mixes_the_methods_and_marks_only_its_bad_members():
    gammas = np.array([3.0, 1e-8, -1.0, 1e4, np.nan])
    batch = jax.vmap(lambda gamma: ltk.fit_sparse(X, Y, gamma))(gammas)
    assert_array_equal(batch.status, np.where(gammas > 0, 0, ltk.Status.BAD_INPUT))
    assert np.isnan(batch.coef[~(gammas > 0)]).all()
    for gamma, coef in zip(gammas[gammas > 0], batch.coef[gammas > 0], strict=True):
        assert_allclose(coef, ltk.fit_sparse(X, Y, gamma).coef, atol=1e-6)


@slow
def test_max_gamma_has_derivatives():
    def largest(t):
        return ltk.max_gamma(
            X, Y + t * X[:, 0], sets.Wedge(), loss=LOSSES["huber"], fit_intercept=True
        )

    assert_allclose(jax.grad(largest)(0.0), (largest(1e-6) - largest(-1e-6)) / 2e-6, rtol=1e-5)
