"""The default model on many rows: a kernel that is learned on blocks, and its fit in leaves."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ltk_jax._base.columns import reciprocal
from ltk_jax._base.inputs import is_traced
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._duality.bound import Status
from ltk_jax._leaves import held_out
from ltk_jax._leaves.fit import LeafFit, fit_leaves
from ltk_jax._leaves.split import TILE
from ltk_jax._mkl.results import MKLResult
from ltk_jax._selection.alpha_range import CONSTANT
from ltk_jax._selection.default_kernel import DefaultKernel
from ltk_jax._selection.effects import CategoryEffects
from ltk_jax._selection.held_out import HeldOut
from ltk_jax._selection.holdout import Holdout, group_size
from ltk_jax._selection.learned_kernel import outputs
from ltk_jax._selection.training import AlphaRange, Rows, Training
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax.estimators._kernel_model import weight_attributes
from ltk_jax.estimators._kernel_predictor import MOST_SHUFFLED
from ltk_jax.estimators._leaf_predictor import LeafExpansion, LeafPredictor
from ltk_jax.estimators._problem import FittedModel, OutputUnits, PendingFit, Prepared
from ltk_jax.estimators._solving import reporting
from ltk_jax.kernels import Sum
from ltk_jax.kernels._algebra import total

EXACT_ROWS = 2048
MOST_EFFECTS = 4  # means of y for each of very many categories, beside its count
_TOL = 1e-3
_STANDARD_ERRORS = 3  # by which the views must beat a constant
_FLOAT32_CONDITION = 1e9  # the total weight over alpha, beyond which float32 is not tried
_ROUNDING = 0.1  # the share of the held-out residuals' size that float32 may add to predictions
_ALPHA_ROWS = 16_384  # on which `cv` chooses alpha
# The held-out sample aims at this many groups and rows of the rarest class, within a limit.
_ENOUGH, _MOST_HELD_OUT = 200, 32_768
_LARGE_GROUP = 256  # rows. A sample holds too few such groups, so they are held out in folds.
_LARGE_LEAF, _WIDE = 2048, 512  # rows, and the numeric columns that call for them


def has_many_rows(weight: np.ndarray) -> bool:
    """Rows of no weight do not count, until they alone would make an exact fit slow."""
    return int(np.count_nonzero(weight)) > EXACT_ROWS or len(weight) > 2 * EXACT_ROWS


def _is_long_and_wide(training: Training) -> bool:
    """Leaves then part many neighbours, and larger ones add little to what the distances cost."""
    sample = training.X[:: len(training.X) // 1024 + 1]
    is_long = np.count_nonzero(training.weight) >= 16 * _LARGE_LEAF
    return bool(is_long and np.any((sample != 0) & (sample != 1), axis=0).sum() >= _WIDE)


def needed_bytes(training: Training) -> int:
    """The table, the vectors of a fit, its programs' arrays and the factors that it keeps."""
    m, width = training.X.shape
    arrays = 2**29 if _is_long_and_wide(training) else 2**26
    return 8 * m * (2 * width + 8 * training.y[0].size + 24) + arrays + min(2**13 * m, 2**28)


@dataclasses.dataclass(frozen=True, eq=False)
class _Fit:
    """`leaves` fits y less `basis @ level`, over `unit`. `key` is its alpha, weights and groups."""

    leaves: LeafFit
    level: np.ndarray
    unit: float
    key: tuple[Any, Any, Any]


@pytree
class _Solved(MKLResult):
    fit: Any = static(default=None)
    _follows_gamma = False


