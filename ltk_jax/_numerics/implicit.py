"""The one derivative rule: differentiate the optimality conditions, never the iterations.

A problem states a scalar `lagrangian(point, parameters)` with its active set frozen, so that the
solution is a stationary point. Solve under `stop_gradient`, then call `stationary_point` to give
the solution its derivatives and `optimal_value` to give the objective its own. Neither costs
anything until it is differentiated, and both are right to every order, forward and reverse.

The functions passed here must not close over traced values. Put those in `parameters`, masks
and indices included.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from ltk_jax._base.arrays import divide
from ltk_jax._base.compiling import full_precision
from ltk_jax._base.pytrees import with_leaves
from ltk_jax._numerics import linalg

T = TypeVar("T")
Lagrangian = Callable[[Any, Any], jax.Array]
# (point, parameters) -> a function that roughly applies the inverse of the Lagrangian's Hessian
InverseHessian = Callable[[Any, Any], Callable[[Any], Any]]

_REFINEMENTS = 4
_BALANCING_SWEEPS = 12


def _push_forward(function: Callable[[Any], T], primal: Any, tangent: Any) -> T:
    """`jvp` along only the leaves that move, so that no stack of zeros is ever made."""
    leaves = jax.tree.leaves(primal)
    moving = {
        index: leaf
        for index, leaf in enumerate(jax.tree.leaves(tangent))
        if not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
    }

    def of_moving(values: dict[int, jax.Array]) -> T:
        return function(with_leaves(primal, values))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))[1]


def dense_inverse_hessian(lagrangian: Lagrangian) -> InverseHessian:
    """An `InverseHessian` for few unknowns: the pseudo-inverse, after balancing their units."""

    def prepare(point: Any, parameters: Any) -> Callable[[Any], Any]:
        flat, unflatten = ravel_pytree(point)
        hessian = jax.hessian(lambda x: lagrangian(unflatten(x), parameters))(flat)

        def balance(_: int, scale: jax.Array) -> jax.Array:
            largest = scale * jnp.max(jnp.abs(hessian) * scale, axis=1)
            return divide(scale, jnp.sqrt(largest))

        scale = lax.fori_loop(0, _BALANCING_SWEEPS, balance, jnp.ones_like(flat))
        inverse = linalg.pinv(scale[:, None] * hessian * scale, hermitian=True)
        return lambda rhs: unflatten(scale * (inverse @ (scale * ravel_pytree(rhs)[0])))

    return prepare


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def stationary_point(
    lagrangian: Lagrangian, inverse_hessian: InverseHessian, point: T, parameters: Any
) -> T:
    """`point`, moving with `parameters` so that the Lagrangian's gradient stays zero.

    `inverse_hessian` may be regularised: refinement against the true Hessian removes the bias,
    and a singular Hessian then gives finite derivatives. It is never differentiated. It should
    return zero for unknowns that the Lagrangian ignores.
    """
    return point


@full_precision
def _move_point(
    lagrangian: Lagrangian, inverse_hessian: InverseHessian, primals: Any, tangents: Any
) -> Any:
    parameters = primals[1]
    point = stationary_point(lagrangian, inverse_hessian, *primals)
    gradient = jax.grad(lagrangian)
    approximate = inverse_hessian(*lax.stop_gradient((point, parameters)))

    # One flat vector: JAX 0.10 cannot transpose a solve of which some leaves are constant.
    drift, unflatten = ravel_pytree(
        _push_forward(lambda moved: gradient(point, moved), parameters, tangents[1])
    )

    def hessian(direction: jax.Array) -> jax.Array:
        product = jax.jvp(lambda x: gradient(x, parameters), (point,), (unflatten(direction),))[1]
        return ravel_pytree(product)[0]

    def solve(product: Callable[[jax.Array], jax.Array], rhs: jax.Array) -> jax.Array:
        def refine(_: int, solution: jax.Array) -> jax.Array:
            return solution + ravel_pytree(approximate(unflatten(rhs - product(solution))))[0]

        return lax.fori_loop(0, _REFINEMENTS, refine, jnp.zeros_like(rhs))

    return point, unflatten(-lax.custom_linear_solve(hessian, drift, solve, symmetric=True))


stationary_point.defjvp(_move_point, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def optimal_value(
    lagrangian: Lagrangian, value: jax.Array, point: Any, parameters: Any
) -> jax.Array:
    """`value`, with the derivatives of the Lagrangian at a `point` from `stationary_point`.

    The first derivative is the envelope theorem's, and solves nothing. Higher ones differentiate
    that expression through `point`.
    """
    return value


@full_precision
def _move_value(lagrangian: Lagrangian, primals: Any, tangents: Any) -> Any:
    _, point, parameters = primals
    change = _push_forward(lambda moved: lagrangian(point, moved), parameters, tangents[2])
    return optimal_value(lagrangian, *primals), change


optimal_value.defjvp(_move_value, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_value(function: Callable[[Any], T], value: T, argument: Any) -> T:
    """`function(argument)`, when a solver has already found that it equals `value`."""
    return value


@full_precision
def _move_known(function: Callable[[Any], Any], primals: Any, tangents: Any) -> Any:
    return known_value(function, *primals), _push_forward(function, primals[1], tangents[1])


known_value.defjvp(_move_known, symbolic_zeros=True)
