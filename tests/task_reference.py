"""Small problems with unequal tasks, and their optima by CVXPY."""

import cvxpy as cp
import numpy as np
from mkl_reference import CLASSIFIERS, LOSSES, minimise, summed_loss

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


def optimum(X, y, task, gamma, penalty, loss=LOSSES["square"], sample_weight=None, **options):
    """The least loss + gamma Omega, where `penalty(W)` gives Omega and its constraints."""
    n_tasks = options.get("n_tasks") or task.max() + 1
    W, b = cp.Variable((n_tasks, X.shape[1])), cp.Variable(n_tasks)
    z = cp.sum(cp.multiply(X, W[task]), axis=1)
    value, constraints = penalty(W)
    if options.get("fit_intercept"):
        # The bound is far out, and only stops a task with one class from running off.
        z, constraints = z + b[task], [*constraints, cp.abs(b) <= 60]
    return minimise(summed_loss(loss, y, z, sample_weight) + gamma * value, constraints)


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


def around_a_common_vector(W):
    """The talk's quadratic regulariser, minimised over lambda too."""
    n, common, share = W.shape[0], cp.Variable((1, W.shape[1])), cp.Variable()
    apart = cp.quad_over_lin(W - np.ones((n, 1)) @ common, n * share)
    return apart + cp.quad_over_lin(common, 1 - share), []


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
