"""Learning the kernel, in JAX: every fit is compiled, differentiable and certified by a gap."""

import importlib
from types import ModuleType

from ltk_jax import constraints, dual, kernels, losses, operators, penalty, tasks, tuning
from ltk_jax._continuous.fit import fit_continuous
from ltk_jax._continuous.results import ContinuousResult, SearchResult
from ltk_jax._continuous.single import search_kernel
from ltk_jax._duality.bound import Status
from ltk_jax._duality.result import ConvergenceWarning, Result
from ltk_jax._io.saving import load, save
from ltk_jax._mkl.fit import fit_kernel, fit_mkl, fit_structured_mkl
from ltk_jax._mkl.per_target.fit import fit_mkl_per_target
from ltk_jax._mkl.per_target.results import PerTargetResult
from ltk_jax._mkl.posterior import GaussianPosterior, posterior
from ltk_jax._mkl.results import KernelResult, MKLResult
from ltk_jax._multitask.fit import fit_task_clusters, fit_task_features, fit_task_mixture
from ltk_jax._multitask.nonlinear import fit_kernel_task_features
from ltk_jax._multitask.results import (
    KernelTaskFeaturesResult,
    TaskClustersResult,
    TaskFeaturesResult,
    TaskMixtureResult,
    TaskResult,
)
from ltk_jax._multitask.transfer import fit_new_tasks
from ltk_jax._sparse.alternating import fit_sparse_alternating
from ltk_jax._sparse.bounds import max_gamma
from ltk_jax._sparse.fit import fit_sparse
from ltk_jax._sparse.results import SparseResult
from ltk_jax.operators._psd import is_psd

__all__ = [
    "ContinuousResult",
    "ConvergenceWarning",
    "GaussianPosterior",
    "KernelResult",
    "KernelTaskFeaturesResult",
    "MKLResult",
    "PerTargetResult",
    "Result",
    "SearchResult",
    "SparseResult",
    "Status",
    "TaskClustersResult",
    "TaskFeaturesResult",
    "TaskMixtureResult",
    "TaskResult",
    "constraints",
    "dual",
    "fit_continuous",
    "fit_kernel",
    "fit_kernel_task_features",
    "fit_mkl",
    "fit_mkl_per_target",
    "fit_new_tasks",
    "fit_sparse",
    "fit_sparse_alternating",
    "fit_structured_mkl",
    "fit_task_clusters",
    "fit_task_features",
    "fit_task_mixture",
    "is_psd",
    "kernels",
    "load",
    "losses",
    "max_gamma",
    "operators",
    "penalty",
    "posterior",
    "save",
    "search_kernel",
    "tasks",
    "tuning",
]


def __getattr__(name: str) -> ModuleType:
    """The modules that are slow to import wait until they are used."""
    if name in ("datasets", "estimators", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
