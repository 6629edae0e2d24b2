"""`MKLRegressor(per_target=True)`: its kernels, and its fit in batches of targets."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ltk_jax._base.inputs import raise_first
from ltk_jax._mkl.per_target.candidates import CANDIDATES_PER_KERNEL
from ltk_jax._mkl.per_target.fit import N_GAMMAS, scored_fit
from ltk_jax._mkl.per_target.results import PerTargetResult
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import Training
from ltk_jax._tables import targets as _targets
from ltk_jax.estimators import _precomputed, _solving
from ltk_jax.estimators._expansions import RowExpansion
from ltk_jax.estimators._kernel_model import by_view, weight_attributes
from ltk_jax.estimators._memory import budget_in_bytes
from ltk_jax.estimators._mkl_model import MKLModel
from ltk_jax.estimators._problem import level
from ltk_jax.estimators._roles import Regressor
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._views import count_kernels
from ltk_jax.kernels import Gaussian, Kernel, Linear, Scaled, _pieces
from ltk_jax.operators._scaled import unit_variance_factors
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


def _for_one_view(n_columns: int) -> list[Kernel]:
    """With fewer columns a row has nearer neighbours, so narrower kernels are of use."""
    rates = np.geomspace(1 / 16, max(1, 16 / n_columns), 5)
    return [Linear(), Gaussian([float(f"{rate:.2g}") for rate in rates])]


def _grams(kernels: list[Kernel], X: np.ndarray) -> jax.Array:
    found = np.empty((len(kernels), len(X), len(X)))
    for kernel, gram in zip(kernels, found, strict=True):
        gram[:] = _pieces.gram(kernel, X)
    return jax.device_put(found)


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

    def _plan(self, training: Training) -> None:
        if self.per_target:
            raise ValueError("per_target=True chooses each target's alpha itself: just call fit.")
        super()._plan(training)

    def _fit(self, training: Training, groups: Any, alpha: float | None) -> None:
        if not self.per_target:
            return super()._fit(training, groups, alpha)
        plain = {"p": 1, "constraint": None, "squared": True, "n_components": None}
        plain["tune_kernels"] = False
        changed = [name for name, value in plain.items() if getattr(self, name) != value]
        if changed := changed + ["loss"] * (not self._has_square_loss()):
            raise ValueError(
                f"per_target=True is exact ridge regression: leave {changed[0]} at its default."
            )
        y = training.y.reshape(len(training.y), -1)
        self._batch_size(self._count_kernels(training), *y.shape)
        # A few targets tell a repeated row from a replicate.
        rows = training._replace(y=y[:, :_FEWEST_TARGETS].astype(float))
        repeats = self._repeats(rows, groups)
        rows = rows._replace(weight=repeats.holdout.weight)
        grams, kernels, owners, labels = self._target_grams(rows, repeats.holdout, y)
        sample = repeats.for_new_rows.sample(_RESIDUAL_ROWS)
        result, residuals = self._in_batches(grams, rows, y, alpha, sample)
        _solving.warn_if_short(result, type(self).__name__)

        def expansion(support: np.ndarray, coef: np.ndarray) -> Any:
            if kernels is None:
                return _precomputed.StackExpansion(result.weights, support, coef)
            used = np.flatnonzero(result.weights.any(axis=0))
            given = tuple(kernels[j] for j in used), tuple(owners[used].tolist())
            return RowExpansion(*given, training.X[support], coef, result.weights[:, used])

        def held_out(holdout: Holdout) -> HeldOut:
            """Groups and folds need a fit each, of which two or three hold out enough rows."""
            if holdout.groups is None and holdout.cv is None:
                scores = y[sample] - residuals
                return HeldOut(sample, scores.reshape(-1, *training.y.shape[1:]))
            found = []
            for fold in (folds := holdout.folds(_RESIDUAL_ROWS)):
                part = rows._replace(weight=holdout.weight * fold.fitted)
                fit = self._in_batches(grams, part, y, alpha, sample)[0]
                each = zip(np.asarray(grams)[:, fold.rows], fit.weights.T, strict=True)
                values = sum(cross @ fit.coef * weights for cross, weights in each)
                found.append(values + level(fit, self._covariates_(rows.X[fold.rows])))
            scores = np.concatenate(found).reshape(-1, *training.y.shape[1:])
            return HeldOut(np.concatenate([fold.rows for fold in folds]), scores)

        attributes = weight_attributes(self.view_names_, owners, labels, result.weights)
        attributes["view_shares_"] = by_view(self.view_names_, owners, result.shares)
        self._keep(self._fitted(training, result, expansion, attributes), result.gamma)
        self._calibrate(training, repeats, held_out)

    def _count_kernels(self, training: Training) -> int:
        if self._is_precomputed:
            return training.X.shape[2]
        if len(self._coded_views()) > 1 and self.kernels is None:
            return len(self.view_names_)
        kernels = _for_one_view(self.n_features_in_) if self.kernels is None else self.kernels
        return count_kernels(kernels, self.view_names_)

    def _batch_size(self, n: int, m: int, k: int) -> int:
        """How many targets to fit at once. Nothing large has been allocated yet."""
        fixed = 8 * m * ((3 * n + _MATRICES) * m + 2 * CANDIDATES_PER_KERNEL * n * N_GAMMAS)
        each = 8 * _COPIES_OF_Y * m
        self._require(fixed + each * min(k, _FEWEST_TARGETS), f"{n:,} kernels of {m:,} rows")
        fitting = (budget_in_bytes(self.memory_budget) - fixed) / each
        n_batches = math.ceil(k / int(min(fitting, _TARGETS_FOR_A_ROW * max(m, 512))))
        return math.ceil(k / n_batches)

    def _target_grams(self, training: Training, holdout: Holdout, y: np.ndarray) -> tuple[Any, ...]:
        """The Grams, their kernels, views and labels. Padding would slow eigendecompositions."""
        self.storage_ = "stored"
        if self._is_precomputed:
            self._check_stack(training)
            grams = _precomputed.on_rows(training.X, np.arange(len(y)))
            return grams, None, np.arange(len(grams)), None
        views = self._views(training, self._coded_views())
        chooses = self.kernels is None and len(views) > 1
        default = _OFFERED if chooses else _for_one_view(self.n_features_in_)
        views = self._with_kernels(views, default if self.kernels is None else self.kernels)
        listed = [(v, on_host(kernel)) for v, view in enumerate(views) for kernel in view.singles]
        kernels = [views[v].selecting(views[v].scaling(kernel)) for v, kernel in listed]
        if chooses:
            kept = self._one_for_each_view(kernels, training, holdout, y)
            listed, kernels = [listed[j] for j in kept], [kernels[j] for j in kept]
        for _, kernel in listed:
            raise_first(kernel._faults())
        grams = _grams(kernels, training.X)
        if self._scales_kernels():
            factors = unit_variance_factors(StoredKernels(grams), training.weight)
            grams *= factors[:, None, None]
            kernels = [*map(Scaled, kernels, np.array(factors))]
        return grams, kernels, np.array([v for v, _ in listed]), [str(x) for _, x in listed]

    def _scored(self, grams: Any, training: Training, y: np.ndarray, alpha: Any) -> Any:
        options = training.weight, self._flag("fit_intercept"), self._covariates_(training.X)
        return scored_fit(grams, y.astype(grams.dtype, copy=False), alpha, None, *options, self.tol)

    def _one_for_each_view(
        self, offered: list[Kernel], training: Training, holdout: Holdout, y: np.ndarray
    ) -> Any:
        """The place of the kernel under which that view alone makes the targets likeliest."""
        rows = holdout.sample(_CHOOSING_ROWS)
        targets = np.random.default_rng(0).permutation(y.shape[1])[:_CHOOSING_TARGETS]
        sample, y = training.take(rows), y[np.ix_(rows, targets)]
        grams = (_grams([kernel], sample.X) for kernel in offered)
        heights = [np.sum(np.asarray(self._scored(x, sample, y, None).log_evidence)) for x in grams]
        table = np.reshape(heights, (len(self.view_names_), -1))
        table[:, 0] += _MARGIN + _MARGIN_FOR_A_TARGET * len(targets)
        return table.argmax(axis=1) + table.shape[1] * np.arange(len(table))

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
            origin = np.zeros(len(fields["covariate_coef"]))
            fields["_covariate_centre"] = origin, fields["intercept"]
        fields |= {"dual_coef": fields["coef"], "n_iter": np.asarray(result.n_iter)}
        return PerTargetResult(**fields), residuals
