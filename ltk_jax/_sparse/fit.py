"""`fit_sparse`: its arguments, and its result."""

from typing import Any

import jax
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import cast
from ltk_jax._duality.arguments import stopping_rule
from ltk_jax._duality.result import deliver
from ltk_jax._mkl.problem import Model
from ltk_jax._sparse import methods
from ltk_jax._sparse.interior import Attempt, Task, Warm, with_derivatives
from ltk_jax._sparse.problem import SparseProblem, make_problem
from ltk_jax._sparse.results import SparseResult, report
from ltk_jax.constraints import Constraint, Orthant
from ltk_jax.losses import Loss, Square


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
    stopping = stopping_rule(tol, max_iter, problem.X.dtype)
    task = Task(problem, *stopping, _warm_start(init, problem, outputs))
    best, faults, refusal = methods.solve(task)
    return deliver(_result(task, best, refusal, outputs=outputs), faults)


def _warm_start(init: Any, problem: SparseProblem, outputs: tuple[int, ...]) -> Warm | None:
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


@compiled("outputs")
def _result(
    task: Task, best: Attempt, refusal: jax.Array, outputs: tuple[int, ...]
) -> SparseResult:
    found = with_derivatives(task.problem, best.coef, best.solution)
    gap = jax.lax.stop_gradient(task.problem.gap(best.solution))
    return report(found, gap, best.solution.n_iter, (task.tol, task.max_iter), refusal, outputs)
