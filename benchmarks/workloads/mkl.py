"""Workloads A to C: multiple kernel learning on a stored stack."""

from functools import partial

import ltk_jax as ltk
from benchmarks import mkl, mkl_scipy
from benchmarks.harness import Peer, Workload


def _arrays(problem: mkl.Problem):
    return problem.grams, problem.y


def _fit(problem: mkl.Problem, tol: float, grams, y):
    loss = ltk.losses.Hinge() if problem.hinge else ltk.losses.Square()
    return ltk.fit_mkl(grams, y, problem.gamma, loss=loss, fit_intercept=problem.hinge, tol=tol)


def _workload(title: str, build, start_value: float) -> Workload:
    """`start_value` is the scaling under which the script was fastest on this problem."""
    script = Peer("SciPy SLSQP", partial(mkl_scipy.solve, start_value=start_value))
    return Workload(title, build, _arrays, _fit, mkl.gap, [script])


WORKLOADS = {
    "A": _workload("Square-loss MKL on MNIST, 128 kernels on 1,000 rows", mkl.problem_a, 3),
    "B": _workload("Hinge MKL on Sonar, 793 kernels on 146 rows", mkl.problem_b, 0.3),
    "C": _workload("Hinge MKL on Pima, 117 kernels on 538 rows", mkl.problem_c, 1),
}
