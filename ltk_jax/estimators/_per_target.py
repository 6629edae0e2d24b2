"""`MKLRegressor(per_target=True)`: its kernels, and its fit in batches of targets."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._mkl.per_target.candidates import CANDIDATES_PER_KERNEL
from ltk_jax._mkl.per_target.fit import N_GAMMAS, scored_fit
from ltk_jax._mkl.per_target.results import PerTargetResult
from ltk_jax._selection.calibration import calibrate
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.response import Response
from ltk_jax._selection.training import Training
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _precomputed, _solving
from ltk_jax.estimators._base import distinct
from ltk_jax.estimators._kernel_predictor import RowFunction
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.estimators._mkl_model import MKLModel
from ltk_jax.estimators._problem import Prepared, level
from ltk_jax.estimators._roles import Regressor
from ltk_jax.estimators._solving import on_host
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
            gram[:] = padding.in_batches(self.kernel_to(j, X), X)
        return found


@dataclasses.dataclass(frozen=True)
class TargetExpansion:
    """The expansion of k targets, each with its own `weights` (k, n) on the `kernels`."""

    kernels: TargetKernels
    weights: np.ndarray
    support_vectors: np.ndarray
    coef: np.ndarray

    @property
    def size(self) -> int:
        return len(self.coef)

    def _times_coef(self, kernel: RowFunction, X: np.ndarray) -> np.ndarray:
        return kernel(X) @ self.coef

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for j in np.flatnonzero(self.weights.any(axis=0)).tolist():
            kernel = self.kernels.kernel_to(j, self.support_vectors)
            part = padding.in_batches(functools.partial(self._times_coef, kernel), X)
            part *= self.weights[:, j]
            yield int(self.kernels.owners[j]), part

    def to(self, Z: np.ndarray) -> RowFunction:
        """The mean kernel of the targets."""
        weights = self.weights.mean(axis=0)
        each = [
            (weights[j], self.kernels.kernel_to(j, Z)) for j in np.flatnonzero(weights).tolist()
        ]
        return lambda X: sum(weight * kernel(X) for weight, kernel in each)

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return np.diagonal(self.to(X)(X))


def _by_target(result: PerTargetResult) -> Iterator[tuple[str, Any]]:
    """Each array that has an axis over the targets, with that axis last."""
    for name, value in vars(result).items():
        if name not in ("n_iter", "dual_coef", "_covariate_centre") and value is not None:
            yield name, np.asarray(value).T if name in _TARGETS_FIRST else np.asarray(value)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PerTargetModel(MKLModel, Regressor):
    """With `per_target` off it changes nothing."""

    per_target: bool = False

    def _read_y(self, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        if not self._flag("per_target"):
            return super()._read_y(y, sample_weight)
        y = _targets.read_responses(y, (np.float64, np.float32))
        return y, _targets.read_sample_weight(sample_weight, len(y))

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        if self.per_target:
            raise ValueError("per_target=True chooses each target's alpha itself: just call fit.")
        return super()._prepare(training, holdout)

    def _fit(self, training: Training, groups: Any, alpha: float | None) -> None:
        if not self.per_target:
            return super()._fit(training, groups, alpha)
        plain = {"p": 1, "constraint": None, "squared": True, "n_components": None}
        changed = [name for name, value in plain.items() if getattr(self, name) != value]
        if changed := changed + ["loss"] * (not self._has_square_loss()):
            raise ValueError(
                f"per_target=True is exact ridge regression: leave {changed[0]} at its default."
            )
        y = training.y.reshape(len(training.y), -1)
        # A few targets tell a repeated row from a replicate.
        rows = training._replace(y=y[:, :_FEWEST_TARGETS].astype(float))
        repeats = self._repeats(rows, groups)
        rows = rows._replace(weight=repeats.holdout.weight)
        grams, kernels, names = self._target_grams(rows, repeats.holdout, y)
        sample = repeats.for_new_rows.sample(_RESIDUAL_ROWS)
        result, residuals = self._in_batches(grams, rows, y, alpha, sample)
        _solving.warn_if_short(result, type(self).__name__)

        def expansion(support: np.ndarray, coef: np.ndarray) -> Any:
            if kernels is None:
                return _precomputed.StackExpansion(result.weights, support, coef)
            return TargetExpansion(kernels, result.weights, training.X[support], coef)

        def held_out(holdout: Holdout) -> HeldOut:
            """Groups and folds need a fit each, of which two or three hold out enough rows."""
            if holdout.groups is None and holdout.cv is None:
                scores = y[sample] - residuals
                return HeldOut(sample, scores.reshape(-1, *training.y.shape[1:]))
            found = []
            for fold in (folds := holdout.folds(_RESIDUAL_ROWS)):
                part = rows._replace(weight=holdout.weight * fold.fitted)
                fit, Z = (
                    self._in_batches(grams, part, y, alpha, sample)[0],
                    self._covariates_(rows.X),
                )
                cross = np.asarray(grams)[:, fold.rows]
                found.append(
                    sum(x @ fit.coef * w for x, w in zip(cross, fit.weights.T, strict=True))
                )
                found[-1] += level(fit, None if Z is None else Z[fold.rows])
            scores = np.concatenate(found).reshape(-1, *training.y.shape[1:])
            return HeldOut(np.concatenate([fold.rows for fold in folds]), scores)

        owners = np.arange(len(grams)) if kernels is None else kernels.owners
        attributes = {"weights_": result.weights, "weight_names_": names}
        for name, x in ("view_weights_", result.weights), ("view_shares_", result.shares):
            views = enumerate(self.view_names_)
            attributes[name] = {view: x[:, owners == j].sum(axis=1) for j, view in views}
        self._keep(self._fitted(training, result, expansion, attributes), result.gamma)
        # The targets share the variance of their mean kernel, at the typical alpha.
        given = training, repeats.for_new_rows, float(np.median(result.gamma))
        self._predictor_, variance = self._predictor_.with_variance(*given)
        self._response_, predictor = Response(), self._predictor_
        self._uncertainty_ = calibrate(predictor, Response(), training, repeats, held_out, variance)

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

    def _target_grams(self, training: Training, holdout: Holdout, y: np.ndarray) -> tuple[Any, ...]:
        """The Grams, their kernels and names. Eigendecompositions are slow on padded rows."""
        (m, k), self.storage_ = y.shape, "stored"
        if self._is_precomputed:
            self._batch_size(training.X.shape[2], m, k)
            self._check_stack(training)
            return _precomputed.on_rows(training.X, np.arange(m)), None, list(self.view_names_)
        views = self._scaled_views(training, columns := self._coded_views())
        chooses = self.kernels is None and len(columns) > 1
        kernels = TargetKernels.of(views, _OFFERED if chooses else self._kinds())
        self._batch_size(len(columns) if chooses else len(kernels.kinds), m, k)
        kernels = self._one_for_each_view(kernels, training, holdout, y) if chooses else kernels
        grams = jax.device_put(kernels.grams(training.X))
        if self._flag("scale"):
            factors = unit_variance_factors(StoredKernels(grams), training.weight)
            grams, kernels = (
                grams * factors[:, None, None],
                dataclasses.replace(kernels, factors=np.array(factors)),
            )
        pairs = zip(kernels.owners, kernels.kinds, strict=True)
        return grams, kernels, distinct(f"{views.names[v]}: {x._labels()[0]}" for v, x in pairs)

    def _scored(self, grams: Any, training: Training, y: np.ndarray, alpha: Any) -> Any:
        options = training.weight, self._flag("fit_intercept"), self._covariates_(training.X)
        return scored_fit(grams, y.astype(grams.dtype, copy=False), alpha, None, *options, self.tol)

    def _one_for_each_view(
        self, offered: TargetKernels, training: Training, holdout: Holdout, y: np.ndarray
    ) -> Any:
        """The kernel under which that view alone makes the targets likeliest."""
        rows = holdout.sample(_CHOOSING_ROWS)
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

    def _in_batches(
        self, grams: jax.Array, training: Training, y: np.ndarray, alpha: Any, rows: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """The result on the host, and those rows' leave-one-out residuals."""
        (m, k), whole = y.shape, dict[str, np.ndarray]()
        size, residuals = self._batch_size(len(grams), m, k), np.empty((len(rows), k), y.dtype)
        with _solving.fit_bar(k, "Fitting", "target", self._flag("progress")) as bar:
            for start in (min(start, k - size) for start in range(0, k, size)):
                some = slice(start, start + size)
                result, *search = self._scored(grams, training, y[:, some], alpha)
                for name, value in _by_target(result):
                    if name not in whole:
                        whole[name] = np.empty((*value.shape[:-1], k), value.dtype)
                    whole[name][..., some] = value
                candidate, place, _, slack = map(np.asarray, search)
                slopes = whole["coef"][rows, some] * whole["gamma"][some]
                shares = training.weight[rows, None] * slack[candidate, rows[:, None], place]
                residuals[:, some] = slopes / np.maximum(shares, 1e-9 * training.weight.max())
                bar.update(start + size - bar.n)
        fields: Any = {name: x.T if name in _TARGETS_FIRST else x for name, x in whole.items()}
        if "covariate_coef" in fields:
            fields["_covariate_centre"] = (
                np.zeros(len(fields["covariate_coef"])),
                fields["intercept"],
            )
        fields |= {"dual_coef": fields["coef"], "n_iter": np.asarray(result.n_iter)}
        return PerTargetResult(**fields), residuals
