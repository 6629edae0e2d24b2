"""Kernels without a stored matrix: exact ones in tiles, low-rank ones, or low-rank plus blocks."""

from ltk_jax._leaves.partition import Partition
from ltk_jax.operators._blocked import BlockedKernel, blocked, make_partition
from ltk_jax.operators._feature_map import FeatureMap, make_feature_map
from ltk_jax.operators._low_rank import LowRankKernels
from ltk_jax.operators._tiled import tiled

__all__ = [
    "BlockedKernel",
    "FeatureMap",
    "LowRankKernels",
    "Partition",
    "blocked",
    "make_feature_map",
    "make_partition",
    "tiled",
]
