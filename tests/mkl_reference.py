"""Small MKL problems, and their optima by CVXPY on the mixed-norm form."""

import cvxpy as cp
import numpy as np
from scipy.spatial.distance import cdist

from ltk_jax import losses

M, N = 20, 5
LOSSES = {
    "square": losses.Square(),
    "huber": losses.Huber(0.3),
    "epsilon": losses.EpsilonInsensitive(0.2),
    "logistic": losses.Logistic(),
    "hinge": losses.Hinge(),
    "squared_hinge": losses.SquaredHinge(),
}
CLASSIFIERS = (losses.Logistic, losses.Hinge, losses.SquaredHinge)


def problem(loss=LOSSES["square"], seed=0, m=M, n=N, outputs=()):
    """Gaussian kernels on pairs of columns, and targets that depend on the first few."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(m, n + 1))
    views = [X[:, j : j + 2] for j in range(n)]
    widths = np.geomspace(1, 12, n)
    grams = np.stack(
        [np.exp(-cdist(v, v, "sqeuclidean") / w) for v, w in zip(views, widths, strict=True)]
    )
    y = (np.sin(2 * X[:, 0]) + 0.7 * X[:, min(2, n)] + 0.3 * rng.normal(size=(*outputs, m))).T + 0.2
    return grams, np.sign(y) if isinstance(loss, CLASSIFIERS) else y


def weights(seed=0, m=M):
    """Sample weights, two of them zero."""
    return np.random.default_rng(seed).uniform(0.5, 2, m) * (np.arange(m) % (m // 2) != 3)


def summed_loss(loss, y, z, sample_weight=None):
    """Q as a CVXPY expression, for y and z of the same shape."""
    margin = cp.multiply(y, z)
    each = {
        losses.Square: lambda: cp.square(y - z),
        losses.Huber: lambda: cp.huber(y - z, loss.delta),
        losses.EpsilonInsensitive: lambda: cp.pos(cp.abs(y - z) - loss.epsilon),
        losses.Logistic: lambda: cp.logistic(-margin),
        losses.Hinge: lambda: cp.pos(1 - margin),
        losses.SquaredHinge: lambda: cp.square(cp.pos(1 - margin)),
    }[type(loss)]()
    return cp.sum(each if sample_weight is None else np.asarray(sample_weight, float) @ each)


def functions(grams, y, fit_intercept):
    """One variable per kernel whose norm is ||f_j||, and the predictions that they give."""
    values, vectors = np.linalg.eigh(grams)
    kept = values >= 1e-13 * values[:, -1:]
    roots = [u[:, k] * np.sqrt(s[k].clip(0)) for s, u, k in zip(values, vectors, kept, strict=True)]
    parts = [cp.Variable((root.shape[1], y.shape[1])) for root in roots]
    z = sum(root @ part for root, part in zip(roots, parts, strict=True))
    if fit_intercept:
        z = z + np.ones((len(y), 1)) @ cp.Variable((1, y.shape[1]))
    return parts, z


def minimise(objective, constraints=()):
    """The optimum, by Clarabel at a tight tolerance."""
    programme = cp.Problem(cp.Minimize(objective), list(constraints))
    programme.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return programme.value


def optimum(grams, y, gamma, p=1, loss=LOSSES["square"], sample_weight=None, fit_intercept=False):
    """min of loss + gamma (sum_j ||f_j||^q)^(2/q), with q = 2p / (p + 1)."""
    y = np.reshape(y, (len(y), -1))
    parts, z = functions(np.asarray(grams, float), y, fit_intercept)
    norms = cp.hstack([cp.norm(part, "fro") for part in parts])
    mixed = cp.norm(norms, 2 if p == np.inf else 2 * p / (p + 1))
    return minimise(summed_loss(loss, y, z, sample_weight) + gamma * cp.square(mixed))


def assert_certifies(result, truth, tol=1e-6, slack=2e-8):
    """The fit converged, to the truth, and its gap covers its error. `slack` is the reference's."""
    assert result.converged
    assert result.certified
    assert 0 <= result.gap <= tol
    assert result.lower_bound <= truth + slack * abs(truth)
    assert (
        -slack * abs(truth) <= result.objective - truth <= (result.gap + slack) * result.objective
    )
