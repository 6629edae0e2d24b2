"""The problem in terms of beta, or of its parts."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.pytrees import pytree, select, static
from ltk_jax._duality.bound import lower_bound, relative_gap
from ltk_jax._duality.risk import Risk
from ltk_jax._duality.smooth import SmoothRisk
from ltk_jax._mkl.constrained import constrained
from ltk_jax._mkl.problem import ActiveSet, Bound, Model, Solution
from ltk_jax._mkl.weight_set import Ball, WeightSet
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse.columns import Columns
from ltk_jax._sparse.kernels import (
    ColumnProblem,
    CompensatedColumnProblem,
    ElasticNetProblem,
    MaskedColumnKernels,
    rounded_up,
)
from ltk_jax._sparse.matrices import DenseMatrix, Matrix
from ltk_jax._sparse.parts import Parts
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.operators._columns import ColumnKernels

_MOST_DENSE = 2**25  # entries of a sparse X
Warm = tuple[jax.Array, Model]  # an earlier beta, and its weights, c and intercept


class Answer(NamedTuple):
    """What a result reports, in standard units."""

    coef: jax.Array
    intercept: jax.Array
    weights: jax.Array
    dual_coef: jax.Array
    objective: jax.Array
    lower_bound: jax.Array
    gap: jax.Array
    n_iter: jax.Array

    @classmethod
    def blank(cls, problem: "SparseProblem", count: int) -> "Answer":
        """Room for so many."""
        risk, d = problem.risk, problem.n_columns
        n_weights = problem.constraint._n_weights(d)
        model = (d, risk.y.shape[1]), risk.zero_intercept().shape, (n_weights,)
        floats = (jnp.zeros((count, *x), risk.y.dtype) for x in (*model, risk.y.shape, (), (), ()))
        return cls._make([*floats, jnp.zeros(count, "int32")])


class Stretch(NamedTuple):
    """Part of a path. After the `answers` that are `done` comes the best for the next gamma.

    It is asked for by legs, each a gamma and the `reach` that predicts its start. One more leg than
    is wanted gives the next start.

    Attributes:
        ends: The last point that stands, and the next one's start.
        is_full: Whether the method stopped for lack of room.
    """

    answers: Any
    done: jax.Array
    ends: tuple[Point, Point]
    is_full: jax.Array


class Attempt(NamedTuple):
    """A method's beta and its solution, and whether it needs no further work."""

    coef: jax.Array
    solution: Solution
    n_iter: jax.Array
    settled: jax.Array

    def answer(self, gap: jax.Array) -> Answer:
        (weights, _, intercept), found = self.solution.model, self.solution
        values = found.objective, found.lower_bound, lax.stop_gradient(gap)
        return Answer(self.coef, intercept, weights, found.bound.coef, *values, self.n_iter)


class ColumnBound(NamedTuple):
    """A bound and the c that proves it; its c'K_j c before it was shrunk, and by what factor."""

    value: jax.Array
    dual_coef: jax.Array
    forms: jax.Array
    kept: jax.Array


def can_be_dense(X: Matrix, shape: tuple[int, int]) -> bool:
    return isinstance(X, DenseMatrix) or shape[0] * shape[1] <= _MOST_DENSE