@dataclasses.dataclass(eq=False)
class BlockedModel:
    """An estimator's options; and from `prepare` on, the kernel that was chosen."""

    covariates: CovariateColumns
    view_names: list[str]
    classifies: bool
    tol: Any
    seed: int
    progress: bool
    chosen: DefaultKernel = dataclasses.field(init=False)
    effects: CategoryEffects = dataclasses.field(init=False)
    _tests_views: bool = False  # against a constant, which takes a large held-out sample
    _latest: list[_Fit] = dataclasses.field(default_factory=list)  # one fit, for several groups
    _regrouped: Any = None

    def prepare(
        self,
        training: Training,
        holdout: Holdout,
        coding: Coding,
        choose: Callable[[Training], DefaultKernel],
        sets_alpha: bool,
    ) -> Prepared:
        """`choose` gives the kernel for rows whose categories have become their effects."""
        self.tol = _TOL if self.tol is None else self.tol
        if not (isinstance(self.tol, numbers.Real) and float(self.tol) >= 0):
            raise ValueError(f"tol must be None or a number of at least 0, not {self.tol!r}.")
        y = outputs(training, holdout, self.classifies)
        self.effects, X, is_late = CategoryEffects.learn(training.X, y, holdout, coding.numbered)
        self.chosen = chosen = choose(crossed := training._replace(X=X))
        gamma = chosen.unit * chosen.gamma
        sample = np.resize(holdout.sample(MOST_SHUFFLED), MOST_SHUFFLED)
        self._tests_views = sets_alpha and len(self.view_names) > 1 and not chosen.is_from_search
        is_constant = sets_alpha and chosen.is_constant
        if self._tests_views:
            is_constant = not self._beats_constant(crossed, holdout, gamma)
        self.chosen = chosen._replace(is_constant=is_constant)
        gamma = CONSTANT * training.weight.sum() if is_constant else gamma

        def pose(rows: Training) -> PendingFit:
            if rows is training:
                return self._pose(crossed, holdout, gamma, training.X[sample])
            return self._pose(rows, None, gamma, training.X[sample])

        def values(own: Holdout, alpha: float) -> HeldOut:
            found = self._held_out(crossed, own, alpha)
            if self.classifies or own.groups is not None or own.cv is not None:
                return found
            kept = is_late[found.rows]
            return found._replace(rows=found.rows[kept], scores=found.scores[kept])

        most = np.inf if coding.numbered else _ALPHA_ROWS
        return Prepared(pose, most, alpha=gamma, held_out=values, optimism=chosen.optimism)

    def _beats_constant(self, training: Training, holdout: Holdout, alpha: float) -> bool:
        """Whether held-out values clearly rise with y. The fit serves again if they do."""
        rows, scores, *_ = self._held_out(training, holdout, alpha)
        y, basis = training.y.reshape(len(training.y), -1), self.covariates.design(training.X)
        rest, _, unit = _less_basis(y, basis, holdout.weight)
        values = rest[rows] - (y[rows] - scores.reshape(len(rows), -1)) / unit
        products = holdout.importance[rows] * np.sum(rest[rows] * values, axis=1)
        if holdout.groups is not None:
            products = np.bincount(holdout.groups[rows], products)
        return bool(products.sum() > _STANDARD_ERRORS * products.std() * len(products) ** 0.5)

    def _fit(self, training: Training, alpha: float, weight: np.ndarray, groups: Any) -> _Fit:
        key: Any = alpha, weight, groups
        same = [
            fit
            for fit in self._latest
            if fit.leaves.function.rows is training.X and all(map(np.array_equal, key[:2], fit.key))
        ]
        if known := [fit for fit in same if np.array_equal(groups, fit.key[2])]:
            return known[0]
        size = np.inf if self._tests_views else _ENOUGH * group_size(groups, weight > 0)
        if self.classifies:
            counts = np.bincount(training.strata(True)[weight > 0])
            size = max(size, _ENOUGH * counts.sum() / counts[counts > 0].min())
        size = int(np.clip(size, held_out.SAMPLE, _MOST_HELD_OUT))
        if same:
            leaves, level, unit = self._regrouped(groups, size), same[0].level, same[0].unit
        else:
            self._latest, self._regrouped = [], None  # Their factors make room for the new ones.
            leaves, level, unit = self._solved(training, alpha, weight, groups, size)
        self._regrouped = leaves.regrouped
        self._latest = [*same, _Fit(leaves._replace(regrouped=None), level, unit, key)]
        return self._latest[-1]

    def _solved(
        self, training: Training, alpha: float, weight: np.ndarray, groups: Any, n_held_out: int
    ) -> tuple[LeafFit, np.ndarray, float]:
        y, basis = training.y.reshape(len(weight), -1), self.covariates.design(training.X)
        y, level, unit = _less_basis(y, basis, weight)
        options: Any = {"groups": groups, "seed": self.seed, "n_held_out": n_held_out}
        if _is_long_and_wide(training):
            options |= {"leaf_size": _LARGE_LEAF, "n_landmarks": _LARGE_LEAF}
        dtypes = [np.dtype("f4")] * bool(weight.sum() < _FLOAT32_CONDITION * alpha)
        for dtype in dict.fromkeys([*dtypes, widest := jax.dtypes.canonicalize_dtype(float)]):
            given = (
                Sum(tuple(self.chosen.kernels)),
                training.X,
                y.astype(dtype),
                weight,
                alpha,
                basis,
            )
            with reporting("Fitting", self.progress) as report:
                leaves = fit_leaves(*given, report=report, **options)
            if dtype == widest or (
                leaves.gap <= self.tol and _keeps_digits(leaves, y, weight / alpha, basis)
            ):
                break
        return leaves, level, unit

    def _predictor(self, fit: _Fit, shape: Any, units: OutputUnits) -> LeafPredictor:
        """For outputs of that `shape`, on rows whose categories have become their effects."""
        own, weight = self.covariates, fit.key[1]
        level = (fit.level + fit.unit * fit.leaves.basis_coef) * units.factor
        intercept, coef = level[: int(own.has_intercept)].sum(axis=0), None
        if own.count:
            coef = level[int(own.has_intercept) :] * own.factors[:, None]
            intercept, coef = intercept - own.origin @ coef, coef.reshape(-1, *shape)
        f = LeafExpansion(fit.leaves.function, np.full(shape, fit.unit * units.factor))
        given = f, own, coef, intercept.reshape(shape)[()], None
        return LeafPredictor(*given, leaves=fit.leaves.variance, weight=weight[weight > 0].mean())

    def _pose(
        self, training: Training, holdout: Holdout | None, start: float, typical: np.ndarray
    ) -> PendingFit:
        """The fit to all the rows pools their copies, and so serves the `holdout` too."""
        shape = training.y.shape[1:]

        def fit(alpha: Any, weight: np.ndarray, **_: Any) -> _Solved:
            if is_traced(alpha):
                raise ValueError(
                    f"On more than {EXACT_ROWS:,} rows the default model has no derivative in "
                    "alpha. Use ltk_jax.tuning.cross_validate, or leave alpha=None."
                )
            groups = None
            if holdout and weight is training.weight:
                weight, groups = holdout.weight, holdout.groups
                groups = groups if _has_closed_form(holdout) else None
            return self._result(self._fit(training, float(alpha), weight, groups), shape)

        def scores(result: _Solved, _: Any) -> np.ndarray:
            return self._predictor(result.fit, shape, OutputUnits())(Rows(training.X))

        def finish(solved: _Solved, units: OutputUnits) -> FittedModel:
            fields = {name: x for name, x in vars(solved).items() if name != "fit"}
            result = units.of_result(MKLResult(**fields))
            support, chosen = np.flatnonzero(solved.fit.key[1]), self.chosen
            terms = chosen.owners, chosen.labels(), chosen.reported_weights()
            attributes = weight_attributes(self.view_names, *terms)
            attributes["kernel_"] = total(chosen.kernels)
            attributes |= {"support_": support, "dual_coef_": result.coef[support]}
            model = self._predictor(solved.fit, shape, units)
            f = dataclasses.replace(model.f, effects=self.effects)
            predictor = dataclasses.replace(model, f=f, typical_rows=typical)
            return FittedModel(predictor, result, attributes)

        alphas = AlphaRange(start, start / 100, start * 1e4, patience=1)
        return PendingFit(fit, scores, lambda: alphas, finish, 0, starts_warm=False)

    def _result(self, fit: _Fit, shape: Any) -> _Solved:
        """That of the one blocked kernel."""
        (alpha, weight, _), leaves = fit.key, fit.leaves
        model, gap = self._predictor(fit, shape, OutputUnits()), np.float64(leaves.gap)
        coef, objective = leaves.function.coef.astype(float), np.float64(leaves.objective)
        loss = alpha**2 * np.sum(reciprocal(weight) @ coef**2)
        coef, Z = (fit.unit * coef).reshape(-1, *shape), model.covariate_coef
        converged = gap <= self.tol
        build: Any = _Solved  # Its arrays are on the host.
        return build(
            coef=coef,
            intercept=model.intercept,
            objective=objective * fit.unit**2,
            dual_coef=coef,
            lower_bound=objective * (1 - gap) * fit.unit**2,
            gap=gap,
            certified=np.isfinite(gap),
            converged=converged,
            status=np.int32(Status.CONVERGED if converged else Status.STALLED),
            n_iter=np.int32(1),
            covariate_coef=Z,
            _covariate_centre=None if Z is None else (np.zeros(len(Z)), model.intercept),
            weights=np.ones(1),
            norms=fit.unit * np.sqrt([max(objective - loss, 0) / alpha]),
            fit=fit,
        )

    def _held_out(self, training: Training, holdout: Holdout, alpha: float) -> HeldOut:
        """For a sample of the rows. The variance is NaN at the others."""
        shape, variance = training.y.shape[1:], np.full(len(training.y), np.nan)
        if _has_closed_form(holdout) or not (folds := holdout.folds()):
            fit = self._fit(training, alpha, holdout.weight, holdout.groups)
            rows, residuals, own = fit.leaves.held_out
            variance[rows] = own * holdout.weight[holdout.weight > 0].mean()
            scores = training.y[rows] - fit.unit * residuals.reshape(-1, *shape)
            return HeldOut(rows, scores, variance)
        found, share = [], (_MOST_HELD_OUT if self.classifies else held_out.SAMPLE) // len(folds)
        for fold in folds:
            fit = self._fit(training, alpha, holdout.weight * fold.fitted, None)
            model = self._predictor(fit, shape, OutputUnits())
            rows = fold.rows[holdout.ranks[fold.rows].argsort()[: max(share, 1)]]
            variance[rows] = model.variance(new := Rows(training.X[rows]))
            found.append((rows, model(new)))
        rows, scores = map(np.concatenate, zip(*found, strict=True))
        return HeldOut(rows, scores, variance)


