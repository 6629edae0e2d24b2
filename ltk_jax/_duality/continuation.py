"""Along a path, where the next fit will be: on the line through the last two.

That line's slope stands for the derivative in gamma, and costs no solve. It is exact for the Lasso
while the support stays the same. A prediction is only a start, and proves nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ltk_jax._base.inputs import is_traced

# What a fit reads from its `init`, besides `dual_coef`.
_MOVING = "coef", "weights", "intercept", "covariate_coef", "_centred", "_covariate_centre"
_FURTHEST = 1.5


def reach(earlier: Sequence[float] | np.ndarray, gamma: float) -> float:
    """How far past the last point to go, as a multiple of the step that led to it."""
    if len(earlier) < 2 or earlier[-1] == earlier[-2]:
        return 0.0
    return float(np.clip((gamma - earlier[-1]) / (earlier[-1] - earlier[-2]), -1, _FURTHEST))


@dataclasses.dataclass(frozen=True)
class Continuation:
    """The last two fits of one problem, or fewer, each with its gamma."""

    points: tuple[tuple[float, Any], ...] = ()

    @property
    def result(self) -> Any:
        return self.points[-1][1]

    def to(self, gamma: float, fit: Callable[[Any], Any]) -> "Continuation":
        """One fit further on. `fit(init)` makes it."""
        return Continuation((*self.points[-1:], (gamma, fit(self._predicted(gamma)))))

    def _predicted(self, gamma: float) -> Any:
        if not self.points:
            return None
        before, last = self.points[0][1], self.result
        if not getattr(last, "_follows_gamma", False) or is_traced(last.gap):
            return last
        length = reach([at for at, _ in self.points], gamma)

        def ahead(old: Any, new: Any) -> np.ndarray:
            old, new = np.asarray(old), np.asarray(new)
            return np.where(new == 0, new, new + length * (new - old)).astype(new.dtype)

        with np.errstate(all="ignore"):  # A fit ignores any part of its start that overflowed.
            changes = {
                name: jax.tree.map(ahead, getattr(before, name), getattr(last, name))
                for name in _MOVING
                if hasattr(last, name)
            }
            # It is gamma c, the slope of the loss, that moves smoothly and stays within bounds.
            slopes = (np.asarray(fit.dual_coef) * (at / gamma) for at, fit in self.points)
            first, *second = slopes
            changes["dual_coef"] = ahead(first, *second) if second else first
        if "weights" in changes:
            changes["weights"] = np.maximum(changes["weights"], 0)
        return dataclasses.replace(last, **changes)
