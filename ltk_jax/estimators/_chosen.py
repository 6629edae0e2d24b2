"""A kernel that was chosen, weights and all, as the one kernel of a fit: exact or approximate."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.pytrees import with_leaves
from ltk_jax._selection.changes import with_seasons_apart
from ltk_jax._selection.default_kernel import DefaultKernel
from ltk_jax._selection.holdout import Holdout, group_size
from ltk_jax._selection.training import Training
from ltk_jax.estimators import _blocked
from ltk_jax.estimators._expansions import FeatureExpansion, Features, RowExpansion
from ltk_jax.estimators._given import Approximation
from ltk_jax.estimators._problem import Kernels
from ltk_jax.estimators._solving import on_host
from ltk_jax.kernels import Kernel, Matern, MaternMixture, Sum, White, _pieces
from ltk_jax.kernels._views import Views
from ltk_jax.operators import LowRankKernels
from ltk_jax.operators._scaled import times
from ltk_jax.operators._stored import StoredKernels

# The two linear kernels need no approximation, so the two Materns have the rank of all four.
RANK_FACTOR = 2
# Those of `MaternMixture(1)`.
_MATERNS = Matern(1.0, nu=1.5), Matern(3**0.5, nu=0.5)
# Of the noise, the share that a row's copies are taken to have in common; and the rows with one
# key. More would let changes within a cluster overrule the differences between clusters.
_SHARE_OF_COPIES, _SHARE_OF_A_KEY = 0.99, 0.8


class Nugget(NamedTuple):
    """A `share` of the noise becomes a `White` term on some `columns`, of `variance` times gamma.

    The total noise of a typical set of rows that agree in them stays as it was.
    """

    share: float = 0.0
    variance: float = 0.0
    columns: tuple[int, ...] = ()

    @classmethod
    def of(cls, training: Training, holdout: Holdout, views: Views) -> Self:
        """So that the model follows the rows, or the clusters, that it has seen."""
        read, weight = tuple(sorted(set().union(*views))), holdout.weight
        if _has_seen_rows_often(training, holdout):
            return cls(_SHARE_OF_COPIES, _SHARE_OF_COPIES, read)
        if holdout.key is None or holdout.key not in read:
            return cls()
        size = group_size(holdout.groups, weight / weight[weight > 0].mean())
        return cls(_SHARE_OF_A_KEY, _SHARE_OF_A_KEY / size, (holdout.key,))


def _has_seen_rows_often(training: Training, holdout: Holdout) -> bool:
    """Whether most of the weight is that of rows into which many exact copies were pooled."""
    weight = holdout.weight
    if weight[holdout.importance < weight].sum() <= weight.sum() / 2:
        return False
    return len(np.unique(training.X[training.weight > 0], axis=0)) <= int(np.sum(weight > 0))


def _in_use(chosen: DefaultKernel) -> dict[int, Kernel]:
    return {v: kernel for v, kernel in enumerate(chosen.kernels) if chosen.weights[v].any()}


def _kernels(
    chosen: DefaultKernel, operator: Any, expansion: Any, forms: Any, terms: Any
) -> Kernels:
    """`forms` gives each term's c'Kc from a result, by its view and its place there."""

    def named(result: Any) -> Any:
        squares = np.zeros(chosen.weights.shape)
        for place, form in forms(result).items():
            squares[place] = max(form, 0)
        weights = chosen.reported_weights()
        return dataclasses.replace(
            result, weights=weights, norms=np.sqrt(weights * squares.ravel())
        )

    return Kernels(operator, chosen.owners, chosen.labels, expansion, lambda _: terms, named)


def _terms(kernel: Kernel) -> list[Kernel]:
    """Its `_terms`, but with the Materns as mixtures, which the program that predicts can serve."""
    smooth, *linear = (kernel._replace(kernel=x) for x in kernel._children()[0]._children())
    names = [number.name for number in smooth._numbers()]
    return [
        with_leaves(smooth, {names.index(x): np.zeros(())}) for x in ("rough", "smooth")
    ] + linear


def exact(training: Training, chosen: DefaultKernel, nugget: Nugget) -> Kernels:
    """The nugget counts towards the first view that reads its columns, in use if any is."""
    X, used = training.X[padding.row_cycle(len(training.X))], _in_use(chosen)
    apart = {v: with_seasons_apart(kernel) for v, kernel in used.items()}
    terms = [term for own in apart.values() for term in own]
    # The seasons' part is reported as that of one more view.
    views = [x for v, own in apart.items() for x in (v, len(chosen.kernels))[: len(own)]]
    if nugget.share:
        white = nugget.variance * chosen.gamma * White().on(nugget.columns)
        terms.append(white._cast(np.float64)._resolve(chosen.header))
        reads = [bool({*nugget.columns} & {*x._reads(X.shape[1])}) for x in chosen.kernels]
        views.append(next((v for v in used if reads[v]), reads.index(True)))
    stack = StoredKernels(jax.device_put(_pieces.gram(Sum(tuple(terms)), X)[None]))

    def expansion(_: Any, support: np.ndarray, coef: np.ndarray) -> RowExpansion:
        return RowExpansion(tuple(terms), tuple(views), training.X[support], coef)

    def forms(result: Any) -> dict[Any, float]:
        coef = np.reshape(result.coef, (len(X), *training.y.shape[1:]))
        return {
            (v, j): np.sum(coef * padding.in_batches(_pieces.against(term, X, coef), X))
            for v, kernel in used.items()
            for j, term in enumerate(_terms(kernel) if chosen.is_from_search else kernel._terms())
        }

    return _kernels(chosen, times(stack, np.ones(1)), expansion, forms, terms)


def blocked(training: Training, chosen: DefaultKernel, seed: int) -> Kernels:
    """A sample of the rows is fitted exactly."""
    if len(training.y) <= _blocked.ROWS:
        return exact(training, chosen, Nugget())
    whole = _blocked.kernels(training, chosen.kernels, chosen.labels, seed)
    return whole._replace(owners=chosen.owners, shares=chosen.reported_weights())


def approximated(
    chosen: DefaultKernel, training: Training, weight: np.ndarray, approximation: Approximation
) -> Features:
    """With landmarks among the rows of some `weight`."""
    wider, used = approximation._replace(rank=RANK_FACTOR * approximation.rank), _in_use(chosen)
    rows, inputs, weights, linear = training.X[wider.landmarks(weight)], [], [], []
    for v, kernel in used.items():
        (mixture,) = (node for node in kernel._nodes() if isinstance(node, MaternMixture))
        weights += [mixture.smooth, mixture.rough]
        inputs.append(_pieces.as_linear(kernel._terms()[0]))
        linear += [(v, term) for term in kernel._terms()[len(_MATERNS) :]]
    blocks = [_pieces.features(kernel, rows) for kernel in inputs]
    blocks[-1] = padding.with_zero_columns(blocks[-1])
    edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
    feature_map = wider.feature_map(np.hstack(blocks), _MATERNS, [*map(range, edges, edges[1:])])
    views, terms = zip(*linear, strict=True)
    views = *np.repeat([*used], len(_MATERNS)).tolist(), *views
    return Features(Sum(tuple(inputs)), on_host(feature_map), np.array(weights), terms, views)


def lost_variance(features: Features, X: np.ndarray) -> float:
    """The mean by which the approximate kernel falls short on the diagonal, at the rows X."""

    def kept(rows: np.ndarray) -> Any:
        return sum(np.sum(x**2, axis=1) for x in features.blocks(rows)[: len(features.weights)])

    return max(0.0, float(features.weights.sum() - padding.in_batches(kept, X).mean()))


def low_rank(training: Training, chosen: DefaultKernel, features: Features) -> Kernels:
    sizes = [block.shape[1] for block in features.blocks(training.X[:1])]
    found = features(training.X[padding.row_cycle(len(training.X))]).T
    n_linear = sum(sizes[len(features.weights) :])
    found = np.pad(found, [(0, padding.round_width(n_linear) - n_linear), (0, 0)])
    operator = LowRankKernels(jax.device_put(found[None]))

    def coef(result: Any) -> list[np.ndarray]:
        return np.split(np.array(operator.linear_coef(result))[0], np.cumsum(sizes))[:-1]

    def expansion(result: Any, support: np.ndarray, _: np.ndarray) -> FeatureExpansion:
        return FeatureExpansion(features, tuple(coef(result)), len(support))

    def forms(result: Any) -> dict[Any, float]:
        each = enumerate(zip(views := features.views, coef(result), strict=True))
        return {(v, views[:j].count(v)): np.sum(x**2) for j, (v, x) in each}

    return _kernels(chosen, operator, expansion, forms, [*_in_use(chosen).values()])
