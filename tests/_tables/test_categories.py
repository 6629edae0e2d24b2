"""Categories match by what they mean."""

import datetime
import enum
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from reading_helpers import coded, frame, reader

pytestmark = pytest.mark.filterwarnings("error")
Size, KEYS = enum.Enum("Size", "S M L"), [uuid.uuid5(uuid.NAMESPACE_OID, x) for x in "abc"]
DAYS = pd.Series(pd.date_range("2024-01-01", periods=3))
BINS = pd.cut([10, 40, 70], [0, 30, 60, 90])
LEVELS = ["low", "mid", "high", "top"]


def category(values):
    return pd.Series(values).astype("category")


@pytest.mark.parametrize(
    ("fitted", "asked"),
    [
        (["true", "false", "unknown"], [True, False]),
        (["TRUE", "FALSE", "maybe"], [1, 0]),
        (["01", "A", "B"], [1]),
        (["01", "02", "X"], [1.0, 2.0]),
        (["1.50", "1e3", "other"], [1.5, 1000]),
        (["2024-01-01", "never", "soon"], [datetime.date(2024, 1, 1)]),
        (["None", "Gas", "Oil"], [np.nan]),
        ([None, "Gas", "Oil"], ["NA"]),
        (["No", "Yes", "Straße"], ["no ", " YES", "STRASSE"]),
        (["No", "Yes"], [False, True]),
        (["no", "yes"], [b"no", b"yes"]),
        (category([False, True]), [0, 1]),
        (category([1, 2, 3]), ["01", "2.0", Decimal(3)]),
        (category(["12345678901234567", "12345678901234568"]), 12345678901234567 + np.arange(2)),
        (category(np.float32([0.1, 1 / 3])), [0.1, 1 / 3]),
        (category([0.1, 1 / 3]), np.float32([0.1, 1 / 3])),
        (category(DAYS.dt.as_unit("ns")), DAYS.dt.as_unit("s")),
        (category(DAYS), DAYS.dt.date),
        (category(DAYS), DAYS.astype(str)),
        (category(DAYS.dt.tz_localize("UTC")), DAYS.dt.tz_localize("UTC").dt.tz_convert("Japan")),
        (category(DAYS - DAYS[0]), ["0 days", "1 day, 0:00:00", "48:00:00"]),
        (BINS, BINS.astype(str)),
        (BINS, ["(0.0, 30.0]"]),
        (list(Size), ["S", "Size.M", 3]),
        (["S", "M", "L"], list(Size)),
        (KEYS, [str(KEYS[0]).upper(), KEYS[1].hex, KEYS[2].bytes]),
        (list(map(str, KEYS)), KEYS),
    ],
)
def test_a_category_is_known_in_any_type_or_spelling(fitted, asked):
    codes = coded(fitted)
    assert len(np.unique(codes, axis=0)) == len(fitted)
    np.testing.assert_array_equal(coded(fitted, asked), codes[: len(asked)])


def test_bins_are_known_in_arrow():
    table = frame(BINS.repeat(4))
    for fitted, asked in (table, pa.table(table)), (pa.table(table), table):
        np.testing.assert_array_equal(reader(fitted)._read_X(asked).X, coded(BINS.repeat(4)))


def test_types_that_are_mixed_in_the_fit_are_one_category():
    model = reader(frame(["01", 1, "A", " A", "B", True]))
    assert model._coding_.names == ("x=01", "x=A", "x=B")


def test_spellings_that_differ_in_case_are_kept_apart_and_named():
    with pytest.warns(UserWarning, match=r"'x' holds \['AA', 'Aa'\], which differ only in letter"):
        model = reader(frame(["Aa", "AA", "BB", "BB"]))
    rows = model._read_X(frame(["AA", "Aa", "bb", "aa"])).X
    np.testing.assert_array_equal(rows, [*np.eye(3), [0.25, 0.25, 0.5]])


def test_such_spellings_are_named_beside_a_missing_value_too():
    with pytest.warns(UserWarning, match=r"'x' holds \['AA', 'Aa'\], which differ only in letter"):
        model = reader(frame(["Aa", "AA", None, "AA"]))
    assert model._coding_.names == ("x=missing", "x=AA", "x=Aa")


def test_a_number_that_may_be_either_of_two_codes_is_refused():
    model = reader(frame(category(["01", "1", "A"])))
    np.testing.assert_array_equal(model._read_X(frame(["01", "1"])).X, np.eye(3)[:2])
    with pytest.raises(ValueError, match=r"'x' holds 1, .* \['01', '1'\] in the fit.*dtype=str"):
        model._read_X(frame([1]))


def test_unknown_categories_get_the_weighted_mean_and_a_warning_if_they_are_most():
    model = reader(frame(["a", "b", "c", "d"]), [1, 1, 2, 0])
    rows = model._read_X(frame(["d", "a", "b", None]))
    np.testing.assert_array_equal(rows.X[[0, 3]], [[0.25, 0.25, 0.5]] * 2)
    assert rows.filled.all(axis=1).tolist() == [True, False, False, True]
    with pytest.warns(UserWarning, match="'x' holds categories .* in 2 of 3 rows, such as 'e'"):
        model._read_X(frame(["a", "e", "f"]))


def test_rare_categories_share_a_column():
    model = reader(frame([f"k{j}" for j in range(200)] * 2 + ["k199"]))
    names, rows = model._coding_.names, model._read_X(frame(["k199", "k98", "k99"])).X
    assert len(names) == 128
    assert [names[j] for j in rows.argmax(axis=1)] == ["x=k199", "x=other", "x=other"]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: frame(pd.Categorical(x, LEVELS, ordered=True)),
        lambda x: pa.table(frame(pd.Categorical(x, LEVELS, ordered=True))),
        lambda x: pl.DataFrame({"x": x}, {"x": pl.Enum(LEVELS)}),
    ],
    ids=["pandas", "pyarrow", "polars"],
)
def test_ordered_categories_keep_their_order_even_if_the_fit_lacks_some(make):
    model = reader(make(LEVELS[::-1]))
    assert model._coding_.names == ("x>=mid", "x>=high", "x>=top")
    np.testing.assert_array_equal(model._read_X(frame(LEVELS)).X, np.tri(4, 3, -1))
    model = reader(make(["low", "high", None]))
    rows = model._read_X(frame([*LEVELS, None])).X
    np.testing.assert_array_equal(rows.T, [[0, 0.5, 1, 1.5, 0.5], [0, 0, 0, 0, 1]])


def test_the_output_setting_of_scikit_learn_changes_nothing():
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(coded(["a", "b", "c"]), np.eye(3))
