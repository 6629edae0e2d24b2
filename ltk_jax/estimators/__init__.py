"""scikit-learn estimators for the four problems. What the functions call gamma is `alpha` here.

They compute in float64 where the device has it, change no JAX setting, and return NumPy arrays.
"""

from ltk_jax.estimators._continuous import ContinuousKernelClassifier, ContinuousKernelRegressor
from ltk_jax.estimators._mkl import MKLClassifier, MKLRegressor
from ltk_jax.estimators._multitask import MultiTaskClassifier, MultiTaskRegressor
from ltk_jax.estimators._sparse import StructuredSparseClassifier, StructuredSparseRegressor
from ltk_jax.estimators._survival import MKLSurvival, StructuredSparseSurvival

__all__ = [
    "ContinuousKernelClassifier",
    "ContinuousKernelRegressor",
    "MKLClassifier",
    "MKLRegressor",
    "MKLSurvival",
    "MultiTaskClassifier",
    "MultiTaskRegressor",
    "StructuredSparseClassifier",
    "StructuredSparseRegressor",
    "StructuredSparseSurvival",
]
