"""Small MKL problems, and their optima by CVXPY on the mixed-norm form."""

import contextlib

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
MORE_LOSSES = {"quantile": losses.Quantile(0.8), "poisson": losses.Poisson()}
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
    return grams, suited(loss, y)


def suited(loss, y):
    """Classes or counts, some of them 0, if the loss needs them."""
    if isinstance(loss, losses.Poisson):
        return np.round(np.exp(np.tanh(y / 2) * 2))
    return np.sign(y) if isinstance(loss, CLASSIFIERS) else y


def weights(seed=0, m=M):
    """Sample weights, two of them zero."""
    return np.random.default_rng(seed).uniform(0.5, 2, m) * (np.arange(m) % (m // 2) != 3)


def _poisson(y, z):
    unit = np.where(y > 0, y, 1)
    excess = z - np.log(unit)
    return cp.multiply(unit, cp.exp(excess) - cp.multiply(y > 0, 1 + excess))


def summed_loss(loss, y, z, sample_weight=None):
    """Q as a CVXPY expression, for y and z of the same shape."""
    if sample_weight is not None:  # A row of no weight would still strain the solver.
        kept = np.flatnonzero(sample_weight)
        y, z, sample_weight = y[kept], z[kept], np.asarray(sample_weight)[kept]
    margin = cp.multiply(y, z)
    each = {
        losses.Square: lambda: cp.square(y - z),
        losses.Huber: lambda: cp.huber(y - z, loss.delta),
        losses.EpsilonInsensitive: lambda: cp.pos(cp.abs(y - z) - loss.epsilon),
        losses.Quantile: lambda: loss.level * cp.pos(y - z) + (1 - loss.level) * cp.pos(z - y),
        losses.Poisson: lambda: _poisson(y, z),
        losses.Logistic: lambda: cp.logistic(-margin),
        losses.Hinge: lambda: cp.pos(1 - margin),
        losses.SquaredHinge: lambda: cp.square(cp.pos(1 - margin)),
    }[type(loss)]()
    return cp.sum(each if sample_weight is None else np.asarray(sample_weight, float) @ each)


def unpenalised(y, fit_intercept, covariates=None):
    """Z a + b, as an expression shaped like y (m, k)."""
    Z = np.column_stack(
        [np.full(len(y), 1.0 * fit_intercept), *[covariates][: covariates is not None]]
    )
    return Z @ cp.Variable((Z.shape[1], y.shape[1])) if Z.any() else 0


def functions(grams, y, fit_intercept, covariates=None):
    """One variable per kernel whose norm is ||f_j||, and the predictions that they give."""
    values, vectors = np.linalg.eigh(grams)
    kept = values >= 1e-13 * values[:, -1:]
    roots = [u[:, k] * np.sqrt(s[k].clip(0)) for s, u, k in zip(values, vectors, kept, strict=True)]
    parts = [cp.Variable((root.shape[1], y.shape[1])) for root in roots]
    z = sum(root @ part for root, part in zip(roots, parts, strict=True))
    return parts, z + unpenalised(y, fit_intercept, covariates)


def minimise(objective, constraints=()):
    """The optimum. A small one is found again at unit size, since Clarabel's error is absolute."""
    value = _by_clarabel(objective, constraints)
    return value * _by_clarabel(objective / value, constraints) if 1e-5 < value < 0.1 else value


def _by_clarabel(objective, constraints):
    """At a tight tolerance, or at its usual one if that is too much."""
    programme = cp.Problem(cp.Minimize(objective), list(constraints))
    for tol in (1e-9, 1e-8):
        with contextlib.suppress(cp.SolverError):
            return programme.solve(cp.CLARABEL, tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol)
    raise cp.SolverError("Clarabel found no optimum.")


def optimum(
    grams,
    y,
    gamma,
    p=1,
    loss=LOSSES["square"],
    sample_weight=None,
    fit_intercept=False,
    covariates=None,
):
    """min of loss + gamma (sum_j ||f_j||^q)^(2/q), with q = 2p / (p + 1)."""
    y = np.reshape(y, (len(y), -1))
    parts, z = functions(np.asarray(grams, float), y, fit_intercept, covariates)
    norms = cp.hstack([cp.norm(part, "fro") for part in parts])
    if p == np.inf:
        penalty = sum(map(cp.sum_squares, parts))
    else:
        penalty = cp.square(cp.norm(norms, 2 * p / (p + 1)))
    return minimise(summed_loss(loss, y, z, sample_weight) + gamma * penalty)


def balanced(p, grams, gamma):
    """The same optimum, with gamma in the kernels. Clarabel misses it if t dwarfs the weights."""
    unit = 1 if p == "structured" else gamma
    return np.asarray(grams, float) / unit, gamma / unit


def constrained_optimum(
    case, p, grams, y, gamma, loss, sample_weight, fit_intercept, covariates=None
):
    """Both fits as cone programmes, in which lambda_j t_j >= ||f_j||^2."""
    y, (grams, gamma) = np.reshape(y, (len(y), -1)), balanced(p, grams, gamma)
    parts, z = functions(grams, y, fit_intercept, covariates)
    member = np.eye(len(grams)) if case.groups is None else case.groups
    w, t = cp.Variable(len(member), nonneg=True), cp.Variable(len(member))
    rules = list(case.rules(w))
    for j, row in enumerate(member):
        entries = [2 * cp.vec(parts[i], order="C") for i in np.flatnonzero(row)]
        rules.append(cp.SOC(w[j] + t[j], cp.hstack([*entries, w[j : j + 1] - t[j : j + 1]])))
    if p not in (None, "structured"):
        rules.append(cp.norm(w, p) <= 1)
    penalty = cp.sum(w + t) / 2 if p == "structured" else cp.sum(t)
    summed = summed_loss(loss, y, z, sample_weight)
    return minimise(summed + gamma * penalty, rules)


def assert_certifies(result, truth, tol=1e-6, slack=1e-7):
    """The fit converged, to the truth, and its gap covers its error. `slack` is the reference's."""
    assert result.converged
    assert result.certified
    assert 0 <= result.gap <= tol
    assert result.lower_bound <= truth + slack * abs(truth)
    assert (
        -slack * abs(truth) <= result.objective - truth <= (result.gap + slack) * result.objective
    )


def _loss_and_dual(loss, y, z, a):
    """Each row's loss at z, its term of the dual at a, and by how much a is out of range."""
    r, margin, t = y - z, y * z, y * a
    match loss:
        case losses.Square():
            return r**2, t - a**2 / 4, 0 * a
        case losses.Huber(delta):
            value = np.where(abs(r) <= delta, r**2, 2 * delta * abs(r) - delta**2)
            return value, t - a**2 / 4, abs(a) / (2 * delta) - 1
        case losses.EpsilonInsensitive(epsilon):
            return (abs(r) - epsilon).clip(0), t - epsilon * abs(a), abs(a) - 1
        case losses.Quantile(level):
            return np.maximum(level * r, (level - 1) * r), t, np.maximum(a - level, level - 1 - a)
        case losses.Poisson():
            mean, least = (y - a).clip(1e-300), y * np.log(y.clip(1e-300)) - y
            return np.exp(z) - margin + least, mean - mean * np.log(mean) + least, (a - y) / (1 + y)
        case losses.Hinge():
            return (1 - margin).clip(0), t, np.maximum(-t, t - 1)
        case losses.SquaredHinge():
            return (1 - margin).clip(0) ** 2, t - t**2 / 4, -t
    s = t.clip(1e-300, 1 - 1e-19)
    return np.logaddexp(0, -margin), -s * np.log(s) - (1 - s) * np.log1p(-s), np.maximum(-t, t - 1)


def recomputed_gap(
    result,
    grams,
    y,
    gamma,
    p=1,
    loss=LOSSES["square"],
    sample_weight=None,
    fit_intercept=False,
    covariates=None,
    highest_form=0,
    eps=None,
):
    """The gap of a result's arrays, in extended precision. Fails if they are not feasible.

    `highest_form` is the largest c'K c among any kernels that the set has besides `grams`.
    """
    rounding = 100 * (eps or np.finfo(result.coef.dtype).eps)
    w = np.ones(len(y)) if sample_weight is None else sample_weight
    grams, weights, b = (
        np.asarray(x, np.longdouble) for x in (grams, result.weights, result.intercept)
    )
    y, w, coef, c = (
        np.asarray(x, np.longdouble).reshape(len(y), -1)
        for x in (y, w, result.coef, result.dual_coef)
    )
    fitted = np.tensordot(weights, grams, 1) @ coef
    level = b
    if covariates is not None:
        level = b + covariates @ np.asarray(result.covariate_coef, np.longdouble).reshape(
            covariates.shape[1], -1
        )
        assert np.all(abs(covariates.T @ c) <= rounding * abs(covariates).max() * abs(c).sum(0))
    value, dual, excess = _loss_and_dual(loss, y, fitted + level, 2 * gamma * c / np.where(w, w, 1))
    assert weights.min() >= 0
    assert np.linalg.norm(weights, p) <= 1 + rounding
    assert excess.max() <= rounding
    assert not np.any(c * (w == 0))
    assert np.all(abs(c.sum(0)) <= rounding * abs(c).sum(0) if fit_intercept else b == 0)

    forms = np.sum(c * (grams @ c), axis=(1, 2)).clip(0)
    worst = max(highest_form, np.linalg.norm(forms, np.inf if p == 1 else 1 / (1 - 1 / p)))
    objective = np.sum(w * value) + gamma * np.sum(coef * fitted)
    floor = rounding / 100 * np.sum(w * _loss_and_dual(loss, y, 0 * y, 0 * y)[0])
    return float((objective - np.sum(w * dual) + gamma * worst) / (max(objective, floor) or 1))
