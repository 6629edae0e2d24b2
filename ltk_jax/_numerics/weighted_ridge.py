"""Minimise y'(X diag(lambda) X' + rho I)^-1 y + sum lambda, over lambda in a polyhedron.

With c the vector that the inverse gives and u = X'c, the optimality conditions are quadratic:

    X (lambda u) + rho c = y        u^2 + z + G'w = 1        G x - s = h        x z = s w = 0

The method is Mehrotra's predictor-corrector on all of these at once. It eliminates the sparse
system in the weights first, so that a step costs one Cholesky factorisation of order m, whatever
rho is. Every step does the same work, so a batch of problems wastes little.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.frozen import Frozen
from ltk_jax._base.pytrees import pytree, select, static
from ltk_jax._numerics import linalg
from ltk_jax._numerics.inequalities import Inequalities

_RETREAT = 0.01  # how far a warm start is taken off the boundary


@pytree
class WeightedRidge:
    """The problem, in units that make lambda and the columns' norms of order 1.

    `columns` is X', (d, m). `owners` holds one array with each column's weight, or None.
    """

    columns: jax.Array
    y: jax.Array
    rho: jax.Array
    region: Inequalities
    owners: Frozen = static()

    def spread(self, x: jax.Array) -> jax.Array:
        """Each column's weight."""
        (index,) = self.owners.values
        return x[: len(self.columns)] if index is None else x[index]

    def pool(self, terms: jax.Array) -> jax.Array:
        """From a term for each column to their sum for each entry of x."""
        (index,), size = self.owners.values, self.region.size
        if index is None:
            return jnp.pad(terms, [(0, size - len(terms))] + [(0, 0)] * (terms.ndim - 1))
        return jax.ops.segment_sum(terms, index, size)


class Iterate(NamedTuple):
    """A point, or a direction."""

    primal: jax.Array  # x, then the rows' slacks s
    dual: jax.Array  # z, then w
    c: jax.Array
    u: jax.Array

    def moved(self, step: "Iterate", length: jax.Array | float) -> "Iterate":
        return jax.tree.map(lambda value, change: value + length * change, self, step)

    def reach(self, step: "Iterate") -> jax.Array:
        """How far along `step` the point stays inside."""
        falls = -jnp.minimum(step.primal / self.primal, step.dual / self.dual)
        return 1 / jnp.max(falls, initial=1e-3)


