"""The derivative rule, on a problem whose solution is known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ltk_jax._numerics import implicit

ACTIVE = np.array([True, True, False])


def lagrangian(point, parameters):
    """Minimise sum x^2 / a over the active x, subject to sum x = 1."""
    (x, multiplier), (a, active) = point, parameters
    x = jnp.where(active, x, 0)
    return jnp.sum(x**2 / a) + multiplier * (1 - x.sum())


def closed_form(a):
    total = jnp.sum(a * ACTIVE)
    return a * ACTIVE / total, 1 / total, jnp.sum((a * ACTIVE / total) ** 3)


def by_the_rule(a):
    x, value, cubes = closed_form(jax.lax.stop_gradient(a))
    inverse = implicit.dense_inverse_hessian(lagrangian)
    point = implicit.stationary_point(lagrangian, inverse, (x, 2 * value), (a, ACTIVE))
    return (
        point[0],
        implicit.optimal_value(lagrangian, value, point, (a, ACTIVE)),
        implicit.known_value(lambda x: jnp.sum(x**3), cubes, point[0]),
    )


@pytest.mark.parametrize(
    "transform", [jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))]
)
def test_derivatives_match_the_closed_form_in_any_units(transform):
    a = jnp.array([0.5, 2.0, 3.0]) * jnp.array([[1.0], [1e-12], [1e12]])
    ours, truth = (jax.jit(jax.vmap(transform(f)))(a) for f in (by_the_rule, closed_form))
    for got, expected in zip(ours, truth, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9)
