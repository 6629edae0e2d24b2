"""Small problems with unequal tasks, and their optima by CVXPY."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from mkl_reference import CLASSIFIERS, LOSSES, minimise, summed_loss

import ltk_jax as ltk

SIZES, D = (9, 1, 0, 14, 5, 7), 4
T, M = len(SIZES), sum(SIZES)


def problem(loss=LOSSES["square"], seed=0, sizes=SIZES, d=D, rank=2, noise=0.3):
    """X, y and task in shuffled order, for coefficients of low rank."""
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.normal(size=(len(task), d)) + 0.3
    W = (rng.normal(size=(len(sizes), rank)) + 0.7) @ rng.normal(size=(rank, d)) / np.sqrt(d)
    y = np.sum(X * W[task], axis=1) + noise * rng.normal(size=len(task)) + 0.2
    return X, np.sign(y) if isinstance(loss, CLASSIFIERS) else y, task


def weights(m=M):
    return np.random.default_rng(1).uniform(0.5, 2, m) * (np.arange(m) % 17 != 3)


def optimum(*arguments, **options):
    """The least loss + gamma Omega, where `penalty(W)` gives Omega and its constraints."""
    return _solve(*arguments, **options)[0]


def optimal_residuals(X, y, *arguments, **options):
    return y - _solve(X, y, *arguments, **options)[1]


def _solve(X, y, task, gamma, penalty, loss=LOSSES["square"], sample_weight=None, **options):
    n_tasks = options.get("n_tasks") or task.max() + 1
    W, b = cp.Variable((n_tasks, X.shape[1])), cp.Variable(n_tasks)
    z = cp.sum(cp.multiply(X, W[task]), axis=1)
    value, constraints = penalty(W)
    if options.get("fit_intercept"):
        # The bound is far out, and only stops a task with one class from running off.
        z, constraints = z + b[task], [*constraints, cp.abs(b) <= 60]
    return minimise(summed_loss(loss, y, z, sample_weight) + gamma * value, constraints), z.value


def trace_norm(W):
    return cp.square(cp.normNuc(W)), []


def group_lasso(W):
    return cp.square(cp.sum(cp.norm(W, axis=0))), []


def over_matrices(allowed, side=lambda W: W.T):
    """min of tr(F' S^-1 F) over the S that meet `allowed(S)`, where F = side(W)."""

    def penalty(W):
        F = side(W)
        S = cp.Variable((F.shape[0],) * 2, PSD=True)
        return cp.matrix_frac(F, S), allowed(S)

    return penalty


def bounded(lower, upper, trace=1, side=lambda W: W.T):
    def allowed(S):
        identity = np.eye(S.shape[0])
        return [S >> lower * identity, upper * identity >> S, cp.trace(S) <= trace]

    return over_matrices(allowed, side)


def schatten_two():
    return over_matrices(lambda S: [cp.norm(S, "fro") <= 1])


def clustered(n_clusters, within=0.01, between=1.0, mean=1.0):
    """The penalty of Jacob, Bach and Vert, with its matrix over tasks."""

    def penalty(W):
        n = W.shape[0]
        trace = n * within + (n_clusters - 1) * (between - within)
        spread, constraints = bounded(within, between, trace, lambda W: (np.eye(n) - 1 / n) @ W)(W)
        return spread + cp.sum_squares(cp.sum(W, axis=0)) / (n * mean), constraints

    return penalty


def around_a_common_vector(scale):
    """The talk's quadratic regulariser, whose scale is T, minimised over lambda too."""

    def penalty(W):
        common, share = cp.Variable((1, W.shape[1])), cp.Variable()
        apart = cp.quad_over_lin(W - np.ones((W.shape[0], 1)) @ common, scale * share)
        return apart + cp.quad_over_lin(common, 1 - share), []

    return penalty


def mixture(kernels):
    """(sum_j ||V_j||)^2, where W = sum_j A_j^(1/2) V_j."""
    values, vectors = np.linalg.eigh(kernels)
    roots = vectors * np.sqrt(np.where(values > 1e-12, values, 0))[:, None]

    def penalty(W):
        parts = [cp.Variable(W.shape) for _ in roots]
        total = sum(root @ part for root, part in zip(roots, parts, strict=True))
        return cp.square(sum(cp.norm(part, "fro") for part in parts)), [total == W]

    return penalty


def stack(n_tasks=T):
    """Common, two clusters, a smooth line and independent, each with a unit diagonal or more."""
    index = np.arange(n_tasks)
    same, line = index % 2 == index[:, None] % 2, np.exp(-((index - index[:, None]) ** 2) / 4)
    return np.stack([np.ones_like(line), 1.5 * same, 1.5 * line, 2 * np.eye(n_tasks)])


def _least(penalty):
    """Omega at a given W, for a penalty that has no closed form."""

    def value(coef):
        W = cp.Variable(coef.shape)
        omega, constraints = penalty(W)
        return minimise(omega, [*constraints, coef == W])

    return value


class Model(NamedTuple):
    """A fit, its lower bound, the arguments that both take, and its penalty in CVXPY."""

    fitter: Callable
    bounder: Callable
    options: dict
    penalty: Callable

    def fit(self, *arguments, **options):
        return self.fitter(*arguments, **(self.options | options))

    def lower_bound(self, *arguments, **options):
        return self.bounder(*arguments, **(self.options | options))

    def objective(self, result, X, y, task, gamma, loss, sample_weight):
        """The primal value of a result's arrays, without the library's help."""
        z = np.sum(X * np.asarray(result.coef)[task], axis=1) + np.asarray(result.intercept)[task]
        omega = _least(self.penalty)(np.asarray(result.coef))
        return summed_loss(loss, y, cp.Constant(z), sample_weight).value + gamma * omega


_MIXTURE = ltk.fit_task_mixture, ltk.dual.task_mixture_lower_bound
_FEATURES = ltk.fit_task_features, ltk.dual.task_features_lower_bound
_CLUSTERS = ltk.fit_task_clusters, ltk.dual.task_clusters_lower_bound
MODELS = {
    "talk": Model(*_MIXTURE, {"task_kernels": "talk"}, around_a_common_vector(T)),
    "pair": Model(*_MIXTURE, {}, around_a_common_vector(1)),
    "stack": Model(*_MIXTURE, {"task_kernels": stack()}, mixture(stack())),
    "full": Model(*_FEATURES, {}, trace_norm),
    "diagonal": Model(*_FEATURES, {"structure": "diagonal"}, group_lasso),
    "bounds": Model(
        *_FEATURES, {"structure": ltk.tasks.EigenvalueBounds(0.05, 0.5)}, bounded(0.05, 0.5)
    ),
    "schatten": Model(*_FEATURES, {"structure": ltk.tasks.Schatten(2)}, schatten_two()),
    "clusters": Model(*_CLUSTERS, {"n_clusters": 2, "mean": 3.0}, clustered(2, mean=3.0)),
}
