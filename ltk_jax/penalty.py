"""The penalty Omega(beta | Lambda) = inf over lambda in Lambda of sum (beta^2/lambda + lambda)/2.

A vector has shape (d,), or (d, k) for k outputs, where each row counts as its Euclidean norm. For
a batch, use `jax.vmap`. Derivatives hold the active set fixed, and are finite at zeros. Bad values
raise ValueError, or give NaN under a trace.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, as_float, cast_scalar, not_finite, raise_first
from ltk_jax.constraints import Constraint
from ltk_jax.constraints._base import EMPTY, as_constraint, require_cone

__all__ = ["dual_norm", "omega", "optimal_weights", "prox"]

_UNSOLVED = (
    "The weights could not be found. Either the set forces a weight to 0 where beta is not 0, so "
    "that Omega is infinite, or precision ran out: use float64, or bring the set's parameters "
    "nearer to the size of the vector."
)


class _Measured(NamedTuple):
    """Each weight's squared norm, in a unit that keeps squares from overflowing."""

    squares: jax.Array
    unit: jax.Array
    faults: Faults


def _prepare(vector: Any, name: str, constraint: Constraint) -> tuple[jax.Array, Constraint]:
    array = as_float(vector, name)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"{name} must have shape (d,) or (d, k) and not be empty, but its shape is "
            f"{array.shape}. For a batch, use jax.vmap."
        )
    return array, as_constraint(constraint, array.dtype)


def _measure(vector: jax.Array, name: str, constraint: Constraint) -> _Measured:
    n, dtype = len(vector), vector.dtype
    constraint._check_size(n)
    faults = Faults({f"{name} contains NaN or inf: remove or replace them.": not_finite(vector)})
    faults.update(constraint._faults(n, dtype))
    faults[EMPTY] = constraint._is_empty(n, dtype)
    # A power of two, so that dividing by it rounds nothing.
    _, exponent = jnp.frexp(jnp.max(jnp.abs(jax.lax.stop_gradient(vector))))
    unit = jnp.ldexp(jnp.ones((), dtype), exponent - 1)
    squares = jnp.sum((vector.reshape(n, -1) / unit) ** 2, axis=1)
    return _Measured(constraint._pool(squares), unit, faults)


def _unless_faulty(answer: jax.Array, faults: Faults, converged: Any) -> tuple[jax.Array, Faults]:
    faults[_UNSOLVED] = jnp.logical_not(converged)
    # A factor, unlike a selection, also turns the derivatives into NaN.
    return answer * jnp.where(any_fault(faults), jnp.nan, 1).astype(answer.dtype), faults


def _deliver(answer: jax.Array, faults: Faults) -> jax.Array:
    raise_first(faults)
    return answer


@compiled("wants_weights")
def _omega(beta: jax.Array, constraint: Constraint, wants_weights: bool) -> tuple[Any, Faults]:
    squares, unit, faults = _measure(beta, "beta", constraint)
    weights, value, converged = constraint._step(squares, None, unit)
    return _unless_faulty(unit * (weights if wants_weights else value), faults, converged)


@compiled()
def _prox(v: jax.Array, constraint: Constraint, scaling: Any, gamma: Any) -> tuple[Any, Faults]:
    squares, unit, faults = _measure(v, "v", constraint)
    for name, value in (("scaling", scaling), ("gamma", gamma)):
        faults[f"{name} must be finite and not negative."] = not_finite(value) | (value < 0)
    shift = scaling * gamma / unit
    weights, _, converged = constraint._step(squares, shift, unit)
    weights = constraint._spread(weights, len(v)).reshape(-1, *[1] * (v.ndim - 1))
    kept = jnp.where(weights + shift == 0, 1, divide(weights, weights + shift))
    return _unless_faulty(jnp.where(kept == 0, 0, v * kept), faults, converged)


@compiled()
def _dual_norm(u: jax.Array, constraint: Constraint) -> tuple[Any, Faults]:
    squares, unit, faults = _measure(u, "u", constraint)
    require_cone(constraint, len(u), "dual_norm")
    best, converged = constraint._best_mean(squares)
    return _unless_faulty(unit * root(best), faults, converged)


def omega(beta: Any, constraint: Constraint) -> jax.Array:
    """Omega(beta | Lambda): the least sum_j (beta_j^2 / lambda_j + lambda_j) / 2, with 0/0 = 0.

    Args:
        beta: (d,) or (d, k).
        constraint: The set Lambda.

    Returns:
        One number. It equals the l1 norm when |beta| lies in Lambda, and is larger otherwise
        (under `Groups(norm=2)`, read the groups' norms for |beta|).

    Example:
        >>> from ltk_jax.constraints import Wedge
        >>> print(omega([7.0, -1.0], Wedge()), omega([1.0, -7.0], Wedge()))
        8.0 10.0
    """
    return _deliver(*_omega(*_prepare(beta, "beta", constraint), wants_weights=False))


def optimal_weights(beta: Any, constraint: Constraint) -> jax.Array:
    """The lambda in Lambda that attains `omega(beta, constraint)`: the lambda-step.

    Args:
        beta: (d,) or (d, k).
        constraint: The set Lambda.

    Returns:
        (d,), or one weight for each group under `Groups(norm=2)`. Zeros are exact.

    Example:
        >>> from ltk_jax.constraints import Wedge
        >>> print(optimal_weights([1.0, -7.0, 0.0], Wedge()))
        [5. 5. 0.]
    """
    return _deliver(*_omega(*_prepare(beta, "beta", constraint), wants_weights=True))


def prox(v: Any, constraint: Constraint, scaling: Any = 1.0, *, gamma: Any = 1.0) -> jax.Array:
    """The beta that minimises ||beta - v||^2 / 2 + scaling * gamma * Omega(beta | Lambda).

    The signature is JAXopt's: the set is the hyperparameter, and `scaling` is the step size.

    Args:
        v: (d,) or (d, k).
        constraint: The set Lambda.
        scaling: One number, at least 0.
        gamma: One number, at least 0.

    Returns:
        An array shaped like `v`. Zeros are exact.

    Example:
        >>> from ltk_jax.constraints import Wedge
        >>> print(prox([1.0, -7.0, 2.0], Wedge(), gamma=2.5))
        [ 0.5 -3.5  0. ]
    """
    v, constraint = _prepare(v, "v", constraint)
    scaling, gamma = cast_scalar(scaling, "scaling", v.dtype), cast_scalar(gamma, "gamma", v.dtype)
    return _deliver(*_prox(v, constraint, scaling, gamma))


def dual_norm(u: Any, constraint: Constraint) -> jax.Array:
    """The largest u'beta with Omega(beta | Lambda) <= 1, for a cone Lambda.

    Its square is the largest sum_j lambda_j u_j^2 over Lambda with sum lambda <= 1. It is also
    the smallest gamma at which `prox(u, constraint, gamma=gamma)` is zero.

    Args:
        u: (d,) or (d, k).
        constraint: A cone.

    Example:
        >>> from ltk_jax.constraints import Wedge
        >>> print(dual_norm([1.0, -7.0, 2.0], Wedge()))
        5.0
    """
    return _deliver(*_dual_norm(*_prepare(u, "u", constraint)))
