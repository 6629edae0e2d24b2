"""The problem in terms of beta, with its objective and the bound that certifies it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import product
from ltk_jax._base.inputs import Faults, as_float, cast_scalar, not_finite
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.arguments import gamma_faults
from ltk_jax._duality.result import relative_gap
from ltk_jax._duality.risk import Risk, make_risk
from ltk_jax._mkl.probe import Solution
from ltk_jax.constraints import Constraint
from ltk_jax.constraints._base import EMPTY, as_constraint, require_cone
from ltk_jax.losses import Loss

_BANDS = 8


class Certified(NamedTuple):
    """A model and a feasible c, of shapes (d, k), (k,), (n,) and (m, k), with their values."""

    coef: jax.Array
    intercept: jax.Array
    weights: jax.Array
    dual_coef: jax.Array
    objective: jax.Array
    lower_bound: jax.Array


class Bound(NamedTuple):
    """A bound, the c that proves it, its scores c'K_j c, and the factor that c was shrunk by."""

    value: jax.Array
    dual_coef: jax.Array
    scores: jax.Array
    kept: jax.Array


@pytree
class SparseProblem:
    """Minimise Q(X beta + b) + gamma Omega(beta), or gamma Omega^2 if `squared`.

    At the optimum beta_j = lambda_j x_j'c, and Q's slope is -`dual_scale` c.
    """

    X: jax.Array
    risk: Risk
    gamma: jax.Array
    constraint: Constraint
    squared: bool = static()

    @property
    def n_columns(self) -> int:
        return self.X.shape[1]

    @property
    def dual_scale(self) -> jax.Array:
        return self.gamma * (1 + self.squared)

    def squares(self, rows: jax.Array) -> jax.Array:
        """From an array shaped like beta to its squared norm under each weight."""
        return self.constraint._pool(jnp.sum(rows**2, axis=1))

    def column_squares(self) -> jax.Array:
        """Summed over bands of rows first, since XLA would otherwise store all of X^2."""
        padded = jnp.pad(self.X, ((0, -len(self.X) % _BANDS), (0, 0)))
        return jnp.sum(sum(band**2 for band in jnp.split(padded, _BANDS)), axis=0)

    def gap(self, found: Certified | Solution) -> jax.Array:
        return relative_gap(found.objective, found.lower_bound, self.risk.null_value())

    def faults(self, column_squares: jax.Array) -> tuple[Faults, jax.Array]:
        """What is wrong with the values, and whether the set is empty. An unsuitable set raises."""
        constraint, d = self.constraint, self.n_columns
        constraint._check_size(d)
        if self.squared:
            require_cone(constraint, d, "squared=True")
        message = (
            "X contains NaN or infinity, or numbers too large to square. Drop or fill missing "
            "values, and rescale huge columns."
        )
        faults = Faults(
            {
                message: not_finite(column_squares),
                **self.risk.faults(),
                **gamma_faults(self.gamma),
                **constraint._faults(d, self.X.dtype),
            }
        )
        faults[EMPTY] = constraint._is_empty(d, self.X.dtype)
        return faults, faults[EMPTY]

    def bound(self, dual: jax.Array, column_squares: jax.Array) -> Bound:
        """What any estimate of minus Q's slope proves, less an allowance for rounding."""
        risk, constraint = self.risk, self.constraint
        dual = risk.feasible(dual)
        c = dual / self.dual_scale
        scores = self.squares(correlate(self.X, c))
        highest = rounded_up(scores, constraint._pool(column_squares), c)
        if self.squared:
            kept, worst = jnp.ones_like(self.gamma), constraint._support(highest, True)
        else:
            share, surplus = constraint._surplus(highest, self.n_columns)
            kept, worst = root(share), surplus / 2
        value = risk.dual_value(kept * dual) - risk.dual_rounding(dual) - self.gamma * worst
        return Bound(value, kept * c, scores, kept)

    def certify(
        self, coef: jax.Array, intercept: jax.Array, z: jax.Array, bound: Bound
    ) -> Certified:
        """The model with its best weights, given its predictions z."""
        weights, omega, solved = self.constraint._step(self.squares(coef), None)
        penalty = self.gamma * jnp.where(solved, omega, jnp.nan) ** (1 + self.squared)
        if self.squared:  # Only order cones come this way, and they all hold the constants.
            weights = jnp.where(omega > 0, divide(weights, omega), 1 / len(weights))
        objective = self.risk.value(z) + penalty
        return Certified(coef, intercept, weights, bound.dual_coef, objective, bound.value)


def correlate(X: jax.Array, c: jax.Array) -> jax.Array:
    """X'c, in the order that reads X along its rows."""
    return product(c.T, X).T


def rounded_up(scores: jax.Array, column_squares: jax.Array, c: jax.Array) -> jax.Array:
    """The squared norms of X'c, with an allowance for the rounding in that product."""
    rounding = 2 * jnp.finfo(c.dtype).eps * root(column_squares * jnp.sum(c**2))
    return (root(scores) + rounding) ** 2


def best_constant(risk: Risk) -> jax.Array:
    """The intercept of the model with no columns, (k,), by bisection on the loss's slope."""
    if not risk.fit_intercept:
        return jnp.zeros_like(risk.y[0])
    if risk.pieces.lower is None:
        return divide(jnp.sum(risk.weight * risk.y, axis=0), jnp.sum(risk.weight))
    precision = jnp.finfo(risk.y.dtype)
    low = jnp.min(risk.y, axis=0, where=risk.weight > 0, initial=jnp.max(risk.y))
    high = jnp.max(risk.y, axis=0, where=risk.weight > 0, initial=jnp.min(risk.y))
    if risk.loss.classifies:  # With one class, the logistic loss is below rounding out here.
        low, high = (jnp.full_like(low, 2 * side * jnp.log(precision.eps)) for side in (1, -1))

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        slope = jnp.sum(jax.grad(risk.value)(jnp.broadcast_to(middle, risk.y.shape)), axis=0)
        return jnp.where(slope > 0, ends[0], middle), jnp.where(slope < 0, ends[1], middle)

    return lax.fori_loop(0, 2 * precision.nmant, halve, (low, high))[0]


def make_problem(
    X: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint,
    squared: bool,
    loss: Loss,
    sample_weight: Any,
    fit_intercept: bool,
) -> tuple[SparseProblem, tuple[int, ...]]:
    """The problem that a call's arguments describe, and the shape of y's outputs: () or (k,)."""
    X = as_float(X, "X")
    if X.ndim != 2 or X.size == 0:
        raise ValueError(
            f"X must have shape (m, d) and not be empty, but its shape is {X.shape}. For one "
            "column, pass X[:, None]; for a batch, use jax.vmap."
        )
    risk, outputs = make_risk(y, len(X), X.dtype, loss, sample_weight, fit_intercept)
    constraint = as_constraint(constraint, X.dtype)
    gamma = cast_scalar(gamma, "gamma", X.dtype)
    return SparseProblem(X, risk, gamma, constraint, bool(squared)), outputs
