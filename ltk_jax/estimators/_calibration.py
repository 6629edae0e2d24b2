"""From a model's values on rows that it did not see to probabilities and to intervals."""

import numpy as np
from scipy import optimize, special, stats

# The log-odds are piecewise linear in the scores, with these knots in units of their size.
_KNOTS = np.array([-np.inf, -1, -0.5, 0, 0.5, 1, np.inf])
# The deviations of normal priors: on the pieces' common log slope, and on each one's departure.
_COMMON_DEVIATION, _PIECE_DEVIATION = 2.0, 0.7


def _pieces(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Ramps that add up to the scores, (m, classes, pieces). With two classes, the first has 0."""
    scores = scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], axis=1)
    low, high = knots[:-1], knots[1:]
    return np.clip(scores[..., None], low, high) - np.clip(0, low, high)


def probabilities(scores: np.ndarray, link: np.ndarray) -> np.ndarray:
    """(m, classes), for the knots and then the slopes in `link`."""
    knots, slopes = np.split(link, [len(link) // 2 + 1])
    return special.softmax(_pieces(scores, knots) @ slopes, axis=1)


def fit_link(scores: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The increasing map through 0 that gives held-out scores the least log loss.

    It keeps the order of the classes in each row, so the likeliest class has the largest score.
    """
    size = np.sqrt(np.mean(scores**2)) or 1.0
    pieces = _pieces(scores / size, _KNOTS)
    truth = (y if y.ndim == 2 else np.stack([-y, y], axis=1)) > 0
    weight = weight * weight.sum() / np.sum(weight**2)
    # As in Platt's method, one imagined mistake keeps separable classes from being certain.
    doubt = 1 / (weight.sum() + 2)
    truth = (1 - doubt) * truth + doubt / truth.shape[1]
    precision = np.array([_COMMON_DEVIATION] + [_PIECE_DEVIATION] * pieces.shape[2]) ** -2

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        slopes = 2 * np.exp(logs[0] + logs[1:])
        log_p = special.log_softmax(pieces @ slopes, axis=1)
        pulls = slopes * np.tensordot(weight[:, None] * (np.exp(log_p) - truth), pieces, 2)
        value = precision @ logs**2 / 2 - weight @ np.sum(truth * log_p, axis=1)
        return value, np.r_[pulls.sum(), pulls] + precision * logs

    bounds = [(-10, 10)] * len(precision)
    logs = optimize.minimize(objective, 0 * precision, jac=True, bounds=bounds, tol=1e-12).x
    return np.r_[size * _KNOTS, 2 * np.exp(logs[0] + logs[1:]) / size]


def half_width(residuals: np.ndarray, weight: np.ndarray, level: float) -> np.ndarray:
    """The size that a new residual stays within with probability `level`, for each output.

    The i-th smallest of n is exceeded with probability 1 - i / (n + 1). Beyond the largest, the
    tail is taken to be Student's.
    """
    count = weight.sum() ** 2 / np.sum(weight**2)

    def of_output(sizes: np.ndarray) -> float:
        order = np.argsort(sizes)
        levels = np.cumsum(weight[order]) / weight.sum() * count / (count + 1)
        wanted, last = stats.t.ppf((1 + np.array([level, levels[-1]])) / 2, count)
        return np.interp(level, np.r_[0, levels], np.r_[0, sizes[order]]) * max(1, wanted / last)

    return np.apply_along_axis(of_output, 0, np.abs(residuals))
