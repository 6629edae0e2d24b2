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
# A class's drop is expected to be this multiple of its log rarity, within this deviation.
_RARITY, _DROP_DEVIATION = 0.5, 1.5


def _columns(scores: np.ndarray) -> np.ndarray:
    """(m, classes). With two classes, the first has 0."""
    return scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], axis=1)


def _pieces(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Ramps that add up to the scores, (m, classes, pieces)."""
    low, high = knots[:-1], knots[1:]
    return np.clip(_columns(scores)[..., None], low, high) - np.clip(0, low, high)


def _shortfalls(scores: np.ndarray) -> np.ndarray:
    """From 0 where a class's score is its row's mean or more, to 1 where it is the label -1."""
    if scores.ndim == 1:
        return np.zeros((len(scores), 2))
    return np.clip((scores.mean(axis=1, keepdims=True) - scores) * scores.shape[1] / 2, 0, 1)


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
    """An increasing map through 0 from scores to log-odds, so the top score stays on top.

    Attributes:
        knots, slopes: The ends of its pieces, and their slopes.
        offsets: What is added for each class, where the scores' own zero cannot be trusted.
        noise: The variance in the log-odds that goes with a relative variance of 1 in the scores.
        usual_variance: The relative variance up to which the held-out rows speak for a row.
        drops: What each of several classes loses at its lowest scores, where a rare class is
            less likely than a common one. The likeliest class loses nothing.
    """

    knots: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray | float = 0.0
    noise: float = 0.0
    usual_variance: float = np.inf
    drops: np.ndarray | float = 0.0

    def log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """(m, classes)."""
        logits = _pieces(scores, self.knots) @ self.slopes + self.offsets
        return special.log_softmax(logits - self.drops * _shortfalls(scores), axis=1)

    def moderated(self, logits: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Probabilities that any unusual variance draws together, as by MacKay, in their order."""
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

        k, counts = truth.shape[1], weight @ truth + 1
        rarities = _RARITY * np.log(counts.max() / counts)
        # NumPy is several times quicker with the long axis last.
        pieces, shortfalls, truth = (x.T.copy() for x in (pieces, _shortfalls(scores), truth))

        def model(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            common, own, offsets, drops = np.split(x, [1, n + 1, n + k + 1])
            logits = np.tensordot(slopes := expected * np.exp(common + own), pieces, 1)
            logits += offsets[:, None] - drops[:, None] * shortfalls
            return slopes, special.log_softmax(logits, axis=0)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            (slopes, log_p), own = model(x), x[1 : n + 1]
            errors = weight * (np.exp(log_p) - truth)
            pulls = slopes * np.tensordot(pieces, errors, 2)
            # Student's prior lets one piece be far from the rest, as that from a rare class to 0.
            spread, normal = 3 * deviations**2 + own**2, (x - centres) / widths
            value = normal @ normal / 2 + 2 * np.log(spread).sum() - np.vdot(truth * weight, log_p)
            by_class = errors.sum(axis=1), -np.einsum("ij,ij->i", errors, shortfalls)
            slope = np.concatenate([[pulls.sum()], pulls + 4 * own / spread, *by_class])
            return value, slope + normal / widths

        centres, sizes = np.r_[np.zeros(n + k + 1), rarities], [1, n, k, k]
        widths = np.repeat([_COMMON_DEVIATION, np.inf, _OFFSET_DEVIATION, _DROP_DEVIATION], sizes)
        limits = [(-10, 10), (-10, 10), (-20 * has_offsets, 20 * has_offsets), (0, 20)]
        options = {"bounds": np.repeat(limits, sizes, 0), "options": {"maxcor": 30}, "tol": 1e-12}
        x = optimize.minimize(objective, centres, jac=True, **options).x
        slopes, log_p = model(x)
        # The scores' noise, in log-odds: for a calibrated model, one over the loss's curvature.
        noise = 1 / np.average(np.max(np.exp(log_p) * -np.expm1(log_p), axis=0), weights=weight)
        offsets, drops = np.split(x[n + 1 :], 2)
        return cls(size * knots, slopes / size, offsets, min(noise, 16.0), usual_variance, drops)
