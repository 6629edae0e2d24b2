"""Kernels for `fit_mkl` without a stored stack: exact ones in tiles, or low-rank ones."""

from ltk_jax.operators._feature_map import FeatureMap, make_feature_map
from ltk_jax.operators._low_rank import LowRankKernels
from ltk_jax.operators._tiled import tiled

__all__ = ["FeatureMap", "LowRankKernels", "make_feature_map", "tiled"]
