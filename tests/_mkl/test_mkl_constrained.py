"""`fit_mkl` with a constraint, and `fit_structured_mkl`, against CVXPY."""

import chex
import jax
import jax.numpy as jnp
import mkl_reference as reference
import numpy as np
import pytest
from constraint_cases import make_cases
from mkl_reference import LOSSES

import ltk_jax as ltk
from ltk_jax import constraints as sets

pytestmark = pytest.mark.lengthy

slow = pytest.mark.slow
N = 8
CASES = make_cases(N)
STRUCTURED = "structured"


def fit(p, grams, y, gamma, constraint, **options):
    if p == STRUCTURED:
        return ltk.fit_structured_mkl(grams, y, gamma, constraint, **options)
    return ltk.fit_mkl(grams, y, gamma, p=p, constraint=constraint, **options)


# Where a set misses the unit ball of p = 1, the ball that it is tried with instead.
ROOMIER = {"box": np.inf, "polyhedron": np.inf, "composite_box": 2, "sparse": 2}
QUICK = [
    ("wedge", 1, "square"),
    ("tree", STRUCTURED, "hinge"),
    ("group_lasso", STRUCTURED, "square"),
]
SWEEP = [
    *((name, STRUCTURED, "square") for name in CASES),
    *((name, ROOMIER.get(name, 1), "square") for name in CASES),
    ("dag", 2, "hinge"),
    ("line", STRUCTURED, "logistic"),
    ("group_wedge", 1, "epsilon"),
    ("wedge2", STRUCTURED, "huber"),
    ("composite_box", None, "hinge"),
]


@pytest.mark.parametrize(
    ("name", "p", "loss"),
    QUICK + [pytest.param(*case, marks=slow) for case in SWEEP if case not in QUICK],
)
def test_the_objective_is_cvxpys_and_the_weights_are_in_the_set(name, p, loss):
    case, (grams, y) = CASES[name], reference.problem(LOSSES[loss], n=N)
    constraint = case.constraint
    tied = grams[np.arange(N) // 2] * (np.arange(N) != 5)[:, None, None]
    for stack, gamma, weight in [(grams, 0.05, None), (tied, 2.0, reference.weights())]:
        options = {"loss": LOSSES[loss], "sample_weight": weight, "fit_intercept": True}
        result = fit(p, stack, y, gamma, constraint, **options)
        truth = reference.constrained_optimum(case, p, stack, y, gamma, **options)
        reference.assert_certifies(result, truth)
        assert case.violation(result.weights) <= 1e-9 * result.weights.max()


@pytest.mark.parametrize(
    ("name", "p"),
    [
        ("wedge", 1),
        ("group_lasso", STRUCTURED),
        pytest.param("box", STRUCTURED, marks=slow),
        pytest.param("wedge2", STRUCTURED, marks=slow),
        pytest.param("composite_box", 2, marks=slow),
    ],
)
def test_anyone_can_recompute_the_bound(name, p):
    constraint, (grams, y) = CASES[name].constraint, reference.problem(n=N)
    result = fit(p, grams, y, 0.5, constraint, fit_intercept=True)

    def bound(c):
        if p == STRUCTURED:
            return ltk.dual.structured_lower_bound(grams, y, 0.5, constraint, c, fit_intercept=True)
        return ltk.dual.lower_bound(
            grams, y, 0.5, c, p=p, constraint=constraint, fit_intercept=True
        )

    # Weights that miss the set by rounding can take the objective just below the optimum.
    assert -1e-6 <= bound(result.dual_coef) / result.objective - 1 <= 1e-9
    for noise in np.random.default_rng(0).normal(size=(5, len(y))):
        assert -np.inf < bound(result.dual_coef + noise) < result.objective


def test_the_structured_objective_is_the_loss_plus_omega_of_the_norms():
    constraint, (grams, y) = CASES["group_lasso"].constraint, reference.problem(n=N)
    result = ltk.fit_structured_mkl(grams, y, 0.5, constraint, fit_intercept=True, tol=1e-10)
    loss = np.sum((y - result.predict(grams)) ** 2)
    omega = CASES["group_lasso"].norms(result.norms).sum()
    np.testing.assert_allclose(result.objective, loss + 0.5 * omega, rtol=1e-9)


def test_a_large_gamma_gives_exactly_no_function():
    options = {"loss": LOSSES["hinge"], "fit_intercept": True}
    grams, y = reference.problem(LOSSES["hinge"], n=N)
    result = ltk.fit_structured_mkl(grams, y, 1e3, CASES["tree"].constraint, **options)
    assert not result.weights.any()
    assert not result.norms.any()


@pytest.mark.parametrize(
    ("make", "p", "loss"),
    [
        (lambda step: sets.Wedge(), 1, "square"),
        pytest.param(lambda step: sets.Box(0.1 + step, 0.6), STRUCTURED, "hinge", marks=slow),
        pytest.param(
            lambda step: sets.Contiguous(sets.chain_edges(N), 0.3 + step), 2, "square", marks=slow
        ),
        pytest.param(lambda step: CASES["tree"].constraint, STRUCTURED, "square", marks=slow),
    ],
)
def test_derivatives_match_finite_differences(make, p, loss):
    grams, y = reference.problem(LOSSES[loss], n=N)

    def outcome(step, gamma):
        stack = grams * (1 + step * np.arange(N))[:, None, None]
        result = fit(p, stack, y, gamma + step, make(step), loss=LOSSES[loss], tol=1e-10)
        return result.objective + jnp.cos(np.arange(N)) @ result.weights + result.coef[0]

    both = jax.jit(jax.value_and_grad(outcome))
    expected = (both(1e-4, 0.5)[0] - both(-1e-4, 0.5)[0]) / 2e-4
    np.testing.assert_allclose(both(0.0, 0.5)[1], expected, rtol=1e-3)
    chex.assert_tree_all_finite(both(0.0, 1e4))


def test_a_set_that_cannot_serve_is_named():
    grams, y = reference.problem(n=N)
    with pytest.raises(ValueError, match="empty within the ball"):
        ltk.fit_mkl(grams, y, 1.0, constraint=sets.Box(0.5, 2.0))
    with pytest.raises(ValueError, match="lower"):
        ltk.fit_mkl(grams, y, 1.0, constraint=sets.Box(0.1, 0.05))
    with pytest.raises(ValueError, match="needs a bounded constraint"):
        ltk.fit_mkl(grams, y, 1.0, p=None, constraint=sets.Wedge())
    with pytest.raises(ValueError, match=r"3.*8|8.*3"):
        ltk.fit_structured_mkl(grams, y, 1.0, sets.Tree([-1, 0, 0]))
