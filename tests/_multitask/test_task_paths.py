"""A path that poses its problem once gives the fits that separate calls give."""

from functools import partial

import numpy as np
import pytest

import ltk_jax as ltk
from ltk_jax._multitask.arguments import TaskArguments
from ltk_jax._multitask.solve import MAX_ITER, fits_along
from ltk_jax._multitask.structures import SharedFeatures


@pytest.mark.parametrize(
    ("d", "structure", "loss"),
    [
        (5, "full", ltk.losses.Square()),
        (50, "full", ltk.losses.Square()),
        (5, "diagonal", ltk.losses.Hinge()),
    ],
)
def test_a_path_agrees_with_separate_fits(d, structure, loss):
    rng = np.random.default_rng(0)
    X, task = 30 * rng.normal(size=(36, d)), np.arange(36) % 3
    y, weight = np.sign(X[:, 0] + 20 * rng.normal(size=36)), rng.integers(0, 3, 36)
    relate, factors = partial(SharedFeatures.of, structure), np.array([1, 0.1, 0.01])
    given = TaskArguments.of((X, y, task, 5e3, 3), relate, loss, weight, True)
    options = {"loss": loss, "sample_weight": weight, "fit_intercept": True}
    for factor, fit in zip(factors, fits_along(given, factors, None, MAX_ITER), strict=True):
        alone = ltk.fit_task_features(X, y, task, 5e3 * factor, structure=structure, **options)
        assert fit.converged
        np.testing.assert_allclose(fit.objective, alone.objective, rtol=2e-6)
        np.testing.assert_allclose(fit.coef, alone.coef, atol=3e-4)
