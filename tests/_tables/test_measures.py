"""Numbers, times and quantities are read as ordered, or refused by column and value."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reading_helpers import coded, frame, reader

from ltk_jax._tables.coding import medians

pytestmark = pytest.mark.filterwarnings("error")
N = np.arange(40)
TIMES = pd.Series(pd.Timestamp("2023-11-05") + pd.to_timedelta(N * 7777, "min"))
DAYS, ZONED = TIMES.dt.floor("D"), TIMES.dt.tz_localize("Asia/Tokyo")
MONTHS = pd.Series(pd.date_range("2020-01", periods=40, freq="MS"))
QUARTERS = pd.Series(pd.period_range("2020Q1", periods=40, freq="Q"))
CLOCK = TIMES - DAYS


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        *(
            (DAYS, DAYS.dt.strftime(style))
            for style in (
                *("%Y-%m-%d", "%Y/%m/%d", "%d%b%Y", "%d-%b-%y", "%d %b %Y", "%B %d, %Y"),
                *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%a, %d %b %Y", "%G-W%V-%u"),
            )
        ),
        *(
            (TIMES, TIMES.dt.strftime(style))
            for style in ("%Y-%m-%dT%H:%M:%S", "%m/%d/%Y %I:%M %p", "%c", "%d%b%Y:%H:%M:%S")
        ),
        *(
            (MONTHS, MONTHS.dt.strftime(x))
            for x in ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%b%Y", "%YM%m")
        ),
        *((QUARTERS, QUARTERS.dt.strftime(x)) for x in ("%YQ%q", "%Y-Q%q", "Q%q %Y")),
        *((CLOCK, TIMES.dt.strftime(x)) for x in ("%H:%M", "%H:%M:%S", "%I:%M %p")),
        (ZONED, ZONED.astype(str)),
        (ZONED, ZONED.dt.strftime("%d %b %Y %H:%M GMT%z")),
        (ZONED, ZONED.dt.tz_convert("America/Lima")),
        (DAYS, DAYS.dt.date),
        (DAYS, DAYS.dt.as_unit("s")),
        (MONTHS, MONTHS.dt.to_period("M")),
        (DAYS.dt.to_period("W"), DAYS.dt.to_period("W").astype(str)),
        (CLOCK, TIMES.dt.time),
        (CLOCK.dt.floor("h"), TIMES.dt.strftime("%I%p")),
        (TIMES - TIMES[9], (TIMES - TIMES[9]).astype(str)),
        (N, [Decimal(int(n)) for n in N]),
        (N, [f" {n:03} " for n in N]),
        (N > 9, np.where(N > 9, "TRUE", "false")),
        (np.where(N % 5, N, np.nan), np.where(N % 5, N.astype(str), "NA")),
    ],
)
def test_each_way_of_writing_gives_the_same_numbers(typed, written):
    expected = coded(typed)
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(coded(written), expected)
    np.testing.assert_array_equal(coded(written, typed), expected)


@pytest.mark.parametrize(
    "style", ["{} kg", "{}kg", "{}%", "${}", "{} €", "{} °C", "{} sq ft", "{} m2", "{} m"]
)
def test_quantities_in_one_unit_are_numbers(style):
    rows = coded([style.format(n) for n in N], [style.format(x) for x in (-2, 0.5, 100)])
    assert rows.ravel().tolist() == [-2, 0.5, 100]


@pytest.mark.parametrize(
    "values",
    [
        ["3G", "4G", "5G"],
        ["Jan", "Feb", "Mar"],
        ["18-24", "25-34", "35-44"],
        ["1-2", "3-5", "6-10"],
        ["1", "2", "many"],
        ["<5", "5", "6", "7", "8+"],
        ["inf", "sup", "mid"],
        [f"room {n}" for n in N],
        [f"{n}{seat}" for n in range(1, 5) for seat in "ABCDEF"],
        [f"{n}{letter}" for n in range(1, 5) for letter in "ABC"],
    ],
)
def test_codes_with_digits_stay_categories(values):
    assert len(reader(frame(values * 2))._coding_.names) == len(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["?", *map(str, N)], "'x' holds numbers, but also the text '\\?'.*na_values"),
        (["?", *"1212121212"], "'x' holds numbers, but also the text '\\?'"),
        ([f"{n},5" for n in N], "'x' holds numbers, but also the text '0,5'.*decimal"),
        (
            ["500 g", *(f"{n} kg" for n in N)],
            "such as '12 kg', but also the text '500 g'.*one unit",
        ),
        ([f"{n}h 30m" for n in N] * 2, "'x' holds quantities.*'0h 30m'"),
        ([f"house {n}" for n in N], "'x' holds text that differs.*'house 0'"),
        (MONTHS.dt.strftime("%d/%m/%Y"), "'x' holds dates.*'01/01/2020'. Its day, month and year"),
        (DAYS.dt.strftime("%d.%m.%y"), "'x' holds dates.*'05.11.23'.*2024-12-31"),
        (["13/01/2024", "01/13/2024"], "'x' holds dates.*'13/01/2024'"),
        (MONTHS.dt.strftime("%a %d/%m/%Y"), "'x' holds dates.*'Sat 01/02/2020'"),
        (DAYS.dt.strftime("%d %B"), "'x' holds dates.*'05 November'"),
        (MONTHS.dt.strftime("%b-%y"), "'x' holds dates.*'Jan-20'"),
        (TIMES.dt.strftime("%Y-%m-%d %H:%M CST"), "'x' holds dates.*CST"),
        (["soon", *DAYS.astype(str)], "'x' holds dates, but also the text 'soon'"),
        ([*ZONED.astype(str), "2024-01-01"], "'x' holds dates with a time zone.*'2024-01-01'"),
        (["12:30", "45:10", "08:00"], "'x' holds durations.*'45:10'"),
        (["1", "inf"], "'x' holds infinity"),
        ([1j, 2j], "Complex data not supported: column 'x'"),
    ],
)
def test_text_that_would_mislead_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        reader(frame(values))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("fitted", "asked", "message"),
    [
        (ZONED, TIMES, "dates with a time zone, but also the value '2023-11-05.*tz_localize"),
        (TIMES, ZONED.astype(str), r"\+09:00'. Give the fit's dates a time zone"),
        (TIMES, CLOCK, "dates, but also the value '0 days"),
        (TIMES, N, "dates, but also the value '0'"),
        (N, TIMES, "numbers, but also the value '2023"),
        (DAYS, DAYS.dt.strftime("%d/%m/%Y"), "'05/11/2023'. Its day, month and year cannot"),
        (DAYS.dt.strftime("%d/%m/%Y"), ["01/13/2024"] * 40, "'01/13/2024'"),
        ([f"{n} kg" for n in N], ["3 lb"] * 40, "'3 lb'"),
    ],
)
def test_a_column_that_changes_its_kind_is_refused(fitted, asked, message, rows):
    with pytest.raises(ValueError, match=f"Column 'x' holds .*{message}"):
        reader(frame(fitted))._read_X(frame(asked)[:rows])


def test_a_value_with_parts_is_refused_by_column():
    for read in reader, reader(frame(["a", "b"]))._read_X:
        with pytest.raises(TypeError, match=r"Column 'x' cannot be read.*list"):
            read(frame([["a"], ["b"]]))


@pytest.mark.parametrize("empty", [np.nan, None, "", "NA", pd.NaT, pd.NA])
@pytest.mark.parametrize("later", ["call back", 7.0, datetime.date(2024, 1, 1)])
def test_a_column_that_was_empty_is_ignored(empty, later):
    assert coded([empty] * 3, [later, empty]).tolist() == [[0], [0]]


def test_a_number_that_is_first_missing_at_prediction_gets_the_weighted_median():
    model = reader(np.array([[1.0], [2.0], [3.0], [100.0], [200.0]]), [1, 1, 3, 1, 0])
    rows = model._read_X([[np.nan], [5.0]])
    assert (rows.X.tolist(), rows.filled.tolist()) == ([[3], [5]], [[True], [False]])


@pytest.mark.parametrize("hold", [np.asarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("most", [1, 4])
def test_a_weight_counts_as_repeated_rows_in_the_median(hold, most):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (12, 300)) * (rng.random((12, 300)) < rng.random(300))
    X[1:][rng.random((11, 300)) < 0.2] = np.nan
    counts = np.r_[1, rng.integers(most + 1, size=11)]
    expected = np.nanmedian(np.repeat(X, counts, axis=0), axis=0)
    np.testing.assert_allclose(medians(hold(X), 0.1 * counts), expected)
