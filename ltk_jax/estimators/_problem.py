"""What each family of estimators hands to the steps of a fit."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._base.inputs import is_traced
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import AlphaRange, AsRidge
from ltk_jax.kernels import Kernel
from ltk_jax.operators._protocol import KernelOperator

# Where a warm start compiles a second program, iterations of less work never repay it.
WORTH_A_WARM_START = 5e7


class OutputUnits(NamedTuple):
    """Each output's own f + b is `factor` times that of the fit, plus `shift`."""

    factor: Any = 1.0
    shift: Any = 0.0

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return scores * self.factor + self.shift

    def of_result(self, result: Any) -> Any:
        """With its model in those units. Outputs lie on the last axis."""
        if not (np.ndim(self.factor) or np.ndim(self.shift)):
            return result
        fields = {name: x for name, x in vars(result).items() if x is not None}
        changes = {"intercept": self(result.intercept)}
        for name in fields.keys() & {"coef", "covariate_coef", "_linear_coef"}:
            changes[name] = fields[name] * self.factor
        for name in fields.keys() & {"_centred", "_covariate_centre"}:
            changes[name] = fields[name][0], self(fields[name][1])  # type: ignore[assignment]
        return dataclasses.replace(result, **changes)


class FittedModel(NamedTuple):
    """A frozen predictor, the result without its padding, and the estimator's own attributes."""

    predictor: Any
    result: Any
    attributes: dict[str, Any]


class PendingFit(NamedTuple):
    """A fit on some rows, with all done that does not depend on alpha.

    Attributes:
        fit, scores, alphas, as_ridge, is_smooth, along: As in `Posed`. Fits also take `max_iter`.
        finish: From a result on the host to the fitted model.
        work: The floating-point operations of an iteration. A long fit is run a few at a time.
        starts_warm: Whether a fit along a path should be given its `init`.
        for_folds: Gives a quicker problem with the same values.
    """

    fit: Callable[..., Any]
    scores: Callable[[Any, np.ndarray], Any]
    alphas: Callable[[], AlphaRange]
    finish: Callable[[Any, OutputUnits], FittedModel]
    work: float
    as_ridge: Callable[[Any, float, np.ndarray], AsRidge] | None = None
    is_smooth: bool = True
    starts_warm: bool = True
    for_folds: Callable[[], "PendingFit"] | None = None
    along: Callable[..., Any] | None = None


class Prepared(NamedTuple):
    """The choices that hold for every sample of the rows, and for every alpha.

    Attributes:
        pose: From a `Training`, and by keyword any of `tunable`, to its `PendingFit`.
        sample_rows: The most rows to choose alpha on.
        tunable: The parameters besides alpha in which a fit can be differentiated.
        alpha, rates: Where a kernel was chosen, the alpha that came with it, and its `rates`.
        held_out: Where that choice has seen too much of each row: held-out values that repeat it.
        optimism: Or the share by which to widen its held-out residuals.
        checks_alpha: Whether held-out errors may overrule that alpha.
    """

    pose: Callable[..., PendingFit]
    sample_rows: float = np.inf
    tunable: dict[str, Any] | None = None
    alpha: float | None = None
    rates: Callable[[], np.ndarray] | None = None
    held_out: Callable[[Holdout, float], HeldOut] | None = None
    optimism: float = 0.0
    checks_alpha: bool = False


class Kernels(NamedTuple):
    """An MKL estimator's kernels, on rows that are padded by `row_cycle`.

    Attributes:
        owners, labels: The view and the name of each kernel that has a weight.
        expansion: From a result, the rows that it uses and their c, to its expansion.
        terms: From a result to the terms of the expression that it learned.
        named: From a result to one with a weight and a norm for each of `owners`.
        size: The typical variance of a kernel in feature space.
        shares: What `owners` have of the variance, where the fit sees only their sum.
    """

    operator: KernelOperator
    owners: np.ndarray
    labels: Callable[[], list[str] | None]
    expansion: Callable[[Any, np.ndarray, np.ndarray], Any]
    terms: Callable[[Any], list[Kernel]] | None = None
    named: Callable[[Any], Any] = lambda result: result
    size: float = 1.0
    shares: np.ndarray | None = None


def level(result: Any, Z: np.ndarray | None) -> Any:
    """Z a + b. Unless the result is being traced it is NumPy's, which compiles nothing."""
    parts = result.intercept, result.covariate_coef
    intercept, coef = parts if is_traced(parts) else jax.tree.map(np.asarray, parts)
    return intercept if Z is None else Z @ coef + intercept
