"""The lower bounds of the fits on Gram matrices, which `ltk_jax.dual` exports."""

from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import nan_if
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, not_finite, raise_first
from ltk_jax._duality import bound
from ltk_jax._duality.arguments import as_dual_coef
from ltk_jax._mkl.arguments import KernelArguments, as_kernels, kernel_arguments
from ltk_jax._mkl.constrained import best_multipliers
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
    covariates: Any = None,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_mkl` with the same arguments.

    Args:
        grams: Positive semidefinite kernels, (n, m, m). For `fit_kernel`, pass `gram[None]`.
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        y, gamma, p, constraint, loss, sample_weight, fit_intercept, covariates: As in `fit_mkl`.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> grams, y = [[[1, 0], [0, 3]]], [2, 4]
    >>> [round(float(ltk.dual.lower_bound(grams, y, 1.0, c)), 6) for c in ([1, 0], [1, 1])]
    [2.0, 6.0]
    """
    given = kernel_arguments(
        as_kernels(grams), y, gamma, p, constraint, loss, sample_weight, fit_intercept, covariates
    )
    return _bound(given, c)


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
    covariates: Any = None,
) -> jax.Array:
    """The bound that c proves on the optimum of `fit_structured_mkl` with the same arguments.

    It is -Q*(-gamma c) - (gamma / 2) sup over Lambda of sum_j lambda_j (c'K_j c - 1), after c has
    been shrunk until that is finite.

    Args:
        c: Any coefficients, shaped like y. The bound is tight at the optimal ones.
        grams, y, gamma, constraint, loss, sample_weight, fit_intercept, covariates: As in the fit.

    Returns:
        A scalar. Under a trace, bad values give NaN.

    >>> import ltk_jax as ltk
    >>> grams, wedge = [[[1, 0], [0, 0]], [[0, 0], [0, 1]]], ltk.constraints.Wedge()
    >>> round(float(ltk.dual.structured_lower_bound(grams, [1, 7], 5.0, wedge, [1, 7])), 6)
    37.5
    """
    given = kernel_arguments(
        as_kernels(grams),
        y,
        gamma,
        1,
        constraint,
        loss,
        sample_weight,
        fit_intercept,
        covariates,
        priced=True,
    )
    return _bound(given, c)


def _bound(given: KernelArguments, c: Any) -> jax.Array:
    c = as_dual_coef(c, given.kernels.shape[1], given.outputs, given.kernels.dtype)
    value, faults = _checked_bound(given, c)
    raise_first(faults)
    return value


@compiled()
def _checked_bound(given: KernelArguments, c: jax.Array) -> tuple[jax.Array, Faults]:
    problem, units, faults, empty = given.problem()
    risk, gamma, diagonals = problem.risk, problem.gamma, problem.kernels.diagonals()
    coef = risk.feasible(2 * gamma * c / units.coef) / (2 * gamma)
    scores = problem.scores_at(coef)
    faults |= empty
    faults["c contains NaN or infinity. Any finite c gives a bound."] = not_finite(c)
    faults["The kernels contain NaN or infinity. Look for missing values."] = not_finite(scores)
    faults["A kernel is not positive semidefinite. Find it with ltk_jax.is_psd."] = (
        problem.reveals_indefinite(coef, scores)
    )
    if given.constraint is not None and units.priced:
        forms = problem.rounded_up(coef, scores, diagonals) / gamma
        share, surplus = given.constraint._surplus(forms, given.weight_set.n)
        dual = 2 * gamma * jnp.sqrt(share) * coef
        value = bound.lower_bound(risk, dual, gamma * surplus / units.weights)
    else:
        multipliers = best_multipliers(problem.weight_set, scores)
        value = problem.bound(coef, scores, diagonals, multipliers).value
    return nan_if(any_fault(faults), units.objective(value), (given, c)), faults
