"""The results of the linear task fits, and prediction from them."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, is_traced, not_finite, raise_first
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.result import Result, require_one_fit
from ltk_jax._multitask.arguments import BAD_X, as_table
from ltk_jax._multitask.feature_kernel import DiagonalKernel, FeatureKernel
from ltk_jax._numerics import linalg
from ltk_jax.tasks._indices import as_task

_UNSEEN = "The fit has not seen that task: fit it with ltk_jax.fit_new_tasks."


@pytree
class TypicalTask:
    """The model level + <coef, x - mean_row>, and the root mean squares of the tasks about it.

    `unit_spread` is what the objective and gamma imply for a coefficient under a kernel of 1.
    """

    mean_row: jax.Array
    coef: jax.Array
    level: jax.Array
    coef_spread: jax.Array
    level_spread: jax.Array
    unit_spread: jax.Array


@pytree
class TaskResult(Result):
    """A `Result` with a linear model for each task: `coef` is W, (T, d), and `intercept` (T,)."""

    _typical: TypicalTask | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # What an estimator multiplied the columns by. Only `coef` is then in their own units.
    _column_factors: Any = dataclasses.field(default=None, kw_only=True, repr=False)
    _columns: ClassVar[str] = "as in the fit"

    def predict(self, X: Any, task: Any) -> jax.Array:
        """<w_t, x> + b_t for each row of X, (m_test,). `task` is an index per row, or one for all.

        Under a trace, an index that is not one of the fit's tasks gives NaN.

        >>> import ltk_jax as ltk
        >>> fit = ltk.fit_task_features([[1], [1]], [2, -4], [0, 1], gamma=1.0)
        >>> [round(value, 3) for value in fit.predict([[3], [3]], [1, 0]).tolist()]
        [-6.0, 3.0]
        """
        require_one_fit(self)
        X = self._rows(as_table(X, self.coef.dtype))
        if np.isscalar(task) or getattr(task, "ndim", 1) == 0:
            task = (jnp if is_traced(task) else np).full(len(X), task)
        task = as_task(task, len(X), len(self.intercept), _UNSEEN)[0]
        values, broken = _predict(X, task, self.coef, self.intercept)
        raise_first(Faults({BAD_X: broken}))
        return values

    @property
    def _scaled_coef(self) -> jax.Array:
        return self.coef if self._column_factors is None else self.coef / self._column_factors

    def _rows(self, X: jax.Array) -> jax.Array:
        if X.shape[1] != (d := self.coef.shape[1]):
            raise ValueError(f"X must have {d} columns, {self._columns}, but has {X.shape[1]}.")
        return X


@compiled()
def _predict(
    X: jax.Array, task: jax.Array, coef: jax.Array, intercept: jax.Array
) -> tuple[jax.Array, jax.Array]:
    values = jnp.sum(X * coef[task], axis=1) + intercept[task]
    return values * jnp.where(task < 0, jnp.nan, 1), not_finite(X)


@pytree
class TaskMixtureResult(TaskResult):
    """The `TaskResult` of `fit_task_mixture`.

    Attributes:
        weights: lambda, (n,), exactly zero for a task kernel that is strictly inactive.
    """

    weights: jax.Array
    _scale: jax.Array | None  # of the independent kernel, if the task kernels were a pair


@pytree
class TaskFeaturesResult(TaskResult):
    """The `TaskResult` of `fit_task_features`.

    Attributes:
        importances: D's eigenvalues from the largest down, (d,). Unused features get exactly zero.
    """

    importances: jax.Array
    _kernel: FeatureKernel | DiagonalKernel = dataclasses.field(repr=False)

    @property
    def feature_kernel(self) -> jax.Array:
        """D, (d, d). Like `features`, it is built when it is read."""
        return self._kernel.matrix()

    @property
    def features(self) -> jax.Array:
        """D's unit eigenvectors as rows, (d, d), each with its largest entry positive.

        They match `importances`, so `X @ features[:k].T` projects onto the k most important.
        """
        return self._kernel.vectors()


@pytree
class KernelTaskFeaturesResult(TaskResult):
    """The `TaskResult` of `fit_kernel_task_features`, whose `coef` is (T, m).

    In the place of X, `predict` takes the kernel between test and training rows, (m_test, m).

    Attributes:
        importances: D's eigenvalues from the largest down, (k,). k is min(T, m), or m if D = I.
        features: The matching functions, of unit norm, as coefficients on the training rows,
            (k, m). `test_gram @ features.T` evaluates them.
    """

    importances: jax.Array
    features: jax.Array
    _columns: ClassVar[str] = "the kernel between its rows and each training row"


@pytree
class TaskClustersResult(TaskResult):
    """The `TaskResult` of `fit_task_clusters`.

    Attributes:
        n_clusters: The fit's argument.
    """

    _kernel: FeatureKernel = dataclasses.field(repr=False)
    _mean: jax.Array
    n_clusters: int = static()

    @property
    def feature_kernel(self) -> jax.Array:
        """(d, d): the matrix over columns that gives the same penalty as the one over tasks.

        It is large along the directions that separate the clusters.
        """
        return self._kernel.matrix()

    def task_kernel(self) -> jax.Array:
        """The learned kernel over tasks, mean 11'/T + P S P, of shape (T, T).

        >>> import ltk_jax as ltk
        >>> fit = ltk.fit_task_clusters([[1]] * 4, [2, 2, -2, -2], [0, 1, 2, 3], 1.0, 2, within=0)
        >>> [abs(round(value, 3)) for value in fit.task_kernel()[0].tolist()]
        [0.5, 0.5, 0.0, 0.0]
        """
        require_one_fit(self)
        return _task_kernel(self._scaled_coef, self._kernel, self._mean)

    def clusters(self) -> np.ndarray:
        """Each task's cluster, (T,), numbered in order of appearance. It cannot be traced.

        This is k-means, from fixed seeds, in the feature space of the learned task kernel.

        >>> import ltk_jax as ltk
        >>> fit = ltk.fit_task_clusters([[1]] * 4, [2, -3, 3, -2], [0, 1, 2, 3], 1.0, 2)
        >>> fit.clusters().tolist()
        [0, 1, 0, 1]
        """
        from sklearn.cluster import KMeans

        require_one_fit(self)
        coef, kernel = np.asarray(self._scaled_coef, float), jax.tree.map(np.asarray, self._kernel)
        left, _, right = np.linalg.svd(coef - coef.mean(axis=0), full_matrices=False)
        excess = (right @ kernel.axes.T) ** 2 @ np.diagonal(kernel.excess)
        points = left * np.sqrt(excess.clip(0))
        labels = KMeans(self.n_clusters, n_init=10, random_state=0).fit_predict(points)
        _, first, labels = np.unique(labels, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[labels]


@compiled()
def _task_kernel(coef: jax.Array, kernel: FeatureKernel, mean: jax.Array) -> jax.Array:
    T, within, centred = len(coef), kernel.floor, coef - jnp.mean(coef, axis=0)
    inverse = linalg.pinv(centred, rtol=jnp.finfo(coef.dtype).eps ** 0.5)
    excess = centred @ kernel.axes.T @ kernel.excess @ (kernel.axes @ inverse)
    return (excess + excess.T) / 2 + within * jnp.eye(T, dtype=coef.dtype) + (mean - within) / T
