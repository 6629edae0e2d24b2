"""The accelerators' projections, run here, against the CPU's and against SciPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import isotonic_regression

from benchmarks.loop_turns import as_on_an_accelerator, count_turns
from ltk_jax._numerics.isotonic import decreasing_fit, forest_fit

N = 61
_rng, _nodes = np.random.default_rng(0), np.arange(N)
FORESTS = {
    "chain": _nodes - 1,
    "binary": (_nodes - 1) // 2,
    "star": np.minimum(_nodes - 1, 0),
    "no edges": np.full(N, -1),
    "random": _rng.integers(np.maximum(_nodes - 6, -1), _nodes),
    "comb": np.where(_nodes % 2, _nodes - 1, np.maximum(_nodes - 2, -1)),
}


def _both(function):
    """Compiled for a CPU, and as for an accelerator."""
    with as_on_an_accelerator():
        doubling = jax.jit(lambda x: function(x)).lower(np.zeros(N)).compile()
    return jax.jit(function), doubling


def _values(seed, kind):
    rng = np.random.default_rng(seed)
    return [
        rng.normal(size=N) ** 2,
        rng.integers(3, size=N).astype(float),
        np.exp(20 * rng.normal(size=N) - _nodes),
        np.sort(rng.random(N))[:: rng.choice([-1, 1])],
    ][kind]


@pytest.mark.parametrize("name", FORESTS)
def test_doubling_gives_the_sequential_forest_fit(name):
    sequential, doubling = _both(lambda x: forest_fit(x, FORESTS[name], _nodes))

    @given(st.integers(0, 10**6), st.integers(0, 3))
    def agree(seed, kind):
        values = _values(seed, kind)
        np.testing.assert_allclose(doubling(values), sequential(values), rtol=1e-12)

    agree()


def test_doubling_gives_scipys_decreasing_fit():
    sequential, doubling = _both(decreasing_fit)

    @given(st.integers(0, 10**6), st.integers(0, 3))
    def agree(seed, kind):
        values = _values(seed, kind)
        expected = isotonic_regression(values, increasing=False).x
        np.testing.assert_allclose([doubling(values), sequential(values)], [expected] * 2, 1e-12)

    agree()


@pytest.mark.parametrize("n", [1, 2])
def test_doubling_on_the_shortest_chains(n):
    with as_on_an_accelerator():
        fit = jax.jit(lambda x: decreasing_fit(x))(np.arange(1.0, n + 1))
    assert fit.tolist() == [(n + 1) / 2] * n


def test_doubling_has_the_same_derivative():
    values = _values(1, 0)
    sequential, doubling = _both(jax.jacrev(decreasing_fit))
    np.testing.assert_allclose(doubling(values), sequential(values), atol=1e-14)


def test_an_accelerator_takes_far_fewer_turns_than_there_are_nodes():
    n = 2**14
    values = np.random.default_rng(0).normal(size=n) + np.linspace(30, 0, n)
    with jax.default_device(jax.devices("cpu")[0]):
        assert count_turns(lambda: jax.jit(lambda x: decreasing_fit(x))(values)) > n
    with as_on_an_accelerator():
        assert count_turns(lambda: jax.jit(lambda x: decreasing_fit(x))(values)) < 3 * 14**2
