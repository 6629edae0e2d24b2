"""The sets Lambda that shape the penalty Omega(beta | Lambda) and the weights of kernels.

Each lies within lambda >= 0, and favours the vectors beta with |beta| in the set.
"""

from ltk_jax._base.pytrees import static
from ltk_jax.constraints._base import Constraint
from ltk_jax.constraints._box import Box, Orthant
from ltk_jax.constraints._contiguous import Contiguous
from ltk_jax.constraints._graphs import anova_edges, chain_edges, grid_edges
from ltk_jax.constraints._groups import Groups
from ltk_jax.constraints._orders import DAG, Tree, Wedge
from ltk_jax.constraints._overlapping import OverlappingGroups
from ltk_jax.constraints._polyhedra import KWedge, Polyhedron

__all__ = [
    "DAG",
    "Box",
    "Constraint",
    "Contiguous",
    "Groups",
    "KWedge",
    "Orthant",
    "OverlappingGroups",
    "Polyhedron",
    "Tree",
    "Wedge",
    "anova_edges",
    "chain_edges",
    "grid_edges",
    "static",
]
