"""The method for the square loss: every set, any gamma, and cheap steps."""

import dataclasses

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import divide, finite, root
from ltk_jax._base.frozen import Frozen
from ltk_jax._mkl.problem import ActiveSet, Model, Solution
from ltk_jax._numerics import linalg, weighted_ridge
from ltk_jax._numerics.weighted_ridge import Iterate, WeightedRidge
from ltk_jax._sparse import positive
from ltk_jax._sparse.arguments import SparseArguments
from ltk_jax._sparse.problem import Attempt, SparseProblem, Warm


def suits(given: SparseArguments) -> bool:
    """Whether the method applies: it needs the square loss, one output and the plain penalty."""
    risk, is_plain = given.standard.risk, given.standard.units.priced and given.ridge is None
    return risk.is_square and risk.y.shape[1] == 1 and is_plain and given.is_one_block


def _principal_axes(X: jax.Array) -> jax.Array:
    """An orthonormal basis in which X's rows are orthogonal, which hides X's conditioning."""
    X = finite(X)  # LAPACK may not return on infinity.
    if len(X) > X.shape[1]:
        return linalg.svd(X, full_matrices=False)[0]
    X = divide(X, jnp.max(jnp.abs(X)))
    return linalg.eigh(X @ X.T)[1]


class _Orthogonalised:
    """The problem with its sample weights, intercept and units taken out, on orthogonal rows."""

    def __init__(self, problem: SparseProblem) -> None:
        self.problem, self.kernels = problem, problem.over_kernels()
        constraint, d, n = problem.constraint, problem.n_columns, self.kernels.weight_set.n
        self.row_scale = root(problem.risk.weight)
        X, y = (
            self.row_scale * (rows - self.absorbed(rows))
            for rows in (problem.columns.dense(), problem.risk.y)
        )
        length = root(jnp.sum(X**2) / n)  # Of all columns: a mask may leave only rounding.
        if problem.columns.mask is not None:
            X *= problem.columns.mask.T
        self.basis = _principal_axes(X)
        self.leftover = y if len(X) > d else 0 * y
        for _ in range(2):  # c magnifies this part by 1 / gamma, and its rounding too.
            self.leftover -= self.basis @ (self.basis.T @ self.leftover)
        X, y = self.basis.T @ X, self.basis.T @ y
        region = constraint._inequalities(d, X.dtype).equilibrated()[0].in_units_of(problem.unit)
        self.length = jnp.where(length > 0, length, 1)
        unit = jnp.maximum(root(jnp.sum(y**2) / n) / self.length, jnp.max(region.rhs, initial=0))
        self.unit = jnp.where(unit > 0, unit, 1)
        y_unit, owners = self.unit * self.length, Frozen(constraint._weight_index(d))
        rho, region = self.kernels.gamma / self.length / y_unit, region.in_units_of(self.unit)
        self.ridge = WeightedRidge(X.T / self.length, y[:, 0] / y_unit, rho, region, owners)

    def absorbed(self, rows: jax.Array) -> jax.Array:
        """What the intercept and any covariates absorb."""
        return self.problem.risk.unpenalised(self.problem.risk.regressed(rows))

    def gap(self, point: Iterate) -> jax.Array:
        """The relative gap, less carefully than `solution` finds it."""
        ridge, weight_set = self.ridge, self.kernels.weight_set
        (y, rho), size, n = (ridge.y, ridge.rho), ridge.region.size, weight_set.n
        x, w, scores = point.primal[:size], point.dual[size:], ridge.pool(point.u**2)[:n]
        weight_set = dataclasses.replace(weight_set, price=jnp.ones_like(rho), region=ridge.region)
        residual = y - (ridge.spread(x) * point.u) @ ridge.columns
        objective = residual @ residual / rho + x[:n] @ (1 + scores)
        worst, share = weight_set.support(scores, w, y @ y / rho)
        assert share is not None
        bound = 2 * root(share) * point.c @ y - share * rho * point.c @ point.c - worst
        outside, gain = weight_set.violation(x, w, 0 * rho)
        return jnp.where(outside, jnp.inf, divide(jnp.abs(objective - bound) + gain, objective))

    def start(self, warm: Model) -> tuple[jax.Array, jax.Array]:
        c = divide(self.length * warm.coef, self.row_scale)[:, 0] @ self.basis
        return jnp.maximum(warm.weights, 0) / self.unit, c

    def solution(self, end: Iterate, tol: jax.Array) -> tuple[jax.Array, Solution]:
        """beta, and the solution that it belongs to."""
        problem, ridge, risk = self.problem, self.ridge, self.problem.risk
        kernels = self.kernels
        weight_set, size = kernels.weight_set, ridge.region.size
        x, multipliers = self.unit * end.primal[:size], kernels.gamma * end.dual[size:]
        weights, per_column = x[: weight_set.n], ridge.spread(x)
        coef = jnp.where(per_column == 0, 0, per_column * end.u)[:, None]
        dual = problem.gamma * end.c[:, None] / self.length
        dual = self.basis @ dual + 2 * self.leftover
        # Centred columns cannot see a constant in c, so rounding may have left one there.
        dual *= self.row_scale
        dual = risk.feasible(dual - risk.weight * self.absorbed(divide(dual, risk.weight)))
        c, fitted = dual / problem.gamma, problem.columns.apply(coef)
        intercept = risk.regressed(risk.y - fitted)
        scores = kernels.gamma * problem.squares(problem.columns.correlate(c))
        penalty = kernels.gamma * weights @ (1 + ridge.pool(end.u**2)[: weight_set.n])
        outside, gain = weight_set.violation(x, multipliers, 0 * penalty)
        # A far-off upper bound would magnify the scores' rounding, so c stops a little short.
        kept = 1 if weight_set.is_cone else 1 - jnp.minimum(tol, 1) / 20
        diagonals = kernels.kernels.diagonals()
        return coef, Solution(
            model=Model(weights, c, intercept),
            active=ActiveSet.of_smooth_loss(risk, x, end.primal[size:] == 0, multipliers),
            fitted=fitted,
            scores=scores,
            objective=risk.value(fitted + risk.unpenalised(intercept)) + penalty,
            rounding=jnp.where(outside, jnp.inf, gain),
            on_boundary=jnp.asarray(True),
            bound=kernels.bound(kept * c, kept**2 * scores, diagonals, kept**2 * multipliers),
        )


def attempt(
    problem: SparseProblem, tol: jax.Array, max_iter: jax.Array, warm: Warm | None
) -> Attempt:
    """Solve by the interior-point method of `weighted_ridge`."""
    if problem.positive:
        return positive.attempt(attempt, problem, tol, max_iter, warm)
    rotated = _Orthogonalised(problem)
    start = warm and rotated.start(warm[1])
    end, n_iter = weighted_ridge.solve(rotated.ridge, rotated.gap, tol / 2, max_iter, start)
    coef, solution = rotated.solution(end, tol)
    return Attempt(coef, solution, n_iter, problem.gap(solution) <= tol)
