"""Whole numbers are categories too where each value has an effect of its own, and only there."""

import numpy as np
import pandas as pd
import pytest

from ltk_jax._tables.coding import Coding
from ltk_jax._tables.identifiers import find_identifiers
from ltk_jax._tables.table import Table

M = 4000


def draw(seed):
    rng = np.random.default_rng(seed)
    return rng, rng.integers(500, size=(M, 3)).astype(float)


@pytest.mark.parametrize("seed", range(5))
def test_a_trend_a_step_or_uneven_noise_marks_no_identifier(seed):
    rng, X = draw(seed)
    X[:, 2] = np.round(np.exp(X[:, 2] / 70))
    noise = rng.standard_t(2, M)
    for y in (
        noise,
        X[:, 0] + noise,
        9 * (X[:, 1] > 99) + noise,
        X[:, 2] * noise,
        1.0 * (noise > 9),
    ):
        assert find_identifiers(X, y, np.arange(M)) == []


def test_each_column_with_effects_is_found_once():
    rng, X = draw(0)
    effects = rng.normal(size=(2, 500))
    y = effects[0, X[:, 1].astype(int)] + 0.6 * effects[1, X[:, 2].astype(int)] + rng.normal(size=M)
    assert find_identifiers(X, y, np.arange(M)) == [1, 2]
    assert len(find_identifiers(X[:, [1, 1]] * [1, 7], y, np.arange(M))) == 1


@pytest.mark.parametrize("has_gap", [False, True])
def test_a_new_value_keeps_its_number_and_a_missing_one_is_unknown(has_gap):
    rng, X = draw(0)
    table = pd.DataFrame({"shop": 2 * X[:, 0], "kind": np.where(X[:, 1] > 99, "a", "b")})
    table.loc[0, "shop"] = np.nan if has_gap else 0
    y, names = rng.normal(size=500)[X[:, 0].astype(int)], ["shop", "kind"]
    coding = Coding.learn(Table.of(table, None), names, [0, 1], np.ones(M), True, 1, y)
    new = pd.DataFrame({"shop": [6, 7, 5000, None], "kind": list("abab")})
    coded, filled = coding(Table.of(new, None), names)
    (own,) = coding.numbered
    assert coded[:, 0].tolist() == [6, 7, 5000, table.shop.median()]
    assert coded[:, -1].tolist() == [0, 1, 0, 1]
    for j in (*own.codes, *own.effects, own.size):
        assert (coded[:, j].tolist(), filled[:, j].tolist()) == ([3, -1, -1, -1], [0, 1, 1, 1])
    assert coded[:, 1 : own.codes[0]].ravel().tolist() == [0, 0, 0, 1] * has_gap
