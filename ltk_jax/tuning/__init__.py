"""Choosing gamma and the kernels' parameters, for the fit functions and the estimators alike."""

from ltk_jax.tuning._choose_kernel import ChosenKernel, choose_kernel
from ltk_jax.tuning._criteria import leave_one_out, log_marginal_likelihood
from ltk_jax.tuning._gradient import Tuned, tune, tune_estimator
from ltk_jax.tuning._paths import CrossValidation, Path, cross_validate, misclassified, path
from ltk_jax.tuning._views import view_gains

__all__ = [
    "ChosenKernel",
    "CrossValidation",
    "Path",
    "Tuned",
    "choose_kernel",
    "cross_validate",
    "leave_one_out",
    "log_marginal_likelihood",
    "misclassified",
    "path",
    "tune",
    "tune_estimator",
    "view_gains",
]
