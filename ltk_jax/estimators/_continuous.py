"""The estimators that search a whole family of kernels."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._continuous.fit import fit_continuous
from ltk_jax._continuous.mixture import mixture_gram
from ltk_jax._selection import alpha_range
from ltk_jax._selection.held_out import SAMPLE_ROWS
from ltk_jax._selection.holdout import Holdout
from ltk_jax._selection.training import AlphaRange, AsRidge, Training
from ltk_jax.estimators._base import distinct
from ltk_jax.estimators._kernel_model import KernelEstimator
from ltk_jax.estimators._kernel_predictor import RowFunction
from ltk_jax.estimators._problem import (
    WORTH_A_WARM_START,
    FittedModel,
    OutputUnits,
    PendingFit,
    Prepared,
)
from ltk_jax.estimators._roles import Classifier, Regressor
from ltk_jax.kernels import GaussianFamily, LaplacianFamily
from ltk_jax.kernels._families import KernelFamily, RateFamily, cast_family

# The m by m matrices that the search and the certificate hold.
_SEARCH_MATRICES = 6
_FAMILIES = {"gaussian": GaussianFamily, "laplacian": LaplacianFamily}


def _as_searched(family: KernelFamily, X: np.ndarray) -> np.ndarray:
    """With a round number of columns, if the family cannot tell."""
    is_blind = isinstance(family, RateFamily) and family.blocks is None
    return padding.with_zero_columns(X) if is_blind else X


@dataclasses.dataclass(frozen=True)
class MixtureExpansion:
    """The expansion in a mixture of a family's kernels, which read `columns` times `factors`."""

    family: KernelFamily
    params: np.ndarray
    weights: np.ndarray
    factors: Any
    columns: Any
    support_vectors: np.ndarray
    coef: np.ndarray

    @property
    def size(self) -> int:
        return len(self.coef)

    def _read(self, X: np.ndarray) -> np.ndarray:
        return _as_searched(self.family, (X * self.factors)[:, self.columns])

    def to(self, Z: np.ndarray) -> RowFunction:
        given = self.family, self.params, self.weights, self._read(Z)
        family, params, weights, Z = jax.device_put(given)
        return lambda X: mixture_gram(family, params, weights, self._read(X), Z)

    def diagonal(self, X: np.ndarray) -> np.ndarray:
        return np.diagonal(self.to(X)(X))

    def parts(self, X: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        kernel = self.to(self.support_vectors[padding.row_cycle(self.size)])
        coef = padding.with_zero_rows(self.coef)
        yield 0, padding.in_batches(lambda batch: np.asarray(kernel(batch)) @ coef, X)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Continuous(KernelEstimator):
    family: Any = "gaussian"
    blocks: Any = None
    max_kernels: int | None = None
    n_starts: int = 8
    scale: bool | None = None

    _default_max_iter: ClassVar[int] = 50

    def _by_coded_column(self, blocks: Any) -> Any:
        """The coded columns of a column are in its block. A covariate's label is not used."""
        source, width = self._coding_.source, self.n_features_in_
        if blocks is None or (len(source) == width and not len(self._covariates_.positions)):
            return blocks
        labels = np.arange(width) if isinstance(blocks, str) else np.asarray(blocks)
        if len(labels) != width:
            raise ValueError(f"blocks has {len(labels)} labels but X has {width} columns.")
        return labels[source[self._covariates_.others(len(source))]]

    def _family(self, X: np.ndarray) -> KernelFamily:
        if isinstance(self.family, KernelFamily):
            if self.blocks is not None:
                raise ValueError("A family that is given whole has its own blocks: drop blocks.")
            if not isinstance(self.family, RateFamily):
                return self.family
            blocks = self._by_coded_column(self.family.blocks)
            return dataclasses.replace(self.family, blocks=blocks)
        if not isinstance(self.family, str) or self.family not in _FAMILIES:
            raise ValueError(
                'family must be "gaussian", "laplacian" or a family from ltk_jax.kernels, '
                f"not {self.family!r}."
            )
        family = _FAMILIES[self.family]
        return family.from_data(X, self._by_coded_column(family(0, 0, self.blocks).blocks))

    def _plan(self, training: Training) -> None:
        is_named, given = isinstance(self.family, str), (training.X, training.weight)
        if self._is_scaled(is_named and self.blocks is None):
            self._column_factors_: Any = self._coding_.standardising(*given)
        else:
            self._column_factors_ = self._coding_.rescaling_times(*given) if is_named else 1.0
        family = self._family(row := self._penalised(training.X[:1]))
        size = cast_family(family, jax.device_put(row))[0]._size
        slots = self.max_kernels if isinstance(self.max_kernels, int) else 32
        needs = self._needs(training, slots, training.X.shape[1])
        # With few rates their distances are held, and otherwise each kernel in use.
        held = size if isinstance(family, RateFamily) and size <= 4 else slots + min(size, 16)
        held += (size + 1) // 2 if 2 < size <= 16 else 0  # the ascents' table of distinct pairs
        cure = "An MKL estimator with n_components=500 needs memory in proportion to the rows. "
        self._require(needs.exact(held + _SEARCH_MATRICES), f"{len(training.y):,} rows", cure)

    def _prepare(self, training: Training, holdout: Holdout) -> Prepared:
        self.family_ = self._family(self._penalised(training.X[holdout.weight > 0]))
        return Prepared(self._pose, SAMPLE_ROWS // 2)

    def _pose(self, training: Training) -> PendingFit:
        options: Any = {"max_kernels": self.max_kernels, "n_starts": self.n_starts}
        options |= self._options() | {"key": jax.random.key(self._seed()) if self._seed() else None}
        (m, d), rows, family = training.X.shape, padding.row_cycle(len(training.X)), self.family_
        coded, y = training.X[rows], training.y[rows]
        X = jax.device_put(_as_searched(family, self._penalised(coded)))
        options["covariates"] = Z = self._covariates_(coded)

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = padding.with_zero_rows(weight)
            return fit_continuous(family, X, y, alpha, sample_weight=weight, **options | stopping)

        def as_ridge(result: Any, alpha: float, weight: np.ndarray) -> AsRidge:
            total, parts, first = np.zeros((len(y), len(y))), [], np.eye(len(result.weights))[0]
            for j in np.flatnonzero(result.weights):
                params = np.roll(result.params, -j, axis=0)
                gram: Any = mixture_gram(result.family, params, result.weights[j] * first, X, X)
                total += (gram := np.asarray(gram))
                parts.append(gram @ result.coef)
            basis = self._covariates_.basis(training.X, weight)
            return AsRidge(total, alpha, basis[rows], np.array(parts))

        def alphas() -> AlphaRange:
            found = alpha_range.for_squared_norm(training, self._loss(), self._covariates_, 1)
            return found._replace(step=3.0)

        return PendingFit(
            fit,
            lambda result, _: result.predict(X, covariates=Z),
            alphas,
            functools.partial(self._named, training),
            work := m**2 * (3 * m + 3000 + d),
            as_ridge if self._has_square_loss() else None,
            starts_warm=work > WORTH_A_WARM_START,
        )

    def _penalised(self, X: np.ndarray) -> np.ndarray:
        """The columns that the kernels read, scaled."""
        return (X * self._column_factors_)[:, self._covariates_.others(X.shape[1])]

    def _named(self, training: Training, result: Any, units: OutputUnits) -> FittedModel:
        result = dataclasses.replace(units.of_result(result), X=self._penalised(training.X))
        family, params = result.family, result.params[used := result.weights > 0]
        names = self._param_names(family, params.shape[1])
        labels = (", ".join(map("{}={:.3g}".format, names, omega)) for omega in params)
        attributes = {"family_": family, "params_": params, "param_names_": names}
        attributes |= {"weights_": result.weights[used], "weight_names_": distinct(labels)}
        reading = self._column_factors_, self._covariates_.others(training.X.shape[1])

        def expansion(support: np.ndarray, coef: np.ndarray) -> MixtureExpansion:
            mixture = family, result.params, result.weights
            return MixtureExpansion(*mixture, *reading, training.X[support], coef)

        return self._fitted(training, result, expansion, attributes)

    def _param_names(self, family: KernelFamily, count: int) -> list[str]:
        blocks = getattr(family, "blocks", None)
        if blocks is None:
            return ["omega"] if count == 1 else [f"omega[{j}]" for j in range(count)]
        given = getattr(self.family, "blocks", self.blocks)
        if not isinstance(given, str):
            return list(map(str, np.unique(blocks)))
        apart = self._unpenalised_columns()
        return [name for j, name in enumerate(self._column_names()) if j not in apart]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ContinuousKernelClassifier(_Continuous, Classifier):
    """A classifier that learns a mixture over a continuous family of kernels.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over every mixture of the
    family's kernels, by `fit_continuous`. All classes share the mixture.

    Args:
        loss: "square", "squared_hinge", "hinge", "logistic", or one of `ltk_jax.losses`.
        class_weight: None, "balanced", or a dict from labels to factors on their rows' weights.
        alpha, family, blocks, max_kernels, n_starts, random_state, memory_budget: As in
            `ContinuousKernelRegressor`, which also lists the fitted attributes.
        unpenalized, scale, fit_intercept, cv, tol, max_iter, progress: Likewise.

    >>> from sklearn.datasets import make_circles
    >>> X, y = make_circles(60, factor=0.3, noise=0.05, random_state=0)
    >>> ContinuousKernelClassifier().fit(X, y).predict([[0, 0], [1, 0]]).tolist()
    [1, 0]
    """


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ContinuousKernelRegressor(_Continuous, Regressor):
    """A regressor that learns a mixture over a continuous family of kernels.

    It minimises the summed loss plus alpha ||f||^2 over the model f and over every mixture of the
    family's kernels, by `fit_continuous`. Several outputs share the mixture.

    Args:
        alpha: The penalty's strength, which the functions call gamma. None chooses it.
        family: "gaussian" or "laplacian", with the range of rates that `from_data` chooses; or any
            family from `ltk_jax.kernels`.
        blocks: For a family given by name: None for one rate, "columns" for one per column, or
            each column's label. Fits with one or two rates are certified.
        unpenalized: Columns, by name or position, that enter linearly and with no penalty. No
            kernel reads them. Their coefficients are `covariate_coef_`, named in
            `covariate_names_`.
        max_kernels, n_starts, tol, max_iter: As in `fit_continuous`; None takes its default.
        random_state: The seed of a search that cannot be certified. None is a fixed seed.
        scale: Whether to standardise the columns, to which `params_` and `result_` then refer. None
            means so if alpha is being chosen, for a family that is given by name with no blocks.
        cv: A number of folds or a splitter, for alpha and uncertainty.
        memory_budget, progress: As in `MKLRegressor`.
        loss: "square", "poisson", or one of `ltk_jax.losses` such as `Quantile(0.9)`.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Attributes:
        params_: The omega of each kernel in use, (kept, P). `param_names_` names its columns.
        weights_: Their weights, heaviest first, named by `weight_names_`.
        family_: The family that was searched.
        support_: The training rows that the model uses; `dual_coef_` holds their coefficients.
        gap_: The relative duality gap; `status_` and `certified_` go with it.
        result_: The `ContinuousResult`, in NumPy arrays.

    >>> import numpy as np
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> model = ContinuousKernelRegressor(alpha=1e-3).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(2).tolist(), model.certified_
    ([1.0], True)
    """
