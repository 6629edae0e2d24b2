"""Categories in files of earlier releases are matched as those releases matched them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import OneHotEncoder

from ltk_jax._io import old_codings


@pytest.mark.parametrize(
    ("text", "value", "is_known"),
    [
        ("1704067200000000000", pd.Timestamp("2024-01-01"), True),
        ("2024-01-01 00:00:00", pd.Timestamp("2024-01-01"), True),
        ("600000000000", pd.Timedelta("10min"), True),
        ("0:10:00", pd.Timedelta("10min"), True),
        ("3", 3.0, True),
        ("Yes", " Yes", True),
        ("Yes", "yes", False),
    ],
)
def test_a_category_is_known_if_it_was(text, value, is_known):
    encoders = {0: OneHotEncoder().fit(np.array([[text], ["zz"]]))}
    saved = {"times": (), "encoders": encoders, "fills": np.array([0.3]), "source": np.array([0])}
    kind = old_codings.kinds(saved)[0]
    assert kind.codes.ravel().tolist() == [0, 1, 0.3]
    np.testing.assert_equal(kind.read(value, "x"), 0 if is_known else np.nan)
