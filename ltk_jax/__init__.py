"""Learning the kernel, in JAX: every fit is compiled, differentiable and certified by a gap."""

from ltk_jax import constraints, kernels, losses, penalty
from ltk_jax._result import ConvergenceWarning, Result, Status

__all__ = ["ConvergenceWarning", "Result", "Status", "constraints", "kernels", "losses", "penalty"]
