"""Omega, its weights, its prox and its dual norm: against CVXPY, and against the talk."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from constraint_cases import (
    make_cases,
    reference_dual_norm,
    reference_omega,
    reference_prox,
    reference_support,
    shuffled_forest,
    vectors,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import isotonic_regression

from ltk_jax import constraints as sets
from ltk_jax.penalty import dual_norm, omega, optimal_weights, prox

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

N = 12
CASES = make_cases(N)
CLOSED = ["orthant", "box", "wedge", "tree", "group_wedge"]
QUICK = [*CLOSED, "dag", "wedge4", "image", "composite_wedge"]
slow = pytest.mark.slow
betas = arrays(float, N, elements=st.integers(-30, 30).map(lambda i: i / 10))


def each(quick, everything=CASES):
    marked = [pytest.param(name, marks=() if name in quick else slow) for name in everything]
    return pytest.mark.parametrize("name", marked)


def check_against_cvxpy(case, v):
    assert_allclose(omega(v, case.constraint), reference_omega(case, v)[0], rtol=1e-7, atol=1e-9)
    # The objective is strongly convex, so CVXPY's minimiser is less exact than its minimum.
    minimum, minimiser = reference_prox(case, v, 0.7)
    beta = prox(v, case.constraint, 0.7)
    reached = np.sum((beta - v) ** 2) / 2 + 0.7 * omega(beta, case.constraint)
    assert_allclose(reached, minimum, rtol=1e-8, atol=1e-9)
    assert np.linalg.norm(beta - minimiser) <= 1e-6 * max(1, np.linalg.norm(v))
    if case.is_cone:
        assert_allclose(dual_norm(v, case.constraint), reference_dual_norm(case, v), 1e-7, 1e-9)


@each(QUICK)
def test_agrees_with_cvxpy(name):
    for v in vectors(N):
        check_against_cvxpy(CASES[name], v)


@each([], ["tree", "wedge3", "image"])
def test_agrees_with_cvxpy_where_the_factorisation_is_sparse(name):
    for v in vectors(60)[:3]:
        check_against_cvxpy(make_cases(60)[name], v)


@each(["group_wedge"], ["group_wedge", "box", "dag"])
def test_several_outputs_count_as_their_norms(name):
    v = np.stack(vectors(N)[2:4], axis=1)
    check_against_cvxpy(CASES[name], v)


@each([*CLOSED, "composite_wedge"], [*CLOSED, "composite_wedge", "dag", "image", "polyhedron"])
def test_the_weights_attain_omega(name):
    case = CASES[name]
    for beta in vectors(N):
        weights, norms = np.asarray(optimal_weights(beta, case.constraint)), case.norms(beta)
        assert weights.shape == norms.shape
        used = norms > 0
        attained = (np.sum(norms[used] ** 2 / weights[used]) + weights.sum()) / 2
        assert_allclose(attained, omega(beta, case.constraint), rtol=1e-7, atol=1e-12)
        assert case.violation(weights) <= 1e-7


@each(["box", "wedge", "tree"], ["box", "wedge", "tree", "line", "dag", "composite_box"])
def test_support_is_a_tight_upper_bound(name):
    case = CASES[name]
    support = jax.jit(
        lambda s, normalised: case.constraint._support(s, normalised), static_argnums=1
    )
    normalisable = not case.constraint._is_empty(N, float, normalised=True)
    for normalised in (True, False)[not normalisable :]:
        for scores in [*vectors(N)[:2], -np.abs(vectors(N)[0]), vectors(N)[0] - 1.5]:
            exact, bound = reference_support(case, scores, normalised), support(scores, normalised)
            assert exact - 1e-14 <= bound <= exact + 1e-6


def test_support_of_a_box_under_the_sum():
    case = CASES["box"]
    small = jax.tree.map(lambda bound: bound / 8, case.constraint)
    case = case._replace(rules=lambda w: CASES["box"].rules(8 * w))
    for scores in [*vectors(N), -np.abs(vectors(N)[0])]:
        exact = reference_support(case, scores, True)
        assert exact <= small._support(jnp.asarray(scores), True) <= exact + 1e-12


@pytest.mark.parametrize("name", QUICK)
@given(beta=betas, other=betas)
def test_the_talks_properties(name, beta, other):
    case = CASES[name]

    def penalty(vector):
        return float(omega(vector, case.constraint))

    assert penalty(beta) >= case.norms(beta).sum() * (1 - 1e-9)
    assert penalty((beta + other) / 2) <= (penalty(beta) + penalty(other)) / 2 * (1 + 1e-9)
    if case.is_cone:
        assert_allclose(penalty(-3 * beta), 3 * penalty(beta), rtol=1e-9)
        assert (penalty(beta) > 0) == beta.any()
        assert penalty(beta) <= np.abs(beta).sum() * max(map(penalty, np.eye(N))) * (1 + 1e-9)
        assert beta @ other <= penalty(beta) * dual_norm(other, case.constraint) * (1 + 1e-9)


@pytest.mark.parametrize("name", ["box", "wedge", "tree", "dag", "wedge4", "image"])
def test_omega_is_the_l1_norm_just_on_the_set(name):
    case = CASES[name]
    for beta in vectors(N)[:3]:
        assert case.violation(np.abs(beta)) > 1e-2
        assert omega(beta, case.constraint) > np.abs(beta).sum() + 1e-3
        inside = np.maximum(reference_omega(case, beta)[1], 0)
        assert_allclose(omega(inside * (-1) ** np.arange(N), case.constraint), inside.sum(), 1e-8)


@given(arrays(float, 2, elements=st.floats(-5, 5, width=32)))
def test_closed_forms_of_the_talk(beta):
    size = np.abs(beta)
    wedge = size.sum() if size[0] > size[1] else np.sqrt(2) * np.linalg.norm(beta)
    assert_allclose(omega(beta, sets.Wedge()), wedge, rtol=1e-14)
    box = size + np.maximum(1 - size, 0) ** 2 / 2 + np.maximum(size - 3, 0) ** 2 / 6
    assert_allclose(omega(beta, sets.Box(1, 3)), box.sum(), rtol=1e-14)


@pytest.mark.parametrize("name", ["orthant", "wedge", "tree", "dag", "wedge4", "composite_wedge"])
def test_the_prox_is_exactly_zero_just_beyond_the_dual_norm(name):
    constraint, v = CASES[name].constraint, vectors(N)[0]
    threshold = dual_norm(v, constraint)
    assert not prox(v, constraint, 1.001 * threshold).any()
    assert prox(v, constraint, 0.999 * threshold).any()
    assert_allclose(prox(v, constraint, 0.0), v, rtol=1e-15)


@pytest.mark.parametrize("name", ["tree", "dag", "image", "composite_wedge"])
def test_zeros_are_exact(name):
    case, v = CASES[name], vectors(N)[0]
    scaling = 2.0 if name == "image" else 0.9 * dual_norm(v, case.constraint)
    expected = np.abs(reference_prox(case, v, float(scaling))[1]) < 1e-7
    assert 0 < expected.sum() < N
    assert_array_equal(prox(v, case.constraint, scaling) == 0, expected)


def test_weights_of_the_general_method_are_exactly_zero():
    beta = vectors(N)[3]
    weights = optimal_weights(beta, CASES["wedge1"].constraint)
    assert_array_equal(weights == 0, beta == 0)
    assert_allclose(weights, optimal_weights(beta, sets.Wedge()), rtol=1e-9)


def test_long_chains_match_scipy():
    n, rng = 3000, np.random.default_rng(0)
    name = rng.permutation(n)
    chain = sets.Tree(np.append(-1, name[:-1])[np.argsort(name)])
    falling = np.linspace(2, 1, n)
    for beta in [rng.normal(size=n), falling, np.append(falling[1:], 1e3), np.full(n, 0.1)]:
        exact = np.sqrt(isotonic_regression(beta**2, increasing=False).x)
        assert_allclose(optimal_weights(beta, sets.Wedge()), exact, rtol=1e-12)
        assert_allclose(optimal_weights(beta[np.argsort(name)], chain)[name], exact, rtol=1e-12)


@slow
def test_a_large_forest_matches_the_general_method():
    n, rng = 2000, np.random.default_rng(0)
    tree, v = sets.Tree(shuffled_forest(n, rng, roots=5)), rng.normal(size=n)

    class SameTree(sets.Constraint):
        def inequalities(self, n):
            return tree.inequalities(n)

    assert_allclose(prox(v, SameTree(), 0.9), prox(v, tree, 0.9), atol=1e-7)


@pytest.mark.parametrize("name", QUICK)
def test_units_do_not_matter(name):
    constraint, v = CASES[name].constraint, vectors(N)[0]
    for unit in (1e-170, 1e-6, 1e6, 1e170):
        scaled = jax.tree.map(lambda bound, unit=unit: unit * bound, constraint)
        assert_allclose(omega(unit * v, scaled) / unit, omega(v, constraint), rtol=1e-10)
        assert_allclose(prox(unit * v, scaled, unit) / unit, prox(v, constraint), atol=1e-8)


@each(["box", "group_wedge", "image"], ["box", "group_wedge", "image", "tree", "wedge4"])
def test_float32(name):
    constraint = CASES[name].constraint
    for v in vectors(N):
        with jax.enable_x64(False):
            single = prox(v.astype(np.float32), constraint, 0.7)
        assert single.dtype == np.float32
        assert_allclose(single, prox(v, constraint, 0.7), atol=1e-3)


def test_float32_stays_float32_beside_float64():
    v = vectors(N)[0].astype(np.float32)
    for case in CASES.values():
        for function in (omega, prox, *[dual_norm] * case.is_cone):
            if function is prox or case.constraint._has_fast_prox:
                assert jax.eval_shape(function, v, case.constraint).dtype == np.float32


def test_one_coordinate_and_no_rows():
    for constraint in (sets.Wedge(), sets.Tree([-1]), sets.DAG([]), sets.Contiguous([], 0)):
        assert_allclose(prox([-3], constraint), [-2], rtol=1e-9)


def test_data_as_people_hold_it():
    expected = prox(np.array([1.0, -7.0, 2.0]), sets.Box(np.array([0.0, 1.0, 2.0]), 3.0), 2.0)
    assert_array_equal(prox(pd.Series([1, -7, 2]), sets.Box([0, 1, 2], 3), 2), expected)
    assert_array_equal(prox((1, -7, 2), sets.Box(pd.Series([0, 1, 2]), 3), gamma=2), expected)
    for labels in (pd.Series(["z", "a", "z"]), [9.0, -2.0, 9.0], pd.Categorical([5, 1, 5])):
        assert_array_equal(optimal_weights([3, 1, -4], sets.Groups(labels)), [1, 5])


def test_a_box_that_bars_a_coordinate():
    barred = sets.Box(0, [0, 1])
    assert omega([1.0, 1.0], barred) == np.inf
    assert omega([0.0, 1.0], barred) == 1
    assert_array_equal(prox([1.0, 2.0], barred), [0, 1])


def regression(case, gamma):
    """A least-squares loss, its Lipschitz constant, and the fit that CVXPY finds."""
    rng = np.random.default_rng(2)
    X = rng.normal(size=(30, N))
    y = X @ vectors(N)[3] + rng.normal(size=30)
    fit = reference_prox(case, y, gamma, design=X)[1]
    return lambda beta: jnp.sum((X @ beta - y) ** 2) / 2, np.linalg.norm(X, 2) ** 2, fit


@each(["wedge"], ["wedge", "image"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_prox_in_jaxopt(name):
    import jaxopt

    loss, _, expected = regression(CASES[name], gamma=20.0)
    penalised = jax.tree_util.Partial(prox, gamma=20.0)
    solver = jaxopt.ProximalGradient(loss, penalised, tol=1e-8, maxiter=400)
    beta = solver.run(jnp.zeros(N), CASES[name].constraint).params
    assert_allclose(beta, expected, atol=1e-5)
    assert (beta == 0).any()


def test_prox_in_an_optax_loop():
    loss, lipschitz, expected = regression(CASES["tree"], gamma=20.0)
    optimiser = optax.sgd(1 / lipschitz)

    def step(_, carry):
        updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1])
        moved = optax.apply_updates(carry[0], updates)
        return prox(moved, CASES["tree"].constraint, 1 / lipschitz, gamma=20.0), state

    beta, _ = jax.lax.fori_loop(0, 500, step, (jnp.zeros(N), optimiser.init(jnp.zeros(N))))
    assert_allclose(beta, expected, atol=1e-5)
