"""Learning the kernel, in JAX: every fit is compiled, differentiable and certified by a gap."""

from ltk_jax import constraints, dual, kernels, losses, penalty
from ltk_jax._kernel_results import KernelResult, MKLResult
from ltk_jax._mkl import fit_kernel, fit_mkl
from ltk_jax._psd import is_psd
from ltk_jax._result import ConvergenceWarning, Result, Status

__all__ = [
    "ConvergenceWarning",
    "KernelResult",
    "MKLResult",
    "Result",
    "Status",
    "constraints",
    "dual",
    "fit_kernel",
    "fit_mkl",
    "is_psd",
    "kernels",
    "losses",
    "penalty",
]
