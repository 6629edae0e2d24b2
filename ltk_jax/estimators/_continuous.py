"""The estimators that search a whole family of kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ltk_jax._base.compiling import compiled
from ltk_jax._continuous.fit import fit_continuous
from ltk_jax.estimators import _padding
from ltk_jax.estimators._base import Classifier, Posed, Regressor, Training, distinct, on_host
from ltk_jax.estimators._expansion import KernelEstimator
from ltk_jax.estimators._memory import budget_in_bytes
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


def _widened(family: KernelFamily, X: np.ndarray) -> np.ndarray:
    """With a round number of columns, if the family cannot tell."""
    is_blind = isinstance(family, RateFamily) and family.blocks is None
    return _padding.with_zero_columns(X) if is_blind else X


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Continuous(KernelEstimator):
    family: Any = "gaussian"
    blocks: Any = None
    max_kernels: int | None = None
    n_starts: int = 8

    def _family(self, training: Training) -> KernelFamily:
        if isinstance(self.family, KernelFamily):
            if self.blocks is not None:
                raise ValueError("A family that is given whole has its own blocks: drop blocks.")
            return self.family
        if not isinstance(self.family, str) or self.family not in _FAMILIES:
            raise ValueError(
                'family must be "gaussian", "laplacian" or a family from ltk_jax.kernels, '
                f"not {self.family!r}."
            )
        counted = jax.device_put(training.X[training.weight > 0])
        return _FAMILIES[self.family].from_data(counted, self.blocks)

    def _require_memory(self, training: Training, family: KernelFamily) -> None:
        size = cast_family(family, jax.device_put(training.X[:1]))[0]._size
        slots = self.max_kernels if isinstance(self.max_kernels, int) else 32
        needs = self._needs(training, slots, training.X.shape[1])
        # With few rates their distances are held, and otherwise each kernel in use.
        held = size if isinstance(family, RateFamily) and size <= 4 else slots + min(size, 16)
        held += (size + 1) // 2 if 2 < size <= 16 else 0  # the ascents' table of distinct pairs
        needs.require(
            needs.exact(held + _SEARCH_MATRICES),
            budget_in_bytes(self.memory_budget),
            "An MKL estimator with n_components=500 needs memory in proportion to the rows. ",
        )

    def _pose(self, training: Training) -> Posed:
        options = self._options(training.weight)
        options |= {"max_kernels": self.max_kernels, "n_starts": self.n_starts}
        options["key"] = jax.random.key(self._seed())
        family, rows = self._family(training), _padding.row_cycle(len(training.X))
        self._require_memory(training, family)
        X, y = jax.device_put(_widened(family, training.X[rows])), training.y[rows]
        return Posed(
            lambda alpha, init: fit_continuous(family, X, y, alpha, init=init, **options),
            lambda result: result.predict(X),
        )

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
        return dataclasses.replace(result, X=training.X.copy())

    def _param_names(self) -> list[str]:
        blocks, count = getattr(self.family_, "blocks", None), self.params_.shape[1]
        if blocks is None:
            return ["omega"] if count == 1 else [f"omega[{j}]" for j in range(count)]
        return self._column_names() if blocks == "columns" else list(map(str, np.unique(blocks)))

    def _gram(self, X: np.ndarray, Z: np.ndarray) -> jax.Array:
        family, result = self.family_, self.result_
        X, Z = _widened(family, X), _widened(family, Z)
        return _mixture_gram(family, result.params, result.weights, X, Z)

    def _values(self, X: np.ndarray, task: np.ndarray | None) -> np.ndarray:
        return self._expand(self._gram, X) + self.intercept_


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
        fit_intercept, tol, max_iter: Likewise.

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
        alpha: The penalty's strength, which the functions call gamma.
        family: "gaussian" or "laplacian", with the range of rates that `from_data` chooses; or any
            family from `ltk_jax.kernels`.
        blocks: For a family given by name: None for one rate, "columns" for one per column, or
            each column's label. Fits with one or two rates are certified.
        max_kernels, n_starts, tol, max_iter: As in `fit_continuous`; None takes its default.
        random_state: The seed of a search that cannot be certified. None is a fixed seed.
        memory_budget: As in `MKLRegressor`. A fit that needs more is refused.
        loss: "square", or one of `ltk_jax.losses` such as `Huber(1.0)`.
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
