"""The linear task fits: a mixture of task kernels, shared features, and clusters."""

from functools import partial
from typing import Any

from ltk_jax._multitask.arguments import TaskArguments
from ltk_jax._multitask.results import (
    TaskClustersResult,
    TaskFeaturesResult,
    TaskMixtureResult,
    TaskResult,
)
from ltk_jax._multitask.solve import MAX_ITER, solve, warm_fields
from ltk_jax._multitask.structures import SharedFeatures, TaskClusters, TaskMixture
from ltk_jax.losses import Loss, Square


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

    Args:
        X: The rows of all tasks, in any order, (m, d). Its dtype is the computation's.
        y: The targets, (m,); or (m, T) if every task has the same rows.
        task: Each row's task, (m,), from 0 to T - 1; or None if y has a column for each.
        gamma: The penalty's strength, positive.
        n_tasks: T. Needed if `task` is traced, or the last tasks have no rows.
        task_kernels: A, positive semidefinite, (n, T, T), of which `ltk_jax.tasks` builds some;
            or a `CommonAndIndependent`. By default the pair with s = 1, between which the data
            decide. "talk" is the pair with s = T, where independent tasks are always optimal.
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
    >>> fit = ltk.fit_task_mixture([[1], [1], [1]], [2, 2, 2], [0, 1, 2], gamma=1.0)
    >>> fit.weights.tolist(), [round(w, 2) for w in fit.coef[:, 0].tolist()]
    ([1.0, 0.0], [1.5, 1.5, 1.5])
    """
    data, relate = (X, y, task, gamma, n_tasks), partial(TaskMixture.of, task_kernels)
    given = TaskArguments.of(data, relate, loss, sample_weight, fit_intercept)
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
    data, relate = (X, y, task, gamma, n_tasks), partial(SharedFeatures.of, structure)
    given = TaskArguments.of(data, relate, loss, sample_weight, fit_intercept)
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
    data = X, y, task, gamma, n_tasks
    relate = partial(TaskClusters.of, n_clusters, within, between, mean)
    given = TaskArguments.of(data, relate, loss, sample_weight, fit_intercept)
    return _fit(given, tol, max_iter, init)


def _fit(given: TaskArguments, tol: Any, max_iter: Any, init: Any) -> Any:
    T, d = given.layout.n_tasks, given.X.shape[1]
    shapes = {"coef": (T, d), "intercept": (T,), "dual_coef": given.shape}
    if isinstance(given.relatedness, TaskMixture):
        shapes["weights"] = getattr(given.relatedness.kernels, "shape", (2,))[:1]
    return solve(given, tol, max_iter, warm_fields(init, given.X.dtype, **shapes))
