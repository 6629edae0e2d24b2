"""Learning the kernel, in JAX: every fit is compiled, differentiable and certified by a gap."""

from ltk_jax import constraints, dual, kernels, losses, penalty
from ltk_jax._continuous.fit import fit_continuous
from ltk_jax._continuous.results import ContinuousResult, SearchResult
from ltk_jax._continuous.single import search_kernel
from ltk_jax._kernel_results import KernelResult, MKLResult
from ltk_jax._mkl import fit_kernel, fit_mkl
from ltk_jax._psd import is_psd
from ltk_jax._result import ConvergenceWarning, Result, Status

__all__ = [
    "ContinuousResult",
    "ConvergenceWarning",
    "KernelResult",
    "MKLResult",
    "Result",
    "SearchResult",
    "Status",
    "constraints",
    "dual",
    "fit_continuous",
    "fit_kernel",
    "fit_mkl",
    "is_psd",
    "kernels",
    "losses",
    "penalty",
    "search_kernel",
]
