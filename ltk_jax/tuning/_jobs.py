"""The one interface that tuning needs of a model and its data, and its form for a fit function."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base.compiling import is_eager
from ltk_jax._base.inputs import as_float, cast
from ltk_jax._duality.continuation import Continuation
from ltk_jax._duality.risk import make_risk
from ltk_jax._selection.holdout import Holdout, read_groups
from ltk_jax._sparse.arguments import sparse_arguments
from ltk_jax._sparse.fit import fit_sparse
from ltk_jax._sparse.matrices import as_sparse, is_sparse
from ltk_jax._sparse.path import fits_along
from ltk_jax.kernels._rows import is_narrowed
from ltk_jax.losses import Cox, Loss, Square
from ltk_jax.operators import BlockedKernel

Error = Callable[[Any, Any], Any]
# For each row, its weight in the fit and its weight in the validation error.
Weights = tuple[np.ndarray, np.ndarray]


class Job(abc.ABC):
    """Rows are held out by a weight of zero, so every fold has the same shapes."""

    y: np.ndarray
    weight: np.ndarray
    loss: Loss
    # What each fold should have its share of: the tasks, or else the classes.
    strata: np.ndarray | None
    groups: Any

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @abc.abstractmethod
    def fits(self, gammas: Sequence[float]) -> Iterator[Any]:
        """The fit to all the rows at each gamma, each started from the one before."""

    @abc.abstractmethod
    def scores(self, gammas: Sequence[float], fold: Weights) -> Iterator[jax.Array]:
        """The values at every row of such fits on one fold."""

    def folds(self, cv: Any) -> list[Weights]:
        m, strata, weight = len(self.y), self.strata, self.weight
        labels = np.unique(np.zeros(m) if strata is None else strata, return_inverse=True)[1]
        labels *= labels.max() + 1 < m  # Rows that are each a stratum could not be held out.
        ranks = np.random.default_rng(0).permutation(m)
        holdout = Holdout(weight, weight, labels, ranks, read_groups(self.groups, m))
        if not (folds := holdout.split_by(cv, self.y if strata is None else strata).folds()):
            raise ValueError("cv must give folds whose two parts each have rows of some weight.")
        return [(weight * x.fitted, weight * np.bincount(x.rows, minlength=m)) for x in folds]

    def mean_error(self, scores: jax.Array, held_out: np.ndarray, error: Error | None) -> jax.Array:
        y = self.y.astype(scores.dtype)
        errors = jnp.asarray(
            error(y, scores) if error else losses(self.loss, y, scores, self.weight)
        )
        if errors.shape[:1] != held_out.shape:
            raise ValueError(
                f"error(y, z) must give a value for each of the {len(held_out)} rows, not shape "
                f"{errors.shape}. Leave the mean out: it is taken over the held-out rows."
            )
        share = (held_out / held_out.sum()).astype(scores.dtype)
        return jnp.sum(share * errors.reshape(len(share), -1).sum(axis=1), where=share > 0)


def losses(loss: Loss, y: Any, z: Any, weight: np.ndarray) -> Any:
    """Each row's. Under Cox's loss, rows weigh in each other's risk sets."""
    return loss(y, z, weight / weight[weight > 0].mean()) if isinstance(loss, Cox) else loss(y, z)


def _on_device(given: Any, name: str) -> Any:
    """Once for all the fits; unless each must centre the columns before it narrows them."""
    array = as_float(given, name)
    if name == "X" and array.size and is_narrowed(given, array.dtype):
        wide = cast(given, name, np.float64)
        low, high = wide.min(axis=0), wide.max(axis=0)
        if np.any((low < high) & (high - low < np.maximum(low, -high))):
            return given
    return array


def strata_of(y: np.ndarray, classifies: bool, task: Any) -> np.ndarray | None:
    if task is not None:
        return np.asarray(task)
    return np.unique(y, axis=0, return_inverse=True)[1].ravel() if classifies else None


class FunctionJob(Job):
    """Any function with the arguments `y`, `gamma`, `sample_weight` and `init`."""

    def __init__(self, fit: Any, data: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.groups = options.pop("groups", None)
        signature = inspect.signature(fit) if callable(fit) else inspect.Signature()
        parameters = signature.parameters
        if not {"y", "gamma", "sample_weight", "init"} <= set(parameters):
            raise ValueError(
                "model must be an estimator from ltk_jax.estimators, such as MKLRegressor(), or a "
                f"fit function, such as ltk_jax.fit_mkl, not {fit!r}."
            )
        given = signature.bind_partial(*data, **options).arguments
        if "y" not in given or "gamma" in given or "init" in given:
            raise ValueError(
                "Give the fit's arguments up to gamma, y among them, and the others by keyword. "
                "gamma and init are set for each fit."
            )
        self.inputs = [name for name in ("gram", "grams", "X", "task") if name in given]
        for name in {"gram", "grams", "X"} & set(given):
            if isinstance(given[name], np.ndarray | list):
                given[name] = _on_device(given[name], name)
            elif is_sparse(given[name]) and getattr(fit, "func", fit) is fit_sparse:
                given[name] = as_sparse(given[name])
        self.fit, self.given = fit, given
        # What a `functools.partial` has bound shows as a default.
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.settings = defaults | given
        self.loss = self.settings.get("loss", Square())

    @functools.cached_property
    def y(self) -> np.ndarray:  # type: ignore[override]
        return np.asarray(cast(self.given["y"], "y", np.float64))

    @functools.cached_property
    def weight(self) -> np.ndarray:  # type: ignore[override]
        weight = self.settings.get("sample_weight")
        risk, _ = make_risk(self.y, len(self.y), np.float64, self.loss, weight, False)
        return np.asarray(risk.weight[:, 0])

    @functools.cached_property
    def strata(self) -> np.ndarray | None:  # type: ignore[override]
        return strata_of(self.y, self.loss.classifies, self.given.get("task"))

    def _fits(self, gammas: Sequence[float], **changes: Any) -> Iterator[Any]:
        fit = functools.partial(self.fit, **self.given | changes)
        if fit.func is fit_sparse and not fit.args and is_eager():
            settings = {x: value for x, value in (self.settings | changes).items() if x != "init"}
            stopping = settings.pop("tol"), settings.pop("max_iter")
            return fits_along(sparse_arguments(gamma=1.0, **settings), gammas, *stopping)
        return Continuation().along(gammas, lambda gamma, init: fit(gamma=gamma, init=init))

    def fits(self, gammas: Sequence[float]) -> Iterator[Any]:
        return self._fits(gammas)

    def scores(self, gammas: Sequence[float], fold: Weights) -> Iterator[jax.Array]:
        inputs = [self.given[name] for name in self.inputs]
        more = {x: self.settings[x] for x in ["covariates"] if self.settings.get(x) is not None}
        fits = self._fits(gammas, sample_weight=fold[0])
        if isinstance(gram := self.given.get("gram"), BlockedKernel):
            return (gram.predict(result, gram._rows, **more) for result in fits)
        return (result.predict(*inputs, **more) for result in fits)


def is_estimator(model: Any) -> bool:
    """Told by a method, so that a fit function does not load scikit-learn."""
    return hasattr(model, "_prepare") and not isinstance(model, type)


def make_job(model: Any, data: tuple[Any, ...], options: dict[str, Any]) -> Job:
    if not is_estimator(model):
        return FunctionJob(model, data, options)
    from ltk_jax.tuning._estimator_job import EstimatorJob

    return EstimatorJob(model, data, options)
