"""The kernel of one view, from the numbers that are learned.

With u the warped numbers beside the indicators, it is the sum of

    a Matern 5/2 kernel on a linear mixing of u, with a length scale for each source
    a Matern 1/2 kernel on u, with length scales of its own
    a linear kernel on u, which gives each category an effect
    a piecewise-linear curve in each number.
"""

from typing import Any

import numpy as np

from ltk_jax._base.arrays import namespace
from ltk_jax._learning.columns import ViewLayout
from ltk_jax.kernels import Kernel, Linear, Matern, MonotoneWarp, Projected, Ramps, Scaled, Sum

TERMS = "matern(nu=2.5)", "matern(nu=0.5)", "linear", "additive"
_MOST_COMPONENTS = 64
_ROWS_PER_ENTRY = 10
_REACH = 100  # ranges of a column, for which its warp goes on beyond them
_MOST_EXTENDED = 256  # columns whose curves go on too, at the cost of two features each
_FOR_CATEGORIES = 4  # further components, in which categories can come close to each other


def starting_point(
    view: ViewLayout, m: int, rng: np.random.Generator
) -> dict[str, tuple[Any, Any]]:
    """Each parameter's first value, and the precision of its prior near zero.

    All but the mixing are logarithms.
    """
    n, d = view.n_sources, len(view.numbers)
    components = min(d + _FOR_CATEGORIES * bool(view.indicators), _MOST_COMPONENTS)
    # Each row shows few of the categories, so they are held tighter where the m rows are too few.
    crowding = max(1, _ROWS_PER_ENTRY * len(view.indicators) * components / m)
    tightness = np.r_[np.full(d, 24), np.full(len(view.indicators), 4 * crowding)][:, None]
    return {
        "variances": (np.array([0.0, -2, -2, -2]), 0),
        "rates": (np.array([-0.5, 0]), 0),
        "scales": (np.zeros((2, n)), 1),
        "effects": (np.zeros(n), 4),
        "warp": (np.zeros(view.rises.shape), 8),
        "mixing": (0.03 * rng.normal(size=(d + len(view.indicators), components)), tightness),
    }


def _mixed(kernel: Kernel, mixing: Any, scales: Any, d: int) -> Kernel:
    """`kernel` on columns and components. The d numbers join components, if there are enough."""
    width, count = mixing.shape
    joined = d if d <= count else 0
    own = np.eye(width, count, dtype=scales.dtype) * (np.arange(count) < joined)
    rest = namespace(scales).concatenate([scales[joined:], np.ones(count, scales.dtype)])
    inner = kernel.on(range(joined, width + count), rest)
    return Projected(inner, mixing + own * scales[:, None], append=True)


def _extended(view: ViewLayout, heights: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
    """Ramps that go on beyond the sample, so that a row far from the data is not at its edge.

    They rise by `low` and `high` over each further range of a column.
    """
    knots, reach = view.knots, _REACH * np.ptp(view.knots, axis=1)
    return (
        np.c_[knots[:, 0] - reach, knots, knots[:, -1] + reach],
        np.c_[_REACH * low, heights, _REACH * high],
        np.pad(view.means, [(0, 0), (1, 1)], constant_values=(1, 0)),
    )


def _end_rises(knots: np.ndarray, rises: np.ndarray) -> list[np.ndarray]:
    """A warp keeps its slope at each end, held between a tenth of its mean slope and that."""
    shares, total = np.diff(knots) / np.ptp(knots, axis=1, keepdims=True), rises.sum(axis=1)
    ends = ((np.arange(len(knots)), end) for end in (0, np.count_nonzero(shares, axis=1) - 1))
    return [np.clip(rises[end] / shares[end], total / 10, total) for end in ends]


def expression(view: ViewLayout, moves: dict[str, Any], share: float, is_final: bool) -> Kernel:
    """`moves` holds the parameters, and not their logarithms.

    `share` is the view's first share of the variance. A final kernel's warps go on.
    """
    xp, d = namespace(moves), len(view.numbers)
    owners = np.r_[:d, d + np.array(view.owners, int)]
    # Two categories are equally far apart, whether one indicator codes them or two.
    is_alone = (np.bincount(owners)[owners] == 1) & (owners >= d)
    sizes = np.sqrt((1 + is_alone) / view.n_sources).astype(moves["rates"].dtype)
    variances, rates = share * moves["variances"], moves["rates"]
    smooth, rough = moves["scales"][:, owners] * sizes
    effects = variances[3] ** 0.5 * moves["effects"][owners] * sizes
    mixing, every = 0.3 * sizes[:, None] * moves["mixing"], range(len(owners))
    terms = (
        Scaled(_mixed(Matern(rates[:1], 2.5), mixing, smooth, d), variances[0]),
        Scaled(Matern(rates[1:], 0.5).on(every, rough), variances[1]),
        Linear().on(every, xp.concatenate([variances[2] ** 0.5 * sizes[:d], effects[d:]])),
    )
    if not d:
        return Sum(terms).on(view.indicators)
    rises, heights = view.rises * moves["warp"], 0.3 * effects[:d, None]
    warp, curve = (view.knots, rises, view.means), (view.knots, heights, view.means)
    ramps: Any = view.ramps
    if is_final:
        warp = _extended(view, rises, *_end_rises(view.knots, rises))
    if is_final and d <= _MOST_EXTENDED:
        heights = heights * (view.rises > 0)
        curve = _extended(view, heights, *[np.linalg.norm(heights, axis=1)] * 2)
        ramps = np.flatnonzero(np.pad(view.rises, [(0, 0), (1, 1)], constant_values=1))
    warped, curves = (
        MonotoneWarp(Sum(terms), *warp, partial=True),
        Ramps(Linear().on(ramps), *curve),
    )
    return Sum((warped.on(view.numbers + view.indicators), curves.on(view.numbers)))
