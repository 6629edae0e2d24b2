"""The sparse problem as kernel learning, with the kernel x_j x_j' for each column.

That gives it the interior-point method, which takes every set and loss at any gamma, and the rule
for derivatives, which serves the answers of every method.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.pytrees import pytree, select
from ltk_jax._mkl.constrained import constrained, priced
from ltk_jax._mkl.derivatives import differentiable
from ltk_jax._mkl.pairs import Pairs, Point
from ltk_jax._mkl.probe import Probe, Solution
from ltk_jax._mkl.problem import Bound, Model, Problem
from ltk_jax._mkl.solve import solve
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax._numerics.implicit import known_value
from ltk_jax._sparse.problem import Certified, SparseProblem, best_constant, correlate, rounded_up
from ltk_jax.operators._columns import ColumnKernels

Warm = tuple[jax.Array, Model]  # an earlier beta, and its weights, c and intercept


class Task(NamedTuple):
    """What every method is given."""

    problem: SparseProblem
    tol: jax.Array
    max_iter: jax.Array
    warm: Warm | None = None


class Attempt(NamedTuple):
    """What every method returns: beta, its solution, and whether it needs no further work."""

    coef: jax.Array
    solution: Solution
    settled: jax.Array


@pytree
class _ColumnProblem(Problem):
    """A score is a sum of squares here, so it rounds far less than a stored kernel's would.

    That matters where gamma is tiny and the rows cannot be interpolated, for c is then huge.
    """

    def bound(
        self, coef: jax.Array, scores: jax.Array, diagonals: jax.Array, multipliers: jax.Array
    ) -> Bound:
        highest = rounded_up(jnp.abs(scores) / self.gamma, jnp.sum(diagonals, axis=1), coef)
        return Problem.bound(self, coef, self.gamma * highest, 0 * diagonals, multipliers)


def over_kernels(problem: SparseProblem) -> Problem:
    zero = jnp.zeros_like(problem.gamma)
    simplex = WeightSet(zero + 1, zero, problem.n_columns, Ball.SUM)
    stated = _ColumnProblem(ColumnKernels(problem.X), problem.risk, problem.gamma, simplex)
    is_priced = not problem.squared
    return constrained(priced(stated) if is_priced else stated, problem.constraint, is_priced)


def _coefficients(parts: tuple[SparseProblem, Model]) -> jax.Array:
    problem, model = parts
    weights = problem.constraint._spread(model.weights, problem.n_columns)[:, None]
    return jnp.where(weights == 0, 0, weights * correlate(problem.X, model.coef))


def attempt(task: Task) -> Attempt:
    """Solve by the interior-point method of the kernel fits."""
    problem, tol, max_iter, warm = task
    solution = solve(over_kernels(problem), tol, max_iter, warm and warm[1])[0]
    if not problem.squared and problem.constraint._is_cone(problem.n_columns):
        zero = _without_columns(problem, solution)
        solution = select(zero.objective <= solution.objective, zero, solution)
    coef = _coefficients((problem, solution.model))
    return Attempt(coef, solution, problem.gap(solution) <= tol)


def _without_columns(problem: SparseProblem, solution: Solution) -> Solution:
    """beta = 0, which an interior point can narrowly miss just above `max_gamma`."""
    constant, model, probe = best_constant(problem.risk), solution.model, solution.probe
    pairs = Pairs(over_kernels(problem))
    return dataclasses.replace(
        solution,
        model=Model(jnp.zeros_like(model.weights), model.coef, constant),
        probe=Probe(pairs.with_x(probe.point, 0 * probe.point.slack[pairs.x]), probe.vanishes),
        fitted=jnp.zeros_like(solution.fitted),
        objective=problem.risk.value(constant),
        doubt=jnp.zeros_like(solution.doubt),
    )


def restated(
    problem: SparseProblem, found: Certified, n_iter: jax.Array
) -> tuple[jax.Array, Solution]:
    """beta and its solution, for an answer of the descent. A row of the set binds if it is tight.

    The multipliers are those of a box. An order's rows hold no parameter, so no derivative
    depends on theirs.
    """
    kernels = over_kernels(problem)
    weight_set, pairs, x = kernels.weight_set, Pairs(kernels), found.weights
    scores = kernels.gamma * problem.squares(correlate(problem.X, found.dual_coef))
    slacks = multipliers = weight_set.slacks(x)
    if weight_set.region is not None:
        multipliers = jnp.maximum(weight_set.region.apply(weight_set.price - scores), 0)
    point = Point(
        problem.risk.split(problem.dual_scale * found.dual_coef),
        found.intercept,
        pairs.join(1, x, slacks, 0),
        pairs.join(0, 0, multipliers, x @ scores),
    )
    return found.coef, Solution(
        model=Model(x, found.dual_coef, found.intercept),
        probe=Probe(point, point.slack <= 0),
        fitted=problem.X @ found.coef,
        scores=scores,
        objective=found.objective,
        doubt=jnp.zeros_like(found.objective),
        bound=Bound(found.lower_bound, found.dual_coef, multipliers),
        shortfall=jnp.zeros_like(n_iter),
        n_iter=n_iter,
    )


def with_derivatives(problem: SparseProblem, coef: jax.Array, solution: Solution) -> Certified:
    """The answer as a function of the problem. The bound moves with the objective."""
    coef, solution = lax.stop_gradient((coef, solution))
    model, objective, _ = differentiable(over_kernels(problem), solution)
    return Certified(
        known_value(_coefficients, coef, (problem, model)),
        model.intercept,
        model.weights,
        solution.bound.coef + (model.coef - solution.model.coef),
        objective,
        solution.lower_bound + (objective - solution.objective),
    )
