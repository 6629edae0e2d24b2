"""One kernel in its blocked form, for the solver of any loss, where an exact fit would be slow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ltk_jax._base import padding
from ltk_jax._selection.training import Training
from ltk_jax.estimators._leaf_predictor import LeafExpansion
from ltk_jax.estimators._problem import Kernels
from ltk_jax.kernels import Kernel, Sum
from ltk_jax.operators import blocked, make_partition

ROWS = 4096  # On fewer, an exact fit is about as quick.


def kernels(
    training: Training, by_view: Sequence[Kernel], labels: Callable[[], Any], seed: int
) -> Kernels:
    """The sum of the views' kernels, as the one kernel of the first view."""
    kernel, X = Sum(tuple(by_view)), training.X[padding.row_cycle(len(training.X))]
    operator = blocked(kernel, X, make_partition(kernel, X, seed=seed))

    def expansion(_: Any, support: np.ndarray, coef: np.ndarray) -> LeafExpansion:
        every = np.zeros((len(X), coef[0].size))
        every[support] = coef.reshape(len(coef), -1)
        return LeafExpansion(operator._function(every), np.ones(coef.shape[1:]))

    return Kernels(operator, np.zeros(1, int), labels, expansion, lambda _: [*by_view])
