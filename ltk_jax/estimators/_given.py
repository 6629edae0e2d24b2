"""The kernels that an MKL estimator was given, on each view: stored, tiled or approximate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._base import padding
from ltk_jax._base.inputs import is_traced, raise_first
from ltk_jax._selection import given_kernel
from ltk_jax._selection.held_out import SAMPLE_ROWS
from ltk_jax._selection.kernel_search import Blocks
from ltk_jax._selection.training import Training
from ltk_jax.estimators import _blocked
from ltk_jax.estimators._expansions import FeatureExpansion, Features, RowExpansion
from ltk_jax.estimators._problem import Kernels
from ltk_jax.estimators._solving import on_host
from ltk_jax.estimators._views import TableView, side_by_side
from ltk_jax.kernels import Kernel, Linear, Scaled, Sum, _pieces, make_bank
from ltk_jax.operators import make_feature_map, tiled
from ltk_jax.operators._scaled import stack_and_factors, times, unit_variance_factors

# The kernels start with equal variances, as measured on this many rows.
_FEW_ROWS = 128


class Approximation(NamedTuple):
    """An estimator's `n_components`, `approximation` and seed."""

    rank: int
    method: str
    seed: int

    def landmarks(self, weight: np.ndarray) -> np.ndarray:
        """Rows of some weight, so neither padding nor held out."""
        return np.random.default_rng(self.seed).permutation(np.flatnonzero(weight))[: self.rank]

    def feature_map(self, landmarks: np.ndarray, kernels: Any, views: Any) -> Any:
        options: Any = {"method": self.method, "key": jax.random.key(self.seed), "views": views}
        return make_feature_map(jax.device_put(landmarks), kernels, self.rank, **options)


def tuned(views: Sequence[TableView], data: Blocks, report: Callable[[], Any]) -> list[TableView]:
    """With the numbers under which a weighted sum of all their kernels makes y likeliest."""
    terms, held, count = list[Kernel](), set[int](), 0
    for view, kernel in ((x, single) for x in views for single in x.singles):
        raise_first(kernel._faults())
        whole = view.selecting(view.scaling(kernel))
        gram = _pieces.gram(whole, np.resize(data.X, (_FEW_ROWS, data.X.shape[1])))
        terms.append(Scaled(whole, np.float64(1 / (gram.diagonal().mean() - gram.mean() or 1))))
        # A kernel's own numbers come before those of the transforms around it.
        around = range(len(kernel._numbers()), len(whole._numbers()))
        held |= {count + j for j in (*given_kernel.held_numbers(kernel, ()), *around)}
        count += len(terms[-1]._numbers())
    blocks = data._replace(X=data.X.astype(data.y.dtype)).split(round_size=padding.round_size)
    choice = given_kernel.learn_numbers(blocks, Sum(tuple(terms)), held, report=report)
    found = iter(jax.tree.map(lambda x: np.array(x, float)[0], choice.stacks[0].kernel).kernels)

    def learned(kernel: Kernel) -> Kernel:
        form: Any = jax.tree.structure(kernel)
        return jax.tree.unflatten(form, jax.tree.leaves(next(found))[: form.num_leaves])

    return [view.with_kernels([*map(learned, view.singles)]) for view in views]


def blocked(training: Training, views: Sequence[TableView], is_scaled: bool, seed: int) -> Kernels:
    """For the one kernel of the one view. Its variance is measured on a sample."""
    if is_traced(views[0].kernels):
        raise ValueError(
            f"On {len(training.y):,} rows a kernel is blocked, and has no derivative in its "
            "numbers here. Tune it on a sample of the rows, or set tune_kernels=True."
        )
    rows = np.random.default_rng(0).permutation(np.flatnonzero(training.weight))[:SAMPLE_ROWS]
    few = kernels(training.take(rows), views, is_scaled)
    kernel = on_host(views[0].weighted(np.asarray(few.operator.factors)))  # type: ignore[attr-defined]
    return _blocked.kernels(training, [kernel], few.labels, seed)


def kernels(
    training: Training,
    views: Sequence[TableView],
    is_scaled: bool,
    is_tiled: bool = False,
    approximation: Approximation | None = None,
    labels: Sequence[str] | None = None,
) -> Kernels:
    """`labels` name each view's kernels, if they are not to name themselves."""
    rows, weight = padding.row_cycle(len(training.X)), padding.with_zero_rows(training.weight)
    table, columns = side_by_side(views, training.X[rows])
    listed = {name: view.as_read() for name, view in zip(columns, views, strict=True)}
    operator: Any
    factors: Any
    if approximation:
        landmarks = table[approximation.landmarks(weight)]
        feature_map = approximation.feature_map(landmarks, listed, columns)
        operator = feature_map.kernels(table)
    else:
        operator = make_bank(jax.device_put(table), listed, views=columns)
        operator = tiled(operator) if is_tiled else operator
    if approximation or is_tiled:
        factors = unit_variance_factors(operator, weight)
    else:
        operator, factors = stack_and_factors(operator, weight)
    factors = factors if is_scaled else np.ones(factors.shape, factors.dtype)
    operator = times(operator, factors)
    owners = np.repeat(range(len(views)), [sum(x._count for x in v.kernels) for v in views])

    def by_view(result: Any) -> dict[int, Kernel]:
        weights = result._kernel_weights * np.asarray(factors)
        used = np.unique(owners[weights != 0]).tolist()
        return {v: on_host(views[v].weighted(weights[owners == v])) for v in used}

    def expansion(result: Any, support: np.ndarray, coef: np.ndarray) -> Any:
        if not approximation:
            found = by_view(result)
            return RowExpansion(tuple(found.values()), tuple(found), training.X[support], coef)
        inputs = Sum(
            tuple(x.selecting(x.scaling(Linear()) if x.is_plain else Linear()) for x in views)
        )
        weights, roots = result._kernel_weights, np.sqrt(result._kernel_weights)
        given = on_host(feature_map), weights * np.asarray(factors), (), tuple(owners.tolist())
        each = zip(np.asarray(operator.linear_coef(result)), roots, strict=True)
        own = tuple(x / (root or 1) for x, root in each)
        return FeatureExpansion(Features(inputs, *given), own, len(support))

    def names() -> list[str]:
        return [x for v in views for x in labels or (x for k in v.kernels for x in k._labels())]

    return Kernels(operator, owners, names, expansion, lambda x: [*by_view(x).values()])
