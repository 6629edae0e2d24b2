"""The talk's problem is certified, and an independent scan agrees."""

import os

import numpy as np
import pytest

import ltk_jax as ltk
from benchmarks import continuous, continuous_table


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("LTK_JAX_DATA"), reason="needs MNIST in LTK_JAX_DATA")
def test_the_certificate_on_the_widest_range():
    problem = continuous.mnist()
    result = ltk.fit_continuous(problem.family(), problem.X, problem.y, problem.gamma, tol=1e-4)
    assert result.certified
    assert continuous.gap(problem, result.params, result.weights, result.coef) <= result.gap <= 1e-4

    found = ltk.search_kernel(problem.family(), problem.X, result.coef)
    apart = continuous.distances(problem, problem.X)
    top = continuous.highest_form(apart, np.asarray(result.coef), problem.widths)
    assert top <= found.upper_bound <= top * (1 + 1e-6)

    X, y = continuous.images("odd-even", "test", continuous_table.TEST_ROWS)
    published = continuous_table.PUBLISHED["odd-even"][0][0]
    assert continuous.error_percent(result.predict(X), y) <= published + 1
