"""Parts of results and banks that earlier releases held in another form, from a file's fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax._multitask.feature_kernel import FeatureKernel
from ltk_jax.kernels._bank import _Part


def feature_kernel(saved: Mapping[str, Any]) -> FeatureKernel:
    """D was held whole. Only a result with clusters lacked its eigenpairs."""
    if "features" in saved:
        values, axes, floor = saved["importances"], saved["features"], 0 * saved["gap"]
    else:
        values, axes = np.linalg.eigh(-np.nan_to_num(saved["feature_kernel"]))
        values, axes, floor = np.maximum(-values, 0), axes.mT, saved["within"]
    return FeatureKernel.of(*map(namespace(saved["feature_kernel"]).asarray, (values, axes, floor)))


def bank_parts(saved: Mapping[str, Any]) -> tuple[_Part]:
    """All of a bank's views had the same kernels."""
    fields: Any = map(saved.get, ("views", "kernels", "distance_factors", "row_statistics"))
    return (_Part(*fields),)
