"""The estimators of earlier releases held their models as loose attributes. These gather them.

Each function takes the fields of a fitted estimator in a file, and gives one of today's attributes.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ltk_jax._io import old_kernels
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.intervals import Residuals
from ltk_jax._selection.probabilities import Link
from ltk_jax._selection.response import Response
from ltk_jax._selection.uncertainty import Uncertainty
from ltk_jax._selection.variance import ProcessVariance
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax.estimators._base import widest_precision
from ltk_jax.estimators._continuous import MixtureExpansion
from ltk_jax.estimators._kernel_predictor import KernelPredictor
from ltk_jax.estimators._linear_predictors import LinearPredictor, TaskPredictor
from ltk_jax.estimators._multitask_fit import typical_tasks
from ltk_jax.estimators._precomputed import StackExpansion
from ltk_jax.estimators._problem import OutputUnits

Saved = Mapping[str, Any]


def covariates(saved: Saved) -> CovariateColumns:
    found = saved.get("covariates_", CovariateColumns())
    return dataclasses.replace(found, has_intercept=bool(saved["fit_intercept"]))


def own_names(saved: Saved) -> tuple[str, ...] | None:
    return tuple(saved["feature_names_in_"]) if "feature_names_in_" in saved else None


def class_factors(saved: Saved) -> np.ndarray:
    return np.ones(len(saved["classes_"]))


def units(saved: Saved) -> OutputUnits:
    return OutputUnits()


def response(saved: Saved) -> Response:
    loss = saved["loss"]
    return Response(loss == "poisson" if isinstance(loss, str) else loss.log_link)


def _expansion(saved: Saved) -> Any:
    rows: Any = saved.get("support_vectors_")
    coef, weights = saved["dual_coef_"], saved["weights_"]
    if "family_" in saved:
        mixture = saved["family_"], saved["result_"].params, saved["result_"].weights
        reading = saved.get("column_factors_", 1.0), covariates(saved).others(rows.shape[1])
        return MixtureExpansion(*mixture, *reading, rows, coef)
    if isinstance(saved["kernels"], str):
        return StackExpansion(weights, saved["support_"], coef)
    return old_kernels.expansion(saved)


def predictor(saved: Saved) -> Any:
    if "dual_coef_" not in saved:
        given = saved["coef_"], saved["intercept_"], saved.get("importances_")
        if "tasks_" not in saved:
            return LinearPredictor(*given)
        novelty = np.r_[np.zeros(len(saved["tasks_"])), 1]
        return TaskPredictor(*given, typical_tasks(saved["result_"]), novelty)
    process, level = None, (saved["result_"].covariate_coef, saved["intercept_"])
    if "residual_rows_" in saved:
        gamma = saved["alpha_"] / (1 if saved.get("squared", True) else 2)
        process = ProcessVariance(saved["residual_rows_"], saved["residual_weights_"], gamma)
    typical = saved.get("typical_rows_")
    return KernelPredictor(_expansion(saved), covariates(saved), *level, typical, process)


def uncertainty(saved: Saved) -> Uncertainty | None:
    """A link was its knots and then its slopes. Residuals were not yet divided by their scales."""
    if "link_" in saved:
        knots, slopes = np.split(saved["link_"], [len(saved["link_"]) // 2 + 1])
        return Uncertainty(Link(knots, slopes))
    if "residuals_" not in saved:
        return None
    values, weight = saved["residuals_"], saved["residual_weights_"]
    values = values.reshape(len(values), -1)
    if "residual_rows_" in saved:
        model, every = predictor(saved), np.arange(len(weight))
        with widest_precision():
            given = model.f, model.covariates.design, Holdout(weight, weight, every, every)
            values = values / np.sqrt(1 + model.process.held_out(*given))[:, None]
    return Uncertainty(Residuals(values, weight, response(saved).log_link))
