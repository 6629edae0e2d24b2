"""The fit of the MKL estimators, once their kernels are known."""

import dataclasses
import functools
import numbers
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.columns import moments
from ltk_jax._base.compiling import compiled
from ltk_jax._leaves.fit import LANDMARKS, LEAF_SIZE
from ltk_jax._mkl.fit import fit_mkl, fit_structured_mkl
from ltk_jax._selection import alpha_range
from ltk_jax._selection.held_out import tied
from ltk_jax._selection.training import AlphaRange, AsRidge, Training
from ltk_jax.constraints import Orthant
from ltk_jax.estimators import _given, _many_rows
from ltk_jax.estimators._base import distinct
from ltk_jax.estimators._kernel_model import KernelEstimator
from ltk_jax.estimators._memory import Needs, budget_in_bytes
from ltk_jax.estimators._problem import (
    FittedModel,
    Kernels,
    OutputUnits,
    PendingFit,
    level,
)
from ltk_jax.kernels._algebra import total
from ltk_jax.losses import Cox
from ltk_jax.operators import BlockedKernel, LowRankKernels
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._scaled import kernel_and_images


@compiled()
def _training_values(
    kernels: KernelOperator, weights: jax.Array, coef: jax.Array, intercept: jax.Array
) -> jax.Array:
    images = kernels.apply(coef.reshape(len(coef), -1))
    return jnp.tensordot(weights, images, 1).reshape(coef.shape) + intercept


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class MKLFit(KernelEstimator):
    """The options of the penalty and of any approximation."""

    p: float | None = 1.0
    constraint: Any = None
    squared: bool = True
    n_components: int | None = None
    approximation: str = "nystroem"

    view_names_: list[str] = dataclasses.field(init=False)
    _default_max_iter: ClassVar[int] = 300

    def _has_plain_options(self) -> bool:
        is_plain = self.n_components is None and self.constraint is None
        return bool(is_plain and self.p == 1 and self._flag("squared"))

    def _approximation(
        self, training: Training, needs: Needs, stored: int, may_block: bool
    ) -> _given.Approximation | None:
        """It sets `storage_`, given the matrices that storing takes. Nothing large exists yet."""
        rank = self.n_components
        budget, what = budget_in_bytes(self.memory_budget), f"{len(training.y):,} rows"
        fitting = needs.rank_within(budget)
        cure = f"With n_components={fitting}, approximate kernels would fit. " if fitting else ""
        cure += _many_rows.CURE * _many_rows.has_many_rows(training.weight)
        if may_block and not isinstance(self._loss(), Cox):  # Its Hessian fills the matrix.
            self._require(needs.blocked(), what, cure)
            self.storage_ = "blocked"
            return None
        if rank is None:
            self._require(needs.exact(0), what, cure)
            _many_rows.refuse_slow_fit(needs, self.memory_budget, cure)
            self.storage_ = "stored" if needs.exact(stored) <= budget else "tiled"
            return None
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or int(rank) < 1:
            raise ValueError(f"n_components must be None or a positive integer, not {rank!r}.")
        if self.approximation not in ("nystroem", "fourier"):
            raise ValueError(
                f'approximation must be "nystroem" or "fourier", not {self.approximation!r}.'
            )
        used = int(rank) if self.approximation == "fourier" else min(int(rank), needs.m)
        self._require(needs.low_rank(used), what, cure)
        self.storage_ = "low-rank"
        return _given.Approximation(int(rank), self.approximation, self._seed())

    def _pose(self, training: Training, given: Kernels) -> PendingFit:
        solve: Any = functools.partial(fit_mkl, p=self.p, constraint=self.constraint)
        if not self._flag("squared"):
            if self.p != 1:
                raise ValueError("squared=False has no ball for p to shape: leave p at 1.")
            constraint = Orthant() if self.constraint is None else self.constraint
            solve = functools.partial(fit_structured_mkl, constraint=constraint)
        options, kernels = self._options(), given.operator
        (n, m), rows = kernels.shape, padding.row_cycle(len(training.y))
        y, Z = training.y[rows], self._covariates_(training.X)
        options["covariates"] = Z = Z if Z is None else Z[rows]

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = padding.with_zero_rows(weight)
            return solve(kernels, y, alpha, sample_weight=weight, **options | stopping)

        def scores(result: Any, _: Any) -> jax.Array:
            return _training_values(kernels, result._kernel_weights, result.coef, level(result, Z))

        def as_ridge(result: Any, alpha: float, weight: np.ndarray) -> AsRidge:
            (kernel, images), weights = kernel_and_images(kernels, result), result._kernel_weights
            parts = np.tensordot(tied(used := weights[weights != 0]) * used, images, 1)
            basis = self._covariates_.basis(training.X, weight)
            return AsRidge(kernel, alpha / (2 - self.squared), basis[rows], parts)

        def finish(result: Any, units: OutputUnits) -> FittedModel:
            named = given.named(result := units.of_result(result))
            names = self.view_names_
            weights = named._kernel_weights if given.shares is None else given.shares
            by_view = np.bincount(given.owners, weights, len(names)).tolist()
            attributes: dict[str, Any] = {"view_weights_": dict(zip(names, by_view, strict=True))}
            if given.labels:
                each = zip(given.owners, given.labels(), strict=True)
                names = distinct(f"{names[view]}: {label}" for view, label in each)
            if given.terms:
                attributes["kernel_"] = total(given.terms(result))
            if given.shares is None:
                attributes["norms_"] = named.norms
            attributes |= {"weights_": weights, "weight_names_": list(names)}
            return self._fitted(
                training, named, functools.partial(given.expansion, result), attributes
            )

        side, read = m, m
        if isinstance(kernels, LowRankKernels):
            read = kernels.features.shape[1]
            side = min(m, n * read)
        if is_blocked := isinstance(kernels, BlockedKernel):
            side = read = LEAF_SIZE + LANDMARKS
        factoring = side**3 / 3 if self._has_square_loss() else y[0].size * m * side**2
        work = factoring + n * m * read * (400 if self.storage_ == "tiled" else 20)
        alphas = functools.partial(self._alphas, training, given.size)
        is_ridge = self._has_square_loss() and not is_blocked
        return PendingFit(fit, scores, alphas, finish, work, as_ridge if is_ridge else None)

    def _alphas(self, training: Training, size: float) -> AlphaRange:
        given = training, self._loss(), self._covariates_
        alphas = alpha_range.for_squared_norm(*given, size)
        if self.squared:
            return alphas
        # A norm that is not squared has the units of y.
        spread = np.hypot.reduce(moments(alpha_range.unexplained(*given), training.weight)[1])
        unit = (spread or 1.0) / np.sqrt(size or 1.0)
        return AlphaRange(*(unit * alpha for alpha in alphas[:3]))
