"""Low-rank approximations to a bank of kernels: Nyström's, and random Fourier features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ltk_jax._base.arrays import divide, map_rows, nan_if, root
from ltk_jax._base.compiling import compiled
from ltk_jax._base.inputs import Faults, any_fault, as_count, cast, raise_first
from ltk_jax._base.pytrees import pytree, static
from ltk_jax._numerics import linalg
from ltk_jax.kernels import Bank, _bank, make_bank
from ltk_jax.kernels._bank import BankKernels, _Part, _View
from ltk_jax.kernels._views import take_columns
from ltk_jax.operators._low_rank import LowRankKernels

_TILE_ENTRIES = 2**21  # features that are computed at once


@pytree
class _Nystroem:
    """K(Z, Z)^(-1/2) K(Z, x) for landmarks Z. `inverse_roots` is (views, kernels, r, r)."""

    inverse_roots: jax.Array

    @classmethod
    def of(cls, bank: Bank) -> list["_Nystroem"]:
        def inverse_root(view: _View) -> jax.Array:
            grams = _bank._raw(bank, view, bank.X, bank.X)  # Rough ones may be indefinite.
            # A ridge at the size of the rounding: unlike a cut, it has derivatives at equal roots.
            largest = jnp.max(jnp.sum(jnp.abs(grams), axis=2), axis=1)[:, None, None]
            ridge = jnp.where(largest > 0, 8 * jnp.finfo(grams.dtype).eps * largest, 1)
            identity = jnp.broadcast_to(jnp.eye(len(bank.X), dtype=grams.dtype), grams.shape)
            lower = linalg.cholesky(grams + ridge * identity)
            return linalg.solve_triangular(lower, identity)

        return list(map(cls, _bank._map_views(bank, inverse_root)))

    def features(self, bank: Bank, view: _View, X: jax.Array) -> jax.Array:
        return self.inverse_roots[view.turn] @ _bank._raw(bank, view, X, bank.X, roughly=True).mT


@pytree
class _Fourier:
    """sqrt(2 / r) a cos(w'x + phase), with each kernel's own draws of `frequencies`.

    Where views are padded, those are (r, d), for all the table's columns.
    """

    frequencies: tuple[Any, ...]
    phases: jax.Array

    @classmethod
    def of(cls, bank: Bank, part: _Part, rank: int, key: jax.Array) -> "_Fourier":
        first, *others = jax.random.split(key, 1 + len(part.kernels))
        row = bank.X if part.is_padded else bank.X[:, list(part.views[0])]
        kernels = zip(part.kernels, others, strict=True)
        frequencies = tuple(kernel._frequencies(key, rank, row) for kernel, key in kernels)
        return cls(frequencies, jax.random.uniform(first, (rank, 1), row.dtype, 0, 2 * jnp.pi))

    def features(self, bank: Bank, view: _View, X: jax.Array) -> jax.Array:
        def evaluate(positions: jax.Array) -> jax.Array:
            pairs, features = _bank._pairs(view, positions, X, bank.X), []
            for kernel, drawn in zip(view.part.kernels, self.frequencies, strict=True):
                own = take_columns(drawn, positions) if view.part.is_padded else drawn
                amplitudes, angles = kernel._waves(own, pairs)
                size = amplitudes * (2 / len(self.phases)) ** 0.5
                features.append(size * jnp.cos(angles + self.phases))
            return jnp.concatenate(features)

        return _bank._on_view(bank, view, evaluate)


@pytree
class FeatureMap:
    """r features for each kernel of a bank, as an immutable pytree. `make_feature_map` builds one.

    It holds no training rows but the landmarks, so with `linear_coef` it is a small model.
    """

    _exact: Bank  # neither centred nor normalised, and on the landmarks alone
    _methods: tuple[_Nystroem | _Fourier, ...]  # one for each part of the bank
    _means: jax.Array  # (n, r), over the training rows; zero without centring
    _scales: jax.Array  # (n,)
    _is_cosine: bool = static()

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each kernel, as in `Bank`."""
        return self._exact.names

    def kernels(self, X: Any) -> LowRankKernels:
        """The approximate kernels on the rows X (m, d), to fit on."""
        features, faults = _features(self, self._exact._matching(X))
        raise_first(faults)
        return LowRankKernels(features)

    def predict_per_kernel(self, linear_coef: Any, X: Any) -> jax.Array:
        """Each f_j at the rows X, (n, len(X)) or (n, len(X), k), computed a batch at a time.

        Their sum plus the result's intercept is the prediction. `linear_coef` comes from
        `LowRankKernels.linear_coef`.
        """
        coef = cast(linear_coef, "linear_coef", self._means.dtype)
        if coef.shape[:2] != self._means.shape or coef.ndim > 3:
            raise ValueError(
                f"linear_coef must begin with the shape {self._means.shape}, but has {coef.shape}. "
                "Get it from the kernels that were fitted: kernels.linear_coef(result)."
            )
        parts, faults = _parts(self, coef, self._exact._matching(X))
        raise_first(faults)
        return parts

    @property
    def _tile(self) -> int:
        return max(64, _TILE_ENTRIES // self._means.size)

    def _view_features(self, view: _View, X: jax.Array) -> jax.Array:
        bank, means = self._exact, view.of(self._means)[:, :, None]
        features = self._methods[view.place].features(bank, view, X)
        scales = view.of(self._scales)[:, None]
        if self._is_cosine:
            raw, mean_square = _bank._raw(bank, view, X), jnp.sum(means**2, axis=1)
            diagonal = _bank._centered_diagonal(raw, jnp.sum(features * means, axis=1), mean_square)
            scales = divide(1, root(diagonal))
        return (features - means) * scales[:, None, :]

    def _all_features(self, X: jax.Array) -> jax.Array:
        features = _bank._map_views(self._exact, lambda view: self._view_features(view, X))
        return _bank._joined(features)


def make_feature_map(
    X: Any,
    kernels: BankKernels,
    n_components: int,
    *,
    method: str = "nystroem",
    key: jax.Array | None = None,
    views: Any = "all",
    relative: bool = False,
    center: bool = False,
    normalize: str | None = None,
) -> FeatureMap:
    """Approximate each kernel of `make_bank(X, kernels, ...)` by `n_components` features.

    Time and memory are linear in the rows. A fit's gap then refers to the approximate kernels.

    Args:
        X, kernels, views, relative, center, normalize: As in `make_bank`.
        n_components: r, the rank of each kernel.
        method: "nystroem" takes r of the rows as landmarks, or all if there are no more: then it
            is exact. "fourier" serves expressions of `Gaussian`, `Laplacian`, `Matern` and
            `Periodic` kernels.
        key: A JAX key for the random choices. None means a fixed one.

    >>> import numpy as np
    >>> import ltk_jax as ltk
    >>> X = np.random.default_rng(0).uniform(-2, 2, size=(500, 3))
    >>> feature_map = make_feature_map(X, ltk.kernels.Gaussian(0.5), 10, views="columns")
    >>> kernels = feature_map.kernels(X)
    >>> result = ltk.fit_mkl(kernels, np.sin(X[:, 1]), gamma=0.1)
    >>> parts = feature_map.predict_per_kernel(kernels.linear_coef(result), [[0, np.pi / 2, 0]])
    >>> round(float(parts.sum()), 2)
    1.0
    """
    rank = as_count(n_components, "n_components")
    if method not in ("nystroem", "fourier"):
        raise ValueError(f'method must be "nystroem" or "fourier", not {method!r}.')
    _bank._check_normalize(normalize)
    bank = make_bank(X, kernels, views=views, relative=relative)
    key = jax.random.key(0) if key is None else key
    return _learn(bank, key, rank, method, bool(center), normalize)


@compiled("rank", "method", "center", "normalize")
def _learn(
    bank: Bank, key: jax.Array, rank: int, method: str, center: bool, normalize: str | None
) -> FeatureMap:
    X, traces = bank.X, bank._statistics.diagonal.sum(axis=1)
    rank = rank if method == "fourier" else min(rank, len(X))
    landmarks = X[:1] if method == "fourier" else X[jax.random.permutation(key, len(X))[:rank]]
    bank = _bank._with(
        dataclasses.replace(bank, X=landmarks), "training", [None] * len(bank._parts)
    )
    chosen: Any
    if method == "fourier":
        chosen = tuple(_Fourier.of(bank, part, rank, key) for part in bank._parts)
    else:
        chosen = tuple(_Nystroem.of(bank))
    means, scales = jnp.zeros((len(traces), rank), X.dtype), jnp.ones_like(traces)
    if center:
        plain = FeatureMap(bank, chosen, means, scales, False)
        tile = min(plain._tile, len(X))

        def add(turn: jax.Array, total: jax.Array) -> jax.Array:
            rows = turn * tile + jnp.arange(tile)
            features = plain._all_features(jnp.take(X, rows, axis=0, mode="clip"))
            return total + features @ (rows < len(X)).astype(X.dtype)

        means = lax.fori_loop(0, -(-len(X) // tile), jax.checkpoint(add), means) / len(X)
        left = traces - len(X) * jnp.sum(means**2, axis=1)
        traces = jnp.where(left > 100 * rank * jnp.finfo(X.dtype).eps * traces, left, 0)
    if normalize == "trace":
        scales = divide(1, root(traces))
    return FeatureMap(bank, chosen, means, scales, normalize == "cosine")


@compiled()
def _features(feature_map: FeatureMap, X: jax.Array) -> tuple[jax.Array, Faults]:
    faults = _bank._faults(feature_map._exact, X)
    X = nan_if(any_fault(faults), X, (feature_map, X))
    return map_rows(feature_map._all_features, X, feature_map._tile, 2), faults


@compiled()
def _parts(feature_map: FeatureMap, coef: jax.Array, X: jax.Array) -> tuple[jax.Array, Faults]:
    bank, faults = feature_map._exact, _bank._faults(feature_map._exact, X)

    def rows(X: jax.Array) -> jax.Array:
        def if_used(view: _View) -> jax.Array:
            def evaluate() -> jax.Array:
                return jnp.einsum("jrt,jr...->jt...", feature_map._view_features(view, X), own)

            own = view.of(coef)
            zeros = jnp.zeros((len(own), len(X), *coef.shape[2:]), X.dtype)
            return lax.cond(jnp.any(own != 0), evaluate, lambda: zeros)

        return _bank._joined(_bank._map_views(bank, if_used))

    parts = map_rows(rows, X, feature_map._tile, 1)
    return nan_if(any_fault(faults), parts, (feature_map, coef, X)), faults
