"""Along a path, where the next fit will be. A prediction is only a start, and proves nothing.

Every field is predicted on the line through the last two fits. That line's slope stands for the
derivative in gamma, and is exact for the Lasso while the support stays the same. A fit that holds
a factor can do better at no cost, so each is asked, through its `init`, for an `Outlook`.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ltk_jax._base.inputs import is_traced

# What a fit reads from its `init`, besides `dual_coef`.
_MOVING = "coef", "weights", "intercept", "covariate_coef", "_centred", "_covariate_centre"
_FURTHEST = 1.5
_RATIOS = 0.2, 3.0  # An outlook is linear in gamma, and is of no use further off.


class Outlook(NamedTuple):
    """The `weights` at a fit's gamma times `ratio`.

    It rides on a result between a path and a fit, and is no field: no user sees or stores one.
    """

    ratio: float
    weights: Any = None


def _carrying(result: Any, outlook: Outlook) -> Any:
    result = copy.copy(result)
    vars(result)["_outlook"] = outlook
    return result


def asked_ratio(init: Any) -> float:
    """Where the path that made `init` wants an outlook. At 1 it wants none."""
    return getattr(init, "_outlook", Outlook(1.0)).ratio


def answered(init: Any, result: Any, weights: Any) -> Any:
    """`result`, with the outlook that `init` asked for if the fit has predicted `weights`."""
    ratio = asked_ratio(init)
    return result if ratio == 1 or weights is None else _carrying(result, Outlook(ratio, weights))


def reach(earlier: Sequence[float] | np.ndarray, gamma: float) -> float:
    """How far past the last point to go, as a multiple of the step that led to it."""
    if len(earlier) < 2 or earlier[-1] == earlier[-2]:
        return 0.0
    return float(min(max((gamma - earlier[-1]) / (earlier[-1] - earlier[-2]), -1), _FURTHEST))


@dataclasses.dataclass(frozen=True)
class Continuation:
    """The last two fits of one problem, or fewer, each with its gamma; and the last's outlook."""

    points: tuple[tuple[float, Any], ...] = ()
    outlook: Outlook | None = None

    @property
    def result(self) -> Any:
        return self.points[-1][1]

    def after(self, gamma: float, result: Any) -> "Continuation":
        """With a fit that has been made."""
        outlook = vars(result).pop("_outlook") if hasattr(result, "_outlook") else None
        return Continuation((*self.points[-1:], (gamma, result)), outlook)

    def to(
        self, gamma: float, fit: Callable[[Any], Any], then: float | None = None
    ) -> "Continuation":
        """One fit further on, which `fit(init)` makes. `then` is the next gamma, if it is known."""
        if not self.points:
            return self.after(gamma, fit(None))
        if not getattr(self.result, "_follows_gamma", False) or is_traced(self.result.gap):
            return self.after(gamma, fit(self.result))
        ratio = gamma / self.points[-1][0] if then is None else then / gamma
        outlook = Outlook(float(np.clip(ratio, *_RATIOS)))
        return self.after(gamma, fit(_carrying(self._predicted(gamma), outlook)))

    def along(self, gammas: Sequence[Any], fit: Callable[[Any, Any], Any]) -> Iterator[Any]:
        """`fit(gamma, init)` at each gamma in turn."""
        for i, gamma in enumerate(gammas):
            then = gammas[min(i + 1, len(gammas) - 1)]
            self = self.to(gamma, functools.partial(fit, gamma), then)
            yield self.result

    def _predicted(self, gamma: float) -> Any:
        before, last = self.points[0][1], self.result
        if jax.tree.map(np.shape, vars(before)) != jax.tree.map(np.shape, vars(last)):
            return last  # A user's own function may change its problem along the way.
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
        if self.outlook and (self.outlook.ratio < 1) == (gamma < self.points[-1][0]):
            changes["weights"] = self.outlook.weights
        elif "weights" in changes:
            changes["weights"] = np.maximum(changes["weights"], 0)
        return dataclasses.replace(last, **changes)
