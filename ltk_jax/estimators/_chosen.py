"""The kernels that an MKL estimator chooses for itself, exact or at a low rank."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.columns import moments, reciprocal
from ltk_jax._base.compiling import compiled
from ltk_jax._evidence import search
from ltk_jax._evidence.kernel import MATERNS, ChosenKernel, Stacks, ViewKernels, by_view, total_gram
from ltk_jax._mkl.results import MKLResult
from ltk_jax._selection.holdout import Holdout, effective_count
from ltk_jax._selection.training import Training
from ltk_jax._tables.coding import Coding
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax.estimators._derived import RAMPS, TOTAL_RAMPS, DerivedColumns
from ltk_jax.estimators._memory import Needs
from ltk_jax.estimators._problem import Kernels
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._views import times
from ltk_jax.kernels._rows import Views
from ltk_jax.operators import FeatureMap, LowRankKernels, make_feature_map
from ltk_jax.operators._stored import StoredKernels

LABELS = "matern(nu=1.5)", "matern(nu=0.5)", "linear", "additive"
# The prior deviation of each column's log rate. Labels are far from normal, and so overstate it.
_DEVIATION, _DEVIATION_FOR_CLASSES = 1.0, 0.4
# The two linear kernels need no approximation, so the two Materns have the rank of all four.
RANK_FACTOR = 2
# Weights are even while the rows are worth this share of their number.
_EVEN = 0.8

_gram: Any = compiled()(total_gram)


@compiled()
def _stack(stacks: Stacks, X: Any) -> jax.Array:
    return total_gram(stacks, X, X)[None]


@compiled()
def _images(stacks: Stacks, X: Any, Z: Any, coef: Any) -> jax.Array:
    return by_view(lambda view: view.images(X, Z, coef), stacks)


def needs(of_table: Needs, n_views: int) -> Needs:
    """The memory that chosen kernels take, before it is known which views they use."""
    linear = of_table.columns + min(TOTAL_RAMPS, RAMPS * of_table.columns)
    sizes: Any = {"columns": of_table.columns + linear, "exact_features": linear}
    return dataclasses.replace(of_table, n=len(MATERNS) * n_views * RANK_FACTOR, **sizes)


@dataclasses.dataclass(frozen=True)
class ChosenKernels:
    """The kernels of `LABELS` on each view, each times its weight. Rows are coded, (m, D).

    With a `feature_map`, the Matern kernels are approximate. The linear ones are always exact.
    """

    columns: DerivedColumns
    kernel: ChosenKernel
    feature_map: FeatureMap | None = None

    @classmethod
    def of(
        cls,
        sample: Training,
        holdout: Holdout,
        coding: Coding,
        views: Views,
        classifies: bool,
        covariates: CovariateColumns,
        report: Callable[[], Any],
    ) -> Self:
        fit_intercept = covariates.has_intercept
        columns, sets = DerivedColumns.learn(sample.X, coding, views)
        y, typical = sample.y.reshape(len(sample.y), -1), sample.weight[sample.weight > 0].mean()
        y = covariates.residuals(sample.X, y, sample.weight)
        basis = covariates.basis(sample.X, sample.weight)
        mean, sizes = moments(y, sample.weight)
        sizes = sizes if fit_intercept else np.hypot(mean, sizes)
        y = (y - mean * fit_intercept) * (1 if classifies else reciprocal(sizes))
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        data = search.Blocks(columns(sample.X), y, sample.weight / typical, basis)
        is_even = effective_count(sample.weight) > _EVEN * np.count_nonzero(sample.weight)
        if holdout.groups is not None or not is_even:
            data = data._replace(
                importance=holdout.importance * holdout.count() / holdout.importance.sum()
            )
        kernel = search.search(
            jax.tree.map(lambda x: x.astype(dtype), data)._replace(groups=holdout.groups),
            sets,
            deviation=_DEVIATION_FOR_CLASSES if classifies else _DEVIATION,
            round_size=padding.round_size,
            round_width=padding.round_width,
            report=report,
        )
        kernel = on_host(kernel)
        return cls(columns, dataclasses.replace(kernel, gamma=kernel.gamma * typical))

    def kernel_to(self, Z: np.ndarray) -> Callable[[np.ndarray], Any]:
        if self.feature_map is not None:
            right = self.features(Z)
            return lambda X: self.features(X).T @ right
        stacks, right = jax.device_put((self.kernel._stacks, self.columns(Z)))
        return lambda X: _gram(stacks, self.columns(X), right)

    def images(self, X: np.ndarray, Z: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Each exact kernel between X and Z, times `coef`: (len(X), views, 4, *outputs)."""
        Z, flat = self.columns(Z[padding.row_cycle(len(Z))]), coef.reshape(len(Z), -1)
        stacks, Z, flat = jax.device_put((self.kernel._stacks, Z, padding.with_zero_rows(flat)))

        def of_batch(rows: np.ndarray) -> np.ndarray:
            return np.moveaxis(np.asarray(_images(stacks, self.columns(rows), Z, flat)), 2, 0)

        found = padding.in_batches(of_batch, X)
        return found.reshape(*found.shape[:3], *coef.shape[1:])

    def kernels(self, training: Training) -> Kernels:
        """The fit's one kernel is the sum of them all."""
        X = training.X[padding.row_cycle(len(training.X))]
        operator: Any
        if self.feature_map is None:
            stack = StoredKernels(_stack(self.kernel._stacks, self.columns(X)))
            operator = times(stack, np.ones(1))
        else:
            operator = LowRankKernels(jax.device_put(self.features(X)[None]))

        def linear_coef(result: Any) -> Any:
            return self.feature_map and np.array(operator.linear_coef(result))

        def expansion(result: Any, support: np.ndarray, coef: np.ndarray) -> ChosenExpansion:
            if self.feature_map is None:
                return ChosenExpansion(self, training.X[support], coef, len(support))
            return ChosenExpansion(self, None, linear_coef(result)[0], len(support))

        def named(result: Any) -> MKLResult:
            return self.by_kernel(result, training.X, linear_coef(result))

        return Kernels(operator, lambda: list(LABELS), expansion, named)

    def by_kernel(self, result: MKLResult, X: np.ndarray, linear_coef: Any) -> MKLResult:
        """The result of a fit on `operator`, with a weight and a norm for each of the kernels."""
        weights, coef = self.kernel.weights, np.asarray(result.coef)[: len(X)]
        forms = np.zeros(weights.shape)
        if self.feature_map is None:
            flat = coef.reshape(len(X), -1)
            forms = np.einsum("mvjk,mk->vj", self.images(X, X, flat), flat)
        else:
            for kernel, (_, part) in self._with_coefficients(
                padding.one_batch(X), linear_coef[0]
            ).items():
                forms[kernel] = np.sum(part**2)
        norms: Any = np.sqrt(weights * np.maximum(forms, 0)).ravel()
        return dataclasses.replace(result, weights=weights.ravel(), norms=norms)

    def _views_in_use(self) -> list[ViewKernels]:
        views = [
            jax.tree.map(lambda x, row=row: x[row], stack)
            for stack in self.kernel._stacks
            for row in range(len(stack.view))
        ]
        return [view for view in views if self.kernel.weights[view.view].any()]

    def approximated(self, landmarks: np.ndarray, rank: int, **options: Any) -> Self:
        """With `rank` features for each Matern kernel. The options are `make_feature_map`'s."""
        blocks = [view.read(self.columns(landmarks))[0] for view in self._views_in_use()]
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
        table, views = jax.device_put(np.hstack(blocks)), list(map(range, edges, edges[1:]))
        feature_map = make_feature_map(table, MATERNS, rank, views=views, **options)
        return dataclasses.replace(self, feature_map=on_host(feature_map))

    def _feature_blocks(self, X: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """The features (r, m) of each kernel in use, by its view and its place in `LABELS`."""
        assert self.feature_map is not None
        table, views = self.columns(X), self._views_in_use()
        read = [view.read(table) for view in views]
        nonlinear = np.asarray(self.feature_map.kernels(np.hstack([x[0] for x in read])).features)
        blocks: dict[tuple[int, int], np.ndarray] = {}
        for view, (_, *linear), pair in zip(
            views, read, np.split(nonlinear, len(views)), strict=True
        ):
            each = [*(pair * np.sqrt(view.materns)[:, None, None]), *(x.T for x in linear)]
            blocks |= {(int(view.view), j): block for j, block in enumerate(each)}
        return blocks

    def _with_coefficients(self, X: np.ndarray, coef: np.ndarray) -> dict[Any, Any]:
        """Each of `_feature_blocks`, with its rows of `coef`."""
        blocks = self._feature_blocks(X)
        parts = np.split(coef, np.cumsum([len(block) for block in blocks.values()])[:-1])
        return dict(zip(blocks, zip(blocks.values(), parts, strict=True), strict=True))

    def features(self, X: np.ndarray) -> np.ndarray:
        """F, (R, m), whose F'F approximates the whole kernel."""
        return padding.in_batches(lambda x: np.vstack([*self._feature_blocks(x).values()]).T, X).T

    def linear_parts(self, X: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Each kernel's part of F'coef, for a row of `coef` for each feature; as `images`."""

        def of_batch(rows: np.ndarray) -> np.ndarray:
            parts = np.zeros((len(rows), *self.kernel.weights.shape, *coef.shape[1:]))
            for (view, j), (block, own) in self._with_coefficients(rows, coef).items():
                parts[:, view, j] = block.T @ own
            return parts

        return padding.in_batches(of_batch, X)

    def lost_variance(self, X: np.ndarray) -> float:
        """The mean by which the approximate kernel falls short on the diagonal, at the rows X."""
        exact = sum(view.materns.sum() for view in self._views_in_use())

        def lost(rows: np.ndarray) -> Any:
            blocks = self._feature_blocks(rows).items()
            return exact - sum(np.sum(x**2, axis=0) for (_, j), x in blocks if j < len(MATERNS))

        return max(0.0, float(padding.in_batches(lost, X).mean()))


@dataclasses.dataclass(frozen=True)
class ChosenExpansion:
    """The expansion in chosen kernels. At a low rank it has no rows, and `coef` is by feature."""

    chosen: ChosenKernels
    support_vectors: np.ndarray | None
    coef: np.ndarray
    size: int

    def to(self, Z: np.ndarray) -> Callable[[np.ndarray], Any]:
        return self.chosen.kernel_to(Z)

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return np.diagonal(self.to(X)(X))

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        if self.support_vectors is None:
            parts = self.chosen.linear_parts(X, self.coef)
        else:
            parts = self.chosen.images(X, self.support_vectors, self.coef)
        return enumerate(parts.sum(axis=2).swapaxes(0, 1))
