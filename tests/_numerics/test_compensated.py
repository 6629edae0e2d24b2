"""The compensated product in float32, against the plain one in float64."""

import jax
import numpy as np
import pytest

from ltk_jax._numerics.compensated import compensated_product, remaining_error


@pytest.mark.parametrize(("m", "unit"), [(20, 1.0), (20, 2.0**-90), (3000, 2.0**60)])
def test_terms_that_cancel_keep_their_digits(m, unit):
    rng = np.random.default_rng(0)
    matrix = (unit * rng.normal(size=(5, m)) * 10 ** rng.uniform(-2, 2, m)).astype("f")
    matrix[0] = 0
    wide, vectors = matrix.astype(float), rng.normal(size=(m, 2))
    vectors = (vectors - np.linalg.pinv(wide) @ wide @ vectors).astype("f")
    truth, eps = wide @ vectors, np.finfo("f").eps
    terms = np.sqrt(wide**2 @ vectors.astype(float) ** 2)
    allowed = eps * (abs(truth) + 2 * remaining_error(matrix) * terms)
    found = jax.jit(compensated_product)(matrix, vectors)
    assert found.dtype == np.float32
    assert np.all(abs(np.asarray(found) - truth) <= allowed)
    assert np.any(abs(matrix @ vectors - truth) > 10 * allowed)
