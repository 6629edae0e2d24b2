"""Least squares on a tall X, by way of a problem with as many rows as columns.

With B what is not penalised, the Cholesky factor R of [B X y]' W [B X y] has the same sums of
squares as those columns. Its first rows give the best intercept for any beta, and the others are
the small problem's X and y. Forming the products rounds them, which the bound allows for.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._duality.bound import relative_gap
from ltk_jax._duality.risk import Risk
from ltk_jax._numerics import linalg
from ltk_jax._numerics.momentum import Point
from ltk_jax._sparse.columns import Columns
from ltk_jax._sparse.matrices import DenseMatrix
from ltk_jax._sparse.problem import Answer, SparseProblem, Stretch

_BLOCK = 256  # rows
_ROUNDINGS = 64  # by which a product may err, as a share of its two columns' norms


def _products(problem: SparseProblem) -> jax.Array:
    """[B X y]' W [B X y], a block of rows at a time, so that X is not copied."""
    risk, columns, m = problem.risk, problem.columns, problem.shape[0]
    size, parts = min(_BLOCK, m), (risk.weight, risk.design, columns.X.dense(), risk.y)

    def add(turn: jax.Array, total: jax.Array) -> jax.Array:
        first = jnp.minimum(turn * size, m - size)  # The last block overlaps the one before.
        weight, basis, X, y = (lax.dynamic_slice_in_dim(x, first, size) for x in parts)
        counts = (weight > 0) & (first + jnp.arange(size)[:, None] >= turn * size)
        block = jnp.where(counts, root(weight) * jnp.hstack([basis, X * columns.scale, y]), 0)
        return total + block.T @ block

    width = sum(x.shape[1] for x in parts[1:])
    return lax.fori_loop(0, -(-m // size), add, jnp.zeros((width, width), risk.y.dtype))


class _Compression:
    """A problem, its `small` form, and the way from either to the other."""

    def __init__(self, problem: SparseProblem) -> None:
        risk, products = problem.risk, _products(problem)
        q, k, squares = risk.design.shape[1], risk.y.shape[1], jnp.diagonal(products)
        self.problem, self.rounding = problem, _ROUNDINGS * jnp.finfo(squares.dtype).eps
        # The rise lets collinear columns be factored. A column of zeros stays one.
        rise = jnp.where(squares > 0, self.rounding * squares, 1)
        factor = linalg.cholesky(products + jnp.diag(rise)).T
        self.regressions = linalg.solve_triangular(factor[:q, :q], factor[:q, q:], lower=False)
        X, y = jnp.split((factor * (squares > 0))[q:, q:], [len(squares) - q - k], axis=1)
        self.norms, ones = root(squares[q:]), jnp.ones_like(y[:, :1])
        columns = Columns(DenseMatrix(X), ones[0, 0], ones > 0, problem.columns.parts)
        small: Any = {"columns": columns, "column_squares": columns.squares(ones)}
        self.small = dataclasses.replace(problem, risk=Risk(risk.loss, y, ones, False), **small)

    def small_point(self, point: Point) -> Point:
        small = self.small
        return Point(point.coef, small.risk.zero_intercept(), small.columns.apply(point.coef))

    def _combination(self, coef: jax.Array) -> jax.Array:
        """That of the columns of [X y] which gives the residuals."""
        identity = np.eye(coef.shape[1], dtype=coef.dtype)
        return jnp.vstack([-self.problem.columns.joined(coef), identity])

    def point(self, coef: jax.Array) -> Point:
        risk = self.problem.risk
        intercept = risk.zero_intercept()
        if risk.has_unpenalised:
            intercept = (self.regressions @ self._combination(coef)).reshape(intercept.shape)
        return Point(
            coef, intercept, self.problem.columns.apply(coef) + risk.unpenalised(intercept)
        )

    def answer(self, small: Answer) -> Answer:
        """The quick methods prove their bound by a multiple of the residuals."""
        risk, (coef, intercept, z) = self.problem.risk, self.point(small.coef)
        residuals = self.small.risk.y - self.small.columns.apply(coef)
        multiple = divide(jnp.vdot(small.dual_coef, residuals), jnp.vdot(residuals, residuals))
        # It is owed for the products, and again for the rise.
        allowance = (
            2 * self.rounding * jnp.sum((self.norms @ jnp.abs(self._combination(coef))) ** 2)
        )
        bound = small.lower_bound - allowance
        return small._replace(
            intercept=intercept,
            dual_coef=multiple * risk.weight * (risk.y - z),
            lower_bound=bound,
            gap=relative_gap(small.objective + allowance, bound, risk.null_value()),
        )


def follow(
    method: Callable[..., Stretch],
    problem: SparseProblem,
    stopping: tuple[jax.Array, jax.Array],
    legs: jax.Array,
    wanted: Any,
    ends: tuple[Point, Point],
) -> Stretch:
    """What `method` finds on the small problem, as far as rounding leaves it within `tol`."""
    way = _Compression(problem)
    found = method(way.small, stopping, legs, wanted, tuple(map(way.small_point, ends)))
    answers = jax.vmap(way.answer)(found.answers)
    done = jnp.minimum(found.done, jnp.sum(jnp.cumprod(answers.gap <= stopping[0], dtype="int32")))
    last, start = (way.point(x.coef) for x in found.ends)
    return Stretch(answers, done, (last, start), found.is_full)
