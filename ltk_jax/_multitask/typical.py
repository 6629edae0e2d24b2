"""The typical task of a fit with intercepts, and how far its tasks stray from it.

Intercepts absorb whatever is constant within a task, so the mean of the tasks' coefficients misses
such columns, and it is shrunk besides. The typical task is therefore a pooled ridge regression.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.arrays import constant, divide, root
from ltk_jax._duality.units import Units
from ltk_jax._multitask.derivatives import TaskSolution
from ltk_jax._multitask.problem import TaskProblem
from ltk_jax._multitask.results import TypicalTask
from ltk_jax._numerics import linalg
from ltk_jax.losses import Square

# A classifier's scores count up to this size. Beyond it they are sure, and may have any size.
_SURE = 4.0
_N_RIDGES = 40  # that are tried, evenly in logarithm from rounding to far above every eigenvalue


def pooled_ridge(X: jax.Array, y: jax.Array, n_rows: jax.Array) -> jax.Array:
    """Ridge regression at the strength with the best marginal likelihood, by the smaller side."""
    wide, size, eps = len(X) < X.shape[1], jnp.sum(X**2), float(jnp.finfo(X.dtype).eps)
    gram, rhs = (X @ X.T, y) if wide else (X.T @ X, y @ X)
    gram, ridges = divide(gram, size), jnp.asarray(np.geomspace(30 * eps, 100, _N_RIDGES), X.dtype)
    values, vectors = linalg.eigh(constant(gram))
    values = jnp.maximum(values, 0)
    explained = (rhs @ vectors) ** 2 * (values if wide else divide(1, size))
    left = jnp.maximum(y @ y - jnp.sum(explained / (values + ridges[:, None]), 1), eps * y @ y)
    cost = n_rows * jnp.log(left) + jnp.sum(jnp.log1p(values / ridges[:, None]), axis=1)
    shifted = gram + ridges[jnp.argmin(cost)] * jnp.eye(len(gram), dtype=X.dtype)
    solution = divide(linalg.cho_solve(linalg.cholesky(shifted), rhs), size)
    return solution @ X if wide else solution


def typical_task(
    problem: TaskProblem,
    solution: TaskSolution,
    units: Units,
    centres: jax.Array,
    levels: jax.Array,
) -> TypicalTask:
    """`centres` and `levels` are what was taken from each task's X and y, in the caller's units."""
    rows, risk, layout, W = problem.rows, problem.risk, problem.rows.layout, solution.coef
    mass, n_rows = layout.totals(risk.weight), jnp.sum(risk.weight > 0).astype(W.dtype)
    share, largest = divide(mass, jnp.sum(mass)), jnp.argmax(mass)
    # Differences from one task are exact for a column that is constant, however large.
    centres = jnp.broadcast_to(centres, W.shape)
    # The centres are constants, so it is the rows' own means, of zero, that carry the derivatives.
    drift = rows.centred(risk.weight[: len(rows.X)])[1]
    places = (centres - centres[largest]) / units.features + drift
    mean_place = share @ places
    places -= mean_place

    z = rows.predict(W) + layout.spread(solution.intercept)
    target = jnp.clip(z, -_SURE, _SURE) if risk.loss.classifies else z
    target = jnp.maximum(z, -_SURE) if risk.loss.log_link else target
    target = risk.y if isinstance(risk.loss, Square) else target
    target += layout.spread(levels - levels[largest]) / units.y
    means, coef = risk.means(target), share @ W
    level, deviations = share @ means, W - coef
    if len(rows.X) > 1:  # Tasks with the same rows have no column of their own.
        scale = root(risk.weight)
        X = (scale[..., None] * (rows.X + layout.spread(places - drift))).reshape(scale.size, -1)
        coef = pooled_ridge(X, (scale * (target - level)).ravel(), n_rows)

    loss = jnp.maximum(divide(solution.objective, n_rows), jnp.finfo(W.dtype).eps)
    strays = means - level - jnp.sum(places * (coef + deviations), axis=1)
    # As if one more task had strayed by as much as one row does, so that none is held fast.
    variance = share @ strays**2 + divide(loss * n_rows, jnp.sum(mass) * jnp.sum(mass > 0))
    return TypicalTask(
        mean_row=centres[largest] + mean_place * units.features,
        coef=coef * units.norm,
        level=levels[largest] + level * units.y,
        coef_spread=root(share @ jnp.sum(deviations**2, axis=1)) * units.norm,
        level_spread=root(variance) * units.y,
        unit_spread=root(loss / problem.gamma) * units.norm,
    )
