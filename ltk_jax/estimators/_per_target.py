"""`MKLRegressor(per_target=True)`: its kernels, and its fit in batches of targets."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from ltk_jax._mkl.per_target.candidates import CANDIDATES_PER_KERNEL
from ltk_jax._mkl.per_target.fit import N_GAMMAS, scored_fit
from ltk_jax._mkl.per_target.results import PerTargetResult
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _padding, _precomputed, _solving
from ltk_jax.estimators._base import distinct
from ltk_jax.estimators._expansion import KernelRegressor, RowFunction
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.estimators._mkl_model import MKLModel
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._training import Training
from ltk_jax.estimators._views import ScaledViews, one_by_one, unit_variance_factors, weighted_gram
from ltk_jax.kernels import Gaussian, Linear
from ltk_jax.kernels._kinds import Kind
from ltk_jax.operators._stored import StoredKernels

# A fit holds this many arrays that are shaped like a batch of y, and this many kernels' worth.
_COPIES_OF_Y, _MATRICES = 20, 10
# A batch repeats the eigendecompositions, which this many targets for each row outweigh.
_TARGETS_FOR_A_ROW, _FEWEST_TARGETS = 8, 16
# Each view's kernel is chosen on a sample, and intervals come from another.
_CHOOSING_ROWS, _CHOOSING_TARGETS, _RESIDUAL_ROWS = 384, 256, 512
_OFFERED = Linear(), Gaussian([0.25, 1.0, 4.0])
# Another kernel must beat the linear one by this much log evidence, and this much for each target.
_MARGIN, _MARGIN_FOR_A_TARGET = 3.0, 0.25
_TARGETS_FIRST = "weights", "gamma", "shares"


@dataclasses.dataclass(frozen=True)
class TargetKernels:
    """Kernel j is `factors`[j] times `kinds`[j], on the view `owners`[j]."""

    views: ScaledViews
    kinds: tuple[Kind, ...]
    owners: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, views: ScaledViews, kinds: Any) -> Self:
        kinds, count = on_host(one_by_one(kinds)), len(views.names)
        owners = np.repeat(np.arange(count), len(kinds))
        return cls(views, kinds * count, owners, np.ones(len(owners)))

    def take(self, chosen: np.ndarray) -> Self:
        kinds = tuple(self.kinds[j] for j in chosen)
        return type(self)(self.views, kinds, self.owners[chosen], self.factors[chosen])

    def kernel_to(self, j: int, Z: np.ndarray) -> RowFunction:
        read, kind = functools.partial(self.views.read, view=self.owners[j]), self.kinds[j]
        right, factor = jax.device_put(read(Z)), self.factors[j : j + 1]
        if isinstance(kind, Linear):  # NumPy spares a program for each view.
            return lambda X: factor * read(X) @ np.asarray(right).T
        return lambda X: np.asarray(weighted_gram((kind,), factor, read(X), right))

    def grams(self, X: np.ndarray) -> np.ndarray:
        found = np.empty((len(self.kinds), len(X), len(X)))
        for j, gram in enumerate(found):
            gram[:] = _padding.in_batches(self.kernel_to(j, X), X)
        return found


def _times(kernel: RowFunction, X: np.ndarray, coef: np.ndarray) -> np.ndarray:
    return _padding.in_batches(lambda batch: kernel(batch) @ coef, X)


def _by_target(result: PerTargetResult) -> Iterator[tuple[str, Any]]:
    """Each array that has an axis over the targets, with that axis last."""
    for name, value in vars(result).items():
        if name not in ("n_iter", "dual_coef", "_covariate_centre") and value is not None:
            yield name, np.asarray(value).T if name in _TARGETS_FIRST else np.asarray(value)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PerTargetModel(MKLModel, KernelRegressor):
    """With `per_target` off it changes nothing."""

    per_target: bool = False

    @property
    def _is_per_target(self) -> bool:
        """Whether the fitted model is."""
        return np.ndim(self.weights_) == 2

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        if not self._flag("per_target"):
            return super()._read_y(y, sample_weight)
        y = _targets.read_responses(y, (np.float64, np.float32))
        return y, _targets.read_sample_weight(sample_weight, len(y))

    def _prepare(self, training: Training) -> None:
        if self.per_target:
            raise ValueError("per_target=True chooses each target's alpha itself: just call fit.")
        super()._prepare(training)

    def _fit_training(self, training: Training, alpha: float | None) -> None:
        if not self.per_target:
            return super()._fit_training(training, alpha)
        plain = {"p": 1, "constraint": None, "squared": True, "n_components": None}
        changed = [name for name, value in plain.items() if getattr(self, name) != value]
        if changed := changed + ["loss"] * (not self._has_square_loss()):
            raise ValueError(
                f"per_target=True is exact ridge regression: leave {changed[0]} at its default."
            )
        y = training.y.reshape(len(training.y), -1)
        # A few targets tell a repeated row from a replicate.
        rows = training._replace(y=y[:, :_FEWEST_TARGETS].astype(float)).pooled()
        grams = self._target_grams(rows, y)
        result = self._in_batches(grams, rows, y, alpha)
        _solving.warn_if_short(result, type(self).__name__)

        self.alpha_, self.weights_, outputs = result.gamma, result.weights, training.y.shape[1:]
        owners = np.arange(len(grams)) if self._is_precomputed else self._target_kernels_.owners
        self.view_weights_, self.view_shares_ = (
            {name: x[:, owners == view].sum(axis=1) for view, name in enumerate(self.view_names_)}
            for x in (result.weights, result.shares)
        )
        self._keep_expansion(rows, result, keep_rows=not self._is_precomputed)
        self.dual_coef_ = self.dual_coef_.reshape(-1, *outputs)
        self._residuals_ = self._residuals_.reshape(-1, *outputs)
        self._report(result)
        self.intercept_ = result.intercept.reshape(outputs)[()]

    def _batch_size(self, n: int, m: int, k: int) -> int:
        """How many targets to fit at once. Nothing large has been allocated yet."""
        fixed = 8 * m * ((3 * n + _MATRICES) * m + 2 * CANDIDATES_PER_KERNEL * n * N_GAMMAS)
        each = 8 * _COPIES_OF_Y * m
        self._require(fixed + each * min(k, _FEWEST_TARGETS), f"{n:,} kernels of {m:,} rows")
        most = int(
            min(
                (budget_in_bytes(self.memory_budget) - fixed) / each,
                _TARGETS_FOR_A_ROW * max(m, 512),
            )
        )
        return -(-k // -(-k // most))

    def _target_grams(self, training: Training, y: np.ndarray) -> jax.Array:
        """The kernels. Rows are not padded: eigendecompositions are slow at round sizes."""
        (m, k), self.storage_ = y.shape, "stored"
        if self._is_precomputed:
            self._batch_size(training.X.shape[2], m, k)
            self._check_stack(training)
            self.weight_names_ = list(self.view_names_)
            return _precomputed.on_rows(training.X, np.arange(m))
        self._scale_views(training, columns := self._coded_views())
        chooses = self.kernels is None and len(columns) > 1
        kernels = TargetKernels.of(self._views_, _OFFERED if chooses else self._kinds())
        self._batch_size(len(columns) if chooses else len(kernels.kinds), m, k)
        kernels = self._one_for_each_view(kernels, training, y) if chooses else kernels
        grams = jax.device_put(kernels.grams(training.X))
        if self._flag("scale"):
            factors = unit_variance_factors(StoredKernels(grams), training.weight)
            grams, kernels = (
                grams * factors[:, None, None],
                dataclasses.replace(kernels, factors=np.array(factors)),
            )
        self._target_kernels_, pairs = kernels, zip(kernels.owners, kernels.kinds, strict=True)
        self.weight_names_ = distinct(f"{self.view_names_[v]}: {x._labels()[0]}" for v, x in pairs)
        return grams

    def _scored(self, grams: Any, training: Training, y: np.ndarray, alpha: Any) -> Any:
        options = training.weight, self._flag("fit_intercept"), self._covariates_(training.X)
        return scored_fit(grams, y.astype(grams.dtype, copy=False), alpha, None, *options, self.tol)

    def _one_for_each_view(self, offered: TargetKernels, training: Training, y: np.ndarray) -> Any:
        """The kernel under which that view alone makes the targets likeliest."""
        rows = training.sample(self._strata(training), _CHOOSING_ROWS)
        targets = np.random.default_rng(0).permutation(y.shape[1])[:_CHOOSING_TARGETS]
        sample, y = training.take(rows), y[np.ix_(rows, targets)]
        grams = (
            jax.device_put(offered.take(np.array([j])).grams(sample.X))
            for j in range(len(offered.kinds))
        )
        heights = [np.sum(np.asarray(self._scored(x, sample, y, None).log_evidence)) for x in grams]
        table = np.reshape(heights, (len(self.view_names_), -1))
        table[:, 0] += _MARGIN + _MARGIN_FOR_A_TARGET * len(targets)
        return offered.take(table.argmax(axis=1) + table.shape[1] * np.arange(len(table)))

    def _in_batches(self, grams: jax.Array, training: Training, y: np.ndarray, alpha: Any) -> Any:
        """The result on the host. It also keeps some rows' leave-one-out residuals."""
        (m, k), whole = y.shape, dict[str, np.ndarray]()
        size, rows = (
            self._batch_size(len(grams), m, k),
            training.sample(self._strata(training), _RESIDUAL_ROWS),
        )
        self._residuals_ = np.empty((len(rows), k), y.dtype)
        self._residual_weights_ = training.weight[rows]
        with _solving.fit_bar(k, "Fitting", "target", self._flag("progress")) as bar:
            for start in (min(start, k - size) for start in range(0, k, size)):
                some = slice(start, start + size)
                result, *search = self._scored(grams, training, y[:, some], alpha)
                for name, value in _by_target(result):
                    if name not in whole:
                        whole[name] = np.empty((*value.shape[:-1], k), value.dtype)
                    whole[name][..., some] = value
                candidate, place, _, slack = map(np.asarray, search)
                errors = (
                    whole["coef"][rows, some] * whole["gamma"][some] / training.weight[rows, None]
                )
                self._residuals_[:, some] = errors / np.maximum(
                    slack[candidate, rows[:, None], place], 1e-9
                )
                bar.update(start + size - bar.n)
        fields: Any = {name: x.T if name in _TARGETS_FIRST else x for name, x in whole.items()}
        if "covariate_coef" in fields:
            fields["_covariate_centre"] = (
                np.zeros(len(fields["covariate_coef"])),
                fields["intercept"],
            )
        fields |= {"dual_coef": fields["coef"], "n_iter": np.asarray(result.n_iter)}
        return PerTargetResult(**fields)

    def _target_parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each kernel's view, and its part of f."""
        coef = self.dual_coef_.reshape(len(self.dual_coef_), -1)
        for j in np.flatnonzero(self.weights_.any(axis=0)).tolist():
            if X.ndim == 3:
                view, part = j, X[:, self.support_, j] @ coef
            else:
                kernels, Z = self._target_kernels_, self.support_vectors_
                view, part = int(kernels.owners[j]), _times(kernels.kernel_to(j, Z), X, coef)
            part *= self.weights_[:, j]
            yield view, part.reshape(len(X), *self.dual_coef_.shape[1:])

    def _parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return self._target_parts(X) if self._is_per_target else super()._parts(X)

    def learned_kernel(self, X: Any, Z: Any = None) -> np.ndarray:
        """The kernel that the fit chose, between the rows X and Z, unless it is `per_target`."""
        if self.__sklearn_is_fitted__() and self._is_per_target:
            raise ValueError("With per_target=True each target has its own kernel: see weights_.")
        return super().learned_kernel(X, Z)
