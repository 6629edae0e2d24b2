"""Calling a fit so that Ctrl-C can stop it, and so that scikit-learn's filters see its warning."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from sklearn import exceptions

from ltk_jax._base.inputs import is_traced, warn
from ltk_jax._base.progress import progress_bar
from ltk_jax._duality import result as results
from ltk_jax._duality.bound import Status
from ltk_jax._selection.training import Posed
from ltk_jax.estimators._problem import PendingFit
from ltk_jax.losses import Loss

# A compiled call cannot be interrupted, so one is given a few seconds' floating-point operations.
_WORK_OF_A_CALL = 1e11
_FEWEST_ITERATIONS = 4
# The factors by which a chosen alpha may be raised, to bring a certificate within reach.
_RAISES = 4.0 ** np.arange(10)


class EstimatorConvergenceWarning(results.ConvergenceWarning, exceptions.ConvergenceWarning):
    """An estimator's fit stopped before its gap reached `tol`."""


def on_host(tree: Any) -> Any:
    """With NumPy arrays of their own for leaves."""
    return jax.tree.map(np.array, tree)


def fit_bar(total: int | None, description: str, unit: str, progress: bool) -> Any:
    """A bar that waits for longer than compiling takes, and clears itself."""
    return progress_bar(total, description, progress, unit=unit, delay=10, leave=False)


@contextlib.contextmanager
def reporting(description: str, progress: bool) -> Iterator[Callable[[float], Any]]:
    """Such a bar, as a function of the share of the work that is done."""
    with fit_bar(100, description, "%", progress) as bar:
        yield lambda share: bar.update(int(100 * share) - bar.n)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the functions' warning, which `warn_if_short` replaces."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit stopped", results.ConvergenceWarning)
        yield


def _most(field: Any) -> Any:
    """A result may hold a fit for each class."""
    return np.max(np.asarray(field))


def _joined(earlier: Any, later: Any) -> Any:
    """The later result, with the iterations and any history of both."""
    done = int(_most(earlier.n_iter))
    histories = {
        name: np.concatenate([np.asarray(getattr(earlier, name))[:done], getattr(later, name)])
        for name in vars(later)
        if name.endswith("_history")
    }
    n_iter = np.asarray(later.n_iter) + np.int32(done)
    return dataclasses.replace(later, n_iter=n_iter, **histories)


def in_steps(fit: Callable[..., Any], init: Any, work: float, most: Any, progress: bool) -> Any:
    """`fit(init=, max_iter=)` for up to `most` iterations, with no warning if it stops short."""
    steps = max(_FEWEST_ITERATIONS, int(_WORK_OF_A_CALL / max(work, 1)))
    with quietly():
        if not isinstance(most, int | np.integer) or steps >= most:
            return fit(init=init, max_iter=most)
        with fit_bar(None, "Fitting", "iteration", progress) as bar:
            result = fit(init=init, max_iter=steps)
            if is_traced(result):
                return fit(init=init, max_iter=most)
            while (
                _most(result.status) == Status.MAX_ITER
                and 0 < (done := int(_most(result.n_iter))) < most
            ):
                bar.set_postfix(gap=f"{_most(result.gap):.1e}", refresh=False)
                bar.update(done - bar.n)
                later = fit(init=result, max_iter=min(steps, most - done))
                # Starting again costs an interior-point method its place, which longer runs repay.
                steps *= 1 if _most(later.gap) < _most(result.gap) / 4 else 2
                if not _most(later.n_iter):
                    return _joined(result, later)
                result = _joined(result, later)
            return result


def warn_if_short(result: Any, name: str) -> None:
    if not is_traced(result) and (status := Status(int(_most(result.status)))):
        cure = {Status.MAX_ITER: "max_iter", Status.MAX_KERNELS: "max_kernels"}
        advice = f"Raise {cure.get(status, 'tol or alpha')}."
        advice = results.SEPARATED if status == Status.SEPARATED else advice
        warn(
            f"{name} stopped with status {status.name} at a relative gap of "
            f"{_most(result.gap):.2g}. {advice}",
            EstimatorConvergenceWarning,
        )


@dataclasses.dataclass(frozen=True)
class Solver:
    """An estimator's name, and its options for a fit."""

    name: str
    loss: Loss
    tol: Any
    max_iter: Any
    progress: bool

    def __call__(
        self, problem: PendingFit, alpha: Any, weight: np.ndarray, init: Any = None
    ) -> Any:
        warn_if_short(result := self._quietly(problem, alpha, weight, self.tol, init), self.name)
        return result

    def _quietly(self, problem: PendingFit, alpha: Any, weight: Any, tol: Any, init: Any) -> Any:
        fit = functools.partial(problem.fit, alpha, weight, tol=tol)
        init = init if problem.starts_warm else None
        return in_steps(fit, init, problem.work, self.max_iter, self.progress)

    def within_precision(self, problem: PendingFit, alpha: float, weight: Any) -> tuple[float, Any]:
        """Data with no noise ask for an alpha so small that rounding leaves no certificate.

        So a chosen alpha is raised until the default `tol` is within reach. Returns it and the fit.
        """
        for raised in alpha * _RAISES[: None if self.tol is None else 1]:
            result = self._quietly(problem, raised, weight, self.tol, None)
            if not np.any(np.asarray(result.status) == Status.STALLED):
                warn_if_short(result, self.name)
                return float(raised), result
        return alpha, self(problem, alpha, weight)

    def posed(self, problem: PendingFit) -> Posed:
        """For held-out values, whose fits may stop short without a warning."""
        problem = problem.for_folds() if problem.for_folds else problem
        fit = functools.partial(self._quietly, problem)
        given = problem.alphas, problem.as_ridge, problem.is_smooth
        along = problem.along and functools.partial(self._quietly_along, problem.along)
        return Posed(fit, problem.scores, self.loss, *given, along)

    def _quietly_along(self, along: Callable[..., Any], *arguments: Any) -> Iterator[Any] | None:
        """Warnings are off while a fit is computed, and not while the caller holds it."""
        fits = along(*arguments, max_iter=self.max_iter)
        return fits and iter(quietly()(functools.partial(next, fits, None)), None)
