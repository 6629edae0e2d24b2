"""The penalty under grad, jvp, vmap and jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from constraint_cases import make_cases, vectors
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

from ltk_jax import constraints as sets
from ltk_jax import penalty
from ltk_jax.penalty import dual_norm, omega, optimal_weights, prox

N = 12
CASES = make_cases(N)
PROBE = np.cos(np.arange(N))
FUNCTIONS = {
    "omega": lambda v, constraint, scaling: omega(v, constraint),
    "weights": lambda v, constraint, scaling: jnp.sum(jnp.sin(optimal_weights(v, constraint))),
    "prox": lambda v, constraint, scaling: PROBE @ prox(v, constraint, scaling),
    "dual_norm": lambda v, constraint, scaling: dual_norm(v, constraint),
}
QUICK = [
    *[(name, "prox") for name in ("box", "wedge", "tree", "image")],
    ("box", "omega"),
    ("group_wedge", "omega"),
    ("wedge", "dual_norm"),
]
SLOW = [
    ("dag", "prox"),
    ("wedge4", "omega"),
    ("polyhedron", "weights"),
    ("custom", "dual_norm"),
    ("composite_wedge", "prox"),
    ("composite_wedge", "weights"),
    ("tree", "dual_norm"),
]


@pytest.mark.parametrize(
    ("name", "function"), QUICK + [pytest.param(*pair, marks=pytest.mark.slow) for pair in SLOW]
)
def test_two_derivatives_match_finite_differences_and_are_finite_at_zeros(name, function):
    """Along one direction in the vector, the set's parameters and the scaling, all at once."""
    plain, *degenerate = vectors(N)
    point, unflatten = ravel_pytree((plain, CASES[name].constraint, 0.7))
    # Infinite, zero and equal bounds are kinks, so they stay where they are.
    moves = np.isfinite(point) & (np.sum(point[:, None] == point, axis=1) == 1) & (point != 0)
    direction = np.random.default_rng(0).normal(size=len(point)) * moves

    @jax.jit
    def derivatives(point):
        both = jax.value_and_grad(lambda point: FUNCTIONS[function](*unflatten(point)))
        return jax.jvp(both, (point,), (direction,))

    (_, gradient), (slope, curvature) = derivatives(point)
    ahead, behind = (derivatives(point + step * direction)[0] for step in (1e-5, -1e-5))
    assert abs(slope) > 1e-3
    assert_allclose([slope, gradient @ direction], (ahead[0] - behind[0]) / 2e-5, rtol=1e-6)
    assert_allclose(curvature, (ahead[1] - behind[1]) / 2e-5, rtol=1e-5, atol=1e-6)
    for v in degenerate:
        assert np.all(np.isfinite(ravel_pytree(derivatives(point.at[:N].set(v)))[0]))


def test_a_zero_inside_a_block_keeps_its_curvature():
    # Here Omega is sqrt(2) ||beta||, which is smooth.
    hessian = jax.jit(jax.hessian(omega))(jnp.array([0.0, 2.0]), sets.Wedge())
    assert_allclose(hessian, [[np.sqrt(2) / 2, 0], [0, 0]], atol=1e-14)


@pytest.mark.parametrize("name", ["wedge", "tree", pytest.param("wedge4", marks=pytest.mark.slow)])
def test_vmap_over_vectors_and_scalings(name):
    constraint, batch, scalings = CASES[name].constraint, np.stack(vectors(N)), np.arange(5) / 3
    looped = [prox(v, constraint, scaling) for v, scaling in zip(batch, scalings, strict=True)]
    assert_allclose(jax.vmap(prox, (0, None, 0))(batch, constraint, scalings), looped, atol=1e-7)


def test_vmap_over_a_sets_parameters_marks_only_the_bad_ones():
    v, uppers = vectors(N)[0], jnp.array([2.0, 0.5, jnp.inf])
    values = jax.vmap(omega, (None, sets.Box(None, 0)))(v, sets.Box(1.0, uppers))
    assert_allclose(values, [omega(v, sets.Box(1, 2)), np.nan, omega(v, sets.Box(1, np.inf))])


def test_vmap_over_budgets():
    v, edges = vectors(N)[0], sets.chain_edges(N)
    budgets = jnp.array([-1.0, 0.0, 1e9])
    values = jax.vmap(lambda budget: omega(v, sets.Contiguous(edges, budget)))(budgets)
    assert_allclose(values, [np.nan, np.sqrt(N) * np.linalg.norm(v), np.abs(v).sum()], rtol=1e-7)


def test_new_numbers_and_equal_structure_compile_nothing(monkeypatch):
    traces, measure = [], penalty._measure
    monkeypatch.setattr(penalty, "_measure", lambda *args: traces.append(1) or measure(*args))
    prox(np.ones(5), sets.Groups([0, 0, 1, 1, 2], sets.Box(0, 1)), 1)
    prox(np.arange(5.0), sets.Groups(np.array([0, 0, 1, 1, 2]), sets.Box(0.5, np.float64(3))), 0.3)
    assert len(traces) == 1
    prox(np.ones(5), sets.Groups([0, 1, 1, 1, 2], sets.Box(0, 1)), 1)
    assert len(traces) == 2
