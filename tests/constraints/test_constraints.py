"""The sets themselves: their structure, their inequalities, and what they refuse."""

import decimal
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from constraint_cases import Decay, make_cases, reference_support, vectors
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import PolynomialFeatures

from ltk_jax import constraints as sets
from ltk_jax.penalty import dual_norm, omega, prox

V = np.array([1.0, -2.0, 3.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sets.Tree([-1, 2, 1]), "cycle through node [12]"),
        (lambda: sets.Tree([0, 0, 1]), "cycle through node 0"),
        (lambda: sets.DAG([(3, 0), (1, 2), (2, 3), (3, 1)]), "cycle through node [123]"),
        (lambda: sets.Tree([-1, 3, 0]), "index 3, which is out of range"),
        (lambda: sets.Tree([-1, 0.5, np.nan]), "whole numbers"),
        (lambda: sets.DAG([(0, -1)]), "out of range"),
        (lambda: sets.DAG([0, 1, 2]), r"shape \(E, 2\)"),
        (lambda: omega(V, sets.DAG([(0, 3)])), "out of range for 3"),
        (lambda: omega(V, sets.Contiguous([(0, 3)], 1)), "out of range for 3"),
        (lambda: omega(V, sets.Tree([-1, 0])), "2 nodes, but the data has 3"),
        (lambda: omega(V, sets.Groups([0, 1])), "2 labels, but the data has 3"),
        (lambda: omega(V, sets.Groups([0, 1, 1], sets.Tree([-1, 0, 0]))), "for each group"),
        (lambda: omega(V, sets.Box([0, 0], 1)), "but the data has 3"),
        (lambda: omega(V, sets.Polyhedron(np.ones((1, 2)))), "the data has 3"),
        (lambda: omega(V, sets.Polyhedron(scipy.sparse.eye_array(2))), "the data has 3"),
        (lambda: omega(V, sets.Polyhedron(np.ones((1, 3)), [1, 2])), "b has shape"),
        (lambda: omega(V, sets.Box(2, 1)), "lower above upper"),
        (lambda: omega(V, sets.Box(np.nan, 1)), "NaN"),
        (lambda: omega(V, sets.Box(0, None)), "upper=inf"),
        (lambda: omega(V, sets.Box(-2, -1)), "empty"),
        (lambda: omega(V, sets.Polyhedron([[1, 1, 0], [-1, -1, 0]], [2, -1])), "empty"),
        (lambda: omega(V, sets.Polyhedron([[1, 1, 0], [-1, -1, 0]], [2e-9, -1e-9])), "empty"),
        (lambda: omega(V, sets.Polyhedron([[0, 0, 0], [1, 0, 0]], [1, 0])), "empty"),
        (lambda: omega(V, sets.Polyhedron([[np.nan, 0, 0], [1, 0, 0]], [1, 0])), "NaN"),
        (lambda: omega(V, sets.Polyhedron([[-1, 0, 0], [1, 0, 0]], [0, 0])), "infinite"),
        (lambda: omega(V, sets.KWedge(3)), "k < n"),
        (lambda: sets.KWedge(0), "positive integer"),
        (lambda: sets.KWedge(2, sign=0), "1 or -1"),
        (lambda: omega(V, sets.Contiguous([(0, 1)], -1)), "budget is negative"),
        (lambda: omega(V, sets.Contiguous([(0, 1)], [1, 2])), "one number"),
        (lambda: sets.Groups([0, np.nan]), "none missing"),
        (lambda: sets.Groups([0, 1], norm=3), "1 or 2"),
        (lambda: omega(V, sets.Groups([0, 1, 2], sets.Groups([0, 0, 1]), 1)), "no polyhedron"),
        (lambda: dual_norm(V, sets.Box(0, 1)), "not a cone"),
        (lambda: dual_norm(V, sets.Polyhedron(np.eye(3), 0)), "not a cone"),
        (lambda: omega(V, sets.Wedge), "must be a set such as"),
        (lambda: omega(V * np.nan, sets.Wedge()), "beta contains NaN"),
        (lambda: omega(np.ones((2, 2, 2)), sets.Wedge()), "use jax.vmap"),
        (lambda: prox(V, sets.Wedge(), gamma=-1), "gamma must be finite and not negative"),
        (lambda: jax.jit(sets.Tree)(np.array([-1, 0])), "cannot be traced"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_single_point_is_not_empty():
    pinned = sets.Polyhedron([[1, 1, 0], [-1, -1, 0]], [2, -2])
    assert_allclose(omega(V, pinned), (9 / 2 + 2) / 2 + 3, rtol=1e-8)


def test_bad_values_are_nan_under_a_trace():
    assert np.isnan(jax.jit(prox)(V, sets.Box(2.0, 1.0))).all()
    assert np.isnan(jax.jit(omega)(np.array([1, np.nan, np.inf]), sets.Tree([-1, 0, 1])))


def test_a_closed_form_cannot_be_inherited_by_another_set():
    with pytest.raises(TypeError, match="Subclass Constraint"):

        class Narrower(sets.Wedge):
            def inequalities(self, n):
                return np.eye(n), 1.0


def test_every_set_is_a_pytree_that_pickles():
    for case in make_cases(12).values():
        leaves, structure = jax.tree.flatten(case.constraint)
        assert jax.tree.structure(jax.tree.map(lambda _: object(), case.constraint)) == structure
        copied, copied_structure = jax.tree.flatten(pickle.loads(pickle.dumps(case.constraint)))
        assert copied_structure == structure
        jax.tree.map(assert_array_equal, copied, leaves)
    assert jax.tree.leaves(Decay(0.5, lag=2)) == [0.5]


def test_a_set_keeps_its_own_copy_of_its_structure():
    parents = np.array([-1, 0, 0])
    tree = sets.Tree(parents)
    parents[2] = 1
    assert_array_equal(tree.parents, [-1, 0, 0])


def test_anova_terms_are_in_scikit_learns_order():
    terms = PolynomialFeatures(3, interaction_only=True, include_bias=False).fit(np.ones((1, 4)))
    added = terms.powers_[None] - terms.powers_[:, None]
    expected = np.argwhere((added.min(axis=2) >= 0) & (added.sum(axis=2) == 1))
    assert sorted(sets.anova_edges(4, 3).tolist()) == expected.tolist()


def test_grid_edges_join_neighbours():
    places = np.argwhere(np.ones((3, 4)))
    expected = np.argwhere(np.triu(np.abs(places[:, None] - places).sum(axis=2) == 1))
    assert sorted(sets.grid_edges((3, 4)).tolist()) == expected.tolist()


@jax.jit
def solve(region, diagonal, row_weights, rhs):
    return region.factor(diagonal, row_weights).solve(rhs)


@pytest.mark.parametrize(
    "name",
    [
        "orthant",
        "box",
        "wedge",
        "wedge4",
        "custom",
        "tree",
        "dag",
        "image",
        "composite_wedge",
        "cone",
    ],
)
def test_the_factorisation_matches_a_dense_solve(name):
    region, rng = (
        make_cases(120)[name].constraint._inequalities(120, float),
        np.random.default_rng(0),
    )
    diagonal, weights = rng.uniform(0.1, 2, region.size), rng.uniform(0, 2, region.n_rows)
    G, rhs = np.asarray(region.dense()), rng.normal(size=(region.size, 2))
    expected = np.linalg.solve(np.diag(diagonal) + G.T * weights @ G, rhs)
    assert_allclose(solve(region, diagonal, weights, rhs), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", ["wedge4", "line"])
def test_the_factorisation_survives_twenty_orders_of_magnitude(name):
    region, rng = make_cases(52)[name].constraint._inequalities(52, float), np.random.default_rng(0)
    diagonal = 10.0 ** rng.choice([-10, 10], region.size, p=[0.95, 0.05])
    weights = np.append(10.0 ** rng.choice([-10, 10], region.n_rows - 1, p=[0.2, 0.8]), 1e10)
    rhs, G = rng.normal(size=region.size), np.asarray(region.dense())

    with decimal.localcontext(prec=80):  # Gauss-Jordan elimination, with digits to spare.
        exact = np.vectorize(decimal.Decimal, otypes=[object])
        normal = np.diag(exact(diagonal)) + exact(G.T) * exact(weights) @ exact(G)
        system = np.column_stack([normal, exact(rhs)])
        for j in range(region.size):
            pivot_row = system[j] / system[j, j]
            system -= np.outer(system[:, j], pivot_row)
            system[j] = pivot_row
    expected = system[:, -1].astype(float)
    assert_allclose(
        solve(region, diagonal, weights, rhs), expected, atol=1e-4 * abs(expected).max()
    )


@pytest.mark.parametrize(
    "constraint",
    [
        sets.KWedge(4),
        sets.Tree(np.append(-1, np.zeros(9999))),
        sets.Contiguous(sets.chain_edges(10_000), 1.0),
        sets.Groups(np.arange(10_000) // 10, sets.Wedge(), norm=1),
    ],
    ids=["k-wedge", "star", "line", "composite"],
)
def test_sparse_sets_stay_sparse(constraint):
    region = jax.eval_shape(lambda: constraint._inequalities(10_000, float))
    factor = jax.eval_shape(lambda region: region.factor(region.upper, region.rhs), region)
    assert sum(leaf.size for leaf in jax.tree.leaves(factor)) < 100 * region.size


@pytest.mark.parametrize("name", ["wedge3", "image", "composite_box"])
def test_any_multipliers_give_an_upper_bound(name):
    case, rng = make_cases(12)[name], np.random.default_rng(0)
    region, scores = case.constraint._inequalities(12, float), vectors(12)[0]
    normalised = name != "composite_box"
    multipliers = rng.normal(size=(200, region.n_rows)) * rng.uniform(0, 1, (200, 1))
    bounds = jax.jit(jax.vmap(lambda y: region.bound(jnp.asarray(scores), y, normalised)))(
        multipliers
    )
    assert np.isfinite(bounds).all()
    assert bounds.min() >= reference_support(case, scores, normalised)
