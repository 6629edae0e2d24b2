"""The rule for a column that is constant but for rounding."""

import jax
import numpy as np
import pytest

from ltk_jax._base.inputs import constant_columns

rng = np.random.default_rng(0)
NOISE, SHARES = rng.normal(size=80), rng.dirichlet(np.ones(9), 80)
SINGLE = SHARES.astype(np.float32).cumsum(axis=1)[:, -1]
CONSTANT = [0 * NOISE, SHARES.sum(axis=1), 100 * SINGLE, SINGLE, [float(str(x)) for x in SINGLE]]
VARYING = [
    1.7e9 + NOISE,
    1.7e9 + 128 * (NOISE > 0),
    8e6 + (NOISE > 0),
    1e6 + 0.5 * (NOISE > 0),
    1 + 1e-7 * NOISE,
    1e-30 * NOISE,
]


@pytest.mark.parametrize("rule", [constant_columns, jax.jit(constant_columns)])
def test_rounding_is_told_from_small_differences(rule):
    found = rule(np.column_stack(CONSTANT + VARYING))
    assert found.tolist() == [True] * len(CONSTANT) + [False] * len(VARYING)


def test_float32_and_one_row():
    X = np.column_stack([SINGLE, 2000 + NOISE]).astype(np.float32)
    assert constant_columns(X).tolist() == [True, False]
    assert constant_columns(X[:1]).all()
