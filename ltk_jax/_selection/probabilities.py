"""From a classifier's held-out scores to probabilities."""

import dataclasses
from typing import Self

import numpy as np
from scipy import optimize, special

# The log-odds are piecewise linear in the scores, with knots at 0 and at these quantiles.
_LEVELS = np.array([0.03, 0.25, 0.5, 0.75, 0.97])
# Up to this multiple of a rare class's share, its log-odds are expected to be straight.
_STRAIGHT = 6.0
# The scales of priors: on the pieces' common log slope, on each one's departure, and on an offset.
_COMMON_DEVIATION, _PIECE_DEVIATION, _OFFSET_DEVIATION = 2.0, 0.5, 2.0


def _columns(scores: np.ndarray) -> np.ndarray:
    """(m, classes). With two classes, the first has 0."""
    return scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], axis=1)


def _pieces(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Ramps that add up to the scores, (m, classes, pieces)."""
    low, high = knots[:-1], knots[1:]
    return np.clip(_columns(scores)[..., None], low, high) - np.clip(0, low, high)


def _knots(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the scale of the prior on each piece's departure from the common slope.

    A rare class's scores stop short of 0. The pieces then go on for a while, for rows that are
    riskier than any held out. The one that is left only joins them to 0, so its slope is free.
    """
    nearest = quantiles[np.abs(quantiles).argmin()]
    stops_short = quantiles[0] * quantiles[-1] > 0
    end = [nearest * max(2 - np.median(quantiles) / nearest, 0.5)] if stops_short else []
    knots = np.r_[-np.inf, np.sort(np.r_[0, quantiles, end]), np.inf]
    is_free = stops_short & ((knots[:-1] if nearest > 0 else knots[1:]) == 0)
    return knots, np.where(is_free, _COMMON_DEVIATION, _PIECE_DEVIATION)


@dataclasses.dataclass(frozen=True)
class Link:
    """An increasing map through 0 from scores to log-odds, so the classes keep their order.

    Attributes:
        knots, slopes: The ends of its pieces, and their slopes.
        offsets: What is added for each class, where the scores' own zero cannot be trusted.
        noise: The variance in the log-odds that goes with a relative variance of 1 in the scores.
        usual_variance: The relative variance up to which the held-out rows speak for a row.
    """

    knots: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray | float = 0.0
    noise: float = 0.0
    usual_variance: float = np.inf

    def __call__(self, scores: np.ndarray, variance: np.ndarray | float = 0.0) -> np.ndarray:
        """The probabilities, (m, classes). Any unusual variance moderates them, as by MacKay."""
        logits = _pieces(scores, self.knots) @ self.slopes + self.offsets
        excess = np.reshape(np.maximum(variance - self.usual_variance, 0), (-1, 1))
        return special.softmax(logits / np.sqrt(1 + np.pi / 8 * self.noise * excess), axis=1)

    @classmethod
    def fit(
        cls,
        scores: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        usual_variance: float,
        has_offsets: bool,
        is_square_loss: bool,
    ) -> Self:
        """With the least log loss. The weights sum to the number of rows that they are worth."""
        size = np.sqrt(np.mean(scores**2)) or 1.0
        truth = (y if y.ndim == 2 else np.stack([-y, y], axis=1)) > 0
        # Both signs of y count alike, or a rare class would have no knot among its scores.
        signs, each = (y > 0).ravel() * 1, np.repeat(weight, y[0].size)
        balanced = each / np.bincount(signs, each)[signs]
        inner = np.quantile(scores.ravel(), _LEVELS, weights=balanced, method="inverted_cdf")
        knots, deviations = _knots(inner / size)
        pieces, n = _pieces(scores / size, knots), len(knots) - 1
        # A least-squares score estimates 2 p - 1, so its log-odds steepen towards a rare class's.
        expected, rarest = np.full(n, 2.0), np.min(weight @ truth) / weight.sum()
        if is_square_loss:
            middles = size * np.r_[knots[1], (knots[1:-2] + knots[2:-1]) / 2, knots[-2]]
            variance = max(4 * rarest * (1 - rarest), 1e-6)
            expected /= np.maximum(1 - middles**2 - _STRAIGHT * variance, variance)
        # As in Platt's method, one imagined mistake keeps separable classes from being certain.
        doubt = 1 / (weight.sum() + 2)
        truth = (1 - doubt) * truth + doubt / truth.shape[1]

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            common, own, offsets = x[0], x[1 : n + 1], x[n + 1 :]
            slopes = expected * np.exp(common + own)
            log_p = special.log_softmax(pieces @ slopes + offsets, axis=1)
            errors = weight[:, None] * (np.exp(log_p) - truth)
            pulls = slopes * np.tensordot(errors, pieces, 2)
            # Student's prior lets one piece be far from the rest, as that from a rare class to 0.
            spread = 3 * deviations**2 + own**2
            normal = np.r_[common / _COMMON_DEVIATION, offsets / _OFFSET_DEVIATION]
            value = normal @ normal / 2 + 2 * np.log(spread).sum() - weight @ (truth * log_p).sum(1)
            return value, np.r_[
                pulls.sum() + normal[0] / _COMMON_DEVIATION,
                pulls + 4 * own / spread,
                errors.sum(axis=0) + normal[1:] / _OFFSET_DEVIATION,
            ]

        bounds = [(-10, 10)] * (n + 1) + [(-20 * has_offsets, 20 * has_offsets)] * truth.shape[1]
        start = np.zeros(len(bounds))
        x = optimize.minimize(objective, start, jac=True, bounds=bounds, tol=1e-12).x
        slopes = expected * np.exp(x[0] + x[1 : n + 1])
        # The scores' noise, in log-odds: for a calibrated model, one over the loss's curvature.
        p = special.softmax(pieces @ slopes + x[n + 1 :], axis=1)
        noise = 1 / np.average(np.max(p * (1 - p), axis=1), weights=weight)
        return cls(size * knots, slopes / size, x[n + 1 :], min(noise, 16.0), usual_variance)
