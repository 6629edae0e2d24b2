"""Small sparse regression problems, and their optima by CVXPY."""

import cvxpy as cp
import numpy as np
from constraint_cases import Case, _norms_model, _omega_model, make_cases, reference_omega
from mkl_reference import CLASSIFIERS, LOSSES, minimise, suited, summed_loss, unpenalised

from ltk_jax.constraints import OverlappingGroups

M, D = 9, 12
CASES = make_cases(D)


def problem(loss=LOSSES["square"], seed=0, m=M, d=D, outputs=(), correlation=0.3):
    """Columns that are all correlated and not centred, and targets from the first third."""
    rng = np.random.default_rng(seed)
    shared = correlation**0.5 * rng.normal(size=(m, 1))
    X = (1 - correlation) ** 0.5 * (rng.normal(size=(m, d)) + 0.3) + shared
    beta = (rng.normal(size=(*outputs, d)) * np.maximum(2 - 6 * np.arange(d) / d, 0)).T
    y = X @ beta + 0.3 * rng.normal(size=(m, *outputs)) + 0.5
    if isinstance(loss, CLASSIFIERS):
        y = np.where(y > np.quantile(y, 0.4, axis=0), 1.0, -1.0)
    return X, suited(loss, y)


def overlapping(d=D):
    """Windows of five columns, each sharing two with the next, and one group inside another."""
    groups = [list(range(start, min(start + 5, d))) for start in range(0, d - 2, 3)] + [[1, 2]]
    return Case(OverlappingGroups(groups), lambda w: [])


def optimum(
    X,
    y,
    gamma,
    case,
    squared=False,
    loss=LOSSES["square"],
    sample_weight=None,
    fit_intercept=False,
    covariates=None,
    penalty_factors=None,
    ridge=0.0,
):
    """The minimum of `fit_sparse`'s objective, and a beta that attains it."""
    beta, y = cp.Variable((X.shape[1], *np.shape(y)[1:])), np.reshape(y, (len(y), -1))
    z = cp.reshape(X @ beta, y.shape, order="C")
    z += unpenalised(y, fit_intercept, covariates)
    if isinstance(case.constraint, OverlappingGroups):
        omega, rules = _latent_model(case.constraint.groups, beta, penalty_factors)
    else:
        factors = np.ones(X.shape[1]) if penalty_factors is None else penalty_factors
        factors = factors if len(factors) == X.shape[1] else factors @ case.groups
        norms, links = _norms_model(case, np.diag(factors) @ beta)
        omega, rules, _ = _omega_model(case, norms)
        rules += links
    penalty = gamma * (cp.square(omega) if squared else omega)
    penalty += ridge * cp.sum_squares(beta) if ridge else 0
    value = minimise(summed_loss(loss, y, z, sample_weight) + penalty, rules)
    return value, beta.value


def _latent_model(groups, beta, factors):
    d = beta.shape[0]
    parts = [cp.Variable((len(group), *beta.shape[1:])) for group in groups]
    factors = np.ones(d) if factors is None else factors
    omega = total = 0
    for g, (group, part) in enumerate(zip(map(list, groups), parts, strict=True)):
        scaled = np.diag(factors[group]) @ part if len(factors) == d else factors[g] * part
        omega, total = (
            omega + cp.norm(cp.vec(scaled, order="C")),
            total + np.eye(d)[:, group] @ part,
        )
    return omega, [beta == total]


def objective_of(
    result,
    X,
    y,
    gamma,
    case,
    squared=False,
    loss=LOSSES["square"],
    sample_weight=None,
    fit_intercept=False,
):
    """The objective of a result's own arrays, with CVXPY's Omega."""
    y = np.reshape(y, (len(y), -1))
    z = np.reshape(X @ np.asarray(result.coef) + np.asarray(result.intercept), y.shape)
    omega, _ = reference_omega(case, np.asarray(result.coef))
    return summed_loss(loss, y, cp.Constant(z), sample_weight).value + gamma * omega ** (
        1 + squared
    )
