"""Workload H and the computer survey: shared features with the square loss."""

import ltk_jax as ltk
from benchmarks import multitask
from benchmarks.harness import Peer, Workload


def _arrays(problem: multitask.Problem):
    return problem.X.reshape(problem.y.size, -1), problem.y.ravel()


def _fit(problem: multitask.Problem, tol: float, X, y):
    return ltk.fit_task_features(X, y, problem.task, problem.gamma, tol=tol)


def _workload(title: str, build, *peers: Peer) -> Workload:
    return Workload(title, build, _arrays, _fit, multitask.gap, peers)


_PEERS = Peer("SPAMS", multitask.spams, ("spams",)), Peer("NumPy FISTA", multitask.fista)

WORKLOADS = {
    "H": _workload("Trace norm, 100 tasks of 20 x 30", multitask.problem_h, *_PEERS),
    "survey": _workload(
        "Trace norm, the computer survey: 180 tasks of 8 x 14",
        multitask.survey_problem,
        *_PEERS,
        Peer("NumPy alternating", multitask.alternating),
    ),
}
WORKLOADS["H-large"] = WORKLOADS["H"].enlarged(100, "H with 10,000 tasks", peers=slice(1, None))
