"""From a `Constraint` to an `MKLProblem`. These functions are for use inside `jit`."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide
from ltk_jax._base.frozen import Frozen
from ltk_jax._base.inputs import Faults
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.problem import MKLProblem
from ltk_jax._mkl.solve import solve
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax._mkl.working_set import starting_weights
from ltk_jax._numerics.inequalities import Inequalities
from ltk_jax.constraints import Constraint
from ltk_jax.constraints._base import EMPTY
from ltk_jax.losses import Square
from ltk_jax.operators._pooled import PooledKernels
from ltk_jax.operators._stored import StoredKernels

P = TypeVar("P", bound=MKLProblem)

MISSES_BALL = (
    "The set is empty within the ball: no lambda in it has ||lambda||_p <= 1. Relax the set, "
    "raise p, or drop the ball with p=None."
)
UNBOUNDED = (
    "p=None drops the ball, so it needs a bounded constraint, such as a Box with finite upper "
    "bounds. Otherwise give p >= 1, or use fit_structured_mkl."
)


def constrained(problem: P, constraint: Constraint, is_priced: bool, unit: jax.Array) -> P:
    """A problem whose set has only a ball, with the weights in `constraint` too.

    If `is_priced`, the penalty is gamma Omega: that is E at gamma / 2, with each `unit` of weight
    costing gamma / 2. Kernels that share a weight are pooled.
    """
    if is_priced:
        half = problem.gamma / 2
        priced = dataclasses.replace(problem.weight_set, price=half, ball=Ball.NONE)
        problem = dataclasses.replace(problem, gamma=half, weight_set=priced)
    kernels, weight_set = problem.kernels, problem.weight_set
    n, ball = kernels.shape[0], weight_set.ball
    if (index := constraint._weight_index(n)) is not None:
        kernels = PooledKernels(kernels, Frozen(index))
    n_weights, is_cone = kernels.shape[0], constraint._is_cone(n)
    region = constraint._inequalities(n, kernels.dtype).equilibrated()[0]
    region = region.in_units_of(unit) if is_priced else region
    if ball is Ball.MAX and region.n_rows:
        region, ball, is_cone = _capped(region), Ball.NONE, False
    elif ball is Ball.NONE and not is_priced:
        mass = constraint._support(jnp.ones(n_weights, kernels.dtype), normalised=False)
        region = dataclasses.replace(region, upper=region.upper.at[:n_weights].min(mass))
    # Bounds that the rows imply only serve the certificate.
    region = dataclasses.replace(region, upper=lax.stop_gradient(region.upper))
    weight_set = WeightSet(
        weight_set.p, weight_set.price, n_weights, ball, region if region.n_rows else None, is_cone
    )
    return dataclasses.replace(problem, kernels=kernels, weight_set=weight_set)


def _capped(region: Inequalities) -> Inequalities:
    """With no weight above 1."""
    each = np.arange(region.n_weights)
    ones = jnp.ones(len(each), region.rhs.dtype)
    return Inequalities.from_entries(
        jnp.append(region.values, -ones),
        np.append(region.rows, region.n_rows + each),
        np.append(region.columns, each),
        jnp.append(region.rhs, -ones),
        region.upper.at[each].min(1),
        region.n_auxiliary,
    )


def set_faults(problem: MKLProblem, constraint: Constraint, n: int) -> tuple[Faults, Faults]:
    """For a `constrained` problem on n kernels: its bad values, and whether its set is empty.

    That a set misses a ball of p > 1 shows only in the solve, as the status INFEASIBLE.
    """
    weight_set, constraint = lax.stop_gradient((problem.weight_set, constraint))
    dtype = problem.kernels.dtype
    bad, empty = constraint._faults(n, dtype), Faults({EMPTY: constraint._is_empty(n, dtype)})
    if weight_set.ball is Ball.NONE and weight_set.region is not None:
        unlimited = jnp.any(weight_set.region.upper[: weight_set.n] == jnp.inf)
        bad[UNBOUNDED] = unlimited & (weight_set.price == 0) & ~empty[EMPTY]
    return bad, empty


def best_multipliers(weight_set: WeightSet, scores: jax.Array) -> jax.Array:
    """The multipliers of the region's rows that make `support` tight, for weights of no price.

    On one row, with the scores as its kernels, E falls as scores'lambda grows. So the best weights
    are the same, and the multipliers differ by a known factor.
    """
    if weight_set.region is None:
        return scores[:0]
    scores, one = jnp.maximum(lax.stop_gradient(scores), 0), jnp.ones((1, 1), scores.dtype)
    kernels, risk = StoredKernels(scores[:, None, None]), Risk(Square(), one, one, False)
    problem = MKLProblem(kernels, risk, one[0, 0], lax.stop_gradient(weight_set))
    typical = starting_weights(problem, None)[: weight_set.n] @ scores
    problem = dataclasses.replace(problem, gamma=jnp.where(typical > 0, typical, 1))
    tol = jnp.finfo(scores.dtype).eps ** 0.75 * one[0, 0]
    bound = solve(problem, tol, jnp.int32(100))[0].bound
    return divide(bound.multipliers, problem.gamma * bound.coef[0, 0] ** 2)
