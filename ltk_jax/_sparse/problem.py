"""The problem in terms of beta, and the same problem as kernel learning.

A kernel x_j x_j' for each column gives it the interior-point method, which takes every set and
loss at any gamma, and the rule for derivatives, which serves the answers of every method.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.bound import lower_bound, relative_gap
from ltk_jax._duality.risk import Risk
from ltk_jax._mkl.constrained import constrained
from ltk_jax._mkl.problem import ActiveSet, Bound, MKLProblem, Model, Solution
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax._sparse.columns import Columns
from ltk_jax.constraints import Constraint
from ltk_jax.operators._columns import ColumnKernels

Warm = tuple[jax.Array, Model]  # an earlier beta, and its weights, c and intercept


class Attempt(NamedTuple):
    """What every method returns: beta, its solution, and whether it needs no further work."""

    coef: jax.Array
    solution: Solution
    n_iter: jax.Array
    settled: jax.Array


class ColumnBound(NamedTuple):
    """A bound and the c that proves it; its c'K_j c before it was shrunk, and by what factor."""

    value: jax.Array
    dual_coef: jax.Array
    forms: jax.Array
    kept: jax.Array


@pytree
class _ColumnProblem(MKLProblem):
    """A score is a sum of squares here, so it rounds far less than a stored kernel's would.

    That matters where gamma is tiny and the rows cannot be interpolated, for c is then huge.
    """

    def rounded_up(self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array) -> jax.Array:
        squares = jnp.sum(diagonals, axis=1, where=self.risk.weight[:, 0] > 0)
        return self.gamma * _rounded_up(jnp.abs(scores) / self.gamma, squares, coef)


def _rounded_up(forms: jax.Array, column_squares: jax.Array, c: jax.Array) -> jax.Array:
    """The squared norms of X'c, with an allowance for the rounding in that product."""
    rounding = 2 * jnp.finfo(c.dtype).eps * root(column_squares * jnp.sum(c**2))
    return (root(forms) + rounding) ** 2


@pytree
class SparseProblem:
    """Minimise Q(X beta + b) + gamma Omega(beta | Lambda / unit), or gamma Omega^2 if `squared`.

    At the optimum beta_j = lambda_j x_j'c, and Q's slope is -`dual_scale` c.
    """

    columns: Columns
    column_squares: jax.Array
    risk: Risk
    gamma: jax.Array
    constraint: Constraint
    unit: jax.Array
    squared: bool = static()

    @property
    def n_columns(self) -> int:
        return len(self.column_squares)

    @property
    def dual_scale(self) -> jax.Array:
        return self.gamma * (1 + self.squared)

    def squares(self, rows: jax.Array) -> jax.Array:
        """From an array shaped like beta to its squared norm under each weight."""
        return self.constraint._pool(jnp.sum(rows**2, axis=1))

    def gap(self, solution: Solution) -> jax.Array:
        return relative_gap(solution.objective, solution.lower_bound, self.risk.null_value())

    def over_kernels(self) -> MKLProblem:
        zero, kernels = jnp.zeros_like(self.gamma), ColumnKernels(self.columns.dense())
        simplex = WeightSet(zero + 1, zero, self.n_columns, Ball.SUM)
        stated = _ColumnProblem(kernels, self.risk, self.gamma, simplex)
        return constrained(stated, self.constraint, not self.squared, self.unit)

    def coefficients(self, model: Model) -> jax.Array:
        """beta, from a model of the kernels."""
        weights = self.constraint._spread(model.weights, self.n_columns)[:, None]
        return jnp.where(weights == 0, 0, weights * self.columns.correlate(model.coef))

    def bound(self, dual: jax.Array) -> ColumnBound:
        """What any estimate of minus Q's slope proves, less an allowance for rounding."""
        constraint, c = self.constraint, self.risk.feasible(dual) / self.dual_scale
        forms = self.squares(self.columns.correlate(c))
        highest = _rounded_up(forms, constraint._pool(self.column_squares), c)
        if self.squared:
            kept, support = jnp.ones_like(self.gamma), constraint._support(highest, True)
        else:
            share, surplus = constraint._surplus(highest, self.n_columns)
            kept, support = root(share), surplus / (2 * self.unit)
        value = lower_bound(self.risk, self.dual_scale * kept * c, self.gamma * support)
        return ColumnBound(value, kept * c, forms, kept)

    def objective(self, coef: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The objective of beta, whose predictions are z, and its best weights."""
        weights, omega, solved = self.constraint._step(self.squares(coef), None, self.unit)
        penalty = self.gamma * jnp.where(solved, omega, jnp.nan) ** (1 + self.squared)
        if self.squared:  # Only order cones come this way, and they all hold the constants.
            weights = jnp.where(omega > 0, divide(weights, omega), 1 / len(weights))
        return self.risk.value(z) + penalty, weights

    def solution(
        self, model: Model, z: jax.Array, objective: jax.Array, bound: ColumnBound
    ) -> Solution:
        """For a smooth loss and a set with a prox, where a row of the set binds if it is tight.

        The multipliers are those of a box. An order's rows hold no parameter, so no derivative
        depends on theirs.
        """
        kernels, x = self.over_kernels(), model.weights
        weight_set, scores = kernels.weight_set, kernels.gamma * bound.kept**2 * bound.forms
        x = weight_set.padded(x)
        slacks = multipliers = weight_set.slacks(x)
        if weight_set.region is not None:
            gains = weight_set.padded(weight_set.price - scores)
            multipliers = jnp.maximum(weight_set.region.apply(gains), 0)
        active = ActiveSet.of_smooth_loss(
            self.risk, x, slacks <= 0, multipliers, model.weights @ scores
        )
        proof, zero = Bound(bound.value, bound.dual_coef, multipliers), jnp.zeros_like(objective)
        fitted, yes = z - model.intercept, jnp.asarray(True)
        return Solution(model, active, fitted, scores, objective, zero, yes, proof)


def best_constant(risk: Risk) -> jax.Array:
    """The intercept of the model with no columns, (k,), by bisection on the loss's slope."""
    if not risk.fit_intercept:
        return jnp.zeros_like(risk.y[0])
    if risk.is_square:
        return divide(jnp.sum(risk.weight * risk.y, axis=0), jnp.sum(risk.weight))
    precision = jnp.finfo(risk.y.dtype)
    low = jnp.min(risk.y, axis=0, where=risk.weight > 0, initial=jnp.max(risk.y))
    high = jnp.max(risk.y, axis=0, where=risk.weight > 0, initial=jnp.min(risk.y))
    if not risk.loss.of_residual:  # With one class, the logistic loss is below rounding out here.
        far = -2 * jnp.log(precision.eps)
        low, high = jnp.minimum(low, -far), jnp.maximum(high, far)

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        slope = jnp.sum(jax.grad(risk.value)(jnp.broadcast_to(middle, risk.y.shape)), axis=0)
        return jnp.where(slope > 0, ends[0], middle), jnp.where(slope < 0, ends[1], middle)

    return lax.fori_loop(0, 2 * precision.nmant, halve, (low, high))[0]
