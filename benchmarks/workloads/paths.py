"""Whole paths: a certified fit at each of many gammas."""

import dataclasses
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import ltk_jax as ltk
from benchmarks import mkl, sparse, sparse_peers
from benchmarks.harness import Peer, SelfTimed, Workload

_ADELIE = "ADELIE_PYTHON"


class PathProblem(NamedTuple):
    problem: Any
    gammas: np.ndarray

    def points(self) -> list:
        return [dataclasses.replace(self.problem, gamma=gamma) for gamma in self.gammas]


def _worst_gap(gap, path: PathProblem, answers) -> float:
    return max(gap(*pair) for pair in zip(path.points(), answers, strict=True))


def _sparse_problem(group_size: int) -> PathProblem:
    """E or F, from the largest useful gamma down to a hundredth of it."""
    problem = sparse.correlated_problem(group_size=group_size, run=group_size)
    return PathProblem(problem, 20 * problem.gamma * np.geomspace(1, 0.01, 100))


def _sparse_arrays(path: PathProblem):
    return path.problem.X, path.problem.y


def _fit_sparse(path: PathProblem, tol: float, X, y):
    options = {"constraint": sparse.constraint_of(path.problem), "tol": tol, "progress": False}
    return ltk.tuning.path(ltk.fit_sparse, path.gammas, X, y, **options).fits


def _celer(path: PathProblem, tol: float):
    return sparse_peers.celer_along(path.problem, path.gammas, 0.02 * tol)


def _adelie(path: PathProblem, tol: float, looseness: float) -> SelfTimed:
    """Its tolerance is on squared changes."""
    problem, script = path.problem, Path(__file__).parents[1] / "adelie_path.py"
    given = {"X": problem.X, "y": problem.y, "group_size": problem.group_size}
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "problem.npz"), Path(folder, "answer.npz")
        np.savez(source, **given, gammas=path.gammas, tol=looseness * tol**2)
        subprocess.run([os.environ[_ADELIE], "-I", script, source, target], check=True)
        with np.load(target) as found:
            answers = list(map(sparse_peers.with_residual, path.points(), found["coefs"]))
            return SelfTimed(float(found["seconds"]), answers)


def _sparse_path(title: str, group_size: int, looseness: float) -> Workload:
    peers = [
        Peer("celer_path", _celer, ("celer",)),
        Peer("adelie", partial(_adelie, looseness=looseness), setting=_ADELIE),
    ]
    build, gap = partial(_sparse_problem, group_size), partial(_worst_gap, sparse.gap)
    return Workload(title, build, _sparse_arrays, _fit_sparse, gap, peers)


def _mkl_problem(hinge: bool) -> PathProblem:
    """Breast cancer, 569 rows, with two Gaussians on each of 30 columns."""
    from sklearn.datasets import load_breast_cancer

    X, y = load_breast_cancer(return_X_y=True)
    distances = [np.subtract.outer(column, column) ** 2 for column in X.T]
    grams = np.stack([np.exp(-rate * d / d.mean()) for d in distances for rate in (0.3, 3)])
    return PathProblem(mkl.Problem(grams, 2.0 * y - 1, np.nan, hinge), np.geomspace(10, 0.1, 20))


def _mkl_arrays(path: PathProblem):
    return path.problem.grams, path.problem.y


def _fit_mkl(path: PathProblem, tol: float, grams, y):
    options = mkl.options_of(path.problem) | {"tol": tol, "progress": False}
    return ltk.tuning.path(ltk.fit_mkl, path.gammas, grams, y, **options).fits


def _cold_fits(path: PathProblem, tol: float) -> SelfTimed:
    arrays, options = jax.block_until_ready(jax.device_put(_mkl_arrays(path))), mkl.options_of
    fit = partial(ltk.fit_mkl, *arrays, tol=tol, **options(path.problem))
    return SelfTimed.of(lambda: [fit(gamma) for gamma in path.gammas])


def _mkl_path(title: str, hinge: bool) -> Workload:
    peers = [Peer("Our cold fits", _cold_fits, uses_jax=True)]
    build, gap = partial(_mkl_problem, hinge), partial(_worst_gap, mkl.gap)
    return Workload(title, build, _mkl_arrays, _fit_mkl, gap, peers)


WORKLOADS = {
    "path-lasso": _sparse_path("E at 100 gammas", 1, looseness=2e-5),
    "path-groups": _sparse_path("F at 100 gammas", 10, looseness=2e-4),
    "path-mkl": _mkl_path("Square-loss MKL at 20 gammas, 60 kernels on 569 rows", hinge=False),
    "path-hinge": _mkl_path("MKL with the hinge at 20 gammas", hinge=True),
}
