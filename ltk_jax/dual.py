"""Lower bounds on each fit's optimum, with which anyone can check any solver's answer.

With Q the summed loss, every feasible c gives

    min over K of E(K) >= -Q*(-2 gamma c) - gamma max over K of c'K c.

Each function here first makes c feasible, and subtracts an allowance for rounding.
"""

from ltk_jax._continuous.bounds import continuous_lower_bound
from ltk_jax._mkl.bounds import lower_bound, structured_lower_bound
from ltk_jax._multitask.bounds import (
    kernel_task_features_lower_bound,
    task_clusters_lower_bound,
    task_features_lower_bound,
    task_mixture_lower_bound,
)
from ltk_jax._sparse.bounds import sparse_lower_bound

__all__ = [
    "continuous_lower_bound",
    "kernel_task_features_lower_bound",
    "lower_bound",
    "sparse_lower_bound",
    "structured_lower_bound",
    "task_clusters_lower_bound",
    "task_features_lower_bound",
    "task_mixture_lower_bound",
]
