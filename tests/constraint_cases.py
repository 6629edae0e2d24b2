"""Every kind of set, each beside its own statement for CVXPY."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse

from ltk_jax import constraints as sets


class Case(NamedTuple):
    constraint: sets.Constraint
    rules: Callable  # a CVXPY variable of weights -> its constraints
    is_cone: bool = True
    groups: np.ndarray | None = None  # (weights, coordinates), where coordinates share weights

    def norms(self, beta):
        squares = np.sum(np.reshape(beta, (len(beta), -1)) ** 2, axis=1)
        return np.sqrt(squares if self.groups is None else self.groups @ squares)

    def violation(self, weights):
        """By how much the weights miss the set."""
        w = cp.Variable(len(weights), value=np.asarray(weights))
        return max([-min(weights), *(np.max(rule.violation()) for rule in self.rules(w))])


class Decay(sets.Constraint):
    """A set from outside the package: rate * lambda_j >= lambda_{j + lag}."""

    rate: float
    lag: int = 1

    def inequalities(self, n):
        return self.rate * np.eye(n - self.lag, n) - np.eye(n - self.lag, n, self.lag), None


def shuffled_forest(n, rng, roots=2):
    parents = np.array([-1 if j < roots else rng.integers(max(0, j - 6), j) for j in range(n)])
    name = rng.permutation(n)
    shuffled = np.empty(n, int)
    shuffled[name] = np.where(parents < 0, -1, name[parents])
    return shuffled


def make_cases(n):
    """The sets on n coordinates, with n a multiple of 4."""
    rng = np.random.default_rng(0)
    parents = shuffled_forest(n, rng)
    links = np.array([(p, j) for j, p in enumerate(parents) if p >= 0])
    pairs = np.array([(i, j) for j in range(2, n) for i in rng.choice(j, 2, replace=False)])
    pairs = rng.permutation(n)[pairs]
    lower = rng.uniform(0, 1, n) * (np.arange(n) % 3 > 0)
    upper = np.where(np.arange(n) % 4 == 0, np.inf, lower + rng.uniform(0.1, 1, n))
    upper[1] = lower[1]
    finite = np.isfinite(upper)
    A = rng.normal(size=(n // 2, n))
    A -= A.mean(axis=1, keepdims=True) - 0.05
    b = A @ rng.uniform(0.5, 1.5, n) - rng.uniform(0, 0.3, n // 2)
    band = scipy.sparse.diags_array([2.0, -1.0, -0.5], offsets=[0, 1, 2], shape=(n - 2, n))
    labels = 7 * rng.permutation(np.arange(n) % (n // 3)) - 10
    member = (np.unique(labels)[:, None] == labels).astype(float)
    chain, grid = sets.chain_edges(n), sets.grid_edges((4, n // 4))

    def ordered(edges):
        return lambda w: [w[edges[:, 0]] >= w[edges[:, 1]]]

    def varies(edges, budget):
        return lambda w: [cp.norm1(w[edges[:, 0]] - w[edges[:, 1]]) <= budget]

    def k_wedge(k, sign):
        return Case(sets.KWedge(k, sign), lambda w: [sign * cp.diff(w, k) >= 0])

    return {
        "orthant": Case(sets.Orthant(), lambda w: []),
        "box": Case(
            sets.Box(lower, upper), lambda w: [w >= lower, w[finite] <= upper[finite]], False
        ),
        "wedge": Case(sets.Wedge(), ordered(chain)),
        "tree": Case(sets.Tree(parents), ordered(links)),
        "forest_dag": Case(sets.DAG(links), ordered(links)),
        "dag": Case(sets.DAG(pairs), ordered(pairs)),
        **{f"wedge{k}": k_wedge(k, (-1) ** k) for k in (1, 2, 3, 4)},
        "line": Case(sets.Contiguous(chain, 2.0), varies(chain, 2.0), False),
        "image": Case(sets.Contiguous(grid, 4.0), varies(grid, 4.0), False),
        "cone": Case(sets.Polyhedron(A), lambda w: [A @ w >= 0]),
        "polyhedron": Case(sets.Polyhedron(A, b), lambda w: [A @ w >= b], False),
        "sparse": Case(sets.Polyhedron(band, 0.1), lambda w: [band @ w >= 0.1], False),
        "group_lasso": Case(sets.Groups(labels), lambda w: [], groups=member),
        "group_wedge": Case(
            sets.Groups(labels, sets.Wedge()), lambda w: [cp.diff(w) <= 0], groups=member
        ),
        "composite_wedge": Case(
            sets.Groups(labels, sets.Wedge(), norm=1), lambda w: [cp.diff(member @ w) <= 0]
        ),
        "composite_box": Case(
            sets.Groups(labels, sets.Box(0.5, 2.0), norm=1),
            lambda w: [member @ w >= 0.5, member @ w <= 2],
            False,
        ),
        "custom": Case(Decay(0.9, lag=2), lambda w: [0.9 * w[:-2] >= w[2:]]),
    }


def vectors(n):
    """A plain vector, one with ties, one with scattered zeros, one with a zero tail, and zero."""
    rng = np.random.default_rng(1)
    plain = 2 * rng.normal(size=n)
    ties = rng.choice([-2.0, -1.0, 1.0, 2.0], n)
    return [plain, ties, ties * (rng.random(n) < 0.4), plain * (np.arange(n) < n // 3), 0 * plain]


def solve(objective, rules):
    problem = cp.Problem(objective, rules)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return problem.value


def _omega_model(case, norms):
    """Omega as a cone programme: lambda_j t_j >= norm_j^2."""
    w, t = cp.Variable(norms.shape, nonneg=True), cp.Variable(norms.shape)
    return cp.sum(w + t) / 2, [cp.SOC(w + t, cp.vstack([2 * norms, w - t])), *case.rules(w)], w


def _norms_model(case, beta):
    if case.groups is None and beta.ndim == 1:
        return beta, []
    member = np.eye(beta.shape[0]) if case.groups is None else case.groups
    norms = cp.Variable(len(member))
    parts = [cp.vec(beta[np.flatnonzero(row)], order="C") for row in member]
    return norms, [cp.norm(part) <= norms[j] for j, part in enumerate(parts)]


def reference_omega(case, beta):
    value, rules, w = _omega_model(case, case.norms(beta))
    return solve(cp.Minimize(value), rules), w.value


def reference_prox(case, v, scaling, design=None):
    """The minimum and the minimiser; with a design, of the regression on it."""
    design = np.eye(len(v)) if design is None else design
    beta = cp.Variable((design.shape[1], *v.shape[1:]))
    norms, links = _norms_model(case, beta)
    value, rules, _ = _omega_model(case, norms)
    objective = cp.Minimize(cp.sum_squares(design @ beta - v) / 2 + scaling * value)
    return solve(objective, rules + links), beta.value


def reference_dual_norm(case, u):
    beta = cp.Variable(u.shape)
    norms, links = _norms_model(case, beta)
    value, rules, _ = _omega_model(case, norms)
    return solve(cp.Maximize(cp.sum(cp.multiply(u, beta))), [value <= 1, *rules, *links])


def reference_support(case, scores, normalised):
    w = cp.Variable(len(scores), nonneg=True)
    rules = case.rules(w) + ([cp.sum(w) <= 1] if normalised else [])
    return cp.Problem(cp.Maximize(scores @ w), rules).solve(cp.HIGHS)
