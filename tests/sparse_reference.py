"""Small sparse regression problems, and their optima by CVXPY."""

import cvxpy as cp
import numpy as np
from constraint_cases import _norms_model, _omega_model, make_cases, reference_omega
from mkl_reference import CLASSIFIERS, LOSSES, minimise, summed_loss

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
    return X, y


def optimum(
    X, y, gamma, case, squared=False, loss=LOSSES["square"], sample_weight=None, fit_intercept=False
):
    """The minimum of `fit_sparse`'s objective, and a beta that attains it."""
    beta, y = cp.Variable((X.shape[1], *np.shape(y)[1:])), np.reshape(y, (len(y), -1))
    z = cp.reshape(X @ beta, y.shape, order="C")
    if fit_intercept:
        z = z + np.ones((len(y), 1)) @ cp.Variable((1, y.shape[1]))
    norms, links = _norms_model(case, beta)
    omega, rules, _ = _omega_model(case, norms)
    penalty = cp.square(omega) if squared else omega
    value = minimise(summed_loss(loss, y, z, sample_weight) + gamma * penalty, rules + links)
    return value, beta.value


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
