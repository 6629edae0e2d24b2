"""Shared features in the space of a kernel: the linear fit, on a root of the Gram matrix."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, as_float, not_finite
from ltk_jax._duality.arguments import stopping_rule
from ltk_jax._duality.result import Status, blank_if_refused
from ltk_jax._multitask.arguments import Arguments
from ltk_jax._multitask.fit import MAX_ITER, ranked, warm_fields
from ltk_jax._multitask.problem import Candidate, TaskProblem
from ltk_jax._multitask.results import KernelTaskFeaturesResult, TaskResult
from ltk_jax._multitask.solve import Posed, Start, conclude, pose, run
from ltk_jax._multitask.structures import EigenvalueBounds, Features
from ltk_jax._numerics import implicit, linalg
from ltk_jax.losses import Loss, Square
from ltk_jax.operators._psd import psd_tolerance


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
    given = kernel_arguments(
        gram, y, task, gamma, n_tasks, structure, loss, sample_weight, fit_intercept
    )
    stopping = stopping_rule(tol, max_iter, given.gamma.dtype)
    return run(*_pose(given, stopping, warm_fields(init, given)), _finish)


def kernel_arguments(
    gram: Any, y: Any, task: Any, gamma: Any, n_tasks: Any, structure: Any, *risk_options: Any
) -> Arguments:
    """The arguments, with the Gram matrix in the place of X."""
    if isinstance(structure, str) and structure == "diagonal":
        raise ValueError(
            'structure="diagonal" selects columns, and a kernel has none. To select among kernels, '
            "give ltk_jax.tasks.product_kernels to fit_mkl."
        )
    gram = as_float(gram, "gram")
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1] or gram.size == 0:
        raise ValueError(
            f"gram must be the kernel between all training rows, (m, m), not {gram.shape}. If it "
            "holds features, use fit_task_features, or make a kernel with ltk_jax.kernels."
        )
    features = Features.of(structure, gram.dtype)
    return Arguments.of(gram, y, task, gamma, n_tasks, features, *risk_options)


def _moved_roots(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
    """Z and B after K moves by `drift`, by Nystrom's formula, which is exact at constant rank."""
    drift, features, inverse = arguments
    identity, image = jnp.eye(len(drift), dtype=drift.dtype), drift @ inverse
    lower = linalg.cholesky(identity + inverse.T @ image)
    return tuple(linalg.solve_triangular(lower, x.T).T for x in (features + image, inverse))


def rooted(given: Arguments) -> tuple[TaskProblem, jax.Array, list, jax.Array, jax.Array]:
    """What `Arguments.problem` gives for a root Z of K; then Z itself, and the B with K B = Z."""
    gram, eps = given.X, jnp.finfo(given.gamma.dtype).eps
    symmetric = (gram + gram.T) / 2
    held = lax.stop_gradient(symmetric)
    values, vectors = linalg.eigh(held, symmetrize_input=False)
    noise = 4 * eps * values[-1]
    lengths = root(jnp.where(values > noise, values, 0))
    roots = vectors * lengths, vectors * divide(1, lengths)
    features, inverse = implicit.known_value(_moved_roots, roots, (symmetric - held, *roots))

    problem, means, faults = dataclasses.replace(given, X=features).problem()
    limits, tolerance = given.relatedness.limits, psd_tolerance(gram.dtype)
    bad = Faults({"gram contains NaN or infinity. Look for missing values.": not_finite(gram)})
    message = "gram is not symmetric and positive semidefinite. Make it with ltk_jax.kernels."
    lopsided = jnp.max(jnp.abs(gram - gram.T)) > 10 * tolerance * jnp.max(jnp.abs(gram))
    indefinite = Faults({message: lopsided | (values[0] < -tolerance * jnp.trace(held))})
    own = {Status.BAD_INPUT: bad, Status.NOT_PSD: indefinite}
    if isinstance(limits, EigenvalueBounds):
        message = (
            "No D meets the eigenvalue bounds: a kernel's space may have any dimension, so with "
            "tr D <= 1 lower must be 0."
        )
        own[Status.INFEASIBLE] = Faults({message: limits.lower > 0})
    return dataclasses.replace(problem, blur=2 * noise), means, [own, *faults], features, inverse


@compiled()
def _pose(given: Arguments, stopping: tuple, warm: dict | None) -> tuple[Posed, Faults]:
    (problem, means, faults, features, inverse), start = rooted(given), None
    if warm is not None:
        start = Start(warm["coef"] @ features, warm["intercept"], warm["dual_coef"])
    return pose(problem, means, faults, stopping, start, inverse)


@compiled()
def _finish(posed: Posed, best: Candidate, n_iter: jax.Array) -> KernelTaskFeaturesResult:
    (result, kernel, frame), inverse = conclude(posed, best, n_iter), posed.notes
    # There are no more features than tasks, unless D is the identity.
    count = len(inverse) if frame.basis is None else min(result.coef.shape)
    shared = ranked(kernel, frame)
    return blank_if_refused(
        KernelTaskFeaturesResult(
            **(vars(result) | {"coef": result.coef @ inverse.T}),
            importances=shared["importances"][:count],
            features=shared["features"][:count] @ inverse.T,
        )
    )
