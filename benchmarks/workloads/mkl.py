"""Workloads A to C: multiple kernel learning on a stored stack."""

from functools import partial

import ltk_jax as ltk
from benchmarks import mkl, mkl_scipy
from benchmarks.harness import Peer, Workload


def _arrays(problem: mkl.Problem):
    return problem.grams, problem.y


def _fit(problem: mkl.Problem, tol: float, grams, y):
    return ltk.fit_mkl(grams, y, problem.gamma, tol=tol, **mkl.options_of(problem))


def _workload(title: str, build, whole: dict, in_rounds: dict) -> Workload:
    """The two dicts hold the settings under which each script was fastest on this problem."""
    peers = [
        Peer("SciPy SLSQP", partial(mkl_scipy.solve, **whole)),
        Peer("SciPy SLSQP on working sets", partial(mkl_scipy.solve_on_working_sets, **in_rounds)),
    ]
    return Workload(title, build, _arrays, _fit, mkl.gap, peers)


WORKLOADS = {
    "A": _workload(
        "Square-loss MKL on MNIST, 128 kernels on 1,000 rows",
        mkl.problem_a,
        whole={"start_value": 3},
        in_rounds={"start_value": 0.3, "size": 20},
    ),
    "B": _workload(
        "Hinge MKL on Sonar, 793 kernels on 146 rows",
        mkl.problem_b,
        whole={"start_value": 0.3},
        in_rounds={"start_value": 0.1, "size": 35},
    ),
    "C": _workload(
        "Hinge MKL on Pima, 117 kernels on 538 rows",
        mkl.problem_c,
        whole={"start_value": 1},
        in_rounds={"start_value": 1, "size": 30},
    ),
}
# Only the script on working sets can cope with so many kernels.
WORKLOADS |= {
    f"{name}-large": WORKLOADS[name].enlarged(
        scale, f"{name} with {scale} times the kernels", peers=slice(1, None)
    )
    for name, scale in (("A", 3), ("B", 10), ("C", 10))
}
