"""Workloads D to G: sparse regression with the square loss."""

from functools import partial

import jax

import ltk_jax as ltk
from benchmarks import sparse, sparse_peers
from benchmarks.harness import Peer, Workload


def _arrays(problem: sparse.Problem):
    return problem.X, problem.y


def _fit(problem: sparse.Problem, tol: float, X, y):
    constraint = sparse.constraint_of(problem)
    if X.ndim == 2:
        return ltk.fit_sparse(X, y, problem.gamma, constraint, tol=tol)
    return _fit_trials(X, y, problem.gamma, constraint, tol)


@jax.jit
def _fit_trials(X, y, gamma, constraint, tol):
    """`vmap` over the trials: on a CPU 20 at a time, which stay in the cache."""

    def fit(trial):
        return ltk.fit_sparse(*trial, gamma, constraint, tol=tol)

    return jax.lax.map(fit, (X, y), batch_size=20 if jax.default_backend() == "cpu" else len(X))


def _workload(title: str, build, *peers: Peer) -> Workload:
    return Workload(title, build, _arrays, _fit, sparse.gap, peers)


def _skglm(looseness: float) -> Peer:
    return Peer("skglm", partial(sparse_peers.skglm, looseness=looseness), ("skglm",))


def _cvxpy(looseness: float) -> Peer:
    solve = partial(sparse_peers.cvxpy, looseness=looseness)
    return Peer("CVXPY, Clarabel", solve, ("cvxpy", "clarabel"))


_CELER = Peer("celer", partial(sparse_peers.celer, looseness=0.1), ("celer",))
_FISTA = Peer("NumPy FISTA", sparse_peers.fista)

WORKLOADS = {
    "D": _workload("Wedge regression, 200 x 1,000", sparse.problem_d, _cvxpy(0.1), _FISTA),
    "E": _workload("Lasso, 500 x 5,000", sparse.correlated_problem, _CELER, _skglm(5)),
    "F": _workload(
        "Group Lasso, 500 x 5,000 in groups of 10",
        partial(sparse.correlated_problem, group_size=10, run=10),
        _CELER,
        _skglm(10),
    ),
    "G": _workload(
        "Noiseless recovery with the wedge, 200 trials of 25 x 100", sparse.problem_g, _cvxpy(0.3)
    ),
}
WORKLOADS |= {
    "D-large": WORKLOADS["D"].enlarged(10, "D at 2,000 x 10,000", peers=slice(1, None)),
    "E-large": WORKLOADS["E"].enlarged(5, "E at 2,500 x 25,000"),
    "F-large": WORKLOADS["F"].enlarged(5, "F at 2,500 x 25,000"),
    "G-large": WORKLOADS["G"].enlarged(10, "G with 2,000 trials"),
}
