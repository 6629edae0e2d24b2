"""Cox's loss from its definition, and optima by CVXPY with that loss or with beta >= 0."""

import cvxpy as cp
import mkl_reference
import numpy as np
from constraint_cases import _norms_model, _omega_model
from scipy.special import logsumexp, xlogy
from sparse_reference import _latent_model

from ltk_jax.constraints import OverlappingGroups
from ltk_jax.losses import Cox, Square


def survival_times(z, rng, censored=0.3):
    """Whole times, so with ties, whose log risk is z. The first two rows are events."""
    time = np.ceil(8 * rng.exponential(np.exp(np.clip(np.median(z) - z, -5, 5))))
    return np.column_stack([time, (rng.random(len(z)) > censored) | (np.arange(len(z)) < 2)])


def _event_times(y, weight):
    """For each distinct time of an event: the weight of its events, and who is at risk."""
    for time in np.unique(y[weight * y[:, 1] > 0, 0]):
        yield (weight * y[:, 1]) @ (y[:, 0] == time), np.flatnonzero((y[:, 0] >= time) * weight)


def partial_likelihood(y, z, weight=None):
    """Q, for an array or for a CVXPY expression."""
    w = np.ones(len(y)) if weight is None else np.asarray(weight, float)
    total = cp.log_sum_exp if isinstance(z, cp.Expression) else logsumexp
    sums = (count * total(z[rows] + np.log(w[rows])) for count, rows in _event_times(y, w))
    return sum(sums) - (w * y[:, 1]) @ z


def least_value(y, weight):
    return sum(xlogy(count, count) for count, _ in _event_times(y, weight))


def _minimum(z, penalty, rules, y, loss, sample_weight, fit_intercept, covariates):
    is_cox, column = isinstance(loss, Cox), np.zeros(z.shape)
    z += mkl_reference.unpenalised(column, fit_intercept and not is_cox, covariates)
    if not is_cox:
        value = mkl_reference.summed_loss(loss, np.reshape(y, z.shape), z, sample_weight)
        return mkl_reference.minimise(value + penalty, rules)
    least = least_value(y, np.ones(len(y)) if sample_weight is None else sample_weight)
    value = partial_likelihood(y, z[:, 0], sample_weight) - least
    return mkl_reference.minimise(value + penalty, rules) + least


def sparse_optimum(
    X,
    y,
    gamma,
    case,
    squared=False,
    loss=Square(),
    sample_weight=None,
    fit_intercept=False,
    covariates=None,
    penalty_factors=None,
    ridge=0.0,
    positive=False,
):
    """The minimum of `fit_sparse`'s objective. Any factors are the columns'."""
    outputs = () if isinstance(loss, Cox) else np.shape(y)[1:]
    beta = cp.Variable((X.shape[1], *outputs), nonneg=positive)
    if isinstance(case.constraint, OverlappingGroups):
        omega, rules = _latent_model(case.constraint.groups, beta, penalty_factors)
    else:
        scaled = beta if penalty_factors is None else np.diag(penalty_factors) @ beta
        norms, links = _norms_model(case, scaled)
        omega, rules, _ = _omega_model(case, norms)
        rules += links
    penalty = gamma * (cp.square(omega) if squared else omega)
    penalty += ridge * cp.sum_squares(beta) if ridge else 0
    z = cp.reshape(X @ beta, (len(X), -1), order="C")
    return _minimum(z, penalty, rules, y, loss, sample_weight, fit_intercept, covariates)


def kernel_optimum(
    case, p, grams, y, gamma, loss, sample_weight=None, fit_intercept=False, covariates=None
):
    """That of `fit_mkl`, or for p = "structured" of `fit_structured_mkl`. `case` may be None."""
    grams, gamma = mkl_reference.balanced(p, grams, gamma)
    parts, z = mkl_reference.functions(grams, y[:, :1], False)
    member = np.eye(len(grams)) if case is None or case.groups is None else case.groups
    w, t = cp.Variable(len(member), nonneg=True), cp.Variable(len(member))
    rules = [] if case is None else list(case.rules(w))
    for j, row in enumerate(member):
        entries = cp.hstack([parts[i][:, 0] for i in np.flatnonzero(row)])
        rules.append(cp.quad_over_lin(entries, w[j]) <= t[j])
    rules += [] if p in (None, "structured") else [cp.norm(w, p) <= 1]
    penalty = gamma * (cp.sum(w + t) / 2 if p == "structured" else cp.sum(t))
    return _minimum(z, penalty, rules, y, loss, sample_weight, fit_intercept, covariates)
