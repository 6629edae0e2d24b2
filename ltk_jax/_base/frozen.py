"""Arrays as static structure: hashed once, however often JAX looks them up."""

from collections.abc import Hashable
from typing import Any

import numpy as np


def _key(value: Any) -> Hashable:
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        return _key((matrix.shape, matrix.row, matrix.col, matrix.data))
    if isinstance(value, list | tuple):
        return tuple(_key(item) for item in value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        content = _key(array.tolist()) if array.dtype == object else array.tobytes()
        return array.shape, array.dtype.str, content
    return value


class Frozen:
    """Values that compare by content, even if they are lists, arrays or sparse matrices."""

    def __init__(self, *values: Any) -> None:
        self.values = values
        self._key = _key(values)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Frozen) and self._key == other._key)

    def __repr__(self) -> str:
        return f"Frozen{self.values!r}"

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # The hash of bytes differs between processes, so it must not be pickled.
        return Frozen, self.values
