"""What the task fits take: task kernels, sets of D, and rows from a matrix of outputs.

Every task kernel built here has a mean diagonal of 1, like all ones and the identity, so that
they compete fairly in a mixture. Bad values raise `ValueError`, or give NaN under a trace.
"""

from ltk_jax.tasks._indices import from_outputs
from ltk_jax.tasks._kernels import cluster_kernel, descriptor_kernel, graph_kernel, product_kernels
from ltk_jax.tasks._sets import CommonAndIndependent, EigenvalueBounds, Schatten

__all__ = [
    "CommonAndIndependent",
    "EigenvalueBounds",
    "Schatten",
    "cluster_kernel",
    "descriptor_kernel",
    "from_outputs",
    "graph_kernel",
    "product_kernels",
]
