"""A fitted function, whose cost at a row is that of one leaf and the landmarks."""

from typing import Any

import jax
import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax._base.pytrees import pytree
from ltk_jax._leaves.partition import Partition
from ltk_jax._leaves.rows import ahead, take, tiles
from ltk_jax._leaves.split import TILE, Split


@pytree
class LeafFunction:
    """f(x) = k(x, leaf) coef + k(x, landmarks) expansion + the linear terms, in x's own leaf.

    Attributes:
        rows: The training rows, as they were given.
        coef: c, (m, k).
        expansions: (leaves, r, k).
        linear: The loadings of the linear terms' features.
    """

    split: Split
    partition: Partition
    rows: Any
    coef: np.ndarray
    expansions: np.ndarray
    linear: np.ndarray

    def __call__(self, X: Any) -> np.ndarray:
        """f at the rows of X, (m', k)."""
        dtype, (split, linear) = self.split.row_dtype, jax.device_put((self.split, self.linear))

        def results() -> Any:
            for j, rows in self.partition.sorted(X):
                slots = self.partition.slots[j]
                own = (
                    take(self.rows, filled(slots), dtype),
                    self.coef[slots] * (slots >= 0)[:, None],
                )
                for part, tile in tiles(
                    rows, min(len(slots), TILE)
                ):  # The fit compiled this shape.
                    yield part, split.values(take(X, tile, dtype), *own, self.expansions[j], linear)

        found = np.empty((X.shape[0], self.coef.shape[1]), self.coef.dtype)
        for part, values in ahead(results()):
            found[part] = values[: len(part)]
        return found


def filled(slots: Any) -> Any:
    """With a leaf's first row in its empty slots, where another row might not be finite."""
    return namespace(slots).where(slots >= 0, slots, slots[..., :1])
