"""The lower bounds of the fits on Gram matrices, which `ltk_jax.dual` exports."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, cast, not_finite, raise_first
from ltk_jax._duality.bound import form_rounding
from ltk_jax._mkl import arguments
from ltk_jax._mkl.constrained import best_multipliers, constrained, priced, set_faults
from ltk_jax._mkl.problem import Problem
from ltk_jax.constraints import Constraint
from ltk_jax.losses import Loss, Square


def lower_bound(
    grams: Any,
    y: Any,
    gamma: Any,
    c: Any,
    *,
    p: Any = 1.0,
    constraint: Constraint | None = None,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_mkl` with the same arguments.

    Args:
        grams: Positive semidefinite kernels, (n, m, m). For `fit_kernel`, pass `gram[None]`.
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        y, gamma, p, constraint, loss, sample_weight, fit_intercept: As in `fit_mkl`.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> grams, y = [[[1, 0], [0, 3]]], [2, 4]
    >>> [round(float(ltk.dual.lower_bound(grams, y, 1.0, c)), 6) for c in ([1, 0], [1, 1])]
    [2.0, 6.0]
    """
    problem, outputs = arguments.make_problem(
        arguments.as_kernels(grams), y, gamma, p, loss, sample_weight, fit_intercept
    )
    return _bound(problem, constraint, outputs, c, is_priced=False)


def structured_lower_bound(
    grams: Any,
    y: Any,
    gamma: Any,
    constraint: Constraint,
    c: Any,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_structured_mkl` with the same arguments.

    It is -Q*(-gamma c) - (gamma / 2) sup over Lambda of sum_j lambda_j (c'K_j c - 1), after c has
    been shrunk until that is finite.

    Args:
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        grams, y, gamma, constraint, loss, sample_weight, fit_intercept: As in the fit.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> grams, wedge = [[[1, 0], [0, 0]], [[0, 0], [0, 1]]], ltk.constraints.Wedge()
    >>> round(float(ltk.dual.structured_lower_bound(grams, [1, 7], 5.0, wedge, [1, 7])), 6)
    37.5
    """
    problem, outputs = arguments.make_problem(
        arguments.as_kernels(grams), y, gamma, 1, loss, sample_weight, fit_intercept
    )
    return _bound(problem, constraint, outputs, c, is_priced=True)


def _bound(
    problem: Problem, constraint: Any, outputs: tuple[int, ...], c: Any, is_priced: bool
) -> jax.Array:
    constraint = arguments.checked_constraint(constraint, problem, is_priced)
    c, shape = cast(c, "c", problem.kernels.dtype), (len(problem.risk.y), *outputs)
    if c.shape != shape:
        raise ValueError(f"c must have the shape of y, {shape}, but has {c.shape}.")
    c = c.reshape(problem.risk.y.shape)
    bound, faults = _checked_bound(problem, constraint, c, is_priced=is_priced)
    raise_first(faults)
    return bound


@compiled("is_priced")
def _checked_bound(
    problem: Problem, constraint: Constraint | None, c: jax.Array, is_priced: bool
) -> tuple[jax.Array, Faults]:
    faults, n = arguments.problem_faults(problem), problem.weight_set.n
    if constraint is not None:
        problem = constrained(priced(problem) if is_priced else problem, constraint, is_priced)
        for more in set_faults(problem, constraint, n):
            faults.update(more)
    risk, gamma = problem.risk, problem.gamma
    coef = risk.feasible(2 * gamma * c) / (2 * gamma)
    scores = problem.scores(coef, problem.kernels.apply(coef))
    diagonals = problem.kernels.diagonals()
    faults["c contains NaN or infinity. Any finite c gives a bound."] = not_finite(c)
    faults["The kernels contain NaN or infinity. Look for missing values."] = not_finite(scores)
    faults["A kernel is not positive semidefinite. Find it with ltk_jax.is_psd."] = (
        problem.reveals_indefinite(coef, scores, diagonals)
    )
    if constraint is not None and is_priced:
        share, surplus = constraint._surplus(scores / gamma + form_rounding(coef, diagonals), n)
        dual = 2 * gamma * jnp.sqrt(share) * coef
        bound = risk.dual_value(dual) - risk.dual_rounding(dual) - gamma * surplus
    else:
        multipliers = best_multipliers(problem.weight_set, scores)
        bound = problem.bound(coef, scores, diagonals, multipliers).value
    return jnp.where(any_fault(faults), jnp.nan, bound), faults
