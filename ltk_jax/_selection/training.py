"""The rows of a fit, and the fit that waits for its alpha."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ltk_jax.losses import Loss


class Rows(NamedTuple):
    """Coded rows (m, D), each one's task, and a mask (m, D) of any values that were filled in."""

    X: Any
    task: np.ndarray | None = None
    filled: Any = None

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(*(None if x is None else x[rows] for x in self))


class Training(NamedTuple):
    """The data of a fit. Classes are -1 and +1 in `y`, with a column each if there are over two.

    X is coded, (m, D), and may be sparse; or a stack of precomputed kernels, (m, m, n).
    """

    X: Any
    y: np.ndarray
    weight: np.ndarray
    task: np.ndarray | None = None
    filled: Any = None

    @property
    def rows(self) -> Rows:
        return Rows(self.X, self.task, self.filled)

    def take(self, rows: np.ndarray) -> "Training":
        X = self.X[np.ix_(rows, rows)] if self.X.ndim == 3 else self.X[rows]
        others: Any = (None if x is None else x[rows] for x in self[1:])
        return Training(X, *others)

    def strata(self, classifies: bool) -> np.ndarray:
        """A whole number for each row's task and class. Samples and folds have a share of each."""
        task = np.zeros(len(self.y), int) if self.task is None else self.task
        if not classifies:
            return task
        index = self.y.argmax(axis=1) if self.y.ndim == 2 else (self.y > 0) * 1
        return task * (index.max() + 1) + index


class AlphaRange(NamedTuple):
    """Where to look for alpha.

    Attributes:
        start, lowest, highest: The first alpha to try, and the limits.
        step: The factor between neighbours.
        patience: How many steps past the best alpha to go.
        growth: The best alpha is taken to grow as this power of the number of rows.
    """

    start: float
    lowest: float
    highest: float
    step: float = 2.5
    patience: int = 2
    growth: float = 0.0


class AsRidge(NamedTuple):
    """A square-loss fit as ridge regression on the kernel that it learned, on padded rows.

    Attributes:
        kernel, gamma, basis: As in `Ridge.of`.
        parts: As in `Ridge.held_out`, with any number of axes over outputs.
    """

    kernel: Any
    gamma: float
    basis: np.ndarray
    parts: np.ndarray


class Posed(NamedTuple):
    """A fit that waits for its alpha. `fit` and `scores` can be differentiated.

    Attributes:
        fit: From alpha, a weight for each training row, and the keywords `init` and `tol`, to a
            result.
        scores: From a result and those weights to its values at the training rows, and then at
            any padding.
        loss: The fit's loss.
        alphas: Gives the `AlphaRange`.
        as_ridge: From a result, its alpha and its weights to an `AsRidge`, which gives held-out
            values in closed form. Without it, rows are held out in folds.
        is_smooth: Whether that closed form is smooth enough in alpha to choose it by.
        along: From falling alphas, the weights, `tol` and the number of fits that are sure to be
            read, to those fits; or to None, if one fit at a time is as quick.
    """

    fit: Callable[..., Any]
    scores: Callable[[Any, np.ndarray], Any]
    loss: Loss
    alphas: Callable[[], AlphaRange]
    as_ridge: Callable[[Any, float, np.ndarray], AsRidge] | None = None
    is_smooth: bool = True
    along: Callable[..., Iterator[Any] | None] | None = None
