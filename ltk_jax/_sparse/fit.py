"""`fit_sparse`: proximal descent where it suits, and else, or after it, the interior point."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._arguments import stopping_faults, stopping_rule
from ltk_jax._core.probe import Solution
from ltk_jax._core.problem import Model
from ltk_jax._inputs import Faults, any_fault, cast, is_traced
from ltk_jax._jax import compiled, select
from ltk_jax._result import deliver
from ltk_jax._sparse import interior, working_sets
from ltk_jax._sparse.problem import SparseProblem, make_problem
from ltk_jax._sparse.result import SparseResult, refusal_of, report
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.losses import Loss, Square

_Warm = tuple[jax.Array, Model]  # an earlier beta, and its weights, c and intercept


class _Methods(enum.Flag):
    DESCENT = enum.auto()
    INTERIOR = enum.auto()


def fit_sparse(
    X: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint = Orthant(),
    *,
    squared: bool = False,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = 200,
    init: SparseResult | None = None,
) -> SparseResult:
    """Minimise sum_i w_i L(y_i, x_i'beta + b) + gamma Omega(beta | Lambda), with exact zeros.

    The default is the Lasso, with scikit-learn's alpha = gamma / (2 m). `Groups(labels)` gives the
    Group Lasso.

    Args:
        X: The features, (m, d). Their dtype is the computation's.
        y: The targets, (m,), or (m, k) for outputs that share the weights.
        gamma: The penalty's strength, positive. See `max_gamma` for its useful range.
        constraint: Lambda, one of `ltk_jax.constraints`, with a coordinate for each column.
        squared: Whether the penalty is gamma Omega^2. That needs a cone, and the weights then sum
            to 1.
        loss: One of `ltk_jax.losses`.
        sample_weight: w, (m,), zero or more. By default all ones.
        fit_intercept: Whether to fit b, which is not penalised.
        tol: The relative gap to reach: by default 1e-6 in float64 and 1e-3 in float32.
        max_iter: The most rounds of descent and Newton steps to take, together.
        init: An earlier result of the same size, to start from.

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give a `status` instead.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> result = ltk.fit_sparse(np.eye(3), [1, -7, 2], 5.0, ltk.constraints.Wedge())
    >>> result.coef.round(4).tolist(), result.weights.round(4).tolist()
    ([0.5, -3.5, 0.0], [2.5, 2.5, 0.0])
    """
    problem, outputs = make_problem(
        X, y, gamma, constraint, squared, loss, sample_weight, fit_intercept
    )
    tol, max_iter = stopping_rule(tol, max_iter, problem.X.dtype)
    arguments = problem, tol, max_iter, _warm_start(init, problem, outputs)
    methods = _Methods.INTERIOR
    if working_sets.suits(problem):
        methods |= _Methods.DESCENT
        if not is_traced(arguments):  # Most fits end here, and never compile the other method.
            result, faults, settled = _fit(*arguments, outputs=outputs, methods=_Methods.DESCENT)
            if not is_traced(settled) and np.asarray(settled):
                return deliver(result, faults)
    return deliver(*_fit(*arguments, outputs=outputs, methods=methods)[:2])


def _warm_start(init: Any, problem: SparseProblem, outputs: tuple[int, ...]) -> _Warm | None:
    if init is None:
        return None
    (m, d), constraint = problem.X.shape, problem.constraint
    constraint._check_size(d)
    shapes = {"coef": (d, *outputs), "weights": (constraint._n_weights(d),), "intercept": outputs}
    if not isinstance(init, SparseResult) or any(
        np.shape(getattr(init, name)) != shape for name, shape in shapes.items()
    ):
        raise ValueError(
            f"init must be the result of a fit_sparse of the same size, with a coef of shape "
            f"{shapes['coef']} and weights of shape {shapes['weights']}. Leave it as None to start "
            "afresh."
        )
    c = init.dual_coef if len(init.dual_coef) == m else np.zeros((m, *outputs))
    coef, weights, c, intercept = (
        cast(part, "init", problem.X.dtype) for part in (init.coef, init.weights, c, init.intercept)
    )
    return coef.reshape(d, -1), Model(weights, c.reshape(m, -1), intercept.reshape(-1))


@compiled("outputs", "methods")
def _fit(
    stated: SparseProblem,
    tol: jax.Array,
    max_iter: jax.Array,
    warm: _Warm | None,
    outputs: tuple[int, ...],
    methods: _Methods,
) -> tuple[SparseResult, Faults, jax.Array]:
    """The result, what is wrong with the input, and whether another method could add nothing."""
    problem, tol, warm = lax.stop_gradient((stated, tol, warm))
    warm = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), warm)
    column_squares = problem.column_squares()
    faults, empty = problem.faults(column_squares)
    faults.update(stopping_faults(tol, max_iter))
    allowed, model = jnp.where(any_fault(faults), 0, max_iter), warm and warm[1]

    if _Methods.DESCENT in methods:
        start = warm and (warm[0], warm[1].intercept)
        found, settled, rounds = working_sets.solve(problem, column_squares, tol, allowed, start)
        answer, settled = interior.restated(problem, found, rounds), settled | (rounds >= allowed)
        if _Methods.INTERIOR in methods:
            left = jnp.where(settled, 0, allowed - rounds)  # Under vmap, both branches run.
            answer = lax.cond(
                settled, lambda: answer, lambda: _go_on(problem, answer, tol, left, model)
            )
    else:
        answer, settled = interior.solve(problem, tol, allowed, model), jnp.asarray(True)

    found, solution = interior.with_derivatives(stated, *answer), answer[1]
    refusal = refusal_of(faults, empty)
    result = report(
        found, problem.gap(solution), solution.n_iter, (tol, max_iter), refusal, outputs
    )
    return result, faults, settled


def _go_on(
    problem: SparseProblem,
    earlier: tuple[jax.Array, Solution],
    tol: jax.Array,
    max_iter: jax.Array,
    warm: Model | None,
) -> tuple[jax.Array, Solution]:
    """The interior point's answer, unless it fails and the descent's had the smaller gap."""
    later = interior.solve(problem, tol, max_iter, warm)
    better = problem.gap(later[1]) <= jnp.maximum(tol, problem.gap(earlier[1]))
    coef, solution = select(better, later, earlier)
    return coef, dataclasses.replace(solution, n_iter=earlier[1].n_iter + later[1].n_iter)