def _steps(problem: WeightedRidge, point: Iterate) -> tuple[Iterate, Iterate]:
    """The step that aims straight at the boundary, and the one that keeps to the central path."""
    columns, region, size = problem.columns, problem.region, problem.region.size
    primal, dual, c, u = point
    (x, s), (z, w) = (jnp.split(part, [size]) for part in (primal, dual))
    eps, mu, weights = jnp.finfo(c.dtype).eps, jnp.mean(primal * dual), problem.spread(x)
    cost = (jnp.arange(size) < region.n_weights).astype(c.dtype)
    misfit = problem.y - (weights * u) @ columns - problem.rho * c
    surplus = problem.pool(u**2) + z + region.apply_transposed(w) - cost
    excess = region.apply(x) - region.rhs - s
    # Complementarity must not outrun the other equations, or x jams against the boundary.
    floor = jnp.minimum(mu / 2, jnp.max(jnp.abs(surplus) * x) / 10)

    # Three proximal terms, which leave the answer alone. They let redundant rows give way, keep
    # the weights' part of the matrix from drowning the rest, and cover its rounding.
    give = 100 * eps / jnp.max(w, initial=1)
    stiffness, diagonal = w / (s + give * w), z / x + eps**0.4 / (1 + x)
    factor = region.factor(diagonal, stiffness)
    white = factor.whiten(problem.pool(u[:, None] * columns))
    stack = jnp.concatenate([jnp.sqrt(weights / 2)[:, None] * columns, white])
    matrix = 2 * jnp.tensordot(stack, stack, (0, 0))
    matrix += jnp.diag(problem.rho + 4 * eps * jnp.diagonal(matrix))
    lower = linalg.cholesky(matrix.T)

    def direction(corrects: jax.Array, steps: tuple[Iterate, Iterate]) -> tuple[Iterate, Iterate]:
        earlier = steps[1]
        reached = point.moved(earlier, jnp.minimum(1, point.reach(earlier)))
        share = jnp.clip((jnp.mean(reached.primal * reached.dual) / mu) ** 3, 1e-3, 1)
        target = corrects * jnp.maximum(floor, share * mu)
        centring = target - earlier.primal * earlier.dual - primal * dual

        def refine(_: int, step: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            dx, _ds, dw, dc, du = step
            force = 2 * problem.pool(u * du) - diagonal * dx + region.apply_transposed(dw)
            half = factor.whiten(surplus + centring[:size] / x + force)
            left = misfit - (weights * du + problem.spread(dx) * u) @ columns - problem.rho * dc
            more_c = linalg.cho_solve(lower, left - half @ white)
            more_x = factor.unwhiten(half + white @ (2 * more_c))
            more_s = region.apply(more_x)
            more = more_x, more_s, -stiffness * more_s, more_c, columns @ more_c
            return tuple(map(jnp.add, step, more))

        # Rows that add up to an equality leave no interior, so each is loosened in step with mu.
        spare = excess + eps ** (1 / 3) * target
        start = 0 * x, spare, stiffness * (centring[size:] / w - spare), 0 * c, 0 * u
        dx, ds, dw, dc, du = lax.fori_loop(0, 1 + corrects, refine, start)
        dz = (centring[:size] - z * dx) / x
        return earlier, Iterate(jnp.append(dx, ds + give * dw), jnp.append(dz, dw), dc, du)

    nothing = jax.tree.map(jnp.zeros_like, point)
    return lax.fori_loop(0, 2, direction, (nothing, nothing))


def _start(problem: WeightedRidge, warm: tuple[jax.Array, jax.Array] | None) -> Iterate:
    weights, c = warm or (jnp.zeros(0, problem.y.dtype), jnp.zeros_like(problem.y))
    region, level = problem.region, jnp.where(jnp.any(c != 0), _RETREAT, jnp.ones_like(problem.rho))
    x = jnp.pad(weights, (0, region.size - len(weights))) + level
    primal = jnp.append(x, jnp.maximum(0.03 * level, region.apply(x) - region.rhs))
    # Multipliers grow slowly and shrink fast, and high-order differences need large ones.
    return Iterate(primal, 10 * level / primal, c, problem.columns @ c)


def solve(
    problem: WeightedRidge,
    gap_of: Callable[[Iterate], jax.Array],
    tol: jax.Array,
    max_iter: jax.Array,
    warm: tuple[jax.Array, jax.Array] | None,
) -> tuple[Iterate, jax.Array]:
    """A point on the boundary, with exact zeros in `primal`, and the number of steps.

    Each step also lands on the boundary. The method stops when that point's relative `gap_of` is
    within `tol` and its zeros are beyond doubt, or else returns the one with the least gap.
    `warm` is (lambda, c); zeros are a cold start.
    """

    def turn(state: tuple) -> tuple:
        point, best, least, _, count = state
        straight, central = _steps(problem, point)
        falls, end = -straight.primal / point.primal, point.moved(straight, 1.0)
        end = end._replace(primal=jnp.where(falls > 0.5, 0, end.primal), dual=jax.nn.relu(end.dual))
        gap = gap_of(end)
        best, least = select(gap <= jnp.maximum(least, tol), (end, gap), (best, least))

        weights = point.primal[: problem.region.n_weights]
        scale = jnp.sum(weights) + jnp.clip(point.c @ problem.y, 0, 1)
        distance = point.primal @ point.dual / scale
        # The gap is quadratic in the landing's error. The terms that the step ignores are linear.
        ignored = jnp.abs(straight.primal) @ jnp.abs(straight.dual)
        ignored += jnp.abs(problem.spread(straight.primal)) @ jnp.abs(straight.u)
        clear = jnp.all(jnp.abs(falls - 0.5) > 0.25) & (ignored < 4 * tol * scale)
        clear |= distance < 1e-3 * tol
        done = ((gap <= tol) & clear) | ~(distance > 10 * jnp.finfo(tol.dtype).eps)
        length = jnp.minimum(1, 0.99 * point.reach(central))
        return point.moved(central, length), best, least, done, count + 1

    start = _start(problem, warm)
    first = start, start, jnp.full_like(tol, jnp.inf), jnp.asarray(False), jnp.int32(0)
    _, best, *_, count = lax.while_loop(lambda s: ~s[3] & (s[4] < max_iter), turn, first)
    return best, count