def _keeps_digits(fit: LeafFit, y: np.ndarray, precision: np.ndarray, basis: np.ndarray) -> bool:
    """Whether a leaf's predictions leave the residuals that c implies, as held-out ones assume.

    Where y has almost no noise, a small gap does not show that: the objective is mostly penalty.
    """
    f, residuals = fit.function, fit.held_out.residuals
    rows = (slots := f.partition.slots[0])[slots >= 0][:TILE]
    errors = y[rows] - basis[rows] @ fit.basis_coef - f(f.rows[rows])
    errors -= f.coef[rows] / precision[rows, None]
    return not residuals.size or np.median(abs(errors)) <= _ROUNDING * np.median(abs(residuals))


def _less_basis(y: np.ndarray, basis: np.ndarray, weight: np.ndarray) -> tuple[Any, Any, float]:
    """What least squares leaves, over its size; the coefficients; and that size.

    Float32 keeps its digits for that, unless it is only rounding.
    """
    weighted, level, sizes = basis.T * (weight / weight.sum()), 0, np.abs(y).max(axis=0)
    inverse = np.linalg.pinv(weighted @ basis, 1e-12)
    for _ in range(2):
        step = inverse @ (weighted @ y)
        y, level = y - basis @ step, level + step
    y *= np.abs(y).max(axis=0) > 1e-14 * sizes
    return y / (unit := float(np.abs(y).max()) or 1.0), level, unit


def _has_closed_form(holdout: Holdout) -> bool:
    return holdout.cv is None and group_size(holdout.groups, holdout.weight > 0) <= _LARGE_GROUP
