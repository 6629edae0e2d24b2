"""The continuous fit on MNIST, against `fit_mkl` on a fine grid."""

from functools import partial

import ltk_jax as ltk
from benchmarks import continuous
from benchmarks.continuous_speed import solve_on_grid
from benchmarks.harness import Peer, Workload


def _build(scale: int = 1) -> continuous.Problem:
    return continuous.mnist(rows=500 * scale)


def _arrays(problem: continuous.Problem):
    return problem.X, problem.y


def _fit(problem: continuous.Problem, tol: float, X, y):
    return ltk.fit_continuous(problem.family(), X, y, problem.gamma, tol=tol)


def _gap(problem: continuous.Problem, answer) -> float:
    return continuous.gap(problem, answer.params, answer.weights, answer.coef)


_GRID = Peer("Our MKL on a 40 x 40 grid", partial(solve_on_grid, side=40), uses_jax=True)
_TITLE = "Two Gaussian widths on 500 MNIST images, certified over the box"

WORKLOADS = {"continuous": Workload(_TITLE, _build, _arrays, _fit, _gap, [_GRID])}
# The grid would take 51 GB.
WORKLOADS["continuous-large"] = WORKLOADS["continuous"].enlarged(
    4, "Two Gaussian widths on 2,000 images", peers=slice(0)
)
