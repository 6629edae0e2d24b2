"""Where to look for alpha, from the units of y, the loss and the kernel."""

import numpy as np

from ltk_jax._base.columns import moments
from ltk_jax._selection.alpha import mean_loss
from ltk_jax._selection.training import AlphaRange, Training
from ltk_jax._tables.covariates import CovariateColumns
from ltk_jax.losses import Loss, Square

# With this much alpha for each unit of weight, a model is its intercept and its covariates.
CONSTANT = 1e12


def relative_to_mean(training: Training) -> np.ndarray:
    """Counts in units of their mean."""
    return training.y / (np.average(training.y, 0, training.weight).mean() or 1)


def unexplained(training: Training, loss: Loss, covariates: CovariateColumns) -> np.ndarray:
    """y in the units of f, less what least squares on any covariates explains: (m, k)."""
    y = relative_to_mean(training) if loss.log_link else training.y
    return covariates.residuals(training.X, y.reshape(len(y), -1), training.weight)


def steepness(training: Training, loss: Loss, covariates: CovariateColumns) -> float:
    """The loss of a constant, over the square loss's. It carries a regression loss's units."""
    if isinstance(loss, Square) or loss.classifies:
        return 1.0
    if loss.log_link:
        return np.average(training.y, 0, training.weight).mean() / 2 or 1.0
    mean, deviations = moments(y := unexplained(training, loss, covariates), training.weight)
    null = mean_loss(loss, y, mean + 0 * y, training.weight)
    return null / np.sum(deviations**2) if null > 0 and deviations.any() else 1.0


def for_squared_norm(
    training: Training, loss: Loss, covariates: CovariateColumns, size: float
) -> AlphaRange:
    """`size` is a kernel's variance in feature space. At `highest` a model is nearly constant."""
    highest = 10 * steepness(training, loss, covariates) * training.weight.sum() * (size or 1)
    return AlphaRange(highest * 3e-4, highest * 1e-10, highest)