def block_size(X: Matrix, shape: tuple[int, int], constraint: Constraint) -> int:
    """How many columns a method holds dense at once. The Lasso uses no more than there are rows."""
    m, d = shape
    if isinstance(X, DenseMatrix) or not isinstance(constraint, Orthant):
        return d
    return min(d, max(256, min(3 * m, _MOST_DENSE // m)))


def require_dense(shape: tuple[int, int], what: str) -> None:
    raise ValueError(
        f"{what} needs the columns dense under this set, and a sparse X of {shape[0]:,} by "
        f"{shape[1]:,} is past the limit of {_MOST_DENSE:,} entries for that. The Lasso has no "
        "such limit. If there is memory for it, pass X.toarray()."
    )


@pytree
class SparseProblem:
    """Minimise Q(X beta + b) + gamma Omega(beta | Lambda / unit), or gamma Omega^2 if `squared`.

    A `ridge` adds that times the squared norm of `columns.joined`(beta).
    If `positive`, beta >= 0. At the optimum Q's slope is -`dual_scale` c.
    """

    columns: Columns
    column_squares: jax.Array
    risk: Risk
    gamma: jax.Array
    ridge: jax.Array | None
    constraint: Constraint
    unit: jax.Array
    squared: bool = static()
    positive: bool = static()
    compensated: bool = static(default=False)

    @property
    def n_columns(self) -> int:
        return len(self.column_squares)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.risk.y), self.n_columns

    @property
    def can_be_dense(self) -> bool:
        return can_be_dense(self.columns.X, self.shape)

    @property
    def block_size(self) -> int:
        return block_size(self.columns.X, self.shape, self.constraint)

    @property
    def parts(self) -> Parts:
        return self.columns.parts or Parts(jnp.ones_like(self.column_squares)[:, None])

    @property
    def dual_scale(self) -> jax.Array:
        return self.gamma * (1 + self.squared)

    def squares(self, rows: jax.Array) -> jax.Array:
        """From an array shaped like beta to its squared norm under each weight."""
        return self.constraint._pool(jnp.sum(rows**2, axis=1))

    def admissible(self, rows: jax.Array) -> jax.Array:
        """The nearest array shaped like beta that has the signs which beta may have."""
        return jnp.maximum(rows, 0) if self.positive else rows

    def masked(self, free: jax.Array) -> "SparseProblem":
        """With the coefficients in `free` of either sign, and the others at zero."""
        columns = dataclasses.replace(self.columns, mask=free)
        return dataclasses.replace(self, columns=columns, positive=False)

    def at(self, gamma: jax.Array) -> "SparseProblem":
        return dataclasses.replace(self, gamma=gamma)

    def start(self, warm: Warm | Point | None) -> Point:
        """An earlier point; or if that has no coefficient, the best constant."""
        risk, constant = self.risk, best_constant(self.risk)
        coef = jnp.zeros((self.n_columns, risk.y.shape[1]), risk.y.dtype)
        cold = Point(coef, constant, jnp.broadcast_to(risk.unpenalised(constant), risk.y.shape))
        if warm is None:
            return cold
        if isinstance(warm, Point):
            return select(jnp.any(warm.coef != 0), warm, cold)
        coef, intercept = self.admissible(warm[0]), warm[1].intercept * risk.has_unpenalised
        return lax.cond(
            jnp.any(coef != 0),
            lambda: Point(coef, intercept, self.columns.apply(coef) + risk.unpenalised(intercept)),
            lambda: cold,
        )

    def about(self, z: jax.Array) -> "SparseProblem":
        """For a bound from the slope near the predictions z."""
        return dataclasses.replace(self, risk=self.risk.about(z))

    def unsolved(self) -> Solution:
        """A start, on which any evaluation improves."""
        kernels, zeros = self.over_kernels(), jnp.zeros_like(self.risk.y)
        x = jnp.zeros(kernels.weight_set.size, zeros.dtype)
        kernels = dataclasses.replace(kernels, risk=self.risk.stand_in)
        return kernels.unsolved(x, zeros, self.risk.zero_intercept())

    def gap(self, solution: Solution) -> jax.Array:
        return relative_gap(solution.objective, solution.lower_bound, self.risk.null_value())

    def over_kernels(self) -> ColumnProblem:
        zero, kernels = jnp.zeros_like(self.gamma), ColumnKernels(self.columns.dense())
        if self.columns.mask is not None:
            kernels = MaskedColumnKernels(kernels.X, self.columns.mask)
        simplex = WeightSet(zero + 1, zero, self.n_columns, Ball.SUM)
        given = kernels, self.risk, self.gamma, simplex, self.constraint
        stated = ColumnProblem(*given)
        if self.compensated:
            ridge = zero if self.ridge is None else self.ridge
            stated = CompensatedColumnProblem(*given, self.parts, ridge)
        elif self.ridge is not None:
            stated = ElasticNetProblem(*given, self.parts, self.ridge)
        return constrained(stated, self.constraint, not self.squared, self.unit)

    def coefficients(self, model: Model) -> jax.Array:
        """beta, from a model of the kernels."""
        weights = (kernels := self.over_kernels()).column_weights(model.weights)
        correlate: Any = self.columns.correlate
        if isinstance(kernels, CompensatedColumnProblem):
            correlate = kernels.loadings
        return jnp.where(weights == 0, 0, weights * correlate(model.coef))

    def ridge_term(self, coef: jax.Array) -> Any:
        return 0 if self.ridge is None else self.ridge * jnp.sum(self.columns.joined(coef) ** 2)

    def bound(self, dual: jax.Array, coef: jax.Array) -> ColumnBound:
        """What any estimate of minus Q's slope proves, less an allowance for rounding.

        A ridge is a square loss on further rows, whose slope any estimate of beta gives.
        """
        constraint, c = self.constraint, self.risk.feasible(dual) / self.dual_scale
        products = self.columns.correlate(c)
        if self.ridge is not None:
            products -= jax.grad(self.ridge_term)(coef) / self.dual_scale
        forms = self.squares(self.admissible(products))
        highest = rounded_up(forms, constraint._pool(self.column_squares), c)
        if self.squared:
            kept, support = jnp.ones_like(self.gamma), constraint._support(highest, True)
        else:
            share, surplus = constraint._surplus(highest, self.n_columns)
            kept, support = root(share), surplus / (2 * self.unit)
        support = self.gamma * support + kept**2 * self.ridge_term(coef)
        value = lower_bound(self.risk, self.dual_scale * kept * c, support)
        return ColumnBound(value, self.risk.or_zero(kept * c, value), forms, kept)

    def objective(self, coef: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The objective of beta, whose predictions are z, and its best weights."""
        weights, omega, solved = self.constraint._step(self.squares(coef), None, self.unit)
        penalty = self.gamma * jnp.where(solved, omega, jnp.nan) ** (1 + self.squared)
        if self.squared:  # Only order cones come this way, and they all hold the constants.
            weights = jnp.where(omega > 0, divide(weights, omega), 1 / len(weights))
        if self.positive:  # A start that was extrapolated may lie outside.
            penalty = jnp.where(jnp.any(coef < 0), jnp.inf, penalty)
        return self.risk.value(z) + penalty + self.ridge_term(coef), weights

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
            self.risk.stand_in, x, slacks <= 0, multipliers, model.weights @ scores
        )
        proof, zero = Bound(bound.value, bound.dual_coef, multipliers), jnp.zeros_like(objective)
        fitted, yes = z - self.risk.unpenalised(model.intercept), jnp.asarray(True)
        return Solution(model, active, fitted, scores, objective, zero, yes, proof)


def best_constant(risk: Risk) -> jax.Array:
    """The intercept of the best constant, by bisection on the loss's slope.

    Least squares on any covariates has been taken from a regression's y already.
    """
    if risk.basis is not None:
        constant = best_constant(dataclasses.replace(risk, basis=None))
        return risk.zero_intercept().at[0].set(constant)
    if isinstance(risk, SmoothRisk):
        return risk.best_constant()
    if risk.is_square or not risk.fit_intercept:
        return risk.regressed(risk.y)
    if risk.loss.log_link:
        return jnp.log(jnp.maximum(risk.regressed(risk.y), jnp.finfo(risk.y.dtype).eps ** 2))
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
