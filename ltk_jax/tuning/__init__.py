"""Choosing gamma and the kernels' parameters, for the fit functions and the estimators alike."""

from ltk_jax.tuning._gradient import Tuned, tune, tune_estimator
from ltk_jax.tuning._leave_one_out import leave_one_out
from ltk_jax.tuning._paths import CrossValidation, Path, cross_validate, misclassified, path

__all__ = [
    "CrossValidation",
    "Path",
    "Tuned",
    "cross_validate",
    "leave_one_out",
    "misclassified",
    "path",
    "tune",
    "tune_estimator",
]
