"""The linear task fits: a mixture of task kernels, shared features, and clusters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, cast
from ltk_jax._duality.arguments import stopping_rule
from ltk_jax._duality.result import blank_if_refused
from ltk_jax._multitask.arguments import Arguments, as_clusters, as_table
from ltk_jax._multitask.derivatives import eigenpairs
from ltk_jax._multitask.mixture import PairPenalty, StackPenalty
from ltk_jax._multitask.penalty import Frame
from ltk_jax._multitask.problem import Candidate
from ltk_jax._multitask.results import (
    TaskClustersResult,
    TaskFeaturesResult,
    TaskMixtureResult,
    TaskResult,
)
from ltk_jax._multitask.solve import Posed, Start, conclude, pose, run
from ltk_jax._multitask.structures import Clusters, Features, Mixture
from ltk_jax.losses import Loss, Square

MAX_ITER = 2000


def fit_task_mixture(
    X: Any,
    y: Any,
    task: Any,
    gamma: Any,
    n_tasks: int | None = None,
    task_kernels: Any = None,
    *,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = MAX_ITER,
    init: TaskMixtureResult | None = None,
) -> TaskMixtureResult:
    """Minimise E(K) over K = <x, x'> sum_j lambda_j A_j[t, t'], with lambda on the simplex.

    For A = [all ones, s * identity] the problem is to minimise the loss plus
    gamma (||w_0||^2 / lambda_0 + sum_t ||w_t - w_0||^2 / (s lambda_1)), which takes time linear
    in T. With a stack of kernels, a step may factor a matrix of side min(m, T d).

    The default is the talk's s = T. There the second kernel is at least the first in every
    direction, so independent tasks are always optimal. For the data to decide, pass
    `task_kernels=ltk_jax.tasks.CommonAndIndependent()`, which has s = 1.

    Args:
        X: The rows of all tasks, in any order, (m, d). Its dtype is the computation's.
        y: The targets, (m,).
        task: Each row's task, (m,), from 0 to T - 1.
        gamma: The penalty's strength, positive.
        n_tasks: T. Needed if `task` is traced, or the last tasks have no rows.
        task_kernels: A, positive semidefinite, (n, T, T), of which `ltk_jax.tasks` builds some;
            or a `CommonAndIndependent`.
        loss: One of `ltk_jax.losses`.
        sample_weight: (m,), zero or more. By default all ones.
        fit_intercept: Whether each task has an intercept, which is not penalised.
        tol: The relative gap to reach: by default 1e-6 in float64 and 1e-3 in float32.
        max_iter: The most steps to take, gradient steps and Newton steps together.
        init: An earlier result of the same size, to start from.

    Raises:
        ValueError: For wrong shapes, and in an eager call for bad values. Under a trace, bad
            values give a `status` instead.

    >>> import ltk_jax as ltk
    >>> X, y, task, pair = [[1], [1], [1]], [2, 2, 2], [0, 1, 2], ltk.tasks.CommonAndIndependent()
    >>> fit = ltk.fit_task_mixture(X, y, task, gamma=1.0, task_kernels=pair)
    >>> fit.weights.tolist(), [round(w, 2) for w in fit.coef[:, 0].tolist()]
    ([1.0, 0.0], [1.5, 1.5, 1.5])
    """
    X = as_table(X)
    mixture = Mixture.of(task_kernels, X.dtype)
    given = Arguments.of(X, y, task, gamma, n_tasks, mixture, loss, sample_weight, fit_intercept)
    return _fit(given, tol, max_iter, init)


def fit_task_features(
    X: Any,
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
) -> TaskFeaturesResult:
    """Minimise E(K) over K = <x, D x'> [t = t'], with D positive semidefinite and tr D <= 1.

    This is the same as minimising the loss plus gamma times the squared trace norm of W, so the
    tasks share a few orthogonal features.

    Args:
        structure: "full"; "diagonal", which selects the same columns for every task by the squared
            Group Lasso; `ltk_jax.tasks.Schatten(p)`; or `ltk_jax.tasks.EigenvalueBounds(...)`.
        X, y, task, gamma, n_tasks, loss, sample_weight, fit_intercept, tol, max_iter, init: As in
            `fit_task_mixture`.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X, task = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 6
    >>> fit = ltk.fit_task_features(X, (task - 2) * (X @ [3, 4, 0]), task, gamma=1e-3)
    >>> fit.importances.round(2).tolist(), abs(np.round(fit.features[0].tolist(), 2)).tolist()
    ([1.0, 0.0, 0.0], [0.6, 0.8, 0.0])
    """
    X = as_table(X)
    features = Features.of(structure, X.dtype)
    given = Arguments.of(X, y, task, gamma, n_tasks, features, loss, sample_weight, fit_intercept)
    return _fit(given, tol, max_iter, init)


def fit_task_clusters(
    X: Any,
    y: Any,
    task: Any,
    gamma: Any,
    n_clusters: int,
    n_tasks: int | None = None,
    *,
    within: Any = 0.01,
    between: Any = 1.0,
    mean: Any = None,
    loss: Loss = Square(),
    sample_weight: Any = None,
    fit_intercept: bool = False,
    tol: Any = None,
    max_iter: int = MAX_ITER,
    init: TaskResult | None = None,
) -> TaskClustersResult:
    """Convex task clustering (Jacob, Bach and Vert 2008), in time linear in T.

    With P the matrix that centres over tasks and w the mean row of W, minimise the loss plus

        gamma (T ||w||^2 / mean + tr(W'P S^-1 P W))

    over W and the S, (T, T), with eigenvalues from `within` to `between` and
    tr S = T within + (n_clusters - 1) (between - within). `clusters()` reads the clusters.

    Args:
        n_clusters: From 1 to T, and static.
        within: The freedom of a task around its cluster's centre, zero or more.
        between: The freedom of the centres around the mean, at least `within`.
        mean: The freedom of the mean, at least `between`, and by default equal to it.
        X, y, task, gamma, n_tasks, loss, sample_weight, fit_intercept, tol, max_iter, init: As in
            `fit_task_mixture`.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X, task = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 6
    >>> y = np.where(task < 4, X[:, 0], X[:, 1])
    >>> ltk.fit_task_clusters(X, y, task, gamma=0.1, n_clusters=2).clusters().tolist()
    [0, 0, 0, 0, 1, 1]
    """
    X = as_table(X)
    clusters = as_clusters(n_clusters, within, between, mean, X.dtype)
    given = Arguments.of(X, y, task, gamma, n_tasks, clusters, loss, sample_weight, fit_intercept)
    return _fit(given, tol, max_iter, init)


def warm_fields(init: Any, given: Arguments, **more: tuple[int, ...]) -> dict | None:
    """The fields of an earlier result that a fit starts from, if there is one."""
    if init is None:
        return None
    (m, d), T = given.X.shape, given.risk.n_tasks
    shapes = {"coef": (T, d), "intercept": (T,), "dual_coef": (m,), **more}
    if any(np.shape(getattr(init, name, ())) != shape for name, shape in shapes.items()):
        wanted = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"init must be the result of a fit of the same size, with {wanted}. "
            "Leave it as None to start afresh."
        )
    return {name: cast(getattr(init, name), "init", given.gamma.dtype) for name in shapes}


def _fit(given: Arguments, tol: Any, max_iter: Any, init: Any) -> Any:
    more, model = {}, given.relatedness
    if isinstance(model, Mixture):
        more["weights"] = (2 if model.kernels is None else len(model.kernels),)
    stopping = stopping_rule(tol, max_iter, given.gamma.dtype)
    return run(*_pose(given, stopping, warm_fields(init, given, **more)), _finish)


@compiled()
def _pose(given: Arguments, stopping: tuple, warm: dict | None) -> tuple[Posed, Faults]:
    (problem, means, faults), start = given.problem(), None
    if warm is not None:
        V = problem.penalty.parts(warm["coef"], warm.get("weights"))
        start = Start(V, warm["intercept"], warm["dual_coef"])
    clusters = given.relatedness if isinstance(given.relatedness, Clusters) else None
    return pose(problem, means, faults, stopping, start, clusters)


@compiled()
def _finish(posed: Posed, best: Candidate, n_iter: jax.Array) -> TaskResult:
    result, kernel, frame = conclude(posed, best, n_iter)
    penalty, clusters = posed.problem.penalty, posed.notes
    if isinstance(penalty, PairPenalty | StackPenalty):
        scale = penalty.scale if isinstance(penalty, PairPenalty) else None
        result = TaskMixtureResult(**vars(result), weights=kernel, _scale=scale)
    elif clusters is not None:
        result = TaskClustersResult(
            **vars(result),
            feature_kernel=kernel,
            _within=clusters.within,
            _mean=clusters.mean,
            n_clusters=clusters.n_clusters,
        )
    else:
        result = TaskFeaturesResult(**vars(result), **ranked(kernel, frame))
    return blank_if_refused(result)


def ranked(kernel: jax.Array, frame: Frame) -> dict[str, jax.Array]:
    """D and its eigenpairs by importance. Ties go by how hard the data pull on each."""
    order = jnp.lexsort((-frame.scores, -frame.values))
    if frame.basis is None:
        axes = jnp.eye(len(order), dtype=kernel.dtype)[order]
        return {"feature_kernel": jnp.diag(kernel), "importances": kernel[order], "features": axes}
    vectors = frame.basis[:, order]
    peaks = jnp.take_along_axis(vectors, jnp.argmax(jnp.abs(vectors), axis=0)[None], axis=0)
    values, vectors = eigenpairs(kernel, frame.values[order], vectors * jnp.sign(peaks))
    return {"feature_kernel": kernel, "importances": values, "features": vectors.T}
