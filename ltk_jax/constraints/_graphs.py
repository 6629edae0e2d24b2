"""Edges for common graphs, and the checks on indices that users give."""

import itertools
from typing import Any

import numpy as np

from ltk_jax._base.inputs import _as_real, as_count, is_traced


def refuse_traced(value: Any, name: str) -> None:
    """Structure decides what is compiled, so it must be known."""
    if is_traced(value):
        raise ValueError(
            f"{name} is structure, and cannot be traced. Build the set outside jit or vmap, "
            "and pass the set itself."
        )


def as_indices(value: Any, name: str) -> np.ndarray:
    """A private, read-only array of integers."""
    refuse_traced(value, name)
    array = np.asarray(_as_real(value, name))
    if not np.all(np.isfinite(array)) or np.any(array % 1 != 0):
        raise ValueError(f"{name} must hold whole numbers, with none missing.")
    indices = array.astype(np.int64)
    indices.flags.writeable = False
    return indices


def as_edges(value: Any) -> np.ndarray:
    """An (E, 2) array of indices."""
    edges = as_indices(value, "edges")
    edges = edges.reshape(0, 2) if edges.size == 0 else edges
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise ValueError(f"edges must have shape (E, 2), one pair a row, not {edges.shape}.")
    if edges.min(initial=0) < 0:
        raise ValueError(f"edges has the index {edges.min()}, which is out of range: count from 0.")
    return edges


def check_edges_fit(edges: np.ndarray, n: int) -> None:
    """Raise unless every index is one of n coordinates."""
    if edges.max(initial=0) >= n:
        raise ValueError(
            f"edges has the index {edges.max()}, which is out of range for {n} coordinates. "
            "Indices count from 0."
        )


def differences(edges: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The sparse matrix with a row lambda_i - lambda_j for each edge (i, j)."""
    return np.tile([1.0, -1.0], len(edges)), (np.repeat(np.arange(len(edges)), 2), edges.ravel())


def topological_order(edges: np.ndarray, n: int, name: str) -> np.ndarray:
    """The nodes, depth first, with i before j for each edge (i, j). Raises on a cycle."""
    by_source = edges[np.argsort(edges[:, 0], kind="stable")]
    starts, targets = np.searchsorted(by_source[:, 0], np.arange(n + 1)).tolist(), by_source[:, 1]
    successors, waiting = targets.tolist(), np.bincount(targets, minlength=n).tolist()
    order, ready = [], [node for node in range(n) if not waiting[node]]
    while ready:
        order.append(node := ready.pop())
        for successor in successors[starts[node] : starts[node + 1]]:
            waiting[successor] -= 1
            if not waiting[successor]:
                ready.append(successor)
    if len(order) < n:
        # Every node left has a predecessor that is left, so walking back must come round.
        back = {j: i for i, j in edges.tolist() if waiting[i]}
        node, seen = next(iter(back)), set()
        while node not in seen:
            seen.add(node)
            node = back[node]
        raise ValueError(f"{name} has a cycle through node {node}: remove one of its links.")
    return np.array(order, np.int32)


def chain_edges(n: int) -> np.ndarray:
    """The (n - 1, 2) edges (j, j + 1) of a line of n coordinates.

    Example:
        >>> chain_edges(3).tolist()
        [[0, 1], [1, 2]]
    """
    return grid_edges((n,))


def grid_edges(shape: tuple[int, ...]) -> np.ndarray:
    """The (E, 2) edges between neighbours in an image, or a volume, flattened row by row.

    Example:
        >>> grid_edges((2, 2)).tolist()
        [[0, 2], [1, 3], [0, 1], [2, 3]]
    """
    if np.ndim(shape) != 1 or not len(shape):
        raise ValueError(f"shape must be a tuple such as (height, width), not {shape!r}.")
    nodes = np.arange(np.prod([as_count(side, "Each side") for side in shape])).reshape(shape)
    lines = [np.moveaxis(nodes, axis, 0) for axis in range(nodes.ndim)]
    return np.concatenate([np.stack([a[:-1].ravel(), a[1:].ravel()], axis=1) for a in lines])


def anova_edges(n_features: int, degree: int = 2) -> np.ndarray:
    """The (E, 2) edges from each term to the interactions that add one feature to it.

    With `DAG`, an interaction's weight is at most that of each of its main effects. The terms are
    in the order of scikit-learn's `PolynomialFeatures(degree, interaction_only=True,
    include_bias=False)`: main effects, then the pairs (0, 1), (0, 2), ..., then triples.

    Example:
        >>> anova_edges(3).tolist()
        [[0, 3], [1, 3], [0, 4], [2, 4], [1, 5], [2, 5]]
    """
    features, sizes = range(as_count(n_features, "n_features")), range(as_count(degree, "degree"))
    terms = (term for size in sizes for term in itertools.combinations(features, size + 1))
    index = {term: position for position, term in enumerate(terms)}
    edges = [
        (index[part], position)
        for term, position in index.items()
        for part in itertools.combinations(term, len(term) - 1)
        if part
    ]
    return np.array(edges, np.int64).reshape(-1, 2)
