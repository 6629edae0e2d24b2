"""From a regressor's f + b to its prediction."""

import dataclasses
from typing import Any, Self

import numpy as np

from ltk_jax.losses import Loss, Quantile

# An atom is a value that y has in this share of the rows, and in this many.
_ATOM_SHARE, _ATOM_ROWS = 0.05, 5
# A quantile sits on an atom if it is within this share of the other values' median distance.
_ATOM_REACH = 0.05


@dataclasses.dataclass(frozen=True)
class Response:
    """The prediction is f + b, but for counts and for a quantile on an atom of y.

    Attributes:
        log_link: Whether it is exp(f + b).
        lower, upper: The range of f + b in the fit. Beyond it a count moves by e times at most.
        atoms: Each atom's output and value, and the range that counts as on it, (n, 4).
    """

    log_link: bool = False
    lower: np.ndarray | float = -np.inf
    upper: np.ndarray | float = np.inf
    atoms: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 4)))

    @classmethod
    def of(cls, loss: Loss, y: np.ndarray, weight: np.ndarray, scores: np.ndarray | None) -> Self:
        """`scores` are f + b at the rows of y, if they are to bound it."""
        counted = weight > 0
        if loss.log_link and scores is not None:
            return cls(True, scores[counted].min(axis=0), scores[counted].max(axis=0))
        atoms = []
        outputs: Any = y[counted].reshape(counted.sum(), -1).T if isinstance(loss, Quantile) else []
        for j, column in enumerate(outputs):
            values, index, counts = np.unique(column, return_inverse=True, return_counts=True)
            shares = np.bincount(index, weight[counted]) / weight.sum()
            for atom in values[(shares >= _ATOM_SHARE) & (counts >= _ATOM_ROWS)]:
                distances = np.abs(column[column != atom] - atom)
                reach = _ATOM_REACH * np.median(distances) if len(distances) else np.inf
                low = atom - reach if atom > values[0] else -np.inf
                atoms.append([j, atom, low, atom + reach if atom < values[-1] else np.inf])
        return cls(loss.log_link, atoms=np.reshape(atoms, (-1, 4)))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        if self.log_link:
            if np.all(np.isinf(self.upper)):
                return np.exp(scores)
            inside = np.clip(scores, self.lower, self.upper)
            return np.exp(inside + np.tanh(scores - inside))
        if not len(self.atoms):
            return scores
        found = scores.reshape(len(scores), -1).copy()
        for j, atom, low, high in self.atoms:
            column = found[:, int(j)]
            column[(low <= column) & (column <= high)] = atom
        return found.reshape(scores.shape)
