"""A row's prediction is its own, whatever read it and whichever rows came with it."""

import enum
import io
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading_helpers import reader

from ltk_jax.estimators import StructuredSparseRegressor

ROWS, START = 40, pd.Timestamp("2024-03-01")
Colour = enum.StrEnum("Colour", "red green blue")


def pick(*values):
    return lambda n: np.array(values, object)[n % len(values)]


def times(n):
    return pd.Series(START + pd.to_timedelta(n * 4321, "min"))


# From whole numbers to a column of each kind.
KINDS = {
    "float": lambda n: n / 7,
    "float32": lambda n: np.float32(n / 8),
    "integer": lambda n: pd.array(n, "Int64"),
    "boolean": lambda n: pd.array(n % 2 == 0, "boolean"),
    "text": pick("Lima", "Oslo", "São Paulo"),
    "answer": pick("true", "false", "unknown"),
    "code": pick("01", "A", "2.50", "B"),
    "integer category": lambda n: pd.Categorical(n % 3),
    "float category": lambda n: pd.Categorical(n % 3 / 10),
    "date category": lambda n: pd.Categorical(times(n % 3)),
    "ordered": lambda n: pd.Categorical.from_codes(n % 3, ["low", "mid", "high"], ordered=True),
    "bins": lambda n: pd.cut(n, [-1, 30, 60, 100]).rename_categories(str),
    "enum": pick(*Colour),
    "key": pick(*(str(uuid.uuid5(uuid.NAMESPACE_OID, x)) for x in "abc")),
    "date": lambda n: times(n).dt.date,
    "datetime": times,
    "zoned": lambda n: times(n).dt.tz_localize("UTC").dt.tz_convert("Europe/Rome"),
    "duration": lambda n: times(n) - START,
    "time": lambda n: times(n).dt.time,
    "month": lambda n: [f"{2015 + i // 12}-{i % 12 + 1:02}" for i in n],
    "clock": lambda n: times(n).dt.strftime("%H:%M"),
    "written date": lambda n: times(n).dt.strftime("%d%b%Y"),
    "quantity": lambda n: [f"{i} kg" for i in n],
    "empty": lambda n: n * np.nan,
}


def random_table(rng, missing):
    columns = {name: pd.Series(make(rng.integers(100, size=ROWS))) for name, make in KINDS.items()}
    return pd.DataFrame({x: columns[x].mask(rng.random(ROWS) < missing) for x in columns})


def typed_forms(table):
    table.to_parquet(file := io.BytesIO(), index=False)
    for read in pd.read_parquet, pl.read_parquet, pyarrow.parquet.read_table:
        yield read(io.BytesIO(file.getvalue()))
    yield pl.scan_parquet(io.BytesIO(file.getvalue()))
    yield pd.read_parquet(io.BytesIO(file.getvalue()), dtype_backend="pyarrow")
    yield table[table.columns[::-1]]


def csv_forms(table):
    text = table.to_csv(index=False).encode()
    yield pd.read_csv(io.BytesIO(text))
    yield pd.read_csv(io.BytesIO(text), dtype=str, keep_default_na=False)
    yield pl.read_csv(text, try_parse_dates=True)
    yield pyarrow.csv.read_csv(io.BytesIO(text))


@pytest.mark.filterwarnings("ignore:.*did not see")
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.2]), st.integers(2, 20))
def test_a_row_is_predicted_alike_alone_in_a_batch_and_from_any_reader(seed, missing, size):
    rng = np.random.default_rng(seed)
    fitted, asked = random_table(rng, missing), random_table(rng, 0.1)
    model = StructuredSparseRegressor(1.0, scale=True).fit(fitted, rng.normal(size=ROWS))
    expected, codes = model.predict(asked), model._read_X(asked).X
    for rows in rng.integers(ROWS, size=1), rng.integers(ROWS, size=size):
        part = asked.iloc[rows]
        for form in part, *typed_forms(part), *csv_forms(part):
            np.testing.assert_allclose(model._read_X(form).X, codes[rows], rtol=1e-12)
            np.testing.assert_allclose(model.predict(form), expected[rows], atol=1e-9)


def test_a_fit_reads_every_make_alike():
    table = random_table(np.random.default_rng(0), 0.2)
    table = table.drop(columns=[x for x in KINDS if "category" in x] + ["ordered", "bins"])
    expected = reader(table)
    for form in *list(typed_forms(table))[:3], *csv_forms(table):
        model = reader(form)
        assert model._coding_.names == expected._coding_.names
        np.testing.assert_allclose(model._read_X(table).X, expected._read_X(table).X, rtol=1e-12)


@pytest.mark.slow
def test_lists_and_arrays_need_no_library_of_dataframes():
    program = """
import sys
class Absent:
    def find_spec(name, *_):
        if name in ("pandas", "polars", "pyarrow"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
from ltk_jax.estimators import StructuredSparseRegressor
X = [[f"{j % 28 + 1} Feb 2024", "ab"[j % 2], j % 3] for j in range(40)]
y = [j % 28 + 9 * (j % 2) for j in range(40)]
assert StructuredSparseRegressor(1e-3, scale=True).fit(X, y).score(X, y) > 0.99
"""
    subprocess.run([sys.executable, "-c", program], check=True)
