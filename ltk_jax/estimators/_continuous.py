"""The estimators that search a whole family of kernels."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._continuous.fit import fit_continuous
from ltk_jax.estimators import _left_out, _padding
from ltk_jax.estimators._alpha import AlphaRange
from ltk_jax.estimators._base import distinct
from ltk_jax.estimators._covariates import level
from ltk_jax.estimators._expansion import KernelEstimator, KernelRegressor, RowFunction
from ltk_jax.estimators._roles import Classifier
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._training import WORTH_A_WARM_START, Posed, Training
from ltk_jax.estimators._validation import SAMPLE_ROWS
from ltk_jax.kernels import GaussianFamily, LaplacianFamily
from ltk_jax.kernels._families import KernelFamily, RateFamily, cast_family

# The m by m matrices that the search and the certificate hold.
_SEARCH_MATRICES = 6
_FAMILIES = {"gaussian": GaussianFamily, "laplacian": LaplacianFamily}


@compiled()
def _mixture_gram(
    family: KernelFamily, params: jax.Array, weights: jax.Array, X: Any, Z: Any
) -> jax.Array:
    """The mixture between X and Z. The kernels in use come first, and no other is evaluated."""
    grams = family._grams(X, Z)
    return lax.fori_loop(
        0,
        jnp.sum(weights > 0),
        lambda j, total: total + weights[j] * grams(params[j]),
        jnp.zeros((len(X), len(Z)), X.dtype),
    )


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
            return dataclasses.replace(
                self.family, blocks=self._by_coded_column(self.family.blocks)
            )
        if not isinstance(self.family, str) or self.family not in _FAMILIES:
            raise ValueError(
                'family must be "gaussian", "laplacian" or a family from ltk_jax.kernels, '
                f"not {self.family!r}."
            )
        family = _FAMILIES[self.family]
        return family.from_data(X, self._by_coded_column(family(0, 0, self.blocks).blocks))

    def _require_memory(self, training: Training, family: KernelFamily) -> None:
        size = cast_family(family, jax.device_put(self._penalised(training.X[:1])))[0]._size
        slots = self.max_kernels if isinstance(self.max_kernels, int) else 32
        needs = self._needs(training, slots, training.X.shape[1])
        # With few rates their distances are held, and otherwise each kernel in use.
        held = size if isinstance(family, RateFamily) and size <= 4 else slots + min(size, 16)
        held += (size + 1) // 2 if 2 < size <= 16 else 0  # the ascents' table of distinct pairs
        cure = "An MKL estimator with n_components=500 needs memory in proportion to the rows. "
        self._require(needs.exact(held + _SEARCH_MATRICES), f"{len(training.y):,} rows", cure)

    def _prepare(self, training: Training) -> None:
        is_named = isinstance(self.family, str)
        if self._is_scaled(self.scale, is_named and self.blocks is None):
            factors: Any = self._coding_.standardising(training.X, training.weight)
        else:
            factors = (
                self._coding_.rescaling_times(training.X, training.weight) if is_named else 1.0
            )
        self._column_factors_ = factors
        self.family_ = self._family(self._penalised(training.X[training.weight > 0]))
        self._require_memory(training, self.family_)

    def _sample_size(self, training: Training, posed: Posed) -> float:
        return SAMPLE_ROWS // 2

    def _alpha_range(self, training: Training, posed: Posed) -> AlphaRange:
        return super()._alpha_range(training, posed)._replace(step=3.0)

    def _pose(self, training: Training) -> Posed:
        options: Any = self._options() | {
            "max_kernels": self.max_kernels,
            "n_starts": self.n_starts,
        }
        options["key"] = jax.random.key(self._seed()) if self._seed() else None
        (m, d), rows, family = training.X.shape, _padding.row_cycle(len(training.X)), self.family_
        X, y = jax.device_put(self._as_searched(training.X[rows])), training.y[rows]
        Z = self._covariates_(training.X)
        options["covariates"] = Z = Z if Z is None else Z[rows]

        def fit(alpha: Any, weight: np.ndarray, **stopping: Any) -> Any:
            weight = _padding.with_zero_rows(weight)
            return fit_continuous(family, X, y, alpha, sample_weight=weight, **options | stopping)

        def left_out(result: Any, alpha: float, weight: np.ndarray) -> np.ndarray:
            total, parts, first = np.zeros((m, m)), [], np.eye(len(result.weights))[0]
            for j in np.flatnonzero(result.weights):
                params = np.roll(result.params, -j, axis=0)
                gram: Any = _mixture_gram(result.family, params, result.weights[j] * first, X, X)
                total += (gram := np.asarray(gram)[:m, :m])
                parts.append(gram @ result.coef[:m])
            ridge = _left_out.kernel_ridge(total, weight, alpha)
            rest = level(result, self._covariates_(training.X))
            basis = self._covariates_.basis(training.X, weight, self.fit_intercept)
            return _left_out.left_out(ridge, y[:m], np.array(parts), rest, weight, basis)

        work = m**2 * (3 * m + 3000 + d)
        return Posed(
            fit,
            lambda result: result.predict(X, covariates=Z),
            left_out=left_out if self._has_square_loss() else None,
            work=work,
            starts_warm=work > WORTH_A_WARM_START,
        )

    def _penalised(self, X: np.ndarray) -> np.ndarray:
        """The columns that the kernels read, scaled."""
        return (X * self._column_factors_)[:, self._covariates_.others(X.shape[1])]

    def _as_searched(self, X: np.ndarray) -> np.ndarray:
        """Those, with a round number of columns, if the family cannot tell."""
        X, family = self._penalised(X), self.family_
        is_blind = isinstance(family, RateFamily) and family.blocks is None
        return _padding.with_zero_columns(X) if is_blind else X

    def _keep(self, training: Training, result: Any) -> Any:
        used = result.weights > 0
        self.family_, self.params_ = on_host(result.family), result.params[used]
        self.param_names_ = self._param_names()
        self.weights_ = result.weights[used]
        self.weight_names_ = distinct(
            ", ".join(f"{name}={value:.3g}" for name, value in zip(self.param_names_, omega))  # noqa: B905
            for omega in self.params_
        )
        result = self._keep_expansion(training, result)
        return dataclasses.replace(result, X=self._penalised(training.X))

    def _param_names(self) -> list[str]:
        blocks, count = getattr(self.family_, "blocks", None), self.params_.shape[1]
        if blocks is None:
            return ["omega"] if count == 1 else [f"omega[{j}]" for j in range(count)]
        given = getattr(self.family, "blocks", self.blocks)
        if not isinstance(given, str):
            return list(map(str, np.unique(blocks)))
        apart = self._unpenalised_columns()
        return [name for j, name in enumerate(self._column_names()) if j not in apart]

    def _kernel_to(self, Z: np.ndarray) -> RowFunction:
        mixture, Z = (self.family_, self.result_.params, self.result_.weights), self._as_searched(Z)
        return lambda X: _mixture_gram(*mixture, self._as_searched(X), Z)

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        return self._expand(self._kernel_to, X) + self._level(X)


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
        unpenalized, scale, fit_intercept, tol, max_iter, progress: Likewise.

    >>> from sklearn.datasets import make_circles
    >>> X, y = make_circles(60, factor=0.3, noise=0.05, random_state=0)
    >>> ContinuousKernelClassifier().fit(X, y).predict([[0, 0], [1, 0]]).tolist()
    [1, 0]
    """


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ContinuousKernelRegressor(_Continuous, KernelRegressor):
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
