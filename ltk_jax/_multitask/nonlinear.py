"""Shared features in the space of a kernel: the linear fit, on a root of the Gram matrix."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ltk_jax._base.arrays import constant, divide, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_float, not_finite
from ltk_jax._duality.bound import Status
from ltk_jax._duality.risk import make_risk
from ltk_jax._duality.units import without_fill
from ltk_jax._multitask.arguments import TaskArguments
from ltk_jax._multitask.results import KernelTaskFeaturesResult, TaskFeaturesResult, TaskResult
from ltk_jax._multitask.solve import MAX_ITER, solve, warm_fields
from ltk_jax._multitask.structures import SharedFeatures
from ltk_jax._numerics import implicit, linalg
from ltk_jax.losses import Loss, Square
from ltk_jax.tasks._sets import EigenvalueBounds, spectra


def fit_kernel_task_features(
    gram: Any,
    y: Any,
    task: Any,
    gamma: Any,
    n_tasks: int | None = None,
    structure: Any = "full",
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = MAX_ITER,
    init: TaskResult | None = None,
) -> KernelTaskFeaturesResult:
    """`fit_task_features` in the space of a kernel: the tasks share a few nonlinear features.

    Task t's function is f_t = sum_i coef[t, i] K(x_i, .). The penalty is the squared trace norm
    of (f_1, ..., f_T): the squared sum of the roots of the eigenvalues of coef K coef'.
    Time grows as m^3.

    Args:
        gram: K on the rows of all tasks, symmetric and positive semidefinite, (m, m).
        structure: "full", a `Schatten`, or `EigenvalueBounds` with no lower bound.
        y, task, gamma, n_tasks, loss, sample_weight, fit_intercept, tol, max_iter, init: As in
            `fit_task_mixture`.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> x, task = np.linspace(-3, 3, 30)[:, None], np.arange(30) % 3
    >>> gram, y = ltk.kernels.gaussian(x, x, 0.5), (1 + task) * np.sin(x[:, 0])
    >>> fit = ltk.fit_kernel_task_features(gram, y, task, gamma=1e-3)
    >>> peak = ltk.kernels.gaussian([[np.pi / 2]] * 3, x, 0.5)
    >>> fit.predict(peak, [0, 1, 2]).round(1).tolist(), round(float(fit.importances[0]), 1)
    ([1.0, 2.0, 3.0], 1.0)
    """
    data = gram, y, task, gamma, n_tasks
    given, features, inverse = kernel_arguments(data, structure, loss, sample_weight, fit_intercept)
    T, m = given.layout.n_tasks, len(features)
    warm = warm_fields(init, features.dtype, coef=(T, m), intercept=(T,), dual_coef=given.shape)
    if warm is not None:
        warm["coef"] = jnp.matmul(warm["coef"], features, precision="highest")
    # There are no more features than tasks, unless D is the identity.
    count = m if given.relatedness.penalty.diagonal else min(T, m)
    return _on_rows(solve(given, tol, max_iter, warm), features, inverse, count=count)


def kernel_arguments(
    data: tuple, structure: Any, *risk_options: Any
) -> tuple[TaskArguments, jax.Array, jax.Array]:
    """The arguments with a root Z of K in the place of X; Z; and the B with K B = Z."""
    if isinstance(structure, str) and structure == "diagonal":
        raise ValueError(
            'structure="diagonal" selects columns, and a kernel has none. To select among kernels, '
            "give ltk_jax.tasks.product_kernels to fit_mkl."
        )
    gram = as_float(data[0], "gram")
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1] or gram.size == 0:
        raise ValueError(
            f"gram must be the kernel between all training rows, (m, m), not {gram.shape}. If it "
            "holds features, use fit_task_features, or make a kernel with ltk_jax.kernels."
        )
    weight = make_risk(data[1], len(gram), gram.dtype, *risk_options)[0].weight
    relate = partial(SharedFeatures.of, structure)
    features, inverse, more = _rooted(gram, weight, relate(gram.dtype).limits)
    return TaskArguments.of((features, *data[1:]), relate, *risk_options, **more), features, inverse


def _moved_roots(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
    """Z and B after K moves by `drift`, by Nystrom's formula, which is exact at constant rank."""
    drift, features, inverse = arguments
    identity, image = jnp.eye(len(drift), dtype=drift.dtype), drift @ inverse
    lower = linalg.cholesky(identity + inverse.T @ image)
    return tuple(linalg.solve_triangular(lower, x.T).T for x in (features + image, inverse))


@compiled()
def _rooted(gram: jax.Array, weight: jax.Array, limits: Any) -> tuple[jax.Array, jax.Array, dict]:
    """Z, B, and what `TaskArguments` must know of them. Only rows of some weight are factored."""
    counted = weight > 0
    columns = jnp.where(counted.T, gram, 0)
    inner = jnp.where(counted, columns, 0)
    values, vectors, indefinite = spectra(inner)
    noise = 4 * jnp.finfo(gram.dtype).eps * values[-1]
    lengths, drift = root(jnp.where(values > noise, values, 0)), inner - constant(inner)
    roots = vectors * lengths, counted * vectors * divide(1, lengths)
    features, inverse = implicit.known_value(_moved_roots, roots, ((drift + drift.T) / 2, *roots))
    features = jnp.where(counted, features, without_fill(columns, weight) @ inverse)

    bad = Faults({"gram contains NaN or infinity. Look for missing values.": not_finite(gram)})
    message = "gram is not symmetric and positive semidefinite. Make it with ltk_jax.kernels."
    refusals = {Status.BAD_INPUT: bad, Status.NOT_PSD: Faults({message: indefinite})}
    if isinstance(limits, EigenvalueBounds):
        message = (
            "No D meets the eigenvalue bounds: a kernel's space may have any dimension, so with "
            "tr D <= 1 lower must be 0."
        )
        refusals[Status.INFEASIBLE] = Faults({message: limits.lower > 0})
    return features, inverse, {"refusals": refusals, "blur": 2 * noise}


@compiled("count")
def _on_rows(
    fit: TaskFeaturesResult, features: jax.Array, inverse: jax.Array, count: int
) -> KernelTaskFeaturesResult:
    """From coefficients on Z to coefficients on the training rows."""
    fields: Any = {name: value for name, value in vars(fit).items() if name != "_kernel"}
    if typical := fit._typical:
        moved = {"mean_row": features @ typical.mean_row, "coef": inverse @ typical.coef}
        fields["_typical"] = dataclasses.replace(typical, **moved)
    fields |= {"importances": fit.importances[:count], "features": fit.features[:count] @ inverse.T}
    return KernelTaskFeaturesResult(**fields | {"coef": fit.coef @ inverse.T})
