"""A table stays on the host, and reaches the device a batch of one size at a time."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from ltk_jax.kernels._rows import is_narrowed, with_remainders

T = TypeVar("T")


def take(X: Any, rows: np.ndarray | slice, dtype: Any) -> Any:
    """Some rows of an array, a sparse matrix or whatever else has `X[rows]`, for a kernel."""
    found = X[rows]
    found = found.toarray() if hasattr(found, "toarray") else np.asarray(found)
    return with_remainders(found) if is_narrowed(found, dtype) else found.astype(dtype, copy=False)


def tiles(rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of `rows`, each beside itself repeated to `size`."""
    for start in range(0, len(rows), size):
        yield (own := rows[start : start + size]), np.resize(own, size)


def ahead(results: Iterable[T], depth: int = 4) -> Iterator[T]:
    """Each result on the host, while the device is already at work on the next few."""
    waiting = collections.deque[T]()
    for result in results:
        waiting.append(result)
        if len(waiting) > depth:
            yield jax.tree.map(np.asarray, waiting.popleft())
    for result in waiting:
        yield jax.tree.map(np.asarray, result)
