"""The fit of the MKL estimators, once their kernels are known."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.columns import moments
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import as_count
from ltk_jax._leaves.fit import LANDMARKS, LEAF_SIZE
from ltk_jax._mkl.fit import fit_mkl, fit_structured_mkl
from ltk_jax._selection import alpha_range
from ltk_jax._selection.held_out import tied
from ltk_jax._selection.training import AlphaRange, AsRidge, Training
from ltk_jax.constraints import Orthant
from ltk_jax.estimators import _given, _many_rows
from ltk_jax.estimators._kernel_model import KernelEstimator, weight_attributes
from ltk_jax.estimators._memory import Needs, budget_in_bytes
from ltk_jax.estimators._problem import FittedModel, Kernels, OutputUnits, PendingFit, level
from ltk_jax.kernels._algebra import total
from ltk_jax.losses import Cox
from ltk_jax.operators import BlockedKernel, LowRankKernels
from ltk_jax.operators._protocol import KernelOperator
from ltk_jax.operators._scaled import kernel_and_images

_CURE = (
    "With their default kernels and loss, MKLRegressor and MKLClassifier take any number of rows. "
)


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

    def _has_plain_penalty(self) -> bool:
        return bool(self.p == 1 and self.constraint is None and self._flag("squared"))

    def _storage(self, training: Training, needs: Needs, stored: int, may_block: bool) -> str:
        """How to hold the kernels within the budget, given the matrices that storing them takes."""
        budget, what = budget_in_bytes(self.memory_budget), f"{len(training.y):,} rows"
        fitting = needs.rank_within(budget)
        cure = f"With n_components={fitting}, approximate kernels would fit. " if fitting else ""
        cure += _CURE * _many_rows.has_many_rows(training.weight)
        if self.n_components is not None:
            rank = as_count(self.n_components, "n_components")
            if self.approximation not in ("nystroem", "fourier"):
                raise ValueError(
                    f'approximation must be "nystroem" or "fourier", not {self.approximation!r}.'
                )
            rank = rank if self.approximation == "fourier" else min(rank, needs.m)
            self._require(needs.low_rank(rank), what, cure)
            return "low-rank"
        # The Hessian of Cox's loss would fill the matrix.
        if may_block and self._has_plain_penalty() and not isinstance(self._loss(), Cox):
            self._require(needs.blocked(), what, cure)
            return "blocked"
        self._require(needs.exact(0), what, cure)
        if needs.is_slow and self.memory_budget is None:
            raise ValueError(
                f"An exact fit on about {needs.m:,} rows takes time in their cube, which is too "
                f"long to start unasked. {cure}To run it all the same, give a memory_budget."
            )
        return "stored" if needs.exact(stored) <= budget else "tiled"

    def _approximation(self) -> _given.Approximation | None:
        if self.n_components is None:
            return None
        return _given.Approximation(int(self.n_components), self.approximation, self._seed())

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
            weights = named._kernel_weights if given.shares is None else given.shares
            attributes = weight_attributes(self.view_names_, given.owners, given.labels(), weights)
            if given.terms:
                attributes["kernel_"] = total(given.terms(result))
            if given.shares is None:
                attributes["norms_"] = named.norms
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
